// A stand-in for libcudart.so, over the driver's. Some exports call it, and some jump to it.

#include "device.h"

extern "C" {
int cuMemAlloc_v2(void**, size_t), cuMemAllocAsync(void**, size_t, void*);
int cuMemAllocManaged(void**, size_t, int), cuMemHostAlloc(void**, size_t, int);
int cuMemFree_v2(void*), cuMemFreeAsync(void*, void*), cuMemFreeHost(void*);
int cuStreamSynchronize(void*), cuMemcpyAsync(void*, void*, size_t, void*);
int cuLaunchKernel(void*, int, int, int, int, int, int, int, void*, void**, void**);
}

struct dim3 {
  unsigned x, y, z;
};

static thread_local volatile int last_error;

static int noted(int status) { return last_error = status, status; }

EXPORT int cudaSetDevice(int number) { return noted(number < 8 ? 0 : 101); }
EXPORT int cudaMalloc(void** out, size_t size) { return noted(cuMemAlloc_v2(out, size)); }
EXPORT int cudaFree(void* address) { return noted(cuMemFree_v2(address)); }
EXPORT int cudaHostAlloc(void** out, size_t size, int flags) { return noted(cuMemHostAlloc(out, size, flags)); }
EXPORT int cudaFreeHost(void* address) { return noted(cuMemFreeHost(address)); }
FORWARD(cudaMallocAsync, cuMemAllocAsync, (void** out, size_t size, void* stream), (out, size, stream))
FORWARD(cudaFreeAsync, cuMemFreeAsync, (void* address, void* stream), (address, stream))
FORWARD(cudaMallocManaged, cuMemAllocManaged, (void** out, size_t size, int flags), (out, size, flags))

EXPORT int cudaStreamSynchronize(void* stream) { return noted(cuStreamSynchronize(stream)); }
EXPORT int cudaGraphLaunch(void*, void* stream) { return device::launch(stream), noted(0); }
EXPORT int cudaEventRecord(void*, void* stream) { return device::launch(stream), noted(0); }
EXPORT int cudaMemcpyAsync(void* to, void* from, size_t size, int, void* stream) { return noted(cuMemcpyAsync(to, from, size, stream)); }
EXPORT int cudaMemcpy(void* to, void* from, size_t size, int) {
  cuMemcpyAsync(to, from, size, nullptr);
  return noted(cuStreamSynchronize(nullptr));
}

EXPORT int __cudaGetKernel(void** handle, void*) { return *handle = new char, noted(0); }
EXPORT int cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream) {
  return noted(cuLaunchKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, arguments, nullptr));
}

// What nvcc 13 makes of a kernel: a stub that fetches its handle once, and keeps it.
namespace kernels {
__attribute__((noipa)) void scale(float*) {}
}  // namespace kernels

__attribute__((noipa)) static int __device_stub__ZN7kernels5scaleEPf(void* stream) {
  static void* __handle;
  if (!__handle) __cudaGetKernel(&__handle, reinterpret_cast<void*>(kernels::scale));
  return noted(cudaLaunchKernel(__handle, {1, 2, 3}, {4, 5, 6}, nullptr, 0, stream));
}

EXPORT int launch_scale(void* stream) { return __device_stub__ZN7kernels5scaleEPf(stream); }
