//! The five tables of one rank. `docs/cluster.md` describes their columns.

use std::{collections::HashSet, hash::BuildHasher as _, io, path::PathBuf};

use foldhash::quality::FixedState;
use systrace_analysis::sink::Place;
use systrace_recording::{Event, Kind, Role, Stack, Value, arg, ledger::COLUMNS};

use super::table::{
    Cell,
    Sort::{self, Flag, Integer, Real, Text},
    Table,
};
use crate::json_name;

pub const TABLES: [&str; 5] = ["steps", "spans", "allocations", "samples", "stacks"];

type Columns = [(&'static str, Sort)];

/// All but `stacks` begin with these.
const PLACE: &Columns =
    &[("host", Text), ("pid", Integer), ("tid", Integer), ("step", Integer), ("start_ns", Integer)];
/// The ledger's columns follow.
const STEPS: &Columns = &[("end_ns", Integer), ("step_ms", Real), ("totals", Text)];
const SPANS: &Columns = &[
    ("end_ns", Integer),
    ("role", Text),
    ("name", Text),
    ("ended", Text),
    ("estimated", Flag),
    ("stack_id", Integer),
    ("holder_stack_id", Integer),
    ("args", Text),
];
const ALLOCATIONS: &Columns = &[
    ("kind", Text),
    ("name", Text),
    ("address", Integer),
    ("size", Integer),
    ("space", Text),
    ("device", Integer),
    ("is_tensor", Flag),
    ("stack_id", Integer),
    ("args", Text),
];
const SAMPLES: &Columns =
    &[("state", Text), ("count", Integer), ("period_ns", Integer), ("stack_id", Integer)];
const STACKS: &Columns = &[
    ("stack_id", Integer),
    ("depth", Integer),
    ("function", Text),
    ("file", Text),
    ("line", Integer),
    ("lang", Text),
    ("module", Text),
    ("module_offset", Integer),
    ("is_own_line", Flag),
];

pub struct Tables {
    steps: Table,
    spans: Table,
    allocations: Table,
    samples: Table,
    stacks: Table,
}

/// The ids of the stacks that a rank's partition has, in any of its files.
pub type KnownStacks = HashSet<u64>;

impl Tables {
    pub fn create(path_of: impl Fn(&str) -> PathBuf) -> io::Result<Self> {
        let create = |name: &str, parts: &[&Columns], more: &[(String, Sort)]| {
            let path = path_of(name);
            let listed = parts.concat().into_iter().map(|(name, sort)| (name.to_owned(), sort));
            Table::create(&path, &Vec::from_iter(listed.chain(more.iter().cloned())))
        };
        let [steps, spans, allocations, samples, stacks] = TABLES;
        let ledger = COLUMNS.map(|column| (format!("{}_ms", json_name(column)), Real));
        Ok(Self {
            steps: create(steps, &[PLACE, STEPS], &ledger)?,
            spans: create(spans, &[PLACE, SPANS], &[])?,
            allocations: create(allocations, &[PLACE, ALLOCATIONS], &[])?,
            samples: create(samples, &[PLACE, SAMPLES], &[])?,
            stacks: create(stacks, &[STACKS], &[])?,
        })
    }

    pub fn add(
        &mut self,
        place: Place<'_>,
        event: &Event,
        known: &mut KnownStacks,
    ) -> io::Result<()> {
        let Place { node, process, step } = place;
        let tid = Some(event.tid).filter(|&tid| tid != 0);
        let start: [Cell<'_>; 5] = [
            (&*node.host).into(),
            process.pid.into(),
            tid.into(),
            step.into(),
            node.unix_ns(event.start_ns).into(),
        ];
        let start = start.into_iter();
        let (name, end_ns) =
            ((&*event.name).into(), event.end_ns().map(|it| node.unix_ns(it)).into());
        let stack = self.stack(event.stack.as_ref(), known)?;
        match &event.kind {
            &Kind::Span { role: Role::Step, end_ns: Some(until_ns), .. }
                if &*event.name == "step" =>
            {
                let share = |column| match event.arg(&format!("{}_ms", json_name(column))) {
                    Some(&Value::Real(ms)) => Some(ms).into(),
                    _ => node.measures(process, column).then_some(0.0).into(),
                };
                let totals = json(event, |value| !matches!(value, Value::Real(_)));
                let length_ms = (until_ns - event.start_ns) as f64 / 1e6;
                self.steps
                    .add(start.chain([end_ns, length_ms.into(), totals]).chain(COLUMNS.map(share)))
            }
            &Kind::Span { role, end, .. } => {
                let holder = match event.arg(arg::HOLDER_STACK) {
                    Some(Value::Stack(stack)) => Some(stack),
                    _ => None,
                };
                let holder = self.stack(holder, known)?;
                let (role, ended) = (json_name(role).into(), json_name(end).into());
                let rest =
                    [end_ns, role, name, ended, event.estimated.into(), stack, holder, args(event)];
                self.spans.add(start.chain(rest))
            }
            Kind::Alloc(memory) | Kind::Free(memory) => self.allocations.add(start.chain([
                if let Kind::Alloc(_) = event.kind { "alloc" } else { "free" }.into(),
                name,
                memory.address.into(),
                memory.size.into(),
                memory.space().name().into(),
                memory.device.into(),
                event.arg(arg::TENSOR).is_some().into(),
                stack,
                args(event),
            ])),
            &Kind::Instant { size: Some(size) } => self.allocations.add(start.chain([
                "failed".into(),
                name,
                Cell::Null,
                size.into(),
                event.text(arg::SPACE).map(|it| &**it).into(),
                event.number(arg::DEVICE).into(),
                false.into(),
                stack,
                args(event),
            ])),
            _ => event.as_sample().map_or(Ok(()), |it| {
                self.samples.add(start.chain([name, it.count.into(), it.period_ns.into(), stack]))
            }),
        }
    }

    pub fn close(self) -> io::Result<()> {
        let Self { steps, spans, allocations, samples, stacks } = self;
        [steps, spans, allocations, samples, stacks].into_iter().try_for_each(Table::close)
    }

    /// Writes a stack if it is new, and returns its id, which is the same on all ranks.
    fn stack(
        &mut self,
        stack: Option<&Stack>,
        known: &mut KnownStacks,
    ) -> io::Result<Cell<'static>> {
        let Some(stack) = stack else { return Ok(Cell::Null) };
        let id = FixedState::default().hash_one(stack) >> 1;
        if known.insert(id) {
            let own = stack.len() - systrace_recording::words::from_own_line(stack).len();
            for (depth, frame) in stack.iter().enumerate() {
                self.stacks.add([
                    id.into(),
                    (depth as u64).into(),
                    frame.function.as_deref().into(),
                    frame.file.as_deref().into(),
                    frame.line.into(),
                    json_name(frame.lang).into(),
                    frame.module.as_deref().into(),
                    frame.offset.into(),
                    (depth == own).into(),
                ])?;
            }
        }
        Ok(id.into())
    }
}

fn args(event: &Event) -> Cell<'static> {
    json(event, |value| !matches!(value, Value::Stack(_)))
}

/// Those of its arguments that are wanted, as a JSON object.
fn json(event: &Event, is_wanted: impl Fn(&Value) -> bool) -> Cell<'static> {
    let wanted = event.args.iter().filter(|(_, value)| is_wanted(value));
    let object = std::collections::BTreeMap::from_iter(wanted.map(|(key, value)| (key, value)));
    (!object.is_empty()).then(|| serde_json::to_string(&object).ok()).flatten().into()
}
