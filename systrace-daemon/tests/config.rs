//! Flags, variables and the config file, as the program reads them. Nothing is traced.

use std::{fs, process::Command};

/// No process has this pid, so a daemon whose options are valid ends with [`ACCEPTED`].
const NO_PROCESS: &str = "--pid=4194305";
const ACCEPTED: &str = "no process has pid";

/// Returns all that the daemon prints.
fn run(file: impl AsRef<[u8]>, variables: &[(&str, &str)], flags: &[&str]) -> String {
    let folder = tempfile::tempdir().expect("a temporary folder");
    fs::write(folder.path().join("config.toml"), file).expect("the config file is written");
    let output = Command::new(env!("CARGO_BIN_EXE_systrace-daemon"))
        .current_dir(&folder)
        .env_clear()
        .envs(variables.iter().copied())
        .arg("--config=config.toml")
        .args(flags)
        .output()
        .expect("the daemon starts");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in: {text}");
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let file = "\u{feff}output = 'file' \r\n\r\nmax_disk = '1MiB'\r\nno-watchpoints = true";
    let (theirs, ours) = (("SYSTRACE_DUMP_PATH", "theirs"), ("SYSTRACE_OUTPUT", "ours"));
    for (variables, flag, expected) in [
        (&[("SYSTRACE_OUTPUT", "")][..], None, "file"),
        (&[theirs], None, "theirs"),
        (&[theirs, ours], None, "ours"),
        (&[theirs, ours], Some("--output=flag"), "flag"),
    ] {
        // Without BTF, the check loads no eBPF.
        let flags = Vec::from_iter(["--check", "--btf=absent"].into_iter().chain(flag));
        assert_has(&run(file, variables, &flags), &[&format!("output     {expected} has")]);
    }
}

#[test]
fn a_fault_names_its_line_or_its_variable() {
    for (line, cause) in [
        ("budget = ", "line 3"),
        ("bugdet = '1%'", "no setting \"bugdet\""),
        ("pid = 1", "no setting"),
        ("budget = 'much'", "write a percentage"),
        ("budget = ['1%', '2%']", "only one value"),
        ("[budget]", "takes text"),
        ("no-watchpoints = 'maybe'", "true or false"),
        ("disable = ['gc', 'nothing']", "nothing"),
        ("user = ['no such user']", "no such user"),
    ] {
        let file = format!("# Settings\nmax-age = '1h'\n{line}\nenable = []\n");
        assert_has(&run(file, &[], &[NO_PROCESS]), &["config.toml, line 3: ", cause]);
    }
    let message = run("budget = '2%'", &[("SYSTRACE_BUDGET", "much")], &[NO_PROCESS]);
    assert_has(&message, &["error: $SYSTRACE_BUDGET: "]);
    let message = run("budget = '2%'", &[], &[NO_PROCESS, "--disable=nothing"]);
    assert_has(&message, &["error: there is no collector"]);
}

#[test]
fn the_shipped_file_is_valid_with_every_line_in_force() {
    let lines = include_str!("../../deploy/config.toml").lines();
    let settings =
        lines.filter_map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')));
    let all = Vec::from_iter(settings).join("\n");
    assert_has(&all, &["max-age"]);
    assert_has(&run(all, &[], &[NO_PROCESS]), &[ACCEPTED]);
}

#[test]
fn a_limit_with_no_unit_or_an_ambiguous_one_is_refused_everywhere() {
    for (name, value, remedy) in [
        ("max-age", "14", "Write 14d for days"),
        ("max-age", "0.5", "Write 0.5d for days"),
        ("max-age", "'14m'", "Write min or months"),
        ("max-age", "'14 M'", "Write min or months"),
        ("max-disk", "100000", "Write 100000GiB"),
        ("ring-size", "8", "8MiB"),
    ] {
        assert_has(&run(format!("{name} = {value}"), &[], &[NO_PROCESS]), &["line 1", remedy]);
        let variable = format!("SYSTRACE_{}", name.to_uppercase().replace('-', "_"));
        let value = value.trim_matches('\'');
        assert_has(&run("", &[(&variable, value)], &[NO_PROCESS]), &[&variable, remedy]);
        assert_has(&run("", &[], &[NO_PROCESS, &format!("--{name}={value}")]), &[name, remedy]);
    }
    for age in ["14D", "14 days", "14min", "2 Months", "500ms"] {
        assert_has(&run(format!("max-age = '{age}'"), &[], &[NO_PROCESS]), &[ACCEPTED]);
    }
}

#[test]
fn letter_case_does_not_matter() {
    let flags =
        ["--disable=GC, Sched", "--budget=OFF", "--duration=10S", "--max-disk=1GIB", NO_PROCESS];
    assert_has(&run("", &[], &flags), &[ACCEPTED]);
    let variables = [("SYSTRACE_NO_WATCHPOINTS", "TRUE"), ("SYSTRACE_DISABLE", "Python")];
    assert_has(&run("", &variables, &[NO_PROCESS]), &[ACCEPTED]);
    let file =
        "Enable = ['FTRACE']\rSET = ['PID=All', 'Function_Tracer=FUNCTION', 'DURATION=1MIN']\r";
    assert_has(&run(file, &[], &[NO_PROCESS]), &[ACCEPTED]);
    let utf16 = format!("\u{feff}{file}Budget = 'much'");
    let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    assert_has(&run(utf16, &[], &[NO_PROCESS]), &["line 3", "write a percentage"]);

    for (file, message) in [
        ("enable = 'GC'\ndisable = 'gc'", "`gc` is in both"),
        ("max-age = '1h'\nMAX_AGE = '2h'", "is also set at"),
    ] {
        assert_has(&run(file, &[], &[NO_PROCESS]), &[message]);
    }
}
