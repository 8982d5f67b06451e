//! A socket's file. Its folder may be a user's, so it is reached through a descriptor, and no link
//! is followed.

use std::{
    fs::File,
    os::{
        fd::AsRawFd as _,
        unix::{
            fs::{FileTypeExt as _, MetadataExt as _},
            net,
        },
    },
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid},
    io::Errno,
    net as raw,
};
use systrace_recording::Owner;

/// The file is removed when this is dropped.
pub struct SocketFile {
    _folder: File,
    path: PathBuf,
}

impl SocketFile {
    pub fn bind(path: &Path, owner: Option<Owner>) -> Result<(net::UnixListener, Self)> {
        let name = path.file_name().context("it names no file")?;
        let folder = File::open(Path::new(".").join(path.parent().unwrap_or(path)))?;
        // This path also avoids the limit of 107 bytes on a socket's address.
        let path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
        let address = raw::SocketAddrUnix::new(&path)?;
        let new_socket = || {
            let flags = raw::SocketFlags::CLOEXEC | raw::SocketFlags::NONBLOCK;
            raw::socket_with(raw::AddressFamily::UNIX, raw::SocketType::STREAM, flags, None)
        };
        if let Ok(existing) = path.symlink_metadata() {
            ensure!(existing.file_type().is_socket(), "something else is there");
            let is_dead = raw::connect(new_socket()?, &address) == Err(Errno::CONNREFUSED);
            ensure!(is_dead, "another daemon listens there");
            std::fs::remove_file(&path)?;
        }
        let socket = new_socket()?;
        // The file gets the socket's mode. To change it later would be to follow a link.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        raw::bind(&socket, &address)?;
        let file = Self { _folder: folder, path };
        raw::listen(&socket, libc::SOMAXCONN)?;
        // Some network file systems refuse. The owner can still use the abstract socket.
        let _ = owner.map(|owner| set_owner(&file.path, owner));
        Ok((socket.into(), file))
    }
}

/// The folder's owner may have put another file in its place meanwhile.
fn set_owner(path: &Path, owner: Owner) -> Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(found.file_type().is_socket() && found.nlink() == 1, "it is not the socket");
    let (uid, gid) = (Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)));
    rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?;
    if reader_group(Some(owner)).is_some() {
        rustix::fs::chmod(
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            Mode::from_raw_mode(0o660),
        )?;
    }
    Ok(())
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// The group that recordings are shared with, if they belong to no one user.
pub fn reader_group(owner: Option<Owner>) -> Option<u32> {
    owner.filter(|owner| owner.uid == 0).map(|owner| owner.gid)
}
