//! Open files, shared by the processes that map them.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{fd::AsRawFd as _, unix::fs::MetadataExt as _},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError, Weak},
};

/// Changes when the file is replaced or rewritten.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct LibraryId {
    device: u64,
    inode: u64,
    length: u64,
    modified: (i64, i64),
}

/// A library or program, which stays readable when it is deleted or its process exits.
#[derive(Debug)]
pub struct Library {
    pub id: LibraryId,
    pub file: File,
}

impl Library {
    /// A path that leads to this very file, from any mount namespace's contents.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }
}

#[derive(Debug, Default)]
pub struct Libraries(Mutex<HashMap<LibraryId, Weak<Library>>>);

impl Libraries {
    /// Returns the one [`Library`] for `file`, so that many ranks cost one descriptor.
    pub fn share(&self, file: File) -> io::Result<Arc<Library>> {
        let metadata = file.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        let id = LibraryId {
            device: metadata.dev(),
            inode: metadata.ino(),
            length: metadata.len(),
            modified,
        };
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = known.get(&id).and_then(Weak::upgrade) {
            return Ok(library);
        }
        known.retain(|_, library| library.strong_count() > 0);
        let library = Arc::new(Library { id, file });
        known.insert(id, Arc::downgrade(&library));
        Ok(library)
    }
}
