//! `uprobe_multi` links, which aya does not offer.
//!
//! Detaching waits for a grace period, once for each classic uprobe but once for a whole link.
//! With classic uprobes, that adds up to seconds for each process.

#![expect(unsafe_code, reason = "bpf() commands that aya does not wrap")]

use std::{
    collections::HashSet,
    ffi::CStr,
    io, mem,
    os::fd::{AsFd as _, AsRawFd as _, OwnedFd},
};

use anyhow::{Context as _, Result, bail, ensure};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Function, Object,
    generated::{
        bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_cmd, bpf_prog_type::BPF_PROG_TYPE_KPROBE,
    },
};

use super::{
    Trap,
    sys::{bpf_open, zeroed_attributes},
};

/// A program loaded for such links. The kernel needs the attach type at load time.
pub struct MultiProgram(OwnedFd);

impl MultiProgram {
    /// Loads the program `name` of `object` once more, on the maps that `ebpf` has made for it.
    pub fn load(object: &[u8], name: &str, ebpf: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(object)?;
        let definitions = mem::take(&mut object.maps);
        let mut maps = Vec::new();
        for (name, definition) in &definitions {
            let Some(
                Map::Array(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::PerCpuArray(map)
                | Map::RingBuf(map),
            ) = ebpf.map(name)
            else {
                bail!("the map {name} is missing, or of a new type");
            };
            maps.push((name.as_str(), map.fd().as_fd().as_raw_fd(), definition));
        }
        let text_sections: HashSet<_> =
            object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_maps(maps.into_iter(), &text_sections)?;
        object.relocate_calls(&text_sections)?;
        let program = object.programs.get(name).context("the program is missing")?;
        let Function { instructions, func_info, func_info_rec_size, .. } =
            &object.functions[&program.function_key()];
        // These tell the verifier which functions are global.
        let (btf, functions) = (loaded_btf(ebpf)?, func_info.func_info_bytes());

        let mut attributes = zeroed_attributes();
        attributes.__bindgen_anon_3.prog_type = BPF_PROG_TYPE_KPROBE as u32;
        attributes.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        attributes.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
        attributes.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
        attributes.__bindgen_anon_3.license = program.license.as_ptr() as u64;
        attributes.__bindgen_anon_3.prog_btf_fd = btf.as_raw_fd().cast_unsigned();
        attributes.__bindgen_anon_3.func_info = functions.as_ptr() as u64;
        attributes.__bindgen_anon_3.func_info_cnt = func_info.len() as u32;
        attributes.__bindgen_anon_3.func_info_rec_size = *func_info_rec_size as u32;
        // SAFETY: the instructions, the functions and the licence outlive the call.
        let program = Self(unsafe { bpf_open(bpf_cmd::BPF_PROG_LOAD, &attributes) }?);

        // The first kernels with these links fired for the main thread only. The commit that
        // fixed it also began to refuse a negative pid, before it looks at the path.
        let refusal = |pid| {
            program.link(c"/", &[Trap::default()], pid).err().and_then(|error| error.raw_os_error())
        };
        ensure!(refusal(0) == Some(libc::EBADF), "this kernel has no uprobe_multi");
        ensure!(
            refusal(u32::MAX) == Some(libc::EINVAL),
            "this kernel's uprobe_multi misses threads"
        );
        Ok(program)
    }

    pub fn link(&self, file: &CStr, traps: &[Trap], pid: u32) -> io::Result<OwnedFd> {
        let (offsets, semaphores): (Vec<u64>, Vec<u64>) =
            traps.iter().map(|trap| (trap.offset, trap.semaphore)).unzip();
        let mut attributes = zeroed_attributes();
        attributes.link_create.__bindgen_anon_1.prog_fd = self.0.as_raw_fd().cast_unsigned();
        attributes.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        attributes.link_create.__bindgen_anon_3.uprobe_multi.path = file.as_ptr() as u64;
        attributes.link_create.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
        attributes.link_create.__bindgen_anon_3.uprobe_multi.ref_ctr_offsets =
            semaphores.as_ptr() as u64;
        attributes.link_create.__bindgen_anon_3.uprobe_multi.cnt = offsets.len() as u32;
        attributes.link_create.__bindgen_anon_3.uprobe_multi.pid = pid;
        // SAFETY: the path and both lists outlive the call.
        unsafe { bpf_open(bpf_cmd::BPF_LINK_CREATE, &attributes) }
    }
}

/// The object's own BTF, which aya has loaded for its other programs.
fn loaded_btf(ebpf: &Ebpf) -> Result<OwnedFd> {
    let id = ebpf.programs().find_map(|(_, program)| program.info().ok()?.btf_id());
    let mut attributes = zeroed_attributes();
    attributes.__bindgen_anon_6.__bindgen_anon_1.btf_id = id.context("the programs have no BTF")?;
    // SAFETY: the command takes no pointer.
    Ok(unsafe { bpf_open(bpf_cmd::BPF_BTF_GET_FD_BY_ID, &attributes) }?)
}
