//! Spans in, rows out.

#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use systrace_recording::{
    Column, End, Event, Role,
    ledger::{COLUMNS, InFlight, Ledger, OnCpu},
    proto::LedgerRow,
};

const MAIN: u32 = 1;
const AUTOGRAD: u32 = 2;
const SECOND: u64 = 1_000_000_000;

fn open(role: Role, tid: u32, start_ns: u64) -> Event {
    Event::open_span(1, tid, start_ns, "".into(), role)
}

fn span(ledger: &mut Ledger, role: Role, tid: u32, start_ns: u64, end_ns: u64) {
    ledger.began(role, tid);
    ledger.ended(&open(role, tid, start_ns).ended(End::Returned, Some(end_ns)));
}

/// Ends a step at `time_ns`, with spans that take no time.
fn boundary(ledger: &mut Ledger, time_ns: u64) {
    span(ledger, Role::Optimizer, MAIN, time_ns, time_ns);
    span(ledger, Role::Data, MAIN, time_ns, time_ns);
}

fn shares(row: &LedgerRow) -> Vec<(Column, u64)> {
    row.shares.iter().map(|share| (share.column(), share.ns)).collect()
}

#[test]
fn the_autograd_thread_counts_only_while_the_stepping_thread_sleeps_in_backward() {
    let mut ledger = Ledger::new(1, MAIN, 0);
    ledger.add_helper(AUTOGRAD);
    boundary(&mut ledger, 0);
    ledger.ran(OnCpu { tid: MAIN, start_ns: 0, end_ns: 10 });
    ledger.ran(OnCpu { tid: AUTOGRAD, start_ns: 0, end_ns: 100 });
    span(&mut ledger, Role::PeerWait, AUTOGRAD, 40, 60);
    span(&mut ledger, Role::Backward, MAIN, 5, 70);
    span(&mut ledger, Role::OffCpu, MAIN, 10, 100);
    boundary(&mut ledger, 100);
    let rows = ledger.advance(100, &InFlight::default());
    assert_eq!(
        shares(&rows[0]),
        [(Column::PeerWait, 20), (Column::Running, 50), (Column::Unexplained, 30)]
    );
}

#[test]
fn a_process_without_steps_gets_a_row_per_second_that_counts_what_is_in_flight() {
    let in_flight =
        InFlight { spans: vec![open(Role::PeerWait, MAIN, SECOND / 2)], on_cpu: Vec::new() };
    let rows = Ledger::new(1, MAIN, 0).advance(5 * SECOND / 2, &in_flight);
    let halves = vec![(Column::PeerWait, SECOND / 2), (Column::Unexplained, SECOND / 2)];
    assert_eq!(
        rows.iter().map(shares).collect::<Vec<_>>(),
        [halves, vec![(Column::PeerWait, SECOND)]]
    );
    assert!(rows.iter().all(|row| row.step.is_none()));
}

#[test]
fn a_loss_ends_a_step_as_partial_and_the_count_resumes_by_estimate() {
    let mut ledger = Ledger::new(1, MAIN, 0);
    [0, 100, 200].into_iter().for_each(|time_ns| boundary(&mut ledger, time_ns));
    let mut rows = ledger.interrupt(250, 650, &InFlight::default());
    [700, 800].into_iter().for_each(|time_ns| boundary(&mut ledger, time_ns));
    rows.extend(ledger.advance(800, &InFlight::default()));
    let seen: Vec<_> = rows
        .iter()
        .map(|row| (row.step.unwrap(), row.start_ns, row.partial, row.after_loss))
        .collect();
    assert_eq!(
        seen,
        [
            (0, 0, false, false),
            (1, 100, false, false),
            (2, 200, true, false),
            (7, 700, false, true)
        ]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn each_nanosecond_goes_to_the_first_column_that_claims_it_whenever_the_daemon_looks(
        claims in prop::collection::vec((0..4_usize, 0..100_u64, 1..30_u64), 0..12),
        look_ns in 0..100_u64,
    ) {
        let kinds = [Column::Gc, Column::PeerWait, Column::RunQueue, Column::Io].map(|it| (it.role().unwrap(), it));
        let claims: Vec<_> = claims.into_iter().map(|(kind, start, length)| (kinds[kind], start..start + length)).collect();
        let mut ledger = Ledger::new(1, MAIN, 0);
        boundary(&mut ledger, 0);
        let (early, late): (Vec<_>, Vec<_>) = claims.iter().partition(|(_, time)| time.end <= look_ns);
        early.iter().for_each(|((role, _), time)| span(&mut ledger, *role, MAIN, time.start, time.end));
        let begun = late.iter().filter(|(_, time)| time.start <= look_ns);
        let spans = begun.map(|((role, _), time)| open(*role, MAIN, time.start)).collect();
        ledger.advance(look_ns, &InFlight { spans, on_cpu: Vec::new() });
        late.iter().for_each(|((role, _), time)| span(&mut ledger, *role, MAIN, time.start, time.end));
        boundary(&mut ledger, 100);

        let owner = |time_ns| {
            let claimed = |column: &Column| claims.iter().any(|((_, own), time)| own == column && time.contains(&time_ns));
            COLUMNS.into_iter().find(claimed).unwrap_or(Column::Unexplained)
        };
        let total = |column| (column, (0..100).filter(|&time_ns| owner(time_ns) == column).count() as u64);
        let expected: Vec<_> = COLUMNS.into_iter().map(total).filter(|&(_, ns)| ns > 0).collect();
        prop_assert_eq!(shares(&ledger.advance(100, &InFlight::default())[0]), expected);
    }
}
