//! Reading the text files that users give.

use std::io::{self, Read};

/// Returns the text of `file`, with `\n` for each kind of line end.
pub fn read(file: impl Read) -> io::Result<String> {
    let text = io::read_to_string(systrace_recording::decode_text(file))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
