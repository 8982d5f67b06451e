//! sysTrace's messages, and their other form in its JSON mode. Times are Unix microseconds.

use serde_json::{Value, json};

use super::Owner;

/// What one sort of file holds.
pub trait Message: prost::Message + Sized {
    const FOLDER: &str;
    const EXTENSION: &str = "pb";

    fn stem(owner: &Owner) -> String {
        format!("{}_trace_rank{}_{}", Self::FOLDER, owner.number, owner.pid)
    }

    fn as_json(&self) -> Value;
}

#[derive(prost::Message)]
pub struct Pytorch {
    /// One of a list.
    #[prost(message, required, tag = "1")]
    pub stage: Stage,
    #[prost(uint32, tag = "2")]
    pub rank: u32,
    #[prost(string, tag = "4")]
    pub comm: String,
}

#[derive(prost::Message)]
pub struct Stage {
    #[prost(uint32, tag = "1")]
    pub call: u32,
    #[prost(string, tag = "2")]
    pub function: String,
    #[prost(uint64, tag = "3")]
    pub start_us: u64,
    #[prost(uint64, tag = "4")]
    pub end_us: u64,
    #[prost(string, repeated, tag = "5")]
    pub frames: Vec<String>,
    #[prost(message, optional, tag = "6")]
    pub gc: Option<Collection>,
}

#[derive(prost::Message, serde::Serialize)]
pub struct Collection {
    #[prost(uint32, tag = "1")]
    pub collected: u32,
    #[prost(uint32, tag = "2")]
    pub uncollectable: u32,
}

impl Message for Pytorch {
    const FOLDER: &str = "timeline";
    const EXTENSION: &str = "timeline";

    fn stem(owner: &Owner) -> String {
        format!("{}--{:05}--{}", owner.host, owner.number, owner.pid)
    }

    fn as_json(&self) -> Value {
        let Stage { call, function, start_us, end_us, frames, gc } = &self.stage;
        let mut line = json!({
            "start_us": start_us, "end_us": end_us, "stage_id": call, "rank": self.rank,
            "stage_type": function,
        });
        if !frames.is_empty() {
            line["stack_frames"] = json!(frames);
        }
        if let Some(gc) = gc {
            line["gc_debug"] = json!(gc);
        }
        line
    }
}

#[derive(prost::Message)]
pub struct ProcMem {
    /// sysTrace calls it `pid`.
    #[prost(uint32, tag = "1")]
    pub rank: u32,
    #[prost(message, repeated, tag = "2")]
    pub allocs: Vec<Block>,
    #[prost(message, repeated, tag = "3")]
    pub frees: Vec<Block>,
}

/// A free has only the first three.
#[derive(prost::Message)]
pub struct Block {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub batch: u32,
    #[prost(uint32, tag = "3")]
    pub stage: u32,
    #[prost(uint64, tag = "4")]
    pub size: u64,
    #[prost(message, repeated, tag = "5")]
    pub frames: Vec<NativeFrame>,
}

#[derive(PartialEq, prost::Message)]
pub struct NativeFrame {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(string, tag = "2")]
    pub library: String,
}

impl Message for ProcMem {
    const FOLDER: &str = "hbm";

    fn as_json(&self) -> Value {
        let hex = |number: u64| format!("{number:#x}");
        let frame = |it: &NativeFrame| json!({ "so": it.library, "off": hex(it.offset) });
        let alloc = |it: &Block| {
            let stack = Value::from_iter(it.frames.iter().map(frame));
            json!({
                "ptr": hex(it.address), "sz": it.size, "sid": it.batch, "st": it.stage,
                "stack": stack,
            })
        };
        let free = |it: &Block| json!({ "ptr": hex(it.address), "sid": it.batch });
        json!({
            "pid": self.rank,
            "alloc": Value::from_iter(self.allocs.iter().map(alloc)),
            "free": Value::from_iter(self.frees.iter().map(free)),
        })
    }
}

#[derive(prost::Message)]
pub struct Io {
    /// One of a list.
    #[prost(message, required, tag = "1")]
    pub call: FileCall,
}

#[derive(prost::Message)]
pub struct FileCall {
    #[prost(uint64, tag = "1")]
    pub start_us: u64,
    #[prost(uint64, tag = "2")]
    pub duration_us: u64,
    #[prost(uint32, tag = "3")]
    pub batch: u32,
    #[prost(uint32, tag = "4")]
    pub stage: u32,
    #[prost(uint32, tag = "5")]
    pub sort: u32,
    #[prost(uint32, tag = "6")]
    pub rank: u32,
    #[prost(string, tag = "7")]
    pub path: String,
}

/// JSON mode has no number for this sort of call, nor for an unknown one, and closes both gaps.
pub const OPEN: u32 = 10;

impl Message for Io {
    const FOLDER: &str = "io";

    fn as_json(&self) -> Value {
        let FileCall { start_us, duration_us, batch, stage, sort, rank, path } = &self.call;
        let sort = sort - 1 - u32::from(*sort > OPEN);
        json!({ "io_entries": [{
            "start": start_us, "dur": duration_us, "sid": batch, "st": stage, "type": sort,
            "file": path, "rank": rank,
        }]})
    }
}

#[derive(prost::Message)]
pub struct OsProbe {
    /// One of a list.
    #[prost(message, required, tag = "1")]
    pub stall: Stall,
}

#[derive(prost::Message, serde::Serialize)]
pub struct Stall {
    /// A thread or a CPU, depending on the sort.
    #[prost(uint32, tag = "1")]
    pub key: u32,
    #[prost(uint64, tag = "2")]
    #[serde(rename = "start")]
    pub start_us: u64,
    #[prost(uint64, tag = "3")]
    #[serde(rename = "dur")]
    pub duration_us: u64,
    /// All of the thread's so far.
    #[prost(uint64, tag = "4")]
    #[serde(rename = "delay")]
    pub run_delay_ns: u64,
    #[prost(uint32, tag = "5")]
    #[serde(rename = "type")]
    pub sort: u32,
    #[prost(uint32, tag = "6")]
    pub rank: u32,
    #[prost(string, tag = "7")]
    pub comm: String,
    #[prost(string, tag = "8")]
    #[serde(rename = "ncomm")]
    pub next_comm: String,
    #[prost(uint32, tag = "9")]
    #[serde(rename = "npid")]
    pub next_tid: u32,
}

impl Message for OsProbe {
    const FOLDER: &str = "osprobe";

    fn as_json(&self) -> Value {
        json!({ "os_entries": [self.stall] })
    }
}
