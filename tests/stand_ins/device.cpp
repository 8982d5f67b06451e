#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace device {
namespace {

constexpr size_t largest = 1ul << 34, granule = 512;

struct Stream {
  std::deque<std::pair<void (*)(void*), void*>> work;
};

// Never destroyed, since the streams' threads outlive main.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<void*, size_t> live;
  std::map<size_t, std::vector<void*>> unused;
  char* next = reinterpret_cast<char*>(0x120000000000);
  std::map<void*, Stream> streams;
}& state = *new State;

void run(Stream& stream) {
  for (std::unique_lock lock(state.mutex);;) {
    state.changed.wait(lock, [&] { return !stream.work.empty(); });
    auto [work, argument] = stream.work.front();
    lock.unlock();
    if (work) work(argument);
    lock.lock();
    stream.work.pop_front();
    state.changed.notify_all();
  }
}

}  // namespace

int allocate(void** address, size_t size) {
  if (size > largest) return out_of_memory;
  size = (size / granule + 1) * granule;
  std::lock_guard lock(state.mutex);
  auto& unused = state.unused[size];
  if (unused.empty()) unused.push_back(state.next), state.next += size;
  state.live[*address = unused.back()] = size;
  unused.pop_back();
  return 0;
}

int release(void* address) {
  std::lock_guard lock(state.mutex);
  auto block = state.live.extract(address);
  if (block) state.unused[block.mapped()].push_back(address);
  return block || !address ? 0 : invalid;
}

void launch(void* handle, void (*work)(void*), void* argument) {
  std::lock_guard lock(state.mutex);
  auto [stream, is_new] = state.streams.try_emplace(handle);
  if (is_new) std::thread(run, std::ref(stream->second)).detach();
  stream->second.work.emplace_back(work, argument);
  state.changed.notify_all();
}

int synchronize(void* handle) {
  std::unique_lock lock(state.mutex);
  auto stream = state.streams.find(handle);
  state.changed.wait(lock, [&] { return stream == state.streams.end() || stream->second.work.empty(); });
  return 0;
}

struct Communicator {
  struct Meeting {
    std::atomic<long> arrivals;
    float values[16];
  }* meeting;
  int ranks, rank;
  long rounds = 0;

  void meet() {
    for (meeting->arrivals++, rounds++; meeting->arrivals < rounds * ranks;) usleep(100);
  }
};

Communicator* connect(unsigned long id, int ranks, int rank) {
  using Meeting = Communicator::Meeting;
  int file = open(("meeting-" + std::to_string(id)).c_str(), O_CREAT | O_RDWR, 0600);
  if (ftruncate(file, sizeof(Meeting)) != 0) return nullptr;
  void* shared = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return new Communicator{static_cast<Meeting*>(shared), ranks, rank};
}

void all_reduce(Communicator* communicator, void* buffer, void* stream) {
  using Order = std::pair<Communicator*, float*>;
  auto work = [](void* order) {
    auto [communicator, value] = *static_cast<Order*>(order);
    delete static_cast<Order*>(order);
    float sum = 0, *values = communicator->meeting->values;
    values[communicator->rank] = value ? *value : 0;
    communicator->meet();
    for (int rank = 0; rank < communicator->ranks; rank++) sum += values[rank];
    communicator->meet();
    if (value) *value = sum;
  };
  launch(stream, work, new Order{communicator, static_cast<float*>(buffer)});
}

}  // namespace device

// Keeps `stream` busy until a byte comes on standard input.
EXPORT void hold_stream(void* stream) {
  device::launch(stream, [](void*) { char byte; [[maybe_unused]] auto count = read(0, &byte, 1); });
}

// Keeps `stream` busy for so many microseconds, as a kernel would.
EXPORT void occupy_stream(void* stream, long time) {
  device::launch(stream, [](void* time) { usleep(reinterpret_cast<long>(time)); }, reinterpret_cast<void*>(time));
}
