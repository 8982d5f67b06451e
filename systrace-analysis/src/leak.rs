//! Memory that grows step after step, and has not stopped.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use bytesize::ByteSize;
use systrace_recording::{
    Activity, History, Language, PRIVATE_MEMORY, RESIDENT_MEMORY,
    proto::{Level, Process},
    words::period,
};

use super::{
    Cause, Finding, Investigation, Leak, Verdict,
    intervals::Intervals,
    job_view::JobView,
    lines::{line, place},
    source::GrowingSite,
    trend::{LONG_NS, MIN_SPAN_NS, Trend},
};

const LEAK: &str = "a leak";
const TENSORS: &str = "tensors";
const HOST_TENSORS: &str = "host tensors";
const MIN_STEPS: usize = 20;
/// The least growth in bytes, and in bytes a second. Resident memory also grows by fragmentation.
const MIN_RESIDENT_BYTES: f64 = 24e6;
const MIN_RESIDENT_RATE: f64 = 64e3;
const MIN_RECORDED_BYTES: f64 = 16e3;
const MIN_RECORDED_RATE: f64 = 4e3;
/// A heap can grow by this much as it warms up, so less is a leak only if it goes on for long.
const WARM_UP_BYTES: f64 = 128e6;
/// A leak must last this many steps, or this many in what a caching allocator reserves.
const MIN_LEAK_STEPS: f64 = 10.0;
pub const MIN_RESERVE_STEPS: f64 = 100.0;
/// The window that finds a leak's line stays open for as long as this many steps take without it.
const INVESTIGATED_STEPS: f64 = 14.0;
const MIN_INVESTIGATED_S: f64 = 3.0;
const MAX_INVESTIGATED_S: f64 = 600.0;
/// Growth is put down to a compiler that has run for this share of its time.
const COMPILING_SHARE: f64 = 0.1;
/// Touching new memory takes time, so a smaller loss with no cause of its own is the leak's.
const LEAKS_OWN_SHARE: f64 = 0.25;

/// One pool of one process that keeps growing.
struct Growth<'a> {
    process: &'a Process,
    last: &'a Level,
    trend: Trend,
    step_s: f64,
    room_bytes: Option<u64>,
    growing_site: Option<GrowingSite>,
    /// If it grows by copying its parent's pages, how much it still shares.
    shared_bytes: Option<u64>,
}

pub fn find(job: &JobView<'_>, history: &History, verdict: &mut Verdict) {
    let mut leaks: Vec<(&Process, Growth<'_>)> = Vec::new();
    // The processes of a host share its free memory.
    let (mut is_checked, mut resident_per_second, mut most_bytes) = (false, 0.0, 0_u64);
    for rank in job.ranks {
        let steps: Vec<_> = job.steps_of(rank).collect();
        let (Some(first), Some(last)) =
            (steps.first(), steps.get(MIN_STEPS..).and_then(<[_]>::last))
        else {
            continue;
        };
        let mean_step_s = |times: Range<u64>| {
            let inside = steps.iter().filter(|row| times.contains(&row.end_ns()));
            let lengths = Vec::from_iter(inside.map(|row| row.length_ms() / 1e3));
            (!lengths.is_empty()).then(|| lengths.iter().sum::<f64>() / lengths.len() as f64)
        };
        let step_s = mean_step_s(0..u64::MAX).unwrap_or_default();
        let family = job.processes.values().filter(|process| process.lead == rank.id);
        let mut trends = Vec::new();
        for (process, levels) in
            family.flat_map(|it| history.levels_of(it.id).map(move |l| (it, l)))
        {
            let mut times = first.start_ns()..last.end_ns();
            if let Some(window) = history.last_window(TENSORS).filter(|_| levels[0].tensors) {
                times = times.start.max(window.start)..times.end.min(window.end);
            }
            is_checked |= times.end.saturating_sub(times.start) >= MIN_SPAN_NS;
            trends.extend(Growth::of(job, history, process, levels, times, step_s));
        }
        trends.retain(|it| !is_on_host(it.last) || !is_from_compiling(history, rank, &it.trend));
        // Private memory grows with resident memory too, and then says nothing more.
        let resident = trends.iter().filter(|it| it.last.pool == RESIDENT_MEMORY);
        let resident = Vec::from_iter(resident.map(|it| it.process.id));
        trends.retain(|it| it.last.pool != PRIVATE_MEMORY || !resident.contains(&it.process.id));
        // Recorded allocations show a leak long before resident memory does.
        let is_recorded_only = !trends.iter().any(|it| is_on_host(it.last));
        let recorded = trends.iter().filter(|it| is_recorded_only && !is_on_device(it.last));
        let recorded =
            recorded.max_by(|one, other| one.trend.per_second.total_cmp(&other.trend.per_second));
        for growth in trends.iter().filter(|it| is_on_host(it.last)).chain(recorded) {
            resident_per_second += growth.trend.per_second;
            most_bytes = most_bytes.saturating_add(growth.shared_bytes.unwrap_or(u64::MAX));
        }
        let room_bytes = trends.iter().filter_map(|trend| trend.room_bytes).min();
        let fastest = trends.iter().map(|it| it.trend.per_second).fold(0.0, f64::max);
        // Among the pools that grow fast, tensors show the line best, and resident memory not at
        // all.
        let score = |it: &Growth<'_>| {
            let rate = it.trend.per_second;
            (rate >= fastest / 4.0, it.last.tensors, it.growing_site.is_some(), rate as u64)
        };
        let Some(best) = trends.into_iter().max_by_key(score) else { continue };
        let room_bytes = room_bytes.filter(|_| !is_on_device(best.last));
        // A window on tensors slows the very steps in which their growth is measured.
        let Trend { since_ns, span_ns, .. } = best.trend;
        let step_s = mean_step_s(since_ns..since_ns + span_ns).unwrap_or(step_s);
        leaks.push((*rank, Growth { room_bytes, step_s, ..best }));
    }

    leaks.sort_by(|(_, one), (_, other)| other.trend.per_second.total_cmp(&one.trend.per_second));
    let Some((_, worst)) = leaks.first() else {
        return verdict.checked.extend(is_checked.then_some(Cause::Leak));
    };
    let seconds = (INVESTIGATED_STEPS * worst.step_s).ceil().max(MIN_INVESTIGATED_S);
    let is_new = history.last_window(TENSORS).is_none_or(|it| it.end < worst.trend.since_ns);
    if worst.last.pool == RESIDENT_MEMORY && is_new && seconds <= MAX_INVESTIGATED_S {
        let (pid, duration) = (worst.process.pid, Duration::from_secs_f64(seconds));
        verdict.investigations.push(Investigation { collector: TENSORS, pid, duration });
    }
    let fills_up = |room: &u64| resident_per_second > 0.0 && most_bytes > *room;
    let seconds_until_full =
        worst.room_bytes.filter(fills_up).map(|it| it as f64 / resident_per_second);
    place_among(&mut verdict.findings, to_finding(job, worst, &leaks, seconds_until_full));
}

/// A compiler keeps what it has made, and that ends when the compiling does.
fn is_from_compiling(history: &History, rank: &Process, trend: &Trend) -> bool {
    let compiles =
        history.pauses_of(rank.id).iter().filter(|it| it.activity() == Activity::Compile);
    let times = Intervals::from_iter(compiles.map(|it| it.start_ns..it.end_ns));
    times.ns_in(trend.since_ns..u64::MAX) as f64 >= COMPILING_SHARE * trend.span_ns as f64
}

fn is_on_device(level: &Level) -> bool {
    level.pool.starts_with("device")
}

fn is_on_host(level: &Level) -> bool {
    [RESIDENT_MEMORY, PRIVATE_MEMORY].contains(&&*level.pool)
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

impl<'a> Growth<'a> {
    fn of(
        job: &JobView<'a>,
        history: &History,
        process: &'a Process,
        levels: &'a [Level],
        times: Range<u64>,
        step_s: f64,
    ) -> Option<Self> {
        let levels = &levels[..levels.partition_point(|level| level.time_ns <= times.end)];
        let last = levels.last()?;
        let is_enough = |it: &Trend| match is_on_host(last) {
            true if it.span_ns < LONG_NS => it.growth >= WARM_UP_BYTES,
            true => it.growth >= MIN_RESIDENT_BYTES && it.per_second >= MIN_RESIDENT_RATE,
            false => it.growth >= MIN_RECORDED_BYTES && it.per_second >= MIN_RECORDED_RATE,
        };
        let steps =
            if is_on_host(last) || last.tensors { MIN_LEAK_STEPS } else { MIN_RESERVE_STEPS };
        let points = Vec::from_iter(levels.iter().map(|level| (level.time_ns, level.bytes)));
        let trend = Trend::of(&points, times, (steps * step_s * 1e9) as u64, is_enough)?;

        let growing_site = if is_on_host(last) {
            // A short window on its tensors may show where most of it comes from.
            history.last_window(TENSORS).and_then(|window| {
                let seconds =
                    window.end.min(history.end_ns).saturating_sub(window.start) as f64 / 1e9;
                let site = job.source.growing_site(process, HOST_TENSORS)?;
                (!site.may_be_replacing && site.bytes as f64 >= trend.per_second * seconds / 8.0)
                    .then_some(site)
            })
        } else {
            job.source.growing_site(process, &last.pool)
        };
        growing_site.as_ref().is_none_or(|site| !site.may_be_replacing).then_some(())?;
        let resident = history.levels.get(&(process.id, RESIDENT_MEMORY.into()));
        let with_room = levels.iter().rev().chain(resident.into_iter().flatten().rev());
        let room_bytes =
            with_room.filter(|_| !is_on_device(last)).find_map(|level| level.room_bytes);
        let shared_bytes = (last.pool == PRIVATE_MEMORY).then(|| {
            resident.and_then(|it| it.last()).map_or(0, |it| it.bytes.saturating_sub(last.bytes))
        });
        Some(Self { process, last, trend, step_s, room_bytes, growing_site, shared_bytes })
    }
}

fn to_finding(
    job: &JobView<'_>,
    worst: &Growth<'_>,
    leaks: &[(&Process, Growth<'_>)],
    seconds_until_full: Option<f64>,
) -> Finding {
    let Growth { process, last, trend, step_s, room_bytes, growing_site, shared_bytes } = worst;
    let mut ranks: Vec<_> = leaks.iter().map(|(rank, _)| *rank).collect();
    ranks.sort_by_key(|process| process.rank_number());
    let (bytes_per_step, since_ns) = (trend.per_second * step_s, &trend.since_ns);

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

    let copying = shared_bytes.map(|bytes| {
        format!(
            "it copies the pages that it shares with its parent, as reading a Python object writes to it. {} are still shared",
            ByteSize(bytes)
        )
    });
    let deadline = match (room_bytes.map(ByteSize), seconds_until_full) {
        (Some(room), Some(seconds)) => {
            format!("at that rate, the {room} that are left run out in {}", period(seconds))
        }
        (Some(room), None) if copying.is_some() => {
            format!("the {room} that are left are enough for that")
        }
        _ => "how much room is left is not known".into(),
    };
    let mut evidence = Vec::from_iter(copying.into_iter().chain([deadline]));
    evidence.extend(stack.as_ref().map(|it| format!("it is allocated at {}", place(Some(it)))));
    let advice = match &stack {
        None if shared_bytes.is_some() => {
            "keep the dataset in arrays or tensors, and not in lists or dictionaries of Python objects".into()
        }
        Some(stack) if last.tensors || is_on_host(last) => {
            format!("stop keeping what {} allocates", line(Some(stack)))
        }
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
