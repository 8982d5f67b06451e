//! The service's two threads, for work that a stuck process or a stalled disk can hold up.

use std::{
    io,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use systrace_recording::Retention;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    Event,
    scanner::{Scanner, TICK},
};

/// A large cap takes long to overrun by much, and long to walk through.
const BYTES_PER_SECOND_OF_PAUSE: u64 = 256 << 20;
const PAUSE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));

/// Scans with the last scanner that it was sent, whose results bear that one's number.
pub fn scan(events: UnboundedSender<Event>) -> io::Result<Sender<(u32, Scanner)>> {
    let (send, scanners) = mpsc::channel::<(u32, Scanner)>();
    thread::Builder::new().name("scan".into()).spawn(move || {
        let Ok((mut number, mut scanner)) = scanners.recv() else { return };
        while events.send(Event::Found(number, scanner.tick())).is_ok() {
            match scanners.recv_timeout(TICK) {
                Ok(next) => (number, scanner) = next,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    })?;
    Ok(send)
}

/// Keeps `folder` within the last limits that it was sent, with whether anything is recorded.
pub fn sweep(folder: PathBuf) -> io::Result<Sender<(Retention, bool)>> {
    let (send, orders) = mpsc::channel::<(Retention, bool)>();
    thread::Builder::new().name("sweep".into()).spawn(move || {
        let Ok((mut limits, mut is_recording)) = orders.recv() else { return };
        let mut last_error = None;
        loop {
            let error = limits.apply(&folder).err();
            if let Some(error) = error.as_ref().filter(|error| Some(error.kind()) != last_error) {
                log::warn!("cannot delete old recordings in {}: {error}", folder.display());
            }
            last_error = error.map(|error| error.kind());
            let by_size = Duration::from_secs(if is_recording {
                limits.bytes / BYTES_PER_SECOND_OF_PAUSE
            } else {
                u64::MAX
            });
            match orders.recv_timeout(by_size.min(limits.age / 4).clamp(PAUSE.0, PAUSE.1)) {
                Ok(next) => (limits, is_recording) = next,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    })?;
    Ok(send)
}
