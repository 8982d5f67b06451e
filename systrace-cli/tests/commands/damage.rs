//! Every command warns of what a recording has lost, and of nothing else.

use std::{
    fs,
    path::{Path, PathBuf},
};

use systrace_recording::{
    MIN_DISK_CAP, PRUNED,
    proto::{LedgerRow, Process},
};

use crate::{
    made_up::{self, segments},
    run,
};

/// Small enough for several segments in each run, and large enough to delete none.
const SMALL_SEGMENTS: u64 = 160 << 10;
const COMMANDS: [&str; 4] = ["report run", "export run -o - -f jsonl", "stacks run", "memory run"];

/// Each command must give one warning that has all of `parts`, or none if there are no parts.
#[track_caller]
fn assert_warning(output: &Path, parts: &[&str]) {
    for command in COMMANDS {
        let stderr = String::from_utf8(run(output, command).stderr).unwrap();
        let warnings = Vec::from_iter(stderr.lines().filter(|it| it.contains("copy it again")));
        let has_parts = warnings.iter().all(|it| parts.iter().all(|part| it.contains(part)));
        assert!(
            has_parts && warnings.len() == parts.len().min(1),
            "{command}, {parts:?}: {stderr}"
        );
    }
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn each_kind_of_damage_to_each_segment_is_reported() {
    type Harm = fn(&Path);
    let harms: [(Harm, &str); 4] = [
        (|path| fs::remove_file(path).unwrap(), "missing"),
        (|path| edit(path, Vec::clear), "truncated"),
        (|path| edit(path, |bytes| bytes.truncate(bytes.len() / 2)), "truncated"),
        (|path| edit(path, |bytes| bytes[30] ^= 1), "corrupt"),
    ];
    // Rank 0 is no suspect, so a report reads few of its events.
    for run in ["pid-101-1", ""] {
        for (harm, word) in harms {
            for position in 0..3 {
                let output = tempfile::tempdir().unwrap();
                let all = segments(&made_up::record(output.path(), SMALL_SEGMENTS).join(run));
                assert!(all.len() >= 3, "{all:?}");
                harm(&all[position * (all.len() - 1) / 2]);
                assert_warning(output.path(), &[word, if run.is_empty() { "ledger" } else { run }]);
            }
        }
    }
}

#[test]
fn a_rank_that_has_lost_its_only_segment_or_its_folder_is_reported() {
    let output = tempfile::tempdir().unwrap();
    let (v1, copy) = (Path::new("../tests/recordings/v1"), output.path().join("run"));
    fs::create_dir_all(copy.join("pid-10869-1")).unwrap();
    fs::copy(v1.join("ledger-000001.seg"), copy.join("ledger-000001.seg")).unwrap();
    assert_warning(output.path(), &["pid-10869-1 has lost its event files"]);
    fs::remove_dir(copy.join("pid-10869-1")).unwrap();
    assert_warning(output.path(), &["pid-10869-1 has lost its event files"]);
    for command in ["report run --json", "memory run --json"] {
        let json = String::from_utf8(run(output.path(), command).stdout).unwrap();
        assert!(json.contains("has lost its event files"), "{json}");
    }
}

#[test]
fn the_end_of_a_rank_that_exited_or_of_a_killed_daemon_is_missed_too() {
    for has_exited in [true, false] {
        let output = tempfile::tempdir().unwrap();
        let (mut writer, end_ns) = made_up::start(output.path(), SMALL_SEGMENTS);
        if has_exited {
            writer.facts().processes.push(Process {
                id: 1,
                pid: 101,
                lead: 1,
                exit_ns: Some(end_ns),
                ..Process::default()
            });
        }
        writer.facts().rows.push(LedgerRow { process: 3, ..LedgerRow::default() });
        writer.flush(end_ns + 3_000_000_000, Vec::new()).unwrap();
        if has_exited {
            writer.finish(end_ns + 4_000_000_000, Vec::new()).unwrap()
        } else {
            drop(writer)
        }
        assert_warning(output.path(), &[]);
        let mut all = segments(&output.path().join("run/pid-101-1"));
        all.split_off(all.len() - 2).iter().for_each(|path| fs::remove_file(path).unwrap());
        assert_warning(output.path(), &["pid-101-1", "ends early"]);
    }
}

#[test]
fn live_capped_and_pruned_recordings_are_not_damaged() {
    let output = tempfile::tempdir().unwrap();
    let rank = output.path().join("run/pid-101-1");
    let (writer, end_ns) = made_up::start(output.path(), MIN_DISK_CAP);
    assert!(!segments(&rank)[0].ends_with("events-000001.seg"));
    let open: PathBuf = segments(&rank).pop().unwrap();
    let length = fs::read(&open).unwrap().len();
    // The daemon is in the middle of a frame.
    edit(&open, |bytes| bytes.extend([9, 0, 0]));
    assert_warning(output.path(), &[]);
    edit(&open, |bytes| bytes.truncate(length));
    writer.finish(end_ns, Vec::new()).unwrap();
    assert_warning(output.path(), &[]);

    fs::write(output.path().join("run").join(PRUNED), "").unwrap();
    fs::remove_file(segments(&rank).pop().unwrap()).unwrap();
    fs::remove_dir_all(output.path().join("run/pid-102-2")).unwrap();
    assert_warning(output.path(), &[]);
}
