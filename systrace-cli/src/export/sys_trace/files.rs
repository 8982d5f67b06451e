//! Many files that grow side by side.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io::{self, Write as _},
    path::{Path, PathBuf},
};

use crate::output::append_to;

/// There can be more files than descriptors, so none stays open.
const MAX_BUFFERED_BYTES: usize = 8 << 20;

/// What stands before, between and after a file's entries.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub head: &'static str,
    pub separator: &'static str,
    pub tail: &'static str,
}

pub struct File {
    path: PathBuf,
    layout: Layout,
}

pub struct BufferedFiles {
    folder: PathBuf,
    unwritten: BTreeMap<PathBuf, (Layout, Vec<u8>)>,
    buffered_bytes: usize,
}

impl File {
    pub fn new(folder: &str, name: String, layout: Layout) -> Self {
        Self { path: Path::new(folder).join(name), layout }
    }
}

impl BufferedFiles {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), unwritten: BTreeMap::new(), buffered_bytes: 0 }
    }

    pub fn has(&self, folder: &str) -> bool {
        self.unwritten.keys().any(|path| path.starts_with(folder))
    }

    pub fn append(&mut self, File { path, layout }: File, entry: &[u8]) -> io::Result<()> {
        let (before, (_, bytes)) = match self.unwritten.entry(path) {
            Entry::Vacant(file) => (layout.head, file.insert((layout, Vec::new()))),
            Entry::Occupied(file) => (layout.separator, file.into_mut()),
        };
        bytes.extend([before.as_bytes(), entry].concat());
        self.buffered_bytes += entry.len();
        if self.buffered_bytes > MAX_BUFFERED_BYTES { self.flush() } else { Ok(()) }
    }

    /// Returns their paths in the folder.
    pub fn finish(mut self) -> io::Result<Vec<PathBuf>> {
        self.unwritten.values_mut().for_each(|(layout, bytes)| bytes.extend(layout.tail.bytes()));
        self.flush().map(|()| self.unwritten.into_keys().collect())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.buffered_bytes = 0;
        self.unwritten.iter_mut().try_for_each(|(path, (_, bytes))| {
            append_to(&self.folder.join(path))?.write_all(&std::mem::take(bytes))
        })
    }
}
