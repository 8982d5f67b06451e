//! Where segments are kept: on this host, or wherever a reader's own [`Storage`] reaches.

use std::{
    fmt::Debug,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

/// Folders of files.
pub trait Storage: Debug + Send + Sync {
    /// What is directly in `folder`.
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>>;

    /// Reads a file from its start. No more than `length` bytes will be asked for.
    fn open(&self, path: &Path, length: u64) -> io::Result<Box<dyn Read + Send>>;

    /// Whether each read takes long, so that none should be made on the off chance.
    fn is_remote(&self) -> bool;
}

/// Something in a folder.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Entry {
    /// The path, including the folder.
    pub path: PathBuf,
    /// `None` for a folder.
    pub length: Option<u64>,
}

/// This host's own file systems.
#[derive(Debug)]
pub struct Disk;

impl Storage for Disk {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            // Retention may have deleted it meanwhile.
            let found = path.metadata().ok().filter(|it| it.is_file() || it.is_dir());
            entries
                .extend(found.map(|it| Entry { path, length: it.is_file().then_some(it.len()) }));
        }
        Ok(entries)
    }

    fn open(&self, path: &Path, _: u64) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(BufReader::new(File::open(path)?)))
    }

    fn is_remote(&self) -> bool {
        false
    }
}
