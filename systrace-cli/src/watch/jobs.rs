//! The latest verdict on each job, and whose turn it is to be judged again.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use systrace_analysis::{LatestVerdict, Scope};

use super::{
    node::{Launch, Node},
    source::Source,
};
use crate::say;

/// No further job is begun after this long, so that reading goes on.
const JUDGING_TIME: Duration = Duration::from_secs(1);
/// A job that steps rests for so many times as long as it took to judge.
const REST_FACTOR: u32 = 2;
/// The turn of one that may be in trouble comes so many times sooner.
const TROUBLE_FACTOR: u32 = 4;
const REST_AFTER_PANIC: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Jobs(BTreeMap<Launch, Judged>);

/// The jobs of one [`group`] of nodes.
#[derive(Default)]
struct Judged {
    verdicts: Vec<Arc<LatestVerdict>>,
    /// When, and of how many nodes.
    judged: Option<(Instant, usize)>,
    took: Duration,
}

impl Jobs {
    pub fn verdicts(&self) -> impl Iterator<Item = &Arc<LatestVerdict>> {
        self.0.values().flat_map(|it| &it.verdicts)
    }

    pub fn update(&mut self, sources: &[Source], ignores_time_limit: bool) {
        let groups = group(sources);
        self.0.retain(|launch, _| groups.contains_key(launch));
        let waited = |(launch, nodes): (Launch, Vec<_>)| {
            let waited = self.0.get(&launch).map_or(Some(Duration::MAX), |it| it.waited(&nodes))?;
            Some((waited, launch, nodes))
        };
        let mut due = Vec::from_iter(groups.into_iter().filter_map(waited));
        due.sort_by_key(|(waited, ..)| Reverse(*waited));
        let began = Instant::now();
        for (_, launch, nodes) in due {
            if ignores_time_limit || began.elapsed() < JUDGING_TIME {
                self.0.entry(launch).or_default().judge(&nodes);
            }
        }
    }
}

/// The nodes that are linked by launches which they share, by the least of those.
fn group(sources: &[Source]) -> BTreeMap<Launch, Vec<(&Source, &Node)>> {
    let nodes = sources.iter().flat_map(|source| source.nodes().map(move |node| (source, node)));
    let nodes = Vec::from_iter(nodes.filter(|(_, it)| !it.followed.history.processes.is_empty()));
    let launches = Vec::from_iter(nodes.iter().map(|(_, node)| node.launches()));
    let mut links: BTreeMap<Launch, Launch> = BTreeMap::new();
    let least = |links: &BTreeMap<Launch, Launch>, launch: &Launch| {
        successors(Some(launch), |it| links.get(it)).last().unwrap_or(launch).clone()
    };
    for its in launches.iter().filter(|its| its.len() > 1) {
        let mut heads = BTreeSet::from_iter(its.iter().map(|it| least(&links, it)));
        let first = heads.pop_first().unwrap_or_default();
        links.extend(heads.into_iter().map(|head| (head, first.clone())));
    }
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (node, launch) in nodes.into_iter().zip(launches.iter().filter_map(BTreeSet::first)) {
        groups.entry(least(&links, launch)).or_default().push(node);
    }
    groups
}

impl Judged {
    /// For how long it has waited for its turn. `None` if it needs none.
    fn waited(&self, nodes: &[(&Source, &Node)]) -> Option<Duration> {
        let Some((judged, count)) = self.judged else { return Some(Duration::MAX) };
        let changed = Vec::from_iter(nodes.iter().filter(|(_, node)| node.changed >= judged));
        (count != nodes.len() || !changed.is_empty()).then_some(())?;
        let waited = judged.elapsed().checked_sub(self.took)?;
        match changed.iter().any(|(_, node)| node.may_be_in_trouble()) {
            true => Some(TROUBLE_FACTOR * waited),
            false => waited.checked_sub(REST_FACTOR * self.took),
        }
    }

    fn judge(&mut self, nodes: &[(&Source, &Node)]) {
        // After a failed read, a rank would be judged without its events.
        let is_whole = || nodes.iter().all(|(source, _)| source.is_up());
        if !is_whole() {
            return;
        }
        let (began, followed) =
            (Instant::now(), Vec::from_iter(nodes.iter().map(|it| &it.1.followed)));
        let judge = AssertUnwindSafe(|| LatestVerdict::all(&followed, &Scope::default()));
        match catch_unwind(judge) {
            Ok(_) if !is_whole() => return,
            Ok(verdicts) => {
                self.verdicts = verdicts.into_iter().map(Arc::new).collect();
                self.took = began.elapsed();
            }
            Err(_) => {
                let folder = followed[0].folder().display();
                say(
                    "warning",
                    &format!(
                        "a rule has failed on {folder}. Please report it. Other jobs are still judged"
                    ),
                );
                (self.verdicts, self.took) = (Vec::new(), REST_AFTER_PANIC);
            }
        }
        self.judged = Some((began, nodes.len()));
    }
}
