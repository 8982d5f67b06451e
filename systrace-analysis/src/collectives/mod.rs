//! Comparing what the ranks have asked of each other, to find the first place where they differ.
//!
//! [`steps`] lines the calls up by the steps that they are in, which works after a late attach and
//! has their lines. [`numbered`] goes by each communicator's own numbers, which needs no step.

pub mod numbered;
pub mod steps;

use std::{hash::Hash, ops::Range, sync::Arc};

use itertools::Itertools as _;
use systrace_recording::{Stack, proto::Process, words};

use self::{numbered::Numbered, steps::Sequences};
use crate::{
    FailureKind, evidence::EvidenceSet, explanation::Explanation, job_view::JobView, lines::line,
};

/// The first words of the operations in which each rank may pass another amount.
const UNEVEN: [&str; 5] = ["all_to_all", "alltoall", "gather", "scatter", "sparse"];
const LISTED_SIDES: usize = 4;

/// The ranks that have brought a job to a stop, and how.
pub struct Blame {
    /// Indexes into the job's ranks. Empty if nothing shows which side is wrong.
    pub culprits: Vec<usize>,
    pub explanation: Explanation,
    /// Members of one communicator have made calls that cannot match, so waiting longer is no use.
    pub is_certain: bool,
}

impl Blame {
    pub fn likely(culprits: Vec<usize>, explanation: Explanation) -> Self {
        Self { culprits, explanation, is_certain: false }
    }
}

/// Both ways of comparing. [`Self::add`] must be given each rank in turn.
#[derive(Default)]
pub struct Comparison {
    pub sequences: Sequences,
    pub numbered: Numbered,
}

impl Comparison {
    /// The time from which the events of `rank` are needed.
    pub fn since_ns(job: &JobView<'_>, rank: &Process) -> Option<u64> {
        Sequences::since_ns(job, rank)
    }

    /// `stall` is the time for which the job has made no step.
    pub fn add(
        &mut self,
        job: &JobView<'_>,
        rank: &Process,
        events: &EvidenceSet,
        stall: Range<u64>,
    ) {
        self.sequences.add(job, rank, events, stall.end);
        // A job that was never seen to step may have stopped long before.
        let since_ns = if job.last_steps().next().is_some() { stall.start } else { 0 };
        self.numbered.add(rank, events, since_ns);
    }

    /// The first place where the ranks differ.
    pub fn departure(&mut self, job: &JobView<'_>) -> Option<Blame> {
        self.sequences.line_up();
        let (by_steps, by_numbers) = (self.sequences.departure(job), self.numbered.mismatch(job));
        match (by_steps, by_numbers) {
            // The steps tell how it came about.
            (Some(one), Some(other))
                if other.culprits.is_empty() || one.culprits == other.culprits =>
            {
                Some(Blame { is_certain: true, ..one })
            }
            (by_steps, by_numbers) => by_numbers.or(by_steps),
        }
    }
}

/// One call of a collective, as far as it is known.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Call {
    pub operation: Arc<str>,
    pub count: Option<u64>,
    pub dtype: Option<Arc<str>>,
    pub stack: Option<Stack>,
}

impl Call {
    /// What all members must pass alike, if that is known.
    fn size(&self) -> Option<(u64, Option<&str>)> {
        let is_uneven = UNEVEN.iter().any(|it| self.operation.starts_with(it));
        Some((self.count.filter(|_| !is_uneven)?, self.dtype.as_deref()))
    }

    /// Such as `all_gather of 700 float32`.
    fn brief(&self) -> String {
        let dtype = self.dtype.as_deref().unwrap_or("elements");
        let size = self.count.map(|count| format!(" of {count} {dtype}")).unwrap_or_default();
        format!("{}{size}", self.operation)
    }

    /// The same, with its line if that is known.
    fn located(&self) -> String {
        // On an accelerator, a thread with no Python frames runs the backward pass.
        let lines = self
            .stack
            .as_deref()
            .filter(|stack| stack[0].lang == systrace_recording::Language::Python);
        let at = lines.map(|stack| format!(" at {}", line(Some(stack))));
        self.brief() + &at.unwrap_or_default()
    }

    /// If it is the same operation as `usual` on another amount, what to say of that.
    fn size_mismatch(&self, usual: &Self) -> Option<Explanation> {
        let (own, theirs) = self.size().zip(usual.size()).filter(|(own, theirs)| own != theirs)?;
        (self.operation == usual.operation).then_some(())?;
        let (kind, advice) = match own.1 == theirs.1 {
            true => (
                FailureKind::SizeMismatch,
                "pad the tensors to one size, or exchange their sizes first",
            ),
            false => (FailureKind::TypeMismatch, "cast the tensors to one type on all ranks"),
        };
        let what = format!("called {}, where the others call {}", self.located(), usual.brief());
        Some(Explanation::new(kind, what, advice).at(self.stack.as_ref()))
    }
}

/// The ranks that have each key, the most first.
fn sides<K: Eq + Hash>(keyed: impl Iterator<Item = (K, usize)>) -> Vec<Vec<usize>> {
    let sides = keyed.into_group_map().into_values();
    sides.sorted_by_key(|side| (std::cmp::Reverse(side.len()), side[0])).collect()
}

/// The ranks outside the largest of `sides`, if that has more than half of all.
fn minority(sides: &[Vec<usize>]) -> Option<Vec<usize>> {
    let rest = sides[1..].concat();
    (sides[0].len() > rest.len()).then(|| rest.into_iter().sorted().collect())
}

/// A sentence for each side, the smallest first.
fn side_by_side(
    sides: &[Vec<usize>],
    number: impl Fn(usize) -> u32,
    describe: impl Fn(usize) -> String,
) -> Vec<String> {
    let sentence = |side: &Vec<usize>| {
        format!("{}: {}", words::ranks(side.iter().map(|&it| number(it))), describe(side[0]))
    };
    sides.iter().take(LISTED_SIDES).rev().map(sentence).collect()
}

fn undecided() -> Explanation {
    let what = "the ranks call different collectives, and nothing shows which side is wrong";
    Explanation::new(
        FailureKind::Mismatch,
        what,
        "make all ranks call the same collectives, in the same order",
    )
}
