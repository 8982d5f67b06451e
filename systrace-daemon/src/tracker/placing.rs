//! Which instructions of a process the catalog calls for.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use systrace_common::{
    probe::{Edge, Site},
    process::UNCOUNTED,
};
use systrace_recording::proto::collector_status::State;

use crate::{
    binary::{self, CallFrames, Elf, Ends, Libraries, Library, LibraryId, Plan},
    catalog::{Catalog, Group, Pattern},
    kernel::{Trap, host},
    messages::Outcome,
    remote::Remote,
    target::{Mapping, Target, mapping_at},
};

const MAX_REMEMBERED: usize = 4096;
/// An export may lead to a PLT entry, that to a table, and that to the code.
const MAX_JUMPS: usize = 4;
const SECCOMP: &str = "its functions end in jumps, and on this kernel a return probe kills a \
    process that has a seccomp filter. Upgrade to Linux 6.12.14, 6.13.3 or later";

/// One trap in one process.
pub struct Placed {
    pub group: usize,
    pub library: Arc<Library>,
    pub trap: Trap,
    /// With its address. A diverted return needs none.
    pub site: Option<(u64, Site)>,
}

pub struct Placer {
    catalog: Arc<Catalog>,
    libraries: Arc<Libraries>,
    plans: HashMap<(LibraryId, usize), Result<Arc<Plan>, String>>,
    /// Of the functions that exports jump to, by their offsets.
    ends: HashMap<(LibraryId, u64), Option<Ends>>,
    return_probes_trip_seccomp: bool,
}

/// A process, for as long as one look at it takes.
pub struct View<'a> {
    target: &'a Target,
    code: &'a [Mapping],
    memory: Remote,
}

impl<'a> View<'a> {
    pub fn new(target: &'a Target, code: &'a [Mapping]) -> Self {
        Self { target, code, memory: target.memory() }
    }
}

impl Placer {
    pub fn new(catalog: Arc<Catalog>, libraries: Arc<Libraries>) -> Self {
        let (plans, ends) = Default::default();
        let return_probes_trip_seccomp = host::return_probes_trip_seccomp();
        Self { catalog, libraries, plans, ends, return_probes_trip_seccomp }
    }

    /// The traps of those `groups` that can be had in the file behind `mapping`. `outcomes` gets
    /// an entry for each group that the file has anything of.
    pub fn place(
        &mut self,
        view: &View<'_>,
        mapping: &Mapping,
        groups: &[usize],
        outcomes: &mut BTreeMap<usize, Outcome>,
    ) -> Vec<Placed> {
        let library = view.target.library(mapping, &self.libraries);
        let mut all = Vec::new();
        for &group in groups {
            let placed = match &library {
                Ok(library) => self
                    .plan(library, groups, group)
                    .map_err(|reason| (State::Absent, reason))
                    .and_then(|plan| {
                        Ok((self.lay_out(view, mapping, library, group, &plan)?, plan))
                    }),
                // Unmapped since the mappings were read.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                Err(error) => Err((State::Broken, error.to_string())),
            };
            match placed {
                Ok((placed, _)) if placed.is_empty() => {}
                Ok((placed, plan)) => {
                    let is_dropped = |(&at, site): (&u64, &Site)| {
                        let is_placed = placed.iter().any(|placed| placed.trap.offset == at);
                        (mapping.address_of(at).is_some() && !is_placed).then_some(site.symbol)
                    };
                    let dropped = plan.sites.iter().filter_map(is_dropped);
                    let dropped = dropped
                        .filter_map(|it| Some(self.catalog.symbols.get(it)?.name.to_string()));
                    let limit = match Vec::from_iter(plan.left_out.iter().cloned().chain(dropped))
                        .join(", ")
                    {
                        names if names.is_empty() => names,
                        names => format!("{names} cannot be probed"),
                    };
                    outcomes.entry(group).or_insert((State::Attached, limit));
                    all.extend(placed);
                }
                Err((state, reason)) => {
                    outcomes.insert(group, (state, format!("{}: {reason}", mapping.file_name())));
                }
            }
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
        if !self.plans.contains_key(&(library.id, group)) {
            if self.plans.len() >= MAX_REMEMBERED {
                self.plans.clear();
            }
            let wanted: Vec<&Group> =
                groups.iter().map(|&index| &self.catalog.groups[index]).collect();
            for (&index, plan) in groups.iter().zip(binary::plan(library, &wanted, &self.catalog)) {
                self.plans.insert((library.id, index), plan.map(Arc::new));
            }
        }
        self.plans[&(library.id, group)].clone()
    }

    fn lay_out(
        &mut self,
        view: &View<'_>,
        mapping: &Mapping,
        library: &Arc<Library>,
        group: usize,
        plan: &Plan,
    ) -> Result<Vec<Placed>, Outcome> {
        let mut placed = Vec::new();
        for (&offset, &site) in &plan.sites {
            let semaphore = plan.semaphores.get(&offset).copied().unwrap_or(0);
            let trap = Trap { is_at_return: false, offset, semaphore };
            let site = mapping.address_of(offset).map(|address| (address, site));
            placed.extend(site.map(|_| Placed { group, library: library.clone(), trap, site }));
        }
        let runtime = self.catalog.groups[group].runtime.as_ref();
        let never_diverted = runtime.is_some_and(|runtime| runtime.never_diverted);
        let jumps =
            if runtime.is_some_and(|runtime| runtime.moves_its_targets) { 0 } else { MAX_JUMPS };
        for (&offset, ends) in plan.ends.iter().filter(|(at, _)| mapping.address_of(**at).is_some())
        {
            if let Some(returns) = self.returns(view, mapping, group, ends, jumps) {
                placed.extend(returns);
            } else if never_diverted {
                placed.retain(|placed| placed.trap.offset != offset);
            } else {
                let trap = Trap { is_at_return: true, offset, semaphore: 0 };
                placed.push(Placed { group, library: library.clone(), trap, site: None });
            }
        }
        let diverts = placed.iter().any(|placed| placed.trap.is_at_return);
        if diverts && self.return_probes_trip_seccomp && view.target.may_have_seccomp_filter() {
            return Err((State::Broken, SECCOMP.into()));
        }
        Ok(placed)
    }

    /// All the return instructions that a function comes to, if those can be known.
    fn returns(
        &mut self,
        view: &View<'_>,
        mapping: &Mapping,
        group: usize,
        ends: &Ends,
        jumps_left: usize,
    ) -> Option<Vec<Placed>> {
        (!ends.is_open).then_some(())?;
        let library = view.target.library(mapping, &self.libraries).ok()?;
        let site = Site { edge: Edge::RETURN, counter: UNCOUNTED, ..Site::default() };
        let place = |&offset: &u64| {
            let (trap, site) =
                (Trap { offset, ..Trap::default() }, (mapping.address_of(offset)?, site));
            Some(Placed { group, library: library.clone(), trap, site: Some(site) })
        };
        let mut placed: Vec<_> = ends.returns.iter().map(place).collect::<Option<_>>()?;
        for route in &ends.routes {
            let address = route.follow(mapping.bias(&library)?, &view.memory);
            let others = &self.catalog.groups[group].runtime.as_ref()?.jumps_into;
            let is_allowed = |other: &&Mapping| {
                other.path == mapping.path || Pattern::any(others, other.file_name().as_bytes())
            };
            let mapping = mapping_at(view.code, address).filter(is_allowed)?;
            let ends = self.ends_at(view, mapping, address)?;
            placed.extend(self.returns(view, mapping, group, &ends, jumps_left.checked_sub(1)?)?);
        }
        Some(placed)
    }

    /// The address comes from the process, so it is believed only if a function starts there.
    fn ends_at(&mut self, view: &View<'_>, mapping: &Mapping, address: u64) -> Option<Ends> {
        let library = view.target.library(mapping, &self.libraries).ok()?;
        if self.ends.len() >= MAX_REMEMBERED {
            self.ends.clear();
        }
        let find = || {
            let start = address.wrapping_sub(mapping.bias(&library)?);
            let mut frames = CallFrames::open(library.clone())?;
            let function = frames.extent(start).filter(|function| function.start == start)?;
            Ends::of(&Elf::open(&library.file).ok()?, Some(&mut frames), function).ok()
        };
        self.ends.entry((library.id, mapping.offset_of(address))).or_insert_with(find).clone()
    }
}
