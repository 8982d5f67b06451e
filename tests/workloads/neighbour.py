"""Takes a share of the first CPU for as long as a file exists. The arguments are those two."""

import os
import sys
import time

PERIOD_S = 0.02
share, flag = float(sys.argv[1]), sys.argv[2]
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
while True:
    until = time.thread_time() + PERIOD_S * share * os.path.exists(flag)
    while time.thread_time() < until:
        pass
    time.sleep(PERIOD_S * (1 - share))
