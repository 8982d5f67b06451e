//! Made-up kernel events in, batches out; and batches in, a recording out.

use std::sync::{Arc, mpsc};

use bytemuck::{Pod, Zeroable as _};
use systrace_common::{
    event::{Exit, Fork, Header, Kind, SwitchIn, SwitchOut},
    process::{Followed, SCHED_COUNTER},
};
use systrace_control::Overview;
use systrace_recording::{
    End, Event, Role, Writer,
    proto::{self, Change, Facts, Level, Process, change::Mode, process::Part},
};
use tokio::sync::watch;

use super::*;
use crate::{
    collectors::{
        SCHED, Setup, load_catalog,
        testing::{event, header},
    },
    live::{Analysis, LiveAnalysis},
    messages::Identity,
    stacks::Stacks,
};

/// No process has a pid this high.
const PID: u32 = 1 << 23;
const SECOND: u64 = 1_000_000_000;

fn processes() -> Processes {
    let setup = Setup {
        process: 0,
        pid: 0,
        with_sched: true,
        with_incidents: true,
        sample_period_ns: SECOND,
    };
    let shared = Shared::new(
        load_catalog(&[]).unwrap().into(),
        setup,
        Stacks::start(Arc::default()).unwrap(),
        Default::default(),
    );
    Processes::new(mpsc::channel().0, None, Default::default(), Default::default(), shared)
}

fn at(kind: Kind, pid: u32, second: u64) -> Header {
    Header { pid, ..header(kind, pid, second * SECOND) }
}

fn fork(pid: u32, parent: u32, second: u64) -> Fork {
    Fork {
        header: at(Kind::FORK, pid, second),
        start_ns: second * SECOND,
        parent,
        ..Fork::zeroed()
    }
}

fn block(second: u64) -> SwitchOut {
    SwitchOut { header: at(Kind::BLOCKED, PID, second), ..SwitchOut::zeroed() }
}

fn play(processes: &mut Processes, layout: impl Pod) {
    processes.handle(&event(&layout), |_| None);
}

fn take_batch(processes: &mut Processes) -> Batch {
    let Shared { stack_queue, batch, .. } = &mut processes.shared;
    stack_queue.release(true, batch);
    mem::take(batch)
}

fn sleeps(batch: &Batch) -> Vec<(u64, End)> {
    let sleep = |event: &Event| match event.kind {
        systrace_recording::Kind::Span { role: Role::OffCpu, end, .. } => {
            Some((event.start_ns / SECOND, end))
        }
        _ => None,
    };
    batch.events.iter().filter_map(sleep).collect()
}

#[test]
fn an_exit_ends_what_is_in_flight_and_keeps_its_signal() {
    let mut processes = processes();
    play(&mut processes, fork(PID, 0, 1));
    play(&mut processes, block(2));
    play(
        &mut processes,
        Exit { header: at(Kind::PROCESS_EXIT, PID, 3), status: 9, is_oom_kill: 1 },
    );
    let batch = take_batch(&mut processes);
    assert_eq!(sleeps(&batch), [(2, End::Exited)]);
    let last = batch.facts.processes.last().unwrap();
    let killed = proto::Exit { status: None, signal: Some(9), oom_killed: true };
    assert_eq!((last.exit_ns, last.exit), (Some(3 * SECOND), Some(killed)));
}

#[test]
fn a_reused_pid_is_another_process_and_a_ranks_child_is_its_worker() {
    let mut processes = processes();
    play(&mut processes, fork(PID, 0, 1));
    let identity = Identity { part: Part::Rank, lead: 1, rank: None };
    processes.apply(TrackerUpdate::Identity { id: 1, name: "train.py".into(), identity });
    play(&mut processes, fork(PID + 1, PID, 2));
    play(&mut processes, fork(PID + 1, PID, 3));
    let described = |it: &Process| (it.id, it.part(), it.lead, it.exit_ns.is_some());
    let children =
        Vec::from_iter(take_batch(&mut processes).facts.processes[2..].iter().map(described));
    assert_eq!(
        children,
        [(2, Part::Worker, 1, false), (3, Part::Worker, 1, false), (2, Part::Worker, 1, true)]
    );
}

#[test]
fn a_process_whose_fork_and_exit_were_dropped_is_known_from_the_table() {
    let (mut processes, mut forgotten) = (processes(), Vec::new());
    let entry = Followed { start_ns: SECOND, ..Followed::zeroed() };
    processes.handle(&event(&block(2)), |_| Some(entry));
    let exited = vec![(PID, Followed { exited: 1, ..entry })];
    processes.reconcile(exited, 3 * SECOND, |pid, _| forgotten.push(pid));
    assert_eq!(sleeps(&take_batch(&mut processes)), [(2, End::Exited)]);
    assert_eq!((forgotten, processes.len()), (vec![PID], 0));
}

#[test]
fn dropped_events_end_open_spans_as_lost_and_are_counted_once() {
    let mut processes = processes();
    play(&mut processes, fork(PID, 0, 1));
    play(&mut processes, block(2));
    let header = Header { drops: 7, ..at(Kind::SCHEDULED, PID, 5) };
    play(&mut processes, SwitchIn { header, ..SwitchIn::zeroed() });
    let mut entry = Followed { start_ns: SECOND, drops: 7, ..Followed::zeroed() };
    entry.lost[usize::from(SCHED_COUNTER)] = 4;
    for second in [6, 7] {
        processes.reconcile(vec![(PID, entry)], second * SECOND, |_, _| {});
    }
    let batch = take_batch(&mut processes);
    assert_eq!(sleeps(&batch), [(2, End::Lost)]);
    let [loss] = &batch.facts.losses[..] else { panic!("{:?}", batch.facts.losses) };
    assert_eq!(
        (&*loss.collector, loss.count, loss.start_ns..loss.end_ns),
        (SCHED, 4, 2 * SECOND..5 * SECOND)
    );
}

#[test]
fn a_collector_that_is_turned_off_leaves_no_span_open() {
    let mut processes = processes();
    play(&mut processes, fork(PID, 0, 1));
    play(&mut processes, block(2));
    assert_eq!(processes.gather(|traced, shared| traced.advance(3 * SECOND, shared)).len(), 1);
    processes.switch(Change {
        collector: SCHED.into(),
        mode: Mode::Off.into(),
        ..Change::default()
    });
    play(&mut processes, block(4));
    assert_eq!(processes.gather(|traced, shared| traced.advance(5 * SECOND, shared)), []);
    assert_eq!(sleeps(&take_batch(&mut processes)), [(2, End::Lost)]);
}

/// An analysis that gives back a level for each batch, and runs `rule` to judge.
struct Stub<F>(F);

impl<F: FnMut() + Send + 'static> Analysis for Stub<F> {
    fn see(&mut self, batch: &Batch, _: bool) -> Facts {
        let level =
            Level { process: 1, time_ns: batch.time_ns, pool: "pool".into(), ..Level::default() };
        Facts { levels: vec![level], ..Facts::default() }
    }

    fn judge(&mut self, _: u64, _: bool) -> (Overview, bool) {
        (self.0)();
        (Overview::default(), false)
    }
}

/// Records `batches` full batches beside an analysis. Returns the number of events and levels in
/// the recording, and whether there was a live verdict at the end.
fn record(batches: u64, rule: impl FnMut() + Send + 'static) -> (usize, usize, bool) {
    let output = tempfile::tempdir().unwrap();
    let writer =
        Writer::create(output.path(), "job", proto::Header::default(), 1 << 20, None).unwrap();
    let (capacity, overview) =
        (writer.batch_capacity(), watch::Sender::new(Some(Overview::default())));
    let thread =
        WriterThread::start(writer, LiveAnalysis::start(Stub(rule), overview.clone()).unwrap())
            .unwrap();
    let mut batch = Batch::default();
    batch.facts.processes.push(Process { id: 1, pid: 1, lead: 1, ..Process::default() });
    let mark = Event::new(1, 1, 1, "mark".into(), systrace_recording::Kind::Instant { size: None });
    for second in 1..=batches {
        (batch.time_ns, batch.events) = (second * SECOND, vec![mark.clone(); capacity]);
        thread.submit(&mut batch);
    }
    let folder = thread.finish(Batch { time_ns: (batches + 1) * SECOND, ..batch }).unwrap();

    let recording = systrace_recording::Recording::open(&[folder]).unwrap();
    let (job, mut events) = (&recording.nodes[0], 0);
    job.each_event(1, 0..u64::MAX, |_| events += 1);
    assert!(job.finished && events % capacity == 0);
    (events / capacity, job.levels_of(1).flatten().count(), overview.borrow().is_some())
}

#[test]
fn what_the_analysis_gives_back_is_recorded_to_the_last_batch() {
    assert_eq!(record(3, || {}), (3, 4, true));
}

#[test]
fn a_rule_that_panics_costs_no_event_and_leaves_no_stale_verdict() {
    assert_eq!(record(3, || panic!("a faulty rule")), (3, 4, false));
}

#[test]
fn a_rule_that_never_returns_costs_no_event() {
    let (_release, released) = mpsc::channel::<()>();
    assert_eq!(record(100, move || _ = released.recv()).0, 100);
}
