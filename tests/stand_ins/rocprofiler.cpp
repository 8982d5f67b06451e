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
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

namespace {

constexpr uint64_t gpu = 900, cpu = 899, idle_gpu = 901;
constexpr unsigned compute_units = 300;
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

// They lack device counting too.
using OnStart = void (*)(rocprofiler_context_id_t, rocprofiler_agent_id_t, rocprofiler_status_t (*)(rocprofiler_context_id_t, uint64_t), void*);

struct CounterInfo {
  uint64_t id;
  const char *name, *description, *block, *expression;
  uint8_t flags;
};

// What each of two units counts in a second.
struct Counter {
  const char* name;
  double rise;
};
constexpr double cycles = 2e9, half = cycles * compute_units / 2;
constexpr Counter counters[] = {
    {"SQ_WAVES", 1}, {"SQ_WAVE_CYCLES", half * 0.25 * 32 / 4}, {"GRBM_COUNT", cycles},
    {"SQ_VALU_MFMA_BUSY_CYCLES", half * 0.4 * 4}, {"SQ_BUSY_CU_CYCLES", half * 0.8},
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
  // By context, the agent whose counters it has.
  std::map<uint64_t, uint64_t> counted;
  OnStart on_start;
  std::atomic<long> counting, samples;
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

void load_code() {
  rocprofiler_callback_tracing_code_object_load_data_t code{};
  code.agent_id = {gpu};
  rocprofiler_callback_tracing_record_t record{};
  record.kind = ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, record.phase = ROCPROFILER_CALLBACK_PHASE_LOAD;
  record.operation = ROCPROFILER_CODE_OBJECT_LOAD, record.payload = &code;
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
  rocprofiler_agent_v0_t host{}, agent{};
  host.id = {cpu}, host.type = ROCPROFILER_AGENT_TYPE_CPU;
  agent.id = {gpu}, agent.type = ROCPROFILER_AGENT_TYPE_GPU, agent.logical_node_type_id = device::profiled_device;
  agent.cu_count = compute_units, agent.simd_count = 4 * compute_units, agent.max_waves_per_cu = 32;
  auto idle = agent;
  idle.id = {idle_gpu}, idle.logical_node_type_id++;
  const void* all[] = {&host, &agent, &idle};
  return callback(version, all, 3, data);
}

rocprofiler_status_t rocprofiler_start_context(rocprofiler_context_id_t context) {
  if (context.handle == state.traced) state.calls++, device::observe(observe);
  if (!state.counted.count(context.handle)) return success;
  if (state.counted[context.handle] != gpu) abort();
  auto set = [](rocprofiler_context_id_t, uint64_t config) { return state.samples = 0, state.counting = config, success; };
  return state.on_start(context, {gpu}, set, nullptr), success;
}

rocprofiler_status_t rocprofiler_stop_context(rocprofiler_context_id_t context) {
  if (context.handle == state.traced) device::observe(nullptr);
  if (state.counted.count(context.handle)) state.counting = 0;
  return success;
}

rocprofiler_status_t rocprofiler_configure_device_counting_service(rocprofiler_context_id_t context, rocprofiler_buffer_id_t,
                                                                   rocprofiler_agent_id_t agent, OnStart on_start, void*) {
  state.counted[context.handle] = agent.handle, state.on_start = on_start;
  return agent.handle == cpu ? ROCPROFILER_STATUS_ERROR : success;
}

rocprofiler_status_t rocprofiler_iterate_agent_supported_counters(
    rocprofiler_agent_id_t agent, rocprofiler_status_t (*callback)(rocprofiler_agent_id_t, uint64_t*, size_t, void*), void* data) {
  uint64_t ids[] = {0, 1, 2, 3, 4};
  return callback(agent, ids, std::size(ids), data);
}

rocprofiler_status_t rocprofiler_query_counter_info(rocprofiler_counter_id_t id, rocprofiler_counter_info_version_id_t version, CounterInfo* info) {
  *info = {id.handle, counters[id.handle].name};
  return version == ROCPROFILER_COUNTER_INFO_VERSION_0 ? success : ROCPROFILER_STATUS_ERROR;
}

// A configuration has a bit for each counter.
rocprofiler_status_t rocprofiler_create_counter_config(rocprofiler_agent_id_t, uint64_t* ids, size_t count, uint64_t* config) {
  while (count--) *config |= 1 << ids[count];
  return success;
}

rocprofiler_status_t rocprofiler_query_record_counter_id(uint64_t record, uint64_t* counter) { return *counter = record >> 48, success; }

// The values are totals since the start. The first second is idle, and after the third another process resets them.
rocprofiler_status_t rocprofiler_sample_device_counting_service(rocprofiler_context_id_t, rocprofiler_user_data_t, rocprofiler_counter_flag_t,
                                                                rocprofiler_counter_record_t* records, size_t* count) {
  long seconds = state.samples++ % 3;
  *count = 0;
  for (uint64_t id = 0; id < std::size(counters); id++) {
    for (uint64_t unit = 0; unit < 2 && state.counting >> id & 1; unit++) {
      records[(*count)++] = {id << 48 | unit, counters[id].rise * (seconds + (id == 2))};
    }
  }
  return state.counting ? success : ROCPROFILER_STATUS_ERROR;
}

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
  load_code();
  load_kernel(1 + device::Activity::kernel, device::kernel_name);
  load_kernel(1 + device::Activity::collective, device::collective_name);
  atexit([] { state.tool->finalize(state.tool->tool_data); });
}

EXPORT void drop_records(long count) { state.dropped += count; }
EXPORT long profiler_calls() { return state.calls; }
EXPORT long counting_contexts() { return state.counted.size(); }
EXPORT long is_counting() { return state.counting != 0; }
