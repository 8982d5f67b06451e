//! The hidden folder in which an import is written, so that it appears whole or not at all.
//!
//! A failure or a signal removes the draft. After SIGKILL the next import does, which knows a dead
//! draft from a live one by its lock.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, renameat_with};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
    low_level::emulate_default_handler,
};

const PREFIX: &str = ".import-";
const LOCK: &str = "lock";
/// The folder in a draft that holds an earlier import while the new one takes its place.
const REPLACED: &str = "replaced";

pub struct Draft {
    output: PathBuf,
    /// A signal's cleanup holds this until the process ends, so nothing is created after it.
    created: Arc<Mutex<Created>>,
}

#[derive(Default)]
struct Created {
    draft: PathBuf,
    lock: Option<File>,
    /// The output folder and those above it that did not exist, innermost first.
    parents: Vec<PathBuf>,
}

impl Draft {
    pub fn create(output: &Path) -> io::Result<Self> {
        let draft = Self { output: output.into(), created: Arc::default() };
        let (mut signals, created) = (Signals::new(fatal_signals())?, draft.created.clone());
        thread::Builder::new().spawn(move || {
            if let Some(signal) = signals.forever().next() {
                let mut created = lock(&created);
                created.remove();
                let _ = emulate_default_handler(signal);
            }
        })?;
        lock(&draft.created).create(output)?;
        Ok(draft)
    }

    /// Lets `create` make something in the draft's folder.
    pub fn with_folder<T>(&self, create: impl FnOnce(&Path) -> T) -> T {
        create(&lock(&self.created).draft)
    }

    /// Moves `written` to `name` in the output folder. Returns whether that replaces an import.
    pub fn publish(&self, written: &Path, name: &str) -> io::Result<bool> {
        let (created, target) = (lock(&self.created), self.output.join(name));
        if renameat_with(CWD, written, CWD, &target, RenameFlags::EXCHANGE).is_ok() {
            return Ok(true);
        }
        // There is no earlier import, or the file system cannot exchange, as NFS cannot.
        let replaced = created.draft.join(REPLACED);
        fs::create_dir_all(&replaced)?;
        let is_replacing = fs::rename(&target, replaced.join(name)).is_ok();
        fs::rename(written, target).map(|()| is_replacing)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        lock(&self.created).remove();
    }
}

impl Created {
    fn create(&mut self, output: &Path) -> io::Result<()> {
        let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
        self.parents = output.ancestors().take_while(is_missing).map(Into::into).collect();
        fs::create_dir_all(output)?;
        for entry in fs::read_dir(output)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && entry.file_type().is_ok_and(|it| it.is_dir())
                && let Ok(file) = open_lock(&entry.path())
                && file.try_lock().is_ok()
            {
                remove_draft(&entry.path(), file);
            }
        }
        // Until a draft is locked, another import can take it for a dead one.
        while !self.draft.join(LOCK).exists() || self.lock.is_none() {
            self.draft = tempfile::Builder::new().prefix(PREFIX).tempdir_in(output)?.keep();
            self.lock = match open_lock(&self.draft) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                // Where the file system has no locks, no import removes another's draft.
                file => Some(file?).inspect(|file| drop(file.lock())),
            };
        }
        Ok(())
    }

    fn remove(&mut self) {
        match self.lock.take() {
            Some(file) => remove_draft(&self.draft, file),
            None => drop(fs::remove_dir(&self.draft)),
        }
        // This fails for the folders that an import has been published in.
        self.parents.drain(..).for_each(|parent| drop(fs::remove_dir(parent)));
    }
}

fn lock(created: &Mutex<Created>) -> MutexGuard<'_, Created> {
    created.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_lock(draft: &Path) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(draft.join(LOCK), flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// An earlier import whose successor never arrived is put back first.
fn remove_draft(draft: &Path, lock: File) {
    let replaced = draft.join(REPLACED);
    for earlier in replaced.read_dir().into_iter().flatten().flatten() {
        let target = draft.with_file_name(earlier.file_name());
        if replaced.is_symlink() || !target.exists() && fs::rename(earlier.path(), target).is_err()
        {
            return;
        }
    }
    // During a signal, the main thread may still be adding files.
    let is_removed = (0..3).any(|_| fs::remove_dir_all(draft).is_ok());
    // NFS keeps a deleted file in its folder for as long as it is open.
    drop(lock);
    if !is_removed {
        let _ = fs::remove_dir_all(draft);
    }
}

/// Those that this process inherited as ignored, as under `nohup`, stay ignored.
fn fatal_signals() -> impl Iterator<Item = i32> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    [SIGHUP, SIGINT, SIGTERM].into_iter().filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}
