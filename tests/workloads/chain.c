// Native frames for Python to call through. It is built without frame pointers.

#include <execinfo.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void (*Callback)(void);

// Work after a call keeps it from being a tail call.
static volatile int calls;

static inline __attribute__((always_inline)) void inlined(Callback callback) {
  callback();  // the call back
  calls++;
}

static __attribute__((noinline)) void middle(Callback callback) {
  inlined(callback);
  calls++;
}

void call_back(Callback callback) {
  middle(callback);
  calls++;
}

void *return_addresses[512];
int depth;

static void trace_and_wait(int signal) {
  depth = backtrace(return_addresses, 512);
  char byte;
  calls += read(0, &byte, 1) + signal;
}

// Waits for a byte of input inside a signal handler, below a frame whose size is not fixed.
void wait_in_handler(int bytes) {
  volatile char variable[bytes];
  variable[0] = 0;
  signal(SIGUSR1, trace_and_wait);
  raise(SIGUSR1);
  calls += variable[0];
}

// Both sleeps and runs with the garbage in place.
void overwrite_for_a_while(char *place, const char *garbage, int bytes) {
  char saved[bytes];
  memcpy(saved, place, bytes);
  memcpy(place, garbage, bytes);
  usleep(10000);
  for (int spins = 0; spins < 3000000; spins++) calls++;
  memcpy(place, saved, bytes);
}

#ifdef __x86_64__
// As a JIT's code, this is in no file and has no unwind information.
void call_generated(Callback callback) {
  // push rbx; push rbp; push r12; xor ebp, ebp; call rdi; pop r12; pop rbp; pop rbx; ret
  static const char code[] = "\x53\x55\x41\x54\x31\xed\xff\xd7\x41\x5c\x5d\x5b\xc3";
  int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
  void *page = mmap(0, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ((void (*)(Callback))memcpy(page, code, sizeof code))(callback);
  calls++;
}
#endif
