//! What a job's container, pod and Slurm job are called.

use std::{collections::BTreeMap, fs};

use crate::target::Target;

/// The kubelet has a folder here for each pod, called `NAMESPACE_NAME_UID`.
const POD_LOGS: &str = "/var/log/pods";
const SHORT_ID: usize = 12;

pub type Labels = BTreeMap<&'static str, String>;

pub fn of(target: &Target) -> Labels {
    let mut labels = from_cgroups(&target.cgroups());
    if let Some(uid) = labels.get("pod_uid").cloned() {
        let folders = fs::read_dir(POD_LOGS).into_iter().flatten().flatten();
        let mut names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        let folder = names.find(|name| name.ends_with(&format!("_{uid}"))).unwrap_or_default();
        match folder.split('_').collect::<Vec<_>>()[..] {
            [namespace, pod, _] => {
                labels.extend([("namespace", namespace.into()), ("pod", pod.into())])
            }
            _ => labels.extend(target.initial_variable("HOSTNAME").map(|name| ("pod", name))),
        }
    }
    labels.extend(target.initial_variable("SLURM_JOB_ID").map(|id| ("slurm_job", id)));
    labels.extend(target.uid().map(|uid| ("uid", uid.to_string())));
    labels
}

fn from_cgroups(lines: &str) -> Labels {
    let mut labels = Labels::new();
    let is_of = |text: &str, length, more: &str| {
        text.len() == length && text.chars().all(|it| it.is_ascii_hexdigit() || more.contains(it))
    };
    for path in lines.lines().filter_map(|line| line.splitn(3, ':').nth(2)) {
        for part in
            path.split('/').map(|it| it.trim_end_matches(".scope").trim_end_matches(".slice"))
        {
            let last_word = part.rsplit(['-', ':']).next().unwrap_or(part);
            if is_of(last_word, 64, "") {
                labels.insert("container", last_word[..SHORT_ID].into());
            } else if let Some((_, uid)) =
                part.rsplit_once("pod").filter(|(_, it)| is_of(it, 36, "-_"))
            {
                labels.insert("pod_uid", uid.replace('_', "-"));
            } else if let Some(id) = part.strip_prefix("job_").filter(|_| path.contains("slurm")) {
                labels.insert("slurm_job", id.into());
            }
        }
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_paths_of_each_runtime() {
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
        ] {
            let labels = from_cgroups(&format!("0::{path}"));
            assert_eq!(
                labels.iter().map(|(name, value)| (*name, &**value)).collect::<Vec<_>>(),
                expected
            );
        }
    }
}
