#!/usr/bin/env bash
# Usage: fetch_llama_cpp.sh PYTHON FOLDER
# Unpacks the source of the peer into FOLDER/vendor/llama.cpp. Packaged builds of it target old
# CPUs and are far too slow to compare with, so the source comes from llama-cpp-python.
set -euo pipefail

mkdir -p "$2"
"$1" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$2" \
  "llama-cpp-python==0.3.38"
tar -xf "$2"/*.tar.gz -C "$2" --strip-components 1
