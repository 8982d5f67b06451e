//! AMD: rocprofiler-sdk's buffered records. It loads what `ROCP_TOOL_LIBRARIES` names.

mod counters;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{c_char, c_void},
    ptr, slice,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use systrace_common::activity::{Record, Sort};

use self::counters::DeviceCounters;
use crate::{
    Vendor,
    counting::Counters,
    foreign::{self, catch_panic, check, functions},
    outbox::{self, Inbox},
    worker,
};

const HIP_RUNTIME_API: u32 = 5;
const MEMORY_COPY: u32 = 10;
const KERNEL_DISPATCH: u32 = 11;
const CODE_OBJECT: u32 = 10;
const CODE_OBJECT_LOAD: u32 = 1;
const KERNEL_SYMBOL_REGISTER: u32 = 2;
const PHASE_LOAD: u32 = 1;
const CATEGORY_TRACING: u32 = 1;
/// The other policy would make the job wait for room.
const POLICY_DISCARD: u32 = 1;
const AGENT_VERSION: u32 = 1;
const AGENT_GPU: u32 = 2;
const HOST_TO_HOST: u32 = 1;
const BUFFER_BYTES: usize = 8 << 20;
/// Beyond the number of HIP's last function.
const OPERATIONS: u32 = 2048;
/// The size of a [`Call`] before its correlation gained a third word.
const OLD_CALL_BYTES: u64 = 56;

type OnRecords = unsafe extern "C" fn(u64, u64, *const *const Header, usize, *mut c_void, u64);
type OnCode = unsafe extern "C" fn(CodeEvent, *mut c_void, *mut c_void);
type OnAgents = unsafe extern "C" fn(u32, *const *const Agent, usize, *mut c_void) -> i32;

functions!(Api {
    create_context = c"rocprofiler_create_context"(*mut u64);
    create_buffer =
        c"rocprofiler_create_buffer"(u64, usize, usize, u32, OnRecords, *mut c_void, *mut u64);
    trace = c"rocprofiler_configure_buffer_tracing_service"(u64, u32, *const u32, usize, u64);
    call_back = c"rocprofiler_configure_callback_tracing_service"(
        u64, u32, *const u32, usize, OnCode, *mut c_void
    );
    call_name = c"rocprofiler_query_buffer_tracing_kind_operation_name"(
        u32, u32, *mut *const c_char, *mut u64
    );
    agents = c"rocprofiler_query_available_agents"(u32, OnAgents, usize, *mut c_void);
    start = c"rocprofiler_start_context"(u64);
    stop = c"rocprofiler_stop_context"(u64);
    flush = c"rocprofiler_flush_buffer"(u64);
});

static API: OnceLock<Api> = OnceLock::new();
/// The library reports drops as a running total, and this is the last one.
static DROPPED: AtomicU64 = AtomicU64::new(0);
static NAMES: Mutex<Names> = Mutex::new(Names {
    kernels: BTreeMap::new(),
    calls: BTreeMap::new(),
    devices: BTreeMap::new(),
    used: BTreeSet::new(),
});

/// What the records' numbers stand for.
struct Names {
    kernels: BTreeMap<u64, Box<[u8]>>,
    calls: BTreeMap<u32, &'static [u8]>,
    /// The GPUs, by handle.
    devices: BTreeMap<u64, Agent>,
    /// The handles of those that the process has loaded code on.
    used: BTreeSet<u64>,
}

/// `rocprofiler_tool_configure_result_t`.
#[repr(C)]
struct Tool {
    size: usize,
    initialize: extern "C" fn(*const c_void, *mut c_void) -> i32,
    finalize: extern "C" fn(*mut c_void),
    data: usize,
}

/// `rocprofiler_record_header_t`.
#[repr(C)]
struct Header {
    category: u32,
    kind: u32,
    payload: *const c_void,
}

/// The start of the record of a dispatch or a copy.
#[repr(C)]
struct Work {
    _size: u64,
    _kind: u32,
    operation: u32,
    correlation: [u64; 2],
    _thread: u64,
    start: u64,
    end: u64,
}

#[repr(C)]
struct Dispatch {
    work: Work,
    _size: u64,
    agent: u64,
    queue: u64,
    kernel: u64,
}

#[repr(C)]
struct Transfer {
    work: Work,
    to: u64,
    from: u64,
    bytes: u64,
}

/// The start of the record of a call. Its start, end and thread follow its correlation.
#[repr(C)]
struct Call {
    size: u64,
    _kind: u32,
    operation: u32,
    correlation: u64,
}

/// `rocprofiler_callback_tracing_record_t`, whose correlation has two words or three.
#[repr(C)]
struct CodeEvent([u64; 8]);

/// `rocprofiler_agent_v0_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Agent {
    _size: u64,
    handle: u64,
    kind: u32,
    _cores: u32,
    simds: u32,
    _layout: [u32; 11],
    compute_units: u32,
    _identity: [u32; 21],
    waves_per_compute_unit: u32,
    _rest: [u32; 31],
    /// Among the agents of its type.
    number: u32,
}

#[derive(Default)]
struct Rocprofiler {
    context: u64,
    buffer: u64,
    /// What went wrong as it was set up.
    fault: Option<String>,
    counters: DeviceCounters,
}

#[unsafe(no_mangle)]
extern "C" fn rocprofiler_configure(
    _: u32,
    _: *const c_char,
    _: u32,
    _: *mut c_void,
) -> *const Tool {
    static TOOL: Tool = Tool { size: size_of::<Tool>(), initialize, finalize, data: 0 };
    &raw const TOOL
}

/// Contexts can be made only here. The one for records stays stopped until the daemon asks.
extern "C" fn initialize(_: *const c_void, _: *mut c_void) -> i32 {
    catch_panic(|| {
        let mut vendor = Rocprofiler::default();
        vendor.fault = vendor.set_up().err();
        worker::spawn(vendor);
    });
    0
}

extern "C" fn finalize(_: *mut c_void) {
    worker::finish();
}

fn names() -> MutexGuard<'static, Names> {
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rocprofiler {
    fn set_up(&mut self) -> Result<(), String> {
        let library = foreign::library(&[c"librocprofiler-sdk.so.1", c"librocprofiler-sdk.so.0"]);
        let library = library.unwrap_or(libc::RTLD_DEFAULT);
        let api = Api::find(library)?;
        let api = API.get_or_init(|| api);
        let (none, mut naming) = (ptr::null_mut(), 0);
        // SAFETY: each call has the arguments that its header asks for.
        unsafe {
            for operation in 0..OPERATIONS {
                let mut name = ptr::null();
                (api.call_name)(HIP_RUNTIME_API, operation, &raw mut name, ptr::null_mut());
                let name = Some(foreign::bytes(name)).filter(|name| crate::launches(name));
                names().calls.extend(name.map(|name| (operation, name)));
            }
            let calls: Vec<u32> = names().calls.keys().copied().collect();
            (api.agents)(AGENT_VERSION, note_agents, size_of::<Agent>(), none);

            check("creating a context", (api.create_context)(&raw mut naming))?;
            let events = [CODE_OBJECT_LOAD, KERNEL_SYMBOL_REGISTER];
            let (count, events) = (events.len(), events.as_ptr());
            check("naming", (api.call_back)(naming, CODE_OBJECT, events, count, note_code, none))?;
            check("naming", (api.start)(naming))?;
            self.counters = DeviceCounters::set_up(api, library);

            check("creating a context", (api.create_context)(&raw mut self.context))?;
            let (context, buffer) = (self.context, &raw mut self.buffer);
            let (size, mark) = (BUFFER_BYTES, BUFFER_BYTES / 2);
            let status =
                (api.create_buffer)(context, size, mark, POLICY_DISCARD, take, none, buffer);
            check("creating a buffer", status)?;
            for kind in [KERNEL_DISPATCH, MEMORY_COPY] {
                check("tracing", (api.trace)(context, kind, ptr::null(), 0, *buffer))?;
            }
            let status =
                (api.trace)(context, HIP_RUNTIME_API, calls.as_ptr(), calls.len(), *buffer);
            check("tracing", status)
        }
    }

    fn api(&self) -> Result<&'static Api, String> {
        self.fault.clone().map_or_else(|| API.get().ok_or_else(String::new), Err)
    }
}

unsafe extern "C" fn note_agents(
    _: u32,
    all: *const *const Agent,
    count: usize,
    _: *mut c_void,
) -> i32 {
    catch_panic(|| {
        // SAFETY: the library passes so many agents, which are no smaller than it was told.
        let agents = (0..count).map(|index| unsafe { &**all.add(index) });
        let gpus = agents.filter(|agent| agent.kind == AGENT_GPU);
        names().devices.extend(gpus.map(|agent| (agent.handle, *agent)));
    });
    0
}

/// A kernel's name is reported only as its code is loaded.
unsafe extern "C" fn note_code(event: CodeEvent, _: *mut c_void, _: *mut c_void) {
    catch_panic(|| {
        let payload = |operation: u32| {
            let sort = u64::from(operation) << 32 | u64::from(CODE_OBJECT);
            let rest = event.0[4..].windows(3).find(|rest| rest[0] == sort)?;
            let is_load = rest[1] as u32 == PHASE_LOAD && worker::is_in_this_process();
            // SAFETY: the payloads of both operations have four words or more.
            is_load.then(|| unsafe { *(rest[2] as *const [u64; 4]) })
        };
        if let Some([_size, _code_object, agent, _]) = payload(CODE_OBJECT_LOAD) {
            names().used.insert(agent);
        } else if let Some([_size, kernel, _code_object, name]) = payload(KERNEL_SYMBOL_REGISTER) {
            // SAFETY: the name lasts as long as the call.
            let name = unsafe { foreign::bytes(name as *const c_char) };
            names().kernels.insert(kernel, name.strip_suffix(b".kd").unwrap_or(name).into());
        }
    });
}

impl Names {
    /// # Safety
    ///
    /// `header` is one of the library's.
    unsafe fn add(&self, header: &Header, inbox: &mut Inbox) {
        let device = |agent| self.devices.get(&agent).map_or(0, |it| it.number);
        // SAFETY: its kind tells the type of its payload.
        let (record, name) = unsafe {
            match header.kind {
                KERNEL_DISPATCH => {
                    let &Dispatch { work: ref it, agent, queue, kernel, .. } =
                        &*header.payload.cast();
                    let work = crate::work(Sort::KERNEL, it.start..it.end, device(agent), queue);
                    let name = self.kernels.get(&kernel).map_or(&[][..], |name| name);
                    (Record { correlation: it.correlation[0], ..work }, name)
                }
                MEMORY_COPY => {
                    let &Transfer { work: ref it, to, from, bytes } = &*header.payload.cast();
                    let (name, agent) = match it.operation {
                        HOST_TO_HOST => return,
                        2 => (crate::HOST_TO_DEVICE, to),
                        3 => (crate::DEVICE_TO_HOST, from),
                        4 => (crate::DEVICE_TO_DEVICE, from),
                        _ => (crate::COPY, from),
                    };
                    let work = crate::work(Sort::COPY, it.start..it.end, device(agent), 0_u64);
                    (Record { correlation: it.correlation[0], bytes, ..work }, name)
                }
                HIP_RUNTIME_API => {
                    let it = &*header.payload.cast::<Call>();
                    let words = if it.size > OLD_CALL_BYTES { 5 } else { 4 };
                    let [start, end, thread] =
                        *header.payload.cast::<u64>().add(words).cast::<[u64; 3]>();
                    let name = self.calls.get(&it.operation).copied().unwrap_or_default();
                    (crate::launch(start..end, thread as u32, it.correlation), name)
                }
                _ => return,
            }
        };
        inbox.add(record, name, 0);
    }
}

unsafe extern "C" fn take(
    _: u64,
    _: u64,
    headers: *const *const Header,
    count: usize,
    _: *mut c_void,
    dropped: u64,
) {
    catch_panic(|| {
        outbox::deliver(|inbox| {
            inbox.dropped += dropped.saturating_sub(DROPPED.fetch_max(dropped, Relaxed));
            let names = names();
            // SAFETY: the library passes so many headers.
            unsafe {
                let headers = if count == 0 { &[] } else { slice::from_raw_parts(headers, count) };
                let headers = headers.iter().filter_map(|header| header.as_ref());
                for header in headers.filter(|header| header.category == CATEGORY_TRACING) {
                    names.add(header, inbox);
                }
            }
        });
    });
}

impl Vendor for Rocprofiler {
    fn start(&mut self) -> Result<(), String> {
        // SAFETY: the context is the one that `set_up` made.
        check("rocprofiler_start_context", unsafe { (self.api()?.start)(self.context) })
    }

    /// A failure means that the library is flushing already.
    fn flush(&mut self) -> Result<(), String> {
        // SAFETY: the buffer is the one that `set_up` made.
        unsafe { (self.api()?.flush)(self.buffer) };
        Ok(())
    }

    fn stop(&mut self) {
        let Ok(api) = self.api() else { return };
        // SAFETY: as in `start` and `flush`.
        unsafe {
            (api.stop)(self.context);
            (api.flush)(self.buffer);
        }
    }

    fn counters(&mut self) -> Option<&mut dyn Counters> {
        Some(&mut self.counters)
    }
}
