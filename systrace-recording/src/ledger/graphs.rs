//! Steps that are captured as graphs, so that the host makes no call in them but their launches.

use crate::Role;

/// A job that has gone from graphs back to an optimizer this often has only its passes in graphs.
const MAX_RETURNS_TO_OPTIMIZER: u32 = 3;
/// That is forgotten after this many steps in a row that were graphs.
const STEPS_TO_FORGET: u32 = 32;
/// After this many launches of other graphs, the one that ended steps is taken to be replaced.
const MAX_LAUNCHES_PER_STEP: usize = 64;

#[derive(Debug, Default)]
pub struct Graphs {
    /// A server for inference launches graphs too, and is not hung when it stops.
    is_training: bool,
    returns_to_optimizer: u32,
    steps_since_optimizer: u32,
    /// The graphs that were launched since the last step or optimizer.
    launched: Vec<u64>,
    /// The first graph that was launched twice with no optimizer in between.
    step_graph: Option<u64>,
}

impl Graphs {
    pub fn note_training(&mut self) {
        self.is_training = true;
    }

    pub fn began(&mut self, role: Role) {
        if matches!(role, Role::Backward | Role::Optimizer) {
            let has_launched = self.step_graph.take().is_some() || !self.launched.is_empty();
            self.returns_to_optimizer =
                self.returns_to_optimizer.saturating_add(has_launched.into());
            self.launched.clear();
            (self.is_training, self.steps_since_optimizer) = (true, 0);
        }
    }

    /// Notes the launch of a graph, and returns whether that ends a step.
    pub fn ends_a_step(&mut self, graph: u64) -> bool {
        if !self.is_training || self.returns_to_optimizer >= MAX_RETURNS_TO_OPTIMIZER {
            return false;
        }
        if self.launched.len() >= MAX_LAUNCHES_PER_STEP {
            self.step_graph = None;
            self.launched.remove(0);
        }
        if self.launched.contains(&graph) {
            self.step_graph.get_or_insert(graph);
        }
        let is_step_graph = self.step_graph == Some(graph);
        if is_step_graph {
            self.steps_since_optimizer = self.steps_since_optimizer.saturating_add(1);
            if self.steps_since_optimizer == STEPS_TO_FORGET {
                self.returns_to_optimizer = 0;
            }
            self.launched.clear();
        } else {
            self.launched.push(graph);
        }
        is_step_graph
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_graph_ends_steps_only_in_a_job_that_trains_with_no_optimizer_in_sight() {
        for (job, expected) in [
            ("one graph", "oooAA|A|A|"),
            ("passes and update apart", "oABA|BA|BA|B"),
            ("captured again", "oAA|A|oBB|B|"),
            ("only the passes captured, with an evaluation", "oAoAoAoAoBBBBAo"),
            ("an eager step in each epoch", &format!("oA{}", "A|".repeat(40)).repeat(5)),
            ("inference", "AAAAAA"),
        ] {
            let (mut graphs, mut marked) = (Graphs::default(), String::new());
            for letter in expected.chars().filter(|&it| it != '|') {
                marked.push(letter);
                match letter {
                    'o' => graphs.began(Role::Optimizer),
                    _ => marked.extend(graphs.ends_a_step(letter.into()).then_some('|')),
                }
            }
            assert_eq!(marked, expected, "{job}");
        }
    }
}
