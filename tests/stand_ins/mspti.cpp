// A stand-in for libmspti.so. No package has its headers, so the layouts are written out here.

#include <atomic>

#include "buffers.h"
#include "device.h"

#define RECORD struct __attribute__((packed, aligned(8)))

RECORD Kernel {
  uint32_t kind;
  uint64_t start, end;
  uint32_t device, stream;
  uint64_t correlation;
  const char *type, *name;
};

RECORD Call {
  uint32_t kind;
  uint64_t start, end;
  uint32_t process, thread;
  uint64_t correlation;
  const char* name;
};

RECORD Copy {
  uint32_t kind, direction;
  uint64_t bytes, start, end;
  uint32_t device, stream;
  uint64_t correlation;
  uint8_t is_async;
};

RECORD Communication {
  uint32_t kind, element;
  uint64_t count;
  uint32_t device, stream;
  uint64_t start, end;
  const char *algorithm, *name, *communicator;
  uint64_t correlation;
};

static Buffers& buffers = *new Buffers{};
static std::atomic<bool> is_subscribed;
static std::atomic<long> calls;

static void observe(const device::Activity& it) {
  constexpr uint32_t number = device::profiled_device, stream = device::profiled_stream, float32 = 4;
  std::lock_guard lock(buffers.mutex);
  buffers.add(Call{3, it.launched, it.launched + 100, 1, uint32_t(it.thread), it.correlation, "aclrtLaunchKernel"});
  if (it.sort == it.kernel) buffers.add(Kernel{2, it.start, it.end, number, stream, it.correlation, "KERNEL_AICORE", it.name});
  if (it.sort == it.copy) buffers.add(Copy{7, 2, it.bytes, it.start, it.end, number, stream, it.correlation, 1});
  if (it.sort == it.collective) {
    buffers.add(Communication{9, float32, it.bytes / 4, number, stream, it.start, it.end, "RING", "hcom_allReduce_", "world", it.correlation});
  }
}

EXPORT int msptiSubscribe(void**, void*, void*) { return calls++, is_subscribed.exchange(true) ? 2 : 0; }
EXPORT int msptiUnsubscribe(void*) { return is_subscribed = false, 0; }
EXPORT int msptiActivityEnable(int kind) { return kind == 2 ? device::observe(observe), 0 : 0; }
EXPORT int msptiActivityDisable(int kind) { return kind == 2 ? device::observe(nullptr), 0 : 0; }
EXPORT int msptiActivityFlushAll(int) { return buffers.flush(), 0; }
EXPORT int msptiActivityGetNextRecord(uint8_t* buffer, size_t valid, uint32_t** record) { return Buffers::next(buffer, valid, record) ? 0 : 3; }

EXPORT int msptiActivityRegisterCallbacks(void (*request)(uint8_t**, size_t*, size_t*), void (*complete)(uint8_t*, size_t, size_t)) {
  return buffers.request = request, buffers.complete = complete, 0;
}

EXPORT long profiler_calls() { return calls; }
EXPORT long take_the_interface() { return msptiSubscribe(nullptr, nullptr, nullptr); }
