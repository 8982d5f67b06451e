// Does what each line of its input says, on the stand-in libraries, and answers with a line.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "../stand_ins/torch.h"

using namespace torch::autograd;

static void* hip;

static long now() { return std::chrono::system_clock::now().time_since_epoch().count(); }

template <typename Body>
static void range(const std::string& name, Body body) {
  auto handle = profiler::record_function_enter_new(name);
  body();
  profiler::record_function_exit_new(handle);
}

static void nap() { usleep(1000); }

// Answers with the times just before and after each step's end.
static void train(long steps) {
  while (steps--) {
    range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", nap);
    Engine().execute(false);
    range("Optimizer.step#SGD.step", [] { std::cout << now() << ' '; });
    std::cout << now() << ' ';
  }
}

__attribute__((noinline)) void grow_pool(size_t size) {
  void* address = nullptr;
  auto allocate = reinterpret_cast<int (*)(void**, size_t)>(dlsym(hip, "hipMalloc"));
  int status = allocate(&address, size);  // The call that tests look for.
  if (status == 0) reinterpret_cast<int (*)(void*)>(dlsym(hip, "hipFree"))(address);
  std::cout << status << ' ' << reinterpret_cast<size_t>(address);
}

// Both exports only jump on, and the first all-reduce allocates inside the probed call.
__attribute__((noinline)) void reduce_twice(unsigned long number) {
  struct Id { unsigned long words[16]; };
  void *nccl = dlopen("libnccl.so.2", RTLD_NOW), *comm;
  reinterpret_cast<int (*)(void**, int, Id, int)>(dlsym(nccl, "ncclCommInitRank"))(&comm, 1, {{number}}, 0);
  auto all_reduce = reinterpret_cast<int (*)(void*, void*, size_t, int, int, void*, long)>(dlsym(nccl, "ncclAllReduce"));
  for (size_t count : {10, 20}) std::cout << all_reduce(nullptr, nullptr, count, 7, 0, comm, 0x57);
}

static void obey(const std::string& line) {
  std::istringstream words(line);
  std::string verb, rest;
  std::getline(words >> verb >> std::ws, rest);
  if (verb == "train") {
    train(std::stol(rest));
  } else if (verb == "range") {
    range(rest, nap);
  } else if (verb == "ranges") {
    for (long left = std::stol(rest); left--;) range("counted", [] {});
  } else if (verb == "hang") {
    range(rest, [] { std::cout << std::endl, pause(); });
  } else if (verb == "throw") {
    try {
      Engine().execute(true);
    } catch (const std::runtime_error& error) {
      std::cout << error.what();
    }
  } else if (verb == "tail-call") {
    Engine{new std::string(64, ' ')}.execute(false);
  } else if (verb == "load") {
    hip = dlopen(rest.c_str(), RTLD_NOW | RTLD_GLOBAL);
    std::cout << (hip ? "" : dlerror());
  } else if (verb == "allocate") {
    grow_pool(std::stoul(rest));
  } else if (verb == "reduce") {
    reduce_twice(std::stoul(rest));
  } else if (verb == "thread") {
    std::thread([&] { obey(rest), std::cout << gettid(); }).join();
  } else if (verb == "fork") {
    // The child takes over the input until it is told to exit.
    if (fork() == 0) std::cout << getpid();
    else wait(nullptr);
  } else if (verb == "exec") {
    std::cout << std::endl;
    execl("/proc/self/exe", "puppet", nullptr);
  } else if (verb == "exit") {
    exit(std::stoi(rest));
  }
}

int main() {
  for (std::string line; std::getline(std::cin, line); std::cout << std::endl) obey(line);
}
