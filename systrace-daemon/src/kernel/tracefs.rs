//! Instances in tracefs. Unlike all else that the daemon makes in the kernel, these outlive it, so
//! each has a cleaner.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write as _},
    os::fd::{AsRawFd as _, OwnedFd},
    path::PathBuf,
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::{clock, helper};

/// The hidden option that makes this program a cleaner.
pub const CLEANER_OPTION: &str = "tracefs-cleaner";
/// The names of any daemon's instances begin with this.
const PREFIX: &str = "systrace-";
const CLEANER_TIMEOUT: Duration = Duration::from_secs(60);

/// A mount that is attached nowhere, so the host's own stay as they are.
struct Mount(OwnedFd);

/// A name for an instance, which is removed when this is dropped or the daemon is killed.
pub struct Reservation {
    mount: Mount,
    name: String,
    cleaner: Child,
}

impl Mount {
    fn new() -> io::Result<Self> {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{file}", self.0.as_raw_fd()).into()
    }

    /// Removes all whose name begins with `prefix`. The kernel refuses to remove what is in use.
    fn remove(&self, prefix: &str) -> io::Result<()> {
        let is_its = |name: &&str| name.starts_with(prefix);
        let mut outcome = Ok(());
        for entry in self.path("instances").read_dir()?.flatten() {
            if entry.file_name().to_str().as_ref().is_some_and(is_its) {
                outcome = outcome.and(fs::remove_dir(entry.path()));
            }
        }
        outcome
    }
}

impl Reservation {
    pub fn new() -> io::Result<Self> {
        let (mount, name) =
            (Mount::new()?, format!("{PREFIX}{}-{}", std::process::id(), clock::now_ns()));
        let cleaner = helper::command(CLEANER_OPTION).arg(&name).stdin(Stdio::piped()).spawn()?;
        Ok(Self { mount, name, cleaner })
    }

    /// The folder that is its instance, once that is made.
    pub fn instance(&self) -> PathBuf {
        self.mount.path(&format!("instances/{}", self.name))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // This closes its input, on which it cleans up.
        if !self.cleaner.wait().is_ok_and(|status| status.success())
            && let Err(error) = self.mount.remove(&self.name)
        {
            log::warn!("{} is left in tracefs until the next daemon starts: {error}", self.name);
        }
    }
}

/// Removes what daemons have left that were killed along with their cleaners.
pub fn remove_leftovers() {
    let _ = Mount::new().and_then(|mount| mount.remove(PREFIX));
}

/// Waits for the daemon to close standard input or die, and then removes what bears `name`.
pub fn clean_up(name: &str) -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let (mount, began) = (Mount::new()?, Instant::now());
    loop {
        match mount.remove(name) {
            // A dying process closes its files one after another.
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy
                    && began.elapsed() < CLEANER_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}

pub fn append(path: PathBuf, text: &str) -> io::Result<()> {
    OpenOptions::new().append(true).open(path)?.write_all(text.as_bytes())
}
