//! The bridge's thread, which records for as long as a daemon has a probe on it.

use std::{
    mem::MaybeUninit,
    process, ptr,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{Vendor, counting::Counting, foreign::catch_panic, outbox::Outbox, probe::Probe};

const POLL_PERIOD: Duration = Duration::from_millis(100);
const RESEND_PERIOD: Duration = Duration::from_secs(2);
/// How long the job's exit can be held up by a round that is stuck in the vendor's library.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// The process that has the thread. A forked child has none, and its locks may be held for ever.
static OWNER: AtomicU32 = AtomicU32::new(0);
static WORKER: Mutex<Option<Worker>> = Mutex::new(None);

struct Worker {
    vendor: Box<dyn Vendor>,
    outbox: Outbox,
    counting: Counting,
    /// As of the last round.
    listeners: u16,
    is_recording: bool,
    /// Why it does not record. It tries again only when the daemon asks anew.
    fault: String,
    resent: Instant,
}

pub fn is_in_this_process() -> bool {
    OWNER.load(Relaxed) == process::id()
}

/// Only the first vendor in a process gets the bridge.
pub fn spawn(vendor: impl Vendor + 'static) {
    if OWNER.compare_exchange(0, process::id(), Relaxed, Relaxed).is_err() {
        return;
    }
    let worker = Worker {
        vendor: Box::new(vendor),
        outbox: Outbox::new(Probe::Activity),
        counting: Counting::new(),
        listeners: 0,
        is_recording: false,
        fault: String::new(),
        resent: Instant::now(),
    };
    if let Ok(mut slot) = WORKER.lock() {
        *slot = Some(worker);
    }
    // It must not start a profiler in a process that is on its way out.
    // SAFETY: the bridge is never unloaded.
    unsafe { libc::atexit(finish) };
    let work = || {
        while WORKER.lock().is_ok_and(|mut slot| slot.as_mut().map(Worker::round).is_some()) {
            thread::sleep(POLL_PERIOD);
        }
    };
    // The job's signals must go to its own threads, and a thread inherits its mask.
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let _ = thread::Builder::new().name("systrace-bridge".into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
}

/// Sends the last records, and ends the thread.
pub extern "C" fn finish() {
    catch_panic(|| {
        let began = Instant::now();
        while is_in_this_process() && began.elapsed() < EXIT_TIMEOUT {
            if let Ok(mut slot) = WORKER.try_lock() {
                return slot.take().iter_mut().for_each(Worker::finish);
            }
            thread::sleep(Duration::from_millis(1));
        }
    });
}

impl Worker {
    fn round(&mut self) {
        if let Some(counters) = self.vendor.counters() {
            self.counting.round(counters);
        }
        let listeners = Probe::Activity.listeners();
        let before = std::mem::replace(&mut self.listeners, listeners);
        if listeners == 0 {
            return self.stop();
        }
        let was_recording = self.is_recording;
        let outcome = if was_recording {
            Some(self.vendor.flush())
        } else {
            (listeners > before).then(|| self.start())
        };
        if let Some(outcome) = outcome {
            (self.is_recording, self.fault) = (outcome.is_ok(), outcome.err().unwrap_or_default());
        }
        let has_changed = listeners != before || self.is_recording != was_recording;
        if has_changed || self.resent.elapsed() >= RESEND_PERIOD {
            self.outbox.resend_state(&self.fault);
            self.resent = Instant::now();
        }
        self.outbox.send();
    }

    fn start(&mut self) -> Result<(), String> {
        self.outbox.open();
        self.vendor.start()?;
        // Handlers run last to first, so this one runs before the vendor's library is torn down.
        // SAFETY: as in `spawn`.
        unsafe { libc::atexit(finish) };
        Ok(())
    }

    fn finish(&mut self) {
        if let Some(counters) = self.vendor.counters() {
            self.counting.stop(counters);
        }
        self.stop();
    }

    fn stop(&mut self) {
        if std::mem::take(&mut self.is_recording) {
            self.vendor.stop();
            self.outbox.send();
        }
        self.outbox.close();
    }
}
