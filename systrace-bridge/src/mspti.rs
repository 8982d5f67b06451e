//! Ascend: MSPTI's activity records. It works only from `LD_PRELOAD`, and so does the bridge.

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

const KERNEL: u32 = 2;
const API: u32 = 3;
const MEMSET: u32 = 6;
const MEMCPY: u32 = 7;
const COMMUNICATION: u32 = 9;
/// Older versions lack some of these.
const EXTRAS: [u32; 4] = [API, MEMSET, MEMCPY, COMMUNICATION];
const MULTIPLE_SUBSCRIBERS: i32 = 2;
/// By `msptiCommunicationDataType`.
const ELEMENT_BYTES: [u64; 18] = [1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16, 0, 1, 1, 1, 1];

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(*mut u8, usize, usize);

functions!(Api {
    subscribe = c"msptiSubscribe"(*mut usize, *const c_void, *mut c_void);
    unsubscribe = c"msptiUnsubscribe"(usize);
    register = c"msptiActivityRegisterCallbacks"(Request, Complete);
    enable = c"msptiActivityEnable"(u32);
    disable = c"msptiActivityDisable"(u32);
    flush = c"msptiActivityFlushAll"(u32);
    next = c"msptiActivityGetNextRecord"(*mut u8, usize, *mut *const u32);
});

static FUNCTIONS: OnceLock<Api> = OnceLock::new();

/// `msptiActivityKernel`, and `msptiActivityApi`, which ends with `first_text` as its name.
#[repr(C, packed)]
struct Timed {
    _kind: u32,
    start: u64,
    end: u64,
    /// The device and the stream, or the process and the thread.
    ids: [u32; 2],
    correlation: u64,
    first_text: *const c_char,
    name: *const c_char,
}

/// `msptiActivityMemcpy` and `msptiActivityMemset`.
#[repr(C, packed)]
struct Transfer {
    _kind: u32,
    direction: u32,
    bytes: u64,
    start: u64,
    end: u64,
    ids: [u32; 2],
    correlation: u64,
}

/// `msptiActivityCommunication`.
#[repr(C, packed)]
struct Communication {
    _kind: u32,
    element: u32,
    count: u64,
    ids: [u32; 2],
    start: u64,
    end: u64,
    _algorithm: *const c_char,
    name: *const c_char,
    _communicator: *const c_char,
    correlation: u64,
}

struct Mspti {
    api: &'static Api,
    subscription: usize,
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    catch_panic(|| {
        if let Ok(api) = Api::find(libc::RTLD_DEFAULT) {
            worker::spawn(Mspti { api: FUNCTIONS.get_or_init(|| api), subscription: 0 });
        }
    });
}

/// # Safety
///
/// `record` is one of MSPTI's.
unsafe fn add(record: *const u32, shift_ns: u64, inbox: &mut Inbox) {
    // SAFETY: its kind tells its type, and no field is read that the type lacks.
    let (record, name) = unsafe {
        match record.read_unaligned() {
            KERNEL => {
                let Timed { start, end, ids, correlation, name, .. } = *record.cast();
                let work = crate::work(Sort::KERNEL, start..end, ids[0], ids[1]);
                (Record { correlation, ..work }, foreign::bytes(name))
            }
            API => {
                let Timed { start, end, ids, correlation, first_text, .. } = *record.cast();
                (crate::launch(start..end, ids[1], correlation), foreign::bytes(first_text))
            }
            kind @ (MEMCPY | MEMSET) => {
                let Transfer { direction, bytes, start, end, ids, correlation, .. } =
                    *record.cast();
                let name = match (kind, direction) {
                    (MEMSET, _) => crate::FILL,
                    (_, 2) => crate::HOST_TO_DEVICE,
                    (_, 3) => crate::DEVICE_TO_HOST,
                    (_, 4) => crate::DEVICE_TO_DEVICE,
                    _ => crate::COPY,
                };
                let work = crate::work(Sort::COPY, start..end, ids[0], ids[1]);
                (Record { correlation, bytes, ..work }, name)
            }
            COMMUNICATION => {
                let Communication { element, count, ids, start, end, name, correlation, .. } =
                    *record.cast();
                let bytes =
                    count.saturating_mul(*ELEMENT_BYTES.get(element as usize).unwrap_or(&0));
                let work = crate::work(Sort::COLLECTIVE, start..end, ids[0], ids[1]);
                (Record { correlation, bytes, ..work }, foreign::bytes(name))
            }
            _ => return,
        }
    };
    inbox.add(record, name, shift_ns);
}

unsafe extern "C" fn take(buffer: *mut u8, _: usize, length: usize) {
    catch_panic(|| {
        let Some(api) = FUNCTIONS.get() else { return };
        let shift_ns = foreign::shift_ns(|| foreign::now_ns(libc::CLOCK_REALTIME));
        // SAFETY: these are the arguments of MSPTI's callback.
        unsafe {
            foreign::take_buffer(buffer, length, api.next, |record| {
                outbox::deliver(|inbox| add(record, shift_ns, inbox));
            });
        }
    });
}

impl Vendor for Mspti {
    fn start(&mut self) -> Result<(), String> {
        let api = self.api;
        // SAFETY: the callbacks have the header's signatures, and the rest takes plain numbers.
        let started = unsafe {
            match (api.subscribe)(&raw mut self.subscription, ptr::null(), ptr::null_mut()) {
                MULTIPLE_SUBSCRIBERS => return Err(INTERFACE_TAKEN.into()),
                status => check("msptiSubscribe", status)?,
            }
            check("msptiActivityRegisterCallbacks", (api.register)(foreign::lend_buffer, take))
                .and_then(|()| check("msptiActivityEnable", (api.enable)(KERNEL)))
                .map(|()| EXTRAS.into_iter().for_each(|kind| _ = (api.enable)(kind)))
        };
        started.inspect_err(|_| self.stop())
    }

    fn flush(&mut self) -> Result<(), String> {
        // SAFETY: it takes a plain number.
        check("msptiActivityFlushAll", unsafe { (self.api.flush)(0) }).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        // SAFETY: the subscription is the one that `start` got.
        unsafe {
            [KERNEL].into_iter().chain(EXTRAS).for_each(|kind| _ = (self.api.disable)(kind));
            (self.api.flush)(1);
            (self.api.unsubscribe)(self.subscription);
        }
    }
}
