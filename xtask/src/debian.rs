//! Unpacking Debian's packages, with an apt state of their own so that nothing is installed.

use std::path::Path;

use anyhow::{Context as _, Result};
use xshell::{Shell, TempDir, cmd};

pub struct Archive {
    shell: Shell,
    options: Vec<String>,
    _state: TempDir,
}

impl Archive {
    /// `architecture` is as Debian calls it.
    pub fn open(suite: &str, architecture: &str) -> Result<Self> {
        let shell = Shell::new()?;
        let scratch = shell.create_temp_dir()?;
        shell.change_dir(scratch.path());
        let field = "$(REPO_URI)";
        let mirrors =
            cmd!(shell, "apt-get indextargets --format {field} 'Origin: Debian' 'Label: Debian'")
                .read()?;
        let mirror =
            mirrors.lines().next().context("apt knows no Debian mirror: run `apt-get update`")?;
        let key = "/usr/share/keyrings/debian-archive-keyring.gpg";
        shell
            .write_file("sources.list", format!("deb [signed-by={key}] {mirror} {suite} main\n"))?;
        shell.write_file("status", "")?;
        shell.create_dir("lists/partial")?;
        let state = scratch.path().display();
        let options = vec![
            format!("-oDir::Etc::sourcelist={state}/sources.list"),
            format!("-oDir::Etc::sourceparts={state}/none"),
            format!("-oDir::State={state}"),
            format!("-oDir::State::status={state}/status"),
            format!("-oDir::Cache={state}"),
            format!("-oAPT::Architecture={architecture}"),
            format!("-oAPT::Architectures={architecture}"),
        ];
        cmd!(shell, "apt-get -qq update").args(&options).quiet().run()?;
        Ok(Self { shell, options, _state: scratch })
    }

    /// The package that a metapackage stands for.
    pub fn behind(&self, package: &str) -> Result<String> {
        let lines = cmd!(self.shell, "apt-cache depends {package}").args(&self.options).read()?;
        let first = lines.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(first.with_context(|| format!("Debian has nothing for {package}"))?.into())
    }

    /// `packages`, and all that they depend on.
    pub fn closure(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan =
            cmd!(self.shell, "apt-get --simulate --no-install-recommends install {packages...}")
                .args(&self.options)
                .read()?;
        let name = |line: &str| Some(line.strip_prefix("Inst ")?.split(' ').next()?.into());
        Ok(plan.lines().filter_map(name).collect())
    }

    pub fn unpack(&self, packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
        let (shell, packages) = (&self.shell, packages.iter().map(AsRef::as_ref));
        cmd!(shell, "apt-get -qq download {packages...}").args(&self.options).quiet().run()?;
        shell.create_dir(root)?;
        for file in shell.read_dir(".")? {
            if file.extension() == Some("deb".as_ref()) {
                cmd!(shell, "dpkg-deb --extract {file} {root}").quiet().run()?;
                shell.remove_path(file)?;
            }
        }
        Ok(())
    }
}

/// As Debian calls it.
pub fn architecture(ours: &str) -> &'static str {
    if ours == "aarch64" { "arm64" } else { "amd64" }
}
