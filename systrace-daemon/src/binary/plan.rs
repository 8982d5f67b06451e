//! Finding the instructions of one file that the catalog's groups need probed.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_common::probe::{Edge, Site};

use super::{CallFrames, Elf, Ends, Library, elf::Symbol, exits, methods, usdt::markers};
use crate::catalog::{Catalog, Group, Place, Probe};

const MAX_SITES: usize = 4096;
const NOP: &[u8] = if cfg!(target_arch = "aarch64") { &[0x1f, 0x20, 0x03, 0xd5] } else { &[0x90] };

/// What one group needs in one file. The keys are offsets in the file.
#[derive(Debug, Default)]
pub struct Plan {
    pub sites: BTreeMap<u64, Site>,
    /// For USDT sites, the offset of the semaphore that the kernel is to raise.
    pub semaphores: BTreeMap<u64, u64>,
    /// A vendor's functions, by their entries. Where they end can depend on the process.
    pub ends: BTreeMap<u64, Ends>,
    /// The sites that stand in at those entries while the ends cannot be found.
    pub entry_only_sites: BTreeMap<u64, Site>,
    /// Functions that the user selected, and that cannot be probed.
    pub left_out: Vec<String>,
}

struct Planner<'a> {
    catalog: &'a Catalog,
    library: &'a Arc<Library>,
    elf: Elf<'a>,
    symbols: Vec<Symbol>,
    /// Read only if it is needed.
    frames: Option<CallFrames>,
}

/// A plan for each of `groups`, or why it cannot be attached, from one pass over the symbols.
pub fn plan(
    library: &Arc<Library>,
    groups: &[&Group],
    catalog: &Catalog,
) -> Vec<Result<Plan, String>> {
    let probes: Vec<_> = groups.iter().flat_map(|group| &group.probes).collect();
    let wanted =
        |name: &[u8]| probes.iter().any(|probe| is_for(probe, hot_part(name).unwrap_or(name)));
    let mut planner = Elf::open(&library.file).and_then(|elf| {
        let symbols = elf.functions(wanted)?;
        ensure!(symbols.len() <= MAX_SITES, "more than {MAX_SITES} of its symbols match");
        Ok(Planner { catalog, library, symbols, elf, frames: None })
    });
    let plan_one = |group: &&Group| match &mut planner {
        Ok(planner) => planner.group(group).map_err(|error| format!("{error:#}")),
        Err(error) => Err(format!("{error:#}")),
    };
    groups.iter().map(plan_one).collect()
}

fn is_for(probe: &Probe, name: &[u8]) -> bool {
    probe.is_for(name) && is_whole_function(name, probe.takes_clones())
}

/// Compilers name the pieces that they split off or specialise `f.cold`, `f.part.0` or `f.isra.0`.
/// Those do not take the function's arguments. Link-time optimisation only renames.
fn is_whole_function(name: &[u8], or_a_clone: bool) -> bool {
    let mut suffixes = name.split(|&byte| byte == b'.').skip(1);
    suffixes.all(|suffix| {
        matches!(suffix, b"lto_priv" | b"llvm")
            || suffix.iter().all(u8::is_ascii_digit)
            || (or_a_clone && matches!(suffix, b"constprop" | b"isra"))
    })
}

/// For GCC's `f.cold` and BOLT's `f.cold.0`, which can hold returns of `f`, this gives `f`.
fn hot_part(name: &[u8]) -> Option<&[u8]> {
    let numberless = match name.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(dot) if name[dot] == b'.' => &name[..dot],
        _ => name,
    };
    numberless.strip_suffix(b".cold")
}

impl Planner<'_> {
    fn group(&mut self, group: &Group) -> Result<Plan> {
        let (mut plan, methods) = (Plan::default(), self.methods(group)?);
        for probe in &group.probes {
            let mut matching: Vec<_> =
                self.symbols.iter().filter(|symbol| is_for(probe, &symbol.name)).cloned().collect();
            match &probe.place {
                Place::Methods(names) => {
                    let is_its = |it: &&Symbol| names.iter().any(|name| name.as_bytes() == it.name);
                    matching.extend(methods.iter().filter(is_its).cloned());
                    ensure!(
                        !matching.is_empty() || probe.is_optional(),
                        "it has no method {}",
                        names[0]
                    );
                }
                Place::Marker(name) => self.markers(name, probe, &mut plan)?,
                Place::Functions(patterns) if matching.is_empty() && !probe.is_optional() => {
                    let stripped = ", and is stripped of its local symbols";
                    let hint = if self.elf.is_stripped() { stripped } else { "" };
                    bail!("it has no function {}{hint}", patterns[0]);
                }
                _ => {}
            }
            for symbol in matching {
                let name = String::from_utf8_lossy(&symbol.name);
                match self.function(&symbol, &name, probe, &mut plan) {
                    Err(_) if probe.may_fail => {}
                    Err(_) if matches!(probe.place, Place::Selected { .. }) => {
                        plan.left_out.push(name.into())
                    }
                    planned => planned.with_context(|| format!("{name} cannot be probed"))?,
                }
                let count = plan.sites.len();
                ensure!(count <= MAX_SITES, "it would take more than {MAX_SITES} probes");
            }
        }
        Ok(plan)
    }

    /// The functions of all the group's methods. Only the start of a function is believed.
    fn methods(&mut self, group: &Group) -> Result<Vec<Symbol>> {
        let names = group.probes.iter().flat_map(|probe| match &probe.place {
            Place::Methods(names) => &names[..],
            _ => &[],
        });
        let names = Vec::from_iter(names.cloned());
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let found = methods::after_names(&self.elf, &names)?;
        let function = |(name, address): (usize, u64)| {
            let extent = self.frames()?.extent(address).filter(|it| it.start == address)?;
            Some(Symbol { address, size: extent.end - address, name: names[name].clone().into() })
        };
        Ok(found.into_iter().take(MAX_SITES).filter_map(function).collect())
    }

    fn frames(&mut self) -> Option<&mut CallFrames> {
        if self.frames.is_none() {
            self.frames = CallFrames::open(self.library.clone());
        }
        self.frames.as_mut()
    }

    fn function(
        &mut self,
        function: &Symbol,
        name: &str,
        probe: &Probe,
        plan: &mut Plan,
    ) -> Result<()> {
        let (start, code) = self.elf.function_code(function.address, function.size)?;
        let entry = start + exits::unprobeable_start(&code);
        ensure!(entry < start + function.size, "the kernel cannot probe its one instruction");
        // The entry is planned already if this is an alias, or was folded into another function.
        if plan.sites.get(&entry).is_some_and(|site| site.edge == Edge::ENTRY) {
            return Ok(());
        }
        let site = self.site(probe, name)?;
        if probe.needs_returns() && probe.runtime.is_some() {
            self.frames();
            let extent = function.address..function.address.wrapping_add(function.size);
            plan.ends.insert(entry, Ends::of(&self.elf, self.frames.as_mut(), extent)?);
            let entry_only = probe.entry_only_site.map(|it| Site { symbol: site.symbol, ..it });
            plan.entry_only_sites.extend(entry_only.map(|site| (entry, site)));
        } else if probe.needs_returns() {
            let exits = self.own_exits(function, entry)?;
            let is_enough = |&(_, edge): &(u64, Edge)| edge == Edge::RETURN || probe.is_a_task();
            ensure!(exits.iter().any(is_enough), "it has no return instruction of its own");
            plan.sites.extend(exits.into_iter().map(|(at, edge)| (at, probe.exit_site(edge))));
        }
        plan.sites.insert(entry, site);
        Ok(())
    }

    fn own_exits(&self, function: &Symbol, entry: u64) -> Result<Vec<(u64, Edge)>> {
        let is_cold_part = |part: &&Symbol| hot_part(&part.name) == Some(&function.name);
        let mut all = Vec::new();
        for part in [function].into_iter().chain(self.symbols.iter().filter(is_cold_part)) {
            let (start, code) = self.elf.function_code(part.address, part.size)?;
            let found = exits::find(&code).context("its machine code does not decode cleanly")?;
            all.extend(found.into_iter().map(|(offset, edge)| (start + offset, edge)));
        }
        ensure!(all.iter().all(|&(offset, _)| offset != entry), "it returns at once");
        Ok(all)
    }

    fn markers(&self, name: &str, probe: &Probe, plan: &mut Plan) -> Result<()> {
        let markers: Vec<_> =
            markers(&self.elf)?.into_iter().filter(|marker| marker.name == name).collect();
        ensure!(!markers.is_empty(), "it was built without the USDT probe {name}");
        for marker in markers.into_iter().take(MAX_SITES) {
            let offset = self.elf.code_offset(marker.address, NOP.len() as u64);
            // Anywhere else, the note could point into an instruction.
            let offset = offset
                .filter(|&at| self.elf.bytes(at, NOP.len() as u64).is_ok_and(|code| code == NOP))
                .with_context(|| format!("its USDT probe {name} is not on a nop"))?;
            let mut site = self.site(probe, name)?;
            for (fetch, location) in site.values.iter_mut().zip(&probe.locations) {
                let argument = marker.argument(location.argument().unwrap_or(usize::MAX));
                *fetch =
                    argument.with_context(|| format!("its USDT probe {name} cannot be used"))?;
            }
            plan.sites.insert(offset, site);
            if marker.semaphore != 0 {
                let place = self.elf.rest_of_segment(marker.semaphore);
                let place =
                    place.with_context(|| format!("{name} has no semaphore in the file"))?;
                plan.semaphores.insert(offset, place.start);
            }
        }
        Ok(())
    }

    fn site(&self, probe: &Probe, name: &str) -> Result<Site> {
        let symbol = self.catalog.symbols.number(name).context("too many functions are probed")?;
        Ok(Site { symbol, ..probe.site })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cold_parts_belong_to_their_function() {
        let names = ["f.cold", "f.cold.0", "f.lto_priv.0.cold", "f.org.0", "f"];
        let expected: [Option<&[u8]>; 5] =
            [Some(b"f"), Some(b"f"), Some(b"f.lto_priv.0"), None, None];
        assert_eq!(names.map(|name| hot_part(name.as_bytes())), expected);
    }

    #[test]
    fn pieces_of_a_function_are_not_the_function() {
        let is_whole = |name: &str| is_whole_function(name.as_bytes(), false);
        assert_eq!(["f", "f.lto_priv.0", "f.llvm.123"].map(is_whole), [true; 3]);
        assert_eq!(["f.cold", "f.isra.0", "f.lto_priv.0.cold"].map(is_whole), [false; 3]);
    }
}
