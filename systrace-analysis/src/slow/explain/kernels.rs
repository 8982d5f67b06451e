//! Comparing the kernels of one rank with the same kernels on its peers.

use std::{cmp::Reverse, sync::Arc};

use systrace_recording::{
    Role,
    device::{Gauge, POWER_LIMIT},
    words::{ms, plain_name},
};

use crate::{
    statistics::median,
    usage::{Total, Usage},
};

/// A kernel is compared only with peers that ran it about as often, as others may be different
/// stages of a pipeline, and run it on other shapes.
const ALIKE_COUNTS: f64 = 0.8;
/// The kernels that can be compared must make up this much of a rank's kernel time.
const COVERAGE: f64 = 0.6;
/// A clock is low if its peers' are this many times as high.
const FASTER_CLOCK: f64 = 1.08;
/// A device is at its power limit notably more than others if that is so in this many more of its readings.
const MORE_THROTTLED: f64 = 0.4;
const MAX_NAME_CHARS: usize = 60;

pub struct Slowness {
    pub ratio: f64,
    pub extra_ns: f64,
    /// The kernel that lost most, with its mean here and on the peers.
    worst: (Arc<str>, f64, f64),
}

/// How the kernels that `own` shares with its `peers` compare. `None` if too few are the same.
pub fn compare(own: &Usage, peers: &[&Usage]) -> Option<Slowness> {
    let mean_ns = |total: &Total| total.ns as f64 / total.count as f64;
    let (mut own_ns, mut usual_ns, mut worst) = (0.0, 0.0, None);
    for (key, total) in own.work.iter().filter(|((role, _), _)| *role == Role::Kernel) {
        let is_alike = |other: &&Total| {
            let (fewer, more) = (other.count.min(total.count), other.count.max(total.count));
            fewer as f64 >= ALIKE_COUNTS * more as f64
        };
        let theirs = peers.iter().filter_map(|peer| peer.work.get(key)).filter(is_alike);
        let usual = median(theirs.map(mean_ns));
        if usual == 0.0 {
            continue;
        }
        let expected_ns = usual * total.count as f64;
        (own_ns, usual_ns) = (own_ns + total.ns as f64, usual_ns + expected_ns);
        let rank = ((total.ns as f64 - expected_ns) as i64, Reverse(&key.1));
        if worst.as_ref().is_none_or(|(known, _)| rank > *known) {
            worst = Some((rank, (key.1.clone(), mean_ns(total), usual)));
        }
    }
    let (_, worst) = worst.filter(|_| own_ns >= COVERAGE * own.total(Role::Kernel).ns as f64)?;
    Some(Slowness { ratio: own_ns / usual_ns, extra_ns: own_ns - usual_ns, worst })
}

impl Slowness {
    pub fn describe(&self) -> String {
        let (name, own_ns, usual_ns) = &self.worst;
        let name = short_name(name);
        format!(
            "the same kernels take {:.2} times as long as on its peers: {name} takes {} µs against {}",
            self.ratio,
            ms(own_ns / 1e3),
            ms(usual_ns / 1e3)
        )
    }
}

fn short_name(kernel: &str) -> String {
    let name = plain_name(kernel);
    match name.char_indices().nth(MAX_NAME_CHARS) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name,
    }
}

/// The name and the share of its kernels' time of the largest kernel that `own` runs and none of `others` does.
pub fn extra_kernel(own: &Usage, others: &[&Usage]) -> Option<(String, f64)> {
    (!others.is_empty() && others.iter().all(|it| !it.work.is_empty())).then_some(())?;
    let is_extra = |key: &(Role, Arc<str>)| {
        key.0 == Role::Kernel && others.iter().all(|it| !it.work.contains_key(key))
    };
    let ((_, name), total) =
        own.work.iter().filter(|(key, _)| is_extra(key)).max_by_key(|(key, it)| (it.ns, &key.1))?;
    Some((short_name(name), total.ns as f64 / own.total(Role::Kernel).ns as f64))
}

/// What telemetry says of a device that seems slow, and what to do. Only a fault that it shows is
/// a reason to take the device out.
pub fn evidence_and_advice(own: &Usage, peers: &[&Usage]) -> (Vec<String>, String) {
    let faults = device_faults(own, peers);
    if !faults.is_empty() {
        return (
            faults,
            "check that device's cooling, power limit and errors, or take it out of the job".into(),
        );
    }
    let telemetry =
        if own.gauges.is_empty() { "there is no telemetry" } else { "telemetry shows no fault" };
    (
        vec![format!("{telemetry}, and larger inputs would look the same")],
        "see whether that rank gets larger inputs. If not, compare its device's clocks and temperature with the others'".into(),
    )
}

/// A sentence for each fault that telemetry shows in a device.
pub fn device_faults(own: &Usage, peers: &[&Usage]) -> Vec<String> {
    let Some(device) = own.main_device() else { return Vec::new() };
    let read = |usage: &Usage, gauge| usage.gauges.get(&(usage.main_device()?, gauge)).copied();
    let usual = |gauge| median(peers.iter().filter_map(|peer| Some(read(peer, gauge)?.mean())));
    let mut sentences = Vec::new();
    let reasons = Vec::from_iter(own.throttles.get(&device).into_iter().flatten().map(|it| &**it));
    // A healthy device that works flat out is at its power limit all the time.
    let is_unusual = |share: f64| match reasons.iter().all(|it| it.ends_with(POWER_LIMIT)) {
        true => !peers.is_empty() && share >= usual(Gauge::Throttled) + MORE_THROTTLED,
        false => true,
    };
    if let Some(throttled) = read(own, Gauge::Throttled).filter(|it| is_unusual(it.mean())) {
        let heat = read(own, Gauge::Temperature).map(|it| format!(", at up to {:.0} °C", it.most));
        sentences.push(format!(
            "device {device} was throttled in {:.0}% of the readings ({}){}",
            100.0 * throttled.mean(),
            reasons.join(", "),
            heat.unwrap_or_default()
        ));
    }
    if let (Some(clock), usual) = (read(own, Gauge::Clock).map(|it| it.mean()), usual(Gauge::Clock))
        && clock * FASTER_CLOCK < usual
    {
        sentences.push(format!("device {device} ran at {clock:.0} MHz, against {usual:.0}"));
    }
    let is_hardwares =
        |name: &str| crate::catalog::fault(name).is_none_or(|it| it.warns_from != Some(0));
    let incidents =
        own.incidents.iter().filter(|((its, name), _)| *its == device && is_hardwares(name));
    sentences.extend(
        incidents.map(|((_, name), count)| format!("its driver reported {count} × {name}")),
    );
    sentences
}
