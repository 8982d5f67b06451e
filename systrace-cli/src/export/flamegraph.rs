//! `--format flamegraph`: an SVG that zooms and searches, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::{
    self, Options,
    color::{MultiPalette, Palette},
};
use systrace_timeline::{Frame, Language, Printable};

use super::profile::{Key, Profile, Time, Total};
use crate::labels;

pub fn write(profile: &Profile, output: &mut dyn Write) -> io::Result<()> {
    let names: Vec<_> = profile.frames.iter().map(name).collect();
    let line = |(key, total): &(Key, Total)| {
        let mut line = format!("{};{}", clean(&key.process), clean(&key.thread));
        for &frame in key.frames.iter().rev() {
            line += ";";
            line += &names[frame as usize - 1];
        }
        let state = if key.is_blocked { ";(blocked)_[i]" } else { "" };
        format!("{line}{state} {}", (total.ns / 1_000_000).clamp(1, u32::MAX.into()))
    };
    let lines: Vec<_> = profile.samples.iter().map(line).collect();

    let mut options = Options::default();
    options.title = if profile.time == Time::Cpu { "On-CPU time" } else { "Wall time" }.into();
    let mut subtitle = format!(
        "Estimated from a sample every {:.1} ms. Python is green.",
        profile.period_ns as f64 / 1e6
    );
    if profile.time == Time::Wall {
        subtitle += " Waits for a CPU are not in it.";
    }
    options.subtitle = Some(subtitle);
    options.count_name = "ms".into();
    options.colors = Palette::Multi(MultiPalette::Java);
    // Stacks are deep, and a browser opens at the top.
    options.direction = flamegraph::Direction::Inverted;
    options.deterministic = true;
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), output)
}

/// The suffix picks a colour, and is not shown.
fn name(frame: &Frame) -> String {
    let name = clean(&labels::summed(frame));
    match frame.lang {
        Language::Python => name + "_[j]",
        Language::Kernel => name + "_[k]",
        Language::Native => name,
    }
}

/// inferno splits frames at `;`, and takes a last word that is a number for a second count.
fn clean(text: &str) -> String {
    let text =
        Printable(text).to_string().replace(';', ":").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    match text.trim_end().rsplit_once(' ') {
        Some((start, last))
            if last.starts_with(|letter: char| letter.is_ascii_digit() || letter == '.') =>
        {
            format!("{start}\u{a0}{last}")
        }
        _ => text,
    }
}
