#!/usr/bin/env bash
# Usage: quality.sh MODEL TEXT_FILE
# Size, perplexity and KL divergence of the common settings on the first 8,192 tokens of a text.
set -euo pipefail

program=$(dirname "$0")/../build/bin/torchsmash
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for algorithm in rtn:bits=8 rtn:bits=4 rtn:symmetric=false rtn:codebook=iq4_nl rtn:format=q4_0; do
  "$program" smash "$1" -o "$work/$algorithm" -a "$algorithm" >/dev/null
done
"$program" eval "$1" "$work"/* --data "$2" --max-tokens 8192 \
  --metrics disk_memory,perplexity,kl_divergence
