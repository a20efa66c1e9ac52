#!/usr/bin/env bash
# Usage: gpu_kit.sh BUILD_ENVIRONMENT SANITIZER_ENVIRONMENT KIT
# Copies what tests/cuda/check_gpu.sh needs besides PyTorch, for a machine without a network.
set -euo pipefail
rm -rf "$3"
mkdir -p "$3"
cp -a "$2/compute-sanitizer" "$3"
rm -r "$3/compute-sanitizer/docs"
cd "$1"
cp -a --parents --target-directory="$3" include/{fmt,gmock,gtest,hwy,nlohmann} \
  lib/cmake/{fmt,GTest,hwy} share/cmake/nlohmann_json lib/lib{fmt,gmock,gtest,hwy}* \
  lib/libstdc++.so{,.6,.6.*[0-9]}
strip --strip-unneeded "$3"/lib/libstdc++.so.6.*
