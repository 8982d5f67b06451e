//! `--format flamegraph`: an SVG that zooms and searches, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::{
    self, Options,
    color::{MultiPalette, Palette},
};
use systrace_timeline::{Frame, Language, Printable};

use super::{
    profile::{Drawing, Key, Profile},
    time_profile::BLOCKED,
};
use crate::labels;

/// Keeps the sum within a word.
const MAX_COUNT: u64 = 1 << 44;

pub fn write(profile: &Profile, output: &mut dyn Write) -> io::Result<()> {
    let names: Vec<_> = profile.frames.iter().map(name).collect();
    let Drawing { title, subtitle, unit: (unit, scale) } = &profile.drawing;
    let line = |(key, values): (&Key, &Vec<u64>)| {
        let value = Some(values[profile.shown]).filter(|&value| value > 0)?;
        let mut line = format!("{};{}", clean(&key.process), clean(&key.part.1));
        for &frame in key.frames.iter().rev() {
            line += ";";
            line += &names[frame as usize - 1];
        }
        let is_blocked =
            key.detail.as_ref().is_some_and(|(name, value)| (*name, &**value) == BLOCKED);
        let state = if is_blocked { ";(blocked)_[i]" } else { "" };
        Some(format!("{line}{state} {}", (value / scale).clamp(1, MAX_COUNT)))
    };
    let lines: Vec<_> = profile.samples.iter().filter_map(line).collect();

    let mut options = Options::default();
    options.title = (*title).into();
    options.subtitle = Some(subtitle.clone());
    options.count_name = (*unit).into();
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
