//! Which processes the service may trace.

use std::{cell::LazyCell, path::Path};

use anyhow::{Context as _, Result, ensure};
use nix::unistd::User;
use procfs::process::Process;

use crate::{
    catalog::Pattern,
    options::ServiceOptions,
    target::{Target, cgroup_path},
};

/// A cgroup and all those below it.
struct Cgroup {
    /// A controller that names the hierarchy: empty for the unified one, and `None` for any.
    controller: Option<String>,
    /// The pattern ends in `/*`.
    path: Pattern,
}

/// Each pair has the rules that include a process, and those that exclude it.
pub struct Rules {
    cgroups: [Vec<Cgroup>; 2],
    users: [Vec<u32>; 2],
    commands: [Vec<Pattern>; 2],
}

impl Rules {
    pub fn of(options: &ServiceOptions) -> Result<Self> {
        let uid = |name: &str| {
            let uid = name.parse().ok().or_else(|| Some(User::from_name(name).ok()??.uid.as_raw()));
            uid.with_context(|| format!("there is no user {name:?} here. Give the number"))
        };
        let patterns =
            |list: &Vec<String>| list.iter().map(|it| Pattern::new(&format!("*{it}*"))).collect();
        Ok(Self {
            cgroups: [
                parse(&options.cgroup, Cgroup::of)?,
                parse(&options.exclude_cgroup, Cgroup::of)?,
            ],
            users: [parse(&options.user, uid)?, parse(&options.exclude_user, uid)?],
            commands: [&options.command_pattern, &options.exclude_command].map(patterns),
        })
    }

    /// A process must match each kind of include rule that is given, and no exclude rule.
    pub fn admit(&self, target: &Target) -> bool {
        let (cgroups, command) =
            (LazyCell::new(|| target.cgroups()), LazyCell::new(|| target.command_line()));
        passes(&self.cgroups, |cgroup| cgroup.holds(&cgroups))
            && passes(&self.users, |&uid| target.uid() == Some(uid))
            && passes(&self.commands, |pattern| pattern.matches(&command))
    }
}

fn parse<T>(list: &[String], parse_one: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    list.iter().map(|text| parse_one(text.trim())).collect()
}

fn passes<T>([include, exclude]: &[Vec<T>; 2], matches: impl Fn(&T) -> bool) -> bool {
    (include.is_empty() || include.iter().any(&matches)) && !exclude.iter().any(matches)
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
