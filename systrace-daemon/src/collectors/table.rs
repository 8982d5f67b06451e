//! The one description of each built-in collector. Every list of collectors is derived from it.

use std::path::PathBuf;

use anyhow::Result;
use systrace_common::process as counter;
pub use systrace_recording::device::{ACTIVITY, TELEMETRY};
use systrace_recording::proto::change::Mode;

use super::{
    CollectorSettings, CollectorThread, Handler, Setup, ThreadContext, counters, device, ftrace,
    gc, incidents, network, paging, python, resources, samples, sched, settings, telemetry, waits,
};
use crate::{
    catalog::{API, Catalog, Description},
    kernel::Hook,
    target::Target,
};

// The names that other code refers to.
pub const COLLECTIVES: &str = "collectives";
pub const COUNTERS: &str = "counters";
pub const FTRACE: &str = "ftrace";
pub const GC: &str = "gc";
pub const GIL: &str = "gil";
pub const INCIDENTS: &str = "incidents";
pub const IO_CALLS: &str = "io-calls";
pub const LOCKS: &str = "locks";
pub const MEMORY: &str = "memory";
pub const PYTHON: &str = "python";
pub const SCHED: &str = "sched";
pub const STACKS: &str = "stacks";
pub const STAGES: &str = "stages";
pub const SYNC: &str = "sync";

pub struct Collector {
    pub name: &'static str,
    /// What it records, in words for the user.
    pub sees: &'static str,
    /// A window is off by default. This tells whoever opens it what that costs.
    pub window: Option<&'static str>,
    /// The counter that its eBPF programs name, which must also be its place in the table.
    pub counter: Option<u16>,
    pub hooks: &'static [&'static Hook],
    pub entry: Entry,
    /// The modes that it goes through while a process is over its budget.
    pub shedding: &'static [Mode],
    /// The settings that it takes besides `duration`, if the catalog does not imply them.
    pub settings: &'static [&'static str],
    /// By default, shorter calls are not recorded.
    pub shortest_ns: Option<u64>,
    /// Makes what turns one process's kernel events into records.
    pub handler: Option<fn(Setup) -> Box<dyn Handler>>,
    /// Reads counters from `/proc`, about twice a second.
    pub poll: Option<fn(&Target) -> Vec<Reading>>,
    /// Starts a collector that needs no eBPF and has a thread of its own.
    pub thread: Option<fn(&CollectorSettings, ThreadContext) -> Result<CollectorThread>>,
}

/// How a thread gets to a collector's programs, which decides what that costs it.
#[derive(Clone, Copy)]
pub enum Entry {
    Tracepoint,
    Probe,
    /// A timer or a watchpoint.
    Interrupt,
}

/// A counter's name, unit and value.
pub type Reading = (&'static str, &'static str, u64);

/// A collector that only has probes in the catalog, as those of users' catalog files do.
pub const PROBES: Collector = Collector {
    name: "",
    sees: "",
    window: None,
    counter: None,
    hooks: &[],
    entry: Entry::Probe,
    shedding: &[Mode::Stackless, Mode::Off],
    settings: &[],
    shortest_ns: None,
    handler: None,
    poll: None,
    thread: None,
};

const TRACEPOINTS: Collector = Collector { entry: Entry::Tracepoint, ..PROBES };

pub static TABLE: &[Collector] = &[
    Collector {
        name: SCHED,
        sees: "running, off-CPU and run-queue time",
        counter: Some(counter::SCHED_COUNTER),
        hooks: &[&sched::HOOK],
        shedding: &[Mode::Off],
        // It also handles `gil`, `locks`, `io` and `io-calls`, whose waits end by its events.
        handler: Some(waits::handler),
        ..TRACEPOINTS
    },
    Collector {
        name: STACKS,
        sees: "samples of stacks",
        counter: Some(counter::STACKS_COUNTER),
        entry: Entry::Interrupt,
        hooks: &[&samples::HOOK],
        shedding: &[Mode::Off],
        handler: Some(samples::handler),
        ..PROBES
    },
    Collector {
        name: PYTHON,
        sees: "Python functions",
        counter: Some(counter::PYTHON_COUNTER),
        entry: Entry::Interrupt,
        // A function may mark the steps, so it is never turned off.
        shedding: &[Mode::Stackless, Mode::OverBudget],
        handler: Some(python::handler),
        ..PROBES
    },
    Collector {
        name: GC,
        sees: "garbage collections",
        counter: Some(counter::GC_COUNTER),
        entry: Entry::Interrupt,
        handler: Some(gc::handler),
        ..PROBES
    },
    Collector {
        name: GIL,
        sees: "waits for the GIL",
        counter: Some(counter::GIL_COUNTER),
        hooks: &[&waits::BLOCKS],
        ..TRACEPOINTS
    },
    Collector {
        name: LOCKS,
        sees: "waits for locks",
        counter: Some(counter::LOCKS_COUNTER),
        hooks: &[&waits::BLOCKS, &waits::WAKERS],
        ..TRACEPOINTS
    },
    Collector {
        name: "io",
        sees: "file calls that block",
        counter: Some(counter::IO_COUNTER),
        hooks: &[&waits::BLOCKS],
        ..TRACEPOINTS
    },
    Collector {
        name: paging::NAME,
        sees: "faults, reclaim and compaction",
        counter: Some(counter::PAGING_COUNTER),
        hooks: &[&waits::BLOCKS, &paging::HOOK],
        handler: Some(paging::handler),
        poll: Some(paging::poll),
        ..TRACEPOINTS
    },
    Collector {
        name: IO_CALLS,
        sees: "every file call",
        window: Some(
            "each file call of the job pays about 2 µs, and each system call on the host up to 0.5 µs",
        ),
        counter: Some(counter::IO_CALLS_COUNTER),
        hooks: &[&waits::FILE_CALLS],
        ..TRACEPOINTS
    },
    Collector {
        name: INCIDENTS,
        sees: "signals, exceptions and what stuck threads wait for",
        counter: Some(counter::INCIDENTS_COUNTER),
        hooks: &[&incidents::HOOK],
        handler: Some(incidents::handler),
        thread: Some(incidents::flight_recorder::start),
        ..PROBES
    },
    Collector {
        name: STAGES,
        sees: "steps, stages and ranges",
        shedding: &[Mode::OverBudget],
        ..PROBES
    },
    Collector { name: COLLECTIVES, sees: "collectives and waits for peers", ..PROBES },
    Collector { name: SYNC, sees: "waits for the device", ..PROBES },
    Collector {
        name: MEMORY,
        sees: "device, pinned and resident memory",
        // A missed free would look like a leak, so it is never turned off.
        shedding: &[Mode::Stackless, Mode::OverBudget],
        poll: Some(super::calls::poll_memory),
        ..PROBES
    },
    Collector {
        name: resources::NAME,
        sees: "the use of memory, disks, descriptors, threads and mappings",
        thread: Some(resources::start),
        ..PROBES
    },
    Collector {
        name: TELEMETRY,
        sees: "devices' gauges, and faults of the hardware",
        thread: Some(telemetry::start),
        ..PROBES
    },
    Collector {
        name: network::NAME,
        sees: "TCP retransmits and resets, and faults of RDMA ports",
        hooks: &[&network::resets::HOOK],
        handler: Some(network::resets::handler),
        thread: Some(network::start),
        ..PROBES
    },
    Collector {
        name: ACTIVITY,
        sees: "kernels, copies and collectives on devices",
        shedding: &[Mode::Off],
        handler: Some(device::handler),
        ..PROBES
    },
    Collector {
        name: API,
        sees: "launches, copies and other runtime calls",
        window: Some("each call pays about 10 µs, and a job can make 47,000 a second"),
        ..PROBES
    },
    Collector {
        name: "tensors",
        sees: "the allocations of tensors",
        window: Some("each tensor pays about 40 µs"),
        ..PROBES
    },
    Collector {
        name: "gil-handover",
        sees: "who holds the GIL",
        window: Some("each take and drop pays about 20 µs, and PyTorch has one for each operator"),
        ..PROBES
    },
    Collector {
        name: "pthread",
        sees: "calls of pthread locks and semaphores",
        window: Some("each call pays about 10 µs, which can make a step several times as long"),
        shortest_ns: Some(100_000),
        ..PROBES
    },
    Collector {
        name: FTRACE,
        sees: "the kernel's events",
        window: Some(
            "each event pays about 1 µs, and a tracer of all functions slows the whole host",
        ),
        settings: &settings::FTRACE_KEYS,
        thread: Some(ftrace::start),
        ..PROBES
    },
    Collector {
        name: COUNTERS,
        sees: "performance counters",
        window: Some(
            "each context switch of the job pays for its counters, some microseconds in a virtual machine",
        ),
        settings: &settings::COUNTERS_KEYS,
        thread: Some(counters::start),
        ..PROBES
    },
    Collector {
        name: telemetry::COUNTERS,
        sees: "devices' hardware counters",
        window: Some("the driver keeps the device's counters running"),
        thread: Some(telemetry::start_counters),
        ..PROBES
    },
];

// The eBPF programs index their counters and switches by these numbers.
const _: () = {
    let mut index = 0;
    while index < TABLE.len() {
        if let Some(counter) = TABLE[index].counter {
            assert!(counter as usize == index, "a collector's row is not at its counter's place");
        }
        index += 1;
    }
};

impl Collector {
    /// The row with that name, or [`PROBES`] for a collector of a user's catalog file.
    pub fn named(name: &str) -> &'static Self {
        TABLE.iter().find(|row| row.name == name).unwrap_or(&PROBES)
    }

    /// Whether it records waits that only the scheduler's events can end.
    pub fn needs_sched(&self) -> bool {
        self.hooks.iter().any(|&hook| std::ptr::eq(hook, &waits::BLOCKS))
    }
}

/// The names of the windows, or of the default collectors, for `--help`.
pub fn names(windows: bool) -> String {
    let rows = TABLE.iter().filter(|row| row.window.is_some() == windows);
    Vec::from_iter(rows.map(|row| row.name)).join(", ")
}

/// Loads the catalog with the built-in collectors in it.
pub fn load_catalog(files: &[PathBuf]) -> Result<Catalog> {
    let describe = |row: &Collector| {
        let (window, costs) = (row.window.is_some(), row.window.map(String::from));
        (
            row.name.into(),
            Description { sees: row.sees.into(), window, costs, shortest_ns: row.shortest_ns },
        )
    };
    Catalog::load(TABLE.iter().map(describe).collect(), files)
}
