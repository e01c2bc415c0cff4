# shellcheck shell=bash
# What the test and benchmark scripts share. Sourcing it moves to the project's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export DPUCOLL_CACHE=${DPUCOLL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/dpucoll}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
mkdir -p "$DPUCOLL_CACHE"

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
  command -v micromamba >/dev/null && micromamba create -qy -p "$folder" --override-channels -c conda-forge "$@" >/dev/null &&
    touch "$folder/.ready"
}

need_verbs_tools() {
  need_packages gcc g++ make cmake jq python3 libclang-dev pkg-config libibverbs-dev libnl-3-dev libnl-route-3-dev
}

skipped() {
  echo "SKIPPED $1: it needs $2" >&2
}
