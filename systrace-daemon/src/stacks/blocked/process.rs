//! Choosing which threads of one process to look at, and which of those to read.

use std::{cmp::Reverse, mem};

use foldhash::HashMap;
use systrace_common::stack::TaskState;

use super::{Reader, Sighting, Subject, Tick, thread::Thread};
use crate::{clock, kernel::Tasks, target::Target};

/// A library's own threads are most of those that keep waking. What is read of one stands for
/// this many of its turns.
const TURNS_PER_HELPER_READING: u32 = 4;
/// The threads of a process that has more than this take turns.
const CROWD_OF_THREADS: usize = 128;
const THREADS_PER_TICK: usize = 32;
/// A thread in a crowd is busy if it has left a CPU once in this many ticks.
const TICKS_PER_BUSY_SWITCH: u32 = 2;
/// The others share one reading in this many ticks, in a full recording and in a brief one.
const TICKS_PER_DOZING_READING: u32 = 2;
const BRIEF_TICKS_PER_DOZING_READING: u32 = 10;

#[derive(Default)]
pub struct Sampled {
    pub subject: Subject,
    /// The kernel's task for its main thread, or zero.
    leader: u64,
    has_python: bool,
    has_torchscript: bool,
    ticks: u32,
    /// The tick at which all its threads were last listed.
    listed: u32,
    /// By tid.
    threads: HashMap<u32, Thread>,
    /// Those that are looked at between two listings.
    busy: Vec<u32>,
}

impl Sampled {
    /// `None` once the process is gone. The tick stands for `periods`, and `longest_turn` is in
    /// such ticks.
    pub(super) fn tick(
        &mut self,
        reader: &mut Reader,
        is_on: bool,
        periods: u32,
        longest_turn: u32,
    ) -> Option<Tick> {
        let target = self.subject.target.upgrade()?;
        let time_ns = clock::now_ns();
        // A thread may never wake, so a reading from before an interpreter was known is not kept.
        let known = {
            let image = target.image();
            (image.python.is_some(), image.torchscript.is_some())
        };
        let mut tids = Vec::new();
        if !is_on || known != (self.has_python, self.has_torchscript) {
            (self.has_python, self.has_torchscript) = known;
            tids.extend(self.threads.drain().map(|(tid, _)| tid));
            self.busy.clear();
        }
        self.ticks = self.ticks.wrapping_add(1);

        let is_crowd = self.threads.len() > CROWD_OF_THREADS;
        let turn = match self.subject.focus {
            Some(_) if !self.threads.is_empty() => longest_turn,
            None if is_crowd => {
                longest_turn.min(self.threads.len().div_ceil(THREADS_PER_TICK) as u32)
            }
            _ => 1,
        };
        let since_listed = self.ticks.wrapping_sub(self.listed);
        if is_on && since_listed >= turn {
            let states = self.list(&reader.tasks, &target)?;
            tids.extend(self.take_listing(&states, target.pid, time_ns));
            tids.extend(states.iter().map(|it| it.tid));
        } else {
            tids.extend(&self.busy);
            self.look_at_the_busy(&reader.tasks);
        }

        let mut dozing = Vec::new();
        for &tid in &tids {
            let is_in_focus = self.is_in_focus(tid);
            let Some(thread) = self.threads.get_mut(&tid) else { continue };
            let age = self.ticks.wrapping_sub(thread.updated);
            let its_turn = if is_in_focus { 1 } else { turn };
            if thread.is_helper && age < TURNS_PER_HELPER_READING * its_turn {
                continue;
            }
            if is_crowd && thread.is_dozing(time_ns) && !self.busy.contains(&tid) {
                dozing.push((Reverse(age), tid));
            } else {
                thread.update(reader, &target, self.ticks);
            }
        }
        dozing.sort_unstable();
        let ticks_each = match self.subject.focus {
            Some(_) => BRIEF_TICKS_PER_DOZING_READING,
            None => TICKS_PER_DOZING_READING,
        };
        for (_, tid) in dozing.iter().take(since_listed.min(turn).div_ceil(ticks_each) as usize) {
            let thread = self.threads.get_mut(tid);
            thread.into_iter().for_each(|it| it.update(reader, &target, self.ticks));
        }

        let sightings = tids.into_iter().map(|tid| self.sighting(tid)).collect();
        let (pid, process) = (target.pid, self.subject.id);
        Some(Tick { pid, process, time_ns, periods, read_ns: clock::now_ns(), sightings })
    }

    fn is_in_focus(&self, tid: u32) -> bool {
        self.subject.focus.as_ref().is_none_or(|focus| focus.has(tid))
    }

    fn sighting(&self, tid: u32) -> Sighting {
        let thread = self.threads.get(&tid);
        Sighting {
            tid,
            wait: thread.and_then(|it| Some(it.wait.as_ref()?.wait.clone())),
            is_current: thread.is_some_and(Thread::is_as_read),
            is_in_focus: self.is_in_focus(tid),
        }
    }

    /// Returns the threads that are gone.
    fn take_listing(&mut self, states: &[TaskState], pid: u32, time_ns: u64) -> Vec<u32> {
        let now = self.ticks;
        let ticks = now.wrapping_sub(mem::replace(&mut self.listed, now));
        self.busy.clear();
        for &state in states {
            let thread = self.threads.entry(state.tid).or_default();
            let before = mem::replace(&mut thread.listed_switches, state.switches);
            let switches =
                if thread.state.task == 0 { 0 } else { state.switches.wrapping_sub(before) };
            if switches > 0 {
                thread.switched_ns = time_ns;
            }
            let is_busy = match &self.subject.focus {
                Some(focus) => focus.has(state.tid),
                None => {
                    state.tid == pid || switches >= ticks.div_ceil(TICKS_PER_BUSY_SWITCH).into()
                }
            };
            // The main thread is listed first.
            self.busy.extend((is_busy && self.busy.len() < THREADS_PER_TICK).then_some(state.tid));
            (thread.state, thread.listed) = (state, now);
        }
        self.threads.extract_if(|_, thread| thread.listed != now).map(|(tid, _)| tid).collect()
    }

    fn look_at_the_busy(&mut self, tasks: &Tasks) {
        self.busy.retain(|&tid| {
            let Some(thread) = self.threads.get_mut(&tid) else { return false };
            let found = tasks.inspect(thread.state.task).filter(|it| it.state.tid == tid);
            match found {
                Some(inspection) => thread.state = inspection.state,
                None => drop(self.threads.remove(&tid)),
            }
            found.is_some()
        });
    }

    fn list(&mut self, tasks: &Tasks, target: &Target) -> Option<Vec<TaskState>> {
        let threads: Vec<_> =
            if self.leader == 0 { Vec::new() } else { tasks.threads(self.leader).collect() };
        // When another thread calls exec, its task becomes the main one.
        if threads.first().is_some_and(|leader| leader.tid == target.pid) {
            return Some(threads);
        }
        let leader = tasks.processes().find(|process| process.tid == target.pid);
        self.leader = leader.map_or(0, |leader| leader.task);
        target
            .is_alive()
            .then(|| leader.into_iter().flat_map(|leader| tasks.threads(leader.task)).collect())
    }
}
