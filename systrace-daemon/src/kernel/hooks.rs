//! The programs that run for every task of the host. Each is attached only while it is wanted.

use std::{collections::BTreeMap, ptr, time::Duration};

use anyhow::{Context as _, Result, bail};
use aya::{
    Ebpf,
    maps::{Array, MapData},
    programs::{
        PerfEvent, RawTracePoint,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};
use bytemuck::cast;
use systrace_common::process::Switches;

use super::{DispatcherSlot, Settings, take_map};

/// Programs that are attached and detached together. Several collectors may share one hook.
///
/// A hook is identified by its address, so it must be a `static`.
pub struct Hook {
    pub requires: Option<Requirement>,
    /// A program for a software event, with its period. `None` is the sampling period.
    pub perf_event: Option<(&'static str, SoftwareEvent, Option<u64>)>,
    /// Pairs of program and tracepoint, in the order of attachment. List the end of a span before
    /// its beginning, so that none can begin and miss its end.
    pub tracepoints: &'static [(&'static str, &'static str)],
    /// More such pairs, for tracepoints that some kernels lack.
    pub optional: &'static [(&'static str, &'static str)],
}

impl Hook {
    pub const EMPTY: Self =
        Self { requires: None, perf_event: None, tracepoints: &[], optional: &[] };
}

/// What a program must be able to read in the running kernel.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Requirement {
    Scheduler,
    Stacks,
    /// A thread's saved registers and its open files.
    Syscalls,
}

/// Detaches when it is dropped.
pub(super) type Link = Box<dyn Send>;

pub struct Hooks {
    ebpf: Ebpf,
    /// Forks, execs and exits, which are always wanted.
    _lifecycle: Vec<Link>,
    switches: Array<MapData, [u8; size_of::<Switches>()]>,
    attached: Vec<(&'static Hook, Vec<Link>)>,
    /// Why each of these cannot be met.
    unmet: BTreeMap<Requirement, String>,
    sample_period: Duration,
    slot: Option<DispatcherSlot>,
}

impl Hooks {
    pub(super) fn new(
        mut ebpf: Ebpf,
        _lifecycle: Vec<Link>,
        unmet: BTreeMap<Requirement, String>,
        Settings { sample_period, slot, .. }: Settings,
    ) -> Result<Self> {
        let switches = take_map(&mut ebpf, "SWITCHES")?.try_into()?;
        Ok(Self { ebpf, _lifecycle, switches, attached: Vec::new(), unmet, sample_period, slot })
    }

    pub fn switch(&mut self, switches: Switches) -> Result<()> {
        Ok(self.switches.set(0, cast::<_, [u8; _]>(switches), 0)?)
    }

    /// Detaches every hook but the `wanted` ones.
    pub fn retain(&mut self, wanted: &[&Hook]) {
        self.attached.retain(|(hook, _)| wanted.iter().any(|it| ptr::eq(*it, *hook)));
    }

    /// Does nothing if `hook` is attached already.
    pub fn attach(&mut self, hook: &'static Hook) -> Result<()> {
        if let Some(reason) = hook.requires.and_then(|it| self.unmet.get(&it)) {
            bail!("{reason}");
        }
        if self.attached.iter().any(|(it, _)| ptr::eq(*it, hook)) {
            return Ok(());
        }
        let mut links = Vec::new();
        if let Some((name, event, period)) = hook.perf_event {
            let period = period.unwrap_or(self.sample_period.as_nanos() as u64);
            links = self.on_each_cpu(name, event, period)?;
        }
        for (name, tracepoint) in hook.tracepoints {
            let dispatched = self.slot.map_or(Ok(None), |slot| slot.link(&mut self.ebpf, name))?;
            links.push(
                dispatched.map_or_else(|| tracepoint_link(&mut self.ebpf, name, tracepoint), Ok)?,
            );
        }
        for (name, tracepoint) in hook.optional {
            links.extend(tracepoint_link(&mut self.ebpf, name, tracepoint).ok());
        }
        self.attached.push((hook, links));
        Ok(())
    }

    /// Events are per CPU, since per-thread ones would be reprogrammed at every context switch.
    fn on_each_cpu(&mut self, name: &str, event: SoftwareEvent, period: u64) -> Result<Vec<Link>> {
        let program = loaded!(self.ebpf, name, PerfEvent);
        let attach = |cpu| {
            let (config, scope) =
                (PerfEventConfig::Software(event), PerfEventScope::AllProcessesOneCpu { cpu });
            let link = program
                .attach(config, scope, SamplePolicy::Period(period), false)
                .with_context(|| format!("attaching {name} on CPU {cpu}"))?;
            Ok(Box::new(program.take_link(link)?) as Link)
        };
        aya::util::online_cpus().map_err(|(_, error)| error)?.into_iter().map(attach).collect()
    }
}

pub(super) fn tracepoint_link(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> Result<Link> {
    let program = loaded!(ebpf, name, RawTracePoint);
    let link = program.attach(tracepoint);
    let link = link.with_context(|| format!("attaching to the tracepoint {tracepoint}"))?;
    Ok(Box::new(program.take_link(link)?))
}
