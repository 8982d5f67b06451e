//! Text from a traced process, on its way to a terminal.

use std::fmt::{self, Write as _};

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
