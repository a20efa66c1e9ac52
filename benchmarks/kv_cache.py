"""Measures the loss and the decode speed of a quantized KV cache at 2,048 tokens."""

import argparse
import statistics
from pathlib import Path

from program import print_row, run, score

TOKENS, ROUNDS, BITS = 2048, 5, (32, 8, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path, help="a language model's id or folder")
    parser.add_argument("compressed", type=Path, help="its file from smash")
    parser.add_argument("test", type=Path, help="wiki.test.raw")
    arguments = parser.parse_args()
    models = [arguments.original, arguments.compressed]

    generate = ["generate", arguments.compressed, "--prompt", " the" * TOKENS, "--max-tokens", 96]
    rounds = [{bits: run(*generate, "--kv-bits", bits) for bits in BITS} for _ in range(ROUNDS)]
    print_row(
        "Bits", "KL, float weights", "KL, compressed", "Decode, tokens/s", "Gain", "Prefill, s"
    )
    for bits in BITS:
        text = ["--data", arguments.test, "--context", TOKENS, "--max-tokens", 2 * TOKENS]
        scores = score([arguments.original, *models], "kl_divergence", *text, "--kv-bits", bits)[1:]
        speeds = [(r[bits]["tokens_per_second"], r[32]["tokens_per_second"]) for r in rounds]
        print_row(
            bits,
            *(f"{result['kl_divergence']:.2g}" for result in scores),
            f"{statistics.median(own for own, _ in speeds):.1f}",
            f"{statistics.median(own / floats for own, floats in speeds):.2f}",
            f"{statistics.median(r[bits]['prompt_ms'] for r in rounds) / 1000:.1f}",
        )


if __name__ == "__main__":
    main()
