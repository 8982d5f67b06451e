//! Where a value is at a function's entry, said once for all architectures.

use serde::Deserialize;
use systrace_common::probe::{Fetch, MAX_LOADS, Registers};

/// A [`Base`]. Each `[OFFSET]` after it adds that many bytes and takes the word there, and a
/// final `+OFFSET` only adds.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Location {
    base: Base,
    offsets: Vec<i16>,
    addend: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Base {
    /// `argN`
    Argument(u8),
    /// `result`: the address of a returned C++ object.
    Result,
    /// `caller`: the return address.
    Caller,
}

impl TryFrom<String> for Location {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (path, addend) = text.split_once('+').unwrap_or((&text, "0"));
            let mut parts = path.split('[').map(str::trim);
            let base = match parts.next()? {
                "result" => Base::Result,
                "caller" => Base::Caller,
                base => Base::Argument(base.strip_prefix("arg")?.parse().ok()?),
            };
            let offsets = parts
                .map(|part| part.strip_suffix(']')?.trim().parse().ok())
                .collect::<Option<_>>()?;
            Some(Self { base, offsets, addend: addend.trim().parse().ok()? })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not a location: write one like arg1, arg0[8] or result")
        })
    }
}

impl Location {
    pub const CALLER: Self = Self { base: Base::Caller, offsets: Vec::new(), addend: 0 };

    /// How the eBPF program fetches this at a function's entry.
    pub fn compile(&self, registers: &Registers, returns_object: bool) -> Result<Fetch, String> {
        let hidden_arguments = usize::from(returns_object && registers.result.is_none());
        let (register, stack_offset) = match self.base {
            Base::Result if !returns_object => {
                return Err("`result` needs `returns_object = true`".into());
            }
            Base::Result => (registers.result.unwrap_or(registers.arguments[0]), None),
            Base::Caller => registers.link.map_or((registers.stack, Some(0)), |link| (link, None)),
            Base::Argument(argument) => {
                let position = usize::from(argument) + hidden_arguments;
                let pushed_return_address = usize::from(registers.link.is_none());
                match position.checked_sub(registers.arguments.len()) {
                    None => (registers.arguments[position], None),
                    Some(slot) => {
                        (registers.stack, Some(8 * (slot + pushed_return_address) as i16))
                    }
                }
            }
        };
        let loads: Vec<i16> =
            stack_offset.into_iter().chain(self.offsets.iter().copied()).collect();
        let mut offsets = [0; MAX_LOADS];
        if loads.len() > MAX_LOADS {
            return Err(format!(
                "a location can follow at most {MAX_LOADS} pointers, counting the stack's"
            ));
        }
        offsets[..loads.len()].copy_from_slice(&loads);
        let (loads, addend) = (loads.len() as u8, self.addend);
        Ok(Fetch { wanted: 1, register, loads, unused_bits: 0, offsets, addend })
    }

    /// The argument's index, if this is a plain argument.
    pub fn argument(&self) -> Option<usize> {
        let Base::Argument(index) = self.base else { return None };
        (self.offsets.is_empty() && self.addend == 0).then_some(index.into())
    }
}

#[cfg(test)]
mod tests {
    use systrace_common::probe::{AARCH64, X86_64};

    use super::*;

    fn compile(
        text: &str,
        registers: &Registers,
        returns_object: bool,
    ) -> Result<(u8, Vec<i16>), String> {
        let fetch = Location::try_from(text.to_owned())?.compile(registers, returns_object)?;
        Ok((fetch.register, fetch.offsets[..fetch.loads.into()].to_vec()))
    }

    #[test]
    fn a_returned_object_shifts_the_arguments_on_x86_only() {
        let (rdi, rsi, x0, x8) = (14, 13, 0, 8);
        assert_eq!(compile("result", &X86_64, true), Ok((rdi, vec![])));
        assert_eq!(compile("arg0[16]", &X86_64, true), Ok((rsi, vec![16])));
        assert_eq!(compile("result", &AARCH64, true), Ok((x8, vec![])));
        assert_eq!(compile(" arg0 [ 16 ] ", &AARCH64, true), Ok((x0, vec![16])));
    }

    #[test]
    fn late_arguments_are_on_the_stack() {
        assert_eq!(compile("arg7", &X86_64, false), Ok((X86_64.stack, vec![16])));
        assert_eq!(compile("arg7", &AARCH64, false), Ok((7, vec![])));
        assert_eq!(compile("arg8[4]", &AARCH64, false), Ok((AARCH64.stack, vec![0, 4])));
        assert!(compile("arg8[4][4][4][4]", &AARCH64, false).is_err());
    }
}
