//! Writes and samples in, spans out.

use bytemuck::Zeroable as _;
use systrace_common::{
    event::{CountChange, Kind},
    watch::Reference,
};
use systrace_recording::{Role, Value};

use super::*;
use crate::python::Frames;

const CODE: u64 = 0xc0de;
const MS: u64 = 1_000_000;
const CALL: u64 = Reference::MAY_BE_CALL;
const RAN: u64 = CALL | Reference::HAS_RUN;
/// Native instructions.
const PUSH: u64 = 1;
const OTHER: u64 = 2;

/// Plays at 10 ms, 20 ms and so on. A frame at depth `n` has the address `100 n`.
struct Player {
    calls: PythonCalls,
    time_ns: u64,
    out: Vec<Output>,
}

fn frame(depth: u64, code: u64, instruction: u64) -> RawFrame {
    RawFrame { address: 100 * depth, code, instruction, fingerprint: 9, marker: 0 }
}

impl Player {
    fn new(minor: u8) -> Self {
        let function = Function {
            name: "m@f".into(),
            fingerprint: 9,
            role: Role::Python,
            is_watched: true,
            ends: Some(Ending::Step),
        };
        let mut player = Self { calls: PythonCalls::new(1, 10 * MS), time_ns: 0, out: Vec::new() };
        player.calls.define(
            Functions { minor, by_code: [(CODE, function)].into(), names_steps: true },
            &mut player.out,
        );
        player
    }

    /// A write by the frame at `depth`, which is at instruction `at`.
    fn write(&mut self, kind: Kind, writer: u64, depth: u64, at: u64, signs: u64) -> &mut Self {
        self.time_ns += 10 * MS;
        let current = frame(depth, if depth == 1 { 1 } else { CODE }, at);
        let reference = Reference { current, slot: 100 * (depth + 1), signs };
        let mut change = CountChange {
            resumed_ns: self.time_ns,
            code: CODE,
            writer,
            reference,
            ..CountChange::zeroed()
        };
        (change.header.kind, change.header.time_ns) = (kind, self.time_ns);
        self.calls.count_changed(&change, PendingStack::missed, &mut self.out);
        self
    }

    fn take(&mut self, writer: u64, depth: u64, signs: u64) -> &mut Self {
        self.write(Kind::CODE_TAKEN, writer, depth, 0, signs)
    }

    fn drop(&mut self, depth: u64, at: u64, signs: u64) -> &mut Self {
        self.write(Kind::CODE_DROPPED, OTHER, depth, at, signs)
    }

    fn sample(&mut self, frames: &[RawFrame]) -> &mut Self {
        self.time_ns += 10 * MS;
        let frames = Frames { frames: frames.into(), is_cut: false };
        self.calls.sample(0, self.time_ns, &frames, &PendingStack::missed(), &mut self.out);
        self
    }

    /// Call number, start and end in ms, how it ended, and `~` for an estimate.
    fn spans(&self) -> Vec<String> {
        let describe = |span: &Event| {
            let (Value::Integer(number), systrace_recording::Kind::Span { end_ns, end, .. }) =
                (&span.args[0].1, &span.kind)
            else {
                panic!()
            };
            let end_ms = end_ns.map_or("?".into(), |end_ns| (end_ns / MS).to_string());
            format!(
                "#{number} {}..{end_ms} {end:?}{}",
                span.start_ns / MS,
                if span.estimated { "~" } else { "" }
            )
        };
        self.out.iter().filter_map(Output::event).map(describe).collect()
    }
}

#[test]
fn a_recursion_is_numbered_by_its_starts_and_ends_one_step() {
    let mut player = Player::new(11);
    player.take(PUSH, 1, CALL).take(PUSH, 2, CALL).drop(2, 8, RAN).drop(1, 8, RAN);
    assert_eq!(player.spans(), ["#2 20..30 Returned", "#1 10..40 Returned"]);
    let steps: Vec<_> =
        player.out.iter().filter(|output| matches!(output, Output::Stepped { .. })).collect();
    assert_eq!(steps, [&Output::Stepped { tid: 0, time_ns: 40 * MS }]);
}

#[test]
fn a_reference_that_is_no_call_gives_no_span() {
    let mut player = Player::new(11);
    player
        .take(OTHER, 1, CALL)
        .drop(1, 0, 0)
        .take(OTHER, 1, CALL)
        .sample(&[frame(1, 1, 90)])
        .sample(&[frame(1, 1, 90)]);
    assert_eq!(player.calls.in_flight(false).count(), 0);
    player.take(PUSH, 1, CALL).drop(1, 0, RAN);
    assert_eq!(player.spans(), ["#1 60..70 Returned"]);
}

#[test]
fn an_exception_is_exact_only_where_the_frame_drops_its_reference() {
    let mut player = Player::new(12);
    player.take(PUSH, 1, CALL).take(OTHER, 1, RAN | Reference::RAISING).drop(
        1,
        6,
        RAN | Reference::RAISING,
    );
    assert_eq!(player.drop(1, 90, 0).spans(), ["#1 10..30 Unwound"]);

    let mut player = Player::new(11);
    player.take(PUSH, 1, CALL).drop(1, 0, RAN).take(PUSH, 1, CALL).drop(1, 90, 0);
    player.take(PUSH, 1, CALL).take(PUSH, 1, CALL).drop(1, 0, RAN);
    assert_eq!(player.spans()[1..], ["#2 30..40 Lost~", "#3 50..60 Lost~", "#4 60..70 Returned"]);
}

#[test]
fn a_frame_that_is_kept_is_not_taken_for_a_second_call() {
    let mut player = Player::new(12);
    player.take(PUSH, 1, CALL).take(OTHER, 1, RAN).drop(1, 6, RAN);
    assert_eq!(player.spans(), ["#1 10..30 Returned~"]);
}

#[test]
fn a_compiled_call_outlasts_its_guards_and_samples_that_lack_it() {
    let mut player = Player::new(12);
    player.take(PUSH, 1, CALL).take(OTHER, 1, CALL).drop(1, 0, CALL);
    player.sample(&[frame(3, 77, 0), frame(1, 1, 0)]).drop(1, 0, CALL);
    assert_eq!(player.spans(), ["#1 10..50 Returned"]);
}

#[test]
fn samples_estimate_a_call_and_tell_call_sites_apart() {
    let mut player = Player::new(11);
    let from = |at| [frame(2, CODE, 4), frame(1, 1, at)];
    player.sample(&from(0)).sample(&from(0)).sample(&from(90)).sample(&[frame(1, 1, 200)]);
    assert_eq!(player.spans(), ["#1 5..25 Returned~", "#2 25..35 Returned~"]);
}

#[test]
fn a_write_that_went_unseen_ends_what_is_in_flight() {
    let mut player = Player::new(11);
    player.take(PUSH, 1, CALL).sample(&[frame(2, CODE, 4), frame(1, 1, 0)]);
    player.write(Kind::CODE_JUMPED, OTHER, 1, 0, 0).drop(1, 0, RAN);
    assert_eq!(player.spans(), ["#1 10..? Lost"]);
}

#[test]
fn it_takes_two_samples_to_end_a_watched_call() {
    let (inside, mut player) = ([frame(2, CODE, 4), frame(1, 1, 0)], Player::new(11));
    player.take(PUSH, 1, CALL).sample(&[]).sample(&inside).sample(&[]).drop(1, 0, RAN);
    player.take(PUSH, 1, CALL).sample(&[]).sample(&[]);
    assert_eq!(player.spans(), ["#1 10..50 Returned", "#2 60..65 Lost~"]);
}

#[test]
fn a_late_sample_does_not_bring_a_thread_back() {
    let mut player = Player::new(11);
    player.calls.thread_exited(0, 15 * MS, &mut player.out);
    player.sample(&[frame(2, CODE, 4), frame(1, 1, 0)]);
    assert_eq!(player.calls.in_flight(true).count(), 0);
}
