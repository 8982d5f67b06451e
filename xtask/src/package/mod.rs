//! `cargo xtask package`: the same programs and files, packed in each of several formats.

mod deb;
mod image;
mod rpm;
mod wheel;

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use crate::{setup, workspace::Workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Says which rank of a training job is slow, stuck, dead or leaking";
const LICENSE: &str = env!("CARGO_PKG_LICENSE");
/// That of RHEL 8. openEuler 22.03 has 2.34.
const GLIBC: &str = "2.28";
const PROGRAMS: [&str; 2] = ["systrace-daemon", "systrace"];
/// zig is only the linker and C compiler here: it can link against any version of glibc.
const TOOLS: [&str; 3] = ["cargo-zigbuild==0.24.1", "ziglang==0.15.2", "wheel==0.45.1"];
const BRIDGE: &str = "libsystrace_bridge.so";
const CONFIG: &str = "etc/systrace/config.toml";
/// The tarball has only this copy, so that unpacking it never replaces the operator's settings.
const DEFAULT_CONFIG: &str = "usr/share/systrace/config.toml";
const FILES: &[(&str, &str)] = &[
    ("deploy/config.toml", DEFAULT_CONFIG),
    ("deploy/systemd/systrace.service", "usr/lib/systemd/system/systrace.service"),
    ("deploy/systemd/systrace-ship.service", "usr/lib/systemd/system/systrace-ship.service"),
    ("deploy/systemd/systrace-watch.service", "usr/lib/systemd/system/systrace-watch.service"),
    ("deploy/systemd/sysusers.conf", "usr/lib/sysusers.d/systrace.conf"),
    ("deploy/prometheus/alerts.yaml", "usr/share/systrace/alerts.yaml"),
    ("deploy/prometheus/dashboard.json", "usr/share/systrace/dashboard.json"),
    ("deploy/prometheus/watch-dashboard.json", "usr/share/systrace/watch-dashboard.json"),
    ("deploy/on-finding/chat-webhook", "usr/share/systrace/on-finding/chat-webhook"),
    ("deploy/on-finding/kubernetes-drain", "usr/share/systrace/on-finding/kubernetes-drain"),
    ("deploy/on-finding/slurm-drain", "usr/share/systrace/on-finding/slurm-drain"),
    ("docs/reference/compare.schema.json", "usr/share/systrace/compare.schema.json"),
    ("docs/reference/memory.schema.json", "usr/share/systrace/memory.schema.json"),
    ("docs/reference/report.schema.json", "usr/share/systrace/report.schema.json"),
    ("LICENSE-APACHE", "usr/share/doc/systrace/LICENSE-APACHE"),
    ("LICENSE-MIT", "usr/share/doc/systrace/LICENSE-MIT"),
    ("systrace-ebpf/LICENSE-GPL2", "usr/share/doc/systrace/LICENSE-GPL2"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Tar,
    Wheel,
    Deb,
    Rpm,
    /// An OCI archive. It takes a Debian host to make
    Image,
}

/// The staged files, laid out from the root of the file system.
struct Contents<'a> {
    workspace: &'a Workspace,
    architecture: &'a str,
    root: PathBuf,
    /// Where the packages go.
    output: PathBuf,
}

/// Builds both programs and the bridge for an old glibc, and returns their folder.
pub fn build(workspace: &Workspace, architecture: &str) -> Result<PathBuf> {
    build_only(workspace, architecture, &["systrace-daemon", "systrace-cli", "systrace-bridge"])
}

pub fn build_only(workspace: &Workspace, architecture: &str, crates: &[&str]) -> Result<PathBuf> {
    let (shell, tools) = (&workspace.shell, workspace.cache.join("zig"));
    setup::once(workspace, &tools, &TOOLS.join(" "), || {
        setup::empty_environment(workspace, &tools)?;
        Ok(cmd!(shell, "{tools}/bin/pip install --quiet").args(TOOLS).run()?)
    })?;
    let target = format!("{architecture}-unknown-linux-gnu");
    let cargo = if architecture == std::env::consts::ARCH {
        cmd!(shell, "cargo zigbuild")
    } else {
        setup::cargo_building_std(workspace, "zigbuild", "std")?
    };
    let path = format!("{}/bin:{}", tools.display(), std::env::var("PATH")?);
    cargo
        .args(["--locked", "--release"])
        .args(crates.iter().flat_map(|name| ["-p", name]))
        .arg(format!("--target={target}.{GLIBC}"))
        .env("PATH", path)
        .run()?;
    Ok(workspace.target.join(target).join("release"))
}

pub fn run(
    workspace: &Workspace,
    architecture: &str,
    formats: &[Format],
    output: &Path,
) -> Result<()> {
    let shell = &workspace.shell;
    let (binaries, native) =
        (build(workspace, architecture)?, build(workspace, std::env::consts::ARCH)?);
    let scratch = shell.create_temp_dir()?;
    let root = scratch.path().join("root");
    for program in PROGRAMS {
        shell.write_file(
            root.join("usr/bin").join(program),
            shell.read_binary_file(binaries.join(program))?,
        )?;
        cmd!(shell, "{native}/{program} --write-manual {root}/usr/share").quiet().run()?;
    }
    shell.copy_file(binaries.join(BRIDGE), shell.create_dir(root.join("usr/lib/systrace"))?)?;
    for (from, to) in FILES {
        shell.write_file(root.join(to), shell.read_binary_file(from)?)?;
    }
    cmd!(shell, "gzip --recursive --no-name {root}/usr/share/man").quiet().run()?;
    cmd!(shell, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(shell, "chmod -R a+x {root}/usr/bin {root}/usr/share/systrace/on-finding")
        .quiet()
        .run()?;

    let contents = Contents { workspace, architecture, root, output: shell.create_dir(output)? };
    for format in formats {
        let work = shell.create_temp_dir()?;
        match format {
            Format::Tar => contents.pack_tarball(),
            Format::Wheel => wheel::pack(&contents, work.path()),
            Format::Deb => deb::pack(&contents, work.path()),
            Format::Rpm => rpm::pack(&contents, work.path()),
            Format::Image => image::pack(&contents, work.path()),
        }?;
    }
    Ok(())
}

impl Contents<'_> {
    fn pack_tarball(&self) -> Result<()> {
        let Self { workspace: Workspace { shell, .. }, architecture, root, output } = self;
        let tarball = output.join(format!("systrace-{VERSION}-{architecture}.tar.gz"));
        Ok(cmd!(shell, "tar -C {root} --owner=0 --group=0 --sort=name -czf {tarball} usr").run()?)
    }

    /// Copies them to `folder`, with the config file in its place.
    fn install(&self, folder: &Path) -> Result<()> {
        let Self { workspace: Workspace { shell, .. }, root, .. } = self;
        cmd!(shell, "install -D -m 644 {root}/{DEFAULT_CONFIG} {folder}/{CONFIG}").quiet().run()?;
        Ok(cmd!(shell, "cp --archive {root}/usr {folder}").quiet().run()?)
    }
}
