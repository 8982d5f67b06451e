//! `GIL/`. sysTrace times `take_gil` and `drop_gil`; we time the waits and the turns between them.

use std::io;

use serde_json::json;
use systrace_recording::{Event, History, Role};

use super::{Output, Owner, microseconds, omissions};

pub const GIL: &str = "GIL";
const WINDOW: &str = "gil-handover";

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct GilSpan {
    tid: u32,
    start_ns: u64,
    /// A turn whose release was not seen has none.
    end_ns: Option<u64>,
    /// For a turn: since when turns were being recorded. An older wait led to another.
    window_ns: Option<u64>,
}

#[derive(Default)]
pub struct Handovers(Vec<GilSpan>);

impl Handovers {
    pub fn add(&mut self, node: &History, span: &Event, output: &mut Output) {
        let (tid, start_ns) = (span.tid, node.unix_ns(span.start_ns));
        let (end_ns, window_ns) = if span.role() == Some(Role::GilWait) {
            let Some((_, end_ns)) = output.edges(node, span) else { return };
            (Some(end_ns), None)
        } else {
            output.omissions.count(omissions::INSTANT_HANDOVER);
            let is_opening = |time_ns, name: &str| name == WINDOW && time_ns <= span.start_ns;
            let opening = node.changes.iter().rfind(|it| is_opening(it.time_ns, &it.collector));
            let end_ns = span.end_ns().filter(|_| !span.estimated);
            let window_ns = opening.map_or(0, |it| node.unix_ns(it.time_ns));
            (end_ns.map(|it| node.unix_ns(it)), Some(window_ns))
        };
        self.0.push(GilSpan { tid, start_ns, end_ns, window_ns });
    }

    pub fn finish(mut self, owner: &Owner, output: &mut Output) -> io::Result<()> {
        self.0.sort_unstable();
        let mut call = |name: &str, tid: u32, start_ns: u64, end_ns: u64| {
            [("B", start_ns), ("E", end_ns)].into_iter().try_for_each(|(phase, time_ns)| {
                let entry = json!({
                    "name": name, "ph": phase, "ts": microseconds(time_ns),
                    "pid": owner.number.to_string(), "tid": format!("{GIL}_{tid}"),
                });
                let file = owner.chrome_trace(GIL, "[\n", "\n]\n");
                output.files.append(file, entry.to_string().as_bytes())
            })
        };
        let mut spans = self.0.into_iter().peekable();
        while let Some(span @ GilSpan { tid, start_ns, .. }) = spans.next() {
            let ends_the_wait =
                |next: &GilSpan| next.tid == tid && next.window_ns.is_some_and(|it| it <= start_ns);
            let turn =
                if span.window_ns.is_some() { Some(span) } else { spans.next_if(ends_the_wait) };
            let taken_ns = turn.map(|turn| turn.start_ns).or(span.end_ns);
            call("take_gil", tid, start_ns, taken_ns.unwrap_or(start_ns))?;
            if let Some(end_ns) = turn.and_then(|turn| turn.end_ns) {
                call("drop_gil", tid, end_ns, end_ns)?;
            }
        }
        Ok(())
    }
}
