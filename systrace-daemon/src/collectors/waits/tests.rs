//! Blocks and wake-ups in, spans out.

use bytemuck::Zeroable as _;
use systrace_common::{event::SwitchIn, python::Memory, wait::Syscall};

use super::*;
use crate::collectors::{
    load_catalog,
    testing::{context, event, header},
};

const SETUP: Setup =
    Setup { process: 1, pid: 1, with_sched: true, with_incidents: false, sample_period_ns: 1 };
const LAST_FLUSH: Update<'_> = Update::Flush { now_ns: 0, is_last: true };

/// Each stall has its cause, its address, and when it blocks and when it runs again. Returns the
/// recorded spans, and the time that the ledger gets.
fn play(stalls: &[(Cause, u64, u64, u64)]) -> (Vec<(String, u64, u64)>, u64) {
    let (catalog, mut waits, mut out) = (load_catalog(&[]).unwrap(), handler(SETUP), Vec::new());
    for &(cause, address, blocked_ns, woken_ns) in stalls {
        let stall = Stall { header: header(Kind::STALL, 1, blocked_ns), address, cause, owner: 0 };
        let holder = Holder { header: header(Kind::HOLDER, 1, blocked_ns), pid: 1, tid: 2 };
        let switch =
            SwitchIn { header: header(Kind::SCHEDULED, 1, woken_ns), ..SwitchIn::zeroed() };
        for event in [event(&stall), event(&holder), event(&switch)] {
            waits.handle(&event, &mut context(&catalog), &mut out);
        }
    }
    waits.update(&LAST_FLUSH, &catalog, &mut out);
    let described = |span: &Event| (span.name.to_string(), span.start_ns, span.end_ns().unwrap());
    let claimed = |output: &Output| match output {
        Output::LedgerOnly(span) | Output::Stacked(span, _) => {
            span.end_ns().unwrap() - span.start_ns
        }
        _ => 0,
    };
    (out.iter().filter_map(Output::event).map(described).collect(), out.iter().map(claimed).sum())
}

#[test]
fn timeouts_on_the_gil_are_one_wait_until_it_changes_hands() {
    let (spans, claimed) =
        play(&[(Cause::GIL, 7, 0, 50), (Cause::GIL, 7, 60, 100), (Cause::GIL, 8, 110, 120)]);
    assert_eq!((spans, claimed), (vec![("GIL".into(), 0, 100), ("GIL".into(), 110, 120)], 100));
}

#[test]
fn faults_that_lie_apart_and_waits_for_one_lock_stay_apart() {
    let later = 10 + MAX_GAP_NS;
    assert_eq!(play(&[(Cause::FAULT, 0, 0, 10), (Cause::FAULT, 0, later, later + 1)]).0.len(), 2);
    assert_eq!(play(&[(Cause::MUTEX, 8, 0, 10), (Cause::MUTEX, 8, 11, 20)]).0.len(), 2);
}

#[test]
fn a_wait_whose_wake_up_the_kernel_left_out_ends_by_the_cpu_time() {
    let (catalog, mut waits, mut out) = (load_catalog(&[]).unwrap(), handler(SETUP), Vec::new());
    for (time_ns, cpu_ns, stalls) in [(100, 40, true), (500, 50, true), (900, 80, false)] {
        let switch =
            SwitchOut { header: header(Kind::BLOCKED, 1, time_ns), cpu_ns, ..SwitchOut::zeroed() };
        let stall = Stall {
            header: header(Kind::STALL, 1, time_ns),
            address: 7,
            cause: Cause::GIL,
            owner: 0,
        };
        for event in [event(&switch)].into_iter().chain(stalls.then_some(event(&stall))) {
            waits.handle(&event, &mut context(&catalog), &mut out);
        }
    }
    waits.update(&LAST_FLUSH, &catalog, &mut out);
    out.retain(|output| output.event().is_some_and(|span| span.role() == Some(Role::GilWait)));
    let described = |span: &Event| (span.start_ns, span.end_ns(), span.estimated);
    let spans: Vec<_> = out.iter().filter_map(Output::event).map(described).collect();
    assert_eq!(spans, [(100, Some(870), true)]);
}

#[test]
fn a_semaphore_without_a_stack_is_not_called_contention() {
    assert_eq!(play(&[(Cause::SEMAPHORE, 8, 0, 10)]), (Vec::new(), 0));
}

#[test]
fn futexes_are_told_apart_by_what_they_hold() {
    struct Words([u64; 2]);
    impl Memory for Words {
        fn word(&self, address: u64) -> u64 {
            self.0[address as usize / 8]
        }
    }
    let (wait, wait_until, private) = (0, 9, 128);
    for (operation, expected, words, lock) in [
        (wait, 2, [2, 77], Some((Cause::MUTEX, 77))),
        (wait_until, 2, [2, 77], Some((Cause::MUTEX, 77))),
        (wait, 1 << 31 | 77, [0, 0], Some((Cause::MUTEX, 77))),
        (wait_until, 2, [2, 0], Some((Cause::RWLOCK, 0))),
        (wait_until, 0, [1 << 32, 128], Some((Cause::SEMAPHORE, 0))),
        // A condition variable, a join, and a C++ future.
        (wait_until, 0, [0, 0], None),
        (wait_until, 4242, [4242, 0], None),
        (wait, 1 << 31, [0, 0], None),
    ] {
        let call = Syscall { arguments: [0, operation | private, expected], number: 0 };
        assert_eq!(call.lock(&Words(words)), lock);
    }
}
