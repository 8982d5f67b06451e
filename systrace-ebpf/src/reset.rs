//! TCP connections that their peers reset.
//!
//! A reset comes in an interrupt, which cannot tell whose socket it is. So it is kept until the
//! socket is closed, which its owner does.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use bytemuck::Zeroable as _;
use systrace_common::{
    event::{Kind, TcpReset},
    process::UNCOUNTED,
};

use crate::{
    ring,
    sys::{self, SOCKET_LAYOUT, kernel_word},
    task::Thread,
};

const AF_INET6: u8 = 10;
const TCP_ESTABLISHED: u8 = 1;

/// By the address of the socket.
#[map]
static TCP_RESETS: LruHashMap<u64, TcpReset> = LruHashMap::with_max_entries(4096, 0);

#[raw_tracepoint]
fn tcp_receive_reset(ctx: RawTracePointContext) {
    let (socket, layout): (u64, _) = (ctx.arg(0), SOCKET_LAYOUT.load());
    // In any other state, the connection was refused, or one side was closing it already.
    if layout.state == 0
        || kernel_word::<u8>(socket, layout.state) != TCP_ESTABLISHED
        || kernel_word::<u64>(socket, layout.owner) == 0
    {
        return;
    }
    let mut reset = TcpReset { reset_ns: sys::now_ns(), ..TcpReset::zeroed() };
    if kernel_word::<u8>(socket, layout.family) == AF_INET6 {
        sys::copy_kernel(&mut reset.peer, socket.wrapping_add(layout.peer_v6.into()));
    } else {
        (reset.peer[10], reset.peer[11]) = (0xff, 0xff);
        sys::copy_kernel(&mut reset.peer[12..], socket.wrapping_add(layout.peer_v4.into()));
    }
    let _ = TCP_RESETS.insert(socket, reset, 0);
}

#[raw_tracepoint]
fn tcp_destroy_sock(ctx: RawTracePointContext) {
    let socket: u64 = ctx.arg(0);
    let Some(reset) = sys::copy(&TCP_RESETS, &socket) else { return };
    let _ = TCP_RESETS.remove(socket);
    if let Some(thread) = Thread::current() {
        let reset = TcpReset { header: thread.header(Kind::TCP_RESET), ..reset };
        ring::send(&reset, thread.process, UNCOUNTED);
    }
}
