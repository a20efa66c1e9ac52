#!/usr/bin/env bash
# Usage: check_x86.sh KERNEL_TESTS WORK
# Runs the kernels' tests on the CPUs that Bochs 3 emulates, as QEMU has neither AVX-512 nor VNNI.
# They are the only process of a Linux, whose image LINUX names. It needs the packages bochs,
# bochs-term, cpio, genisoimage, isolinux and syslinux-common of Debian 13. GTEST_FILTER selects tests.
set -euo pipefail

declare -A sets=([corei7_icelake_u]="avx512-vnni cascade-lake-vnni avx512" [arrow_lake]="avx2-vnni")
tests=$(realpath "$1")
linux=$(realpath -e "${LINUX:-/vmlinuz}")
mkdir -p "$2"/{root/lib,root/lib64,disc}
cd "$2"

cp "$tests" root/init
cp /lib64/ld-linux-x86-64.so.2 root/lib64
ldd "$tests" | awk '/=>/ { print $3 }' | xargs cp -t root/lib
(cd root && find . | cpio --quiet --create --format=newc) >disc/initrd
cp "$linux" disc/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# When the tests exit, Linux panics and then triple-faults, which ends Bochs.
echo default linux initrd=initrd console=ttyS0,115200 quiet panic=-1 reboot=t mitigations=off \
  cryptomgr.notests clearcpuid=xsaves,xsavec,pku,fsrm LD_LIBRARY_PATH=/lib GTEST_COLOR=no \
  "GTEST_FILTER=KernelSets.*:${GTEST_FILTER:-*}" >disc/isolinux.cfg
genisoimage -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

for cpu in "${!sets[@]}"; do
  : >"$cpu.txt"
  TERM=xterm bochs -q -f /dev/null 'megs: 1024' 'display_library: term' 'panic: action=fatal' \
    "cpu: model=$cpu, ips=200000000, reset_on_triple_fault=0" \
    'ata0-master: type=cdrom, path=disc.iso, status=inserted' 'boot: cdrom' \
    "com1: enabled=1, mode=file, dev=$cpu.txt" "log: $cpu.log" </dev/null >"$cpu.out" 2>&1 &
done
wait

failed=()
for cpu in "${!sets[@]}"; do
  echo "== $cpu"
  sed -E '/Kernel panic/q; /^\[( RUN +| +OK |-+)\]|^\s*$/d' "$cpu.txt"
  grep -q "Kernel sets: ${sets[$cpu]} avx2 " "$cpu.txt" &&
    grep -q 'kill init! exitcode=0x00000000' "$cpu.txt" || failed+=("$cpu")
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}; the logs of Bochs are in $PWD" >&2
  exit 1
fi
