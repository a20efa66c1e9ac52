"""GPTQ and SparseGPT on a TorchScript export, against llm-compressor's on the same model and text.

The setting is the papers': one asymmetric scale a row, windows of 2,048 tokens, and embeddings,
head and activations in float. It needs llmcompressor 0.14, the last with SparseGPT.
"""

from pathlib import Path
from typing import Any

import datasets
import llmcompressor
import torch
import transformers
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.pruning import SparseGPTModifier
from program import export, folder_of, print_row, save_like, score, smash, text_parser
from safetensors.torch import load_file

WINDOW, WINDOWS = 2048, 8
OURS = {
    "gptq": "gptq:bits=4,group_size=row,symmetric=false,activations=float",
    "sparsegpt": "sparsegpt:sparsity=0.5",
}


def modifier_for(name: str) -> Any:
    if name == "sparsegpt":
        return SparseGPTModifier(sparsity=0.5, targets=["Linear"], ignore=["re:.*lm_head"])
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "channel"}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return GPTQModifier(config_groups=groups, ignore=["lm_head"])


def compress_by_peer(name: str, original: Path, windows: Path, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    ids = load_file(windows)["input"]
    columns = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    llmcompressor.oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(original),
        dataset=datasets.Dataset.from_dict(columns),
        recipe=modifier_for(name),
        max_seq_length=WINDOW,
        num_calibration_samples=WINDOWS,
    )
    state = model.state_dict()  # The weights are rounded in place.
    names = load_file(original / "model.safetensors")
    save_like(original, {name: state[name].clone() for name in names}, folder)


def main() -> None:
    arguments = text_parser(__doc__, "a Llama", has_peer=True).parse_args()

    original, work = folder_of(arguments.model), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    sizes = (WINDOWS, "--length", WINDOW)
    calibration = export(original, work / "calibration.pt", arguments.calibration, *sizes)
    test = export(original, work / "model.pt", arguments.test, *sizes)
    for name in OURS:
        if not (work / name).exists():
            compress_by_peer(name, original, calibration, work / name)

    (dense,) = score([work / "model.pt"], "perplexity", "--data", test)
    print_row("Algorithm", "Float", "llm-compressor", "Ours", "Ratio")
    for name, algorithm in OURS.items():
        output = work / f"{name}.pt"
        smash(work / "model.pt", output, algorithm, "--include", "*_proj", "--data", calibration)
        theirs, ours = score([work / name, output], "perplexity", "--data", test)
        figures = [result["perplexity"] for result in (dense, theirs, ours)]
        print_row(name, *(f"{x:.2f}" for x in figures), f"{figures[2] / figures[1]:.3f}")


if __name__ == "__main__":
    main()
