# shellcheck shell=bash
# QEMU guests with Soft-RoCE. They need no KVM, and have no link to the outside.
# Source common.sh and arm.sh first.

EMULATORS=$DPUCOLL_CACHE/emulators
GUEST_MODULES=(virtio_pci virtio_net 9pnet_virtio 9p veth sch_netem crc32_generic rdma_rxe virtio_blk crc32c_generic ext4)

# QEMU and the x86 kernel are unpacked, not installed: that leaves the machine's boot files alone, and
# cannot clash with another version of QEMU.
need_emulators() {
  need_packages cpio kmod iproute2 ibverbs-providers
  [[ -e $EMULATORS/.ready ]] && return
  local kernel libraries deb
  refresh_package_lists
  rm -rf "$EMULATORS"
  mkdir -p "$EMULATORS/debs"
  kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  (cd "$EMULATORS/debs" && apt-get -qq -o APT::Sandbox::User=root download "$kernel" busybox-static \
    qemu-system-{x86,arm,common,data} qemu-user seabios)
  libraries=$(for deb in "$EMULATORS"/debs/qemu-*; do dpkg-deb -f "$deb" Depends; done |
    tr , '\n' | grep -E '^ *(lib|zlib)' | paste -sd,)
  DEBIAN_FRONTEND=noninteractive apt-get satisfy -y -qq --no-remove --no-install-recommends "$libraries" >/dev/null
  for deb in "$EMULATORS"/debs/*.deb; do dpkg-deb -x "$deb" "$EMULATORS"; done
  rm -r "$EMULATORS/debs"
  depmod -b "$EMULATORS" "$(basename "$EMULATORS"/lib/modules/*)"
  touch "$EMULATORS/.ready"
}

# make_initrd KERNEL_ROOT FOLDER <JOB: its init mounts the shared root, and runs the job there.
# With a disk it starts the systemd on that instead, and leaves the job in /job.
make_initrd() {
  local root=$1 tree=$2/initrd file name
  mkdir -p "$tree"/{modules,root}
  cat >"$tree/job"
  cp "$root/bin/busybox" "$tree"
  modprobe -d "$root" -S "$(basename "$root"/lib/modules/*)" --show-depends -a "${GUEST_MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%s %02d.ko\n", $2, n++ }' |
    while read -r file name; do cp "$file" "$tree/modules/$name"; done
  cat >"$tree/init" <<'INIT'
#!/busybox sh
for module in /modules/*; do /busybox insmod "$module" 2>&-; done
/busybox mkdir -p /dev
/busybox mount -t devtmpfs dev /dev
if [ -e /dev/vda ]; then
  /busybox mount -t ext4 /dev/vda /root
  /busybox cp /job /root/job
  exec /busybox switch_root /root /lib/systemd/systemd --show-status=false
fi
/busybox mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose root /root
/busybox mount -t proc proc /root/proc
/busybox mount -t sysfs sysfs /root/sys
/busybox mount -t devtmpfs dev /root/dev
/busybox mount -t tmpfs tmpfs /root/run
/busybox cp /job /busybox /root/run
ulimit -l unlimited
exec /busybox switch_root /root /run/busybox sh -c '/run/busybox sh -e /run/job; echo "guest status $?"; /run/busybox reboot -f'
INIT
  chmod +x "$tree/init"
  (cd "$tree" && find . | cpio --quiet -o -H newc) >"$2/initrd.cpio"
}

# boot x86|arm FOLDER QEMU_OPTION... <JOB: becomes a guest that prints the job's output and status.
# The x86 guest sees this machine's files, read-only; the Arm guest sees only its own.
boot() {
  local folder=$2 kernel_root=$EMULATORS shared=/ console=ttyS0
  # QEMU is slow at five levels of page tables and at string copies, and translates code anew for each random address.
  local machine=(x86_64 -cpu "max,la57=off,erms=off,fsrm=off" -smp 2) quicker="mitigations=off norandmaps init_on_alloc=0"
  if [[ $1 == arm ]]; then
    kernel_root=$ARM_ROOT shared=$ARM_ROOT console=ttyAMA0 machine=(aarch64 -M virt -cpu cortex-a72 -smp 1)
  fi
  make_initrd "$kernel_root" "$folder"
  QEMU_MODULE_DIR=$EMULATORS/usr/lib/x86_64-linux-gnu/qemu exec timeout --foreground 1800 \
    "$EMULATORS/usr/bin/qemu-system-${machine[0]}" "${machine[@]:1}" -m 2G -accel tcg \
    -L "$EMULATORS/usr/share/qemu" -L "$EMULATORS/usr/share/seabios" -nodefaults -display none -no-reboot \
    -kernel "$kernel_root"/boot/vmlinuz-* -initrd "$folder/initrd.cpio" -serial stdio \
    -append "console=$console loglevel=1 panic=-1 $quicker" \
    -virtfs "local,path=$shared,mount_tag=root,security_model=none,readonly=on,multidevs=remap" \
    "${@:3}" </dev/null
}

# run_in_x86_guest FOLDER QEMU_OPTION... <JOB: succeeds if the job does.
run_in_x86_guest() {
  mkdir -p "$1"
  (boot x86 "$@") | stdbuf -oL tr -d '\r' | tee "$1/output"
  grep -qx 'guest status 0' "$1/output"
}
