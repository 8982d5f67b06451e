//! Finding the instructions of a process that the catalog wants probed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lru::LruCache;
use systrace_common::{
    probe::{Edge, Site},
    process::UNCOUNTED,
};
use systrace_recording::proto::collector_status::State;

use super::CACHE_SIZE;
use crate::{
    binary::{self, CallFrames, Elf, Ends, Libraries, Library, LibraryId, Plan, Route},
    catalog::{Catalog, Pattern},
    kernel::Trap,
    messages::Outcome,
    remote::Remote,
    target::{Mapping, Target, mapping_at},
};

/// An export may lead to a PLT entry, that to a table, and that to the code.
const MAX_JUMPS: usize = 16;

/// One trap in one process.
pub struct Placement {
    pub group: usize,
    pub library: Arc<Library>,
    pub trap: Trap,
    pub address: u64,
    pub site: Site,
}

pub struct Placer {
    catalog: Arc<Catalog>,
    libraries: Arc<Libraries>,
    plans: LruCache<(LibraryId, usize), Result<Arc<Plan>, String>>,
    /// The ends of the functions that exports jump to, by file and offset.
    ends: LruCache<(LibraryId, u64), Option<Ends>>,
}

/// A process's mappings and memory, cached while its probes are placed once.
pub struct ProcessView<'a> {
    target: &'a Target,
    code: &'a [Mapping],
    memory: Remote,
    pub jump_targets: JumpTargets,
}

/// The jumps whose targets may change: each route, its file's load bias, and where it last led.
#[derive(Default)]
pub struct JumpTargets(Vec<(Route, u64, u64)>);

impl JumpTargets {
    pub fn have_changed(&self, target: &Target) -> bool {
        let memory = target.memory();
        self.0.iter().any(|(route, bias, address)| route.follow(*bias, &memory) != *address)
    }
}

impl<'a> ProcessView<'a> {
    pub fn new(target: &'a Target, code: &'a [Mapping]) -> Self {
        Self { target, code, memory: target.memory(), jump_targets: JumpTargets::default() }
    }
}

impl Placer {
    pub fn new(catalog: Arc<Catalog>, libraries: Arc<Libraries>) -> Self {
        let (plans, ends) = (LruCache::sparse(CACHE_SIZE), LruCache::sparse(CACHE_SIZE));
        Self { catalog, libraries, plans, ends }
    }

    /// The traps of those `groups` that can be set in the file behind `mapping`. `outcomes` gets
    /// an entry for each group that has a function or an error in the file.
    pub fn place(
        &mut self,
        view: &mut ProcessView<'_>,
        mapping: &Mapping,
        groups: &[usize],
        outcomes: &mut BTreeMap<usize, Outcome>,
    ) -> Vec<Placement> {
        let library = view.target.library(mapping, &self.libraries);
        let mut all = Vec::new();
        for &group in groups {
            let plan = match &library {
                Ok(library) => self
                    .plan(library, groups, group)
                    .map(|plan| (library, plan))
                    .map_err(|reason| (State::Absent, reason)),
                // The file was unmapped since the mappings were read.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                Err(error) => Err((State::Broken, error.to_string())),
            };
            let (state, reason) = match plan {
                Ok((library, plan)) => {
                    let (placed, gaps) = self.lay_out(view, mapping, library, group, &plan);
                    if !placed.is_empty() {
                        let (_, known_gaps) =
                            outcomes.entry(group).or_insert((State::Attached, String::new()));
                        if known_gaps.is_empty() {
                            *known_gaps = gaps;
                        }
                        all.extend(placed);
                        continue;
                    } else if gaps.is_empty() {
                        continue;
                    }
                    (State::Absent, gaps)
                }
                Err(outcome) => outcome,
            };
            outcomes.insert(group, (state, format!("{}: {reason}", mapping.file_name())));
        }
        all
    }

    /// Plans all the file's `groups` at once, since the cost is in reading its symbols.
    fn plan(
        &mut self,
        library: &Arc<Library>,
        groups: &[usize],
        group: usize,
    ) -> Result<Arc<Plan>, String> {
        if !self.plans.contains(&(library.id, group)) {
            let wanted = Vec::from_iter(groups.iter().map(|&index| &self.catalog.groups[index]));
            for (&index, plan) in groups.iter().zip(binary::plan(library, &wanted, &self.catalog)) {
                self.plans.put((library.id, index), plan.map(Arc::new));
            }
        }
        let evicted = || Err("too many of the catalog's groups are for this file".into());
        self.plans.get(&(library.id, group)).map_or_else(evicted, Clone::clone)
    }

    /// The traps of `plan` in `mapping`, and a sentence on the functions that they do not cover.
    ///
    /// A uretprobe could see any function end, but it aborts the job if an exception passes, and
    /// on some kernels if the job has a seccomp filter. So none is ever used.
    fn lay_out(
        &mut self,
        view: &mut ProcessView<'_>,
        mapping: &Mapping,
        library: &Arc<Library>,
        group: usize,
        plan: &Plan,
    ) -> (Vec<Placement>, String) {
        let (mut placed, mut unseen, mut entry_only) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (&offset, mut site) in &plan.sites {
            let Some(address) = mapping.address_of(offset) else { continue };
            match plan.ends.get(&offset).map(|ends| self.returns(view, mapping, group, ends)) {
                None => {}
                Some(Some(returns)) => placed.extend(returns),
                Some(None) => {
                    let name = self.catalog.symbols.get(site.symbol).map(|it| it.name.to_string());
                    let Some(entry_only_site) = plan.entry_only_sites.get(&offset) else {
                        unseen.extend(name);
                        continue;
                    };
                    entry_only.extend(name);
                    site = entry_only_site;
                }
            }
            let trap =
                Trap { offset, semaphore: plan.semaphores.get(&offset).copied().unwrap_or(0) };
            placed.push(Placement { group, library: library.clone(), trap, address, site: *site });
        }
        let why = "as the code that they jump to has not been found";
        let list =
            |names: BTreeSet<String>| (!names.is_empty()).then(|| Vec::from_iter(names).join(", "));
        let gaps = [
            list(plan.left_out.iter().cloned().collect())
                .map(|it| format!("{it} cannot be probed")),
            list(unseen).map(|it| format!("calls of {it} are not seen, {why}")),
            list(entry_only).map(|it| format!("calls of {it} have no duration or status, {why}")),
        ];
        (placed, Vec::from_iter(gaps.into_iter().flatten()).join("; "))
    }

    /// All the return instructions that a function comes to, if those can be known.
    fn returns(
        &mut self,
        view: &mut ProcessView<'_>,
        mapping: &Mapping,
        group: usize,
        ends: &Ends,
    ) -> Option<Vec<Placement>> {
        let runtime = self.catalog.groups[group].runtime.clone()?;
        let site = Site { edge: Edge::RETURN, counter: UNCOUNTED, ..Site::default() };
        let (mut placed, mut visited) = (Vec::new(), BTreeSet::new());
        let mut functions = vec![(mapping, ends.clone())];
        while let Some((mapping, ends)) = functions.pop() {
            (!ends.has_unknown_exit && visited.len() <= MAX_JUMPS).then_some(())?;
            let library = view.target.library(mapping, &self.libraries).ok()?;
            for &offset in &ends.returns {
                let (trap, address) = (Trap { offset, semaphore: 0 }, mapping.address_of(offset)?);
                placed.push(Placement { group, library: library.clone(), trap, address, site });
            }
            for route in ends.routes {
                let bias = mapping.bias(&library)?;
                let address = route.follow(bias, &view.memory);
                let is_allowed = |other: &&Mapping| {
                    other.path == mapping.path
                        || Pattern::any(&runtime.jumps_into, other.file_name().as_bytes())
                };
                let next = mapping_at(view.code, address).filter(is_allowed);
                let next = next.and_then(|it| Some((it, self.ends_at(view, it, address)?)));
                // A table may not be filled in yet, and a PLT entry is bound at its first call.
                if runtime.moves_its_targets
                    || next.as_ref().is_none_or(|(_, it)| it.has_unknown_exit)
                {
                    view.jump_targets.0.push((route, bias, address));
                }
                // NVTX checks its pointer, and returns by itself while no profiler has set it.
                let is_not_taken = address == 0 && !ends.returns.is_empty();
                if !is_not_taken && visited.insert(address) {
                    functions.push(next?);
                }
            }
        }
        (!placed.is_empty()).then_some(placed)
    }

    /// The address comes from the process, so it is believed only if a function starts there.
    fn ends_at(&mut self, view: &ProcessView<'_>, mapping: &Mapping, address: u64) -> Option<Ends> {
        let library = view.target.library(mapping, &self.libraries).ok()?;
        let find = || {
            let start = address.wrapping_sub(mapping.bias(&library)?);
            let mut frames = CallFrames::open(library.clone())?;
            let function = frames.extent(start).filter(|function| function.start == start)?;
            Ends::of(&Elf::open(&library.file).ok()?, Some(&mut frames), function).ok()
        };
        self.ends.get_or_insert((library.id, mapping.offset_of(address)), find).clone()
    }
}
