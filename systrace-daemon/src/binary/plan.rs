//! From the catalog's groups to the instructions of one file.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use systrace_common::probe::{Edge, Site};

use super::{Elf, Library, elf::Symbol, exits};
use crate::catalog::{Group, Pattern, Probe};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_SITES: usize = 256;

/// The sites of one group by file offset, or why it cannot be attached.
pub type Plan = Result<BTreeMap<u64, Site>, String>;

/// A plan for each of `groups`, from one pass over the library's symbols.
pub fn plan(library: &Library, groups: &[&Group]) -> Vec<Plan> {
    let probes: Vec<_> = groups.iter().flat_map(|group| &group.probes).collect();
    let wanted =
        |name: &[u8]| probes.iter().any(|probe| is_for(probe, hot_part(name).unwrap_or(name)));
    let searched = Elf::open(&library.file).and_then(|elf| Ok((elf.functions(wanted)?, elf)));
    let plan_one = |group: &&Group| match &searched {
        Ok((symbols, elf)) => plan_group(elf, symbols, group).map_err(|error| format!("{error:#}")),
        Err(error) => Err(format!("{error:#}")),
    };
    groups.iter().map(plan_one).collect()
}

fn is_for(probe: &Probe, name: &[u8]) -> bool {
    Pattern::any(&probe.symbols, name) && is_whole_function(name, probe.takes_clones())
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

/// For GCC's `f.cold` and BOLT's `f.cold.0`, which can hold returns of `f`, that name.
fn hot_part(name: &[u8]) -> Option<&[u8]> {
    let numberless = match name.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(dot) if name[dot] == b'.' => &name[..dot],
        _ => name,
    };
    numberless.strip_suffix(b".cold")
}

fn plan_group(elf: &Elf<'_>, symbols: &[Symbol], group: &Group) -> Result<BTreeMap<u64, Site>> {
    let mut sites = BTreeMap::new();
    for probe in &group.probes {
        let mut matching = symbols.iter().filter(|symbol| is_for(probe, &symbol.name)).peekable();
        if matching.peek().is_none() && !probe.is_optional() {
            let hint =
                if elf.is_stripped() { ", and is stripped of its local symbols" } else { "" };
            bail!("it has no function {}{hint}", probe.symbols[0].as_str());
        }
        for symbol in matching {
            let cold_parts =
                symbols.iter().filter(|part| hot_part(&part.name) == Some(&symbol.name));
            plan_function(elf, symbol, cold_parts, probe, &mut sites).with_context(|| {
                format!("{} cannot be probed", String::from_utf8_lossy(&symbol.name))
            })?;
            ensure!(sites.len() <= MAX_SITES, "it would take more than {MAX_SITES} probes");
        }
    }
    Ok(sites)
}

fn plan_function<'a>(
    elf: &Elf<'_>,
    function: &'a Symbol,
    cold_parts: impl Iterator<Item = &'a Symbol>,
    probe: &Probe,
    sites: &mut BTreeMap<u64, Site>,
) -> Result<()> {
    let offset_of = |part: &Symbol| {
        ensure!(
            (1..=MAX_FUNCTION_BYTES).contains(&part.size),
            "its size is given as {}",
            part.size
        );
        elf.code_offset(part.address, part.size).context("it lies outside the file's code")
    };
    let entry = offset_of(function)?;
    sites.insert(entry, probe.site);
    if !probe.needs_returns() {
        return Ok(());
    }
    let mut returns = false;
    for part in [function].into_iter().chain(cold_parts) {
        let start = offset_of(part)?;
        let found = exits::find(&elf.bytes(start, part.size)?)
            .context("its machine code does not decode cleanly")?;
        for (offset, edge) in found {
            ensure!(start + offset != entry, "it returns at once");
            sites.insert(start + offset, probe.exit_site(edge));
            returns |= edge == Edge::RETURN;
        }
    }
    ensure!(returns, "it has no return instruction of its own");
    Ok(())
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
        assert!(
            ["f", "f.lto_priv.0", "f.llvm.123"]
                .iter()
                .all(|name| is_whole_function(name.as_bytes(), false))
        );
        assert!(
            !["f.cold", "f.isra.0", "f.lto_priv.0.cold"]
                .iter()
                .any(|name| is_whole_function(name.as_bytes(), false))
        );
    }
}
