//! What a rule has found out about a hang or a death.

use systrace_recording::Stack;

use crate::{FailureKind, Finding};

#[derive(Clone, Debug)]
pub struct Explanation {
    pub kind: FailureKind,
    /// What the culprits did, as it follows their names.
    pub what: String,
    pub evidence: Vec<String>,
    pub advice: String,
    /// The line to change, and its callers.
    pub stack: Option<Stack>,
}

impl Explanation {
    pub fn new(kind: FailureKind, what: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { kind, what: what.into(), evidence: Vec::new(), advice: advice.into(), stack: None }
    }

    pub fn at(self, stack: Option<&Stack>) -> Self {
        Self { stack: stack.cloned(), ..self }
    }

    pub fn with(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    /// Fills in all of `finding` but its summary.
    pub fn complete(self, mut finding: Finding) -> Finding {
        finding.point_at(self.stack.as_deref().unwrap_or_default());
        let action = self.kind.action();
        Finding {
            kind: Some(self.kind),
            action,
            evidence: self.evidence,
            advice: self.advice,
            ..finding
        }
    }
}
