//! The package for Debian and Ubuntu.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::{CONFIG, Contents, GLIBC, SUMMARY, VERSION};
use crate::debian;

pub fn pack(contents: &Contents<'_>, work: &Path) -> Result<()> {
    let (shell, root) = (&contents.workspace.shell, work.join("root"));
    ensure!(
        cmd!(shell, "dpkg-deb --version").read().is_ok(),
        "a .deb needs dpkg-deb: install dpkg, or give --format"
    );
    contents.install(&root)?;
    let architecture = debian::architecture(contents.architecture);
    let control = format!(
        "Package: systrace\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: admin\n\
         Priority: optional\nMaintainer: The systrace project\nDepends: libc6 (>= {GLIBC}), passwd\n\
         Description: {SUMMARY}\n"
    );
    shell.write_file(root.join("DEBIAN/control"), control)?;
    shell.write_file(root.join("DEBIAN/conffiles"), format!("/{CONFIG}\n"))?;
    cmd!(shell, "install deploy/debian/postinst deploy/debian/prerm {root}/DEBIAN")
        .quiet()
        .run()?;
    cmd!(shell, "chmod 755 {root}/DEBIAN").quiet().run()?;
    let package = contents.output.join(format!("systrace_{VERSION}_{architecture}.deb"));
    // Older dpkgs know no zstd.
    Ok(cmd!(shell, "dpkg-deb --root-owner-group -Zgzip --build {root} {package}").run()?)
}
