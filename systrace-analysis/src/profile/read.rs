//! Making a profile from a rank's events.

use std::{collections::VecDeque, ops::Range};

use foldhash::HashMap;
use systrace_recording::{
    Column, Event, Frame, Inside, Language, NodeRecording, Role, Sample, arg, incident,
    ledger::COLUMNS,
    proto::{LedgerRow, Process, process::Part},
};

use super::{Moment, Profile, Span, Stage, WorkerTime};
use crate::{
    Scope,
    catalog::{Labeller, Labels},
    goodput::ordinary_steps,
    intervals::Intervals,
    lines::{ShortStacks, waits_on_queue},
    source::each_overlapping_event,
};

/// However long they take, at least this many steps are read.
const MIN_STEPS: usize = crate::compare::MIN_STEPS;
/// This is hours of samples at the usual rate.
const MAX_MOMENTS: usize = 1 << 20;
const ROLES: [Role; 11] = [
    Role::Data,
    Role::Forward,
    Role::Backward,
    Role::Optimizer,
    Role::Gc,
    Role::PeerWait,
    Role::DeviceWait,
    Role::RunQueue,
    Role::Paging,
    Role::GilWait,
    Role::LockWait,
];

struct Reader {
    profile: Profile,
    tid: u32,
    labeller: Labeller,
    stacks: ShortStacks,
    /// By its lines, the labels of the running samples that had native frames. They take turns to stand
    /// for those without, or a mistake that only native frames show would seem to cost far less.
    running_labels: HashMap<*const Frame, VecDeque<Labels>>,
    /// When another of the rank's threads was found waiting for the device.
    device_waits: Vec<Range<u64>>,
}

impl Profile {
    /// Of the ordinary steps in the last `length_ns` of `scope`.
    pub fn of_latest(
        node: &NodeRecording,
        rank: &Process,
        scope: &Scope,
        length_ns: u64,
    ) -> Option<Self> {
        let (steps, _) = ordinary_steps(node, rank, scope);
        let oldest_ns = steps.last()?.end_ns.saturating_sub(length_ns);
        let first = steps.partition_point(|row| row.start_ns < oldest_ns);
        let first = first.min(steps.len().saturating_sub(MIN_STEPS));
        Self::of(node, rank, steps[first..].iter().copied().cloned().collect())
    }

    /// Of some time, which is taken for one step.
    pub fn during(node: &NodeRecording, rank: &Process, times: Range<u64>) -> Option<Self> {
        let tid = node.ledger(rank.id).last().map_or(rank.pid, |row| row.tid);
        let row =
            LedgerRow { tid, start_ns: times.start, end_ns: times.end, ..LedgerRow::default() };
        Self::of(node, rank, vec![row])
    }

    /// `steps` must be in order. `None` if they have no events.
    pub fn of(node: &NodeRecording, rank: &Process, steps: Vec<LedgerRow>) -> Option<Self> {
        let times = Intervals::from_iter(steps.iter().map(|row| row.start_ns..row.end_ns));
        let (extent, tid) = (times.first()?.start..times.last()?.end, steps.last()?.tid);
        let affinity = node.affinities.get(&rank.id);
        let is_alive = |it: &&Process| {
            it.start_ns < extent.end && it.exit_ns.is_none_or(|ns| ns > extent.start)
        };
        let alive = || node.processes.values().filter(is_alive);
        let shares_cpus = |other: &&Process| {
            let both = node.affinities.get(&other.id).zip(affinity);
            other.part() == Part::Rank
                && both.is_some_and(|(its, own)| its.cpus.iter().any(|it| own.cpus.contains(it)))
        };
        let profile = Self {
            rank: rank.clone(),
            host: node.host.clone(),
            steps,
            times,
            children: alive()
                .filter(|it| it.lead == rank.id && it.id != rank.id)
                .cloned()
                .collect(),
            job_pids: alive().map(|it| it.pid).collect(),
            affinity: affinity.cloned(),
            devices: node.devices_of(rank.id).cloned().collect(),
            ranks_on_cpus: alive().filter(shares_cpus).count().max(1),
            ranks_on_node: alive().filter(|it| it.part() == Part::Rank).count(),
            moments: Vec::new(),
            spans: Vec::new(),
            pool_threads: <_>::default(),
            workers: <_>::default(),
            peers: Vec::new(),
        };
        let (labeller, stacks, running_labels, device_waits) = Default::default();
        let mut reader = Reader { profile, tid, labeller, stacks, running_labels, device_waits };
        each_overlapping_event(node, rank, extent, |event| reader.add(&event));
        let mut profile = reader.profile;
        profile.moments.sort_by_key(|moment| moment.time_ns);
        // The events of the oldest steps may have been deleted.
        let starts = profile.spans.iter().map(|it| it.times.start);
        let first_ns = starts.chain(profile.moments.first().map(|it| it.time_ns)).min()?;
        profile.steps.retain(|row| row.end_ns > first_ns);
        profile.times = profile.times.within(profile.steps.first()?.start_ns..u64::MAX).collect();
        profile.trim_forward_passes();
        profile.place_moments();
        profile.follow_backward(&reader.device_waits.into_iter().collect());
        profile.hide_moments();
        Some(profile)
    }

    /// Gives each moment the stage and the column whose spans it lies in.
    fn place_moments(&mut self) {
        let times =
            |role: Option<Role>| self.times_of(role.into_iter().flat_map(|it| self.own_spans(it)));
        let stages = [Stage::Data, Stage::Backward, Stage::Forward, Stage::Optimizer];
        let (stages, columns) =
            (stages.map(|it| (it, times(it.role()))), COLUMNS.map(|it| (it, times(it.role()))));
        let count = self.moments.len();
        for (index, moment) in self.moments.iter_mut().enumerate() {
            moment.progress = index as f32 / count as f32;
            let stage = stages.iter().find(|(_, times)| times.has(moment.time_ns));
            moment.stage = stage.map_or(moment.stage, |(stage, _)| moment.stage.min(*stage));
            let column = columns.iter().find(|(_, times)| times.has(moment.time_ns));
            moment.column = column.map_or(moment.column, |(column, _)| *column);
        }
    }

    /// On an accelerator the thread that steps sleeps while another runs the backward pass.
    fn follow_backward(&mut self, device_waits: &Intervals) {
        let is_asleep =
            |it: &&mut Moment| it.is_behind_backward && it.column == Column::Unexplained;
        for moment in self.moments.iter_mut().filter(is_asleep) {
            let is_waiting = device_waits.has(moment.time_ns);
            moment.column = if is_waiting { Column::DeviceWait } else { Column::Running };
        }
    }

    /// A device that the host runs ahead of is idle only from a synchronisation to the next launch.
    fn hide_moments(&mut self) {
        if !self.runs_ahead() {
            return;
        }
        let idle = self.idle_times();
        self.moments.iter_mut().for_each(|it| it.is_hidden = !idle.has(it.time_ns));
    }

    /// From the end of each wait for the device until the next pass or update begins.
    pub(crate) fn idle_times(&self) -> Intervals {
        let passes = [Role::Forward, Role::Backward, Role::Optimizer];
        let spans =
            passes.into_iter().flat_map(|role| self.own_spans(role)).map(|it| it.times.clone());
        let launches = |it: &&Moment| it.stage == Stage::Forward || it.column == Column::DeviceWait;
        let samples = self.moments.iter().filter(launches).map(|it| it.time_ns..it.time_ns + 1);
        let busy = Intervals::from_iter(spans.chain(samples));
        let until_busy = |sync: &Span| {
            sync.times.end
                ..busy.within(sync.times.end..u64::MAX).next().map_or(u64::MAX, |it| it.start)
        };
        Intervals::from_iter(self.own_spans(Role::DeviceWait).map(until_busy)).and(&self.times)
    }
}

impl Reader {
    fn add(&mut self, event: &Event) {
        let is_of_rank = event.process == self.profile.rank.id;
        let is_own = is_of_rank && event.tid == self.tid;
        if let Some(sample) = event.as_sample() {
            match is_own {
                true => self.add_moments(event, sample),
                false if self.profile.times.has(event.start_ns) => {
                    self.add_other(event, sample, is_of_rank)
                }
                false => {}
            }
        } else if let Some((role, end_ns)) = event.role().zip(event.end_ns()) {
            let is_wanted = is_own && ROLES.contains(&role)
                || (is_own || !is_of_rank) && matches!(role, Role::Io | Role::Paging);
            self.profile.spans.extend(is_wanted.then(|| Span {
                times: event.start_ns..end_ns,
                role,
                is_own,
                is_estimated: event.estimated,
                name: event.name.clone(),
                path: event.text(arg::PATH).cloned(),
                neighbour_pid: event.number(arg::NEIGHBOUR_PID),
                is_throttled: event.arg(arg::THROTTLED).is_some(),
            }));
        } else if is_own && [incident::SOCKET_WAIT, incident::LONG_WAIT].contains(&&*event.name) {
            self.profile
                .peers
                .extend(event.text(incident::ADDRESS).map(|it| (event.start_ns, it.clone())));
        }
    }

    fn add_moments(&mut self, event: &Event, Sample { is_blocked, period_ns, count }: Sample) {
        let frames = event.stack.as_deref().unwrap_or_default();
        let mut labels = self.labeller.of_stack(frames);
        labels.mistake =
            self.labeller.of_stack(frames.iter().take_while(|it| !it.is_users())).mistake;
        labels.wait = labels.wait.filter(|_| event.inside() != Some(Inside::PeerWait));
        labels.is_thread_pool = self.is_in_pool_runtime(frames);
        let stack = self.stacks.intern(frames);
        let own_labels = labels;
        if let Some(lines) = stack.as_ref().filter(|_| !is_blocked) {
            let known = self.running_labels.entry(lines.as_ptr()).or_default();
            if event.arg(arg::STACK_PYTHON_ONLY).is_none() {
                known.push_back(labels);
            } else if let Some(borrowed) = known.pop_front() {
                known.push_back(borrowed);
                labels = borrowed;
            }
        }
        let moment = Moment {
            time_ns: event.start_ns,
            ns: period_ns,
            progress: 0.0,
            stack,
            labels,
            has_borrowed_labels: labels != own_labels,
            is_blocked,
            is_behind_backward: is_blocked && event.inside() == Some(Inside::Backward),
            stage: if labels.is_forward { Stage::Forward } else { Stage::Other },
            column: match event.inside() {
                Some(Inside::Launch | Inside::DeviceWait) => Column::DeviceWait,
                _ if is_blocked => Column::Unexplained,
                _ => Column::Running,
            },
            is_hidden: false,
        };
        let Profile { moments, times, .. } = &mut self.profile;
        let end_ns = event.start_ns.saturating_add(count.saturating_mul(period_ns));
        let ticks = times.within(event.start_ns..end_ns).flat_map(|part| {
            let skipped_ns =
                (part.start - event.start_ns).div_ceil(period_ns).saturating_mul(period_ns);
            (event.start_ns.saturating_add(skipped_ns)..part.end).step_by(period_ns as usize)
        });
        let room = MAX_MOMENTS - moments.len();
        moments.extend(ticks.take(room).map(|time_ns| Moment { time_ns, ..moment.clone() }));
    }

    fn add_other(&mut self, event: &Event, sample: Sample, is_of_rank: bool) {
        let running_ns = if sample.is_blocked { 0 } else { sample.period_ns };
        let frames = event.stack.as_deref().unwrap_or_default();
        if is_of_rank && matches!(event.inside(), Some(Inside::Launch | Inside::DeviceWait)) {
            let start_ns = event.start_ns.saturating_sub(sample.period_ns / 2);
            let length_ns = sample.period_ns.saturating_mul(sample.count);
            self.device_waits.push(start_ns..start_ns.saturating_add(length_ns));
        }
        if !is_of_rank {
            let Some(stack) = self.stacks.intern(frames) else { return };
            if self.labeller.of_stack(&*stack).is_data_worker {
                let WorkerTime { running_ns: running, busy_ns } =
                    self.profile.workers.entry(event.process).or_default();
                let all_ns = sample.period_ns.saturating_mul(sample.count);
                *running = running.saturating_add(running_ns);
                *busy_ns = busy_ns.saturating_add(if waits_on_queue(&stack) { 0 } else { all_ns });
            }
        } else if frames.iter().all(|it| it.lang != Language::Python)
            && self
                .labeller
                .of_stack(frames.iter().filter(|it| it.lang == Language::Native))
                .is_thread_pool
        {
            let working_ns = if self.is_in_pool_runtime(frames) { 0 } else { running_ns };
            let sum_ns = self.profile.pool_threads.entry(event.tid).or_default();
            *sum_ns = sum_ns.saturating_add(working_ns);
        }
    }

    /// Whether it waits or spins for the other threads of a pool, and does none of their work.
    fn is_in_pool_runtime(&mut self, frames: &[Frame]) -> bool {
        let is_libc = |it: &&Frame| it.module.as_deref().is_some_and(|it| it.contains("/libc."));
        let innermost = frames.iter().find(|it| it.lang != Language::Kernel && !is_libc(it));
        self.labeller.of_stack(innermost).is_thread_pool
    }
}
