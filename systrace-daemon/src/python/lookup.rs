//! From an entry such as `module@Class@method` to its code object, by way of `sys.modules`.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context as _, Result};
use systrace_common::{
    python::Memory as _,
    watch::{Subject, Watch},
};

use super::{
    Python,
    objects::{Objects, TypeFlag},
};
use crate::{catalog::Entry, remote::Remote};

/// `CO_GENERATOR`, `CO_COROUTINE` and `CO_ASYNC_GENERATOR`.
const RESUMABLE: u32 = 0x20 | 0x80 | 0x200;
/// From 3.12, a count with this bit is never written.
const IMMORTAL: u32 = 1 << 31;
const MAX_WRAPPERS: usize = 16;
const MAX_CELLS: usize = 32;
const MAX_BASES: usize = 64;

/// The modules of one process. There are thousands, so each name is read once.
#[derive(Default)]
pub struct Modules {
    /// The dictionary's keys and length when it was last read.
    shape: (u64, u64),
    names: HashMap<u64, String>,
    by_name: HashMap<String, u64>,
}

/// The code that an entry names.
#[derive(Clone, Debug)]
pub struct Callable {
    pub code: u64,
    pub fingerprint: u32,
    /// How to watch it, or why its calls would not show.
    pub watch: Result<Watch, &'static str>,
}

impl Callable {
    /// `None` if there is no code object at that address.
    pub fn at(python: &Python, memory: &Remote, code: u64) -> Option<Self> {
        let objects = python.objects(memory);
        let callable = || Self {
            code,
            fingerprint: python.fingerprint(memory, code),
            watch: watch(python, objects, code),
        };
        objects.is_a(code, "code").then(callable)
    }
}

impl Modules {
    /// Reads `sys.modules` again if its size has changed, or if `force` is set.
    pub fn refresh(&mut self, python: &Python, memory: &Remote, force: bool) {
        let (layout, objects) = (&python.layout, python.objects(memory));
        let dict = memory.field(python.address, layout.interpreter_modules);
        let shape = (memory.field(dict, layout.dict_keys), memory.field(dict, layout.dict_used));
        if shape == self.shape && !force {
            return;
        }
        let Some(entries) = objects.entries(dict) else { return };
        let mut known = std::mem::take(&mut self.names);
        self.by_name.clear();
        for (key, module) in entries {
            if let Some(name) = known.remove(&key).or_else(|| objects.string(key)) {
                self.by_name.insert(name.clone(), module);
                self.names.insert(key, name);
            }
        }
        self.shape = shape;
    }

    pub fn has(&self, module: &str) -> bool {
        self.by_name.contains_key(module)
    }

    pub fn find(&self, python: &Python, memory: &Remote, entry: &Entry) -> Result<Callable> {
        let objects = python.objects(memory);
        let mut path = entry.module.clone();
        let mut object = *self.by_name.get(&path).with_context(|| {
            format!("the module {path} is not imported. A script that is run is called __main__")
        })?;
        for name in &entry.names {
            let owner = path.clone();
            path = format!("{owner}.{name}");
            object = attribute(objects, object, name)
                .or_else(|| self.by_name.get(&path).copied())
                .with_context(|| format!("{owner} has no {name}"))?;
        }
        let name = entry.names.last().map_or("", String::as_str);
        let code = code_of(objects, object, name).with_context(|| {
            format!("{path} cannot be timed: it is not a function written in Python")
        })?;
        let fingerprint = python.fingerprint(memory, code);
        Ok(Callable { code, fingerprint, watch: watch(python, objects, code) })
    }
}

/// Looks in a class and its bases, in an object's own dictionary, or among the functions that a
/// function defines.
fn attribute(objects: Objects<'_>, object: u64, name: &str) -> Option<u64> {
    let Objects { layout, memory, .. } = objects;
    if objects.has_flag(object, TypeFlag::Type) {
        let mut bases = objects.items(memory.field(object, layout.type_mro)).take(MAX_BASES);
        return bases.find_map(|base| objects.get(memory.field(base, layout.type_dict), name));
    }
    own_attribute(objects, object, name).or_else(|| {
        let code = code_of(objects, object, "")?;
        let mut constants = objects.items(memory.field(code, layout.code_constants));
        constants
            .find(|&constant| objects.is_a(constant, "code") && is_called(objects, constant, name))
    })
}

fn own_attribute(objects: Objects<'_>, object: u64, name: &str) -> Option<u64> {
    let offset = objects.pointer(objects.type_of(object), objects.layout.type_dict_offset)?;
    objects.get(objects.pointer(object, offset.try_into().ok()?)?, name)
}

/// The code behind any decorators. A wrapper's own code is shared by all that it wraps.
fn code_of(objects: Objects<'_>, object: u64, name: &str) -> Option<u64> {
    let Objects { layout, memory, .. } = objects;
    let object = unwrapped(objects, object);
    if objects.is_a(object, "code") {
        return Some(object);
    }
    let code = |function: u64| {
        objects.is_a(function, "function").then(|| memory.field(function, layout.function_code))
    };
    let own = code(object)?;
    // A decorator that does without `functools.wraps` still holds the function in its closure.
    let mut queue = VecDeque::from([object]);
    for _ in 0..MAX_WRAPPERS {
        let Some(function) = queue.pop_front() else { break };
        if let Some(code) = code(function).filter(|&code| is_called(objects, code, name)) {
            return Some(code);
        }
        let cells = objects.items(memory.field(function, layout.function_closure)).take(MAX_CELLS);
        let held = cells.filter_map(|cell| Some(unwrapped(objects, objects.first_field(cell)?)));
        queue.extend(held.filter(|&held| code(held).is_some()));
    }
    Some(own)
}

fn unwrapped(objects: Objects<'_>, object: u64) -> u64 {
    let wrapped = |&object: &u64| {
        let descriptors = ["staticmethod", "classmethod", "method", "property"];
        if descriptors.iter().any(|r#type| objects.is_a(object, r#type)) {
            objects.first_field(object)
        } else {
            own_attribute(objects, object, "__wrapped__")
        }
    };
    std::iter::successors(Some(object), wrapped).take(MAX_WRAPPERS).last().unwrap_or(object)
}

fn is_called(objects: Objects<'_>, code: u64, name: &str) -> bool {
    objects.string(objects.memory.field(code, objects.layout.frames.code_name)).as_deref()
        == Some(name)
}

fn watch(python: &Python, objects: Objects<'_>, code: u64) -> Result<Watch, &'static str> {
    let layout = objects.layout;
    if python.is_free_threaded {
        return Err("a free-threaded Python does not count references to code");
    } else if objects.int(code, layout.code_flags) & RESUMABLE != 0 {
        return Err("it is a generator or coroutine");
    } else if objects.int(code, 0) & IMMORTAL != 0 {
        return Err("its code is frozen into the interpreter");
    }
    let slots = objects
        .int(code, layout.code_locals)
        .wrapping_add(objects.int(code, layout.code_stack_size));
    Ok(Watch {
        subject: Subject::CODE,
        bytecode: code.wrapping_add(layout.code_bytecode.into()),
        bytecode_bytes: objects.int(code, layout.objects.object_size).wrapping_mul(2),
        frame_bytes: slots.wrapping_mul(8).wrapping_add(layout.frame_locals),
        ..Watch::default()
    })
}
