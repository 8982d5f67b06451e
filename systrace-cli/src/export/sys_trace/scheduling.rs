//! `osprobe/`. What sysTrace calls off-CPU is a blocked span and the wait for a CPU that follows.

use std::{collections::BTreeMap, io};

use systrace_recording::{Event, History, Role, arg};

use super::{
    Output, Owner, microseconds, omissions,
    schema::{OsProbe, Stall},
    thread_name,
};

const FAULT: u32 = 0;
const COMPACTION: u32 = 2;
const RECLAIM: u32 = 3;
const OFF_CPU: u32 = 4;
const UNKNOWN_CPU: u32 = u32::MAX;

#[derive(Default)]
pub struct Threads {
    /// Blocked spans whose wait for a CPU is still to come, by thread and end.
    blocked: BTreeMap<(u32, u64), Stall>,
    run_delay_ns: BTreeMap<u32, u64>,
}

impl Threads {
    pub fn add(
        &mut self,
        owner: &Owner,
        node: &History,
        span: &Event,
        output: &mut Output,
    ) -> io::Result<()> {
        let Some((start_ns, end_ns)) = output.edges(node, span) else { return Ok(()) };
        let mut stall = Stall {
            key: span.tid,
            start_us: microseconds(start_ns),
            duration_us: microseconds(end_ns) - microseconds(start_ns),
            sort: OFF_CPU,
            rank: owner.number,
            comm: thread_name(node, span),
            ..Stall::default()
        };
        match (span.role(), &*span.name) {
            (Some(Role::OffCpu), _) => {
                self.blocked.insert((span.tid, end_ns), stall);
                return Ok(());
            }
            (Some(Role::RunQueue), _) => {
                if let Some(blocked) = self.blocked.remove(&(span.tid, start_ns)) {
                    stall.start_us = blocked.start_us;
                    stall.duration_us += blocked.duration_us;
                }
                let delay_ns = self.run_delay_ns.entry(span.tid).or_default();
                *delay_ns += end_ns - start_ns;
                stall.run_delay_ns = *delay_ns;
                stall.next_tid = span.number(arg::NEIGHBOUR_TID).unwrap_or(0) as u32;
                stall.next_comm = span.text(arg::NEIGHBOUR_THREAD).map_or("", |it| it).into();
            }
            (_, name @ ("reclaim" | "compaction")) => {
                stall.sort = if name == "reclaim" { RECLAIM } else { COMPACTION };
                stall.key = UNKNOWN_CPU;
                output.omissions.count(omissions::NO_CPU);
            }
            _ => stall.sort = FAULT,
        }
        output.write(owner, &OsProbe { stall })
    }

    pub fn finish(self, owner: &Owner, output: &mut Output) -> io::Result<()> {
        self.blocked.into_values().try_for_each(|stall| {
            let run_delay_ns = self.run_delay_ns.get(&stall.key).copied().unwrap_or(0);
            output.write(owner, &OsProbe { stall: Stall { run_delay_ns, ..stall } })
        })
    }
}
