//! One entry of the catalog: some functions, and what a call to one of them means.

use std::sync::Arc;

use serde::Deserialize;
use systrace_common::{
    probe::{Edge, Fetch, Report, Site},
    process::UNCOUNTED,
};
use systrace_timeline::{End, Role, Space};

use super::{Pattern, location::Location};
use crate::kernel::REGISTERS;

#[derive(Debug, Deserialize)]
#[serde(try_from = "Entry")]
pub struct Probe {
    pub symbols: Vec<Pattern>,
    pub action: Action,
    /// The kernel's instructions for the functions' entries.
    pub site: Site,
}

/// Where an action takes a handle, size or address, that is the entry's first value.
#[derive(Debug)]
pub enum Action {
    /// A span from the entry to the return.
    Call {
        role: Role,
        name: Arc<str>,
    },
    /// Begins a span that lasts until its handle is closed, on any thread. The handle is the
    /// entry's value, or else what the function outputs.
    Open {
        role: Role,
        name: Arc<str>,
    },
    Close {
        end: End,
    },
    /// Gives its name and its time to the span that the thread opens next.
    Label {
        name: Arc<str>,
    },
    /// Returns a status, and on success outputs an address.
    Alloc {
        space: Space,
        name: Arc<str>,
    },
    Free {
        space: Space,
        name: Arc<str>,
    },
    /// An exception has arrived in the caller.
    Catch,
    /// A garbage collection of Python's, from the entry to the return.
    Collect,
}

impl Probe {
    pub fn needs_returns(&self) -> bool {
        matches!(
            self.action,
            Action::Call { .. } | Action::Alloc { .. } | Action::Free { .. } | Action::Collect
        ) || self.site.output.wanted != 0
    }

    /// The kernel's instructions for one of the functions' exits.
    pub fn exit_site(&self, edge: Edge) -> Site {
        let report = match self.action {
            // An allocation is timed at its return, and its stack is taken then.
            Action::Alloc { .. } if edge == Edge::RETURN => Report::CALL_AND_STACK,
            Action::Collect => Report::COLLECTION,
            _ => Report::CALL,
        };
        Site { edge, report, counter: UNCOUNTED, ..self.site }
    }

    /// Whether a compiler's specialised copy of a function will do, as no argument is read.
    pub fn takes_clones(&self) -> bool {
        matches!(self.action, Action::Collect)
    }

    /// The stages that it can give, if `named` are those of named ranges.
    pub fn roles(&self, named: impl Iterator<Item = Role>) -> Vec<Role> {
        match self.action {
            Action::Open { .. } if self.site.text.wanted != 0 => named.collect(),
            Action::Call { role, .. } | Action::Open { role, .. } => vec![role],
            _ => Vec::new(),
        }
    }

    pub fn begins_a_record(&self) -> bool {
        !matches!(self.action, Action::Close { .. } | Action::Label { .. } | Action::Catch)
    }

    /// Whether its group still tells the truth without it.
    pub fn is_optional(&self) -> bool {
        matches!(self.action, Action::Label { .. })
    }
}

/// A probe as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    action: Verb,
    symbols: Vec<Pattern>,
    #[serde(default)]
    returns_object: bool,
    name: Option<Arc<str>>,
    role: Option<Role>,
    space: Option<Space>,
    end: Option<End>,
    text: Option<Location>,
    handle: Option<Location>,
    output: Option<Location>,
    size: Option<Location>,
    address: Option<Location>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verb {
    Call,
    Open,
    Close,
    Label,
    Alloc,
    Free,
    Catch,
    Collect,
}

impl TryFrom<Entry> for Probe {
    type Error = String;

    fn try_from(mut entry: Entry) -> Result<Self, String> {
        // Takes a field, so that whatever is left at the end is one too many.
        macro_rules! need {
            ($field:ident) => {
                entry.$field.take().ok_or(concat!(
                    "this action needs `",
                    stringify!($field),
                    "`"
                ))?
            };
        }
        let (mut value, mut text, mut output) = (None, None, None);
        let action = match entry.action {
            Verb::Call => Action::Call { role: need!(role), name: need!(name) },
            Verb::Open => {
                (text, output) = (entry.text.take(), entry.output.take());
                value = if output.is_none() { Some(need!(handle)) } else { None };
                let name = if text.is_none() { need!(name) } else { "(unreadable name)".into() };
                Action::Open { role: need!(role), name }
            }
            Verb::Close => {
                value = Some(need!(handle));
                let end = entry.end.take_if(|end| matches!(end, End::Returned | End::Unwound));
                Action::Close { end: end.unwrap_or(End::Returned) }
            }
            Verb::Label => Action::Label { name: need!(name) },
            Verb::Alloc => {
                (value, output) = (Some(need!(size)), Some(need!(output)));
                Action::Alloc { space: need!(space), name: need!(name) }
            }
            Verb::Free => {
                value = Some(need!(address));
                Action::Free { space: need!(space), name: need!(name) }
            }
            Verb::Catch => Action::Catch,
            Verb::Collect => Action::Collect,
        };

        macro_rules! refuse {
            ($($field:ident),*) => {$(
                if entry.$field.is_some() {
                    return Err(concat!("this action takes no `", stringify!($field), "` like that").into());
                }
            )*};
        }
        refuse!(name, role, space, end, text, handle, output, size, address);
        if entry.symbols.is_empty() {
            return Err("`symbols` needs at least one name".into());
        }

        let compile = |location: Option<Location>| {
            location.map_or(Ok(Fetch::default()), |location| {
                location.compile(REGISTERS, entry.returns_object)
            })
        };
        let mut site = Site { text: compile(text)?, output: compile(output)?, ..Site::default() };
        site.values[0] = compile(value)?;
        site.report = match action {
            Action::Free { .. } => Report::CALL_AND_STACK,
            Action::Collect => Report::COLLECTION,
            _ => Report::CALL,
        };
        Ok(Self { symbols: entry.symbols, action, site })
    }
}
