//! The `stacks` collector: a sample for each tick that finds a thread running or blocked.
//!
//! Most threads of a job sleep in one place for long, so ticks in one wait share a record.

use std::{collections::BTreeMap, sync::Arc};

use aya::programs::perf_event::SoftwareEvent;
use systrace_common::event::Kind;
use systrace_recording::{End, Event, Sample, proto::loss::Cause};

use super::{Context, Handler, Output, STACKS, Setup, Update};
use crate::{
    catalog::Catalog,
    kernel::{Hook, KernelEvent, Requirement},
    stacks::{Tick, Wait},
};

/// A lapse of the sampler that is longer than this is recorded.
const MAX_LAPSE_NS: u64 = 1_000_000_000;

pub static HOOK: Hook = Hook {
    requires: Some(Requirement::Stacks),
    perf_event: Some(("sample", SoftwareEvent::CpuClock, None)),
    ..Hook::EMPTY
};

struct Run {
    wait: Arc<Wait>,
    /// The time of the first tick that is not recorded yet.
    start_ns: u64,
    /// The time of the last tick that had it.
    seen_ns: u64,
    count: u64,
}

pub struct Samples {
    process: u32,
    period_ns: u64,
    /// By thread.
    runs: BTreeMap<u32, Run>,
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
            Update::Flush { now_ns, .. } => {
                self.notice_lapse(now_ns, out);
                self.flush(out);
            }
            _ => {}
        }
    }

    fn end_all(&mut self, _: End, _: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        self.flush(out);
    }
}

impl Samples {
    fn new(process: u32, period_ns: u64) -> Self {
        Self { process, period_ns, runs: BTreeMap::new(), ticked_ns: None }
    }

    fn tick(&mut self, tick: &Tick, out: &mut Vec<Output>) {
        self.notice_lapse(tick.time_ns, out);
        // A new wait also stands for the ticks that were not its process's turn.
        let skipped_ns = u64::from(tick.periods.saturating_sub(1)) * self.period_ns;
        let earliest_ns = self.ticked_ns.map_or(u64::MAX, |ns| ns + self.period_ns);
        let start_ns = tick.time_ns.saturating_sub(skipped_ns).max(earliest_ns).min(tick.time_ns);
        self.ticked_ns = self.ticked_ns.max(Some(tick.time_ns));

        let mut ended = Vec::new();
        for (wait, _) in &tick.waits {
            let new = || Run { wait: wait.clone(), start_ns, seen_ns: start_ns, count: 0 };
            let run = self.runs.entry(wait.tid).or_insert_with(new);
            if !Arc::ptr_eq(&run.wait, wait) {
                ended.push(std::mem::replace(run, new()));
            }
            // A tick that the daemon was too busy for would have found the same wait.
            run.count = (tick.time_ns + self.period_ns * 3 / 2).saturating_sub(run.start_ns)
                / self.period_ns;
            run.seen_ns = tick.time_ns;
        }
        ended.extend(self.runs.extract_if(.., |_, run| run.seen_ns != tick.time_ns).map(|it| it.1));
        out.extend(ended.iter().filter_map(|run| self.record(run)));
    }

    /// Records the waits that go on, as far as they have come.
    fn flush(&mut self, out: &mut Vec<Output>) {
        out.extend(self.runs.values().filter_map(|run| self.record(run)));
        for run in self.runs.values_mut() {
            run.start_ns += std::mem::take(&mut run.count) * self.period_ns;
        }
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

    fn record(&self, run: &Run) -> Option<Output> {
        let sample = Sample { is_blocked: true, period_ns: self.period_ns, count: run.count };
        let event = Event::sample(self.process, run.wait.tid, run.start_ns, sample);
        (run.count > 0).then(|| Output::Stacked(event, run.wait.stack.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stacks::PendingStack;

    #[test]
    fn a_worker_that_takes_turns_is_covered_without_a_gap_or_an_overlap() {
        let (mut samples, mut out) = (Samples::new(1, 10), Vec::new());
        for (time_ns, periods) in [(100, 4), (140, 4), (160, 4), (170, 1)] {
            let wait = Arc::new(Wait { tid: 7, python: None, stack: PendingStack::missed() });
            let waits = vec![(wait, true)];
            samples.tick(
                &Tick { pid: 1, process: 1, time_ns, periods, read_ns: time_ns, waits },
                &mut out,
            );
        }
        samples.flush(&mut out);
        let run = |event: &Event| (event.start_ns, event.as_sample().unwrap().count);
        let runs = Vec::from_iter(out.iter().filter_map(Output::event).map(run));
        assert_eq!(runs, [(100, 1), (110, 4), (150, 2), (170, 1)]);
    }

    #[test]
    fn every_tick_of_a_wait_is_recorded_once() {
        let wait = || Arc::new(Wait { tid: 7, python: None, stack: PendingStack::missed() });
        let (long, short) = (wait(), wait());
        let (mut samples, mut out) = (Samples::new(1, 10), Vec::new());
        // The tick at 130 is missed.
        for (time_ns, wait) in
            [(100, &long), (111, &long), (119, &long), (140, &long), (150, &short)]
        {
            let waits = vec![(wait.clone(), true)];
            samples.tick(
                &Tick { pid: 1, process: 1, time_ns, periods: 1, read_ns: time_ns, waits },
                &mut out,
            );
            if time_ns == 111 {
                samples.flush(&mut out);
                samples.flush(&mut out);
            }
        }
        samples.flush(&mut out);
        let events = out.iter().filter_map(Output::event);
        let runs: Vec<_> =
            events.map(|event| (event.start_ns, event.as_sample().unwrap().count)).collect();
        assert_eq!(runs, [(100, 2), (120, 3), (150, 1)]);

        out.clear();
        [MAX_LAPSE_NS, 2 * MAX_LAPSE_NS, 2 * MAX_LAPSE_NS + 1]
            .into_iter()
            .for_each(|now_ns| samples.notice_lapse(now_ns, &mut out));
        assert!(
            matches!(&out[..], [Output::Missed { during, .. }] if *during == (150..2 * MAX_LAPSE_NS))
        );
    }
}
