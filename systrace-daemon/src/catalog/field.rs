//! Turning the words that the kernel fetched for a probe into values.

use std::{collections::BTreeMap, sync::Arc};

use systrace_common::{event::Call, probe::MAX_VALUES};
use systrace_recording::Value;

use super::{location::Location, tensor};

/// A file's `[names]`: for each table, what its numbers are called.
pub type Tables = BTreeMap<String, BTreeMap<String, Arc<str>>>;

/// A C `int` or enumeration leaves noise in the upper half of its register.
const INT_BITS: (u32, u32) = (0, 31);

#[derive(Clone, Debug)]
pub enum Field {
    /// `= TEXT`
    Constant(Arc<str>),
    /// `LOCATION`, or several with `*` between them. Each is an index into the call's values.
    Product(Vec<usize>),
    /// `LOCATION:LOW-HIGH` for those bits. `as int` takes the low half, and `as TABLE` a name.
    Bits { slot: usize, low: u32, high: u32, names: BTreeMap<u64, Arc<str>> },
    /// `numel of LOCATION` or `dtype of LOCATION`, where a tensor's `TensorImpl` is.
    Tensor { slots: [usize; 3], is_type: bool },
}

/// Reads the fields of one probe, and gathers the locations that they need.
pub struct Fields<'a> {
    tables: &'a Tables,
    pub locations: Vec<Location>,
}

impl<'a> Fields<'a> {
    pub fn new(tables: &'a Tables) -> Self {
        Self { tables, locations: Vec::new() }
    }

    pub fn parse(&mut self, text: &str) -> Result<Field, String> {
        if let Some(constant) = text.trim().strip_prefix('=') {
            return Ok(Field::Constant(constant.trim().into()));
        }
        if let (what @ ("numel" | "dtype"), Some(location)) = split(text.trim(), " of ") {
            let [first, second, third] = tensor::OFFSETS
                .map(|offset| self.slot(format!("{location}[{offset}]").try_into()?));
            return Ok(Field::Tensor {
                slots: [first?, second?, third?],
                is_type: what == "dtype",
            });
        }
        let (source, table) = split(text, " as ");
        let (locations, bits) = split(source, ":");
        let mut slot = |text: &str| self.slot(text.trim().to_owned().try_into()?);
        if (table, bits) == (None, None) {
            return locations.split('*').map(slot).collect::<Result<_, _>>().map(Field::Product);
        }
        let slot = slot(locations)?;
        let range = |bits: &str| {
            let (low, high) = bits.split_once('-')?;
            Some((low.trim().parse().ok()?, high.trim().parse().ok()?))
                .filter(|&(low, high)| low <= high && high < u64::BITS)
        };
        let (low, high) = bits
            .map_or(Some(INT_BITS), range)
            .ok_or_else(|| format!("`{text}` names no bits: write them like arg2:10-13"))?;
        let names = table.filter(|&table| table != "int").map(|table| self.names(table));
        Ok(Field::Bits { slot, low, high, names: names.transpose()?.unwrap_or_default() })
    }

    pub fn caller(&mut self) -> Result<Field, String> {
        Ok(Field::Product(vec![self.slot(Location::CALLER)?]))
    }

    fn slot(&mut self, location: Location) -> Result<usize, String> {
        let slot =
            self.locations.iter().position(|known| *known == location).unwrap_or_else(|| {
                self.locations.push(location);
                self.locations.len() - 1
            });
        Some(slot)
            .filter(|&slot| slot < MAX_VALUES)
            .ok_or_else(|| format!("a probe can read at most {MAX_VALUES} locations"))
    }

    fn names(&self, table: &str) -> Result<BTreeMap<u64, Arc<str>>, String> {
        let entries =
            self.tables.get(table).ok_or_else(|| format!("this file has no [names.{table}]"))?;
        let entry = |(number, name): (&String, &Arc<str>)| match number.parse() {
            Ok(number) => Ok((number, name.clone())),
            Err(_) => Err(format!("`{number}` in [names.{table}] is not a number")),
        };
        entries.iter().map(entry).collect()
    }
}

fn split<'a>(text: &'a str, separator: &str) -> (&'a str, Option<&'a str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail.trim())))
}

impl Field {
    /// `None` if it could not be read.
    pub fn number(&self, call: &Call) -> Option<u64> {
        match self {
            Self::Constant(_) => None,
            Self::Product(slots) => slots
                .iter()
                .try_fold(1_u64, |product, &slot| product.checked_mul(call.value(slot)?)),
            Self::Bits { slot, low, high, .. } => {
                Some((call.value(*slot)? & u64::MAX >> (63 - high)) >> low)
            }
            Self::Tensor { slots, is_type } => {
                let (count, dtype) = tensor::read(slots.map(|slot| call.value(slot).unwrap_or(0)))?;
                Some(if *is_type { dtype.into() } else { count })
            }
        }
    }

    pub fn name(&self, call: &Call) -> Option<&Arc<str>> {
        match self {
            Self::Constant(name) => Some(name),
            Self::Product(_) | Self::Tensor { .. } => None,
            Self::Bits { names, .. } => names.get(&self.number(call)?),
        }
    }

    /// All that [`Self::name`] can give.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Constant(name) => vec![name],
            Self::Product(_) | Self::Tensor { .. } => Vec::new(),
            Self::Bits { names, .. } => names.values().map(|name| &**name).collect(),
        }
    }

    /// Its name, or its number if it has none.
    pub fn value(&self, call: &Call) -> Option<Value> {
        let number = || Some(Value::Integer(self.number(call)?.cast_signed()));
        let name = match self {
            Self::Tensor { is_type: true, .. } => {
                tensor::scalar_type(self.number(call)? as u8).map(Into::into)
            }
            _ => self.name(call).cloned(),
        };
        name.map(Value::Text).or_else(number)
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable as _;

    use super::*;

    #[test]
    fn reads_words_bits_names_and_products() {
        let tables = [("kind".into(), [("2".into(), "two".into())].into())].into();
        let mut fields = Fields::new(&tables);
        let values = [0xdead_0000_0002, 0xff << 56 | 7, 3, 0, 0, 0];
        let call = Call { values, valid: 0b111, ..Call::zeroed() };
        let mut read = |text| fields.parse(text).unwrap().value(&call);
        assert_eq!(read("arg0 as kind"), Some(Value::Text("two".into())));
        assert_eq!(read("arg1 as kind"), Some(Value::Integer(7)));
        assert_eq!(read("arg1 : 56-63"), Some(Value::Integer(255)));
        assert_eq!(read("arg5 * arg5"), Some(Value::Integer(9)));
        assert_eq!(read("= h2d"), Some(Value::Text("h2d".into())));
        assert_eq!([read("arg1 * arg5"), read("arg3")], [None, None]);
        for wrong in ["arg0 as nothing", "arg0:9-3", "arg0:0-64", "arg0 * arg1 as int", ""] {
            assert!(fields.parse(wrong).is_err(), "{wrong}");
        }
    }
}
