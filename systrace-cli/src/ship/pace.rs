//! When the open segments of a recording are worth a request.
//!
//! The daemon records in full at any sign of trouble, and briefly otherwise. So its ledger says
//! when a watcher needs events soon.

use std::time::{Duration, Instant};

use systrace_recording::{
    DETAIL,
    proto::{Chunk, change::Mode, process::Part},
};

const SECOND: u64 = 1_000_000_000;
/// For how long all is shipped at once, after a sign of trouble.
const URGENT_NS: u64 = 40 * SECOND;
/// In a recording that is always full, the sign of a hang is that no step has ended for this long.
const OVERDUE_NS: u64 = 5 * SECOND;
/// How often all is shipped in a recording that stays full.
const FULL_INTERVAL: Duration = Duration::from_secs(5);
const BRIEF_LEDGER_INTERVAL: Duration = Duration::from_secs(2);
const BRIEF_EVENTS_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    Nothing,
    Ledger,
    Everything,
}

#[derive(Default)]
pub struct Pace {
    is_brief: bool,
    /// These are by the recording's clock.
    end_ns: u64,
    urgent_until_ns: u64,
    stepped_ns: Option<u64>,
    ledger_shipped: Option<Instant>,
    events_shipped: Option<Instant>,
}

impl Pace {
    pub fn see(&mut self, chunk: &Chunk) {
        self.end_ns = chunk.time_ns;
        let mut is_urgent = chunk.finished;
        if let Some(facts) = &chunk.facts {
            for change in facts.changes.iter().filter(|it| it.collector == DETAIL) {
                self.is_brief = change.mode() == Mode::Brief;
                is_urgent |= !self.is_brief;
            }
            is_urgent |=
                facts.processes.iter().any(|it| it.part() == Part::Rank && it.exit_ns.is_some());
            let steps = facts.rows.iter().filter(|row| row.is_whole_step());
            self.stepped_ns = self.stepped_ns.max(steps.map(|row| row.end_ns).max());
        }
        if is_urgent {
            self.urgent_until_ns = chunk.time_ns.saturating_add(URGENT_NS);
        }
    }

    pub fn due(&self, now: Instant) -> Due {
        let quiet_ns = self.stepped_ns.map_or(0, |it| self.end_ns.saturating_sub(it));
        let is_overdue = !self.is_brief && (OVERDUE_NS..URGENT_NS).contains(&quiet_ns);
        let is_old = |last: Option<Instant>, interval| last.is_none_or(|it| now - it >= interval);
        let interval = if self.is_brief { BRIEF_EVENTS_INTERVAL } else { FULL_INTERVAL };
        if self.end_ns < self.urgent_until_ns || is_overdue || is_old(self.events_shipped, interval)
        {
            Due::Everything
        } else if self.is_brief && is_old(self.ledger_shipped, BRIEF_LEDGER_INTERVAL) {
            Due::Ledger
        } else {
            Due::Nothing
        }
    }

    pub fn note(&mut self, shipped: Due, now: Instant) {
        // A round that comes a moment early is still on time.
        let then = now.checked_sub(Duration::from_millis(100));
        match shipped {
            Due::Nothing => {}
            Due::Ledger => self.ledger_shipped = then,
            Due::Everything => (self.ledger_shipped, self.events_shipped) = (then, then),
        }
    }
}

#[cfg(test)]
mod tests {
    use systrace_recording::proto::{Change, Facts, LedgerRow};

    use super::*;

    #[test]
    fn a_steady_job_ships_little_and_a_stalled_one_all_at_once_and_never_its_ledger_alone() {
        let (mut pace, start, mut counts) = (Pace::default(), Instant::now(), [[0; 2]; 3]);
        for second in 0..120 {
            let mut facts = Facts::default();
            let mode = [(0, Mode::Brief), (40, Mode::On)].into_iter().find(|it| it.0 == second);
            let change = |mode: Mode| Change {
                collector: DETAIL.into(),
                mode: mode.into(),
                ..<_>::default()
            };
            facts.changes.extend(mode.map(|(_, mode)| change(mode)));
            let step = LedgerRow { step: Some(second), end_ns: second * SECOND, ..<_>::default() };
            facts.rows.extend((second < 38).then_some(step));
            pace.see(&Chunk { time_ns: second * SECOND, facts: Some(facts), ..Chunk::default() });
            let now = start + Duration::from_secs(second);
            let due = pace.due(now);
            pace.note(due, now);
            if due != Due::Nothing {
                counts[second as usize / 40][usize::from(due == Due::Everything)] += 1;
            }
        }
        assert_eq!(counts, [[18, 2], [0, 40], [0, 8]]);
    }
}
