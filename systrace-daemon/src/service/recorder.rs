//! The recorder of one job: this program again, as a child that follows the pids on its input.

use std::{
    ffi::OsString,
    io::{self, BufRead as _, BufReader, Read as _, Write as _},
    os::unix::process::CommandExt as _,
    process::{ChildStdin, Command, ExitStatus, Stdio},
    thread,
};

use systrace_control::Overview;
use systrace_recording::Owner;
use tokio::sync::mpsc::UnboundedSender;

use super::{Event, scanner::Candidate};
use crate::clock;

const MAX_OVERVIEW_BYTES: u64 = 1 << 20;

pub struct Recorder {
    pub pid: u32,
    /// The abstract socket on which it answers the service.
    pub socket: String,
    pub roots: Vec<Candidate>,
    pub is_attached: bool,
    /// It stops when this closes, so also when the service is killed.
    input: Option<ChildStdin>,
}

pub struct Ending {
    pub status: io::Result<ExitStatus>,
    pub last_word: Option<Overview>,
}

impl Recorder {
    pub fn start(
        roots: Vec<Candidate>,
        flags: &[OsString],
        owner: Option<Owner>,
        events: UnboundedSender<Event>,
    ) -> io::Result<Self> {
        let socket = format!("systrace-recorder/{}-{}", std::process::id(), clock::now_ns());
        // This one outlasts an upgrade of the package.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("systrace-daemon").args(flags).arg(format!("--supervised={socket}"));
        command.args(roots.iter().map(|root| format!("--pid={}", root.pid)));
        command.args(roots[0].labels.iter().map(|(name, value)| format!("--label={name}={value}")));
        command.env_remove("NOTIFY_SOCKET").process_group(0);
        if let Some(Owner { uid, gid }) = owner {
            command.env("SUDO_UID", uid.to_string()).env("SUDO_GID", gid.to_string());
        }
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (pid, input) = (child.id(), child.stdin.take());
        let (messages, output) = (child.stderr.take(), child.stdout.take());

        let said = events.clone();
        thread::Builder::new().name("relay".into()).spawn(move || {
            for line in messages
                .into_iter()
                .flat_map(|it| BufReader::new(it).split(b'\n').map_while(Result::ok))
            {
                let _ = said.send(Event::Said(pid, String::from_utf8_lossy(&line).into()));
            }
        })?;
        thread::Builder::new().name("wait".into()).spawn(move || {
            let last_word = output.and_then(|it| {
                serde_json::from_reader(BufReader::new(it.take(MAX_OVERVIEW_BYTES))).ok()
            });
            let _ = events.send(Event::Ended(pid, Ending { status: child.wait(), last_word }));
        })?;
        Ok(Self { pid, socket, roots, is_attached: false, input })
    }

    /// Whether `candidate` is of its job.
    pub fn wants(&self, candidate: &Candidate) -> bool {
        self.input.is_some() && belongs(&self.roots, candidate)
    }

    pub fn follow(&mut self, candidate: Candidate) {
        // If it is on its way out, the candidate gets a new one.
        let _ = self.input.as_mut().map(|input| writeln!(input, "{}", candidate.pid));
        self.roots.push(candidate);
    }

    pub fn stop(&mut self) {
        self.input = None;
    }
}

/// Two jobs can have the same address, but no job has a rank twice.
pub fn belongs(roots: &[Candidate], candidate: &Candidate) -> bool {
    let seats = || roots.iter().filter_map(|root| root.seat.as_ref());
    let shares_a_job = candidate.seat.as_ref().is_some_and(|(job, rank)| {
        seats().any(|(its, _)| its == job)
            && seats()
                .all(|(_, other)| (other.number, other.restarts) != (rank.number, rank.restarts))
    });
    shares_a_job || roots.iter().any(|root| root.ancestors.contains(&candidate.pid))
}
