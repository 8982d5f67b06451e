//! Where segments are kept: on this host, or wherever a reader's own [`Storage`] reaches.

use std::{
    fmt::Debug,
    fs::{self, File, TryLockError},
    io::{self, BufReader, Read, Seek as _, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    time::SystemTime,
};

/// Folders of files that only ever grow.
pub trait Storage: Debug + Send + Sync {
    /// What is directly in `folder`.
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>>;

    /// How much of a file there is. It fails with [`io::ErrorKind::NotFound`] if there is none.
    fn measure(&self, path: &Path) -> io::Result<Extent>;

    /// Reads some of the bytes that a file was measured to have. More may follow them.
    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>>;

    /// Whether each read takes long, so that none should be made on the off chance.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether a daemon on this host is known to write the recording in `folder`.
    fn is_being_written(&self, _folder: &Path) -> bool {
        false
    }
}

/// Something in a folder.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Entry {
    /// The path, including the folder.
    pub path: PathBuf,
    /// Whether it is a folder.
    pub is_folder: bool,
}

/// How far a file has grown.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Its size in bytes.
    pub length: u64,
    /// When it last grew, by the storage's clock.
    pub modified: SystemTime,
}

/// This host's own file systems.
#[derive(Debug)]
pub struct Disk;

impl Storage for Disk {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        let entry = |entry: fs::DirEntry| {
            let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
            let is_file = entry.file_type().is_ok_and(|it| it.is_file());
            Entry { is_folder: is_folder || !is_file && entry.path().is_dir(), path: entry.path() }
        };
        fs::read_dir(folder)?.map(|it| it.map(entry)).collect()
    }

    fn measure(&self, path: &Path) -> io::Result<Extent> {
        let found = Some(path.metadata()?).filter(|it| it.is_file());
        let found = found.ok_or(io::ErrorKind::NotFound)?;
        Ok(Extent { length: found.len(), modified: found.modified()? })
    }

    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(bytes.start))?;
        Ok(Box::new(BufReader::new(file)))
    }

    /// The daemon holds a shared lock on the folder.
    fn is_being_written(&self, folder: &Path) -> bool {
        let is_held = |folder: File| matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
        File::open(folder).is_ok_and(is_held)
    }
}
