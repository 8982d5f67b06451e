// A stand-in for libascend_hal.so. Each export jumps straight to a function of its own.

#include "device.h"

constexpr unsigned long huge_pages = 1 << 17;

// It has no huge pages, so that callers try again without.
__attribute__((noipa)) static int allocate(void** out, size_t size, unsigned long flag) {
  return flag & huge_pages || device::allocate(out, size) ? 6 : 0;
}

__attribute__((noipa)) static int release(void* address) { return device::release(address) ? 3 : 0; }

FORWARD(halMemAlloc, allocate, (void** out, size_t size, unsigned long flag), (out, size, flag))
FORWARD(halMemFree, release, (void* address), (address))
FORWARD(halMemCreate, allocate, (void** out, size_t size, void*, long), (out, size, 0))
FORWARD(halMemRelease, release, (void* handle), (handle))
