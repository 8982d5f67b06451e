//! Which of the listed functions a process has, and how each is timed.

use std::{collections::BTreeMap, sync::Arc};

use systrace_common::watch::Watch;
use systrace_recording::{Role, proto::collector_status::State};

use super::{Outcomes, UpdateContext, watches::Attached};
use crate::{
    catalog::Function,
    collectors::{PYTHON, STAGES, SYNC},
    messages::{self, Ending, Functions},
    python::{Callable, Modules, Python},
    remote::Remote,
};

const ESTIMATED: &str = "its spans are estimates from samples";

#[derive(Default)]
pub struct FunctionSearch {
    modules: Modules,
    /// By index in the list. A function that does not apply to the process has no entry.
    searches: BTreeMap<usize, Search>,
    /// The name and the code of the model, if the process is seen only to run that.
    pub model: Option<(Arc<str>, Callable)>,
    /// The collectors that would time it are on.
    is_model_wanted: bool,
}

#[derive(Clone, Default)]
struct Search {
    found: Option<Callable>,
    /// Why the last search failed.
    error: String,
    role: Option<Role>,
    /// It has been found at some time. A function that is then freed is not a mistake to report.
    has_matched: bool,
    /// How many updates to skip before the next search. This grows with `failures`.
    pause: u32,
    failures: u32,
}

impl FunctionSearch {
    /// For a forked child, which has the same objects at the same addresses.
    pub fn forked(&self) -> Self {
        Self { searches: self.searches.clone(), ..Self::default() }
    }

    /// Code at `address` has been freed, so an entry that led to it leads elsewhere or nowhere.
    pub fn forget(&mut self, address: u64) {
        self.model.take_if(|(_, callable)| callable.code == address);
        for search in self.searches.values_mut() {
            search.found.take_if(|callable| callable.code == address);
        }
    }

    pub fn poll(
        &mut self,
        python: &Python,
        memory: &Remote,
        functions: &[Function],
        context: &UpdateContext<'_>,
    ) {
        let is_native = |role: Option<Role>| {
            let role = role.map(|role| if role == Role::Step { Role::Optimizer } else { role });
            role.is_some_and(|role| context.native_roles.contains(&role))
        };
        let role_of = |function: &Function| {
            let stands_in = function.replaces_range && context.is_without_ranges;
            function.role.filter(|_| stands_in || !(function.fallback && is_native(function.role)))
        };
        let applies = |function: &Function| {
            let is_suited = !context.is_worker && role_of(function) == function.role;
            // A fallback must not stand in for probes that the user has turned off.
            let collector = match function.role {
                Some(Role::DeviceWait) => SYNC,
                _ if function.fallback => STAGES,
                _ => PYTHON,
            };
            [PYTHON, collector].iter().all(|name| context.selection.is_on(name))
                && (function.is_asked_for || is_suited)
        };
        self.is_model_wanted = [PYTHON, STAGES].iter().all(|name| context.selection.is_on(name));
        self.searches.retain(|&index, _| applies(&functions[index]));
        let is_intact =
            |callable: &Callable| python.fingerprint(memory, callable.code) == callable.fingerprint;
        let is_found = |index| {
            self.searches.get(&index).and_then(|it| it.found.as_ref()).is_some_and(is_intact)
        };
        // Workers come by the hundred, so one that has all it needs keeps no list of modules.
        if context.is_worker
            && (0..functions.len()).all(|index| !applies(&functions[index]) || is_found(index))
        {
            self.modules = Modules::default();
            return;
        }
        // Reading every name again takes long, so it is done only for an entry that is missing.
        if context.is_rescan
            && (0..functions.len()).any(|index| functions[index].is_asked_for && !is_found(index))
        {
            self.modules = Modules::default();
        }
        self.modules.refresh(python, memory, context.is_rescan);

        for (index, function) in
            functions.iter().enumerate().filter(|(_, function)| applies(function))
        {
            if !function.is_asked_for && !self.modules.has(&function.entry.module) {
                continue;
            }
            let search = self.searches.entry(index).or_default();
            search.role = role_of(function);
            let is_due = match &search.found {
                Some(callable) => !is_intact(callable),
                None => search.pause.checked_sub(1).map(|left| search.pause = left).is_none(),
            };
            if is_due || context.is_rescan {
                let found = self.modules.find(python, memory, &function.entry);
                search.found = found.map_err(|error| search.error = format!("{error:#}")).ok();
                search.has_matched |= search.found.is_some();
                // A built-in entry for another version of its module will never match.
                search.failures += u32::from(search.found.is_none() && !function.is_asked_for);
                search.pause = search.failures;
            }
        }
    }

    /// The code objects that should get a watchpoint, in order of priority.
    pub fn watchable(&self, functions: &[Function]) -> impl Iterator<Item = (u64, Watch)> {
        let searches = self.searches.iter().filter(|&(&index, _)| !functions[index].sampled);
        let found = searches.filter_map(|(_, search)| search.found.as_ref());
        let all = found.chain(self.wanted_model().map(|(_, callable)| callable));
        all.filter_map(|callable| Some((callable.code, callable.watch.ok()?)))
    }

    fn wanted_model(&self) -> Option<&(Arc<str>, Callable)> {
        self.model.as_ref().filter(|_| self.is_model_wanted)
    }

    /// The functions that the recorder is to time. Adds each one's status to `outcomes`.
    pub fn define(
        &self,
        python: &Python,
        functions: &[Function],
        attached: &Attached,
        with_samples: bool,
        outcomes: &mut Outcomes,
    ) -> Functions {
        let mut defined = Functions { minor: python.minor, ..Functions::default() };
        for (&index, search) in &self.searches {
            let function = &functions[index];
            let mut report = |state, reason| {
                drop(outcomes.insert((PYTHON, function.entry.to_string()), (state, reason)))
            };
            let Some(callable) = &search.found else {
                if function.is_asked_for && !search.has_matched {
                    report(State::Absent, search.error.clone());
                }
                continue;
            };
            let watch_result = match (callable.watch, attached.get(&callable.code)) {
                (Err(reason), _) => Err(reason.into()),
                (_, watched) => {
                    watched.cloned().unwrap_or(Err("it is not worth a watchpoint".into()))
                }
            };
            let (is_watched, is_step) = (watch_result.is_ok(), search.role == Some(Role::Step));
            let timed =
                defined.by_code.entry(callable.code).or_insert_with(|| messages::Function {
                    name: function.entry.to_string().into(),
                    fingerprint: callable.fingerprint,
                    role: Role::Python,
                    is_watched,
                    ends: None,
                });
            let ending = [(is_step, Ending::Step), (function.iteration, Ending::WholeIteration)];
            timed.ends =
                timed.ends.or(ending.into_iter().find(|it| it.0 && is_watched).map(|it| it.1));
            defined.names_steps |= timed.ends == Some(Ending::Step) && function.is_asked_for;
            if let (Role::Python, Some(role), false) = (timed.role, search.role, is_step) {
                timed.role = role;
            }

            let alias = (*timed.name != function.entry.to_string())
                .then(|| format!("it is recorded as {}, which is the same function", timed.name));
            let marks_steps =
                function.iteration || matches!(search.role, Some(Role::Step | Role::Optimizer));
            match watch_result {
                Ok(()) if function.is_asked_for || search.role.is_some() => {
                    report(State::Attached, alias.unwrap_or_default())
                }
                Err(reason) if function.is_asked_for || marks_steps => {
                    let steps = if marks_steps { ", which give no steps," } else { "," };
                    match with_samples {
                        true => report(State::Attached, format!("{ESTIMATED}{steps} as {reason}")),
                        false => {
                            report(State::Broken, format!("there are no samples, and {reason}"))
                        }
                    }
                }
                _ => {}
            }
        }
        if let Some((name, Callable { code, fingerprint, watch })) = self.wanted_model() {
            let watched = watch
                .map_err(String::from)
                .and_then(|_| attached.get(code).cloned().unwrap_or(Ok(())));
            if let Err(reason) = watched {
                outcomes
                    .insert((PYTHON, "iterations of inference".into()), (State::Broken, reason));
            } else {
                let (name, fingerprint) = (name.clone(), *fingerprint);
                let new = messages::Function {
                    name,
                    fingerprint,
                    role: Role::Forward,
                    is_watched: true,
                    ends: None,
                };
                let timed = defined.by_code.entry(*code).or_insert(new);
                timed.ends.get_or_insert(Ending::Iteration);
            }
        }
        defined
    }
}
