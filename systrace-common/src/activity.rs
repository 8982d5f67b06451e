//! What the bridge passes through its probe point: batches of [`Record`]s.
//!
//! A job keeps its bridge while the daemon is upgraded, so these layouts never change. New sorts
//! may be added, and readers skip those that they do not know.

use bytemuck::{Pod, Zeroable};

use crate::event::Header;

/// A batch this large spreads the cost of one trap over a hundred records.
pub const BATCH_BYTES: usize = 8192;
/// Longer names are cut.
pub const MAX_NAME_BYTES: usize = 4096;
/// The value of a [`Sort::COUNTER_READING`] that is all of the device.
pub const PARTS_PER_WHOLE: u64 = 1_000_000;

/// Records back to back. One of [`Sort::NONE`], or the lack of room for another, ends them.
pub type Batch = [u64; BATCH_BYTES / 8];

/// A batch in the ring buffer.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Activity {
    /// Names the bridge's thread.
    pub header: Header,
    /// The records of work and launches in the batch, plus those that the vendor or the bridge dropped.
    pub count: u64,
    /// All zero if it could not be read.
    pub batch: Batch,
}

/// What a [`Record`] is of.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Sort(u16);

impl Sort {
    /// The end of a batch.
    pub const NONE: Self = Self(0);
    /// A kernel's run, which its name may show to be a collective's.
    pub const KERNEL: Self = Self(1);
    /// A copy or a fill.
    pub const COPY: Self = Self(2);
    /// A collective that the vendor reports as such.
    pub const COLLECTIVE: Self = Self(3);
    /// The host's call that asked for one of those.
    pub const LAUNCH: Self = Self(4);
    /// The bridge cannot record, for the reason that is its name. Without a name, it can.
    pub const STATE: Self = Self(5);
    /// A share of a device that its hardware counters show to be in use. Its name is a gauge's, and
    /// its `bytes` are the share, out of [`PARTS_PER_WHOLE`].
    pub const COUNTER_READING: Self = Self(6);
    /// As [`Self::STATE`], for those counters.
    pub const COUNTING_STATE: Self = Self(7);
}

/// Followed by `text_bytes` of its name, which are padded to a multiple of eight.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    /// On `CLOCK_BOOTTIME`.
    pub start_ns: u64,
    /// On `CLOCK_BOOTTIME`.
    pub end_ns: u64,
    /// What a launch and its work have in common, or 0.
    pub correlation: u64,
    /// What it moved, or 0.
    pub bytes: u64,
    /// The vendor's number for the stream or queue.
    pub stream: u64,
    /// A hash of its name, whose text is sent only now and then.
    pub name: u64,
    /// The device, as the process numbers them. For a launch, the thread.
    pub place: u32,
    /// What it is of.
    pub sort: Sort,
    /// Zero if the name's text is not sent.
    pub text_bytes: u16,
}

/// The records of a batch, each with the text of its name if that was sent. The batch is the job's, so it may hold anything.
pub fn records(batch: &Batch) -> impl Iterator<Item = (&Record, &[u8])> {
    let mut rest: &[u8] = bytemuck::cast_slice(batch);
    core::iter::from_fn(move || {
        let (head, tail) = rest.split_at_checked(size_of::<Record>())?;
        let record: &Record = bytemuck::from_bytes(head);
        let length = usize::from(record.text_bytes);
        let text;
        (text, rest) = tail.split_at_checked(length.next_multiple_of(8))?;
        (record.sort != Sort::NONE).then_some((record, &text[..length]))
    })
}
