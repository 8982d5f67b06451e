//! Which faults the readings of devices and the kernel's log show, and whom each hits.

use std::collections::BTreeMap;

use systrace_recording::{
    device::{Gauge, POWER_LIMIT},
    fault,
    proto::Fault,
};

use super::{
    Member,
    kernel_log::{DeviceName, Logged},
    reader::{Link, Reading},
};
use crate::collectors::lasting::LastingFaults;

/// An idle device lowers its clock and its link's speed by itself.
const BUSY_PERCENT: f64 = 50.0;

#[derive(Default)]
pub struct DeviceFaults {
    /// By number.
    devices: BTreeMap<u32, Known>,
    /// By model, the best link that one has been seen with.
    best_links: BTreeMap<String, Link>,
    lasting: LastingFaults,
}

#[derive(Default)]
struct Known {
    bus_id: String,
    physical_id: Option<u32>,
    /// The traced processes that were last seen to use it. One that a fault has ended is no longer listed.
    users: Vec<Member>,
    errors: Option<f64>,
    is_lost: bool,
    /// It has been read while it was not lost, so its users are known.
    has_answered: bool,
}

impl DeviceFaults {
    /// Takes the readings of one vendor. With `has_log`, that tells of Xid errors, and better.
    pub fn see(&mut self, readings: &[Reading], members: &[Member], has_log: bool) -> Vec<Fault> {
        for reading in readings {
            let best = self.best_links.entry(reading.model.clone()).or_default();
            *best = reading.link.into_iter().chain(reading.best_link).fold(*best, Link::best);
        }
        let (mut faults, mut present) = (Vec::new(), Vec::new());
        let is_any_ours = self.has_users();
        for reading in readings {
            let known = self.devices.entry(reading.number).or_default();
            let uses_it = |member: &&Member| reading.processes.contains_key(&member.pid);
            let users = Vec::from_iter(members.iter().filter(uses_it).copied());
            let news = known.update(reading, has_log);
            let others = reading.processes.len().saturating_sub(users.len());
            let lasting = lasting(reading, self.best_links[&reading.model], others);
            let (part, time_ns) = (known.part(reading.number), reading.time_ns);
            for user in &users {
                let fault =
                    |name: &str| Fault { process: user.id, ..Fault::new(name, &part, time_ns) };
                present.extend(
                    lasting.iter().map(|(name, it)| Fault { detail: it.clone(), ..fault(name) }),
                );
            }
            if !users.is_empty() {
                known.users = users;
            }
            for (name, pid) in news {
                let fault = Fault { count: 1, ..Fault::new(&name, &part, time_ns) };
                // A lost device lists no processes. One that never did may be the job's.
                let may_be_ours = known.users.is_empty() && !(known.has_answered && is_any_ours);
                if known.is_lost && may_be_ours {
                    faults.push(fault);
                } else {
                    faults.extend(known.spread(fault, pid));
                }
            }
        }
        faults.extend(self.lasting.update(present));
        faults
    }

    /// A line of the log, for each process that it hits.
    pub fn place(&self, logged: Logged, members: &[Member]) -> Vec<Fault> {
        let Logged { mut fault, device, pid } = logged;
        let Some(name) = device else { return vec![fault] };
        let device = self.devices.iter().find(|(_, it)| it.is_called(&name));
        fault.part = device.map_or_else(|| name.to_string(), |(&number, it)| it.part(number));
        let blamed = members.iter().find(|it| Some(it.pid) == pid);
        // The process that a driver names for a hardware error is only the one that ran into it.
        let others = device.map_or(Vec::new(), |(_, it)| it.spread(fault.clone(), None));
        let others = others.into_iter().filter(|it| Some(it.process) != blamed.map(|it| it.id));
        let detail = if pid.is_some() { fault::OF_ANOTHER_PROCESS } else { "" };
        let mut faults = Vec::from_iter(others.map(|it| Fault { detail: detail.into(), ..it }));
        faults.extend(blamed.map(|it| Fault { process: it.id, ..fault.clone() }));
        // No driver lists a device that was lost before the attach, so it may be the job's.
        let may_be_ours = match (device, name) {
            (None, DeviceName::Bus(_)) => true,
            (None, DeviceName::PhysicalId(_)) => !self.has_users(),
            (Some(_), _) => fault.name == fault::DEVICE_LOST && !self.has_users(),
        };
        if faults.is_empty() && may_be_ours {
            faults.push(fault);
        }
        faults
    }

    fn has_users(&self) -> bool {
        self.devices.values().any(|it| !it.users.is_empty())
    }
}

impl Known {
    fn is_called(&self, name: &DeviceName) -> bool {
        match name {
            DeviceName::Bus(address) => is_same_device(&self.bus_id, address),
            DeviceName::PhysicalId(id) => self.physical_id == Some(*id),
        }
    }

    fn part(&self, number: u32) -> String {
        match &*self.bus_id {
            "" => format!("device {number}"),
            bus_id => format!("device {number} ({bus_id})"),
        }
    }

    /// Returns what has happened since the last reading, each with its pid if it concerns only one.
    fn update(&mut self, reading: &Reading, has_log: bool) -> Vec<(String, Option<u32>)> {
        let incidents =
            reading.incidents.iter().filter(|it| !(has_log && it.name.starts_with("Xid")));
        let mut news = Vec::from_iter(incidents.map(|it| (it.name.clone(), it.pid)));
        let errors = reading.gauges.get(&Gauge::Errors).copied();
        // The count falls when the driver is loaded again.
        if self.errors.is_some() && errors > self.errors {
            news.push((fault::UNCORRECTED_ERRORS.into(), None));
        }
        if reading.is_lost && !self.is_lost {
            news.push((fault::DEVICE_LOST.into(), None));
        }
        (self.errors, self.is_lost) = (errors.or(self.errors), reading.is_lost);
        self.has_answered |= !reading.is_lost;
        self.physical_id = reading.physical_id.or(self.physical_id);
        if !reading.bus_id.is_empty() {
            self.bus_id.clone_from(&reading.bus_id);
        }
        news
    }

    /// `fault` for each of its users, or only for the one with `pid`.
    fn spread(&self, fault: Fault, pid: Option<u32>) -> Vec<Fault> {
        let hit = self.users.iter().filter(|it| pid.is_none_or(|pid| pid == it.pid));
        hit.map(|it| Fault { process: it.id, ..fault.clone() }).collect()
    }
}

/// The names and details of what is wrong with a device now. `others` are its untraced processes.
fn lasting(reading: &Reading, best: Link, others: usize) -> Vec<(&'static str, String)> {
    let is_busy = reading.gauges.get(&Gauge::Utilisation).is_some_and(|it| *it >= BUSY_PERCENT);
    let reasons = reading.throttles.iter().flatten().filter(|it| !it.ends_with(POWER_LIMIT));
    let reasons = Vec::from_iter(reasons.map(String::as_str)).join(", ");
    let link = reading.link.filter(|it| is_busy && *it != best);
    let plural = if others == 1 { "" } else { "es" };
    [
        (is_busy && !reasons.is_empty()).then_some((fault::THROTTLED, reasons)),
        link.map(|link| (fault::SLOW_LINK, format!("{link} in place of {best}"))),
        (others > 0).then(|| (fault::SHARED, format!("{others} other process{plural}"))),
        reading.bad_memory.clone().map(|state| (fault::BAD_MEMORY, state)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Drivers write the domain with four digits or eight, and may leave the function out.
fn is_same_device(one: &str, other: &str) -> bool {
    let numbers = |address: &str| {
        let parts = address.split('.').next()?.split(':');
        parts.map(|it| u32::from_str_radix(it, 16).ok()).collect::<Option<Vec<_>>>()
    };
    numbers(one).is_some() && numbers(one) == numbers(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMBERS: [Member; 2] = [Member { id: 1, pid: 101 }, Member { id: 2, pid: 102 }];

    /// Both members use device 0. Device 1 is another job's.
    fn readings(second: u64) -> Vec<Reading> {
        let reading = |(number, pids): (u32, &[u32])| Reading {
            number,
            time_ns: second * 1_000_000_000,
            bus_id: format!("0000:1{number}:00.0"),
            gauges: [(Gauge::Utilisation, 99.0), (Gauge::Errors, 7.0)].into(),
            throttles: Some(vec![POWER_LIMIT.into()]),
            link: Some(Link { lanes: 16, generation: 5 }),
            processes: pids.iter().map(|&pid| (pid, None)).collect(),
            ..Reading::default()
        };
        [(0, &[101, 102][..]), (1, &[900])].map(reading).into()
    }

    /// What the first member gets if `change` applies to device 0 from the third second on.
    fn seen(change: impl Fn(&mut Reading)) -> Vec<String> {
        let mut faults = DeviceFaults::default();
        let all = (0..8).flat_map(|second| {
            let mut readings = readings(second);
            (second >= 3).then(|| change(&mut readings[0]));
            faults.see(&readings, &MEMBERS, true)
        });
        all.filter(|it| it.process == 1).map(|it| format!("{}: {}", it.name, it.detail)).collect()
    }

    #[test]
    fn only_a_change_for_the_worse_is_a_fault() {
        assert_eq!(seen(|_| {}), [""; 0]);
        assert_eq!(seen(|it| it.set(Gauge::Errors, Some(0), 1.0)), [""; 0]);
        assert_eq!(seen(|it| it.set(Gauge::Errors, Some(8), 1.0)), ["uncorrected errors: "]);
        assert_eq!(
            seen(|it| it.throttles = Some(vec!["temperature".into()])),
            ["throttled: temperature"]
        );
        assert_eq!(seen(|it| _ = it.processes.insert(900, None)), ["shared: 1 other process"]);
        assert_eq!(
            seen(|it| *it = Reading { is_lost: true, ..Reading::new(0) }),
            ["device lost: "]
        );
        let narrow = |it: &mut Reading| it.link = Some(Link { lanes: 4, generation: 5 });
        assert_eq!(seen(narrow), ["slow link: PCIe 5 x4 in place of PCIe 5 x16"]);
        assert_eq!(seen(|it| (narrow(it), it.set(Gauge::Utilisation, Some(0), 1.0)).0), [""; 0]);
    }

    #[test]
    fn a_lost_device_without_users_counts_unless_it_is_known_to_be_another_jobs() {
        let lost_from = |first: u64, members: &[Member]| {
            let mut faults = DeviceFaults::default();
            let see = |second| {
                let mut readings = readings(second);
                readings[1].is_lost = second >= first;
                faults.see(&readings, members, true)
            };
            (0..3).flat_map(see).count()
        };
        assert_eq!([lost_from(0, &MEMBERS), lost_from(1, &MEMBERS), lost_from(1, &[])], [1, 0, 1]);
    }

    #[test]
    fn a_line_of_the_log_hits_the_users_of_its_device() {
        let mut faults = DeviceFaults::default();
        faults.see(&readings(0), &MEMBERS, true);
        let hit = |bus: &str, pid| {
            let device = Some(DeviceName::Bus(bus.into()));
            let logged = Logged { fault: Fault::new("Xid 1", "", 0), device, pid };
            let placed = faults.place(logged, &MEMBERS).into_iter();
            Vec::from_iter(placed.map(|it| (it.process, it.detail.is_empty())))
        };
        assert_eq!(hit("00000000:10:00", None), [(1, true), (2, true)]);
        assert_eq!(hit("0000:10:00", Some(101)), [(2, false), (1, true)]);
        assert_eq!(hit("0000:11:00", Some(900)), []);
        assert_eq!(hit("0000:77:00", None), [(0, true)]);
    }
}
