//! `--format flamegraph`: an SVG that zooms and searches, drawn by inferno.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use inferno::flamegraph::{
    self, Options,
    color::{BackgroundColor, Color, MultiPalette, Palette, PaletteMap},
};
use itertools::Itertools as _;
use systrace_analysis::{labels, profile::Profile as StepProfile};
use systrace_recording::{Frame, Language, Printable};

use super::{
    profile::{Drawing, Key, Profile},
    time_profile::BLOCKED,
};

/// Counts are capped so that their sum fits in 64 bits.
const MAX_COUNT: u64 = 1 << 44;

const BLOCKED_FRAME: &str = "(blocked)_[i]";

type Label = fn(&Frame) -> String;

pub fn write(profile: &Profile, output: &mut dyn Write) -> io::Result<()> {
    let mut options = Options::default();
    options.subtitle = Some(profile.drawing.subtitle.clone());
    options.colors = Palette::Multi(MultiPalette::Java);
    draw(profile, options, labels::summed, output)
}

/// Draws in the muted colours of the HTML report, `width` pixels wide.
pub fn write_for_page(profile: &Profile, width: usize, output: &mut dyn Write) -> io::Result<()> {
    let shade = |r, g, b| Color { r, g, b };
    let mut colours = PaletteMap::default();
    for frame in &profile.frames {
        let colour = match frame.lang {
            _ if frame.is_users() => shade(0xfb, 0xc5, 0x8c),
            Language::Python => shade(0xb9, 0xcf, 0xec),
            _ => shade(0xd3, 0xd8, 0xe0),
        };
        colours.insert(name(frame, brief), colour);
    }
    let roots = profile.samples.keys().flat_map(|key| [clean(&key.process), clean(&key.part.1)]);
    for name in roots.chain([String::new(), BLOCKED_FRAME.into()]) {
        colours.insert(name, shade(0xec, 0xef, 0xf4));
    }
    let mut options = Options::default();
    (options.image_width, options.font_width) = (Some(width), 0.62);
    options.bgcolors = Some(BackgroundColor::Flat(shade(0xff, 0xff, 0xff)));
    options.palette_map = Some(&mut colours);
    draw(profile, options, brief, output)
}

/// Draws the second of two runs, coloured by how much each function has changed since the first.
pub fn write_difference(runs: [&[StepProfile]; 2], output: &mut dyn Write) -> io::Result<()> {
    // Lines move when code is edited, so frames go by their functions.
    let label = |frame: &Frame| clean(&Frame { line: None, ..frame.clone() }.brief());
    let mut microseconds = BTreeMap::<String, [f64; 2]>::new();
    for (index, run) in runs.into_iter().enumerate() {
        for (profile, moment) in
            run.iter().flat_map(|it| it.moments.iter().map(move |moment| (it, moment)))
        {
            let frames = moment
                .stack
                .as_ref()
                .map_or("(no stack)".into(), |it| it.iter().rev().map(label).join(";"));
            microseconds.entry(frames).or_default()[index] +=
                1e3 * profile.per_step(moment.ns) / run.len() as f64;
        }
    }
    let line = |(frames, both): (String, [f64; 2])| {
        let [before, after] = both.map(|it| (it as u64).min(MAX_COUNT));
        format!("{frames} {before} {after}")
    };
    let lines = microseconds.into_iter().map(line).collect_vec();
    let mut options = Options::default();
    (options.title, options.count_name) = ("The change in a step".into(), "µs".into());
    options.subtitle =
        Some("The widths are those after the change. Red has grown, and blue has shrunk.".into());
    options.direction = flamegraph::Direction::Inverted;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), output)
}

fn brief(frame: &Frame) -> String {
    if frame.lang == Language::Python { frame.brief() } else { labels::summed(frame) }
}

fn draw(
    profile: &Profile,
    mut options: Options<'_>,
    label: Label,
    output: &mut dyn Write,
) -> io::Result<()> {
    let names: Vec<_> = profile.frames.iter().map(|frame| name(frame, label)).collect();
    let Drawing { title, unit: (unit, scale), .. } = &profile.drawing;
    let line = |(key, values): (&Key, &Vec<u64>)| {
        let value = Some(values[profile.shown]).filter(|&value| value > 0)?;
        let mut line = format!("{};{}", clean(&key.process), clean(&key.part.1));
        for &frame in key.frames.iter().rev() {
            line += ";";
            line += &names[frame as usize - 1];
        }
        let is_blocked =
            key.detail.as_ref().is_some_and(|(name, value)| (*name, &**value) == BLOCKED);
        let state = if is_blocked { format!(";{BLOCKED_FRAME}") } else { String::new() };
        Some(format!("{line}{state} {}", (value / scale).clamp(1, MAX_COUNT)))
    };
    let lines: Vec<_> = profile.samples.iter().filter_map(line).collect();

    options.title = (*title).into();
    options.count_name = (*unit).into();
    // Stacks are deep, and a browser opens at the top.
    options.direction = flamegraph::Direction::Inverted;
    options.deterministic = true;
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), output)
}

/// The suffix picks a colour, and is not shown.
fn name(frame: &Frame, label: Label) -> String {
    let name = clean(&label(frame));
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
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    match text.trim_end().rsplit_once(' ') {
        Some((start, last)) if last.starts_with(is_numeric) => format!("{start}\u{a0}{last}"),
        _ => text,
    }
}
