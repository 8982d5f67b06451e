//! `systrace memory`: who holds memory, who held the peak, and what keeps growing.

mod doubts;
mod gather;
mod text;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Result, ensure};
use serde::Serialize;
use systrace_analysis::heap::{Amount, Grouping, Heap, Site, Usage};
use systrace_recording::{
    Job, Recording, Space, Stack, Value,
    proto::{Process, process::Part},
};

use self::gather::{Gatherer, Notes};
use crate::{
    feed::{feed, process_key},
    filter::Filter,
    heaps::Heaps,
    labels,
};

#[derive(Serialize)]
pub struct MemoryReport {
    processes: Vec<ProcessMemory>,
    unseen: Vec<String>,
}

#[derive(Serialize)]
struct ProcessMemory {
    host: String,
    rank: Option<u32>,
    part: Part,
    pid: u32,
    name: String,
    /// Growth is per `step`, or per `second` for a process that had no steps.
    growth_per: &'static str,
    steps: Option<u64>,
    pools: Vec<PoolMemory>,
    resident: Option<Resident>,
    /// The fastest first, and tensors before the memory that they lie in.
    growing: Vec<Growing>,
    failed_allocations: u64,
    failures: Vec<Failure>,
    /// Why growth may be no more than frees that were not seen.
    doubts: Vec<String>,
}

#[derive(Serialize)]
struct PoolMemory {
    name: String,
    space: Space,
    device: Option<u32>,
    tensors: bool,
    live_bytes: u64,
    live_blocks: u64,
    peak_bytes: u64,
    peak_ns: u64,
    peak_step: Option<u64>,
    growth_bytes: f64,
    holders: Vec<Holder>,
    peak_holders: Vec<Holder>,
}

#[derive(Clone, Serialize)]
struct Holder {
    pool: String,
    bytes: u64,
    blocks: u64,
    line: String,
    stage: Option<String>,
    stage_estimated: bool,
    stack: Option<Stack>,
}

#[derive(Serialize)]
struct Growing {
    verdict: Verdict,
    growth_bytes: f64,
    /// The steps that left it larger.
    rises: u64,
    #[serde(flatten)]
    holder: Holder,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Leak,
    /// A framework may cache this memory, and another line be the one that keeps it.
    PoolGrowth,
    Doubtful,
}

#[derive(Serialize)]
struct Failure {
    call: String,
    pool: String,
    size: u64,
    status: Option<Value>,
    time_ns: u64,
    step: Option<u64>,
    line: String,
    stack: Option<Stack>,
    /// By pool, in the same space.
    live_bytes: BTreeMap<String, u64>,
    holders: Vec<Holder>,
}

#[derive(Clone, Copy, Serialize)]
struct Resident {
    bytes: u64,
    peak_bytes: u64,
    growth_bytes: f64,
    /// The first and the last reading in the window, with their times.
    #[serde(skip)]
    ends: Option<[(u64, u64); 2]>,
}

impl MemoryReport {
    /// Lists are cut to their `top` entries.
    pub fn of(recording: &mut Recording, filter: &Filter, top: usize) -> Result<Self> {
        let mut gatherer =
            Gatherer { heaps: Heaps::new(filter, Grouping::Lines), notes: BTreeMap::new(), top };
        let count = feed(recording, filter, &mut gatherer)?;
        ensure!(count > 0 || !filter.is_set(), crate::filter::NO_MATCH);
        let Gatherer { heaps, mut notes, .. } = gatherer;

        let (mut processes, mut unseen) = (Vec::new(), BTreeSet::new());
        for job in &recording.jobs {
            let ranks: BTreeSet<_> = job.ranks().iter().map(|process| process.id).collect();
            unseen.extend(doubts::blind_spots(job));
            for (_, process, heap) in heaps.all(std::slice::from_ref(job)) {
                let notes = notes.remove(&process_key(job, process)).unwrap_or_default();
                let is_telling = !heap.pools.is_empty() || notes.failed_allocations > 0;
                let is_lasting_worker = process.part() == Part::Worker && process.exit_ns.is_none();
                if is_telling || is_lasting_worker || ranks.contains(&process.id) {
                    unseen.extend(doubts::limits(job, process, heap));
                    let doubts = doubts::of_frees(job, process, heap, !recording.damage.is_empty());
                    processes.push(ProcessMemory::of(job, process, heap, notes, doubts, top));
                }
            }
        }
        processes.sort_by_key(|process| {
            (process.rank.is_none(), process.rank, process.part != Part::Rank)
        });
        if processes.iter().all(|process| process.pools.is_empty()) {
            unseen.insert(doubts::NOTHING.into());
        }
        Ok(Self { processes, unseen: unseen.into_iter().collect() })
    }
}

impl ProcessMemory {
    fn of(
        job: &Job,
        process: &Process,
        heap: &Heap,
        notes: Notes,
        mut doubts: Vec<String>,
        top: usize,
    ) -> Self {
        let window = &heap.window;
        let pool = |(index, usage): (usize, &Usage)| {
            let sites = heap.sites.iter().filter(|site| site.pool == index);
            PoolMemory {
                name: usage.pool.to_string(),
                space: usage.pool.space,
                device: usage.pool.device,
                tensors: usage.pool.is_tensors,
                live_bytes: usage.live.bytes,
                live_blocks: usage.live.blocks,
                peak_bytes: usage.peak_bytes,
                peak_ns: job.unix_ns(usage.peak_ns),
                peak_step: job.step_at(process, usage.peak_ns),
                growth_bytes: sites.map(|site| site.growth.bytes() as f64).sum::<f64>()
                    / window.length(),
                holders: holders(heap, top, |site| (site.pool == index).then_some(site.live)),
                peak_holders: holders(heap, top, |site| {
                    (site.pool == index).then(|| heap.at_peak(site))
                }),
            }
        };
        let mut pools: Vec<_> = heap.pools.iter().enumerate().map(pool).collect();
        pools.sort_by_key(|pool| (pool.space, pool.device, pool.tensors));

        let is_tensors = |site: &Site| heap.pools[site.pool].pool.is_tensors;
        let mut steady: Vec<_> = heap.sites.iter().filter(|site| site.growth.is_steady()).collect();
        steady.sort_by_key(|site| Reverse((is_tensors(site), site.growth.bytes())));
        let has_all_frees = doubts.is_empty();
        if steady.iter().any(|site| heap.may_be_replacing(site)) {
            doubts.push(doubts::REPLACING.into());
        }
        let growing = |site: &Site| Growing {
            verdict: match (has_all_frees && !heap.may_be_replacing(site), is_tensors(site)) {
                (false, _) => Verdict::Doubtful,
                (true, false) => Verdict::PoolGrowth,
                (true, true) => Verdict::Leak,
            },
            growth_bytes: site.growth.bytes() as f64 / window.length(),
            rises: site.growth.rises(),
            holder: Holder::of(heap, site, site.live),
        };
        let with_growth = |resident: Resident| {
            let [(first_ns, first), (last_ns, last)] = resident.ends.unwrap_or_default();
            let share = last_ns.saturating_sub(first_ns) as f64
                / window.times.end.saturating_sub(window.times.start) as f64;
            let growth_bytes = if share > 0.0 {
                (last as f64 - first as f64) / (share * window.length())
            } else {
                0.0
            };
            Resident { growth_bytes, ..resident }
        };
        Self {
            host: job.host.clone(),
            rank: process.rank.as_ref().map(|rank| rank.number),
            part: process.part(),
            pid: process.pid,
            name: process.name.clone(),
            growth_per: if window.steps.is_some() { "step" } else { "second" },
            steps: window.steps,
            pools,
            resident: notes.resident.map(with_growth),
            growing: steady.into_iter().take(top).map(growing).collect(),
            failed_allocations: notes.failed_allocations,
            failures: notes.failures,
            doubts,
        }
    }
}

impl Holder {
    fn of(heap: &Heap, site: &Site, amount: Amount) -> Self {
        Self {
            pool: heap.pools[site.pool].pool.to_string(),
            bytes: amount.bytes,
            blocks: amount.blocks,
            line: labels::culprit(site.stack.as_deref()),
            stage: site.stage.as_deref().map(String::from),
            stage_estimated: site.is_stage_estimated,
            stack: site.stack.clone(),
        }
    }
}

/// The `top` sites by what `held` says of each.
fn holders(heap: &Heap, top: usize, held: impl Fn(&Site) -> Option<Amount>) -> Vec<Holder> {
    let holding = heap
        .sites
        .iter()
        .filter_map(|site| Some((site, held(site).filter(|held| held.blocks > 0)?)));
    let mut holding: Vec<_> = holding.collect();
    holding.sort_by_key(|(_, amount)| Reverse(amount.bytes));
    holding.into_iter().take(top).map(|(site, amount)| Holder::of(heap, site, amount)).collect()
}
