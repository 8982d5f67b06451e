//! Reading the text files that users give.

use std::io::{self, Read};

/// Returns the text of `file`, with `\n` for each kind of line end.
pub fn read(file: impl Read) -> io::Result<String> {
    // The decoder needs three bytes to see a byte order mark, and an empty UTF-16 file has two.
    let text = io::read_to_string(systrace_recording::decode_text(file.chain(&[0, 0][..])))?;
    Ok(text.trim_end_matches('\0').replace("\r\n", "\n").replace('\r', "\n"))
}
