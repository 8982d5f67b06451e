//! Naming the code at an address of a traced process.

use std::{collections::HashMap, sync::Arc};

use blazesym::symbolize::{
    Input, Symbolized,
    source::{Elf, Source},
};
use systrace_timeline::{Frame, Stack};

use crate::{
    binary::{Libraries, Library, LibraryId},
    clock,
    target::{Mapping, Target},
};

const MAX_KNOWN_ADDRESSES: usize = 64 << 10;
const MAX_KNOWN_LIBRARIES: usize = 128;
/// Code that is in no file, such as a JIT's, would otherwise have the mappings read at each call.
const MIN_REFRESH_INTERVAL_NS: u64 = 20_000_000;

pub struct Symbolizer {
    libraries: Arc<Libraries>,
    blazesym: blazesym::symbolize::Symbolizer,
    /// blazesym knows a file by its path, which stays this file's only while it is open.
    in_use: HashMap<LibraryId, Arc<Library>>,
    known: HashMap<(LibraryId, u64), Stack>,
    last_vain_refresh_ns: u64,
}

impl Symbolizer {
    pub fn new(libraries: Arc<Libraries>) -> Self {
        let blazesym = blazesym::symbolize::Symbolizer::builder().enable_inlined_fns(false).build();
        Self {
            libraries,
            blazesym,
            in_use: HashMap::new(),
            known: HashMap::new(),
            last_vain_refresh_ns: 0,
        }
    }

    /// The frame that `return_address` returns to. What cannot be found out is left empty.
    pub fn caller(&mut self, target: Option<&Target>, return_address: u64) -> Stack {
        let Some((target, mapping)) =
            target.and_then(|target| Some((target, self.mapping(target, return_address)?)))
        else {
            return [Frame::default()].into();
        };
        let offset = return_address - mapping.addresses.start + mapping.offset;
        let mut frame =
            Frame { module: Some(mapping.path.clone()), offset: Some(offset), ..Frame::default() };
        let Ok(library) = target.library(&mapping, &self.libraries) else { return [frame].into() };
        if let Some(stack) = self.known.get(&(library.id, offset)) {
            return stack.clone();
        }
        if self.known.len() >= MAX_KNOWN_ADDRESSES || self.in_use.len() >= MAX_KNOWN_LIBRARIES {
            *self = Self::new(self.libraries.clone());
        }

        // One byte back is inside the call, which may be its function's or its line's last instruction.
        let call = Input::FileOffset(offset.saturating_sub(1));
        if let Ok(Symbolized::Sym(symbol)) =
            self.blazesym.symbolize_single(&Source::Elf(Elf::new(library.path())), call)
        {
            frame.function = Some(symbol.name.as_ref().into());
            frame.file =
                symbol.code_info.as_ref().map(|code| code.to_path().to_string_lossy().into());
            frame.line = symbol.code_info.and_then(|code| code.line);
        }
        let stack: Stack = [frame].into();
        self.known.insert((library.id, offset), stack.clone());
        self.in_use.insert(library.id, library);
        stack
    }

    /// A library can make a call before the tracker has noticed it.
    fn mapping(&mut self, target: &Target, address: u64) -> Option<Mapping> {
        let find = |code: Arc<[Mapping]>| {
            let index = code.partition_point(|mapping| mapping.addresses.end <= address);
            code.get(index).filter(|mapping| mapping.addresses.contains(&address)).cloned()
        };
        find(target.code()).or_else(|| {
            let now_ns = clock::now_ns();
            (now_ns - self.last_vain_refresh_ns >= MIN_REFRESH_INTERVAL_NS).then_some(())?;
            let found = find(target.refresh_code());
            if found.is_none() {
                self.last_vain_refresh_ns = now_ns;
            }
            found
        })
    }
}
