//! As much of Python's pickle format as PyTorch's memory viewer reads.
//!
//! serde-pickle cannot refer back to a value, and a snapshot repeats each stack thousands of times.

use std::io::{self, Write};

/// The viewer passes each batch to a JavaScript function as its arguments.
const BATCH: usize = 256;

pub struct Pickler<W> {
    output: W,
    remembered: u32,
}

impl<W: Write> Pickler<W> {
    /// Pickles the one value that `value` writes.
    pub fn dump(output: W, value: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let mut pickler = Self { output, remembered: 0 };
        pickler.output.write_all(b"\x80\x02")?;
        value(&mut pickler)?;
        pickler.output.write_all(b".")
    }

    pub fn number(&mut self, number: u64) -> io::Result<()> {
        if let Ok(small) = i32::try_from(number) {
            return self.write(b"J", &small.to_le_bytes());
        }
        // It is signed, so the highest bit must be clear.
        let length = (u64::BITS - number.leading_zeros()) as usize / 8 + 1;
        self.write(&[0x8a, length as u8], &u128::from(number).to_le_bytes()[..length])
    }

    pub fn text(&mut self, text: &str) -> io::Result<()> {
        self.write(b"X", &(text.len() as u32).to_le_bytes())?;
        self.output.write_all(text.as_bytes())
    }

    /// The last two values become one tuple.
    pub fn pair(&mut self) -> io::Result<()> {
        self.output.write_all(b"\x86")
    }

    /// `entries` writes keys and values in turn.
    pub fn dictionary(
        &mut self,
        entries: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.output.write_all(b"}(")?;
        entries(self)?;
        self.output.write_all(b"u")
    }

    /// `write` may write any number of values for an item.
    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.output.write_all(b"]")?;
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.output.write_all(b"(")?;
            items.by_ref().take(BATCH).try_for_each(|item| write(self, item))?;
            self.output.write_all(b"e")?;
        }
        Ok(())
    }

    /// Writes a value the first time that it is given `memo`, and refers to that from then on.
    pub fn once(
        &mut self,
        memo: &mut Option<u32>,
        value: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(known) = memo {
            return self.write(b"j", &known.to_le_bytes());
        }
        value(self)?;
        let number = *memo.insert(self.remembered);
        self.remembered += 1;
        self.write(b"r", &number.to_le_bytes())
    }

    fn write(&mut self, code: &[u8], bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(code)?;
        self.output.write_all(bytes)
    }
}
