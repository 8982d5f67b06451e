//! What the writer keeps out of a recording, and what it notices of its own files.

#![cfg(test)]

use std::{fs, path::Path};

use systrace_recording::{
    Batch, Event, Frame, Kind, Language, Stack, Value, Writer,
    proto::{FileTotal, Header, Process, Thread},
};

const SECRET: &str = "5ec4e7";

fn start(output: &Path) -> Writer {
    let header = Header { labels: [("url".into(), signed("label"))].into(), ..Header::default() };
    let mut writer = Writer::create(output, "job", header, 1 << 30, None).unwrap();
    writer.facts().processes.push(Process { id: 1, pid: 40, lead: 1, ..Process::default() });
    writer
}

fn signed(name: &str) -> String {
    format!("{name}?X-Amz-Signature={SECRET}")
}

fn mark(name: &str) -> Event {
    Event::new(1, 40, 1, name.into(), Kind::Instant { size: None })
}

/// The decompressed chunks of a segment, without the reader, which redacts too.
fn contents(segment: &Path) -> String {
    let bytes = fs::read(segment).unwrap();
    let (mut rest, mut all) = (&bytes[12..], Vec::new());
    while let length @ 1.. = u32::from_le_bytes(*rest.first_chunk().unwrap()) as usize {
        all.extend(zstd::decode_all(&rest[8..8 + length]).unwrap());
        rest = &rest[8 + length..];
    }
    String::from_utf8_lossy(&all).into()
}

#[test]
fn no_text_of_a_batch_takes_a_signature_to_the_disk_or_beyond() {
    let output = tempfile::tempdir().unwrap();
    let mut writer = start(output.path());
    let stack = |name| -> Stack {
        [Frame { file: Some(signed(name).into()), lang: Language::Python, ..Frame::default() }]
            .into()
    };
    let mut event = Event { stack: Some(stack("frame")), ..mark(&signed("name")) };
    event.set("path", &*signed("argument"));
    event.set("holder", Value::Stack(stack("holder")));
    let mut batch =
        Batch { events: vec![event.clone(), event], is_last: true, ..writer.pending().clone() };
    batch.facts.processes[0].name = signed("process");
    batch.facts.threads.push(Thread { process: 1, tid: 40, name: signed("thread") });
    batch.facts.files.push(FileTotal { process: 1, path: signed("file"), ..FileTotal::default() });
    writer.write(&mut batch).unwrap();

    let written = ["ledger-000001.seg", "pid-40-1/events-000001.seg"]
        .map(|it| contents(&writer.path().join(it)))
        .concat();
    for name in ["label", "name", "frame", "argument", "holder", "process", "thread", "file"] {
        assert!(written.contains(&format!("{name}?REDACTED")), "{name}");
    }
    assert!(!written.contains(SECRET) && !format!("{batch:?}").contains(SECRET));
}

#[test]
fn a_run_whose_open_segment_is_deleted_goes_on_in_a_new_one() {
    let output = tempfile::tempdir().unwrap();
    let mut writer = start(output.path());
    let rank = writer.path().join("pid-40-1");
    writer.event(mark("before"));
    writer.flush(2, Vec::new()).unwrap();
    fs::remove_dir_all(&rank).unwrap();
    writer.event(mark("after"));
    assert!(writer.flush(3, Vec::new()).unwrap_err().to_string().contains("were deleted"));
    assert!(!writer.is_deleted());
    writer.finish(4, Vec::new()).unwrap();
    assert!(contents(&rank.join("events-000002.seg")).contains("after"));
}

#[test]
fn the_writer_knows_when_its_folder_is_moved_or_deleted() {
    let output = tempfile::tempdir().unwrap();
    let (writer, moved) =
        (start(output.path()), output.path().canonicalize().unwrap().join("moved"));
    assert_eq!(writer.current_path(), writer.path());
    fs::rename(writer.path(), &moved).unwrap();
    assert_eq!((writer.current_path(), writer.is_deleted()), (moved.clone(), false));
    fs::remove_dir_all(moved).unwrap();
    assert!(writer.is_deleted());
}
