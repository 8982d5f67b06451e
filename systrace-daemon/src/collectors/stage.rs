//! The stage of training in which memory is allocated or freed.

use foldhash::HashMap;
use systrace_recording::{Event, Kind, Role, arg};

use super::Output;

#[derive(Default)]
pub struct Stages {
    /// With their threads, the outermost first.
    open: Vec<(u32, Role)>,
    /// By thread.
    last_ended: HashMap<u32, Role>,
    marks_data: bool,
    marks_forward: bool,
}

fn name(role: Role) -> Option<&'static str> {
    match role {
        Role::Data => Some("data"),
        Role::Forward => Some("forward"),
        Role::Backward => Some("backward"),
        Role::Optimizer => Some("optimizer"),
        _ => None,
    }
}

impl Stages {
    /// Follows the stages in `outputs`, and labels the events of memory among them.
    pub fn label(&mut self, outputs: &mut [Output]) {
        for output in outputs {
            match output {
                &mut Output::Began { role, tid, .. } if name(role).is_some() => {
                    self.marks_data |= role == Role::Data;
                    self.marks_forward |= role == Role::Forward;
                    self.open.push((tid, role));
                }
                Output::Event(event) | Output::Stacked(event, _) => match event.kind {
                    Kind::Span { role, .. } => self.ended(event.tid, role),
                    Kind::Alloc(_) | Kind::Free(_) | Kind::Instant { size: Some(_) } => {
                        self.add(event)
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }

    pub fn thread_exited(&mut self, tid: u32) {
        self.last_ended.remove(&tid);
    }

    pub fn forget(&mut self) {
        *self = Self::default();
    }

    fn ended(&mut self, tid: u32, role: Role) {
        if let Some(index) = self.open.iter().rposition(|&open| open == (tid, role)) {
            self.open.remove(index);
            self.last_ended.insert(tid, role);
        }
    }

    fn add(&self, event: &mut Event) {
        let own = self.open.iter().rfind(|(tid, _)| *tid == event.tid);
        // On an accelerator, backward runs on threads of its own.
        let seen = own.or_else(|| self.open.iter().find(|(_, role)| *role == Role::Backward));
        let precedes_forward = if self.marks_data { Role::Data } else { Role::Optimizer };
        if let Some(stage) = seen.and_then(|&(_, role)| name(role)) {
            event.set(arg::STAGE, stage);
        } else if !self.marks_forward && self.last_ended.get(&event.tid) == Some(&precedes_forward)
        {
            event.set(arg::STAGE, "forward");
            event.set(arg::STAGE_ESTIMATED, true);
        }
    }
}
