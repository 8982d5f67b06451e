//! What a report says of a job that spans several recordings.

use std::collections::BTreeSet;

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    cluster::{Cluster, Member},
    words,
};

use crate::{Layout, Verdict};

const LISTED_HOSTS: usize = 3;

/// A job that spans several recordings.
#[derive(JsonSchema, Serialize)]
pub struct ClusterReport {
    name: String,
    world_size: Option<u32>,
    /// Its parallel groups.
    layout: Option<Layout>,
    missing_ranks: BTreeSet<u32>,
    /// Those that were recorded only from a tenth of the way in.
    late_ranks: BTreeSet<u32>,
    /// Those that are in several recordings. The process that stepped last is judged.
    duplicate_ranks: BTreeSet<u32>,
    #[serde(rename = "nodes")]
    members: Vec<Member>,
}

impl ClusterReport {
    pub fn of(cluster: &Cluster, verdict: &Verdict) -> Self {
        Self {
            name: verdict.name.clone(),
            world_size: verdict.world_size,
            layout: verdict.layout,
            missing_ranks: cluster.missing.clone(),
            late_ranks: cluster.late.clone(),
            duplicate_ranks: cluster.duplicates.clone(),
            members: cluster.members.clone(),
        }
    }
}

/// One sentence for those of many hosts that differ only in their numbers.
pub fn condense<'a>(sentences: impl Iterator<Item = (&'a str, &'a String)>) -> Vec<String> {
    let is_numeric = |letter: char| letter.is_ascii_digit() || ",-".contains(letter);
    let alike = sentences.enumerate().into_group_map_by(|(_, (_, it))| it.replace(is_numeric, ""));
    let alike = alike.into_values().sorted().map(|all| all.into_iter().map(|it| it.1).collect());
    let sentence = |all: Vec<(&str, &String)>| {
        let (host, first) = all[0];
        let hosts = all.iter().map(|(host, _)| *host).dedup().collect_vec();
        if all.iter().all(|(_, sentence)| *sentence == first) {
            format!("{}: {first}", words::some_of(&hosts, LISTED_HOSTS))
        } else {
            let others = Vec::from_iter(all[1..].iter().map(|(host, _)| *host));
            format!("{host}: {first} (and the like on {})", words::some_of(&others, LISTED_HOSTS))
        }
    };
    alike.map(sentence).collect()
}
