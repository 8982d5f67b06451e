// A test steers the stand-ins for telemetry through files in the folder STAND_IN_STATE.

#pragma once

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>

inline std::string state_file(const std::string& name) { return std::string(getenv("STAND_IN_STATE")) + "/" + name; }

// 0 if there is no such file.
inline long state(const std::string& name) {
  long value = 0;
  return std::ifstream(state_file(name)) >> value, value;
}

// It holds only once.
inline long take_state(const std::string& name) {
  long value = state(name);
  return value && unlink(state_file(name).c_str()) == 0 ? value : 0;
}

inline void misbehave() {
  if (take_state("crash")) abort();
  if (take_state("hang")) pause();
}
