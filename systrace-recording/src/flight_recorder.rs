//! What PyTorch's Flight Recorder holds of a rank's collectives, as events of a recording.
//!
//! A snapshot is some instants with the same time: one that begins it, and one for each entry that
//! has not completed or is the last of its group that has.

use std::{collections::BTreeSet, sync::Arc};

use crate::{Event, Kind, Stack, Value, arg, words};

/// The tool of an import, and the name of the instant that begins a snapshot.
pub const FLIGHT_RECORDER: &str = "flight_recorder";
const IS_COMPLETE: &str = "complete";
const IS_USUAL: &str = "usual";
const MEMBERS: &str = "members";
const CREATED: &str = "created_unix_ns";
/// What waits behind this many others says nothing more.
const MAX_PENDING: usize = 256;
/// A rank can finish this many calls after its departure before one of them blocks.
const RECENT: usize = 8;

/// One collective, send or receive.
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "as in `arg`")]
pub struct Entry {
    /// Its back end and its process group, such as `nccl:0`.
    pub group: Arc<str>,
    /// The group's ranks in order. Empty if they are not known.
    pub members: Arc<[u32]>,
    pub operation: Arc<str>,
    /// `None` for a send or a receive.
    pub seq: Option<u64>,
    /// The other rank of a send or receive, as the job numbers it.
    pub peer: Option<u32>,
    /// The elements of its inputs.
    pub count: Option<u64>,
    pub dtype: Option<Arc<str>>,
    pub is_complete: bool,
    /// On the first that is pending, if earlier steps are known: the rank came to it as it did in those.
    pub is_usual: Option<bool>,
    pub created_unix_ns: u64,
    pub stack: Option<Stack>,
}

impl Entry {
    /// `title` is such as `nccl:_all_gather_base` or `nccl:send 0->3`.
    pub fn new(title: &str, group: &str, members: Arc<[u32]>, seq: u64) -> Self {
        let (backend, call) = title.split_once(':').unwrap_or(("", title));
        let (operation, ends) = call.split_once(' ').unwrap_or((call, ""));
        let peer = ends.rsplit(['>', '-']).next().and_then(|it| it.parse::<usize>().ok());
        Self {
            group: format!("{backend}:{group}").into(),
            operation: operation.trim_start_matches('_').into(),
            seq: ends.is_empty().then_some(seq),
            peer: peer.and_then(|peer| members.get(peer).copied()),
            members,
            ..Self::default()
        }
    }

    /// The entries of the last snapshot among `events`, and its time.
    pub fn last_snapshot<'a>(
        events: impl Iterator<Item = &'a Event> + Clone,
    ) -> Option<(u64, Vec<Self>)> {
        let starts = events.clone().filter(|event| &*event.name == FLIGHT_RECORDER);
        let time_ns = starts.map(|event| event.start_ns).max()?;
        let mut entries: Vec<Self> = Vec::new();
        for event in events.filter(|event| event.start_ns == time_ns) {
            let Some((group, complete)) = event.text(arg::GROUP).zip(event.arg(IS_COMPLETE)) else {
                continue;
            };
            let known = entries.iter().find(|it| it.group == *group).map(|it| it.members.clone());
            entries.push(Self {
                group: group.clone(),
                members: known
                    .or_else(|| words::parse_ranges(event.text(MEMBERS)?).map(Into::into))
                    .unwrap_or_default(),
                operation: event.name.clone(),
                seq: event.number(arg::SEQ),
                peer: event.number(arg::PEER).and_then(|peer| peer.try_into().ok()),
                count: event.number(arg::COUNT),
                dtype: event.text(arg::DTYPE).cloned(),
                is_complete: *complete == Value::Flag(true),
                is_usual: event.arg(IS_USUAL).map(|it| *it == Value::Flag(true)),
                created_unix_ns: event.number(CREATED).unwrap_or(0),
                stack: event.stack.clone(),
            });
        }
        Some((time_ns, entries))
    }
}

/// Whether `event` is part of a snapshot.
pub fn is_in_snapshot(event: &Event) -> bool {
    matches!(event.kind, Kind::Instant { .. })
        && (&*event.name == FLIGHT_RECORDER || event.arg(IS_COMPLETE).is_some())
}

/// Of `entries`, which are in the order of their calls, those that a snapshot has, with their indexes.
pub fn telling(entries: &[Entry]) -> Vec<(usize, Entry)> {
    // The parts of a batch of sends are never marked, but are over once something later is.
    let mut settled = BTreeSet::new();
    let is_kept = |&index: &usize| {
        let Entry { group, is_complete, .. } = &entries[index];
        !settled.contains(group) && (!is_complete || settled.insert(group))
    };
    let kept = Vec::from_iter((0..entries.len()).rev().filter(is_kept));
    let mut pending = 0;
    let is_early = |&index: &usize| {
        pending += usize::from(!entries[index].is_complete);
        entries[index].is_complete || pending <= MAX_PENDING
    };
    let mut kept =
        Vec::from_iter(kept.into_iter().rev().filter(is_early).map(|it| (it, entries[it].clone())));
    if let Some((index, first)) = kept.iter_mut().find(|(_, entry)| !entry.is_complete) {
        first.is_usual = ends_as_usual(&entries[..=*index]);
    }
    kept
}

/// Whether the last calls come in an order that they have come in before. `None` if nothing repeats.
fn ends_as_usual<'a>(entries: &'a [Entry]) -> Option<bool> {
    let key = |it: &'a Entry| {
        (&it.group, &it.operation, it.count.filter(|_| !it.operation.starts_with("all_to_all")))
    };
    let keys = Vec::from_iter(entries.iter().map(key));
    let pairs = Vec::from_iter(keys.windows(2));
    let (earlier, recent) = pairs.split_at(pairs.len().checked_sub(RECENT)?);
    let known = BTreeSet::from_iter(earlier);
    // Leaving out one of many like calls makes no new pair, but changes what lies between two others.
    let rounds = Vec::from_iter(keys.split_inclusive(|it| Some(it) == keys.last()).skip(1));
    let is_new_round = rounds.split_last().is_some_and(|(last, before)| {
        !before.contains(last) && before.windows(2).any(|two| two[0] == two[1])
    });
    (known.len() < earlier.len())
        .then(|| recent.iter().all(|pair| known.contains(pair)) && !is_new_round)
}

/// The events of a snapshot of what is [`telling`].
pub fn snapshot(process: u32, time_ns: u64, kept: &[(usize, Entry)]) -> Vec<Event> {
    let instant = |name| Event::new(process, 0, time_ns, name, Kind::Instant { size: None });
    let mut described = BTreeSet::new();
    let mut event = |entry: &Entry| {
        let mut event = Event { stack: entry.stack.clone(), ..instant(entry.operation.clone()) };
        let members = described.insert(entry.group.clone()) && !entry.members.is_empty();
        let members = members.then(|| words::ranges(entry.members.iter().copied().collect()));
        let args = [
            (arg::GROUP, Some(entry.group.clone().into())),
            (IS_COMPLETE, Some(entry.is_complete.into())),
            (IS_USUAL, entry.is_usual.map(Value::from)),
            (CREATED, Some(entry.created_unix_ns.into())),
            (MEMBERS, members.as_deref().map(Value::from)),
            (arg::SEQ, entry.seq.map(Value::from)),
            (arg::PEER, entry.peer.map(|peer| u64::from(peer).into())),
            (arg::COUNT, entry.count.map(Value::from)),
            (arg::DTYPE, entry.dtype.clone().map(Value::from)),
        ];
        event.args.extend(args.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        event
    };
    [instant(FLIGHT_RECORDER.into())]
        .into_iter()
        .chain(kept.iter().map(|(_, entry)| event(entry)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_keeps_what_is_pending_and_the_last_that_completed() {
        let entry = |title, seq, is_complete| Entry {
            is_complete,
            ..Entry::new(title, "7", [2, 3, 4, 8].into(), seq)
        };
        let entries = [
            entry("nccl:all_reduce", 1, true),
            entry("nccl:send 0->1", 1, false),
            entry("nccl:_all_gather_base", 2, true),
            entry("nccl:recv 0<-3", 2, false),
        ];
        let events =
            [snapshot(1, 5, &telling(&entries[..1])), snapshot(1, 9, &telling(&entries))].concat();
        assert_eq!(Entry::last_snapshot(events.iter()), Some((9, entries[2..].into())));
        assert_eq!((&*entries[2].operation, entries[3].peer), ("all_gather_base", Some(8)));
    }
}
