// A stand-in for libcupti.so. Its records and signatures are those of NVIDIA's real header.

#include <cupti.h>

#include <atomic>

#include "buffers.h"
#include "device.h"

static Buffers& buffers = *new Buffers{};
static std::atomic<bool> is_subscribed, has_calls, has_other_calls;
static CUpti_ActivityThreadIdType thread_ids;
static std::atomic<size_t> dropped;
static std::atomic<long> calls;

template <class Record>
static Record timed(CUpti_ActivityKind kind, const device::Activity& activity) {
  Record record;
  // Whatever is read at a wrong offset shows.
  memset(&record, 0x5a, sizeof record);
  record.kind = kind, record.start = activity.start, record.end = activity.end;
  record.correlationId = activity.correlation;
  return record;
}

template <class Record>
static Record on_device(CUpti_ActivityKind kind, const device::Activity& activity) {
  auto record = timed<Record>(kind, activity);
  record.deviceId = device::profiled_device, record.streamId = device::profiled_stream;
  return record;
}

template <class Record>
static void add_copy(CUpti_ActivityKind kind, CUpti_ActivityMemcpyKind direction, const device::Activity& activity) {
  auto record = on_device<Record>(kind, activity);
  record.copyKind = direction, record.bytes = activity.bytes;
  buffers.add(record);
}

static void observe(const device::Activity& activity) {
  std::lock_guard lock(buffers.mutex);
  auto call = timed<CUpti_ActivityAPI>(CUPTI_ACTIVITY_KIND_RUNTIME, activity);
  call.cbid = CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, call.threadId = activity.thread;
  if (thread_ids != CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM) call.threadId = 0x7f0000c0;
  call.start = activity.launched, call.end = activity.launched + 100;
  if (has_calls) buffers.add(call);
  call.cbid = CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020;
  if (has_calls && has_other_calls) buffers.add(call);
  if (activity.sort != activity.copy) {
    auto kernel = on_device<CUpti_ActivityKernel11>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, activity);
    kernel.name = activity.name;
    buffers.add(kernel);
  } else if (activity.bytes % 4 == 1) {
    add_copy<CUpti_ActivityMemcpyPtoP4>(CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP, activity);
  } else if (activity.bytes % 4 == 2) {
    auto fill = on_device<CUpti_ActivityMemset4>(CUPTI_ACTIVITY_KIND_MEMSET, activity);
    fill.bytes = activity.bytes;
    buffers.add(fill);
  } else {
    add_copy<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, activity);
  }
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc, void*) {
  return calls++, is_subscribed.exchange(true) ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : CUPTI_SUCCESS;
}
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) { return is_subscribed = false, CUPTI_SUCCESS; }
CUptiResult cuptiGetTimestamp(uint64_t* time) { return *time = device::now(), CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushAll(uint32_t) { return buffers.flush(), CUPTI_SUCCESS; }
CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType* type) { return *type = thread_ids, CUPTI_SUCCESS; }
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) { return thread_ids = type, CUPTI_SUCCESS; }

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
  buffers.request = request;
  buffers.complete = [=](uint8_t* buffer, size_t size, size_t valid) { complete(nullptr, 0, buffer, size, valid); };
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) has_calls = has_other_calls = true;
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) device::observe(observe);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) has_calls = false;
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) device::observe(nullptr);
  return CUPTI_SUCCESS;
}

// The real one records no call unless its kind is on, whatever these two are told.
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t enable) {
  if (id == CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020) has_other_calls = enable;
  if (id == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000 && !enable) has_calls = false;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  if (domain != CUPTI_CB_DOMAIN_RUNTIME_API) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = id == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000 ? "cudaLaunchKernel_v7000" : "cudaGetDevice_v3020";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, CUpti_Activity** record) {
  return Buffers::next(buffer, valid, record) ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) {
  return *count = dropped.exchange(0), CUPTI_SUCCESS;
}

EXPORT void drop_records(long count) { dropped += count; }
EXPORT long profiler_calls() { return calls; }
EXPORT long take_the_interface() { return cuptiSubscribe(nullptr, nullptr, nullptr); }
