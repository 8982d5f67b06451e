//! Recordings of a made-up job in 3D parallelism, with eight ranks on each node.
//!
//! The first stage loads data, the last has more to compute, and all ranks wait for the slowest.
//! Each node's daemon attaches at another step, and has its own idea of the time.

use std::{io, ops::Range, path::Path};

use systrace_recording::{
    Column, End, Event, Frame, Kind, Language, RESIDENT_MEMORY, Role, Sample, Writer, arg,
    ledger::COLUMNS,
    proto::{
        ClockSnapshot, CollectorStatus, Group, Header, LedgerRow, Level, Process, Rank, Share,
        collector_status::State, process::Part,
    },
};

pub const RANKS_PER_NODE: u32 = 8;
const MS: u64 = 1_000_000;
const SECOND: u64 = 1000 * MS;
const EPOCH_NS: u64 = 1_800_000_000 * SECOND;
/// A daemon flushes about so often.
const STEPS_PER_FLUSH: usize = 4;

#[derive(Clone)]
pub struct Job {
    pub ranks: u32,
    pub tensor: u32,
    pub pipeline: u32,
    pub steps: usize,
    /// The nanoseconds of garbage collection that a rank has in a step.
    pub fault: fn(&Self, u32, usize) -> u64,
    /// After the last step, this rank sleeps for half a minute and the others wait.
    pub stuck: Option<u32>,
    /// The daemons saw the communicators made, so their names agree.
    pub saw_groups: bool,
    /// Segments are a sixteenth of it at most.
    pub disk_cap: u64,
}

#[derive(Clone)]
pub struct Node {
    pub number: u32,
    pub steps: Range<usize>,
    pub skew_ns: i64,
    pub restarts: u32,
    /// Its recording breaks off with its last step.
    pub is_cut_off: bool,
}

/// The same for the same two numbers.
pub fn chance(one: u64, other: u64, below: u64) -> u64 {
    let mixed = (one << 32 ^ other).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24) % below
}

impl Job {
    pub fn node(&self, number: u32) -> Node {
        let skew_ns = chance(number.into(), 1, 40 * MS).cast_signed() - 20 * MS.cast_signed();
        let steps = chance(number.into(), 2, 3) as usize..self.steps;
        Node { number, steps, skew_ns, restarts: 0, is_cut_off: false }
    }

    /// When each step begins, and the last one ends.
    pub fn edges(&self) -> Vec<u64> {
        let mut edges = vec![EPOCH_NS];
        for step in 0..self.steps {
            let busy =
                (0..self.ranks).map(|rank| self.work(rank, step).iter().map(|it| it.1).sum());
            let network_ns = 10 * MS + chance(step as u64, 3, 5 * MS);
            edges.push(edges[step] + busy.max().unwrap_or(0) + network_ns);
        }
        edges
    }

    fn stage(&self, rank: u32) -> u32 {
        rank / (self.ranks / self.pipeline)
    }

    fn work(&self, rank: u32, step: usize) -> [(Column, u64); 3] {
        let loads = self.stage(rank) == 0 && rank.is_multiple_of(self.tensor);
        let has_loss = self.stage(rank) + 1 == self.pipeline;
        let noise_ns = chance(rank.into(), step as u64, 2 * MS);
        [
            (Column::Gc, (self.fault)(self, rank, step)),
            (Column::Data, 12 * MS * u64::from(loads)),
            (Column::Running, 200 * MS + 25 * MS * u64::from(has_loss) + noise_ns),
        ]
    }

    fn groups(&self, process: u32, rank: u32) -> [Group; 3] {
        let (stage, place) = (self.stage(rank), rank % (self.ranks / self.pipeline));
        let group = |sort: &str, number: u32, collectives| {
            let name = if self.saw_groups {
                format!("{sort}{number}")
            } else {
                format!("{}{sort}", arg::LOCAL_GROUP)
            };
            Group { process, name, collectives, ..Group::default() }
        };
        let peers = [stage.checked_sub(1), Some(stage + 1).filter(|&it| it < self.pipeline)];
        [
            group("t", rank / self.tensor, 4096),
            group("d", stage * self.tensor + rank % self.tensor, 64),
            Group {
                transfers: 512,
                peers: peers.into_iter().flatten().collect(),
                ..group("p", place, 0)
            },
        ]
    }

    pub fn record(&self, node: &Node, edges: &[u64], folder: &Path) -> io::Result<()> {
        let boot_ns = EPOCH_NS - (1000 + u64::from(node.number)) * SECOND;
        let edge = |step: usize| edges[step] - boot_ns;
        let boottime_ns = edge(node.steps.start);
        let realtime_ns = edges[node.steps.start].saturating_add_signed(node.skew_ns);
        let origin = Some(ClockSnapshot { boottime_ns, realtime_ns, ..ClockSnapshot::default() });
        let host = format!("node{}", node.number);
        let header = Header { host: host.clone(), origin, ..Header::default() };
        let mut writer = Writer::create(folder, &host, header, self.disk_cap, None)?;
        let ranks = || (1..=RANKS_PER_NODE).zip(node.number * RANKS_PER_NODE..);
        ranks().for_each(|(id, rank)| self.introduce(id, rank, node.restarts, &mut writer));
        // A real rank always has events, and readers warn of one that has lost them.
        let marker =
            |id| Event::new(id, 0, boottime_ns, "start".into(), Kind::Instant { size: None });
        ranks().for_each(|(id, _)| writer.event(marker(id)));

        for step in node.steps.clone() {
            let (start_ns, end_ns) = (edge(step), edge(step + 1));
            for (process, rank) in ranks() {
                let (work, tid) = (self.work(rank, step), 100 + process);
                let waited =
                    (Column::PeerWait, end_ns - start_ns - work.iter().map(|it| it.1).sum::<u64>());
                let shares = work.into_iter().chain([waited]).filter(|(_, ns)| *ns > 0);
                writer.facts().rows.push(LedgerRow {
                    process,
                    tid,
                    start_ns,
                    end_ns,
                    step: Some((step - node.steps.start) as u64),
                    shares: shares
                        .map(|(column, ns)| Share { column: column.into(), ns })
                        .collect(),
                    synchronised_ns: Some(end_ns - chance(step as u64, rank.into(), MS / 10)),
                    ..LedgerRow::default()
                });
                if let (_, ns @ 1..) = work[0] {
                    let span = Event::open_span(process, tid, start_ns, "gc".into(), Role::Gc);
                    writer.event(at("collate", span.ended(End::Returned, Some(start_ns + ns))));
                }
            }
            if step % STEPS_PER_FLUSH == 0 {
                let (pool, bytes) = (RESIDENT_MEMORY, 1 << 30);
                let level = |(process, _)| Level {
                    process,
                    time_ns: end_ns,
                    pool: pool.into(),
                    bytes,
                    ..Level::default()
                };
                writer.facts().levels.extend(ranks().map(level));
                writer.flush(end_ns, Vec::new())?;
            }
        }
        let end_ns = edge(node.steps.end);
        match self.stuck.filter(|_| node.steps.end == self.steps) {
            _ if node.is_cut_off => writer.flush(end_ns, Vec::new()),
            None => writer.finish(end_ns, Vec::new()),
            Some(stuck) => {
                ranks()
                    .for_each(|(process, rank)| writer.event(stay(process, end_ns, rank == stuck)));
                writer.finish(end_ns + 30 * SECOND, Vec::new())
            }
        }
    }

    fn introduce(&self, id: u32, number: u32, restarts: u32, writer: &mut Writer) {
        let rank = Some(Rank {
            number,
            world_size: Some(self.ranks),
            job: "run".into(),
            restarts,
            ..Rank::default()
        });
        let (name, part, facts) = ("train.py".into(), Part::Rank.into(), writer.facts());
        facts.processes.push(Process {
            id,
            pid: 100 + id,
            lead: id,
            name,
            part,
            rank,
            ..Process::default()
        });
        facts.groups.extend(self.groups(id, number));
        let collectors = COLUMNS.into_iter().filter_map(Column::collector);
        facts.statuses.extend(collectors.map(|collector| CollectorStatus {
            process: id,
            collector: collector.into(),
            state: State::Attached.into(),
            ..CollectorStatus::default()
        }));
    }
}

fn stay(process: u32, since_ns: u64, is_stuck: bool) -> Event {
    let sample = Sample { is_blocked: true, period_ns: 20 * MS, count: 1500 };
    let mut event = Event::sample(process, 100 + process, since_ns, sample);
    if !is_stuck {
        event.set(arg::INSIDE, "peer_wait");
    }
    at(if is_stuck { "fetch" } else { "reduce" }, event)
}

fn at(function: &str, event: Event) -> Event {
    let (function, file) = (Some(function.into()), Some("/job/train.py".into()));
    let frame =
        Frame { function, file, line: Some(60), lang: Language::Python, ..Frame::default() };
    Event { stack: Some([frame].into()), ..event }
}
