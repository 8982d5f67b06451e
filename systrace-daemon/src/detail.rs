//! Whether the recording is full or brief.
//!
//! A job that steps steadily repeats itself, and most of what the daemon would spend on it goes to
//! native frames, idle threads and short waits. A brief recording has few of those. The columns of
//! steps, and the Python frames of the threads that step, are the same in both.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use systrace_recording::{
    DETAIL, Event, Role,
    proto::{
        Change,
        change::{Author, Mode},
    },
};

/// For how long the recording is full after a rank's first step, and after a sign of trouble.
const CLOSE_LOOK_NS: u64 = 10_000_000_000;
/// A brief recording leaves out shorter sleeps.
const MIN_SLEEP_NS: u64 = 10_000_000;
/// A shorter wait for a CPU is not put down to another task.
pub const MIN_NEIGHBOUR_WAIT_NS: u64 = 200_000;
const WHAT_IS_LEFT_OUT: &str = "short waits and most waits of other threads are left out, and most running samples have only Python frames";

/// A handle that all threads share.
#[derive(Clone, Default)]
pub struct Detail(Arc<State>);

#[derive(Default)]
struct State {
    is_pinned: AtomicBool,
    full_until_ns: AtomicU64,
    is_brief: AtomicBool,
    /// It would be brief if it were not pinned.
    is_calm: AtomicBool,
    wants_all: AtomicBool,
    lacks_collectives: AtomicBool,
}

/// The threads of a process that a brief recording follows closely: those of its ledger.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Focus(pub Vec<u32>);

impl Detail {
    pub fn is_brief(&self) -> bool {
        self.0.is_brief.load(Relaxed)
    }

    /// While it is pinned, the recording stays full.
    pub fn pin(&self, is_pinned: bool) {
        self.0.is_pinned.store(is_pinned, Relaxed);
    }

    /// Whether the collectives of some steps have gone unrecorded.
    pub fn lacks_collectives(&self) -> bool {
        self.0.lacks_collectives.load(Relaxed)
    }

    pub fn note_lack_of_collectives(&self) {
        self.0.lacks_collectives.store(true, Relaxed);
    }

    pub fn look_closely(&self, now_ns: u64) {
        self.0.full_until_ns.fetch_max(now_ns + CLOSE_LOOK_NS, Relaxed);
    }

    /// Whether trouble has begun since the last call, or the recording has turned full.
    pub fn take_wish_for_all_collectors(&self) -> bool {
        self.0.wants_all.swap(false, Relaxed)
    }

    /// Decides anew, and returns the record of a change.
    pub fn update(&self, now_ns: u64, is_steady: bool) -> Option<Change> {
        let State { is_pinned, full_until_ns, is_brief, is_calm, wants_all, .. } = &*self.0;
        let will_be_calm = is_steady && now_ns >= full_until_ns.load(Relaxed);
        let will_be_brief = will_be_calm && !is_pinned.load(Relaxed);
        let has_trouble = is_calm.swap(will_be_calm, Relaxed) && !will_be_calm;
        wants_all.fetch_or(has_trouble || self.is_brief() && !will_be_brief, Relaxed);
        let (mode, detail) =
            if will_be_brief { (Mode::Brief, WHAT_IS_LEFT_OUT) } else { (Mode::On, "") };
        (is_brief.swap(will_be_brief, Relaxed) != will_be_brief).then(|| Change {
            time_ns: now_ns,
            collector: DETAIL.into(),
            mode: mode.into(),
            author: Author::Guard.into(),
            detail: detail.into(),
        })
    }
}

impl Focus {
    pub fn has(&self, tid: u32) -> bool {
        self.0.contains(&tid)
    }
}

/// Whether a brief recording has `event` only in its ledger.
pub fn is_minor(event: &Event) -> bool {
    let Some((role, end_ns)) = event.role().zip(event.end_ns()) else { return false };
    let shortest_ns = match role {
        Role::OffCpu => MIN_SLEEP_NS,
        Role::RunQueue => MIN_NEIGHBOUR_WAIT_NS,
        _ => 0,
    };
    end_ns.saturating_sub(event.start_ns) < shortest_ns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recording_is_brief_only_while_the_job_is_steady_and_nobody_wants_more() {
        let detail = Detail::default();
        let mode_at = |now_ns, is_steady| detail.update(now_ns, is_steady).map(|it| it.mode());
        detail.look_closely(0);
        assert_eq!(mode_at(CLOSE_LOOK_NS - 1, true), None);
        assert_eq!(mode_at(CLOSE_LOOK_NS, true), Some(Mode::Brief));
        assert_eq!(mode_at(CLOSE_LOOK_NS + 1, false), Some(Mode::On));
        detail.pin(true);
        assert_eq!(mode_at(CLOSE_LOOK_NS + 2, true), None);
        detail.pin(false);
        assert_eq!(mode_at(CLOSE_LOOK_NS + 3, true), Some(Mode::Brief));
        assert!(detail.is_brief());
    }

    #[test]
    fn trouble_calls_for_all_collectors_once_also_in_a_recording_that_is_full_anyway() {
        let detail = Detail::default();
        detail.pin(true);
        let wishes = [true, false, false].map(|is_steady| {
            detail.update(0, is_steady);
            detail.take_wish_for_all_collectors()
        });
        assert_eq!(wishes, [false, true, false]);
    }
}
