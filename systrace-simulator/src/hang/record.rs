//! Writing what the daemons would have seen of a job that hangs.

use std::{collections::BTreeMap, io, path::Path, sync::Arc};

use systrace_recording::{
    Column, End, Event, Inside, Role, Sample, Stack, arg,
    flight_recorder::{self, Entry},
    proto::{LedgerRow, Share},
};

use super::{Attach, Call, Hang, Host, Rest};
use crate::{
    Job,
    layout::Axis,
    program,
    record::{
        RANKS_PER_NODE, Recorder, SAMPLE_PERIOD_NS, START_NS, UNIX_START_NS, pid, process_id, stack,
    },
};

const STEP_NS: u64 = 100_000_000;
const SECOND: u64 = 1_000_000_000;
const STALL_NS: u64 = 15 * SECOND;
/// A daemon that attaches to a hung job comes this long after.
const LATENESS_NS: u64 = 90 * SECOND;

pub fn write(job: &Job, hang: &Hang, rests: &[Rest], output: &Path) -> io::Result<()> {
    let mut recorder = Recorder::create(job, output)?;
    let is_late = hang.attach == Attach::WhenHung;
    let end_ns = START_NS + STALL_NS + if is_late { 0 } else { u64::from(job.steps) * STEP_NS };
    let mut in_flight = vec![Vec::new(); recorder.writers.len()];
    let mut stacks = BTreeMap::<u32, Stack>::new();
    let mut at =
        |line| Some(stacks.entry(line).or_insert_with(|| stack("communicate", line)).clone());
    for (rank, rest) in (0..).zip(rests) {
        recorder.describe(rank, &program::of_stage(job, job.layout.place(Axis::Stages, rank)));
        let (node, process, tid) = ((rank / RANKS_PER_NODE) as usize, process_id(rank), pid(rank));
        let writer = &mut recorder.writers[node];
        if is_late {
            writer.facts().groups.clear();
        }
        let (mut groups, mut entries, mut time_ns) = (BTreeMap::new(), Vec::new(), START_NS);
        for (index, call) in rest.calls[..rest.issued].iter().enumerate() {
            let step_ns = START_NS + u64::from(call.step) * STEP_NS;
            time_ns = time_ns.max(step_ns) + STEP_NS / 256;
            if !is_late
                && rest.calls.get(index + 1).is_some_and(|next| next.step > call.step)
                && (index < rest.done || job.accelerator.is_some())
            {
                writer.facts().rows.push(row(rank, call, step_ns));
                time_ns = step_ns + STEP_NS - 1000;
            }
            let Some((group, members)) = call.group(job, rank) else { continue };
            let known = groups.len();
            let (local, members, count): &mut (_, Arc<[u32]>, u64) =
                groups.entry(group).or_insert_with(|| (known, members.collect(), 0));
            let (name, peer) = (
                format!("{}-{}", group.0.map_or(0, |kind| kind + 1), group.1),
                call.peer(job, rank),
            );
            *count += u64::from(peer.is_none());
            entries.push(Entry {
                group: format!("nccl:{name}").into(),
                members: members.clone(),
                operation: call.name.into(),
                seq: peer.is_none().then_some(*count),
                peer,
                count: Some(call.count),
                is_complete: index < rest.done,
                created_unix_ns: UNIX_START_NS + (time_ns - START_NS)
                    - if is_late { LATENESS_NS } else { 0 },
                ..Entry::default()
            });

            let mut span =
                Event::open_span(process, tid, time_ns, call.name.into(), Role::Collective)
                    .ended(End::Returned, Some(time_ns + 100));
            (span.stack, span.estimated) = (at(call.line), hang.attach != Attach::AtTheStart);
            span.set(
                arg::GROUP,
                &*if span.estimated { format!("{}{local}", arg::LOCAL_GROUP) } else { name },
            );
            span.set(arg::GROUP_SIZE, members.len() as u64);
            span.set(arg::COUNT, call.count);
            match peer {
                Some(peer) => span.set(arg::PEER, u64::from(peer)),
                None => span.set(arg::SEQ, *count),
            }
            if !is_late {
                writer.event(span);
            }
        }

        let since_ns = if is_late { START_NS } else { time_ns + 2000 };
        let line_of = |index: usize| rest.calls.get(index).map_or(1, |call| call.line);
        let (inside, role, line) = match rest.host {
            Host::Asleep => (None, None, 950),
            Host::InLaunch => (Some(Inside::Launch), None, line_of(rest.issued)),
            Host::InSync => (Some(Inside::DeviceWait), Some(Role::DeviceWait), 850),
            Host::InCollective => {
                (Some(Inside::PeerWait), Some(Role::PeerWait), line_of(rest.done))
            }
        };
        for second_ns in (since_ns..end_ns).step_by(SECOND as usize) {
            let count = SECOND.min(end_ns - second_ns) / SAMPLE_PERIOD_NS;
            let sample = Sample {
                is_blocked: rest.host != Host::InLaunch,
                period_ns: SAMPLE_PERIOD_NS,
                count: count.max(1),
            };
            let mut sample =
                Event { stack: at(line), ..Event::sample(process, tid, second_ns, sample) };
            inside.into_iter().for_each(|inside| sample.set(arg::INSIDE, inside.name()));
            writer.event(sample);
        }
        in_flight[node].extend(
            role.filter(|_| !is_late)
                .map(|role| Event::open_span(process, tid, since_ns, "wait".into(), role)),
        );
        if hang.has_flight_recorder {
            flight_recorder::snapshot(
                process,
                since_ns + SECOND,
                &flight_recorder::telling(&entries),
            )
            .into_iter()
            .for_each(|event| writer.event(event));
        }
    }
    recorder
        .writers
        .into_iter()
        .zip(in_flight)
        .try_for_each(|(writer, in_flight)| writer.finish(end_ns, in_flight))
}

/// The row of the step that `last` is the last call of.
fn row(rank: u32, last: &Call, start_ns: u64) -> LedgerRow {
    LedgerRow {
        process: process_id(rank),
        tid: pid(rank),
        start_ns,
        end_ns: start_ns + STEP_NS,
        step: Some(last.step.into()),
        shares: vec![Share { column: Column::Running.into(), ns: STEP_NS }],
        ..LedgerRow::default()
    }
}
