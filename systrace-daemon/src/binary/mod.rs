//! Facts about ELF files, which hold for every process that maps them.
//!
//! A file is untrusted. It is read with bounds and never mapped, since truncating a mapped file
//! would kill the daemon with `SIGBUS`.

mod cfi;
mod elf;
mod ends;
mod exits;
mod index;
mod library;
mod methods;
mod plan;
mod route;
mod usdt;

pub use cfi::{CallFrames, Cfa, Rule, Saved};
pub use elf::{Elf, until_nul};
pub use ends::Ends;
pub use exits::{Callee, last_call};
pub use index::SymbolIndex;
pub use library::{Libraries, Library, LibraryId, path_of};
pub use plan::{Plan, plan};
pub use route::Route;
#[cfg(any(test, feature = "fuzz"))]
pub use {exits::find as exits, usdt::markers};
