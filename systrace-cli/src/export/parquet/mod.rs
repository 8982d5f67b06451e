//! `--format parquet`: a folder for each table, with partitions by job and rank.

mod rows;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
};

use anyhow::Result;
use itertools::Itertools as _;
use systrace_analysis::sink::{Place, ProcessKey, Sink, process_key};
use systrace_recording::{Event, NodeRecording, Recording, proto::Process, words};

use self::rows::{KnownStacks, TABLES, Tables};
use crate::{feed::feed_some, filter::Filter, output::write_folder};

/// The partition of a process that has no rank number.
const NO_RANK: i64 = -1;

/// A job's name, and a rank.
type Partition = (String, i64);

struct Exporter<'a> {
    folder: &'a Path,
    /// By the key of the rank that a process is, or works for.
    partitions: BTreeMap<ProcessKey, Partition>,
    /// The recording that is being read, and its files.
    recording: u64,
    open: BTreeMap<Partition, Tables>,
    stacks: BTreeMap<Partition, KnownStacks>,
    /// The recordings that are still to add to each partition.
    remaining: BTreeMap<Partition, BTreeSet<u64>>,
}

pub fn run(recording: &Recording, folder: &Path, filter: &Filter) -> Result<()> {
    write_folder(folder, |draft| {
        let partitions = partitions(recording);
        let names = BTreeSet::from_iter(partitions.values().map(|(name, _)| name.clone()));
        let mut remaining: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (&(recording, _), partition) in &partitions {
            remaining.entry(partition.clone()).or_default().insert(recording);
        }
        let (open, stacks) = Default::default();
        let mut exporter =
            Exporter { folder: draft, partitions, recording: 0, open, stacks, remaining };
        feed_some(recording, filter, &mut exporter)?;
        exporter.close()?;
        let folders = TABLES.iter().cartesian_product(&names);
        let paths = folders.map(|(table, name)| format!("{table}/job={name}").into());
        Ok(paths.filter(|path| draft.join(path).exists()).collect())
    })
}

/// A job is named after its start and its script.
fn partitions(recording: &Recording) -> BTreeMap<ProcessKey, Partition> {
    let (mut partitions, mut taken) = (BTreeMap::new(), BTreeSet::new());
    let mut add = |ranks: Vec<(&NodeRecording, &Process)>| {
        let ranks = Vec::from_iter(
            ranks.into_iter().filter(|it| !partitions.contains_key(&process_key(it.0, it.1))),
        );
        let begun = |(node, process): &(&NodeRecording, &Process)| {
            node.unix_ns(process.start_ns.max(node.origin.boottime_ns))
        };
        let Some(start_ns) = ranks.iter().map(begun).min() else { return };
        let is_foreign = |letter: char| !letter.is_ascii_alphanumeric() && letter != '.';
        let date = words::date(start_ns).replace(['-', ':'], "");
        let name = format!("{date}-{}", ranks[0].1.name.replace(is_foreign, "_"));
        let mut names = [name.clone()].into_iter().chain((2..).map(|it| format!("{name}-{it}")));
        let name = names.find(|it| taken.insert(it.clone())).unwrap_or_default();
        for (node, process) in ranks {
            let rank = process.rank.as_ref().map_or(NO_RANK, |rank| rank.number.into());
            partitions.insert(process_key(node, process), (name.clone(), rank));
        }
    };
    for cluster in &recording.clusters {
        let seat = |(node, id): (usize, u32)| {
            Some((&recording.nodes[node], recording.nodes[node].processes.get(&id)?))
        };
        add(cluster.rank_homes().filter_map(seat).collect());
    }
    for node in &recording.nodes {
        for ranks in node.ranks().chunk_by(|one, other| one.launch() == other.launch()) {
            add(ranks.iter().map(|&process| (node, process)).collect());
        }
    }
    partitions
}

impl Exporter<'_> {
    fn close(&mut self) -> io::Result<()> {
        for (partition, tables) in std::mem::take(&mut self.open) {
            tables.close()?;
            let recordings = self.remaining.entry(partition.clone()).or_default();
            recordings.remove(&self.recording);
            if recordings.is_empty() {
                self.stacks.remove(&partition);
            }
        }
        Ok(())
    }
}

impl Sink for Exporter<'_> {
    const NUMBERS_COLLECTIVES: bool = true;

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let (recording, _) = process_key(place.node, place.process);
        if recording != self.recording {
            self.close()?;
            self.recording = recording;
        }
        let Some(partition @ (name, rank)) = self.partitions.get(&(recording, place.process.lead))
        else {
            return Ok(());
        };
        let path_of = |table: &str| {
            self.folder.join(format!("{table}/job={name}/rank={rank}/{recording}.parquet"))
        };
        let (tables, stacks) = match (self.open.get_mut(partition), self.stacks.get_mut(partition))
        {
            (Some(tables), Some(stacks)) => (tables, stacks),
            _ => (
                self.open.entry(partition.clone()).or_insert(Tables::create(path_of)?),
                self.stacks.entry(partition.clone()).or_default(),
            ),
        };
        tables.add(place, event, stacks)
    }
}
