//! What the tests need to boot other kernels in QEMU: the oldest supported one, on both
//! architectures, and the two later ones with long-term support.

use anyhow::Result;

use crate::{
    debian::{self, Archive},
    generated::ARCHITECTURES,
    package, setup,
    workspace::Workspace,
};

/// Each kernel's architecture and version, and the Debian release and package that have it.
const KERNELS: [(&str, &str, &str, &str); 4] = [
    ("x86_64", "5.10", SUITE, "linux-image-amd64"),
    ("aarch64", "5.10", SUITE, "linux-image-arm64"),
    ("x86_64", "6.1", "bookworm", "linux-image-cloud-amd64"),
    ("x86_64", "6.12", "trixie", "linux-image-cloud-amd64"),
];
const SUITE: &str = "bullseye";
/// Its Python, which is static and stripped, and what that and its `ctypes` link to.
const USERLAND: [&str; 8] = [
    "busybox-static",
    "python3.9-minimal",
    "libpython3.9-minimal",
    "libpython3.9-stdlib",
    "libcrypt1",
    "libexpat1",
    "libffi7",
    "zlib1g",
];

/// Leaves `VERSION/vmlinuz`, `userland`, the daemon and the bridge in `vm/ARCHITECTURE` in the cache.
pub fn prepare(workspace: &Workspace) -> Result<()> {
    let (shell, parts) = (&workspace.shell, workspace.cache.join("vm"));
    for (architecture, version, suite, package) in KERNELS {
        let folder = parts.join(architecture).join(version);
        setup::once(workspace, &folder, package, || {
            eprintln!("Downloading Linux {version} for {architecture}");
            let archive = Archive::open(suite, debian::architecture(architecture))?;
            let (kernel, root) = (archive.behind(package)?, shell.create_temp_dir()?);
            archive.unpack(&[&kernel], root.path())?;
            let image = root.path().join(kernel.replace("linux-image", "boot/vmlinuz"));
            Ok(shell.copy_file(image, shell.create_dir(&folder)?.join("vmlinuz"))?)
        })?;
    }
    for architecture in ARCHITECTURES {
        let folder = parts.join(architecture).join("userland");
        setup::once(workspace, &folder, &USERLAND.join(" "), || {
            Archive::open(SUITE, debian::architecture(architecture))?.unpack(&USERLAND, &folder)
        })?;
        let built = if architecture == std::env::consts::ARCH {
            package::build(workspace, architecture)?
        } else {
            package::build_only(workspace, architecture, &["systrace-daemon", "systrace-bridge"])?
        };
        for name in ["systrace-daemon", "libsystrace_bridge.so"] {
            shell.copy_file(built.join(name), parts.join(architecture))?;
        }
    }
    Ok(())
}
