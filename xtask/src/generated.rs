//! Generated files that are committed, so that users need nothing but cargo.
//!
//! Each set has a hash of its sources and of itself beside it. A test fails when that is stale.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use sha2::{Digest as _, Sha256};
use xshell::{Cmd, cmd};

use crate::{setup, workspace::Workspace};

pub const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

struct Generated {
    /// Files and folders, both sources and results.
    paths: &'static [&'static str],
    hash_file: &'static str,
}

const EBPF: Generated = Generated {
    paths: &[
        "systrace-common/src",
        "systrace-ebpf/src",
        "systrace-ebpf/Cargo.toml",
        "systrace-ebpf/Cargo.lock",
        "systrace-daemon/objects/x86_64.o",
        "systrace-daemon/objects/aarch64.o",
        "systrace-daemon/objects/dispatcher.o",
    ],
    hash_file: "systrace-daemon/objects/sources.sha256",
};

const PROTOBUF: Generated = Generated {
    paths: &["proto/recording.proto", "systrace-recording/src/proto/systrace.rs"],
    hash_file: "systrace-recording/src/proto/sources.sha256",
};

impl Generated {
    fn hash(&self, root: &Path) -> Result<String> {
        let mut hash = Sha256::new();
        let mut remaining: Vec<PathBuf> = self.paths.iter().map(PathBuf::from).collect();
        while let Some(path) = remaining.pop() {
            if root.join(&path).is_dir() {
                for entry in fs::read_dir(root.join(&path))? {
                    remaining.push(path.join(entry?.file_name()));
                }
                remaining.sort();
            } else {
                hash.update(path.as_os_str().as_encoded_bytes());
                hash.update(fs::read(root.join(&path))?);
            }
        }
        Ok(format!("{:x}\n", hash.finalize()))
    }

    fn stamp(&self, workspace: &Workspace) -> Result<()> {
        let hash = self.hash(&workspace.shell.current_dir())?;
        Ok(workspace.shell.write_file(self.hash_file, hash)?)
    }
}

/// Runs a cargo subcommand on the eBPF crate, as built for hosts of `architecture`.
pub fn ebpf_cargo<'a>(
    workspace: &'a Workspace,
    subcommand: &str,
    architecture: &str,
) -> Result<Cmd<'a>> {
    let mut flags = vec![format!("--cfg=bpf_target_arch=\"{architecture}\"")];
    // Global functions need BTF, which is made from debug information.
    flags.extend(["-Cdebuginfo=2", "-Clink-arg=--btf"].map(String::from));
    // That must hold no path of the machine that built it.
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home =
        cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("set HOME")?;
    let registries = workspace.shell.read_dir(cargo_home.join("registry/src"))?;
    let sources = [workspace.shell.current_dir(), setup::rust_source(workspace)?];
    let remap = |folder: PathBuf| format!("--remap-path-prefix={}=", folder.display());
    flags.extend(sources.into_iter().chain(registries).map(remap));
    Ok(setup::cargo_building_std(workspace, subcommand, "core")?
        .args([
            "--manifest-path=systrace-ebpf/Cargo.toml",
            "--release",
            "--target=bpfel-unknown-none",
        ])
        .env("CARGO_TARGET_DIR", ebpf_target(workspace, architecture))
        .env("AYA_BPF_TARGET_ARCH", architecture)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

fn ebpf_target(workspace: &Workspace, architecture: &str) -> PathBuf {
    workspace.target.join("ebpf").join(architecture)
}

pub fn build_ebpf(workspace: &Workspace) -> Result<()> {
    setup::debian_packages(workspace, &["llvm"])?;
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = [setup::bpf_linker(workspace)?].into_iter().chain(env::split_paths(&inherited));
    let path = env::join_paths(path)?;
    let strip = |architecture, program, object: &str| {
        let built =
            ebpf_target(workspace, architecture).join("bpfel-unknown-none/release").join(program);
        cmd!(
            workspace.shell,
            "llvm-strip --strip-debug {built} -o systrace-daemon/objects/{object}.o"
        )
        .run()
    };
    for architecture in ARCHITECTURES {
        ebpf_cargo(workspace, "build", architecture)?.env("PATH", &path).run()?;
        strip(architecture, "systrace-ebpf", architecture)?;
    }
    // It reads no registers, so one build serves all hosts.
    strip(ARCHITECTURES[0], "dispatcher", "dispatcher")?;
    EBPF.stamp(workspace)
}

pub fn generate_protobuf(workspace: &Workspace) -> Result<()> {
    let root = workspace.shell.current_dir();
    let mut config = prost_build::Config::new();
    config.out_dir(workspace.shell.create_dir("systrace-recording/src/proto")?);
    config.btree_map(["."]);
    config.type_attribute("systrace.Exit", "#[derive(schemars::JsonSchema, serde::Serialize)]");
    let outer = ["Role", "End", "Column", "Space", "Language", "Resource", "Activity"];
    let nested = ["Process.Part", "Loss.Cause", "Change.Mode", "Change.Author"];
    for name in outer.into_iter().chain(nested) {
        config.type_attribute(
            format!("systrace.{name}"),
            "#[derive(schemars::JsonSchema, serde::Deserialize, serde::Serialize)] \
             #[serde(rename_all = \"snake_case\")]",
        );
    }
    config.compile_fds(protox::compile(["recording.proto"], [root.join("proto")])?)?;
    PROTOBUF.stamp(workspace)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_fresh(generated: &Generated) -> bool {
        let root = Workspace::locate().unwrap().shell.current_dir();
        generated.hash(&root).unwrap()
            == fs::read_to_string(root.join(generated.hash_file)).unwrap()
    }

    #[test]
    fn ebpf_objects_match_their_sources() {
        assert!(is_fresh(&EBPF), "the eBPF objects are stale: run `cargo xtask build-ebpf`");
    }

    #[test]
    fn protobuf_code_matches_the_schema() {
        assert!(is_fresh(&PROTOBUF), "the generated code is stale: run `cargo xtask codegen`");
    }
}
