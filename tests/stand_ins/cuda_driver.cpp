// A stand-in for libcuda.so. Each export has a return of its own that is never reached, and
// otherwise jumps through a pointer.

#include <dlfcn.h>

#include <cstdlib>

#include "device.h"

__attribute__((visibility("hidden"))) bool is_shut_down;

#define DRIVER(name, parameters, arguments, body)                          \
  static int name##_body parameters { return returned(body); }             \
  __attribute__((visibility("hidden"))) auto name##_pointer = name##_body; \
  EXPORT int name parameters { return is_shut_down ? 4 : name##_pointer arguments; }

DRIVER(cuMemAlloc_v2, (void** out, size_t size), (out, size), device::allocate(out, size))
DRIVER(cuMemAllocAsync, (void** out, size_t size, void* stream), (out, size, stream), device::allocate(out, size))
DRIVER(cuMemAllocManaged, (void** out, size_t size, int flags), (out, size, flags), device::allocate(out, size))
DRIVER(cuMemHostAlloc, (void** out, size_t size, int flags), (out, size, flags), device::allocate(out, size))
DRIVER(cuMemCreate, (void** out, size_t size, void* where, long flags), (out, size, where, flags), device::allocate(out, size))
DRIVER(cuMemFree_v2, (void* address), (address), device::release(address))
DRIVER(cuMemFreeAsync, (void* address, void* stream), (address, stream), device::release(address))
DRIVER(cuMemFreeHost, (void* address), (address), device::release(address))
DRIVER(cuMemRelease, (void* handle), (handle), device::release(handle))
DRIVER(cuStreamSynchronize, (void* stream), (stream), device::synchronize(stream))
DRIVER(cuMemcpyAsync, (void* to, void* from, size_t size, void* stream), (to, from, size, stream), (device::launch(stream), 0))
DRIVER(cuModuleGetFunction, (void** out, void* module, const char* name), (out, module, name), (*out = new char, 0))
DRIVER(cuLaunchKernel, (void* kernel, int a, int b, int c, int d, int e, int f, int g, void* stream, void** h, void** i),
       (kernel, a, b, c, d, e, f, g, stream, h, i), (device::launch(stream), 0))

EXPORT int cuInit(int) {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  if (path) reinterpret_cast<int (*)()>(dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
  return 0;
}
