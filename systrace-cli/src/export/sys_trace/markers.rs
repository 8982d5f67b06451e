//! `mspti/`: two rows for a collective's call on the host, and two for its run on the device.

use std::io;

use systrace_recording::{Event, History, Value, arg};

use super::{
    Output, Owner,
    files::{File, Layout},
    omissions,
};

pub const MSPTI: &str = "mspti";
const HEADER: &str = "Flag,Id,Kind,Name,SourceKind,Timestamp,msptiObjectId_Ds_DeviceId,\
    msptiObjectId_Ds_StreamId,msptiObjectId_Pt_ProcessId,msptiObjectId_Pt_ThreadId\n";
const FLAGS: [u8; 2] = [16, 32];

struct Call {
    name: String,
    times_ns: [u64; 2],
    tid: u32,
}

struct Run {
    launched_ns: u64,
    times_ns: [u64; 2],
    device_and_stream: [u64; 2],
}

#[derive(Default)]
pub struct Markers {
    calls: Vec<Call>,
    runs: Vec<Run>,
}

impl Markers {
    pub fn add(&mut self, node: &History, span: &Event, output: &mut Output) {
        let Some(times_ns) = output.edges(node, span).map(Into::into) else { return };
        if span.text(arg::CALL).is_some() {
            let fields =
                [arg::CALL, arg::GROUP, arg::DTYPE, arg::COUNT].map(|key| field(span, key));
            self.calls.push(Call { name: fields.join("!"), times_ns, tid: span.tid });
        } else if !span.is_on_device() {
            output.omissions.count(omissions::OF_NO_VENDOR);
        } else if let [Some(_), Some(device), Some(stream)] =
            [arg::QUEUED, arg::DEVICE, arg::STREAM].map(|key| span.number(key))
        {
            let launched_ns = node.unix_ns(span.origin_ns());
            self.runs.push(Run { launched_ns, times_ns, device_and_stream: [device, stream] });
        } else {
            output.omissions.count(omissions::UNCALLED);
        }
    }

    pub fn finish(mut self, owner: &Owner, output: &mut Output) -> io::Result<()> {
        self.calls.sort_by_key(|call| call.times_ns);
        self.runs.sort_by_key(|run| run.launched_ns);
        // Its reader splits the name at dashes.
        let name = format!("hccl_activity-{}-.{}.csv", owner.host.replace('-', "_"), owner.number);
        let mut runs = self.runs.iter().peekable();
        for (id, call) in (1..).zip(&self.calls) {
            let [start_ns, end_ns] = call.times_ns;
            while runs.next_if(|run| run.launched_ns < start_ns).is_some() {
                output.omissions.count(omissions::UNCALLED);
            }
            let run = runs.next_if(|run| run.launched_ns <= end_ns);
            if run.is_none() {
                output.omissions.count(omissions::HOST_ONLY);
            }
            let host = (0, call.times_ns, [owner.pid, call.tid].map(u64::from));
            let device = run.map(|run| (1, run.times_ns, run.device_and_stream));
            for (source, times_ns, [first, second]) in [host].into_iter().chain(device) {
                for (flag, time_ns) in FLAGS.into_iter().zip(times_ns) {
                    let (marker, place) = (&call.name, format!("{first},{second}"));
                    let row =
                        format!("{flag},{id},1,comm:{marker},{source},{time_ns},{place},{place}\n");
                    let layout = Layout { head: HEADER, ..Layout::default() };
                    output.files.append(File::new(MSPTI, name.clone(), layout), row.as_bytes())?;
                }
            }
        }
        runs.for_each(|_| output.omissions.count(omissions::UNCALLED));
        Ok(())
    }
}

/// With nothing in it that would end a field or a row.
fn field(span: &Event, key: &str) -> String {
    match span.arg(key) {
        Some(Value::Text(text)) => {
            text.replace(|letter: char| letter.is_control() || "!,\"".contains(letter), "_")
        }
        Some(Value::Integer(number)) => number.to_string(),
        _ => String::new(),
    }
}
