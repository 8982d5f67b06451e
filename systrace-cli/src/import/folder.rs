//! Finding the traces among all that a profiler writes into a folder.

use std::{
    io::{ErrorKind, Read as _},
    path::{Path, PathBuf},
};

use anyhow::Result;
use itertools::Itertools as _;
use walkdir::WalkDir;

use super::{flight_recorder, input, rocprof_csv, rocprof_json};

/// msprof's trace is this far below a folder that holds those of all ranks.
const MAX_DEPTH: usize = 5;
const TORCH_NPU_TRACE: &str = "trace_view.json";
/// A file with such a name is a trace even if it is damaged.
const ENDINGS: [&str; 2] = [TORCH_NPU_TRACE, ".pt.trace.json"];
/// Other JSON is one if it has such a key near its start, or is a list of events.
const KEYS: [&str; 3] = ["traceEvents", "deviceProperties", rocprof_json::KEY];
const START_BYTES: u64 = 1 << 16;

/// Where a run is there in several forms, it is returned once.
pub fn traces(folder: &Path) -> Result<Vec<PathBuf>> {
    let walk = WalkDir::new(folder).max_depth(MAX_DEPTH).follow_links(true).sort_by_file_name();
    let walk = walk.into_iter().filter_entry(|it| it.file_name() != "lost+found");
    // A link that leads nowhere or in a circle hides no trace.
    let hides_files = |error: &walkdir::Error| {
        error.io_error().is_some_and(|it| it.kind() != ErrorKind::NotFound)
    };
    let walk = walk.filter(|it| it.as_ref().err().is_none_or(hides_files));
    let all: Vec<_> = walk.map_ok(|it| it.into_path()).try_collect()?;
    let traces = all.into_iter().filter(|it| it.is_file() && is_trace(it));
    let traces = traces.unique_by(|it| it.canonicalize().ok());
    let traces = traces.unique_by(|it| it.with_file_name(name_of(it))).collect_vec();
    let has = |file: PathBuf| traces.iter().any(|it| it.with_file_name(name_of(it)) == file);
    let is_repeat = |file: &Path| match rocprof_csv::files_of_the_run(file) {
        Some(run) => {
            let name = name_of(file);
            let start = rocprof_csv::ENDINGS.iter().find_map(|it| name.strip_suffix(it));
            let json = format!("{}results.json", start.unwrap_or_default());
            name_of(&run[0]) != name || has(file.with_file_name(json))
        }
        // torch_npu adds PyTorch's operators to what msprof has written below the same folder.
        None => {
            name_of(file).starts_with("msprof_")
                && file
                    .ancestors()
                    .any(|it| has(it.join("ASCEND_PROFILER_OUTPUT").join(TORCH_NPU_TRACE)))
        }
    };
    Ok(traces.iter().filter(|it| !is_repeat(it)).cloned().collect())
}

/// torch_npu has the rank only in the name of a file, one folder above its trace or beside it.
pub fn rank_beside(trace: &Path) -> Option<u32> {
    let in_folder = |folder: &Path| {
        let rank =
            |name: String| name.strip_prefix("profiler_info_")?.strip_suffix(".json")?.parse().ok();
        let entries = folder.read_dir().ok()?.flatten();
        entries.filter_map(|it| rank(name_of(&it.path()))).exactly_one().ok()
    };
    trace.canonicalize().ok()?.ancestors().skip(1).take(2).find_map(in_folder)
}

fn name_of(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").into()
}

fn is_trace(file: &Path) -> bool {
    let name = name_of(file);
    let has_a_key = || {
        let mut start = Vec::new();
        drop(input::open(file).map(|it| it.take(START_BYTES).read_to_end(&mut start)));
        let start = String::from_utf8_lossy(&start);
        let has = |key: &&str| start.contains(&format!("\"{key}\""));
        KEYS.iter().any(has) || start.trim_start().starts_with('[') && ["ph", "pid"].iter().all(has)
    };
    ENDINGS.iter().chain(&rocprof_csv::ENDINGS).any(|it| name.ends_with(it))
        || name.ends_with(".json") && !flight_recorder::is_dump(file) && has_a_key()
}
