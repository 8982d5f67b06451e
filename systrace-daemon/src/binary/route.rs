//! Where an export that only forwards gets its target from, such as a dispatch table or the GOT.
//!
//! Its code is read along the path on which no conditional branch is taken. A wrong answer does
//! no harm: it leads to no function, or to one whose returns pair with no entry.

use std::collections::HashMap;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use systrace_common::python::Memory;

const CODE_BYTES: u64 = 256;

/// A chain of pointers from an address in the file. Each step adds an offset and loads a word.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    start: u64,
    offsets: Vec<i64>,
}

/// The first indirect jump that some code comes to.
#[derive(Debug, PartialEq)]
pub struct Forward {
    pub jump: u64,
    pub route: Route,
    /// No conditional branch comes before it.
    pub is_certain: bool,
}

/// Takes an address and a length, and reads up to that much code.
pub type Read<'a> = &'a dyn Fn(u64, u64) -> Option<Vec<u8>>;

impl Route {
    fn at(start: u64) -> Self {
        Self { start, offsets: Vec::new() }
    }

    fn load(mut self, offset: i64) -> Self {
        self.offsets.push(offset);
        self
    }

    /// Where it leads now in a process that has added `bias` to the file's addresses, or zero.
    pub fn follow(&self, bias: u64, memory: &impl Memory) -> u64 {
        let load = |address: u64, &offset| memory.word(address.wrapping_add_signed(offset));
        self.offsets.iter().fold(self.start.wrapping_add(bias), load)
    }
}

pub fn forward(address: u64, read: Read<'_>) -> Option<Forward> {
    if cfg!(target_arch = "aarch64") {
        aarch64(address, read, false)
    } else {
        x86_64(address, read, false)
    }
}

/// With `is_getter`, the code is a function that returns a table, and the route leads to that.
fn x86_64(address: u64, read: Read<'_>, is_getter: bool) -> Option<Forward> {
    let code = read(address, CODE_BYTES)?;
    let mut registers: HashMap<Register, Route> = HashMap::new();
    let mut is_certain = true;
    for instruction in Decoder::with_ip(64, &code, address, DecoderOptions::NONE) {
        let found = |route| Some(Forward { jump: instruction.ip(), route, is_certain });
        match instruction.flow_control() {
            FlowControl::IndirectBranch if !is_getter => {
                return found(operand(&instruction, 0, &registers)?);
            }
            FlowControl::Return if is_getter => return found(registers.remove(&Register::RAX)?),
            FlowControl::ConditionalBranch => is_certain = false,
            FlowControl::Call if !is_getter => {
                let result = x86_64(instruction.near_branch64(), read, true);
                registers = result.map(|got| (Register::RAX, got.route)).into_iter().collect();
            }
            FlowControl::Next => {
                let written = instruction.op0_register();
                let value = match instruction.mnemonic() {
                    Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push => continue,
                    Mnemonic::Mov => operand(&instruction, 1, &registers),
                    Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                        Some(Route::at(instruction.ip_rel_memory_address()))
                    }
                    _ => None,
                };
                registers.remove(&written.full_register());
                registers
                    .extend(value.filter(|_| written.is_gpr64()).map(|route| (written, route)));
            }
            _ => return None,
        }
    }
    None
}

fn operand(
    instruction: &Instruction,
    index: u32,
    registers: &HashMap<Register, Route>,
) -> Option<Route> {
    match instruction.op_kind(index) {
        OpKind::Register => registers.get(&instruction.op_register(index)).cloned(),
        OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
            Some(Route::at(instruction.ip_rel_memory_address()).load(0))
        }
        OpKind::Memory if instruction.memory_index() == Register::None => {
            let base = registers.get(&instruction.memory_base())?.clone();
            Some(base.load(instruction.memory_displacement64().cast_signed()))
        }
        _ => None,
    }
}

/// Follows only the few instructions that a PLT entry, a table jump or a table's getter has.
fn aarch64(address: u64, read: Read<'_>, is_getter: bool) -> Option<Forward> {
    let code = read(address, CODE_BYTES)?;
    let mut registers: HashMap<u32, Route> = HashMap::new();
    let mut is_certain = true;
    for (at, word) in (address..).step_by(4).zip(code.as_chunks::<4>().0) {
        let word = u32::from_le_bytes(*word);
        let field = |low: u32, bits: u32| word >> low & ((1 << bits) - 1);
        let source = |low| registers.get(&field(low, 5)).cloned();
        let value = match word {
            // `nop`, `bti` and other hints
            _ if word & 0xffff_f01f == 0xd503_201f => continue,
            // `br`
            _ if word & 0xffff_fc1f == 0xd61f_0000 && !is_getter => {
                return Some(Forward { jump: at, route: source(5)?, is_certain });
            }
            // `ret`, `retaa` and `retab`
            0xd65f_03c0 | 0xd65f_0bff | 0xd65f_0fff if is_getter => {
                return Some(Forward { jump: at, route: registers.remove(&0)?, is_certain });
            }
            // `bl`
            _ if word >> 26 == 0b10_0101 && !is_getter => {
                let getter = at.wrapping_add_signed(((word << 6).cast_signed() >> 4).into());
                registers =
                    aarch64(getter, read, true).map(|got| (0, got.route)).into_iter().collect();
                continue;
            }
            // `ldp` and `stp`, which have a second register
            _ if word & 0x3a00_0000 == 0x2800_0000 => {
                registers.remove(&field(10, 5));
                None
            }
            // `adrp`
            _ if word & 0x9f00_0000 == 0x9000_0000 => {
                let pages = ((field(5, 19) << 2 | field(29, 2)) << 11).cast_signed() >> 11;
                Some(Route::at((at & !0xfff).wrapping_add_signed(i64::from(pages) << 12)))
            }
            // `ldr` with an offset
            _ if word >> 22 == 0x3e5 => {
                source(5).map(|base| base.load(8 * i64::from(field(10, 12))))
            }
            // `add` of a constant
            _ if word >> 22 == 0x244 => source(5)
                .filter(|base| base.offsets.is_empty())
                .map(|base| Route::at(base.start.wrapping_add(field(10, 12).into()))),
            // `mov`
            _ if word & 0xffe0_ffe0 == 0xaa00_03e0 => source(16),
            // `b.cond`, `cbz`, `cbnz`, `tbz` and `tbnz`
            _ if word >> 24 == 0x54 || word & 0x7c00_0000 == 0x3400_0000 => {
                is_certain = false;
                continue;
            }
            // Any other branch, call or system instruction
            _ if word & 0x1c00_0000 == 0x1400_0000 => return None,
            _ => None,
        };
        registers.remove(&field(0, 5));
        registers.extend(value.map(|route| (field(0, 5), route)));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_table_that_a_getter_returns() {
        // push %rbx; call +9; mov 0x10(%rax),%rax; pop %rbx; jmp *%rax; nop; nop
        let export = [0x53, 0xe8, 9, 0, 0, 0, 0x48, 0x8b, 0x40, 0x10, 0x5b, 0xff, 0xe0, 0x90, 0x90];
        // test %al,%al; je +8; mov 0x100(%rip),%rax; ret
        let getter = [0x84, 0xc0, 0x74, 8, 0x48, 0x8b, 0x05, 0, 1, 0, 0, 0xc3];
        let code = [&export[..], &getter].concat();
        let read = |address, _| code.get(address as usize..).map(<[u8]>::to_vec);
        let route = Route { start: 26 + 0x100, offsets: vec![0, 0x10] };
        assert_eq!(x86_64(0, &read, false), Some(Forward { jump: 11, route, is_certain: true }));

        // mov 0x100(%rip),%rax; add $8,%eax; jmp *%rax
        let changed = [0x48, 0x8b, 0x05, 0, 1, 0, 0, 0x83, 0xc0, 8, 0xff, 0xe0];
        assert_eq!(x86_64(0, &|_, _| Some(changed.into()), false), None);
    }

    #[test]
    fn follows_a_plt_entry_on_aarch64() {
        // bti c; adrp x16, one page back; ldr x17, [x16, #24]; add x16, x16, #24; br x17
        let code = [0xd503_245f_u32, 0xf0ff_fff0, 0xf940_0e11, 0x9100_6210, 0xd61f_0220];
        let read = |_, _| Some(code.map(u32::to_le_bytes).concat());
        let route = Route { start: 0x4000, offsets: vec![24] };
        assert_eq!(
            aarch64(0x5100, &read, false),
            Some(Forward { jump: 0x5110, route, is_certain: true })
        );
    }

    #[test]
    fn follows_a_table_that_a_getter_returns_on_aarch64() {
        // stp x19, x30, [sp, #-16]!; bl +20; ldr x2, [x0, #16]; ldp x19, x30, [sp], #16;
        // mov x16, x2; br x16
        let export =
            [0xa9bf_7bf3_u32, 0x9400_0005, 0xf940_0802, 0xa8c1_7bf3, 0xaa02_03f0, 0xd61f_0200];
        // adrp x0, this page; add x0, x0, #64; ret
        let code = [&export[..], &[0x9000_0000, 0x9101_0000, 0xd65f_03c0]].concat();
        let code = Vec::from_iter(code.into_iter().flat_map(u32::to_le_bytes));
        let read = |address, _| code.get(address as usize..).map(<[u8]>::to_vec);
        let route = Route { start: 64, offsets: vec![16] };
        assert_eq!(aarch64(0, &read, false), Some(Forward { jump: 20, route, is_certain: true }));
    }

    #[test]
    fn follows_a_pointer_past_a_check_on_aarch64() {
        // adrp x2, this page; ldrb w2, [x2]; tbnz w2, #0, +16;
        // adrp x2, this page; ldr x16, [x2, #8]; br x16
        let code =
            [0x9000_0002_u32, 0x3940_0042, 0x3700_0082, 0x9000_0002, 0xf940_0450, 0xd61f_0200];
        let read = |_, _| Some(code.map(u32::to_le_bytes).concat());
        let route = Route { start: 0x5000, offsets: vec![8] };
        assert_eq!(
            aarch64(0x5100, &read, false),
            Some(Forward { jump: 0x5114, route, is_certain: false })
        );
    }
}
