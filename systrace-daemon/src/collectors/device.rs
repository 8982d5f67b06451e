//! The `device` collector: the bridge's batches become kernels, copies, collectives and launches.
//! Those of `device-counters` come this way too.

use std::{collections::BTreeMap, sync::Arc};

use systrace_common::{
    activity::{Activity, PARTS_PER_WHOLE, Record, Sort, records},
    event::Kind,
};
use systrace_recording::{
    Event, Role,
    device::{self, ACTIVITY, Gauge, Work},
    proto::loss::Cause,
};

use super::{Context, Handler, Output, Setup, telemetry};
use crate::{
    kernel::KernelEvent,
    stacks::{Cache, demangle},
};

const UNNAMED: &str = "(name lost)";
const MAX_NAMES: usize = 1 << 14;
/// More than a device's queues hold.
const MAX_LAUNCHES: usize = 1 << 16;
/// No work waits or runs for longer, so such times are on another clock.
const MAX_AGE_NS: u64 = 86_400_000_000_000;
/// A device's clock is only so close to the host's.
const MAX_LEAD_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Device {
    process: u32,
    /// By hash, with the role of a kernel of that name.
    names: Cache<u64, (Arc<str>, Role), MAX_NAMES>,
    /// Start times by correlation. They stay after use, as a graph's launch has many kernels.
    launches: Cache<u64, u64, MAX_LAUNCHES>,
    /// By collector, why the bridge does not record for it, as it last reported.
    faults: BTreeMap<&'static str, Vec<u8>>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Device::new(setup.process))
}

impl Handler for Device {
    fn handle(&mut self, event: &KernelEvent<'_>, _: &mut Context<'_>, out: &mut Vec<Output>) {
        if event.header.kind == Kind::ACTIVITY
            && let Some(activity) = event.read()
        {
            self.add_batch(activity, out);
        }
    }
}

impl Device {
    pub fn new(process: u32) -> Self {
        Self { process, ..Self::default() }
    }

    fn add_batch(&mut self, activity: &Activity, out: &mut Vec<Output>) {
        let now_ns = activity.header.time_ns;
        let plausible = now_ns.saturating_sub(MAX_AGE_NS)..now_ns + MAX_LEAD_NS;
        let mut taken = 0;
        for (record, text) in records(&activity.batch) {
            match record.sort {
                Sort::STATE | Sort::COUNTING_STATE => {
                    let collector =
                        if record.sort == Sort::STATE { ACTIVITY } else { telemetry::COUNTERS };
                    if self.faults.insert(collector, text.into()).unwrap_or_default() != text {
                        let reason = String::from_utf8_lossy(text).into();
                        out.push(Output::BridgeFault { collector, reason });
                    }
                }
                Sort::COUNTER_READING if plausible.contains(&record.end_ns) => {
                    let missed = Output::missed(
                        telemetry::COUNTERS,
                        Cause::DeviceDropped,
                        1,
                        now_ns..now_ns,
                    );
                    out.push(
                        self.reading(record, text)
                            .map_or(missed, |it| Output::RecordOnly(it, None)),
                    )
                }
                Sort::KERNEL | Sort::COPY | Sort::COLLECTIVE | Sort::LAUNCH
                    if plausible.contains(&record.start_ns)
                        && plausible.contains(&record.end_ns) =>
                {
                    out.push(self.convert(record, text));
                    taken += 1;
                }
                _ => {}
            }
        }
        let count = activity.count.saturating_sub(taken).min(u32::MAX.into());
        let missed = Output::missed(ACTIVITY, Cause::DeviceDropped, count, now_ns..now_ns);
        out.extend((count > 0).then_some(missed));
    }

    fn reading(&self, record: &Record, name: &[u8]) -> Option<Event> {
        let gauge = Gauge::percent_named(str::from_utf8(name).ok()?)?;
        // The counters are not all read at one instant, so a share can be a little over the whole.
        let percent = (100.0 * record.bytes as f64 / PARTS_PER_WHOLE as f64).min(100.0);
        let is_sound = record.bytes <= PARTS_PER_WHOLE + PARTS_PER_WHOLE / 20;
        is_sound.then(|| gauge.reading(self.process, record.place, record.end_ns, percent))
    }

    fn convert(&mut self, record: &Record, text: &[u8]) -> Output {
        let &Record { start_ns, end_ns, correlation, bytes, stream, place, sort, .. } = record;
        let (name, kernels_role) = self.name(record.name, text);
        let role = match sort {
            Sort::KERNEL => kernels_role,
            Sort::COPY => Role::Copy,
            Sort::COLLECTIVE => Role::Collective,
            _ => {
                self.launches.get_or_insert(correlation, || start_ns);
                let launch =
                    device::launch(self.process, place, name, start_ns..end_ns, correlation);
                return Output::Launch(launch);
            }
        };
        let correlation = Some(correlation).filter(|&it| it != 0);
        let work = Work {
            role,
            name,
            times: start_ns..end_ns,
            device: Some(place.into()),
            stream: Some(stream),
            correlation,
            bytes: Some(bytes).filter(|&bytes| bytes != 0),
            launched_ns: correlation.and_then(|id| self.launches.get(&id).copied()),
        };
        Output::OnDevice(work.into_event(self.process))
    }

    fn name(&mut self, hash: u64, text: &[u8]) -> (Arc<str>, Role) {
        if let Some(known) = self.names.get(&hash) {
            return known.clone();
        }
        if text.is_empty() {
            return (UNNAMED.into(), Role::Kernel);
        }
        let name = demangle(text);
        let role = device::role_of_kernel(&name);
        self.names.insert(hash, (name, role), 1).clone()
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable as _;
    use proptest::{prelude::*, test_runner::RngSeed};
    use systrace_recording::arg;

    use super::*;

    const NOW_NS: u64 = 5000;

    fn handle(device: &mut Device, count: u64, records: &[(Record, &[u8])]) -> Vec<Output> {
        let mut bytes = Vec::new();
        for &(record, text) in records {
            bytes.extend(bytemuck::bytes_of(&Record { text_bytes: text.len() as u16, ..record }));
            bytes.extend(text);
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        let mut activity = Activity { count, ..Activity::zeroed() };
        activity.header.time_ns = NOW_NS;
        bytemuck::cast_slice_mut(&mut activity.batch)[..bytes.len()].copy_from_slice(&bytes);
        let mut out = Vec::new();
        device.add_batch(&activity, &mut out);
        out
    }

    fn record(sort: Sort, start_ns: u64, name: u64) -> Record {
        Record { sort, start_ns, end_ns: start_ns + 10, correlation: 7, name, ..Record::default() }
    }

    #[test]
    fn work_gets_its_launch_and_its_name_from_earlier_batches() {
        let mut device = Device::new(1);
        let first = [
            (record(Sort::LAUNCH, 100, 1), &b"launch"[..]),
            (record(Sort::KERNEL, 130, 2), b"_Z13ncclDevKerneli"),
        ];
        handle(&mut device, 2, &first);
        let out = handle(
            &mut device,
            2,
            &[(record(Sort::KERNEL, 150, 2), b""), (record(Sort::KERNEL, 170, 3), b"")],
        );
        let seen = out
            .iter()
            .filter_map(Output::event)
            .map(|it| (&*it.name, it.role(), it.number(arg::QUEUED)));
        let expected = [
            ("ncclDevKernel(int)", Some(Role::Collective), Some(50)),
            (UNNAMED, Some(Role::Kernel), Some(70)),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }

    #[test]
    fn what_is_dropped_unreadable_or_on_another_clock_is_counted() {
        let out = handle(&mut Device::new(1), 43, &[(record(Sort::COPY, 1 << 60, 1), b"copy")]);
        assert!(matches!(out[..], [Output::Missed { count: 43, .. }]), "{out:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_batch_gives_spans_that_end_after_they_start(words in prop::collection::vec(0..8_u64, 0..200)) {
            let mut activity = Activity::zeroed();
            // The sort and the length of the text are in the upper half of a word.
            let spread = words.iter().enumerate().map(|(index, &word)| word << [0, 32, 48][index % 3]);
            activity.batch.iter_mut().zip(spread).for_each(|(slot, word)| *slot = word);
            let mut out = Vec::new();
            Device::new(1).add_batch(&activity, &mut out);
            prop_assert!(out.iter().filter_map(Output::event).all(|it| it.end_ns() >= Some(it.start_ns)));
        }
    }
}
