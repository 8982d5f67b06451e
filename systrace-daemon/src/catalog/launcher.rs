//! Reading ranks out of environment variables.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use systrace_recording::proto::Rank;

/// The listed variables of one process.
pub type Environment = BTreeMap<String, String>;

/// The variables of one launcher. In each list, the first that is set counts.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launcher {
    rank: String,
    /// The variable that numbers the nodes, if `rank` only numbers the ranks within a node.
    node: Option<String>,
    #[serde(default)]
    local: Vec<String>,
    #[serde(default)]
    world_size: Vec<String>,
    /// All that are set together identify the job.
    #[serde(default)]
    job: Vec<String>,
    #[serde(default)]
    restarts: Vec<String>,
    #[serde(default)]
    guess: bool,
}

#[derive(Debug, Default)]
pub struct Launchers {
    launchers: Vec<Launcher>,
    not_a_rank: BTreeMap<String, String>,
    debug_variables: Vec<String>,
    pool_variables: Vec<String>,
    variables: BTreeSet<String>,
}

impl Launchers {
    pub(super) fn extend(
        &mut self,
        launchers: Vec<Launcher>,
        not_a_rank: BTreeMap<String, String>,
    ) {
        for Launcher { rank, node, local, world_size, job, restarts, .. } in &launchers {
            let lists = [local, world_size, job, restarts];
            self.variables.extend(lists.into_iter().flatten().chain([rank]).chain(node).cloned());
        }
        self.variables.extend(not_a_rank.keys().cloned());
        self.launchers.extend(launchers);
        self.not_a_rank.extend(not_a_rank);
    }

    pub(super) fn list(&mut self, debug_variables: Vec<String>, pool_variables: Vec<String>) {
        self.variables.extend(debug_variables.iter().chain(&pool_variables).cloned());
        self.debug_variables.extend(debug_variables);
        self.pool_variables.extend(pool_variables);
    }

    /// What names the pool of workers that a process is in, if it is in one.
    pub fn pool(&self, environment: &Environment) -> Option<String> {
        self.pool_variables
            .iter()
            .find_map(|name| Some(format!("{name}={}", environment.get(name)?)))
    }

    /// Keeps only the `NAME=value` entries that the catalog lists, since others can hold secrets.
    pub fn select(&self, entries: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Environment {
        let mut environment = Environment::new();
        for entry in entries {
            if let Some((name, value)) = String::from_utf8_lossy(entry.as_ref()).split_once('=')
                && self.variables.contains(name)
            {
                // As in getenv, the first of several counts.
                environment.entry(name.into()).or_insert_with(|| value.trim().into());
            }
        }
        environment
    }

    /// The rank that each launcher's variables give the process, the likeliest first.
    pub fn claims(&self, environment: &Environment) -> Vec<Rank> {
        if self.not_a_rank.iter().any(|(name, value)| environment.get(name) == Some(value)) {
            return Vec::new();
        }
        let number = |name: &String| environment.get(name)?.parse().ok();
        let claim = |launcher: &Launcher| {
            launcher.node.iter().all(|name| number(name).is_some()).then_some(())?;
            let job: Vec<_> =
                launcher.job.iter().filter_map(|name| environment.get(name)).cloned().collect();
            Some(Rank {
                number: number(&launcher.rank)?,
                guessed: launcher.guess,
                source: launcher.rank.clone(),
                local: launcher.local.iter().find_map(number),
                world_size: launcher.world_size.iter().find_map(number),
                job: job.join(":"),
                restarts: launcher.restarts.iter().find_map(number).unwrap_or(0),
            })
        };
        self.launchers.iter().filter_map(claim).collect()
    }

    /// The names of the debug variables that are switched on.
    pub fn debug_variables(&self, environment: &Environment) -> Vec<String> {
        let is_on =
            |name: &&String| environment.get(*name).is_some_and(|it| !["", "0"].contains(&&**it));
        self.debug_variables.iter().filter(is_on).cloned().collect()
    }

    /// The variable that numbers ranks only within their node, and the number of this node.
    pub fn node(&self, environment: &Environment) -> Option<(String, u32)> {
        self.launchers.iter().find_map(|launcher| {
            Some((launcher.rank.clone(), environment.get(launcher.node.as_ref()?)?.parse().ok()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::catalog::Catalog;

    #[test]
    fn each_launcher_names_its_rank() {
        let launchers = Catalog::load(Vec::new(), &[]).unwrap().launchers;
        for (environment, expected) in [
            ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 SLURM_PROCID=1", Some((5, Some(1), Some(8), false))),
            ("SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8", Some((5, Some(1), Some(8), false))),
            (
                "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=0",
                Some((5, None, Some(8), false)),
            ),
            ("PMI_RANK=5 MPI_LOCALRANKID=1 PMI_SIZE=8", Some((5, Some(1), Some(8), false))),
            ("MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_LOCAL_RANK=1", Some((5, Some(1), None, false))),
            ("FLUX_TASK_RANK=5", Some((5, None, None, false))),
            ("PMIX_RANK=5", Some((5, None, None, false))),
            ("RANK_ID=5 DEVICE_ID=1 RANK_SIZE=8", Some((5, Some(1), Some(8), false))),
            ("MS_ROLE=MS_WORKER MS_NODE_ID=5 MS_WORKER_NUM=8", Some((5, None, Some(8), false))),
            ("MS_ROLE=MS_SCHED MS_NODE_ID=0 RANK_ID=0", None),
            ("VC_TASK_INDEX=5", Some((5, None, None, true))),
            ("RANK=5\r", Some((5, None, None, false))),
            ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", Some((1, Some(1), Some(2), false))),
            ("LOCAL_RANK=1", None),
            ("RANK=-1 LOCAL_RANK=-1", None),
            ("RANK= SLURM_PROCID=5", Some((5, None, None, false))),
        ] {
            let claims = launchers.claims(&launchers.select(environment.split(' ')));
            let first =
                claims.first().map(|rank| (rank.number, rank.local, rank.world_size, rank.guessed));
            assert_eq!(first, expected, "{environment}");
        }
    }

    #[test]
    fn unlisted_variables_are_not_kept() {
        let kept =
            Catalog::load(Vec::new(), &[]).unwrap().launchers.select(["HF_TOKEN=secret", "RANK=1"]);
        assert_eq!(kept.keys().collect::<Vec<_>>(), ["RANK"]);
    }
}
