//! The package for RHEL and openEuler.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use super::{Contents, GLIBC, LICENSE, SUMMARY, VERSION};
use crate::setup;

pub fn pack(contents: &Contents<'_>, work: &Path) -> Result<()> {
    let Contents { workspace, architecture, output, .. } = contents;
    setup::debian_packages(workspace, &["rpm"])?;
    let root = work.join("root");
    contents.install(&root)?;
    let macros = [
        ("_topdir", &*work.to_string_lossy()),
        ("_rpmdir", &output.to_string_lossy()),
        ("_dbpath", &work.join("database").to_string_lossy()),
        ("systrace_root", &root.to_string_lossy()),
        ("systrace_version", VERSION),
        ("systrace_summary", SUMMARY),
        ("systrace_license", LICENSE),
        ("systrace_glibc", GLIBC),
    ]
    .map(|(name, value)| format!("--define={name} {value}"));
    let spec = "deploy/rpm/systrace.spec";
    let build =
        cmd!(workspace.shell, "rpmbuild --quiet -bb --target {architecture} {macros...} {spec}");
    Ok(build.run()?)
}
