//! The traps that are set in one process, and those that are on their way out.
//!
//! A trap that is set twice gives each event twice. So one that is wanted again is taken back from
//! among those that wait to be detached.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use anyhow::Result;

use crate::{
    binary::{Library, LibraryId},
    kernel::{Attachment, Trap, Uprobes},
};

/// Each of a collector's links holds a clone of its link_count, so others can tell when all are gone.
pub type LinkCount = Arc<()>;

pub struct Link {
    pub library: LibraryId,
    /// The number of the collector that it was set for.
    pub owner: Option<usize>,
    pub traps: Vec<Trap>,
    attachment: Attachment,
    _tally: Option<LinkCount>,
}

#[derive(Default)]
pub struct Links {
    /// Kept although their file is unmapped: the kernel puts them back if it is mapped again, even
    /// after an exec.
    held: Vec<Link>,
    leaving: Arc<Mutex<Vec<Link>>>,
    detacher: Option<JoinHandle<()>>,
}

impl Links {
    pub fn trapping(&self, library: LibraryId) -> BTreeSet<Trap> {
        let its = self.held.iter().filter(|link| link.library == library);
        its.flat_map(|link| link.traps.iter().copied()).collect()
    }

    /// Takes back all that are not detached yet, which waits for one at most.
    pub fn recall(&mut self) {
        self.held.append(&mut lock(&self.leaving));
        self.detacher.take().into_iter().for_each(|detacher| drop(detacher.join()));
    }

    pub fn take_out(&mut self, is_it: impl Fn(&Link) -> bool) -> Vec<Link> {
        self.held.extract_if(.., |link| is_it(link)).collect()
    }

    /// `traps` are in order.
    pub fn attach(
        &mut self,
        uprobes: &Uprobes,
        (library, pid): (&Library, u32),
        traps: &[Trap],
        owner: Option<(usize, &LinkCount)>,
    ) -> Result<()> {
        for traps in traps.chunks(uprobes.traps_per_link()) {
            self.held.push(Link {
                library: library.id,
                owner: owner.map(|(number, _)| number),
                traps: traps.into(),
                attachment: uprobes.attach(&library.path(), traps, pid)?,
                _tally: owner.map(|(_, link_count)| link_count.clone()),
            });
        }
        Ok(())
    }

    /// Detaches in the background. [`Self::recall`] must have come since the last time.
    pub fn detach(&mut self, links: Vec<Link>) {
        if links.is_empty() {
            return;
        }
        *lock(&self.leaving) = links;
        let leaving = self.leaving.clone();
        let run = move || std::iter::from_fn(|| lock(&leaving).pop()).for_each(drop);
        self.detacher = thread::Builder::new().name("detach".into()).spawn(run).ok();
    }

    /// For a process that is gone.
    pub fn release(self, uprobes: &Uprobes) {
        self.held.into_iter().for_each(|link| uprobes.detach(link.attachment));
    }
}

fn lock(links: &Mutex<Vec<Link>>) -> MutexGuard<'_, Vec<Link>> {
    links.lock().unwrap_or_else(PoisonError::into_inner)
}
