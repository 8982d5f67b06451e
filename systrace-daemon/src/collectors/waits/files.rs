//! What a file call is about, and the `io-calls` window, which has them all.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use systrace_common::wait::{FileCall, MAX_NAME, MAX_PATH, Subject};
use systrace_recording::{End, Event, Role, arg, proto::FileTotal};

use crate::{
    collectors::Output,
    kernel::syscalls::{Flow, Known},
};

/// The limit between two flushes. A data set can have a file for each sample.
const MAX_FILES: usize = 256;
const OTHER_FILES: &str = "(other files)";

#[derive(Default)]
pub struct Files {
    /// By thread.
    calls: BTreeMap<u32, (Event, Flow)>,
    totals: HashMap<Arc<str>, FileTotal>,
}

impl Files {
    pub fn enter(&mut self, process: u32, call: &FileCall, out: &mut Vec<Output>) {
        let tid = call.header.tid;
        self.end_where(|its| its == tid, End::Lost, None, out);
        let flow = Known::of(&call.syscall).map(|known| known.flow);
        self.calls.extend(span_of(process, call).zip(flow).map(|call| (tid, call)));
    }

    /// Returns whether the thread is in a call, whose span then stands for the wait too.
    pub fn note_block(&mut self, tid: u32) -> bool {
        self.calls.get_mut(&tid).map(|(span, _)| span.set("blocked", true)).is_some()
    }

    /// Returns the call that the thread was in.
    pub fn leave(&mut self, tid: u32, time_ns: u64, value: i64) -> Option<Event> {
        let (mut span, flow) = self.calls.remove(&tid)?;
        span.set("returned", value);
        let moved = |wanted| u64::try_from(value).ok().filter(|_| flow == wanted).unwrap_or(0);
        let total = FileTotal {
            calls: 1,
            bytes_read: moved(Flow::In),
            bytes_written: moved(Flow::Out),
            ns: time_ns.saturating_sub(span.start_ns),
            ..FileTotal::default()
        };
        let has_room =
            |path: &&Arc<str>| self.totals.len() < MAX_FILES || self.totals.contains_key(*path);
        let path = span.text(arg::PATH).filter(has_room).cloned();
        self.totals.entry(path.unwrap_or_else(|| OTHER_FILES.into())).or_default().add(&total);
        Some(span.ended(End::Returned, Some(time_ns)))
    }

    pub fn end_where(
        &mut self,
        is_it: impl Fn(u32) -> bool,
        how: End,
        time_ns: Option<u64>,
        out: &mut Vec<Output>,
    ) {
        let ended = self.calls.extract_if(.., |&tid, _| is_it(tid));
        out.extend(ended.map(|(_, (span, _))| Output::RecordOnly(span.ended(how, time_ns), None)));
    }

    pub fn flush(&mut self, process: u32, out: &mut Vec<Output>) {
        let named =
            |(path, total): (Arc<str>, _)| FileTotal { process, path: path.to_string(), ..total };
        out.extend(self.totals.drain().map(named).map(Output::File));
    }
}

pub fn span_of(process: u32, call: &FileCall) -> Option<Event> {
    let (header, known) = (call.header, Known::of(&call.syscall)?);
    let mut span =
        Event::open_span(process, header.tid, header.time_ns, known.name().into(), Role::Io);
    let path = path_of(call, matches!(known.subject, Subject::DESCRIPTOR | Subject::CLOSE));
    if !path.is_empty() {
        span.set(arg::PATH, &*path);
    }
    known.bytes(&call.syscall).into_iter().for_each(|bytes| span.set(arg::BYTES, bytes));
    Some(span)
}

/// `…` stands for what did not fit.
fn path_of(call: &FileCall, is_in_parts: bool) -> String {
    let bytes = call.path.get(..call.length.saturating_sub(1) as usize).unwrap_or_default();
    let text = String::from_utf8_lossy(bytes);
    if is_in_parts && (call.length, call.is_whole) != (0, 0) {
        let start = if call.is_whole == 0 { "…" } else { "" };
        format!("{start}/{}", Vec::from_iter(text.rsplit('\0')).join("/"))
    } else {
        let end = if call.length as usize == MAX_PATH + MAX_NAME { "…" } else { "" };
        format!("{text}{end}")
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable as _;

    use super::*;

    fn path(bytes: &[u8], length: u32, is_whole: u32, is_in_parts: bool) -> String {
        let mut call = FileCall { length, is_whole, ..FileCall::zeroed() };
        call.path[..bytes.len()].copy_from_slice(bytes);
        path_of(&call, is_in_parts)
    }

    #[test]
    fn paths_are_put_in_order_and_cuts_are_marked() {
        assert_eq!(path(b"c\xff\0b\0a\0stale", 7, 1, true), "/a/b/c\u{fffd}");
        assert_eq!([path(b"c\0", 2, 0, true), path(b"", 0, 1, true)], ["…/c", "/"]);
        assert_eq!([path(b"a/b\0", 4, 0, false), path(b"", u32::MAX, 0, false)], ["a/b", ""]);
        assert!(path(&[b'a'; 768], 768, 0, false).ends_with("a…"));
    }
}
