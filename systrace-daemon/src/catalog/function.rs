//! Python functions to time: the user's lists, in sysTrace's PyFuncList syntax, and the catalog's.

use std::{fmt, io::Read, str::FromStr};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize, Serializer};
use systrace_recording::{Printable, Role};

use crate::text;

/// In a list, this line asks for what the `gc` collector does anyway.
const GC_LINE: &str = "GC";

/// A module, and the names that lead from it to a function.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub struct Entry {
    pub module: String,
    pub names: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Function {
    pub entry: Entry,
    /// The stage that a call stands for. With `step`, each call ends one.
    pub role: Option<Role>,
    /// Leave the function out where a native probe already gives its stage.
    #[serde(default)]
    pub fallback: bool,
    /// It is such a fallback, and runs exactly where a range does, so the guard can swap the two.
    #[serde(default)]
    pub replaces_range: bool,
    /// Never spend a watchpoint on the function, as its calls are long or far too many.
    #[serde(default)]
    pub sampled: bool,
    /// Each call is one iteration of an engine for inference.
    #[serde(default)]
    pub iteration: bool,
    /// The user named it.
    #[serde(skip)]
    pub is_asked_for: bool,
}

/// A function that runs in each process that a launcher starts, and is given its number.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spawner {
    pub name: String,
    /// How the path of its file ends.
    pub file: String,
    pub function: String,
    /// Counts from 0.
    pub argument: u8,
}

impl Function {
    pub fn asked_for(entry: Entry, role: Option<Role>) -> Self {
        Self {
            entry,
            role,
            fallback: false,
            replaces_range: false,
            sampled: false,
            iteration: false,
            is_asked_for: true,
        }
    }
}

impl Entry {
    /// The entries of a list, in order.
    pub fn list(file: impl Read) -> Result<Vec<Self>> {
        (1..)
            .zip(
                text::read(file)?
                    .lines()
                    .map(|line| line.split('#').next().unwrap_or_default().trim()),
            )
            .filter(|(_, line)| !line.is_empty() && !line.eq_ignore_ascii_case(GC_LINE))
            .map(|(number, line)| line.parse().map_err(|error| anyhow!("line {number}: {error}")))
            .collect()
    }
}

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
        };
        let parse = || {
            let (module, names) = text.split_once('@')?;
            let names: Vec<String> =
                names.split(['@', '.']).map(|name| name.trim().into()).collect();
            let is_valid =
                module.trim().split('.').all(is_name) && names.iter().all(|name| is_name(name));
            is_valid.then(|| Self { module: module.trim().into(), names })
        };
        parse().ok_or_else(|| {
            format!(
                "`{}` names no function. Write module@function or module@Class@method",
                Printable(text)
            )
        })
    }
}

impl TryFrom<String> for Entry {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.module, self.names.join("@"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_malformed_line_is_reported_with_its_number() {
        for wrong in ["train_step", "a@", "@b", "ab", "a b@c", "a@b()", "a..b@c"] {
            let message = Entry::list(format!("# list\nGC\n{wrong}\n").as_bytes()).unwrap_err();
            assert!(message.to_string().starts_with(&format!("line 3: `{wrong}`")), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_list_reads_the_same_however_it_is_saved(
            lines in prop::collection::vec(("[a-z_]{1,4}(\\.[a-z]{1,3})?(@[A-Za-z_训]{1,4}){1,3}", "[ \t]{0,2}", "( # why)?((\r?\n|\r)(GC|gc|# 注)? ?)?(\r?\n|\r)"), 0..8),
            encoding in 0..3,
        ) {
            let text: String = lines.iter().map(|(entry, space, end)| format!("{space}{entry}{space}{end}")).collect();
            let bytes = match encoding {
                0 => text.into_bytes(),
                1 => format!("\u{feff}{text}").into_bytes(),
                _ => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            };
            let read: Vec<_> = Entry::list(&*bytes).unwrap().iter().map(Entry::to_string).collect();
            prop_assert_eq!(read, lines.into_iter().map(|(entry, ..)| entry).collect::<Vec<_>>());
        }
    }
}
