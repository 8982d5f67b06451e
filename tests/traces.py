"""Small traces in the vendors' formats, with made-up contents."""

BASE_NS = 1_790_000_000_000_000_000
BOOT_NS = 5_000_000_000_000


def span(category, name, start_us, length_us, pid=40, tid=41, **args):
    times = {"ts": start_us, "dur": length_us}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def kineto(rank=0, slowdown=1, steps=3, base_ns=BASE_NS, collective="AllReduce"):
    """Each step of 1 ms has a kernel, a copy and a collective, listed before their launches."""
    work, host = [], []
    for step in range(steps):
        at, place = 1000 * step + 7_000_000.125, {"device": 2, "stream": 7}
        size = {"In msg nelems": 5000, "dtype": "BFloat16"}
        work += [
            span(
                "kernel", 'gemm<"a">', at + 20, 400.5 * slowdown, correlation=3 * step + 1, **place
            ),
            span(
                "gpu_memcpy", "Memcpy HtoD", at + 10, 5, correlation=3 * step + 2, bytes=64, **place
            ),
            span(
                "kernel",
                f"ncclDevKernel_{collective}(x)",
                at + 900,
                50,
                correlation=3 * step + 3,
                **place,
            ),
        ]
        host += [
            span("user_annotation", f"ProfilerStep#{10 + step}", at, 1000),
            span("cpu_op", "record_param_comms", at + 2.5, 1, **size),
            span("cuda_runtime", "cudaGetDevice", at, 0.1, correlation=9000 + step),
            *[
                span("cuda_runtime", "launch", at + n, 0.4, correlation=3 * step + n)
                for n in (1, 2, 3)
            ],
        ]
    other = [{"ph": "M", "name": "process_name", "pid": "Spans", "tid": "", "args": {"name": "x"}}]
    about = {"schemaVersion": 1, "distributedInfo": {"rank": rank, "world_size": 4}}
    return about | {"traceEvents": work + host + other, "baseTimeNanoseconds": base_ns}


def msprof():
    def task(name, start_us, length_us, kind, connection):
        args = {"Task Type": kind, "Stream Id": 3, "connection_id": connection}
        return span("", name, f"1790000000000{start_us}", length_us, pid=800, tid=3, **args)

    arrow = {"ph": "s", "cat": "HostToDevice", "name": "arrow", "pid": 4002, "tid": 42}
    size = {"connection_id": 12, "count": 100, "data_type": "FP32"}
    return [
        span("cpu_op", "aten::mm", "1790000000000001.001", 13.08),
        span("", "Node@launch", "1790000000000010.003", 2.0004, tid=42, connection_id=8),
        arrow | {"id": str(8 << 32 | 0xFFFFFFFF), "ts": "1790000000000011.000"},
        arrow | {"id": str(10 << 32 | 0xFFFFFFFF), "ts": "1790000000000030.007"},
        task("MatMul", "020.491", 188.14802169799805, "AI_CORE", 8),
        task("MEMCPY_ASYNC", "300.001", 1.35, "MEMCPY_ASYNC", 10),
        task("EVENT_WAIT", "310.000", 500, "EVENT_WAIT", 11),
        task("hcom_allReduce__1_0_1", "401.000", 3, "HCCL", 12),
        span("", "hcom_allReduce__1_0_1", "1790000000000400.000", 20, pid=900, tid=0, **size),
        span("", "Computing", "1790000000000020.491", 188, pid=4_376_751_100, tid=0),
    ]


def rocprof(pid=40, start_ns=BOOT_NS, kernels=1):
    def timed(correlation, after_ns, length_ns, **fields):
        start = start_ns + after_ns
        times = {"start_timestamp": start, "end_timestamp": start + length_ns}
        return {"correlation_id": {"internal": correlation, "external": 0}, **times, **fields}

    info = {"agent_id": {"handle": 901}, "queue_id": {"handle": 7}, "kernel_id": 8}
    dispatches = [timed(1 + n, 100 + 5000 * n, 2841, dispatch_info=info) for n in range(kernels)]
    agents = {"src_agent_id": {"handle": 900}, "dst_agent_id": {"handle": 901}}
    counts = [{"counter_id": {"handle": 5}, "value": value} for value in (100.0, 28.0)]
    names = [[], ["hipGetDevice", "hipLaunchKernel"], ["", "", "MEMORY_COPY_HOST_TO_DEVICE"]]
    process = {
        "metadata": {"node": {"hostname": "n7"}, "pid": pid},
        "callback_records": {
            "counter_collection": [{"dispatch_data": dispatches[0], "records": counts}]
        },
        "buffer_records": {
            "kernel_dispatch": dispatches,
            "hip_api": [timed(n, 0, 50, kind=1, operation=n, thread_id=pid) for n in (0, 1)],
            "memory_copy": [timed(1 << 40, 3000, 77, kind=2, operation=2, bytes=64, **agents)],
        },
        "agents": [{"id": {"handle": 901}, "gpu_index": 2}],
        "counters": [{"id": {"handle": 5}, "name": "SQ_WAVES"}],
        "strings": {"buffer_records": [{"operations": each} for each in names]},
        "kernel_symbols": [{"kernel_id": 8, "formatted_kernel_name": "gemm(int, int)"}],
    }
    return {"rocprofiler-sdk-tool": [process]}
