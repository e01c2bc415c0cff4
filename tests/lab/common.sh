# shellcheck shell=bash
# What the test and benchmark scripts share. Sourcing it moves to the project's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export DPUCOLL_CACHE=${DPUCOLL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/dpucoll}
mkdir -p "$DPUCOLL_CACHE"
# Python compiles only the modules that are used, and keeps them.
unset PYTHONDONTWRITEBYTECODE

need_root() {
  [[ $EUID == 0 ]] || { echo "$0 installs packages and makes namespaces: run it as root" >&2; exit 1; }
}

refresh_package_lists() {
  [[ -n ${lists_are_fresh:-} ]] || apt-get update -qq
  lists_are_fresh=1
}

# need_packages NAME...
need_packages() {
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) == "$#" ]] && return
  need_root
  refresh_package_lists
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-remove --no-install-recommends "$@" >/dev/null
}

# need_conda FOLDER PACKAGE...: installs from conda-forge into the cache. Fails without micromamba.
need_conda() {
  local folder=$DPUCOLL_CACHE/$1
  shift
  [[ -e $folder/.ready ]] && return
  command -v micromamba >/dev/null && micromamba create -qy --no-pyc -p "$folder" --override-channels -c conda-forge "$@" >/dev/null &&
    touch "$folder/.ready"
}

need_verbs_tools() {
  need_packages gcc g++ make cmake jq python3 libclang-dev pkg-config libibverbs-dev libnl-3-dev libnl-route-3-dev
}

# in_spare_time COMMAND...: it gets a core only while the tests leave one idle.
in_spare_time() {
  chrt --idle 0 "$@"
}

skipped() {
  echo "SKIPPED $1: it needs $2" >&2
}

PYTHON=$DPUCOLL_CACHE/python/bin
TRAINER=(transformers==5.27.1 accelerate==1.16.0 torchft==0.2.0 opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0 tabulate)

# need_pip FOLDER PACKAGE...: installs from PyPI into a virtual environment in the cache.
need_pip() {
  local folder=$DPUCOLL_CACHE/$1
  shift
  [[ $(cat "$folder/.ready" 2>/dev/null) == "$*" ]] && return
  need_packages python3-venv
  /usr/bin/python3 -m venv "$folder"
  "$folder/bin/pip" install -q --no-compile "$@"
  echo "$*" >"$folder/.ready"
}

# need_unpacked FOLDER PACKAGE...: Debian's packages in the cache, whole, and with no service started.
need_unpacked() (
  [[ -e $DPUCOLL_CACHE/$1/.ready ]] && return
  refresh_package_lists
  mkdir -p "$DPUCOLL_CACHE/$1"
  cd "$DPUCOLL_CACHE/$1"
  apt-get -qq -o APT::Sandbox::User=root download "${@:2}"
  for deb in *.deb; do dpkg-deb -x "$deb" .; done
  rm ./*.deb
  touch .ready
)

# The MPIs and programs that the tests and the benchmark run beside, and under, dpucoll.
need_peers() {
  need_packages gcc g++ gfortran iproute2 openmpi-bin libopenmpi-dev mpich libmpich-dev hpcc \
    python3-{mpi4py,numpy,petsc4py-real} pocl-opencl-icd libclblast-dev
  need_unpacked hpcc hpcc
  need_pip python pytest==9.2.0 ruff==0.17.8 mypy==2.5.0 mpi4py==4.1.2 maturin numpy matplotlib setuptools wheel \
    grafana-foundation-sdk==1769699379!11.6.0
  need_conda openmpi5 openmpi=5 || skipped "Open MPI 5 and UCC" micromamba
  need_conda mpich5 mpich=5 || skipped "MPICH 5" micromamba
  need_conda mvapich mvapich=4.1 || skipped MVAPICH micromamba
  if [[ $(uname -m) == x86_64 ]]; then need_pip intel impi-{rt,devel}==2021.18.1; else skipped "Intel MPI" x86; fi
  need_conda torch pytorch-cpu=2.13 numpy pip || skipped "conda-forge's torch" micromamba
  need_in_torch torch "${TRAINER[@]}"
}

# need_in_torch FOLDER PACKAGE...: adds packages from PyPI to an environment that has torch.
need_in_torch() {
  local folder=$DPUCOLL_CACHE/$1
  shift
  [[ -e $folder/bin/python && $(cat "$folder/.added" 2>/dev/null) != "$*" ]] || return 0
  "$folder/bin/python" -m pip install -q --no-compile --root-user-action ignore "$@"
  echo "$*" >"$folder/.added"
}

# The applications that only the benchmark runs.
need_applications() {
  need_packages quantum-espresso{,-data} abinit{,-data} scalapack-mpi-test openfoam cp2k gpaw python3-mpi4py-fft libfftw3-{,mpi-}dev
  need_conda heat pytorch-cpu=2.13 torchvision scipy pillow pip || skipped Heat micromamba
  need_in_torch heat --no-deps heat==1.8.0 mpi4py==4.1.2
}

# Builds everything, and installs the wheel in each Python environment.
build_all() {
  local python
  need_verbs_tools
  rm -rf target/wheel
  PATH=$PYTHON:$PATH pip wheel -q --no-deps --no-build-isolation --config-settings build-args="--features verbs" -w target/wheel host-lib/python/
  for python in "$DPUCOLL_CACHE"/{python,torch,torch-pypi}/bin/python; do
    [[ ! -e $python ]] || "$python" -m pip install -q --root-user-action ignore --no-deps --force-reinstall target/wheel/*.whl
  done
}
