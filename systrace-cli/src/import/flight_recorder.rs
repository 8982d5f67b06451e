//! The dumps of PyTorch's Flight Recorder, one for each rank, as a pickle or as JSON.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read as _},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, bail, ensure};
use itertools::Itertools as _;
use serde::Deserialize;
use systrace_recording::{
    Event, Frame, IMPORT_PREFIX, Language, decode_text,
    flight_recorder::{self, Entry, FLIGHT_RECORDER},
    words,
};

use super::{
    TraceInfo, cannot_import,
    draft::Draft,
    input::{TRUNCATED, explain},
    pickle,
    write::{PROCESS, start_recording},
};

const MAX_BYTES: u64 = 256 << 20;
/// A dump has one of these among its first keys, and no profiler's trace does.
const KEYS: [&str; 3] = ["entries", "pg_config", "pg_status"];
const START_BYTES: u64 = 4096;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_FRAMES: usize = 64;

/// The texts are borrowed, as a pickle can repeat a long one at no cost.
#[derive(Deserialize)]
struct Dump<'a> {
    #[serde(default, borrow)]
    entries: Vec<Call<'a>>,
    #[serde(borrow)]
    pg_config: BTreeMap<Text<'a>, Group<'a>>,
}

#[derive(Default, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Group<'a> {
    /// Such as `[0, 4]`.
    #[serde(borrow)]
    ranks: Text<'a>,
}

#[derive(Deserialize)]
struct Call<'a> {
    /// Its name and its description.
    #[serde(borrow)]
    process_group: (Text<'a>, Text<'a>),
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    #[serde(borrow)]
    profiling_name: Text<'a>,
    time_created_ns: u64,
    input_sizes: Vec<Vec<u64>>,
    #[serde(default, borrow)]
    input_dtypes: Vec<Text<'a>>,
    #[serde(borrow)]
    state: Text<'a>,
    #[serde(default)]
    retired: bool,
    #[serde(default)]
    is_p2p: bool,
    #[serde(default, borrow)]
    frames: Vec<Caller<'a>>,
}

#[derive(Deserialize)]
struct Caller<'a> {
    #[serde(borrow)]
    name: Text<'a>,
    #[serde(borrow)]
    filename: Text<'a>,
    line: u32,
}

/// What is kept of one rank's dump.
pub struct RankDump {
    file: PathBuf,
    rank: u32,
    /// The highest rank in any of its groups.
    last_member: u32,
    entries: Vec<(usize, Entry)>,
    times: Option<(u64, u64)>,
}

/// Whether the file begins as a dump does. A pipe cannot be read twice, and is taken for none.
pub fn is_dump(path: &Path) -> bool {
    let start = start_of(path);
    let text = io::read_to_string(decode_text(&*start)).unwrap_or_default();
    start.first() == Some(&pickle::PROTO)
        || text.trim_start().starts_with('{')
            && KEYS.iter().any(|key| text.contains(&format!("\"{key}\"")))
}

fn is_other_pickle(path: &Path) -> bool {
    let start = start_of(path);
    let text = String::from_utf8_lossy(&start);
    start.first() == Some(&pickle::PROTO) && !KEYS.iter().any(|key| text.contains(key))
}

fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    if path.is_file() {
        drop(File::open(path).and_then(|it| it.take(START_BYTES).read_to_end(&mut start)));
    }
    start
}

/// The dumps in a folder, with the damaged ones.
pub fn dumps(folder: &Path, has_traces: bool) -> io::Result<Vec<PathBuf>> {
    let files: Vec<_> = fs::read_dir(folder)?.map_ok(|it| it.path()).try_collect()?;
    let is_sure = |file: &PathBuf| is_dump(file) && !is_other_pickle(file);
    // Any pickle is taken for a dump only where there is nothing else to import.
    let has_sure = has_traces || files.iter().any(is_sure);
    let (dumps, others): (Vec<_>, Vec<_>) =
        files.into_iter().sorted().partition(|it| if has_sure { is_sure(it) } else { is_dump(it) });
    // A damaged dump is known by being named as the others are.
    let prefixes = dumps.iter().filter_map(|file| Some(split_name(file)?.0)).unique().collect_vec();
    let damaged = others.iter().filter(|file| {
        file.is_file() && split_name(file).is_some_and(|it| prefixes.contains(&it.0))
    });
    Ok(dumps.iter().chain(damaged).cloned().collect())
}

/// `rank` is the user's, for a single dump.
pub fn read(files: &[PathBuf], rank: Option<u32>) -> Result<Vec<RankDump>> {
    let read = |file: &PathBuf| read_one(file, rank).with_context(|| cannot_import(file));
    let all: Vec<_> = files.iter().map(read).try_collect()?;
    if let Some(twice) = all.iter().duplicates_by(|it| it.rank).next() {
        bail!(
            "{}: another file is of rank {} too. Give the dumps of one job",
            cannot_import(&twice.file),
            twice.rank
        );
    }
    Ok(all)
}

/// PyTorch ends each name with the rank. Returns the rest of the name, and that.
fn split_name(file: &Path) -> Option<(String, u32)> {
    let name = file.file_name()?.to_string_lossy();
    let stem = name.trim_end_matches(|it: char| !it.is_ascii_digit());
    let prefix = stem.trim_end_matches(|it: char| it.is_ascii_digit());
    Some((format!("{prefix}*{}", &name[stem.len()..]), stem[prefix.len()..].parse().ok()?))
}

fn read_one(file: &Path, rank: Option<u32>) -> Result<RankDump> {
    ensure!(
        file.metadata()?.len() <= MAX_BYTES,
        "it is over the limit of {} MiB. Dump fewer entries",
        MAX_BYTES >> 20
    );
    let (bytes, text) = (fs::read(file).map_err(explain)?, &mut String::new());
    ensure!(
        !bytes.is_empty(),
        "it is empty. Copy it again, or move it away to judge the other ranks"
    );
    let dump: Dump<'_> = if bytes[0] == pickle::PROTO {
        pickle::from_slice(&bytes)
    } else {
        decode_text(&*bytes).read_to_string(text)?;
        serde_json::from_str(text)
            .map_err(|error| if error.is_eof() { anyhow::anyhow!(TRUNCATED) } else { error.into() })
    }
    .context("it is no whole dump of a Flight Recorder")?;
    let rank = rank.or(split_name(file).map(|(_, rank)| rank));
    let rank = rank.context(
        "its name does not end with its rank. Rename it, or import it alone with --rank",
    )?;

    let mut members = BTreeMap::<_, Arc<[u32]>>::new();
    for (name, group) in &dump.pg_config {
        let ranks: Vec<u32> = serde_json::from_str(&group.ranks.0)
            .context("a group's ranks are damaged. Copy it again")?;
        members.insert(name, ranks.into());
    }
    let entry = |call: &Call<'_>| {
        call.entry(members.get(&call.process_group.0).cloned().unwrap_or_default())
    };
    let entries = dump.entries.iter().map(entry).collect_vec();
    let with_stack = |(index, entry): (usize, Entry)| {
        let frames = &dump.entries[index].frames;
        let stack = (!frames.is_empty())
            .then(|| frames.iter().take(MAX_FRAMES).map(Caller::frame).collect());
        (index, Entry { stack, ..entry })
    };
    Ok(RankDump {
        file: file.into(),
        rank,
        last_member: members.values().flat_map(|it| it.iter().copied()).fold(rank, u32::max),
        times: entries.iter().map(|it| it.created_unix_ns).minmax().into_option(),
        entries: flight_recorder::telling(&entries).into_iter().map(with_stack).collect(),
    })
}

impl Text<'_> {
    fn cut(&self) -> &str {
        &self.0[..self.0.floor_char_boundary(MAX_TEXT_BYTES)]
    }
}

impl Call<'_> {
    fn entry(&self, members: Arc<[u32]>) -> Entry {
        let entry = Entry::new(
            self.profiling_name.cut(),
            self.process_group.0.cut(),
            members,
            self.collective_seq_id,
        );
        let elements = |sizes: &Vec<u64>| sizes.iter().copied().fold(1, u64::saturating_mul);
        Entry {
            seq: entry.seq.filter(|_| !self.is_p2p),
            count: Some(self.input_sizes.iter().map(elements).fold(0, u64::saturating_add)),
            dtype: self.input_dtypes.first().map(|it| it.cut().to_lowercase().into()),
            // gloo sets no state.
            is_complete: self.state.0 == "completed" || self.retired,
            created_unix_ns: self.time_created_ns,
            ..entry
        }
    }
}

impl Caller<'_> {
    fn frame(&self) -> Frame {
        let (function, file) = (Some(self.name.cut().into()), Some(self.filename.cut().into()));
        Frame {
            function,
            file,
            line: Some(self.line),
            lang: Language::Python,
            module: None,
            offset: None,
        }
    }
}

/// Writes a recording for each dump, and returns what to tell the user.
pub fn write(dumps: &[RankDump], output: &Path, draft: &Draft) -> io::Result<String> {
    // With the same times, readers take them for one job.
    let all_times = dumps.iter().filter_map(|it| it.times).flat_map(|(first, last)| [first, last]);
    let (start_ns, end_ns) =
        all_times.map(|ns| ns.min(u64::MAX / 4)).minmax().into_option().unwrap_or_default();
    let world_size = dumps.iter().map(|it| it.last_member.saturating_add(1)).max();
    let mut written = Vec::new();
    for dump in dumps {
        let info = TraceInfo {
            tool: FLIGHT_RECORDER,
            base_ns: Some(0),
            rank: Some(dump.rank),
            world_size,
            ..TraceInfo::default()
        };
        let mut writer = start_recording(&info, &dump.file, start_ns, draft)?;
        let events: Vec<Event> = flight_recorder::snapshot(PROCESS, end_ns, &dump.entries);
        events.into_iter().for_each(|event| writer.event(event));
        written.push((
            writer.path().to_owned(),
            format!("{IMPORT_PREFIX}{FLIGHT_RECORDER}-{end_ns:x}-{}", dump.rank),
        ));
        writer.finish(end_ns, Vec::new())?;
    }
    written.iter().try_for_each(|(path, name)| draft.publish(path, name).map(drop))?;
    let pending = dumps.iter().flat_map(|it| &it.entries).filter(|(_, it)| !it.is_complete).count();
    let ranks = words::ranks(dumps.iter().map(|it| it.rank));
    Ok(format!(
        "imported the Flight Recorder of {ranks}, with {pending} pending collectives, into {}",
        output.display()
    ))
}
