//! Strings, bytes, integers, tuples and dictionaries.

use systrace_common::python::Memory as _;

use super::layout::Layout;
use crate::remote::Remote;

/// Longer strings are cut.
const MAX_STRING_CHARS: u64 = 1024;
const MAX_BYTES: u64 = 1 << 20;
const MAX_ITEMS: u64 = 64 << 10;

/// Bits of `tp_flags`, which mark the built-in types and their subclasses.
#[derive(Clone, Copy)]
pub enum TypeFlag {
    Integer = 24,
    Tuple = 26,
    Bytes = 27,
    String = 28,
    Dict = 29,
    Type = 31,
}

#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub minor: u8,
    pub layout: &'a Layout,
    pub memory: &'a Remote,
}

impl Objects<'_> {
    pub fn pointer(&self, object: u64, offset: u32) -> Option<u64> {
        Some(self.memory.field(object, offset)).filter(|&pointer| pointer != 0)
    }

    /// A field that is a C `int`.
    pub fn int(&self, object: u64, offset: u32) -> u32 {
        self.memory.field(object, offset) as u32
    }

    pub fn type_of(&self, object: u64) -> u64 {
        self.memory.field(object, self.layout.objects.object_type)
    }

    pub fn is_named(&self, r#type: u64, name: &str) -> bool {
        let text = self.memory.field(r#type, self.layout.objects.type_name);
        (0..)
            .zip(name.bytes().chain([0]))
            .all(|(at, byte)| self.memory.field(text, at) as u8 == byte)
    }

    /// Whether its exact type is called `name`.
    pub fn is_a(&self, object: u64, name: &str) -> bool {
        self.is_named(self.type_of(object), name)
    }

    pub fn has_flag(&self, object: u64, flag: TypeFlag) -> bool {
        self.memory.field(self.type_of(object), self.layout.objects.type_flags) >> flag as u32 & 1
            != 0
    }

    /// The first field of a cell, method, static method or property: what it wraps.
    pub fn first_field(&self, object: u64) -> Option<u64> {
        self.pointer(object, self.layout.object_head)
    }

    /// Bytes that were not UTF-8 are lone surrogates in Python, and become U+FFFD.
    pub fn string(&self, object: u64) -> Option<String> {
        let layout = self.layout;
        self.has_flag(object, TypeFlag::String).then_some(())?;
        let state = self.int(object, layout.objects.string_state) >> layout.objects.string_kind_bit;
        let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
        (is_compact && matches!(width, 1 | 2 | 4)).then_some(())?;
        let start =
            if is_ascii { layout.objects.string_ascii_data } else { layout.string_wide_data };
        let length = self.memory.field(object, layout.string_length).min(MAX_STRING_CHARS) as u32;
        let character = |index| {
            let number = self.int(object, start + index * width) & u32::MAX >> (32 - 8 * width);
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some((0..length).map(character).collect())
    }

    pub fn bytes(&self, object: u64) -> Option<Vec<u8>> {
        let length = self.length(object, TypeFlag::Bytes, MAX_BYTES)?;
        self.memory
            .bytes(object.wrapping_add(self.layout.objects.bytes_data.into()), length as usize)
    }

    /// An integer that is not negative, and fits in one of CPython's 30-bit digits.
    pub fn small_integer(&self, object: u64) -> Option<u32> {
        self.has_flag(object, TypeFlag::Integer).then_some(())?;
        let size = self.memory.field(object, self.layout.objects.object_size);
        // From 3.12 the sign is in the two lowest bits, where 2 is negative.
        let digits = if self.minor < 12 { size } else { size >> 3 | size & 2 };
        match digits {
            0 => Some(0),
            1 => Some(self.int(object, self.layout.objects.object_size + 8)),
            _ => None,
        }
    }

    /// The items of a tuple, or none for any other object.
    pub fn items(&self, tuple: u64) -> impl Iterator<Item = u64> {
        let length = self.length(tuple, TypeFlag::Tuple, MAX_ITEMS).unwrap_or(0) as u32;
        (0..length)
            .map(move |index| self.memory.field(tuple, self.layout.objects.tuple_items + 8 * index))
    }

    /// The keys and values of a dictionary, unless it shares its keys with others.
    pub fn entries(&self, dict: u64) -> Option<Vec<(u64, u64)>> {
        let (layout, memory) = (self.layout, self.memory);
        (self.has_flag(dict, TypeFlag::Dict) && memory.field(dict, layout.dict_values) == 0)
            .then_some(())?;
        let keys = self.pointer(dict, layout.dict_keys)?;
        let size = memory.field(keys, layout.keys_size);
        let (index_bytes, has_hashes) = if self.minor >= 11 {
            let is_general = memory.field(keys, layout.keys_kind) as u8 == 0;
            (1_u64.checked_shl((size as u8).into())?, is_general)
        } else {
            let width = match size {
                ..=0xff => 1,
                0x100..=0xffff => 2,
                _ => 4,
            };
            (size.checked_mul(width)?, true)
        };
        let count = Some(memory.field(keys, layout.keys_count)).filter(|&n| n <= MAX_ITEMS)?;
        let words = if has_hashes { 3 } else { 2 };
        let start = keys.checked_add(index_bytes)?.checked_add(layout.keys_indices.into())?;
        let table = memory.bytes(start, count as usize * words * 8)?;
        let entry = |entry: &[[u8; 8]]| {
            (u64::from_ne_bytes(entry[words - 2]), u64::from_ne_bytes(entry[words - 1]))
        };
        let entries = table.as_chunks().0.chunks_exact(words).map(entry);
        Some(entries.filter(|&(_, value)| value != 0).collect())
    }

    pub fn get(&self, dict: u64, name: &str) -> Option<u64> {
        let length = name.chars().count() as u64;
        let is_it = |key| {
            self.memory.field(key, self.layout.string_length) == length
                && self.string(key).as_deref() == Some(name)
        };
        self.entries(dict)?.into_iter().find(|&(key, _)| is_it(key)).map(|(_, value)| value)
    }

    fn length(&self, object: u64, flag: TypeFlag, most: u64) -> Option<u64> {
        let length = self.memory.field(object, self.layout.objects.object_size);
        (self.has_flag(object, flag) && length <= most).then_some(length)
    }
}
