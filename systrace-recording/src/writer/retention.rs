//! Keeping all the recordings in an output folder within a size and an age.
//!
//! Only what a [`Writer`](super::Writer) makes is ever deleted: a file must have a segment's name
//! and first bytes, in a folder with a recording's name. No link is followed.

use std::{
    collections::BTreeMap,
    io::{self, Read as _},
    path::Path,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

use super::{folder::Folder, store::RESERVES};
use crate::{
    Printable,
    segment::{self, EVENTS, FINDING, LEDGER, MAGIC, PRUNED, STREAM},
};

const KEEP_BEFORE_FINDING: Duration = Duration::from_secs(300);
const KEEP_AFTER_FINDING: Duration = Duration::from_secs(60);
/// The rest of the cap is for what is written between two sweeps.
const FILL: f64 = 0.9;

/// Limits on an output folder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retention {
    /// The size of all its recordings together.
    pub bytes: u64,
    /// The time since a segment's last write.
    pub age: Duration,
}

struct Segment {
    recording: String,
    /// For events, their process's folder in the recording.
    stream: Option<String>,
    name: String,
    bytes: u64,
    written: SystemTime,
    /// Ledgers, and the events around a finding, are kept longest.
    is_priority: bool,
    is_open: bool,
}

/// Whether a segment is to go, given the bytes that are left in all segments and in those with priority.
type Round<'a> = &'a dyn Fn(&Segment, u64, u64) -> bool;

impl Retention {
    /// Deletes what is too old, and then the oldest until the rest fits. `log` gets a sentence
    /// for each recording that loses files, with the limit that called for it.
    pub fn apply(&self, output: &Path, mut log: impl FnMut(String)) -> io::Result<()> {
        let output = Folder::open(output)?;
        let mut segments = Vec::new();
        for name in output.names()?.into_iter().filter(|name| is_a_recording(name)) {
            // It may be another user's, or have just been deleted.
            segments.extend(survey(&output, &name).unwrap_or_default());
        }
        segments.sort_by_key(|it| (it.written, it.stream.is_none()));

        let room = (self.bytes as f64 * FILL) as u64;
        let sum = |is_it: fn(&Segment) -> bool| {
            segments.iter().filter(|it| is_it(it)).map(|it| it.bytes).sum::<u64>()
        };
        let (mut total, mut priority) = (sum(|_| true), sum(|it| it.is_priority));
        let mut marks = vec![false; segments.len()];
        let now = SystemTime::now();
        let is_old = |it: &Segment| now.duration_since(it.written).is_ok_and(|age| age > self.age);
        // Those that are kept longest may take half, so that there is always room for the present.
        let rounds: [Round<'_>; 5] = [
            &|it, _, _| is_old(it),
            &|it, total, priority| total > room && priority > room / 2 && it.is_priority,
            &|it, total, _| total > room && !it.is_priority,
            &|it, total, _| total > room && it.stream.is_some(),
            &|_, total, _| total > room,
        ];
        for is_due in rounds {
            for (segment, is_deleted) in segments.iter().zip(&mut marks) {
                if !*is_deleted && !segment.is_open && is_due(segment, total, priority) {
                    *is_deleted = true;
                    total -= segment.bytes;
                    priority -= if segment.is_priority { segment.bytes } else { 0 };
                }
            }
        }

        let mut by_recording: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        segments
            .iter()
            .zip(marks)
            .for_each(|it| by_recording.entry(&it.0.recording).or_default().push(it));
        let touched =
            by_recording.iter().filter(|(_, its)| its.iter().any(|(_, is_deleted)| *is_deleted));
        let mut outcome = Ok(());
        for (name, its) in touched {
            let pruned = prune(&output, name, its);
            let deleted = its.iter().filter(|(_, is_deleted)| *is_deleted && pruned.is_ok());
            let (old, excess): (Vec<_>, Vec<_>) = deleted.map(|it| it.0).partition(|it| is_old(it));
            for (deleted, reason) in [
                (old, format!("older than max-age ({})", humantime::format_duration(self.age))),
                (excess, format!("to stay within max-disk ({})", ByteSize(self.bytes))),
            ] {
                let size = ByteSize(deleted.iter().map(|it| it.bytes).sum());
                let (count, all, name) = (deleted.len(), its.len(), Printable(name));
                if count > 0 {
                    log(format!("deleted {count} of {all} segments ({size}) of {name}: {reason}"));
                }
            }
            outcome = outcome.and(pruned);
        }
        outcome
    }
}

/// A recording is named like `20260131T030000Z-node7`.
fn is_a_recording(name: &str) -> bool {
    let shape = name.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    shape.take(17).eq(*b"00000000T000000Z-")
}

fn survey(output: &Folder, recording: &str) -> io::Result<Vec<Segment>> {
    let folder = output.folder(recording)?;
    let (names, is_live) = (folder.names()?, folder.is_locked());
    let marks = names.iter().filter(|name| name.starts_with(FINDING));
    let findings: Vec<_> = marks
        .filter_map(|it| folder.open_file(it).ok()?.metadata().ok()?.modified().ok())
        .collect();

    let mut segments = Vec::new();
    let streams = names.iter().filter(|name| name.starts_with(STREAM));
    for stream in [None].into_iter().chain(streams.map(Some)) {
        let Ok(folder) = stream.map_or_else(|| output.folder(recording), |it| folder.folder(it))
        else {
            continue;
        };
        let run = if stream.is_some() { EVENTS } else { LEDGER };
        let mut numbered: Vec<_> = folder
            .names()?
            .into_iter()
            .filter_map(|it| Some((segment::number(run, it.as_ref())?, it)))
            .collect();
        numbered.sort();
        let mut before: Option<(u32, SystemTime)> = None;
        for (index, (number, name)) in numbered.iter().enumerate() {
            let Ok(mut file) = folder.open_file(name) else { continue };
            let (found, mut start) = (file.metadata()?, [0; MAGIC.len()]);
            if !found.is_file() || file.read_exact(&mut start).is_err() || start != *MAGIC {
                continue;
            }
            let written = found.modified()?;
            let is_next = |(its, _): &(u32, SystemTime)| its + 1 == *number;
            let begun = before.replace((*number, written)).filter(is_next).map(|(_, time)| time);
            let begun = begun.or(found.created().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
            let is_near = |time: &SystemTime| {
                begun <= *time + KEEP_AFTER_FINDING && *time <= written + KEEP_BEFORE_FINDING
            };
            segments.push(Segment {
                recording: recording.into(),
                stream: stream.cloned(),
                name: name.clone(),
                bytes: found.len(),
                written,
                is_priority: stream.is_none() || findings.iter().any(is_near),
                is_open: is_live
                    && index + 1 == numbered.len()
                    && !segment::is_sealed(&file, found.len()),
            });
        }
    }
    Ok(segments)
}

/// Deletes the marked ones of a recording's `segments`, and with the last of them its other files.
fn prune(output: &Folder, recording: &str, segments: &[(&Segment, bool)]) -> io::Result<()> {
    let folder = output.folder(recording)?;
    for (segment, _) in segments.iter().filter(|(_, is_deleted)| *is_deleted) {
        match &segment.stream {
            None => folder.remove_file(&segment.name)?,
            Some(stream) => {
                folder.folder(stream)?.remove_file(&segment.name)?;
                // This fails unless the folder is empty.
                let _ = folder.remove_folder(stream);
            }
        }
    }
    if segments.iter().all(|(_, is_deleted)| *is_deleted) && !folder.is_locked() {
        let is_ours = |name: &&String| {
            *name == PRUNED || name.starts_with(FINDING) || RESERVES.contains(&&***name)
        };
        let is_blank = |name: &&String| {
            folder
                .open_file(name)
                .is_ok_and(|file| io::BufReader::new(file).bytes().all(|it| matches!(it, Ok(0))))
        };
        folder
            .names()?
            .iter()
            .filter(is_ours)
            .filter(is_blank)
            .try_for_each(|name| folder.remove_file(name))?;
        let _ = output.remove_folder(recording);
        return Ok(());
    }
    // The marker takes no block, and comes last since a full disk may now have room for it.
    match folder.create_file(PRUNED) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write as _};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// What is left of a recording with a ledger and six hours of events, a segment of 1,000 bytes
    /// each, and a finding in the second hour.
    fn survivors(bytes: u64, hours: u32) -> Vec<String> {
        apply(bytes, hours, drop)
    }

    fn apply(bytes: u64, hours: u32, log: impl FnMut(String)) -> Vec<String> {
        let output = tempfile::tempdir().unwrap();
        let folder = output.path().join("20260101T000000Z-node");
        std::fs::create_dir_all(folder.join("pid-1-1")).unwrap();
        let make = |name: &str, size: u64, age: Duration| {
            let mut file = File::create(folder.join(name)).unwrap();
            file.write_all(MAGIC).and_then(|()| file.set_len(size)).unwrap();
            file.set_modified(SystemTime::now() - age).unwrap();
        };
        let mut names = vec![segment::file_name(LEDGER, 1)];
        make(&names[0], 1000, 7 * HOUR);
        for number in 1..=6 {
            names.push(format!("pid-1-1/{}", segment::file_name(EVENTS, number)));
            make(&names[number as usize], 1000, (7 - number) * HOUR - HOUR / 10);
        }
        make(&format!("{FINDING}1"), 0, 11 * HOUR / 2);
        Retention { bytes, age: hours * HOUR }.apply(output.path(), log).unwrap();
        let brief =
            |name: String| name.replace("pid-1-1/", "").replace("00000", "").replace(".seg", "");
        names.into_iter().filter(|name| folder.join(name).exists()).map(brief).collect()
    }

    #[test]
    fn the_ledger_and_the_events_of_a_finding_outlast_newer_events() {
        assert_eq!(survivors(4500, 99), ["ledger-1", "events-2", "events-5", "events-6"]);
    }

    #[test]
    fn they_leave_half_the_room_to_the_present_and_do_not_outlast_the_age() {
        assert_eq!(survivors(3400, 99), ["events-2", "events-5", "events-6"]);
        assert_eq!(survivors(1 << 20, 2), ["events-5", "events-6"]);
    }

    #[test]
    fn each_deletion_is_logged_with_its_reason() {
        let mut lines = Vec::new();
        apply(1 << 20, 99, |line| lines.push(line));
        apply(3400, 5, |line| lines.push(line));
        let expected = [
            "deleted 2 of 7 segments (2.0 KiB) of 20260101T000000Z-node: older than max-age (5h)",
            "deleted 2 of 7 segments (2.0 KiB) of 20260101T000000Z-node: to stay within max-disk (3.3 KiB)",
        ];
        assert_eq!(lines, expected);
    }
}
