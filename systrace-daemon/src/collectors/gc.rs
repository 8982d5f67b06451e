//! The `gc` collector: a span from each write of the collector's `collecting` flag to the next.
//!
//! CPython also sets that flag to see whether a collection is due. Its statistics tell whether
//! there was one, and of which generation.

use std::sync::Arc;

use systrace_common::{
    event::{Collection, Kind},
    watch::{GENERATIONS, GenerationStats},
};
use systrace_recording::{End, Event, Role, Value, arg, proto::loss::Cause};

use super::{Context, GC, Handler, OpenSpans, Output, Setup, Update};
use crate::{catalog::Catalog, kernel::KernelEvent, stacks::PendingStack};

type Stats = [GenerationStats; GENERATIONS];

struct Attempt {
    span: Event,
    stats: Stats,
    stack: PendingStack,
}

pub struct Gc {
    process: u32,
    name: Arc<str>,
    /// From 3.13, a thread writes the flag also when it finds that another collects already.
    attempts: Vec<Attempt>,
    /// The total of collections when the last one ended, and that time.
    total: Option<(u64, u64)>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Gc::new(setup.process))
}

impl Handler for Gc {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        match (event.header.kind, event.read()) {
            (Kind::GC_BEGIN, Some(collection)) => {
                self.begin(collection, || context.stacks.stack(), out)
            }
            (Kind::GC_END, Some(collection)) => self.end(collection, out),
            (Kind::EXEC, _) => {
                self.end_all(End::Exited, Some(event.header.time_ns), context.catalog, out)
            }
            _ => {}
        }
    }

    fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {
        if let Update::Switched { collector: GC, is_on: false } = update {
            self.end_all(End::Lost, None, catalog, out);
        }
    }

    fn end_all(&mut self, how: End, time_ns: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        self.total = None;
        let first = self.attempts.drain(..).next();
        out.extend(first.map(|it| Output::Stacked(it.span.ended(how, time_ns), it.stack)));
    }

    fn list_open(&self, _: &Catalog, open: &mut OpenSpans) {
        let first = self.attempts.first().map(|it| it.stack.attach_if_ready(it.span.clone()));
        open.for_ledger.spans.extend(first);
    }
}

impl Gc {
    fn new(process: u32) -> Self {
        Self { process, name: "garbage collection".into(), attempts: Vec::new(), total: None }
    }

    fn begin(
        &mut self,
        event: &Collection,
        stack: impl FnOnce() -> PendingStack,
        out: &mut Vec<Output>,
    ) {
        let (tid, stats) = (event.header.tid, event.stats);
        if self.attempts.iter().any(|attempt| attempt.span.tid == tid) {
            return;
        }
        if let Some((before, since_ns)) =
            self.total.take().filter(|&(before, _)| total(&stats) > before)
        {
            let (count, during) = (total(&stats) - before, since_ns..event.header.time_ns);
            out.push(Output::Missed { collector: GC, cause: Cause::Unwatched, count, during });
        }
        let span =
            Event::open_span(self.process, tid, event.header.time_ns, self.name.clone(), Role::Gc);
        self.attempts.push(Attempt { span, stats, stack: stack() });
    }

    fn end(&mut self, event: &Collection, out: &mut Vec<Output>) {
        let is_its_own = |attempt: &Attempt| attempt.span.tid == event.header.tid;
        let attempt = self.attempts.drain(..).find(is_its_own);
        let Some(Attempt { mut span, stats, stack }) = attempt else { return };
        self.total = Some((total(&event.stats), event.header.time_ns));

        let mut generations = (0..).zip(stats.iter().zip(event.stats));
        let Some((generation, (before, after))) = generations
            .find(|(_, (before, after))| after.collections == before.collections.wrapping_add(1))
        else {
            return;
        };
        let counts = [
            (arg::GENERATION, generation),
            (arg::COLLECTED, after.collected.wrapping_sub(before.collected)),
            (arg::UNCOLLECTABLE, after.uncollectable.wrapping_sub(before.uncollectable)),
        ];
        span.args
            .extend(counts.map(|(name, count)| (name.into(), Value::Integer(count.cast_signed()))));
        out.push(Output::Stacked(span.ended(End::Returned, Some(event.header.time_ns)), stack));
    }
}

fn total(stats: &Stats) -> u64 {
    stats.iter().fold(0, |total, generation| total.wrapping_add(generation.collections))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable as _;

    use super::*;

    /// Plays a thread's begin (`+`) or end, with the collections of generation 1 so far.
    fn play(writes: &[(u32, char, u64)]) -> Vec<String> {
        let (mut gc, mut out) = (Gc::new(1), Vec::new());
        for (time_ns, &(tid, edge, collections)) in (0..).zip(writes) {
            let mut event = Collection::zeroed();
            (event.header.tid, event.header.time_ns) = (tid, time_ns);
            event.stats[1] =
                GenerationStats { collections, collected: 10 * collections, uncollectable: 0 };
            if edge == '+' {
                gc.begin(&event, PendingStack::missed, &mut out);
            } else {
                gc.end(&event, &mut out);
            }
        }
        let describe = |output: &Output| match output.event() {
            Some(span) => format!(
                "{} {}..{:?} {:?}",
                span.tid,
                span.start_ns,
                span.end_ns(),
                [&span.args[0].1, &span.args[1].1]
            ),
            None => format!("{output:?}"),
        };
        out.iter().map(describe).collect()
    }

    #[test]
    fn only_what_changes_the_statistics_is_a_collection() {
        let writes = [(1, '+', 5), (1, '-', 5), (1, '+', 5), (2, '+', 5), (1, '+', 5), (1, '-', 6)];
        assert_eq!(play(&writes), ["1 2..Some(5) [Integer(1), Integer(10)]"]);
    }

    #[test]
    fn collections_on_a_thread_that_is_not_watched_are_counted() {
        let missed = play(&[(1, '+', 5), (1, '-', 5), (1, '+', 8)]).concat();
        assert!(missed.ends_with("cause: Unwatched, count: 3, during: 1..2 }"), "{missed}");
    }

    #[test]
    fn a_thread_that_found_another_collecting_has_begun_nothing() {
        let writes = [(2, '+', 5), (1, '-', 6), (2, '+', 6), (2, '-', 7)];
        assert_eq!(play(&writes), ["2 2..Some(3) [Integer(1), Integer(10)]"]);
    }
}
