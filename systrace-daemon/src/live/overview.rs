//! A job as `systrace top` and the metrics show it.

use serde::Serialize;
use systrace_analysis::{Finding, Goodput, Shortage, Status, Verdict, Warning, report::mean_ms};
use systrace_control::{
    FaultOverview, FindingOverview, JobOverview, RankOverview, Standing, WarningOverview,
};
use systrace_recording::{
    History,
    proto::{LedgerRow, Process},
};

const RECENT_ROWS: usize = 20;

/// `recording` is the name of its folder.
pub fn of(history: &History, verdict: &Verdict, recording: &str) -> JobOverview {
    let processes = || verdict.processes.iter().filter_map(|id| history.processes.get(id));
    let ongoing: Vec<_> = verdict
        .findings
        .iter()
        .filter(|it| it.until_step.is_none() && it.status() != Status::Stopped)
        .collect();
    let finding = |finding: &&Finding| FindingOverview {
        cause: name(finding.cause),
        ranks: finding.ranks.clone(),
        lost_ms_per_step: finding.lost_ms_per_step,
        seconds_until_full: finding.leak.as_ref().and_then(|leak| leak.seconds_until_full),
    };
    let warning = |Warning { finding, shortage }: &Warning| {
        let Shortage { resource, seconds_left, .. } = (*shortage)?;
        Some(WarningOverview {
            resource: name(resource),
            ranks: finding.ranks.clone(),
            seconds_left,
        })
    };
    let with_parts = ongoing.iter().copied().chain(verdict.warnings.iter().map(|it| &it.finding));
    let parts =
        with_parts.flat_map(|finding| finding.parts.iter().map(move |it| (it, finding.action)));
    let faults = parts.map(|(it, action)| FaultOverview {
        part: it.part.clone(),
        fault: it.fault.clone(),
        action: name(action),
    });
    let faults = faults.collect();
    let verdict = &Verdict { goodput: Goodput::of_latest(history, verdict), ..verdict.clone() };
    let shares = verdict.goodput.iter().flat_map(Goodput::shares);
    JobOverview {
        goodput: shares.map(|(activity, share)| (name(activity), share)).collect(),
        warnings: verdict.warnings.iter().filter_map(warning).collect(),
        faults,
        name: verdict.name.clone(),
        run: format!("{recording}/{}", verdict.processes.iter().min().unwrap_or(&0)),
        labels: history.labels.clone(),
        status: name(verdict.status()),
        has_ended: processes().all(|process| process.exit_ns.is_some()),
        verdict: verdict.to_string().lines().map(String::from).collect(),
        findings: ongoing.iter().map(finding).collect(),
        ranks: processes().map(|process| rank(history, process, &ongoing)).collect(),
    }
}

fn rank(history: &History, process: &Process, findings: &[&Finding]) -> RankOverview {
    let number = process.rank_number();
    let all = history.ledger(process.id);
    let step = all.last().and_then(|row| row.step);
    let recent =
        all.iter().rev().filter(|row| !row.partial && row.step.is_some() == step.is_some());
    let rows: Vec<&LedgerRow> = recent.take(RECENT_ROWS).collect();
    let total_ms: f64 = rows.iter().map(|row| (row.end_ns - row.start_ns) as f64 / 1e6).sum();
    let ledger = mean_ms(history, process, &rows, rows.len() as f64);
    let standing = if findings.iter().flat_map(|it| &it.culprits).any(|it| it.pid == process.pid) {
        Standing::Culprit
    } else if process.exit_ns.is_some() {
        Standing::Exited
    } else if findings.iter().flat_map(|it| &it.waiting_ranks).any(|&it| Some(it) == number) {
        Standing::Waiting
    } else {
        Standing::Fine
    };
    let levels = history.levels_of(process.id).filter_map(<[_]>::last);
    RankOverview {
        rank: number,
        pid: process.pid,
        standing,
        step,
        step_ms_mean: step.filter(|_| !rows.is_empty()).map(|_| total_ms / rows.len() as f64),
        ledger_ms: ledger.into_iter().map(|(column, ms)| (name(column), ms)).collect(),
        memory_bytes: levels.map(|level| (level.pool.clone(), level.bytes)).collect(),
    }
}

/// As in JSON.
fn name(value: impl Serialize) -> String {
    serde_json::to_string(&value).unwrap_or_default().trim_matches('"').into()
}
