// A stand-in for libascendcl.so. As in the real one, each export jumps through the PLT.

#include "device.h"

extern "C" {
int aclrtSetDeviceImpl(int), aclrtMallocImpl(void**, size_t), aclrtMallocHostImpl(void**, size_t);
int aclrtFreeImpl(void*), aclrtMallocPhysicalImpl(void**, size_t, int*), aclrtFreePhysicalImpl(void*);
int aclrtMemPoolMallocAsyncImpl(void**, size_t), aclrtMemPoolFreeAsyncImpl(void*);
int aclrtSynchronizeImpl(void*), aclrtLaunchImpl(void*), aclrtMemcpyImpl(), aclrtBinaryGetFunctionImpl(void**);
}

FORWARD(aclrtSetDevice, aclrtSetDeviceImpl, (int number), (number))
FORWARD(aclrtMalloc, aclrtMallocImpl, (void** out, size_t size, int), (out, size))
FORWARD(aclrtMallocAlign32, aclrtMallocImpl, (void** out, size_t size, int), (out, size))
FORWARD(aclrtMallocCached, aclrtMallocImpl, (void** out, size_t size, int), (out, size))
FORWARD(aclrtMallocHost, aclrtMallocHostImpl, (void** out, size_t size), (out, size))
FORWARD(aclrtMallocPhysical, aclrtMallocPhysicalImpl, (void** out, size_t size, int* where, long), (out, size, where))
FORWARD(aclrtMemPoolMallocAsync, aclrtMemPoolMallocAsyncImpl, (void** out, size_t size, void*, void*), (out, size))
FORWARD(aclrtFree, aclrtFreeImpl, (void* address), (address))
FORWARD(aclrtFreeHost, aclrtFreeImpl, (void* address), (address))
FORWARD(aclrtFreePhysical, aclrtFreePhysicalImpl, (void* handle), (handle))
FORWARD(aclrtMemPoolFreeAsync, aclrtMemPoolFreeAsyncImpl, (void* address, void*), (address))
FORWARD(aclrtSynchronizeStream, aclrtSynchronizeImpl, (void* stream), (stream))
FORWARD(aclrtRecordEvent, aclrtLaunchImpl, (void*, void* stream), (stream))
FORWARD(aclrtMemcpyAsync, aclrtLaunchImpl, (void*, size_t, void*, size_t, int, void* stream), (stream))
FORWARD(aclrtMemcpy, aclrtMemcpyImpl, (void*, size_t, void*, size_t, int), ())
FORWARD(aclrtBinaryGetFunction, aclrtBinaryGetFunctionImpl, (void*, const char*, void** out), (out))
FORWARD(aclrtLaunchKernel, aclrtLaunchImpl, (void*, int, void*, size_t, void* stream), (stream))
