//! The job's TCP connections that were reset from their other ends.

use std::{
    collections::BTreeMap,
    mem,
    net::{IpAddr, Ipv6Addr},
};

use systrace_common::event::{Kind, TcpReset};
use systrace_recording::{End, fault, proto::Fault};

use super::tcp::{self, MAX_PEERS};
use crate::{
    catalog::Catalog,
    collectors::{Context, Handler, Output, Setup, Update},
    kernel::{Hook, KernelEvent},
};

/// The rest of the collector needs no eBPF.
pub static HOOK: Hook = Hook {
    optional: &[
        ("tcp_destroy_sock", "tcp_destroy_sock"),
        ("tcp_receive_reset", "tcp_receive_reset"),
    ],
    ..Hook::EMPTY
};

/// A server's clients can reset their connections all the time.
const INTERVAL_NS: u64 = 1_000_000_000;

struct Resets {
    process: u32,
    /// Those that are not recorded yet, by peer.
    pending: BTreeMap<IpAddr, Fault>,
    recorded_ns: u64,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Resets { process: setup.process, pending: BTreeMap::new(), recorded_ns: 0 })
}

impl Resets {
    fn record(&mut self, out: &mut Vec<Output>) {
        out.extend(mem::take(&mut self.pending).into_values().map(Output::Fault));
    }
}

impl Handler for Resets {
    fn handle(&mut self, event: &KernelEvent<'_>, _: &mut Context<'_>, _: &mut Vec<Output>) {
        if event.header.kind == Kind::TCP_RESET
            && let Some(&TcpReset { reset_ns, peer, .. }) = event.read()
            && let peer = Ipv6Addr::from(peer).to_canonical()
            && (self.pending.len() < MAX_PEERS || self.pending.contains_key(&peer))
        {
            let first = || tcp::fault(fault::CONNECTION_RESET, (self.process, peer), reset_ns);
            self.pending.entry(peer).or_insert_with(first).count += 1;
        }
    }

    fn update(&mut self, update: &Update<'_>, _: &Catalog, out: &mut Vec<Output>) {
        if let &Update::Flush { now_ns, is_last } = update
            && !self.pending.is_empty()
            && (is_last || now_ns >= self.recorded_ns + INTERVAL_NS)
        {
            self.recorded_ns = now_ns;
            self.record(out);
        }
    }

    fn end_all(&mut self, _: End, _: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        self.record(out);
    }
}
