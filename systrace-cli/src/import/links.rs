//! Tying work to its launch, and counters to their kernel, in any order that a trace has them.

use std::{io, ops::Range};

use super::spool::{Item, ItemKind, Spool, UNKNOWN};

/// These limits on the tables bound an import's memory.
pub const MAX_LINKS: usize = 3_000_000;
const MAX_SIZES: usize = 500_000;

#[derive(Clone, Copy)]
struct Link {
    correlation: u64,
    start_ns: u64,
    /// Its position among the trace's launches, or among its kernels.
    index: u32,
    is_fallback: bool,
    is_used: bool,
}

#[derive(Default)]
pub struct Links {
    launches: Vec<Link>,
    /// This is filled only if some counter has no time of its own.
    kernels: Vec<Link>,
    /// The host's operators that launch collectives, with their bytes.
    sizes: Vec<(Range<u64>, u64)>,
    pub is_full: bool,
}

impl Links {
    pub fn of(spool: &Spool) -> io::Result<Self> {
        let (mut links, mut has_timeless) = (Self::default(), false);
        links.launches.reserve_exact(MAX_LINKS.min(spool.count(ItemKind::Launch) as usize));
        spool.each(|item| {
            match item.kind {
                ItemKind::Launch => links.is_full |= !add(&mut links.launches, item),
                ItemKind::Counter => has_timeless |= item.start_ns == UNKNOWN,
                ItemKind::Range if item.bytes != UNKNOWN && links.sizes.len() < MAX_SIZES => {
                    links.sizes.push((item.start_ns..item.end_ns, item.bytes));
                }
                _ => {}
            }
            Ok(())
        })?;
        sort_and_dedup(&mut links.launches);
        links.sizes.sort_unstable_by_key(|(times, _)| times.start);
        spool.each(|item| {
            if let ItemKind::Kernel | ItemKind::Copy | ItemKind::Collective = item.kind
                && let Some(at) = find(&links.launches, item)
            {
                links.launches[at].is_used = true;
            }
            if has_timeless && item.kind == ItemKind::Kernel {
                links.is_full |= !add(&mut links.kernels, item);
            }
            Ok(())
        })?;
        sort_and_dedup(&mut links.kernels);
        Ok(links)
    }

    /// Most calls give the device no work. `index` counts the launches that came before.
    pub fn is_wanted(&self, launch: &Item, index: u32) -> bool {
        find(&self.launches, launch)
            .map(|at| self.launches[at])
            .is_some_and(|it| it.is_used && it.index == index)
    }

    pub fn launched_ns(&self, work: &Item) -> Option<u64> {
        Some(self.launches[find(&self.launches, work)?].start_ns)
    }

    pub fn time_of_counter(&self, counter: &Item) -> Option<u64> {
        let kernels = || Some(self.kernels[find(&self.kernels, counter)?].start_ns);
        Some(counter.start_ns).filter(|&time_ns| time_ns != UNKNOWN).or_else(kernels)
    }

    /// The size of a collective, from the operator that launched it.
    pub fn bytes_of(&self, collective: &Item) -> Option<u64> {
        let time_ns = self.launched_ns(collective)?;
        let begun = &self.sizes[..self.sizes.partition_point(|(times, _)| times.start <= time_ns)];
        begun.last().filter(|(times, _)| times.contains(&time_ns)).map(|(_, bytes)| *bytes)
    }
}

/// Returns whether there was room.
fn add(links: &mut Vec<Link>, item: &Item) -> bool {
    let Item { correlation, start_ns, is_fallback, .. } = *item;
    let link =
        Link { correlation, start_ns, index: links.len() as u32, is_fallback, is_used: false };
    let has_room = links.len() < MAX_LINKS;
    links.extend(has_room.then_some(link));
    has_room
}

/// Of several links with one correlation, the outermost stays.
fn sort_and_dedup(links: &mut Vec<Link>) {
    links.sort_unstable_by_key(|link| {
        (link.correlation, link.is_fallback, link.start_ns, link.index)
    });
    links.dedup_by_key(|link| link.correlation);
}

fn find(links: &[Link], item: &Item) -> Option<usize> {
    let found = links.binary_search_by_key(&item.correlation, |link| link.correlation);
    found.ok().filter(|_| item.correlation != UNKNOWN)
}
