//! The `stacks` collector: a sample for each tick that finds a thread running or blocked.
//!
//! Most threads of a job sleep in one place for long, so ticks in one wait share a record.
//!
//! The timers are set on the CPUs that are online as the collector starts, so a CPU that comes
//! online later takes no samples.

use std::{collections::BTreeMap, sync::Arc};

use aya::programs::perf_event::SoftwareEvent;
use systrace_common::event::Kind;
use systrace_recording::{End, Event, Sample, proto::loss::Cause};

use super::{Context, Handler, Output, STACKS, Setup, Update};
use crate::{
    catalog::Catalog,
    kernel::{Hook, KernelEvent, Requirement},
    stacks::{Sighting, Tick, Wait},
};

/// A lapse of the sampler that is longer than this is recorded.
const MAX_LAPSE_NS: u64 = 1_000_000_000;
/// A wait that goes on in a thread that is out of focus is recorded in parts of this length.
const PART_NS: u64 = 5_000_000_000;

pub static HOOK: Hook = Hook {
    requires: Some(Requirement::Stacks),
    perf_event: Some(("sample", SoftwareEvent::CpuClock, None)),
    ..Hook::EMPTY
};

struct Run {
    wait: Arc<Wait>,
    /// The time of the first tick that is not recorded yet.
    start_ns: u64,
    is_in_focus: bool,
}

pub struct Samples {
    process: u32,
    period_ns: u64,
    /// By thread.
    runs: BTreeMap<u32, Run>,
    last_tick_ns: u64,
    /// The time of the last tick, or the end of the last lapse that was recorded.
    ticked_ns: Option<u64>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Samples::new(setup.process, setup.sample_period_ns))
}

impl Handler for Samples {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        if event.header.kind == Kind::SAMPLE {
            let sample = Sample { is_blocked: false, period_ns: self.period_ns, count: 1 };
            let sample =
                Event::sample(self.process, event.header.tid, event.header.time_ns, sample);
            out.push(Output::Stacked(sample, context.stacks.stack()));
        }
    }

    fn update(&mut self, update: &Update<'_>, _: &Catalog, out: &mut Vec<Output>) {
        match *update {
            Update::Tick(tick) => self.tick(tick, out),
            Update::Flush { now_ns, is_last } => {
                self.notice_lapse(now_ns, out);
                self.flush(
                    |run| is_last || run.is_in_focus || run.start_ns + PART_NS < now_ns,
                    out,
                );
            }
            _ => {}
        }
    }

    fn end_all(&mut self, _: End, _: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        self.flush(|_| true, out);
    }
}

impl Samples {
    fn new(process: u32, period_ns: u64) -> Self {
        Self { process, period_ns, runs: BTreeMap::new(), last_tick_ns: 0, ticked_ns: None }
    }

    fn tick(&mut self, tick: &Tick, out: &mut Vec<Output>) {
        self.notice_lapse(tick.time_ns, out);
        // A new wait also stands for the ticks that were not its process's turn.
        let skipped_ns = u64::from(tick.periods.saturating_sub(1)) * self.period_ns;
        let earliest_ns = self.ticked_ns.map_or(u64::MAX, |ns| ns + self.period_ns);
        let start_ns = tick.time_ns.saturating_sub(skipped_ns).max(earliest_ns).min(tick.time_ns);
        self.ticked_ns = self.ticked_ns.max(Some(tick.time_ns));

        for &Sighting { tid, ref wait, is_in_focus, .. } in &tick.sightings {
            if let Some((run, wait)) = self.runs.get_mut(&tid).zip(wait.as_ref())
                && Arc::ptr_eq(&run.wait, wait)
            {
                run.is_in_focus = is_in_focus;
                continue;
            }
            let ended = match wait.clone() {
                Some(wait) => self.runs.insert(tid, Run { wait, start_ns, is_in_focus }),
                None => self.runs.remove(&tid),
            };
            out.extend(
                ended.and_then(|mut it| it.record(self.process, self.period_ns, self.last_tick_ns)),
            );
        }
        self.last_tick_ns = tick.time_ns;
    }

    /// Records waits that go on, as far as they have come.
    fn flush(&mut self, is_due: impl Fn(&Run) -> bool, out: &mut Vec<Output>) {
        let due = self.runs.values_mut().filter(|run| is_due(run));
        out.extend(due.filter_map(|it| it.record(self.process, self.period_ns, self.last_tick_ns)));
    }

    /// The daemon may have been stopped, or held up by a process whose memory cannot be read.
    fn notice_lapse(&mut self, now_ns: u64, out: &mut Vec<Output>) {
        let is_long_ago =
            |ticked_ns: &u64| now_ns.saturating_sub(*ticked_ns) > self.period_ns + MAX_LAPSE_NS;
        if let Some(since_ns) = self.ticked_ns.filter(is_long_ago) {
            let (cause, count) = (Cause::SamplerLate, (now_ns - since_ns) / self.period_ns);
            out.push(Output::Missed { collector: STACKS, cause, count, during: since_ns..now_ns });
            self.ticked_ns = Some(now_ns);
        }
    }
}

impl Run {
    /// Gives out its ticks up to the one at `tick_ns`.
    fn record(&mut self, process: u32, period_ns: u64, tick_ns: u64) -> Option<Output> {
        // A tick that the daemon was too busy for would have found the same wait.
        let count = (tick_ns + period_ns * 3 / 2).saturating_sub(self.start_ns) / period_ns;
        let sample = Sample { is_blocked: true, period_ns, count };
        let event = Event::sample(process, self.wait.tid, self.start_ns, sample);
        self.start_ns += count * period_ns;
        (count > 0).then(|| Output::Stacked(event, self.wait.stack.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stacks::PendingStack;

    fn wait() -> Arc<Wait> {
        Arc::new(Wait { tid: 7, python: None, stack: PendingStack::missed() })
    }

    /// Without a wait, it does not look at the thread.
    fn tick(time_ns: u64, periods: u32, wait: Option<&Arc<Wait>>) -> Tick {
        let sighting = |wait: &Arc<Wait>| Sighting {
            tid: 7,
            wait: Some(wait.clone()),
            is_current: true,
            is_in_focus: true,
        };
        let sightings = Vec::from_iter(wait.map(sighting));
        Tick { pid: 1, process: 1, time_ns, periods, read_ns: time_ns, sightings }
    }

    fn runs(out: &[Output]) -> Vec<(u64, u64)> {
        let run = |event: &Event| (event.start_ns, event.as_sample().unwrap().count);
        out.iter().filter_map(Output::event).map(run).collect()
    }

    #[test]
    fn a_worker_that_takes_turns_is_covered_without_a_gap_or_an_overlap() {
        let (mut samples, mut out) = (Samples::new(1, 10), Vec::new());
        for (time_ns, periods) in [(100, 4), (140, 4), (160, 4), (170, 1)] {
            samples.tick(&tick(time_ns, periods, Some(&wait())), &mut out);
        }
        samples.flush(|_| true, &mut out);
        assert_eq!(runs(&out), [(100, 1), (110, 4), (150, 2), (170, 1)]);
    }

    #[test]
    fn every_tick_of_a_wait_is_recorded_once() {
        let (long, short) = (wait(), wait());
        let (mut samples, mut out) = (Samples::new(1, 10), Vec::new());
        // The tick at 130 is missed.
        for (time_ns, wait) in
            [(100, Some(&long)), (111, Some(&long)), (119, None), (140, None), (150, Some(&short))]
        {
            samples.tick(&tick(time_ns, 1, wait), &mut out);
            if time_ns == 111 {
                samples.flush(|_| true, &mut out);
                samples.flush(|_| true, &mut out);
            }
        }
        samples.flush(|_| true, &mut out);
        assert_eq!(runs(&out), [(100, 2), (120, 3), (150, 1)]);

        out.clear();
        [MAX_LAPSE_NS, 2 * MAX_LAPSE_NS, 2 * MAX_LAPSE_NS + 1]
            .into_iter()
            .for_each(|now_ns| samples.notice_lapse(now_ns, &mut out));
        assert!(
            matches!(&out[..], [Output::Missed { during, .. }] if *during == (150..2 * MAX_LAPSE_NS))
        );
    }
}
