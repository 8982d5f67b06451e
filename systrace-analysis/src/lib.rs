//! Draws conclusions from systrace recordings. It reads no file format and renders nothing.

#![forbid(unsafe_code)]

pub mod diagnosis;
pub mod heap;
