// A stand-in for a vendor's library whose exports jump to code that cannot be found from outside.

#include <cstdint>
#include <stdexcept>

#include "device.h"

static volatile uintptr_t key = 0x5a5a;

// Hides a function's address from anyone who only reads the instructions.
#define HIDDEN(function) reinterpret_cast<decltype(&function)>(reinterpret_cast<uintptr_t>(function) ^ key ^ key)

static int work(size_t size) { return size == 6666 ? throw std::runtime_error("refused") : 0; }

FORWARD(ncclAllReduce, HIDDEN(work), (void*, void*, size_t count, int, int, void*, void*), (count))
FORWARD(cuMemAllocHost_v2, HIDDEN(work), (void**, size_t size), (size))
FORWARD(cuMemFreeHost, HIDDEN(work), (size_t address), (address))
FORWARD(cuCtxSynchronize, HIDDEN(work), (), (6666))

// Like a dispatch table, this is filled in after the library is loaded, and can change again.
__attribute__((visibility("hidden"))) int (*allocator)(void**, size_t);

static int allocate(void** out, size_t size) { return returned(device::allocate(out, size)); }
static int refuse(void**, size_t) { return device::out_of_memory; }

FORWARD(cuMemAlloc_v2, allocator, (void** out, size_t size), (out, size))
EXPORT void choose_allocator(bool works) { allocator = works ? allocate : refuse; }

template <class Call>
static int catches(Call call) {
  try {
    return call(), 0;
  } catch (const std::runtime_error&) {
    return 1;
  }
}

EXPORT int count_exceptions() {
  return catches([] { ncclAllReduce(nullptr, nullptr, 6666, 7, 0, nullptr, nullptr); }) +
         catches([] { cuMemAllocHost_v2(nullptr, 6666); }) + catches([] { cuMemFreeHost(6666); }) +
         catches(cuCtxSynchronize);
}
