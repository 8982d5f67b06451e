//! Opening a trace as text: inflated, decoded and within limits.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::Path,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBarIter;
use systrace_recording::decode_text;

use crate::progress;

pub const TRUNCATED: &str = "it is truncated. Wait for the profiler to finish, or copy it again";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const BUFFER_BYTES: usize = 1 << 16;

/// Real traces reach several GB, and gzip makes them 10 to 30 times smaller.
const MAX_BYTES: u64 = 16 << 30;
const MAX_RATIO: u64 = 100;
/// A stretch of this size may inflate by any ratio.
const MAX_BURST_BYTES: u64 = 8 << 20;
/// After this much, the ratio so far predicts the size of the whole file.
const SAMPLE_BYTES: u64 = 256 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
enum OverLimit {
    #[error("it is over the limit of {} GiB. Profile fewer steps", MAX_BYTES >> 30)]
    Size,
    #[error(
        "it would inflate to about {} GiB, which is over the limit of {} GiB. Profile fewer steps",
        .0 >> 30, MAX_BYTES >> 30
    )]
    PredictedSize(u64),
    #[error(
        "it inflates over the limit of {MAX_RATIO} times, far more than a profiler's trace does. \
         If you trust it, unpack it with gunzip and import that"
    )]
    Ratio,
}

/// Counts a file's bytes before and after inflating.
#[derive(Default)]
struct Limits {
    /// Zero for a pipe.
    file_bytes: u64,
    consumed: u64,
    produced: u64,
    /// How far the output is ahead of [`MAX_RATIO`]. It never falls below zero, so that a start
    /// which compresses badly cannot hide what follows.
    burst: u64,
}

/// The file, with a limit that only serves to count what has been read.
type Counted = io::Take<io::Chain<Cursor<Vec<u8>>, BufReader<ProgressBarIter<File>>>>;

enum Source {
    Plain(Counted),
    Gzip(Box<MultiGzDecoder<Counted>>),
}

struct Input {
    source: Source,
    limits: Limits,
}

pub fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    let file = File::open(path).context("it cannot be opened. Check its name")?;
    let limits = Limits { file_bytes: file.metadata()?.len(), ..Limits::default() };
    ensure!(limits.file_bytes <= MAX_BYTES, OverLimit::Size);
    let file = progress::bar("reading", limits.file_bytes).wrap_read(file);
    let (mut file, mut start) = (BufReader::with_capacity(BUFFER_BYTES, file), Vec::new());
    file.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start).map_err(explain)?;
    let is_gzip = start == GZIP_MAGIC;
    let file = Cursor::new(start).chain(file).take(u64::MAX);
    let source =
        if is_gzip { Source::Gzip(MultiGzDecoder::new(file).into()) } else { Source::Plain(file) };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, decode_text(Input { source, limits }))))
}

/// Words an error in reading for the user.
pub fn explain(error: io::Error) -> anyhow::Error {
    use io::ErrorKind::{FileTooLarge, InvalidData, InvalidInput, UnexpectedEof};
    match error.kind() {
        UnexpectedEof => anyhow!(TRUNCATED),
        InvalidData | InvalidInput => anyhow!("its gzip data is corrupt ({error}). Copy it again"),
        FileTooLarge => anyhow!("{error}"),
        _ => anyhow!("it cannot be read: {error}"),
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, remaining) = match &mut self.source {
            Source::Plain(file) => (file.read(buffer)?, file.limit()),
            Source::Gzip(decoder) => (decoder.read(buffer)?, decoder.get_ref().limit()),
        };
        let checked = self.limits.add(u64::MAX - remaining - self.limits.consumed, count as u64);
        checked.map(|()| count).map_err(|limit| io::Error::new(io::ErrorKind::FileTooLarge, limit))
    }
}

impl Limits {
    fn add(&mut self, consumed: u64, produced: u64) -> Result<(), OverLimit> {
        self.consumed += consumed;
        self.produced += produced;
        self.burst = (self.burst + produced).saturating_sub(consumed * MAX_RATIO);
        let predicted =
            (self.produced as f64 / self.consumed as f64 * self.file_bytes as f64) as u64;
        if self.burst > MAX_BURST_BYTES {
            Err(OverLimit::Ratio)
        } else if self.produced > MAX_BYTES {
            Err(OverLimit::Size)
        } else if self.produced > SAMPLE_BYTES && predicted > MAX_BYTES {
            Err(OverLimit::PredictedSize(predicted))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Reads stretches of so many MiB at each ratio. A refusal comes with the MiB produced by then.
    fn read(is_pipe: bool, stretches: &[(u64, u64)]) -> Result<(), (OverLimit, u64)> {
        let all =
            || stretches.iter().flat_map(|&(count, ratio)| (0..count).map(move |_| MIB / ratio));
        let file_bytes = if is_pipe { 0 } else { all().sum() };
        let mut limits = Limits { file_bytes, ..Limits::default() };
        all().try_for_each(|bytes| limits.add(bytes, MIB)).map_err(|it| (it, limits.produced / MIB))
    }

    #[test]
    fn large_real_traces_pass_and_others_are_refused_early() {
        assert_eq!(read(false, &[(5, 1000), (15_000, 30)]), Ok(()));
        assert_eq!(read(true, &[(15_000, 90)]), Ok(()));
        assert_eq!(read(false, &[(20 << 10, 1000)]), Err((OverLimit::Ratio, 9)));
        assert_eq!(read(true, &[(1000, 1), (10_000, 1000)]), Err((OverLimit::Ratio, 1009)));
        assert_eq!(read(false, &[(20 << 10, 32)]), Err((OverLimit::PredictedSize(20 << 30), 257)));
        assert_eq!(read(true, &[(20 << 10, 32)]), Err((OverLimit::Size, (16 << 10) + 1)));
    }
}
