# Traces the jobs in the current folder with the daemon $1, one on the Python $2. It runs under
# busybox too.

program=$1
"$program" --check
unshare --pid --fork --mount-proc "$program" --check

# Starts a daemon on $job, with the output folder $1 and further flags.
trace() {
  output=$1
  shift
  "$program" --pid $job --output "$output" --budget off "$@" 2>"$output.log" 3>&- &
  daemon=$!
  until grep -qs '^tracing ' "$output.log"; do
    kill -0 $daemon
    sleep 0.1
  done
}

mkfifo orders
touch answers
RANK=4 ./puppet <orders >answers &
job=$!
exec 3>orders
printf 'load ./%s\n' libnccl.so.2 libamdhip64.so >&3
until [ "$(wc -l <answers)" -eq 2 ]; do sleep 0.1; done
trace out
printf '%s\n' "train 6" throw "thread range on a thread" \
  "allocate 4096" "allocate 1099511627776" "reduce 77" tail-call >&3
exec 3>&-
wait $job
wait $daemon

touch python-answers
LD_PRELOAD="./libmspti.so ./libsystrace_bridge.so" \
  "$2" scripted.py ./libchain.so <orders >python-answers &
job=$!
exec 3>orders
echo 'load("./libascendcl.so")' >&3
until [ "$(wc -l <python-answers)" -eq 2 ]; do sleep 0.1; done
trace python-out --py-func __main__@spin
printf '%s\n' "spin(0.5), run_kernels(300)" \
  "allocate_on_ascend(1000, 4096, 3 << 20)" "nested()" >&3
until [ "$(wc -l <python-answers)" -eq 5 ]; do sleep 0.1; done
# Python's names are read from the living job, so the recording ends first.
sleep 2
kill $daemon
wait $daemon
echo >&3
exec 3>&-
wait $job
