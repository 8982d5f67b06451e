//! Reading a pickle of plain data. It knows no instruction that names or calls any code.
//!
//! Objects refer to each other by index, so a pickle that shares or nests them without end takes
//! no more memory than its size.

use std::cell::Cell;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use foldhash::HashMap;
use serde::{
    Deserialize, Deserializer,
    de::{
        Error as _, IntoDeserializer, Visitor,
        value::{Error, MapDeserializer, SeqDeserializer},
    },
};

use super::input::TRUNCATED;

/// The first byte of a pickle, from protocol 2 on.
pub const PROTO: u8 = 0x80;
const MAX_OBJECTS: usize = 1 << 24;
/// How many objects may be visited for each byte of the pickle. Shared ones are visited again.
const VISITS_PER_BYTE: usize = 16;
const DAMAGED: &str = "its pickle is damaged. Copy it again";

enum Object<'a> {
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(&'a str),
    /// A list or a tuple.
    List(Vec<u32>),
    /// Keys and values in turn.
    Dict(Vec<u32>),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<u32>,
    marks: Vec<usize>,
    memo: HashMap<u64, u32>,
}

#[derive(Clone, Copy)]
struct Cursor<'a, 'de> {
    objects: &'a [Object<'de>],
    index: u32,
    visits_left: &'a Cell<usize>,
}

/// `T` must not be recursive, since a pickle can contain itself.
pub fn from_slice<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    let index = machine.run()?;
    let visits_left = &Cell::new(bytes.len() * VISITS_PER_BYTE);
    Ok(T::deserialize(Cursor { objects: &machine.objects, index, visits_left })?)
}

impl<'a> Machine<'a> {
    /// The instructions have the names that Python's `pickletools` gives them in the comments.
    fn run(&mut self) -> Result<u32> {
        loop {
            let object = match self.number(1)? as u8 {
                b'.' => return self.stack.pop().context(DAMAGED), // STOP
                b'N' => Object::None,
                code @ (0x88 | 0x89) => Object::Bool(code == 0x88), // NEWTRUE, NEWFALSE
                b'K' => Object::Integer(self.number(1)? as i64),    // BININT1
                b'M' => Object::Integer(self.number(2)? as i64),    // BININT2
                b'J' => self.signed(4)?,                            // BININT
                0x8a => self.number(1).and_then(|length| self.signed(length))?, // LONG1
                b'G' => Object::Float(f64::from_bits(self.number(8)?.swap_bytes())), // BINFLOAT
                0x8c => self.text(1)?,                              // SHORT_BINUNICODE
                b'X' => self.text(4)?,                              // BINUNICODE
                b']' | b')' => Object::List(Vec::new()),            // EMPTY_LIST, EMPTY_TUPLE
                b'}' => Object::Dict(Vec::new()),                   // EMPTY_DICT
                b't' => Object::List(self.pop_to_mark()?),          // TUPLE
                code @ 0x85..=0x87 => Object::List(self.pop((code - 0x84).into())?), // TUPLE1 to 3
                code => {
                    self.rearrange(code)?;
                    continue;
                }
            };
            ensure!(
                self.objects.len() < MAX_OBJECTS,
                "it is over the limit of {MAX_OBJECTS} values. Dump fewer entries"
            );
            self.stack.push(self.objects.len() as u32);
            self.objects.push(object);
        }
    }

    /// Carries out an instruction that makes no object.
    fn rearrange(&mut self, code: u8) -> Result<()> {
        match code {
            PROTO => self.take(1).map(drop),
            0x95 => self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                Ok(())
            }
            b'a' => self.pop(1).and_then(|items| self.extend(items)), // APPEND
            b's' => self.pop(2).and_then(|items| self.extend(items)), // SETITEM
            b'e' | b'u' => self.pop_to_mark().and_then(|items| self.extend(items)), // APPENDS, SETITEMS
            b'q' => self.number(1).and_then(|key| self.put(key)),                   // BINPUT
            b'r' => self.number(4).and_then(|key| self.put(key)),                   // LONG_BINPUT
            0x94 => self.put(self.memo.len() as u64),                               // MEMOIZE
            b'h' => self.number(1).and_then(|key| self.get(key)),                   // BINGET
            b'j' => self.number(4).and_then(|key| self.get(key)),                   // LONG_BINGET
            // GLOBAL, STACK_GLOBAL, INST, REDUCE, BUILD, OBJ, NEWOBJ, NEWOBJ_EX and the EXTs
            b'c' | 0x93 | b'i' | b'R' | b'b' | b'o' | 0x81..=0x84 | 0x92 => {
                bail!(
                    "it is a pickle that would run code, which no dump of a Flight Recorder does. Nothing of it was run"
                )
            }
            _ => bail!(DAMAGED),
        }
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        self.rest.split_off(..count as usize).context(TRUNCATED)
    }

    fn number(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// One of more than 8 bytes wraps.
    fn signed(&mut self, bytes: u64) -> Result<Object<'a>> {
        let spare_bits = 64u64.saturating_sub(8 * bytes) as u32;
        Ok(Object::Integer(
            self.number(bytes)?.cast_signed().unbounded_shl(spare_bits).unbounded_shr(spare_bits),
        ))
    }

    fn text(&mut self, length_bytes: u64) -> Result<Object<'a>> {
        let length = self.number(length_bytes)?;
        Ok(Object::Text(str::from_utf8(self.take(length)?).map_err(|_| anyhow!(DAMAGED))?))
    }

    fn pop(&mut self, count: usize) -> Result<Vec<u32>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(DAMAGED)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<u32>> {
        let mark = self.marks.pop().context(DAMAGED)?;
        self.pop(self.stack.len().checked_sub(mark).context(DAMAGED)?)
    }

    fn extend(&mut self, items: Vec<u32>) -> Result<()> {
        let top = *self.stack.last().context(DAMAGED)?;
        let (Object::List(all) | Object::Dict(all)) = &mut self.objects[top as usize] else {
            bail!(DAMAGED)
        };
        all.extend(items);
        Ok(())
    }

    fn put(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, *self.stack.last().context(DAMAGED)?);
        Ok(())
    }

    fn get(&mut self, key: u64) -> Result<()> {
        self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
        Ok(())
    }
}

impl<'de> Deserializer<'de> for Cursor<'_, 'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let left = self.visits_left.get().checked_sub(1);
        self.visits_left.set(
            left.ok_or_else(|| Error::custom("it repeats its parts far more than a dump does"))?,
        );
        let at = |&index: &u32| Self { index, ..self };
        match &self.objects[self.index as usize] {
            Object::None => visitor.visit_unit(),
            &Object::Bool(value) => visitor.visit_bool(value),
            &Object::Integer(value) => visitor.visit_i64(value),
            &Object::Float(value) => visitor.visit_f64(value),
            Object::Text(text) => visitor.visit_borrowed_str(text),
            Object::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(at))),
            Object::Dict(items) => {
                let pairs = items.as_chunks().0.iter().map(|[key, value]| (at(key), at(value)));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.objects[self.index as usize] {
            Object::None => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

impl<'de> IntoDeserializer<'de, Error> for Cursor<'_, 'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// `x = [-2, 2**40]; pickle.dumps({"a": x, "b": x, "c": None}, 4)`
    const SHARED: &[u8] = b"\x80\x04\x95\x25\0\0\0\0\0\0\0}\x94(\x8c\x01a\x94]\x94(J\xfe\xff\xff\xff\x8a\x06\0\0\0\0\0\x01e\x8c\x01b\x94h\x02\x8c\x01c\x94Nu.";

    type Lists<'a> = BTreeMap<&'a str, Option<Vec<i64>>>;

    #[test]
    fn an_object_that_is_filled_after_it_is_memoized_is_shared() {
        let list = Some(vec![-2, 1 << 40]);
        let expected = Lists::from([("a", list.clone()), ("b", list), ("c", None)]);
        assert_eq!(from_slice::<Lists<'_>>(SHARED).unwrap(), expected);
    }

    #[test]
    fn code_is_refused() {
        let error = from_slice::<()>(b"\x80\x02cos\nsystem\nX\x02\0\0\0id\x85R.").unwrap_err();
        assert!(error.to_string().contains("would run code"));
    }

    #[test]
    fn a_list_that_contains_itself_is_refused_quickly() {
        let bytes = [&b"\x80\x02]q\0("[..], &b"h\0".repeat(1000), b"e."].concat();
        let error =
            from_slice::<Vec<Vec<Vec<Vec<serde::de::IgnoredAny>>>>>(&bytes).map(drop).unwrap_err();
        assert!(error.to_string().contains("repeats its parts"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_pickle_never_panics_and_a_cut_one_is_refused(
            changes in vec((0..SHARED.len(), any::<u8>()), 1..4),
            length in 0..SHARED.len(),
        ) {
            let mut bytes = SHARED.to_vec();
            changes.into_iter().for_each(|(index, byte)| bytes[index] = byte);
            drop(from_slice::<Lists<'_>>(&bytes));
            prop_assert!(from_slice::<Lists<'_>>(&SHARED[..length]).is_err());
        }
    }
}
