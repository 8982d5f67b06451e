//! One entry of the catalog: some functions, and what a call to one of them means.

use std::sync::Arc;

use systrace_common::{
    event::Call,
    probe::{Edge, Report, Site},
    process::UNCOUNTED,
};
use systrace_recording::{End, Role, Space, Value};

use super::{Field, Pattern, location::Location};

/// What a field that gives a [`Space`] can say. `none` holds no memory.
pub const SPACES: [(&str, Option<Space>); 4] = [
    ("device", Some(Space::Device)),
    ("pinned", Some(Space::Pinned)),
    ("host", Some(Space::Host)),
    ("none", None),
];

#[derive(Clone, Debug)]
pub struct Probe {
    pub place: Place,
    pub action: Action,
    /// Without one, records are named after the function.
    pub name: Option<Arc<str>>,
    pub args: Vec<(Arc<str>, Field)>,
    /// The kernel's instructions for the functions' entries.
    pub site: Site,
    /// Where each of the site's values is read from.
    pub locations: Vec<Location>,
    /// Its group's [`Runtime`], with the group's index.
    pub runtime: Option<(usize, Runtime)>,
    /// Its group does without those of its functions that cannot be probed.
    pub may_fail: bool,
    /// The site to use for a function whose returns cannot be found, if its entry alone is of use.
    pub entry_only_site: Option<Site>,
    /// This is the copy of a probe that such a site refers to.
    pub is_entry_only: bool,
}

#[derive(Clone, Debug)]
pub enum Place {
    Functions(Vec<Pattern>),
    /// The functions of a vendor that the user's pattern matches.
    Selected {
        pattern: Pattern,
        among: Vec<Pattern>,
        except: Vec<Pattern>,
    },
    /// The functions that CPython's tables of methods and attributes have under these names.
    Methods(Vec<String>),
    /// A USDT probe, as `provider:name`.
    Marker(String),
}

/// How the plain C functions of a vendor's library behave.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runtime {
    /// Statuses besides 0 that are no failure.
    pub also_success: Vec<i32>,
    /// The pointers that its exports jump through can change, so they are read at every poll.
    pub moves_its_targets: bool,
    /// A function may jump back to its own entry, as a spin lock does, which is not a new call.
    pub never_diverted: bool,
    /// The other libraries into which jumps are followed. Any may hold a function that is hot.
    pub jumps_into: Vec<Pattern>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// A span from the entry to the return.
    Call {
        role: Role,
    },
    /// A span for a copy. One that `waits` is also a wait for the device.
    Copy {
        role: Role,
        waits: bool,
    },
    /// A span with the name of the kernel that has this handle.
    Launch {
        kernel: Option<Field>,
        caller: Field,
    },
    /// A span for a call that hands an operator to the thread that launches.
    Enqueue,
    /// A span for the call in which the launching thread runs an operator.
    Dequeue,
    Collective(Collective),
    /// Outputs a communicator.
    Connect(Connect),
    Disconnect {
        communicator: Field,
    },
    /// Begins a span that lasts until its handle is closed, on any thread.
    Open {
        role: Role,
        handle: Source,
    },
    Close {
        handle: Field,
        end: End,
    },
    /// Begins a range that lasts until the thread's next unmatched [`Self::Pop`].
    Push,
    Pop,
    /// An instant.
    Mark,
    /// Gives its name and its time to the span that the thread opens next.
    Label,
    Alloc(Alloc),
    Free(Free),
    /// Adds a reference to an allocation, which the next free only drops.
    Retain {
        handle: Source,
    },
    /// Adds a reference to an allocation for as long as it is mapped at an address.
    Map {
        handle: Field,
        address: Field,
    },
    /// Drops the references of the mappings in a range of addresses.
    Unmap {
        address: Field,
        size: Field,
    },
    /// Sets the thread's current device.
    UseDevice {
        device: Field,
    },
    /// Gives the name of the kernel that has a handle.
    NameKernel {
        handle: Source,
        name: KernelName,
    },
    /// From its return, the thread holds an exclusive lock, such as the GIL.
    Acquire,
    /// From its entry, the thread no longer holds that lock.
    Release,
    /// An exception has arrived in the caller.
    Catch,
    /// Python prints an exception, or exits. Without `is_given` it is the one that is being handled.
    Exception {
        is_given: bool,
    },
    /// The call's text is the mangled name of a C++ type, and perhaps that of an uncaught exception.
    Demangle,
    /// A garbage collection of Python's, from the entry to the return.
    Collect,
    /// The bridge passes a batch of records.
    Activity,
}

/// Where a call has the address or handle that it is about.
#[derive(Clone, Debug)]
pub enum Source {
    Entry(Field),
    /// Behind its output pointer, at the return.
    Output,
    /// It is the return value, in place of a status.
    Returned,
}

#[derive(Clone, Debug)]
pub struct Alloc {
    pub address: Source,
    pub size: Field,
    pub space: Field,
    pub device: Option<Field>,
    /// Stands for a space and a device, which only the calling layer knows.
    pub pool: Option<Field>,
    /// It gives a handle, which another layer knows by another number.
    pub is_opaque: bool,
    pub is_tensor: bool,
}

#[derive(Clone, Debug)]
pub struct Free {
    pub address: Field,
    /// The space to assume for memory whose allocation was not seen.
    pub space: Space,
    pub is_tensor: bool,
}

#[derive(Clone, Debug)]
pub struct Collective {
    pub communicator: Field,
    pub count: Option<Field>,
    pub dtype: Option<Field>,
    /// Only for sends and receives.
    pub peer: Option<Field>,
}

/// With the call's text, these are what all members of a communicator pass alike.
#[derive(Clone, Debug)]
pub struct Connect {
    pub id: Option<Field>,
    pub parent: Option<Field>,
    /// All members of the parent call, and those with the same color get the same communicator.
    pub color: Option<Field>,
}

#[derive(Clone, Debug)]
pub enum KernelName {
    /// The call's text.
    Text,
    /// A string that lasts, so that it can be read once the kernel is launched.
    At(Field),
    /// The name of another handle.
    SameAs(Field),
}

impl Source {
    pub fn read(&self, entry: &Call, returned: Option<&Call>) -> Option<u64> {
        match self {
            Self::Entry(field) => field.number(entry),
            Self::Output => returned?.value(Call::OUTPUT),
            Self::Returned => returned?.value(Call::RETURNED),
        }
    }
}

impl Alloc {
    /// `None` if it takes no memory. What the catalog has no name for is taken as the device's.
    pub fn space(&self, entry: &Call) -> Option<Space> {
        let name = self.space.name(entry).map(|name| &**name);
        SPACES.iter().find(|(known, _)| Some(*known) == name).unwrap_or(&SPACES[0]).1
    }
}

impl Probe {
    pub(super) fn new(place: Place, action: Action) -> Self {
        let (name, args, site, locations, runtime) = Default::default();
        let (may_fail, entry_only_site, is_entry_only) = Default::default();
        Self {
            place,
            action,
            name,
            args,
            site,
            locations,
            runtime,
            may_fail,
            entry_only_site,
            is_entry_only,
        }
    }

    pub fn is_for(&self, function: &[u8]) -> bool {
        match &self.place {
            Place::Functions(patterns) => Pattern::any(patterns, function),
            Place::Selected { pattern, among, except } => {
                pattern.matches(function)
                    && Pattern::any(among, function)
                    && !Pattern::any(except, function)
            }
            Place::Methods(_) | Place::Marker(_) => false,
        }
    }

    pub fn needs_returns(&self) -> bool {
        match &self.action {
            _ if self.is_entry_only => false,
            Action::Open { handle, .. } => !matches!(handle, Source::Entry(_)),
            Action::Close { .. }
            | Action::Push
            | Action::Pop
            | Action::Mark
            | Action::Label
            | Action::Release
            | Action::Exception { .. }
            | Action::Demangle
            | Action::Catch => false,
            // Freeing a tensor cannot fail, and happens hundreds of times a step.
            Action::Free(free) if free.is_tensor => false,
            _ => !matches!(self.place, Place::Marker(_)),
        }
    }

    /// Whether a call is better recorded without its duration and status than left out. A missing
    /// free would look like a leak, and a missing collective would shift the later ones' numbers.
    pub fn is_useful_without_returns(&self) -> bool {
        matches!(
            self.action,
            Action::Free(_)
                | Action::Collective(_)
                | Action::UseDevice { .. }
                | Action::Disconnect { .. }
        )
    }

    /// The kernel's instructions for one of the functions' exits. Returns pair with entries by
    /// the stack pointer alone, so functions that end in the same code can share them.
    pub fn exit_site(&self, edge: Edge) -> Site {
        let is_collection = self.site.report == Report::COLLECTION;
        let report = if is_collection { Report::COLLECTION } else { Report::CALL };
        Site { edge, report, counter: UNCOUNTED, ..Site::default() }
    }

    /// The status of a call that has failed.
    pub fn failure(&self, returned: &Call) -> Option<i32> {
        if let Action::Alloc(Alloc { address: Source::Returned, .. })
        | Action::NameKernel { name: KernelName::At(_), .. } = self.action
        {
            return None;
        }
        // It is a C int, so the register's upper half is noise.
        let status = returned.value(Call::RETURNED)? as i32;
        let is_fine = |(_, runtime): &(_, Runtime)| runtime.also_success.contains(&status);
        (status != 0 && !self.runtime.as_ref().is_some_and(is_fine)).then_some(status)
    }

    pub fn read_args(&self, entry: &Call) -> Vec<(Arc<str>, Value)> {
        let read = |(name, field): &(Arc<str>, Field)| Some((name.clone(), field.value(entry)?));
        self.args.iter().filter_map(read).collect()
    }

    pub fn is_named_by_text(&self) -> bool {
        self.site.text.wanted != 0
            && matches!(
                self.action,
                Action::Open { .. } | Action::Push | Action::Mark | Action::Enqueue
            )
    }

    /// Whether it queues or runs an operator. Only the entry matters, so a tail call can end it.
    pub fn is_a_task(&self) -> bool {
        matches!(self.action, Action::Enqueue | Action::Dequeue)
    }

    pub fn takes_stack(&self) -> bool {
        self.site.report != Report::CALL
    }

    /// Whether a compiler's specialised copy of a function will do, as no argument is read.
    pub fn takes_clones(&self) -> bool {
        matches!(self.action, Action::Collect | Action::Acquire | Action::Release)
    }

    /// The role of its span, unless the span's name gives another.
    pub fn role(&self) -> Role {
        match self.action {
            Action::Call { role } | Action::Copy { role, .. } | Action::Open { role, .. } => role,
            Action::Push => Role::Range,
            Action::Collective(_) => Role::Collective,
            _ => Role::Api,
        }
    }

    /// The stages that it is sure to give, if `named` are those of a framework's named ranges.
    pub fn roles(&self, named: impl Iterator<Item = Role>) -> Vec<Role> {
        match self.action {
            Action::Open { .. } if self.is_named_by_text() && self.runtime.is_none() => {
                named.collect()
            }
            _ => vec![self.role()],
        }
    }

    pub fn begins_a_record(&self) -> bool {
        !matches!(
            self.action,
            Action::Close { .. }
                | Action::Pop
                | Action::Label
                | Action::Release
                | Action::Catch
                | Action::Demangle
                | Action::Connect(_)
                | Action::Disconnect { .. }
                | Action::Retain { .. }
                | Action::Map { .. }
                | Action::UseDevice { .. }
                | Action::NameKernel { .. }
        )
    }

    /// Whether its group is still correct without it. A vendor's functions come and go with
    /// its versions.
    pub fn is_optional(&self) -> bool {
        matches!(self.action, Action::Label) || self.runtime.is_some() || self.may_fail
    }
}
