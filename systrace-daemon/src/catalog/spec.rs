//! A probe as a catalog file gives it, and the checks that make a [`Probe`] of it.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use systrace_common::probe::{Fetch, REGISTERS, Report, Site};
use systrace_recording::{End, Role};

use super::{
    Field, Pattern,
    field::{Fields, Tables},
    location::Location,
    probe::{Action, Alloc, Collective, Connect, Free, KernelName, Place, Probe, SPACES, Source},
};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProbeSpec {
    action: ActionName,
    #[serde(default)]
    symbols: Vec<Pattern>,
    #[serde(default)]
    methods: Vec<String>,
    usdt: Option<String>,
    architecture: Option<Architecture>,
    #[serde(default)]
    returns_object: bool,
    #[serde(default)]
    optional: bool,
    name: Option<Arc<str>>,
    role: Option<Role>,
    end: Option<End>,
    text: Option<Location>,
    #[serde(default)]
    args: BTreeMap<Arc<str>, String>,
    waits: Option<bool>,
    opaque: Option<bool>,
    tensor: Option<bool>,
    output: Option<String>,
    handle: Option<String>,
    address: Option<String>,
    size: Option<String>,
    space: Option<String>,
    device: Option<String>,
    pool: Option<String>,
    kernel: Option<String>,
    same_as: Option<String>,
    communicator: Option<String>,
    count: Option<String>,
    dtype: Option<String>,
    peer: Option<String>,
    id: Option<String>,
    parent: Option<String>,
    color: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ActionName {
    Call,
    Copy,
    Launch,
    Enqueue,
    Dequeue,
    Collective,
    Connect,
    Disconnect,
    Open,
    Close,
    Push,
    Pop,
    Mark,
    Label,
    Alloc,
    Free,
    Retain,
    Map,
    Unmap,
    UseDevice,
    NameKernel,
    Acquire,
    Release,
    Catch,
    Exception,
    Demangle,
    Collect,
    Activity,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Architecture {
    X86_64,
    Aarch64,
}

const HOST_ARCHITECTURE: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

impl ProbeSpec {
    /// `None` if it is for another architecture.
    pub fn compile(mut self, tables: &Tables) -> Result<Option<Probe>, String> {
        if self.architecture.is_some_and(|architecture| architecture != HOST_ARCHITECTURE) {
            return Ok(None);
        }
        let mut fields = Fields::new(tables);
        let (action, output) = self.take_action(&mut fields)?;
        let text = self.text.take_if(|_| takes_text(&action));
        macro_rules! refuse {
            ($($key:ident),*) => {$(
                if self.$key.is_some() {
                    return Err(concat!("this action takes no `", stringify!($key), "` like that").into());
                }
            )*};
        }
        refuse!(role, end, text, waits, opaque, tensor, output, handle, address, size, space);
        refuse!(device, pool, kernel, same_as, communicator, count, dtype, peer, id, parent, color);

        let arg = |(name, text): (Arc<str>, String)| Ok((name, fields.parse(&text)?));
        let args = self.args.into_iter().map(arg).collect::<Result<_, String>>()?;
        let compile = |location: Option<&Location>| {
            location.map_or(Ok(Fetch::default()), |at| at.compile(REGISTERS, self.returns_object))
        };
        let mut site = Site {
            report: report(&action),
            text: compile(text.as_ref())?,
            output: compile(output.as_ref())?,
            ..Site::default()
        };
        for (fetch, location) in site.values.iter_mut().zip(&fields.locations) {
            *fetch = compile(Some(location))?;
        }
        let is_plain = fields.locations.iter().all(|location| location.argument().is_some());
        let place = match (self.usdt, self.symbols.is_empty()) {
            (None, true)
                if !self.methods.is_empty() && matches!(action, Action::Exception { .. }) =>
            {
                Place::Methods(self.methods)
            }
            _ if !self.methods.is_empty() => {
                return Err("`methods` serves exception, in place of `symbols`".into());
            }
            (None, false) => Place::Functions(self.symbols),
            (None, true) => return Err("`symbols` needs at least one name".into()),
            (Some(_), false) => return Err("give `symbols` or `usdt`, not both".into()),
            (Some(name), true) if is_an_instant(&action) && is_plain && text.is_none() => {
                Place::Marker(name)
            }
            (Some(_), true) => {
                let message =
                    "`usdt` serves mark, alloc, free and activity, with locations like arg1";
                return Err(message.into());
            }
        };
        let (name, locations, may_fail) = (self.name, fields.locations, self.optional);
        Ok(Some(Probe { name, args, site, locations, may_fail, ..Probe::new(place, action) }))
    }

    /// Takes the keys that it uses, so that any that are left can be refused. Also returns where
    /// the call's output pointer is.
    fn take_action(
        &mut self,
        fields: &mut Fields<'_>,
    ) -> Result<(Action, Option<Location>), String> {
        let mut output = None;
        macro_rules! need {
            ($key:ident) => {
                self.$key.take().ok_or(concat!("this action needs `", stringify!($key), "`"))?
            };
        }
        macro_rules! field {
            ($key:ident) => {
                fields.parse(&need!($key))?
            };
            ($key:ident?) => {
                self.$key.take().map(|text| fields.parse(&text)).transpose()?
            };
        }
        macro_rules! output_or {
            ($key:ident) => {
                match self.output.take() {
                    None => Source::Entry(field!($key)),
                    Some(text) if text.trim() == "return" => Source::Returned,
                    Some(text) => {
                        output = Some(text.try_into()?);
                        Source::Output
                    }
                }
            };
        }
        let is_set = |flag: &mut Option<bool>| flag.take().unwrap_or(false);
        let action = match self.action {
            ActionName::Call => Action::Call { role: need!(role) },
            ActionName::Copy => Action::Copy {
                role: self.role.take().unwrap_or(Role::Api),
                waits: is_set(&mut self.waits),
            },
            ActionName::Launch => {
                Action::Launch { kernel: field!(kernel?), caller: fields.caller()? }
            }
            ActionName::Enqueue => Action::Enqueue,
            ActionName::Dequeue => Action::Dequeue,
            ActionName::Collective => Action::Collective(Collective {
                communicator: field!(communicator),
                count: field!(count?),
                dtype: field!(dtype?),
                peer: field!(peer?),
            }),
            ActionName::Connect => {
                output = Some(need!(output).try_into()?);
                let (id, parent, color) = (field!(id?), field!(parent?), field!(color?));
                Action::Connect(Connect { id, parent, color })
            }
            ActionName::Disconnect => Action::Disconnect { communicator: field!(communicator) },
            ActionName::Open => Action::Open { role: need!(role), handle: output_or!(handle) },
            ActionName::Close => {
                let end = self.end.take_if(|end| matches!(end, End::Returned | End::Unwound));
                Action::Close { handle: field!(handle), end: end.unwrap_or(End::Returned) }
            }
            ActionName::Push => Action::Push,
            ActionName::Pop => Action::Pop,
            ActionName::Mark => Action::Mark,
            ActionName::Label => Action::Label,
            ActionName::Alloc => Action::Alloc(Alloc {
                size: field!(size),
                address: output_or!(address),
                space: space_field(&need!(space), fields)?,
                device: field!(device?),
                pool: field!(pool?),
                is_opaque: is_set(&mut self.opaque),
                is_tensor: is_set(&mut self.tensor),
            }),
            ActionName::Free => {
                let name = need!(space);
                let space = SPACES.iter().find(|(known, _)| *known == name);
                Action::Free(Free {
                    address: field!(address),
                    space: space.and_then(|(_, space)| *space).ok_or_else(|| no_space(&name))?,
                    is_tensor: is_set(&mut self.tensor),
                })
            }
            ActionName::Retain => Action::Retain { handle: output_or!(handle) },
            ActionName::Map => Action::Map { handle: field!(handle), address: field!(address) },
            ActionName::Unmap => Action::Unmap { address: field!(address), size: field!(size) },
            ActionName::UseDevice => Action::UseDevice { device: field!(device) },
            ActionName::NameKernel => Action::NameKernel {
                handle: output_or!(handle),
                name: match (self.text.is_some(), self.address.is_some()) {
                    (true, _) => KernelName::Text,
                    (false, true) => KernelName::At(field!(address)),
                    (false, false) => KernelName::SameAs(field!(same_as)),
                },
            },
            ActionName::Acquire => Action::Acquire,
            ActionName::Release => Action::Release,
            ActionName::Catch => Action::Catch,
            ActionName::Exception => Action::Exception { is_given: field!(address?).is_some() },
            ActionName::Demangle => Action::Demangle,
            ActionName::Collect => Action::Collect,
            ActionName::Activity => {
                // The eBPF program expects them in this order.
                let _ = (field!(address), field!(count));
                Action::Activity
            }
        };
        Ok((action, output))
    }
}

fn space_field(text: &str, fields: &mut Fields<'_>) -> Result<Field, String> {
    let field =
        if text.contains(" as ") { fields.parse(text)? } else { Field::Constant(text.into()) };
    let is_unknown = |name: &&str| SPACES.iter().all(|(known, _)| known != name);
    let unknown = field.names().into_iter().find(is_unknown).map(no_space);
    unknown.map_or(Ok(field), Err)
}

fn no_space(name: &str) -> String {
    format!("`{name}` is not a space: write device, pinned or host")
}

fn is_an_instant(action: &Action) -> bool {
    matches!(action, Action::Mark | Action::Activity | Action::Free(_))
        || matches!(action, Action::Alloc(Alloc { address: Source::Entry(_), .. }))
}

fn takes_text(action: &Action) -> bool {
    matches!(
        action,
        Action::Open { .. }
            | Action::Push
            | Action::Mark
            | Action::Launch { kernel: None, .. }
            | Action::Enqueue
            | Action::Demangle
            | Action::Connect(_)
            | Action::NameKernel { .. }
    )
}

fn report(action: &Action) -> Report {
    match action {
        Action::Alloc(Alloc { is_tensor: true, .. })
        | Action::Free(Free { is_tensor: true, .. })
        | Action::Unmap { .. } => Report::CALL_AND_STACK,
        Action::Alloc(_) | Action::Free(_) => Report::LAYER,
        Action::Call { role: Role::DeviceWait }
        | Action::Copy { role: Role::DeviceWait, .. }
        | Action::Copy { waits: true, .. }
        | Action::Open { role: Role::Collective, .. }
        | Action::Collective(_) => Report::CALL_AND_LINES,
        Action::Exception { .. } => Report::EXCEPTION,
        Action::Collect => Report::COLLECTION,
        Action::Activity => Report::ACTIVITY,
        _ => Report::CALL,
    }
}
