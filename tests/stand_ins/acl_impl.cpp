// A stand-in for libacl_rt_impl.so, which does AscendCL's work by way of hal.

#include <atomic>

#include "device.h"

extern "C" {
int halMemAlloc(void**, size_t, unsigned long), halMemFree(void*);
int halMemCreate(void**, size_t, void*, long), halMemRelease(void*);
}

constexpr unsigned long on_device = 1 << 10 | 1 << 14, on_host = 2 << 10, huge_pages = 1 << 17;
constexpr unsigned long by_application = 33ul << 56, by_runtime = 7ul << 56;

static std::atomic<int> current;

static int checked(int status) { return status == 0 ? 0 : status == 6 ? 207001 : 107000; }

EXPORT int aclrtSetDeviceImpl(int number) { return current = number, 0; }

// It pads, tries huge pages first, and at the first call takes something for itself too.
EXPORT int aclrtMallocImpl(void** out, size_t size) {
  static std::atomic_flag has_scratch;
  if (void* scratch; !has_scratch.test_and_set()) halMemAlloc(&scratch, 1 << 16, on_device | by_runtime | current);
  unsigned long flag = on_device | by_application | current;
  size = (size + 31) / 32 * 32 + 32;
  return halMemAlloc(out, size, flag | huge_pages) == 0 ? 0 : checked(halMemAlloc(out, size, flag));
}
EXPORT int aclrtMallocHostImpl(void** out, size_t size) { return checked(halMemAlloc(out, size, on_host | by_application)); }
EXPORT int aclrtFreeImpl(void* address) { return checked(halMemFree(address)); }

EXPORT int aclrtMallocPhysicalImpl(void** out, size_t size, int* where) {
  int properties[8] = {where[4], where[3], 33};
  return checked(halMemCreate(out, size, properties, 0));
}
EXPORT int aclrtFreePhysicalImpl(void* handle) { return checked(halMemRelease(handle)); }

// The pool never reaches hal.
EXPORT int aclrtMemPoolMallocAsyncImpl(void** out, size_t size) { return checked(device::allocate(out, size)); }
EXPORT int aclrtMemPoolFreeAsyncImpl(void* address) { return checked(device::release(address)); }

EXPORT int aclrtSynchronizeImpl(void* stream) { return checked(device::synchronize(stream)); }
EXPORT int aclrtLaunchImpl(void* stream) { return device::launch(stream), 0; }
EXPORT int aclrtMemcpyImpl() { return device::launch(nullptr), checked(device::synchronize(nullptr)); }
EXPORT int aclrtBinaryGetFunctionImpl(void** out) { return *out = new char, 0; }
