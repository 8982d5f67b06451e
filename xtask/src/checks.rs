//! `cargo xtask test`: lints first, then unit tests, then the real daemon on real jobs.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use crate::{generated, operations, package, pythons, setup, vendors, vm, workspace::Workspace};

/// Every supported release of Debian and Ubuntu has these.
const PACKAGES: &[&str] = &[
    "e2fsprogs",
    "g++",
    "nftables",
    "procps",
    "python3",
    "sudo",
    "systemtap-sdt-dev",
    "util-linux",
];
const SLOW_PACKAGES: &[&str] = &[
    "chromium",
    "cpio",
    "curl",
    "g++-aarch64-linux-gnu",
    "default-jre-headless",
    "golang-go",
    "iproute2",
    "jq",
    "libamdhip64-5",
    "openssl",
    "qemu-system-arm",
    "qemu-system-x86",
    "qemu-user",
    "runc",
];

#[derive(clap::Args)]
pub struct Options {
    /// Also run the slow tests: other kernels in QEMU, every Python, Kubernetes, Spark and more
    #[arg(long)]
    all: bool,
    /// Run only what --all adds
    #[arg(long, conflicts_with = "all")]
    slow: bool,
    /// Run only the end-to-end tests, with these arguments for pytest
    #[arg(last = true)]
    pytest: Vec<String>,
}

pub fn run(workspace: &Workspace, Options { all, slow, pytest }: &Options) -> Result<()> {
    setup::debian_packages(workspace, PACKAGES)?;
    let python = setup::test_python(workspace)?;
    if pytest.is_empty() && !slow {
        lint(workspace, &python)?;
        cmd!(workspace.shell, "cargo test --locked --workspace").run()?;
    }
    if *all || *slow {
        setup::debian_packages(workspace, SLOW_PACKAGES)?;
        setup::virtual_environment(workspace, "tests/requirements-slow.txt")?;
        pythons::install(workspace)?;
        vendors::install(workspace, &python)?;
        vm::prepare(workspace)?;
        operations::prepare(workspace)?;
    }

    // The tests run the very programs that the packages hold.
    let binaries = package::build(workspace, std::env::consts::ARCH)?;
    let tier = match (all, slow) {
        (true, _) => "(slow or not slow)",
        (_, true) => "slow",
        _ => "not slow",
    };
    let test = |marks: String, more: &[String]| {
        let arguments = ["-m".into(), "pytest".into(), "-m".into(), marks];
        workspace.run_as_root(&binaries, &python, &[&arguments, more].concat())
    };
    if !pytest.is_empty() {
        return test(tier.into(), pytest);
    }
    let side_by_side = ["--numprocesses=2", "--dist=loadfile"].map(String::from);
    test(format!("{tier} and not alone"), &side_by_side).and(test(format!("{tier} and alone"), &[]))
}

fn lint(workspace: &Workspace, python: &Path) -> Result<()> {
    let (shell, mypy_cache) = (&workspace.shell, workspace.cache.join("mypy"));
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo fmt --manifest-path systrace-ebpf/Cargo.toml --check").run()?;
    cmd!(shell, "{python} -m ruff check --no-cache").run()?;
    cmd!(shell, "{python} -m ruff format --no-cache --check").run()?;
    cmd!(shell, "{python} -m mypy --cache-dir {mypy_cache}").run()?;
    cmd!(shell, "cargo clippy --locked --workspace --all-targets -- --deny warnings").run()?;
    // The fuzz targets are outside the workspace, and take its versions of their dependencies.
    shell.copy_file("Cargo.lock", "fuzz")?;
    cmd!(shell, "cargo fmt --manifest-path fuzz/Cargo.toml --check").run()?;
    cmd!(shell, "cargo clippy --manifest-path fuzz/Cargo.toml -- --deny warnings")
        .env("CARGO_TARGET_DIR", &workspace.target)
        .run()?;
    for architecture in generated::ARCHITECTURES {
        generated::ebpf_cargo(workspace, "clippy", architecture)?
            .args(["--locked", "--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}
