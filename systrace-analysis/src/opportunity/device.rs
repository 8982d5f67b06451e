//! What a rank loses by the way in which it drives its device.

use systrace_recording::{Column, words};

use super::{Loss, MIN_SAMPLES};
use crate::profile::{Moment, Profile, stack_of};

/// Host and device take turns, where the faster could work behind the slower.
pub fn launch_blocking(profile: &Profile) -> Option<Loss> {
    let name = profile.rank.debug_variables.first()?;
    let device_ms = profile.column_ms(Column::DeviceWait);
    let ms = device_ms.min(profile.step_ms() - device_ms - profile.column_ms(Column::PeerWait));
    Some(Loss { ms, stack: None, detail: format!(", since {name} is set") })
}

/// Emptying the cache costs the driver's work, there and where the memory is allocated again.
/// `mistake` is the index of the entry whose frames empty it.
pub fn reallocation(profile: &Profile, mistake: usize) -> Option<Loss> {
    let is_emptying = |it: &&Moment| it.labels.mistake == Some(mistake);
    let emptying = profile.moments.iter().filter(is_emptying);
    (emptying.clone().count() >= MIN_SAMPLES).then_some(())?;
    let is_cost = |it: &&Moment| match is_emptying(it) {
        true => it.labels.is_in_memory_driver || it.column != Column::DeviceWait,
        false => it.labels.is_in_memory_driver && it.labels.mistake.is_none(),
    };
    let ms = profile.ms_of(profile.moments.iter().filter(is_cost));
    Some(Loss { ms, stack: stack_of(emptying), ..Loss::default() })
}

/// Only the calls that cross to the device can get faster, and only while it waits for them.
pub fn remote_device(profile: &Profile) -> Option<Loss> {
    let allowed = &profile.affinity.as_ref()?.cpus;
    let is_remote = |cpus: &[u32]| !cpus.is_empty() && !cpus.iter().any(|it| allowed.contains(it));
    let device = profile
        .devices
        .first()
        .filter(|_| profile.devices.iter().all(|it| is_remote(&it.local_cpus)))?;
    let [own, its] =
        [allowed, &device.local_cpus].map(|it| words::ranges(it.iter().copied().collect()));
    let calls = profile.moments.iter().filter(|it| it.column == Column::DeviceWait);
    Some(Loss {
        ms: if profile.runs_ahead() { 0.0 } else { profile.ms_of(calls) },
        stack: None,
        detail: format!(
            ": it may use only CPU {own}, and device {} is near CPU {its}",
            device.number
        ),
    })
}
