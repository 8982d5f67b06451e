//! Where the calls of a vendor's C function end, including in code that it jumps to.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Context as _, Result};

use super::{
    CallFrames, Elf,
    exits::{Flow, flows},
    route::{Route, forward},
};

const MAX_PARTS: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Ends {
    /// The return instructions of the function and of all that it jumps to directly, as offsets
    /// in the file.
    pub returns: BTreeSet<u64>,
    /// How to find the targets of its indirect jumps.
    pub routes: Vec<Route>,
    /// It has a way out that can be neither probed nor followed.
    pub has_unknown_exit: bool,
}

impl Ends {
    /// Without call frame information, direct jumps out of `function` are unknown exits.
    pub fn of(
        elf: &Elf<'_>,
        mut frames: Option<&mut CallFrames>,
        function: Range<u64>,
    ) -> Result<Self> {
        let read = |address, most| {
            let rest = elf.rest_of_segment(address)?;
            elf.bytes(rest.start, (rest.end - rest.start).min(most)).ok()
        };
        let mut ends = Self::default();
        let mut parts = vec![function.clone()];
        let mut done = 0;
        while let Some(part) = parts.get(done).cloned() {
            done += 1;
            let (offset, code) =
                elf.function_code(part.start, part.end.wrapping_sub(part.start))?;
            let flows = flows(&code).context("its machine code does not decode cleanly")?;
            for (at, flow, _) in flows {
                let address = part.start + at;
                match flow {
                    // One instruction cannot be both the entry and the return.
                    Flow::Return if address == function.start => ends.has_unknown_exit = true,
                    Flow::Return => drop(ends.returns.insert(offset + at)),
                    Flow::Outward(distance) => {
                        let target = part.start.wrapping_add_signed(distance);
                        if parts.iter().any(|part| part.contains(&target)) {
                            continue;
                        }
                        let stub = forward(target, &read).filter(|forward| forward.is_certain);
                        let extent = frames.as_mut().and_then(|frames| frames.extent(target));
                        match (stub, extent) {
                            (Some(stub), _) => ends.routes.push(stub.route),
                            (None, Some(extent)) if parts.len() < MAX_PARTS => parts.push(extent),
                            _ => ends.has_unknown_exit = true,
                        }
                    }
                    // An indirect jump with the stack frame still in place is a `switch`.
                    Flow::Unknown
                        if frames.as_mut().is_some_and(|frames| frames.has_frame(address)) => {}
                    Flow::Unknown => {
                        let known = forward(part.start, &read).filter(|to| to.jump == address);
                        ends.has_unknown_exit |= known.is_none();
                        ends.routes.extend(known.map(|forward| forward.route));
                    }
                }
            }
        }
        Ok(ends)
    }
}
