//! Reading PyTorch's Flight Recorder from a process whose collectives have come to a halt.
//!
//! It knows each group's ranks and numbers and what has completed, also from before the attach.
//! The offsets are those of `FlightRecorder.hpp` under libstdc++. Whatever does not look as expected
//! is left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use systrace_common::python::Memory as _;
use systrace_recording::flight_recorder::{Entry, snapshot, telling};

use crate::{
    binary::{Elf, Libraries, LibraryId},
    catalog::tensor,
    clock,
    collectors::{CollectorSettings, CollectorThread, INCIDENTS, ThreadContext},
    messages::RecorderMessage,
    remote::Remote,
    target::{Mapping, Target},
};

const POLL_INTERVAL: Duration = Duration::from_millis(400);
const POLL_INTERVAL_WHILE_BRIEF: Duration = Duration::from_secs(2);
/// A recorder is read once its last entry is this old.
const QUIET_NS: u64 = 1_000_000_000;
const LIBRARIES: [&str; 3] = ["libtorch_cpu.so", "libtorch_cuda.so", "libtorch_hip.so"];
/// The start and the end of the name of the variable that points to a recorder.
const INSTANCE: (&[u8], &[u8]) = (b"_ZZN4c10d14FlightRecorderI", b"E3getEvE8instance");

/// In the recorder, after two flags and a mutex: its vector of entries, that one's capacity, the next
/// place in it, and how many it has had.
const ENTRIES: u32 = 8 + size_of::<libc::pthread_mutex_t>() as u32;
const CAPACITY: u32 = ENTRIES + 24;
const TOTAL: u32 = ENTRIES + 40;
/// The map of the groups' ranks, and what the count of resets puts before it in later releases.
const RANKS: u32 = TOTAL + 56;
const RESETS_BYTES: u32 = 64;

/// In an entry, counted from the description and the name of its group.
const GROUP_NAME: u32 = 32;
const SEQ: u32 = 64;
const TITLE: u32 = 88;
const CREATED: u32 = 152;
const IS_TRANSFER: u32 = CREATED + 16;
const INPUT_DIMENSIONS: u32 = CREATED + 64;
const INPUT_TYPES: u32 = CREATED + 112;
const SIZES: u32 = CREATED + 208;

/// In a `std::map`, and in its nodes.
const MAP_ROOT: u32 = 16;
const NODE_CHILDREN: [u32; 2] = [16, 24];
const NODE_KEY: u64 = 32;
const NODE_VALUE: u32 = 96;

const MAX_ENTRIES: u64 = 1 << 17;
/// What is older than this many entries is not looked at.
const MAX_READ: u64 = 4096;
const MAX_GROUPS: usize = 4096;
const MAX_MEMBERS: u64 = 1 << 20;
const MAX_TEXT_BYTES: u64 = 256;
const MAX_DIMENSIONS: u64 = 4096;

/// One recorder in a process's memory.
struct Ring<'a> {
    memory: &'a Remote,
    address: u64,
    first: u64,
    count: u64,
    entry_bytes: u64,
    total: u64,
    /// How far into an entry its group is.
    group_offset: u64,
}

#[derive(Default)]
struct Watched {
    /// Where the pointers to its recorders are, and the number of mappings that this holds for.
    instances: (Vec<u64>, usize),
    /// How many entries it had when it was first seen.
    first_total: Option<u64>,
    /// As of the last snapshot: how many entries it had, and the flags of those that were pending.
    sent: Option<(u64, Vec<u64>)>,
}

pub fn start(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let (libraries, mut symbols) = (Libraries::default(), BTreeMap::new());
    let (mut watched, detail) = (BTreeMap::<u32, Watched>::new(), context.detail.clone());
    let poll = move |processes: &[(u32, Arc<Target>)]| {
        watched.retain(|id, _| processes.iter().any(|(its, _)| its == id));
        let look = |(id, target): &(u32, Arc<Target>)| {
            let (known, code) = (watched.entry(*id).or_default(), target.code());
            if known.instances.1 != code.len() {
                let find = |mapping| instances(target, mapping, &libraries, &mut symbols);
                known.instances = (code.iter().filter_map(find).flatten().collect(), code.len());
            }
            let entries = known.read(target, detail.lacks_collectives())?;
            Some(RecorderMessage::Events(snapshot(*id, clock::now_ns(), &entries)))
        };
        (Vec::from_iter(processes.iter().filter_map(look)), POLL_INTERVAL)
    };
    let poll = context.slower_while_brief(Box::new(poll), POLL_INTERVAL_WHILE_BRIEF);
    Ok(context.poll(INCIDENTS, vec![poll])?)
}

/// `symbols` has what was found in each file so far.
fn instances(
    target: &Target,
    mapping: &Mapping,
    libraries: &Libraries,
    symbols: &mut BTreeMap<LibraryId, Vec<u64>>,
) -> Option<Vec<u64>> {
    LIBRARIES.contains(&mapping.file_name()).then_some(())?;
    let library = target.library(mapping, libraries).ok()?;
    let search = || {
        let is_it = |name: &[u8]| name.starts_with(INSTANCE.0) && name.ends_with(INSTANCE.1);
        let found = Elf::open(&library.file).and_then(|elf| elf.variables(is_it));
        found.unwrap_or_default().iter().map(|symbol| symbol.address).collect()
    };
    let bias = mapping.bias(&library)?;
    Some(
        symbols
            .entry(library.id)
            .or_insert_with(search)
            .iter()
            .map(|it| it.wrapping_add(bias))
            .collect(),
    )
}

impl Watched {
    /// The entries, if the process has been quiet for a while and they have changed.
    fn read(&mut self, target: &Target, lacks_collectives: bool) -> Option<Vec<(usize, Entry)>> {
        let memory = &target.memory();
        let rings = self.instances.0.iter().filter_map(|&it| Ring::at(memory, memory.word(it)));
        let rings = Vec::from_iter(rings);
        let total = rings.iter().fold(0, |total, ring| ring.total.wrapping_add(total));
        let is_as_sent = |(sent, flags): &(u64, Vec<u64>)| {
            *sent == total && flags.iter().all(|&flag| memory.word(flag) as u8 == 0)
        };
        let has_grown = *self.first_total.get_or_insert(total) != total;
        let now_ns = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64;
        let latest_ns =
            rings.iter().filter_map(|it| Some(it.created_ns(it.latest().next()?))).max()?;
        (now_ns.saturating_sub(latest_ns) >= QUIET_NS
            && !self.sent.as_ref().is_some_and(is_as_sent))
        .then_some(())?;
        let flags = &mut self.sent.insert((total, Vec::new())).1;
        // A fork has a copy of its parent's.
        (has_grown || !target.is_fork()).then_some(())?;
        let with_history = lacks_collectives || !has_grown;
        let mut entries =
            Vec::from_iter(rings.iter().flat_map(|ring| ring.entries(flags, with_history)));
        entries.sort_by_key(|entry| entry.created_unix_ns);
        Some(telling(&entries))
    }
}

impl<'a> Ring<'a> {
    fn at(memory: &'a Remote, address: u64) -> Option<Self> {
        (address != 0).then_some(())?;
        let [first, end, capacity, total] =
            [ENTRIES, ENTRIES + 8, CAPACITY, TOTAL].map(|offset| memory.field(address, offset));
        let (count, bytes) = (total.min(capacity), end.checked_sub(first)?);
        let entry_bytes =
            bytes.checked_div(count).filter(|it| (u64::from(SIZES)..2048).contains(it))?;
        (count <= MAX_ENTRIES && entry_bytes * count == bytes).then_some(())?;
        let has_title = |offset: &u64| {
            text(memory, first.wrapping_add(offset + u64::from(TITLE)))
                .is_some_and(|it| it.contains(':'))
        };
        let group_offset = [24, 16].into_iter().find(has_title)?;
        Some(Self { memory, address, first, count, entry_bytes, total, group_offset })
    }

    /// The addresses of its entries, the latest first.
    fn latest(&self) -> impl Iterator<Item = u64> {
        let numbers = (self.total - self.count.min(MAX_READ)..self.total).rev();
        numbers.map(|number| self.first + number % self.count * self.entry_bytes)
    }

    fn created_ns(&self, entry: u64) -> u64 {
        self.memory.field(entry + self.group_offset, CREATED)
    }

    /// Those that a snapshot can keep, in order. `flags` gets where the pending ones will be marked.
    /// The earlier ones are read only `with_history`, for a job whose collectives were not all recorded.
    fn entries(&self, flags: &mut Vec<u64>, with_history: bool) -> Vec<Entry> {
        let (memory, members, mut settled) = (self.memory, self.members(), BTreeSet::new());
        let mut entries = Vec::new();
        for entry in self.latest() {
            let (fields, flag) = (entry + self.group_offset, entry + self.entry_bytes - 8);
            let (group_id, is_complete) = (memory.word(fields - 8), memory.word(flag) as u8 != 0);
            if settled.contains(&group_id) {
                if !with_history {
                    continue;
                }
            } else if is_complete {
                settled.insert(group_id);
            } else {
                flags.push(flag);
            }
            let texts = [TITLE, GROUP_NAME].map(|it| text(memory, fields.wrapping_add(it.into())));
            let [Some(title), Some(group)] = texts else { continue };
            let members = members.get(&group).cloned().unwrap_or_default();
            let dtype = memory.bytes(memory.field(fields, INPUT_TYPES), 1);
            let named = Entry::new(&title, &group, members, memory.field(fields, SEQ));
            entries.push(Entry {
                seq: named.seq.filter(|_| memory.field(fields, IS_TRANSFER) as u8 == 0),
                count: self.input_count(fields),
                dtype: dtype.and_then(|it| tensor::scalar_type(it[0])).map(Into::into),
                is_complete,
                created_unix_ns: self.created_ns(entry),
                ..named
            });
        }
        entries.reverse();
        entries
    }

    /// An entry has each input's number of dimensions, and all their sizes in a row.
    fn input_count(&self, fields: u64) -> Option<u64> {
        let small_vector = |offset: u32| {
            let lengths = self.memory.field(fields, offset + 8);
            let (length, capacity) = (lengths & u64::from(u32::MAX), lengths >> 32);
            (length <= capacity && (4..=MAX_DIMENSIONS).contains(&capacity)).then_some(())?;
            words(self.memory, self.memory.field(fields, offset), length)
        };
        let mut sizes = small_vector(SIZES)?.into_iter();
        small_vector(INPUT_DIMENSIONS)?.into_iter().try_fold(0_u64, |sum, dimensions| {
            sum.checked_add(sizes.by_ref().take(dimensions as usize).try_fold(1, u64::checked_mul)?)
        })
    }

    /// The ranks of each group, by its name.
    fn members(&self) -> BTreeMap<String, Arc<[u32]>> {
        let (memory, mut groups) = (self.memory, BTreeMap::new());
        let map = RANKS + if self.group_offset == 24 { RESETS_BYTES } else { 0 };
        let (mut nodes, mut room) =
            (vec![memory.field(self.address, map + MAP_ROOT)], 4 * MAX_MEMBERS);
        for _ in 0..2 * MAX_GROUPS {
            let Some(node) = nodes.pop() else { break };
            let name = text(memory, node.wrapping_add(NODE_KEY + u64::from(GROUP_NAME)));
            let Some(name) = name.filter(|_| node != 0) else { continue };
            nodes.extend(NODE_CHILDREN.map(|offset| memory.field(node, offset)));
            let [start, end] =
                [NODE_VALUE, NODE_VALUE + 8].map(|offset| memory.field(node, offset));
            let count =
                Some(end.wrapping_sub(start) / 8).filter(|&count| count <= room.min(MAX_MEMBERS));
            room -= count.unwrap_or(0);
            let ranks = count.and_then(|count| words(memory, start, count)).unwrap_or_default();
            groups.insert(name, ranks.into_iter().map(|rank| rank as u32).collect());
        }
        groups
    }
}

/// The `std::string` at `address`.
fn text(memory: &Remote, address: u64) -> Option<String> {
    let length = Some(memory.field(address, 8)).filter(|&length| length <= MAX_TEXT_BYTES)?;
    String::from_utf8(memory.bytes(memory.word(address), length as usize)?).ok()
}

fn words(memory: &Remote, address: u64, count: u64) -> Option<Vec<u64>> {
    let bytes = memory.bytes(address, count as usize * size_of::<u64>())?;
    Some(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
}
