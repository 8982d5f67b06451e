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
use systrace_common::watch::{Subject, Watch};
use systrace_recording::{Role, proto::collector_status::State};

use self::{functions::Listed, watches::Watches};
use super::CACHE_SIZE;
use crate::{
    binary::{Libraries, LibraryId},
    catalog::Function,
    collectors::{GC, GIL, STACKS},
    kernel::{Interpreters, Watchpoints},
    messages::{Functions, Selection, TrackerUpdate, status},
    python::{Build, Python, Runtime},
    remote::Remote,
    target::{Mapping, Target},
};

const FRAMES: &str = "Python's frames, functions and garbage collections";
const GIL_WAITS: &str = "Python's waits for its GIL";
/// As in the catalog's group, whose status stands in for this one.
const COLLECTIONS: &str = "garbage collections";

/// A state and its reason, by collector and subject.
type Outcomes = BTreeMap<(&'static str, String), (State, String)>;

/// What a look at one process should take into account.
pub struct Occasion<'a> {
    pub id: u32,
    pub is_worker: bool,
    /// Look again at what is known already.
    pub is_full: bool,
    /// The stages that native probes give.
    pub native_roles: &'a BTreeSet<Role>,
    pub selection: &'a Selection,
}

/// The Python of one process.
#[derive(Default)]
pub struct Watched {
    runtime: Option<Runtime>,
    python: Option<Arc<Python>>,
    /// Why it could not be read at the last look.
    refusal: Option<String>,
    listed: Listed,
    watches: Watches,
    defined: Functions,
    /// Its collector cannot be watched, so probes are to stand in.
    probes_gc: bool,
    /// What was last reported.
    reported: Outcomes,
}

pub struct Pythons {
    interpreters: Interpreters,
    /// Or why there are none.
    watchpoints: Result<Watchpoints, String>,
    /// The first have the first right to a watchpoint.
    functions: Vec<Function>,
    libraries: Arc<Libraries>,
    builds: LruCache<LibraryId, Option<Arc<Build>>>,
}

impl Watched {
    pub fn forked(&self) -> Self {
        Self { listed: self.listed.forked(), ..Self::default() }
    }

    /// An address in its code, and whether its collector needs probes.
    pub fn to_probe(&self) -> Option<(u64, bool)> {
        Some((self.runtime.as_ref()?.code_address()?, self.probes_gc))
    }

    pub fn python(&self) -> Option<&Python> {
        self.python.as_deref()
    }
}

impl Pythons {
    pub fn new(
        interpreters: Interpreters,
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
    pub fn locate(&mut self, target: &Target, code: &[Mapping], watched: &mut Watched) {
        if watched.runtime.is_some() {
            return;
        }
        let is_program = target.is_program();
        let may_hold_python =
            |it: &&Mapping| is_program(it) || it.file_name().starts_with("libpython");
        watched.runtime = code.iter().filter(may_hold_python).find_map(|mapping| {
            let library = target.library(mapping, &self.libraries).ok()?;
            let build = self.builds.get_or_insert(library.id, || Build::of(&library).map(Arc::new));
            Some(Runtime { build: build.clone()?, load_bias: mapping.bias(&library)? })
        });
    }

    /// Catches up with the process, and passes on the news.
    pub fn update(
        &mut self,
        target: &Target,
        watched: &mut Watched,
        occasion: &Occasion<'_>,
        mut send: impl FnMut(TrackerUpdate),
    ) {
        let memory = target.memory();
        let mut outcomes = Outcomes::new();
        match self.start(target, &memory, watched) {
            Ok(Some(python)) => {
                outcomes.insert((STACKS, FRAMES.into()), (State::Attached, String::new()));
                if python.gil.is_none() && !python.is_free_threaded && occasion.selection.is_on(GIL)
                {
                    let reason = "this build of Python keeps its GIL in an unusual place".into();
                    outcomes.insert((GIL, GIL_WAITS.into()), (State::Broken, reason));
                }
                watched.listed.look(&python, &memory, &self.functions, occasion);
                let defined = self.watch(target, &python, watched, occasion, &mut outcomes);
                // The recorder must know a function before its first event.
                if defined != watched.defined {
                    watched.defined = defined.clone();
                    send(TrackerUpdate::Functions(occasion.id, defined));
                }
                if let Ok(watchpoints) = &mut self.watchpoints {
                    watched.watches.arm(watchpoints, target);
                }
            }
            Ok(None) => {}
            // While a library is being mapped, it can look wrong for a moment.
            Err(error) => {
                let reason = format!("{error:#}");
                if watched.refusal.replace(reason.clone()).as_ref() == Some(&reason) {
                    if occasion.selection.is_on(GIL) {
                        let reason = "that Python cannot be read".into();
                        outcomes.insert((GIL, GIL_WAITS.into()), (State::Broken, reason));
                    }
                    outcomes.insert((STACKS, FRAMES.into()), (State::Broken, reason));
                }
            }
        }

        // A process that is on its way out fails in all sorts of ways that are not news.
        outcomes.retain(|subject, outcome| {
            watched.reported.get(subject) != Some(outcome) && target.code_size() > Some(0)
        });
        watched.reported.extend(outcomes.clone());
        for ((collector, subject), outcome) in outcomes {
            send(TrackerUpdate::Status(status(occasion.id, collector, &subject, outcome)));
        }
    }

    /// Notes that the process has a new thread. Returns whether that needs a look.
    pub fn thread_started(&self, watched: &mut Watched) -> bool {
        let is_unwatched =
            self.watchpoints.as_ref().is_ok_and(|watchpoints| !watchpoints.are_inherited);
        watched.watches.threads_changed |= is_unwatched;
        is_unwatched
    }

    /// The address is about to be another object's, perhaps that of the function's next code.
    pub fn code_freed(&mut self, target: &Target, watched: &mut Watched, address: u64) {
        watched.listed.forget(address);
        if let Ok(watchpoints) = &mut self.watchpoints {
            watched.watches.release(watchpoints, target.pid, |it| it == address);
        }
    }

    /// Lets go of a process that has exited, or runs another program.
    pub fn release(&mut self, target: &Target, watched: &mut Watched) {
        if let Ok(watchpoints) = &mut self.watchpoints {
            watched.watches.release(watchpoints, target.pid, |_| true);
        }
        // The kernel side has, unless this raced with it.
        if watched.python.is_some() {
            self.interpreters.remove(target.pid);
        }
        *watched = Watched::default();
    }

    /// The interpreter, if it is running. The programs are told of it once.
    fn start(
        &mut self,
        target: &Target,
        memory: &Remote,
        watched: &mut Watched,
    ) -> Result<Option<Arc<Python>>> {
        if let Some(python) = watched.python.as_ref().filter(|python| python.is_running(memory)) {
            return Ok(Some(python.clone()));
        }
        // One that has shut down leaves memory that will be used for other things.
        if let (Some(_), Ok(watchpoints)) = (&watched.python, &mut self.watchpoints) {
            watched.watches.release(watchpoints, target.pid, |_| true);
            watched.listed = Listed::default();
        }
        let Some(runtime) = &watched.runtime else { return Ok(None) };
        let Some(python) = runtime.python(memory)?.map(Arc::new) else { return Ok(None) };
        target.image().python = Some(python.clone());
        self.interpreters.insert(target.pid, python.interpreter())?;
        watched.python = Some(python.clone());
        Ok(Some(python))
    }

    /// Hands out the watchpoints, and returns what the recorder is to time.
    fn watch(
        &mut self,
        target: &Target,
        python: &Python,
        watched: &mut Watched,
        occasion: &Occasion<'_>,
        outcomes: &mut Outcomes,
    ) -> Functions {
        let (functions, retry) = (&self.functions, occasion.is_full);
        let [with_gc, with_samples] = [GC, STACKS].map(|name| occasion.selection.is_on(name));
        // From 3.13 the flag is swapped atomically. On aarch64, a trap between an exclusive load
        // and its store would make that store fail for ever.
        let is_safe = !cfg!(target_arch = "aarch64") || python.minor < 13;
        let flag = python.collecting.filter(|_| with_gc && is_safe && !watched.probes_gc);
        let gc =
            flag.map(|flag| (flag, Watch { subject: Subject::COLLECTING, ..Watch::default() }));
        let settings: Vec<_> = gc.into_iter().chain(watched.listed.watchable(functions)).collect();
        let attached = match &mut self.watchpoints {
            Ok(watchpoints) => watched.watches.attach(watchpoints, target, &settings, retry),
            Err(reason) => {
                settings.iter().map(|&(address, _)| (address, Err(reason.clone()))).collect()
            }
        };

        let mut report = |state, reason: &str| {
            drop(outcomes.insert((GC, COLLECTIONS.into()), (state, reason.into())))
        };
        let unusual = "this build of Python keeps its collector in an unusual place";
        match (flag, python.collecting) {
            _ if !with_gc => {}
            (Some(flag), _) if attached[&flag].is_ok() => report(State::Attached, ""),
            (_, None) => report(State::Broken, unusual),
            _ => watched.probes_gc = true,
        }
        watched.listed.define(python, functions, &attached, with_samples, outcomes)
    }
}
