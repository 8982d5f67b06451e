//! Events in, records out, on the built-in catalog.

use bytemuck::{Pod, Zeroable as _};
use systrace_common::event::{Call, CallWithText, Header, Kind as EventKind, SwitchIn, SwitchOut};
use systrace_recording::Kind;

use super::{
    testing::{context, event, header},
    *,
};
use crate::catalog::Place;

const MAIN: u32 = 1;
const WORKER: u32 = 2;
const BACKWARD: &str = "Engine7execute";
const DDP_WAIT: &str = "finalize_backward";

/// Plays events at the times 10, 20, 30 and so on.
struct Player {
    catalog: Catalog,
    collectors: Collectors,
    time_ns: u64,
    outputs: Vec<Output>,
}

impl Player {
    fn new(with_sched: bool) -> Self {
        Self {
            catalog: load_catalog(&[]).unwrap(),
            collectors: Collectors::new(Setup {
                process: 1,
                pid: MAIN,
                with_sched,
                with_incidents: false,
                sample_period_ns: 10,
            }),
            time_ns: 0,
            outputs: Vec::new(),
        }
    }

    fn header(&self, kind: EventKind, tid: u32) -> Header {
        header(kind, tid, self.time_ns + 10)
    }

    fn play(&mut self, layout: impl Pod) -> &mut Self {
        self.collectors.handle(&event(&layout), &mut context(&self.catalog), &mut self.outputs);
        self.time_ns += 10;
        self
    }

    /// Plays an event of the main thread whose fields are all zero.
    fn plain(&mut self, kind: EventKind) -> &mut Self {
        self.play(SwitchIn { header: self.header(kind, MAIN), ..SwitchIn::zeroed() })
    }

    /// A call to the first function that has `symbol` in its name, `depth` frames down the stack.
    fn call(&self, tid: u32, symbol: &str, depth: u64, values: &[u64]) -> Call {
        let named = |probe: &crate::catalog::Probe| {
            let Place::Functions(patterns) = &probe.place else { return None };
            let name = patterns.iter().map(ToString::to_string).find(|name| name.contains(symbol));
            Some((probe.site.probe, self.catalog.symbols.number(&name?)?))
        };
        let mut probes = self.catalog.groups.iter().flat_map(|group| &group.probes);
        let (probe, symbol) = probes.find_map(named).unwrap();
        Call {
            header: self.header(EventKind::ENTER, tid),
            stack_pointer: 0x9000 - 16 * depth,
            function: symbol.into(),
            values: std::array::from_fn(|index| values.get(index).copied().unwrap_or(0)),
            valid: u64::MAX,
            probe,
            symbol,
        }
    }

    fn enter(&mut self, tid: u32, symbol: &str, depth: u64, value: u64) -> &mut Self {
        self.play(self.call(tid, symbol, depth, &[value]))
    }

    /// `values` are what it returns, and what it has stored.
    fn leave(&mut self, symbol: &str, depth: u64, values: [u64; 2]) -> &mut Self {
        self.leave_on(MAIN, symbol, depth, values)
    }

    fn leave_on(&mut self, tid: u32, symbol: &str, depth: u64, values: [u64; 2]) -> &mut Self {
        let header = self.header(EventKind::RETURN, tid);
        self.play(Call { header, ..self.call(tid, symbol, depth, &values) })
    }

    fn open(&mut self, name: &str, handle: u64) -> &mut Self {
        let mut entry =
            CallWithText { call: self.call(MAIN, "enter_new", 5, &[]), address: 1, text: [0; _] };
        entry.text[..name.len()].copy_from_slice(name.as_bytes());
        self.play(entry).leave("enter_new", 5, [0, handle])
    }

    /// Each allocation and free that is recorded, as its size with a sign, and its address.
    fn memory(&self) -> Vec<(i64, u64)> {
        let change = |event: &Event| match event.kind {
            Kind::Alloc(memory) => Some((memory.size? as i64, memory.address?)),
            Kind::Free(memory) => Some((-(memory.size.unwrap_or(0) as i64), memory.address?)),
            _ => None,
        };
        self.outputs.iter().filter_map(Output::event).filter_map(change).collect()
    }

    fn close(&mut self, handle: u64) -> &mut Self {
        self.enter(MAIN, "exit_new", 5, handle)
    }

    fn switch_out(&mut self, runnable: bool, cpu_ns: u64) -> &mut Self {
        let kind = if runnable { EventKind::PREEMPTED } else { EventKind::BLOCKED };
        self.play(SwitchOut { header: self.header(kind, MAIN), cpu_ns, ..SwitchOut::zeroed() })
    }

    /// What has been recorded, and then what is in flight. `~` marks an estimate.
    fn records(&self) -> Vec<String> {
        let describe = |event: &Event| match event.kind {
            Kind::Span { role, end_ns, end } => {
                let (mark, end_ns) =
                    (if event.estimated { "~" } else { "" }, end_ns.map(|ns| ns.to_string()));
                format!(
                    "{mark}{role:?} {} {}..{} {end:?}",
                    event.name,
                    event.start_ns,
                    end_ns.unwrap_or_default()
                )
            }
            ref other => {
                format!("{} {} {other:?} {:?}", event.name, event.start_ns, event.args)
            }
        };
        let recorded = self.outputs.iter().filter_map(|output| match output {
            Output::Event(event) | Output::Stacked(event, _) => Some(describe(event)),
            Output::Ran(on_cpu) => Some(format!("ran {}..{}", on_cpu.start_ns, on_cpu.end_ns)),
            _ => None,
        });
        recorded
            .chain(self.collectors.open_spans(&self.catalog).for_ledger.spans.iter().map(describe))
            .collect()
    }
}

#[test]
fn ranges_pair_by_handle_and_not_by_order() {
    let mut player = Player::new(false);
    player
        .close(9)
        .open("a", 1)
        .open("Optimizer.step#SGD.step", 2)
        .close(1)
        .close(2)
        .open("b", 1)
        .open("c", 1);
    let expected = [
        "Range a 20..60 Returned",
        "Optimizer Optimizer.step#SGD.step 40..70 Returned",
        "Range b 80.. Lost",
        "Range c 100.. Open",
    ];
    assert_eq!(player.records(), expected);
}

#[test]
fn an_exception_unwinds_only_the_calls_below_its_catcher() {
    let mut player = Player::new(false);
    player.enter(MAIN, BACKWARD, 1, 0).enter(MAIN, DDP_WAIT, 3, 0);
    player.enter(WORKER, "begin_catch", 0, 0).enter(MAIN, "begin_catch", 4, 0).enter(
        MAIN,
        "begin_catch",
        3,
        0,
    );
    assert_eq!(
        player.records(),
        ["PeerWait wait for gradients 20..50 Unwound", "Backward backward 10.. Open"]
    );
}

#[test]
fn a_call_that_left_unseen_is_lost_and_not_a_hang() {
    let mut player = Player::new(false);
    player
        .leave(BACKWARD, 1, [0, 0])
        .enter(MAIN, BACKWARD, 1, 0)
        .enter(MAIN, DDP_WAIT, 3, 0)
        .leave(BACKWARD, 1, [0, 0]);
    assert_eq!(
        player.records(),
        ["PeerWait wait for gradients 30.. Lost", "Backward backward 20..40 Returned"]
    );
}

#[test]
fn a_collective_runs_from_its_call_until_a_worker_finishes_it() {
    let mut player = Player::new(false);
    player
        .enter(MAIN, "9allreduce", 1, 0)
        .enter(MAIN, "enqueue", 2, 7)
        .enter(MAIN, "enqueue", 2, 8);
    player.enter(WORKER, "finishWorkGlooError", 1, 8).enter(WORKER, "finishWorkGlooEv", 1, 7);
    assert_eq!(
        player.records(),
        ["Collective collective 30..40 Unwound", "Collective all_reduce 10..50 Returned"]
    );
}

#[test]
fn only_the_low_half_of_a_status_counts() {
    let mut player = Player::new(false);
    player.enter(MAIN, "hipMalloc", 1, 64).leave("hipMalloc", 1, [0xdead << 32, 4096]);
    player.enter(MAIN, "hipMalloc", 1, 99).leave("hipMalloc", 1, [2, 4096]);
    let expected = [
        "hipMalloc 20 Alloc(Memory { address: Some(4096), size: Some(64), space: Device, device: None }) []",
        "hipMalloc 40 Instant { size: Some(99) } [(\"space\", Text(\"device\")), (\"status\", Integer(2))]",
    ];
    assert_eq!(player.records(), expected);
}

#[test]
fn the_outermost_layer_counts_and_what_else_it_allocates_counts_beside_it() {
    let mut player = Player::new(false);
    player.enter(MAIN, "cudaMalloc", 1, 100);
    for (size, result) in [(7, [0, 0x100]), (512, [2, 0]), (512, [0, 0x4000])] {
        player.enter(MAIN, "cuMemAlloc_v2", 2, size).leave("cuMemAlloc_v2", 2, result);
    }
    player.leave("cudaMalloc", 1, [0, 0x4000]);
    player.enter(MAIN, "cudaFree", 1, 0x4000).enter(MAIN, "cuMemFree_v2", 2, 0x4000);
    player.leave("cuMemFree_v2", 2, [0, 0]).leave("cudaFree", 1, [0, 0]);
    assert_eq!(player.memory(), [(7, 0x100), (100, 0x4000), (-100, 0x4000)]);
    assert_eq!(player.records().len(), 3);
}

#[test]
fn a_second_reference_is_no_allocation_and_dropping_it_no_free() {
    let mut player = Player::new(false);
    let free = |player: &mut Player, outer, inner, address| {
        player.enter(MAIN, outer, 1, address).enter(MAIN, inner, 2, address);
        player.leave(inner, 2, [0, 0]).leave(outer, 1, [0, 0]);
    };
    player.enter(MAIN, "cudaMallocHost", 1, 9).leave("cudaMallocHost", 1, [0, 64]);
    player.play(player.call(MAIN, "cudaHostRegister", 1, &[9, 64]));
    player.leave("cudaHostRegister", 1, [0, 0]);
    player.enter(MAIN, "cuMemRetain", 1, 0).leave("cuMemRetain", 1, [0, 64]);
    for _ in 0..2 {
        free(&mut player, "cudaHostUnregister", "cuMemHostUnregister", 64);
    }
    assert_eq!(player.memory(), [(9, 64)]);
    free(&mut player, "cudaFreeHost", "cuMemFreeHost", 64);
    assert_eq!(player.memory(), [(9, 64), (-9, 64)]);
}

#[test]
fn virtual_memory_is_held_until_it_is_both_released_and_unmapped() {
    let mut player = Player::new(false);
    let mut call = |symbol, values: &[u64], output| {
        player.play(player.call(MAIN, symbol, 1, values)).leave(symbol, 1, [0, output]);
        player.memory()
    };
    for handle in [1, 2] {
        call("cuMemCreate", &[8, 1, 0], handle);
        call("cuMemMap", &[handle, 8 * handle], 0);
    }
    assert_eq!(call("cuMemRelease", &[1], 0), [(8, 1), (8, 2)]);
    assert_eq!(call("cuMemUnmap", &[8, 16], 0)[2..], [(-8, 1)]);
    assert_eq!(call("cuMemRelease", &[2], 0)[3..], [(-8, 2)]);
}

#[test]
fn the_device_outlasts_a_loss_and_an_exec_frees_everything() {
    let mut player = Player::new(false);
    player.enter(MAIN, "hipSetDevice", 1, 3).leave("hipSetDevice", 1, [0, 0]);
    player.collectors.end_all(End::Lost, None, &player.catalog, &mut player.outputs);
    player.enter(MAIN, "hipMalloc", 1, 5).leave("hipMalloc", 1, [0, 64]).plain(EventKind::EXEC);
    assert_eq!(player.memory(), [(5, 64), (-5, 64)]);
    assert!(player.records()[0].contains("device: Some(3)"));
}

#[test]
fn an_address_that_is_reused_before_its_free_returns_stays_in_order() {
    let mut player = Player::new(false);
    player.enter(MAIN, "hipMalloc", 1, 1).leave("hipMalloc", 1, [0, 64]);
    player.enter(WORKER, "hipFree", 1, 64);
    player.enter(MAIN, "hipMalloc", 1, 2).leave("hipMalloc", 1, [0, 64]);
    player.leave_on(WORKER, "hipFree", 1, [0, 0]);
    // This free is refused, so the block is still there for the next.
    player.enter(MAIN, "hipFree", 1, 64).leave("hipFree", 1, [1, 0]);
    player.enter(MAIN, "hipFree", 1, 64).leave("hipFree", 1, [0, 0]);
    assert_eq!(player.memory(), [(1, 64), (-1, 64), (2, 64), (-2, 64)]);
}

#[test]
fn an_inferred_forward_pass_nests_with_the_users_ranges() {
    let forward = |player: &mut Player| {
        player.enter(MAIN, BACKWARD, 1, 0).enter(MAIN, BACKWARD, 2, 0);
        player.records().into_iter().filter(|record| record.starts_with('~')).collect::<Vec<_>>()
    };
    let data = "enumerate(DataLoader)#Iter.__next__";
    assert_eq!(
        forward(Player::new(false).open(data, 1).close(1)),
        ["~Forward forward 30..40 Returned"]
    );
    assert_eq!(
        forward(Player::new(false).open("load", 2).open(data, 1).close(1).close(2)),
        ["~Forward forward 60..70 Returned"]
    );
    assert_eq!(
        forward(Player::new(false).open(data, 1).close(1).open("train", 2)),
        ["~Forward forward 41..60 Returned"]
    );
    assert!(
        forward(Player::new(false).open(data, 1).close(1).open("DataParallel.forward", 2).close(2))
            .is_empty()
    );
}

#[test]
fn a_sleep_is_off_cpu_then_queued_and_a_preemption_only_queued() {
    let mut player = Player::new(true);
    player.plain(EventKind::SCHEDULED).plain(EventKind::WOKEN).switch_out(false, 0);
    player.plain(EventKind::WOKEN).plain(EventKind::SCHEDULED).switch_out(true, 10);
    let expected = [
        "ran 10..30",
        "OffCpu off CPU 30..40 Returned",
        "RunQueue run queue 40..50 Returned",
        "ran 50..60",
        "RunQueue run queue 60.. Open",
    ];
    assert_eq!(player.records(), expected);
}

#[test]
fn a_switch_that_the_kernel_left_out_is_placed_by_cpu_time() {
    let mut player = Player::new(true);
    player.switch_out(true, 100).close(1).switch_out(false, 117);
    assert_eq!(player.records()[1..3], ["~RunQueue run queue 10..13 Returned", "ran 13..30"]);
}

#[test]
fn a_thread_that_was_blocked_before_the_attach_shows_as_an_estimate() {
    let mut player = Player::new(true);
    let blocked = |tid| ThreadState { tid, name: String::new(), runnable: false };
    let adopted = Update::Adopted { threads: &[blocked(MAIN), blocked(WORKER)], time_ns: 5 };
    player.collectors.update(&adopted, &player.catalog, &mut Vec::new());
    player.plain(EventKind::WOKEN);
    let expected = [
        "~OffCpu off CPU 5..10 Returned",
        "RunQueue run queue 10.. Open",
        "~OffCpu off CPU 5.. Open",
    ];
    assert_eq!(player.records(), expected);
}
