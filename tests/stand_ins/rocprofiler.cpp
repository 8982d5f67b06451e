// A stand-in for librocprofiler-sdk.so. It is built with the part of AMD's headers that Triton has.

#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime.h>
#include <hip/hip_deprecated.h>

// Not all of them say this themselves.
extern "C" {
#include <rocprofiler-sdk/agent.h>
#include <rocprofiler-sdk/buffer.h>
#include <rocprofiler-sdk/buffer_tracing.h>
#include <rocprofiler-sdk/callback_tracing.h>
#include <rocprofiler-sdk/registration.h>
}

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

namespace {

constexpr uint64_t gpu = 900, cpu = 899;
constexpr auto success = ROCPROFILER_STATUS_SUCCESS;
constexpr rocprofiler_tracing_operation_t launch_kernel = 7;

// Those headers lack these two records.
struct Call {
  uint64_t size;
  uint32_t kind, operation;
  rocprofiler_correlation_id_t correlation_id;
  uint64_t start_timestamp, end_timestamp, thread_id;
};

struct Copy {
  uint64_t size;
  uint32_t kind, operation;
  rocprofiler_async_correlation_id_t correlation_id;
  uint64_t thread_id, start_timestamp, end_timestamp;
  rocprofiler_agent_id_t dst_agent_id, src_agent_id;
  uint64_t bytes;
};

struct State {
  std::mutex mutex;
  std::vector<rocprofiler_record_header_t> headers;
  std::vector<std::shared_ptr<void>> records;
  rocprofiler_buffer_tracing_cb_t take;
  rocprofiler_callback_tracing_cb_t on_code;
  rocprofiler_tool_configure_result_t* tool;
  std::vector<int> kinds;
  uint64_t contexts, traced;
  std::atomic<long> dropped, calls;
}& state = *new State{};

template <class Record>
Record& add(rocprofiler_buffer_tracing_kind_t kind, const device::Activity& activity) {
  static const uint64_t shift = [] {
    timespec time;
    return clock_gettime(CLOCK_BOOTTIME, &time), time.tv_sec * 1000000000ul + time.tv_nsec - device::now();
  }();
  auto record = std::make_shared<Record>();
  // Whatever is read at a wrong offset shows.
  memset(record.get(), 0x5a, sizeof(Record));
  record->size = sizeof(Record), record->kind = kind, record->thread_id = activity.thread;
  record->correlation_id.internal = activity.correlation;
  record->start_timestamp = activity.start + shift, record->end_timestamp = activity.end + shift;
  rocprofiler_record_header_t header{};
  header.category = ROCPROFILER_BUFFER_CATEGORY_TRACING, header.kind = kind, header.payload = record.get();
  for (int traced : state.kinds) {
    if (traced == kind) state.headers.push_back(header);
  }
  return state.records.push_back(record), *record;
}

void observe(const device::Activity& activity) {
  std::lock_guard lock(state.mutex);
  if (activity.sort == activity.copy) {
    auto& copy = add<Copy>(ROCPROFILER_BUFFER_TRACING_MEMORY_COPY, activity);
    copy.operation = ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE, copy.bytes = activity.bytes;
    copy.src_agent_id = {cpu}, copy.dst_agent_id = {gpu};
  } else {
    auto& info = add<rocprofiler_buffer_tracing_kernel_dispatch_record_t>(ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH, activity).dispatch_info;
    info.agent_id = {gpu}, info.queue_id = {device::profiled_stream}, info.kernel_id = 1 + activity.sort;
  }
  auto call = activity;
  call.start = activity.launched, call.end = call.start + 100;
  add<Call>(ROCPROFILER_BUFFER_TRACING_HIP_RUNTIME_API, call).operation = launch_kernel;
}

void load_kernel(uint64_t id, std::string name) {
  rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t symbol{};
  symbol.kernel_id = id, symbol.kernel_name = name.append(".kd").c_str();
  rocprofiler_callback_tracing_record_t record{};
  record.kind = ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, record.phase = ROCPROFILER_CALLBACK_PHASE_LOAD;
  record.operation = ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER, record.payload = &symbol;
  rocprofiler_user_data_t data;
  state.on_code(record, &data, nullptr);
}

}  // namespace

extern "C" {

rocprofiler_status_t rocprofiler_create_context(rocprofiler_context_id_t* context) { return *context = {++state.contexts}, success; }

rocprofiler_status_t rocprofiler_create_buffer(rocprofiler_context_id_t context, size_t, size_t, rocprofiler_buffer_policy_t policy,
                                               rocprofiler_buffer_tracing_cb_t take, void*, rocprofiler_buffer_id_t*) {
  state.traced = context.handle, state.take = take;
  return policy == ROCPROFILER_BUFFER_POLICY_DISCARD ? success : ROCPROFILER_STATUS_ERROR;
}

rocprofiler_status_t rocprofiler_configure_buffer_tracing_service(rocprofiler_context_id_t, rocprofiler_buffer_tracing_kind_t kind,
                                                                  const rocprofiler_tracing_operation_t*, size_t, rocprofiler_buffer_id_t) {
  return state.kinds.push_back(kind), success;
}

rocprofiler_status_t rocprofiler_configure_callback_tracing_service(rocprofiler_context_id_t, rocprofiler_callback_tracing_kind_t kind,
                                                                    const rocprofiler_tracing_operation_t*, size_t,
                                                                    rocprofiler_callback_tracing_cb_t callback, void*) {
  return state.on_code = callback, kind == ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT ? success : ROCPROFILER_STATUS_ERROR;
}

rocprofiler_status_t rocprofiler_query_buffer_tracing_kind_operation_name(rocprofiler_buffer_tracing_kind_t, rocprofiler_tracing_operation_t operation,
                                                                          const char** name, uint64_t*) {
  return *name = operation == launch_kernel ? "hipLaunchKernel" : "hipGetDevice", success;
}

rocprofiler_status_t rocprofiler_query_available_agents(rocprofiler_agent_version_t version, rocprofiler_query_available_agents_cb_t callback,
                                                        size_t size, void* data) {
  if (version != ROCPROFILER_AGENT_INFO_VERSION_0 || size > sizeof(rocprofiler_agent_v0_t)) return ROCPROFILER_STATUS_ERROR;
  rocprofiler_agent_v0_t agent{};
  agent.id = {gpu}, agent.logical_node_type_id = device::profiled_device;
  const void* all[] = {&agent};
  return callback(version, all, 1, data);
}

rocprofiler_status_t rocprofiler_start_context(rocprofiler_context_id_t context) {
  if (context.handle == state.traced) state.calls++, device::observe(observe);
  return success;
}

rocprofiler_status_t rocprofiler_stop_context(rocprofiler_context_id_t) { return device::observe(nullptr), success; }

rocprofiler_status_t rocprofiler_flush_buffer(rocprofiler_buffer_id_t buffer) {
  std::lock_guard lock(state.mutex);
  std::vector<rocprofiler_record_header_t*> headers;
  for (auto& header : state.headers) headers.push_back(&header);
  state.take({state.traced}, buffer, headers.data(), headers.size(), nullptr, state.dropped);
  return state.headers.clear(), state.records.clear(), success;
}

}  // extern "C"

EXPORT void load_tools() {
  auto configure = dlsym(dlopen(getenv("ROCP_TOOL_LIBRARIES"), RTLD_NOW), "rocprofiler_configure");
  state.tool = reinterpret_cast<decltype(&rocprofiler_configure)>(configure)(10000, "1.0.0", 0, nullptr);
  if (state.tool->size != sizeof *state.tool || state.tool->initialize(nullptr, state.tool->tool_data) != 0) abort();
  load_kernel(1 + device::Activity::kernel, device::kernel_name);
  load_kernel(1 + device::Activity::collective, device::collective_name);
  atexit([] { state.tool->finalize(state.tool->tool_data); });
}

EXPORT void drop_records(long count) { state.dropped += count; }
EXPORT long profiler_calls() { return state.calls; }
