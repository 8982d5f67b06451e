//! Writes a recording of one rank that allocates and frees, for the benchmark of `systrace memory`.
//!
//! `churn FOLDER EVENTS LIVE`

use std::{collections::VecDeque, env, error::Error, path::Path};

use systrace_recording::{
    Event, Frame, Kind, Language, Memory, Stack, Writer, arg,
    proto::{ClockSnapshot, Header, LedgerRow, Process, process::Part},
};

const STACKS: u64 = 500;
const DEPTH: u64 = 60;
const EVENT_NS: u64 = 10_000;
const EVENTS_PER_STEP: u64 = 5000;

fn stack(number: u64) -> Stack {
    let frame = |depth: u64| Frame {
        function: Some(format!("function_{depth}").into()),
        file: Some("model.py".into()),
        line: Some((number % (depth * 9 + 1)) as u32),
        lang: if depth.is_multiple_of(3) { Language::Python } else { Language::Native },
        ..Frame::default()
    };
    (0..DEPTH).map(frame).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [folder, events, live] = &arguments[..] else {
        return Err("churn FOLDER EVENTS LIVE".into());
    };
    let (events, most_live): (u64, usize) = (events.parse()?, live.parse()?);
    let header = Header { origin: Some(ClockSnapshot::default()), ..Header::default() };
    let mut writer = Writer::create(Path::new(folder), "churn", header, u64::MAX >> 8, None)?;
    let rank = Process { id: 1, lead: 1, pid: 1, part: Part::Rank.into(), ..Process::default() };
    writer.facts().processes.push(rank);

    let stacks: Vec<_> = (0..STACKS).map(stack).collect();
    let mut live = VecDeque::new();
    for number in 0..events {
        let (time_ns, mixed) =
            (number * EVENT_NS, number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20);
        let is_full = live.len() >= most_live;
        let kind = live.pop_front_if(|_| is_full).map(Kind::Free).unwrap_or_else(|| {
            let memory = Memory {
                address: Some(number << 9),
                size: Some(mixed % 4096),
                ..Memory::default()
            };
            live.push_back(memory);
            Kind::Alloc(memory)
        });
        let mut event = Event::new(1, 1, time_ns, "call".into(), kind);
        event.stack = Some(stacks[(mixed % STACKS) as usize].clone());
        event.set(arg::STAGE, "forward");
        writer.event(event);
        if number.is_multiple_of(EVENTS_PER_STEP) {
            let (step, end_ns) =
                (Some(number / EVENTS_PER_STEP), time_ns + EVENTS_PER_STEP * EVENT_NS);
            writer.facts().rows.push(LedgerRow {
                process: 1,
                start_ns: time_ns,
                end_ns,
                step,
                ..LedgerRow::default()
            });
        }
        if writer.is_full() {
            writer.flush(time_ns, Vec::new())?;
        }
    }
    Ok(writer.finish(events * EVENT_NS, Vec::new())?)
}
