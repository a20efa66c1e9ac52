#!/usr/bin/env bash
# Usage: run.sh BUILD_FOLDER SECONDS NAME
# Runs one fuzzer. Its corpus, its log and any finding go into BUILD_FOLDER/fuzzing/NAME.
set -euo pipefail
here=$(dirname "$0")
work=$1/fuzzing/$3
mkdir -p "$work/corpus"

longest=4096
[ "$3" != program ] || longest=32768
status=0
"$1/bin/$3_fuzzer" -max_total_time="$2" -timeout=20 -max_len=$longest -rss_limit_mb=4096 \
  -dict="$here/words.dict" -artifact_prefix="$work/" "$work/corpus" "$here/seeds/$3" \
  2>"$work/log" || status=$?
tail -n $((status == 0 ? 2 : 60)) "$work/log" | sed "s/^/$3: /"
exit $status
