//! `GIL/`. sysTrace times `take_gil` and `drop_gil`; we time the waits and the turns between them.

use std::io;

use serde_json::json;
use systrace_recording::{Event, Job, Role};

use super::{Output, Owner, microseconds, omissions};

pub const GIL: &str = "GIL";
const WINDOW: &str = "gil-handover";

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Spell {
    tid: u32,
    start_ns: u64,
    /// A turn whose release was not seen has none.
    end_ns: Option<u64>,
    /// For a turn: since when turns were being recorded. An older wait led to another.
    window_ns: Option<u64>,
}

#[derive(Default)]
pub struct Handovers(Vec<Spell>);

impl Handovers {
    pub fn add(&mut self, job: &Job, span: &Event, output: &mut Output) {
        let (tid, start_ns) = (span.tid, job.unix_ns(span.start_ns));
        let (end_ns, window_ns) = if span.role() == Some(Role::GilWait) {
            let Some((_, end_ns)) = output.edges(job, span) else { return };
            (Some(end_ns), None)
        } else {
            output.omissions.count(omissions::INSTANT_HANDOVER);
            let is_opening = |time_ns, name: &str| name == WINDOW && time_ns <= span.start_ns;
            let opening = job.changes.iter().rfind(|it| is_opening(it.time_ns, &it.collector));
            let end_ns = span.end_ns().filter(|_| !span.estimated);
            (
                end_ns.map(|it| job.unix_ns(it)),
                Some(opening.map_or(0, |it| job.unix_ns(it.time_ns))),
            )
        };
        self.0.push(Spell { tid, start_ns, end_ns, window_ns });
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
                output.drafts.append(file, entry.to_string().as_bytes())
            })
        };
        let mut spells = self.0.into_iter().peekable();
        while let Some(spell @ Spell { tid, start_ns, .. }) = spells.next() {
            let ends_the_wait =
                |next: &Spell| next.tid == tid && next.window_ns.is_some_and(|it| it <= start_ns);
            let turn =
                if spell.window_ns.is_some() { Some(spell) } else { spells.next_if(ends_the_wait) };
            let taken_ns = turn.map(|turn| turn.start_ns).or(spell.end_ns);
            call("take_gil", tid, start_ns, taken_ns.unwrap_or(start_ns))?;
            if let Some(end_ns) = turn.and_then(|turn| turn.end_ns) {
                call("drop_gil", tid, end_ns, end_ns)?;
            }
        }
        Ok(())
    }
}
