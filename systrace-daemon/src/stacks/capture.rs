//! What was copied of one thread at one moment.

use std::sync::Arc;

use systrace_common::stack::{MAX_PAGES, PAGE_BYTES, UserState, extent};

use crate::{
    kernel::{Piece, REGISTERS},
    python::Frames,
};

#[derive(Debug, Default)]
pub struct Capture {
    pub native: Option<NativeStack>,
    pub python: Frames,
    /// Innermost first.
    pub kernel: Vec<Arc<str>>,
    /// The innermost native frame is the probed function, which the event names already.
    pub is_at_probe: bool,
}

#[derive(Debug)]
pub struct NativeStack {
    pub user: UserState,
    /// The address of `bytes`.
    pub start: u64,
    /// A page that could not be read is zeros.
    pub bytes: Vec<u8>,
}

impl NativeStack {
    /// With room for all that is to be copied.
    pub fn new(user: UserState) -> Self {
        let stack_pointer = user.registers[usize::from(REGISTERS.stack)];
        let addresses = extent(stack_pointer, user.thread_pointer, user.main_stack);
        let length = addresses.end.wrapping_sub(addresses.start) as usize;
        Self { user, start: addresses.start, bytes: vec![0; length.min(MAX_PAGES * PAGE_BYTES)] }
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let bytes = self.bytes.get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?;
        bytes.first_chunk().copied().map(u64::from_ne_bytes)
    }
}

impl Capture {
    pub fn add(&mut self, piece: Piece<'_>) {
        match piece {
            Piece::Start(start) => self.native = Some(NativeStack::new(start.user)),
            Piece::Page(page) => {
                let Some(NativeStack { start, bytes, .. }) = &mut self.native else { return };
                let rest =
                    bytes.get_mut(page.address.wrapping_sub(*start) as usize..).unwrap_or_default();
                let length = rest.len().min(PAGE_BYTES);
                rest[..length].copy_from_slice(&page.bytes[..length]);
            }
            Piece::Python(piece) => {
                self.python
                    .frames
                    .extend(piece.frames.iter().take_while(|frame| frame.address != 0));
                self.python.is_cut = piece.next != 0;
            }
        }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&*self.python.frames)
            + self.native.as_ref().map_or(0, |native| native.bytes.len())
    }
}
