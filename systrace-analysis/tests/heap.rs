//! A heap agrees with the plainest model of one, and calls only steady growth steady.

#![cfg(test)]

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};
use systrace_analysis::heap::{Grouping, Heap, Site, Window};
use systrace_recording::{
    Event, Frame, Kind, Memory, NodeRecording, Recording, Writer,
    proto::{Header, LedgerRow, Process},
};

const STEP_NS: u64 = 100;

/// An allocation on `line`, or with no size a free.
fn event(time_ns: u64, address: u64, size: Option<u64>, line: u32) -> Event {
    let memory = Memory { address: Some(address), size, ..Memory::default() };
    let kind = if size.is_some() { Kind::Alloc(memory) } else { Kind::Free(memory) };
    let stack = Some([Frame { line: Some(line), ..Frame::default() }].into());
    Event { stack, ..Event::new(1, 1, time_ns, "call".into(), kind) }
}

fn line_of(site: &Site) -> u32 {
    site.stack.as_ref().unwrap()[0].line.unwrap()
}

fn recording_of(steps: u64) -> NodeRecording {
    let folder = tempfile::tempdir().unwrap();
    let mut writer =
        Writer::create(folder.path(), "job", Header::default(), 1 << 40, None).unwrap();
    writer.facts().processes.push(Process { id: 1, lead: 1, ..Process::default() });
    writer.facts().rows.extend((0..steps).map(|step| LedgerRow {
        process: 1,
        step: Some(step),
        start_ns: step * STEP_NS,
        end_ns: (step + 1) * STEP_NS,
        ..LedgerRow::default()
    }));
    writer.finish(steps * STEP_NS, Vec::new()).unwrap();
    Recording::open(&[folder.path()]).unwrap().nodes.remove(0)
}

/// `held` gives the number of blocks that one line holds after each of 20 steps.
fn is_steady(held: impl Fn(u64) -> u64) -> bool {
    let node = recording_of(20);
    let mut heap = Heap::new(Window::of(&node, &node.processes[&1], |_| true), Grouping::Lines);
    let mut before = 0;
    for step in 0..20 {
        let after = held(step);
        for address in before.min(after)..before.max(after) {
            let size = (after > before).then_some(8);
            heap.add(&event(step * STEP_NS + 1, address, size, 1), Some(step));
        }
        before = after;
    }
    heap.sites[0].growth.is_steady()
}

#[test]
fn a_leak_is_steady_and_a_warm_up_or_a_varying_batch_is_not() {
    assert!(is_steady(|step| step));
    assert!(is_steady(|step| step / 5));
    assert!(!is_steady(|step| step.min(6)));
    assert!(!is_steady(|step| 1 + step * 7 % 5));
    assert!(!is_steady(|step| 1 + step / 15 * 100));
}

#[test]
fn sizes_that_overflow_do_not_panic() {
    let mut heap = Heap::new(Window::default(), Grouping::Lines);
    for (address, size) in [(1, Some(u64::MAX)), (2, Some(u64::MAX)), (1, None), (2, None)] {
        heap.add(&event(0, address, size, 1), None);
    }
    assert_eq!((heap.pools[0].live.bytes, heap.pools[0].peak_bytes), (0, u64::MAX));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn live_and_peak_holders_are_those_of_a_model(
        calls in prop::collection::vec((0..12_u64, prop::option::of(1..99_u64), 0..4_u32), 0..200),
    ) {
        let mut heap = Heap::new(Window::default(), Grouping::Stacks);
        let (mut live, mut peak) = (BTreeMap::new(), BTreeMap::new());
        let (mut older_frees, mut missed_frees) = (0, 0);
        let bytes = |blocks: &BTreeMap<u64, (u64, u32)>, line: Option<u32>| -> u64 {
            let its = blocks.values().filter(|(_, its)| line.is_none_or(|line| line == *its));
            its.map(|(size, _)| size).sum()
        };
        for (address, size, line) in calls {
            heap.add(&event(0, address, size, line), None);
            match size {
                Some(size) => missed_frees += u64::from(live.insert(address, (size, line)).is_some()),
                None => older_frees += u64::from(live.remove(&address).is_none()),
            }
            if bytes(&live, None) > bytes(&peak, None) {
                peak = live.clone();
            }
        }
        for site in &heap.sites {
            prop_assert_eq!(site.live.bytes, bytes(&live, Some(line_of(site))));
            prop_assert_eq!(heap.at_peak(site).bytes, bytes(&peak, Some(line_of(site))));
        }
        prop_assert_eq!(heap.blocks().count(), live.len());
        prop_assert_eq!(heap.pools.first().map_or(0, |usage| usage.peak_bytes), bytes(&peak, None));
        prop_assert_eq!(heap.anomalies.older_frees, older_frees);
        prop_assert_eq!(heap.anomalies.missed_frees, missed_frees);
    }
}
