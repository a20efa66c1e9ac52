"""Our default recipe against llama.cpp's 4-bit types, with one evaluator for both sides' weights.

It needs `make $PWD/.deps/llama.cpp/.ready`, and sentencepiece for llama.cpp's converter.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import torch
from program import ROOT, call, folder_of, print_row, save_like, score, smash, text_parser
from safetensors.torch import load_file, save_file

PEER = ROOT / ".deps" / "llama.cpp"
WITH_IMPORTANCE = ["Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M"]


def weights_in(folder: Path) -> dict[str, torch.Tensor]:
    """Without GPT-2's causal masks, which llama.cpp's converter refuses."""
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}


def copy_for_converter(original: Path, folder: Path) -> Path:
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(weights_in(original), folder / "model.safetensors")
    return folder


def quantize(original: Path, text: Path, work: Path, kinds: list[str]) -> dict[str, Path]:
    """The peer's files by name. Its importance matrix sees twice the tokens that we do."""
    exact, importance = work / "f32.gguf", work / "importance.gguf"
    if not importance.exists():
        converter = PEER / "source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        source = copy_for_converter(original, work / "source")
        call(sys.executable, converter, source, "--outtype", "f32", "--outfile", exact)
        settings = ["-c", 512, "--chunks", 64, "--process-output", "--no-ppl"]
        call(PEER / "bin" / "llama-imatrix", "-m", exact, "-f", text, "-o", importance, *settings)
    files = {}
    for kind, weighted in [("Q4_0", False), *((kind, True) for kind in kinds)]:
        file = work / f"{kind}{'-i' if weighted else ''}.gguf"
        flags = ["--imatrix", importance] if weighted else []
        if not file.exists():
            call(PEER / "bin" / "llama-quantize", *flags, exact, file, kind)
        files[kind + (", imatrix" if weighted else "")] = file
    return files


def weights_of(file: Path, original: Path, max_error: float = 0.3) -> dict[str, torch.Tensor]:
    """The values in a GGUF file, under the checkpoint's names and in its order of elements.

    A relative error above `max_error` means that a tensor was misread. The default suits 4 bits.
    """
    config = json.loads((original / "config.json").read_text())
    is_gpt2 = config["model_type"] == "gpt2"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["GPT2" if is_gpt2 else "LLAMA"], 1000)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    weights = {}
    for name, exact in weights_in(original).items():
        tensor = stored.pop(names.get_name(name, try_suffixes=(".weight", ".bias")) or name)
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if is_gpt2 and ".c_" in name:
            values = values.t()
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp interleaves the halves of each head, for its rotary embedding.
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            values = values.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        if (values - exact).norm() > max_error * exact.float().norm():
            raise SystemExit(f"{name} in {file} is not near the original")
        weights[name] = values
    if stored:
        raise SystemExit(f"{file} has further tensors: {sorted(stored)}")
    return weights


def main() -> None:
    arguments = text_parser(__doc__, "GPT-2 or a Llama", has_peer=True).parse_args()

    original, work = folder_of(arguments.model), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, file in quantize(original, arguments.calibration, work, WITH_IMPORTANCE).items():
        save_like(original, weights_of(file, original), work / file.stem)
        tensor_bytes = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
        rows.append((name, work / file.stem, tensor_bytes, file.stat().st_size))
    ours = smash(original, work / "ours", "", "--data", arguments.calibration)
    rows.append(("our default", work / "ours", ours["bytes"], ours["file_bytes"]))

    models = [original, *(row[1] for row in rows)]
    settings = ["--data", arguments.test, "--max-tokens", 8192]
    scores = score(models, "perplexity,kl_divergence", *settings)
    print_row("Weights", "Tensors, MB", "File, MB", "Perplexity", "KL")
    for (name, _, *sizes), result in zip(rows, scores[1:], strict=True):
        figures = f"{result['perplexity']:.2f}", f"{result['kl_divergence']:.4f}"
        print_row(name, *(f"{size / 1e6:.1f}" for size in sizes), *figures)


if __name__ == "__main__":
    main()
