//! Decoding the text files that users give, and showing untrusted text on a terminal.

use std::{
    fmt::{self, Write as _},
    io::Read,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads `file` as UTF-8, or as UTF-16 if its byte order mark says so. The mark is dropped, and
/// invalid bytes are replaced.
pub fn decode_text(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(file)
}

/// Displays text with every character that a terminal would act on written as an escape.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.chars() {
            let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || reorders {
                write!(formatter, "{}", character.escape_default())?;
            } else {
                formatter.write_char(character)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_controls_and_keeps_other_scripts() {
        let shown = Printable("训练\x1b[2J\n\u{9b}\u{202e}").to_string();
        assert_eq!(shown, r"训练\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
