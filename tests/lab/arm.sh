# shellcheck shell=bash
# Building for Arm, and running the result without an Arm machine. Source common.sh first.

ARM=aarch64-unknown-linux-gnu
ARM_ROOT=$DPUCOLL_CACHE/arm-root
OLDEST_RUST=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

# Puts the oldest supported Rust, with its Arm library, first in the path. Fails without micromamba.
use_oldest_rust() {
  need_conda rust-arm "rust=$OLDEST_RUST" "rust-std-$ARM=$OLDEST_RUST" && PATH=$DPUCOLL_CACHE/rust-arm/bin:$PATH
}

# Debian's arm64 kernel and libraries: what the agent links against, and the Arm guest's root.
need_arm_root() {
  [[ -e $ARM_ROOT/.ready ]] && return
  need_packages mmdebstrap kmod
  rm -rf "$ARM_ROOT"
  # shellcheck source=/dev/null
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=linux-image-arm64,busybox-static,iproute2,libgcc-s1,libibverbs-dev,ibverbs-providers,libnl-3-dev,libnl-route-3-dev \
    "$(source /etc/os-release && echo "$VERSION_CODENAME")" "$ARM_ROOT"
  # The compiler brings its own C library.
  rm -f "$ARM_ROOT"/usr/lib/aarch64-linux-gnu/lib{c,m,pthread,dl,rt,util}.{so,a}
  # Outside the guest, an absolute link would point into this machine.
  find "$ARM_ROOT/usr/lib/aarch64-linux-gnu" -maxdepth 1 -type l -lname '/*' | while read -r link; do
    ln -sfr "$ARM_ROOT$(readlink "$link")" "$link"
  done
  depmod -b "$ARM_ROOT" "$(basename "$ARM_ROOT"/lib/modules/*)"
  mkdir -p "$ARM_ROOT"/{proc,sys,dev,run}
  touch "$ARM_ROOT/.ready"
}

need_arm_tools() {
  need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  need_arm_root
}

# arm_cargo COMMAND ARGUMENT...
arm_cargo() (
  need_arm_tools
  if [[ ! -d $(rustc --print target-libdir --target "$ARM") ]]; then
    use_oldest_rust || rustup target add "$ARM"
  fi
  local folder search=()
  for folder in "$ARM_ROOT"/{usr/lib,lib}/aarch64-linux-gnu; do
    search+=("-L$folder" "-Wl,-rpath-link,$folder")
  done
  export PKG_CONFIG_SYSROOT_DIR=$ARM_ROOT PKG_CONFIG_LIBDIR=$ARM_ROOT/usr/lib/aarch64-linux-gnu/pkgconfig
  export LDFLAGS=${search[*]} CARGO_TARGET_DIR=target/arm
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS=${search[*]/#/-Clink-arg=}
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc
  local quicker=()
  [[ -z ${DPUCOLL_TEST_QUICK_ARM:-} ]] || quicker=(--config tests/lab/quick-arm.toml)
  cargo "$1" "${quicker[@]}" --release --target "$ARM" --features verbs "${@:2}"
)
