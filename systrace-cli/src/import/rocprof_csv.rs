//! The CSV files of rocprofv3. One run writes several, and they are imported together.
//!
//! These files number a device as an agent, which need not be the number that the job or telemetry
//! has for it.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use csv::{ErrorKind, ReaderBuilder, StringRecord};

use super::{
    EDITED_REMEDY, NOT_A_TRACE, TraceInfo,
    input::{TRUNCATED, explain, open},
    json::MAX_VALUE_BYTES,
    number::scaled,
    rocprof_json::TOOL,
    spool::{Item, ItemKind, Spool, UNKNOWN},
};

/// Enough to reach the header's first delimiter.
const HEADER_BYTES: u64 = 4096;
/// How the names of a run's files end.
pub const ENDINGS: [&str; 4] =
    ["kernel_trace.csv", "memory_copy_trace.csv", "hip_api_trace.csv", "counter_collection.csv"];
/// The column that names the rows of each kind of file.
const FILE_KINDS: [(&str, ItemKind); 4] = [
    ("Counter_Name", ItemKind::Counter),
    ("Kernel_Name", ItemKind::Kernel),
    ("Direction", ItemKind::Copy),
    ("Function", ItemKind::Launch),
];

struct Row<'a> {
    header: &'a StringRecord,
    fields: &'a StringRecord,
}

pub fn read(path: &Path, input: Box<dyn BufRead>, spool: &mut Spool) -> Result<TraceInfo> {
    let mut info = TraceInfo { tool: TOOL, ..TraceInfo::default() };
    // A pipe cannot be opened a second time.
    let mut named = Some(input);
    for file in files_of_the_run(path).unwrap_or_else(|| vec![path.into()]) {
        if let Some(input) = named.take_if(|_| file == path) {
            read_file(input, spool, &mut info)?;
        } else {
            let read = open(&file).and_then(|input| read_file(input, spool, &mut info));
            read.with_context(|| format!("{} is of the same run", file.display()))?;
            info.notes.push(format!("{} is of the same run, and is imported too", file.display()));
        }
    }
    Ok(info)
}

/// Always in the same order, so that naming any of them gives the same import.
pub fn files_of_the_run(path: &Path) -> Option<Vec<PathBuf>> {
    let name = path.file_name()?.to_str()?;
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let (start, own) =
        ENDINGS.iter().find_map(|ending| Some((name.strip_suffix(ending)?, ending)))?;
    let find = |ending| {
        let names =
            ["", ".gz"].map(|suffix| path.with_file_name(format!("{start}{ending}{suffix}")));
        if ending == own { Some(path.into()) } else { names.into_iter().find(|it| it.exists()) }
    };
    Some(ENDINGS.iter().filter_map(find).collect())
}

fn read_file(mut input: Box<dyn BufRead>, spool: &mut Spool, info: &mut TraceInfo) -> Result<()> {
    // A spreadsheet may save other delimiters, and no column's name has any of them.
    let mut start = Vec::new();
    input.by_ref().take(HEADER_BYTES).read_to_end(&mut start).map_err(explain)?;
    let delimiter = start.trim_ascii_start().iter().copied().find(|byte| b",;\t".contains(byte));
    let (delimiter, input) = (delimiter.unwrap_or(b','), start.as_slice().chain(input));
    let mut builder = ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).flexible(true).has_headers(false).from_reader(input.take(0));
    let (mut header, mut fields) = (StringRecord::new(), StringRecord::new());
    let mut next = |fields: &mut StringRecord| loop {
        // An open quote would make one row of all the rest.
        reader.get_mut().set_limit(MAX_VALUE_BYTES as u64);
        let has_more = reader.read_record(fields).map_err(explain_csv)?;
        ensure!(
            reader.get_ref().limit() > 0,
            "a row is over the limit of {} MiB. {EDITED_REMEDY}",
            MAX_VALUE_BYTES >> 20
        );
        if !has_more || fields.iter().any(|field| !field.trim().is_empty()) {
            return Ok(has_more);
        }
    };
    let has =
        |header: &StringRecord, name| header.iter().any(|it| clean(it).eq_ignore_ascii_case(name));
    next(&mut header)?;
    ensure!(has(&header, "Correlation_Id"), NOT_A_TRACE);
    let Some(&(naming, kind)) = FILE_KINDS.iter().find(|(name, _)| has(&header, name)) else {
        bail!(NOT_A_TRACE)
    };
    let header = StringRecord::from_iter(header.iter().map(clean));

    // The rows of one dispatch's counters follow each other.
    let (mut counted, mut sums) = (None::<(u64, Item)>, BTreeMap::new());
    while next(&mut fields)? {
        let row = Row { header: &header, fields: &fields };
        let mut add = || {
            ensure!(fields.len() >= header.len(), "it has too few fields, so {TRUNCATED}");
            info.pid = info.pid.or(row.number("Process_Id")?.and_then(|pid| pid.try_into().ok()));
            let name = spool.name(row.text(naming).unwrap_or_default());
            if kind != ItemKind::Counter {
                let item = row.item(kind, name)?;
                ensure!(item.start_ns != UNKNOWN, "it lacks Start_Timestamp or End_Timestamp");
                return spool.push(item);
            }
            let kernel = row
                .item(ItemKind::Kernel, spool.name(row.text("Kernel_Name").unwrap_or_default()))?;
            let dispatch = row.number("Dispatch_Id")?.unwrap_or(kernel.correlation);
            if let Some((_, done)) =
                counted.replace((dispatch, kernel)).filter(|(its, _)| *its != dispatch)
            {
                spool.push_counted(done, std::mem::take(&mut sums))?;
            }
            let value = row.text("Counter_Value").and_then(|it| it.parse::<f64>().ok());
            let value = value.filter(|value| value.is_finite());
            *sums.entry(name).or_default() += value.context("its Counter_Value is not a number")?;
            Ok(())
        };
        add().with_context(|| {
            format!("line {}", fields.position().map_or(0, csv::Position::line))
        })?;
    }
    counted.map_or(Ok(()), |(_, last)| spool.push_counted(last, sums))
}

fn clean(field: &str) -> &str {
    field.trim().trim_matches('"')
}

fn explain_csv(error: csv::Error) -> anyhow::Error {
    match error.into_kind() {
        ErrorKind::Io(error) => explain(error),
        _ => anyhow!(NOT_A_TRACE),
    }
}

impl Row<'_> {
    fn text(&self, column: &str) -> Option<&str> {
        self.fields
            .get(self.header.iter().position(|name| name.eq_ignore_ascii_case(column))?)
            .map(clean)
    }

    fn number(&self, column: &str) -> Result<Option<u64>> {
        // Newer versions write `Agent 2`.
        let parse = |text: &str| {
            scaled(text.trim_start_matches("Agent"), 0)
                .with_context(|| format!("its {column} `{text:.40}` is not a number"))
        };
        self.text(column).map(parse).transpose()
    }

    fn item(&self, kind: ItemKind, name: u32) -> Result<Item> {
        let known = |column| Ok::<_, anyhow::Error>(self.number(column)?.unwrap_or(UNKNOWN));
        let (start_ns, end_ns) = (known("Start_Timestamp")?, known("End_Timestamp")?);
        ensure!(start_ns <= end_ns, "it ends before it starts, so it may be that {TRUNCATED}");
        let place = match kind {
            ItemKind::Launch => "Thread_Id",
            ItemKind::Copy if self.text("Direction").is_some_and(|it| it.ends_with("TO_HOST")) => {
                "Source_Agent_Id"
            }
            ItemKind::Copy => "Destination_Agent_Id",
            _ => "Agent_Id",
        };
        let times = if end_ns == UNKNOWN { UNKNOWN..UNKNOWN } else { start_ns..end_ns };
        let (correlation, stream) = (known("Correlation_Id")?, known("Queue_Id")?);
        Ok(Item { correlation, place: known(place)?, stream, ..Item::new(kind, name, times) })
    }
}
