//! Facts about ELF files, which hold for every process that maps them.
//!
//! A file is untrusted. It is read with bounds and never mapped, since a truncation would then
//! be a signal to the daemon.

mod elf;
mod exits;
mod library;
mod plan;

pub use elf::Elf;
pub use library::{Libraries, Library, LibraryId};
pub use plan::{Plan, plan};
