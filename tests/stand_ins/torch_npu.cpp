// A stand-in for libtorch_npu.so: operators go through a queue to a thread that launches them.

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "device.h"

extern "C" {
int CommonOpExecutorRun(void*, size_t, long, void*);
int HcclAllReduce(void*, void*, size_t, int, int, void*, void*);
}

static struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<int()>> tasks;
  long allowed = 0;
}& queue = *new Queue;

static void consume() {
  pthread_setname_np(pthread_self(), "acl_thread");
  for (std::unique_lock lock(queue.mutex);; queue.changed.notify_all()) {
    queue.changed.wait(lock, [] { return queue.allowed > 0 && !queue.tasks.empty(); });
    queue.tasks.front()();
    queue.tasks.pop_front(), queue.allowed--;
  }
}

namespace at_npu::native::OpCommand {
__attribute__((noipa)) void RunOpApi(const std::string&, std::function<int()> task, bool) {
  static int started = (std::thread(consume).detach(), 1);
  std::lock_guard lock(queue.mutex);
  queue.tasks.insert(queue.tasks.end(), started, std::move(task));
}
}  // namespace at_npu::native::OpCommand

using at_npu::native::OpCommand::RunOpApi;

EXPORT void run_operator(const char* name, long kernels) {
  RunOpApi(name, [=] { return CommonOpExecutorRun(nullptr, 0, kernels, nullptr); }, false);
}

EXPORT void run_all_reduce(void* comm) {
  RunOpApi("HcclAllreduce", [=] { return HcclAllReduce(nullptr, nullptr, 8, 4, 0, comm, nullptr); }, false);
}

// The thread runs only what this allows, so that a test can have it lag.
EXPORT void let_run(long tasks) {
  std::unique_lock lock(queue.mutex);
  queue.allowed = tasks;
  queue.changed.notify_all();
  queue.changed.wait(lock, [] { return queue.allowed == 0; });
}
