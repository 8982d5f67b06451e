//! Where each version of CPython keeps things. `xtask/python_layout.c` defines the fields.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use systrace_common::python::{FrameLayout, HEAD_WORDS, ObjectLayout};

/// A final `t` is the free-threaded build.
const VERSIONS: [(&str, &str); 9] = [
    ("3.8", include_str!("../../catalog/python/3.8.toml")),
    ("3.9", include_str!("../../catalog/python/3.9.toml")),
    ("3.10", include_str!("../../catalog/python/3.10.toml")),
    ("3.11", include_str!("../../catalog/python/3.11.toml")),
    ("3.12", include_str!("../../catalog/python/3.12.toml")),
    ("3.13", include_str!("../../catalog/python/3.13.toml")),
    ("3.13t", include_str!("../../catalog/python/3.13t.toml")),
    ("3.14", include_str!("../../catalog/python/3.14.toml")),
    ("3.14t", include_str!("../../catalog/python/3.14t.toml")),
];

#[derive(Deserialize)]
struct File {
    offsets: toml::Table,
    #[serde(default)]
    published: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Layout {
    #[serde(flatten)]
    pub frames: FrameLayout,
    #[serde(flatten)]
    pub objects: ObjectLayout,
    pub runtime_interpreters: u32,
    pub runtime_gc: u32,
    pub interpreter_threads: u32,
    pub interpreter_modules: u32,
    pub interpreter_gc: u32,
    pub gc_collecting: u32,
    pub gc_youngest: u32,
    pub gc_youngest_pointer: u32,
    pub runtime_gil: u32,
    pub interpreter_gil_pointer: u32,
    pub gil_interval: u32,
    pub gil_holder: u32,
    pub gil_locked: u32,
    pub gil_switches: u32,
    pub gil_futexes: u32,
    pub thread_interpreter: u32,
    pub frame_locals: u32,
    pub first_shim_owner: u32,
    pub code_flags: u32,
    pub code_constants: u32,
    pub code_bytecode: u32,
    pub code_first_traceable: u32,
    pub code_locals: u32,
    pub code_stack_size: u32,
    pub code_thread_bytecodes: u32,
    pub object_head: u32,
    pub type_dict: u32,
    pub type_dict_offset: u32,
    pub type_mro: u32,
    pub function_code: u32,
    pub function_closure: u32,
    pub string_length: u32,
    pub string_wide_data: u32,
    pub dict_used: u32,
    pub dict_keys: u32,
    pub dict_values: u32,
    pub keys_count: u32,
    pub keys_indices: u32,
    pub keys_size: u32,
    pub keys_kind: u32,
}

impl Layout {
    /// `published` reads the word at an offset into the running build's `_PyRuntime`.
    pub fn of(version: &str, published: impl Fn(u32) -> u64) -> Option<Result<Self>> {
        let (_, text) = VERSIONS.iter().find(|(known, _)| *known == version)?;
        let parse = || {
            let mut file: File = toml::from_str(text)?;
            for (name, place) in file.published {
                let offset = u16::try_from(published(place)).context("it publishes nonsense")?;
                file.offsets.insert(name, i64::from(offset).into());
            }
            let layout: Self = file.offsets.try_into()?;
            let fits = layout.frames.frame_head() as usize <= HEAD_WORDS * size_of::<u64>();
            ensure!(fits, "its frames are larger than those of any known build");
            Ok(layout)
        };
        Some(parse())
    }

    /// The offsets in the version's file, which is parsed only once.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn usual(version: &str) -> Option<Self> {
        use std::sync::LazyLock;
        static ALL: LazyLock<BTreeMap<&str, Layout>> = LazyLock::new(|| {
            let parse = |text| toml::from_str::<File>(text).ok()?.offsets.try_into().ok();
            VERSIONS.iter().filter_map(|&(version, text)| Some((version, parse(text)?))).collect()
        });
        ALL.get(version).cloned()
    }

    /// The range of supported versions, for error messages.
    pub fn known_versions() -> String {
        format!("{} to {}", VERSIONS[0].0, VERSIONS[VERSIONS.len() - 1].0.trim_end_matches('t'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_offsets_win_and_unknown_versions_get_nothing() {
        for (version, text) in VERSIONS {
            let layout = Layout::of(version, |_| 96).unwrap().unwrap();
            assert_eq!(layout.interpreter_threads == 96, text.contains("[published]"));
        }
        assert!(Layout::of("3.13", |_| 4000).unwrap().is_err());
        assert!(Layout::of("3.13", |_| u64::MAX).unwrap().is_err());
        assert!(Layout::of("3.15", |_| 0).is_none());
    }
}
