//! rocprofiler-sdk's device counting, from ROCm 7.
//!
//! Merely setting it up makes a queue on every GPU and can take the driver's lock for profilers, and
//! that can be done only as the job starts. So the job's environment has to ask for it.

use std::{
    collections::BTreeMap,
    env,
    ffi::{c_char, c_void},
    ptr, slice,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{Agent, names};
use crate::{
    counting::{Counters, Share},
    foreign::{self, catch_panic, check, functions},
};

const VARIABLE: &str = "SYSTRACE_DEVICE_COUNTERS";
const NO_BUFFER: u64 = 0;
const INFO_VERSION: u32 = 1;
/// There is a value for each unit of the device that has the counter.
const MAX_VALUES: usize = 4096;
/// MI200 and later have these, and can count them together. The first is the clock.
const COUNTERS: [&str; 4] =
    ["GRBM_COUNT", "SQ_BUSY_CU_CYCLES", "SQ_WAVE_CYCLES", "SQ_VALU_MFMA_BUSY_CYCLES"];
/// `SQ_WAVE_CYCLES` counts once for this many cycles.
const CYCLES_PER_WAVE_COUNT: f64 = 4.0;

type OnStart = unsafe extern "C" fn(u64, u64, unsafe extern "C" fn(u64, u64) -> i32, *mut c_void);
type OnCounters = unsafe extern "C" fn(u64, *const u64, usize, *mut c_void) -> i32;

functions!(Api {
    configure = c"rocprofiler_configure_device_counting_service"(u64, u64, u64, OnStart, *mut c_void);
    list = c"rocprofiler_iterate_agent_supported_counters"(u64, OnCounters, *mut c_void);
    describe = c"rocprofiler_query_counter_info"(u64, u32, *mut Info);
    combine = c"rocprofiler_create_counter_config"(u64, *const u64, usize, *mut u64);
    sample = c"rocprofiler_sample_device_counting_service"(u64, u64, u32, *mut Value, *mut usize);
    counter_of = c"rocprofiler_query_record_counter_id"(u64, *mut u64);
});

/// The configuration of the context that is being started, which asks for it in a callback.
static STARTING: AtomicU64 = AtomicU64::new(0);

/// `rocprofiler_counter_info_v0_t`.
#[repr(C)]
struct Info {
    _id: u64,
    name: *const c_char,
    _rest: [u64; 4],
}

/// `rocprofiler_counter_record_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Value {
    id: u64,
    total: f64,
    _rest: [u64; 3],
}

pub struct DeviceCounters(Result<Service, String>);

struct Service {
    tool: &'static super::Api,
    api: Api,
    devices: Vec<Device>,
}

/// A start fails for a GPU that the process cannot see, so each has a context of its own.
struct Device {
    agent: Agent,
    context: u64,
    /// The ids of [`COUNTERS`], and their configuration once that is made.
    configured: Option<([u64; COUNTERS.len()], u64)>,
    /// By id, each value's total since the start. `None` while it is stopped.
    totals: Option<BTreeMap<u64, f64>>,
}

impl Default for DeviceCounters {
    fn default() -> Self {
        Self(Err("the bridge could not be set up".into()))
    }
}

impl DeviceCounters {
    pub(super) fn set_up(tool: &'static super::Api, library: *mut c_void) -> Self {
        Self(Service::set_up(tool, library))
    }

    fn service(&mut self) -> Result<&mut Service, String> {
        self.0.as_mut().map_err(|reason| reason.clone())
    }
}

impl Service {
    fn set_up(tool: &'static super::Api, library: *mut c_void) -> Result<Self, String> {
        if env::var_os(VARIABLE).is_none_or(|value| value != "1") {
            return Err(format!("on AMD, the job has to be started with {VARIABLE}=1"));
        }
        let api = Api::find(library).map_err(|reason| format!("that needs ROCm 7: {reason}"))?;
        let device = |agent: Agent| {
            let mut context = 0;
            // SAFETY: each call has the arguments that its header asks for.
            unsafe {
                check("creating a context", (tool.create_context)(&raw mut context))?;
                let status = (api.configure)(
                    context,
                    NO_BUFFER,
                    agent.handle,
                    set_config_on_start,
                    ptr::null_mut(),
                );
                check("setting up device counting", status)?;
            }
            Ok(Device { agent, context, configured: None, totals: None })
        };
        let agents = Vec::from_iter(names().devices.values().copied());
        let devices = agents.into_iter().map(device).collect::<Result<_, String>>()?;
        Ok(Self { tool, api, devices })
    }
}

unsafe extern "C" fn set_config_on_start(
    context: u64,
    _: u64,
    set: unsafe extern "C" fn(u64, u64) -> i32,
    _: *mut c_void,
) {
    // SAFETY: it is for this callback to call.
    unsafe { set(context, STARTING.load(Relaxed)) };
}

unsafe extern "C" fn append_counter_ids(
    _: u64,
    ids: *const u64,
    count: usize,
    all: *mut c_void,
) -> i32 {
    // SAFETY: the library passes so many ids, and the vector that `configure` gave it.
    catch_panic(|| unsafe {
        let ids = if count == 0 { &[] } else { slice::from_raw_parts(ids, count) };
        (*all.cast::<Vec<u64>>()).extend(ids)
    });
    0
}

impl Device {
    fn configure(&self, api: &Api) -> Result<([u64; COUNTERS.len()], u64), String> {
        let (mut all, mut ids, mut config) = (Vec::<u64>::new(), [0; _], 0);
        // SAFETY: each call has the arguments that its header asks for.
        unsafe {
            check(
                "listing counters",
                (api.list)(self.agent.handle, append_counter_ids, (&raw mut all).cast()),
            )?;
            for (id, name) in ids.iter_mut().zip(COUNTERS) {
                let has_the_name = |&&id: &&u64| {
                    let mut info = Info { _id: 0, name: ptr::null(), _rest: [0; _] };
                    (api.describe)(id, INFO_VERSION, &raw mut info) == 0
                        && foreign::bytes(info.name) == name.as_bytes()
                };
                *id = *all.iter().find(has_the_name).ok_or(format!("its GPU has no {name}"))?;
            }
            let status = (api.combine)(self.agent.handle, ids.as_ptr(), ids.len(), &raw mut config);
            check("combining counters", status)?;
        }
        Ok((ids, config))
    }

    fn read(&mut self, api: &Api) -> Result<Vec<Share>, String> {
        let (Some((ids, _)), Some(totals)) = (self.configured, &mut self.totals) else {
            return Ok(Vec::new());
        };
        let (mut values, mut count) = (vec![Value::default(); MAX_VALUES], MAX_VALUES);
        // SAFETY: it writes no more than `count` values.
        let status =
            unsafe { (api.sample)(self.context, 0, 0, values.as_mut_ptr(), &raw mut count) };
        check("reading counters", status)?;
        let mut rises = ids.map(|_| Vec::new());
        for &Value { id, total, .. } in values.iter().take(count) {
            let mut counter = 0;
            // SAFETY: it only writes `counter`.
            unsafe { (api.counter_of)(id, &raw mut counter) };
            if let Some(index) = ids.iter().position(|&it| it == counter) {
                rises[index].push(total - totals.insert(id, total).unwrap_or(0.0));
            }
        }
        if rises.iter().any(|rises| rises.is_empty() || rises.iter().any(|&rise| rise < 0.0)) {
            return Err("a counter was reset, as when another process counts on that GPU".into());
        }

        let cycles = rises[0].iter().copied().fold(0.0, f64::max);
        let [_, busy, waves, matrix] = rises.map(|rises| rises.iter().sum::<f64>());
        let Agent { number: device, compute_units, simds, waves_per_compute_unit, .. } = self.agent;
        let room = f64::from(compute_units) * f64::from(waves_per_compute_unit);
        let shares = [
            ("SM activity", busy / f64::from(compute_units)),
            ("SM occupancy", CYCLES_PER_WAVE_COUNT * waves / room),
            ("tensor activity", matrix / f64::from(simds)),
        ];
        let shares = shares.map(|(name, used)| Share { device, name, value: used / cycles });
        Ok(shares.into_iter().filter(|share| share.value.is_finite()).collect())
    }
}

impl Counters for DeviceCounters {
    /// Each rank sees all of a node's GPUs, and two that count on one would reset each other's counters.
    fn start(&mut self) -> Result<(), String> {
        let Service { tool, api, devices } = self.service()?;
        let used = names().used.clone();
        let is_due = |it: &&mut Device| it.totals.is_none() && used.contains(&it.agent.handle);
        for device in devices.iter_mut().filter(is_due) {
            let configured = device.configured.map_or_else(|| device.configure(api), Ok)?;
            STARTING.store(configured.1, Relaxed);
            // A start that fails leaves its context active, so it has to be stopped too.
            (device.configured, device.totals) = (Some(configured), Some(BTreeMap::new()));
            // SAFETY: the context is one that `set_up` made.
            check("starting the counters", unsafe { (tool.start)(device.context) })?;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Vec<Share>, String> {
        let Service { api, devices, .. } = self.service()?;
        let each = devices.iter_mut().map(|device| device.read(api));
        let shares = each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect();
        // The process may have begun to use another GPU.
        self.start().map(|()| shares)
    }

    fn stop(&mut self) {
        let Ok(Service { tool, devices, .. }) = &mut self.0 else { return };
        for device in devices {
            if device.totals.take().is_some() {
                // SAFETY: as in `start`.
                unsafe { (tool.stop)(device.context) };
            }
        }
    }
}
