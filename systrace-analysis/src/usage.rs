//! The sums of what the devices of one process did.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use systrace_recording::{Event, Kind, Role, arg, device::Gauge};

/// A compiler can give every kernel a new name. Names beyond this many are counted as one.
const MAX_NAMES: usize = 8192;
const OTHERS: &str = "(others)";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total {
    pub count: u64,
    pub ns: u64,
    /// The bytes and the time of the work whose size is known.
    pub bytes: u64,
    pub sized_ns: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Readings {
    sum: f64,
    count: f64,
    pub most: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// By role and name.
    pub work: HashMap<(Role, Arc<str>), Total>,
    /// What the host passed to collectives.
    pub enqueued_bytes: u64,
    /// By device.
    pub gauges: BTreeMap<(u64, Gauge), Readings>,
    /// By device, why it was throttled.
    pub throttles: BTreeMap<u64, BTreeSet<Arc<str>>>,
    /// By device and name, how often its driver reported something.
    pub incidents: BTreeMap<(u64, Arc<str>), u64>,
}

impl Total {
    fn merge(&mut self, more: &Self) {
        self.count += more.count;
        self.ns = self.ns.saturating_add(more.ns);
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.sized_ns = self.sized_ns.saturating_add(more.sized_ns);
    }
}

impl Readings {
    pub fn mean(&self) -> f64 {
        self.sum / self.count
    }

    fn merge(&mut self, more: &Self) {
        (self.sum, self.count) = (self.sum + more.sum, self.count + more.count);
        self.most = self.most.max(more.most);
    }
}

impl Usage {
    pub fn takes(event: &Event) -> bool {
        event.role() == Some(Role::Collective)
            || event.tid == 0 && event.arg(arg::DEVICE).is_some()
            || event.is_on_device()
    }

    pub fn add(&mut self, event: &Event) {
        let device = || event.number(arg::DEVICE).filter(|_| event.tid == 0);
        match event.kind {
            Kind::Span { role, end_ns: Some(end_ns), .. } if event.is_on_device() => {
                let (ns, bytes) = (end_ns - event.start_ns, event.number(arg::BYTES));
                let sized_ns = bytes.map_or(0, |_| ns);
                let total = Total { count: 1, ns, bytes: bytes.unwrap_or(0), sized_ns };
                self.add_work((role, event.name.clone()), &total);
            }
            Kind::Span { role: Role::Collective, .. } if event.arg(arg::CALL).is_some() => {
                let bytes = event.number(arg::BYTES).unwrap_or(0);
                self.enqueued_bytes = self.enqueued_bytes.saturating_add(bytes);
            }
            Kind::Counter { value, .. } => {
                let Some(key) = device().zip(Gauge::named(&event.name)) else { return };
                self.add_readings(key, Readings { sum: value, count: 1.0, most: value });
                for reason in event.text(arg::REASONS).iter().flat_map(|all| all.split(", ")) {
                    self.throttles.entry(key.0).or_default().insert(reason.into());
                }
            }
            Kind::Instant { .. } if let Some(device) = device() => {
                *self.incidents.entry((device, event.name.clone())).or_default() += 1;
            }
            _ => {}
        }
    }

    pub fn total(&self, role: Role) -> Total {
        let mut sum = Total::default();
        self.work.iter().filter(|((its, _), _)| *its == role).for_each(|(_, it)| sum.merge(it));
        sum
    }

    /// A process often has a little memory on other devices, such as the first.
    pub fn main_device(&self) -> Option<u64> {
        let held =
            |device| self.gauges.get(&(device, Gauge::ProcessMemory)).map(|it| it.most as u64);
        self.gauges.keys().map(|&(device, _)| device).rev().max_by_key(|&device| held(device))
    }

    pub fn merge(&mut self, more: &Self) {
        more.work.iter().for_each(|(key, total)| self.add_work(key.clone(), total));
        self.enqueued_bytes = self.enqueued_bytes.saturating_add(more.enqueued_bytes);
        more.gauges.iter().for_each(|(&key, &readings)| self.add_readings(key, readings));
        for (&device, reasons) in &more.throttles {
            self.throttles.entry(device).or_default().extend(reasons.iter().cloned());
        }
        for (key, count) in &more.incidents {
            *self.incidents.entry(key.clone()).or_default() += count;
        }
    }

    fn add_work(&mut self, key: (Role, Arc<str>), total: &Total) {
        let has_room = self.work.len() < MAX_NAMES || self.work.contains_key(&key);
        let key = if has_room { key } else { (key.0, OTHERS.into()) };
        self.work.entry(key).or_default().merge(total);
    }

    fn add_readings(&mut self, key: (u64, Gauge), readings: Readings) {
        self.gauges.entry(key).and_modify(|known| known.merge(&readings)).or_insert(readings);
    }
}
