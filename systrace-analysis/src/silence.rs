//! What follows if the recordings of some of a job's nodes stop before the others.

use systrace_recording::{Contact, proto::Process};

use crate::{Action, FailureKind, Finding, Verdict, explanation::Explanation, job_view::JobView};

/// A node that goes down takes so much of its recording with it, for not having shipped that yet.
const UNSHIPPED_NS: u64 = 8_000_000_000;
/// A node that was recorded for so much longer than the job stepped did not stop it by going down.
const OUTLASTED_NS: u64 = 2_000_000_000;

/// Says which ranks' recordings stop early. If nothing else explains a hang, their node may be down.
pub fn explain(job: &JobView<'_>, silent: &[&Process], verdict: &mut Verdict) {
    let Some(last_ns) = silent.iter().map(|rank| job.recorded_until(rank)).max() else { return };
    let (who, clock) = (job.introduce(silent), job.clock(last_ns));
    verdict.unseen.push(format!(
        "{who}: recorded only until {clock}, so a hang or an exit there is not seen"
    ));
    let is_unexplained = |it: &&mut Finding| it.culprits.is_empty() && it.is_fatal();
    let is_cut_off = silent.iter().any(|rank| !job.home(rank.id).0.finished);
    let Some(finding) = verdict.findings.iter_mut().find(is_unexplained).filter(|_| is_cut_off)
    else {
        return;
    };
    match gone_down(job, silent) {
        Some(ranks) => blame(job, &ranks, finding),
        None => {
            finding.evidence.insert(0, format!("the recording of {who} breaks off at {clock}"));
            finding.advice = format!("see whether that node is down. If not, {}", finding.advice);
        }
    }
}

/// The ranks whose node fell silent just as the job stopped stepping. If the job went on without
/// its recording, only its daemon or its shipper has died.
fn gone_down<'a>(job: &JobView<'_>, silent: &[&'a Process]) -> Option<Vec<&'a Process>> {
    let whole = |rank: &&Process| job.rows_of(rank).whole().next_back();
    let last = job.ranks.iter().filter_map(whole).max_by_key(|it| it.end_ns())?;
    let step_ns = last.end_ns() - last.start_ns();
    let times = last.end_ns().saturating_sub(UNSHIPPED_NS + step_ns)
        ..last.end_ns().saturating_add(OUTLASTED_NS + 2 * step_ns);
    let is_silent = |rank: &&Process| job.home(rank.id).0.contact != Contact::Heard;
    let is_in_time = |rank: &&Process| times.contains(&job.recorded_until(rank));
    let ranks = Vec::from_iter(silent.iter().copied().filter(is_in_time));
    // If most are gone, the fault is more likely on the way to the store.
    let are_few = (1..=job.ranks.len() / 2).contains(&ranks.len());
    (are_few && ranks.iter().all(is_silent)).then_some(ranks)
}

fn blame(job: &JobView<'_>, ranks: &[&Process], finding: &mut Finding) {
    let last_ns = ranks.iter().map(|rank| job.recorded_until(rank)).max().unwrap_or(0);
    let what = format!("fell silent at {}, as the job stopped stepping", job.clock(last_ns));
    let is_lost = ranks.iter().all(|rank| job.home(rank.id).0.contact == Contact::Lost);
    let (action, advice) = match is_lost {
        true => (Action::DrainNode, "start the job again without that node"),
        false => (Action::None, "see whether that node is down or cut off, or only busy saving"),
    };
    let evidence = ["nothing has come from it since, while other nodes' recordings arrive".into()];
    let explanation = Explanation::new(FailureKind::SilentNode, what, advice)
        .with(evidence.into_iter().chain(std::mem::take(&mut finding.evidence)));
    let Finding { ranks, culprits, summary, .. } =
        job.finding(finding.cause, ranks, &explanation.what);
    let mut nodes = Vec::from_iter(culprits.iter().map(|it| it.host.clone()));
    nodes.dedup();
    let stack = Default::default();
    let blamed = Finding { ranks, culprits, nodes, summary, stack, ..finding.clone() };
    *finding = Finding { action, ..explanation.complete(blamed) };
}
