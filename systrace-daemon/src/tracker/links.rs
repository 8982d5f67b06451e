//! The traps that are set in one process, and those that wait to be detached.
//!
//! A trap that is set twice gives each event twice. So one that is wanted again is taken back from
//! among those that wait.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;

use crate::{
    binary::{Library, LibraryId},
    kernel::{Attachment, Trap, Uprobes},
};

/// Each of a collector's links holds a clone, so that others can tell when all are detached.
pub type LinkCount = Arc<()>;

pub struct Link {
    pub library: LibraryId,
    /// The number of the collector that it was set for.
    pub owner: Option<usize>,
    pub traps: Vec<Trap>,
    _attachment: Attachment,
    _count: Option<LinkCount>,
}

#[derive(Default)]
pub struct Links {
    /// These are kept even if their file is unmapped. The kernel puts them back if it is mapped
    /// again, also after an exec.
    held: Vec<Link>,
    /// Each is locked while it is being detached, and empty after that.
    leaving: Vec<Arc<Mutex<Option<Link>>>>,
}

impl Links {
    pub fn traps_in(&self, library: LibraryId) -> BTreeSet<Trap> {
        let links = self.held.iter().filter(|link| link.library == library);
        links.flat_map(|link| link.traps.iter().copied()).collect()
    }

    /// Takes back the links that are not detached yet, and then removes the unwanted ones.
    pub fn take_out(&mut self, is_unwanted: impl Fn(&Link) -> bool) -> Vec<Link> {
        for slot in self.leaving.drain(..) {
            self.held.extend(slot.lock().unwrap_or_else(PoisonError::into_inner).take());
        }
        self.held.extract_if(.., |link| is_unwanted(link)).collect()
    }

    /// `traps` must be sorted.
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
                _attachment: uprobes.attach(&library.path(), traps, pid)?,
                _count: owner.map(|(_, count)| count.clone()),
            });
        }
        Ok(())
    }

    /// Detaches `links` in the background, unless they are taken back first.
    pub fn detach(&mut self, uprobes: &Uprobes, links: Vec<Link>) {
        for slot in links.into_iter().map(|link| Arc::new(Mutex::new(Some(link)))) {
            self.leaving.push(slot.clone());
            uprobes.in_background(move || drop(slot.lock().map(|mut link| *link = None)));
        }
    }

    /// Detaches all links of a process that has exited.
    pub fn release(self, uprobes: &Uprobes) {
        self.held.into_iter().for_each(|link| uprobes.in_background(|| drop(link)));
    }
}
