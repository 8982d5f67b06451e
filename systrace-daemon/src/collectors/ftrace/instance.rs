//! Making, setting up and removing a tracefs instance.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{self, BufReader, Write as _},
    os::{
        fd::{AsRawFd as _, OwnedFd},
        unix::fs::OpenOptionsExt as _,
    },
    path::PathBuf,
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::{Settings, Tracer};
use crate::{catalog::Pattern, clock, kernel::host, stacks::helper_command};

/// The hidden option that makes this program the cleaner of an instance.
pub const CLEANER_OPTION: &str = "ftrace-cleaner";
const CLEANER_TIMEOUT: Duration = Duration::from_secs(60);
const PREFIX: &str = "systrace-";
const OPTIONS: &str = "disable_on_free event-fork function-fork context-info nolatency-format norecord-tgid noraw nohex \
    nobin nosym-offset nosym-addr nostacktrace nouserstacktrace";
const MAX_BUFFERS_KB: u64 = 2 << 20;

/// A mount that is attached nowhere, so the host's own stay as they are.
struct Tracefs(OwnedFd);

/// It is removed when this is dropped.
pub struct Instance {
    pub path: PathBuf,
    pub pipe: Option<BufReader<File>>,
    /// While this is open, no one can remove the instance. When it is closed, however the daemon
    /// ends, the kernel stops recording and frees the buffers.
    free_buffer: Option<File>,
    /// Removes the instance if the daemon is killed, which takes its probes out of the kernel.
    cleaner: Child,
    _mount: Tracefs,
}

impl Tracefs {
    fn mount() -> io::Result<Self> {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    fn instances(&self) -> PathBuf {
        format!("/proc/self/fd/{}/instances", self.0.as_raw_fd()).into()
    }
}

/// Removes the instances of daemons that were killed along with their cleaners. The kernel refuses
/// to remove those in use.
pub fn remove_leftovers() {
    let Ok(mount) = Tracefs::mount() else { return };
    for entry in mount.instances().read_dir().into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// Waits for the daemon to close standard input or die, and then removes its instance.
pub fn clean_up(name: &str) -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let (mount, began) = (Tracefs::mount()?, Instant::now());
    loop {
        match fs::remove_dir(mount.instances().join(name)) {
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

impl Instance {
    pub fn create() -> io::Result<Self> {
        let mount = Tracefs::mount()?;
        let name = format!("{PREFIX}{}-{}", std::process::id(), clock::now_ns());
        let cleaner = helper_command(CLEANER_OPTION).arg(&name).stdin(Stdio::piped()).spawn()?;
        let path = mount.instances().join(name);
        let mut instance = Self { path, pipe: None, free_buffer: None, cleaner, _mount: mount };
        fs::create_dir(&instance.path)?;
        instance.free_buffer =
            Some(OpenOptions::new().write(true).open(instance.path.join("free_buffer"))?);
        instance.open_pipe()?;
        Ok(instance)
    }

    fn open_pipe(&mut self) -> io::Result<()> {
        let mut options = OpenOptions::new();
        let pipe =
            options.read(true).custom_flags(libc::O_NONBLOCK).open(self.path.join("trace_pipe"))?;
        self.pipe = Some(BufReader::with_capacity(1 << 16, pipe));
        Ok(())
    }

    pub fn write(&self, file: &str, text: &str) -> io::Result<()> {
        append(self.path.join(file), text)
    }

    pub fn configure(&mut self, settings: &Settings) -> Result<()> {
        self.write("tracing_on", "0")?;
        self.write("trace_clock", "boot")?;
        // An instance starts with the host's options.
        for option in OPTIONS.split(' ') {
            let _ = self.write("trace_options", option);
        }
        let cpus = host::cpus()?;
        if let Some(kilobytes) = settings.buffer_kb {
            ensure!(
                u64::from(kilobytes) * cpus as u64 <= MAX_BUFFERS_KB,
                "buffer_size_kb is for each of {cpus} CPUs, and all together may have {MAX_BUFFERS_KB}"
            );
            self.write("buffer_size_kb", &kilobytes.to_string())?;
        }
        if !settings.cpus.is_empty() {
            self.write("tracing_cpumask", &mask(&settings.cpus))?;
        }
        self.choose_events(&settings.events)?;
        let Some(tracer) = settings.tracer else { return Ok(()) };
        let name = if tracer == Tracer::Graph { "function_graph" } else { "function" };
        let offered = fs::read_to_string(self.path.join("available_tracers"))?;
        ensure!(
            offered.split_whitespace().any(|it| it == name),
            "this kernel has no {name} tracer for a private instance. A graph needs Linux 6.10"
        );
        for function in &settings.functions {
            self.write("set_ftrace_filter", &format!("{function}\n")).map_err(|error| {
                if error.kind() == io::ErrorKind::InvalidInput {
                    anyhow!("the kernel has no function {function} that can be traced")
                } else {
                    anyhow!("the kernel refuses to trace functions: {error}. Use events= instead")
                }
            })?;
        }
        // The tracer cannot change while it is read.
        self.pipe = None;
        self.write("current_tracer", name)?;
        if tracer == Tracer::Graph {
            for option in ["abstime", "cpu", "proc", "duration", "tail"] {
                self.write("trace_options", &format!("funcgraph-{option}"))?;
            }
        }
        Ok(self.open_pipe()?)
    }

    /// A pattern without a colon is held against both the event's name and its system's.
    fn choose_events(&self, patterns: &[String]) -> Result<()> {
        let available = fs::read_to_string(self.path.join("../../available_events"))?;
        for text in patterns {
            let pattern = Pattern::new(text);
            let is_wanted = |event: &&str| {
                event.split(':').chain([*event]).any(|name| pattern.matches(name.as_bytes()))
            };
            let mut chosen = available.lines().filter(is_wanted).peekable();
            ensure!(
                chosen.peek().is_some(),
                "the kernel has no event {text}. See available_events in tracefs"
            );
            for event in chosen {
                self.write("set_event", &format!("{event}\n"))
                    .with_context(|| format!("the event {event} cannot be traced"))?;
            }
        }
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        (self.pipe, self.free_buffer) = (None, None);
        // This closes its input, on which it removes the instance.
        let _ = self.cleaner.wait();
        if self.path.exists()
            && let Err(error) = fs::remove_dir(&self.path)
        {
            log::warn!("a tracefs instance is left until the next daemon starts: {error}");
        }
    }
}

/// Words of 32 bits in hexadecimal, the highest first.
fn mask(cpus: &BTreeSet<u16>) -> String {
    let word = |index: u16| {
        let its = cpus.iter().filter(|&cpu| cpu / 32 == index);
        format!("{:x}", its.fold(0_u32, |word, cpu| word | 1 << (cpu % 32)))
    };
    let words = cpus.last().map_or(0, |last| last / 32);
    Vec::from_iter((0..=words).rev().map(word)).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_has_a_word_for_each_32_cpus() {
        assert_eq!(super::mask(&[0, 5, 65].into()), "2,0,21");
    }
}
