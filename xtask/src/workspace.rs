//! Where things are, and how to run programs there.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use xshell::{Cmd, Shell, cmd};

pub struct Workspace {
    /// Its working directory is the root of the checkout.
    pub shell: Shell,
    /// Tools, kernels and virtual environments, shared by all checkouts.
    pub cache: PathBuf,
    pub target: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        // Read at run time, because a cached binary may have been built from another checkout.
        let manifest = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let root = Path::new(&manifest).parent().context("xtask is not inside a checkout")?;
        let variable = |name| env::var_os(name).map(PathBuf::from);
        let cache = variable("XDG_CACHE_HOME")
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("no folder for the cache: set HOME or XDG_CACHE_HOME")?
            .join("systrace");
        let target = root.join(variable("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()));
        let shell = Shell::new()?;
        shell.change_dir(root);
        Ok(Self { shell, cache, target })
    }

    /// `env`, under sudo unless this is root already. Variables and a program follow.
    pub fn privileged(&self) -> Result<Cmd<'_>> {
        let is_root = cmd!(self.shell, "id -u").read()? == "0";
        Ok(if is_root { cmd!(self.shell, "env") } else { cmd!(self.shell, "sudo env") })
    }

    /// Builds the daemon, the reader and the bridge, and returns their folder.
    pub fn build_release(&self) -> Result<PathBuf> {
        cmd!(
            self.shell,
            "cargo build --locked --release -p systrace-daemon -p systrace-cli -p systrace-bridge"
        )
        .run()?;
        Ok(self.target.join("release"))
    }

    /// Runs Python as root, with the means to find the `binaries`.
    pub fn run_as_root(&self, binaries: &Path, python: &Path, arguments: &[String]) -> Result<()> {
        let inherited = ["PATH", "HOME", "CARGO_HOME", "RUSTUP_HOME"]
            .into_iter()
            // Without these, a job would not find its vendor's libraries, or take a device of another's.
            .chain([
                "LD_LIBRARY_PATH",
                "CUDA_VISIBLE_DEVICES",
                "ROCR_VISIBLE_DEVICES",
                "ASCEND_RT_VISIBLE_DEVICES",
            ])
            .filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?)));
        // With version 2 cgroups, systemd must hand over a subtree for the tests to set limits in.
        let is_delegated = ["/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers"]
            .iter()
            .all(|it| Path::new(it).exists());
        let scope = ["systemd-run", "--scope", "--quiet", "--property=Delegate=yes"];
        self.privileged()?
            .args(inherited)
            // Some tests need a disk, and /tmp may be in memory.
            .arg("TMPDIR=/var/tmp")
            .arg(format!("SYSTRACE_BIN={}", binaries.display()))
            .arg(format!("SYSTRACE_CACHE={}", self.cache.display()))
            .args(scope.iter().filter(|_| is_delegated))
            .arg(python)
            // Root would otherwise leave files in the checkout that its owner cannot delete.
            .arg("-B")
            .args(arguments)
            .quiet()
            .run()
            .map_err(|_| anyhow::anyhow!("`python {}` failed; see above", arguments.join(" ")))
    }
}
