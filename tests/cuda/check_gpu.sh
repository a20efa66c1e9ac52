#!/usr/bin/env bash
# Usage: tests/cuda/check_gpu.sh [OUTPUT_FOLDER]
# Builds the runtime against the PyTorch of `python3`, and tests and times it on this machine's GPU.
# It needs nvcc and CMake, but no network if .deps/gpu-kit from `make gpu-kit` was brought along.
set -euo pipefail
mkdir -p "${1:-build-gpu/results}"
out=$(realpath "${1:-build-gpu/results}")
cd "$(dirname "$0")/../.."
kit=$PWD/.deps/gpu-kit
bin=build-gpu/bin

torch=$("${PYTHON:-python3}" -c 'import torch
assert torch.version.cuda, "this PyTorch has no CUDA"
print(torch.utils.cmake_prefix_path)')
# The kit's libraries need its libstdc++, which may be newer than the system's.
cmake -S . -B build-gpu --log-level=WARNING -DCMAKE_PREFIX_PATH="$torch;$kit" \
  -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DTORCH_CUDA_ARCH_LIST="8.0" \
  -DCMAKE_{EXE,SHARED}_LINKER_FLAGS="-L$kit/lib -Wl,-rpath,$kit/lib" \
  -DTORCHSMASH_CUDA=ON -DTORCHSMASH_RUNTIME_ONLY=ON -DTORCHSMASH_TESTS=ON
cmake --build build-gpu --parallel "$(nproc)" --target gpu_check
echo "Built after $SECONDS s"

unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE
export PATH=$PATH:$kit/compute-sanitizer

# Each step runs even if one before it fails, as time on a GPU is scarce.
failed=()
step() {
  local name=$1 seconds=$2
  shift 2
  echo "== $name"
  if ! timeout "$seconds" "$@" 2>&1 | tee "$out/$name.txt" || grep -q SKIPPED "$out/$name.txt"; then
    failed+=("$name")
  fi
}
step device 10 nvidia-smi --query-gpu=name,driver_version --format=csv
step instructions 20 env TORCHSMASH_RECORD="$out/cuda_instructions.txt" \
  $bin/cuda_kernel_tests --gtest_filter='*EqualsTheGpu*'
step kernels 30 $bin/cuda_kernel_tests --gtest_filter='*/Gpu'
step module 40 $bin/cuda_module_tests
step speed 120 $bin/cuda_benchmark
for tool in memcheck racecheck synccheck; do
  step $tool 40 compute-sanitizer --tool $tool --error-exitcode 1 \
    $bin/cuda_kernel_tests --gtest_filter='*/Gpu'
done

echo "Ended after $SECONDS s, with the results in $out"
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed or skipped: ${failed[*]}" >&2
  exit 1
fi
