//! Spreading spans over tracks on which they nest.
//!
//! Perfetto ends the innermost slice of a track at each end event, so two spans that cross on one
//! track would both get a wrong length.

use std::{collections::VecDeque, ops::Range};

/// Spans arrive nearly in the order of their ends, so only the latest can cross a new one.
const REMEMBERED: usize = 4096;

/// Whether a span may be drawn inside another.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Nesting {
    Nested,
    /// For work that runs side by side, where one inside another would mean nothing.
    Flat,
}

#[derive(Default)]
pub struct Lanes(Vec<Lane>);

#[derive(Default)]
struct Lane {
    /// In the order of their ends.
    spans: VecDeque<Range<u64>>,
    /// The last end among the spans that are no longer remembered.
    horizon_ns: u64,
}

impl Lanes {
    /// The first lane on which `span` fits. It is at most one more than any before.
    pub fn place(&mut self, span: Range<u64>, nesting: Nesting) -> usize {
        let index = self.0.iter().position(|lane| lane.fits(&span, nesting)).unwrap_or_else(|| {
            self.0.push(Lane::default());
            self.0.len() - 1
        });
        let lane = &mut self.0[index];
        let later = lane.spans.iter().rev().take_while(|other| other.end > span.end).count();
        lane.spans.insert(lane.spans.len() - later, span);
        if lane.spans.len() > REMEMBERED {
            lane.horizon_ns = lane.spans.pop_front().map_or(0, |oldest| oldest.end);
        }
        index
    }
}

impl Lane {
    /// Perfetto keeps events with equal times in the order of the file, where `new` comes last.
    fn fits(&self, new: &Range<u64>, nesting: Nesting) -> bool {
        let is_compatible = |old: &Range<u64>| {
            let encloses = new.start < old.start && old.end <= new.end;
            let is_inside = old.start <= new.start && new.end <= old.end && new.start < old.end;
            new.end < old.start || (nesting == Nesting::Nested && (encloses || is_inside))
        };
        new.start >= self.horizon_ns
            && self.spans.iter().rev().take_while(|old| old.end > new.start).all(is_compatible)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_parent_and_its_children_share_a_lane() {
        let place = |nesting| {
            let mut lanes = Lanes::default();
            [2..4, 4..6, 1..7, 8..12, 10..14].map(|span| lanes.place(span, nesting))
        };
        assert_eq!(
            [place(Nesting::Nested), place(Nesting::Flat)],
            [[0, 0, 0, 0, 1], [0, 0, 1, 0, 1]]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Replays the edges as Perfetto does: a stable sort by time, then a stack for each track.
        #[test]
        fn every_span_keeps_its_length(spans in prop::collection::vec((0..30_u64, 0..10_u64), 0..40)) {
            let mut lanes = Lanes::default();
            let mut edges = Vec::new();
            for &(start, length) in &spans {
                let lane = lanes.place(start..start + length, Nesting::Nested);
                edges.extend([(start, lane, Some(start + length)), (start + length, lane, None)]);
            }
            edges.sort_by_key(|&(time, ..)| time);
            let mut stacks = vec![Vec::new(); spans.len()];
            for (time, lane, true_end) in edges {
                match true_end {
                    Some(end) => stacks[lane].push(end),
                    None => prop_assert_eq!(stacks[lane].pop(), Some(time)),
                }
            }
        }
    }
}
