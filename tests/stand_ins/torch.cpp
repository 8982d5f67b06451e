// A stand-in for libtorch_cpu.so, for tests that cannot afford the real one. It has the real
// names and calling conventions of the few functions that systrace probes, and nothing else.

#include "torch.h"

#include <memory>
#include <stdexcept>
#include <utility>

namespace torch::autograd {

void Engine::execute(bool fail) {
  if (fail) throw std::runtime_error("backward failed");
  if (wait) wait();
  // This path ends in a tail call, as one of the real Reducer::finalize_backward does.
  if (scratch) std::unique_ptr<std::string>(std::exchange(scratch, nullptr)).reset();
}

void Engine::thread_init(void (*serve)()) { serve(), delete scratch; }

namespace profiler {

Handle::~Handle() { delete record; }

Handle record_function_enter_new(const std::string& name) { return Handle{new std::string(name)}; }

void record_function_exit_new(const Handle& handle) { handle.record->clear(); }

}  // namespace profiler
}  // namespace torch::autograd
