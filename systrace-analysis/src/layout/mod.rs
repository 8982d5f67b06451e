//! How a job's ranks are laid out in tensor-, data- and pipeline-parallel groups.

mod found;

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::words;

use super::{Finding, job_view::JobView};

/// The label by which a daemon is told a [`Parallelism`].
const LABEL: &str = "parallel";
const EXAMPLE: &str =
    "write sizes like tp=8,pp=4, with the one that neighbouring ranks share first";

/// Sizes as a user gives them, such as `tp=8,pp=4`.
#[derive(Clone, Debug, PartialEq)]
pub struct Parallelism(Vec<(String, u32)>);

/// Where a layout is from.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The user gave it.
    Given,
    /// The communicators that the job was seen to make.
    Seen,
    /// The peers of its sends and receives. It may be wrong.
    Inferred,
}

/// Ranks that are `stride` apart, `size` at a time.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[expect(missing_docs, reason = "said above")]
pub struct Axis {
    pub stride: u32,
    pub size: u32,
}

/// Ranks that have the same place on both axes are a data-parallel group, and do the same work.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[expect(missing_docs, reason = "said above")]
pub struct Layout {
    pub source: Source,
    pub tensor: Axis,
    pub pipeline: Axis,
}

impl FromStr for Parallelism {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut sizes: Vec<(String, u32)> = Vec::new();
        for item in text.split(',') {
            let (name, size) = item.split_once('=').ok_or(EXAMPLE)?;
            let name = name.trim().to_lowercase();
            if !["tp", "dp", "pp"].contains(&&*name) || sizes.iter().any(|(it, _)| *it == name) {
                return Err("name each of tp, dp and pp at most once. Other sorts count as dp");
            }
            sizes.push((name, size.trim().parse().ok().filter(|&size| size > 0).ok_or(EXAMPLE)?));
        }
        Ok(Self(sizes))
    }
}

impl Parallelism {
    /// Without `dp`, the order is Megatron's: `tp`, `dp`, `pp`.
    fn lay_out(&self, world_size: u32) -> Result<Layout, String> {
        let size_of = |name| self.0.iter().find(|(it, _)| it == name).map(|(_, size)| *size);
        let product = self.0.iter().try_fold(1, |all: u32, (_, size)| all.checked_mul(*size));
        let product = product.filter(|&it| match size_of("dp") {
            Some(_) => it == world_size,
            None => world_size.is_multiple_of(it),
        });
        product.ok_or(format!("the parallel sizes do not fit the job's {world_size} ranks"))?;
        let axis = |name, usual_stride: &dyn Fn(u32) -> u32| {
            let size = size_of(name).unwrap_or(1);
            let inner = self.0.iter().take_while(|(it, _)| it != name).map(|(_, size)| size);
            let has_order = size_of("dp").is_some();
            Axis { size, stride: if has_order { inner.product() } else { usual_stride(size) } }
        };
        let (tensor, pipeline) = (axis("tp", &|_| 1), axis("pp", &|size| world_size / size));
        Ok(Layout { source: Source::Given, tensor, pipeline })
    }
}

impl Axis {
    const NONE: Self = Self { stride: 1, size: 1 };

    fn place(self, rank: u32) -> u32 {
        rank / self.stride % self.size
    }

    /// The lowest rank of the group that `rank` is in.
    fn first(self, rank: u32) -> u32 {
        rank - self.place(rank) * self.stride
    }
}

impl Layout {
    /// `None` if all ranks are alike as far as is known. What is wrong with the user's goes to `unseen`.
    pub(super) fn of(job: &JobView<'_>, unseen: &mut Vec<String>) -> Option<Self> {
        let highest = job.ranks.iter().filter_map(|it| Some(it.rank.as_ref()?.number)).max()?;
        let world_size = job.world_size().unwrap_or(0).max(highest.saturating_add(1));
        let label = job.home(job.ranks[0].id).0.labels.get(LABEL);
        let labelled =
            || label.map(|it| it.parse().map_err(|why| format!("the label `{LABEL}`: {why}")));
        let given = job.scope.parallelism.clone().map(Ok).or_else(labelled);
        match given.map(|sizes| sizes?.lay_out(world_size)) {
            Some(Ok(layout)) => return Some(layout),
            Some(Err(why)) => unseen.push(format!("{why}, so that is not used")),
            None => {}
        }
        let layout = found::seen(job).or_else(|| found::inferred(job, world_size))?;
        unseen.extend((layout.source == Source::Inferred).then(|| {
            format!("the layout is a guess: {layout}. If that is wrong, give --parallel")
        }));
        Some(layout)
    }

    pub(super) fn stage(&self, rank: u32) -> u32 {
        self.pipeline.place(rank)
    }

    /// A number that the ranks of one data-parallel group share.
    pub fn role(&self, rank: u32) -> u32 {
        self.stage(rank).saturating_mul(self.tensor.size).saturating_add(self.tensor.place(rank))
    }

    /// How the wait for a finding's culprits reaches the ranks that wait.
    pub(super) fn chain(&self, finding: &Finding) -> Option<String> {
        let replica = |rank| self.pipeline.first(self.tensor.first(rank));
        let first = *finding.ranks.first()?;
        finding.ranks.iter().all(|&rank| replica(rank) == replica(first)).then_some(())?;
        let tensor_groups = Vec::from_iter(finding.ranks.iter().map(|&it| self.tensor.first(it)));
        let mut links: [Vec<u32>; 3] = Default::default();
        for &rank in &finding.waiting_ranks {
            let is_near = tensor_groups.contains(&self.tensor.first(rank));
            links[usize::from(!is_near) + usize::from(replica(rank) != replica(first))].push(rank);
        }
        let names = ["its tensor-parallel group", "its pipeline", "the data-parallel groups"];
        let link =
            |(ranks, name): (Vec<u32>, &str)| match ranks.chunk_by(|a, b| a + 1 == *b).count() {
                0 => None,
                1..=3 => Some(format!("{name} ({})", words::ranks(ranks))),
                _ => Some(format!("{name} ({} ranks)", ranks.len())),
            };
        let links = Vec::from_iter(links.into_iter().zip(names).filter_map(link));
        (links.len() > 1).then(|| format!("the wait spreads through {}", links.join(", then ")))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.source {
            Source::Given => "as given",
            Source::Seen => "as its communicators show",
            Source::Inferred => "inferred from its sends and receives",
        };
        write!(out, "tp={},pp={}, {source}", self.tensor.size, self.pipeline.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(text: &str, rank: u32) -> Result<(u32, u32), String> {
        let layout = text.parse::<Parallelism>()?.lay_out(24)?;
        Ok((layout.tensor.place(rank), layout.stage(rank)))
    }

    #[test]
    fn sizes_are_in_megatrons_order_unless_all_are_given() {
        let given = ["tp=2,pp=3", " PP = 3, tp=2", "tp=2,dp=4,pp=3", "tp=2,pp=3,dp=4", "pp=3,dp=8"];
        assert_eq!(
            given.map(|it| places(it, 11)),
            [(1, 1), (1, 1), (1, 1), (1, 2), (0, 2)].map(Ok)
        );
        for wrong in
            ["", "tp", "tp=0", "tp=5", "tp=2,tp=2", "ep=2", "tp=2,dp=2", "tp=65536,pp=65536"]
        {
            assert!(places(wrong, 0).is_err(), "{wrong}");
        }
    }
}
