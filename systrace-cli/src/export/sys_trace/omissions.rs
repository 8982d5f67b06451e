//! What sysTrace would have written and this export lacks. Its files have no way to say so.

use std::{collections::BTreeMap, io};

use systrace_recording::NodeRecording;

use super::{
    calls::MUTEX,
    gil::GIL,
    markers::MSPTI,
    schema::{Io, Message as _, OsProbe, ProcMem, Pytorch},
};

pub const UNENDED: &str = "spans with no known end, left out";
pub const ESTIMATED: &str = "spans whose edges are estimates, left out unless --with-estimates";
pub const UNMARKED: &str = "spans whose edges are estimates, written like exact ones";
pub const FAILED: &str = "failed allocations, left out";
pub const NOT_HBM: &str =
    "allocations and frees of tensors, of host memory or with no address, left out";
pub const UNTYPED: &str = "file calls that sysTrace has no type for, left out";
pub const NO_CPU: &str =
    "reclaims and compactions with 4294967295 for their CPU, which is not known";
pub const INSTANT_HANDOVER: &str =
    "turns at the GIL, whose drop_gil has no length, nor their take_gil unless it waited";
pub const HOST_ONLY: &str =
    "collectives with no device rows, which take the bridge or an import, and which failslow needs";
pub const OF_NO_VENDOR: &str = "collectives that are no calls of HCCL, RCCL or NCCL, left out";
pub const UNCALLED: &str = "collectives on a device that match no call on the host, left out";

/// Each folder, and why it can be missing.
const FOLDERS: [(&str, &str); 7] = [
    (Pytorch::FOLDER, "no listed function, data loading, backward or collection was recorded"),
    (ProcMem::FOLDER, "no device memory was allocated or freed"),
    (Io::FOLDER, "no file call was recorded. `systrace enable IO` records all"),
    (OsProbe::FOLDER, "no wait was recorded. `systrace enable CPU` records them"),
    (MSPTI, "no call of HCCL, RCCL or NCCL was recorded"),
    (GIL, "no wait for the GIL was recorded. `systrace enable GIL` records every handover"),
    (MUTEX, "no call was recorded. `systrace enable Mutex` records them"),
];
/// Folders that have only a part of what sysTrace's would while a window is closed.
const PARTIAL: [(&str, &str, &str); 2] = [
    (Io::FOLDER, "io-calls", "the calls that blocked"),
    (GIL, "gil-handover", "the takes that had to wait"),
];

#[derive(Default)]
pub struct Omissions(BTreeMap<&'static str, u64>);

impl Omissions {
    pub fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn skip(&mut self, what: &'static str) -> io::Result<()> {
        self.count(what);
        Ok(())
    }

    pub fn sentences(
        &self,
        nodes: &[NodeRecording],
        counts_batches: bool,
        has: impl Fn(&str) -> bool,
    ) -> Vec<String> {
        let missing = FOLDERS.iter().filter(|(folder, _)| !has(folder));
        let mut all = Vec::from_iter(missing.map(|(folder, why)| format!("no {folder}/: {why}")));
        for (folder, window, what) in PARTIAL.iter().filter(|(folder, ..)| has(folder)) {
            let was_open = nodes.iter().any(|node| node.last_window(window).is_some());
            let when = if was_open { "outside the windows of" } else { "for want of" };
            all.push(format!("{folder}/ has only {what}, {when} `{window}`"));
        }
        if has(OsProbe::FOLDER) {
            all.push("osprobe/ has only the faults that blocked, with swap-ins among them".into());
        }
        if !counts_batches {
            all.push("stage_id is 0 where no data loading was recorded".into());
        }
        all.extend(self.0.iter().map(|(what, count)| format!("{what}: {count}")));
        all
    }
}
