//! One line of ftrace's text.
//!
//! The text has its times only to the microsecond.

#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Record(Record<'a>),
    /// This many records were overwritten.
    Lost(u64),
}

#[derive(Debug, PartialEq)]
pub struct Record<'a> {
    pub task: &'a str,
    pub tid: u32,
    pub cpu: u32,
    pub time_ns: u64,
    pub name: &'a str,
    pub detail: &'a str,
    /// For a function of a graph.
    pub duration_ns: Option<u64>,
}

/// Returns `None` for a line that says nothing on its own, such as a function's entry in a graph.
pub fn parse(line: &str) -> Option<Line<'_>> {
    if let Some((_, rest)) = line.strip_prefix("CPU:").and_then(|rest| rest.split_once(" [LOST ")) {
        return Some(Line::Lost(rest.split(' ').next()?.parse().unwrap_or(1)));
    }
    graph(line).or_else(|| plain(line)).map(Line::Record)
}

/// `  python-12  [001] d..2. 51.000200: sched_switch: prev_comm=…`, or `… 51.000200: f <-g`
fn plain(line: &str) -> Option<Record<'_>> {
    // A task's name can hold anything, but is padded to 16 bytes.
    let dash = line.bytes().skip(16).position(|byte| byte == b'-')? + 16;
    let (task, rest) = (line.get(..dash)?, line.get(dash + 1..)?);
    let (tid, rest) = rest.split_once('[')?;
    let (cpu, rest) = rest.split_once(']')?;
    let (flags_and_time, rest) = rest.split_once(": ")?;
    let (name, detail) = event(rest);
    Some(Record {
        task: task.trim_start(),
        tid: tid.trim().parse().ok()?,
        cpu: cpu.parse().ok()?,
        time_ns: decimal(flags_and_time.rsplit(' ').next()?, 9)?,
        name,
        detail,
        duration_ns: None,
    })
}

/// `51.000200 |  1)  python-12  | + 12.5 us |  } /* f */`, or `f();`, or `/* event: … */`
fn graph(line: &str) -> Option<Record<'_>> {
    let (time, rest) = line.split_once(" |")?;
    let (cpu, rest) = rest.split_once(')')?;
    let (task, rest) = rest.split_once(" | ")?;
    let (task, tid) = task.trim().rsplit_once('-')?;
    let (duration, text) = rest.split_once('|')?;
    let duration = duration.split_whitespace().rev().nth(1);
    let (time_ns, duration_ns) = (decimal(time.trim(), 9)?, duration.and_then(|us| decimal(us, 3)));
    let text = text.trim();
    let ((name, detail), time_ns) = if let Some(comment) = text.strip_prefix("/* ") {
        (event(comment.trim_end_matches("*/").trim_end()), time_ns)
    } else if let Some(closing) = text.strip_prefix("} /* ") {
        ((closing.split(' ').next()?, ""), time_ns.checked_sub(duration_ns?)?)
    } else {
        ((text.split(['(', ' ']).next().filter(|_| duration_ns.is_some())?, ""), time_ns)
    };
    let (tid, cpu) = (tid.parse().ok()?, cpu.trim().parse().ok()?);
    Some(Record { task, tid, cpu, time_ns, name, detail, duration_ns })
}

fn event(text: &str) -> (&str, &str) {
    let (name, detail) = text.split_at(text.find([':', ' ', '(']).unwrap_or(text.len()));
    (name, detail.trim_start_matches(':').trim())
}

/// The number times ten to the power of `digits`.
fn decimal(text: &str, digits: usize) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    format!("{whole}{fraction:0<digits$.digits$}").parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn described(line: &str) -> Option<String> {
        let Line::Record(record) = parse(line)? else { return None };
        let Record { task, tid, cpu, time_ns, name, detail, duration_ns } = record;
        Some(format!("{task}/{tid}/{cpu}/{time_ns}/{name}/{detail}/{duration_ns:?}"))
    }

    #[test]
    fn reads_events_functions_and_graphs() {
        for (line, expected) in [
            (
                "     a-1 [2] 3: -12      [001] d..2.    51.000200: sched_switch: prev_pid=12",
                "a-1 [2] 3: /12/1/51000200000/sched_switch/prev_pid=12/None",
            ),
            (
                "          python-12      [001] .....    51.000200: vfs_read <-ksys_read",
                "python/12/1/51000200000/vfs_read/<-ksys_read/None",
            ),
            (
                "   51.000200 |   1)   python-12    | + 12.500 us   |  } /* vfs_read */",
                "python/12/1/51000187500/vfs_read//Some(12500)",
            ),
            (
                "   51.000200 |   1)   python-12    |   0.250 us    |    rw_verify_area();",
                "python/12/1/51000200000/rw_verify_area//Some(250)",
            ),
            (
                "   51.000200 |   1)   python-12    |               |  /* sched_waking: pid=3 */",
                "python/12/1/51000200000/sched_waking/pid=3/None",
            ),
        ] {
            assert_eq!(described(line).as_deref(), Some(expected));
        }
        assert_eq!(
            parse("   51.000200 |   1)   python-12    |               |  vfs_read() {"),
            None
        );
        assert_eq!(parse("CPU:1 [LOST 42 EVENTS]"), Some(Line::Lost(42)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_name_of_a_task_is_only_a_name(task in "[!-~][ -~]{0,14}", noise in r"[-\[\]|):. 0-9é}/*]{0,60}") {
            let line = format!("{task:>16}-7       [000] .....     1.000000: f: {noise}");
            let record = described(&line).unwrap();
            let start = format!("{task}/7/0/1000000000/f/");
            prop_assert!(record.starts_with(&start), "{}", record);
            parse(&noise);
        }
    }
}
