// A stand-in for libamdhip64.so. As in HIP 6, each export asks for a table and jumps through it,
// and an exception can pass.

#include <new>

#include "device.h"

extern "C" {
int hsa_amd_memory_pool_allocate(long pool, size_t size, unsigned flags, void** address);
int hsa_amd_memory_pool_free(void* address);
int hsa_amd_vmem_handle_create(long pool, size_t size, int type, long flags, void** handle);
int hsa_amd_vmem_handle_release(void* handle);
}

struct dim3 {
  unsigned x, y, z;
};

namespace {

constexpr long host_pool = 7, first_device_pool = 100;
constexpr size_t size_that_throws = 6666;
thread_local int current;

int checked(int status) { return status == 0 ? 0 : status == device::out_of_memory ? 2 : 1; }

int allocate(void** address, size_t size) {
  if (size == size_that_throws) throw std::bad_alloc();
  return checked(hsa_amd_memory_pool_allocate(first_device_pool + current, size, 0, address));
}
int allocate_pinned(void** address, size_t size) { return checked(hsa_amd_memory_pool_allocate(host_pool, size, 0, address)); }
int release(void* address) { return checked(hsa_amd_memory_pool_free(address)); }

// Its handle is not HSA's.
int create(void*** handle, size_t size) {
  *handle = new void*;
  return checked(hsa_amd_vmem_handle_create(first_device_pool + current, size, 0, 0, *handle));
}
int destroy(void** handle) {
  int status = hsa_amd_vmem_handle_release(*handle);
  return delete handle, checked(status);
}

int use(int number) { return current = number, 0; }
int synchronize(void* stream) { return checked(device::synchronize(stream)); }
int launch(void* stream) { return device::launch(stream), 0; }
int copy(void* stream) { return device::launch(stream), checked(device::synchronize(stream)); }
int find(void** function) { return *function = new char, 0; }

struct Table {
  decltype(&::allocate) allocate, allocate_pinned;
  decltype(&::create) create;
  decltype(&::destroy) destroy;
  decltype(&::use) use;
  decltype(&::release) release, synchronize, launch, copy;
  decltype(&::find) find;
};

__attribute__((noipa)) const Table* table() {
  static Table all{allocate, allocate_pinned, create, destroy, use, release, synchronize, launch, copy, find};
  return &all;
}

}  // namespace

FORWARD(hipMalloc, table()->allocate, (void** out, size_t size), (out, size))
FORWARD(hipMallocAsync, table()->allocate, (void** out, size_t size, void*), (out, size))
FORWARD(hipMallocManaged, table()->allocate, (void** out, size_t size, unsigned), (out, size))
FORWARD(hipHostMalloc, table()->allocate_pinned, (void** out, size_t size, unsigned), (out, size))
FORWARD(hipMemCreate, table()->create, (void*** out, size_t size, void*, long), (out, size))
FORWARD(hipFree, table()->release, (void* address), (address))
FORWARD(hipFreeAsync, table()->release, (void* address, void*), (address))
FORWARD(hipHostFree, table()->release, (void* address), (address))
FORWARD(hipMemRelease, table()->destroy, (void** handle), (handle))
FORWARD(hipSetDevice, table()->use, (int number), (number))
FORWARD(hipStreamSynchronize, table()->synchronize, (void* stream), (stream))
FORWARD(hipEventRecord, table()->launch, (void*, void* stream), (stream))
FORWARD(hipMemcpyAsync, table()->launch, (void*, void*, size_t, int, void* stream), (stream))
FORWARD(hipMemcpy, table()->copy, (void*, void*, size_t, int), (nullptr))
FORWARD(hipLaunchKernel, table()->launch, (void*, dim3, dim3, void**, size_t, void* stream), (stream))
FORWARD(hipModuleGetFunction, table()->find, (void** out, void*, const char*), (out))
FORWARD(hipModuleLaunchKernel, table()->launch, (void*, int, int, int, int, int, int, int, void* stream, void**, void**), (stream))

// What clang makes of a kernel: its handle is a variable with the kernel's name.
void* scale_handle asm("_ZN7kernels5scaleEPf") = &scale_handle;

EXPORT int launch_scale(void* stream) {
  return checked(hipLaunchKernel(&scale_handle, {1, 2, 3}, {4, 5, 6}, nullptr, 0, stream));
}

EXPORT bool malloc_throws() {
  try {
    void* address;
    return hipMalloc(&address, size_that_throws), false;
  } catch (const std::bad_alloc&) {
    return true;
  }
}
