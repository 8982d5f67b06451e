//! Which processes are ranks, which work for one, and what their numbers are.
//!
//! Variables alone are not enough: workers inherit `RANK`, and a launcher or a wrapping shell may
//! have one too. So this weighs who set a variable, who has loaded a framework, and who trains.

use std::collections::{BTreeMap, BTreeSet};

use systrace_recording::proto::{Rank, process::Part};

use crate::messages::{Activity, Identity, Membership};

const START_ORDER: &str = "start order";
const PROCESS_GROUP: &str = "process group";
/// Bounds a process that keeps changing its variables.
const MAX_PAST_CLAIMS: usize = 1024;

/// What is known of one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankEvidence {
    /// The ranks that its variables give it, the likeliest first.
    pub claims: Vec<Rank>,
    /// The source of a claim that counts only within a node, and the number of its node.
    pub node: Option<(String, u32)>,
    /// Its place in the largest process group that it has used.
    pub membership: Option<Membership>,
    /// It has loaded a library that the catalog knows.
    pub has_framework: bool,
    pub activity: Activity,
    /// It was forked, and still runs its parent's program.
    pub is_forked: bool,
    /// It is a fresh interpreter that `multiprocessing` spawned.
    pub is_spawned: bool,
    /// The number that a launcher passed it as an argument, and that launcher's name.
    pub spawn_index: Option<(u32, String)>,
    /// Its thread name is one of the catalog's `worker_processes`.
    pub is_named_worker: bool,
}

impl RankEvidence {
    fn trains(&self) -> bool {
        self.activity > Activity::None
    }
}

#[derive(Default)]
struct Node {
    parent: Option<u32>,
    evidence: RankEvidence,
    /// Every claim that it has had, since its children can have inherited any of them.
    past_claims: Vec<Rank>,
    /// Once it has exited, the id of the first process that started after that.
    outlived_from: Option<u32>,
}

/// The traced processes by id. Ids rise in start order, so parents come first.
#[derive(Default)]
pub struct ProcessTree {
    nodes: BTreeMap<u32, Node>,
    next_id: u32,
}

/// The rank that a process's variables give it, out of several launchers' claims.
#[derive(Clone, Copy, Default)]
struct Claim<'a> {
    rank: Option<&'a Rank>,
    /// Its parent never had it, so a launcher or the process itself set it.
    is_own: bool,
}

impl ProcessTree {
    pub fn add(&mut self, id: u32, parent: Option<u32>) {
        let parent = parent.filter(|parent| self.nodes.contains_key(parent));
        self.nodes.insert(id, Node { parent, ..Node::default() });
        self.next_id = self.next_id.max(id + 1);
    }

    pub fn update(&mut self, id: u32, evidence: RankEvidence) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        for claim in &evidence.claims {
            if !node.past_claims.iter().any(|past| is_same(past, claim))
                && node.past_claims.len() < MAX_PAST_CLAIMS
            {
                node.past_claims.push(claim.clone());
            }
        }
        node.evidence = evidence;
    }

    /// An exited rank is kept as long as its parent, since it marks the parent as a launcher and
    /// keeps its siblings' numbers stable. Other processes are kept while they have descendants.
    pub fn exited(&mut self, id: u32, was_rank: bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.outlived_from = Some(self.next_id);
        if !was_rank {
            node.evidence = RankEvidence::default();
        }
        let mut needed: BTreeSet<u32> = BTreeSet::new();
        for (&id, _) in self.nodes.iter().filter(|(_, node)| node.outlived_from.is_none()) {
            needed.extend(self.ancestors(id).chain([id]));
        }
        self.nodes.retain(|id, node| {
            let was_rank = node.evidence != RankEvidence::default();
            needed.contains(id) || was_rank && node.parent.is_some_and(|it| needed.contains(&it))
        });
    }

    pub fn identities(&self) -> BTreeMap<u32, Identity> {
        let claims = self.claims();
        let (mut launchers, mut wrappers) = (BTreeSet::new(), BTreeSet::new());
        for (&id, node) in &self.nodes {
            if node.evidence.trains() || claims[&id].is_own {
                launchers.extend(self.ancestors(id));
            } else if node.evidence.has_framework {
                wrappers.extend(self.ancestors(id));
            }
        }
        let has_named_child = |parent: Option<u32>| {
            self.nodes.iter().any(|(id, node)| node.parent == parent && claims[id].is_own)
        };

        let mut identities: BTreeMap<u32, Identity> = BTreeMap::new();
        for (&id, Node { parent, evidence, .. }) in &self.nodes {
            let above = parent.and_then(|parent| identities.get(&parent));
            let rank_above = above.filter(|above| above.part != Part::Other);
            let claim = claims[&id];
            let repeats_above = rank_above
                .and_then(|above| Some(is_same(above.rank.as_ref()?, claim.rank?)))
                == Some(true);
            let is_rank = match evidence.activity {
                Activity::Steps => true,
                Activity::Infers => !evidence.is_named_worker,
                Activity::Communicates => !repeats_above,
                Activity::None if rank_above.is_some() || launchers.contains(&id) => false,
                Activity::None if evidence.is_named_worker && parent.is_some() => false,
                Activity::None if claim.rank.is_some() => {
                    evidence.has_framework || (claim.is_own && !wrappers.contains(&id))
                }
                Activity::None => {
                    let has_numbered_sibling = || {
                        self.nodes.iter().any(|(&other, node)| {
                            node.parent == *parent && self.spawn_index(other).is_some()
                        })
                    };
                    let looks_spawned =
                        evidence.is_spawned && evidence.has_framework && parent.is_some();
                    (self.spawn_index(id).is_some() || looks_spawned && !has_numbered_sibling())
                        && !has_named_child(*parent)
                }
            };
            let identity = if is_rank {
                let named = self.number(id, &claims).filter(|_| !repeats_above);
                let rank = match named.map(|rank| self.across_nodes(id, rank)) {
                    Some(rank) if claim.rank == Some(&rank) && !rank.guessed => Some(rank),
                    Some(rank) if rank.world_size.is_some() => Some(rank),
                    other => self.by_process_group(id, other.as_ref()).or(other),
                };
                Identity { part: Part::Rank, lead: id, rank }
            } else if let Some(above) = rank_above {
                Identity { part: Part::Worker, ..above.clone() }
            } else {
                Identity { part: Part::Other, lead: above.map_or(id, |it| it.lead), rank: None }
            };
            identities.insert(id, identity);
        }
        identities
    }

    /// The innermost launcher is the one whose claim the parent never had, or gave each child in
    /// turn, as a shell does that exports a variable in a loop.
    fn claims(&self) -> BTreeMap<u32, Claim<'_>> {
        let mut handed_out: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
        for node in self.nodes.values() {
            for claim in &node.evidence.claims {
                handed_out.entry((node.parent, &claim.source)).or_default().insert(claim.number);
            }
        }
        let mut claims: BTreeMap<u32, Claim<'_>> = BTreeMap::new();
        for (&id, node) in &self.nodes {
            let all = &node.evidence.claims;
            let inherited = node.parent.map_or(&[][..], |parent| &self.nodes[&parent].past_claims);
            let own = all.iter().find(|claim| {
                !inherited.iter().any(|past| is_same(past, claim))
                    || handed_out[&(node.parent, &claim.source)].len() > 1
            });
            let parents = node.parent.and_then(|parent| claims[&parent].rank);
            let like_parents =
                || all.iter().find(|claim| Some(&claim.source) == parents.map(|rank| &rank.source));
            let rank = own.or_else(like_parents).or(all.first());
            claims.insert(id, Claim { rank, is_own: own.is_some() });
        }
        claims
    }

    /// The claim of a rank, unless it is one of several that `multiprocessing` made with the
    /// same one or with none. Those go by the number that they were passed, or else by the order
    /// in which they started.
    fn number(&self, id: u32, claims: &BTreeMap<u32, Claim<'_>>) -> Option<Rank> {
        let (node, claim) = (&self.nodes[&id], claims[&id].rank);
        let passed = self.spawn_index(id);
        let is_alike = |&(other_id, other): &(&u32, &Node)| {
            let RankEvidence { is_forked, is_spawned, is_named_worker, .. } = other.evidence;
            other.parent == node.parent
                && claims[other_id].rank == claim
                && self.overlap(id, *other_id)
                && !is_named_worker
                && self.spawn_index(*other_id).is_some() == passed.is_some()
                && (is_spawned || passed.is_some() || (is_forked && other.evidence.trains()))
        };
        let siblings: Vec<u32> = self.nodes.iter().filter(is_alike).map(|(&id, _)| id).collect();
        let started =
            || Some((siblings.iter().position(|&sibling| sibling == id)? as u32, START_ORDER));
        let place = passed.map(|(index, launcher)| (*index, launcher.as_str())).or_else(started);
        let is_a_child = node.parent.is_some() || passed.is_some();
        let is_numbered_here = if claim.is_some() { siblings.len() > 1 } else { is_a_child };
        let Some((order, source)) = place.filter(|_| is_numbered_here) else {
            return claim.cloned();
        };
        let first = claim.map_or(0, |claim| claim.number).saturating_mul(siblings.len() as u32);
        let unnamed_job = || format!("children of process {}", node.parent.unwrap_or(0));
        Some(Rank {
            number: first.saturating_add(order),
            // With a claim, this assumes that every host runs as many ranks.
            guessed: passed.is_none() || claim.is_some(),
            source: source.into(),
            local: Some(order),
            world_size: None,
            job: claim.map_or_else(unnamed_job, |claim| claim.job.clone()),
            restarts: 0,
        })
    }

    /// Counts the ranks of the earlier nodes too, if its launcher does not. Such a launcher starts
    /// equally many on each node.
    fn across_nodes(&self, id: u32, rank: Rank) -> Rank {
        let node = self.nodes[&id].evidence.node.as_ref().filter(|it| it.0 == rank.source);
        let Some((_, node)) = node else { return rank };
        if let Some(whole) =
            self.nodes[&id].evidence.membership.filter(|it| Some(it.size) == rank.world_size)
        {
            return Rank { number: whole.rank, ..rank };
        }
        let all = self.nodes.values().flat_map(|it| &it.evidence.claims);
        let here = all.filter(|it| (&it.source, &it.job) == (&rank.source, &rank.job));
        let count = here.map(|it| it.number.saturating_add(1)).max().unwrap_or(1);
        Rank { number: node.saturating_mul(count).saturating_add(rank.number), ..rank }
    }

    /// Its number in its largest group. That is not the whole job if another process has it too.
    fn by_process_group(&self, id: u32, known: Option<&Rank>) -> Option<Rank> {
        let membership = self.nodes[&id].evidence.membership?;
        let is_rival = |(&other, node): (&u32, &Node)| {
            let RankEvidence { membership: its, activity, .. } = node.evidence;
            (other != id && its == Some(membership) && activity == Activity::Steps)
                && self.overlap(id, other)
        };
        (!self.nodes.iter().any(is_rival)).then(|| Rank {
            number: membership.rank,
            source: PROCESS_GROUP.into(),
            world_size: Some(membership.size),
            guessed: false,
            ..known.cloned().unwrap_or_else(|| Rank {
                job: format!("{PROCESS_GROUP} of {}", membership.size),
                ..Rank::default()
            })
        })
    }

    /// Whether two processes were ever alive at the same time.
    fn overlap(&self, one: u32, other: u32) -> bool {
        let outlives =
            |id: u32, started: u32| self.nodes[&id].outlived_from.is_none_or(|from| started < from);
        outlives(one, other) && outlives(other, one)
    }

    /// A forked child has its parent's frames, and so its number too.
    fn spawn_index(&self, id: u32) -> Option<&(u32, String)> {
        let Node { parent, evidence, .. } = &self.nodes[&id];
        let parents = parent.and_then(|parent| self.nodes[&parent].evidence.spawn_index.as_ref());
        evidence.spawn_index.as_ref().filter(|&own| !evidence.is_forked || parents != Some(own))
    }

    fn ancestors(&self, id: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(self.nodes[&id].parent, |parent| self.nodes[parent].parent)
    }
}

/// A helper of a rank may meet its peers at another port, so the job's name is not compared.
fn is_same(one: &Rank, other: &Rank) -> bool {
    (&one.source, one.number, one.local) == (&other.source, other.number, other.local)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectors;

    /// A line for each process, with ids from 1: its parent's id, then variables and traits.
    fn tree(processes: &[&str]) -> ProcessTree {
        let launchers = collectors::load_catalog(&[]).unwrap().launchers;
        let mut tree = ProcessTree::default();
        for (id, line) in (1..).zip(processes) {
            let words: Vec<_> = line.split(' ').collect();
            let has = |word| words.contains(&word);
            tree.add(id, words[0].parse().ok());
            let evidence = RankEvidence {
                claims: launchers.claims(&launchers.select(&words)),
                node: launchers.node(&launchers.select(&words)),
                membership: words.iter().find_map(|word| {
                    let (rank, size) = word.split_once("/")?;
                    Some(Membership { size: size.parse().ok()?, rank: rank.parse().ok()? })
                }),
                has_framework: has("torch") || has("trains") || has("spawned"),
                activity: if has("trains") {
                    Activity::Steps
                } else if has("talks") {
                    Activity::Communicates
                } else {
                    Activity::None
                },
                is_forked: has("forked"),
                is_spawned: has("spawned"),
                spawn_index: words.iter().find_map(|word| {
                    Some((word.strip_prefix("i=")?.parse().ok()?, "spawn".into()))
                }),
                is_named_worker: has("worker"),
            };
            tree.update(id, evidence);
        }
        tree
    }

    /// `R` is a rank, `w` a worker and `-` neither; then the number, with `?` for a guess.
    fn verdict(tree: &ProcessTree) -> String {
        let describe = |identity: Identity| {
            let number = identity
                .rank
                .map(|rank| format!("{}{}", rank.number, if rank.guessed { "?" } else { "" }));
            format!("{}{}", ["-", "R", "w"][identity.part as usize], number.unwrap_or_default())
        };
        tree.identities().into_values().map(describe).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn tells_ranks_from_launchers_and_workers() {
        let cases: &[(&str, &[&str], &str)] = &[
            (
                "torchrun",
                &["- torch", "1 RANK=0 trains", "1 RANK=1 trains", "3 RANK=1 torch forked"],
                "- R0 R1 w1",
            ),
            ("torchrun, hung", &["- torch", "1 RANK=1 torch", "2 RANK=1 torch spawned"], "- R1 w1"),
            ("one rank", &["- RANK=3 torch", "1 RANK=3 torch forked"], "R3 w3"),
            ("no launcher", &["- trains", "1 torch spawned", "1 torch forked"], "R w w"),
            ("srun torchrun", &["- SLURM_PROCID=1 torch", "1 SLURM_PROCID=1 RANK=8"], "- R8"),
            (
                "Kubeflow",
                &["- RANK=0 torch", "1 RANK=0 LOCAL_RANK=0 torch", "1 RANK=1 LOCAL_RANK=1 torch"],
                "- R0 R1",
            ),
            (
                "mpirun in a pod",
                &["- RANK=0", "1 RANK=0 PMI_RANK=5", "2 RANK=0 PMI_RANK=5 forked"],
                "- R5 w5",
            ),
            ("wrapper script", &["- torch", "1 RANK=1", "2 RANK=1 torch", "2 RANK=1"], "- - R1 -"),
            (
                "mp.spawn",
                &["- torch", "1", "1 spawned", "1 spawned", "4 spawned worker"],
                "- - R0? R1? w1?",
            ),
            (
                "mp.spawn after a manager",
                &["- torch", "1 spawned", "1 spawned i=1", "1 spawned i=0", "3 torch forked i=1"],
                "- - R1 R0 w1",
            ),
            ("one process of mp.spawn", &["- spawned i=3"], "R3"),
            (
                "mp.spawn that sets RANK",
                &["- torch", "1 spawned RANK=1", "1 spawned RANK=0"],
                "- R1 R0",
            ),
            (
                "forked trainers",
                &["- torch", "1 forked", "1 forked trains", "1 forked trains"],
                "- - R0? R1?",
            ),
            (
                "srun mp.spawn",
                &[
                    "- SLURM_PROCID=1 torch",
                    "1 SLURM_PROCID=1 spawned trains",
                    "1 SLURM_PROCID=1 spawned trains",
                ],
                "- R2? R3?",
            ),
            ("export in a loop", &["- RANK_ID=1", "1 RANK_ID=0", "1 RANK_ID=1"], "- R0 R1"),
            (
                "checkpoint writer",
                &["- RANK=1 trains", "1 RANK=1 MASTER_PORT=9 spawned talks"],
                "R1 w1",
            ),
            ("hung, with a helper", &["- RANK=1 torch", "1 RANK=1 MASTER_PORT=9"], "R1 w1"),
            ("a manager", &["- torch", "1 spawned", "1 spawned RANK=0"], "- - R0"),
            ("a rank that starts the others", &["- RANK=0 trains", "1 RANK=0 trains"], "R0 R"),
            (
                "Lightning, on its second node",
                &["- NODE_RANK=1 LOCAL_RANK=0 trains", "1 NODE_RANK=1 LOCAL_RANK=1 trains"],
                "R2 R3",
            ),
            ("process groups alone", &["- trains 0/2", "1 trains 1/2"], "R0 R1"),
            (
                "mp.spawn on a second node",
                &["- torch", "1 spawned i=0 trains 2/4", "1 spawned i=1 trains 3/4"],
                "- R2 R3",
            ),
            ("only a part's group", &["-", "1 trains 0/2", "1 trains 0/2"], "- R R"),
            ("a variable and a part's group", &["- RANK=5 trains 1/2"], "R5"),
            ("two jobs from a shell", &["-", "1 trains", "1 trains"], "- R R"),
        ];
        for (launch, processes, expected) in cases {
            assert_eq!(verdict(&tree(processes)), *expected, "{launch}");
        }
    }

    #[test]
    fn numbers_stay_when_a_sibling_exits_and_restart_with_a_new_round() {
        let mut tree = tree(&["- torch", "1 spawned", "1 spawned"]);
        tree.exited(2, true);
        assert_eq!(verdict(&tree), "- R0? R1?");
        tree.exited(3, true);
        tree.add(4, Some(1));
        tree.update(
            4,
            RankEvidence { is_spawned: true, has_framework: true, ..RankEvidence::default() },
        );
        assert_eq!(verdict(&tree), "- R0? R1? R0?");
    }

    #[test]
    fn helpers_that_exit_are_forgotten() {
        let mut tree = tree(&["- RANK=0 trains", "1 RANK=0", "2 RANK=0"]);
        tree.exited(2, false);
        assert_eq!(tree.identities()[&3].lead, 1);
        tree.exited(3, false);
        assert_eq!(tree.nodes.len(), 1);
    }
}
