//! `cargo xtask`: everything that building and checking systrace takes beyond `cargo build`.

mod checks;
mod debian;
mod demo;
mod generated;
mod operations;
mod package;
mod pythons;
mod setup;
mod vendors;
mod vm;
mod workspace;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::workspace::Workspace;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Trace a real 2-rank PyTorch job with a fault, find that, and leave a page and a timeline
    Demo,
    /// Install what is missing, and run the lints and tests
    Test(checks::Options),
    /// Measure what tracing costs
    Bench {
        /// Arguments for the benchmark; try `-- --help`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Hold systrace against PyTorch's own figures on this host's accelerator, and write a table
    DeviceCheck {
        /// The Python of your training jobs
        #[arg(long, value_name = "PATH", default_value = "python3")]
        python: PathBuf,
        /// Arguments for the check; try `-- --help`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Make a tarball, a wheel, a .deb, an .rpm and a container image. They run on old distributions too
    Package {
        #[arg(long, default_value = std::env::consts::ARCH, value_parser = generated::ARCHITECTURES)]
        arch: String,
        #[arg(
            long,
            value_delimiter = ',',
            default_value = "tar,wheel,deb,rpm,image",
            ignore_case = true
        )]
        format: Vec<package::Format>,
        #[arg(long, value_name = "DIR", default_value = "dist")]
        output: PathBuf,
    },
    /// Rebuild the committed eBPF objects
    BuildEbpf,
    /// Regenerate the committed Rust code for proto/, and the data file of each CPython
    Codegen,
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    let workspace = Workspace::locate()?;
    match task {
        Task::Demo => demo::run(&workspace),
        Task::Test(options) => checks::run(&workspace, &options),
        Task::Bench { mut arguments } => {
            let packages = ["bpftrace", "chromium", "g++", "iproute2", "openssl", "time"];
            setup::debian_packages(&workspace, &packages)?;
            operations::install_servers(&workspace)?;
            xshell::cmd!(workspace.shell, "cargo build --locked --release --examples").run()?;
            arguments.insert(0, "bench/bench.py".into());
            workspace.run_as_root(
                &workspace.build_release()?,
                &setup::test_python(&workspace)?,
                &arguments,
            )
        }
        Task::DeviceCheck { python, arguments } => {
            let arguments = [vec!["-m".into(), "device_check".into()], arguments].concat();
            workspace.run_as_root(&workspace.build_release()?, &python, &arguments)
        }
        Task::Package { arch, format, output } => package::run(&workspace, &arch, &format, &output),
        Task::BuildEbpf => generated::build_ebpf(&workspace),
        Task::Codegen => generated::generate_protobuf(&workspace)
            .and_then(|()| pythons::generate_layouts(&workspace)),
    }
}
