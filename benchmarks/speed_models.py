"""Whole models, each with its quality."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx_peer
import torch
from against_llama_cpp import PEER, copy_for_converter, weights_of
from program import PROGRAM, call, export, folder_of, run, save_like, score, smash
from racing import THREADS, Contender, Result, native, race, result_of
from safetensors.torch import load_file, save_file

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
DECODED_TOKENS = 64
PROMPT_TOKENS = 256
SCORED_SAMPLES = 64
CALIBRATION_SAMPLES = 32

SCRIPTS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "ViT-B/16": "google/vit-base-patch16-224",
    "ResNet-18": "timm/resnet18.a1_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
}
TRANSFORMERS = {"MiniLM": "bert", "ViT-B/16": "vit"}  # As ONNX Runtime's optimizer names them.


@dataclass
class Measured:
    results: list[Result]
    quality: dict[str, str]  # By side: "ours", or a peer.


def llama_cpp(file: Path, flash_attention: str) -> Contender:
    def turn(threads: int, inputs: int) -> float:
        tokens = ["-p", 0, "-n", DECODED_TOKENS] if inputs == 1 else ["-p", inputs, "-n", 0]
        settings = ["-t", threads, "-fa", flash_attention, "-r", 1, "-o", "json"]
        answer = call(PEER / "bin" / "llama-bench", "-m", file, *tokens, *settings)
        return 1 / float(json.loads(answer)[0]["avg_ts"])

    return Contender(turn)


def measure_language_model(data: Path, work: Path) -> Measured:
    original, theirs, ours = folder_of(LANGUAGE_MODEL), work / "q4_0.gguf", work / "q4_0"
    if not theirs.exists():
        converter = PEER / "source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        source, exact = copy_for_converter(original, work / "source"), work / "f32.gguf"
        call(sys.executable, converter, source, "--outtype", "f32", "--outfile", exact)
        # Without --pure it keeps the output layer at 8 bits, and is slower.
        call(PEER / "bin" / "llama-quantize", "--pure", exact, theirs, "Q4_0")
    smash(original, ours, "rtn:format=q4_0")

    results = []
    peer = "llama.cpp"
    with native(kind="language", model=str(ours), decoded_tokens=DECODED_TOKENS) as contender:
        contenders = {
            "ours": contender,
            peer: llama_cpp(theirs, "0"),
            f"{peer}, flash attention": llama_cpp(theirs, "1"),
        }
        for step, inputs, target in (("decode", 1, 1.0), ("prefill", PROMPT_TOKENS, 1.3)):
            for threads in THREADS:
                times = race(contenders, threads, inputs)
                results.append(
                    result_of(times, f"SmolLM2-135M, {step}", (peer,), target, "", threads)
                )

    save_like(original, weights_of(theirs, original), work / "dequantized")
    settings = ["--data", data / "wikitext-2" / "wiki.test.raw", "--max-tokens", 4096]
    scores = score([original, ours, work / "dequantized"], "perplexity,kl_divergence", *settings)
    texts = [f"KL {s['kl_divergence']:.3f}" for s in scores[1:]]
    return Measured(results, dict(zip(("ours", peer), texts, strict=True)))


def quality_of(outputs: torch.Tensor, exact: torch.Tensor) -> str:
    cosine = torch.cosine_similarity(outputs.flatten(1).double(), exact.flatten(1).double()).mean()
    same = f", class {(outputs.argmax(1) == exact.argmax(1)).sum()}/{len(exact)}"
    return f"cosine {cosine:.5f}" + (same if exact.dim() == 2 else "")


def measure_script(name: str, data: Path, work: Path, target: float) -> Measured:
    is_cnn = name not in TRANSFORMERS
    source = work / f"{Path(SCRIPTS[name]).stem}.pt"
    inputs = data / "wikitext-2" / "wiki.test.raw" if name == "MiniLM" else data / "photos"
    count = SCORED_SAMPLES + CALIBRATION_SAMPLES
    samples = export(SCRIPTS[name], source, inputs, count, "--freeze", "--hidden-states")
    tensors = dict(sorted(load_file(samples).items()))
    scored = {key: tensor[:SCORED_SAMPLES].clone() for key, tensor in tensors.items()}
    save_file(scored, scored_file := source.with_suffix(".scored.safetensors"))
    run(
        "smash",
        source,
        "-o",
        ours := source.with_suffix(".8.pt"),
        "-a",
        "compile",
        "-a",
        "rtn:bits=8",
    )
    theirs = onnx_peer.quantize(
        source, [t[SCORED_SAMPLES:] for t in tensors.values()], TRANSFORMERS.get(name)
    )

    results = []
    peers = {"float, optimized" if is_cnn else "float, frozen": target, "ONNX Runtime int8": None}
    with (
        native(kind="our_script", file=str(ours), data=str(scored_file)) as packed,
        native(kind="script", file=str(source), data=str(scored_file), optimize=is_cnn) as exact,
    ):
        onnx = onnx_peer.whole_model(theirs, list(scored.values()))
        contenders = dict(zip(("ours", *peers), (packed, exact, onnx), strict=True))
        for threads in THREADS:
            times = race(contenders, threads, 1, warm_ups=2)
            results += [
                result_of(times, name, (p,), goal, "", threads) for p, goal in peers.items()
            ]

    with torch.no_grad():
        reference = torch.jit.load(source)(*scored.values())
    call(PROGRAM.with_name("run_script"), ours, scored_file, outputs := ours.with_suffix(".result"))
    return Measured(
        results,
        {
            "ours": quality_of(load_file(outputs)["output"], reference),
            "ONNX Runtime int8": quality_of(
                onnx_peer.outputs_of(theirs, list(scored.values())), reference
            ),
        },
    )
