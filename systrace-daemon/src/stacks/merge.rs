//! Where Python frames stand among native ones.
//!
//! One native call of the eval loop runs a group of Python frames: one up to 3.10, and from 3.11
//! as many as call each other directly.

use std::ops::Range;

/// What is known of a native frame.
pub struct HostFrame {
    pub stack: Range<u64>,
    pub is_eval_loop: bool,
}

/// For each group, innermost first, the index of the native frame that runs it, if that was found.
///
/// From 3.12 a group has an anchor, which lies in that frame's part of the stack. Before, groups
/// and eval loops are paired in order. If both stacks are whole that starts at the root, since the
/// innermost loop may not have its frame yet.
pub fn hosts(anchors: &[Option<u64>], native: &[HostFrame], are_whole: bool) -> Vec<Option<usize>> {
    let loops = || (0..native.len()).filter(|&index| native[index].is_eval_loop);
    let idle = if are_whole { loops().count().saturating_sub(anchors.len()) } else { 0 };
    let mut loops = loops().skip(idle);
    let mut first = 0;
    let host = |anchor: &Option<u64>| {
        let host = match anchor {
            Some(anchor) => {
                (first..native.len()).find(|&index| native[index].stack.contains(anchor))
            }
            None => loops.find(|&index| index >= first),
        };
        // Whatever is outside a group that has no place has none either.
        first = host.unwrap_or(native.len());
        host
    };
    anchors.iter().map(host).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `e` is an eval loop. Frame `n` has the addresses from `10 n`.
    fn native(frames: &str) -> Vec<HostFrame> {
        let host = |(index, letter): (u64, char)| HostFrame {
            stack: 10 * index..10 * index + 10,
            is_eval_loop: letter == 'e',
        };
        (0..).zip(frames.chars()).map(host).collect()
    }

    #[test]
    fn groups_pair_with_loops_from_the_end_that_is_whole() {
        assert_eq!(hosts(&[None; 2], &native("e.e.e."), true), [Some(2), Some(4)]);
        assert_eq!(hosts(&[None; 2], &native("e.e.e."), false), [Some(0), Some(2)]);
        assert_eq!(hosts(&[None; 3], &native(".e.e"), false), [Some(1), Some(3), None]);
    }

    #[test]
    fn anchors_need_no_symbols() {
        let anchors = [Some(15), Some(30), Some(900), Some(45)];
        assert_eq!(hosts(&anchors, &native("....."), true), [Some(1), Some(3), None, None]);
    }
}
