//! `cargo xtask test`: lints first, then unit tests, then the real daemon on real jobs.

use anyhow::Result;
use xshell::cmd;

use crate::{generated, operations, package, pythons, setup, vendors, vm, workspace::Workspace};

const QUICK_PACKAGES: &[&str] =
    &["e2fsprogs", "g++", "libamdhip64-5", "python3", "sudo", "systemtap-sdt-dev", "util-linux"];
const SLOW_PACKAGES: &[&str] = &[
    "chromium",
    "cpio",
    "g++-aarch64-linux-gnu",
    "default-jre-headless",
    "golang-go",
    "openssl",
    "qemu-system-arm",
    "qemu-system-x86",
    "qemu-user",
    "runc",
];

pub fn run(workspace: &Workspace, quick: bool, pytest: &[String]) -> Result<()> {
    let shell = &workspace.shell;
    setup::debian_packages(workspace, QUICK_PACKAGES)?;
    let python = setup::test_python(workspace)?;

    if pytest.is_empty() {
        cmd!(shell, "cargo fmt --all --check").run()?;
        cmd!(shell, "cargo fmt --manifest-path systrace-ebpf/Cargo.toml --check").run()?;
        cmd!(shell, "{python} -m ruff check --no-cache").run()?;
        cmd!(shell, "{python} -m ruff format --no-cache --check").run()?;
        let mypy_cache = workspace.cache.join("mypy");
        cmd!(shell, "{python} -m mypy --cache-dir {mypy_cache}").run()?;
        cmd!(shell, "cargo clippy --locked --workspace --all-targets -- --deny warnings").run()?;
        for architecture in generated::ARCHITECTURES {
            generated::ebpf_cargo(workspace, "clippy", architecture)?
                .args(["--locked", "--", "--deny", "warnings"])
                .run()?;
        }
        cmd!(shell, "cargo test --locked --workspace").run()?;
    }

    if !quick {
        setup::debian_packages(workspace, SLOW_PACKAGES)?;
        pythons::install(workspace)?;
        vendors::install(workspace, &python)?;
        vm::prepare(workspace)?;
        operations::prepare(workspace)?;
    }
    // What is tested is what the packages hold.
    let binaries = package::build(workspace, std::env::consts::ARCH)?;
    let test = |marks: &str, more: &[String]| {
        let marks = if quick { format!("({marks}) and not slow") } else { marks.into() };
        let arguments = ["-m".into(), "pytest".into(), "-m".into(), marks];
        workspace.run_as_root(&binaries, &python, &[&arguments, more].concat())
    };
    if !pytest.is_empty() {
        return test("alone or not alone", pytest);
    }
    let side_by_side =
        test("not alone", &["--numprocesses=2", "--dist=loadfile"].map(String::from));
    side_by_side.and(test("alone", &[]))
}
