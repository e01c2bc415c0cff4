# shellcheck shell=bash
# What tests/slurm-lab runs in its namespaces. Slurm's files lie over /usr there, and nowhere else.
trap 'echo "failed at line $LINENO"; tail -n 15 /run/lab/*.log' ERR
set -E
# Installing the packages would have made these names.
for daemon in slurmctld slurmd slurmstepd; do ln -sf $daemon-wlm "$DPUCOLL_CACHE/slurm/usr/sbin/$daemon"; done
mount -t overlay -o "lowerdir=$DPUCOLL_CACHE/slurm/usr:/usr" overlay /usr
mkdir -p /run/lab
mount -t tmpfs -o mode=755 tmpfs /run/lab
host-lib/c/install /run/lab
install -t /run/lab/bin target/release/{dpucoll-agent,test-rank}
mpicc.openmpi -O2 -Wall -Werror tests/programs/mpi_sum.c -o /run/lab/bin/sum-pmix
if [[ -e $DPUCOLL_CACHE/mpich5 ]]; then
  mkdir /run/lab/mpich
  mount --bind "$DPUCOLL_CACHE/mpich5" /run/lab/mpich
  gcc -O2 -Wall -Werror tests/programs/mpi_sum.c -I/run/lab/mpich/include -L/run/lab/mpich/lib -lmpi \
    -Wl,-rpath,/run/lab/mpich/lib -o /run/lab/bin/sum-pmi2
else
  echo "SKIPPED MPI over pmi2: it needs micromamba, to install MPICH 5" >&2
fi
cd /run/lab || exit
export PATH=/run/lab/bin:/usr/sbin:/usr/bin:/sbin:/bin SLURM_CONF=/run/lab/slurm.conf HOME=/tmp TMPDIR=/tmp
export UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 OMPI_MCA_btl=self,tcp OMPI_MCA_pml=ob1 MPIR_CVAR_NOLOCAL=1
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /dev/shm

cat >slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=$(hostname -s)(198.18.0.254)
AuthInfo=socket=/run/lab/munge.sock
ProctrackType=proctrack/linuxproc
SlurmctldPidFile=/run/lab/slurmctld.pid
SlurmdPidFile=/run/lab/%n.pid
SlurmdSpoolDir=/run/lab/spool-%n
TmpFS=/run/lab/tmp-%n
StateSaveLocation=/run/lab/state
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
SelectType=select/cons_tres
MailProg=/bin/true
NodeName=node[1-2] NodeAddr=198.18.0.[1-2] CPUs=4
PartitionName=lab Nodes=ALL Default=YES
CONF
# Version 1 makes no cgroup unless a plugin asks for one.
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mkdir spool-node{1,2}
mkdir -m 1777 tmp-node{1,2}
echo "198.18.0.254 $(hostname -s)" >>/etc/hosts
mungekey --keyfile munge.key
munged --force --key-file munge.key --socket /run/lab/munge.sock --pid-file munge.pid --log-file munge.log --seed-file seed
slurmctld -D >slurmctld.log 2>&1 &
for k in 1 2; do "$NETLAB_SSH" "198.18.0.$k" "slurmd -D -L /run/lab/steps$k.log" >"slurmd$k.log" 2>&1 & done

eventually() {
  local deadline=$((SECONDS + 60))
  while ((SECONDS < deadline)); do
    "$@" && return
    sleep 0.1
  done
  false
}
is_up() { [[ $(sinfo -h -t idle -o %D 2>/dev/null) == 2 ]]; }
# Users run their jobs from a node.
as_user() { timeout 120 "$NETLAB_SSH" 198.18.0.1 "setpriv --reuid ${USER_ID:-65534} --regid 65534 --clear-groups $*"; }
# says WORDS COMMAND...
says() {
  local printed
  printed=$(as_user "${@:2}" 2>&1) || { echo "$printed"; false; }
  grep -q "$1" <<<"$printed" || { echo "$printed"; false; }
}
has_left_nothing() {
  [[ -z $(squeue -h) && -z $(find /dev/shm -name '*dpucoll*') ]] && ! pgrep -u 65534 -r RSD >/dev/null &&
    ! "$NETLAB_SSH" 198.18.0.2 'cat /proc/net/unix' | grep -q @dpucoll
}
runs_twice() { [[ $(grep -c running cancelled.log) == 2 ]]; }
eventually is_up

try_everything() {
  local mpi
  for mpi in pmi2 pmix; do
    says '4 ranks on 2 nodes' srun -N2 -n4 --mpi=$mpi dpucoll perf allreduce --sizes 8,1M --iterations 3
    [[ ! -e bin/sum-$mpi ]] ||
      says 'offloaded 2' env DPUCOLL_MPI_OFFLOAD=always DPUCOLL_MPI_REPORT=1 srun -N2 -n2 --mpi=$mpi dpucoll run --mpi -- sum-$mpi
  done
  says '2 ranks on 1 nodes' srun -N1 -n2 --mpi=none dpucoll perf allreduce --sizes 8 --iterations 3
  : >cancelled.log
  as_user srun -J long -N2 -n2 --mpi=pmi2 dpucoll run -- test-rank repeat 100000 >cancelled.log 2>&1 &
  eventually runs_twice
  "$@"
  scancel -n long
  eventually has_left_nothing
}

echo "== with each job's own agents"
try_everything true

echo "== with system agents"
for k in 1 2; do
  mkdir "agent$k"
  "$NETLAB_SSH" "198.18.0.$k" "DPUCOLL_FABRIC__LISTEN=0.0.0.0:7460 DPUCOLL_FABRIC__SECRET=a-secret-for-the-lab-alone \
    DPUCOLL_HOST__LISTEN=/run/lab/agent$k/sock dpucoll-agent" >"agent$k.log" 2>&1 &
  eventually grep -q ready "agent$k.log"
done
# The nodes share their files, so each task is told its own node's socket.
# shellcheck disable=SC2016
printf '#!/bin/sh\necho "export DPUCOLL_AGENT=/run/lab/agent${SLURMD_NODENAME#node}/sock"\n' | install /dev/stdin bin/prolog
export SLURM_TASK_PROLOG=/run/lab/bin/prolog
is_in_top() { says 'nobody.*"long (Slurm [0-9]*)"' dpucoll top --agent /run/lab/agent2/sock; }
try_everything is_in_top
grep -q 'job ended.*long (Slurm' agent1.log
says '2 ranks on 2 nodes' env DPUCOLL_RENDEZVOUS=198.18.0.1:7460 srun -N2 -n2 --mpi=none dpucoll perf barrier

echo "== another user who knows a job's id cannot join it"
as_rank() {
  as_user env SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID="$1" SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 \
    DPUCOLL_AGENT=/run/lab/agent1/sock test-rank repeat 1
}
has_teams() { [[ $(dpucoll status --agent agent1/sock | grep -c "$2") == "$1" ]]; }
as_rank 0 >owner.log &
USER_ID=65533 as_rank 1 >guesser.log &
eventually has_teams 2 forming
as_rank 1 >>owner.log &
eventually has_teams 1 ready
has_teams 1 forming
echo "Every job under Slurm has passed."
