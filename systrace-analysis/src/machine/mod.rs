//! Faults of devices, networks and hosts. Each explains a finding that it coincides with and could
//! have caused, or else is a warning.

mod faults;

use itertools::Itertools as _;
use systrace_recording::{proto::Process, words};

pub use self::faults::MachineFault;
use crate::{
    Action, Cause, FailureKind, Finding, Shape, Verdict, Warning, catalog::Effect,
    job_view::JobView, warning,
};

/// A host that runs ahead steps on for up to this long after its device or a link has failed.
const BEFORE_FAILURE_NS: u64 = 15_000_000_000;
/// A driver can report an error this long after the process has died of it.
const AFTER_DEATH_NS: u64 = 5_000_000_000;
/// A driver or a file system waits for its own timeout before it reports what has hung.
const AFTER_HANG_NS: u64 = 300_000_000_000;
const LISTED_PARTS: usize = 3;

pub fn explain(job: &JobView<'_>, verdict: &mut Verdict) {
    let faults = MachineFault::all(job);
    for finding in &mut verdict.findings {
        match finding.kind {
            Some(kind) => explain_failure(job, finding, kind, &faults),
            None => explain_slowdown(job, finding, &faults),
        }
    }
    let is_news = |it: &&MachineFault<'_>| {
        let is_told = verdict.findings.iter().any(|finding| finding.parts.contains(&it.part));
        let least = it.known.warns_from.unwrap_or(1);
        !is_told && least > 0 && it.records.len() >= least
    };
    let alike = faults.iter().filter(is_news).into_group_map_by(|it| &it.part.fault);
    let alike = alike.into_values().sorted_by_key(|them| (them[0].since_ns(), &them[0].part.fault));
    let warnings = Vec::from_iter(alike.map(|them| warning(job, &them)));
    verdict.warnings.extend(warnings);
    warning::keep_nearest(&mut verdict.warnings);
}

/// Whether something has failed that can stop a job whose last step ended at `time_ns`.
pub fn has_failed_since(job: &JobView<'_>, time_ns: u64) -> bool {
    let times = job.unix_ns(time_ns).saturating_sub(BEFORE_FAILURE_NS)..u64::MAX;
    MachineFault::all(job).iter().any(|it| it.has(Effect::Stops) && it.is_in(times.clone()))
}

fn explain_failure(
    job: &JobView<'_>,
    finding: &mut Finding,
    kind: FailureKind,
    faults: &[MachineFault<'_>],
) {
    use FailureKind::{
        AllWaiting, BlockedIo, CxxException, Device, Exception, Exit, FatalSignal, Socket,
    };
    let times = match (finding.cause, finding.since_step) {
        // It was hung before the attach, for a time that is not known.
        (Cause::Hang, None) => 0..u64::MAX,
        (Cause::Hang, _) => {
            finding.since_ns.saturating_sub(BEFORE_FAILURE_NS)
                ..finding.since_ns.saturating_add(AFTER_HANG_NS)
        }
        _ => {
            finding.since_ns.saturating_sub(BEFORE_FAILURE_NS)
                ..finding.since_ns.saturating_add(AFTER_DEATH_NS)
        }
    };
    let is_crash = matches!(kind, Exception | CxxException | FatalSignal | Exit);
    let is_clue = |it: &&MachineFault<'_>| {
        let is_theirs = finding.culprits.is_empty() || hits_culprit(it, finding);
        let has_time = finding.cause != Cause::Hang || finding.since_step.is_some();
        it.has(Effect::Clue) && is_theirs && has_time && it.is_in(times.clone())
    };
    if is_crash || matches!(kind, AllWaiting | Socket) {
        let clues = faults.iter().filter(is_clue).collect_vec();
        let told =
            in_words(&clues).map(|it| format!("at about that time, {it}, which may be unrelated"));
        finding.evidence.extend(told);
    }

    let fits = |it: &&MachineFault<'_>| match (it.known.effect, it.known.cause) {
        (Some(Effect::Application), _) => is_crash && hits_culprit(it, finding),
        (Some(Effect::Stops), Cause::Io) => kind == BlockedIo && is_beside_culprit(it, finding),
        (Some(Effect::Stops), cause) => match kind {
            AllWaiting => true,
            Device => is_beside_culprit(it, finding),
            Socket => cause == Cause::Network && is_beside_culprit(it, finding),
            // A rank's own crash is not put down to something that may not have touched it.
            _ if cause == Cause::Network => is_crash && finding.culprits.is_empty(),
            Exception if it.ranks.is_empty() => finding.culprits.is_empty(),
            _ => {
                is_crash
                    && (!it.ranks.is_empty()
                        || finding.culprits.is_empty()
                        || is_beside_culprit(it, finding))
            }
        },
        _ => false,
    };
    let fitting = faults.iter().filter(|it| it.is_in(times.clone())).filter(fits);
    // Failing hardware makes kernels fail too.
    let Some(first) = fitting.min_by_key(|it| it.has(Effect::Application)) else { return };
    let old = std::mem::take(finding);
    let result = old.as_a_result();
    *finding = if first.has(Effect::Application) {
        let late =
            "such an error is reported late, so the kernel was launched at that line or before it";
        let evidence = vec![result, late.into()];
        Finding {
            kind: Some(FailureKind::KernelError),
            evidence,
            nodes: old.nodes.clone(),
            stack: old.stack.clone(),
            ..blame(job, &[first], old)
        }
    } else {
        let evidence = [result].into_iter().chain(old.evidence.iter().cloned()).collect();
        Finding { kind: Some(FailureKind::MachineFault), evidence, ..blame(job, &[first], old) }
    };
}

fn explain_slowdown(job: &JobView<'_>, finding: &mut Finding, faults: &[MachineFault<'_>]) {
    let (times, cause) = (finding.since_ns..finding.until_ns, finding.cause);
    let is_shared = finding.culprits.is_empty() || finding.culprits.len() == job.ranks.len();
    let fits = |it: &&MachineFault<'_>| {
        let is_new = || it.begins_with(&times, job.unix_ns(job.start_ns));
        it.has(Effect::Slows)
            && match cause {
                Cause::Unknown => {
                    finding.culprits.is_empty()
                        && it.records.len() >= it.known.warns_from.unwrap_or(1)
                        && it.lasts_through(&times)
                        && is_new()
                }
                Cause::Device if is_shared => {
                    it.known.cause == cause && it.lasts_through(&times) && is_new()
                }
                Cause::Device => {
                    hits_culprit(it, finding) && it.known.cause == cause && it.lasts_through(&times)
                }
                Cause::Network => it.known.cause == cause && it.is_in(times.clone()),
                _ => false,
            }
    };
    let fitting = faults.iter().filter(fits).collect_vec();
    let Some(first) = fitting.first() else {
        // What was there before the slowdown is not its cause, but bears on it.
        let is_old = |it: &&MachineFault<'_>| {
            cause == Cause::Device
                && it.has(Effect::Slows)
                && hits_culprit(it, finding)
                && it.lasts_through(&times)
        };
        let old = faults.iter().filter(is_old).collect_vec();
        return finding.evidence.extend(in_words(&old).map(|it| format!("since earlier, {it}")));
    };
    let alike =
        fitting.iter().copied().filter(|it| it.part.fault == first.part.fault).collect_vec();
    let old = std::mem::take(finding);
    let sentences = in_words(&alike);
    if cause == Cause::Device && !is_shared {
        let evidence = old.evidence.iter().cloned().chain(sentences).collect();
        let Finding { nodes, parts, advice, action, .. } = blame(job, &alike, Finding::default());
        return *finding = Finding { evidence, nodes, parts, advice, action, ..old };
    }
    // What was said of an unknown cause no longer holds.
    let kept = old.evidence.iter().filter(|_| cause != Cause::Unknown).cloned();
    let (evidence, loss) = (sentences.chain(kept).collect(), old.loss_in_words("step"));
    let (new, cause) = (blame(job, &alike, old), first.known.cause);
    let who = new.summary.split_once(": ").map_or("", |it| it.0);
    let summary = format!("{who}: {}, {loss}", cause.title());
    let shape = match new.culprits.len() {
        1 => Shape::Fixed,
        count if count == 0 || count == job.ranks.len() => Shape::Everyone,
        _ => Shape::Group,
    };
    *finding = Finding { cause, summary, evidence, shape: Some(shape), ..new };
}

fn warning(job: &JobView<'_>, alike: &[&MachineFault<'_>]) -> Warning {
    let (first, since_ns) = (alike[0], alike[0].since_ns());
    let headline = format!("a fault in {} since {}", first.part.part, words::clock(since_ns));
    let (cause, evidence) = (first.known.cause, in_words(alike).skip(1).collect());
    let finding =
        blame(job, alike, Finding { cause, headline, evidence, since_ns, ..Finding::default() });
    // A node is not drained for what has only been seen to be slow, at no cost.
    let is_grave = first.has(Effect::Stops) && finding.action == Action::DrainNode;
    let action = if is_grave { Action::DrainNode } else { Action::None };
    Warning { finding: Finding { action, ..finding }, shortage: None }
}

/// `finding`, with these faults of one kind as its culprits.
fn blame(job: &JobView<'_>, alike: &[&MachineFault<'_>], finding: Finding) -> Finding {
    let known = alike[0].known;
    // The rank at one end of a bad connection has done nothing wrong.
    let hit = alike.iter().filter(|_| known.cause != Cause::Network).flat_map(|it| &it.ranks);
    let ranks: Vec<&Process> = hit.copied().unique_by(|it| it.id).collect();
    let Finding { ranks: numbers, culprits, summary, .. } =
        job.finding(known.cause, &ranks, &alike[0].in_words());
    let waiting_ranks = finding.waiting_ranks.iter().chain(&finding.ranks).copied();
    Finding {
        summary: if ranks.is_empty() {
            format!("no rank: {}", alike[0].in_words())
        } else {
            summary
        },
        waiting_ranks: match finding.cause {
            Cause::Hang => waiting_ranks.filter(|it| !numbers.contains(it)).sorted().collect(),
            _ => finding.waiting_ranks.iter().copied().filter(|it| !numbers.contains(it)).collect(),
        },
        ranks: numbers,
        culprits,
        nodes: alike.iter().map(|it| it.part.host.clone()).unique().collect(),
        parts: alike.iter().map(|it| it.part.clone()).dedup().collect(),
        advice: known.advice.clone(),
        action: known.action,
        stack: <_>::default(),
        ..finding
    }
}

fn in_words<'a>(alike: &'a [&MachineFault<'_>]) -> impl Iterator<Item = String> + 'a {
    let more = alike.len().checked_sub(LISTED_PARTS).filter(|more| *more > 0);
    let listed = alike.iter().take(LISTED_PARTS).map(|it| it.in_words());
    listed.chain(more.map(|more| format!("{more} more parts have the same fault")))
}

fn hits_culprit(fault: &MachineFault<'_>, finding: &Finding) -> bool {
    let is_culprit = |rank: &&Process| {
        finding.culprits.iter().any(|it| (it.pid, &it.host) == (rank.pid, &fault.part.host))
    };
    fault.ranks.iter().any(is_culprit)
}

/// Whether it hits a culprit, or may concern all on a culprit's node.
fn is_beside_culprit(fault: &MachineFault<'_>, finding: &Finding) -> bool {
    hits_culprit(fault, finding)
        || fault.ranks.is_empty() && finding.culprits.iter().any(|it| it.host == fault.part.host)
}
