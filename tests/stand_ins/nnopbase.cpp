// A stand-in for libnnopbase.so. An executor here is the number of kernels to launch.

#include "device.h"

extern "C" int aclrtLaunchKernel(void*, int, void*, size_t, void*);

EXPORT int CommonOpExecutorRun(void*, size_t, long executor, void* stream) {
  while (executor--) aclrtLaunchKernel(nullptr, 1, nullptr, 0, stream);
  return 0;
}
