//! The size and type of a PyTorch tensor, from three words of its `TensorImpl`.
//!
//! The number of elements has moved by a word between releases. The word after it has the type,
//! the device and flags, and looks like no number of elements.

/// Where those words are.
pub const OFFSETS: [i16; 3] = [152, 160, 168];

/// `c10::ScalarType`, as far as collectives take it.
const SCALAR_TYPES: [&str; 16] = [
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "bfloat16",
];

pub fn scalar_type(number: u8) -> Option<&'static str> {
    SCALAR_TYPES.get(usize::from(number)).copied()
}

/// The number of elements, and that of their type.
pub fn read(words: [u64; 3]) -> Option<(u64, u8)> {
    let is_after_size = |word: u64| {
        let [_, type_high, _, _, has_device, flags @ ..] = word.to_le_bytes();
        (type_high, has_device) == (0, 1) && flags != [0; 3]
    };
    let pair = words.windows(2).find(|pair| is_after_size(pair[1]))?;
    Some((pair[0], pair[1] as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_is_found_in_either_place_and_not_guessed() {
        let float32_on_cpu = u64::from_le_bytes([6, 0, 0, 0xff, 1, 0x41, 0x03, 0]);
        assert_eq!(read([700, float32_on_cpu, 0x1001]), Some((700, 6)));
        assert_eq!(read([64, 1 << 32, float32_on_cpu]), Some((1 << 32, 6)));
        assert_eq!(read([1, 2, 3]), None);
    }
}
