//! Stacks for a terminal.

use std::{collections::BTreeSet, fmt};

use systrace_recording::{Frame, Language, Printable, proto::process::Part, words};

use super::{BLOCKED, Group, Stacks, Thread};

/// Of the innermost frames, this many are shown unless all are asked for.
const KERNEL_FRAMES: usize = 2;
const NATIVE_FRAMES: usize = 10;

/// Innermost first. In brief, that is all the Python frames and what the innermost waits in.
pub(super) fn lines(thread: &Thread, is_full: bool) -> Vec<String> {
    let is_python = |frame: &&Frame| frame.lang == Language::Python;
    let mut lines: Vec<_> = if is_full {
        thread.stack.iter().map(Frame::located).collect()
    } else {
        let innermost = || thread.stack.iter().take_while(|frame| !is_python(frame));
        let inner = |lang| innermost().filter(move |frame| frame.lang == lang);
        // Where in native code a running thread happens to be would keep alike ranks apart.
        let is_chance =
            thread.state != BLOCKED && thread.stack.iter().any(|frame| is_python(&frame));
        // A closed library, such as a device's driver, has many frames with no name in a row.
        let mut native = Vec::from_iter(inner(Language::Native).filter(|_| !is_chance).map(brief));
        native.dedup();
        let left_out = (native.len() > NATIVE_FRAMES).then(|| "…".into());
        native.truncate(NATIVE_FRAMES);
        let kernel = inner(Language::Kernel).take(KERNEL_FRAMES).map(Frame::located);
        kernel
            .chain(native)
            .chain(left_out)
            .chain(thread.stack.iter().filter(is_python).map(Frame::located))
            .collect()
    };
    lines.extend(thread.stack_cut.then(|| "(cut: the outer frames could not be read)".into()));
    lines.extend(
        (thread.stack_guessed && is_full)
            .then(|| "(guessed: some native code could not be unwound)".into()),
    );
    lines
}

fn brief(frame: &Frame) -> String {
    let name = words::plain_name(frame.function.as_deref().unwrap_or("(unknown)"));
    match frame {
        Frame { file: Some(file), line: Some(line), .. } => {
            format!("{name} ({}:{line})", words::file_name(file))
        }
        Frame { module: Some(module), .. } => format!("{name} ({})", words::file_name(module)),
        _ => name,
    }
}

pub fn write(out: &mut fmt::Formatter<'_>, stacks: &Stacks) -> fmt::Result {
    for group in &stacks.groups {
        writeln!(out, "{}", Printable(&group.heading()))?;
        group.key.lines.iter().try_for_each(|it| writeln!(out, "    {}", Printable(it)))?;
        writeln!(out)?;
    }
    stacks.unseen.iter().try_for_each(|sentence| writeln!(out, "UNSEEN  {}", Printable(sentence)))
}

impl Group {
    pub(super) fn heading(&self) -> String {
        let Self { threads, key } = self;
        let first = &threads[0];
        let seconds =
            |ns: fn(&Thread) -> u64| threads.iter().map(ns).min().unwrap_or(0) as f64 / 1e9;
        let mut heading = format!("{}: {}", self.owners(), key.thread);
        heading += &match threads.len() {
            1 => format!(" ({}, tid {}), {}", first.host, first.tid, first.state),
            count => format!(" ({count} of them), {}", first.state),
        };
        let stay_s = seconds(|thread| thread.seen_ns.saturating_sub(thread.since_ns));
        if stay_s >= 1.0 {
            heading += &format!(", seen only here for {stay_s:.1} s");
        }
        if key.has_ended {
            heading +=
                &format!(", last seen {:.1} s before the end", seconds(|thread| thread.age_ns));
        }
        heading
    }

    fn owners(&self) -> String {
        let ranks: BTreeSet<_> = self.threads.iter().filter_map(|thread| thread.rank).collect();
        let unnumbered = self.threads.iter().filter(|thread| thread.rank.is_none());
        let unnumbered: BTreeSet<_> =
            unnumbered.map(|thread| (&thread.process, thread.pid)).collect();
        let whose = if self.threads[0].part == Part::Worker { "workers of " } else { "" };
        let mut owners = Vec::new();
        owners.extend((!ranks.is_empty()).then(|| format!("{whose}{}", words::ranks(ranks))));
        for alike in Vec::from_iter(unnumbered).chunk_by(|one, other| one.0 == other.0) {
            owners.push(match alike {
                [(name, pid)] => format!("{name} (pid {pid})"),
                _ => format!("{} processes of {}", alike.len(), alike[0].0),
            });
        }
        owners.join(", ")
    }
}
