//! What the kernels that a process launches are called.

use super::frame::{Frame, Work};
use crate::{
    catalog::{Field, KernelName},
    collectors::{Context, calls::Text},
    stacks::{Cache, KernelRef, Lookup, PendingStack},
};

/// PyTorch registers 24,000 as it loads.
const MAX_KERNELS: usize = 1 << 17;

#[derive(Default)]
pub struct Kernels {
    /// A kernel that has been dropped is looked up by its handle, or else marked as unknown.
    by_handle: Cache<u64, Name, MAX_KERNELS>,
}

enum Name {
    /// It is looked up only if the kernel is launched.
    Unread(u64),
    Requested(PendingStack),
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
            (KernelName::Text, &Work::SavingText(ref start, address)) => Some(Name::Requested(
                request_name(context, KernelRef::Text { start: start.clone(), address }),
            )),
            (KernelName::Text, _) => None,
            (KernelName::At(address), _) => address.number(&frame.entry).map(Name::Unread),
            (KernelName::SameAs(other), _) => other
                .number(&frame.entry)
                .map(|other| Name::Requested(self.look_up(other, 0, context))),
        };
        if let Some((handle, name)) = handle.zip(name) {
            self.by_handle.insert(handle, name, 1);
        }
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
            Some(Name::Requested(pending)) => return pending.clone(),
            Some(&mut Name::Unread(address)) => {
                request_name(context, KernelRef::Text { start: Vec::new(), address })
            }
            None => request_name(context, KernelRef::Handle { handle, caller }),
        };
        self.by_handle.insert(handle, Name::Requested(pending.clone()), 1);
        pending
    }
}

fn request_name(context: &mut Context<'_>, kernel: KernelRef) -> PendingStack {
    context.stacks.look_up(Lookup::Kernel(kernel))
}
