//! The table through which the service's dispatcher reaches the programs of each job.

/// The jobs that it has room for.
pub const SLOTS: u32 = 64;

/// A job's programs that it calls. Each has one of these places in the job's slot.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each is named after its program")]
pub enum Route {
    SchedSwitch,
    SchedWakeup,
    ExplainWait,
    NameWaker,
    InterruptEntry,
    InterruptExit,
}

impl Route {
    /// Each, with the name of the job's program.
    pub const ALL: [(Self, &str); 6] = [
        (Self::SchedSwitch, "sched_switch"),
        (Self::SchedWakeup, "sched_wakeup"),
        (Self::ExplainWait, "explain_wait"),
        (Self::NameWaker, "name_waker"),
        (Self::InterruptEntry, "interrupt_entry"),
        (Self::InterruptExit, "interrupt_exit"),
    ];

    /// Its place in the table, for the job in `slot`.
    pub const fn index(self, slot: u32) -> u32 {
        slot.wrapping_mul(Self::ALL.len() as u32).wrapping_add(self as u32)
    }
}
