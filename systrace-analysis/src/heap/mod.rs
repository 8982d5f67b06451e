//! Replaying one process's allocations and frees: what is live, who held the peak, and what grows.
//!
//! It takes one pass, and memory for the live blocks and the distinct stacks.

mod growth;
mod processes;

use std::{fmt, num::NonZeroUsize, sync::Arc};

use foldhash::HashMap;
pub use growth::{Growth, Window};
use lru::LruCache;
pub use processes::Heaps;

use systrace_recording::{Event, Frame, Kind, Language, Memory, Space, Stack, arg};

/// Each segment of a recording spells its stacks out anew.
const MAX_RECENT_STACKS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Memory that adds up. A tensor lies inside a runtime's block, so those two never do.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Pool {
    pub space: Space,
    /// `None` where that is not known, or for the host's memory.
    pub device: Option<u32>,
    pub is_tensors: bool,
}

/// A count of blocks and their size.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Amount {
    pub blocks: u64,
    /// Their sizes, as they were asked for.
    pub bytes: u64,
}

/// What is known of a [`Pool`].
#[derive(Debug, Default)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Usage {
    pub pool: Pool,
    /// What was allocated and not freed.
    pub live: Amount,
    /// The most bytes that were live at once.
    pub peak_bytes: u64,
    pub peak_ns: u64,
    /// Counts the peaks so far.
    peaks: u64,
}

/// The allocations from one stack, in one stage and one pool.
#[derive(Debug, Default)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Site {
    /// An index into [`Heap::pools`].
    pub pool: usize,
    /// The stack of the site's first allocation.
    pub stack: Option<Stack>,
    /// Such as `forward`.
    pub stage: Option<Arc<str>>,
    /// Nothing marked the stage.
    pub is_stage_estimated: bool,
    pub live: Amount,
    pub allocated: Amount,
    pub growth: Growth,
    /// The number of a peak, and what the site held then. At any later peak it held `live`.
    at_peak: (u64, Amount),
}

/// What tells one [`Site`] from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouping {
    /// Python frames, as one line can get to the allocator in many ways. Without any, all frames.
    Lines,
    /// All frames.
    Stacks,
}

/// A live block.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Block {
    /// Where it is, or its handle.
    pub address: u64,
    pub size: u64,
    /// An index into [`Heap::sites`].
    pub site: usize,
}

/// What an event did.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Change {
    /// The freed block, or one that a new block replaced because its free was not seen.
    pub removed: Option<Block>,
    pub added: Option<Block>,
}

/// Events that could not be accounted for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Anomalies {
    /// Frees of what was not seen allocated, as it is from before the attach.
    pub older_frees: u64,
    /// Addresses that were allocated twice with no free between.
    pub missed_frees: u64,
    /// Allocations whose address or size could not be read.
    pub unread: u64,
    /// Allocations that may be the host's.
    pub guessed_spaces: u64,
}

type Place = (usize, Option<Arc<str>>);

/// The memory of one process.
#[derive(Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Heap {
    /// In the order of their first use.
    pub pools: Vec<Usage>,
    /// In the order of their first use.
    pub sites: Vec<Site>,
    pub anomalies: Anomalies,
    /// The time over which growth is measured.
    pub window: Window,
    grouping: Grouping,
    /// By whether they are tensors and their space, the older frees in the window's second half.
    late_older_frees: HashMap<(bool, Space), u64>,
    /// By whether it is a tensor, and its address: its size and its site.
    live: HashMap<(bool, u64), (u64, u32)>,
    by_frames: HashMap<(Place, Vec<Frame>), usize>,
    /// Sites by the address of a stack, which is held here so that the address is not reused.
    recent: LruCache<(Place, usize), (usize, Option<Stack>)>,
}

impl Pool {
    /// The pool of an allocation, even of one that failed.
    pub fn of(event: &Event) -> Option<Self> {
        let is_tensors = event.arg(arg::TENSOR).is_some();
        let (space, device) = match event.kind {
            Kind::Alloc(memory) => (memory.space(), memory.device),
            Kind::Instant { size: Some(_) } => {
                let is_named =
                    |it: &Space| event.text(arg::SPACE).is_some_and(|name| **name == *it.name());
                let space = [Space::Pinned, Space::Host].into_iter().find(is_named);
                (space.unwrap_or(Space::Device), event.number(arg::DEVICE).map(|it| it as u32))
            }
            _ => return None,
        };
        Some(Self { space, device, is_tensors })
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.space.name())?;
        self.device.iter().try_for_each(|device| write!(out, " {device}"))?;
        out.write_str(if self.is_tensors { " tensors" } else { " memory" })
    }
}

impl Usage {
    fn set_peak(&mut self, time_ns: u64) {
        (self.peak_bytes, self.peak_ns, self.peaks) = (self.live.bytes, time_ns, self.peaks + 1);
    }
}

impl Amount {
    fn add(&mut self, size: u64) {
        *self = Self { blocks: self.blocks + 1, bytes: self.bytes.saturating_add(size) };
    }

    fn remove(&mut self, size: u64) {
        *self = Self { blocks: self.blocks - 1, bytes: self.bytes.saturating_sub(size) };
    }
}

impl Heap {
    /// An empty heap.
    pub fn new(window: Window, grouping: Grouping) -> Self {
        let (pools, sites, anomalies, live, by_frames, late_older_frees) = Default::default();
        let mut recent = LruCache::unbounded();
        recent.resize(MAX_RECENT_STACKS);
        Self {
            pools,
            sites,
            anomalies,
            window,
            grouping,
            late_older_frees,
            live,
            by_frames,
            recent,
        }
    }

    /// Takes in the process's next event, of whatever kind, which happened in `step`.
    pub fn add(&mut self, event: &Event, step: Option<u64>) -> Change {
        let (Kind::Alloc(memory) | Kind::Free(memory)) = event.kind else {
            return Change::default();
        };
        let is_tensor = event.arg(arg::TENSOR).is_some();
        let key = |address| (is_tensor, address);
        let was =
            memory.address.and_then(|address| Some((address, self.live.remove(&key(address))?)));
        let removed =
            was.map(|(address, (size, site))| Block { address, size, site: site as usize });
        if let Some(block) = removed {
            self.change(block, false, event.start_ns, step);
        }
        let Some(pool) = Pool::of(event) else {
            self.anomalies.older_frees += u64::from(removed.is_none());
            if removed.is_none() && self.window.is_late(event.start_ns) {
                *self.late_older_frees.entry((is_tensor, memory.space())).or_default() += 1;
            }
            return Change { removed, added: None };
        };
        self.anomalies.missed_frees += u64::from(removed.is_some());
        self.anomalies.guessed_spaces += u64::from(event.arg(arg::SPACE_GUESSED).is_some());
        let Memory { address: Some(address), size: Some(size), .. } = memory else {
            self.anomalies.unread += 1;
            return Change { removed, added: None };
        };
        let block = Block { address, size, site: self.site(pool, event) };
        self.live.insert(key(address), (size, block.site as u32));
        self.change(block, true, event.start_ns, step);
        Change { removed, added: Some(block) }
    }

    /// Takes in an event from outside the wanted steps. One from before them decides what is live
    /// as they begin, and nothing else.
    pub fn add_unwanted(&mut self, event: &Event) {
        if !self.window.comes_after(event.start_ns) {
            return;
        }
        let Change { removed, added } = self.add(event, None);
        for block in removed.into_iter().chain(added) {
            let site = &mut self.sites[block.site];
            site.allocated = Amount::default();
            self.pools[site.pool].set_peak(event.start_ns);
        }
    }

    /// Whether so many older blocks of its kind were freed late that it may only be replacing them.
    pub fn may_be_replacing(&self, site: &Site) -> bool {
        let Pool { space, is_tensors, .. } = self.pools[site.pool].pool;
        // Half of the rises are in the window's second half.
        let is_enough = |frees: &u64| 4 * frees >= site.growth.rises();
        self.late_older_frees.get(&(is_tensors, space)).is_some_and(is_enough)
    }

    /// The pool that a block is in.
    pub fn usage_of(&self, block: Block) -> &Usage {
        &self.pools[self.sites[block.site].pool]
    }

    /// What `site` held when its pool was at its peak.
    pub fn at_peak(&self, site: &Site) -> Amount {
        let (peaks, amount) = site.at_peak;
        if peaks == self.pools[site.pool].peaks { amount } else { site.live }
    }

    /// The live blocks, in no order.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let blocks = self.live.iter();
        blocks.map(|(&(_, address), &(size, site))| Block { address, size, site: site as usize })
    }

    fn change(&mut self, block: Block, is_added: bool, time_ns: u64, step: Option<u64>) {
        let site = &mut self.sites[block.site];
        let usage = &mut self.pools[site.pool];
        if site.at_peak.0 != usage.peaks {
            site.at_peak = (usage.peaks, site.live);
        }
        let bytes = i64::try_from(block.size).unwrap_or(i64::MAX);
        site.growth.add(if is_added { bytes } else { -bytes }, time_ns, step, &self.window);
        if !is_added {
            site.live.remove(block.size);
            return usage.live.remove(block.size);
        }
        for amount in [&mut site.live, &mut site.allocated, &mut usage.live] {
            amount.add(block.size);
        }
        if usage.live.bytes > usage.peak_bytes {
            usage.set_peak(time_ns);
        }
    }

    fn site(&mut self, pool: Pool, event: &Event) -> usize {
        let pool = self.pools.iter().position(|usage| usage.pool == pool).unwrap_or_else(|| {
            self.pools.push(Usage { pool, ..Usage::default() });
            self.pools.len() - 1
        });
        let address = event.stack.as_ref().map_or(0, |stack| Arc::as_ptr(stack).addr());
        let key = ((pool, event.text(arg::STAGE).cloned()), address);
        if let Some(&(site, _)) = self.recent.get(&key) {
            return site;
        }

        let all = event.stack.as_deref().unwrap_or_default();
        let is_line =
            |frame: &&Frame| frame.lang == Language::Python && self.grouping == Grouping::Lines;
        let lines: Vec<_> = all.iter().filter(is_line).cloned().collect();
        let frames = if lines.is_empty() { all.into() } else { lines };
        let site = *self.by_frames.entry((key.0.clone(), frames)).or_insert_with(|| {
            self.sites.push(Site {
                pool,
                stack: event.stack.clone(),
                stage: key.0.1.clone(),
                is_stage_estimated: event.arg(arg::STAGE_ESTIMATED).is_some(),
                ..Site::default()
            });
            self.sites.len() - 1
        });
        self.recent.put(key, (site, event.stack.clone()));
        site
    }
}
