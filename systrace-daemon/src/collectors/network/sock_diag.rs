//! The kernel's statistics of the TCP connections in a process's network namespace.

use std::{fs::File, net::IpAddr, thread};

use anyhow::{Result, anyhow, bail};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_SOCK_DIAG};
use nix::sched::{CloneFlags, setns};

pub struct Connection {
    pub inode: u64,
    pub peer: IpAddr,
    /// The retransmitted packets, without those that the peer says it had already.
    pub lost: u32,
    /// How often in a row its oldest packet has timed out.
    pub timeouts: u8,
}

pub fn connections(pid: u32) -> Result<Vec<Connection>> {
    // A socket stays in the namespace that it was made in, and the thread that entered that ends.
    let open = move || -> Result<Socket> {
        setns(File::open(format!("/proc/{pid}/ns/net"))?, CloneFlags::CLONE_NEWNET)?;
        Ok(Socket::new(NETLINK_SOCK_DIAG)?)
    };
    let socket = thread::Builder::new().spawn(open)?.join().map_err(|_| anyhow!("a panic"))??;
    let mut all = Vec::new();
    dump(&socket, AF_INET, &mut all)?;
    // A kernel may be built without IPv6.
    let _ = dump(&socket, AF_INET6, &mut all);
    Ok(all)
}

fn dump(socket: &Socket, family: u8, all: &mut Vec<Connection>) -> Result<()> {
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::INFO,
        states: StateFlags::ESTABLISHED,
        socket_id: if family == AF_INET { SocketId::new_v4() } else { SocketId::new_v6() },
    }));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    loop {
        let (bytes, _) = socket.recv_from_full()?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(rest)?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or(&[]);
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(it)) => {
                    all.extend(read(&it))
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                _ => bail!("the kernel has no tcp_diag. Load that module"),
            }
        }
    }
}

fn read(response: &InetResponse) -> Option<Connection> {
    let info = response
        .nlas
        .iter()
        .find_map(|it| if let Nla::TcpInfo(it) = it { Some(it) } else { None })?;
    Some(Connection {
        inode: response.header.inode.into(),
        peer: response.header.socket_id.destination_address.to_canonical(),
        lost: info.total_retrans.saturating_sub(info.dsack_dups),
        timeouts: info.retransmits,
    })
}
