//! Unwinding a copy of a native stack by its call frame information.
//!
//! All registers are tracked, not only the frame pointer: signal frames and hand-written kernels
//! need them.

use std::{ops::Range, rc::Rc};

use gimli::{EndianSlice, Evaluation, EvaluationResult, LittleEndian, Location, Value};
use systrace_common::probe::REGISTERS;

use super::capture::NativeStack;
use crate::binary::{Callee, Cfa, Rule, Saved};

const MAX_FRAMES: usize = 4096;
/// Places to try to go on from, after code that cannot be unwound.
const MAX_GUESSES: usize = 64;
const USUAL_FRAME_BYTES: u64 = 8 << 10;
/// How far a return address lies from a stack pointer that its function has saved.
const NEARBY_SLOTS: u64 = 32;
const MAX_EXPRESSION_STEPS: u32 = 256;
/// The bits above may hold a signature on aarch64.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

const IS_X86: bool = cfg!(target_arch = "x86_64");
/// DWARF's numbers.
const STACK_POINTER: usize = if IS_X86 { 7 } else { 31 };
const FRAME_POINTER: usize = if IS_X86 { 6 } else { 29 };
const RETURN_ADDRESS: usize = if IS_X86 { 16 } else { 30 };

/// The code of a process.
pub trait Code {
    fn contains(&self, address: u64) -> bool;
    fn rule(&mut self, address: u64) -> Option<Rc<Rule>>;
    /// The call that the instruction before `address` may be.
    fn call_before(&mut self, address: u64) -> Option<Callee>;
}

#[derive(Clone, Debug)]
pub struct NativeFrame {
    /// `None` stands for frames that could not be unwound.
    pub address: Option<u64>,
    /// The address is where a call returns to, not an instruction that was interrupted.
    pub is_return: bool,
    /// Its part of the stack.
    pub stack: Range<u64>,
    /// The start of its function, as an address of its file.
    pub function: Option<u64>,
    /// Where in the stack its return address is, if that is simply there.
    pub return_slot: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Unwound {
    /// Innermost first.
    pub frames: Vec<NativeFrame>,
    pub reaches_root: bool,
}

impl Unwound {
    pub fn is_seamless(&self) -> bool {
        self.reaches_root && self.frames.iter().all(|frame| frame.address.is_some())
    }
}

#[derive(Clone, Copy)]
struct Cursor {
    registers: [u64; 32],
    address: u64,
    is_return: bool,
}

pub fn unwind(stack: &NativeStack, code: &mut impl Code) -> Unwound {
    let saved = |index: u8| stack.user.registers[usize::from(index)];
    let mut cursor =
        Cursor { registers: [0; 32], address: saved(REGISTERS.instruction), is_return: false };
    for (register, &index) in cursor.registers.iter_mut().zip(REGISTERS.dwarf) {
        *register = saved(index);
    }
    let (mut unwound, last) = follow(cursor, stack, code);
    if unwound.reaches_root || unwound.frames.len() >= MAX_FRAMES {
        return unwound;
    }

    let stuck_in = unwound.frames.last().and_then(|frame| frame.function);
    let Some(mut rest) = guess_callers(last, stack, code) else { return unwound };
    let doubtful = (0..rest.len() - 1)
        .take_while(|&index| is_doubtful(&rest[index..], stuck_in, code))
        .count();
    rest.drain(..doubtful);
    let gap = last.registers[STACK_POINTER]..rest[0].stack.start;
    unwound.frames.push(NativeFrame {
        address: None,
        is_return: false,
        stack: gap,
        function: None,
        return_slot: None,
    });
    unwound.frames.extend(rest);
    Unwound { reaches_root: true, ..unwound }
}

/// Generated and hand-written code has no information. A guess at its caller counts only if it
/// leads to the root.
fn guess_callers(
    stuck: Cursor,
    stack: &NativeStack,
    code: &mut impl Code,
) -> Option<Vec<NativeFrame>> {
    let is_compact =
        |frame: &NativeFrame| frame.stack.end.wrapping_sub(frame.stack.start) <= USUAL_FRAME_BYTES;
    let (mut longest, mut tries) = (Vec::new(), 0);
    for (address, stack_pointer) in stuck.guesses(stack) {
        if code.call_before(address).is_none() {
            continue;
        }
        let mut guess = Cursor { address, is_return: true, ..stuck };
        guess.registers[STACK_POINTER] = stack_pointer;
        for frame_pointer in guess.frame_pointers(stack) {
            guess.registers[FRAME_POINTER] = frame_pointer;
            tries += 1;
            let (Unwound { frames, reaches_root: true }, _) = follow(guess, stack, code) else {
                continue;
            };
            if frames.iter().all(is_compact) {
                return Some(frames);
            }
            // A stale frame pointer also leads to the root, but in a leap over the real frames.
            if frames.len() > longest.len() {
                longest = frames;
            }
        }
        if tries >= MAX_GUESSES {
            break;
        }
    }
    Some(longest).filter(|frames| !frames.is_empty())
}

/// Calls that have returned leave their addresses behind, and those can lead to the root too. The
/// first of `frames` is believed if it can have called the code that is stuck, or if the second
/// is seen to call it.
fn is_doubtful(frames: &[NativeFrame], stuck_in: Option<u64>, code: &mut impl Code) -> bool {
    // The function that it calls, or `None` if that is indirect or has no information.
    let mut callee = |frame: &NativeFrame| match (frame.address?, code.call_before(frame.address?)?)
    {
        (address, Callee::Direct(distance)) => {
            Some(code.rule(address.wrapping_add_signed(distance))?.function)
        }
        (_, Callee::Indirect) => None,
    };
    callee(&frames[0]).is_some_and(|callee| Some(callee) != stuck_in)
        && callee(&frames[1]) != frames[0].function
}

/// Unwinds as far as the information goes, and returns the last registers that it gives.
fn follow(mut cursor: Cursor, stack: &NativeStack, code: &mut impl Code) -> (Unwound, Cursor) {
    let mut unwound = Unwound::default();
    while unwound.frames.len() < MAX_FRAMES {
        let Cursor { address, is_return, registers } = cursor;
        // One byte back is inside the call, which may be its function's last instruction.
        let rule = code.rule(address.wrapping_sub(is_return.into()));
        let caller = rule.as_ref().and_then(|rule| cursor.caller(rule, stack));
        let bottom = registers[STACK_POINTER];
        unwound.frames.push(NativeFrame {
            address: Some(address),
            is_return,
            stack: bottom..caller.map_or(bottom, |caller| caller.registers[STACK_POINTER]),
            function: rule.as_ref().map(|rule| rule.function),
            return_slot: rule.as_ref().zip(caller.as_ref()).and_then(|(rule, caller)| {
                Some(caller.registers[STACK_POINTER].wrapping_add_signed(rule.return_offset()?))
            }),
        });
        unwound.reaches_root = rule.is_some_and(|rule| rule.is_root());
        // A caller in generated code gets no frame, but its registers are the place to go on from.
        let Some(caller) = caller.filter(|_| !unwound.reaches_root) else { break };
        cursor = caller;
        if !code.contains(caller.address) {
            // A return probe has put the kernel's trampoline in its place.
            let Some(address) = stack.diverted_return(caller.registers[STACK_POINTER]) else {
                break;
            };
            cursor.address = address & ADDRESS_MASK;
        }
    }
    (unwound, cursor)
}

impl Cursor {
    fn caller(&self, rule: &Rule, stack: &NativeStack) -> Option<Self> {
        let cfa = match &rule.cfa {
            Cfa::Register(register, offset) => {
                self.register(*register)?.wrapping_add_signed(*offset)
            }
            Cfa::Expression(bytes) => self.evaluate(bytes, None, rule, stack)?,
        };
        let mut caller = Self { is_return: !rule.is_signal, ..*self };
        caller.registers[STACK_POINTER] = cfa;
        for (register, saved) in &rule.saved {
            let value = match saved {
                Saved::Nowhere => None,
                Saved::At(offset) => stack.word(cfa.wrapping_add_signed(*offset)),
                Saved::Is(offset) => Some(cfa.wrapping_add_signed(*offset)),
                Saved::InRegister(other) => self.register(*other),
                Saved::AtExpression(bytes) => {
                    self.evaluate(bytes, Some(cfa), rule, stack).and_then(|at| stack.word(at))
                }
                Saved::IsExpression(bytes) => self.evaluate(bytes, Some(cfa), rule, stack),
            };
            if let Some(slot) = caller.registers.get_mut(usize::from(*register)) {
                *slot = value.unwrap_or(0);
            }
        }
        caller.address = caller.registers.get(usize::from(rule.return_register))? & ADDRESS_MASK;
        let (from, to) = (self.registers[STACK_POINTER], caller.registers[STACK_POINTER]);
        // Only an innermost function can have no frame, and only a signal can change stacks.
        (to > from || (to == from && !self.is_return) || rule.is_signal).then_some(caller)
    }

    fn register(&self, number: u16) -> Option<u64> {
        if IS_X86 && usize::from(number) == RETURN_ADDRESS {
            return Some(self.address);
        }
        self.registers.get(usize::from(number)).copied()
    }

    fn evaluate(
        &self,
        bytes: &[u8],
        cfa: Option<u64>,
        rule: &Rule,
        stack: &NativeStack,
    ) -> Option<u64> {
        let mut evaluation = Evaluation::new(EndianSlice::new(bytes, LittleEndian), rule.encoding);
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa));
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(stack.word(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register.0)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }

    /// Return addresses, each with its caller's stack pointer. On x86-64 one lies just below its
    /// frame, so any word above may be one. On aarch64 only the link register can be tried.
    fn guesses(self, stack: &NativeStack) -> impl Iterator<Item = (u64, u64)> {
        let bottom = self.registers[STACK_POINTER];
        let linked = (!IS_X86 && !self.is_return).then(|| (self.registers[RETURN_ADDRESS], bottom));
        let likely = if IS_X86 { self.likely_slots(stack) } else { Vec::new() };
        let above = (bottom & !7..u64::MAX).step_by(8);
        let all = above.take_while(move |&slot| IS_X86 && stack.word(slot).is_some());
        let slots = likely.clone().into_iter();
        let slots = slots.chain(all.filter(move |slot| likely.binary_search(slot).is_err()));
        let stacked = slots.filter_map(move |slot| Some((stack.word(slot)?, slot + 8)));
        linked
            .into_iter()
            .chain(stacked)
            .map(|(address, pointer)| (address & ADDRESS_MASK, pointer))
    }

    /// A kernel that takes a large buffer from the stack keeps the old stack pointer at hand. The
    /// buffer is full of the return addresses of earlier calls.
    fn likely_slots(self, stack: &NativeStack) -> Vec<u64> {
        let bottom = self.registers[STACK_POINTER];
        let near =
            |from: u64| (0..NEARBY_SLOTS).map(move |slot| (from & !7).wrapping_add(8 * slot));
        let pointers = near(bottom).filter_map(|slot| stack.word(slot)).chain(self.registers);
        let pointers = pointers.filter(|&it| it >= bottom && stack.word(it).is_some());
        let mut slots: Vec<_> = pointers.flat_map(near).collect();
        slots.sort();
        slots.dedup();
        slots
    }

    /// The callee may have left the frame pointer alone, or pushed it among its first registers.
    fn frame_pointers(self, stack: &NativeStack) -> impl Iterator<Item = u64> {
        let bottom = self.registers[STACK_POINTER];
        let pushed = (2..8).filter_map(move |slot| stack.word(bottom.wrapping_sub(8 * slot)));
        let plausible =
            pushed.filter(move |&pointer| pointer >= bottom && stack.word(pointer).is_some());
        [self.registers[FRAME_POINTER]].into_iter().chain(plausible)
    }
}
