//! The events that `counters` can count, by the names that `perf stat` has for them.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context as _, Result};
use systrace_recording::{Printable, ledger::total};

/// The kernel's types of event.
const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;

/// These are always counted. The kernel runs each of the two groups as a whole.
pub const SOFTWARE_DEFAULTS: [Counter; 4] = [
    Counter::new(total::CPU_TIME, SOFTWARE, 1),
    Counter::new("page_faults", SOFTWARE, 2),
    Counter::new("context_switches", SOFTWARE, 3),
    Counter::new("migrations", SOFTWARE, 4),
];
pub const HARDWARE_DEFAULTS: [Counter; 3] = [
    Counter::new("cycles", HARDWARE, 0),
    Counter::new("instructions", HARDWARE, 1),
    Counter::new("cache_misses", HARDWARE, 3),
];
const OTHERS: [Counter; 8] = [
    Counter::new("cache_references", HARDWARE, 2),
    Counter::new("branches", HARDWARE, 4),
    Counter::new("branch_misses", HARDWARE, 5),
    Counter::new("bus_cycles", HARDWARE, 6),
    Counter::new("stalled_cycles_frontend", HARDWARE, 7),
    Counter::new("stalled_cycles_backend", HARDWARE, 8),
    Counter::new("minor_faults", SOFTWARE, 5),
    Counter::new("major_faults", SOFTWARE, 6),
];
const ALIASES: [(&str, &str); 8] = [
    ("cpu_cycles", "cycles"),
    // As sysTrace's help has it.
    ("cache_miss", "cache_misses"),
    ("branch_instructions", "branches"),
    ("task_clock", total::CPU_TIME),
    ("cpu_clock", total::CPU_TIME),
    ("faults", "page_faults"),
    ("cs", "context_switches"),
    ("cpu_migrations", "migrations"),
];
/// Both in the order of the kernel's numbers. An operation's name is for its accesses, then misses.
const CACHES: [&str; 7] = ["l1_dcache", "l1_icache", "llc", "dtlb", "itlb", "branch", "node"];
const OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load_misses"], ["stores", "store_misses"], ["prefetches", "prefetch_misses"]];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Counter {
    pub name: &'static str,
    pub kind: u32,
    pub number: u64,
}

impl Counter {
    const fn new(name: &'static str, kind: u32, number: u64) -> Self {
        Self { name, kind, number }
    }

    pub fn named(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase().replace('-', "_");
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&*name, |(_, it)| it);
        let mut listed = SOFTWARE_DEFAULTS.into_iter().chain(HARDWARE_DEFAULTS).chain(OTHERS);
        let raw = || Some((RAW, u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?));
        let composed = || cache_event(name).map(|number| (CACHE, number)).or_else(raw);
        (listed.find(|counter| counter.name == name))
            .or_else(|| composed().map(|(kind, number)| Self::new(intern(name), kind, number)))
            .with_context(|| {
                format!(
                    "there is no event `{}`. Write perf's names, such as branch-misses, \
                     LLC-load-misses or r6013",
                    Printable(text)
                )
            })
    }
}

fn cache_event(name: &str) -> Option<u64> {
    let (cache, rest) = (0..)
        .zip(CACHES)
        .find_map(|(cache, start)| Some((cache, name.strip_prefix(start)?.strip_prefix('_')?)))?;
    let position = OPERATIONS.as_flattened().iter().position(|&it| it == rest)? as u64;
    Some(cache | (position / 2) << 8 | (position % 2) << 16)
}

/// The ledger needs static names. Only root can add counters, so the leak is bounded.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(kept);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_the_numbers_of_perf_event_open() {
        let names = ["cs", " branch-misses", "dTLB-load-misses", "LLC-stores", "r6013"];
        let counters = names.map(|name| Counter::named(name).unwrap());
        let expected = [(1, 3), (0, 5), (3, 0x1_0003), (3, 0x102), (4, 0x6013)];
        assert_eq!(counters.map(|it| (it.kind, it.number)), expected);
        assert!(["", "r", "llc", "cycles;reboot"].iter().all(|it| Counter::named(it).is_err()));
    }
}
