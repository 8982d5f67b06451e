//! The `incidents` collector: what it takes to explain a death or a hang.

pub mod flight_recorder;

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use systrace_common::{
    event::{CallWithText, Header, Kind},
    incident::{Exception, Signal},
};
use systrace_recording::{Event, incident};

use super::{Context, Handler, Output, Setup, Update};
use crate::{
    catalog::{Action, Catalog},
    kernel::{Hook, KernelEvent, Requirement, until_nul},
    stacks::{Lookup, PendingStack, Tick, Wait, demangle},
};

pub static HOOK: Hook = Hook {
    requires: Some(Requirement::Scheduler),
    tracepoints: &[("signal_generate", "signal_generate")],
    ..Hook::EMPTY
};

const LONG_WAIT_NS: u64 = 1_000_000_000;
/// Short waits can add up too, so this often a main thread's is looked at, for a socket's peer.
const PEER_INTERVAL_NS: u64 = 250_000_000;
/// An uncaught C++ exception aborts its thread within this time of having its type named.
/// Its message comes in between, which for PyTorch's errors has a whole symbolised stack.
const TERMINATION_NS: u64 = 2_000_000_000;
/// The exceptions of one chain share one look at the process's resources.
const RESOURCES_INTERVAL_NS: u64 = 250_000_000;
/// Only these have an `errno` as their first argument. That of any other type is the job's data.
const TYPES_WITH_ERRNO: [&str; 2] = ["OSError", "BlockingIOError"];

#[derive(Default)]
struct Incidents {
    process: u32,
    is_off: bool,
    /// The last type whose name a thread has demangled.
    demangled: Option<(Header, Arc<str>)>,
    resources_read_ns: u64,
    peer_read_ns: u64,
    /// By thread, its wait, and when that was first seen unless it has been recorded.
    waits: HashMap<u32, (Weak<Wait>, Option<u64>)>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Incidents {
        process: setup.process,
        is_off: !setup.with_incidents,
        ..Incidents::default()
    })
}

impl Handler for Incidents {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        match event.header.kind {
            Kind::SIGNAL if let Some(signal) = event.read() => {
                out.push(self.signal(signal, context))
            }
            Kind::EXCEPTION if let Some(exception) = event.read() => {
                out.extend(self.exception(exception, context))
            }
            Kind::ENTER if let Some(CallWithText { call, text, .. }) = event.read() => {
                let action = context.catalog.probe(call.probe).map(|probe| &probe.action);
                if let Some(Action::Demangle) = action
                    && let Some(name) = type_name(until_nul(text))
                {
                    self.demangled = Some((call.header, name));
                }
            }
            _ => {}
        }
    }

    fn update(&mut self, update: &Update<'_>, _: &Catalog, out: &mut Vec<Output>) {
        match *update {
            Update::Switched { collector: super::INCIDENTS, is_on } => self.is_off = !is_on,
            Update::Tick(tick) if !self.is_off => self.tick(tick, out),
            // The sampler holds on to a wait for as long as it lasts.
            Update::Flush { .. } => self.waits.retain(|_, (wait, _)| wait.strong_count() > 0),
            _ => {}
        }
    }
}

impl Incidents {
    fn signal(&mut self, signal: &Signal, context: &mut Context<'_>) -> Output {
        let Signal { header, number, is_from_kernel, sender } = *signal;
        let mut event = self.instant(header.tid, header.time_ns, incident::SIGNAL.into());
        event.set(incident::NUMBER, u64::from(number));
        if is_from_kernel == 0 {
            event.set(incident::OTHER_PID, u64::from(sender.pid));
            event.set(incident::OTHER_NAME, &*String::from_utf8_lossy(until_nul(&sender.name)));
        }
        if sender.pid != header.pid {
            return Output::Event(event);
        }
        let led_to_it = |(named, _): &(Header, _)| {
            named.tid == header.tid && header.time_ns.saturating_sub(named.time_ns) < TERMINATION_NS
        };
        let thrown =
            self.demangled.take().filter(led_to_it).filter(|_| number == libc::SIGABRT as u32);
        if let Some((_, name)) = thrown {
            event.set(incident::TYPE, name);
        }
        Output::Stacked(event, self.with_resources(header.time_ns, context))
    }

    fn exception(&mut self, exception: &Exception, context: &mut Context<'_>) -> Option<Output> {
        let Exception { header, probe, number, .. } = *exception;
        let probe = context.catalog.probe(probe)?;
        let [name, message] = [&exception.name[..], &exception.message]
            .map(|it| String::from_utf8_lossy(until_nul(it)));
        let mut event = self.instant(header.tid, header.time_ns, probe.name.clone()?);
        if name.is_empty() {
            let is_an_exit = matches!(probe.action, Action::Exception { is_given: false });
            return is_an_exit.then(|| Output::Stacked(event, context.stacks.stack()));
        }
        event.set(incident::TYPE, &*name);
        if number != 0 && TYPES_WITH_ERRNO.contains(&&*name) {
            event.set(incident::ERRNO, u64::from(number));
        }
        if !message.is_empty() {
            event.set(incident::MESSAGE, &*message);
        }
        Some(Output::Stacked(event, self.with_resources(header.time_ns, context)))
    }

    /// The event's stack, and what the process has left of its resources.
    fn with_resources(&mut self, time_ns: u64, context: &mut Context<'_>) -> PendingStack {
        let stack = context.stacks.stack();
        if time_ns < self.resources_read_ns + RESOURCES_INTERVAL_NS {
            return stack;
        }
        self.resources_read_ns = time_ns;
        stack.with(context.stacks.look_up(Lookup::Resources))
    }

    /// A library's own threads sleep for long by design, so only Python's are looked at.
    fn tick(&mut self, tick: &Tick, out: &mut Vec<Output>) {
        let is_pythons = |wait: &&Arc<Wait>| {
            let has_frames = wait.python.as_ref().is_some_and(|it| !it.frames.is_empty());
            wait.tid == tick.pid || has_frames
        };
        for wait in tick.current_waits().filter(is_pythons) {
            let known = self.waits.remove(&wait.tid);
            let known = known.filter(|(known, _)| known.as_ptr() == Arc::as_ptr(wait));
            if known.is_none()
                && wait.tid == tick.pid
                && tick.time_ns >= self.peer_read_ns + PEER_INTERVAL_NS
            {
                self.peer_read_ns = tick.time_ns;
                let event = self.instant(wait.tid, tick.time_ns, incident::SOCKET_WAIT.into());
                out.push(Output::LookedUp(event, Lookup::Peer { tid: wait.tid }));
            }
            let mut since_ns = known.map_or(Some(tick.time_ns), |(_, since_ns)| since_ns);
            if since_ns.take_if(|since_ns| *since_ns + LONG_WAIT_NS <= tick.time_ns).is_some() {
                let event = self.instant(wait.tid, tick.time_ns, incident::LONG_WAIT.into());
                out.push(Output::LookedUp(event, Lookup::Wait { tid: wait.tid }));
            }
            self.waits.insert(wait.tid, (Arc::downgrade(wait), since_ns));
        }
    }

    fn instant(&self, tid: u32, time_ns: u64, name: Arc<str>) -> Event {
        Event::new(
            self.process,
            tid,
            time_ns,
            name,
            systrace_recording::Kind::Instant { size: None },
        )
    }
}

/// `None` if `mangled` is no type, but a function of a backtrace, for example.
fn type_name(mangled: &[u8]) -> Option<Arc<str>> {
    // Only a symbol can be demangled, and this is the one of the type's name.
    let symbol = [b"_ZTS", mangled].concat();
    cpp_demangle::Symbol::with_tail(&symbol).ok().filter(|(_, rest)| rest.is_empty())?;
    Some(demangle(&symbol).strip_prefix("typeinfo name for ")?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_of_a_backtrace_are_not_taken_for_the_exceptions_type() {
        assert_eq!(
            type_name(b"N3c1016AcceleratorErrorE").as_deref(),
            Some("c10::AcceleratorError")
        );
        for function in ["_start", "main", "clone", "_ZN3c105ErrorC2Ev", "PyObject_Call", ""] {
            assert_eq!(type_name(function.as_bytes()), None, "{function}");
        }
    }
}
