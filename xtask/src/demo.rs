//! `cargo xtask demo`: traces a running job that has a fault, and reports on it.

use std::{
    io::{self, BufRead as _, BufReader},
    net::TcpListener,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use xshell::cmd;

use crate::{setup, workspace::Workspace};

const RECORDING: &str = "systrace-out/demo";
const PAGE: &str = "systrace-out/demo.html";
const TIMELINE: &str = "systrace-out/demo.pftrace";

pub fn run(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    let python = setup::python_with_torch(workspace)?;
    let binaries = workspace.build_release()?;
    let (daemon, systrace) = (binaries.join("systrace-daemon"), binaries.join("systrace"));
    // This also gets sudo's password out of the way before the job starts.
    workspace
        .privileged()?
        .arg(&daemon)
        .arg("--check")
        .run()
        .context("this host cannot trace yet")?;
    shell.remove_path(RECORDING)?;

    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let torchrun = cmd!(
        shell,
        "{python} -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port} demo/train.py"
    );
    eprintln!("$ {torchrun} &");
    let torchrun = torchrun.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    let mut job = Command::from(torchrun).stdout(Stdio::piped()).spawn()?;
    let mut progress = BufReader::new(job.stdout.take().context("the job has no output")?);
    let mut first_step = String::new();
    ensure!(progress.read_line(&mut first_step)? > 0, "the job did not start training; see above");
    print!("{first_step}");
    thread::spawn(move || io::copy(&mut progress, &mut io::stdout()));

    let traced = workspace
        .privileged()?
        .arg(&daemon)
        .args(["--pid", &job.id().to_string(), "--output", RECORDING])
        .run();
    ensure!(job.wait()?.success(), "the job failed; see above");
    traced?;
    cmd!(shell, "{systrace} report {RECORDING} --html {PAGE}").run()?;
    cmd!(shell, "{systrace} export {RECORDING} --output {TIMELINE}").run()?;
    println!("Open {PAGE} in a browser, and {TIMELINE} at https://ui.perfetto.dev");
    Ok(())
}
