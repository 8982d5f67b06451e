//! Which processes the service may trace.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use nix::unistd::User;
use procfs::process::Process;

use crate::{
    catalog::Pattern,
    options::ServiceOptions,
    target::{Target, cgroup_path},
};

#[derive(Clone, Default)]
struct Selectors {
    cgroups: Vec<Cgroup>,
    users: Vec<u32>,
    commands: Vec<Pattern>,
}

/// A cgroup and all those below it.
#[derive(Clone)]
struct Cgroup {
    /// A controller that names the hierarchy: empty for the unified one, and `None` for any.
    controller: Option<String>,
    /// The pattern ends in `/*`.
    path: Pattern,
}

#[derive(Clone, Default)]
pub struct Rules {
    include: Selectors,
    exclude: Selectors,
}

impl Rules {
    pub fn of(options: &ServiceOptions) -> Result<Self> {
        Ok(Self {
            include: Selectors::of(&options.cgroup, &options.user, &options.command_pattern)?,
            exclude: Selectors::of(
                &options.exclude_cgroup,
                &options.exclude_user,
                &options.exclude_command,
            )?,
        })
    }

    /// A process must match each kind of include rule that is given, and no exclude rule.
    pub fn admit(&self, target: &Target) -> bool {
        let kinds = [Selectors::has_cgroup, Selectors::has_user, Selectors::has_command];
        kinds.iter().all(|has| {
            has(&self.include, target) != Some(false) && has(&self.exclude, target) != Some(true)
        })
    }
}

impl Selectors {
    fn of(cgroups: &[String], users: &[String], commands: &[String]) -> Result<Self> {
        let uid = |name: &String| {
            let known = || Some(User::from_name(name.trim()).ok()??.uid.as_raw());
            let uid = name.trim().parse().ok().or_else(known);
            uid.with_context(|| format!("there is no user {name:?} here. Give the number"))
        };
        Ok(Self {
            cgroups: cgroups.iter().map(|path| Cgroup::of(path.trim())).collect::<Result<_>>()?,
            users: users.iter().map(uid).collect::<Result<_>>()?,
            commands: commands.iter().map(|text| Pattern::new(&format!("*{text}*"))).collect(),
        })
    }

    /// These three give `None` if there is no such rule.
    fn has_cgroup(&self, target: &Target) -> Option<bool> {
        let lines = (!self.cgroups.is_empty()).then(|| target.cgroups())?;
        Some(self.cgroups.iter().any(|cgroup| cgroup.holds(&lines)))
    }

    fn has_user(&self, target: &Target) -> Option<bool> {
        (!self.users.is_empty()).then(|| target.uid().is_some_and(|uid| self.users.contains(&uid)))
    }

    fn has_command(&self, target: &Target) -> Option<bool> {
        (!self.commands.is_empty()).then(|| Pattern::any(&self.commands, &target.command_line()))
    }
}

impl Cgroup {
    /// Reads a folder in a mounted hierarchy, or a path as `/proc/PID/cgroup` has it.
    fn of(text: &str) -> Result<Self> {
        let below = |path: &str| Pattern::new(&format!("{}/*", path.trim_end_matches('/')));
        ensure!(!text.is_empty(), "a cgroup is empty. Write / for all");
        let folder = Path::new(text).canonicalize().unwrap_or_else(|_| text.into());
        let mounts = Process::myself()?.mountinfo()?.into_iter();
        let mounts = mounts
            .filter(|it| it.fs_type.starts_with("cgroup") && folder.starts_with(&it.mount_point));
        let Some(mount) = mounts.max_by_key(|mount| mount.mount_point.as_os_str().len()) else {
            ensure!(
                !folder.starts_with("/sys"),
                "{text} is in no cgroup hierarchy. Write it as /proc/PID/cgroup does"
            );
            let root = if text.starts_with(['/', '*']) { "" } else { "/" };
            return Ok(Self { controller: None, path: below(&format!("{root}{text}")) });
        };
        let own = std::fs::read_to_string("/proc/self/cgroup")?;
        let options = mount.super_options.iter().map(|(name, value)| match value {
            Some(value) => format!("{name}={value}"),
            None => name.clone(),
        });
        let controller = options
            .filter(|_| mount.fs_type == "cgroup")
            .find(|it| cgroup_path(&own, it).is_some());
        let path = Path::new(&mount.root).join(folder.strip_prefix(&mount.mount_point)?);
        Ok(Self {
            controller: Some(controller.unwrap_or_default()),
            path: below(&path.to_string_lossy()),
        })
    }

    fn holds(&self, lines: &str) -> bool {
        let is_below =
            |path: &str| self.path.matches(format!("{}/", path.trim_end_matches('/')).as_bytes());
        match &self.controller {
            Some(controller) => cgroup_path(lines, controller).is_some_and(is_below),
            None => lines.lines().filter_map(|line| line.splitn(3, ':').nth(2)).any(is_below),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_holds_those_below_it_and_not_its_namesakes() {
        let lines = "4:memory:/jobs/a/step\n0::/user.slice";
        let holds = |text| Cgroup::of(text).unwrap().holds(lines);
        assert!(
            ["/jobs", "/jobs/a/", "jobs/a/step", "/", "/j*/a", "*/step"].into_iter().all(holds)
        );
        assert!(!["/job", "/jobs/ab", "/a", "/jobs/a/step/1"].into_iter().any(holds));
    }
}
