// Two processes on one CPU wake each other. Each line of input gives a number of round trips and
// how many to make a second, and is answered with the seconds that they took.

#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
  int there[2], back[2];
  char byte = 0;
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back)) return 1;
  if (fork() == 0) {
    close(there[1]);
    while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) {}
    return 0;
  }
  for (long count, rate; scanf("%ld %ld", &count, &rate) == 2; fflush(stdout)) {
    double began = now();
    for (long trip = 0; trip < count; trip++) {
      while (now() < began + (double)trip / rate) {}
      if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) return 1;
    }
    printf("%f\n", now() - began);
  }
}
