//! `--on-finding`: running the user's program for one finding after another.

use std::{
    env,
    io::{self, Seek as _, Write as _},
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use rustix::{
    fs::{Access, access},
    process::{Pid, Signal, kill_process_group},
};

use super::{PROGRAM_POLL, notes::Notes};
use crate::say;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ATTEMPTS: u32 = 5;
/// It doubles with each failure.
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Program {
    path: PathBuf,
    /// It has the first of the undelivered messages.
    running: Option<(Child, Instant)>,
    /// One that has failed waits until then.
    retry: Instant,
}

impl Program {
    /// A mistake in its name must not wait for the first incident.
    pub fn find(name: &Path) -> Result<Self> {
        let is_bare = name.components().count() == 1;
        let search = env::var_os("PATH").filter(|_| is_bare).unwrap_or_default();
        let places = env::split_paths(&search).chain([".".into()]).map(|it| it.join(name));
        let mut programs = places.filter(|it| it.is_file() && access(it, Access::EXEC_OK).is_ok());
        let path = programs.next().with_context(|| {
            format!(
                "`{}` is no program that can be run. Give --on-finding an executable file, with no arguments",
                name.display()
            )
        })?;
        Ok(Self { path: std::path::absolute(path)?, running: None, retry: Instant::now() })
    }

    /// Never waits. Returns whether there is more to do.
    pub fn advance(&mut self, notes: &mut Notes) -> bool {
        self.reap(notes);
        let is_due = |failures| failures == 0 || Instant::now() >= self.retry;
        if self.running.is_none()
            && let Some(index) = notes.undelivered.iter().position(|it| is_due(it.failures))
        {
            notes.undelivered.rotate_left(index);
            match self.start(&notes.undelivered[0].message) {
                Ok(child) => self.running = Some((child, Instant::now())),
                Err(error) => self.settle(notes, Err(error.to_string())),
            }
        }
        !notes.undelivered.is_empty()
    }

    /// Waits for the one that is running, so that it need not be run again.
    pub fn finish(&mut self, notes: &mut Notes) {
        while self.running.is_some() {
            thread::sleep(PROGRAM_POLL);
            self.reap(notes);
        }
    }

    /// Its input is a file, since a program that reads nothing would leave a pipe full.
    fn start(&self, message: &str) -> io::Result<Child> {
        let mut input = tempfile::tempfile()?;
        writeln!(input, "{message}").and_then(|()| input.rewind())?;
        Command::new(&self.path).stdin(input).process_group(0).spawn()
    }

    fn reap(&mut self, notes: &mut Notes) {
        let Some((child, started)) = &mut self.running else { return };
        let outcome = match child.try_wait() {
            Ok(None) if started.elapsed() < TIMEOUT => return,
            Ok(None) => {
                let _ =
                    kill_process_group(Pid::from_child(child), Signal::KILL).map(|()| child.wait());
                Err(format!("it took more than {} s", TIMEOUT.as_secs()))
            }
            Ok(Some(status)) => status.success().then_some(()).ok_or(status.to_string()),
            Err(error) => Err(error.to_string()),
        };
        self.running = None;
        self.settle(notes, outcome);
    }

    fn settle(&mut self, notes: &mut Notes, outcome: Result<(), String>) {
        if let (Some(mut delivery), Err(why)) = (notes.undelivered.pop_front(), outcome) {
            self.retry = Instant::now() + RETRY_DELAY * (1 << delivery.failures.min(MAX_ATTEMPTS));
            delivery.failures += 1;
            let is_last = delivery.failures >= MAX_ATTEMPTS;
            let next = if is_last { "That finding is given up" } else { "It is tried again" };
            say("warning", &format!("{} failed ({why}). {next}", self.path.display()));
            notes.undelivered.extend((!is_last).then_some(delivery));
        }
        notes.save();
    }
}
