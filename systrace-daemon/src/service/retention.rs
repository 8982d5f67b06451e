//! The thread that deletes old recordings. A stalled disk holds up nothing else.

use std::{
    io,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use systrace_recording::Retention;

use crate::logging::log_line;

/// A larger cap is checked less often: it takes longer to exceed, and its folder longer to list.
const BYTES_PER_SECOND_OF_PAUSE: u64 = 256 << 20;
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Keeps `folder` within the last limits that were sent. They come with whether a job is recorded.
pub fn start(folder: PathBuf) -> io::Result<Sender<(Retention, bool)>> {
    let (send, updates) = mpsc::channel::<(Retention, bool)>();
    thread::Builder::new().name("retention".into()).spawn(move || {
        let Ok((mut limits, mut is_recording)) = updates.recv() else { return };
        let mut last_error = None;
        loop {
            let error = limits.apply(&folder, |line| log_line(format_args!("{line}"))).err();
            if let Some(error) = error.as_ref().filter(|error| Some(error.kind()) != last_error) {
                log::warn!("cannot delete old recordings in {}: {error}", folder.display());
            }
            last_error = error.map(|error| error.kind());
            let by_size = Duration::from_secs(if is_recording {
                limits.bytes / BYTES_PER_SECOND_OF_PAUSE
            } else {
                u64::MAX
            });
            match updates.recv_timeout(by_size.min(limits.age / 4).clamp(MIN_PAUSE, MAX_PAUSE)) {
                Ok(next) => (limits, is_recording) = next,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    })?;
    Ok(send)
}
