//! As much of Python's pickle format as PyTorch's memory viewer reads.
//!
//! serde-pickle cannot refer back to a value, and a snapshot repeats each stack thousands of times.

use std::{
    collections::HashMap,
    io::{self, Write},
};

use itertools::Itertools as _;

/// The viewer passes each batch to a JavaScript function as its arguments.
const BATCH: usize = 256;

pub enum Value<'a> {
    Number(u64),
    Text(&'a str),
    Pair(u64, u64),
    Dict(Vec<(&'a str, Self)>),
    /// The items are made only as they are written.
    List(Box<dyn Iterator<Item = Self> + 'a>),
    /// Values that have the same key are written once, and referred to from then on.
    Shared(usize, Box<Self>),
}

struct Pickler<'a, W> {
    output: W,
    /// The number by which each shared value or text is referred to.
    memo: HashMap<(usize, &'a str), u32>,
}

pub fn list<'a>(items: impl IntoIterator<Item = Value<'a>> + 'a) -> Value<'a> {
    Value::List(Box::new(items.into_iter()))
}

pub fn dump(output: impl Write, value: Value<'_>) -> io::Result<()> {
    let mut pickler = Pickler { output, memo: HashMap::new() };
    pickler.op(b"\x80\x02", &[])?;
    pickler.write(value)?;
    pickler.op(b".", &[])
}

impl<'a, W: Write> Pickler<'a, W> {
    fn write(&mut self, value: Value<'a>) -> io::Result<()> {
        match value {
            Value::Number(it) if let Ok(small) = i32::try_from(it) => {
                self.op(b"J", &small.to_le_bytes())
            }
            Value::Number(number) => {
                // A long is signed, so its highest bit must be clear.
                let length = (u64::BITS - number.leading_zeros()) as usize / 8 + 1;
                self.op(&[0x8a, length as u8], &u128::from(number).to_le_bytes()[..length])
            }
            Value::Text(text) => self.once((usize::MAX, text), |it| {
                it.op(b"X", &[&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat())
            }),
            Value::Pair(first, second) => {
                self.enclose(b"", [first, second].map(Value::Number), b"\x86")
            }
            Value::Dict(entries) => {
                let items = entries.into_iter().flat_map(|(key, value)| [Value::Text(key), value]);
                self.enclose(b"}(", items, b"u")
            }
            Value::List(items) => {
                self.op(b"]", &[])?;
                items.chunks(BATCH).into_iter().try_for_each(|it| self.enclose(b"(", it, b"e"))
            }
            Value::Shared(key, value) => self.once((key, ""), |it| it.write(*value)),
        }
    }

    fn enclose(
        &mut self,
        before: &[u8],
        values: impl IntoIterator<Item = Value<'a>>,
        after: &[u8],
    ) -> io::Result<()> {
        self.op(before, &[])?;
        values.into_iter().try_for_each(|value| self.write(value))?;
        self.op(after, &[])
    }

    fn once(
        &mut self,
        key: (usize, &'a str),
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(known) = self.memo.get(&key) {
            return self.op(b"j", &known.to_le_bytes());
        }
        write(self)?;
        let number = self.memo.len() as u32;
        self.memo.insert(key, number);
        self.op(b"r", &number.to_le_bytes())
    }

    fn op(&mut self, code: &[u8], bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(code)?;
        self.output.write_all(bytes)
    }
}
