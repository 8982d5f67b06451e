//! Call frame information from `.eh_frame`: how to get from any instruction to its caller.
//!
//! libtorch_cpu has 20 MB of it, and a job runs through a hundredth of that. So entries are read
//! only as they are needed.

use std::{ops::Range, os::unix::fs::FileExt as _, sync::Arc};

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EhFrameOffset, Encoding, EndianSlice, Format,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection as _, Vendor,
};

use super::{Elf, Library};

const MAX_INDEX_BYTES: u64 = 32 << 20;
/// Real expressions have a few dozen bytes.
const MAX_EXPRESSION_BYTES: usize = 128;
/// No architecture has general registers with higher numbers.
const MAX_REGISTER: u16 = 32;
const MAX_START_BYTES: u64 = 64;
const MAX_SECTION_BYTES: u64 = 1 << 30;
const MAX_ENTRY_BYTES: usize = 1 << 20;
const VENDOR: Vendor =
    if cfg!(target_arch = "aarch64") { Vendor::AArch64 } else { Vendor::Default };

const AT_ENTRY: Cfa =
    if cfg!(target_arch = "aarch64") { Cfa::Register(31, 0) } else { Cfa::Register(7, 8) };

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// How to leave the frame of one instruction.
#[derive(Debug)]
pub struct Rule {
    /// The caller's stack pointer.
    pub cfa: Cfa,
    /// The registers that differ in the caller, by DWARF number.
    pub saved: Vec<(u16, Saved)>,
    /// The register that then holds the return address.
    pub return_register: u16,
    /// It is a signal's frame, so the caller was interrupted, and not at a call.
    pub is_signal: bool,
    pub encoding: Encoding,
    /// Where the function starts, or its split-off part.
    pub function: u64,
    function_end: u64,
}

impl Rule {
    fn root(function: u64) -> Self {
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
        let (cfa, saved) = (Cfa::Register(0, 0), vec![(0, Saved::Nowhere)]);
        Self {
            cfa,
            saved,
            return_register: 0,
            is_signal: false,
            encoding,
            function,
            function_end: function,
        }
    }

    /// How far from the CFA the return address is saved.
    pub fn return_offset(&self) -> Option<i64> {
        self.saved.iter().find_map(|(register, saved)| match saved {
            Saved::At(offset) if *register == self.return_register => Some(*offset),
            _ => None,
        })
    }

    /// Whether this is a thread's outermost frame.
    pub fn is_root(&self) -> bool {
        self.saved.iter().any(|(register, saved)| {
            *register == self.return_register && matches!(saved, Saved::Nowhere)
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum Cfa {
    Register(u16, i64),
    Expression(Vec<u8>),
}

#[derive(Debug)]
pub enum Saved {
    /// For the return address, this marks the outermost frame.
    Nowhere,
    /// In memory, this far from the CFA.
    At(i64),
    /// The value is the CFA plus this.
    Is(i64),
    InRegister(u16),
    AtExpression(Vec<u8>),
    IsExpression(Vec<u8>),
}

/// The unwinding rules of one file. Addresses are the file's own, without a load bias.
pub struct CallFrames {
    library: Arc<Library>,
    start: Option<u64>,
    bases: BaseAddresses,
    index: Vec<u8>,
    /// This is as long as `.eh_frame`, but only the entries that were read take memory.
    section: Vec<u8>,
    section_address: u64,
    section_offset: u64,
    /// A bound on the memory that it takes.
    pub bytes_read: usize,
}

impl CallFrames {
    pub fn open(library: Arc<Library>) -> Option<Self> {
        let elf = Elf::open(&library.file).ok()?;
        let (address, Range { start, end }) = elf.frame_index()?;
        let index = elf.bytes(start, Some(end - start).filter(|&n| n <= MAX_INDEX_BYTES)?).ok()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address);
        let header = EhFrameHdr::new(&index, LittleEndian).parse(&bases, 8).ok()?;
        let section_address = header.eh_frame_ptr().direct().ok()?;
        let Range { start, end } = elf.rest_of_segment(section_address)?;
        let end = end.min(library.file.metadata().ok()?.len()).max(start);
        Some(Self {
            start: elf.entry(),
            bases: bases.set_eh_frame(section_address),
            section: vec![0; (end - start).min(MAX_SECTION_BYTES) as usize],
            section_address,
            section_offset: start,
            bytes_read: index.len(),
            index,
            library,
        })
    }

    pub fn rule(&mut self, address: u64) -> Option<Rule> {
        let rule = self.find(address).and_then(|entry| self.rule_in(entry, Some(address)));
        // On aarch64, older glibc gives a program's `_start` no entry.
        let start = self.start.filter(|&start| address.wrapping_sub(start) < MAX_START_BYTES);
        rule.or_else(|| start.map(Rule::root))
    }

    /// Where the part starts that GCC has split off the function at `address`. It has no symbol
    /// in a stripped file. But its entry is the next one, and begins with a frame already built.
    pub fn cold_part(&mut self, address: u64) -> Option<u64> {
        let entry = self.find(address)?;
        let at_entry = self.rule_in(entry, None)?;
        let next = self.load(entry)?;
        self.rule_in(next, None).filter(|rule| rule.cfa != at_entry.cfa).map(|rule| rule.function)
    }

    /// The function, or part of one, that holds `address`.
    pub fn extent(&mut self, address: u64) -> Option<Range<u64>> {
        let rule = self.rule_in(self.find(address)?, Some(address))?;
        Some(rule.function..rule.function_end).filter(|_| !rule.is_signal)
    }

    /// Whether the stack is known to be deeper at `address` than at its function's entry.
    pub fn has_frame(&mut self, address: u64) -> bool {
        self.rule(address)
            .is_some_and(|rule| matches!(rule.cfa, Cfa::Register(..)) && rule.cfa != AT_ENTRY)
    }

    fn find(&self, address: u64) -> Option<usize> {
        let header = EhFrameHdr::new(&self.index, LittleEndian).parse(&self.bases, 8).ok()?;
        let entry = header.table()?.lookup(address, &self.bases).ok()?.direct().ok()?;
        usize::try_from(entry.checked_sub(self.section_address)?).ok()
    }

    /// The rule at `address`, or else at the start of what the entry covers.
    fn rule_in(&mut self, entry: usize, address: Option<u64>) -> Option<Rule> {
        self.load(entry)?;
        // An entry's second word says how far back its CIE is.
        let back = u32::from_le_bytes(*self.section.get(entry + 4..)?.first_chunk()?);
        self.load((entry + 4).checked_sub(back as usize)?)?;

        let mut section = EhFrame::new(&self.section, LittleEndian);
        section.set_vendor(VENDOR);
        let entry = section
            .fde_from_offset(&self.bases, EhFrameOffset(entry), EhFrame::cie_from_offset)
            .ok()?;
        convert(&section, &self.bases, &entry, address.unwrap_or(entry.initial_address()))
    }

    /// Reads the entry at `start` into the section, and returns where it ends.
    fn load(&mut self, start: usize) -> Option<usize> {
        let offset = self.section_offset.checked_add(start as u64)?;
        let mut length = [0; 4];
        self.library.file.read_exact_at(&mut length, offset).ok()?;
        let length =
            Some(4 + u32::from_le_bytes(length) as usize).filter(|&n| n <= MAX_ENTRY_BYTES)?;
        self.bytes_read += length;
        let entry = self.section.get_mut(start..)?.get_mut(..length)?;
        self.library.file.read_exact_at(entry, offset).ok().map(|()| start + length)
    }
}

fn convert(
    section: &EhFrame<Bytes<'_>>,
    bases: &BaseAddresses,
    entry: &FrameDescriptionEntry<Bytes<'_>>,
    address: u64,
) -> Option<Rule> {
    // gimli would also give a row that a damaged entry has past its own end.
    entry.contains(address).then_some(())?;
    let mut context = UnwindContext::new();
    let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;
    let bytes = |expression: &UnwindExpression<usize>| {
        (expression.length <= MAX_EXPRESSION_BYTES).then_some(())?;
        Some(expression.get(section).ok()?.0.to_vec())
    };
    let saved = |(Register(number), rule): &(Register, RegisterRule<usize>)| {
        let saved = match rule {
            RegisterRule::Undefined => Saved::Nowhere,
            &RegisterRule::Offset(offset) => Saved::At(offset),
            &RegisterRule::ValOffset(offset) => Saved::Is(offset),
            &RegisterRule::Register(Register(other)) => Saved::InRegister(other),
            RegisterRule::Expression(expression) => Saved::AtExpression(bytes(expression)?),
            RegisterRule::ValExpression(expression) => Saved::IsExpression(bytes(expression)?),
            _ => return None,
        };
        (*number < MAX_REGISTER).then_some((*number, saved))
    };
    Some(Rule {
        cfa: match row.cfa() {
            &CfaRule::RegisterAndOffset { register, offset } => Cfa::Register(register.0, offset),
            CfaRule::Expression(expression) => Cfa::Expression(bytes(expression)?),
        },
        saved: row.registers().filter_map(saved).collect(),
        return_register: entry.cie().return_address_register().0,
        is_signal: entry.is_signal_trampoline(),
        encoding: entry.cie().encoding(),
        function: entry.initial_address(),
        function_end: entry.end_address(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::binary::Libraries;

    #[test]
    fn rows_past_the_end_of_their_entry_give_no_rule() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&std::fs::read("/proc/self/exe").unwrap(), 0).unwrap();
        let elf = Elf::open(&file).unwrap();
        let own = elf.functions(|name| name.windows(13).any(|it| it == b"rows_past_the")).unwrap();
        let start = own.iter().max_by_key(|it| it.size).unwrap().address;
        let mut frames = CallFrames::open(Libraries::default().open(&file).unwrap()).unwrap();
        assert!(frames.rule(start + 1).is_some());
        // The fourth word of an entry is the length of its function.
        let length_at = frames.section_offset + frames.find(start).unwrap() as u64 + 12;
        file.write_all_at(&1_u32.to_le_bytes(), length_at).unwrap();
        assert_eq!([start, start + 1].map(|at| frames.rule(at).is_some()), [true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damaged_entries_give_a_rule_for_the_right_place_or_none(damage in prop::collection::vec((0..4096_u64, any::<u8>()), 0..40)) {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(&std::fs::read("/bin/true").unwrap(), 0).unwrap();
            let (_, index) = Elf::open(&file).unwrap().frame_index().unwrap();
            for &(offset, byte) in &damage {
                file.write_all_at(&[byte], index.start + offset).unwrap();
            }
            let mut frames = CallFrames::open(Libraries::default().open(&file).unwrap());
            let rules: Vec<_> = (0..index.start).step_by(97).filter_map(|address| Some((address, frames.as_mut()?.rule(address)?))).collect();
            prop_assert!(rules.iter().all(|(address, rule)| rule.function <= *address));
            prop_assert!(!rules.is_empty() || !damage.is_empty());
        }
    }
}
