//! What the tests need to boot the oldest supported kernel, on both architectures, in QEMU.

use std::path::Path;

use anyhow::{Context as _, Result};
use xshell::cmd;

use crate::{setup, workspace::Workspace};

/// The Debian release whose kernel is 5.10, with BTF.
const SUITE: &str = "bullseye";
/// Its Python, which is static and stripped, and what that and its `ctypes` link to.
const PYTHON: [&str; 7] = [
    "python3.9-minimal",
    "libpython3.9-minimal",
    "libpython3.9-stdlib",
    "libcrypt1",
    "libexpat1",
    "libffi7",
    "zlib1g",
];
/// What a download leaves last.
const LAST_FILE: &str = "python";

/// Leaves `vmlinuz`, `busybox`, `python` and `systrace-daemon` in `vm/ARCHITECTURE` in the cache.
pub fn prepare(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    for (architecture, debian_name) in [("x86_64", "amd64"), ("aarch64", "arm64")] {
        let folder = workspace.cache.join("vm").join(architecture);
        if !folder.join(LAST_FILE).exists() {
            download(workspace, debian_name, &folder)?;
        }
    }

    workspace.build_release()?;
    setup::cargo_building_std(workspace, "build", "std")?
        .args([
            "--locked",
            "--release",
            "--package=systrace-daemon",
            "--target=aarch64-unknown-linux-gnu",
        ])
        .env("CARGO_TARGET_DIR", workspace.target.join("cross"))
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        // Lighter optimisation halves the build, and the guest runs just as well.
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
        .run()?;
    for (architecture, built) in
        [("x86_64", "release"), ("aarch64", "cross/aarch64-unknown-linux-gnu/release")]
    {
        let daemon = workspace.target.join(built).join("systrace-daemon");
        shell.copy_file(daemon, workspace.cache.join("vm").join(architecture))?;
    }
    Ok(())
}

/// Unpacks the packages with an apt state of their own, so that nothing is installed.
fn download(workspace: &Workspace, architecture: &str, folder: &Path) -> Result<()> {
    let shell = &workspace.shell;
    let scratch = shell.create_temp_dir()?;
    let state = scratch.path();
    let _inside = shell.push_dir(state);
    let field = "$(REPO_URI)";
    let mirrors =
        cmd!(shell, "apt-get indextargets --format {field} 'Origin: Debian' 'Label: Debian'")
            .read()?;
    let mirror =
        mirrors.lines().next().context("apt knows no Debian mirror: run `apt-get update`")?;
    shell.write_file(
        "sources.list",
        format!(
            "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {SUITE} main\n"
        ),
    )?;
    shell.write_file("status", "")?;
    shell.create_dir("lists/partial")?;
    let state = state.display();
    let options = [
        format!("-oDir::Etc::sourcelist={state}/sources.list"),
        format!("-oDir::Etc::sourceparts={state}/none"),
        format!("-oDir::State={state}"),
        format!("-oDir::State::status={state}/status"),
        format!("-oDir::Cache={state}"),
        format!("-oAPT::Architecture={architecture}"),
        format!("-oAPT::Architectures={architecture}"),
    ];
    let options = &options;

    eprintln!("Downloading Linux 5.10 for {architecture}");
    cmd!(shell, "apt-get {options...} -qq update").quiet().run()?;
    let dependencies =
        cmd!(shell, "apt-cache {options...} depends linux-image-{architecture}").read()?;
    let kernel = dependencies
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .with_context(|| format!("Debian {SUITE} has no kernel for {architecture}"))?;
    let unpack = |packages: &[&str], root: &str| {
        cmd!(shell, "apt-get {options...} -qq download {packages...}").quiet().run()?;
        for package in
            shell.read_dir(".")?.iter().filter(|path| path.extension() == Some("deb".as_ref()))
        {
            cmd!(shell, "dpkg-deb --extract {package} {root}").quiet().run()?;
            shell.remove_path(package)?;
        }
        anyhow::Ok(())
    };
    unpack(&[kernel, "busybox-static"], "root")?;
    unpack(&PYTHON, LAST_FILE)?;
    shell.create_dir(folder)?;
    shell.copy_file("root/bin/busybox", folder)?;
    shell.copy_file(kernel.replace("linux-image", "root/boot/vmlinuz"), folder.join("vmlinuz"))?;
    cmd!(shell, "mv {LAST_FILE} {folder}").quiet().run()?;
    Ok(())
}
