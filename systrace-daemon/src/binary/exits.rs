//! Finding the instructions at which a function is left.
//!
//! A uretprobe swaps the return address, which aborts the process when an exception passes. A
//! probe on the instruction itself changes nothing, provided that it is on an instruction's
//! first byte: anywhere else it corrupts the code. So whatever does not decode cleanly is refused.
//!
//! A tail call is recognised as an outward jump after an epilogue. A jump that only looks like one
//! does no harm, because the stack pointer there is not that of the entry.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};
use systrace_common::probe::Edge;

/// On aarch64.
const RET: u32 = 0xd65f_03c0;

/// Where an instruction can go, other than to the next instruction or into a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Return,
    /// To this offset from the start of the code, which lies outside it.
    Outward(i64),
    /// To wherever a register or memory says, or back by a return that cannot be probed.
    Unknown,
}

/// An instruction's offset, where it goes, and whether it looks like a tail call.
type Exit = (u64, Flow, bool);

/// Every way out of one whole stretch of `code`. `None` if it does not decode cleanly.
pub fn flows(code: &[u8]) -> Option<Vec<Exit>> {
    if cfg!(target_arch = "aarch64") { aarch64(code) } else { x86_64(code) }
}

/// The returns and tail calls among [`flows`], by offset.
pub fn find(code: &[u8]) -> Option<Vec<(u64, Edge)>> {
    flows(code).map(edges)
}

fn edges(exits: Vec<Exit>) -> Vec<(u64, Edge)> {
    let edge = |(offset, flow, is_tail_call)| match flow {
        Flow::Return => Some((offset, Edge::RETURN)),
        _ => bool::then_some(is_tail_call, (offset, Edge::TAIL_CALL)),
    };
    exits.into_iter().filter_map(edge).collect()
}

/// The length of the first instruction of `code` if the kernel will not probe it, and else zero.
/// On x86-64 it refuses a `lock` prefix, with which a spin lock starts.
pub fn unprobeable_start(code: &[u8]) -> u64 {
    let first = Decoder::new(64, code, DecoderOptions::NONE).decode();
    if cfg!(target_arch = "x86_64") && first.has_lock_prefix() { first.len() as u64 } else { 0 }
}

/// Whether the kernel emulates the instruction that `code` starts with, and need not step through it.
pub fn is_emulated(code: [u8; 16]) -> bool {
    if cfg!(target_arch = "aarch64") {
        let word = u128::from_le_bytes(code) as u32;
        let (is_branch, is_address) = (word >> 26 & 7 == 0b101, word >> 24 & 31 == 0b1_0000);
        let is_system = word >> 24 == 0xd5;
        return is_branch && !is_system || is_address;
    }
    let first = Decoder::new(64, &code, DecoderOptions::NONE).decode();
    matches!(first.code(), Code::Push_r64 | Code::Nopd) || first.op0_kind() == OpKind::NearBranch64
}

/// The target of a call instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callee {
    /// The target is this far from the next instruction.
    Direct(i64),
    Indirect,
}

/// Decodes the end of `code` as a call, if it can be one.
pub fn last_call(code: [u8; 8]) -> Option<Callee> {
    if cfg!(target_arch = "aarch64") {
        let word = (u64::from_le_bytes(code) >> 32) as u32;
        let distance = i64::from((word << 6).cast_signed() >> 4) - 4;
        // `bl`, or `blr` and its signing forms
        let direct = (word >> 26 == 0b10_0101).then_some(Callee::Direct(distance));
        return direct.or((word & 0xfeff_f000 == 0xd63f_0000).then_some(Callee::Indirect));
    }
    // The length of a direct call comes first, since its last bytes can look like another.
    [5, 2, 3, 4, 6, 7].into_iter().find_map(|length| {
        let call = Decoder::new(64, &code[code.len() - length..], DecoderOptions::NONE).decode();
        (call.mnemonic() == Mnemonic::Call && call.len() == length).then(|| match call.op0_kind() {
            OpKind::NearBranch64 => {
                Callee::Direct(call.near_branch64().cast_signed() - length as i64)
            }
            _ => Callee::Indirect,
        })
    })
}

fn x86_64(code: &[u8]) -> Option<Vec<Exit>> {
    let instructions: Vec<_> = Decoder::new(64, code, DecoderOptions::NONE).into_iter().collect();
    let (mut exits, mut after_epilogue) = (Vec::new(), false);
    for instruction in &instructions {
        let target = instruction.near_branch64();
        let is_inward =
            instruction.op0_kind() == OpKind::NearBranch64 && target < code.len() as u64;
        // Data among the code can decode without an error, but then branches miss the boundaries.
        let misses =
            is_inward && instructions.binary_search_by_key(&target, Instruction::ip).is_err();
        (!instruction.is_invalid() && !misses).then_some(())?;
        let flow = match instruction.flow_control() {
            FlowControl::Return if instruction.code() == Code::Retnq => Some(Flow::Return),
            FlowControl::Return | FlowControl::IndirectBranch => Some(Flow::Unknown),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch if !is_inward => {
                Some(Flow::Outward(target.cast_signed()))
            }
            _ => None,
        };
        let is_tail_call = after_epilogue && instruction.mnemonic() == Mnemonic::Jmp;
        exits.extend(flow.map(|flow| (instruction.ip(), flow, is_tail_call)));
        after_epilogue = matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave);
    }
    Some(exits)
}

/// `retaa` and `retab` count as unknown, since the kernel cannot step or simulate them.
fn aarch64(code: &[u8]) -> Option<Vec<Exit>> {
    /// The compiler may put other instructions between an epilogue and its jump.
    const EPILOGUE_REACH: usize = 4;
    let (words, []) = code.as_chunks::<4>() else { return None };
    let words: Vec<_> = words.iter().copied().map(u32::from_le_bytes).collect();
    // `ldp …, [sp], #n` or `add sp, sp, #n`
    let frees_frame =
        |word: &u32| word & 0xffc0_03e0 == 0xa8c0_03e0 || word & 0xff80_03ff == 0x9100_03ff;
    let exit = |(index, &word): (usize, &u32)| {
        let outward = |low: u32, bits: u32| {
            let distance = (word << (32 - low - bits)).cast_signed() >> (32 - bits);
            let target = index as i64 + i64::from(distance);
            (!(0..words.len() as i64).contains(&target)).then_some(Flow::Outward(4 * target))
        };
        let flow = match word {
            RET => Flow::Return,
            // `br` and `ret` in all their forms, which have a clear bit 21, unlike `blr`
            _ if word & 0xfe20_0000 == 0xd600_0000 => Flow::Unknown,
            _ if word >> 26 == 0b101 => outward(0, 26)?,
            // `b.cond`, `cbz` and `cbnz`
            _ if word >> 24 == 0x54 || word & 0x7e00_0000 == 0x3400_0000 => outward(5, 19)?,
            // `tbz` and `tbnz`
            _ if word & 0x7e00_0000 == 0x3600_0000 => outward(5, 14)?,
            _ => return None,
        };
        // `b` or `br`
        let is_jump = word >> 26 == 0b101 || word & 0xffff_fc1f == 0xd61f_0000;
        let before = &words[index.saturating_sub(EPILOGUE_REACH)..index];
        Some((4 * index as u64, flow, is_jump && before.iter().any(frees_frame)))
    };
    Some(words.iter().enumerate().filter_map(exit).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_byte_inside_an_instruction_is_not_a_return() {
        // mov %rax,%rbx; je +1; ret; mov $0xc3,%eax; rep ret
        let code = [0x48, 0x89, 0xc3, 0x74, 0x01, 0xc3, 0xb8, 0xc3, 0, 0, 0, 0xf3, 0xc3];
        assert_eq!(x86_64(&code).map(edges), Some(vec![(5, Edge::RETURN), (11, Edge::RETURN)]));
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn pushes_and_jumps_are_emulated_and_returns_are_not() {
        // push %r15; jmp; nop; ret; sub $8,%rsp; endbr64
        let starts = [0x5741, 0x70eb, 0x90, 0xc3, 0x08ec_8348, 0xfa1e_0ff3_u128];
        let emulated = starts.map(|code| is_emulated(code.to_le_bytes()));
        assert_eq!(emulated, [true, true, true, false, false, false]);
    }

    #[test]
    fn only_an_outward_jump_after_an_epilogue_is_a_tail_call() {
        // jmp far away; pop %rbx; jmp to the start; pop %rbx; jmp far away
        let code = [0xeb, 0x70, 0x5b, 0xeb, 0xfb, 0x5b, 0xeb, 0x70];
        assert_eq!(x86_64(&code).map(edges), Some(vec![(6, Edge::TAIL_CALL)]));
    }

    #[test]
    fn code_that_cannot_be_trusted_is_refused() {
        let cut_short = [0x90, 0xc3, 0xb8, 0x01];
        // The jump skips a byte of data, which would decode as the start of a `mov`.
        let data_inside = [0xeb, 0x01, 0xb0, 0x90, 0xc3];
        assert_eq!(
            [x86_64(&cut_short), x86_64(&data_inside), aarch64(&[0; 6])],
            [None, None, None]
        );
    }

    #[test]
    fn lists_every_way_out() {
        // je far back; call *%rax; jmp *%rax; ret
        let code = [0x74, 0xf0, 0xff, 0xd0, 0xff, 0xe0, 0xc3];
        let expected = [(0, Flow::Outward(-14)), (4, Flow::Unknown), (6, Flow::Return)];
        assert_eq!(x86_64(&code).unwrap(), expected.map(|(at, flow)| (at, flow, false)));

        let (cbz_back_two, blr, br, retaa, b_ne_next) =
            (0xb4ff_ffc0_u32, 0xd63f_0000, 0xd61f_0220, 0xd65f_0bff, 0x5400_0021);
        let code = [cbz_back_two, blr, br, retaa, b_ne_next, RET].map(u32::to_le_bytes).concat();
        let expected =
            [(0, Flow::Outward(-8)), (8, Flow::Unknown), (12, Flow::Unknown), (20, Flow::Return)];
        assert_eq!(aarch64(&code).unwrap(), expected.map(|(at, flow)| (at, flow, false)));
    }

    #[test]
    fn finds_plain_returns_and_tail_calls_on_aarch64() {
        let (ret, retaa, ldp) = (0xd65f_03c0_u32, 0xd65f_0bff, 0xa8c1_7bfd);
        let (b_back_one, b_back_far) = (0x17ff_ffff, 0x17ff_ff00);
        let code =
            [b_back_far, ret, retaa, ldp, b_back_one, b_back_far].map(u32::to_le_bytes).concat();
        assert_eq!(aarch64(&code).map(edges), Some(vec![(4, Edge::RETURN), (20, Edge::TAIL_CALL)]));
    }
}
