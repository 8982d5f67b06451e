//! Keeping up with each process's Python: its interpreter, its listed functions, and what is
//! watched of them.

mod functions;
mod watches;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use lru::LruCache;
use systrace_common::{
    python::Interpreter,
    watch::{Subject, Watch},
};
use systrace_recording::{Role, proto::collector_status::State};

use self::{functions::FunctionSearch, watches::ProcessWatchpoints};
use super::CACHE_SIZE;
use crate::{
    binary::{Libraries, LibraryId},
    catalog::Function,
    collectors::{GC, GIL, STACKS},
    kernel::{Interpreters, Watchpoints},
    messages::{Functions, Model, Outcome, Selection, TrackerUpdate, status},
    python::{Build, Callable, Python, Runtime},
    remote::Remote,
    target::{Mapping, Target},
};

const FRAMES: &str = "Python's frames, functions and garbage collections";
const GIL_WAITS: &str = "Python's waits for its GIL";
const COLLECTIONS: &str = "garbage collections";

/// A state and its reason, by collector and subject.
type Outcomes = BTreeMap<(&'static str, String), Outcome>;

/// What an update of one process takes into account.
pub struct UpdateContext<'a> {
    pub id: u32,
    pub is_worker: bool,
    /// What is known already is read again.
    pub is_rescan: bool,
    /// The stages that native probes give.
    pub native_roles: &'a BTreeSet<Role>,
    /// The functions that can take the place of its ranges are to do so.
    pub is_without_ranges: bool,
    /// What has come of probing the garbage collector.
    pub gc_probes: Option<Outcome>,
    pub selection: &'a Selection,
}

/// The Python of one process.
#[derive(Default)]
pub struct PythonState {
    runtime: Option<Runtime>,
    python: Option<Arc<Python>>,
    /// Why the interpreter could not be read at the last update.
    refusal: Option<String>,
    functions: FunctionSearch,
    watches: ProcessWatchpoints,
    defined: Functions,
    /// What was last reported.
    reported: Outcomes,
}

pub struct Pythons {
    interpreters: Interpreters<Interpreter>,
    /// The error says why the host has no watchpoints.
    watchpoints: Result<Watchpoints, String>,
    /// Watchpoints are handed out in this order.
    functions: Vec<Function>,
    libraries: Arc<Libraries>,
    builds: LruCache<LibraryId, Option<Arc<Build>>>,
}

impl PythonState {
    pub fn forked(&self) -> Self {
        Self { functions: self.functions.forked(), ..Self::default() }
    }

    /// An address in CPython's code.
    pub fn code_address(&self) -> Option<u64> {
        self.runtime.as_ref()?.code_address()
    }

    pub fn watch_model(&mut self, target: &Target, model: Option<Model>) {
        let callable = |model: Model| {
            Some((model.name, Callable::at(self.python.as_ref()?, &target.memory(), model.code)?))
        };
        self.functions.model = model.and_then(callable);
    }

    pub fn interpreter(&self) -> Option<&Python> {
        self.python.as_deref()
    }
}

impl Pythons {
    pub fn new(
        interpreters: Interpreters<Interpreter>,
        watchpoints: Result<Watchpoints, String>,
        functions: Vec<Function>,
        libraries: Arc<Libraries>,
    ) -> Self {
        Self {
            interpreters,
            watchpoints,
            functions,
            libraries,
            builds: LruCache::sparse(CACHE_SIZE),
        }
    }

    /// Looks for CPython in the program itself, and in a `libpython`.
    pub fn locate(&mut self, target: &Target, code: &[Mapping], state: &mut PythonState) {
        if state.runtime.is_some() {
            return;
        }
        let is_program = target.is_program();
        let may_hold_python =
            |it: &&Mapping| is_program(it) || it.file_name().starts_with("libpython");
        state.runtime = code.iter().filter(may_hold_python).find_map(|mapping| {
            let library = target.library(mapping, &self.libraries).ok()?;
            let build = self.builds.get_or_insert(library.id, || Build::of(&library).map(Arc::new));
            Some(Runtime { build: build.clone()?, load_bias: mapping.bias(&library)? })
        });
        // Samples then have Python's frames while probes are still being placed. `update` reports errors.
        let _ = self.start(target, &target.memory(), state);
    }

    /// Reads the process again, and sends what has changed.
    pub fn update(
        &mut self,
        target: &Target,
        state: &mut PythonState,
        context: &UpdateContext<'_>,
        mut send: impl FnMut(TrackerUpdate),
    ) {
        let memory = target.memory();
        let mut outcomes = Outcomes::new();
        match self.start(target, &memory, state) {
            Ok(Some(python)) => {
                outcomes.insert((STACKS, FRAMES.into()), (State::Attached, String::new()));
                if python.gil.is_none() && !python.is_free_threaded && context.selection.is_on(GIL)
                {
                    let reason = "this build of Python keeps its GIL in an unusual place".into();
                    outcomes.insert((GIL, GIL_WAITS.into()), (State::Broken, reason));
                }
                state.functions.poll(&python, &memory, &self.functions, context);
                let defined = self.watch(target, &python, state, context, &mut outcomes);
                // The recorder must know a function before its first event.
                if defined != state.defined {
                    state.defined = defined.clone();
                    send(TrackerUpdate::Functions(context.id, defined));
                }
                if let Ok(watchpoints) = &mut self.watchpoints {
                    state.watches.arm(watchpoints, target);
                }
            }
            Ok(None) => {}
            // While a library is being mapped, it can look wrong for a moment.
            Err(error) => {
                let reason = format!("{error:#}");
                if state.refusal.replace(reason.clone()).as_ref() == Some(&reason) {
                    if context.selection.is_on(GIL) {
                        let reason = "that Python cannot be read".into();
                        outcomes.insert((GIL, GIL_WAITS.into()), (State::Broken, reason));
                    }
                    outcomes.insert((STACKS, FRAMES.into()), (State::Broken, reason));
                }
            }
        }

        // An exiting process causes errors that are not worth reporting.
        outcomes.retain(|subject, outcome| {
            state.reported.get(subject) != Some(outcome) && target.code_size() > Some(0)
        });
        state.reported.extend(outcomes.clone());
        for ((collector, subject), outcome) in outcomes {
            send(TrackerUpdate::Status(status(context.id, collector, &subject, outcome)));
        }
    }

    /// Whether each function that can take the place of a range has a watchpoint.
    pub fn stand_in_for_ranges(&self, state: &PythonState) -> bool {
        let is_watched = |function: &Function| {
            let name = function.entry.to_string();
            let mut defined = state.defined.by_code.values();
            defined.any(|it| *it.name == name && it.is_watched && Some(it.role) == function.role)
        };
        self.functions.iter().filter(|function| function.replaces_range).all(is_watched)
    }

    /// Notes that the process has a new thread. Returns whether that needs an update.
    pub fn thread_started(&self, state: &mut PythonState) -> bool {
        let is_unwatched =
            self.watchpoints.as_ref().is_ok_and(|watchpoints| !watchpoints.are_inherited);
        state.watches.threads_changed |= is_unwatched;
        is_unwatched
    }

    /// Stops watching a freed code object, since another object may get its address.
    pub fn code_freed(&mut self, target: &Target, state: &mut PythonState, address: u64) {
        state.functions.forget(address);
        if let Ok(watchpoints) = &mut self.watchpoints {
            state.watches.release(watchpoints, target.pid, |it| it == address);
        }
    }

    /// Forgets a process that has exited, or runs another program.
    pub fn release(&mut self, target: &Target, state: &mut PythonState) {
        if let Ok(watchpoints) = &mut self.watchpoints {
            state.watches.release(watchpoints, target.pid, |_| true);
        }
        // The eBPF programs remove the entry themselves, but an insertion may have raced with that.
        if state.python.is_some() {
            self.interpreters.remove(target.pid);
        }
        *state = PythonState::default();
    }

    /// The interpreter, if it is running. A new one is entered in the eBPF programs' table.
    fn start(
        &mut self,
        target: &Target,
        memory: &Remote,
        state: &mut PythonState,
    ) -> Result<Option<Arc<Python>>> {
        if let Some(python) = state.python.as_ref().filter(|python| python.is_running(memory)) {
            return Ok(Some(python.clone()));
        }
        // An interpreter that has shut down leaves memory that will be used for other things.
        if let (Some(_), Ok(watchpoints)) = (&state.python, &mut self.watchpoints) {
            state.watches.release(watchpoints, target.pid, |_| true);
            state.functions = FunctionSearch::default();
        }
        let Some(runtime) = &state.runtime else { return Ok(None) };
        let Some(python) = runtime.python(memory)?.map(Arc::new) else { return Ok(None) };
        target.image().python = Some(python.clone());
        self.interpreters.insert(target.pid, python.interpreter())?;
        state.python = Some(python.clone());
        Ok(Some(python))
    }

    /// Hands out the watchpoints, and returns what the recorder is to time.
    fn watch(
        &mut self,
        target: &Target,
        python: &Python,
        state: &mut PythonState,
        context: &UpdateContext<'_>,
        outcomes: &mut Outcomes,
    ) -> Functions {
        let (functions, retry) = (&self.functions, context.is_rescan);
        let [with_gc, with_samples] = [GC, STACKS].map(|name| context.selection.is_on(name));
        // From 3.13 the flag is swapped atomically. On aarch64, a trap between an exclusive load
        // and its store would make that store fail for ever.
        let is_safe = !cfg!(target_arch = "aarch64") || python.minor < 13;
        // Probes come first: in a virtual machine, a watchpoint makes each context switch slower.
        let is_probed = matches!(context.gc_probes, Some((State::Attached, _)));
        let flag = python.collecting.filter(|_| with_gc && is_safe && !is_probed);
        let gc =
            flag.map(|flag| (flag, Watch { subject: Subject::COLLECTING, ..Watch::default() }));
        let settings: Vec<_> = gc.into_iter().chain(state.functions.watchable(functions)).collect();
        let attached = match &mut self.watchpoints {
            Ok(watchpoints) => state.watches.attach(watchpoints, target, &settings, retry),
            Err(reason) => {
                settings.iter().map(|&(address, _)| (address, Err(reason.clone()))).collect()
            }
        };

        let unusual = "this build of Python keeps its collector in an unusual place";
        let outcome = match (flag, python.collecting) {
            _ if !with_gc => None,
            (Some(flag), _) if attached[&flag].is_ok() => Some((State::Attached, String::new())),
            (_, None) => Some((State::Broken, unusual.into())),
            _ => context.gc_probes.clone(),
        };
        outcomes.extend(outcome.map(|it| ((GC, COLLECTIONS.into()), it)));
        state.functions.define(python, functions, &attached, with_samples, outcomes)
    }
}
