//! The same recordings, followed as they arrive.

use std::{fs, io::Write as _, path::Path, sync::Arc};

use systrace_analysis::{Action, Cause, FailureKind, HistoryLimit, LatestVerdict, Scope};
use systrace_recording::{Contact, Disk, Followed, JobFiles, Storage, Tail};

use crate::{HEALTHY, RANK_21, blamed, judge, open, record, simulation::Job};

fn follow(folder: &Path) -> Vec<Followed> {
    let disk: Arc<dyn Storage> = Arc::new(Disk);
    let follow = |files: JobFiles| Followed::new(Tail::of(&disk, &files.folder).unwrap().unwrap());
    JobFiles::find(&disk, folder).unwrap().into_iter().map(follow).collect()
}

fn latest(nodes: &mut [Followed]) -> Vec<LatestVerdict> {
    for node in nodes.iter_mut() {
        node.catch_up(|history| HistoryLimit::among(100_000).trim(history)).unwrap();
    }
    LatestVerdict::all(&Vec::from_iter(&*nodes), &Scope::default())
}

#[test]
fn ledgers_that_arrive_in_odd_pieces_blame_nobody_else_and_end_in_the_reports_verdict() {
    let folder = record(&RANK_21, |_| {});
    let expected = judge(&open(&folder, u64::MAX), &Scope::default());
    let mut nodes = follow(folder.path());
    let paths = Vec::from_iter(nodes.iter().map(|it| it.folder().join("ledger-000001.seg")));
    let ledgers = Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
    let mut files = Vec::from_iter(paths.iter().map(|path| fs::File::create(path).unwrap()));
    let pieces = |index: usize| ledgers[index].chunks(ledgers[index].len() / (11 + index));
    for round in 0..20 {
        for (index, file) in files.iter_mut().enumerate() {
            file.write_all(pieces(index).nth(round).unwrap_or_default()).unwrap();
        }
        for job in latest(&mut nodes) {
            let is_right = |(_, ranks): &(Cause, Vec<u32>)| ranks.iter().all(|&it| it == 21);
            assert!(blamed(&job.verdict).iter().all(is_right), "{}", job.verdict);
        }
    }
    let [job] = &latest(&mut nodes)[..] else { panic!("there is one job") };
    assert_eq!(job.verdict.to_string(), expected.to_string());
}

#[test]
fn a_long_recording_keeps_its_step_numbers_although_its_middle_is_not_read() {
    let fault = |_: &Job, rank, step| 50_000_000 * u64::from(rank == 21 && step >= 1950);
    let folder = record(&Job { steps: 2000, fault, disk_cap: 1 << 20, ..HEALTHY }, |_| {});
    let expected = judge(&open(&folder, u64::MAX), &Scope::default());
    let mut nodes = follow(folder.path());
    assert!(nodes[0].folder().join("ledger-000004.seg").exists());
    let verdict = latest(&mut nodes).remove(0).verdict;
    assert_eq!(blamed(&verdict), [(Cause::Gc, vec![21])]);
    assert_eq!(verdict.findings[0].since_step, expected.findings[0].since_step);
}

#[test]
fn a_silent_node_is_blamed_only_if_the_job_stopped_when_it_did() {
    let finding = |last_step, contact| {
        let folder = record(&Job { stuck: Some(21), ..HEALTHY }, |nodes| {
            (nodes[2].steps.end, nodes[2].is_cut_off) = (last_step, true);
        });
        let mut nodes = follow(folder.path());
        nodes[2].history.contact = contact;
        let job = latest(&mut nodes).remove(0);
        assert_eq!(job.is_incomplete, contact == Contact::Heard);
        job.verdict.findings[0].clone()
    };
    let silent = finding(95, Contact::Silent);
    assert_eq!((silent.kind, silent.action), (Some(FailureKind::SilentNode), Action::None));
    let down = finding(95, Contact::Lost);
    assert_eq!((down.kind, down.action), (Some(FailureKind::SilentNode), Action::DrainNode));
    assert_eq!((down.nodes, down.ranks), (vec!["node2".into()], (16..24).collect()));
    for unexplained in [finding(95, Contact::Heard), finding(30, Contact::Lost)] {
        assert!(unexplained.culprits.is_empty() && unexplained.action != Action::DrainNode);
    }
}
