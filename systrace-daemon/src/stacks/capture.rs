//! What was copied of one thread at one moment.

use systrace_common::{
    event::Kind,
    incident::CodeCopy,
    probe::REGISTERS,
    stack::{
        MAX_PAGES, PAGE_BYTES, PythonFrames, StackPage, StackStart, UserState, end_of_page, extent,
    },
    torchscript::{ScriptFrame, ScriptFrames},
};

use crate::{kernel::KernelEvent, python::Frames, remote::Remote, target::KernelStack};

#[derive(Debug, Default)]
pub struct Capture {
    pub native: Option<NativeStack>,
    pub python: Frames,
    /// TorchScript's frames, innermost first.
    pub script: Vec<ScriptFrame>,
    pub kernel: KernelStack,
    /// The entries of a traceback, the outermost first, or else the code of the innermost frames.
    pub copies: Vec<CodeCopy>,
    /// The innermost native frame is the probed function, which the event names already.
    pub is_at_probe: bool,
    /// It is from a place where threads come again and again, which a running one's native
    /// frames are not.
    pub is_recurring: bool,
}

#[derive(Debug)]
pub struct NativeStack {
    pub user: UserState,
    /// The address of `bytes`.
    pub start: u64,
    pub bytes: Vec<u8>,
    /// Pages that were not mapped in, and are zeros in `bytes`.
    holes: Vec<u64>,
}

impl NativeStack {
    pub fn new(user: UserState) -> Self {
        let stack_pointer = user.registers[usize::from(REGISTERS.stack)];
        let addresses = extent(stack_pointer, user.thread_pointer, user.main_stack);
        let length = addresses.end.wrapping_sub(addresses.start) as usize;
        let most = MAX_PAGES * PAGE_BYTES - addresses.start as usize % PAGE_BYTES;
        let bytes = vec![0; length.min(most)];
        Self { user, start: addresses.start, bytes, holes: Vec::new() }
    }

    /// A page that was not mapped in had long lain unused, so it is most likely still the same.
    /// Returns whether there were such pages.
    pub fn fill_holes(&mut self, memory: &Remote) -> bool {
        let holes = std::mem::take(&mut self.holes);
        holes.iter().for_each(|&address| _ = memory.read(address, self.page(address)));
        !holes.is_empty()
    }

    /// The real return address of a call that a uretprobe diverted, by its caller's stack pointer.
    pub fn diverted_return(&self, stack_pointer: u64) -> Option<u64> {
        let at_entry = stack_pointer.wrapping_sub(if REGISTERS.link.is_none() { 8 } else { 0 });
        let mut diversions = self.user.diversions.iter().take_while(|each| each.stack_pointer != 0);
        diversions.find(|each| each.stack_pointer == at_entry).map(|each| each.return_address)
    }

    fn page(&mut self, address: u64) -> &mut [u8] {
        let rest = self.bytes.get_mut(address.wrapping_sub(self.start) as usize..);
        let length = end_of_page(address).wrapping_sub(address) as usize;
        rest.and_then(|rest| rest.chunks_mut(length).next()).unwrap_or_default()
    }

    pub fn pointer(&self) -> u64 {
        self.user.registers[usize::from(REGISTERS.stack)]
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let bytes = self.bytes.get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?;
        bytes.first_chunk().copied().map(u64::from_ne_bytes)
    }
}

impl Capture {
    /// A stack comes in events of these kinds, just before the event that it belongs to.
    pub const PIECES: [Kind; 5] = [
        Kind::STACK_START,
        Kind::STACK_PAGE,
        Kind::PYTHON_FRAMES,
        Kind::SCRIPT_FRAMES,
        Kind::CODE_COPY,
    ];

    pub fn add(&mut self, piece: &KernelEvent<'_>) {
        match piece.header.kind {
            Kind::STACK_START if let Some(start) = piece.read::<StackStart>() => {
                self.native = Some(NativeStack::new(start.user))
            }
            Kind::STACK_PAGE if let Some(page) = piece.read::<StackPage>() => {
                let Some(native) = &mut self.native else { return };
                let place = native.page(page.address);
                place.copy_from_slice(&page.bytes[..place.len()]);
                native.holes.extend((page.is_read == 0).then_some(page.address));
            }
            Kind::PYTHON_FRAMES if let Some(piece) = piece.read::<PythonFrames>() => {
                self.python
                    .frames
                    .extend(piece.frames.iter().take_while(|frame| frame.address != 0));
                self.python.is_cut = piece.next != 0;
            }
            Kind::SCRIPT_FRAMES if let Some(piece) = piece.read::<ScriptFrames>() => {
                self.set_script(&piece.frames)
            }
            Kind::CODE_COPY => self.copies.extend(piece.read::<CodeCopy>()),
            _ => {}
        }
    }

    pub fn set_script(&mut self, frames: &[ScriptFrame]) {
        self.script = frames.iter().copied().take_while(|frame| frame.code != 0).collect();
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&*self.python.frames)
            + size_of_val(&*self.copies)
            + self.native.as_ref().map_or(0, |native| native.bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable as _, bytes_of};

    use super::*;
    use crate::target::Target;

    #[test]
    fn a_page_that_ebpf_could_not_read_is_fetched_from_the_process() {
        let words = vec![7_u64; 2 * PAGE_BYTES];
        let address = (words.as_ptr() as u64).next_multiple_of(PAGE_BYTES as u64);
        let mut start = StackStart::zeroed();
        start.user.registers[usize::from(REGISTERS.stack)] = address + 512;
        start.user.thread_pointer = address + 5000;
        start.header.kind = Kind::STACK_START;
        let mut unread = StackPage { address: address + 4096, ..StackPage::zeroed() };
        unread.header.kind = Kind::STACK_PAGE;
        let read = StackPage { address: address + 384, is_read: 1, bytes: [1; _], ..unread };
        let mut capture = Capture::default();
        for piece in [bytes_of(&start), bytes_of(&read), bytes_of(&unread)] {
            capture.add(&KernelEvent::parse(piece).unwrap());
        }

        let mut native = capture.native.unwrap();
        let read = |native: &NativeStack| {
            [376, 4088, 4992, 5000].map(|offset| native.word(address + offset))
        };
        let ones = Some(u64::MAX / 255);
        assert_eq!(read(&native), [None, ones, Some(0), None]);
        assert!(native.fill_holes(&Target::open(std::process::id()).unwrap().memory()));
        assert_eq!(read(&native), [None, ones, Some(7), None]);
    }
}
