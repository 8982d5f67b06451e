//! Faults that last, such as a throttled device. A poll finds them again and again.

use std::collections::BTreeMap;

use systrace_recording::{fault::REPEAT_NS, proto::Fault};

/// A fault that ends sooner is not recorded.
const MIN_LENGTH_NS: u64 = 1_900_000_000;

/// By process, name, part and detail: when each was first found, and when it was last recorded.
#[derive(Default)]
pub struct LastingFaults(BTreeMap<(u32, [String; 3]), (u64, Option<u64>)>);

impl LastingFaults {
    /// Takes all that are there now, and returns those that are due to be recorded.
    pub fn update(&mut self, present: Vec<Fault>) -> Vec<Fault> {
        let (mut before, mut due) = (std::mem::take(&mut self.0), Vec::new());
        for fault in present {
            let key = (fault.process, [&fault.name, &fault.part, &fault.detail].map(String::clone));
            let (since_ns, mut recorded_ns) = before.remove(&key).unwrap_or((fault.time_ns, None));
            if fault.time_ns >= recorded_ns.map_or(since_ns + MIN_LENGTH_NS, |ns| ns + REPEAT_NS) {
                let time_ns = recorded_ns.map_or(since_ns, |_| fault.time_ns);
                recorded_ns = Some(time_ns);
                due.push(Fault { time_ns, ..fault });
            }
            self.0.insert(key, (since_ns, recorded_ns));
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_recorded_from_its_start_once_it_has_lasted_and_then_every_ten_seconds() {
        let mut lasting = LastingFaults::default();
        let recorded = (0..40).flat_map(|second| {
            let is_there = second == 1 || (5..27).contains(&second);
            let fault = is_there.then(|| Fault::new("hot", "device 0", second * 1_000_000_000));
            lasting.update(Vec::from_iter(fault))
        });
        assert_eq!(Vec::from_iter(recorded.map(|it| it.time_ns / 1_000_000_000)), [5, 15, 25]);
    }
}
