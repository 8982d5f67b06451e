//! Recording a made-up job. A line of its script is a verb, a number, and words like `rank=1`.
//!
//! `job` has `ranks`, `steps`, and optionally `world`, `device`, `no_sched`, `watched` to have
//! the daemon judge it as it runs, `io_off`, the step after which that collector is off, and
//! `sampled`, the steps of which `collectives` records the first 20. Then comes what each step does
//! before its collective, in milliseconds: `running`, `sleep`, or a span's role. `network` is the
//! collective's own time, `slow_cpu` a factor, and `grow` kilobytes. After the last step, `stuck`
//! is a time and `exit` a delay. `rank`, `from`, `until`, `every` and `moving` say where a line
//! applies. `at` and `holder` are stacks, whose frames are `function:line`, or `function@file:line`
//! in a package. Other words are a span's arguments.

use std::{collections::BTreeMap, path::Path};

use systrace_analysis::{LiveDiagnosis, Verdict};
use systrace_recording::{
    Column, End, Event, Frame, Language, RESIDENT_MEMORY, Role, Sample, Stack, Value, Writer, arg,
    ledger::{COLUMNS, InFlight, Ledger, OnCpu},
    proto::{
        Change, ClockSnapshot, CollectorStatus, Exit, Header, Level, Process, Rank, change::Mode,
        collector_status::State, process::Part,
    },
};

const MS: u64 = 1_000_000;
const PERIOD_NS: u64 = 1_000 * MS / 49;
const START_NS: u64 = 1_000 * MS;
const SELECTORS: [&str; 7] = ["rank", "from", "until", "every", "moving", "at", "holder"];

pub struct Script<'a>(Vec<Line<'a>>);

struct Line<'a> {
    verb: &'a str,
    amount: f64,
    words: BTreeMap<&'a str, &'a str>,
}

struct Player {
    process: Process,
    ledger: Ledger,
    now_ns: u64,
    bytes: u64,
    has_sched: bool,
    events: Vec<Event>,
}

impl Line<'_> {
    fn number(&self, name: &str) -> Option<u64> {
        self.words.get(name).map(|value| value.parse().unwrap())
    }

    fn applies(&self, rank: u32, step: u64, ranks: u64) -> bool {
        let is_listed = |list: &&str| list.split(',').any(|it| it.parse() == Ok(rank));
        self.words.get("rank").is_none_or(is_listed)
            && (self.number("from").unwrap_or(0)..self.number("until").unwrap_or(u64::MAX))
                .contains(&step)
            && (step + 1).is_multiple_of(self.number("every").unwrap_or(1))
            && (!self.words.contains_key("moving") || step % ranks == u64::from(rank))
    }
}

/// Such as `read:3,load:9`, innermost first.
fn stack(text: &str) -> Stack {
    let frame = |text: &str| {
        let (function, line) = text.split_once(':').unwrap();
        let (function, file) = match function.split_once('@') {
            Some((function, file)) => (function, format!("/venv/site-packages/{file}")),
            None => (function, "/job/train.py".into()),
        };
        let (function, file) = (Some(function.into()), Some(file.into()));
        Frame {
            function,
            file,
            line: line.parse().ok(),
            lang: Language::Python,
            ..Frame::default()
        }
    };
    text.split(',').map(frame).collect()
}

impl Player {
    fn pass(&mut self, ns: u64, is_blocked: bool, at: &str, inside: Option<&str>) {
        let (Process { id, pid, .. }, end_ns) = (&self.process, self.now_ns + ns);
        for tick in self.now_ns.div_ceil(PERIOD_NS)..end_ns.div_ceil(PERIOD_NS) {
            let sample = Sample { is_blocked, period_ns: PERIOD_NS, count: 1 };
            let mut event = Event::sample(*id, *pid, tick * PERIOD_NS, sample);
            event.stack = Some(stack(at));
            inside.into_iter().for_each(|inside| event.set(arg::INSIDE, inside));
            self.events.push(event);
        }
        if !is_blocked && self.has_sched {
            self.ledger.ran(OnCpu { tid: *pid, start_ns: self.now_ns, end_ns });
        }
        self.now_ns = end_ns;
    }

    fn open(&mut self, role: Role, name: &str) -> Event {
        self.ledger.began(role, self.process.pid);
        Event::open_span(self.process.id, self.process.pid, self.now_ns, name.into(), role)
    }

    fn close(&mut self, span: Event, how: End) {
        let span = span.ended(how, Some(self.now_ns));
        self.ledger.ended(&span);
        self.events.push(span);
    }

    fn perform(&mut self, line: &Line<'_>, speed: f64) {
        let (ns, at) = ((line.amount * 1e6) as u64, line.words.get("at").unwrap_or(&"train:10"));
        match line.verb {
            "running" => self.pass((ns as f64 * speed) as u64, false, at, None),
            "sleep" => self.pass(ns, true, at, None),
            "grow" => self.bytes += line.amount as u64 * 1024,
            verb => {
                let Some(role) = Role::from_str_name(&format!("ROLE_{}", verb.to_uppercase()))
                else {
                    return;
                };
                let mut span = self.open(role, line.words.get("name").unwrap_or(&verb));
                span.stack = Some(stack(at));
                for (name, value) in line.words.iter().filter(|(name, _)| !SELECTORS.contains(name))
                {
                    span.set(name, value.parse::<i64>().map_or((*value).into(), Value::Integer));
                }
                if let Some(holder) = line.words.get("holder") {
                    span.set(arg::HOLDER_TID, 77_u64);
                    span.set(arg::HOLDER_STACK, Value::Stack(stack(holder)));
                }
                self.pass(ns, role != Role::Gc, at, None);
                self.close(span, End::Returned);
            }
        }
    }

    fn wait(&mut self, until_ns: u64, on_device: bool, how: End) {
        let mut collective = Some(self.open(Role::Collective, "all_reduce"));
        if let Some(mut enqueue) = collective.take_if(|_| on_device) {
            enqueue.set(arg::CALL, "enqueue");
            self.close(enqueue, End::Returned);
        }
        let wait = self.open(if on_device { Role::DeviceWait } else { Role::PeerWait }, "wait");
        self.pass(until_ns - self.now_ns, true, "train:11", None);
        collective.into_iter().chain([wait]).for_each(|span| self.close(span, how));
    }

    fn end_step(&mut self, speed: f64) {
        let span = self.open(Role::Optimizer, "step");
        self.pass((2e6 * speed) as u64, false, "train:12", None);
        self.close(span, End::Returned);
        self.ledger.step_call_ended(self.process.pid, self.now_ns);
    }
}

impl<'a> Script<'a> {
    pub fn parse(text: &'a str) -> Self {
        let line = |line: &'a str| {
            let mut words = line.split_whitespace().peekable();
            let verb = words.next().filter(|verb| *verb != "#")?;
            let amount =
                words.next_if(|it| it.parse::<f64>().is_ok()).map_or(0.0, |it| it.parse().unwrap());
            Some(Line {
                verb,
                amount,
                words: words.map(|it| it.split_once('=').unwrap_or((it, "1"))).collect(),
            })
        };
        Self(text.lines().filter_map(line).collect())
    }

    /// Returns the verdicts of a daemon that has watched it.
    pub fn record(&self, folder: &Path) -> Vec<Verdict> {
        let job = &self.0[0];
        let (ranks, steps) = (job.number("ranks").unwrap(), job.number("steps").unwrap());
        let on_device = job.words.contains_key("device");
        let origin = Some(ClockSnapshot { boottime_ns: START_NS, ..ClockSnapshot::default() });
        let header = Header { host: "node".into(), origin, ..Header::default() };
        let mut watch = LiveDiagnosis::new(header.clone());
        let mut writer = Writer::create(folder, "job", header, 1 << 30, None).unwrap();
        let mut players: Vec<_> =
            (0..ranks as u32).map(|number| self.cast(number, &mut writer)).collect();
        let mut flushes = 0;
        let mut flush = |players: &mut [Player], writer: &mut Writer| {
            let now_ns = players.iter().map(|player| player.now_ns).max().unwrap();
            for Player { process, ledger, bytes, events, .. } in players {
                events.drain(..).for_each(|event| writer.event(event));
                let facts = writer.facts();
                facts.rows.extend(ledger.advance(now_ns, &InFlight::default()));
                facts.processes.push(process.clone());
                let (pool, room_bytes) = (RESIDENT_MEMORY.into(), Some(8 << 30));
                facts.levels.push(Level {
                    process: process.id,
                    time_ns: now_ns,
                    pool,
                    bytes: *bytes,
                    room_bytes,
                    tensors: false,
                });
            }
            writer.pending().time_ns = now_ns;
            let derived = watch.ingest(writer.pending());
            writer.facts().levels.extend(derived.levels);
            writer.facts().groups.extend(derived.groups);
            writer.flush(now_ns, Vec::new()).unwrap();
            flushes += 1;
            if job.words.contains_key("watched") && flushes % 8 == 0 {
                watch.judge();
            }
            now_ns
        };

        let sees_waits = |step: u64| job.number("sampled").is_none_or(|period| step % period < 20);
        for step in 0..steps {
            let lines =
                |rank: usize| self.0.iter().filter(move |it| it.applies(rank as u32, step, ranks));
            let find = |rank, verb| lines(rank).find(|it| it.verb == verb).map(|it| it.amount);
            let speed = |rank| find(rank, "slow_cpu").unwrap_or(1.0);
            for (rank, player) in players.iter_mut().enumerate() {
                lines(rank).for_each(|line| player.perform(line, speed(rank)));
            }
            let network_ns = (1e6 * find(0, "network").unwrap_or(3.0)) as u64;
            let until_ns = players.iter().map(|it| it.now_ns).max().unwrap() + network_ns;
            for (rank, player) in players.iter_mut().enumerate() {
                match sees_waits(step) {
                    true => player.wait(until_ns, on_device, End::Returned),
                    false => player.pass(until_ns - player.now_ns, true, "train:11", None),
                }
                player.end_step(speed(rank));
            }
            let mut switch = |collector: &str, mode: Mode| {
                let (time_ns, collector, mode) = (players[0].now_ns, collector.into(), mode.into());
                writer.facts().changes.push(Change {
                    time_ns,
                    collector,
                    mode,
                    ..Change::default()
                });
            };
            if job.number("io_off") == Some(step) {
                switch("io", Mode::Off);
            }
            if sees_waits(step) != sees_waits(step + 1) {
                switch("collectives", if sees_waits(step) { Mode::Off } else { Mode::On });
            }
            if step % 8 == 0 {
                flush(&mut players, &mut writer);
            }
        }
        players.iter_mut().for_each(|player| self.conclude(player, on_device));
        let end_ns = flush(&mut players, &mut writer);
        writer.finish(end_ns, Vec::new()).unwrap();
        watch.judge().1
    }

    fn cast(&self, number: u32, writer: &mut Writer) -> Player {
        let world_size =
            self.0[0].number("world").or(self.0[0].number("ranks")).map(|it| it as u32);
        let (id, pid, rank) =
            (number + 1, 100 + number, Some(Rank { number, world_size, ..Rank::default() }));
        let (name, part) = ("train.py".into(), Part::Rank.into());
        let process = Process { id, pid, lead: id, name, part, rank, ..Process::default() };
        let collectors = COLUMNS.into_iter().filter_map(Column::collector);
        writer.facts().statuses.extend(collectors.map(|collector| CollectorStatus {
            process: id,
            collector: collector.into(),
            state: State::Attached.into(),
            ..CollectorStatus::default()
        }));
        let mut ledger = Ledger::new(id, pid, START_NS);
        if self.0[0].number("steps") > Some(0) {
            ledger.step_call_ended(pid, START_NS);
        }
        Player {
            process,
            ledger,
            now_ns: START_NS,
            bytes: 500 << 20,
            has_sched: !self.0[0].words.contains_key("no_sched"),
            events: Vec::new(),
        }
    }

    fn conclude(&self, player: &mut Player, on_device: bool) {
        let number = player.process.id - 1;
        for line in self.0.iter().filter(|line| line.applies(number, 0, 1)) {
            let ns = (line.amount * 1e6) as u64;
            match (line.verb, line.words.get("at")) {
                ("stuck", None) => {
                    let how =
                        if line.words.contains_key("fails") { End::Unwound } else { End::Returned };
                    player.wait(player.now_ns + ns, on_device, how);
                }
                ("stuck", Some(at)) => player.pass(ns, true, at, line.words.get("inside").copied()),
                ("evaluate", _) => (0..ns / (20 * MS)).for_each(|batch| {
                    player.pass(20 * MS, false, &format!("layer:{}", batch % 30), None);
                }),
                ("exit", _) => {
                    let [status, signal] =
                        ["status", "signal"].map(|it| line.number(it).map(|it| it as u32));
                    player.now_ns += ns;
                    player.process.exit_ns = Some(player.now_ns);
                    player.process.exit =
                        Some(Exit { status, signal, oom_killed: line.words.contains_key("oom") });
                }
                _ => {}
            }
        }
    }
}
