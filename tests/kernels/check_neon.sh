#!/usr/bin/env bash
# Usage: check_neon.sh TOOLS HEADERS WORK
# Builds the kernels' tests for 64-bit Arm, and runs them under QEMU. TOOLS has the compiler and
# QEMU, and HEADERS has Highway's. GTEST_SOURCE names GoogleTest's source; the default is where
# Debian's package `googletest` puts it.
set -euo pipefail

tools=$1
work=$3
root=$(cd "$(dirname "$0")/../.." && pwd)
gtest=${GTEST_SOURCE:-/usr/src/googletest}/googletest
if [ ! -f "$gtest/src/gtest-all.cc" ]; then
  echo "GoogleTest's source is not in ${gtest%/*}. Install it, or set GTEST_SOURCE." >&2
  exit 1
fi

mkdir -p "$work/include"
ln -sfn "$2/hwy" "$work/include/hwy"
# Highway's library only detects the CPU, and QEMU's has every feature.
cat >"$work/targets.cpp" <<'CPP'
#include <hwy/targets.h>
int64_t hwy::SupportedTargets() { return HWY_NEON_BF16 | HWY_NEON | HWY_NEON_WITHOUT_AES; }
CPP
"$tools/bin/aarch64-conda-linux-gnu-g++" -std=c++20 -O2 -DNDEBUG -ffp-contract=off -static -pthread \
  -DTORCHSMASH_EXPECTS_NEON_DOT -I"$root" -isystem "$work/include" -isystem "$gtest" \
  -isystem "$gtest/include" "$root"/kernels/cpu/*.cpp "$root"/tests/kernels/*_test.cpp \
  "$work/targets.cpp" "$gtest/src/gtest-all.cc" "$gtest/src/gtest_main.cc" -o "$work/kernel_tests"
"$tools/bin/qemu-execve-aarch64" -cpu max "$work/kernel_tests" --gtest_brief=1
