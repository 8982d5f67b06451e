//! What each of sysTrace's plugins and parameters comes to.

use anyhow::{Result, bail};
use systrace_control::{Request, Settings};
use systrace_recording::{Printable, device::ACTIVITY};

use super::arguments;
use crate::{
    catalog::API,
    collectors::{COUNTERS, FTRACE, SCHED},
};

const COLLECTIVES: &str = "collectives";
/// Each with the collectors that do its work.
const PLUGINS: [Plugin; 10] = [
    Plugin("HBM", &["memory"]),
    Plugin("IO", &["io-calls"]),
    Plugin("MSPTI", &[COLLECTIVES, ACTIVITY, API]),
    Plugin("CPU", &[SCHED]),
    Plugin("Memory", &["paging"]),
    Plugin("GIL", &["gil-handover"]),
    Plugin("Mutex", &["pthread"]),
    Plugin("CacheMiss", &[COUNTERS]),
    Plugin("Ftrace", &[FTRACE]),
    Plugin("Trace", &[FTRACE]),
];

#[derive(Clone, Copy)]
pub struct Plugin(&'static str, &'static [&'static str]);

pub struct Plan {
    pub requests: Vec<Request>,
    /// What will not be as sysTrace has it.
    pub remarks: Vec<String>,
}

impl Plugin {
    /// Case matters: `Memory` is our `paging`, and `HBM` our `memory`.
    pub fn named(name: &str) -> Option<Self> {
        PLUGINS.into_iter().find(|plugin| plugin.0 == name)
    }

    /// The plugin that `name` means in any letter case, if no collector has that name.
    pub fn named_ignoring_case(name: &str) -> Option<Self> {
        PLUGINS.into_iter().find(|plugin| plugin.0.eq_ignore_ascii_case(name))
    }

    pub fn enable(self, mut settings: Settings) -> Result<Plan> {
        let (mut collectors, mut remarks) = (self.1.to_vec(), Vec::new());
        match self.0 {
            "MSPTI" => collectors = of_events(settings.remove("event").as_deref())?,
            // In sysTrace it works with `CPU` off.
            "Memory" => collectors.insert(0, SCHED),
            "Ftrace" => remarks = respell_ftrace(&mut settings),
            "CacheMiss" => arguments::of_perf_stat(&mut settings)?,
            "Trace" if arguments::ends_a_trace(&settings) => return Ok(self.disable()),
            "Trace" => arguments::of_trace_cmd(&mut settings)?,
            _ => {}
        }
        if collectors == [FTRACE] && !settings.contains_key("pid") {
            remarks.push("only the job is traced. pid=all takes the whole host".into());
        }
        settings.entry("duration".into()).or_insert("0".into());
        let enable =
            |it: &str| Request::Enable { collector: it.into(), settings: settings.clone() };
        Ok(Plan { requests: collectors.into_iter().map(enable).collect(), remarks })
    }

    pub fn disable(self) -> Plan {
        let disable = |&collector: &&str| Request::Disable { collector: collector.into() };
        Plan { requests: self.1.iter().map(disable).collect(), remarks: Vec::new() }
    }
}

fn of_events(list: Option<&str>) -> Result<Vec<&'static str>> {
    let mut collectors = Vec::new();
    for event in list.unwrap_or("marker").split(',').map(str::trim) {
        let needed: &[_] = match &*event.to_lowercase() {
            "marker" => &[COLLECTIVES, ACTIVITY],
            "kernel" => &[ACTIVITY],
            "api" => &[API],
            _ => {
                bail!("`MSPTI` has no event `{}`. It has marker, kernel and api", Printable(event))
            }
        };
        collectors.retain(|collector| !needed.contains(collector));
        collectors.extend(needed);
    }
    Ok(collectors)
}

fn respell_ftrace(settings: &mut Settings) -> Vec<String> {
    for (theirs, ours) in [
        ("events", "events"),
        ("func", "func"),
        ("set_event_pid", "pid"),
        ("set_ftrace_pid", "pid"),
    ] {
        if let Some(list) = settings.remove(theirs) {
            let items = list.split([',', ' ']).filter(|item| !item.is_empty());
            items.for_each(|item| arguments::append(settings, ours, &item.replacen('/', ":", 1)));
        }
    }
    settings.retain(|key, value| key != "function_tracer" || !value.eq_ignore_ascii_case("nop"));
    let is_asked = |key: &&str| {
        settings.remove(*key).is_some_and(|it| it == "1" || it.eq_ignore_ascii_case("true"))
    };
    let stacks = ["event_stack_trace", "func_stack_trace"].into_iter().filter(is_asked);
    stacks.map(|key| format!("{key} is left out: the kernel's events get no stacks")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(plugin: &str, settings: &[(&str, &str)]) -> Result<String> {
        let settings = settings.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let line = |request| match request {
            Request::Enable { collector, settings } => settings
                .iter()
                .fold(collector, |line, (key, value)| format!("{line} {key}={value}")),
            other => format!("{other:?}"),
        };
        let requests = Plugin::named(plugin).unwrap().enable(settings)?.requests;
        Ok(Vec::from_iter(requests.into_iter().map(line)).join("; "))
    }

    #[test]
    fn parameters_become_settings() {
        for (plugin, settings, expected) in [
            ("HBM", &[("duration", "10")][..], "memory duration=10"),
            ("Mutex", &[("min_dur_ns", "5")], "pthread duration=0 min_dur_ns=5"),
            ("MSPTI", &[], "collectives duration=0; device duration=0"),
            ("MSPTI", &[("event", "API, Kernel,api")], "device duration=0; api duration=0"),
            (
                "Ftrace",
                &[("events", "irq/a, b"), ("func", "c  *d"), ("set_event_pid", "7")],
                "ftrace duration=0 events=irq:a,b func=c,*d pid=7",
            ),
            (
                "Ftrace",
                &[("events", "sched"), ("function_tracer", "nop"), ("event_stack_trace", "1")],
                "ftrace duration=0 events=sched",
            ),
            (
                "CacheMiss",
                &[("args", " -p 12 -e cycles,r11 --event=cs --timeout 5000")],
                "counters duration=5000ms perf_events=cycles,r11,cs pid=12",
            ),
            (
                "Trace",
                &[("args", "record -e sched -e 'irq:*' -P7 -b 64 -- sleep 5"), ("duration", "2")],
                "ftrace buffer_size_kb=64 duration=2 events=sched,irq:* pid=7",
            ),
            (
                "Trace",
                &[("args", "start -p function_graph -l vfs_read")],
                "ftrace duration=0 func=vfs_read function_tracer=function_graph",
            ),
            ("Trace", &[("args", "stop")], "Disable { collector: \"ftrace\" }"),
        ] {
            assert_eq!(plan(plugin, settings).unwrap(), expected);
        }
    }

    #[test]
    fn anything_else_in_args_is_refused_by_name() {
        for (plugin, args, name) in [
            ("CacheMiss", "-e cycles -o /etc/passwd", "`-o`"),
            ("CacheMiss", "-e cycles ; reboot", "`;`"),
            ("CacheMiss", "--timeout 5s", "`5s`"),
            ("CacheMiss", "-e", "`-e`"),
            ("Trace", "record -e sched python train.py", "`python`"),
            ("Trace", "record -e sched sleep 5 && reboot", "`&&`"),
            ("Trace", "record sleep $(reboot)", "`$(reboot)`"),
            ("Trace", "listen -p 80", "`listen`"),
        ] {
            let message = plan(plugin, &[("args", args)]).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}
