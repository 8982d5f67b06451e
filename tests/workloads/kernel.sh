# Has stalls.py on the Python $2 wait in each way, under the daemon $1 with the ftrace tracer $3.
# It changes the whole machine, so it is only for a virtual one.

mkdir /cgroup
mount -t cgroup2 none /cgroup
echo +memory +cpu >/cgroup/cgroup.subtree_control
mkdir /cgroup/job
if [ -b /dev/nvme0n1 ]; then mkswap /dev/nvme0n1 && swapon /dev/nvme0n1; fi

mkfifo fifo
touch kernel-answers
"$2" stalls.py <orders >kernel-answers &
job=$!
exec 3>orders
echo $job >/cgroup/job/cgroup.procs
until [ -s kernel-answers ]; do sleep 0.1; done
"$1" --pid $job --output kernel-out --budget off --ring-size 64MiB --enable io-calls,counters,ftrace \
  --set func=vfs_read,rw_verify_area --set function_tracer="$3" 2>kernel-out.log 3>&- &
daemon=$!
until grep -qs '^tracing ' kernel-out.log; do
  kill -0 $daemon
  sleep 0.1
done

# An event waits only so long for its stack, and here the first names take longer than that.
symboliser_ticks() {
  for child in $(cat /proc/$daemon/task/*/children); do cut -d' ' -f14,15 /proc/$child/stat; done
}
await_names() {
  ticks=none
  until [ "$ticks" = "$(symboliser_ticks)" ]; do
    ticks=$(symboliser_ticks)
    sleep 2
  done
}
await_names

lines=1
ask() {
  echo "$1" >&3
  lines=$((lines + 1))
  until [ "$(wc -l <kernel-answers)" -eq $lines ]; do sleep 0.1; done
}
ask "helper.native_id, gil(), python_lock()"
await_names
ask "gil(), python_lock(), read_fifo('fifo')"
ask "open('/proc/sys/vm/compact_memory', 'wb', 0).write(b'1')"
if [ -b /dev/nvme0n1 ]; then ask "swap_in('/cgroup/job')"; fi
echo 20000 100000 >/cgroup/job/cpu.max
# Each turn is more than a period's quota. The kernel's own count says when it has bitten.
until [ "$(sed -n 's/^nr_throttled //p' /cgroup/job/cpu.stat)" -ge 3 ]; do ask "spin(0.1)"; done
# Names are read from the living job.
await_names
kill $daemon
wait $daemon
exec 3>&-
wait $job
