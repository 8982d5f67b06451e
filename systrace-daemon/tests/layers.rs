//! Keeps the daemon's modules free of cycles: each may use only those that are listed after it.

use std::{collections::BTreeSet, fs, path::Path};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};

const LAYERS: &[&str] = &[
    "fuzz",
    "cli",
    "config",
    "service",
    "check",
    "supervise",
    "caller",
    "trace",
    "server",
    "protocol",
    "options",
    "sys_trace",
    "control",
    "tracker",
    "recorder",
    "live",
    "collectors",
    "messages",
    "stacks",
    "kernel",
    "target",
    "python",
    "binary",
    "catalog",
    "detail",
    "remote",
    "helper",
    "text",
    "logging",
    "clock",
];

/// Collects the top-level modules that a file names.
struct Uses {
    /// How many modules deep the visitor is. A top-level module has 1.
    depth: usize,
    found: BTreeSet<String>,
}

impl Uses {
    fn add(&mut self, path: &[String]) {
        let path = path.strip_prefix(&["self".into()]).unwrap_or(path);
        let supers = path.iter().take_while(|name| *name == "super").count();
        if path.first().is_some_and(|name| name == "crate") {
            self.found.extend(path.get(1).cloned());
        } else if supers == self.depth {
            self.found.extend(path.get(supers).cloned());
        }
    }

    fn add_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &dyn ToString| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.add(&with(&name.ident)),
            syn::UseTree::Rename(rename) => self.add(&with(&rename.ident)),
            syn::UseTree::Glob(_) => self.add(&with(&"*")),
            syn::UseTree::Group(group) => {
                group.items.iter().for_each(|it| self.add_tree(prefix, it))
            }
        }
    }
}

impl Visit<'_> for Uses {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.depth += 1;
        visit::visit_item_mod(self, item);
        self.depth -= 1;
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(&Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string())));
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes are not parsed, so paths are read from their tokens.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut path = Vec::new();
        let mut colons = 0;
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(sign) if sign.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) => {
                    if colons != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    self.add(&path);
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ => path.clear(),
            }
            colons = 0;
        }
    }
}

fn uses(source: &str, depth: usize) -> BTreeSet<String> {
    let mut uses = Uses { depth, found: BTreeSet::new() };
    uses.visit_file(&syn::parse_file(source).expect("the source parses"));
    uses.found
}

/// Lists the uses in `path`, a file or a folder, of anything that is not in `allowed`.
fn violations(path: &Path, depth: usize, allowed: &[&str]) -> Vec<String> {
    if let Ok(entries) = fs::read_dir(path) {
        let check = |entry: fs::DirEntry| {
            violations(&entry.path(), depth + usize::from(entry.file_name() != "mod.rs"), allowed)
        };
        return entries.flatten().flat_map(check).collect();
    }
    let source = fs::read_to_string(path).expect("the source is readable");
    let forbidden = uses(&source, depth).into_iter().filter(|name| !allowed.contains(&&**name));
    forbidden.map(|name| format!("{} uses `{name}`", path.display())).collect()
}

#[test]
fn each_module_uses_only_those_below_it() {
    let mut faults = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        match LAYERS.iter().position(|&layer| layer == name) {
            Some(index) => faults.extend(violations(&path, 1, &LAYERS[index..])),
            None if ["lib", "main"].contains(&name) => {}
            None => faults.push(format!("`{name}` is not in LAYERS")),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let source = "
        use crate::{a::{One, Two}, b as other};
        use super::{sibling, super::c::Three};
        fn run() -> Vec<crate::d::Four> { log!(value: super::super::e::five(), [crate::f::SIX]) }
        mod tests { use super::super::{cousin, super::g}; }";
    assert_eq!(Vec::from_iter(uses(source, 2)), ["a", "b", "c", "d", "e", "f", "g"]);
}
