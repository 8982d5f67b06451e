//! The CSV files of rocprofv3. One run writes several, and they are imported together.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use csv::{ErrorKind, ReaderBuilder, StringRecord};

use super::{
    About, FOREIGN, UNEDITED,
    input::{TRUNCATED, explain, open},
    json::MAX_VALUE_BYTES,
    number::scaled,
    rocprof_json::TOOL,
    spool::{Item, Sort, Spool, UNKNOWN},
};

/// How the names of a run's files end.
const ENDINGS: [&str; 4] =
    ["kernel_trace.csv", "memory_copy_trace.csv", "hip_api_trace.csv", "counter_collection.csv"];
/// The column that names the rows of each sort of file.
const SORTS: [(&str, Sort); 4] = [
    ("Counter_Name", Sort::Counter),
    ("Kernel_Name", Sort::Kernel),
    ("Direction", Sort::Copy),
    ("Function", Sort::Launch),
];

struct Row<'a> {
    header: &'a StringRecord,
    fields: &'a StringRecord,
}

pub fn read(path: &Path, input: Box<dyn BufRead>, spool: &mut Spool) -> Result<About> {
    let mut about = About { tool: TOOL, ..About::default() };
    // A pipe cannot be opened a second time.
    let mut named = Some(input);
    for file in files_of_the_run(path).unwrap_or_else(|| vec![path.into()]) {
        if let Some(input) = named.take_if(|_| file == path) {
            read_file(input, spool, &mut about)?;
        } else {
            let read = open(&file).and_then(|input| read_file(input, spool, &mut about));
            read.with_context(|| format!("{} is of the same run", file.display()))?;
            about.notes.push(format!("{} is of the same run, and is imported too", file.display()));
        }
    }
    Ok(about)
}

/// Always in the same order, so that naming any of them gives the same import.
fn files_of_the_run(path: &Path) -> Option<Vec<PathBuf>> {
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

fn read_file(input: Box<dyn BufRead>, spool: &mut Spool, about: &mut About) -> Result<()> {
    let mut reader =
        ReaderBuilder::new().flexible(true).has_headers(false).from_reader(input.take(0));
    let (mut header, mut fields) = (StringRecord::new(), StringRecord::new());
    let mut next = |fields: &mut StringRecord| loop {
        // An open quote would make one row of all the rest.
        reader.get_mut().set_limit(MAX_VALUE_BYTES as u64);
        let has_more = reader.read_record(fields).map_err(explain_csv)?;
        ensure!(
            reader.get_ref().limit() > 0,
            "a row is over the limit of {} MiB. {UNEDITED}",
            MAX_VALUE_BYTES >> 20
        );
        if !has_more || fields.iter().any(|field| !field.trim().is_empty()) {
            return Ok(has_more);
        }
    };
    let has = |header: &StringRecord, name| header.iter().any(|it| clean(it) == name);
    next(&mut header)?;
    ensure!(has(&header, "Correlation_Id"), FOREIGN);
    let Some(&(naming, sort)) = SORTS.iter().find(|(name, _)| has(&header, name)) else {
        bail!(FOREIGN)
    };
    let header = StringRecord::from_iter(header.iter().map(clean));

    // The rows of one dispatch's counters follow each other.
    let (mut counted, mut sums) = (None::<(u64, Item)>, BTreeMap::new());
    while next(&mut fields)? {
        let row = Row { header: &header, fields: &fields };
        let mut add = || {
            ensure!(fields.len() >= header.len(), "it has too few fields, so {TRUNCATED}");
            about.pid = about.pid.or(row.number("Process_Id")?.and_then(|pid| pid.try_into().ok()));
            let name = spool.name(row.text(naming).unwrap_or_default());
            if sort != Sort::Counter {
                let item = row.item(sort, name)?;
                ensure!(item.start_ns != UNKNOWN, "it lacks Start_Timestamp or End_Timestamp");
                return spool.push(item);
            }
            let kernel =
                row.item(Sort::Kernel, spool.name(row.text("Kernel_Name").unwrap_or_default()))?;
            let dispatch = row.number("Dispatch_Id")?.unwrap_or(kernel.correlation);
            if let Some((_, done)) =
                counted.replace((dispatch, kernel)).filter(|(its, _)| *its != dispatch)
            {
                spool.push_counted(done, std::mem::take(&mut sums))?;
            }
            let value = row
                .text("Counter_Value")
                .and_then(|it| it.parse::<f64>().ok())
                .filter(|it| it.is_finite());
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
        _ => anyhow!(FOREIGN),
    }
}

impl Row<'_> {
    fn text(&self, column: &str) -> Option<&str> {
        self.fields.get(self.header.iter().position(|name| name == column)?).map(clean)
    }

    fn number(&self, column: &str) -> Result<Option<u64>> {
        // Newer versions write `Agent 2`.
        let parse = |text: &str| {
            scaled(text.trim_start_matches("Agent"), 0)
                .with_context(|| format!("its {column} `{text:.40}` is not a number"))
        };
        self.text(column).map(parse).transpose()
    }

    fn item(&self, sort: Sort, name: u32) -> Result<Item> {
        let known = |column| Ok::<_, anyhow::Error>(self.number(column)?.unwrap_or(UNKNOWN));
        let (start_ns, end_ns) = (known("Start_Timestamp")?, known("End_Timestamp")?);
        ensure!(start_ns <= end_ns, "it ends before it starts, so it may be that {TRUNCATED}");
        let place = match sort {
            Sort::Launch => "Thread_Id",
            Sort::Copy if self.text("Direction").is_some_and(|it| it.ends_with("TO_HOST")) => {
                "Source_Agent_Id"
            }
            Sort::Copy => "Destination_Agent_Id",
            _ => "Agent_Id",
        };
        Ok(Item {
            correlation: known("Correlation_Id")?,
            place: known(place)?,
            stream: known("Queue_Id")?,
            ..Item::new(
                sort,
                name,
                if end_ns == UNKNOWN { UNKNOWN..UNKNOWN } else { start_ns..end_ns },
            )
        })
    }
}
