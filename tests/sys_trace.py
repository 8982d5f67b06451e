"""Reads openEuler sysTrace's files with Google's protobuf decoder, and speaks as its client."""

import json
import socket

from google.protobuf import descriptor_pb2, message_factory
from harness import PATIENCE_S

# Each message's fields, in the order of their numbers. A star marks a list.
MESSAGES = {
    "Pytorch": "pytorch_stages:*PytorchStage rank:uint32 step_id:uint32 comm:string",
    "PytorchStage": "stage_id:uint32 stage_type:string start_us:uint64 end_us:uint64 "
    "stack_frames:*string gc_debug:GcDebugData",
    "GcDebugData": "collected:uint32 uncollectable:uint32",
    "ProcMem": "pid:uint32 mem_alloc_stacks:*MemAllocEntry mem_free_stacks:*MemFreeEntry",
    "MemAllocEntry": "alloc_ptr:uint64 stage_id:uint32 stage_type:uint32 mem_size:uint64 "
    "stack_frames:*StackFrame",
    "MemFreeEntry": "alloc_ptr:uint64 stage_id:uint32 stage_type:uint32",
    "StackFrame": "address:uint64 so_name:string",
    "IO": "IO_entries:*IOEntry",
    "IOEntry": "start_us:uint64 dur:uint64 stage_id:uint32 stage_type:uint32 io_type:uint32 "
    "rank:uint32 file_name:bytes",
    "OSprobe": "OSprobe_entries:*OSprobeEntry",
    "OSprobeEntry": "key:uint32 start_us:uint64 dur:uint64 rundelay:uint64 OS_event_type:uint32 "
    "rank:uint32 comm:string nxt_comm:string nxt_pid:uint32",
}


def classes():
    schema = descriptor_pb2.FileDescriptorProto(name="sys_trace.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, words in enumerate(fields.split(), start=1):
            field_name, kind = words.split(":")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            if kind.lstrip("*") in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, kind.lstrip("*")
            else:
                field.type = getattr(field, f"TYPE_{kind.lstrip('*').upper()}")
    return message_factory.GetMessages([schema])


CLASSES = classes()


def decode(name, path):
    message = CLASSES[name].FromString(path.read_bytes())
    size = message.ByteSize()
    message.DiscardUnknownFields()
    assert message.ByteSize() == size, f"{path} has fields that sysTrace does not"
    return message


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def send(path, payload):
    """With no framing and without hanging up."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE_S)
        client.connect(str(path))
        client.sendall(payload)
        return client.recv(255).decode()


def ask(path, action, plugin, **params):
    return send(path, json.dumps({"action": action, "params": params, "path": plugin}).encode())
