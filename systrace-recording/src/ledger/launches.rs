//! Waiting for a device inside launches.
//!
//! A host that runs ahead fills its device's queue, and then waits in each launch. A probe on
//! every launch would cost too much, so samples tell how long that takes.

use super::total;
use crate::{
    Column,
    proto::{LedgerRow, Share},
};

/// A step has few samples, so each estimate also uses the rows within this time of it.
const REACH_NS: u64 = 2_000_000_000;
/// A row with this many times the usual time has a checkpoint or the like, and stands for itself.
const OUTLIER: u64 = 3;
/// Rows on the other side of a change of this share are not used, if both sides have this many.
const CHANGE: f64 = 0.08;
const MIN_ROWS_PER_SIDE: f64 = 4.0;

/// Moves the time that samples found in launches to `device_wait`. `rows` are those of one
/// process, in order. Doing it again changes nothing.
pub fn move_launch_waits(rows: &mut [LedgerRow]) {
    // While `sched` is off, the time on a CPU is unexplained too.
    let running = |row: &LedgerRow| {
        if row.ns(Column::Running) > 0 { Column::Running } else { Column::Unexplained }
    };
    for alike in rows.chunk_by_mut(|one, next| running(one) == running(next)) {
        move_waits(alike, total::RUNNING_IN_LAUNCH, running(&alike[0]));
    }
    move_waits(rows, total::BLOCKED_IN_LAUNCH, Column::Unexplained);
}

impl LedgerRow {
    /// The time in launches that the launches' own work cannot explain, and only a full queue does.
    pub fn full_queue_ns(&self) -> u64 {
        // Launching takes at most a third of the time that a host runs.
        self.launch_wait_ns().saturating_sub(self.ns(Column::Running) / 2)
    }

    /// The time for which its device is known to have had work: in a synchronisation, or a full queue.
    pub fn device_backlog_ns(&self) -> u64 {
        let syncs_ns = self.ns(Column::DeviceWait).saturating_sub(self.launch_wait_ns());
        syncs_ns.saturating_add(self.full_queue_ns())
    }

    fn launch_wait_ns(&self) -> u64 {
        self.totals.get(total::LAUNCH_WAIT).copied().unwrap_or(0)
    }
}

fn move_waits(rows: &mut [LedgerRow], name: &str, from: Column) {
    if rows.iter().all(|row| !row.totals.contains_key(name)) {
        return;
    }
    let read = |row: &mut LedgerRow| (row.ns(from), row.totals.remove(name).unwrap_or(0));
    let times = Vec::from_iter(rows.iter_mut().map(read));
    let mut held = Vec::from_iter(times.iter().map(|&(held_ns, _)| held_ns));
    let usual_ns = *held.select_nth_unstable(times.len() / 2).1;
    let is_usual = |index: usize| times[index].0 / OUTLIER <= usual_ns && !rows[index].partial;

    // For the usual rows before each index: their number, their time in the column and in launches.
    let mut sums = vec![[0.0; 3]];
    for (index, &(held_ns, sampled_ns)) in times.iter().enumerate() {
        let more =
            [1.0, held_ns as f64, sampled_ns as f64].map(|it| it * f64::from(is_usual(index)));
        sums.push(std::array::from_fn(|it| sums[index][it] + more[it]));
    }
    let estimate = |(index, &(held_ns, sampled_ns)): (usize, &(u64, u64))| {
        let start_ns = rows[index].start_ns;
        let first = rows.partition_point(|row| row.start_ns.saturating_add(REACH_NS) < start_ns);
        let end = rows.partition_point(|row| row.start_ns <= start_ns.saturating_add(REACH_NS));
        let window =
            |from: usize, to: usize| std::array::from_fn(|it| sums[to][it] - sums[from][it]);
        let sides = [window(first, index + 1), window(index, end)];
        let [count, held, sampled] = own_side(sides, held_ns as f64).unwrap_or(window(first, end));
        // The host's own work is much the same in each step, and its waits take up the rest.
        let beyond_work = held_ns as f64 - (held - sampled).max(0.0) / count;
        let wait_ns = if is_usual(index) {
            beyond_work.min(OUTLIER as f64 * sampled / count) as u64
        } else {
            sampled_ns
        };
        // A column that is left with nothing would look as if it had not been measured.
        wait_ns.min(held_ns.saturating_sub(1))
    };
    let waits = Vec::from_iter(times.iter().enumerate().map(estimate));
    for (row, wait_ns) in rows.iter_mut().zip(waits).filter(|(_, wait_ns)| *wait_ns > 0) {
        *share_of(row, from) -= wait_ns;
        let waited_ns = share_of(row, Column::DeviceWait);
        *waited_ns = waited_ns.saturating_add(wait_ns);
        let total = row.totals.entry(total::LAUNCH_WAIT.into()).or_default();
        *total = total.saturating_add(wait_ns);
    }
}

/// If steps changed their length near a row that has `held_ns`, the sums of the side that it is like.
fn own_side(sides: [[f64; 3]; 2], held_ns: f64) -> Option<[f64; 3]> {
    let [before, after] = sides.map(|[count, held, _]| held / count);
    let has_changed = sides.iter().all(|[count, ..]| *count >= MIN_ROWS_PER_SIDE)
        && (before - after).abs() > CHANGE * before.min(after);
    has_changed.then(|| sides[usize::from((after - held_ns).abs() < (before - held_ns).abs())])
}

fn share_of(row: &mut LedgerRow, column: Column) -> &mut u64 {
    let index = row.shares.iter().position(|share| share.column() == column).unwrap_or_else(|| {
        row.shares.push(Share { column: column.into(), ns: 0 });
        row.shares.len() - 1
    });
    &mut row.shares[index].ns
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// Takes each step's running time and its samples in launches, and returns its `device_wait`.
    fn waits_ms(steps: impl Iterator<Item = (u64, u64)>) -> Vec<u64> {
        let mut end_ns = 0;
        let mut rows = Vec::from_iter(steps.map(|(running_ms, samples)| {
            let (start_ns, ns) = (end_ns, running_ms * MS);
            end_ns += ns;
            let shares = vec![Share { column: Column::Running.into(), ns }];
            let totals = [(total::RUNNING_IN_LAUNCH.into(), samples * 20 * MS)].into();
            LedgerRow { start_ns, end_ns, shares, totals, ..LedgerRow::default() }
        }));
        move_launch_waits(&mut rows);
        let once = rows.clone();
        move_launch_waits(&mut rows);
        assert_eq!(rows, once);
        for row in &rows {
            assert_eq!(row.shares.iter().map(|it| it.ns).sum::<u64>(), row.end_ns - row.start_ns);
        }
        rows.iter().map(|row| (row.ns(Column::DeviceWait) + MS / 2) / MS).collect()
    }

    #[test]
    fn the_few_samples_of_each_step_give_a_steady_wait() {
        let waits = waits_ms((0..300).map(|step| (60, 2 + step % 2)));
        assert!(waits.iter().all(|&ms| ms == 50), "{waits:?}");
    }

    #[test]
    fn a_wait_that_grows_is_not_taken_for_work() {
        let waits = waits_ms((0..200).map(|step| if step < 100 { (50, 2) } else { (90, 4) }));
        assert_eq!(waits, [[40; 100], [80; 100]].concat());
    }

    #[test]
    fn work_that_begins_is_not_spread_over_the_steps_before_it() {
        let waits = waits_ms((0..150).map(|step| if step < 100 { (50, 2) } else { (130, 0) }));
        assert!(
            waits[..100].iter().all(|&ms| ms >= 36) && waits[100..].iter().all(|&ms| ms <= 4),
            "{waits:?}"
        );
    }

    #[test]
    fn a_long_step_of_work_stays_work_and_leaves_its_neighbours_alone() {
        let waits = waits_ms((0..100).map(|step| (if step == 50 { 1000 } else { 50 }, 2)));
        assert_eq!(waits, [40; 100]);
    }

    #[test]
    fn a_host_that_is_never_found_in_a_launch_keeps_its_time() {
        assert_eq!(waits_ms((0..100).map(|step| (50 + step % 7, 0))), [0; 100]);
    }
}
