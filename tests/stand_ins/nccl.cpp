// A stand-in for libnccl.so and librccl.so. Two of its exports jump through pointers. It gets its
// buffer from the runtime at the first call.

#include <dlfcn.h>

#include "device.h"

struct UniqueId {
  unsigned long magic, rest[15];
};

struct Comm {
  device::Communicator* communicator;
  unsigned long id;
  int ranks, rank, splits;
  void* buffer;
};

// As in RCCL, the export only jumps to a function of this name.
static int ncclAllReduce_impl(void* buffer, Comm* comm, void* stream) {
  if (!comm) return 4;
  if (!comm->buffer) {
    auto allocate = reinterpret_cast<int (*)(void**, size_t)>(dlsym(RTLD_DEFAULT, ALLOCATOR));
    allocate(&comm->buffer, 3 << 20);
  }
  return device::all_reduce(comm->communicator, buffer, stream), 0;
}

static int connect(Comm** out, int ranks, unsigned long id, int rank) {
  *out = new Comm{device::connect(id, ranks, rank), id, ranks, rank};
  return 0;
}

__attribute__((visibility("hidden"))) auto all_reduce_pointer = ncclAllReduce_impl;
__attribute__((visibility("hidden"))) auto connect_pointer = connect;

FORWARD(ncclAllReduce, all_reduce_pointer, (void*, void* to, size_t, int, int, Comm* comm, void* stream), (to, comm, stream))
FORWARD(ncclCommInitRank, connect_pointer, (Comm** out, int ranks, UniqueId id, int rank), (out, ranks, id.magic, rank))

EXPORT int ncclCommSplit(Comm* comm, int color, int, Comm** out, void*) {
  return connect(out, comm->ranks, comm->id + 100 * ++comm->splits + color, comm->rank);
}
EXPORT int ncclCommDestroy(Comm* comm) { return delete comm, 0; }
EXPORT int ncclSend(void*, size_t, int, int, Comm*, void* stream) { return device::launch(stream), 0; }
EXPORT int ncclRecv(void*, size_t, int, int, Comm*, void* stream) { return device::launch(stream), 0; }

// As in RCCL, it is made of sends and receives.
EXPORT int ncclAllToAll(void* from, void* to, size_t count, int type, Comm* comm, void* stream) {
  for (int peer = 0; peer < comm->ranks; peer++) {
    ncclSend(from, count, type, peer, comm, stream);
    ncclRecv(to, count, type, peer, comm, stream);
  }
  return 0;
}
