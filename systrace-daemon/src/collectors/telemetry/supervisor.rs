//! Keeping one vendor's [reader](super::reader) running.

use std::{
    env,
    io::{self, BufRead as _, BufReader, Read as _},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Child,
    sync::mpsc::SyncSender,
    thread,
    time::Duration,
};

use clap::ValueEnum as _;

use super::{
    Message,
    reader::{Line, OPTION, PREFIX, Source},
};

/// NVML takes seconds to start where no process has the devices open.
const READ_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(600);
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Returns once nobody listens, or if the host has no such devices.
pub fn run(source: Source, root: &Path, messages: &SyncSender<Message>) {
    let mut pause = FIRST_RETRY;
    loop {
        let (failure, child) = match start(source, root) {
            Ok((mut child, lines)) => (forward(source, &mut child, lines, messages), Some(child)),
            Err(error) => (Some(format!("its reader cannot be started: {error}")), None),
        };
        if failure.is_none() {
            let _ = messages.send(Message::Absent);
        }
        let is_wanted =
            failure.is_some_and(|it| messages.send(Message::Failure(source, it)).is_ok());
        // This waits for a reader that is stuck in the driver, as a new one would get stuck too.
        child.into_iter().for_each(|mut child| drop(child.kill().and_then(|()| child.wait())));
        if !is_wanted {
            return;
        }
        thread::sleep(pause);
        pause = LAST_RETRY.min(2 * pause);
    }
}

fn start(source: Source, root: &Path) -> io::Result<(Child, BufReader<UnixStream>)> {
    let (socket, its_end) = UnixStream::pair()?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let folders = inherited.iter().flat_map(env::split_paths).chain(source.library_path(root));
    let child = crate::helper::command(OPTION)
        .args(source.to_possible_value().map(|value| value.get_name().to_owned()))
        .arg("--driver-root")
        .arg(root)
        .env("LD_LIBRARY_PATH", env::join_paths(folders).map_err(io::Error::other)?)
        .stdout(OwnedFd::from(its_end))
        .spawn()?;
    Ok((child, BufReader::new(socket)))
}

/// Returns what went wrong, if that is why it ended.
fn forward(
    source: Source,
    child: &mut Child,
    mut lines: BufReader<UnixStream>,
    messages: &SyncSender<Message>,
) -> Option<String> {
    loop {
        let mut line = Vec::new();
        match lines.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => {
                let status = child.wait().ok().filter(|status| !status.success())?;
                return Some(format!("the driver's library crashed ({status})"));
            }
            Ok(_) => {}
            Err(_) => {
                return Some(format!("the driver did not answer for {} s", READ_TIMEOUT.as_secs()));
            }
        }
        match line.strip_prefix(PREFIX.as_bytes()).map(serde_json::from_slice::<Line>) {
            Some(Ok(Ok(readings))) => messages.send(Message::Readings(source, readings)).ok()?,
            Some(Ok(Err(failure))) => return Some(failure),
            Some(Err(_)) | None => {}
        }
    }
}
