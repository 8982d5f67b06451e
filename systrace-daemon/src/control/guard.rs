//! Holding the default collectors to the budget.
//!
//! Each process earns credit at the budget's rate and spends it on what its probes cost. So a burst
//! passes, as at a job's start, and a storm is cut short.

use foldhash::HashMap;
use systrace_common::process::COUNTERS;

/// Credit is saved up for this long at most.
const MAX_CREDIT_AGE_NS: f64 = 30e9;
/// A collector that costs less than this share of the budget is never shed, as that would save little.
pub const MIN_SHARE_TO_SHED: f64 = 0.25;
/// A steady job has no bursts to allow for, so it may be over the budget only this long.
const MAX_STEADY_EXCESS_NS: f64 = 1.5e9;
/// Probes that cost this many budgets for this long are no burst, whatever credit is left.
const STORM_BUDGETS: f64 = 3.0;
const STORM_NS: f64 = 1e9;

/// By collector, the nanoseconds that a process has paid.
pub type Costs = [f64; COUNTERS];

pub struct Guard {
    /// A share of one CPU.
    pub budget: f64,
    accounts: HashMap<u32, Account>,
}

/// What a process has paid for tracing.
pub struct Bill {
    pub process: u32,
    pub collectors: Costs,
    /// For how long the daemon has kept it from a CPU.
    pub displaced_ns: f64,
}

#[derive(Clone, Copy)]
struct Account {
    credit_ns: f64,
    /// For how long it has been over the budget without a break.
    excess_ns: f64,
}

impl Bill {
    pub fn total_ns(&self) -> f64 {
        self.collectors.iter().sum::<f64>() + self.displaced_ns
    }
}

/// For how long one collector's probes have cost far too much.
#[derive(Default)]
pub struct Storm(f64);

impl Storm {
    /// Takes its latest share of a CPU, and returns whether it is to be shed further. A storm that
    /// has proved to be one lasts until it is within the budget.
    pub fn update(&mut self, share: f64, budget: f64, elapsed_ns: f64) -> bool {
        let limit = if self.0 >= STORM_NS { budget } else { STORM_BUDGETS * budget };
        self.0 = if share > limit { self.0 + elapsed_ns } else { 0.0 };
        self.0 >= STORM_NS
    }
}

impl Guard {
    pub fn new(budget: f64) -> Self {
        Self { budget, accounts: HashMap::default() }
    }

    /// Takes what each process has paid in `elapsed_ns`. For the one that pays most of those that are
    /// over the budget, returns the collectors that matter, the most expensive first, with their shares
    /// of a CPU.
    pub fn settle(
        &mut self,
        bills: &[Bill],
        elapsed_ns: f64,
        is_steady: bool,
    ) -> Vec<(usize, f64)> {
        let (before, most_ns) =
            (std::mem::take(&mut self.accounts), self.budget * MAX_CREDIT_AGE_NS);
        let mut worst: (f64, Option<&Costs>) = (0.0, None);
        for bill in bills {
            let new = Account { credit_ns: most_ns, excess_ns: 0.0 };
            let Account { credit_ns, excess_ns } = *before.get(&bill.process).unwrap_or(&new);
            let overspent_ns = bill.total_ns() - self.budget * elapsed_ns;
            let credit_ns = credit_ns - overspent_ns;
            let excess_ns =
                if is_steady && overspent_ns > 0.0 { excess_ns + elapsed_ns } else { 0.0 };
            let account = Account { credit_ns: credit_ns.clamp(0.0, most_ns), excess_ns };
            self.accounts.insert(bill.process, account);
            if (credit_ns < 0.0 || excess_ns >= MAX_STEADY_EXCESS_NS) && overspent_ns > worst.0 {
                worst = (overspent_ns, Some(&bill.collectors));
            }
        }
        let shares = worst.1.into_iter().flatten().map(|ns| ns / elapsed_ns).enumerate();
        let mut expensive: Vec<_> =
            shares.filter(|&(_, share)| share >= MIN_SHARE_TO_SHED * self.budget).collect();
        expensive.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        expensive
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds until a process that pays these shares is over the budget, and who is blamed.
    fn first_verdict(shares: &[f64], daemon: f64, is_steady: bool) -> Option<(usize, Vec<usize>)> {
        let collectors = std::array::from_fn(|index| 1e9 * shares.get(index).unwrap_or(&0.0));
        let bills = [
            Bill { process: 1, collectors: [0.0; _], displaced_ns: 0.0 },
            Bill { process: 2, collectors, displaced_ns: 1e9 * daemon },
        ];
        let mut guard = Guard::new(0.01);
        (1..1000).find_map(|second| {
            let expensive = guard.settle(&bills, 1e9, is_steady);
            (!expensive.is_empty())
                .then(|| (second, expensive.iter().map(|&(index, _)| index).collect()))
        })
    }

    #[test]
    fn probes_that_go_on_costing_several_budgets_are_shed_until_they_fit() {
        let mut storm = Storm::default();
        let shares = [0.3, 0.3, 0.02, 0.04, 0.04, 0.04, 0.02, 0.005, 0.02];
        let verdicts = shares.map(|share| u8::from(storm.update(share, 0.01, 0.4e9)));
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 0, 0]);
    }

    #[test]
    fn a_storm_is_cut_short_and_a_job_within_the_budget_left_alone() {
        assert_eq!(first_verdict(&[0.1, 0.001, 0.3], 0.0, false), Some((1, vec![2, 0])));
        assert_eq!(first_verdict(&[0.0501], 0.0, false), Some((8, vec![0])));
        assert_eq!(first_verdict(&[0.005, 0.0049], 0.0, true), None);
    }

    #[test]
    fn a_steady_job_is_held_to_the_budget_in_two_seconds_with_the_daemons_time() {
        assert_eq!(first_verdict(&[0.006, 0.001], 0.004, true), Some((2, vec![0])));
    }
}
