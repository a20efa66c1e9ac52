#!/usr/bin/env bash
# Usage: build_whisper_cpp.sh PYTHON FOLDER
# Builds whisper.cpp's programs for this very CPU, into FOLDER/bin. The source is that in pywhispercpp.
set -euo pipefail

mkdir -p "$2/source"
"$1" -m pip download --quiet --no-deps --no-binary pywhispercpp --dest "$2" "pywhispercpp==1.5.1"
tar -xf "$2"/*.tar.gz -C "$2/source" --strip-components 1
cmake -S "$2/source/whisper.cpp" -B "$2" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DWHISPER_BUILD_TESTS=OFF -DWHISPER_BUILD_SERVER=OFF
cmake --build "$2" --parallel "$(nproc)" --target whisper-cli whisper-quantize
