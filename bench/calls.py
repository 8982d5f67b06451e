"""Calls a function when a line comes, and prints the times of its first and last statements."""

import json
import time


def work() -> tuple[int, int]:
    first = time.time_ns()
    # Calls this far apart each get a whole stack, which is the slow case.
    time.sleep(0.011)
    return first, time.time_ns()


print(flush=True)
input()
print(json.dumps([work() for _ in range(300)]))
