# In a virtual machine with systemd: installs the package, and takes its unit through its life.

state() { systemctl show --value --property="$1" systrace; }
wait_until() { until eval "$1" >/dev/null 2>&1; do sleep 0.2; done; }
# Its recorder prints that once the probes are in.
is_traced() { [ "$(journalctl --unit systrace | busybox grep -c 'tracing 1 process')" = "$1" ]; }

cd /job
dpkg --force-depends --install systrace.deb
systemd-analyze verify --man=no systrace.service
# ftrace is refused on a job that its owner can read.
echo 'no-user-access = true' >>/etc/systrace/config.toml
systemctl start systrace
[ "$(state ActiveState)" = active ]

mkfifo orders
RANK=4 busybox su nobody -s /bin/sh -c 'exec ./puppet' <orders >answers &
job=$!
exec 3>orders
wait_until "is_traced 1"
echo "train 5" >&3
systrace enable ftrace events=sched_process_fork
wait_until 'systrace report --json /var/lib/systrace | busybox grep "steps.: 4"'
systemctl reload systrace
wait_until 'journalctl --unit systrace | busybox grep reloaded'

busybox cp /usr/share/systrace/config.toml /etc/systrace
first=$(state MainPID)
kill -KILL "$first"
wait_until "is_traced 2"
[ "$(state NRestarts)" = 1 ]
[ "$(state MainPID)" != "$first" ]
wait_until '[ -n "$(state WatchdogTimestamp)" ]'
echo "train 8" >&3
wait_until '[ "$(wc -l <answers)" = 2 ]'
wait_until 'busybox su nobody -s /bin/sh -c "/usr/bin/systrace report" | busybox grep puppet'

systemctl stop systrace
[ "$(state Result) $(state ExecMainStatus)" = "success 0" ]
exec 3>&-
wait $job
[ "$(stat -c '%U %G %a' /var/lib/systrace)" = "root systrace 750" ]
dpkg --purge systrace
[ ! -e /usr/bin/systrace ]
