//! Records on their way from the vendor's threads to the probe point.

use std::{
    hash::BuildHasher as _,
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
};

use foldhash::{HashMap, HashSet, quality::FixedState};
use systrace_common::activity::{BATCH_BYTES, Batch, MAX_NAME_BYTES, Record, Sort};

use crate::probe::Probe;

/// These bound what the bridge takes of the job's memory, to about 10 MB and 4 MB.
const MAX_RECORDS: usize = 1 << 17;
const MAX_TEXT_BYTES: usize = 4 << 20;

static INBOX: Mutex<Option<Inbox>> = Mutex::new(None);

/// What has come since the last round.
#[derive(Default)]
pub struct Inbox {
    records: Vec<Record>,
    names: HashMap<u64, Box<[u8]>>,
    text_bytes: usize,
    pub dropped: u64,
}

pub struct Outbox {
    probe: Probe,
    batch: Box<Batch>,
    used: usize,
    count: u64,
    sent_names: HashSet<u64>,
}

/// Lets `fill` add to the inbox, unless nobody wants records, or this is a forked child.
pub fn deliver(fill: impl FnOnce(&mut Inbox)) {
    if crate::worker::is_in_this_process()
        && let Some(inbox) = inbox().as_mut()
    {
        fill(inbox);
    }
}

fn inbox() -> MutexGuard<'static, Option<Inbox>> {
    INBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Inbox {
    /// `shift_ns` puts its times on `CLOCK_BOOTTIME`.
    pub fn add(&mut self, mut record: Record, name: &[u8], shift_ns: u64) {
        let has_room = self.records.len() < MAX_RECORDS && self.text_bytes < MAX_TEXT_BYTES;
        // A vendor gives no times for work that it has not seen finish.
        if !has_room || record.start_ns == 0 || record.end_ns < record.start_ns {
            return self.dropped += 1;
        }
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        record.name = FixedState::default().hash_one(name);
        self.names.entry(record.name).or_insert_with(|| {
            self.text_bytes += name.len();
            name.into()
        });
        record.start_ns = record.start_ns.wrapping_add(shift_ns);
        record.end_ns = record.end_ns.wrapping_add(shift_ns);
        self.records.push(record);
    }
}

impl Outbox {
    pub fn new(probe: Probe) -> Self {
        Self { probe, batch: Box::new([0; _]), used: 0, count: 0, sent_names: HashSet::default() }
    }

    pub fn open(&mut self) {
        *inbox() = Some(Inbox::default());
    }

    pub fn close(&mut self) {
        *inbox() = None;
    }

    /// Sends the state and each name again, for a daemon that is new or has lost a batch.
    pub fn resend_state(&mut self, fault: &str) {
        self.sent_names.clear();
        self.push(Record { sort: Sort::STATE, ..Record::default() }, fault.as_bytes());
    }

    pub fn send(&mut self) {
        let Inbox { mut records, names, dropped, .. } =
            inbox().as_mut().map(mem::take).unwrap_or_default();
        // Launches go first, so that the daemon has them when their work arrives.
        records.sort_by_key(|record| record.sort != Sort::LAUNCH);
        for record in records {
            let name = names.get(&record.name).filter(|_| self.sent_names.insert(record.name));
            self.push(record, name.map_or(&[], |name| name));
            self.count += 1;
        }
        // The daemon takes the difference between a batch's count and its records as lost.
        self.count += dropped;
        self.fire();
    }

    /// Sends records that do not come through the inbox, each with its name.
    pub fn send_named<'a>(&mut self, records: impl IntoIterator<Item = (Record, &'a str)>) {
        records.into_iter().for_each(|(record, name)| self.push(record, name.as_bytes()));
        self.fire();
    }

    fn push(&mut self, record: Record, text: &[u8]) {
        let size = size_of::<Record>() + text.len().next_multiple_of(8);
        if self.used + size > BATCH_BYTES {
            self.fire();
        }
        let record = Record { text_bytes: text.len() as u16, ..record };
        let room = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.batch[..])[self.used..];
        let (head, tail) = room.split_at_mut(size_of::<Record>());
        head.copy_from_slice(bytemuck::bytes_of(&record));
        tail[..text.len()].copy_from_slice(text);
        self.used += size;
    }

    fn fire(&mut self) {
        if self.used > 0 || self.count > 0 {
            // This ends the batch, and maps its pages in, which the probe cannot do.
            self.batch[mem::take(&mut self.used) / 8..].fill(0);
            self.probe.fire(&self.batch, mem::take(&mut self.count));
        }
    }
}
