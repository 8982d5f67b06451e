//! The container image, as an OCI archive. No container engine is needed to make it.

use std::path::Path;

use anyhow::{Context as _, Result};
use xshell::cmd;

use super::{Contents, VERSION};
use crate::{
    debian::{self, Archive},
    setup,
};

/// A shell for `kubectl exec`, and what the drivers' libraries need, which telemetry loads.
const BASE: [&str; 4] = ["coreutils", "dash", "libc6", "libstdc++6"];
const USERS: &str = "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n";

pub fn pack(contents: &Contents<'_>, work: &Path) -> Result<()> {
    let Contents { workspace, architecture, root, output } = contents;
    let (shell, debian_architecture) = (&workspace.shell, debian::architecture(architecture));
    setup::debian_packages(workspace, &["umoci"])?;
    let [base, layout] = ["base", "layout"].map(|name| work.join(name));
    let archive = Archive::open("bookworm", debian_architecture).context(
        "cannot fetch the image's base. Leave it out with --format, and build deploy/Containerfile",
    )?;
    archive.unpack(&[archive.closure(&BASE)?, vec!["ca-certificates".into()]].concat(), &base)?;
    // For shipping over TLS. The package's own script would make this file.
    let authorities = shell.read_dir(base.join("usr/share/ca-certificates/mozilla"))?;
    let bundle = authorities.iter().map(|it| shell.read_file(it)).collect::<Result<String, _>>()?;
    shell.write_file(base.join("etc/ssl/certs/ca-certificates.crt"), bundle)?;
    shell.write_file(base.join("etc/passwd"), USERS)?;
    shell.remove_path(base.join("usr/share/locale"))?;
    cmd!(shell, "install -d -m 1777 {base}/tmp").quiet().run()?;

    let image = format!("{}:systrace:{VERSION}", layout.display());
    cmd!(shell, "umoci init --layout {layout}").quiet().run()?;
    cmd!(shell, "umoci new --image {image}").quiet().run()?;
    for layer in [&base, root] {
        cmd!(shell, "umoci insert --rootless --image {image} {layer} /").quiet().run()?;
    }
    cmd!(shell, "umoci config --image {image} --os linux --architecture {debian_architecture}")
        .args(["--config.entrypoint=/usr/bin/systrace-daemon", "--config.cmd=--discover"])
        .arg("--config.env=PATH=/usr/bin:/bin")
        .quiet()
        .run()?;
    cmd!(shell, "umoci gc --layout {layout}").quiet().run()?;
    let file = output.join(format!("systrace-{VERSION}-{architecture}.oci.tar"));
    Ok(cmd!(shell, "tar -C {layout} --owner=0 --group=0 --sort=name -cf {file} .").run()?)
}
