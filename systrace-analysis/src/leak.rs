//! Memory that grows step after step, and has not stopped.

use std::{collections::BTreeSet, ops::Range};

use bytesize::ByteSize;
use systrace_recording::{
    History, Language, RESIDENT_MEMORY,
    proto::{Level, Process},
    words::period,
};

use super::{
    Cause, Finding, Leak, Verdict,
    job_view::JobView,
    lines::{line, place},
    source::GrowingSite,
};

const LEAK: &str = "a leak";
const MIN_STEPS: usize = 20;
const MIN_SPAN_NS: u64 = 2_000_000_000;
/// A leak must have lasted a quarter of the recording, or this long.
const LONG_NS: u64 = 600_000_000_000;
/// The time is cut into this many blocks, and the minimum of each must exceed the one before.
const BLOCKS: u64 = 4;
/// The least growth in bytes, and in bytes a second. Resident memory also grows by fragmentation.
const MIN_RESIDENT_BYTES: f64 = 24e6;
const MIN_RESIDENT_RATE: f64 = 64e3;
const MIN_RECORDED_BYTES: f64 = 16e3;
const MIN_RECORDED_RATE: f64 = 4e3;
/// Touching new memory takes time, so a smaller loss with no cause of its own is the leak's.
const LEAKS_OWN_SHARE: f64 = 0.25;

struct Trend<'a> {
    process: &'a Process,
    last: &'a Level,
    since_ns: u64,
    bytes_per_second: f64,
    step_s: f64,
    room_bytes: Option<u64>,
    growing_site: Option<GrowingSite>,
}

pub fn find(job: &JobView<'_>, history: &History, verdict: &mut Verdict) {
    let mut leaks: Vec<(&Process, Trend<'_>)> = Vec::new();
    // The processes of a host share its free memory.
    let (mut is_checked, mut resident_per_second) = (false, 0.0);
    for rank in job.ranks {
        let steps: Vec<_> = job.steps_of(rank).collect();
        let (Some(first), Some(last)) =
            (steps.first(), steps.get(MIN_STEPS..).and_then(<[_]>::last))
        else {
            continue;
        };
        let lengths = steps.iter().map(|row| row.length_ms() / 1e3);
        let step_s = lengths.sum::<f64>() / steps.len() as f64;
        let family = job.processes.values().filter(|process| process.lead == rank.id);
        let mut trends = Vec::new();
        for (process, levels) in
            family.flat_map(|it| history.levels_of(it.id).map(move |l| (it, l)))
        {
            let mut times = first.start_ns..last.end_ns();
            if let Some(window) = history.last_window("tensors").filter(|_| levels[0].tensors) {
                times = times.start.max(window.start)..times.end.min(window.end);
            }
            is_checked |= times.end.saturating_sub(times.start) >= MIN_SPAN_NS;
            trends.extend(Trend::of(job, process, levels, times, step_s));
        }
        let on_host = trends.iter().filter(|trend| trend.last.pool == RESIDENT_MEMORY);
        resident_per_second += on_host.map(|trend| trend.bytes_per_second).sum::<f64>();
        let room_bytes = trends.iter().filter_map(|trend| trend.room_bytes).min();
        let fastest = trends.iter().map(|trend| trend.bytes_per_second).fold(0.0, f64::max);
        // Among the pools that grow fast, tensors show the line best, and resident memory not at
        // all.
        let score = |it: &Trend<'_>| {
            let rate = it.bytes_per_second;
            (rate >= fastest / 4.0, it.last.tensors, it.growing_site.is_some(), rate as u64)
        };
        let Some(best) = trends.into_iter().max_by_key(score) else { continue };
        let room_bytes = room_bytes.filter(|_| !best.last.pool.starts_with("device"));
        leaks.push((*rank, Trend { room_bytes, ..best }));
    }

    leaks.sort_by(|(_, one), (_, other)| other.bytes_per_second.total_cmp(&one.bytes_per_second));
    let Some((_, worst)) = leaks.first() else {
        return verdict.checked.extend(is_checked.then_some(Cause::Leak));
    };
    place_among(&mut verdict.findings, to_finding(job, worst, &leaks, resident_per_second));
}

/// Makes one finding of those in the `partial` verdicts on a cluster's nodes.
pub fn gather(job: &JobView<'_>, partial: &[&Verdict], verdict: &mut Verdict) {
    let found = || partial.iter().flat_map(|it| &it.findings);
    let rate = |finding: &&Finding| finding.leak.as_ref().map_or(0, |it| it.bytes_per_step as u64);
    let Some(worst) = found().max_by_key(rate) else {
        let is_checked = partial.iter().any(|it| it.checked.contains(&Cause::Leak));
        return verdict.checked.extend(is_checked.then_some(Cause::Leak));
    };
    let leaking = BTreeSet::from_iter(found().flat_map(|finding| finding.ranks.iter().copied()));
    let is_leaking = |rank: &&Process| rank.rank_number().is_some_and(|it| leaking.contains(&it));
    let ranks = Vec::from_iter(job.ranks.iter().copied().filter(is_leaking));
    let what = worst.summary.rfind(LEAK).map_or(LEAK, |start| &worst.summary[start..]);
    let Finding { ranks, culprits, nodes, summary, .. } = job.finding(Cause::Leak, &ranks, what);
    let leak = Finding { ranks, culprits, nodes, summary, ..worst.clone() };
    place_among(&mut verdict.findings, leak);
}

fn place_among(findings: &mut Vec<Finding>, leak: Finding) {
    let is_its_own = |finding: &Finding| {
        matches!(finding.cause, Cause::Compute | Cause::Paging | Cause::Unknown)
            && finding.share() < LEAKS_OWN_SHARE
    };
    findings.insert(findings.iter().position(is_its_own).unwrap_or(findings.len()), leak);
}

impl<'a> Trend<'a> {
    fn of(
        job: &JobView<'a>,
        process: &'a Process,
        levels: &'a [Level],
        times: Range<u64>,
        step_s: f64,
    ) -> Option<Self> {
        let levels = &levels[..levels.partition_point(|level| level.time_ns <= times.end)];
        let (last, whole_ns) = (levels.last()?, times.end.checked_sub(times.start)?);
        let is_resident = last.pool == RESIDENT_MEMORY;
        let least = if is_resident { MIN_RESIDENT_BYTES } else { MIN_RECORDED_BYTES };
        let least_rate = if is_resident { MIN_RESIDENT_RATE } else { MIN_RECORDED_RATE };
        // The first quarter is warm-up, and a leak may have begun at any time after that.
        let spans = std::iter::successors(Some(whole_ns / 4 * 3), |ns| Some(ns / 3 * 2));
        let shortest_ns = (whole_ns / 4).clamp(MIN_SPAN_NS, LONG_NS).max((step_s * 1e10) as u64);
        let (since_ns, bytes_per_second) =
            spans.take_while(|&ns| ns >= shortest_ns).find_map(|ns| {
                let rate = rate(levels, times.end - ns..times.end, least)?;
                (rate >= least_rate).then_some((times.end - ns, rate))
            })?;
        let growing_site =
            (!is_resident).then(|| job.source.growing_site(process, &last.pool)).flatten();
        growing_site
            .as_ref()
            .is_none_or(|growing_site| !growing_site.may_be_replacing)
            .then_some(())?;
        let room_bytes = levels.iter().rev().find_map(|level| level.room_bytes);
        Some(Self { process, last, since_ns, bytes_per_second, step_s, room_bytes, growing_site })
    }
}

/// Bytes per second, if they grow evenly all through `times`, and by `least` in all.
fn rate(levels: &[Level], times: Range<u64>, least: f64) -> Option<f64> {
    let standing_at = |ns: u64| levels.partition_point(|it| it.time_ns <= ns).saturating_sub(1);
    let edge = |block: u64| standing_at(times.start + (times.end - times.start) / BLOCKS * block);
    let low = |block| levels[edge(block)..=edge(block + 1)].iter().min_by_key(|level| level.bytes);
    let lows: Vec<_> = (0..BLOCKS).map(low).collect::<Option<_>>()?;
    let slope = |from: &Level, to: &Level| {
        let seconds = to.time_ns.saturating_sub(from.time_ns).max(1) as f64 / 1e9;
        (to.bytes as f64 - from.bytes as f64) / seconds
    };
    let (first, latest, last) = (lows[0], lows[lows.len() - 1], levels.last()?);
    let (growth, overall) = (latest.bytes as f64 - first.bytes as f64, slope(first, latest));
    let falls =
        levels[edge(0)..].windows(2).map(|pair| pair[0].bytes.saturating_sub(pair[1].bytes));
    let is_even = lows.windows(2).all(|pair| slope(pair[0], pair[1]) >= overall / 2.0);
    let goes_on = (last.bytes as f64 - latest.bytes as f64) >= growth / (4 * BLOCKS) as f64;
    let is_clear = growth >= 3.0 * falls.max().unwrap_or(0) as f64
        && last.bytes as f64 - first.bytes as f64 >= least;
    (is_even && goes_on && is_clear).then(|| slope(lows[1], latest))
}

fn to_finding(
    job: &JobView<'_>,
    worst: &Trend<'_>,
    leaks: &[(&Process, Trend<'_>)],
    resident_per_second: f64,
) -> Finding {
    let Trend { process, last, since_ns, bytes_per_second, step_s, room_bytes, growing_site } =
        worst;
    let mut ranks: Vec<_> = leaks.iter().map(|(rank, _)| *rank).collect();
    ranks.sort_by_key(|process| process.rank_number());
    let bytes_per_step = bytes_per_second * step_s;
    let seconds_until_full = room_bytes.map(|bytes| bytes as f64 / resident_per_second);

    let (pool, per_step) = (&last.pool, ByteSize(bytes_per_step as u64));
    let whose = if process.lead == process.id {
        String::new()
    } else {
        format!(" of its worker (pid {})", process.pid)
    };
    let what = format!("{LEAK}, {per_step} per step in {pool}{whose}");
    let mut finding = job.finding(Cause::Leak, &ranks, &what);
    let stack = growing_site.as_ref().and_then(|growing_site| growing_site.stack.as_ref());
    let frames = stack.into_iter().flat_map(|it| it.iter());
    let python = Vec::from_iter(frames.filter(|it| it.lang == Language::Python).cloned());
    let stack = stack.map(|all| if python.is_empty() { all.clone() } else { python.into() });
    finding.point_at(stack.as_deref().unwrap_or_default());

    let mut evidence = vec![match room_bytes.zip(seconds_until_full) {
        Some((room, seconds)) => {
            let (room, time) = (ByteSize(room), period(seconds));
            format!("at that rate, the {room} that are left run out in {time}")
        }
        None => "how much room is left is not known".into(),
    }];
    evidence.extend(stack.as_ref().map(|it| format!("it is allocated at {}", place(Some(it)))));
    let advice = match &stack {
        Some(stack) if last.tensors => format!("stop keeping what {} allocates", line(Some(stack))),
        Some(stack) => format!(
            "stop keeping what {} allocates. If that only makes a caching allocator grow, \
             `sudo systrace enable tensors` finds the line that keeps",
            line(Some(stack))
        ),
        None => "`sudo systrace enable tensors` finds the line, if they are tensors".into(),
    };
    let since_step = job.home(process.id).0.step_at(process, *since_ns);
    let step =
        since_step.map(|step| format!("step {step}")).unwrap_or_else(|| job.clock(*since_ns));
    Finding {
        headline: format!("LEAKING since {step} or earlier"),
        evidence,
        advice,
        since_step,
        since_ns: job.unix_ns(*since_ns),
        leak: Some(Leak { pool: pool.clone(), bytes_per_step, seconds_until_full }),
        ..finding
    }
}
