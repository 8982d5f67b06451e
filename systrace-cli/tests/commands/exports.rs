//! What each format holds, and who can read it.

use std::{
    fs::{self, File, Permissions},
    io::Read as _,
    os::unix::fs::{PermissionsExt as _, symlink},
    path::{Path, PathBuf},
};

use parquet::file::reader::{FileReader as _, SerializedFileReader};
use prost::Message;
use serde_json::Value;

use crate::{output, recorded, text};

/// `path` and everything below it.
fn walk(path: &Path) -> Vec<PathBuf> {
    let below = fs::read_dir(path).into_iter().flatten().flat_map(|it| walk(&it.unwrap().path()));
    below.chain([path.into()]).collect()
}

fn count(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).filter(|window| *window == part).count()
}

#[test]
fn json_lines_hold_the_events_of_the_wanted_ranks_and_steps() {
    let lines = text(&recorded(), "export run -o - -f jsonl --ranks 1 --steps 19:21");
    let describe = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        format!(
            "{} {} {}",
            line["rank"],
            line["step"],
            line["role"].as_str().or(line["kind"].as_str()).unwrap()
        )
    };
    let expected = "1 19 step,1 20 step,1 19 data,1 19 sample,1 19 alloc,1 20 data,1 20 gc,1 20 sample,1 20 alloc";
    assert_eq!(Vec::from_iter(lines.lines().map(describe)).join(","), expected);
}

#[test]
fn a_perfetto_trace_begins_and_ends_each_span() {
    #[derive(Message)]
    struct Trace {
        #[prost(message, repeated, tag = "1")]
        packets: Vec<Packet>,
    }
    #[derive(Message)]
    struct Packet {
        #[prost(uint64, tag = "8")]
        time_ns: u64,
        #[prost(message, optional, tag = "11")]
        event: Option<TrackEvent>,
    }
    #[derive(Message)]
    struct TrackEvent {
        #[prost(int32, tag = "9")]
        kind: i32,
    }
    let bytes = output(&recorded(), "export run -o - --ranks 1 --steps 20");
    let packets = Trace::decode(&*bytes).unwrap().packets;
    let times = |kind| {
        let those = packets.iter().filter(|it| it.event.as_ref().is_some_and(|it| it.kind == kind));
        Vec::from_iter(those.map(|it| it.time_ns / 1_000_000 - 1_800_000_000_000))
    };
    // The step, the batch and the collection, in milliseconds from the start.
    assert_eq!([times(1), times(2)], [[2000, 2000, 2000], [2150, 2005, 2050]]);
    assert_eq!(count(&bytes, b"rank 1: train.py on node"), 1);
}

#[test]
fn a_pprof_profile_adds_up_time_or_memory() {
    #[derive(Message)]
    struct Profile {
        #[prost(message, repeated, tag = "2")]
        samples: Vec<Sample>,
        #[prost(string, repeated, tag = "6")]
        strings: Vec<String>,
    }
    #[derive(Message)]
    struct Sample {
        #[prost(uint64, repeated, tag = "2")]
        values: Vec<u64>,
    }
    let folder = recorded();
    for (option, function, values) in [
        ("--time=wall", "forward", &[120, 2_400_000_000][..]),
        ("--heap", "keep", &[120, 120_000, 120, 120_000, 120_000]),
    ] {
        let packed = output(&folder, &format!("export run -o - -f pprof --merge-ranks {option}"));
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&*packed).read_to_end(&mut bytes).unwrap();
        let profile = Profile::decode(&*bytes).unwrap();
        assert_eq!(Vec::from_iter(profile.samples.iter().map(|it| &*it.values)), [values]);
        assert!(profile.strings.contains(&function.into()));
    }
}

#[test]
fn a_flame_graph_has_each_ranks_time_by_line() {
    let svg = output(&recorded(), "export run -o - -f flamegraph");
    assert_eq!(count(&svg, b"<title>forward (/job/train.py:12) (1,200 ms, 50.00%)"), 2);
}

#[test]
fn a_memory_snapshot_has_each_block_and_spells_its_stack_once() {
    let pickle = output(&recorded(), "export run -o - -f torch-memory --ranks 0");
    assert!(pickle.starts_with(b"\x80\x02}(X\x08\0\0\0segments") && pickle.ends_with(b"u."));
    // The last block's address is in its segment, its block, and the two actions that made it.
    let address = [&b"J"[..], &(4096 * 60_u32).to_le_bytes()].concat();
    assert_eq!([count(&pickle, &address), count(&pickle, b"/job/train.py")], [4, 1]);
}

#[test]
fn parquet_has_a_table_for_each_sort_of_event() {
    let folder = recorded();
    output(&folder, "export run -o tables -f parquet");
    let rows = |table| {
        let partition = format!("tables/{table}/job=20270115T080000Z-train.py/rank=1");
        let file = File::open(&walk(&folder.path().join(partition))[0]).unwrap();
        let rows = SerializedFileReader::new(file).unwrap();
        Vec::from_iter(rows.get_row_iter(None).unwrap().map(|row| row.unwrap().to_string()))
    };
    let tables = ["steps", "spans", "allocations", "samples", "stacks"].map(rows);
    assert_eq!(tables.each_ref().map(Vec::len), [60, 100, 60, 60, 3]);
    let row = &tables[0][20];
    assert!(
        ["step: 20,", "step_ms: 150.0,", "gc_ms: 50.0,"].iter().all(|it| row.contains(it)),
        "{row}"
    );
}

#[test]
fn sys_traces_files_have_the_stages_and_say_what_they_lack() {
    let folder = recorded();
    output(&folder, "export run -o files -f systrace --json --ranks 1");
    let read = |name| fs::read(&walk(&folder.path().join("files").join(name))[0]).unwrap();
    let stages = read("timeline");
    assert_eq!([count(&stages, b"\"GC\""), count(&stages, b"@__next__")], [40, 60]);
    assert_eq!(count(&read("hbm"), b"\n"), 60);
    assert_eq!(count(&read("left-out.txt"), b"no mspti/"), 1);
}

#[test]
fn nothing_that_is_written_is_more_readable_than_a_recording() {
    let folder = recorded();
    let out = folder.path().join("out");
    fs::create_dir(&out).unwrap();
    for (name, mode) in [("old.jsonl", 0o666), ("target", 0o644), ("private.jsonl", 0o600)] {
        fs::write(out.join(name), vec![b'x'; 1 << 20]).unwrap();
        fs::set_permissions(out.join(name), Permissions::from_mode(mode)).unwrap();
    }
    symlink("target", out.join("link.jsonl")).unwrap();
    symlink("new-target", out.join("dangling.jsonl")).unwrap();
    for place in [
        "a.pftrace",
        "a.jsonl",
        "a.pprof",
        "a.svg",
        "a.pickle",
        "old.jsonl",
        "private.jsonl",
        "link.jsonl",
        "dangling.jsonl",
        "new/tables -f parquet",
        "files -f systrace",
    ] {
        output(&folder, &format!("export run -o out/{place}"));
    }
    output(&folder, "report run --html out/page.html");
    let written = walk(&out);
    assert!(written.len() > 40);
    for path in written.iter().filter(|path| **path != out) {
        let expected = match path {
            _ if path.is_dir() => 0o750,
            _ if path.ends_with("private.jsonl") => 0o600,
            _ => 0o640,
        };
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, expected, "{path:?}");
    }
    assert_eq!(fs::read(out.join("target")).unwrap(), fs::read(out.join("a.jsonl")).unwrap());
}
