//! Names for communicators and numbers for their collectives, which are the same on every rank.
//!
//! That takes having seen the communicator made, and every call since. Failing that, they are
//! this process's own and marked as estimates, and readers line them up.

use std::sync::Arc;

use foldhash::HashMap;
use systrace_common::event::Call;
use systrace_recording::{Value, arg};

use super::frame::{Frame, Work};
use crate::{
    catalog::{Collective, Connect, Field},
    collectors::Output,
    stacks::Cache,
};

const MAX_COMMUNICATORS: usize = 4096;
/// Communicators with further ids are marked as estimates.
const MAX_IDS: usize = 1 << 16;
const MAX_PEERS: usize = 1 << 16;

/// Sends to a peer, and receives from it, are numbered apart from all else.
type Lane = Option<(u64, Arc<str>)>;

#[derive(Default)]
struct Communicator {
    name: Arc<str>,
    /// The same on all of its ranks.
    id: Option<u64>,
    /// The arguments of the call that created it.
    args: Vec<(Arc<str>, Value)>,
    counts: HashMap<Lane, u64>,
    splits: u64,
    /// How often calls may have gone uncounted.
    gaps: u64,
}

#[derive(Default)]
pub struct Communicators {
    /// A communicator that has been dropped comes back as an estimate.
    by_handle: Cache<u64, Communicator, MAX_COMMUNICATORS>,
    /// How many were made with each id. A job can fix the id, and use it again.
    made: HashMap<u64, u64>,
    local_groups: u64,
    has_estimated: bool,
}

impl Communicators {
    pub fn connect(&mut self, connect: &Connect, frame: &Frame, returned: Option<&Call>) {
        let id = self.id_of(connect, frame);
        // Inside a group, NCCL stores a split communicator later.
        let handle = returned.and_then(|call| call.value(Call::OUTPUT)).filter(|&at| at != 0);
        let Some(handle) = handle else { return };
        self.by_handle.remove(&handle);
        let communicator = self.find(handle);
        communicator.args = frame.span.args.clone();
        if let Some(id) = id {
            (communicator.id, communicator.name) = (Some(id), format!("{:012x}", id >> 16).into());
        }
    }

    pub fn disconnect(&mut self, handle: Option<u64>) {
        self.by_handle.remove(&handle.unwrap_or(0));
    }

    pub fn begin(&mut self, collective: &Collective, frame: &mut Frame, out: &mut Vec<Output>) {
        let Frame { entry, span, symbol, .. } = frame;
        span.set(arg::CALL, symbol.name.clone());
        let read = |field: &Option<Field>| field.as_ref()?.number(entry);
        let dtype = collective.dtype.as_ref();
        let size = dtype.and_then(|dtype| bytes_of(dtype.name(entry)?));
        let bytes =
            read(&collective.count).zip(size).and_then(|(count, size)| count.checked_mul(size));
        let args = [
            (arg::COUNT, read(&collective.count).map(Value::from)),
            (arg::BYTES, bytes.map(Value::from)),
            (arg::PEER, read(&collective.peer).map(Value::from)),
            (arg::DTYPE, dtype.and_then(|dtype| dtype.value(entry))),
        ];
        for (name, value) in args {
            value.into_iter().for_each(|value| span.set(name, value));
        }

        let Some(handle) = collective.communicator.number(entry) else { return };
        let communicator = self.find(handle);
        if communicator.counts.len() >= MAX_PEERS {
            (communicator.counts, communicator.gaps) = (HashMap::default(), communicator.gaps + 1);
        }
        let count = communicator.counts.entry(lane(collective, frame)).or_default();
        let span = &mut frame.span;
        span.set(arg::GROUP, communicator.name.clone());
        span.set(arg::SEQ, *count);
        *count += 1;
        span.args.extend(communicator.args.iter().cloned());
        if communicator.gaps > 0 {
            span.set(arg::GAPS, communicator.gaps);
        }
        span.estimated = communicator.id.is_none() || communicator.gaps > 0;
        if span.estimated && !std::mem::replace(&mut self.has_estimated, true) {
            out.push(Output::EstimatesSequence);
        }
    }

    /// The other ranks will not match a call that failed, so it gives its number back.
    pub fn failed(&mut self, collective: &Collective, frame: &mut Frame) {
        let is_counted = matches!(frame.work, Work::Span);
        let handle = collective.communicator.number(&frame.entry).filter(|_| is_counted);
        let communicator = handle.and_then(|handle| self.by_handle.get(&handle));
        if let Some(count) = communicator.and_then(|it| it.counts.get_mut(&lane(collective, frame)))
        {
            *count = count.saturating_sub(1);
        }
        frame.span.args.retain(|(name, _)| **name != *arg::SEQ);
        frame.span.estimated = false;
    }

    pub fn lose_count(&mut self) {
        self.by_handle.values_mut().for_each(|communicator| communicator.gaps += 1);
    }

    fn find(&mut self, handle: u64) -> &mut Communicator {
        self.by_handle.get_or_insert(handle, || {
            self.local_groups += 1;
            let name = format!("{}{}", arg::LOCAL_GROUP, self.local_groups).into();
            Communicator { name, ..Communicator::default() }
        })
    }

    fn id_of(&mut self, connect: &Connect, frame: &Frame) -> Option<u64> {
        let Work::SavingText(text, _) = &frame.work else { return None };
        let mut words = Vec::new();
        if let Some(parent) = &connect.parent {
            let parent = self.by_handle.get(&parent.number(&frame.entry)?)?;
            words.push(parent.id?);
            if connect.color.is_some() {
                (parent.gaps == 0).then_some(())?;
                parent.splits += 1;
                words.push(parent.splits);
            }
        }
        for field in [&connect.id, &connect.color].into_iter().flatten() {
            words.push(field.number(&frame.entry)?);
        }
        (!words.is_empty() || !text.is_empty()).then_some(())?;
        let id = hash(&words, text);
        (self.made.len() < MAX_IDS || self.made.contains_key(&id)).then_some(())?;
        let made = self.made.entry(id).or_default();
        *made += 1;
        Some(hash(&[id, *made], &[]))
    }
}

fn lane(collective: &Collective, frame: &Frame) -> Lane {
    Some((collective.peer.as_ref()?.number(&frame.entry)?, frame.span.name.clone()))
}

/// The first number in a type's name is its bits, as in `float8_e4m3`.
fn bytes_of(dtype: &str) -> Option<u64> {
    let digits = dtype.split(|letter: char| !letter.is_ascii_digit()).find(|run| !run.is_empty());
    Some(digits?.parse::<u64>().ok()? / 8).filter(|&bytes| bytes > 0)
}

/// FNV-1a, which every host and every version computes alike.
fn hash(words: &[u64], text: &[u8]) -> u64 {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes()).chain(text.iter().copied());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
