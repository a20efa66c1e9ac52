"""Our GGUF against llama.cpp's own Q4_0, both run by llama.cpp, and our folders in transformers.

It needs what against_llama_cpp.py does, compressed-tensors, and the programs of `make test`.
"""

import re
import subprocess
from pathlib import Path

import torch
from against_llama_cpp import PEER, quantize
from program import PROGRAM, call, folder_of, print_row, run, smash, text_parser
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

RECIPE = "gptq:drift=true,loss_aware=true,activations=float"


def perplexity_of(file: Path, text: Path) -> str:
    command = [PEER / "bin" / "llama-perplexity", "-m", file, "-f", text, "-c", 512, "--chunks", 64]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    found = re.search(r"Final estimate: PPL = (.*)", result.stdout + result.stderr)
    if found is None:
        raise SystemExit(result.stderr)
    return found[1]


@torch.no_grad()
def main() -> None:
    arguments = text_parser(__doc__, "a Llama", has_peer=True).parse_args()

    original, work = folder_of(arguments.model), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    files = quantize(original, arguments.calibration, work, ["Q4_0"])
    ours = work / "ours.safetensors"
    smash(original, ours, RECIPE, "--data", arguments.calibration)
    run("export", ours, "-o", ours.with_suffix(".gguf"), "--to", "gguf")
    print_row("Weights", "File, MB", "Perplexity")
    for name, file in {
        "f32": work / "f32.gguf",
        **files,
        RECIPE: ours.with_suffix(".gguf"),
    }.items():
        print_row(name, f"{file.stat().st_size / 1e6:.2f}", perplexity_of(file, arguments.test))

    print_row("Folder", "MB", "Largest difference of a logit", "Same next token")
    for target in ("float", "compressed-tensors"):
        size = run("export", ours, "-o", work / target, "--to", target)["file_bytes"]
        text = arguments.test.read_text(encoding="utf-8")[:4000]
        ids = AutoTokenizer.from_pretrained(work / target)(text).input_ids[:256]
        call(PROGRAM.with_name("logits"), ours, work / "logits", *ids)
        expected = load_file(work / "logits")["whole"][0]
        model = AutoModelForCausalLM.from_pretrained(work / target, dtype=torch.float32)
        logits = model(torch.tensor([ids])).logits[0]
        same = (logits.argmax(1) == expected.argmax(1)).float().mean()
        print_row(
            target, f"{size / 1e6:.1f}", f"{(logits - expected).abs().max():.1e}", f"{same:.1%}"
        )


if __name__ == "__main__":
    main()
