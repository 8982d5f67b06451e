//! `cargo xtask demo`: traces a job that has a fault, and reports on it.

use std::{net::TcpListener, path::PathBuf, process::Command};

use anyhow::{Context as _, Result, ensure};
use xshell::cmd;

use crate::{setup, workspace::Workspace};

const RECORDING: &str = "systrace-out/demo";
const PAGE: &str = "systrace-out/demo.html";
const TIMELINE: &str = "systrace-out/demo.pftrace";

pub fn run(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    let build =
        cmd!(shell, "cargo build --locked --profile demo -p systrace-daemon -p systrace-cli");
    let mut build = Command::from(build).spawn()?;
    let python = python_with_torch(workspace);
    ensure!(build.wait()?.success(), "the build failed; see above");
    let (python, binaries) = (python?, workspace.target.join("demo"));
    let (daemon, systrace) = (binaries.join("systrace-daemon"), binaries.join("systrace"));
    workspace
        .privileged()?
        .arg(&daemon)
        .arg("--check")
        .run()
        .context("this host cannot trace yet")?;
    shell.remove_path(RECORDING)?;

    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let record = cmd!(shell, "{systrace} record --output {RECORDING} -- {python}")
        .args(["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"])
        .args([&format!("--master-port={port}"), "demo/train.py"])
        .envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    record.run()?;
    cmd!(shell, "{systrace} report {RECORDING} --html {PAGE}").ignore_stdout().run()?;
    cmd!(shell, "{systrace} export {RECORDING} --output {TIMELINE}").run()?;
    println!("Open {PAGE} in a browser, and {TIMELINE} at https://ui.perfetto.dev");
    Ok(())
}

/// The user's own Python if it has PyTorch, else one that is given it. PyPI's PyTorch does not load
/// without gigabytes of CUDA, so conda-forge's build for CPUs is taken where it can be had.
fn python_with_torch(workspace: &Workspace) -> Result<PathBuf> {
    let shell = &workspace.shell;
    let script = "import sys, torch.distributed; print(sys.executable)";
    if let Ok(python) = cmd!(shell, "python3 -c {script}").ignore_stderr().read() {
        return Ok(python.into());
    }
    if !setup::succeeds(cmd!(shell, "micromamba --version")) {
        return setup::virtual_environment(workspace, "demo/requirements.txt");
    }
    let folder = workspace.cache.join("demo");
    setup::conda_packages(workspace, &folder, &["pytorch=*=cpu_generic*", "python=3.12", "numpy"])?;
    Ok(folder.join("bin/python"))
}
