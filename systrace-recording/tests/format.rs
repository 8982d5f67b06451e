//! What is written is what is read, and damage costs only what it touches.

#![cfg(test)]

use std::{
    fs,
    path::{Path, PathBuf},
};

use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message as _;
use systrace_recording::{
    End, Event, Frame, Kind, Language, MIN_DISK_CAP, Memory, Recording, Role, Value, Writer,
    proto::{Chunk, Facts, Header, LedgerRow, Process},
};
use tempfile::TempDir;

const NO_CAP: u64 = 1 << 40;

fn start(disk_cap: u64) -> (TempDir, Writer) {
    let folder = tempfile::tempdir().unwrap();
    let mut writer =
        Writer::create(folder.path(), "job", Header::default(), disk_cap, None).unwrap();
    writer.facts().processes.push(Process { id: 1, pid: 40, lead: 1, ..Process::default() });
    (folder, writer)
}

fn read(folder: &Path) -> (Vec<Event>, Recording) {
    let recording = Recording::open(&[folder]).unwrap();
    let (job, mut all) = (&recording.nodes[0], Vec::new());
    for stream in &job.streams {
        stream.each_event(0..u64::MAX, |event| all.push(event));
    }
    (all, recording)
}

fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder.join("job/pid-40-1"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
}

/// A span whose name does not compress.
fn numbered(number: u64) -> Event {
    let name = format!("{:x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    Event::open_span(1, 40, number, name.into(), Role::Range).ended(End::Returned, Some(number + 1))
}

fn any_event() -> impl Strategy<Value = Event> {
    let text = || ".{0,8}".prop_map(std::sync::Arc::<str>::from);
    let optional = || prop::option::of(text());
    let frame = (optional(), optional(), optional(), any::<Option<u32>>(), any::<Option<u64>>())
        .prop_map(|(function, file, module, line, offset)| Frame {
            function,
            file,
            line,
            lang: Language::Python,
            module,
            offset,
        });
    let value = prop_oneof![
        any::<i64>().prop_map(Value::Integer),
        (-1e9..1e9).prop_map(Value::Real),
        text().prop_map(Value::Text),
        text().prop_map(|function| Value::Stack(
            [Frame { function: Some(function), ..Frame::default() }].into()
        )),
        any::<bool>().prop_map(Value::Flag)
    ];
    let memory = any::<(Option<u64>, Option<u64>, Option<u32>)>()
        .prop_map(|(address, size, device)| Memory { address, size, space: 1, device });
    let kind = prop_oneof![
        Just(Kind::Span { role: Role::Gc, end_ns: None, end: End::Lost }),
        Just(Kind::Span { role: Role::Range, end_ns: Some(u64::MAX), end: End::Returned }),
        any::<Option<u64>>().prop_map(|size| Kind::Instant { size }),
        (-1e9..1e9, text()).prop_map(|(value, unit)| Kind::Counter { value, unit }),
        Just(Kind::Sample),
        memory.clone().prop_map(Kind::Alloc),
        memory.prop_map(Kind::Free),
    ];
    let stack = prop::option::of(prop::collection::vec(frame, 0..3).prop_map(Into::into));
    (any::<(u32, u64, bool)>(), text(), stack, prop::collection::vec((text(), value), 0..3), kind)
        .prop_map(|((tid, start_ns, estimated), name, stack, args, kind)| Event {
            process: 1,
            tid,
            start_ns,
            name,
            estimated,
            stack,
            args,
            kind,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn events_come_back_as_they_were_while_writing_and_after(chunks in prop::collection::vec(prop::collection::vec(any_event(), 0..6), 1..5)) {
        let (folder, mut writer) = start(NO_CAP);
        for (time_ns, chunk) in (1..).zip(&chunks) {
            chunk.iter().cloned().for_each(|event| writer.event(event));
            writer.flush(time_ns, Vec::new()).unwrap();
        }
        let (live, unfinished) = read(folder.path());
        writer.finish(9, Vec::new()).unwrap();
        let (sealed, finished) = read(folder.path());
        prop_assert_eq!([live, sealed], [chunks.concat(), chunks.concat()]);
        prop_assert_eq!([unfinished.nodes[0].finished, finished.nodes[0].finished], [false, true]);
        prop_assert!(unfinished.damage.is_empty() && finished.damage.is_empty());
    }

    #[test]
    fn a_cut_or_a_flipped_bit_is_reported_once_and_leaves_a_true_prefix(at: prop::sample::Index, bit in prop::option::of(0..8_u8)) {
        let (folder, mut writer) = start(NO_CAP);
        let written: Vec<_> = (0..10).map(numbered).collect();
        for event in &written {
            writer.event(event.clone());
            writer.flush(event.start_ns, Vec::new()).unwrap();
        }
        writer.finish(10, Vec::new()).unwrap();
        let path = &segments(folder.path())[0];
        let mut bytes = fs::read(path).unwrap();
        let (at, length) = (at.index(bytes.len()), bytes.len());
        match bit {
            Some(bit) => bytes[at] ^= 1 << bit,
            None => bytes.truncate(at),
        }
        fs::write(path, bytes).unwrap();

        let (events, recording) = read(folder.path());
        prop_assert!(written.starts_with(&events) && events.len() + 2 >= 10 * at / length);
        prop_assert_eq!(recording.damage.sentences().len(), 1);
    }
}

#[test]
fn a_span_in_flight_is_open_until_it_ends_and_is_then_there_once() {
    let (folder, mut writer) = start(NO_CAP);
    let [brief, stuck] =
        [1, 2].map(|start_ns| Event::open_span(1, 40, start_ns, "wait".into(), Role::PeerWait));
    writer.flush(3, vec![brief.clone(), stuck.clone()]).unwrap();
    assert_eq!(read(folder.path()).0, [brief.clone(), stuck.clone()]);
    let ended = brief.ended(End::Returned, Some(4));
    writer.event(ended.clone());
    writer.flush(5, vec![stuck.clone()]).unwrap();
    assert_eq!(read(folder.path()).0, [ended, stuck]);
}

#[test]
fn the_cap_holds_at_every_flush_all_is_counted_and_each_segment_stands_alone() {
    let (folder, mut writer) = start(MIN_DISK_CAP);
    let stuck = Event::open_span(1, 41, 0, "stuck".into(), Role::Range);
    let flushes = 2000;
    for flush in 0..flushes {
        (flush * 20..flush * 20 + 20).for_each(|number| writer.event(numbered(number)));
        writer.facts().rows.push(LedgerRow {
            process: 1,
            start_ns: flush,
            end_ns: flush + 1,
            ..LedgerRow::default()
        });
        writer.flush(flush + 1, vec![stuck.clone()]).unwrap();
        let ledger = fs::read_dir(writer.path())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_file());
        let bytes: u64 =
            ledger.chain(segments(folder.path())).map(|path| path.metadata().unwrap().len()).sum();
        assert!(bytes <= MIN_DISK_CAP);
    }
    writer.finish(flushes + 1, vec![stuck.clone()]).unwrap();

    let (events, recording) = read(folder.path());
    let job = &recording.nodes[0];
    let lost = |process| {
        job.losses.iter().filter(|loss| loss.process == process).map(|loss| loss.count).sum::<u64>()
    };
    assert!(lost(0) > 0 && recording.damage.is_empty());
    assert_eq!(job.ledger(1).len() as u64 + lost(0), flushes);
    assert_eq!(
        events,
        (lost(1)..flushes * 20).map(numbered).chain([stuck.clone()]).collect::<Vec<_>>()
    );

    let alone = tempfile::tempdir().unwrap();
    fs::create_dir(alone.path().join("pid-40-1")).unwrap();
    fs::copy(&segments(folder.path())[0], alone.path().join("pid-40-1/events-000001.seg")).unwrap();
    let (events, recording) = read(alone.path());
    assert_eq!((recording.nodes[0].processes[&1].pid, &events[0]), (40, &numbered(lost(1))));
    assert_eq!(events.last().unwrap().name, stuck.name);
}

#[test]
fn a_link_planted_in_the_recording_is_not_followed() {
    let (_folder, mut writer) = start(NO_CAP);
    let elsewhere = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(elsewhere.path(), writer.path().join("pid-40-1")).unwrap();
    writer.event(numbered(0));
    assert!(writer.flush(1, Vec::new()).is_err());
    assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
}

/// A segment whose checksums are right, with a first chunk that is sound.
fn forged(chunks: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let first = Chunk { header: Some(Header::default()), ..Chunk::default() }.encode_to_vec();
    let mut bytes = b"SYSTRACE\x01\0\0\0".to_vec();
    for chunk in [first].into_iter().chain(chunks) {
        let payload = zstd::bulk::compress(&chunk, 1).unwrap();
        bytes.extend(
            [payload.len() as u32, crc32fast::hash(&payload)].map(u32::to_le_bytes).concat(),
        );
        bytes.extend(payload);
    }
    [&bytes[..], b"\0\0\0\0SEAL"].concat()
}

#[test]
fn a_small_file_that_would_take_gigabytes_is_refused() {
    let rows = |count| Facts { rows: vec![LedgerRow::default(); count], ..Facts::default() };
    let text = Chunk { strings: vec!["x".repeat(60 << 20)], ..Chunk::default() }.encode_to_vec();
    let empty_events = [7 << 3 | 2, 0].repeat(30 << 20);
    let many_rows = Chunk { facts: Some(rows(200_000)), ..Chunk::default() }.encode_to_vec();
    for (chunks, fault) in [
        (vec![vec![0; 65 << 20]], "more than a segment may"),
        (vec![empty_events], "more than a segment may"),
        (vec![many_rows], "more than a segment may"),
        (vec![text; 5], "corrupt"),
    ] {
        let (folder, mut writer) = start(NO_CAP);
        writer.event(numbered(0));
        writer.finish(1, Vec::new()).unwrap();
        fs::write(&segments(folder.path())[0], forged(chunks)).unwrap();
        let (events, recording) = read(folder.path());
        assert!(
            events.is_empty() && recording.damage.sentences()[0].contains(fault),
            "{:?}",
            recording.damage
        );
    }
}

#[test]
fn damage_that_shows_only_while_evidence_is_read_is_kept() {
    let (folder, mut writer) = start(NO_CAP);
    writer.event(numbered(0));
    writer.finish(1, Vec::new()).unwrap();
    let recording = Recording::open(&[folder.path()]).unwrap();
    assert!(recording.damage.is_empty());
    fs::write(&segments(folder.path())[0], "something else").unwrap();
    recording.map_nodes(|_, node| node.each_event(1, 0..u64::MAX, drop));
    assert!(recording.damage.sentences()[0].ends_with("is not a systrace segment"));
}
