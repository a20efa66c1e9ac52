#!/usr/bin/env bash
# Usage: tests/cuda/check_gpu.sh [OUTPUT_FOLDER [STEP...]]
# Builds against the PyTorch of `python3`, and tests and times the library on this machine's GPU.
# It needs the CUDA toolkit, CMake and Ninja, but no network if .deps/gpu-kit from `make gpu-kit` was
# brought along. It leaves one archive, gpu-results.tar.gz, with the last run of each step.
set -euo pipefail
mkdir -p "${1:-build-gpu}"
archive=$(realpath "${1:-build-gpu}")/gpu-results.tar.gz
all=(instructions kernels module speed memcheck racecheck synccheck)
steps=("${@:2}")
[ ${#steps[@]} -gt 0 ] || steps=("${all[@]}")
cd "$(dirname "$0")/../.."
kit=$PWD/.deps/gpu-kit
bin=build-gpu/bin
results=build-gpu/results

program_of() {
  case $1 in
    module) echo cuda_module_tests ;;
    speed) echo cuda_benchmark ;;
    instructions | kernels | memcheck | racecheck | synccheck) echo cuda_kernel_tests ;;
    *) echo "There is no step '$1'; the steps are: ${all[*]}" >&2 && return 2 ;;
  esac
}

run() {
  local program
  program=$bin/$(program_of "$1")
  case $1 in
    instructions)
      TORCHSMASH_RECORD=$results/cuda_instructions.txt \
        timeout 30 "$program" --gtest_filter='*EqualsTheGpu*' ;;
    kernels) timeout 60 "$program" --gtest_filter='*/Gpu' ;;
    module | speed) timeout 180 "$program" ;;
    *) timeout 120 compute-sanitizer --tool "$1" --error-exitcode 1 "$program" --gtest_filter='*/Gpu' ;;
  esac
}

programs=()
for step in "${steps[@]}"; do
  program=$(program_of "$step")
  programs+=("$program")
done

if [ ! -f build-gpu/build.ninja ]; then
  torch=$("${PYTHON:-python3}" -c 'import torch
assert torch.version.cuda, "this PyTorch has no CUDA"
print(torch.utils.cmake_prefix_path)')
  # The kit's libraries need its libstdc++, which may be newer than the system's.
  cmake -G Ninja -S . -B build-gpu --log-level=WARNING -DCMAKE_PREFIX_PATH="$torch;$kit" \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DTORCH_CUDA_ARCH_LIST="8.0" \
    -DCMAKE_{EXE,SHARED}_LINKER_FLAGS="-L$kit/lib -Wl,-rpath,$kit/lib" \
    -DTORCHSMASH_CUDA=ON -DTORCHSMASH_{HUB,EXAMPLES,INSTALL,CPU_DISPATCH}=OFF -DTORCHSMASH_TESTS=ON
fi
cmake --build build-gpu --parallel "$(nproc)" --target "${programs[@]}"
echo "Built after $SECONDS s"

unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE
mkdir -p $results
trap 'tar -czf "$archive" -C $results .' EXIT
nvidia-smi --query-gpu=name,driver_version --format=csv 2>&1 | tee $results/device.txt || true

# Each step runs even if one before it fails, as time on a GPU is scarce.
failed=()
for step in "${steps[@]}"; do
  echo "== $step, after $SECONDS s"
  if ! run "$step" 2>&1 | tee "$results/$step.txt" || grep -q SKIPPED "$results/$step.txt"; then
    failed+=("$step")
  fi
done

echo "Ended after $SECONDS s, with the results in $archive"
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed or skipped: ${failed[*]}" >&2
  exit 1
fi
