// A stand-in for libc10_cuda.so: a caching allocator with PyTorch's USDT probes. It also gives
// Python a way into the stand-in for libtorch_cpu.so.

#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

#include <thread>
#include <vector>

#include "device.h"
#include "torch.h"

__attribute__((section(".probes"), visibility("hidden"))) volatile unsigned short pytorch_malloc_semaphore, pytorch_free_semaphore;

constexpr size_t slot_bytes = 1 << 20, slots_per_segment = 4;

static std::vector<char*> unused;

// A tensor takes a slot of its own. `allocate` is the runtime's.
EXPORT void* new_tensor(size_t size, signed char device, int (*allocate)(void**, size_t, int)) {
  if (void* segment; unused.empty()) {
    if (allocate(&segment, slot_bytes * slots_per_segment, 0) != 0) return nullptr;
    for (size_t slot = slots_per_segment; slot--;) unused.push_back(static_cast<char*>(segment) + slot * slot_bytes);
  }
  char* address = unused.back();
  unused.pop_back();
  volatile long stream = 5;
  if (pytorch_malloc_semaphore) STAP_PROBE4(pytorch, malloc, address, device, size, stream);
  return address;
}

EXPORT void delete_tensor(char* address) {
  if (pytorch_free_semaphore) STAP_PROBE1(pytorch, free, address);
  unused.push_back(address);
}

EXPORT int semaphores() { return pytorch_malloc_semaphore + pytorch_free_semaphore; }

using torch::autograd::profiler::Handle;

EXPORT Handle* begin_range(const char* name) { return new Handle(torch::autograd::profiler::record_function_enter_new(name)); }

EXPORT void end_range(Handle* handle) {
  torch::autograd::profiler::record_function_exit_new(*handle);
  delete handle;
}

using torch::autograd::Engine;

EXPORT void start_backward_thread(void (*serve)()) {
  std::thread([=] { Engine().thread_init(serve); }).detach();
}

EXPORT void run_backward(void (*wait)()) { Engine{nullptr, wait}.execute(false); }
