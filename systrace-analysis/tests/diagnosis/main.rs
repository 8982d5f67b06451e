//! Golden tests of the evidence and the wording. Each file in `cases/` has a made-up job, a line of
//! dashes, and its verdict. `BLESS=1 cargo test --test diagnosis` rewrites the verdicts.

#![cfg(test)]

mod script;

use std::{env, fs, path::Path};

use systrace_analysis::{Finding, Scope, Status, Verdict, diagnose};
use systrace_recording::Recording;

use crate::script::Script;

const DIVIDER: &str = "-----\n";

/// From the recording, and as the daemon would have had them at its end.
fn verdicts(script: &str, scope: &Scope) -> (Vec<Verdict>, Vec<Verdict>) {
    let folder = tempfile::tempdir().unwrap();
    let live = Script::parse(script).record(folder.path());
    let recording = Recording::open(&[folder.path()]).unwrap();
    (diagnose(&recording.nodes[0], scope), live)
}

fn text(verdicts: &[Verdict]) -> String {
    let one = |verdict: &Verdict| {
        let lines = verdict.to_string();
        let lines = lines
            .lines()
            .filter(|line| !line.starts_with("CHECKED") && !line.starts_with("DOWN TO"))
            .map(String::from);
        let unseen = verdict.unseen.iter().map(|sentence| format!("UNSEEN   {sentence}"));
        lines.chain(unseen).map(|line| line + "\n").collect::<String>()
    };
    verdicts.iter().map(one).collect()
}

#[test]
fn each_case_gets_its_verdict_from_the_recording_and_live() {
    let cases = fs::read_dir(Path::new("tests/diagnosis/cases")).unwrap();
    let paths: Vec<_> = cases.map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let case = fs::read_to_string(&path).unwrap();
        let (script, expected) = case.split_once(DIVIDER).unwrap_or((&case, ""));
        let (recorded, live) = verdicts(script, &Scope::default());
        if env::var_os("BLESS").is_some() {
            fs::write(&path, [script, DIVIDER, &text(&recorded)].concat()).unwrap();
        } else {
            assert_eq!(text(&recorded), expected, "{}", path.display());
        }
        assert_eq!(text(&live), text(&recorded), "{}, live", path.display());
    }
}

#[test]
fn a_baseline_shows_what_no_rank_or_earlier_step_does() {
    let script = "job ranks=2 steps=90\nrunning 40\ndata 12 until=40 at=load:5";
    let lost = |steps, baseline| {
        let (verdicts, _) = verdicts(script, &Scope { steps, baseline, ..Scope::default() });
        verdicts[0].findings.iter().map(|it| it.lost_ms_per_step.round()).collect::<Vec<_>>()
    };
    assert_eq!(lost(Some(0..40), None), [0.0; 0]);
    assert_eq!(lost(Some(0..40), Some(50..90)), [12.0]);
    assert_eq!(lost(Some(50..90), Some(0..40)), [0.0; 0]);
}

#[test]
fn steps_before_a_death_are_judged_without_it() {
    let script = "job ranks=2 steps=30\nrunning 40\nexit 0 rank=1 signal=9";
    let count = |steps| verdicts(script, &Scope { steps, ..Scope::default() }).0[0].findings.len();
    assert_eq!([count(Some(0..20)), count(Some(20..u64::MAX))], [0, 1]);
}

#[test]
fn the_daemon_still_knows_a_jobs_past_when_a_fault_has_filled_its_memory() {
    let script = "job ranks=1 steps=1500\nrunning 40\ndata 12 from=200 at=augment:7";
    let (_, live) = verdicts(script, &Scope::default());
    assert_eq!(live[0].findings.len(), 1, "{}", text(&live));
    assert_eq!(live[0].findings[0].stack[0].line, Some(7));
}

#[test]
fn the_daemon_agrees_with_the_report_on_episodes_whose_steps_it_has_dropped() {
    let script = "job ranks=2 steps=1600 watched\nrunning 40\nio 30 rank=1 from=100 until=200 at=log:70\n\
                  gc 20 rank=0 from=700 at=collate:60";
    let (recorded, live) = verdicts(script, &Scope::default());
    let brief = |verdicts: &[Verdict]| {
        let one = |it: &Finding| (it.headline.clone(), it.summary.clone(), it.stack.clone());
        Vec::from_iter(verdicts[0].findings.iter().map(one))
    };
    assert_eq!(brief(&recorded).len(), 2);
    assert_eq!(brief(&live), brief(&recorded));
}

#[test]
fn steps_that_double_are_a_live_finding_within_eight() {
    for fault in ["gc 45 rank=1", "running 45 rank=1 at=audit:5", "data 45", "network 48"] {
        let script = format!("job ranks=2 steps=208\n{fault} from=200\nrunning 40");
        let (_, live) = verdicts(&script, &Scope::default());
        let since = Vec::from_iter(live[0].findings.iter().map(|it| it.since_step));
        assert_eq!(since, [Some(200)], "{fault}");
    }
}

#[test]
fn a_daemon_raises_no_alarm_while_its_ranks_may_wait_for_an_evaluation_elsewhere() {
    let script = "job ranks=2 world=8 steps=30\nrunning 40\nstuck 600000";
    let (recorded, live) = verdicts(script, &Scope::default());
    assert_eq!([&recorded, &live].map(|it| it[0].status()), [Status::Hung, Status::Unknown]);
}
