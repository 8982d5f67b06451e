//! What the kernels that a process launches are called.

use foldhash::HashMap;

use super::frame::{Frame, Work};
use crate::{
    catalog::{Field, KernelName},
    collectors::{Context, calls::Text},
    stacks::{Clue, Lookup, PendingStack},
};

/// PyTorch registers 24,000 as it loads.
const MAX_KERNELS: usize = 1 << 17;

#[derive(Default)]
pub struct Kernels {
    by_handle: HashMap<u64, Name>,
}

#[derive(Clone)]
enum Name {
    /// It is looked up only if the kernel is launched.
    Unread(u64),
    Asked(PendingStack),
}

impl Kernels {
    pub fn name(
        &mut self,
        handle: Option<u64>,
        name: &KernelName,
        frame: &Frame,
        context: &mut Context<'_>,
    ) {
        let name = match (name, &frame.work) {
            (KernelName::Text, Work::Noting(start, address)) => Some(Name::Asked(ask(
                context,
                Clue::Text { start: start.clone(), address: *address },
            ))),
            (KernelName::Text, _) => None,
            (KernelName::At(address), _) => address.number(&frame.entry).map(Name::Unread),
            (KernelName::SameAs(other), _) => {
                other.number(&frame.entry).map(|other| Name::Asked(self.look_up(other, 0, context)))
            }
        };
        self.make_room();
        self.by_handle.extend(handle.zip(name));
    }

    pub fn launch(
        &mut self,
        handle: Option<&Field>,
        caller: &Field,
        text: Text<'_>,
        frame: &mut Frame,
        context: &mut Context<'_>,
    ) {
        if let Some(handle) = handle.and_then(|handle| handle.number(&frame.entry)) {
            let caller = caller.number(&frame.entry).unwrap_or(0);
            frame.pending = Some(self.look_up(handle, caller, context));
        } else if !text.bytes.is_empty() {
            frame.span.set(systrace_recording::arg::KERNEL, super::name_from(text.bytes));
        }
    }

    fn look_up(&mut self, handle: u64, caller: u64, context: &mut Context<'_>) -> PendingStack {
        let pending = match self.by_handle.get(&handle) {
            Some(Name::Asked(pending)) => return pending.clone(),
            Some(&Name::Unread(address)) => ask(context, Clue::Text { start: Vec::new(), address }),
            None => ask(context, Clue::Handle { handle, caller }),
        };
        self.make_room();
        self.by_handle.insert(handle, Name::Asked(pending.clone()));
        pending
    }

    fn make_room(&mut self) {
        if self.by_handle.len() >= MAX_KERNELS {
            self.by_handle.clear();
        }
    }
}

fn ask(context: &mut Context<'_>, clue: Clue) -> PendingStack {
    context.stacks.look_up(Lookup::Kernel(clue))
}
