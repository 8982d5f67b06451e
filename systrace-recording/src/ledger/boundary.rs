//! Where steps end: at the end of an iteration's last outermost optimizer step.
//!
//! Which one is the last shows only in what follows it. Loading data starts a new iteration. So
//! does a forward or backward pass, except in a job that has just been loading data: that may be
//! the second half of an iteration, as in a GAN.
//!
//! An optimizer's step is not seen if it is compiled, or if a loss scaler skips it. The reset of the
//! gradients then takes its place.
//!
//! A job that has a step function needs none of that: each of its calls ends a step.
//!
//! Which optimizer step was the last can take up to 30 s to decide, so a daemon that is killed
//! meanwhile has not written that step's end.

use std::mem;

use crate::Role;

/// Rounds of passes and optimizer steps that one batch can feed and still be one iteration.
const MAX_ROUNDS_PER_BATCH: usize = 4;
/// Optimizer steps with no pass in sight, after which each is taken as an iteration.
const MAX_BARE_OPTIMIZERS: usize = 8;
/// An iteration that has had its usual optimizer steps is over after this much quiet, so that a
/// job that stops there still shows that step.
const QUIET_NS: u64 = 400_000_000;
/// No decision waits longer than this, which bounds what the ledger must hold.
const MAX_UNDECIDED_NS: u64 = 30_000_000_000;

/// The end of a step.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Boundary {
    pub time_ns: u64,
    pub tid: u32,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum Pace {
    /// Neither data nor a pass has been seen.
    #[default]
    Unknown,
    /// Passes were seen, but not for long enough to say that no data comes.
    Undecided,
    ByData,
    ByPass,
}

#[derive(Debug, Default)]
pub struct Boundaries {
    decided: Vec<Boundary>,
    goes_by_calls: bool,
    /// The end of each round of optimizer steps since the last decision.
    rounds: Vec<Boundary>,
    /// Whether the next optimizer step extends the last round.
    round_is_open: bool,
    pace: Pace,
    open_optimizers: usize,
    open_backwards: usize,
    /// Optimizer steps in this iteration, if its start was seen.
    optimizers: Option<usize>,
    /// Optimizer steps in the last whole iteration.
    usual_optimizers: Option<usize>,
    /// What has been seen since the last reset of the gradients.
    has_backward: bool,
    has_update: bool,
}

impl Boundaries {
    pub fn began(&mut self, role: Role, tid: u32) {
        match role {
            Role::Optimizer => self.open_optimizers += 1,
            Role::Backward => self.open_backwards += 1,
            _ => {}
        }
        // An optimizer may run passes and other optimizers inside its step.
        if self.open_optimizers > 0 {
            return;
        }
        match role {
            Role::Data if self.rounds.last().is_none_or(|round| round.tid == tid) => {
                self.pace = Pace::ByData;
                self.keep_last_round();
                self.start_iteration();
            }
            Role::Forward | Role::Backward => self.pass_began(),
            _ => {}
        }
    }

    /// `end` is `None` if the span did not run to its end.
    pub fn ended(&mut self, role: Role, end: Option<Boundary>) {
        match role {
            Role::Backward => {
                self.open_backwards = self.open_backwards.saturating_sub(1);
                self.has_backward = true;
            }
            Role::GradientReset if self.open_optimizers == 0 && !self.goes_by_calls => {
                let has_update = mem::take(&mut self.has_update);
                let lacks_update = mem::take(&mut self.has_backward) && !has_update;
                if let Some(end) = end.filter(|_| lacks_update) {
                    self.optimizer_ended(end);
                }
            }
            Role::Optimizer => {
                self.has_update = true;
                self.open_optimizers = self.open_optimizers.saturating_sub(1);
                if let (0, Some(end), false) = (self.open_optimizers, end, self.goes_by_calls) {
                    self.optimizer_ended(end);
                }
            }
            _ => {}
        }
    }

    pub fn go_by_calls(&mut self) {
        self.goes_by_calls = true;
        self.rounds.clear();
    }

    pub fn call_ended(&mut self, end: Boundary) {
        self.go_by_calls();
        self.decided.push(end);
    }

    pub fn graph_ended(&mut self, end: Boundary) {
        if !self.goes_by_calls {
            self.settle();
            self.decided.push(end);
        }
    }

    /// Decides what has waited long enough.
    pub fn tick(&mut self, now_ns: u64) {
        let waited_ns = |round: Option<&Boundary>| {
            round.map_or(0, |round| now_ns.saturating_sub(round.time_ns))
        };
        let is_quiet = self.open_optimizers + self.open_backwards == 0
            && waited_ns(self.rounds.last()) > QUIET_NS;
        if (is_quiet && self.looks_complete() == Some(true))
            || waited_ns(self.rounds.first()) > MAX_UNDECIDED_NS
        {
            self.settle();
        }
    }

    /// Decides the boundaries that can be decided, since no more of this iteration will be seen.
    pub fn interrupt(&mut self) {
        if self.open_optimizers == 0 && self.looks_complete() != Some(false) {
            self.settle();
        }
        self.rounds.clear();
        (self.round_is_open, self.optimizers) = (false, None);
    }

    /// The boundaries decided since the last call.
    pub fn take(&mut self) -> Vec<Boundary> {
        mem::take(&mut self.decided)
    }

    /// The earliest time that may yet prove to be a boundary.
    pub fn undecided_ns(&self) -> Option<u64> {
        self.rounds.first().map(|round| round.time_ns)
    }

    fn optimizer_ended(&mut self, end: Boundary) {
        if self.round_is_open {
            self.rounds.pop();
        }
        self.rounds.push(end);
        self.optimizers = self.optimizers.map(|count| count + 1);
        self.round_is_open = self.pace != Pace::Unknown;
        if self.rounds.len() > MAX_BARE_OPTIMIZERS {
            self.decided.append(&mut self.rounds);
        }
    }

    fn pass_began(&mut self) {
        self.round_is_open = false;
        let max_rounds = match self.pace {
            Pace::Unknown => {
                self.pace = Pace::Undecided;
                return self.keep_last_round();
            }
            Pace::Undecided => 1,
            Pace::ByData => MAX_ROUNDS_PER_BATCH - 1,
            Pace::ByPass => 0,
        };
        if self.rounds.len() > max_rounds || self.pace == Pace::ByPass {
            if mem::replace(&mut self.pace, Pace::ByPass) != Pace::ByPass {
                (self.optimizers, self.usual_optimizers) = (None, None);
            }
            self.start_iteration();
        }
    }

    fn start_iteration(&mut self) {
        self.decided.append(&mut self.rounds);
        self.round_is_open = false;
        // With gradient accumulation, most batches are followed by no optimizer step.
        self.usual_optimizers =
            self.optimizers.replace(0).filter(|&count| count > 0).or(self.usual_optimizers);
    }

    fn keep_last_round(&mut self) {
        self.rounds.drain(..self.rounds.len().saturating_sub(1));
    }

    fn looks_complete(&self) -> Option<bool> {
        Some(self.optimizers? >= self.usual_optimizers?)
    }

    fn settle(&mut self) {
        let is_one_iteration =
            self.optimizers.is_some() && self.optimizers == self.usual_optimizers;
        if is_one_iteration {
            self.keep_last_round();
        }
        self.decided.append(&mut self.rounds);
        self.round_is_open = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `d`ata, `f`orward, `b`ackward, `o`ptimizer and `z`ero_grad spans,
    /// an optimizer that encloses others
    /// as `(…)`, and a long pause as `_`. Returns the script with `|` at each boundary.
    fn mark(script: &str, to_the_end: bool) -> String {
        let mut boundaries = Boundaries::default();
        for (position, letter) in (0..).zip(script.chars()) {
            let end = Some(Boundary { time_ns: position, tid: 1 });
            let role = match letter {
                'd' => Role::Data,
                'f' => Role::Forward,
                'b' => Role::Backward,
                'z' => Role::GradientReset,
                '_' => {
                    boundaries.tick(2 * QUIET_NS);
                    continue;
                }
                _ => Role::Optimizer,
            };
            if letter != ')' {
                boundaries.began(role, 1);
            }
            if letter != '(' {
                boundaries.ended(role, end);
            }
        }
        if to_the_end {
            boundaries.interrupt();
        }
        let mut marked = script.to_owned();
        for boundary in boundaries.take().iter().rev() {
            marked.insert(boundary.time_ns as usize + 1, '|');
        }
        marked
    }

    #[test]
    fn finds_the_iterations_of_common_loops() {
        for (loop_shape, expected) in [
            ("plain", "dfbo|dfbo|dfbo|"),
            ("no loader", "bo|bo|bo|bo|"),
            ("no loader, brief", "bo|bo|"),
            ("accumulation", "dfbdfbo|dfbdfbo|dfb"),
            ("two optimizers", "dfboo|dfboo|dfboo|"),
            ("two optimizers, no loader", "oo|boo|boo|boo|boo|"),
            ("stopped between two optimizers", "dboo|dboo|dbo"),
            ("GAN", "dfbofbo|dfbofbo|dfbofbo|"),
            ("GAN, attached midway", "bobo|dbobo|dbobo|"),
            ("wrapped optimizer", "db(o)|db(o)|"),
            ("closure", "d(fbfb)|d(fbofbo)|"),
            ("one batch for ever", "dbo|bo|bo|bo|bo|bo|"),
            ("evaluation in between", "dfbo|dfdfdfbo|"),
            ("no autograd", "o|o|o|o|o|o|o|o|o|o|"),
            ("compiled optimizer", "dfbz|dfbz|dfbz|"),
            ("compiled optimizer, no loader", "zbz|bz|bz|bz|"),
            ("skipped update", "dzbo|zdzbz|dzbo|z"),
            ("gradient penalty", "zbo|bzbo|bzbo|bzbo|"),
            ("slow GAN", "dbo_bo|_dbo_bo|_dbo_bo|_"),
        ] {
            assert_eq!(mark(&expected.replace('|', ""), true), expected, "{loop_shape}");
        }
    }

    #[test]
    fn a_job_that_goes_quiet_shows_its_last_step_only_if_that_is_whole() {
        assert_eq!(mark("dboodboo_", false), "dboo|dboo|_");
        assert_eq!(mark("dboodbo_", false), "dboo|dbo_");
        assert_eq!(mark("bobobobo_", false), "bo|bo|bo|bo|_");
    }
}
