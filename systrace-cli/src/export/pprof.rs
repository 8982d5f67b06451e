//! `--format pprof`: gzipped `perftools.profiles.Profile`.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use foldhash::HashMap;
use prost::Message;
use systrace_analysis::labels;
use systrace_recording::Language;

use super::{number, profile::Profile};

#[derive(Message)]
struct Pprof {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    r#type: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    str: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    /// Keeps pprof from looking for the file.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

pub fn write(profile: &Profile, output: &mut dyn Write) -> io::Result<()> {
    let (mut strings, mut string_table) = (HashMap::default(), Vec::new());
    let mut string = |text: &str| {
        number(&mut strings, text.to_owned(), |_| string_table.push(text.to_owned())) - 1
    };
    // The format requires the empty string to come first.
    string("");
    let value_type =
        |&(name, unit): &(&str, &str)| ValueType { r#type: string(name), unit: string(unit) };
    let sample_type: Vec<_> = profile.types.iter().map(value_type).collect();
    let mut pprof = Pprof {
        time_nanos: profile.start_ns,
        duration_nanos: profile.end_ns.saturating_sub(profile.start_ns),
        period_type: Some(sample_type[profile.shown]),
        period: profile.period_ns,
        default_sample_type: sample_type[profile.shown].r#type,
        sample_type,
        ..Pprof::default()
    };

    let (mut functions, mut mappings) = (HashMap::default(), HashMap::default());
    for (id, frame) in (1..).zip(&profile.frames) {
        let name = match (&frame.function, frame.lang) {
            (Some(function), Language::Python) => string(function),
            _ => string(&labels::summed(frame)),
        };
        let filename = string(frame.file.as_deref().unwrap_or_default());
        let function_id = number(&mut functions, (name, filename), |id| {
            pprof.function.push(Function { id, name, filename })
        });
        let mapping_id = frame.module.as_deref().map(&mut string).map_or(0, |filename| {
            number(&mut mappings, filename, |id| {
                pprof.mapping.push(Mapping { id, filename, has_functions: true })
            })
        });
        let line = vec![Line { function_id, line: frame.line.unwrap_or(0) }];
        pprof.location.push(Location { id, mapping_id, address: frame.offset.unwrap_or(0), line });
    }
    for (key, values) in &profile.samples {
        let (process, rank) =
            (("process", key.process.clone()), key.rank.map(|rank| ("rank", rank.to_string())));
        let labels = [&process, &key.part].into_iter().chain(&key.detail).chain(&rank);
        let label =
            labels.map(|(key, text)| Label { key: string(key), str: string(text) }).collect();
        pprof.sample.push(Sample { location_id: key.frames.clone(), value: values.clone(), label });
    }

    let mut gzip = GzEncoder::new(output, Compression::default());
    gzip.write_all(&Pprof { string_table, ..pprof }.encode_to_vec())?;
    gzip.finish().map(drop)
}
