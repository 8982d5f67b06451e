//! What a recording does not show, in sentences.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools as _;
use systrace_recording::{
    Column, DETAIL, NodeRecording, Recording,
    ledger::total,
    proto::{
        Change, CollectorStatus, LedgerRow, Loss, Process,
        change::{Author, Mode},
        collector_status::State,
        loss::Cause,
    },
    words,
};

use super::{Job, MAX_DETAILED, RankReport, cluster::condense};
use crate::labels;

/// A share of a step, or of a CPU, that is large enough to bear on a verdict.
const NOTABLE_SHARE: f64 = 0.03;
const MAX_CHANGES: usize = 4;
const NOTABLE_CLOCK_SHIFT_NS: u64 = 10_000_000;

/// `node` must be [loaded](NodeRecording::loaded).
pub fn of_node(node: &NodeRecording) -> Vec<String> {
    match node.import {
        Some(_) if node.is_of_dumps() => vec![
            "there are only dumps of a Flight Recorder, so nothing tells where the hosts were"
                .into(),
        ],
        Some(_) => only_imports(node),
        None => {
            [losses(node.losses.iter()), blind_spots(node), changes(node), whole_recording(node)]
                .concat()
        }
    }
}

/// `gaps` has the sentences of [`of_node`] for each node.
pub fn list(
    recording: &Recording,
    gaps: &[Vec<String>],
    jobs: &[Job],
    ranks: &[RankReport],
) -> Vec<String> {
    let mut sentences = recording.damage.sentences();
    let mut alone = BTreeSet::from_iter(0..recording.nodes.len());
    for Job { verdict, cluster, .. } in jobs {
        let Some(cluster) = cluster.map(|index| &recording.clusters[index]) else { continue };
        sentences.extend(verdict.unseen.iter().cloned());
        let nodes =
            cluster.members.iter().map(|member| member.node).filter(|node| alone.remove(node));
        let gaps = nodes
            .flat_map(|node| gaps[node].iter().map(move |it| (&*recording.nodes[node].host, it)));
        sentences.extend(condense(gaps));
    }
    for (index, node) in recording.nodes.iter().enumerate() {
        let name = node.folder.file_name().unwrap_or_default().to_string_lossy();
        let its =
            jobs.iter().filter(|it| it.cluster.is_none() && ranks[it.ranks.start].node == index);
        let of_node = its
            .flat_map(|it| &it.verdict.unseen)
            .chain(gaps[index].iter().filter(|_| alone.contains(&index)));
        sentences.extend(of_node.map(|sentence| {
            if recording.nodes.len() > 1 { format!("{name}: {sentence}") } else { sentence.clone() }
        }));
    }
    if recording.nodes.len() > 1 && !alone.is_empty() {
        sentences.push(
            "recordings that are not of one run of one job number their steps on their own, and are judged on their own".into(),
        );
    }
    let recorded = ranks.iter().filter(|rank| recording.nodes[rank.node].import.is_none());
    sentences.extend(unexplained(recorded));
    if ranks.iter().any(|rank| rank.totals.contains_key(total::LAUNCH_WAIT)) {
        sentences.push(
            "the waits in launches are estimated from samples, and include the launches' own time"
                .into(),
        );
    }
    if jobs.iter().any(|job| job.ranks.len() > MAX_DETAILED) {
        sentences
            .push("of so many ranks, only those that are printed have their devices summed".into());
    }
    let ranks = Vec::from_iter(jobs.iter().flat_map(|it| it.detailed(ranks)).map(|it| &ranks[it]));
    let untimed: Vec<_> = ranks.iter().filter(|rank| rank.device_activity.is_none()).collect();
    let has_device = |rank: &&RankReport| {
        !rank.devices.is_empty() || rank.ledger_ms.get(&Column::DeviceWait.into()) > Some(&0.0)
    };
    if !untimed.iter().copied().any(has_device) {
        return sentences;
    }
    if untimed.len() == ranks.len() {
        sentences.push(
            "what devices do is not measured: that takes the bridge, or `systrace import`".into(),
        );
    } else if !untimed.is_empty() {
        let who = Vec::from_iter(untimed.iter().map(|rank| rank.who())).join(", ");
        sentences.push(format!("what devices do is not measured for {who}"));
    }
    sentences
}

/// Unexplained time is told if it is enough to hide a slowdown.
fn unexplained<'a>(ranks: impl Iterator<Item = &'a RankReport>) -> Option<String> {
    let notable = ranks.filter_map(|rank| {
        let ms = *rank.ledger_ms.get(&Column::Unexplained.into())?;
        (ms >= NOTABLE_SHARE * rank.ledger_ms.values().sum::<f64>())
            .then_some((ms, rank.ledger_per))
    });
    let (most_ms, unit) = notable.max_by(|one, other| one.0.total_cmp(&other.0))?;
    Some(format!(
        "up to {} ms per {unit} are unexplained, such as waits for queues and conditions",
        words::ms(most_ms)
    ))
}

fn only_imports(node: &NodeRecording) -> Vec<String> {
    let mut sentences =
        vec!["there are only imported traces, so nothing tells where the host's time went".into()];
    if node.import.as_ref().is_some_and(|import| import.since_boot) {
        sentences.push(
            "rocprofv3 counts from the host's boot, so without a recording its dates are not real"
                .into(),
        );
    }
    sentences
}

/// What keeps frames out of the stacks.
pub fn of_stacks(recording: &Recording) -> Vec<String> {
    let statuses = recording.nodes.iter().flat_map(|node| node.statuses.values());
    let broken =
        statuses.filter(|status| status.collector == "stacks" && status.state() == State::Broken);
    let sentences: BTreeSet<_> = broken.map(not_recorded).collect();
    let of_stacks = |it: &NodeRecording| losses(it.losses.iter().filter(|it| it.is_of_stacks()));
    let lost = recording.nodes.iter().flat_map(of_stacks);
    recording.damage.sentences().into_iter().chain(sentences).chain(lost).collect()
}

pub fn not_recorded(status: &CollectorStatus) -> String {
    let CollectorStatus { subject, collector, reason, .. } = status;
    match status.state() {
        State::Disabled => format!("{subject} not recorded, as `{collector}` was turned off"),
        _ => format!("{subject} not recorded: {reason}"),
    }
}

fn losses<'a>(losses: impl Iterator<Item = &'a Loss>) -> Vec<String> {
    let mut totals: BTreeMap<Cause, u64> = BTreeMap::new();
    for loss in losses {
        let total = totals.entry(loss.cause()).or_default();
        *total = total.saturating_add(loss.count);
    }
    let sentence = |(cause, count)| match cause {
        Cause::RingFull => format!(
            "{count} events were lost to a full ring buffer (raise --ring-size); \
             steps that this touched are left out, and later step numbers are estimates"
        ),
        Cause::WriteFailed => format!("{count} events could not be written to the disk"),
        Cause::DiskCap => {
            format!("the oldest {count} events were deleted to stay within --max-disk")
        }
        Cause::TooManyProcesses => {
            format!("{count} processes were not followed, because there were too many")
        }
        Cause::StackShed => format!(
            "the stack is missing from {count} of the events, as there were too many at once (raise --ring-size or --budget, or lower --sample-rate)"
        ),
        Cause::Unwatched => {
            format!("{count} garbage collections were missed, on threads that had just started")
        }
        Cause::SamplerLate => {
            "the daemon was held up, and for a while did not sample blocked threads".into()
        }
        Cause::ReturnMissed => {
            format!("{count} allocations were not seen to return, and are left out")
        }
        Cause::FtraceFull => {
            format!("{count} events were lost to ftrace's buffer (raise buffer_size_kb)")
        }
        Cause::WaitUnjudged => format!(
            "{count} waits on semaphores or Python's locks had no stack to tell them from idling, \
             so their time is in unexplained and not in lock"
        ),
        Cause::DeviceDropped => format!(
            "{count} records of a device's activity were lost, so its busy time is too low (raise --ring-size)"
        ),
        Cause::Unspecified => format!("{count} events were lost"),
    };
    totals.into_iter().map(sentence).collect()
}

/// A sentence for each collector that was switched.
fn changes(node: &NodeRecording) -> Vec<String> {
    // A brief recording has all that a verdict goes by.
    let changes = node.changes.iter().filter(|it| it.collector != DETAIL);
    let by_collector = changes.into_group_map_by(|it| &*it.collector);
    let describe = |change: &&Change| {
        let what = match change.mode() {
            Mode::On | Mode::Brief => "on",
            Mode::Off => "off",
            Mode::Stackless => "without stacks",
            Mode::WithoutRanges => "without the ranges that it could spare",
            Mode::OverBudget => "kept on despite the budget",
        };
        let seconds = change.time_ns.saturating_sub(node.origin.boottime_ns) as f64 / 1e9;
        let detail = Some(&change.detail).filter(|it| !it.is_empty()).map(|it| format!(" ({it})"));
        format!("{what} from {seconds:.1} s{}", detail.unwrap_or_default())
    };
    let sentence = |(collector, changes): (&str, Vec<&Change>)| {
        let mut parts: Vec<_> = changes.iter().take(MAX_CHANGES).map(describe).collect();
        let more = changes.len() - parts.len();
        parts.extend((more > 0).then(|| format!("and so on, {more} more times")));
        let is_guarded = changes.iter().any(|change| {
            change.author() == Author::Guard
                && !matches!(change.mode(), Mode::On | Mode::OverBudget)
        });
        let remedy = match changes.iter().any(|change| change.author() == Author::Diagnosis) {
            _ if is_guarded => ". To record everything, raise --budget",
            true => {
                ". The daemon did that to explain a finding, and those steps' speed is not judged"
            }
            false => "",
        };
        let others = if collector == "sched" {
            ". While it is off, so are gil, locks, io and paging"
        } else {
            ""
        };
        format!("`{collector}` was {}{others}{remedy}", parts.join(", "))
    };
    by_collector.into_iter().sorted_by_key(|it| it.0).map(sentence).collect()
}

/// Ranks that share a blind spot share a sentence.
fn blind_spots(node: &NodeRecording) -> Vec<String> {
    let ranks = node.ranks();
    let mut affected: BTreeMap<String, Vec<&Process>> = BTreeMap::new();
    for &process in &ranks {
        let mut note = |sentence: String| affected.entry(sentence).or_default().push(process);
        for status in node.statuses_of(process.id) {
            match status.state() {
                State::Attached if status.reason.is_empty() => {}
                State::Attached => note(format!("{}: {}", status.subject, status.reason)),
                _ => note(not_recorded(status)),
            }
        }
        let has_framework = node.statuses_of(process.id).any(|status| status.collector == "stages");
        if !node.ledger(process.id).iter().any(|row| row.is_whole_step()) {
            note(if has_framework {
                "no whole step was seen; one runs from the end of an optimizer step to the end of the next".into()
            } else {
                "no steps, as no framework that the catalog knows was loaded (--py-step names a step function)".into()
            });
        }
        match &process.rank {
            Some(rank) if rank.guessed => {
                note(format!("the number is a guess, from {}", rank.source))
            }
            Some(_) => {}
            // A job of one process needs none.
            None if node.inferring.contains(&process.id) => {}
            None if ranks.len() == 1 && node.groups_of(process.id).next().is_none() => {}
            None => note("no launcher's variable or process group gives a rank number".into()),
        }
    }
    let sentence = |(sentence, processes): (String, Vec<&Process>)| {
        let who = if processes.len() == ranks.len() && ranks.len() > 1 {
            "all ranks".into()
        } else {
            processes.iter().map(|it| labels::who(it.rank_number(), it.pid)).join(", ")
        };
        format!("{who}: {sentence}")
    };
    affected.into_iter().map(sentence).collect()
}

fn whole_recording(node: &NodeRecording) -> Vec<String> {
    let mut sentences = Vec::new();
    let mut present: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    let alone = node.ranks().into_iter().filter(|it| !node.has_joined(it.id));
    for rank in alone.filter_map(|process| process.rank.as_ref()) {
        present.entry((&rank.job, rank.world_size.unwrap_or(0))).or_default().insert(rank.number);
    }
    for ((_, size), count) in present.into_iter().map(|(key, numbers)| (key, numbers.len())) {
        if count < size as usize {
            sentences.push(format!("only {count} of the job's {size} ranks are in this recording"));
        }
    }
    let mut add = |holds: bool, sentence: &str| sentences.extend(holds.then(|| sentence.into()));
    let rows = || node.ledgers.values().flatten();
    let is_coupled = |row: &LedgerRow| {
        row.synchronised_ns.is_some() || row.shares.iter().any(|it| it.column() == Column::PeerWait)
    };
    let trainers = node.ranks().into_iter().filter(|it| !node.inferring.contains(&it.id));
    let is_uncoupled = trainers.count() > 1 && !rows().any(is_coupled);
    add(is_uncoupled, "no collective was seen to end, so nothing tells which rank waits for which");
    add(
        rows().any(|row| row.enqueued_ns.is_some()),
        "a collective on a device is only enqueued, so the wait for peers in it counts as device_wait",
    );
    let late =
        node.ranks().into_iter().filter(|it| node.statuses_of(it.id).any(|it| it.late)).count();
    let unprobed = format!(
        "{late} of the ranks started or loaded a library during the recording; \
         calls in the moment before it was probed are neither recorded nor counted"
    );
    add(late > 0, &unprobed);
    if let Some(percent) = node.cost_percent().filter(|it| *it >= 100.0 * NOTABLE_SHARE) {
        add(true, &format!("tracing took an estimated {percent:.1}% of a rank's time"));
    }
    add(
        node.is_pruned,
        "the service has deleted older parts, to stay within --max-disk and --max-age",
    );
    add(!node.finished, "the recording is unfinished: the daemon is still running, or was killed");
    let shift =
        format!("the wall clock was set by {:.3} s meanwhile", node.clock_shift_ns as f64 / 1e9);
    add(
        node.clock_shift_ns > NOTABLE_CLOCK_SHIFT_NS,
        &format!("{shift}; times follow it as it was at the start"),
    );
    sentences
}
