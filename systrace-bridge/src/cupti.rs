//! NVIDIA: CUPTI's activity records. The driver loads what `CUDA_INJECTION64_PATH` names.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::OnceLock,
};

use systrace_common::activity::{Record, Sort};

use crate::{
    INTERFACE_TAKEN, Vendor,
    foreign::{self, catch_panic, check, functions},
    outbox::{self, Inbox},
    worker,
};

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
const DRIVER: u32 = 4;
const RUNTIME: u32 = 5;
const CONCURRENT_KERNEL: u32 = 10;
const MEMCPY2: u32 = 22;
const KINDS: [u32; 6] = [DRIVER, RUNTIME, CONCURRENT_KERNEL, MEMCPY, MEMCPY2, MEMSET];
const DOMAIN_DRIVER_API: u32 = 1;
const DOMAIN_RUNTIME_API: u32 = 2;
const MULTIPLE_SUBSCRIBERS: i32 = 39;
const FLUSH_FORCED: u32 = 1;
/// Threads are numbered by `gettid`, and not by `pthread_self`.
const SYSTEM_THREAD_IDS: u32 = 1;
/// Beyond the number of the last function of either API.
const CALLBACK_IDS: u32 = 2048;

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
type Callback = extern "C" fn(*mut c_void, u32, u32, *const c_void);

functions!(Api {
    subscribe = c"cuptiSubscribe"(*mut *mut c_void, Callback, *mut c_void);
    unsubscribe = c"cuptiUnsubscribe"(*mut c_void);
    register = c"cuptiActivityRegisterCallbacks"(Request, Complete);
    enable = c"cuptiActivityEnable"(u32);
    disable = c"cuptiActivityDisable"(u32);
    thread_ids = c"cuptiGetThreadIdType"(*mut u32);
    set_thread_ids = c"cuptiSetThreadIdType"(u32);
    flush = c"cuptiActivityFlushAll"(u32);
    next = c"cuptiActivityGetNextRecord"(*mut u8, usize, *mut *const u32);
    dropped = c"cuptiActivityGetNumDroppedRecords"(*mut c_void, u32, *mut usize);
    call_name = c"cuptiGetCallbackName"(u32, u32, *mut *const c_char);
    time = c"cuptiGetTimestamp"(*mut u64);
});

// CUPTI has had these since 12.5.
functions!(CallSwitches {
    driver = c"cuptiActivityEnableDriverApi"(u32, u8);
    runtime = c"cuptiActivityEnableRuntimeApi"(u32, u8);
});

static API: OnceLock<Result<Api, String>> = OnceLock::new();

/// The start of `CUpti_ActivityKernel`, which its versions have in common.
#[repr(C)]
struct Kernel {
    _kind: [u32; 4],
    start: u64,
    end: u64,
    _completed: u64,
    device: u32,
    _context: u32,
    stream: u32,
    _sizes: [u32; 10],
    correlation: u32,
    _grid: u64,
    name: *const c_char,
}

/// The start of `CUpti_ActivityMemcpy`, `CUpti_ActivityMemset` and `CUpti_ActivityMemcpyPtoP`.
#[repr(C)]
struct Transfer {
    _kind: u32,
    direction: u8,
    bytes: u64,
    start: u64,
    end: u64,
    device: u32,
    _context: u32,
    stream: u32,
    correlation: u32,
}

/// In `CUpti_ActivityMemcpyPtoP`, other fields come before the correlation.
#[repr(C)]
struct PeerTransfer {
    _same: [u64; 5],
    _places: [u32; 5],
    correlation: u32,
}

/// `CUpti_ActivityAPI`.
#[repr(C)]
struct Call {
    _kind: u32,
    id: u32,
    start: u64,
    end: u64,
    _process: u32,
    thread: u32,
    correlation: u32,
}

#[derive(Default)]
struct Cupti {
    /// How CUPTI numbered threads before the bridge began to record.
    thread_ids: u32,
}

#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> i32 {
    catch_panic(|| worker::spawn(Cupti::default()));
    1
}

fn library() -> Result<*mut c_void, String> {
    let library = foreign::library(&[c"libcupti.so.13", c"libcupti.so.12", c"libcupti.so"]);
    library.ok_or("the job cannot load libcupti.so. Add it to LD_LIBRARY_PATH".into())
}

fn api() -> Result<&'static Api, String> {
    API.get_or_init(|| Api::find(library()?)).as_ref().map_err(Clone::clone)
}

impl Api {
    /// Profilers subscribe to keep each other out. The bridge lets go at once, so that one which
    /// comes later is not refused.
    fn check_unsubscribed(&self) -> Result<(), String> {
        extern "C" fn ignore(_: *mut c_void, _: u32, _: u32, _: *const c_void) {}
        let mut handle = ptr::null_mut();
        // SAFETY: the handle is given back only if there is one.
        unsafe {
            match (self.subscribe)(&raw mut handle, ignore, ptr::null_mut()) {
                0 => check("cuptiUnsubscribe", (self.unsubscribe)(handle)),
                MULTIPLE_SUBSCRIBERS => Err(INTERFACE_TAKEN.into()),
                status => check("cuptiSubscribe", status),
            }
        }
    }

    /// A function's name, without the version that CUPTI puts at its end.
    fn name_of(&self, domain: u32, id: u32) -> &'static [u8] {
        let mut name = ptr::null();
        // SAFETY: it writes a static string, or nothing.
        let name = unsafe {
            (self.call_name)(domain, id, &raw mut name);
            foreign::bytes(name)
        };
        &name[..name.windows(2).position(|pair| pair == b"_v").unwrap_or(name.len())]
    }

    /// Most calls are not launches, and each record costs the thread that makes it.
    fn switch_other_calls_off(&self) {
        let Ok(CallSwitches { driver, runtime }) = library().and_then(CallSwitches::find) else {
            return;
        };
        for (domain, switch) in [(DOMAIN_DRIVER_API, driver), (DOMAIN_RUNTIME_API, runtime)] {
            let is_other = |name: &[u8]| !name.is_empty() && !crate::launches(name);
            for id in (1..CALLBACK_IDS).filter(|&id| is_other(self.name_of(domain, id))) {
                // SAFETY: it takes plain numbers.
                unsafe { switch(id, 0) };
            }
        }
    }

    /// # Safety
    ///
    /// `record` is one of CUPTI's.
    unsafe fn add(&self, record: *const u32, shift_ns: u64, inbox: &mut Inbox) {
        // SAFETY: its kind tells its type.
        let (record, name) = unsafe {
            match *record {
                CONCURRENT_KERNEL => {
                    let it = &*record.cast::<Kernel>();
                    let work = crate::work(Sort::KERNEL, it.start..it.end, it.device, it.stream);
                    (Record { correlation: it.correlation.into(), ..work }, foreign::bytes(it.name))
                }
                kind @ (MEMCPY | MEMCPY2 | MEMSET) => {
                    let it = &*record.cast::<Transfer>();
                    let correlation = match kind {
                        MEMCPY2 => (*record.cast::<PeerTransfer>()).correlation,
                        _ => it.correlation,
                    };
                    let name = match (kind, it.direction) {
                        (MEMSET, _) => crate::FILL,
                        (_, 1 | 3) => crate::HOST_TO_DEVICE,
                        (_, 2 | 4) => crate::DEVICE_TO_HOST,
                        (_, 5..=8 | 10) => crate::DEVICE_TO_DEVICE,
                        _ => crate::COPY,
                    };
                    let work = crate::work(Sort::COPY, it.start..it.end, it.device, it.stream);
                    (Record { correlation: correlation.into(), bytes: it.bytes, ..work }, name)
                }
                kind @ (DRIVER | RUNTIME) => {
                    let it = &*record.cast::<Call>();
                    let domain =
                        if kind == DRIVER { DOMAIN_DRIVER_API } else { DOMAIN_RUNTIME_API };
                    let name = self.name_of(domain, it.id);
                    if !crate::launches(name) {
                        return;
                    }
                    (crate::launch(it.start..it.end, it.thread, it.correlation.into()), name)
                }
                _ => return,
            }
        };
        inbox.add(record, name, shift_ns);
    }
}

unsafe extern "C" fn take(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    _: usize,
    length: usize,
) {
    catch_panic(|| {
        let Ok(api) = api() else { return };
        let shift_ns = foreign::shift_ns(|| {
            let mut now_ns = 0;
            // SAFETY: it only writes `now_ns`.
            unsafe { (api.time)(&raw mut now_ns) };
            now_ns
        });
        let mut dropped = 0;
        // SAFETY: these are the arguments of CUPTI's callback.
        unsafe {
            foreign::take_buffer(buffer, length, api.next, |record| {
                outbox::deliver(|inbox| api.add(record, shift_ns, inbox));
            });
            (api.dropped)(context, stream, &raw mut dropped);
        }
        outbox::deliver(|inbox| inbox.dropped += dropped as u64);
    });
}

impl Vendor for Cupti {
    fn start(&mut self) -> Result<(), String> {
        let api = api()?;
        api.check_unsubscribed()?;
        // SAFETY: the callbacks have the header's signatures, and the rest takes plain numbers.
        let started = unsafe {
            check("cuptiActivityRegisterCallbacks", (api.register)(foreign::lend_buffer, take))?;
            (api.thread_ids)(&raw mut self.thread_ids);
            (api.set_thread_ids)(SYSTEM_THREAD_IDS);
            KINDS.into_iter().try_for_each(|kind| check("cuptiActivityEnable", (api.enable)(kind)))
        };
        started.map(|()| api.switch_other_calls_off()).inspect_err(|_| self.stop())
    }

    fn flush(&mut self) -> Result<(), String> {
        let api = api()?;
        api.check_unsubscribed()?;
        // SAFETY: it takes a plain number.
        check("cuptiActivityFlushAll", unsafe { (api.flush)(0) }).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        // If another profiler has subscribed, what is enabled belongs to it.
        let Some(api) = api().ok().filter(|api| api.check_unsubscribed().is_ok()) else {
            return;
        };
        // SAFETY: these take plain numbers.
        unsafe {
            KINDS.into_iter().for_each(|kind| _ = (api.disable)(kind));
            (api.flush)(FLUSH_FORCED);
            (api.set_thread_ids)(self.thread_ids);
        }
    }
}
