//! `timeline/`, and the stages by which the other files label their entries.

use std::{collections::BTreeMap, io, ops::Range};

use systrace_analysis::sink::{Place, ProcessKey, Sink, process_key};
use systrace_recording::{Event, History, Language, Role, arg};

use super::{
    Output, Owner, microseconds,
    schema::{Collection, Pytorch, Stage},
};

const GC: &str = "GC";
/// The functions of sysTrace's stock list that native probes time for less.
const NATIVE: [(Role, &str); 2] = [
    (Role::Data, "torch.utils.data.dataloader@_BaseDataLoaderIter@__next__"),
    (Role::Backward, "torch@autograd@backward"),
];
/// In the order of sysTrace's numbers, from 1.
const STAGES: [Role; 5] = [Role::Data, Role::Forward, Role::Backward, Role::DeviceWait, Role::Gc];

/// When one process was in each stage.
#[derive(Default)]
pub struct StageTimes {
    /// For each of [`STAGES`], in order: the spans of Python functions, and then the others.
    spans: [[Vec<Range<u64>>; 2]; STAGES.len()],
}

/// The stage times of all processes, which a first pass gathers.
#[derive(Default)]
pub struct AllStageTimes(BTreeMap<ProcessKey, StageTimes>);

impl Sink for AllStageTimes {
    fn event(&mut self, Place { node, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        if let (Some(stage), false) = (event.role().and_then(index_of), event.estimated) {
            let spans = &mut self.0.entry(process_key(node, process)).or_default().spans[stage];
            let end_ns = event.end_ns().unwrap_or(event.start_ns);
            spans[usize::from(!is_listed(event))].push(event.start_ns..end_ns);
        }
        Ok(())
    }
}

impl AllStageTimes {
    pub fn take(&mut self, key: ProcessKey) -> StageTimes {
        let mut stages = self.0.remove(&key).unwrap_or_default();
        stages.spans.iter_mut().flatten().for_each(|spans| spans.sort_by_key(|it| it.start));
        stages
    }
}

impl StageTimes {
    /// How many batches had been asked for by then, and the number of the innermost stage.
    pub fn at(&self, time_ns: u64) -> (u32, u32) {
        let around = |(number, &role)| {
            let last = self.begun(role, time_ns).last()?;
            last.contains(&time_ns).then_some((last.start, number))
        };
        let stage = (1..).zip(&STAGES).filter_map(around).max().map_or(0, |(_, number)| number);
        (self.begun(Role::Data, time_ns).len() as u32, stage)
    }

    pub fn counts_batches(&self) -> bool {
        !self.begun(Role::Data, u64::MAX).is_empty()
    }

    fn begun(&self, role: Role, time_ns: u64) -> &[Range<u64>] {
        let spans =
            index_of(role).map(|stage| &self.spans[stage][usize::from(self.is_native(role))]);
        spans.map_or(&[], |spans| &spans[..spans.partition_point(|it| it.start <= time_ns)])
    }

    fn is_native(&self, role: Role) -> bool {
        index_of(role).is_some_and(|stage| !self.spans[stage][1].is_empty())
    }
}

fn index_of(role: Role) -> Option<usize> {
    STAGES.iter().position(|&stage| stage == role)
}

/// Whether it is the call of a Python function.
fn is_listed(span: &Event) -> bool {
    span.number(arg::CALL).is_some() || span.estimated && span.name.contains('@')
}

pub fn write(owner: &Owner, node: &History, span: &Event, output: &mut Output) -> io::Result<()> {
    let Some((function, call)) = identify(&owner.stages, span) else { return Ok(()) };
    let Some((start_ns, end_ns)) = output.edges(node, span) else { return Ok(()) };
    let python =
        span.stack.iter().flat_map(|it| it.iter()).filter(|it| it.lang == Language::Python);
    let frames = python.map(|frame| {
        let [function, file] =
            [&frame.function, &frame.file].map(|it| it.as_deref().unwrap_or("(unknown)"));
        format!("{function}@{file}:{}", frame.line.unwrap_or(0))
    });
    let count = |name| span.number(name).map(|count| count as u32);
    let counts = count(arg::COLLECTED).zip(count(arg::UNCOLLECTABLE));
    let stage = Stage {
        call,
        function: function.into(),
        start_us: microseconds(start_ns),
        end_us: microseconds(end_ns),
        frames: frames.collect(),
        gc: counts.map(|(collected, uncollectable)| Collection { collected, uncollectable }),
    };
    output.write(owner, &Pytorch { stage, rank: owner.number, comm: owner.script.clone() })
}

/// Its line in a function list, and the number of its call.
fn identify<'a>(stages: &StageTimes, span: &'a Event) -> Option<(&'a str, u32)> {
    if is_listed(span) {
        let is_doubled =
            NATIVE.iter().any(|&(role, it)| *span.name == *it && stages.is_native(role));
        return (!is_doubled).then(|| (&*span.name, span.number(arg::CALL).unwrap_or(0) as u32));
    }
    let &(role, name) =
        NATIVE.iter().chain(&[(Role::Gc, GC)]).find(|it| span.role() == Some(it.0))?;
    Some((name, stages.begun(role, span.start_ns).len() as u32))
}
