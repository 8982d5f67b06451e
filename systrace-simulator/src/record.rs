//! Writing what the daemon of each node would have seen.

use std::{io, ops::Range, path::Path};

use systrace_recording::{
    Column, End, Event, Frame, Inside, Language, Role, Sample, Stack, Writer, arg,
    ledger::total,
    proto::{
        ClockSnapshot, CollectorStatus, Group, Header, LedgerRow, Process, Rank, Share,
        collector_status::State, process::Part,
    },
};

use crate::{
    Job,
    engine::{self, Engine},
    layout::Axis,
    program::{Activity, Op},
};

pub const RANKS_PER_NODE: u32 = 8;
pub const SAMPLE_PERIOD_NS: u64 = 1_000_000_000 / 49;
/// The job starts this long after each node's boot, and at this Unix time.
pub const START_NS: u64 = 1_000_000_000_000;
pub const UNIX_START_NS: u64 = 1_800_000_000_000_000_000;
const STEPS_PER_FLUSH: u32 = 16;
const NEIGHBOUR_PID: u64 = 99;
const COLLECTORS: [&str; 9] =
    ["collectives", "gc", "gil", "io", "locks", "paging", "sched", "stages", "sync"];

/// A span's role and name.
type SpanKind = (Role, &'static str);

/// How each activity shows: its column, its span, and the function that samples find it in.
const ACTIVITIES: [(Activity, Column, Option<SpanKind>, &str); 13] = [
    (Activity::Load, Column::Data, Some((Role::Data, "next batch")), "collate"),
    (Activity::Forward, Column::Running, None, "forward"),
    (Activity::Backward, Column::Running, None, "backward"),
    (Activity::Update, Column::Running, Some((Role::Optimizer, "optimizer")), "update"),
    (Activity::Evaluate, Column::Running, None, "evaluate"),
    (Activity::Save, Column::Io, Some((Role::Io, "write")), "save"),
    (Activity::Collect, Column::Gc, Some((Role::Gc, "garbage collection")), "collect"),
    (Activity::SyncFile, Column::Io, Some((Role::Io, "fsync")), "append_to_log"),
    (Activity::ExtraWork, Column::Running, None, "audit"),
    (Activity::Preempted, Column::RunQueue, Some((Role::RunQueue, "run queue")), "forward"),
    (Activity::WaitForPeers, Column::PeerWait, None, "reduce"),
    (Activity::WaitInLaunch, Column::Running, None, "forward"),
    (
        Activity::Synchronize,
        Column::DeviceWait,
        Some((Role::DeviceWait, "synchronize")),
        "log_loss",
    ),
];

pub struct Recorder<'a> {
    job: &'a Job,
    /// One for each node.
    pub writers: Vec<Writer>,
    stacks: [Stack; ACTIVITIES.len()],
    end_ns: u64,
}

impl<'a> Recorder<'a> {
    pub fn create(job: &'a Job, output: &Path) -> io::Result<Self> {
        let writer = |node| {
            let origin = Some(ClockSnapshot {
                boottime_ns: START_NS,
                realtime_ns: UNIX_START_NS,
                ..ClockSnapshot::default()
            });
            let host = format!("node{node}");
            Writer::create(
                output,
                &host,
                Header { host: host.clone(), origin, ..Header::default() },
                1 << 40,
                None,
            )
        };
        let nodes = job.layout.ranks().div_ceil(RANKS_PER_NODE);
        let writers = (0..nodes).map(writer).collect::<io::Result<_>>()?;
        let stacks =
            std::array::from_fn(|index| stack(ACTIVITIES[index].3, 10 * index as u32 + 10));
        Ok(Self { job, writers, stacks, end_ns: START_NS })
    }

    pub fn add_step(&mut self, step: u32, engine: &Engine<'_>) -> io::Result<()> {
        for (number, rank) in (0..).zip(&engine.ranks) {
            let program = &engine.programs[self.job.layout.place(Axis::Stages, number) as usize];
            if step == 0 {
                self.describe(number, program);
            }
            self.add_row(number, step, rank, program);
            self.end_ns = self.end_ns.max(START_NS + rank.host_ns);
        }
        let is_due = step.is_multiple_of(STEPS_PER_FLUSH);
        self.writers
            .iter_mut()
            .filter(|it| is_due || it.is_full())
            .try_for_each(|it| it.flush(self.end_ns, Vec::new()))
    }

    pub fn finish(self) -> io::Result<()> {
        self.writers.into_iter().try_for_each(|writer| writer.finish(self.end_ns, Vec::new()))
    }

    pub fn describe(&mut self, number: u32, program: &[Op]) {
        let (layout, id) = (self.job.layout, process_id(number));
        let facts = self.writers[(number / RANKS_PER_NODE) as usize].facts();
        let rank = Some(Rank {
            number,
            world_size: Some(layout.ranks()),
            job: "run".into(),
            ..Rank::default()
        });
        let (pid, name, part) = (pid(number), "train.py".into(), Part::Rank.into());
        facts.processes.push(Process {
            id,
            pid,
            lead: id,
            start_ns: START_NS,
            name,
            part,
            rank,
            ..Process::default()
        });
        facts.statuses.extend(COLLECTORS.map(|collector| CollectorStatus {
            process: id,
            collector: collector.into(),
            state: State::Attached.into(),
            ..CollectorStatus::default()
        }));

        for axis in Axis::ALL.into_iter().filter(|&axis| layout.size(axis) > 1) {
            let is_its = |op: &&Op| match **op {
                Op::Collective(its) => its == axis,
                Op::Send { .. } | Op::Receive { .. } => axis == Axis::Stages,
                Op::Kernel { .. } => false,
            };
            let calls = program.iter().filter(is_its).count() as u64 * u64::from(self.job.steps);
            let name = format!("{:x}", u64::from(layout.leader(axis, number)) << 8 | axis as u64);
            let (place, others) = (layout.place(axis, number), 0..layout.size(axis));
            // Experts exchange their tokens as sends and receives with all ranks, their own included.
            let peers = match axis {
                Axis::Stages => others.filter(|it| it.abs_diff(place) == 1).collect(),
                Axis::Experts => others.take(8).collect(),
                _ => Vec::new(),
            };
            let (collectives, transfers) = if peers.is_empty() { (calls, 0) } else { (0, calls) };
            // For each layer, FSDP gathers the parameters twice and scatters the gradients once.
            let (all_reduces, reduce_scatters) =
                if axis == Axis::Shards { (0, collectives / 3) } else { (collectives, 0) };
            facts.groups.push(Group {
                process: id,
                name,
                collectives,
                transfers,
                peers,
                all_reduces,
                reduce_scatters,
            });
        }
    }

    fn add_row(&mut self, number: u32, step: u32, rank: &engine::Rank, program: &[Op]) {
        let (process, tid) = (process_id(number), pid(number));
        let writer = &mut self.writers[(number / RANKS_PER_NODE) as usize];
        let (mut shares, mut in_launch_ns) = (Vec::<Share>::new(), 0);
        for (activity, times) in &rank.activities {
            let Range { start, end } = START_NS + times.start..START_NS + times.end;
            let index = ACTIVITIES.iter().position(|it| it.0 == *activity).unwrap_or_default();
            let ((_, column, span, _), stack) =
                (ACTIVITIES[index], Some(self.stacks[index].clone()));
            match shares.iter_mut().find(|share| share.column() == column) {
                Some(share) => share.ns += end - start,
                None => shares.push(Share { column: column.into(), ns: end - start }),
            }
            if let Some((role, name)) = span {
                let mut span = Event::open_span(process, tid, start, name.into(), role)
                    .ended(End::Returned, Some(end));
                if role == Role::RunQueue {
                    span.set(arg::NEIGHBOUR_PID, NEIGHBOUR_PID);
                    span.set(arg::NEIGHBOUR_PROCESS, "neighbour");
                }
                writer.event(Event { stack: stack.clone(), ..span });
            }
            // Each CPU's timer has a phase of its own.
            let phase_ns = u64::from(number).wrapping_mul(0x9e37_79b9) % SAMPLE_PERIOD_NS;
            let first_ns = (start - phase_ns).next_multiple_of(SAMPLE_PERIOD_NS) + phase_ns;
            let is_blocked = matches!(column, Column::Io | Column::PeerWait);
            let ticks = (first_ns..end).step_by(SAMPLE_PERIOD_NS as usize);
            for time_ns in ticks.filter(|_| column != Column::RunQueue) {
                let sample = Sample { is_blocked, period_ns: SAMPLE_PERIOD_NS, count: 1 };
                let mut sample =
                    Event { stack: stack.clone(), ..Event::sample(process, tid, time_ns, sample) };
                if *activity == Activity::WaitInLaunch {
                    sample.set(arg::INSIDE, Inside::Launch.name());
                    in_launch_ns += SAMPLE_PERIOD_NS;
                }
                writer.event(sample);
            }
        }
        let kernels = program.iter().filter(|op| matches!(op, Op::Kernel { .. })).count() as u64;
        let is_timed = u64::from(self.job.accelerator.is_some_and(|it| it.is_timed));
        let totals = [
            (total::KERNELS, is_timed * kernels),
            (total::KERNEL_TIME, is_timed * rank.kernel_ns),
            (total::RUNNING_IN_LAUNCH, in_launch_ns),
        ];
        let last_ns = rank.enqueues_ns.last();
        let mean_ns =
            rank.enqueues_ns.iter().sum::<u64>().checked_div(rank.enqueues_ns.len() as u64);
        writer.facts().rows.push(LedgerRow {
            process,
            tid,
            start_ns: START_NS + rank.step_start_ns,
            end_ns: START_NS + rank.host_ns,
            step: Some(step.into()),
            shares,
            synchronised_ns: rank.synchronised_ns.map(|it| START_NS + it),
            enqueued_ns: last_ns.map(|it| START_NS + it),
            mean_enqueue_lead_ns: last_ns.zip(mean_ns).map_or(0, |(last, mean)| last - mean),
            totals: totals
                .into_iter()
                .filter(|it| it.1 > 0)
                .map(|(name, it)| (name.into(), it))
                .collect(),
            ..LedgerRow::default()
        });
    }
}

pub fn process_id(rank: u32) -> u32 {
    rank % RANKS_PER_NODE + 1
}

pub fn pid(rank: u32) -> u32 {
    100 + process_id(rank)
}

/// A line of a function that the training loop calls.
pub fn stack(function: &str, line: u32) -> Stack {
    let frame = |function: &str, line| Frame {
        function: Some(function.into()),
        file: Some("/job/train.py".into()),
        line: Some(line),
        lang: Language::Python,
        ..Frame::default()
    };
    [frame(function, line), frame("train", 200)].into()
}
