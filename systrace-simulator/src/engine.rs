//! Running all ranks' programs, each as far as the others let it.

use std::{collections::VecDeque, mem, ops::Range};

use crate::{
    FaultKind, Job, Periodic,
    layout::Axis,
    noise,
    program::{self, Activity, Op},
};

/// How many times as long the host's work takes in a step of the warm-up.
const WARM_UP: f64 = 4.0;

pub struct Engine<'a> {
    job: &'a Job,
    /// By stage.
    pub programs: Vec<Vec<Op>>,
    pub ranks: Vec<Rank>,
    /// By axis and leader, the ranks that have come to a group's next collective.
    arrivals: [Vec<Vec<u32>>; Axis::ALL.len()],
    runnable: Vec<u32>,
}

pub struct Rank {
    pub step_start_ns: u64,
    /// How far its host has come.
    pub host_ns: u64,
    /// What its host did in this step, back to back.
    pub activities: Vec<(Activity, Range<u64>)>,
    /// When it launched each of this step's collectives.
    pub enqueues_ns: Vec<u64>,
    /// When a collective was last seen to end.
    pub synchronised_ns: Option<u64>,
    pub kernel_ns: u64,
    /// When each launch that may still be in the device's queue ends.
    queue: VecDeque<u64>,
    /// When the operation at `next` could start, once it has been launched.
    ready_ns: Option<u64>,
    next: usize,
    /// When what was sent to it arrives, backward and forward.
    inbox: [VecDeque<u64>; 2],
    host_noise: noise::Process,
    device_noise: noise::Process,
    host_factor: f64,
    device_factor: f64,
}

impl<'a> Engine<'a> {
    pub fn new(job: &'a Job) -> Self {
        let count = job.layout.ranks();
        let rank = |number: u32| {
            let seed = job.seed << 32 | u64::from(number) << 1;
            Rank {
                step_start_ns: 0,
                host_ns: 0,
                activities: Vec::new(),
                enqueues_ns: Vec::new(),
                synchronised_ns: None,
                kernel_ns: 0,
                queue: VecDeque::new(),
                ready_ns: None,
                next: 0,
                inbox: Default::default(),
                host_noise: job.noise.start(seed),
                device_noise: job
                    .accelerator
                    .map(|it| it.noise)
                    .unwrap_or_default()
                    .start(seed | 1),
                host_factor: 1.0,
                device_factor: 1.0,
            }
        };
        Self {
            job,
            programs: (0..job.layout.stages).map(|stage| program::of_stage(job, stage)).collect(),
            ranks: (0..count).map(rank).collect(),
            arrivals: Axis::ALL.map(|_| vec![Vec::new(); count as usize]),
            runnable: Vec::new(),
        }
    }

    pub fn run_step(&mut self, step: u32) {
        for number in 0..self.job.layout.ranks() {
            self.begin_step(number, step);
            self.runnable.push(number);
        }
        while let Some(number) = self.runnable.pop() {
            while self.advance(number) {}
        }
    }

    /// Does what comes between the last optimizer step and this step's first launch.
    fn begin_step(&mut self, number: u32, step: u32) {
        let Job { layout, work, accelerator, routine, faults, .. } = self.job;
        let rank = &mut self.ranks[number as usize];
        (rank.step_start_ns, rank.next, rank.kernel_ns) = (rank.host_ns, 0, 0);
        rank.synchronised_ns = None;
        rank.enqueues_ns.clear();
        rank.activities.clear();
        let (factor, queued) = rank.host_noise.next_step();
        rank.host_factor = factor * if step < routine.warm_up_steps { WARM_UP } else { 1.0 };
        rank.device_factor = rank.device_noise.next_step().0;

        let is_due = |every: u32| step > 0 && step.is_multiple_of(every);
        let [evaluation, checkpoint] =
            [routine.evaluation, routine.checkpoint].map(|it| it.filter(|it| is_due(it.every)));
        if accelerator
            .is_some_and(|it| is_due(it.sync_every) || evaluation.or(checkpoint).is_some())
        {
            rank.wait(Activity::Synchronize, rank.queue.back().copied().unwrap_or(0));
            rank.synchronised_ns = Some(rank.host_ns);
        }
        if let Some(Periodic { ms, .. }) = evaluation {
            rank.spend(
                Activity::Evaluate,
                ms * if accelerator.is_some() { rank.device_factor } else { factor },
            );
        }
        if let Some(Periodic { ms, .. }) = checkpoint.filter(|_| number == 0) {
            rank.spend(Activity::Save, ms * factor);
        }
        if layout.place(Axis::Stages, number) == 0 {
            rank.spend(Activity::Load, work.data_ms * rank.host_factor);
        }
        rank.spend(
            Activity::Preempted,
            queued * accelerator.map_or(work.compute_ms, |it| it.launch_ms),
        );
        for fault in faults {
            let ms = fault.ms_in(number, step);
            match fault.kind {
                FaultKind::Gc => rank.spend(Activity::Collect, ms * factor),
                FaultKind::Data => rank.spend(Activity::Load, ms * factor),
                FaultKind::Io => rank.spend(Activity::SyncFile, ms * factor),
                FaultKind::Compute => rank.spend(Activity::ExtraWork, ms * factor),
                FaultKind::CpuContention => rank.spend(Activity::Preempted, ms * factor),
                FaultKind::Device => {
                    rank.device_factor *= 1.0 + ms / (work.compute_ms + work.optimizer_ms)
                }
            }
        }
    }

    /// Runs a rank's next operation, and returns whether it can go on.
    fn advance(&mut self, number: u32) -> bool {
        let Job { layout, work, accelerator, .. } = self.job;
        let (program, rank) = (
            &self.programs[layout.place(Axis::Stages, number) as usize],
            &mut self.ranks[number as usize],
        );
        let Some(&op) = program.get(rank.next) else { return false };
        let is_launched = rank.ready_ns.is_some();
        if let Some(accelerator) = accelerator.filter(|_| !is_launched) {
            if rank.queue.len() as f64 >= accelerator.queue_steps * program.len() as f64 {
                let room_ns = rank.queue.pop_front().unwrap_or(0);
                rank.wait(Activity::WaitInLaunch, room_ns);
            }
            let part_of =
                if let Op::Kernel { part_of, .. } = op { part_of } else { Activity::Backward };
            rank.spend(part_of, rank.host_factor * accelerator.launch_ms / program.len() as f64);
            if !matches!(op, Op::Kernel { .. }) {
                rank.enqueues_ns.push(rank.host_ns);
            }
        }
        let ready_ns =
            *rank.ready_ns.get_or_insert(rank.host_ns.max(rank.queue.back().copied().unwrap_or(0)));
        let network_ns = nanoseconds(work.collective_ms);
        match op {
            Op::Kernel { part_of, ms } if accelerator.is_none() => {
                rank.spend(part_of, ms * rank.host_factor);
                (rank.ready_ns, rank.next) = (None, rank.next + 1);
            }
            Op::Kernel { ms, .. } => {
                let ns = nanoseconds(ms * rank.device_factor);
                rank.kernel_ns += ns;
                self.complete(number, ready_ns + ns);
            }
            Op::Send { is_forward } => {
                let stride = layout.stride(Axis::Stages);
                let peer = if is_forward { number + stride } else { number - stride };
                self.ranks[peer as usize].inbox[usize::from(is_forward)]
                    .push_back(ready_ns + network_ns);
                self.runnable.push(peer);
                self.complete(number, ready_ns);
            }
            Op::Receive { is_forward } => {
                let Some(arrival_ns) = rank.inbox[usize::from(is_forward)].pop_front() else {
                    return false;
                };
                self.complete(number, arrival_ns.max(ready_ns));
            }
            Op::Collective(_) if is_launched => return false,
            Op::Collective(axis) => {
                let arrived =
                    &mut self.arrivals[axis as usize][layout.leader(axis, number) as usize];
                arrived.push(number);
                if arrived.len() < layout.size(axis) as usize {
                    return false;
                }
                let members = mem::take(arrived);
                let last_ns =
                    members.iter().filter_map(|&it| self.ranks[it as usize].ready_ns).max();
                members.iter().for_each(|&it| self.complete(it, last_ns.unwrap_or(0) + network_ns));
                self.runnable.extend(members);
            }
        }
        true
    }

    fn complete(&mut self, number: u32, end_ns: u64) {
        let rank = &mut self.ranks[number as usize];
        (rank.ready_ns, rank.next) = (None, rank.next + 1);
        if self.job.accelerator.is_some() {
            rank.queue.push_back(end_ns);
        } else {
            rank.wait(Activity::WaitForPeers, end_ns);
            rank.synchronised_ns = Some(end_ns);
        }
    }
}

impl Rank {
    fn spend(&mut self, activity: Activity, ms: f64) {
        self.wait(activity, self.host_ns + nanoseconds(ms));
    }

    fn wait(&mut self, activity: Activity, until_ns: u64) {
        if until_ns > self.host_ns {
            let start_ns = mem::replace(&mut self.host_ns, until_ns);
            match self.activities.last_mut() {
                Some((last, times)) if *last == activity => times.end = until_ns,
                _ => self.activities.push((activity, start_ns..until_ns)),
            }
        }
    }
}

fn nanoseconds(ms: f64) -> u64 {
    (ms * 1e6) as u64
}
