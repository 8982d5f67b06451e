//! Instances and probe events in tracefs. Unlike all else that the daemon makes in the kernel, these
//! outlive it, so each has a cleaner.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{self, Write as _},
    os::fd::{AsRawFd as _, OwnedFd},
    path::{Path, PathBuf},
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::Trap;
use crate::{clock, helper};

/// The hidden option that makes this program a cleaner.
pub const CLEANER_OPTION: &str = "tracefs-cleaner";
/// The names of all that any daemon makes begin with this.
pub const PREFIX: &str = "systrace_";
const CLEANER_TIMEOUT: Duration = Duration::from_secs(60);

/// A mount that is attached nowhere, so the host's own stay as they are.
struct Mount(OwnedFd);

/// A name for an instance or a group of events. What bears it is removed when this is dropped, or
/// the daemon is killed.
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

    /// The lock keeps other daemons from taking a new event for a leftover before it is in use.
    fn lock_probe_events(&self) -> io::Result<File> {
        let file = OpenOptions::new().append(true).open(self.path("uprobe_events"))?;
        file.lock().map(|()| file)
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
        let (mut commands, probes) =
            (self.lock_probe_events()?, fs::read(self.path("uprobe_events"))?);
        let probes = String::from_utf8_lossy(&probes);
        let events = probes.lines().filter_map(|it| it.strip_prefix("p:")?.split(' ').next());
        for event in BTreeSet::from_iter(events.filter(is_its)) {
            outcome = outcome.and(commands.write_all(format!("-:{event}\n").as_bytes()));
        }
        outcome
    }
}

impl Reservation {
    pub fn new() -> io::Result<Self> {
        let (mount, name) =
            (Mount::new()?, format!("{PREFIX}{}_{}", std::process::id(), clock::now_ns()));
        let cleaner = helper::command(CLEANER_OPTION).arg(&name).stdin(Stdio::piped()).spawn()?;
        Ok(Self { mount, name, cleaner })
    }

    /// The folder that is its instance, once that is made.
    pub fn instance(&self) -> PathBuf {
        self.mount.path(&format!("instances/{}", self.name))
    }

    /// Defines one `event` for all the `traps` in `file`, and has `open` use it by its id.
    pub fn add_probe_event<T>(
        &self,
        event: u64,
        (file, traps): (&Path, &[Trap]),
        open: impl FnOnce(u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let (mut commands, name) = (self.mount.lock_probe_events()?, self.event_name(event));
        let define = |Trap { offset, semaphore }: &Trap| {
            format!("p:{name} {}:{offset:#x}({semaphore:#x})\n", file.display())
        };
        commands.write_all(String::from_iter(traps.iter().map(define)).as_bytes())?;
        let id = fs::read_to_string(self.mount.path(&format!("events/{name}/id")))?;
        open(id.trim().parse().map_err(io::Error::other)?)
    }

    pub fn remove_probe_event(&self, event: u64) -> io::Result<()> {
        append(self.mount.path("uprobe_events"), &format!("-:{}\n", self.event_name(event)))
    }

    fn event_name(&self, event: u64) -> String {
        format!("{}/calls_{event}", self.name)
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
