//! The list of files that are missing or could not be read in full.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

/// Clones share one list, so damage is kept whichever reader or thread comes upon it.
#[derive(Clone, Debug, Default)]
pub struct Damage(Arc<Mutex<BTreeMap<PathBuf, String>>>);

impl Damage {
    /// Only the last fault of each file is kept.
    pub(super) fn note(&self, path: &Path, fault: impl Display) {
        let mut faults = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        faults.insert(path.into(), format!("{} {fault}", path.display()));
    }

    /// Notes a fault that is only inferred, unless a more exact one is known of the file.
    pub(super) fn infer(&self, path: &Path, fault: impl Display) {
        let mut faults = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        faults.entry(path.into()).or_insert_with(|| format!("{} {fault}", path.display()));
    }

    /// A sentence for each damaged file that has been found so far.
    pub fn sentences(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    /// Whether no damage has been found so far.
    pub fn is_empty(&self) -> bool {
        self.sentences().is_empty()
    }
}
