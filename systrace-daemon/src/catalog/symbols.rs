//! Numbers for the names of probed functions, which is all that the kernel can send of them.

use std::sync::{Arc, PoisonError, RwLock};

use super::Pattern;

/// Bounds what a job's libraries can make the daemon hold.
const MAX_SYMBOLS: usize = 1 << 14;

#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: Arc<str>,
    /// The user wants a span for each call, whatever else is made of it.
    pub is_selected: bool,
}

#[derive(Debug, Default)]
pub struct Symbols {
    /// The user's patterns.
    pub selected: Vec<Pattern>,
    known: RwLock<Vec<Symbol>>,
}

impl Symbols {
    /// The number for `name`, or `None` once there are too many names.
    pub fn number(&self, name: &str) -> Option<u32> {
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        let number = known.iter().position(|symbol| *symbol.name == *name).or_else(|| {
            (known.len() < MAX_SYMBOLS).then_some(())?;
            let is_selected = Pattern::any(&self.selected, name.as_bytes());
            known.push(Symbol { name: name.into(), is_selected });
            Some(known.len() - 1)
        });
        number.map(|number| number as u32)
    }

    pub fn get(&self, number: u32) -> Option<Symbol> {
        self.known.read().unwrap_or_else(PoisonError::into_inner).get(number as usize).cloned()
    }
}
