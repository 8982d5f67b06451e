// Prints the nanoseconds that a system call takes, and a switch to another process on the same CPU.

#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 21 };

static int there[2], back[2];

static double now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 1e9 * time.tv_sec + time.tv_nsec;
}

static int compare(const void *one, const void *other) {
  return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static double median_ns(void (*action)(void), int count) {
  double times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    double began = now_ns();
    for (int left = count; left--;) action();
    times[batch] = (now_ns() - began) / count;
  }
  qsort(times, BATCHES, sizeof *times, compare);
  return times[BATCHES / 2];
}

static void call(void) { getppid(); }

static void round_trip(void) {
  char byte = 0;
  if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) exit(1);
}

int main(void) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back)) return 1;
  if (fork() == 0) {
    close(there[1]);
    for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;) {}
    return 0;
  }
  printf("%f ", median_ns(call, 200000));
  printf("%f\n", median_ns(round_trip, 2000) / 2);
}
