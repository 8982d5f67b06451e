//! The wheel. It has no Python: pip only puts the programs into an environment's `bin`.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use super::{Contents, GLIBC, LICENSE, SUMMARY, VERSION};

pub fn pack(contents: &Contents<'_>, work: &Path) -> Result<()> {
    let Contents { workspace, architecture, root, output } = contents;
    let (shell, python) = (&workspace.shell, workspace.cache.join("zig/bin/python"));
    let [data, about] =
        ["data", "dist-info"].map(|it| work.join(format!("systrace-{VERSION}.{it}")));
    for (from, to) in [
        ("usr/bin", data.join("scripts")),
        ("usr/lib/systrace", data.join("data/lib/systrace")),
        ("usr/share/man", data.join("data/share/man")),
        ("usr/share/doc/systrace", about.join("licenses")),
    ] {
        shell.create_dir(&to)?;
        cmd!(shell, "cp --archive {root}/{from}/. {to}").quiet().run()?;
    }
    let readme = shell.read_file("README.md")?;
    let metadata = format!(
        "Metadata-Version: 2.1\nName: systrace\nVersion: {VERSION}\nSummary: {SUMMARY}\n\
         License: {LICENSE}\nDescription-Content-Type: text/markdown\n\n{readme}"
    );
    shell.write_file(about.join("METADATA"), metadata)?;
    let platform = format!("manylinux_{}_{architecture}", GLIBC.replace('.', "_"));
    let wheel = format!(
        "Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: py3-none-{platform}\n"
    );
    shell.write_file(about.join("WHEEL"), wheel)?;
    Ok(cmd!(shell, "{python} -m wheel pack {work} --dest-dir {output}").run()?)
}
