// How CUPTI and MSPTI hand records over: in buffers that their client lends them.

#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>

struct Buffers {
  std::recursive_mutex mutex;
  void (*request)(uint8_t**, size_t*, size_t*);
  std::function<void(uint8_t*, size_t, size_t)> complete;
  uint8_t* buffer;
  size_t size, used, most;

  // Each record follows its length, which a real one's kind would tell.
  template <class Record>
  void add(const Record& record) {
    std::lock_guard lock(mutex);
    size_t length = (sizeof record + 7) / 8 * 8;
    if (buffer && used + 8 + length > size) flush();
    if (!buffer) request(&buffer, &size, &most), used = 0;
    memcpy(buffer + used, &length, 8), memcpy(buffer + used + 8, &record, sizeof record);
    used += 8 + length;
  }

  void flush() {
    std::lock_guard lock(mutex);
    if (buffer) complete(buffer, size, used);
    buffer = nullptr;
  }

  template <class Record>
  static bool next(uint8_t* buffer, size_t valid, Record** record) {
    auto last = reinterpret_cast<uint8_t*>(*record);
    auto at = last ? last + reinterpret_cast<size_t*>(last)[-1] : buffer;
    return at < buffer + valid && (*record = reinterpret_cast<Record*>(at + 8));
  }
};
