//! Tying work to its launch, and counters to their kernel, in any order that a trace has them.

use std::{io, ops::Range};

use super::spool::{Item, Sort, Spooled, UNKNOWN};

/// Of each table. They keep an import within its memory.
pub const MAX_LINKS: usize = 3_000_000;
const MAX_SIZES: usize = 500_000;

#[derive(Clone, Copy)]
struct Link {
    correlation: u64,
    start_ns: u64,
    /// Whose launch or kernel it is, counting those from 0.
    index: u32,
    is_makeshift: bool,
    is_used: bool,
}

#[derive(Default)]
pub struct Links {
    launches: Vec<Link>,
    /// Only if some counter has no time of its own.
    kernels: Vec<Link>,
    /// The host's operators that launch collectives, with their bytes.
    sizes: Vec<(Range<u64>, u64)>,
    pub is_full: bool,
}

impl Links {
    pub fn of(spool: &Spooled) -> io::Result<Self> {
        let (mut links, mut has_timeless) = (Self::default(), false);
        links.launches.reserve_exact(MAX_LINKS.min(spool.contents.count(Sort::Launch) as usize));
        spool.each(|item| {
            match item.sort() {
                Sort::Launch => links.is_full |= !add(&mut links.launches, item),
                Sort::Counter => has_timeless |= item.start_ns == UNKNOWN,
                Sort::Range if item.bytes != UNKNOWN && links.sizes.len() < MAX_SIZES => {
                    links.sizes.push((item.start_ns..item.end_ns, item.bytes));
                }
                _ => {}
            }
            Ok(())
        })?;
        settle(&mut links.launches);
        links.sizes.sort_unstable_by_key(|(times, _)| times.start);
        spool.each(|item| {
            if let Sort::Kernel | Sort::Copy | Sort::Collective = item.sort()
                && let Some(at) = find(&links.launches, item)
            {
                links.launches[at].is_used = true;
            }
            if has_timeless && item.sort() == Sort::Kernel {
                links.is_full |= !add(&mut links.kernels, item);
            }
            Ok(())
        })?;
        settle(&mut links.kernels);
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

    /// Of a collective whose own record does not say.
    pub fn bytes_of(&self, collective: &Item) -> Option<u64> {
        let time_ns = self.launched_ns(collective)?;
        let begun = &self.sizes[..self.sizes.partition_point(|(times, _)| times.start <= time_ns)];
        begun.last().filter(|(times, _)| times.contains(&time_ns)).map(|(_, bytes)| *bytes)
    }
}

/// Returns whether there was room.
fn add(links: &mut Vec<Link>, item: &Item) -> bool {
    let Item { correlation, start_ns, .. } = *item;
    let (index, is_makeshift) = (links.len() as u32, item.is_makeshift());
    let has_room = links.len() < MAX_LINKS;
    links.extend(has_room.then_some(Link {
        correlation,
        start_ns,
        index,
        is_makeshift,
        is_used: false,
    }));
    has_room
}

/// Of several with one correlation, the outermost stays.
fn settle(links: &mut Vec<Link>) {
    links.sort_unstable_by_key(|link| {
        (link.correlation, link.is_makeshift, link.start_ns, link.index)
    });
    links.dedup_by_key(|link| link.correlation);
}

fn find(links: &[Link], item: &Item) -> Option<usize> {
    let found = links.binary_search_by_key(&item.correlation, |link| link.correlation);
    found.ok().filter(|_| item.correlation != UNKNOWN)
}
