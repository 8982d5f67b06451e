//! What a job's owner may see and do.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use systrace_control::{Request, is_named, parse_duration};
use systrace_recording::Printable;

use crate::{catalog::Catalog, control::DEFAULT_WINDOW, options::Options, server::View};

/// What tells a job from the others.
#[derive(Clone, Default)]
pub struct Identity {
    /// The name of its folder. It is empty until the recorder has made that.
    pub recording: String,
    pub labels: BTreeMap<String, String>,
    /// Who may read it, besides root and the operators.
    pub user: Option<u32>,
}

/// The limits that the administrator has set.
#[derive(Clone)]
pub struct UserLimits {
    windows: BTreeSet<String>,
    longest: Duration,
}

impl Identity {
    pub fn is_in(&self, View { user, job }: &View) -> bool {
        user.is_none_or(|user| self.user == Some(user))
            && job.as_ref().is_none_or(|id| is_named(&self.recording, &self.labels, id))
    }
}

impl UserLimits {
    /// `None` if users have no access.
    pub fn of(
        Options { service, recording, .. }: &Options,
        catalog: &Catalog,
    ) -> Result<Option<Self>> {
        let mut windows = service.user_windows(catalog)?;
        let forbidden = recording.forbidden(catalog)?;
        windows.retain(|name| !forbidden.contains(name));
        let has_access = !service.no_user_access && !recording.has_ftrace();
        Ok(has_access.then_some(Self { windows, longest: service.max_user_window }))
    }

    /// Refuses a user's change that is beyond the limits, and gives a window its duration.
    pub fn apply(&self, request: &mut Request) -> Result<()> {
        let (Request::Enable { collector, .. } | Request::Disable { collector }) = &*request else {
            return Ok(());
        };
        let choice = match Vec::from_iter(self.windows.iter().map(String::as_str)).join(", ") {
            names if names.is_empty() => names,
            names => format!(", or choose one of {names}"),
        };
        ensure!(
            self.windows.iter().any(|it| it.eq_ignore_ascii_case(collector.trim())),
            "only root may switch `{}`. Run this with sudo{choice}",
            Printable(collector)
        );
        if let Request::Enable { settings, .. } = request {
            let usual = || DEFAULT_WINDOW.min(self.longest).as_secs_f64().to_string();
            let duration = parse_duration(settings.entry("duration".into()).or_insert_with(usual));
            ensure!(
                duration.is_some_and(|it| !it.is_zero() && it <= self.longest),
                "a user's window can last up to {}. Give such a duration, or run this with sudo",
                humantime::format_duration(self.longest)
            );
        }
        Ok(())
    }
}
