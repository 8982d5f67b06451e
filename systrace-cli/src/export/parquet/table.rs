//! Writing one Parquet file, a row at a time.

use std::{
    borrow::Cow,
    fs::File,
    io, mem,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
};

use derive_more::From;
use parquet::{
    basic::{Compression, ZstdLevel},
    column::writer::ColumnWriter,
    data_type::ByteArray,
    errors::ParquetError,
    file::{properties::WriterProperties, writer::SerializedFileWriter},
    schema::parser::parse_message_type,
};

use crate::output::append_to;

/// Each open table buffers up to this many rows.
const ROWS_PER_GROUP: usize = 1 << 15;

#[derive(Clone, Copy)]
pub enum Sort {
    Integer,
    Real,
    Flag,
    Text,
}

/// What a row has in one column. It must be of that column's [`Sort`].
#[derive(From)]
pub enum Cell<'a> {
    Null,
    #[from(u32)]
    Integer(i64),
    #[from]
    Real(f64),
    #[from]
    Flag(bool),
    #[from(&'a str, String)]
    Text(Cow<'a, str>),
}

/// Only one of its lists of values is used.
#[derive(Default)]
struct Column {
    is_present: Vec<i16>,
    integers: Vec<i64>,
    reals: Vec<f64>,
    flags: Vec<bool>,
    /// The texts joined end to end, and the length of each.
    texts: (String, Vec<usize>),
}

type Writer = Mutex<SerializedFileWriter<File>>;

pub struct Table {
    writer: Arc<Writer>,
    /// A full group is encoded and compressed while the next is gathered.
    writing: Option<JoinHandle<Result<(), ParquetError>>>,
    columns: Vec<Column>,
}

impl From<u64> for Cell<'_> {
    fn from(number: u64) -> Self {
        Self::Integer(number.cast_signed())
    }
}

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl Table {
    pub fn create(path: &Path, columns: &[(String, Sort)]) -> io::Result<Self> {
        let field = |(name, sort): &(String, Sort)| match sort {
            Sort::Integer => format!("optional int64 {name};"),
            Sort::Real => format!("optional double {name};"),
            Sort::Flag => format!("optional boolean {name};"),
            Sort::Text => format!("optional binary {name} (STRING);"),
        };
        let schema = format!("message row {{ {} }}", String::from_iter(columns.iter().map(field)));
        let mut properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
        // Times never repeat, so a dictionary of them only costs.
        for time in ["start_ns", "end_ns"] {
            properties = properties.set_column_dictionary_enabled(time.into(), false);
        }
        let schema = Arc::new(parse_message_type(&schema)?);
        let writer =
            SerializedFileWriter::new(append_to(path)?, schema, properties.build().into())?;
        let columns = columns.iter().map(|_| Column::default()).collect();
        Ok(Self { writer: Arc::new(writer.into()), writing: None, columns })
    }

    pub fn add<'a>(&mut self, row: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        for (column, cell) in self.columns.iter_mut().zip(row) {
            column.is_present.push((!matches!(cell, Cell::Null)).into());
            match cell {
                Cell::Null => {}
                Cell::Integer(number) => column.integers.push(number),
                Cell::Real(number) => column.reals.push(number),
                Cell::Flag(flag) => column.flags.push(flag),
                Cell::Text(text) => {
                    column.texts.0.push_str(&text);
                    column.texts.1.push(text.len());
                }
            }
        }
        if self.columns[0].is_present.len() == ROWS_PER_GROUP {
            self.wait()?;
            let (writer, full) =
                (self.writer.clone(), self.columns.iter_mut().map(mem::take).collect());
            self.writing = Some(thread::Builder::new().spawn(move || write_group(&writer, full))?);
        }
        Ok(())
    }

    pub fn close(mut self) -> io::Result<()> {
        self.wait()?;
        if !self.columns[0].is_present.is_empty() {
            write_group(&self.writer, self.columns)?;
        }
        self.writer.lock().unwrap_or_else(PoisonError::into_inner).finish()?;
        Ok(())
    }

    fn wait(&mut self) -> Result<(), ParquetError> {
        let Some(writing) = self.writing.take() else { return Ok(()) };
        writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn write_group(writer: &Writer, columns: Vec<Column>) -> Result<(), ParquetError> {
    let mut writer = writer.lock().unwrap_or_else(PoisonError::into_inner);
    let mut group = writer.next_row_group()?;
    for Column { is_present, integers, reals, flags, texts } in columns {
        let (Some(mut writer), levels) = (group.next_column()?, Some(&is_present[..])) else {
            break;
        };
        match writer.untyped() {
            ColumnWriter::Int64ColumnWriter(it) => it.write_batch(&integers, levels, None),
            ColumnWriter::DoubleColumnWriter(it) => it.write_batch(&reals, levels, None),
            ColumnWriter::BoolColumnWriter(it) => it.write_batch(&flags, levels, None),
            ColumnWriter::ByteArrayColumnWriter(it) => it.write_batch(&split(texts), levels, None),
            _ => Ok(0),
        }?;
        writer.close()?;
    }
    group.close().map(drop)
}

fn split((joined, lengths): (String, Vec<usize>)) -> Vec<ByteArray> {
    let (joined, mut end) = (ByteArray::from(joined.into_bytes()), 0);
    let next = |length| {
        end += length;
        joined.slice(end - length, length)
    };
    lengths.into_iter().map(next).collect()
}
