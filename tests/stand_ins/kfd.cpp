// Stands in for /dev/kfd when it is preloaded: its one ioctl gives a file of the test's as the stream.

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
// It needs the two above.
#include <linux/kfd_ioctl.h>

#include <cstdarg>

#include "script.h"

extern "C" int ioctl(int descriptor, unsigned long request, ...) noexcept {
  va_list rest;
  va_start(rest, request);
  auto arguments = va_arg(rest, kfd_ioctl_smi_events_args*);
  va_end(rest);
  if (request != AMDKFD_IOC_SMI_EVENTS) return syscall(SYS_ioctl, descriptor, request, arguments);
  // The mask is written at its start, and what the test appends is then read.
  int stream = open(state_file("events" + std::to_string(arguments->gpuid)).c_str(), O_RDWR | O_CREAT, 0600);
  return arguments->anon_fd = stream, 0;
}
