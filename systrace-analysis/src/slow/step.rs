//! One step of all ranks: who held it up, and whom to hold each against.

use std::rc::Rc;

use systrace_recording::{Column, ledger::StepSummary};

use super::{MIN_SHARE, episode::mean};

/// Milliseconds by column.
#[derive(Clone, Copy)]
pub struct Times<'a>(&'a StepSummary);

/// What all steps of a table have in common.
pub struct PeerGroups {
    /// The ranks that do the same work.
    pub groups: Vec<Vec<usize>>,
    /// The index of each rank's group.
    pub group_of: Vec<usize>,
    /// Nothing shows the ranks waiting, so they may do that in `unexplained` or `running`.
    pub hides_waits: bool,
}

/// How one group did.
struct Peers {
    slowest: usize,
    /// One that did not hold the step up. With many, it is not the very fastest, which is luck.
    fast: usize,
    fast_lag: f64,
    /// The first and the last to ask for the step's last collective.
    arrivals: Option<(usize, usize)>,
    /// The kernel time of a fast rank, which again is not the very least.
    kernel_ms: Option<f64>,
}

pub struct Step<'a> {
    /// One for each of the table's ranks.
    pub rows: Vec<&'a StepSummary>,
    /// The rank that the others waited for.
    pub slowest: usize,
    /// The mean of the ranks', whose boundaries differ a little.
    length: f64,
    peers: Vec<Peers>,
    peer_groups: Rc<PeerGroups>,
}

/// Without `sched`, running is not told from being blocked, and all such time counts as running.
pub fn has_sched(row: &StepSummary) -> bool {
    row.ms(Column::Running) > 0.0
}

impl<'a> Times<'a> {
    pub fn of(row: &'a StepSummary) -> Self {
        Self(row)
    }

    pub fn get(&self, column: Column) -> f64 {
        self.0.ms(match column {
            Column::Running if !has_sched(self.0) => Column::Unexplained,
            Column::Unexplained if !has_sched(self.0) => Column::Running,
            _ => column,
        })
    }

    pub fn total(&self) -> f64 {
        self.0.length_ms()
    }

    pub fn waiting(&self) -> f64 {
        self.get(Column::PeerWait) + self.get(Column::DeviceWait)
    }
}

impl<'a> Step<'a> {
    /// A rank that lacks the step is taken to have been like a fast one of its group.
    pub fn of(rows: &[Option<&'a StepSummary>], peer_groups: Rc<PeerGroups>) -> Option<Self> {
        let any = rows.iter().find_map(|row| *row)?;
        let length = mean(rows.iter().flatten().map(|row| row.length_ms()));
        let filled = rows.iter().map(|row| row.unwrap_or(any)).collect();
        let mut step = Self {
            rows: filled,
            slowest: 0,
            length,
            peers: Vec::new(),
            peer_groups: peer_groups.clone(),
        };
        for group in &peer_groups.groups {
            let present =
                Vec::from_iter(group.iter().copied().filter(|&rank| rows[rank].is_some()));
            let peers = step.compare(if present.is_empty() { group } else { &present });
            for &absent in group.iter().filter(|&&rank| rows[rank].is_none()) {
                step.rows[absent] = step.rows[peers.fast];
            }
            step.peers.push(peers);
        }
        // The rank that is far behind its peers holds up the rest, or else the busiest rank does.
        let worst = |by: &dyn Fn(usize) -> f64| {
            step.peers
                .iter()
                .map(|it| it.slowest)
                .max_by(|&one, &other| by(one).total_cmp(&by(other)))
        };
        let straggler =
            worst(&|it| step.behind(it)).filter(|&it| step.behind(it) >= MIN_SHARE / 2.0 * length);
        step.slowest = straggler.or_else(|| worst(&|it| step.busy(it)))?;
        Some(step)
    }

    fn compare(&self, ranks: &[usize]) -> Peers {
        let enqueued = |&rank: &usize| Some((self.rows[rank].enqueued_ns()?, rank));
        let arrivals: Option<Vec<_>> = ranks.iter().map(enqueued).collect();
        let arrivals = arrivals.and_then(|all| Some((all.iter().min()?.1, all.iter().max()?.1)));
        let mut lags = Vec::from_iter(ranks.iter().map(|&rank| (self.lag(rank, arrivals), rank)));
        let (_, slowest) = *nth(&mut lags, ranks.len() - 1);
        let (fast_lag, fast) = *nth(&mut lags, (ranks.len() - 1) / 4);
        let timed = ranks.iter().map(|&rank| Some((self.rows[rank].kernels()?.0, rank)));
        let kernel_ms =
            timed.collect::<Option<Vec<_>>>().map(|mut all| nth(&mut all, (ranks.len() - 1) / 4).0);
        Peers { slowest, fast, fast_lag, arrivals, kernel_ms }
    }

    fn busy(&self, rank: usize) -> f64 {
        let times = self.times(rank);
        let hidden =
            if self.peer_groups.hides_waits { times.get(Column::Unexplained) } else { 0.0 };
        times.total() - times.waiting() - hidden
    }

    /// Only its differences within a group have a meaning.
    fn lag(&self, rank: usize, arrivals: Option<(usize, usize)>) -> f64 {
        let arrival = arrivals.filter(|_| self.peer_groups.hides_waits);
        arrival.and_then(|(_, last)| self.later_by(rank, last)).unwrap_or_else(|| self.busy(rank))
    }

    fn peers_of(&self, rank: usize) -> &Peers {
        &self.peers[self.peer_groups.group_of[rank]]
    }

    pub fn are_peers(&self, one: usize, other: usize) -> bool {
        self.peer_groups.group_of[one] == self.peer_groups.group_of[other]
    }

    pub fn times(&self, rank: usize) -> Times<'a> {
        Times::of(self.rows[rank])
    }

    pub fn length(&self) -> f64 {
        self.length
    }

    /// How far a rank is behind a fast one of its group.
    pub fn behind(&self, rank: usize) -> f64 {
        let peers = self.peers_of(rank);
        self.lag(rank, peers.arrivals) - peers.fast_lag
    }

    /// How much busier the slowest is than the group that has most to do.
    pub fn beyond_the_heaviest(&self) -> f64 {
        self.busy(self.slowest) - self.peers.iter().map(|it| self.busy(it.fast)).fold(0.0, f64::max)
    }

    pub fn fast_beside(&self, rank: usize) -> usize {
        self.peers_of(rank).fast
    }

    /// The rank to compare `rank` with.
    pub fn model_for(&self, rank: usize) -> usize {
        let Peers { slowest, fast, .. } = *self.peers_of(rank);
        if rank == fast { slowest } else { fast }
    }

    /// How much longer a rank's kernels took than those of a fast one of its group.
    pub fn extra_kernel_ms(&self, rank: usize) -> Option<f64> {
        Some(self.rows[rank].kernels()?.0 - self.peers_of(rank).kernel_ms?)
    }

    /// How long after `other` the rank `one` asked for the step's last collective.
    pub fn later_by(&self, one: usize, other: usize) -> Option<f64> {
        let enqueued = |rank: usize| self.rows[rank].enqueued_ns();
        Some(enqueued(one)?.wrapping_sub(enqueued(other)?).cast_signed() as f64 / 1e6)
    }

    pub fn first_beside(&self, rank: usize) -> Option<usize> {
        Some(self.peers_of(rank).arrivals?.0)
    }

    pub fn last_beside(&self, rank: usize) -> Option<usize> {
        Some(self.peers_of(rank).arrivals?.1)
    }

    /// The rank that came longest after the first of its group.
    pub fn last_to_arrive(&self) -> Option<usize> {
        let late = |(first, last)| Some((self.later_by(last, first)?, last));
        let all = self.peers.iter().filter_map(|peers| late(peers.arrivals?));
        all.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, rank)| rank)
    }
}

/// In the order of their values, and then of their ranks.
fn nth(all: &mut [(f64, usize)], position: usize) -> &(f64, usize) {
    all.select_nth_unstable_by(position, |one, other| {
        one.0.total_cmp(&other.0).then(one.1.cmp(&other.1))
    })
    .1
}
