//! Open files, shared by the processes that map them.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{
        fd::AsRawFd as _,
        unix::fs::{FileExt as _, MetadataExt as _},
    },
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak},
};

use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Elf, exits};

/// Changes when the file is replaced or rewritten.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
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
    environ: OnceLock<Option<u64>>,
}

impl LibraryId {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Ok(Self { device: metadata.dev(), inode: metadata.ino(), length: metadata.len(), modified })
    }
}

impl Library {
    /// The address of its `environ` variable, if it exports one.
    pub fn environ(&self) -> Option<u64> {
        let is_environ = |name: &[u8]| matches!(name, b"environ" | b"__environ");
        *self.environ.get_or_init(|| Elf::open(&self.file).ok()?.variable(is_environ))
    }

    /// Whether a probe at `offset` is of the cheap sort.
    pub fn is_emulated(&self, offset: u64) -> bool {
        let mut code = [0; 16];
        self.file.read_at(&mut code, offset).is_ok() && exits::is_emulated(code)
    }

    /// False once the file has been written to.
    pub fn is_unchanged(&self) -> bool {
        LibraryId::of(&self.file).is_ok_and(|id| id == self.id)
    }

    /// A path to this very file, even if it is deleted or in another mount namespace.
    pub fn path(&self) -> PathBuf {
        path_of(&self.file)
    }
}

/// A path to an open file.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

#[derive(Debug, Default)]
pub struct Libraries {
    open: Mutex<HashMap<LibraryId, Weak<Library>>>,
    vdso: OnceLock<Option<Arc<Library>>>,
}

impl Libraries {
    /// Opens what the `O_PATH` descriptor `link` leads to, if that is a regular file.
    pub fn open(&self, link: &File) -> io::Result<Arc<Library>> {
        if !link.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        self.share(File::open(path_of(link))?)
    }

    /// The kernel's own library, which is the same in every process.
    pub fn vdso(&self) -> io::Result<Arc<Library>> {
        let copy = || {
            let myself = Process::myself().ok()?;
            let (start, end) =
                myself.maps().ok()?.into_iter().find(|map| map.pathname == MMapPath::Vdso)?.address;
            let mut bytes = vec![0; (end - start) as usize];
            myself.mem().ok()?.read_exact_at(&mut bytes, start).ok()?;
            let file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
            file.write_all_at(&bytes, 0).ok()?;
            self.share(file).ok()
        };
        self.vdso.get_or_init(copy).clone().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Returns the one [`Library`] for `file`, so that many ranks cost one descriptor.
    fn share(&self, file: File) -> io::Result<Arc<Library>> {
        let id = LibraryId::of(&file)?;
        let mut known = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = known.get(&id).and_then(Weak::upgrade) {
            return Ok(library);
        }
        known.retain(|_, library| library.strong_count() > 0);
        let library = Arc::new(Library { id, file, environ: OnceLock::new() });
        known.insert(id, Arc::downgrade(&library));
        Ok(library)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt as _};

    use super::*;

    #[test]
    fn opens_files_once_and_devices_never() {
        let libraries = Libraries::default();
        let open = |path| {
            libraries.open(&OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?)
        };
        assert!(Arc::ptr_eq(&open("/bin/true").unwrap(), &open("/bin/true").unwrap()));
        assert_eq!(open("/dev/null").unwrap_err().to_string(), "it is not a regular file");
    }
}
