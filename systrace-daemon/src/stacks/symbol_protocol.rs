//! What the daemon and the symbol server say to each other: lines of JSON on a Unix socket, each of
//! which can carry a file descriptor.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    ops::Range,
    os::fd::AsFd,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// It comes with the library's descriptor.
#[derive(Deserialize, Serialize)]
pub struct SymbolRequest {
    /// Identifies the library's contents.
    pub library: String,
    /// Where the job has the library. Debug files are looked for beside it.
    pub path: PathBuf,
    pub offset: u64,
    pub with_debug_info: bool,
}

#[derive(Deserialize, Serialize)]
pub enum ServerMessage {
    /// Ends a request.
    Found(FoundSymbols),
    /// Asks for a separate debug file. The reply is `null`, with a descriptor if there is the file.
    OpenDebugFile(PathBuf),
    Warning(String),
}

#[derive(Default, Deserialize, Serialize)]
pub struct FoundSymbols {
    /// Innermost first.
    pub symbols: Vec<Symbol>,
    /// The offsets that are known to have the same symbols.
    pub offsets: Range<u64>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Symbol {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

pub struct Channel<S> {
    socket: S,
    received: Vec<u8>,
}

impl<S: AsFd> Channel<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, received: Vec::new() }
    }

    pub fn send(&self, message: &impl Serialize, file: Option<&File>) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        let descriptors = file.map(File::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors.as_slice()));
        let bytes = [IoSlice::new(line.as_bytes())];
        let sent = sendmsg(&self.socket, &bytes, &mut control, SendFlags::NOSIGNAL)?;
        ensure!(sent == line.len(), "a message was cut short");
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Option<File>)> {
        let mut file = None;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.received) {
                return Ok((serde_json::from_slice(self.received.drain(..=end).as_slice())?, file));
            }
            ensure!(self.received.len() < MAX_MESSAGE_BYTES, "a message is too long");
            let mut bytes = [0; 4096];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            let result = recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
            let count = match result.map_err(io::Error::from) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                result => result?.bytes,
            };
            ensure!(count > 0, "it crashed, or was silent for {REQUEST_TIMEOUT:?}");
            self.received.extend(&bytes[..count]);
            if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
                file = descriptors.next().map(File::from);
            }
        }
    }
}
