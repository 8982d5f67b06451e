//! The real programs that the tests try `deploy/`, the packages and shipping on.

use anyhow::Result;
use clap::ValueEnum as _;

use crate::{debian::Archive, package, setup, workspace::Workspace};

const CONDA_PACKAGES: [&str; 5] = [
    "etcd=3.4",
    "seaweedfs=4.18",
    "kubernetes-client=1.34",
    "kubernetes-server=1.34",
    "sysroot_linux-64=2.28",
];
/// A root file system that systemd boots, and that a package installs into.
const DEBIAN: [&str; 10] = [
    "coreutils",
    "dash",
    "diffutils",
    "dpkg",
    "gzip",
    "libc-bin",
    "libstdc++6",
    "passwd",
    "procps",
    "systemd",
];

pub fn install_servers(workspace: &Workspace) -> Result<()> {
    setup::conda_packages(workspace, &workspace.cache.join("operations/conda"), &CONDA_PACKAGES)
}

/// Leaves `conda`, `debian`, `prometheus` and `dist` in `operations` in the cache.
pub fn prepare(workspace: &Workspace) -> Result<()> {
    let folder = workspace.cache.join("operations");
    install_servers(workspace)?;
    let (root, prometheus) = (folder.join("debian"), folder.join("prometheus"));
    setup::once(workspace, &root, &DEBIAN.join(" "), || {
        let archive = Archive::open("bookworm", "amd64")?;
        archive.unpack(&archive.closure(&DEBIAN)?, &root)
    })?;
    // To install it would start it, on every address.
    setup::once(workspace, &prometheus, "bookworm", || {
        Archive::open("bookworm", "amd64")?.unpack(&["prometheus"], &prometheus)
    })?;
    workspace.shell.remove_path(folder.join("dist"))?;
    package::run(workspace, "x86_64", package::Format::value_variants(), &folder.join("dist"))
}
