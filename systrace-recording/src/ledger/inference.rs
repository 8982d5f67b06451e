//! The rows of a process that runs a model and trains nothing, such as a server or a rollout worker.
//!
//! A row ends with a call of the model. It begins where the last one ended, or else where the process
//! last woke up, since a wait for a request is no part of serving it.

use std::{mem, ops::Range};

use super::{InFlight, Ledger};
use crate::{Column, Role, proto::LedgerRow};

/// A shorter wait of no known cause does not make a process idle.
const MIN_IDLE_NS: u64 = 500_000;
/// What a process does for longer than this between two calls is no part of the second.
const MAX_PREPARATION_NS: u64 = 5_000_000_000;
/// A call that takes longer is accounted for as it goes on, which bounds what the ledger holds.
const MAX_HELD_NS: u64 = 30_000_000_000;

#[derive(Debug, Default)]
pub(super) struct Inference {
    /// Those that are in no row yet.
    calls: Vec<ModelCall>,
    next_number: u64,
}

/// An outermost call of a model, or of the function with which an engine runs a batch.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct ModelCall {
    pub tid: u32,
    pub times: Range<u64>,
    /// Nothing before it is part of its iteration, as its engine spins while it is idle.
    pub begins_its_row: bool,
}

impl Ledger {
    /// Notes a call, which ends a row unless the process has been seen to train.
    pub fn model_called(&mut self, call: ModelCall) {
        if !self.has_trained {
            self.inference.get_or_insert_default().calls.push(call);
        }
    }

    /// Whether its calls of a model are no steps.
    pub fn has_trained(&self) -> bool {
        self.has_trained
    }

    /// Goes back to the rows of a process that has not stepped yet. Readers then drop the others.
    pub fn end_inference(&mut self) {
        (self.has_trained, self.inference) = (true, None);
    }

    pub(super) fn account_for_inference(
        &mut self,
        until_ns: u64,
        in_flight: &InFlight,
    ) -> Vec<LedgerRow> {
        let Some(Inference { calls, mut next_number }) = self.inference.as_mut().map(mem::take)
        else {
            return Vec::new();
        };
        let (mut rows, mut timeline) = (Vec::new(), self.timeline(self.row.tid, in_flight));
        for ModelCall { tid, times, begins_its_row } in calls {
            if mem::replace(&mut self.row.tid, tid) != tid {
                timeline = self.timeline(tid, in_flight);
            }
            // The first call may have begun in a row that has been given out.
            let is_first = next_number == 0;
            let woken_ns = last_waking(&timeline, self.row.end_ns..times.start);
            let start_ns = if begins_its_row || is_first { Some(times.start) } else { woken_ns };
            if let Some(start_ns) = start_ns.filter(|&ns| ns >= self.row.end_ns) {
                self.skip_to(start_ns);
            } else if is_first {
                self.skip_to(times.end);
            }
            self.account_until(times.end, &timeline);
            if self.row.end_ns > self.row.start_ns {
                rows.push(LedgerRow {
                    step: Some(next_number),
                    inference: true,
                    ..self.cut(false)
                });
                next_number += 1;
            }
        }
        let open = in_flight.spans.iter().filter(|span| span.role() == Some(Role::Forward));
        match open.map(|span| span.start_ns).min() {
            Some(start_ns) if start_ns.saturating_add(MAX_HELD_NS) < until_ns => {
                self.skip_to(start_ns);
                self.account_until(until_ns, &timeline);
            }
            Some(_) => {}
            None => self.skip_to(until_ns.saturating_sub(MAX_PREPARATION_NS)),
        }
        self.intervals.retain(|interval| interval.end_ns > self.row.end_ns);
        self.inference = Some(Inference { calls: Vec::new(), next_number });
        rows
    }

    /// Leaves out all before `time_ns` that is not accounted for.
    fn skip_to(&mut self, time_ns: u64) {
        if time_ns > self.row.end_ns {
            self.account_until(time_ns, &[]);
            self.cut(false);
        }
    }
}

/// The end of the last wait in `times` that no column explains.
fn last_waking(timeline: &[(u64, Column)], times: Range<u64>) -> Option<u64> {
    let (mut end_ns, mut waking_ns) = (times.end, None);
    let earlier = &timeline[..timeline.partition_point(|(ns, _)| *ns < times.end)];
    for &(start_ns, column) in earlier.iter().rev().chain(&[(0, Column::Unexplained)]) {
        let start_ns = start_ns.max(times.start);
        if column == Column::Unexplained {
            let waking_ns = *waking_ns.get_or_insert(end_ns);
            if waking_ns.saturating_sub(start_ns) >= MIN_IDLE_NS {
                return Some(waking_ns);
            }
        } else if start_ns < end_ns {
            waking_ns = None;
        }
        if start_ns == times.start {
            break;
        }
        end_ns = start_ns;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::OnCpu;

    const MS: u64 = 1_000_000;

    /// Each letter takes a millisecond: `m` in the model, `w` at other work, and `.` asleep. Returns
    /// the length of each row.
    fn lengths_ms(script: &str, begins_its_row: bool) -> Vec<u64> {
        let (mut ledger, mut start_ns) = (Ledger::new(1, 7, 0), 0);
        for run in script.as_bytes().chunk_by(|one, next| one == next) {
            let end_ns = start_ns + run.len() as u64 * MS;
            if run[0] != b'.' {
                ledger.ran(OnCpu { tid: 7, start_ns, end_ns });
            }
            if run[0] == b'm' {
                ledger.model_called(ModelCall { tid: 7, times: start_ns..end_ns, begins_its_row });
            }
            start_ns = end_ns;
        }
        let rows = ledger.interrupt(start_ns, start_ns, &InFlight::default());
        assert!(
            rows.iter()
                .all(|row| row.inference && row.ns(Column::Running) == row.end_ns - row.start_ns)
        );
        rows.iter().map(|row| (row.end_ns - row.start_ns) / MS).collect()
    }

    #[test]
    fn an_iteration_has_the_work_before_its_call_and_not_the_wait_for_a_request() {
        assert_eq!(lengths_ms("wmmwwmmmw.....wmmw...", false), [2, 5, 3]);
        assert_eq!(lengths_ms("wmmwwmmmw.....wmmw...", true), [2, 3, 2]);
    }
}
