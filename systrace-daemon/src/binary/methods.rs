//! Finding the C functions behind CPython's methods and attributes, which a stripped build does not
//! name. An entry of their tables is a pointer to the name, and then one to the function.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Elf;

/// What follows each pointer to one of `names` in the file's data. Not all of those are functions.
pub fn after_names(elf: &Elf<'_>, names: &[String]) -> Result<Vec<(usize, u64)>> {
    let mut texts = BTreeMap::new();
    for (address, bytes) in elf.contents(false)? {
        for (index, name) in names.iter().enumerate() {
            let text = format!("{name}\0");
            let places = memchr::memmem::find_iter(&bytes, &text);
            texts.extend(places.map(|offset| (address.wrapping_add(offset as u64), index)));
        }
    }
    let (relocations, mut found) = (elf.relative_relocations()?, Vec::new());
    for (address, bytes) in elf.contents(true)? {
        let mut words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        for &(place, target) in &relocations {
            let word = words.get_mut(place.wrapping_sub(address) as usize / size_of::<u64>());
            word.into_iter().for_each(|word| *word = target);
        }
        found.extend(words.windows(2).filter_map(|pair| Some((*texts.get(&pair[0])?, pair[1]))));
    }
    Ok(found)
}
