//! Looking at threads from outside, through programs that the daemon runs itself.
//!
//! `/proc` gives a blocked thread's stack pointer and little else. Unwinding needs all its
//! registers, and finding its Python frames needs its thread pointer.

use std::os::fd::AsFd as _;

use anyhow::{Context as _, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData},
    programs::{ProgramFd, RawTracePoint},
};
use bytemuck::cast;
use systrace_common::stack::{Inspection, TaskList, TaskState};

use super::sys;

/// These bound a walk along a list that changes meanwhile.
const MAX_THREADS: usize = 16 << 10;
const MAX_PROCESSES: usize = 256 << 10;

pub struct Tasks {
    list_processes: ProgramFd,
    list_threads: ProgramFd,
    inspect: ProgramFd,
    listed: Array<MapData, [u8; size_of::<TaskList>()]>,
    inspected: Array<MapData, [u8; size_of::<Inspection>()]>,
}

impl Tasks {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let mut load = |name| anyhow::Ok(loaded!(ebpf, name, RawTracePoint).fd()?.try_clone()?);
        let tasks = Self {
            list_processes: load("list_processes")?,
            list_threads: load("list_threads")?,
            inspect: load("inspect")?,
            listed: super::take_map(ebpf, "TASKS")?.try_into()?,
            inspected: super::take_map(ebpf, "INSPECTED")?.try_into()?,
        };
        sys::run(tasks.inspect.as_fd(), 0).context("running a program")?;
        Ok(tasks)
    }

    /// The host's processes, starting with this one and those that are younger.
    pub fn processes(&self) -> impl Iterator<Item = TaskState> {
        let mut first = None;
        self.walk(&self.list_processes, 0)
            .take(MAX_PROCESSES)
            .take_while(move |state| first.replace(first.unwrap_or(state.task)) != Some(state.task))
    }

    /// The threads of the process whose main thread is `leader`, starting with the leader.
    pub fn threads(&self, leader: u64) -> impl Iterator<Item = TaskState> {
        self.walk(&self.list_threads, leader).take(MAX_THREADS)
    }

    pub fn inspect(&self, task: u64) -> Option<Inspection> {
        sys::run(self.inspect.as_fd(), task).ok()?;
        self.inspected.get(&0, 0).ok().map(cast)
    }

    fn walk(&self, program: &ProgramFd, first: u64) -> impl Iterator<Item = TaskState> {
        let mut next = Some(first);
        let lists = std::iter::from_fn(move || {
            sys::run(program.as_fd(), next?).ok()?;
            let list: TaskList = cast(self.listed.get(&0, 0).ok()?);
            next = Some(list.next).filter(|&task| task != 0);
            Some(list.tasks)
        });
        lists.flatten().take_while(|state| state.task != 0)
    }
}
