//! A recording of each format version must read in every later one as it did in its own.

#![cfg(test)]

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use systrace_recording::FORMAT_VERSION;

fn objects(lines: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(lines).into_iter().map(Result::unwrap).collect()
}

#[test]
fn every_version_opens_whole() {
    for version in 1..=FORMAT_VERSION {
        let recording = Path::new("../tests/recordings").join(format!("v{version}"));
        let mut export = Command::new(env!("CARGO_BIN_EXE_systrace"));
        let output = export
            .arg("export")
            .arg(&recording)
            .args(["--format=jsonl", "--output=-"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let (now, then) = (
            objects(&output.stdout),
            objects(&fs::read(recording.with_extension("jsonl")).unwrap()),
        );
        assert_eq!(now.len(), then.len());
        for (now, then) in now.iter().zip(&then) {
            // Fields may be added.
            for (field, value) in then.as_object().unwrap() {
                assert_eq!(now[field], *value, "{field} in {then}");
            }
        }
    }
}
