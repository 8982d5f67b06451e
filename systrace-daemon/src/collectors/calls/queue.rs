//! Tying what torch_npu's `acl_thread` launches back to the call that asked for it.
//!
//! The queue between them exports nothing, so tasks are paired by their order, and are estimates.
//! They fall in line again at each collective, which is recognised by its name, and at each wait for the
//! device, before which the queue is emptied.
//!
//! An operator that torch_npu queues in another way shifts the pairs until then. Without the `api`
//! window nothing is paired, and a call on `acl_thread` belongs to the step in which it runs.

use std::{collections::VecDeque, sync::Arc};

use foldhash::{HashMap, HashSet};
use systrace_recording::arg;

use super::frame::Frame;
use crate::catalog::Action;

/// The queue's own capacity.
const MAX_TASKS: usize = 4096;
const OPERATOR: &str = "op";

#[derive(Clone)]
struct Task {
    name: Arc<str>,
    time_ns: u64,
}

#[derive(Default)]
pub struct Queue {
    tasks: VecDeque<Task>,
    /// The threads that hand tasks in. What those launch, they launch for themselves.
    producers: HashSet<u32>,
    /// By thread, the last task that it took.
    taken: HashMap<u32, Task>,
}

impl Task {
    fn is_collective(&self) -> bool {
        self.name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("hccl"))
    }
}

impl Queue {
    /// `outer` are the calls that the thread is in.
    pub fn begin(&mut self, action: &Action, frame: &mut Frame, outer: &[Frame]) {
        let span = &mut frame.span;
        if let Action::Enqueue = action {
            self.producers.insert(span.tid);
            self.tasks.drain(..(self.tasks.len() + 1).saturating_sub(MAX_TASKS));
            return self.tasks.push_back(Task { name: span.name.clone(), time_ns: span.start_ns });
        }
        if self.producers.is_empty() {
            return;
        }
        if self.producers.contains(&span.tid) {
            if frame.waits {
                (self.tasks, self.taken) = Default::default();
            }
            let Some(operator) = outer.iter().find(|outer| outer.enqueues) else { return };
            return span.set(OPERATOR, operator.span.name.clone());
        }
        let is_in_a_task = outer.iter().any(|outer| outer.span.arg(arg::QUEUED).is_some());
        let position = match action {
            Action::Collective(_) if !is_in_a_task => {
                self.tasks.iter().position(Task::is_collective)
            }
            Action::Launch { .. } | Action::Dequeue if !is_in_a_task => {
                self.tasks.front().filter(|task| !task.is_collective()).map(|_| 0)
            }
            Action::Launch { .. } | Action::Copy { .. } => None,
            _ => return,
        };
        let task = position.and_then(|position| self.tasks.drain(..=position).next_back());
        self.taken.extend(task.map(|task| (span.tid, task)));
        if let Some(task) = self.taken.get(&span.tid) {
            // A copy is no operator's, but was queued after the last one.
            if position.is_some() || is_in_a_task {
                span.set(OPERATOR, task.name.clone());
            }
            span.set(arg::QUEUED, span.start_ns.saturating_sub(task.time_ns));
            span.set("step_estimated", true);
        }
    }

    pub fn thread_exited(&mut self, tid: u32) {
        self.producers.remove(&tid);
        self.taken.remove(&tid);
    }
}
