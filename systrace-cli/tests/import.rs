//! `systrace import` on small made-up traces of each vendor, and on what can go wrong.

#![cfg(test)]

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write as _,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use tempfile::TempDir;

const KINETO: &str = include_str!("traces/kineto.json");
const MSPROF: &str = include_str!("traces/msprof.json");
const ROCPROF: &str = include_str!("traces/rocprofv3.json");
const KERNEL_CSV: &str = include_str!("traces/40_kernel_trace.csv");
const CSV_FILES: [&str; 4] = [
    "40_kernel_trace.csv",
    "40_memory_copy_trace.csv",
    "40_hip_api_trace.csv",
    "40_counter_collection.csv",
];
const BASE_NS: u64 = 1_790_000_000_000_000_000;
const BOOT_NS: u64 = 5_000_000_000_000;
const MIB: usize = 1 << 20;

/// The folder that commands run in. Imports go to `out` in it.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_systrace"));
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    fn run(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    fn import(&self, trace: impl AsRef<[u8]>, options: &str) -> String {
        fs::write(self.path("trace"), trace).unwrap();
        self.run(&format!("import trace --output=out {options}"))
    }

    /// Returns once the import has read from its input, which stays open.
    fn start_import(&self, output: &str) -> Child {
        let mut command = self.command(&format!("import /dev/stdin --output={output}"));
        let command = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.spawn().unwrap();
        child.stdin.as_ref().unwrap().write_all(&vec![b' '; 2 * MIB]).unwrap();
        child
    }

    fn events(&self) -> Vec<Value> {
        let lines = self.run("export out --format=jsonl --output=-");
        let mut events: Vec<Value> = lines.lines().map(|line| line.parse().unwrap()).collect();
        events.sort_by_key(|event| event["start_ns"].as_u64());
        events
    }

    fn report(&self) -> Value {
        self.run("report out --json").parse().unwrap()
    }

    fn names_in_output(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("out")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Asserts that importing the file `bad` fails for `cause`, and changes nothing.
    fn assert_refused(&self, cause: &str) {
        let before = contents(self.0.path());
        for output in ["out", "new/out"] {
            let result = self.command(&format!("import bad --output={output}")).output().unwrap();
            assert_failed(&result, cause);
        }
        assert!(contents(self.0.path()) == before, "{cause} has left something");
    }
}

fn assert_failed(result: &Output, cause: &str) {
    let message = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.code() == Some(2) && message.contains(cause), "{cause}: {message}");
}

/// Every folder and file below `folder`, with the files' bytes apart from those of `bad`.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(contents(&path));
        }
        let bytes = (!path.ends_with("bad")).then(|| fs::read(&path).ok()).flatten();
        found.insert(path, bytes);
    }
    found
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn with_role<'a, const N: usize>(events: &'a [Value], role: &str) -> [&'a Value; N] {
    Vec::from_iter(events.iter().filter(|event| event["role"] == role)).try_into().unwrap()
}

/// A span's name, start and duration.
fn brief(span: &Value) -> (&str, u64, u64) {
    let [start_ns, end_ns] = ["start_ns", "end_ns"].map(|key| span[key].as_u64().unwrap());
    (span["name"].as_str().unwrap(), start_ns, end_ns - start_ns)
}

fn launch_of<'a>(events: &'a [Value], work: &Value) -> &'a Value {
    let is_launch = |event: &&Value| {
        event["role"] == "api" && event["args"]["correlation"] == work["args"]["correlation"]
    };
    let [launch] = Vec::from_iter(events.iter().filter(is_launch)).try_into().unwrap();
    assert_eq!(work["args"]["queued_ns"], brief(work).1 - brief(launch).1);
    launch
}

#[test]
fn kineto() {
    let folder = Folder::new();
    let summary = folder.import(KINETO, "");
    assert!(summary.contains("3 kernels, 3 copies and 3 collectives (9 with their launches)"));
    let events = folder.events();
    for (step, kernel) in (0..).zip(with_role::<3>(&events, "kernel")) {
        let start_ns = BASE_NS + 7_000_020_125 + 1_000_000 * step;
        assert_eq!(brief(kernel), ("gemm<\"a\">", start_ns, 400_500));
        let place = ["rank", "pid", "tid", "step"].map(|key| &kernel[key]);
        assert_eq!(json!(place), json!([2, 40, null, 10 + step]));
        let args = ["device", "stream", "imported"].map(|key| &kernel["args"][key]);
        assert_eq!(json!(args), json!([2, 7, "kineto"]));
        assert_eq!(launch_of(&events, kernel)["tid"], 41);
    }
    assert!(with_role::<9>(&events, "api").iter().all(|call| call["name"] == "launch"));

    let report = folder.report();
    let activity = &report["ranks"][0]["device_activity"];
    let is_near =
        |value: &Value, expected: f64| (value.as_f64().unwrap() / expected - 1.0).abs() < 1e-6;
    assert!(is_near(&activity["busy_ms"], 3.0 * 0.4555), "{activity}");
    assert!(is_near(&activity["idle_ms"], 2.94 - 3.0 * 0.4555), "{activity}");
    assert!(is_near(&activity["collectives"]["bytes_per_second"], 200e6), "{activity}");
    assert_eq!(activity["top_kernels"], json!([{"name": "gemm<\"a\">", "count": 3, "ms": 1.2015}]));
    assert_eq!(report["findings"], json!([]));
    assert!(report["unseen"].to_string().contains("only imported"));
    assert!(folder.run("report out").contains("200.0 MB/s"));
}

#[test]
fn msprof() {
    let folder = Folder::new();
    assert!(folder.import(MSPROF, "--rank=5").contains("1 tasks that only wait"));
    let events = folder.events();
    let [[kernel], [copy], [collective]] =
        ["kernel", "copy", "collective"].map(|role| with_role(&events, role));
    assert_eq!(brief(kernel), ("MatMul", BASE_NS + 20_491, 188_148));
    assert_eq!(brief(launch_of(&events, kernel)), ("Node@launch", BASE_NS + 10_003, 2000));
    assert_eq!(brief(launch_of(&events, copy)), ("launch", BASE_NS + 30_007, 0));
    assert_eq!(brief(collective), ("hcom_allReduce__1_0_1", BASE_NS + 400_000, 20_000));
    assert_eq!(json!([collective["args"]["bytes"], collective["rank"]]), json!([400, 5]));
}

fn assert_is_the_rocprof_run(events: &[Value]) {
    let [[kernel], [copy]] = ["kernel", "copy"].map(|role| with_role(events, role));
    assert_eq!(brief(kernel), ("gemm(int, int)", BOOT_NS + 100, 2841));
    assert_eq!(brief(copy), ("MEMORY_COPY_HOST_TO_DEVICE", BOOT_NS + 3000, 77));
    let args = &kernel["args"];
    let place = json!([kernel["pid"], args["device"], args["stream"], copy["args"]["device"]]);
    assert_eq!(place, json!([40, 2, 7, 2]));
    assert_eq!(launch_of(events, kernel)["name"], "hipLaunchKernel");
    let counters = events.iter().filter(|event| event["name"] == "SQ_WAVES");
    let counters =
        counters.map(|it| json!([it["start_ns"], it["value"], it["args"]["correlation"]]));
    assert_eq!(Vec::from_iter(counters), [json!([BOOT_NS + 100, 128.0, 1])]);
}

#[test]
fn rocprofv3_json() {
    let folder = Folder::new();
    folder.import(ROCPROF, "");
    assert_is_the_rocprof_run(&folder.events());
    assert!(folder.report()["unseen"].to_string().contains("dates are not real"));
}

/// The same text as editors, Windows and gzip may save it.
fn variants(text: &str) -> [Vec<u8>; 7] {
    let marked = format!("\u{feff}{text}");
    let (first, second) = marked.as_bytes().split_at(1);
    [
        text.into(),
        format!("\u{feff}\r\n{}", text.replace('\n', "  \r\n \r\n").replace(",7,", ", 7 ,")).into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        gzip(Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes))),
        [gzip(first), gzip(second)].concat(),
    ]
}

#[test]
fn rocprofv3_csv_is_one_import_whichever_file_is_named_and_however_it_is_saved() {
    let folder = Folder::new();
    let read = |name| fs::read_to_string(Path::new("tests/traces").join(name)).unwrap();
    let files = CSV_FILES.map(|name| (name, variants(&read(name))));
    for (variant, named) in (0..files[0].1.len()).zip(CSV_FILES.iter().cycle()) {
        files.iter().for_each(|(name, all)| fs::write(folder.path(name), &all[variant]).unwrap());
        folder.run(&format!("import {named} --output=out"));
        assert_is_the_rocprof_run(&folder.events());
    }
}

#[test]
fn a_csv_may_have_a_spreadsheets_delimiter_and_any_letter_case() {
    let folder = Folder::new();
    folder.import(KERNEL_CSV, "");
    let (clean, (header, rows)) = (folder.events(), KERNEL_CSV.split_once('\n').unwrap());
    for delimiter in [";", "\t"] {
        let text = format!("{}\n{rows}", header.to_lowercase()).replace(',', delimiter);
        let text = text.replace(&format!("int{delimiter}"), "int,");
        assert!(folder.import(text, "").contains("replaces an earlier import"));
        assert_eq!(folder.events(), clean);
    }
}

#[test]
fn json_reads_the_same_however_it_is_saved_and_replaces_its_earlier_import() {
    let folder = Folder::new();
    folder.import(KINETO, "");
    let (clean, names) = (folder.events(), folder.names_in_output());
    let quoted = KINETO.replace("400.5", "\"400.5\"").replace(": 41,", ": \"41\",");
    for variant in variants(KINETO).into_iter().chain([quoted.into()]) {
        assert!(folder.import(variant, "").contains("replaces an earlier import"));
        assert_eq!((&folder.events(), &folder.names_in_output()), (&clean, &names));
    }
}

#[test]
fn bad_input_is_refused_by_its_cause_and_leaves_nothing() {
    let cut = |bytes: &[u8], count| bytes[..bytes.len() - count].to_vec();
    let edit = |from, to: &str| KINETO.replacen(from, to, 1).into_bytes();
    let (kineto, csv, foreign) = (KINETO.as_bytes(), KERNEL_CSV.as_bytes(), "not a trace that can");
    let cases: [(&str, Vec<u8>); _] = [
        ("it is empty", Vec::new()),
        ("it is empty", "\u{feff} \r\n".into()),
        ("it is empty", gzip("")),
        ("truncated", kineto[..900].into()),
        ("truncated", cut(kineto, 2)),
        ("truncated", cut(kineto, 7)),
        ("truncated", cut(&gzip(kineto), 9)),
        ("truncated", cut(csv, 20)),
        ("truncated", cut(csv, 4)),
        ("corrupt", [cut(&gzip(kineto), 8), vec![0; 8]].concat()),
        (foreign, r#"{"name": "package", "version": [1]}"#.into()),
        (foreign, "[1, 2]".into()),
        (foreign, "[]".into()),
        (foreign, r#"{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 2}]}"#.into()),
        (foreign, "a,b\n1,2\n".into()),
        (foreign, (0..=255).collect()),
        ("is not a number", edit("400.5", "\"long\"")),
        ("is not a number", edit("400.5", "-1")),
        ("is not a number", KERNEL_CSV.replace(",7,", ",seven,").into()),
        ("lacks `ts` or `dur`", edit("\"dur\": 400.5,", "")),
        ("clock base is missing", edit("baseTimeNanoseconds", "other")),
        ("after the year 2262", edit("7000020.125", "9e15")),
        ("limit of 128 levels", format!("{{\"a\": {}", "[".repeat(1000)).into()),
        ("limit of 4 MiB", edit("gemm", &"x".repeat(5 * MIB))),
        ("limit of 4 MiB", format!("{{\"a\": {}}}", "1".repeat(5 * MIB)).into()),
        ("limit of 4 MiB", format!("{KERNEL_CSV}\"{}", "x\n".repeat(3 * MIB)).into()),
        ("more follows", KINETO.repeat(2).into()),
        ("holds no kernel", r#"{"rocprofiler-sdk-tool": [{}]}"#.into()),
    ];
    let folder = Folder::new();
    folder.import(MSPROF, "");
    for (cause, bytes) in cases {
        fs::write(folder.path("bad"), bytes).unwrap();
        folder.assert_refused(cause);
    }
}

#[test]
fn what_would_inflate_to_20_gib_is_refused_after_a_small_part() {
    let event = format!(r#"{{"ph":"X","cat":"kernel","ts":1,"dur":1,"pad":"{:4047}"}},"#, "");
    let member = gzip(event.repeat(MIB / event.len()));
    let bomb = [gzip("{\"traceEvents\": ["), member.repeat(20 << 10)].concat();
    let folder = Folder::new();
    fs::write(folder.path("bad"), &bomb).unwrap();
    folder.assert_refused("limit of 100 times");

    let mut command = folder.command("import /dev/stdin --output=out");
    let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let is_read_whole = child.stdin.as_ref().unwrap().write_all(&bomb[..bomb.len() / 10]).is_ok();
    assert_failed(&child.wait_with_output().unwrap(), "limit of 100 times");
    assert!(!is_read_whole && !folder.path("out").exists());

    File::create(folder.path("bad")).unwrap().set_len(20 << 30).unwrap();
    folder.assert_refused("limit of 16 GiB");
}

fn stop(mut child: Child, signal: i32) {
    let kill = format!("kill -{signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let _input = child.stdin.take();
    assert_eq!(child.wait().unwrap().signal(), Some(signal));
}

#[test]
fn an_interrupted_import_leaves_nothing() {
    let folder = Folder::new();
    folder.import(KINETO, "");
    let before = contents(folder.0.path());
    // A shell starts background jobs with SIGINT ignored, and nohup ignores SIGHUP.
    let is_fatal = |signal: &i32| {
        let kill = format!("kill -{signal} $$");
        !Command::new("sh").args(["-c", &kill]).status().unwrap().success()
    };
    for signal in [SIGINT, SIGHUP].into_iter().filter(is_fatal).chain([SIGTERM]) {
        for output in ["out", "new/out"] {
            stop(folder.start_import(output), signal);
            assert_eq!(contents(folder.0.path()), before);
        }
    }
}

#[test]
fn the_next_import_removes_the_draft_of_a_killed_one_but_not_of_a_running_one() {
    let folder = Folder::new();
    let running = folder.start_import("out");
    let [live_draft] = folder.names_in_output().try_into().unwrap();
    stop(folder.start_import("out"), SIGKILL);
    assert_eq!(folder.names_in_output().len(), 2);

    folder.import(MSPROF, "");
    let [draft, msprof] = folder.names_in_output().try_into().unwrap();
    assert_eq!(draft, live_draft);
    running.stdin.as_ref().unwrap().write_all(KINETO.as_bytes()).unwrap();
    assert!(running.wait_with_output().unwrap().status.success());
    let [kineto, other] = folder.names_in_output().try_into().unwrap();
    assert!(kineto.contains("kineto") && other == msprof, "{kineto}, {other}");
}

#[test]
fn an_earlier_import_is_put_back_if_its_replacement_was_killed_between_two_renames() {
    let folder = Folder::new();
    folder.import(KINETO, "");
    let (before, [name]) =
        (contents(&folder.path("out")), folder.names_in_output().try_into().unwrap());
    let replaced = folder.path("out/.import-killed/replaced");
    fs::create_dir_all(&replaced).unwrap();
    fs::rename(folder.path("out").join(&name), replaced.join(&name)).unwrap();

    assert_failed(&folder.command("import /dev/null --output=out").output().unwrap(), "empty");
    assert_eq!(contents(&folder.path("out")), before);
}

/// As torch_npu writes it, with a collective that has subtasks and that a kernel partly hides.
fn torch_npu_trace(rank: u64) -> String {
    let span = |name: &str, start_us: u64, length_us: u64, category: &str, args: Value| {
        let ts = (BASE_NS / 1000 + start_us + rank).to_string();
        json!({"ph": "X", "cat": category, "name": name, "pid": 40 + rank, "tid": 1, "ts": ts, "dur": length_us, "args": args})
    };
    let task = |kind: &str, start_us, length_us, subtask: u32| {
        span(kind, start_us, length_us, "", json!({"Task Type": kind, "Subtask Id": subtask}))
    };
    json!([
        span("ProfilerStep#7", 0, 10_000, "cpu_op", json!({})),
        span("load", 6500, 2000, "cpu_op", json!({})),
        span("aten::stack", 7000, 1000, "cpu_op", json!({})),
        task("AI_CORE", 1000, 2000, u32::MAX),
        span("hcom_allReduce__1_0_1", 2000, 4000, "", json!({"connection_id": 12})),
        task("Notify Wait", 2000, 3000, 0),
        task("SDMA", 5000, 900, 1),
        task("Write Value", 5900, 100, 2),
        task("MIX_AIV", 9000, 1000, 0),
    ])
    .to_string()
}

impl Folder {
    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }
}

#[test]
fn a_folder_of_torch_npu_gives_ranks_and_a_ledger_of_the_device() {
    let folder = Folder::new();
    for rank in [3, 4] {
        let write = |name: &str, text: &str| folder.write(&format!("all/w{rank}x/{name}"), text);
        write("ASCEND_PROFILER_OUTPUT/trace_view.json", &torch_npu_trace(rank));
        write("ASCEND_PROFILER_OUTPUT/communication.json", "{}");
        write("PROF_1/mindstudio_profiler_output/msprof_1.json", MSPROF);
        write(&format!("profiler_info_{rank}.json"), "{}");
    }
    folder.write("all/vocabulary.json", r#"{"ph": 3, "pid": 4}"#);
    fs::write(folder.path("all/memory.pickle"), b"\x80\x02}.").unwrap();
    fs::rename(folder.path("all/w4x"), folder.path("elsewhere")).unwrap();
    for (target, link) in [("../elsewhere", "all/w4x"), ("w3x", "all/latest"), ("gone", "all/old")]
    {
        std::os::unix::fs::symlink(target, folder.path(link)).unwrap();
    }
    assert_eq!(folder.run("import all --output=out").matches("imported").count(), 2);
    folder.run("import all/w3x all/w4x/ASCEND_PROFILER_OUTPUT/trace_view.json --output=out");
    assert_eq!(folder.names_in_output().len(), 2);
    let report = folder.report();
    assert_eq!(json!([report["ranks"][0]["rank"], report["ranks"][1]["rank"]]), json!([3, 4]));
    let (ledger, activity) =
        (&report["ranks"][0]["ledger_ms"], &report["ranks"][0]["device_activity"]);
    let expected =
        json!({"compute": 3.0, "exposed_communication": 3.0, "idle": 3.0, "unexplained": 1.0});
    assert_eq!((ledger, &activity["copies"]["count"]), (&expected, &json!(0)));
    let host = json!([{"name": "load", "ms": 2.0}, {"name": "(outside any operator)", "ms": 1.0}]);
    assert_eq!(activity["host_while_idle"], host);
}

#[test]
fn a_folder_of_rocprofv3_is_imported_once_whichever_forms_it_has() {
    let folder = Folder::new();
    let traces = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/traces");
    for name in CSV_FILES {
        folder.write(&format!("run/n7/{name}"), &fs::read_to_string(traces.join(name)).unwrap());
    }
    assert_eq!(folder.run("import run --output=other").matches("imported 1 kernels").count(), 1);
    folder.write("run/n7/40_results.json", ROCPROF);
    folder.run("import run --output=out");
    assert_is_the_rocprof_run(&folder.events());
}

#[test]
fn one_bad_file_of_several_leaves_nothing() {
    let folder = Folder::new();
    folder.write("all/a.json", KINETO);
    folder.write("all/b.pt.trace.json", "");
    folder.write("none/config.json", "{}");
    for (arguments, cause) in [
        ("all", "b.pt.trace.json"),
        ("all --rank=1", "for one file"),
        ("none", "no profiler's trace"),
    ] {
        let result = folder.command(&format!("import {arguments} --output=out")).output().unwrap();
        assert_failed(&result, cause);
        assert!(!folder.path("out").exists());
    }
}
