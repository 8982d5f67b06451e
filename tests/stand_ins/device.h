// The device that all the stand-in runtimes drive. It has addresses but no memory behind them.

#pragma once

#include <cstddef>

#define EXPORT extern "C" __attribute__((noipa))
// An export that only jumps on: `target` has its arguments, and returns for it.
#define FORWARD(name, target, parameters, arguments) \
  EXPORT int name parameters { return target arguments; }

namespace device {

constexpr int out_of_memory = 2, invalid = 1;

// The address that was freed last is the first to be given out again.
int allocate(void** address, size_t size);
int release(void* address);

// Each stream runs its work in order, on a thread of its own.
void launch(void* stream, void (*work)(void*) = nullptr, void* argument = nullptr);
int synchronize(void* stream);

// Ranks meet in a file that is named after `id`, in the current folder.
struct Communicator;
Communicator* connect(unsigned long id, int ranks, int rank);
// Sums the first float of each rank's buffer, if there is one.
void all_reduce(Communicator* communicator, void* buffer, void* stream);

}  // namespace device
