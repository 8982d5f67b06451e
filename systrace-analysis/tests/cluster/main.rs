//! Joining and judging the simulated recordings of eight nodes.

#![cfg(test)]

mod followed;
mod simulation;

use std::sync::Arc;

use systrace_analysis::{Cause, Scope, Shape, Source, Verdict, diagnose, diagnose_cluster};
use systrace_recording::{
    Disk, JobFiles, Recording, Storage, Writer,
    proto::{Header, Process, Rank, process::Part},
};
use tempfile::TempDir;

use crate::simulation::{Job, Node, chance};

const MS: u64 = 1_000_000;
/// Four stages of two nodes.
const HEALTHY: Job = Job {
    ranks: 64,
    tensor: 4,
    pipeline: 4,
    steps: 100,
    fault: |_, _, _| 0,
    stuck: None,
    saw_groups: true,
    disk_cap: 1 << 30,
};
const RANK_21: Job =
    Job { fault: |_, rank, step| 50 * MS * u64::from(rank == 21 && step >= 40), ..HEALTHY };

fn record(job: &Job, change: impl FnOnce(&mut Vec<Node>)) -> TempDir {
    let (folder, edges) = (tempfile::tempdir().unwrap(), job.edges());
    let mut nodes = Vec::from_iter((0..8).map(|number| job.node(number)));
    change(&mut nodes);
    nodes.iter().for_each(|node| job.record(node, &edges, folder.path()).unwrap());
    folder
}

fn open(folder: &TempDir, held_bytes: u64) -> Recording {
    let disk: Arc<dyn Storage> = Arc::new(Disk);
    Recording::of(JobFiles::find(&disk, folder.path()).unwrap(), held_bytes).unwrap()
}

fn judge(recording: &Recording, scope: &Scope) -> Verdict {
    let partial = recording.map_nodes(|_, job| diagnose(job, scope)).concat();
    assert!(recording.clusters.len() == 1 && partial.iter().all(|verdict| verdict.is_partial));
    diagnose_cluster(&recording.clusters[0], &recording.nodes, scope, &Vec::from_iter(&partial))
        .unwrap()
}

fn verdict(job: &Job, change: impl FnOnce(&mut Vec<Node>)) -> Verdict {
    judge(&open(&record(job, change), u64::MAX), &Scope::default())
}

fn blamed(verdict: &Verdict) -> Vec<(Cause, Vec<u32>)> {
    verdict.findings.iter().map(|finding| (finding.cause, finding.ranks.clone())).collect()
}

#[track_caller]
fn assert_says(sentences: &[String], part: &str) {
    assert!(sentences.iter().any(|it| it.contains(part)), "{part} is not in {sentences:#?}");
}

#[test]
fn steps_and_clocks_are_lined_up_whether_or_not_the_ledgers_are_held() {
    let folder = record(&RANK_21, |nodes| {
        (nodes[0].skew_ns, nodes[0].steps.start) = (-5_000_000_000, 0);
        (nodes[2].skew_ns, nodes[2].steps.start) = (300_000_000_000, 17);
    });
    let edges = RANK_21.edges();
    for held_bytes in [0, u64::MAX] {
        let recording = open(&folder, held_bytes);
        let errors_ns = recording.map_nodes(|_, job| {
            let rows = job.ledgers.values().flatten();
            let errors = rows.map(|it| {
                job.unix_ns(it.start_ns) as i64 - edges[it.step.unwrap() as usize] as i64
            });
            Vec::from_iter(errors)
        });
        let (errors_ns, common_ns) = (errors_ns.concat(), errors_ns[0][0]);
        assert!(errors_ns.len() > 6000 && common_ns.abs() <= 20_000_000);
        assert!(errors_ns.iter().all(|it| (it - common_ns).abs() < 50_000));

        let verdict = judge(&recording, &Scope::default());
        assert_eq!(blamed(&verdict), [(Cause::Gc, vec![21])]);
        let finding = &verdict.findings[0];
        assert_eq!((finding.since_step, finding.stack[0].line), (Some(40), Some(60)));
        assert_eq!(finding.culprits[0].host, "node2");
        assert_says(&verdict.unseen, "The furthest off is node2's");
        assert!(!verdict.unseen.iter().any(|it| it.contains("recorded only until")));
        assert_says(
            &finding.evidence,
            "its tensor-parallel group (ranks 20,22-23), then its pipeline (ranks 4-7,36-39,52-55), \
             then the data-parallel groups (48 ranks)",
        );
    }
}

#[test]
fn unlike_stages_are_no_finding_however_the_layout_is_known() {
    let late = record(&Job { saw_groups: false, ..HEALTHY }, |_| {});
    let given = Scope { parallelism: "tp=4,pp=4".parse().ok(), ..Scope::default() };
    for (verdict, source, tensor) in [
        (verdict(&HEALTHY, |_| {}), Source::Seen, 4),
        (judge(&open(&late, 0), &given), Source::Given, 4),
        (judge(&open(&late, 0), &Scope::default()), Source::Inferred, 1),
    ] {
        let layout = verdict.layout.unwrap();
        assert_eq!((layout.source, layout.tensor.size), (source, tensor));
        assert_eq!((layout.pipeline.stride, layout.pipeline.size), (16, 4));
        assert_eq!(blamed(&verdict), []);
        assert_eq!(
            verdict.unseen.iter().any(|it| it.contains("a guess")),
            source == Source::Inferred
        );
    }
}

#[test]
fn a_light_stage_is_blamed_only_for_what_holds_the_job_up() {
    let within_slack =
        verdict(&Job { fault: |_, rank, _| 20 * MS * u64::from(rank == 21), ..HEALTHY }, |_| {});
    assert_eq!(blamed(&within_slack), []);
    assert_says(&within_slack.unseen, "rank 21: 20 ms more per step go to Python GC");
    let beyond =
        verdict(&Job { fault: |_, rank, _| 60 * MS * u64::from(rank == 21), ..HEALTHY }, |_| {});
    assert_eq!(blamed(&beyond), [(Cause::Gc, vec![21])]);
    assert!((33.0..38.0).contains(&beyond.findings[0].lost_ms_per_step));
}

#[test]
fn a_fault_on_a_whole_node_is_that_nodes() {
    let job =
        Job { fault: |_, rank, step| 50 * MS * u64::from(rank / 8 == 7 && step >= 40), ..HEALTHY };
    let finding = &verdict(&job, |_| {}).findings[0];
    assert_eq!(finding.nodes, ["node7"]);
    assert!(
        finding.summary.starts_with("node node7 (ranks 56-63): Python GC"),
        "{}",
        finding.summary
    );
}

#[test]
fn a_pause_that_is_rare_on_each_rank_is_found_in_all_steps() {
    let fault = |_: &Job, rank: u32, step| {
        80 * MS * u64::from(chance(step as u64, 9, 64) == u64::from(rank))
    };
    let finding = &verdict(&Job { fault, ..HEALTHY }, |_| {}).findings[0];
    assert_eq!((finding.cause, finding.shape), (Cause::Gc, Some(Shape::Moving)));
    assert!(finding.lost_ms_per_step > 50.0 && finding.nodes.is_empty());
}

#[test]
fn missing_late_and_duplicate_ranks_are_named() {
    let verdict = verdict(&RANK_21, |nodes| {
        nodes[5].steps.start = 30;
        // The culprit's daemon is restarted.
        nodes[7] = Node { steps: 55..100, ..nodes[2].clone() };
        nodes[2].steps.end = 50;
    });
    assert_eq!(blamed(&verdict), [(Cause::Gc, vec![21])]);
    assert_eq!(verdict.size(), "56 of 64 ranks");
    assert_says(&verdict.unseen, "ranks 56-63: in no recording");
    assert_says(&verdict.unseen, "ranks 40-47: recorded only from well after");
    assert_says(&verdict.unseen, "ranks 16-23: in more than one recording");
}

#[test]
fn a_hang_is_traced_to_its_rank_and_not_to_a_node_that_was_no_longer_recorded() {
    let verdict = verdict(&Job { stuck: Some(43), ..HEALTHY }, |nodes| nodes[1].steps.end = 80);
    assert_eq!(blamed(&verdict), [(Cause::Hang, vec![43])]);
    assert_eq!(verdict.findings[0].stack[0].function.as_deref(), Some("fetch"));
    assert_eq!(verdict.findings[0].waiting_ranks.len(), 55);
    assert_says(&verdict.unseen, "node node1 (ranks 8-15): recorded only until");
}

#[test]
fn if_all_others_wait_a_node_that_fell_silent_is_pointed_out() {
    let verdict = verdict(&Job { stuck: Some(43), ..HEALTHY }, |nodes| nodes[5].is_cut_off = true);
    assert_eq!(blamed(&verdict), [(Cause::Hang, vec![])]);
    assert_says(
        &verdict.findings[0].evidence,
        "the recording of node node5 (ranks 40-47) breaks off",
    );
}

#[test]
fn nodes_whose_launchers_have_counted_different_restarts_are_one_job() {
    let verdict = verdict(&RANK_21, |nodes| (nodes[2].restarts, nodes[5].restarts) = (1, 2));
    assert_eq!(blamed(&verdict), [(Cause::Gc, vec![21])]);
    assert_eq!(verdict.size(), "64 of 64 ranks");
}

#[test]
fn jobs_that_each_have_a_node_to_themselves_stay_apart() {
    let job = Job { ranks: 8, pipeline: 1, ..HEALTHY };
    let folder = record(&job, |nodes| {
        *nodes = vec![Node { steps: 0..40, ..job.node(0) }, Node { steps: 50..100, ..job.node(0) }]
    });
    assert!(open(&folder, u64::MAX).clusters.is_empty());
}

#[test]
fn ranks_with_senseless_ids_are_still_judged() {
    for (id, lead) in [(9, 1), (u32::MAX, u32::MAX)] {
        let folder = record(&HEALTHY, |_| {});
        let origin = open(&folder, 0).nodes[0].origin;
        let header = Header { origin: Some(origin), ..Header::default() };
        let mut writer = Writer::create(folder.path(), "forged", header, 1 << 20, None).unwrap();
        let rank =
            Some(Rank { number: 3, world_size: Some(64), job: "run".into(), ..Rank::default() });
        writer.facts().processes.push(Process {
            id,
            lead,
            part: Part::Rank.into(),
            rank,
            ..Process::default()
        });
        writer.finish(origin.boottime_ns + 1, Vec::new()).unwrap();
        let recording = open(&folder, 0);
        let joined = recording
            .clusters
            .iter()
            .filter_map(|it| diagnose_cluster(it, &recording.nodes, &Scope::default(), &[]));
        let alone = recording.map_nodes(|_, job| diagnose(job, &Scope::default())).concat();
        let whole = joined.chain(alone).filter(|verdict| !verdict.is_partial);
        assert!(whole.map(|verdict| verdict.processes.len()).sum::<usize>() >= 64);
    }
}

#[test]
fn a_node_that_was_recorded_at_another_time_is_judged_on_its_own() {
    let folder = record(&Job { steps: 160, ..RANK_21 }, |nodes| {
        nodes
            .iter_mut()
            .for_each(|node| node.steps = if node.number == 2 { 110..160 } else { 0..100 });
    });
    let recording = open(&folder, 0);
    assert_eq!(Vec::from_iter(recording.clusters[0].apart.clone()), Vec::from_iter(16..24));
    assert!(recording.clusters[0].missing.is_empty());
    let verdicts = recording.map_nodes(|_, job| diagnose(job, &Scope::default())).concat();
    let own = Vec::from_iter(verdicts.iter().filter(|verdict| !verdict.is_partial).map(blamed));
    assert_eq!(own, [[(Cause::Gc, vec![21])]]);
}
