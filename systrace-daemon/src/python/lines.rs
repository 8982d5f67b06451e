//! CPython's three formats of line table, as its `lnotab_notes.txt` and `locations.md` define them.

/// The line of the instruction that is `position` bytes into the bytecode, if it has one.
pub fn line(minor: u8, table: &[u8], first_line: i32, position: u64) -> Option<i32> {
    match minor {
        ..=9 => Some(by_starts(table, first_line, position)),
        10 => by_lengths(table, first_line, position),
        _ => by_locations(table, first_line, position),
    }
}

/// Pairs of how far the next line's code is, and how far that line is.
fn by_starts(table: &[u8], mut line: i32, position: u64) -> i32 {
    let mut start = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        start += u64::from(bytes);
        if start > position {
            break;
        }
        line = line.wrapping_add(lines.cast_signed().into());
    }
    line
}

/// Pairs of a length of code, and how far its line is from the last.
fn by_lengths(table: &[u8], mut line: i32, position: u64) -> Option<i32> {
    let mut end = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        let lines = Some(lines.cast_signed()).filter(|&lines| lines != i8::MIN);
        line = line.wrapping_add(lines.unwrap_or(0).into());
        end += u64::from(bytes);
        if position < end {
            return lines.map(|_| line);
        }
    }
    None
}

/// Entries whose first byte alone has its top bit set, and holds a form and a length.
fn by_locations(table: &[u8], mut line: i32, position: u64) -> Option<i32> {
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line = line.wrapping_add(match form {
            10..=12 => i32::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        });
        end += 2 * u64::from((entry[0] & 7) + 1);
        if position < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, while the seventh is set. The sign is the lowest bit of all.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0_u32;
    for (shift, byte) in (0..32).step_by(6).zip(bytes) {
        value |= u32::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    let magnitude = (value >> 1).cast_signed();
    if value & 1 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A table in which each run of instructions is that far from the line before.
    fn encode(minor: u8, runs: &[(u8, i8)]) -> Vec<u8> {
        let mut table = Vec::new();
        let mut before = 0;
        for &(instructions, lines) in runs {
            let zigzag = u16::from(lines.unsigned_abs()) << 1 | u16::from(lines < 0);
            match minor {
                9 => table.extend([2 * std::mem::replace(&mut before, instructions), lines as u8]),
                10 => table.extend([2 * instructions, lines as u8]),
                _ if (0..3).contains(&lines) => {
                    table.extend([0x80 | (10 + lines as u8) << 3 | (instructions - 1), 4, 9])
                }
                _ => table.extend([
                    0x80 | 14 << 3 | (instructions - 1),
                    64 | zigzag as u8 & 63,
                    (zigzag >> 6) as u8,
                    0,
                    5,
                    9,
                ]),
            }
        }
        table
    }

    #[test]
    fn some_instructions_have_no_line() {
        assert_eq!(
            [0, 2, 4].map(|at| line(10, &[2, 1, 2, 0x80, 2, 1], 7, at)),
            [Some(8), None, Some(9)]
        );
        assert_eq!([0, 2, 4].map(|at| line(11, &[0xf8, 0x80, 0], 7, at)), [None, Some(7), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_instruction_gets_its_line(minor in 9..=11_u8, runs in prop::collection::vec((1..=8_u8, -127..=127_i8), 1..30)) {
            let table = encode(minor, &runs);
            let (mut position, mut expected) = (0, 5000);
            for (instructions, lines) in runs {
                expected += i32::from(lines);
                for _ in 0..instructions {
                    prop_assert_eq!(line(minor, &table, 5000, position), Some(expected));
                    position += 2;
                }
            }
        }

        #[test]
        fn no_bytes_give_a_line_beyond_their_end(minor in 10..=11_u8, table: Vec<u8>, first_line: i32) {
            prop_assert_eq!(line(minor, &table, first_line, u64::MAX), None);
        }
    }
}
