//! The eBPF side: loading the programs, and typed handles to their maps.

/// Loads the program `$name` of type `$type`, once. aya's programs share no trait for that.
macro_rules! loaded {
    ($ebpf:expr, $name:expr, $type:ty) => {{
        let program = $ebpf.program_mut($name).with_context(|| format!("{} is missing", $name))?;
        let program: &mut $type = program.try_into()?;
        if program.fd().is_err() {
            program.load().with_context(|| format!("loading {}", $name))?;
        }
        program
    }};
}

mod btf;
mod calibrate;
pub mod detaching;
mod dispatcher;
mod focus;
mod hooks;
pub mod host;
mod layout;
mod multi;
mod ring;
mod sys;
pub mod syscalls;
mod table;
mod tasks;
pub mod tracefs;
mod uprobes;
mod watchpoints;

use std::{collections::BTreeMap, io, time::Duration};

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Array, Map},
};
use aya_log::EbpfLogger;
use bytemuck::{Zeroable as _, bytes_of, cast};
pub use calibrate::TrapCosts;
pub use dispatcher::{Dispatcher, DispatcherSlot};
pub use focus::{FocusTables, InFocus};
pub use hooks::{Hook, Hooks, Requirement};
pub use layout::{KERNEL_BTF, Layout};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
pub use ring::{KernelEvent, Ring};
pub use sys::open_counter;
use systrace_common::{
    kernel::{FileLayout, SchedLayout, SocketLayout, StackLayout},
    probe::SiteKey,
    python::Interpreter,
    torchscript::Locator,
};
pub use table::{Interpreters, ProcessTable};
pub use tasks::Tasks;
pub use uprobes::{Attachment, Trap, Uprobes};
pub use watchpoints::{WATCHPOINTS, WatchEvent, Watchpoints};

pub use crate::binary::until_nul;

#[cfg(target_arch = "x86_64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/x86_64.o");
#[cfg(target_arch = "aarch64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/aarch64.o");

/// An LRU map hands its entries to CPUs in batches of 128, and evicts early if those run out.
const CALLS_PER_CPU: u32 = 256;
const MIN_CALLS: u32 = 4096;
/// A rank on an accelerator takes some 150, and a pattern for a whole runtime a thousand more.
const SITES: u32 = 16 << 10;
const SITES_WITH_PATTERNS: u32 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Settings {
    /// This must be a power of two, and at least a page.
    pub ring_bytes: u32,
    pub sample_period: Duration,
    pub with_watchpoints: bool,
    /// The user has selected functions by name.
    pub with_patterns: bool,
    /// Do without `uprobe_multi`, even where the kernel has it.
    pub classic_uprobes: bool,
    /// The messages of exceptions are copied too.
    pub with_messages: bool,
    /// Set for a recorder of the service.
    pub slot: Option<DispatcherSlot>,
}

/// The loaded programs. They ignore every process that is not in the table.
pub struct Kernel {
    pub ring: Ring,
    pub table: ProcessTable,
    pub focus: FocusTables,
    pub uprobes: Uprobes,
    /// This also holds the tracepoints for forks, execs and exits.
    pub hooks: Hooks,
    /// The programs copy an entry at a fork, and remove it at an exec or exit.
    pub interpreters: Interpreters<Interpreter>,
    pub torchscripts: Interpreters<Locator>,
    pub tasks: Option<Tasks>,
    pub watchpoints: Option<Result<Watchpoints>>,
}

impl Kernel {
    pub fn load(layout: Layout, settings: Settings) -> Result<Self> {
        // Before Linux 5.11, maps count as locked memory. If this is refused, loading says so.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        Self::try_load(layout, settings).map_err(|error| {
            let is_refusal = |cause: &io::Error| cause.raw_os_error() == Some(libc::EPERM);
            if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_refusal) {
                anyhow!(
                    "the kernel does not permit this process to load eBPF. Run it as root on the \
                     host or in a privileged container, with kernel lockdown off"
                )
            } else if let Err(missing) = host::check_features() {
                error.context(missing)
            } else {
                error.context("cannot load the eBPF programs")
            }
        })
    }

    fn try_load(layout: Layout, settings: Settings) -> Result<Self> {
        let Settings { ring_bytes, with_watchpoints, with_patterns, .. } = settings;
        let cpus = host::cpus()? as u32;
        let sched_layout = layout.sched.as_ref().map_or(SchedLayout::zeroed(), |&sched| sched);
        let stack_layout = layout.stack.as_ref().map_or(StackLayout::zeroed(), |&stack| stack);
        let file_layout = layout.files.as_ref().map_or(FileLayout::zeroed(), |&files| files);
        let socket_layout = layout.sockets.as_ref().map_or(SocketLayout::zeroed(), |&it| it);
        let copies_messages = u64::from(settings.with_messages);
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            // A full log of these loops would take minutes to write.
            .verifier_log_level(VerifierLogLevel::STATS)
            .override_global("TASK_LAYOUT", bytes_of(&layout.task), true)
            .override_global("PID_NAMESPACE", bytes_of(&layout.namespace), true)
            .override_global("SCHED_LAYOUT", bytes_of(&sched_layout), true)
            .override_global("STACK_LAYOUT", bytes_of(&stack_layout), true)
            .override_global("FILE_LAYOUT", bytes_of(&file_layout), true)
            .override_global("SOCKET_LAYOUT", bytes_of(&socket_layout), true)
            .override_global("WAKE_AT_BYTES", &u64::from(ring_bytes / 4), true)
            .override_global("COPIES_MESSAGES", &copies_messages, true)
            .override_global(aya_log::LEVEL, &(log::max_level() as u8), true)
            .map_max_entries("EVENTS", ring_bytes)
            .map_max_entries("SITES", if with_patterns { SITES_WITH_PATTERNS } else { SITES })
            .map_max_entries("IN_FLIGHT", (cpus * CALLS_PER_CPU).max(MIN_CALLS))
            .load(OBJECT)?;

        syscalls::fill_table(&mut ebpf)?;
        let lifecycle = ["sched_process_exit", "sched_process_exec", "sched_process_fork"]
            .into_iter()
            .map(|name| hooks::tracepoint_link(&mut ebpf, name, name))
            .collect::<Result<_>>()?;
        let method = uprobes::load(&mut ebpf, settings.classic_uprobes)?;
        let registers = layout.stack.and_then(|_| locate_registers(&mut ebpf));
        let needs_registers = || registers.as_ref().map_err(|error| anyhow!("{error:#}"));
        let tasks = needs_registers().and_then(|()| Tasks::load(&mut ebpf));
        let watchpoints =
            with_watchpoints.then(|| needs_registers().and_then(|()| Watchpoints::load(&mut ebpf)));
        let errors = [
            (Requirement::Scheduler, layout.sched.as_ref().err()),
            (Requirement::Stacks, tasks.as_ref().err()),
            (Requirement::Syscalls, registers.as_ref().err().or(layout.files.as_ref().err())),
        ];
        let describe =
            |(requirement, error): (_, Option<_>)| Some((requirement, format!("{:#}", error?)));
        let unmet: BTreeMap<_, _> = errors.into_iter().filter_map(describe).collect();

        let ring = Ring::new(take_map(&mut ebpf, "EVENTS")?, EbpfLogger::init(&mut ebpf)?)?;
        let table = ProcessTable::new(&mut ebpf, settings.slot)?;
        let focus = FocusTables::new(&mut ebpf)?;
        let interpreters = Interpreters::new(take_map(&mut ebpf, "INTERPRETERS")?)?;
        let torchscripts = Interpreters::new(take_map(&mut ebpf, "TORCHSCRIPTS")?)?;
        let uprobes = Uprobes::new(take_map(&mut ebpf, "SITES")?, method)?;
        let hooks = Hooks::new(ebpf, lifecycle, unmet, settings)?;
        let tasks = tasks.ok();
        Ok(Self {
            ring,
            table,
            focus,
            uprobes,
            hooks,
            interpreters,
            torchscripts,
            tasks,
            watchpoints,
        })
    }
}

/// Has a program find a task's user registers, which every stack and every wait needs.
fn locate_registers(ebpf: &mut Ebpf) -> Result<()> {
    // Detaching takes a system call, so the program has run by then.
    drop(hooks::tracepoint_link(ebpf, "locate_registers", "sys_enter")?);
    let found: Array<_, u64> = ebpf.map("REGISTERS_AT").context("a map is missing")?.try_into()?;
    let is_sound = (1..1 << 20).contains(&found.get(&0, 0)?);
    ensure!(is_sound, "a task's registers are not where the BTF says. Is it this kernel's?");
    Ok(())
}

fn site_key(pid: u32, address: u64) -> [u8; size_of::<SiteKey>()] {
    cast(SiteKey { address, pid: pid.into() })
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("the map {name} is missing"))
}
