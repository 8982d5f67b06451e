//! `systrace memory`: who holds memory, who held the peak, and what keeps growing.

#![expect(missing_docs, reason = "a field has a comment where its name does not say it all")]

mod caveats;
mod gather;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    History, Recording, Space, Stack, Value,
    proto::{Process, process::Part},
};

use self::gather::Notes;
use crate::{
    heap::{Amount, Heap, Site, Usage},
    labels,
    sink::process_key,
};

pub use self::gather::MemorySink;

/// What `systrace memory --json` prints.
#[derive(JsonSchema, Serialize)]
pub struct MemoryReport {
    pub processes: Vec<ProcessMemory>,
    /// What the figures leave out.
    pub unseen: Vec<String>,
}

#[derive(JsonSchema, Serialize)]
pub struct ProcessMemory {
    pub host: String,
    pub rank: Option<u32>,
    pub part: Part,
    pub pid: u32,
    pub name: String,
    /// Growth is per `step`, or per `second` for a process that had no steps.
    pub growth_per: &'static str,
    pub steps: Option<u64>,
    pub pools: Vec<PoolMemory>,
    pub resident: Option<Resident>,
    /// The fastest first, and tensors before the memory that they lie in.
    pub growing: Vec<Growing>,
    pub failed_allocations: u64,
    /// The first and the last two of those.
    pub failures: Vec<Failure>,
    /// Why growth may be no more than frees that were not seen.
    #[serde(rename = "doubts")]
    pub caveats: Vec<String>,
}

/// One device's memory, the pinned memory, or the tensors of a device or the host.
#[derive(JsonSchema, Serialize)]
pub struct PoolMemory {
    pub name: String,
    pub space: Space,
    pub device: Option<u32>,
    pub tensors: bool,
    pub live_bytes: u64,
    pub live_blocks: u64,
    pub peak_bytes: u64,
    pub peak_ns: u64,
    pub peak_step: Option<u64>,
    pub growth_bytes: f64,
    /// Who holds it at the end.
    pub holders: Vec<Holder>,
    pub peak_holders: Vec<Holder>,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Holder {
    pub pool: String,
    pub bytes: u64,
    pub blocks: u64,
    pub line: String,
    pub stage: Option<String>,
    pub stage_estimated: bool,
    pub stack: Option<Stack>,
}

#[derive(JsonSchema, Serialize)]
pub struct Growing {
    pub verdict: Verdict,
    pub growth_bytes: f64,
    /// The steps that left it larger.
    pub rises: u64,
    #[serde(flatten)]
    pub holder: Holder,
}

#[derive(Clone, Copy, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Leak,
    /// A framework may cache this memory, and another line be the one that keeps it.
    PoolGrowth,
    Doubtful,
}

#[derive(JsonSchema, Serialize)]
pub struct Failure {
    pub call: String,
    pub pool: String,
    pub size: u64,
    pub status: Option<Value>,
    pub time_ns: u64,
    pub step: Option<u64>,
    pub line: String,
    pub stack: Option<Stack>,
    /// By pool, in the same space.
    pub live_bytes: BTreeMap<String, u64>,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Default, JsonSchema, Serialize)]
pub struct Resident {
    pub bytes: u64,
    pub peak_bytes: u64,
    pub growth_bytes: f64,
    /// The first and the last reading in the window, with their times.
    #[serde(skip)]
    pub ends: Option<[(u64, u64); 2]>,
}

impl MemoryReport {
    /// `sink` has been fed the events of `recording`.
    pub fn of(recording: &Recording, sink: MemorySink) -> Self {
        let MemorySink { heaps, mut notes, top } = sink;
        let (mut processes, mut unseen) =
            (Vec::new(), BTreeSet::from_iter(recording.damage.sentences()));
        for node in &recording.nodes {
            let ranks: BTreeSet<_> = node.ranks().iter().map(|process| process.id).collect();
            unseen.extend(caveats::blind_spots(node));
            for (_, process, heap) in heaps.all(std::slice::from_ref(node)) {
                let notes = notes.remove(&process_key(node, process)).unwrap_or_default();
                let is_relevant = !heap.pools.is_empty() || notes.failed_allocations > 0;
                let is_lasting_worker = process.part() == Part::Worker && process.exit_ns.is_none();
                if is_relevant || is_lasting_worker || ranks.contains(&process.id) {
                    unseen.extend(caveats::limits(node, process, heap));
                    let caveats =
                        caveats::of_frees(node, process, heap, !recording.damage.is_empty());
                    processes.push(ProcessMemory::of(node, process, heap, notes, caveats, top));
                }
            }
        }
        processes.sort_by_key(|it| (it.rank.is_none(), it.rank, it.part != Part::Rank));
        if processes.iter().all(|process| process.pools.is_empty()) {
            unseen.insert(caveats::NOTHING.into());
        }
        Self { processes, unseen: unseen.into_iter().collect() }
    }
}

impl ProcessMemory {
    fn of(
        node: &History,
        process: &Process,
        heap: &Heap,
        notes: Notes,
        mut caveats: Vec<String>,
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
                peak_ns: node.unix_ns(usage.peak_ns),
                peak_step: node.step_at(process, usage.peak_ns),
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
        let has_all_frees = caveats.is_empty();
        if steady.iter().any(|site| heap.may_be_replacing(site)) {
            caveats.push(caveats::REPLACING.into());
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
            let growth = last as f64 - first as f64;
            let growth_bytes = if share > 0.0 { growth / (share * window.length()) } else { 0.0 };
            Resident { growth_bytes, ..resident }
        };
        Self {
            host: node.host.clone(),
            rank: process.rank_number(),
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
            caveats,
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
    let all = heap.sites.iter().filter_map(|site| Some((site, held(site)?)));
    let holding = all.filter(|(_, it)| it.blocks > 0).sorted_by_key(|(_, it)| Reverse(it.bytes));
    holding.take(top).map(|(site, amount)| Holder::of(heap, site, amount)).collect()
}
