//! What a brief recording leaves out in the kernel. The daemon's `detail.rs` says when there is one.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap},
};
use systrace_common::process::{IN_FOCUS, MAX_PROCESSES, UNTIL_NEXT_SWITCH};

use crate::{sys, task::Thread};

const BPF_NOEXIST: u64 = 1;
const SAMPLES_PER_NATIVE_STACK: u32 = 32;

#[map]
static IS_BRIEF: Array<u32> = Array::with_max_entries(1, 0);

/// By tid, the threads whose switches and wake-ups are sent all the same.
#[map]
static FOCUS: HashMap<u32, u8> = HashMap::with_max_entries(4 * MAX_PROCESSES, 0);

/// Only native frames show that these processes wait for a device.
#[map]
static DEVICE_USERS: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[inline(always)]
fn is_brief() -> bool {
    IS_BRIEF.get(0).is_some_and(|it| *it != 0)
}

impl Thread {
    #[inline(always)]
    pub fn is_in_focus(self) -> bool {
        !is_brief() || sys::get(&FOCUS, &self.tid) == Some(&IN_FOCUS)
    }

    #[inline(always)]
    pub fn has_switches_sent(self) -> bool {
        !is_brief() || FOCUS.get_ptr(self.tid).is_some()
    }

    /// Has its switches sent until it next leaves a CPU. They end its wait, and carry its name.
    /// Returns false if there is no room to note that.
    #[inline(always)]
    pub fn follow_until_next_switch(self) -> bool {
        FOCUS.insert(self.tid, UNTIL_NEXT_SWITCH, BPF_NOEXIST).is_ok() || self.has_switches_sent()
    }

    #[inline(always)]
    pub fn stop_following_if_due(self) {
        if sys::get(&FOCUS, &self.tid) == Some(&UNTIL_NEXT_SWITCH) {
            self.leave_focus();
        }
    }

    #[inline(always)]
    pub fn leave_focus(self) {
        let _ = FOCUS.remove(self.tid);
    }

    #[inline(always)]
    pub fn takes_native_sample(self) -> bool {
        !is_brief()
            || sys::random().is_multiple_of(SAMPLES_PER_NATIVE_STACK)
            || DEVICE_USERS.get_ptr(self.pid).is_some()
    }
}
