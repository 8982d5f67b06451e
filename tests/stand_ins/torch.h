#pragma once

#include <string>

namespace torch::autograd {

struct Engine {
  std::string* scratch = nullptr;
  void (*wait)() = nullptr;
  void execute(bool fail);
  void thread_init(void (*serve)());
};

namespace profiler {

// Its destructor has it returned through a pointer, as PyTorch's intrusive_ptr is.
struct Handle {
  std::string* record;
  ~Handle();
};

Handle record_function_enter_new(const std::string& name);
void record_function_exit_new(const Handle& handle);

}  // namespace profiler
}  // namespace torch::autograd
