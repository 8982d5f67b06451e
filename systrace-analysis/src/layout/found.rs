//! A layout from what ranks call on their communicators.

use std::collections::{BTreeMap, BTreeSet};

use systrace_recording::{arg::LOCAL_GROUP, proto::Group};

use super::{Axis, JobView, Layout, Source};

/// A group with fewer calls was used only for setting up.
const MIN_CALLS: u64 = 16;

/// HSDP's all-reduces match its reduce-scatters to within this share, as both are counted midway.
const COUNT_TOLERANCE: f64 = 0.15;

/// Whether a group's sends and receives are those of a pipeline. An all-to-all, as between experts,
/// has more than two peers, or all `members` with the rank itself among them.
fn links_stages(group: &Group, members: usize) -> bool {
    group.transfers >= MIN_CALLS && group.peers.len() < members.clamp(2, 3)
}

/// Whether each reduce-scatter of `inner` is followed by one all-reduce of `outer`, as in HSDP.
fn is_hybrid_sharding(inner: &Group, outer: &Group) -> bool {
    let difference = inner.reduce_scatters.abs_diff(outer.all_reduces);
    inner.reduce_scatters > 0 && difference as f64 <= COUNT_TOLERANCE * outer.all_reduces as f64
}

/// Each rank's number, and its groups.
fn groups<'a>(job: &JobView<'a>) -> impl Iterator<Item = (u32, Vec<&'a Group>)> {
    job.ranks.iter().filter_map(|process| {
        let (node, id) = job.home(process.id);
        Some((process.rank.as_ref()?.number, node.groups_of(id).collect()))
    })
}

/// A pipeline is ranks that send to each other. Of several groups within a stage, the busiest is
/// the tensor-parallel one, unless it shards the parameters.
pub fn seen(job: &JobView<'_>) -> Option<Layout> {
    let mut named: BTreeMap<&str, (&Group, BTreeSet<u32>)> = BTreeMap::new();
    for (rank, groups) in groups(job) {
        for group in groups.into_iter().filter(|it| !it.name.starts_with(LOCAL_GROUP)) {
            named.entry(&group.name).or_insert((group, BTreeSet::new())).1.insert(rank);
        }
    }
    let lowest = *named.values().filter_map(|(_, members)| members.first()).min()?;
    let mut line = BTreeSet::from([lowest]);
    let links = || named.values().filter(|(it, all)| links_stages(it, all.len())).map(|(_, it)| it);
    // Each pair of stages may have a communicator of its own.
    while let Some(more) = links().find(|it| !it.is_subset(&line) && !it.is_disjoint(&line)) {
        line.extend(more);
    }
    // A ring through all ranks is more likely to pass on a long sequence than to be a pipeline.
    let peers_of_lowest =
        named.values().filter(|(it, all)| links_stages(it, all.len()) && all.contains(&lowest));
    let is_ring =
        line.len() > 2 && peers_of_lowest.map(|(it, _)| it.peers.len()).sum::<usize>() > 1;
    let pipeline =
        if is_ring && 2 * line.len() > job.ranks.len() { Axis::NONE } else { axis(&line) };

    let is_within_a_stage = |members: &BTreeSet<u32>| {
        members.iter().all(|&rank| pipeline.place(rank) == pipeline.place(lowest))
    };
    let inner = Vec::from_iter(named.values().filter(|(group, members)| {
        group.collectives >= MIN_CALLS && members.contains(&lowest) && is_within_a_stage(members)
    }));
    let busiest = inner.iter().max_by_key(|(group, _)| group.collectives);
    let splits_layers = |(group, members): &&&(&Group, BTreeSet<u32>)| {
        let crosses =
            |other: &BTreeSet<u32>| other.len() > 1 && other.intersection(members).count() == 1;
        let mut crossing = inner.iter().filter(|(_, other)| crosses(other)).peekable();
        crossing.peek().is_some() && !crossing.any(|(outer, _)| is_hybrid_sharding(group, outer))
    };
    let tensor = busiest.filter(splits_layers).map_or(Axis::NONE, |(_, members)| axis(members));
    let layout = Layout { source: Source::Seen, tensor, pipeline };
    (tensor.size > 1 || pipeline.size > 1).then_some(layout)
}

/// After a late attach, ranks do not know their communicators by the same names. But the ranks of
/// a stage are neighbours, and send to the same places.
pub fn inferred(job: &JobView<'_>, world_size: u32) -> Option<Layout> {
    let peers = |groups: Vec<&Group>| {
        let busy = groups.into_iter().filter(|group| links_stages(group, usize::MAX));
        BTreeSet::from_iter(busy.flat_map(|group| group.peers.iter().copied()))
    };
    let all = Vec::from_iter(groups(job).map(|(rank, groups)| (rank, peers(groups))));
    let all = Vec::from_iter(all.into_iter().filter(|(_, peers)| !peers.is_empty()));
    (2 * all.len() > job.ranks.len()).then_some(())?;

    // Peers are numbered as in the world, or else as in the pipeline.
    let distances = all.iter().flat_map(|(rank, peers)| peers.iter().map(|it| it.abs_diff(*rank)));
    let edges = all.windows(2).filter(|it| it[0].0 + 1 == it[1].0 && it[0].1 != it[1].1);
    let strides =
        [distances.fold(world_size, divisor), edges.map(|it| it[1].0).fold(world_size, divisor)];
    let has_neighbours = |(rank, peers): &(u32, BTreeSet<u32>)| {
        let neighbours = [rank.checked_sub(1), rank.checked_add(1).filter(|&it| it < world_size)];
        *peers == neighbours.into_iter().flatten().collect()
    };
    let one_rank_each = all.iter().all(has_neighbours).then_some(1);
    let stride = one_rank_each.or(strides.into_iter().find(|it| (2..world_size).contains(it)))?;
    let pipeline = Axis { stride, size: world_size / stride };
    Some(Layout { source: Source::Inferred, tensor: Axis::NONE, pipeline })
}

fn axis(members: &BTreeSet<u32>) -> Axis {
    let (first, last) = (members.first().unwrap_or(&0), members.last().unwrap_or(&0));
    let stride = members.iter().map(|rank| rank - first).fold(0, divisor).max(1);
    Axis { stride, size: ((last - first) / stride).saturating_add(1) }
}

/// The greatest common divisor.
fn divisor(one: u32, other: u32) -> u32 {
    if other == 0 { one } else { divisor(other, one % other) }
}
