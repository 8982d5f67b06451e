//! Making a symbol's name readable.

use std::sync::Arc;

/// A template's name can take pages.
const MAX_NAME_CHARS: usize = 512;

pub fn demangle(name: &[u8]) -> Arc<str> {
    let text = String::from_utf8_lossy(name);
    // Rust's older scheme is also valid C++, but for its hash and escapes.
    let rust = || Some(format!("{:#}", rustc_demangle::try_demangle(&text).ok()?));
    let cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
    let is_mangled = name.starts_with(b"_Z") || name.starts_with(b"_R");
    shorten(is_mangled.then(|| rust().or_else(cpp)).flatten().as_deref().unwrap_or(&text))
}

pub fn shorten(text: &str) -> Arc<str> {
    match text.char_indices().nth(MAX_NAME_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_each_language_read_as_in_their_source() {
        for (name, expected) in [
            ("_ZN2at4fillEPfi", "at::fill(float*, int)"),
            ("_ZN10tokenizers6encode17h0123456789abcdefE", "tokenizers::encode"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("f", "f"),
        ] {
            assert_eq!(&*demangle(name.as_bytes()), expected);
        }
    }
}
