//! The commands that read recordings, run as a user would on made-up ones. None needs root.

#![cfg(test)]

mod damage;
mod exports;
mod made_up;

use std::{
    path::Path,
    process::{Command, Output},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Runs in `folder` with a umask that restricts nothing.
fn run(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new("sh");
    command.args(["-c", r#"umask 0; exec "$@""#, "sh", env!("CARGO_BIN_EXE_systrace")]);
    command.args(arguments.split(' ')).current_dir(folder).output().unwrap()
}

/// The standard output of a command that must succeed.
#[track_caller]
fn output(folder: &TempDir, arguments: &str) -> Vec<u8> {
    let Output { status, stdout, stderr } = run(folder.path(), arguments);
    assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
    stdout
}

#[track_caller]
fn text(folder: &TempDir, arguments: &str) -> String {
    String::from_utf8(output(folder, arguments)).unwrap()
}

#[track_caller]
fn parsed(folder: &TempDir, arguments: &str) -> Value {
    serde_json::from_slice(&output(folder, arguments)).unwrap()
}

/// A folder with a whole recording in `run`.
fn recorded() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    made_up::record(folder.path(), made_up::NO_CAP);
    folder
}

#[test]
fn a_report_names_the_rank_the_cause_and_the_line() {
    let folder = recorded();
    let report = parsed(&folder, "report run --json");
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
    let facts = ["cause", "ranks", "waiting_ranks", "since_step", "job"].map(|it| &finding[it]);
    assert_eq!(json!(facts), json!(["gc", [1], [0], 20, 0]));
    assert_eq!(finding["lost_ms_per_step"].as_f64().unwrap().round(), 50.0);
    assert_eq!(
        json!([report["status"], report["jobs"][0]["host"], report["ranks"][1]["steps"]]),
        json!(["degraded", "node", 60])
    );

    let plain = text(&folder, "report run --html page.html");
    let page = std::fs::read_to_string(folder.path().join("page.html")).unwrap();
    for part in ["SLOW since step 20", "rank 1 (node, pid 102): Python GC", "collate (train.py:7)"]
    {
        assert!(plain.contains(part) && page.contains(part), "{part} in {plain}");
    }
    assert!(page.contains("Flame graph of rank 1"));
    let status = |arguments| run(folder.path(), arguments).status.code().unwrap();
    assert_eq!(["report run --check", "report run --check --steps :20"].map(status), [1, 0]);
}

#[test]
fn stacks_puts_alike_ranks_together() {
    let expected = "ranks 0-1: main thread (2 of them), running";
    let stacks = text(&recorded(), "stacks run");
    assert!(
        stacks.starts_with(expected) && stacks.contains("    forward (/job/train.py:12)\n"),
        "{stacks}"
    );
}

#[test]
fn memory_finds_the_line_that_grows() {
    let process = &parsed(&recorded(), "memory run --json --ranks 1")["processes"][0];
    let growing = &process["growing"][0];
    assert_eq!(
        json!([
            process["pools"][0]["live_bytes"],
            growing["growth_bytes"],
            growing["line"],
            process["doubts"]
        ]),
        json!([60_000, 1000.0, "keep (/job/train.py:30)", []])
    );
}

#[test]
fn values_are_taken_in_any_letter_case() {
    let folder = recorded();
    for (lower, other) in [
        ("export run -o - --format jsonl", "export run -o - --format JSONL"),
        ("export run -o - -f flamegraph --time cpu", "export run -o - -f FlameGraph --time CPU"),
        ("export run -o - -f pprof --heap peak", "export run -o - -f PPROF --heap Peak"),
        ("report run --parallel tp=2", "report run --parallel TP=2"),
        ("report run --since 2027-01-15T08:00:03Z", "report run --since 2027-01-15t08:00:03z"),
    ] {
        assert_eq!(output(&folder, lower), output(&folder, other), "{other}");
    }
    output(&folder, "export run -o JOB.SVG");
    assert!(std::fs::read(folder.path().join("JOB.SVG")).unwrap().starts_with(b"<?xml"));
}
