// A stand-in for libhccl.so. It gets its buffer from hal at the first call.

#include <cstdlib>

#include "device.h"

extern "C" int halMemAlloc(void**, size_t, unsigned long);

struct RootInfo {
  char address[72], identifier[4036];
};

struct Comm {
  device::Communicator* communicator;
  void* buffer;
};

__attribute__((noipa)) static int all_reduce(void* buffer, Comm* comm, void* stream) {
  if (!comm) return 2;
  const unsigned long on_device_for_hccl = 3ul << 56 | 1 << 10;
  if (!comm->buffer) halMemAlloc(&comm->buffer, 3 << 20, on_device_for_hccl);
  return device::all_reduce(comm->communicator, buffer, stream), 0;
}

FORWARD(HcclAllReduce, all_reduce, (void*, void* to, size_t, int, int, Comm* comm, void* stream), (to, comm, stream))

EXPORT int HcclCommInitRootInfo(int ranks, RootInfo* root, int rank, Comm** out) {
  *out = new Comm{device::connect(atol(root->identifier), ranks, rank)};
  return 0;
}
EXPORT int HcclCommDestroy(Comm* comm) { return delete comm, 0; }
EXPORT int HcclSend(void*, size_t, int, int, Comm*, void* stream) { return device::launch(stream), 0; }
EXPORT int HcclRecv(void*, size_t, int, int, Comm*, void* stream) { return device::launch(stream), 0; }
