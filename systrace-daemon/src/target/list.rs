//! A list of processes that several threads share.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Target;

/// The processes that are followed, with their ids.
#[derive(Clone, Default)]
pub struct ProcessList(Arc<Mutex<Vec<Member>>>);

type Member = (u32, Weak<Target>);

impl ProcessList {
    pub fn add(&self, id: u32, target: &Arc<Target>) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, target)| target.strong_count() > 0);
        all.push((id, Arc::downgrade(target)));
    }

    pub fn all(&self) -> Vec<(u32, Arc<Target>)> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter_map(|(id, target)| Some((*id, target.upgrade()?))).collect()
    }
}
