//! Just enough of the BTF format to find a structure's fields. aya keeps members private.

use super::until_nul;

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Typedefs and anonymous members nest a few deep; a file that goes deeper has a cycle.
const MAX_DEPTH: usize = 8;

struct Type<'a> {
    name: u32,
    kind: u32,
    has_bitfields: bool,
    size_or_type: u32,
    /// What follows the common part. For a structure: name, type and bit offset of each member.
    body: &'a [u8],
}

pub struct Btf<'a> {
    /// Type ids count from 1.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    /// `None` unless `bytes` are valid little-endian BTF.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let field = |index| word(bytes, index).map(|value| value as usize);
        let data = bytes.get(field(1)?..).filter(|_| bytes.starts_with(&MAGIC.to_le_bytes()))?;
        let mut rest = data.get(field(2)?..)?.get(..field(3)?)?;
        let strings = data.get(field(4)?..)?.get(..field(5)?)?;

        let mut types = Vec::new();
        while !rest.is_empty() {
            let info = word(rest, 1)?;
            let (kind, count) = ((info >> 24) & 0x7f, info as usize & 0xff_ffff);
            let length = match kind {
                // Pointer, forward declaration, typedef, qualifiers, function, float, type tag.
                2 | 7..=12 | 16 | 18 => 0,
                // Integer, variable, declaration tag.
                1 | 14 | 17 => 4,
                // Array.
                3 => 12,
                // Enumeration, function prototype.
                6 | 13 => 8 * count,
                // Also data section and 64-bit enumeration.
                STRUCT | UNION | 15 | 19 => 12 * count,
                // A newer kind, of unknown length. The types before it still serve.
                _ => break,
            };
            let (body, after) = rest.get(12..)?.split_at_checked(length)?;
            let (name, size_or_type) = (word(rest, 0)?, word(rest, 2)?);
            types.push(Type { name, kind, has_bitfields: info >> 31 != 0, size_or_type, body });
            rest = after;
        }
        Some(Self { types, strings })
    }

    /// The size in bytes of the structure called `name`.
    pub fn size(&self, name: &str) -> Option<u32> {
        Some(self.structure(name)?.size_or_type)
    }

    /// The byte offset of a path such as `pid_namespace.ns.inum`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.');
        let start = (0_u32, Some(self.structure(names.next()?)?));
        let step = |(offset, within): (u32, Option<&Type<'_>>), name| {
            let (inner, type_id) = self.member(within?, name, MAX_DEPTH)?;
            Some((offset.checked_add(inner)?, self.composite(type_id)))
        };
        names.try_fold(start, step).map(|(offset, _)| offset)
    }

    fn structure(&self, name: &str) -> Option<&Type<'a>> {
        self.types.iter().find(|found| found.kind == STRUCT && self.is_named(found.name, name))
    }

    /// Also looks inside anonymous members, as C does. A bitfield has no byte offset.
    fn member(&self, within: &Type<'_>, name: &str, depth: usize) -> Option<(u32, u32)> {
        within.body.chunks_exact(12).find_map(|member| {
            let (member_name, type_id, bits) =
                (word(member, 0)?, word(member, 1)?, word(member, 2)?);
            if bits % 8 != 0 || (within.has_bitfields && bits >> 24 != 0) {
                None
            } else if member_name == 0 {
                let (inner, type_id) =
                    self.member(self.composite(type_id)?, name, depth.checked_sub(1)?)?;
                Some((inner.checked_add(bits / 8)?, type_id))
            } else {
                self.is_named(member_name, name).then_some((bits / 8, type_id))
            }
        })
    }

    /// The structure or union behind any typedefs and qualifiers.
    fn composite(&self, mut type_id: u32) -> Option<&Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = self.types.get(type_id.checked_sub(1)? as usize)?;
            match found.kind {
                STRUCT | UNION => return Some(found),
                8..=11 | 18 => type_id = found.size_or_type,
                _ => break,
            }
        }
        None
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        self.strings.get(offset as usize..).map(until_nul) == Some(name.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// `struct task { int a; union { inner_t b; }; int c: 3; }`, where `inner_t` is a typedef of
    /// `struct { int c; int a; }`.
    fn sample() -> Vec<u8> {
        let strings = b"\0task\0a\0b\0c\0";
        let (task, a, b, c) = (1, 6, 8, 10);
        let types: &[&[u32]] = &[
            &[0, 1 << 24, 4, 32],
            &[0, STRUCT << 24 | 2, 8, c, 1, 0, a, 1, 32],
            &[0, 8 << 24, 2],
            &[0, UNION << 24 | 1, 8, b, 3, 0],
            &[task, 1 << 31 | STRUCT << 24 | 3, 24, a, 1, 0, 0, 4, 64, c, 1, 3 << 24 | 128],
        ];
        let length = 4 * types.concat().len() as u32;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        header
            .into_iter()
            .chain(types.concat())
            .flat_map(u32::to_le_bytes)
            .chain(*strings)
            .collect()
    }

    #[test]
    fn finds_fields_through_anonymous_members_and_typedefs() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(
            [btf.offset("task.a"), btf.offset("task.b"), btf.offset("task.b.a")],
            [0, 8, 12].map(Some)
        );
        assert_eq!(btf.size("task"), Some(24));
        assert_eq!([btf.offset("task.c"), btf.offset("task.d"), btf.offset("task.a.a")], [None; 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damage_never_panics_and_a_cut_file_is_refused(at in 0..sample().len(), byte: u8) {
            let mut bytes = sample();
            prop_assert!(Btf::parse(&bytes[..at]).is_none());
            bytes[at] = byte;
            if let Some(btf) = Btf::parse(&bytes) {
                prop_assert_eq!(btf.offset("task.b.missing"), None);
            }
        }
    }
}
