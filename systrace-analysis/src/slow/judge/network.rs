//! Steps that stall until TCP retransmits a lost packet.

use itertools::Itertools as _;
use systrace_recording::{fault, words::ms};

use super::Judge;
use crate::{
    Cause, Shape,
    machine::MachineFault,
    slow::{
        detect::Episode,
        explain::{Case, Explanation},
        limits::recurs,
        model::Metric,
    },
    statistics::sample,
};

/// Linux waits at least this long before it takes an unanswered packet for lost.
const TIMEOUT_MS: f64 = 200.0;
/// A loss is recorded at the first poll after it, up to this much later.
const POLL_NS: u64 = 2_000_000_000;
const SAMPLED_RANKS: usize = 32;

impl Judge<'_> {
    /// It counts only stalls that are at least a timeout long, that come with a loss, and that all ranks have.
    pub(super) fn find_lost_packets(&mut self) {
        let (job, table) = (self.job, self.table);
        let faults = MachineFault::all(job);
        let losses = faults
            .iter()
            .filter(|it| it.part.fault == fault::RETRANSMITS)
            .flat_map(|it| &it.records);
        let (times, counts): (Vec<u64>, Vec<u64>) =
            losses.map(|(ns, count)| (*ns, *count)).sorted().unzip();
        // A rank that is not recorded may be what the others wait for.
        if times.is_empty() || job.absent() > 0 {
            return;
        }
        let has_loss = |&step: &usize| {
            let [start_ns, end_ns] = [table.row(0, step).start_ns(), table.row(0, step).end_ns()]
                .map(|it| job.unix_ns(it));
            times
                .get(times.partition_point(|&it| it < start_ns))
                .is_some_and(|&it| it < end_ns + POLL_NS)
        };
        let stalls_of = |rank| {
            let waiting_ms = |step| table.value(Metric::Waiting, rank, step);
            let all = table.judged.clone().map(waiting_ms).sorted_by(f64::total_cmp).collect_vec();
            let stalls = table
                .judged
                .clone()
                .filter(has_loss)
                .map(|it| (it, waiting_ms(it) - all[all.len() / 4]));
            stalls.filter(|(_, ms)| *ms >= 0.75 * TIMEOUT_MS).collect_vec()
        };
        let total_ms = |stalls: &[(usize, f64)]| stalls.iter().map(|it| it.1).sum::<f64>();
        let ranks = Vec::from_iter(0..table.ranks.len());
        let least = sample(&ranks, SAMPLED_RANKS)
            .map(stalls_of)
            .min_by(|one, other| total_ms(one).total_cmp(&total_ms(other)));
        let Some(stalls @ [(first, _), .., (last, _)]) = least.as_deref() else { return };
        // It is not over while the last losses may yet be recorded.
        let is_recent = |step| {
            table.row(0, step).end_ns().saturating_add(3 * POLL_NS)
                >= table.row(0, table.judged.end - 1).end_ns()
        };
        let steps = *first..if is_recent(*last) { table.judged.end } else { last + 1 };
        // A packet that is lost twice takes three timeouts.
        let most_ms = 3.0 * TIMEOUT_MS * counts.iter().map(|it| *it as f64).sum::<f64>();
        if !recurs(stalls.len() as f64, steps.len()) || total_ms(stalls) > most_ms {
            return;
        }
        let cost_ms = total_ms(stalls) / steps.len() as f64;
        let episode = Episode {
            began_unseen: steps.start == table.judged.start,
            baseline: (0..steps.start).collect(),
            steps,
            ..Episode::throughout(table, Metric::Waiting, Vec::new(), cost_ms)
        };
        let each_ms = ms(total_ms(stalls) / stalls.len() as f64);
        let evidence = vec![format!(
            "in {} steps all ranks stalled, for {each_ms} ms on average, as packets were lost",
            stalls.len()
        )];
        let case = Case::new(job, table, &episode, &[], Shape::Everyone);
        self.accept(
            &case,
            Explanation { cause: Cause::Network, evidence, ..Explanation::default() },
            cost_ms,
            None,
        );
    }
}
