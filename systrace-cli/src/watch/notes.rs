//! What has been said, in a file that outlasts the watcher. Without it, findings that still hold
//! are said again, and nothing else changes.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, VecDeque},
    env,
    fs::{self, File},
    io::{self, BufWriter, Write as _},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use systrace_analysis::{Cause, Finding};

use super::{MAX_DELAY, Options, source::Source, unix_ns};
use crate::say;

/// A slowdown that comes back within this time is the same one.
const SAME_WITHIN_NS: u64 = 60_000_000_000;
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// A recording may have ended so long before it arrived.
const ARRIVAL_TIME: Duration = Duration::from_secs(120);

/// A finding, as far as is needed to know it again.
#[derive(Deserialize, Serialize)]
pub struct Said<'a> {
    /// Its cause, and for a warning what it is about.
    pub topic: String,
    /// The pids of its job's ranks, by host.
    pub ranks: Cow<'a, BTreeMap<String, BTreeSet<u32>>>,
    pub culprits: BTreeSet<(String, u32)>,
    /// The nodes that it says to drain.
    pub drained: BTreeSet<String>,
    /// The Unix time up to which it is known to have lasted.
    pub until_ns: u64,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Notes {
    /// The Unix time at which all sources were last read.
    watched_ns: Option<u64>,
    /// Each with the time at which it was last in a verdict.
    said: Vec<(Said<'static>, u64)>,
    /// What the program has yet to take, the oldest first.
    pub undelivered: VecDeque<Delivery>,
    #[serde(skip)]
    opened_ns: u64,
    /// The file, and the lock that keeps another watcher from it.
    #[serde(skip)]
    file: Option<(PathBuf, File)>,
    #[serde(skip)]
    saved: Option<Instant>,
    #[serde(skip)]
    cannot_save: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Delivery {
    pub message: String,
    pub failures: u32,
}

pub enum Recalled {
    New,
    Said,
    /// It has been said, and this process meets it for the first time.
    FromBeforeRestart,
}

impl Notes {
    /// Watchers of other sources, or with another program, have notes of their own.
    pub fn open(options: &Options, sources: &[Source]) -> Result<Self> {
        let names = BTreeSet::from_iter(sources.iter().map(|source| &source.name));
        let identity = crc32fast::hash(format!("{names:?} {:?}", options.on_finding).as_bytes());
        let base = || {
            let set = env::var_os("XDG_STATE_HOME").filter(|it| !it.is_empty());
            set.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".local/state")))
        };
        let folder = options.state.clone().or_else(|| Some(base()?.join("systrace")));
        let notes = folder.context("there is no home folder").and_then(|folder| {
            let path = folder.join(format!("watch-{identity:08x}.json"));
            Self::load(&path).with_context(|| format!("cannot keep notes in {}", path.display()))
        });
        match notes {
            Err(error) if options.state.is_none() => {
                say(
                    "warning",
                    &format!("{error:#}. A restart will repeat findings, unless you give --state"),
                );
                Ok(Self::default())
            }
            notes => {
                notes.map_err(|error| anyhow::anyhow!("{error:#}. Give --state another folder"))
            }
        }
    }

    fn load(path: &Path) -> Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let lock = File::create(path.with_extension("lock"))?;
        lock.try_lock().ok().context("another watcher has them")?;
        let mut notes: Self = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            bytes => serde_json::from_slice(&bytes?).unwrap_or_else(|error| {
                say(
                    "warning",
                    &format!(
                        "{} is damaged ({error}), so findings may be repeated",
                        path.display()
                    ),
                );
                Self::default()
            }),
        };
        // What happened while the watcher was away for days is history.
        let oldest_ns = unix_ns(SystemTime::now() - MAX_DELAY);
        if notes.watched_ns.is_some_and(|it| it < oldest_ns) {
            notes.watched_ns = Some(oldest_ns);
            notes.undelivered.clear();
        }
        Ok(Self { file: Some((path.into(), lock)), opened_ns: unix_ns(SystemTime::now()), ..notes })
    }

    /// What has ended before this time has been seen.
    pub fn watched_until(&self) -> Option<SystemTime> {
        Some(UNIX_EPOCH + Duration::from_nanos(self.watched_ns?).saturating_sub(ARRIVAL_TIME))
    }

    pub fn mark_watched(&mut self) {
        let now_ns = unix_ns(SystemTime::now());
        self.watched_ns = Some(now_ns);
        if self.saved.is_none_or(|saved| saved.elapsed() > SAVE_INTERVAL) {
            self.said.retain(|(_, seen_ns)| {
                Duration::from_nanos(now_ns.saturating_sub(*seen_ns)) < 2 * MAX_DELAY
            });
            self.save();
        }
    }

    pub fn recall(&mut self, new: &Said<'_>, finding: &Finding) -> Recalled {
        let Some((old, seen_ns)) = self.said.iter_mut().rfind(|(old, _)| old.covers(new, finding))
        else {
            return Recalled::New;
        };
        old.until_ns = old.until_ns.max(new.until_ns);
        let last_seen_ns = std::mem::replace(seen_ns, unix_ns(SystemTime::now()));
        if last_seen_ns < self.opened_ns { Recalled::FromBeforeRestart } else { Recalled::Said }
    }

    pub fn add(&mut self, said: Said<'_>, message: Option<String>) {
        let Said { topic, ranks, culprits, drained, until_ns } = said;
        let said =
            Said { topic, ranks: Cow::Owned(ranks.into_owned()), culprits, drained, until_ns };
        self.said.push((said, unix_ns(SystemTime::now())));
        self.undelivered.extend(message.map(|message| Delivery { message, failures: 0 }));
        self.save();
    }

    pub fn save(&mut self) {
        let Some((path, _)) = &self.file else { return };
        let write = || {
            let draft = path.with_extension("new");
            let mut file = BufWriter::new(File::create(&draft)?);
            serde_json::to_writer(&mut file, self)?;
            file.flush().and_then(|()| file.get_ref().sync_data())?;
            fs::rename(draft, path)
        };
        let outcome = write();
        if let Some(error) = outcome.as_ref().err().filter(|_| !self.cannot_save) {
            say(
                "warning",
                &format!(
                    "cannot write {}: {error}. A restart would repeat findings",
                    path.display()
                ),
            );
        }
        (self.saved, self.cannot_save) = (Some(Instant::now()), outcome.is_err());
    }
}

impl Said<'_> {
    /// Whether to say `new` would add nothing.
    fn covers(&self, new: &Said<'_>, finding: &Finding) -> bool {
        let has_rank = |(host, pids): (&String, &BTreeSet<u32>)| {
            self.ranks.get(host).is_some_and(|its| !its.is_disjoint(pids))
        };
        let slack_ns = if finding.cause == Cause::Hang { 0 } else { SAME_WITHIN_NS };
        let is_same_time =
            finding.may_be_older() || finding.since_ns <= self.until_ns.saturating_add(slack_ns);
        // A job hangs or dies of one thing at a time.
        let has_no_new_culprit = new.culprits.is_empty()
            || !self.culprits.is_disjoint(&new.culprits)
            || finding.is_fatal() && !self.culprits.is_empty();
        self.topic == new.topic
            && new.drained.is_subset(&self.drained)
            && is_same_time
            && has_no_new_culprit
            && new.ranks.iter().any(has_rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hang(pid: u32, culprit: Option<&str>, drained: Option<&str>) -> Said<'static> {
        Said {
            topic: "hang".into(),
            ranks: Cow::Owned([("n1".into(), [pid].into())].into()),
            culprits: culprit.map(|host| (host.into(), 1)).into_iter().collect(),
            drained: drained.map(String::from).into_iter().collect(),
            until_ns: 100,
        }
    }

    #[test]
    fn a_hang_is_said_again_only_with_a_first_culprit_a_node_to_drain_or_in_another_job_or_time() {
        let is_new = |old: Said<'_>, new: Said<'_>, since_ns| {
            let mut finding = Finding::default();
            (finding.cause, finding.since_ns) = (Cause::Hang, since_ns);
            !old.covers(&new, &finding)
        };
        let named = || hang(7, Some("n1"), None);
        assert!(!is_new(named(), named(), 50) && !is_new(named(), hang(7, None, None), 50));
        assert!(is_new(hang(7, None, None), named(), 50));
        assert!(is_new(named(), hang(7, Some("n1"), Some("n1")), 50));
        assert!(is_new(named(), hang(8, Some("n1"), None), 50) && is_new(named(), named(), 101));
    }

    #[test]
    fn a_watcher_that_was_away_for_a_week_acts_on_only_the_last_day() {
        let folder = tempfile::tempdir().unwrap();
        let (path, now) = (folder.path().join("notes.json"), SystemTime::now());
        let after_hours = |hours: u64| {
            let mut notes = Notes::load(&path).unwrap();
            notes.watched_ns = Some(unix_ns(now - Duration::from_hours(hours)));
            notes.undelivered = [Delivery { message: "drain".into(), failures: 0 }].into();
            notes.save();
            drop(notes);
            let notes = Notes::load(&path).unwrap();
            let caught_up = now.duration_since(notes.watched_until().unwrap()).unwrap();
            (caught_up.as_secs() / 3600, notes.undelivered.len())
        };
        assert_eq!([after_hours(3), after_hours(7 * 24)], [(3, 1), (24, 0)]);
    }
}
