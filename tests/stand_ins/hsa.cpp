// A stand-in for libhsa-runtime64.so. As in the real one, each export jumps through a table.

#include "device.h"

static int allocate(long, size_t size, unsigned, void** address) { return returned(device::allocate(address, size)); }
static int create(long, size_t size, int, long, void** handle) { return returned(device::allocate(handle, size)); }
static int release(void* address) { return returned(device::release(address)); }

static struct Table {
  decltype(&::allocate) allocate = ::allocate;
  decltype(&::create) create = ::create;
  decltype(&::release) release = ::release;
} functions;
__attribute__((visibility("hidden"))) Table* table = &functions;

FORWARD(hsa_amd_memory_pool_allocate, table->allocate, (long pool, size_t size, unsigned flags, void** out), (pool, size, flags, out))
FORWARD(hsa_amd_memory_pool_free, table->release, (void* address), (address))
FORWARD(hsa_amd_vmem_handle_create, table->create, (long pool, size_t size, int type, long flags, void** out), (pool, size, type, flags, out))
FORWARD(hsa_amd_vmem_handle_release, table->release, (void* handle), (handle))
