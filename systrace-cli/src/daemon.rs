//! Starting `systrace-daemon` as root.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result};
use rustix::process::geteuid;

const DAEMON: &str = "systrace-daemon";

/// The daemon for these `pids`, under sudo unless this is root already.
pub fn command(pids: &[u32], output: &Path) -> Result<Command> {
    let program = find()?;
    let mut daemon = Command::new(&program);
    if !geteuid().is_root() {
        daemon = Command::new("sudo");
        daemon.arg("--prompt=Tracing needs root. Password of %p: ").arg("--").arg(program);
    }
    daemon.args(pids.iter().map(|pid| format!("--pid={pid}"))).arg("--output").arg(output);
    Ok(daemon)
}

pub fn cannot_start(daemon: &Command) -> String {
    format!("cannot start {}. Run this as root, or install sudo", daemon.get_program().display())
}

/// The daemon beside this program, or else in the PATH. The path is absolute, since sudo has
/// another PATH.
fn find() -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name(DAEMON);
    let search = env::var_os("PATH").unwrap_or_default();
    let mut places =
        [beside].into_iter().chain(env::split_paths(&search).map(|it| it.join(DAEMON)));
    let found = places.find(|path| path.is_absolute() && path.is_file());
    found.with_context(|| {
        format!("cannot find {DAEMON}. Put it beside this program, or in the PATH")
    })
}
