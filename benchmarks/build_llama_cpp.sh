#!/usr/bin/env bash
# Usage: build_llama_cpp.sh PYTHON FOLDER
# Builds llama.cpp's programs that quantize, score, time and generate for this very CPU, into FOLDER/bin.
set -euo pipefail

"$(dirname "$0")/fetch_llama_cpp.sh" "$1" "$2/source"
cmake -S "$2/source/vendor/llama.cpp" -B "$2" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF \
  -DLLAMA_BUILD_EXAMPLES=ON -DLLAMA_BUILD_APP=OFF
cmake --build "$2" --parallel "$(nproc)" --target llama-bench llama-imatrix llama-quantize \
  llama-perplexity llama-simple
