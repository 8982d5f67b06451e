//! conda-forge's CPythons, for the tests to trace and for their headers.

use std::path::PathBuf;

use anyhow::Result;
use xshell::cmd;

use crate::{setup, workspace::Workspace};

/// A final `t` is the free-threaded build.
const SUPPORTED: [&str; 9] =
    ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t"];
/// The tests check that these are refused.
const UNSUPPORTED: [&str; 2] = ["3.7", "3.15"];

/// Leaves each in `pythons/VERSION` in the cache.
pub fn install(workspace: &Workspace) -> Result<()> {
    SUPPORTED
        .into_iter()
        .chain(UNSUPPORTED)
        .try_for_each(|version| home(workspace, version).map(drop))
}

/// Writes the daemon's data file for each version.
pub fn generate_layouts(workspace: &Workspace) -> Result<()> {
    let shell = &workspace.shell;
    let scratch = shell.create_temp_dir()?;
    let program = scratch.path().join("layout");
    for version in SUPPORTED {
        let headers = home(workspace, version)?.join(format!("include/python{version}"));
        cmd!(shell, "cc -w -I{headers} -I{headers}/internal -I{headers}/internal/mimalloc xtask/python_layout.c -o {program}").quiet().run()?;
        let layout = cmd!(shell, "{program}").read()? + "\n";
        shell.write_file(format!("systrace-daemon/catalog/python/{version}.toml"), layout)?;
    }
    Ok(())
}

fn home(workspace: &Workspace, version: &str) -> Result<PathBuf> {
    let home = workspace.cache.join("pythons").join(version);
    let package = match version.strip_suffix('t') {
        Some(version) => format!("python-freethreading={version}"),
        None => format!("python={version}"),
    };
    setup::conda_packages(workspace, &home, &[&package])?;
    Ok(home)
}
