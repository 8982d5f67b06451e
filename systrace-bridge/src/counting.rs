//! Reading devices' hardware counters, for as long as a daemon has a probe for them.

use std::time::{Duration, Instant};

use systrace_common::activity::{PARTS_PER_WHOLE, Record, Sort};

use crate::{foreign, outbox::Outbox, probe::Probe};

const PERIOD: Duration = Duration::from_secs(1);

/// One vendor's counters. An error is a reason for the user.
pub trait Counters {
    fn start(&mut self) -> Result<(), String>;

    /// The shares since the last reading, or since the start.
    fn read(&mut self) -> Result<Vec<Share>, String>;

    fn stop(&mut self);
}

pub struct Share {
    pub device: u32,
    /// The name of its gauge.
    pub name: &'static str,
    /// From 0 to 1.
    pub value: f64,
}

pub struct Counting {
    outbox: Outbox,
    /// When the counters were last started or read. `None` while nobody asks for them.
    last: Option<Instant>,
    is_started: bool,
}

impl Counting {
    pub fn new() -> Self {
        Self { outbox: Outbox::new(Probe::Counters), last: None, is_started: false }
    }

    /// After a failure, the counters are started anew.
    pub fn round(&mut self, counters: &mut dyn Counters) {
        if Probe::Counters.listeners() == 0 {
            return self.stop(counters);
        }
        if self.last.is_some_and(|last| last.elapsed() < PERIOD) {
            return;
        }
        let outcome =
            if self.is_started { counters.read() } else { counters.start().map(|()| Vec::new()) };
        let (shares, fault) = match outcome {
            Ok(shares) => (shares, String::new()),
            Err(fault) => {
                counters.stop();
                (Vec::new(), fault)
            }
        };
        (self.last, self.is_started) = (Some(Instant::now()), fault.is_empty());

        let now_ns = foreign::now_ns(libc::CLOCK_BOOTTIME);
        let record = |Share { device, name, value }| {
            let bytes = (value * PARTS_PER_WHOLE as f64).round() as u64;
            (
                Record {
                    bytes,
                    ..crate::work(Sort::COUNTER_READING, now_ns..now_ns, device, 0_u64)
                },
                name,
            )
        };
        let state = (Record { sort: Sort::COUNTING_STATE, ..Record::default() }, &*fault);
        self.outbox.send_named(shares.into_iter().map(record).chain([state]));
    }

    pub fn stop(&mut self, counters: &mut dyn Counters) {
        self.last = None;
        if std::mem::take(&mut self.is_started) {
            counters.stop();
        }
    }
}
