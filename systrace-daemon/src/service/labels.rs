//! What a job's container, pod and Slurm job are called.
//!
//! Labels come only from what the job cannot set, so that it cannot pose as another.

use std::{collections::BTreeMap, fs};

use crate::target::Target;

/// The kubelet has a folder here for each pod, called `NAMESPACE_NAME_UID`.
const POD_LOGS: &str = "/var/log/pods";
const SHORT_ID: usize = 12;

pub type Labels = BTreeMap<&'static str, String>;

/// The labels that follow from the cgroups and the user of `target`.
pub fn of(target: &Target) -> Labels {
    let mut labels = from_cgroups(&target.cgroups());
    if let Some(uid) = labels.get("pod_uid").cloned() {
        let folders = fs::read_dir(POD_LOGS).into_iter().flatten().flatten();
        let mut names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        let folder = names.find(|name| name.ends_with(&format!("_{uid}"))).unwrap_or_default();
        if let [namespace, pod, _] = folder.split('_').collect::<Vec<_>>()[..] {
            labels.extend([("namespace", namespace.into()), ("pod", pod.into())]);
        }
    }
    labels.extend(target.uid().map(|uid| ("uid", uid.to_string())));
    labels
}

/// Finds the Slurm job where the cgroups do not name it. Only root on the host is believed: the
/// title of a `slurmstepd` among the `ancestors`, or else the variable of a job that root runs.
pub fn slurm_job(target: &Target, ancestors: &[u32]) -> Option<String> {
    let is_trusted = |it: &Target| it.uid() == Some(0) && from_cgroups(&it.cgroups()).is_empty();
    let ancestors = ancestors.iter().filter_map(|&pid| Target::open(pid).ok());
    let titled = ancestors.filter(is_trusted).find_map(|it| {
        // As in `slurmstepd: [812.batch]`.
        let title = String::from_utf8(it.command_line()).ok()?;
        Some(title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.to_owned())
    });
    titled.or_else(|| is_trusted(target).then(|| target.initial_variable("SLURM_JOB_ID"))?)
}

/// A container, a Slurm job and a user's own systemd can each make cgroups of any name below
/// theirs. So a path is read from the top, and only down to the first of those.
fn from_cgroups(lines: &str) -> Labels {
    let mut labels = Labels::new();
    let is_id = |text: &str, length, signs: &str| {
        text.len() == length && text.chars().all(|it| it.is_ascii_hexdigit() || signs.contains(it))
    };
    for path in lines.lines().filter_map(|line| line.splitn(3, ':').nth(2)) {
        let mut is_below_slurm = false;
        for part in path.split('/').take_while(|part| !part.starts_with("user@")) {
            let part = part.trim_end_matches(".scope").trim_end_matches(".slice");
            let suffix = part.rsplit(['-', ':']).next().unwrap_or(part);
            if is_id(suffix, 64, "") {
                labels.insert("container", suffix[..SHORT_ID].into());
                break;
            } else if let Some(id) = part.strip_prefix("job_").filter(|_| is_below_slurm) {
                labels.insert("slurm_job", id.into());
                break;
            } else if is_below_slurm && part.starts_with("step_") {
                break;
            } else if let Some((_, uid)) =
                part.rsplit_once("pod").filter(|(_, it)| is_id(it, 36, "-_"))
            {
                labels.insert("pod_uid", uid.replace('_', "-"));
            }
            is_below_slurm |= part.contains("slurm");
        }
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_paths_of_each_runtime_but_not_what_a_job_adds() {
        let (id, uid) =
            ("0123456789ab".repeat(6)[..64].to_owned(), "1b4e28ba-2fa1-11d2-883f-0016d3cca427");
        let (container, pod) = (("container", "0123456789ab"), ("pod_uid", uid));
        let in_systemd = uid.replace('-', "_");
        for (path, expected) in [
            (format!("/kubepods/burstable/pod{uid}/{id}"), vec![container, pod]),
            (
                format!(
                    "/../kubepods.slice/kubepods-pod{in_systemd}.slice/cri-containerd-{id}.scope"
                ),
                vec![container, pod],
            ),
            (format!("/system.slice/docker-{id}.scope"), vec![container]),
            (
                "/system.slice/slurmstepd.scope/job_812/step_0/user/task_3".into(),
                vec![("slurm_job", "812")],
            ),
            ("/user.slice/job_1".into(), vec![]),
            // The job has made the last parts of these itself.
            (format!("/slurm/uid_5/job_812/job_9/pod{uid}/{id}"), vec![("slurm_job", "812")]),
            (format!("/docker/{id}/slurm/job_9/pod{uid}/{}", "f".repeat(64)), vec![container]),
            (format!("/user.slice/user@5.service/slurm/job_9/pod{uid}/{id}"), vec![]),
        ] {
            let labels = from_cgroups(&format!("0::{path}"));
            assert_eq!(
                labels.iter().map(|(name, value)| (*name, &**value)).collect::<Vec<_>>(),
                expected
            );
        }
    }
}
