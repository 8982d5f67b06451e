//! What a report says of a job that spans several recordings.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use systrace_recording::{
    cluster::{Cluster, Member},
    words,
};

use crate::{Layout, Verdict};

const LISTED_HOSTS: usize = 3;

#[derive(Serialize)]
pub struct ClusterReport {
    name: String,
    world_size: Option<u32>,
    layout: Option<Layout>,
    missing_ranks: BTreeSet<u32>,
    late_ranks: BTreeSet<u32>,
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
    let mut alike: Vec<Vec<(&str, &String)>> = Vec::new();
    let mut positions = BTreeMap::new();
    for (host, sentence) in sentences {
        let pattern =
            sentence.replace(|letter: char| letter.is_ascii_digit() || ",-".contains(letter), "");
        let position = *positions.entry(pattern).or_insert(alike.len());
        alike.resize(alike.len().max(position + 1), Vec::new());
        alike[position].push((host, sentence));
    }
    let sentence = |all: Vec<(&str, &String)>| {
        let (host, first) = all[0];
        let mut hosts = Vec::from_iter(all.iter().map(|(host, _)| *host));
        hosts.dedup();
        if all.iter().all(|(_, sentence)| *sentence == first) {
            format!("{}: {first}", words::some_of(&hosts, LISTED_HOSTS))
        } else {
            let others = Vec::from_iter(all[1..].iter().map(|(host, _)| *host));
            format!("{host}: {first} (and the like on {})", words::some_of(&others, LISTED_HOSTS))
        }
    };
    alike.into_iter().map(sentence).collect()
}
