//! Files made by root in a folder that a user owns. Everything goes through a descriptor and
//! follows no link, so that user cannot steer a write elsewhere.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd as _},
        unix::fs::{DirBuilderExt as _, MetadataExt as _, fchown, lchown},
    },
    path::{Path, PathBuf},
};

use nix::{
    dir::Dir,
    fcntl::{OFlag, openat},
    sys::stat::{Mode, mkdirat},
    unistd::{UnlinkatFlags, unlinkat},
};

/// Who a recording belongs to.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The user.
    pub uid: u32,
    /// The group, which may read it.
    pub gid: u32,
}

#[derive(Debug)]
pub struct Folder {
    descriptor: File,
    owner: Option<Owner>,
}

impl Folder {
    /// Opens `path`. Only the folders that this has to create are given to `owner`.
    pub fn open_or_create(path: &Path, owner: Option<Owner>) -> io::Result<Self> {
        let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
        let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
        fs::DirBuilder::new().recursive(true).mode(0o750).create(path)?;
        if let Some(Owner { uid, gid }) = owner {
            for created in missing {
                ignore_refusal(lchown(created, Some(uid), Some(gid)))?;
            }
        }
        Ok(Self { descriptor: File::open(path)?, owner })
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { descriptor: File::open(path)?, owner: None })
    }

    /// Those that are text.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut listing = Dir::openat(
            &self.descriptor,
            ".",
            OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        Ok(listing
            .iter()
            .flatten()
            .filter_map(|it| Some(it.file_name().to_str().ok()?.into()))
            .collect())
    }

    pub fn is_deleted(&self) -> bool {
        is_deleted(&self.descriptor)
    }

    /// Where it is now, which differs from where it was made if it has been moved.
    pub fn current_path(&self) -> io::Result<PathBuf> {
        fs::read_link(format!("/proc/self/fd/{}", self.descriptor.as_raw_fd()))
    }

    pub fn open_file(&self, name: &str) -> io::Result<File> {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        Ok(openat(&self.descriptor, name, flags, Mode::empty())?.into())
    }

    /// Says that it is being written, for as long as this is open.
    pub fn lock(&self) {
        let _ = self.descriptor.lock_shared();
    }

    /// True on a file system that cannot tell.
    pub fn is_locked(&self) -> bool {
        self.descriptor.try_lock().is_err() || self.descriptor.unlock().is_err()
    }

    /// Creates a folder inside this one. It must not exist.
    pub fn create_folder(&self, name: &str) -> io::Result<Self> {
        mkdirat(&self.descriptor, name, Mode::from_bits_truncate(0o750))?;
        let folder = self.folder(name)?;
        self.hand_over(&folder.descriptor)?;
        Ok(folder)
    }

    pub fn folder(&self, name: &str) -> io::Result<Self> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let descriptor = openat(&self.descriptor, name, flags, Mode::empty())?;
        Ok(Self { descriptor: descriptor.into(), owner: self.owner })
    }

    /// Creates a file to append to. It must not exist.
    pub fn create_file(&self, name: &str) -> io::Result<File> {
        let flags =
            OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CLOEXEC;
        let descriptor = openat(&self.descriptor, name, flags, Mode::from_bits_truncate(0o640))?;
        self.hand_over(&descriptor)?;
        Ok(descriptor.into())
    }

    pub fn remove_file(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.descriptor, name, UnlinkatFlags::NoRemoveDir)?)
    }

    pub fn remove_folder(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.descriptor, name, UnlinkatFlags::RemoveDir)?)
    }

    fn hand_over(&self, descriptor: impl AsFd) -> io::Result<()> {
        let Some(Owner { uid, gid }) = self.owner else { return Ok(()) };
        ignore_refusal(fchown(descriptor, Some(uid), Some(gid)))
    }
}

/// A deleted file still takes writes, which then go nowhere.
pub fn is_deleted(file: &File) -> bool {
    file.metadata()
        .map_or_else(|it| it.kind() == io::ErrorKind::StaleNetworkFileHandle, |it| it.nlink() == 0)
}

/// Some network file systems let root write but not change owners. A recording with the wrong
/// owner is better than none.
fn ignore_refusal(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == io::ErrorKind::PermissionDenied { Ok(()) } else { Err(error) }
    })
}
