//! What the open segment of one rank's events already holds.

use std::{collections::HashMap, sync::Arc};

use crate::{Event, Role, codec::Encoder, proto::Chunk};

/// Bounds the memory of the tables when names never repeat.
const MAX_TABLE_ENTRIES: usize = 100_000;

/// Tells one span in flight from another. One is listed anew when its stack arrives.
type SpanKey = (u32, u32, u64, Option<Role>, Arc<str>, usize);

#[derive(Default)]
pub struct Stream {
    encoder: Encoder,
    /// The number of each span that the segment lists as in flight.
    announced: HashMap<SpanKey, u64>,
    next_number: u64,
}

impl Stream {
    pub fn tables_are_full(&self) -> bool {
        self.encoder.entries() > MAX_TABLE_ENTRIES
    }

    /// Whether the segment's spans in flight are exactly these.
    pub fn is_up_to_date(&self, in_flight: &[&Event]) -> bool {
        self.announced.len() == in_flight.len()
            && in_flight.iter().all(|span| self.announced.contains_key(&key(span)))
    }

    /// Adds `events` to `chunk`, and how the spans in flight have changed since the last one.
    pub fn encode(&mut self, events: &[&Event], in_flight: &[&Event], chunk: &mut Chunk) {
        chunk.events = self.encoder.events(events.iter().copied(), chunk);

        let mut before = std::mem::take(&mut self.announced);
        let mut opened = Vec::new();
        for &span in in_flight {
            self.announced.entry(key(span)).or_insert_with_key(|key| {
                before.remove(key).unwrap_or_else(|| {
                    opened.push(span);
                    self.next_number += 1;
                    self.next_number - 1
                })
            });
        }
        chunk.opened = self.encoder.events(opened, chunk);
        chunk.closed = before.into_values().collect();
        chunk.closed.sort_unstable();
    }
}

fn key(span: &Event) -> SpanKey {
    (
        span.process,
        span.tid,
        span.start_ns,
        span.role(),
        span.name.clone(),
        span.args.len() + usize::from(span.stack.is_some()),
    )
}
