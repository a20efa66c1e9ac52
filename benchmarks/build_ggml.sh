#!/usr/bin/env bash
# Usage: build_ggml.sh PYTHON PREFIX
# Builds the peer, ggml, for this very CPU and installs it into PREFIX.
set -euo pipefail

python=$1
prefix=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$(dirname "$0")/fetch_llama_cpp.sh" "$python" "$work"

cat >"$work/CMakeLists.txt" <<'CMAKE'
cmake_minimum_required(VERSION 3.25)
project(peer C CXX)
add_subdirectory(vendor/llama.cpp/ggml)
CMAKE
cmake -S "$work" -B "$work/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DGGML_CPU_REPACK=ON -DGGML_LLAMAFILE=ON -DGGML_OPENMP=ON -DBUILD_SHARED_LIBS=ON \
  -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_RPATH='$ORIGIN'
cmake --build "$work/build" --parallel "$(nproc)" --target install
