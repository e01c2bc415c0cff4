# shellcheck shell=bash
# What tests/service-lab runs in its guest.
export SYSTEMD_PAGER='' SYSTEMD_COLORS=0
trap 'echo "failed at line $LINENO"; journalctl -u dpucoll-agent -n 30' ERR
set -E

show() { systemctl show --value -p "$1" dpucoll-agent; }
job() {
  setpriv --reuid nobody --regid nogroup --clear-groups env "$@" \
    dpucoll perf allreduce -n 2 --sizes 8,1M --iterations 1 --memory heap --json | grep -c '"wrong":0' | grep -qx 2
  setpriv --reuid nobody --regid nogroup --clear-groups env "$@" dpucoll trace | grep -q allreduce
}
# within TRIES COMMAND...: waits for it to succeed, a second between tries.
within() {
  for _ in $(seq "$1"); do
    "${@:2}" && return
    sleep 1
  done
  false
}
is_running() { [[ $(show SubState) == running ]]; }
# has_replaced PID
has_replaced() { [[ $(show MainPID) != "$1" ]] && is_running; }
# returns_after SIGNAL
returns_after() {
  local before
  before=$(show MainPID)
  kill "-$1" "$before"
  within 120 has_replaced "$before"
}
# Once the old agents have gone, a last successor takes back the port's plain name.
has_settled() {
  journalctl -u dpucoll-agent | grep ' ready ' | tail -1 | grep -q "127.0.0.1:7460.* pid=$(show MainPID)" &&
    [[ $(cat /sys/fs/cgroup/system.slice/dpucoll-agent.service/cgroup.procs) == "$(show MainPID)" ]]
}

echo "== it installs, starts and serves an unprivileged user"
dpkg -i /opt/*.deb >/dev/null
[[ $(show SubState) == running && $(stat -c %U "/proc/$(show MainPID)") == dpucoll ]]
[[ $(stat -c %a:%G /etc/dpucoll/agent.toml) == 640:dpucoll && -s /usr/share/bash-completion/completions/dpucoll ]]
[[ $(stat -c %a:%G:%s /etc/dpucoll/fabric.secret) == 640:dpucoll:64 ]]
job
dpucoll run --mpi -- printenv LD_PRELOAD | grep -q libdpucoll_mpi.so
systemd-analyze security --threshold 25 dpucoll-agent | tail -1
systemd-analyze security --threshold 25 dpucoll-agent >/dev/null

echo "== it returns after kill -9, and after the watchdog finds it stopped"
mkdir /etc/systemd/system/dpucoll-agent.service.d
printf '[Service]\nWatchdogSec=5\nTimeoutAbortSec=1\n' >/etc/systemd/system/dpucoll-agent.service.d/test.conf
systemctl daemon-reload
returns_after KILL
job
sleep 6
[[ $(show NRestarts) == 1 ]]
returns_after STOP
journalctl -u dpucoll-agent | grep -q 'Watchdog timeout'

echo "== a reload, and then a package upgrade, end no job"
printf '[Service]\nWatchdogSec=30\n' >/etc/systemd/system/dpucoll-agent.service.d/test.conf
systemctl daemon-reload
systemctl restart dpucoll-agent
mkfifo /run/stop
exec 3<>/run/stop
dpucoll run -n 2 -- /opt/test-rank steady 1 20000 <&3 >/run/steady &
steady=$!
until grep -q running /run/steady; do sleep 1; done
first=$(show MainPID)
sed -i 's/^#level = .*/level = "info"/' /etc/dpucoll/agent.toml
for change in 'systemctl reload dpucoll-agent' 'dpkg -i --force-confdef /later.deb'; do
  before=$(show MainPID)
  $change >/dev/null 2>&1
  within 60 has_replaced "$before"
  job
done
grep -q '^level' /etc/dpucoll/agent.toml
kill -0 "$first"
echo stop >&3
wait "$steady"
tail -1 /run/steady
within 60 has_settled
[[ ! -e /proc/$first && $(show NRestarts) == 0 ]]
journalctl -u dpucoll-agent | grep -q 'job ended.*test-rank'
returns_after KILL

echo "== it keeps trying until its port and its address have come, and the sandbox allows RDMA"
sed -i 's|^#listen = "/run.*|listen = "198.18.0.1:7461"\nsecret = "a-secret-for-the-lab-alone"|' /etc/dpucoll/agent.toml
systemctl restart dpucoll-agent 2>/dev/null && false
until (($(show NRestarts) > 6)); do
  [[ $(show ActiveState) != failed ]]
  sleep 1
done
systemctl show --value -p Wants dpucoll-agent | grep -q modprobe@ib_uverbs
ip link add net0 type veth peer name net1
ip address add 198.18.0.1/24 dev net0
ip link set net0 up
ip link set net1 up
rdma link add rxe0 type rxe netdev net0
within 30 is_running
ulimit -l unlimited 2>/dev/null
job DPUCOLL_AGENT=198.18.0.1:7461 DPUCOLL_HOST__SECRET=a-secret-for-the-lab-alone

echo "== it stops cleanly, and is purged"
systemctl stop dpucoll-agent
[[ $(show Result) == success && $(show ExecMainStatus) == 0 && -d /run/dpucoll && ! -e /run/dpucoll/agent.sock ]]
dpkg --purge dpucoll dpucoll-agent >/dev/null
[[ ! -e /etc/dpucoll/agent.toml && ! -e /etc/dpucoll/fabric.secret ]]
