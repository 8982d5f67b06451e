//! Which event files a recording must have, going by its ledger.
//!
//! No file lists the others. But a ledger's rows and levels come from events, and the writer
//! repeats them among the events of their lead, so they show what a partial copy lacks.

use std::collections::BTreeMap;

use super::{Damage, JobFiles, NodeRecording, SegmentFile, files::lead_of};
use crate::{
    RESIDENT_MEMORY,
    proto::{Chunk, LedgerRow, collector_status::State, loss::Cause},
    segment::{self, EVENTS, LEDGER, folder_name},
};

/// The ledger and the events of an unfinished recording can be this far apart, since they are
/// written, listed and copied one after the other.
pub const MAX_LAG_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Expected {
    /// By process id: its lead, and since when its events go to that one's folder.
    leads: BTreeMap<u32, (u32, u64)>,
    /// By lead: a time at which its folder had got events.
    first_ns: BTreeMap<u32, u64>,
    /// By lead: a time that the last chunk in its folder reaches.
    last_ns: BTreeMap<u32, u64>,
}

impl Expected {
    /// Takes in the ledger's next chunk, which `node` has not absorbed yet.
    pub fn add(&mut self, chunk: &Chunk, node: &NodeRecording) {
        let Some(facts) = &chunk.facts else { return };
        for process in &facts.processes {
            let known = self.leads.entry(process.id).or_insert((process.lead, 0));
            if known.0 != process.lead {
                *known = (process.lead, chunk.time_ns);
            }
        }
        let is_from_spans = |row: &&LedgerRow| {
            let mut stages = node.statuses_of(row.process).filter(|it| it.collector == "stages");
            row.shares.iter().any(|share| share.column().role().is_some())
                || row.step.is_some() && stages.any(|it| it.state() == State::Attached)
        };
        let rows = facts.rows.iter().filter(is_from_spans).map(|it| (it.process, it.start_ns));
        // Each such level is read together with a counter.
        let levels = facts.levels.iter().filter(|level| level.pool == RESIDENT_MEMORY);
        for (id, time_ns) in rows.chain(levels.map(|it| (it.process, it.time_ns))) {
            if let Some(&(lead, _)) = self.leads.get(&id).filter(|it| it.1 <= time_ns) {
                self.first_ns.entry(lead).or_insert(chunk.time_ns);
            }
        }
        let was_alive = |id| node.processes.get(id).is_none_or(|it| it.exit_ns.is_none());
        let exits = facts.processes.iter().filter(|process| was_alive(&process.id));
        let exits = exits.filter_map(|process| Some((process.id, process.exit_ns?)));
        for (id, time_ns) in facts.rows.iter().map(|row| (row.process, row.end_ns)).chain(exits) {
            if self.leads.get(&id).is_some_and(|&(lead, _)| lead == id) {
                self.last_ns.insert(id, time_ns.min(chunk.time_ns));
            }
        }
    }

    /// The time that the last chunk of a stream must reach, unless it is the recording's last.
    pub fn end_of(&self, stream: &[SegmentFile], node: &NodeRecording) -> u64 {
        let folder = stream.first().and_then(|segment| segment.path.parent());
        let lead = folder.and_then(|folder| {
            let lead = node.processes.get(&lead_of(folder)?)?;
            folder.ends_with(folder_name(lead.pid, lead.id)).then_some(lead)
        });
        let Some(lead) = lead.filter(|it| !has_lost(node, it.id, Cause::WriteFailed)) else {
            return 0;
        };
        let last_ns = self.last_ns.get(&lead.id).copied().unwrap_or(0);
        // A bucket gets the open segments of a running job only now and then.
        let is_shipping = !node.finished && stream.iter().any(SegmentFile::is_remote);
        match (node.finished, lead.exit_ns) {
            _ if node.is_pruned || is_shipping => 0,
            (true, None) => u64::MAX,
            (true, Some(_)) => last_ns,
            (false, _) => last_ns.min(node.end_ns.saturating_sub(MAX_LAG_NS)),
        }
    }

    /// Notes the folders and segments that are gone, unless the recording says that it deleted them.
    pub fn note_missing(&self, files: &JobFiles, node: &NodeRecording, damage: &Damage) {
        if node.is_pruned {
            return;
        }
        let (mut unfound, is_locked) = (self.first_ns.clone(), files.is_being_written());
        unfound.extend(node.processes.keys().filter(|_| node.import.is_some()).map(|&id| (id, 0)));
        for (name, run) in
            files.streams.iter().map(|it| (EVENTS, it)).chain([(LEDGER, &files.ledger)])
        {
            let folder = run.first().and_then(|it| it.path.parent()).filter(|_| name == EVENTS);
            let lead = folder.and_then(lead_of).unwrap_or(0);
            unfound.remove(&lead);
            // The disk cap deletes from the front. A running daemon may not have said so yet.
            let is_capped = is_locked || has_lost(node, lead, Cause::DiskCap);
            let mut next = run.first().filter(|_| is_capped).map_or(1, |first| first.number);
            for SegmentFile { path, number, .. } in run {
                if *number > next {
                    damage.note(&path.with_file_name(segment::file_name(name, next)), "is missing");
                }
                next = number.saturating_add(1);
            }
        }
        for (id, first_ns) in unfound {
            let is_due = node.finished
                || !files.is_remote() && first_ns.saturating_add(MAX_LAG_NS) < node.end_ns;
            let is_counted =
                [Cause::DiskCap, Cause::WriteFailed].iter().any(|&it| has_lost(node, id, it));
            if let Some(lead) = node.processes.get(&id).filter(|_| is_due && !is_counted) {
                damage.note(
                    &files.folder.join(folder_name(lead.pid, id)),
                    "has lost its event files",
                );
            }
        }
    }
}

/// `lead` is 0 for the ledger.
pub fn has_lost(node: &NodeRecording, lead: u32, cause: Cause) -> bool {
    node.losses.iter().any(|loss| loss.process == lead && loss.cause() == cause)
}
