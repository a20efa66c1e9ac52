"""Every algorithm's size, KL divergence, perplexity and run time on one language model."""

import sys
import tempfile
from pathlib import Path

from program import folder_of, print_row, score, smash, text_parser

WITHOUT_DATA = [
    "half",
    "rtn:bits=8",
    "rtn:format=q4_0",
    "rtn",
    "rtn:symmetric=false",
    "rtn:codebook=iq4_nl",
    "rtn:clip=true",
    "hqq",
    "hadamard rtn:clip=true",
    "random:include=*.c_*",
    "magnitude:include=*.c_*",
]
WITH_DATA = [
    "awq",
    "gptq",
    "",
    "smoothquant static_activations",
    "wanda",
    "sparsegpt",
    "activation_sparsity",
]


def main() -> None:
    arguments = text_parser(__doc__, "a GPT-2 in float32").parse_args()

    original = folder_of(arguments.model)
    with tempfile.TemporaryDirectory() as work:
        files, reports = [], []
        for index, algorithms in enumerate(WITHOUT_DATA + WITH_DATA):
            files.append(Path(work) / str(index))
            data = ["--data", arguments.calibration] if algorithms in WITH_DATA else []
            reports.append(smash(original, files[-1], algorithms, *data))
            print("Done:", algorithms or "the default", file=sys.stderr)
        settings = ["--data", arguments.test, "--max-tokens", 8192]
        exact, *scores = score([original, *files], "perplexity,kl_divergence", *settings)

    print_row("Algorithms", "File, MB", "KL", "Perplexity", "Seconds", "Peak memory, GB")
    size = reports[0]["original_file_bytes"]
    print_row("none", f"{size / 1e6:.0f}", "", f"{exact['perplexity']:.4g}", "", "")
    for algorithms, report, result in zip(WITHOUT_DATA + WITH_DATA, reports, scores, strict=True):
        print_row(
            ", ".join(f"`{name}`" for name in algorithms.split()) or "the default with data",
            f"{report['file_bytes'] / 1e6:.0f}",
            f"{result['kl_divergence']:.3g}",
            f"{result['perplexity']:.4g}",
            f"{report['seconds']:.0f}",
            f"{report['peak_bytes'] / 1e9:.1f}",
        )


if __name__ == "__main__":
    main()
