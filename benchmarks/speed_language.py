"""Language models against llama.cpp, each with its quality."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from against_llama_cpp import PEER, copy_for_converter, weights_of
from program import call, folder_of, save_like, score, smash
from racing import THREADS, Contender, Result, native, race, result_of

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M",
}
DECODED_TOKENS = 32
PROMPT_TOKENS = 256
LONG_CONTEXT = 2048
PEER_NAME = "llama.cpp"


@dataclass
class Measured:
    formats: str
    results: list[Result]
    divergences: tuple[float, float]  # Ours, and then the peer's.


def llama_cpp(file: Path, flash_attention: str, context: int) -> Contender:
    def turn(threads: int, inputs: int) -> float:
        tokens = ["-p", 0, "-n", DECODED_TOKENS] if inputs == 1 else ["-p", inputs, "-n", 0]
        settings = ["-t", threads, "-fa", flash_attention, "-d", context, "-r", 1, "-o", "json"]
        answer = call(PEER / "bin" / "llama-bench", "-m", file, *tokens, *settings)
        return 1 / float(json.loads(answer)[0]["avg_ts"])

    return Contender(turn)


def their_file(original: Path, work: Path, kind: str) -> Path:
    exact, result = work / "f32.gguf", work / f"{kind}.gguf"
    if not exact.exists():
        converter = PEER / "source" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        source = copy_for_converter(original, work / "source")
        call(sys.executable, converter, source, "--outtype", "f32", "--outfile", exact)
    if not result.exists():
        # Without --pure it keeps the output layer of Q4_0 at 8 bits, and is slower.
        pure = ["--pure"] if kind == "Q4_0" else []
        call(PEER / "bin" / "llama-quantize", *pure, exact, result, kind)
    return result


def race_step(
    work: str, ours: Path, theirs: Path, inputs: int, target: float | None, context: int = 0
) -> list[Result]:
    """A long context takes long to fill, so it gets fewer rounds, and all the threads."""
    spec = {"model": str(ours), "decoded_tokens": DECODED_TOKENS, "context": context}
    with native(kind="language", **spec) as contender:
        contenders = {
            "ours": contender,
            PEER_NAME: llama_cpp(theirs, "0", context),
            f"{PEER_NAME}, flash attention": llama_cpp(theirs, "1", context),
        }
        races = {
            threads: race(contenders, threads, inputs, rounds=1 if context else 3)
            for threads in (THREADS[-1:] if context else THREADS)
        }
    return [result_of(times, work, (PEER_NAME,), target, "", n) for n, times in races.items()]


def measure(name: str, data: Path, work: Path) -> list[Measured]:
    original, work = folder_of(MODELS[name]), work / name
    work.mkdir(exist_ok=True)
    text = data / "wikitext-2"
    smash(original, work / "q4_0", "rtn:format=q4_0")
    pairs = [("Q4_0", "Q4_0", work / "q4_0")]
    if name == next(iter(MODELS)):  # The larger model would take long to calibrate.
        smash(original, work / "default", "", "--data", text / "wiki.valid.raw")
        pairs.append(("the default with data, Q4_K_M", "Q4_K_M", work / "default"))
    measured = []
    for formats, kind, ours in pairs:
        theirs, is_same = their_file(original, work, kind), formats == kind
        results = race_step(f"{name}, decode", ours, theirs, 1, 1.5 if is_same else None)
        results += race_step(
            f"{name}, prefill", ours, theirs, PROMPT_TOKENS, 2 if is_same else None
        )
        if is_same:
            step = f"{name}, decode after {LONG_CONTEXT:,} tokens"
            results += race_step(step, ours, theirs, 1, None, LONG_CONTEXT)
        save_like(original, weights_of(theirs, original), work / "dequantized")
        settings = ["--data", text / "wiki.test.raw", "--max-tokens", 2048]
        _, first, second = score(
            [original, ours, work / "dequantized"], "perplexity,kl_divergence", *settings
        )
        divergences = first["kl_divergence"], second["kl_divergence"]
        print(f"{name} | {formats} | KL {divergences[0]:.3f}, {divergences[1]:.3f}", flush=True)
        measured.append(Measured(formats, results, divergences))
    return measured
