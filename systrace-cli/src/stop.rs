//! Waiting between the rounds of a command that runs until it is told to stop.

use std::{
    io,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

/// Catches SIGINT and SIGTERM.
pub struct StopSignal(Receiver<i32>);

impl StopSignal {
    pub fn listen() -> io::Result<Self> {
        let ((send, received), mut signals) = (mpsc::channel(), Signals::new([SIGINT, SIGTERM])?);
        thread::spawn(move || signals.forever().try_for_each(|signal| send.send(signal)));
        Ok(Self(received))
    }

    /// Sleeps until one has come or the `time` is over, and returns whether one has.
    pub fn comes_within(&self, time: Duration) -> bool {
        self.0.recv_timeout(time).is_ok()
    }
}
