// The device that all the stand-in runtimes drive. It has addresses but no memory behind them.

#pragma once

#include <cstddef>

#define EXPORT extern "C" __attribute__((noipa))
// An export that only jumps on: `target` has its arguments, and returns for it.
#define FORWARD(name, target, parameters, arguments) \
  EXPORT int name parameters { return target arguments; }

// Keeps a call into the device from becoming a jump. A real driver returns from its own code.
inline int returned(volatile int status) { return status; }

namespace device {

constexpr int out_of_memory = 2, invalid = 1;

// The address that was freed last is the first to be given out again.
int allocate(void** address, size_t size);
int release(void* address);

// Work that has run, for a stand-in profiler. Its times are on CLOCK_REALTIME.
struct Activity {
  enum { kernel, copy, collective } sort;
  const char* name;
  unsigned long bytes, correlation, thread, launched, start, end;
};

constexpr const char *kernel_name = "_ZN7kernels8multiplyEPf", *collective_name = "ncclDevKernel_AllReduce";
constexpr int profiled_device = 3, profiled_stream = 7;

unsigned long now();
// Null for none.
void observe(void (*observer)(const Activity&));

// Each stream runs its work in order, on a thread of its own. Work without a name is not observed.
void launch(void* stream, void (*work)(void*) = nullptr, void* argument = nullptr, Activity = {});
int synchronize(void* stream);

// Ranks meet in a file that is named after `id`, in the current folder.
struct Communicator;
Communicator* connect(unsigned long id, int ranks, int rank);
// Sums the first float of each rank's buffer, if there is one.
void all_reduce(Communicator* communicator, void* buffer, void* stream);

}  // namespace device
