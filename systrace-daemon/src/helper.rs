//! Starting this program again, for work that needs a process of its own.

use std::{
    os::unix::process::CommandExt as _,
    process::{Command, Stdio},
};

/// The helper that the hidden `option` selects. It has its own process group, because it must
/// outlive the Ctrl-C that stops the daemon.
pub fn command(option: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(env!("CARGO_PKG_NAME")).arg(format!("--{option}")).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
