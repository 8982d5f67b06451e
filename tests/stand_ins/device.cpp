#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

namespace device {
namespace {

constexpr size_t largest = 1ul << 34, granule = 512;

struct Stream {
  std::deque<std::tuple<void (*)(void*), void*, Activity>> work;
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

std::atomic<void (*)(const Activity&)> observer;
std::atomic<unsigned long> queue_depth{1024}, correlations, observed_count, observed_ns;

void report(const Activity& activity) {
  if (auto tell = observer.load(); tell && activity.name) {
    observed_count++, observed_ns += activity.end - activity.start;
    tell(activity);
  }
}

Activity launching(Activity activity) {
  if (activity.name) activity.correlation = ++correlations, activity.thread = syscall(SYS_gettid), activity.launched = now();
  return activity;
}

void run(Stream& stream) {
  for (std::unique_lock lock(state.mutex);;) {
    state.changed.wait(lock, [&] { return !stream.work.empty(); });
    auto [work, argument, activity] = stream.work.front();
    lock.unlock();
    activity.start = now();
    if (work) work(argument);
    activity.end = now();
    report(activity);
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

unsigned long now() {
  timespec time;
  return clock_gettime(CLOCK_REALTIME, &time), time.tv_sec * 1000000000ul + time.tv_nsec;
}

void observe(void (*new_observer)(const Activity&)) { observer = new_observer; }

// Returns false if the stream already holds `depth` pieces of work.
static bool enqueue(void* handle, void (*work)(void*), void* argument, const Activity& activity, size_t depth) {
  std::lock_guard lock(state.mutex);
  auto [stream, is_new] = state.streams.try_emplace(handle);
  if (is_new) std::thread(run, std::ref(stream->second)).detach();
  if (stream->second.work.size() >= depth) return false;
  stream->second.work.emplace_back(work, argument, launching(activity));
  state.changed.notify_all();
  return true;
}

// As in the real runtimes, a launch spins while the queue is full.
void launch(void* handle, void (*work)(void*), void* argument, Activity activity) {
  while (!enqueue(handle, work, argument, activity, queue_depth)) {
    for (auto until = now() + 100000; now() < until;) std::this_thread::yield();
  }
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
  launch(stream, work, new Order{communicator, static_cast<float*>(buffer)}, {Activity::collective, collective_name, 4000});
}

}  // namespace device

// Keeps `stream` busy until a byte comes on standard input.
EXPORT void hold_stream(void* stream) {
  device::launch(stream, [](void*) { char byte; [[maybe_unused]] auto count = read(0, &byte, 1); });
}

// Keeps `stream` busy for so many microseconds, as a kernel would. No vendor's function is on the
// stack here, so it leaves the waiting to the next launch.
EXPORT void occupy_stream(void* stream, long time) {
  auto work = [](void* time) { usleep(reinterpret_cast<long>(time)); };
  device::enqueue(stream, work, reinterpret_cast<void*>(time), {device::Activity::kernel, device::kernel_name}, SIZE_MAX);
}

EXPORT void upload(void* stream, long bytes) {
  device::launch(stream, nullptr, nullptr, {device::Activity::copy, "copy", static_cast<unsigned long>(bytes)});
}

// So many kernels of a microsecond, at once.
EXPORT void flood(long count) {
  while (count--) {
    auto activity = device::launching({device::Activity::kernel, device::kernel_name});
    activity.start = activity.launched, activity.end = activity.start + 1000;
    device::report(activity);
  }
}

EXPORT void set_queue_depth(long depth) { device::queue_depth = depth; }
EXPORT long is_observed() { return device::observer != nullptr; }
EXPORT long observed_count() { return device::observed_count; }
EXPORT long observed_ns() { return device::observed_ns; }
