//! USDT probes: places that a library marks for tracers, with notes on where their arguments are.

use anyhow::{Context as _, Result};
use object::{LittleEndian as LE, elf::FileHeader64, read::elf::NoteIterator};
use systrace_common::probe::{AARCH64, Fetch, X86_64};

use super::Elf;

const NOTE_TYPE: u32 = 3;
/// In DWARF's order, without the letters that give a size.
const X86_REGISTERS: [&str; 8] = ["a", "d", "c", "b", "si", "di", "bp", "sp"];

pub struct Marker {
    /// `provider:name`
    pub name: String,
    pub address: u64,
    /// The address of a count that must be above zero for it to be reached, or zero.
    pub semaphore: u64,
    arguments: String,
}

pub fn markers(elf: &Elf<'_>) -> Result<Vec<Marker>> {
    let mut markers = Vec::new();
    for section in elf.notes()? {
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &section)?;
        while let Ok(Some(note)) = notes.next() {
            if note.name() == b"stapsdt" && note.n_type(LE) == NOTE_TYPE {
                markers.push(Marker::parse(note.desc()).context("a USDT note is malformed")?);
            }
        }
    }
    Ok(markers)
}

impl Marker {
    fn parse(note: &[u8]) -> Option<Self> {
        let (words, text) = note.split_first_chunk::<24>()?;
        let &[address, _, semaphore] = words.as_chunks().0 else { return None };
        let mut strings = str::from_utf8(text).ok()?.split('\0');
        Some(Self {
            name: format!("{}:{}", strings.next()?, strings.next()?),
            address: u64::from_le_bytes(address),
            semaphore: u64::from_le_bytes(semaphore),
            arguments: strings.next()?.replace(", ", ","),
        })
    }

    pub fn argument(&self, index: usize) -> Result<Fetch> {
        let text =
            self.arguments.split_whitespace().nth(index).context("it has too few arguments")?;
        let operand = if cfg!(target_arch = "aarch64") { aarch64 } else { x86_64 };
        fetch(text, operand).with_context(|| format!("its argument {text} cannot be read"))
    }
}

/// A register's index in `pt_regs`, and the offset from it if the value is in memory.
type Operand = (u8, Option<i16>);

/// From such as `-8@56(%rsp)`: a size, whose sign is the value's, and an operand in assembly.
fn fetch(text: &str, operand: fn(&str) -> Option<Operand>) -> Option<Fetch> {
    let (size, place) = text.split_once('@')?;
    let bytes =
        size.trim_start_matches('-').parse().ok().filter(|bytes| (1..=8).contains(bytes))?;
    let (register, offset) = operand(place)?;
    Some(Fetch {
        wanted: 1,
        register,
        loads: offset.is_some().into(),
        unused_bits: 8 * (8_u8.saturating_sub(bytes)),
        offsets: [offset.unwrap_or(0), 0, 0, 0],
        addend: 0,
    })
}

fn x86_64(place: &str) -> Option<Operand> {
    let (name, offset) = match place.split_once('(') {
        Some((offset, name)) => (name.strip_suffix(')')?, Some(displacement(offset)?)),
        None => (place, None),
    };
    let name = name.strip_prefix('%')?;
    let numbered = name.strip_prefix('r').map(|rest| rest.trim_end_matches(['d', 'w', 'b']));
    let number = numbered.and_then(|number| number.parse().ok()).or_else(|| {
        let core = name.trim_start_matches(['r', 'e']).trim_end_matches(['x', 'l']);
        X86_REGISTERS.iter().position(|known| *known == core)
    });
    Some((*X86_64.dwarf.get(number?)?, offset))
}

fn aarch64(place: &str) -> Option<Operand> {
    let (name, offset) = match place.strip_prefix('[') {
        Some(inside) => {
            let inside = inside.strip_suffix(']')?;
            let (name, offset) = inside.split_once(',').unwrap_or((inside, ""));
            (name, Some(displacement(offset)?))
        }
        None => (place, None),
    };
    let number = if name == "sp" { 31 } else { name.strip_prefix(['x', 'w'])?.parse().ok()? };
    Some((*AARCH64.dwarf.get::<usize>(number)?, offset))
}

fn displacement(text: &str) -> Option<i16> {
    if text.is_empty() { Some(0) } else { text.trim_start_matches('#').parse().ok() }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn reads_the_operands_that_compilers_write() {
        let (rax, rdx, rsi, rbp, r12) = (10, 12, 13, 4, 3);
        let places = ["%al", "%edx", "%sil", "%r12d", "-56(%rbp)", "(%rax)"];
        let expected =
            [(rax, None), (rdx, None), (rsi, None), (r12, None), (rbp, Some(-56)), (rax, Some(0))];
        assert_eq!(places.map(x86_64), expected.map(Some));
        assert_eq!(["$5", "%ah", "8(%rax,%rbx,2)", "x(%rip)"].map(x86_64), [None; 4]);
        let expected = [(19, None), (1, None), (31, Some(40)), (2, Some(0))];
        assert_eq!(["x19", "w1", "[sp,40]", "[x2]"].map(aarch64), expected.map(Some));
        assert_eq!(fetch("-1@%dl", x86_64).unwrap().unused_bits, 56);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_note_gives_a_real_register_or_none(text in r"-?[0-9]@[\[(%-]{0,2}[rxwe]?[0-9a-dx]{0,3}[,)\]]{0,2}") {
            let register = |operand| fetch(&text, operand).map_or(0, |fetch| fetch.register);
            prop_assert!(register(x86_64) <= X86_64.stack && register(aarch64) <= AARCH64.stack);
        }
    }
}
