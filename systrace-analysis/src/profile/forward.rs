//! The forward pass of a plain model, whose span has all since the stage before it.

use itertools::Itertools as _;
use systrace_recording::Role;

use super::{Profile, Span};
use crate::{lines::own_line, statistics::median};

impl Profile {
    /// Cuts from each such span what the job does before it calls the model. The loss, which comes
    /// after that, stays in.
    pub(super) fn trim_forward_passes(&mut self) {
        let is_inferred =
            |span: &Span| span.is_own && span.role == Role::Forward && span.is_estimated;
        let spans = self.spans.iter().filter(|it| is_inferred(it)).map(|it| it.times.clone());
        let spans = spans.sorted_by_key(|times| times.end).collect_vec();
        let inside = self.moments.iter().filter_map(|moment| {
            let span = spans.get(spans.partition_point(|it| it.end <= moment.time_ns))?;
            let line =
                own_line(moment.stack.as_deref()?).filter(|_| span.contains(&moment.time_ns))?;
            Some((
                (line, moment.labels.is_forward),
                (moment.ns, (span.end - moment.time_ns) as f64),
            ))
        });
        // For each line: whether it is in the model, its time, and how long before the span's end it runs.
        let lines = inside.into_group_map().into_iter().map(|((_, is_model), all)| {
            (is_model, all.iter().map(|it| it.0).sum::<u64>(), median(all.iter().map(|it| it.1)))
        });
        let lines = lines.collect_vec();
        let Some(model_lead) = lines.iter().filter(|it| it.0).map(|it| it.2).reduce(f64::max)
        else {
            return;
        };
        let (kept, cut): (Vec<_>, Vec<_>) =
            lines.iter().partition(|(.., lead)| *lead <= model_lead);
        let [kept_ns, cut_ns] = [kept, cut]
            .map(|lines| lines.iter().map(|it: &&(bool, u64, f64)| it.1).sum::<u64>() as f64);
        if cut_ns > 0.0 {
            let all_ns: u64 = spans.iter().map(|it| it.end - it.start).sum();
            let length_ns =
                (all_ns as f64 * kept_ns / (kept_ns + cut_ns)) as u64 / spans.len() as u64;
            for Span { times, .. } in self.spans.iter_mut().filter(|it| is_inferred(it)) {
                times.start = times.start.max(times.end.saturating_sub(length_ns));
            }
        }
    }
}
