//! The programs that run for every task of the host. Each is attached only while it is wanted.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, Result, anyhow};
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

use super::{program, take_map};

/// What is attached and detached as one.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Hook {
    Scheduler,
    /// It must come after the scheduler's, so that a stall follows its switch in the ring.
    Waits,
    Wakers,
    Paging,
    FileCalls,
    Timers,
}

/// Detaches when it is dropped.
pub(super) type Link = Box<dyn Send>;

pub struct Hooks {
    ebpf: Ebpf,
    /// Forks, execs and exits, which are always wanted.
    _lifecycle: Vec<Link>,
    switches: Array<MapData, [u8; size_of::<Switches>()]>,
    attached: BTreeMap<Hook, Vec<Link>>,
    /// Why some cannot work.
    obstacles: BTreeMap<Hook, String>,
    sample_period: Duration,
}

impl Hooks {
    pub(super) fn new(
        mut ebpf: Ebpf,
        _lifecycle: Vec<Link>,
        obstacles: BTreeMap<Hook, String>,
        sample_period: Duration,
    ) -> Result<Self> {
        let switches = take_map(&mut ebpf, "SWITCHES")?.try_into()?;
        Ok(Self { ebpf, _lifecycle, switches, attached: BTreeMap::new(), obstacles, sample_period })
    }

    pub fn switch(&mut self, switches: Switches) -> Result<()> {
        Ok(self.switches.set(0, cast::<_, [u8; _]>(switches), 0)?)
    }

    pub fn retain(&mut self, is_wanted: impl Fn(Hook) -> bool) {
        self.attached.retain(|&hook, _| is_wanted(hook));
    }

    pub fn attach(&mut self, hook: Hook) -> Result<()> {
        if let Some(obstacle) = self.obstacles.get(&hook) {
            return Err(anyhow!("{obstacle}"));
        }
        if !self.attached.contains_key(&hook) {
            let links = self.links(hook)?;
            self.attached.insert(hook, links);
        }
        Ok(())
    }

    /// Ends are attached before beginnings.
    fn links(&mut self, hook: Hook) -> Result<Vec<Link>> {
        let (needed, optional): (&[_], &[_]) = match hook {
            Hook::Scheduler => (
                &[
                    ("sched_wakeup", "sched_wakeup"),
                    ("sched_wakeup", "sched_wakeup_new"),
                    ("sched_switch", "sched_switch"),
                    ("interrupt_exit", "irq_handler_exit"),
                    ("interrupt_exit", "softirq_exit"),
                    ("interrupt_entry", "irq_handler_entry"),
                    ("interrupt_entry", "softirq_entry"),
                ],
                &[],
            ),
            Hook::Waits => (&[("explain_wait", "sched_switch")], &[]),
            Hook::Wakers => (&[("name_waker", "sched_waking")], &[]),
            Hook::Paging => (
                &[
                    ("housekeeping_end", "mm_vmscan_direct_reclaim_end"),
                    ("reclaim_begin", "mm_vmscan_direct_reclaim_begin"),
                ],
                // A kernel without these has no such work either.
                &[
                    ("housekeeping_end", "mm_vmscan_memcg_reclaim_end"),
                    ("reclaim_begin", "mm_vmscan_memcg_reclaim_begin"),
                    ("housekeeping_end", "mm_compaction_end"),
                    ("compaction_begin", "mm_compaction_begin"),
                ],
            ),
            Hook::FileCalls => {
                (&[("file_call_returned", "sys_exit"), ("file_call_entered", "sys_enter")], &[])
            }
            Hook::Timers => (&[], &[]),
        };
        let mut links = match hook {
            // One for each CPU, not for each thread: that would be reprogrammed at every switch.
            Hook::Timers => {
                let period_ns = self.sample_period.as_nanos() as u64;
                self.on_each_cpu("sample", SoftwareEvent::CpuClock, period_ns)?
            }
            Hook::Paging => self.on_each_cpu("major_fault", SoftwareEvent::PageFaultsMaj, 1)?,
            _ => Vec::new(),
        };
        for (name, tracepoint) in needed {
            links.push(tracepoint_link(&mut self.ebpf, name, tracepoint)?);
        }
        let try_one = |(name, at): &(&str, &str)| tracepoint_link(&mut self.ebpf, name, at).ok();
        links.extend(optional.iter().filter_map(try_one));
        Ok(links)
    }

    fn on_each_cpu(&mut self, name: &str, event: SoftwareEvent, period: u64) -> Result<Vec<Link>> {
        let program: &mut PerfEvent = program(&mut self.ebpf, name)?;
        if program.fd().is_err() {
            program.load().with_context(|| format!("loading {name}"))?;
        }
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
    let program: &mut RawTracePoint = program(ebpf, name)?;
    if program.fd().is_err() {
        program.load().with_context(|| format!("loading {name}"))?;
    }
    let link = program
        .attach(tracepoint)
        .with_context(|| format!("attaching to the tracepoint {tracepoint}"))?;
    Ok(Box::new(program.take_link(link)?))
}
