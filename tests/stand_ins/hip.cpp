// A stand-in for libamdhip64.so. Without a device, the real one can only fail.

#include <cstdlib>

extern "C" int hipMalloc(void** address, size_t size) {
  const int out_of_memory = 2;
  if (size > (1ul << 30)) return out_of_memory;
  *address = malloc(size);
  return 0;
}

extern "C" int hipFree(void* address) {
  free(address);
  return 0;
}
