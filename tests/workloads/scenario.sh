# Traces the puppet in the current folder with the daemon $1. It runs under busybox too.

"$1" --check
unshare --pid --fork --mount-proc "$1" --check

mkfifo orders
RANK=4 ./puppet <orders >answers &
job=$!
exec 3>orders
echo "load ./libamdhip64.so" >&3
until [ -s answers ]; do sleep 0.1; done

"$1" --pid $job --output out 2>daemon.log 3>&- &
daemon=$!
until grep -qs '^tracing ' daemon.log; do
  kill -0 $daemon
  sleep 0.1
done

printf '%s\n' "train 6" throw "thread range on a thread" \
  "allocate 4096" "allocate 1099511627776" tail-call >&3
exec 3>&-
wait $job
wait $daemon
