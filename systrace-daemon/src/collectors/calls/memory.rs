//! Allocations and frees, each counted once, however many layers of a runtime it passes through.
//!
//! The outermost call counts, since that has what the job asked for and what it will free. The
//! layers below add what only they know. What else they allocate meanwhile counts on its own.
//!
//! An address is the job's from the return of its allocation to the entry of its free. With those
//! times, one that is reused by another thread stays in order.

use std::{collections::BTreeMap, mem, sync::Arc};

use foldhash::HashMap;
use systrace_common::event::Call;
use systrace_recording::{End, Event, Kind, Memory, Space, Value, arg};

use super::frame::{Frame, Work};
use crate::{
    catalog::{Alloc, Field, Free, Source},
    collectors::Output,
    stacks::PendingStack,
};

/// Beyond these, frees are recorded without their sizes.
const MAX_LIVE: usize = 1 << 18;
const MAX_POOLS: usize = 256;

/// Whether the memory is a tensor's, and its address. A tensor lies inside other memory.
type Key = (bool, u64);

/// What a layer has allocated, which the layer above may yet claim.
pub struct Allocation {
    event: Event,
    /// `None` for a mere range of addresses.
    memory: Option<Memory>,
    address: Option<u64>,
    pool: Option<u64>,
    is_opaque: bool,
    /// The caller had the address already.
    is_registration: bool,
}

/// A free that has not returned.
struct Release {
    event: Event,
    stack: PendingStack,
    was_live: Option<Option<Memory>>,
}

#[derive(Default)]
pub struct Allocations {
    live: HashMap<Key, Option<Memory>>,
    releases: HashMap<Key, Release>,
    /// By address, how many frees are to come before the one that counts.
    references: HashMap<u64, u32>,
    /// By address, the handle that is mapped there.
    mappings: BTreeMap<u64, u64>,
    /// By thread.
    devices: HashMap<u32, u32>,
    pools: HashMap<u64, (i32, Option<u32>)>,
}

impl Allocations {
    pub fn use_device(&mut self, entry: &Call, device: &Field) {
        self.devices.extend(device.number(entry).map(|device| (entry.header.tid, device as u32)));
    }

    pub fn thread_exited(&mut self, tid: u32) {
        self.devices.remove(&tid);
    }

    pub fn retain(&mut self, address: Option<u64>) {
        if let Some(address) = address.filter(|_| self.references.len() < MAX_LIVE) {
            *self.references.entry(address).or_default() += 1;
        }
    }

    /// Returns false if it had no reference but the last.
    fn drop_reference(&mut self, address: u64) -> bool {
        let Some(count) = self.references.remove(&address) else { return false };
        self.references.extend((count > 1).then_some((address, count - 1)));
        true
    }

    pub fn map(&mut self, handle: Option<u64>, address: Option<u64>) {
        let has_room = self.mappings.len().max(self.references.len()) < MAX_LIVE;
        if let Some((handle, address)) = handle.zip(address).filter(|_| has_room) {
            self.mappings.insert(address, handle);
            self.retain(Some(handle));
        }
    }

    /// Memory whose handle was released while it was mapped is freed only now.
    pub fn unmap(
        &mut self,
        address: Option<u64>,
        size: Option<u64>,
        frame: &Frame,
        out: &mut Vec<Output>,
    ) {
        let Some((start, size)) = address.zip(size) else { return };
        let unmapped = self.mappings.extract_if(start..start.saturating_add(size), |_, _| true);
        for (_, handle) in Vec::from_iter(unmapped) {
            if !self.drop_reference(handle)
                && let Some(Some(memory)) = self.live.remove(&(false, handle))
            {
                let event = Event { kind: Kind::Free(memory), ..frame.span.clone() };
                out.push(Output::Stacked(event, stack_of(frame)));
            }
        }
    }

    /// Keeps only what lost events cannot have changed.
    pub fn lose_track(&mut self) {
        let Self { mut devices, pools, .. } = mem::take(self);
        if devices.values().min() != devices.values().max() {
            devices.clear();
        }
        (self.devices, self.pools) = (devices, pools);
    }

    pub fn free_all(&mut self, free: impl Fn(Memory) -> Event, out: &mut Vec<Output>) {
        self.references.clear();
        self.mappings.clear();
        for ((is_tensor, _), memory) in self.live.drain() {
            let Some(mut event) = memory.map(&free) else { continue };
            if is_tensor {
                event.set(arg::TENSOR, true);
            }
            out.push(Output::Stacked(event, PendingStack::missed()));
        }
    }

    pub fn begin_alloc(&self, alloc: &Alloc, frame: &mut Frame) {
        frame.work =
            Work::Allocating { own: self.describe(alloc, frame).into(), below: Vec::new() };
    }

    pub fn allocated(
        &mut self,
        alloc: &Alloc,
        frame: &mut Frame,
        returned: Option<&Call>,
        failure: Option<i32>,
        outer: &mut [Frame],
        out: &mut Vec<Output>,
    ) {
        let work = mem::replace(&mut frame.work, Work::Nothing);
        let Work::Allocating { mut own, below: mut inner } = work else { return };
        own.address = alloc.address.read(&frame.entry, returned);
        own.event.start_ns = returned.unwrap_or(&frame.entry).header.time_ns;
        let above = outer.iter_mut().rfind(|outer| outer.is_layer && frame.is_layer);
        match failure {
            // The layer above may try again in another way.
            Some(_) if above.is_some() => {}
            Some(status) => out.push(failed(own.failure(), status, frame)),
            // Nothing was asked for.
            None if own.address == Some(0) || own.size() == Some(0) => {}
            None => {
                for part in inner.extract_if(.., |part| own.is_made_of(part)).collect::<Vec<_>>() {
                    self.absorb(&mut own, part);
                }
                inner.push(*own);
            }
        }
        match above {
            Some(Frame { work: Work::Allocating { below, .. }, .. }) => below.extend(inner),
            _ => inner.into_iter().for_each(|each| self.count(each, frame, out)),
        }
    }

    pub fn begin_free(&mut self, free: &Free, frame: &mut Frame, outer: &mut [Frame]) {
        let address = free.address.number(&frame.entry);
        let key = (free.is_tensor, address.unwrap_or(0));
        frame.work = Work::Freeing(None);
        let mut is_inner = false;
        for outer in outer.iter_mut().filter(|outer| outer.is_layer && frame.is_layer) {
            is_inner = true;
            match &mut outer.work {
                Work::Allocating { below, .. } => below.retain(|each| each.address != address),
                Work::Nothing => return,
                _ => {}
            }
        }
        if !free.is_tensor && self.drop_reference(key.1) {
            return frame.work = Work::Nothing;
        }
        let was_live = self.live.remove(&key);
        if key.1 == 0 || (is_inner && was_live.is_none()) {
            return;
        }
        let unknown = Memory { address, space: free.space.into(), ..Memory::default() };
        let mut event =
            Event { kind: Kind::Free(was_live.flatten().unwrap_or(unknown)), ..frame.span.clone() };
        if free.is_tensor {
            event.set(arg::TENSOR, true);
        }
        self.releases.insert(key, Release { event, stack: stack_of(frame), was_live });
        frame.work = Work::Freeing(address);
    }

    pub fn freed(
        &mut self,
        frame: &mut Frame,
        failure: Option<i32>,
        outer: &[Frame],
        out: &mut Vec<Output>,
    ) {
        let release = self.take_release(frame);
        let Some(status) = failure else {
            return out.extend(release.and_then(|(_, release)| release.output()));
        };
        self.live.extend(release.and_then(|(key, release)| Some((key, release.was_live?))));
        if !outer.iter().any(|outer| outer.is_layer) {
            let event = Event { kind: Kind::Instant { size: None }, ..frame.span.clone() };
            out.push(failed(event, status, frame));
        }
    }

    /// Settles a call that was not seen to return.
    pub fn give_up(&mut self, frame: &mut Frame, how: End, out: &mut Vec<Output>) {
        match &mut frame.work {
            Work::Allocating { own, below } => {
                // That is how PyTorch's host allocator fails.
                let thrown = (how == End::Unwound).then(|| own.failure());
                mem::take(below).into_iter().for_each(|each| self.count(each, frame, out));
                if let Some(mut event) = thrown {
                    event.set(arg::STATUS, "exception");
                    out.push(Output::Stacked(event, stack_of(frame)));
                    frame.work = Work::Nothing;
                }
            }
            // Frees seldom fail, and one that is left out looks like a leak.
            Work::Freeing(_) => {
                let Some((_, mut release)) = self.take_release(frame) else { return };
                release.event.estimated = true;
                out.extend(release.output());
            }
            _ => {}
        }
    }

    fn describe(&self, alloc: &Alloc, frame: &Frame) -> Allocation {
        let entry = &frame.entry;
        let pool = alloc.pool.as_ref().and_then(|pool| pool.number(entry));
        let mut event = frame.span.clone();
        let memory = alloc.space(entry).map(|space| {
            let named = || Some(alloc.device.as_ref()?.number(entry)? as u32);
            let device = named().or_else(|| self.devices.get(&entry.header.tid).copied());
            let stated =
                (space.into(), device.filter(|_| space == Space::Device && pool.is_none()));
            let known = pool.and_then(|pool| self.pools.get(&pool).copied());
            if pool.is_some() && known.is_none() {
                event.set(arg::SPACE_GUESSED, true);
            }
            let (space, device) = known.unwrap_or(stated);
            Memory { address: None, size: alloc.size.number(entry), space, device }
        });
        if alloc.is_tensor {
            event.set(arg::TENSOR, true);
        }
        let is_registration = matches!(alloc.address, Source::Entry(_)) && !alloc.is_tensor;
        let is_opaque = alloc.is_opaque;
        Allocation { event, memory, address: None, pool, is_opaque, is_registration }
    }

    fn absorb(&mut self, own: &mut Allocation, part: Allocation) {
        let (Some(memory), Some(below)) = (&mut own.memory, part.memory) else { return };
        if let Some(pool) = part.pool {
            if self.pools.len() < MAX_POOLS {
                self.pools.insert(pool, (memory.space, memory.device));
            }
        } else if memory.space == below.space {
            memory.device = below.device.or(memory.device);
        }
        let is_new = |(name, _): &(Arc<str>, Value)| {
            own.event.arg(name).is_none() && **name != *arg::SPACE_GUESSED
        };
        let new_args: Vec<_> = part.event.args.into_iter().filter(is_new).collect();
        own.event.args.extend(new_args);
        if let Some(size) = below.size.filter(|&size| Some(size) != memory.size) {
            own.event.set("driver_bytes", size);
        }
    }

    fn count(&mut self, allocation: Allocation, frame: &Frame, out: &mut Vec<Output>) {
        let Allocation { event, memory, address, is_registration, .. } = allocation;
        let memory = memory.map(|memory| Memory { address, ..memory });
        let key = (event.arg(arg::TENSOR).is_some(), address.unwrap_or(0));
        if is_registration && self.live.contains_key(&key) {
            return self.retain(address);
        }
        // Another thread's free has evidently worked, and readers need it first.
        out.extend(self.releases.remove(&key).and_then(Release::output));
        if self.live.len() < MAX_LIVE && address.is_some() {
            self.live.insert(key, memory);
        }
        let event = memory.map(|memory| Event { kind: Kind::Alloc(memory), ..event });
        out.extend(event.map(|event| Output::Stacked(event, stack_of(frame))));
    }

    fn take_release(&mut self, frame: &Frame) -> Option<(Key, Release)> {
        let Work::Freeing(Some(address)) = frame.work else { return None };
        let is_tensor = !frame.is_layer;
        let key = (is_tensor, address);
        let is_its =
            |event: &Event| (event.tid, event.start_ns) == (frame.span.tid, frame.span.start_ns);
        self.releases.get(&key).filter(|release| is_its(&release.event))?;
        self.releases.remove_entry(&key)
    }
}

impl Allocation {
    fn size(&self) -> Option<u64> {
        self.memory?.size
    }

    /// Whether the two may be the same bytes.
    fn is_made_of(&self, part: &Self) -> bool {
        let extent = |of: &Self| Some((of.address?, of.address?.saturating_add(of.size()?)));
        let are_apart =
            extent(self).zip(extent(part)).is_some_and(|((start, end), (its_start, its_end))| {
                end <= its_start || its_end <= start
            });
        self.is_opaque || part.is_opaque || !are_apart
    }

    /// The event for its failure, still without the status.
    fn failure(&self) -> Event {
        let mut event = Event { kind: Kind::Instant { size: self.size() }, ..self.event.clone() };
        if let Some(memory) = self.memory {
            event.set(arg::SPACE, memory.space().name());
            memory.device.into_iter().for_each(|device| event.set(arg::DEVICE, u64::from(device)));
        }
        event
    }
}

impl Release {
    fn output(self) -> Option<Output> {
        (self.was_live != Some(None)).then_some(Output::Stacked(self.event, self.stack))
    }
}

fn stack_of(frame: &Frame) -> PendingStack {
    frame.pending.clone().unwrap_or_else(PendingStack::shed)
}

/// A call that failed moved no memory, and is an instant with its status.
fn failed(mut event: Event, status: i32, frame: &Frame) -> Output {
    event.set(arg::STATUS, i64::from(status));
    Output::Stacked(event, stack_of(frame))
}
