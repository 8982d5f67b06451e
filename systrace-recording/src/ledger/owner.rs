//! Giving each moment of a thread exactly one owner.

use std::collections::BTreeSet;

use super::COLUMNS;
use crate::{Column, Role};

/// What an interval says about a thread's time.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    Column(Column),
    Blocked,
    Backward,
}

impl Claim {
    pub fn of(role: Role) -> Option<Self> {
        match role {
            Role::OffCpu => Some(Self::Blocked),
            Role::Backward => Some(Self::Backward),
            _ => Column::of(role).map(Self::Column),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub tid: u32,
    pub claim: Claim,
    pub start_ns: u64,
    pub end_ns: u64,
}

/// The owner from each listed time until the next. Before the first, time is unexplained.
///
/// On an accelerator, backward runs on `helpers` while thread `tid` sleeps; their claims count
/// for as long as it does.
pub fn owners<'a>(
    intervals: impl Iterator<Item = &'a Interval>,
    tid: u32,
    helpers: &BTreeSet<u32>,
) -> Vec<(u64, Column)> {
    let mut edges: Vec<(u64, i32, &Interval)> = intervals
        .filter(|interval| interval.tid == tid || helpers.contains(&interval.tid))
        .flat_map(|interval| [(interval.start_ns, 1, interval), (interval.end_ns, -1, interval)])
        .collect();
    edges.sort_unstable_by_key(|&(time_ns, ..)| time_ns);

    let (mut own, mut helped) = ([0; COLUMNS.len()], [0; COLUMNS.len()]);
    let (mut blocked, mut backward) = (0, 0);
    let owner_after = |(time_ns, change, interval): (u64, i32, &Interval)| {
        match (interval.claim, interval.tid == tid) {
            (Claim::Column(column), true) => own[column as usize] += change,
            (Claim::Column(column), false) => helped[column as usize] += change,
            (Claim::Blocked, true) => blocked += change,
            (Claim::Backward, true) => backward += change,
            (Claim::Blocked | Claim::Backward, false) => {}
        }
        let delegating = blocked > 0 && backward > 0;
        let applies = |&column: &Column| {
            own[column as usize] > 0 || (delegating && helped[column as usize] > 0)
        };
        (time_ns, COLUMNS.into_iter().find(applies).unwrap_or(Column::Unexplained))
    };
    edges.into_iter().map(owner_after).collect()
}
