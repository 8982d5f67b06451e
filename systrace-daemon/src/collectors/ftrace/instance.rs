//! Making, setting up and removing a tracefs instance.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{self, BufReader},
    os::unix::fs::OpenOptionsExt as _,
    path::PathBuf,
};

use anyhow::{Context as _, Result, anyhow, ensure};

use super::{Settings, Tracer};
use crate::{
    catalog::Pattern,
    kernel::{
        host,
        tracefs::{Reservation, append},
    },
};

const OPTIONS: &str = "disable_on_free event-fork function-fork context-info nolatency-format norecord-tgid noraw nohex \
    nobin nosym-offset nosym-addr nostacktrace nouserstacktrace";
const MAX_BUFFERS_KB: u64 = 2 << 20;

/// It is removed when this is dropped.
pub struct Instance {
    pub path: PathBuf,
    pub pipe: Option<BufReader<File>>,
    /// While this is open, no one can remove the instance. When it is closed, however the daemon
    /// ends, the kernel stops recording and frees the buffers.
    _free_buffer: File,
    /// This is dropped last, when nothing holds the instance any more.
    _reservation: Reservation,
}

impl Instance {
    pub fn create() -> io::Result<Self> {
        let _reservation = Reservation::new()?;
        let path = _reservation.instance();
        fs::create_dir(&path)?;
        let _free_buffer = OpenOptions::new().write(true).open(path.join("free_buffer"))?;
        let mut instance = Self { path, pipe: None, _free_buffer, _reservation };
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
