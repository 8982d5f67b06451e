//! Installs what a machine lacks. All but Debian's packages goes into the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use xshell::{Cmd, cmd};

use crate::workspace::Workspace;

/// The last release that borrows rustc's own LLVM instead of needing one installed.
const BPF_LINKER_VERSION: &str = "0.10.4";

/// Installs those of Debian's `packages` that are missing.
pub fn debian_packages(workspace: &Workspace, packages: &[&str]) -> Result<()> {
    let shell = &workspace.shell;
    if !succeeds(cmd!(shell, "apt-get --version")) {
        eprintln!(
            "This system has no apt, so install these packages' equivalents yourself: {packages:?}"
        );
        return Ok(());
    }
    let is_installed = |package: &str| {
        let query =
            cmd!(shell, "dpkg-query --show").args(["--showformat=${db:Status-Status}", package]);
        query.ignore_stderr().read().is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    workspace.privileged()?.args(["apt-get", "update", "-qq"]).run()?;
    workspace
        .privileged()?
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "install",
            "-qqy",
            "--no-install-recommends",
        ])
        .args(missing)
        .run()?;
    Ok(())
}

/// Makes `folder` an environment with conda-forge's `packages`.
pub fn conda_packages(workspace: &Workspace, folder: &Path, packages: &[&str]) -> Result<()> {
    once(workspace, folder, &packages.join(" "), || {
        cmd!(workspace.shell, "micromamba create --yes --quiet --prefix {folder}")
            .args(["--channel", "conda-forge"])
            .args(packages)
            .run()
            .context("this needs micromamba on the PATH. `cargo xtask test` without --all does not")
    })
}

/// Runs `install` to fill `folder`, unless an earlier run has installed the same `contents` there.
pub fn once(
    workspace: &Workspace,
    folder: &Path,
    contents: &str,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (shell, stamp) = (&workspace.shell, folder.join("installed"));
    if !shell.read_file(&stamp).is_ok_and(|installed| installed == contents) {
        shell.remove_path(folder)?;
        install()?;
        shell.write_file(stamp, contents)?;
    }
    Ok(())
}

/// A Python with all that the tests and benchmarks import.
pub fn test_python(workspace: &Workspace) -> Result<PathBuf> {
    virtual_environment(workspace, "tests/requirements.txt")
}

/// The cache's virtual environment, once it has the packages in the file `requirements`.
pub fn virtual_environment(workspace: &Workspace, requirements: &str) -> Result<PathBuf> {
    let shell = &workspace.shell;
    let folder = workspace.cache.join("venv");
    let python = folder.join("bin/python");
    if !succeeds(cmd!(shell, "{python} -m pip --version")) {
        eprintln!("Installing PyTorch into {}. That takes about 6 GB, once.", folder.display());
        empty_environment(workspace, &folder)?;
    }
    cmd!(shell, "{python} -m pip install --quiet --requirement {requirements}").run()?;
    Ok(python)
}

pub fn empty_environment(workspace: &Workspace, folder: &Path) -> Result<()> {
    let shell = &workspace.shell;
    if !succeeds(cmd!(shell, "python3 -c 'import ensurepip'")) {
        debian_packages(workspace, &["python3-venv"])?;
    }
    Ok(cmd!(shell, "python3 -m venv --clear {folder}").run()?)
}

/// The folder that holds `bpf-linker`.
pub fn bpf_linker(workspace: &Workspace) -> Result<PathBuf> {
    let root = workspace.cache.join("bpf-linker");
    cmd!(
        workspace.shell,
        "cargo install bpf-linker --version {BPF_LINKER_VERSION} --locked --root {root}"
    )
    .run()?;
    Ok(root.join("bin"))
}

/// A cargo subcommand that compiles the standard library's `crates` for its target.
pub fn cargo_building_std<'a>(
    workspace: &'a Workspace,
    subcommand: &str,
    crates: &str,
) -> Result<Cmd<'a>> {
    Ok(cmd!(workspace.shell, "cargo {subcommand} -Zbuild-std={crates}")
        .env("RUSTC_BOOTSTRAP", "1")
        // Cargo's only way to take the sources from outside the toolchain.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_source(workspace)?))
}

pub fn rust_source(workspace: &Workspace) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let shell = &workspace.shell;
    let version = cmd!(shell, "rustc --version").read()?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let in_toolchain = Path::new(&cmd!(shell, "rustc --print sysroot").read()?).join(LIBRARY);
    let prefix = workspace.cache.join(format!("rust-src-{version}"));
    let in_cache = prefix.join(LIBRARY);

    if let Some(found) = [&in_toolchain, &in_cache].into_iter().find(|path| path.exists()) {
        Ok(found.clone())
    } else if succeeds(cmd!(shell, "timeout 120 rustup component add rust-src")) {
        Ok(in_toolchain)
    } else if succeeds(cmd!(
        shell,
        "micromamba create -y -p {prefix} -c conda-forge --no-deps rust-src={version}"
    )) {
        Ok(in_cache)
    } else {
        bail!("the Rust library's sources are missing: run `rustup component add rust-src`")
    }
}

pub fn succeeds(command: Cmd<'_>) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}
