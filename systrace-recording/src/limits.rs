//! What a segment may hold. A few kilobytes could otherwise inflate and decode to gigabytes.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::proto::{Chunk, Facts};

pub const MAX_CHUNK_BYTES: u64 = 64 << 20;
/// An item is a message or a string. It takes two bytes at least, and up to 200 once decoded.
const MAX_CHUNK_ITEMS: usize = 1 << 20;
/// How deep messages nest: from a chunk to the shares of its rows.
const DEPTH: u32 = 4;
/// Readers keep facts in memory, so beyond the free ones they must take room in the file.
const FREE_FACTS: usize = 1024;
const FACTS_PER_BYTE: usize = 4;
/// These limit all of a segment's tables. A writer starts a new segment at a tenth of the entries.
pub const MAX_TABLE_ENTRIES: usize = 1 << 20;
pub const MAX_TABLE_BYTES: usize = 256 << 20;
/// This limits the frames in the distinct stacks of one chunk's events.
pub const MAX_CHUNK_FRAMES: usize = 1 << 23;

/// Whether an inflated chunk is safe to decode.
pub fn has_few_items(inflated: &[u8]) -> bool {
    inflated.len() <= 2 * MAX_CHUNK_ITEMS || count_items(inflated, DEPTH, &mut 0) <= MAX_CHUNK_ITEMS
}

/// Text can pass for a message, which only makes the count a little high.
fn count_items(mut bytes: &[u8], depth: u32, count: &mut usize) -> usize {
    while *count <= MAX_CHUNK_ITEMS
        && let Ok((_, wire_type)) = decode_key(&mut bytes)
    {
        let length = match wire_type {
            WireType::Varint => decode_varint(&mut bytes).map(|_| 0),
            WireType::LengthDelimited => decode_varint(&mut bytes),
            WireType::SixtyFourBit => Ok(8),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::StartGroup | WireType::EndGroup => Ok(0),
        };
        let Some((field, rest)) = length.ok().and_then(|it| bytes.split_at_checked(it as usize))
        else {
            break;
        };
        bytes = rest;
        if wire_type == WireType::LengthDelimited {
            *count += 1;
            count_items(if depth > 1 { field } else { &[] }, depth - 1, count);
        }
    }
    *count
}

/// Whether it is safe to keep what a chunk of so many `stored_bytes` says.
pub fn has_few_facts(chunk: &Chunk, stored_bytes: usize) -> bool {
    let count = |Facts { losses, rows, changes, levels, .. }: &Facts| {
        let parts: usize = rows.iter().map(|row| 1 + row.shares.len() / 16).sum();
        losses.len() + changes.len() + levels.len() + parts
    };
    chunk.facts.as_ref().map_or(0, count) <= FREE_FACTS + FACTS_PER_BYTE * stored_bytes
}
