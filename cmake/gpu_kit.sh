#!/usr/bin/env bash
# Usage: gpu_kit.sh BUILD_ENVIRONMENT KIT
# Copies what tests/cuda/check_gpu.sh needs besides PyTorch and the CUDA toolkit, for a machine
# without a network.
set -euo pipefail
rm -rf "$2"
mkdir -p "$2"
cd "$1"
cp -a --parents --target-directory="$2" bin/highs include/{fmt,gmock,gtest,highs,hwy,nlohmann,utf8*} \
  lib/cmake/{fmt,GTest,highs,hwy} share/cmake/nlohmann_json lib/lib{fmt,gmock,gtest,highs,hwy}* \
  lib/libstdc++.so{,.6,.6.*[0-9]}
strip --strip-unneeded "$2"/lib/libstdc++.so.6.*
