//! What the tests need to boot other kernels in QEMU: the oldest supported one, on both
//! architectures, and one that has function graphs and can swap.

use std::path::Path;

use anyhow::{Context as _, Result};
use xshell::cmd;

use crate::{setup, workspace::Workspace};

/// Each kernel's architecture and version, and the Debian release and package that have it.
const KERNELS: [(&str, &str, &str, &str); 3] = [
    ("x86_64", "5.10", SUITE, "linux-image-amd64"),
    ("aarch64", "5.10", SUITE, "linux-image-arm64"),
    ("x86_64", "6.12", "trixie", "linux-image-cloud-amd64"),
];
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

/// Leaves `vmlinuz-VERSION`, `busybox`, `python` and `systrace-daemon` in `vm/ARCHITECTURE` in the
/// cache.
pub fn prepare(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    for (architecture, version, suite, package) in KERNELS {
        let folder = workspace.cache.join("vm").join(architecture);
        let image = folder.join(format!("vmlinuz-{version}"));
        if !image.exists() {
            eprintln!("Downloading Linux {version} for {architecture}");
            download(workspace, suite, package, &image)?;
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
fn download(workspace: &Workspace, suite: &str, package: &str, image: &Path) -> Result<()> {
    let shell = &workspace.shell;
    let (_, architecture) = package.rsplit_once('-').context("the package has no architecture")?;
    let folder = image.parent().context("the kernel has no folder")?;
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
            "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main\n"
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

    cmd!(shell, "apt-get {options...} -qq update").quiet().run()?;
    let dependencies = cmd!(shell, "apt-cache {options...} depends {package}").read()?;
    let kernel = dependencies
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .with_context(|| format!("Debian {suite} has no kernel for {architecture}"))?;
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
    shell.create_dir(folder)?;
    if suite == SUITE {
        unpack(&PYTHON, "python")?;
        shell.copy_file("root/bin/busybox", folder)?;
        shell.remove_path(folder.join("python"))?;
        cmd!(shell, "mv python {folder}").quiet().run()?;
    }
    Ok(shell.copy_file(kernel.replace("linux-image", "root/boot/vmlinuz"), image)?)
}
