//! Handing what collectors give out to the ledger and the writer.

use std::ops::Range;

use systrace_recording::{
    Event, Printable, Role, SEQUENCE_NUMBERS, arg,
    proto::{Loss, Thread, collector_status::State, process::Part},
};

use super::{Shared, Traced};
use crate::{
    catalog::Pattern,
    collectors::{ACTIVITY, COLLECTIVES, Output},
    detail,
    messages::{Activity, Membership, status},
};

const ESTIMATED_SEQUENCE: &str = "they are estimates, from step, order, operation and size, as \
    communicators were made unseen or events were lost";

const BRIDGED: &str = "what devices did from some point on";
const COUNTED: &str = "devices' hardware counters";
const RESUMED: &str = "the bridge did not record for a while";

impl Traced {
    pub(super) fn record_outputs(&mut self, shared: &mut Shared) {
        for output in self.outputs.drain(..) {
            if let Output::Event(event) | Output::Stacked(event, _) = &output {
                let is_larger =
                    |new: &Membership| Some(new.size) > self.membership.map(|it| it.size);
                self.membership = membership(event).filter(is_larger).or(self.membership);
            }
            let is_omitted = |event| self.focus.is_some() && detail::is_minor(event);
            match output {
                Output::Event(ref span) if is_omitted(span) => self.ledger.ended(span),
                Output::Began { role, tid, .. } => {
                    self.activity = self.activity.max(match role {
                        Role::Optimizer | Role::GradientReset => Activity::Steps,
                        Role::Collective => Activity::Communicates,
                        _ => Activity::None,
                    });
                    self.ranges.count(role);
                    self.ledger.began(role, tid);
                }
                Output::Event(event) => {
                    self.ledger.ended(&event);
                    shared.batch.events.push(event);
                }
                Output::Stacked(event, stack) => {
                    if event.role() == Some(Role::Forward) {
                        self.model.count_call(&event.name);
                    }
                    self.ledger.ended(&event);
                    shared.stack_queue.event(event, stack, &mut shared.batch);
                }
                Output::RecordOnly(event, Some(stack)) => {
                    shared.stack_queue.event(event, stack, &mut shared.batch)
                }
                Output::RecordOnly(event, None) => shared.batch.events.push(event),
                Output::LookedUp(event, lookup) => {
                    let Some(target) = &self.target else { continue };
                    let args = shared.stacks.ask(target, lookup);
                    shared.stack_queue.event(event, args, &mut shared.batch)
                }
                Output::OnDevice(work) => {
                    self.ledger.ran_on_device(&work);
                    shared.batch.events.push(work);
                }
                Output::Launch(mut launch) => {
                    let outer = |target| self.thread_ids.outer(target, launch.tid);
                    launch.tid = self.target.as_deref().and_then(outer).unwrap_or(0);
                    shared.batch.events.push(launch);
                }
                Output::BridgeFault { collector, reason } => {
                    let subject = if collector == ACTIVITY { BRIDGED } else { COUNTED };
                    let outcome = if reason.is_empty() {
                        (State::Attached, RESUMED.into())
                    } else {
                        log::warn!(
                            "the bridge in process {} does not record for `{collector}`: {}",
                            self.process.pid,
                            Printable(&reason)
                        );
                        (State::Broken, reason)
                    };
                    shared.batch.facts.statuses.push(status(
                        self.process.id,
                        collector,
                        subject,
                        outcome,
                    ));
                }
                Output::LedgerOnly(span) => self.ledger.ended(&span),
                Output::RankTotal { name, amount, time_ns }
                    if self.process.part() == Part::Worker =>
                {
                    shared.totals.push((self.process.lead, name, amount, time_ns));
                }
                Output::Total { name, amount, time_ns }
                | Output::RankTotal { name, amount, time_ns } => {
                    self.ledger.add(name, amount, time_ns);
                }
                Output::File(total) => shared.batch.facts.files.push(total),
                Output::Fault(fault) => shared.batch.facts.faults.push(fault),
                Output::Stepped { tid, time_ns } => {
                    self.activity = Activity::Steps;
                    self.ledger.step_call_ended(tid, time_ns);
                }
                Output::ModelCalled(call) => {
                    if !self.ledger.has_trained() {
                        self.activity = self.activity.max(Activity::Infers);
                    }
                    self.ledger.model_called(call);
                }
                Output::Missed { collector, cause, count, during } => {
                    let (process, collector, cause) =
                        (self.process.id, collector.into(), cause.into());
                    let Range { start: start_ns, end: end_ns } = during;
                    shared.stack_queue.loss(Loss {
                        process,
                        collector,
                        cause,
                        count,
                        start_ns,
                        end_ns,
                    });
                }
                Output::EstimatesSequence => {
                    let outcome = (State::Attached, ESTIMATED_SEQUENCE.into());
                    let status = status(self.process.id, COLLECTIVES, SEQUENCE_NUMBERS, outcome);
                    shared.batch.facts.statuses.push(status);
                }
                Output::Displaced { tid, ns } if tid == self.stepping_tid => {
                    *shared.metering.displaced_ns.entry(self.process.id).or_default() += ns
                }
                Output::Displaced { .. } => {}
                Output::Ran(on_cpu) => self.ledger.ran(on_cpu),
                Output::ThreadNamed { tid, name } => {
                    if Pattern::any(&shared.catalog.backward_threads, name.as_bytes()) {
                        self.ledger.add_helper(tid);
                    }
                    shared.batch.facts.threads.push(Thread {
                        process: self.process.id,
                        tid,
                        name: name.to_string(),
                    });
                }
            }
        }
    }
}

/// `None` unless the event is a collective that gives a possible rank and size.
fn membership(event: &Event) -> Option<Membership> {
    (event.role() == Some(Role::Collective)).then_some(())?;
    let number = |name| u32::try_from(event.number(name)?).ok();
    let (size, rank) = (number(arg::GROUP_SIZE)?, number(arg::GROUP_RANK)?);
    (rank < size && size > 1).then_some(Membership { size, rank })
}
