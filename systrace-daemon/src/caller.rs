//! The user behind `sudo`: they own the recording, and a job that the daemon starts is theirs.

use std::{
    collections::HashMap,
    env,
    ffi::{CString, OsString},
    io,
    os::unix::process::CommandExt as _,
    process::{Child, Command},
};

use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{Gid, Uid, getgrouplist, setgid, setgroups, setuid},
};
use procfs::process::Process;
use systrace_recording::Owner;

/// What sudo sets for root, besides its own `SUDO_*`.
const SET_BY_SUDO: [&str; 7] = ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TERM", "USER"];
/// The limits that the daemon raises for itself.
const RAISED: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

pub struct Caller {
    pub owner: Option<Owner>,
    limits: Vec<(Resource, u64, u64)>,
}

impl Caller {
    /// Must come before the daemon changes its limits.
    pub fn identify() -> Self {
        let number = |name| env::var(name).ok()?.parse().ok();
        let owner = number("SUDO_UID").zip(number("SUDO_GID")).map(|(uid, gid)| Owner { uid, gid });
        let limit = |resource| getrlimit(resource).ok().map(|(soft, hard)| (resource, soft, hard));
        Self { owner, limits: RAISED.into_iter().filter_map(limit).collect() }
    }

    /// Starts `program` as it would have run without sudo and the daemon.
    #[expect(unsafe_code, reason = "Command has no stable way to set groups or limits")]
    pub fn spawn(&self, program: &OsString, arguments: &[OsString]) -> io::Result<Child> {
        let mut command = Command::new(program);
        command.args(arguments);
        if let Some(environment) = self.owner.and_then(|_| environment_before_sudo()) {
            command.env_clear().envs(environment);
        }
        let limits = self.limits.clone();
        let identity = self
            .owner
            .map(|Owner { uid, gid }| (Uid::from(uid), Gid::from(gid), groups(gid.into())));
        let become_caller = move || {
            for &(resource, soft, hard) in &limits {
                setrlimit(resource, soft, hard)?;
            }
            if let Some((uid, gid, groups)) = &identity {
                setgroups(groups)?;
                setgid(*gid)?;
                setuid(*uid)?;
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(become_caller) }.spawn()
    }
}

/// Devices are often open only to a group such as `render` or `HwHiAiUser`.
fn groups(primary: Gid) -> Vec<Gid> {
    let user = env::var("SUDO_USER").ok().and_then(|user| CString::new(user).ok());
    user.and_then(|user| getgrouplist(&user, primary).ok()).unwrap_or_else(|| vec![primary])
}

/// sudo's own memory still holds what it was started with. What was set after it, as in
/// `sudo NAME=value systrace-daemon`, is kept too. In a `sudo -s` shell, nothing is restored:
/// that shell's environment is the one that the user means.
fn environment_before_sudo() -> Option<HashMap<OsString, OsString>> {
    let sudo = Process::new(std::os::unix::process::parent_id().cast_signed()).ok()?;
    sudo.stat().ok().filter(|stat| stat.comm == "sudo")?;
    let mut environment = sudo.environ().ok()?;
    let is_sudos = |name: &OsString| {
        name.to_str().is_some_and(|name| name.starts_with("SUDO_") || SET_BY_SUDO.contains(&name))
    };
    environment.extend(env::vars_os().filter(|(name, _)| !is_sudos(name)));
    Some(environment)
}
