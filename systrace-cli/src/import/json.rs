//! Walking through JSON that is far larger than memory. serde parses each small value in place.

use std::io::Read;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    EDITED_REMEDY,
    input::{TRUNCATED, explain},
};

/// The limit for one event or other record.
pub const MAX_VALUE_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 128;
const BUFFER_BYTES: usize = 4 * MAX_VALUE_BYTES;

pub struct Json {
    input: Box<dyn Read>,
    buffer: Vec<u8>,
    position: usize,
    /// How many bytes came before the buffer.
    passed: u64,
    is_exhausted: bool,
    depth: usize,
}

impl Json {
    pub fn new(input: impl Read + 'static) -> Self {
        let (input, buffer) = (Box::new(input), Vec::with_capacity(BUFFER_BYTES));
        Self { input, buffer, position: 0, passed: 0, is_exhausted: false, depth: 0 }
    }

    pub fn value<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        self.peek()?;
        let (at, rest) = (self.offset(), &self.buffer[self.position..]);
        let bytes = &rest[..rest.len().min(MAX_VALUE_BYTES)];
        let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
        let value = values.next().ok_or_else(|| anyhow!(TRUNCATED))?;
        self.position += values.byte_offset();
        // A number that is cut off still parses.
        let is_cut = value.as_ref().err().is_some_and(serde_json::Error::is_eof);
        ensure!(
            (if is_cut { bytes.len() } else { values.byte_offset() }) < MAX_VALUE_BYTES,
            "the value at byte {at} is over the limit of {} MiB. {EDITED_REMEDY}",
            MAX_VALUE_BYTES >> 20
        );
        ensure!(!is_cut, TRUNCATED);
        value.map_err(|error| {
            // The error's line and column count from the start of the value, so they would mislead.
            let text = error.to_string();
            let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
            anyhow!("in the value at byte {at}: {cause}. {EDITED_REMEDY}")
        })
    }

    /// `visit` must take each member's value.
    pub fn each_member(
        &mut self,
        mut visit: impl FnMut(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        self.each_within(*b"{}", |json| {
            let key: String = json.value()?;
            json.expect(b':')?;
            visit(json, &key)
        })
    }

    /// `visit` must take each element.
    pub fn each_element(&mut self, visit: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.each_within(*b"[]", visit)
    }

    /// Passes over a value of any size.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek()? {
            Some(b'{') => self.each_member(|json, _| json.skip()),
            Some(b'[') => self.each_element(Self::skip),
            _ => self.value::<IgnoredAny>().map(drop),
        }
    }

    pub fn expect_the_end(&mut self) -> Result<()> {
        let is_over = self.peek()?.is_none();
        ensure!(
            is_over,
            "more follows its JSON, at byte {}. Import one trace at a time",
            self.offset()
        );
        Ok(())
    }

    /// The next byte that is not white space. A whole value is in the buffer after that.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            if self.buffer.len() - self.position < MAX_VALUE_BYTES && !self.is_exhausted {
                self.refill()?;
            }
            match self.buffer.get(self.position) {
                Some(byte) if byte.is_ascii_whitespace() => self.position += 1,
                byte => return Ok(byte.copied()),
            }
        }
    }

    fn each_within(
        &mut self,
        [open, close]: [u8; 2],
        mut visit: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(open)?;
        self.depth += 1;
        ensure!(
            self.depth <= MAX_DEPTH,
            "it is nested deeper than the limit of {MAX_DEPTH} levels. {EDITED_REMEDY}"
        );
        let mut is_first = true;
        while self.peek()? != Some(close) {
            if !std::mem::take(&mut is_first) {
                self.expect(b',')?;
            }
            visit(self)?;
        }
        self.depth -= 1;
        self.expect(close)
    }

    fn expect(&mut self, wanted: u8) -> Result<()> {
        match self.peek()? {
            None => bail!(TRUNCATED),
            Some(byte) if byte == wanted => self.position += 1,
            Some(byte) => bail!(
                "byte {} is `{}` where `{}` should be. {EDITED_REMEDY}",
                self.offset(),
                byte.escape_ascii(),
                wanted.escape_ascii()
            ),
        }
        Ok(())
    }

    fn offset(&self) -> u64 {
        self.passed + self.position as u64
    }

    #[cold]
    fn refill(&mut self) -> Result<()> {
        self.passed += self.buffer.drain(..std::mem::take(&mut self.position)).len() as u64;
        let room = BUFFER_BYTES - self.buffer.len();
        let read = self.input.by_ref().take(room as u64).read_to_end(&mut self.buffer);
        self.is_exhausted = read.map_err(explain)? < room;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn skip(text: &str) -> Result<()> {
        let mut json = Json::new(Cursor::new(text.to_owned()));
        json.skip().and_then(|()| json.expect_the_end())
    }

    #[test]
    fn values_are_whole_across_refills() {
        let count = BUFFER_BYTES / 5;
        let mut json = Json::new(Cursor::new(format!("[{}1234567]", "1234567, ".repeat(count))));
        let mut seen = 0;
        json.each_element(|json| json.value::<u32>().map(|it| seen += usize::from(it == 1234567)))
            .unwrap();
        assert_eq!(seen, count + 1);
    }

    #[test]
    fn its_limits_are_named() {
        let message = |text: String| skip(&text).unwrap_err().to_string();
        assert!(message("[".repeat(100_000)).contains("limit of 128 levels"));
        assert!(message(format!("\"{}\"", "x".repeat(MAX_VALUE_BYTES))).contains("limit of 4 MiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn it_accepts_what_serde_accepts(text in r#"[\[{]([\[\]{},: ]|"a"|"a":|1|null){0,6}[\]}]?"#) {
            prop_assert_eq!(skip(&text).is_ok(), serde_json::from_str::<IgnoredAny>(&text).is_ok());
        }
    }
}
