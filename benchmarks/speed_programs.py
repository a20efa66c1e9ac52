"""Our default recipes on whole models, against the float and the int8 runtimes."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import runtime_peers
import torch
from defaults import sentences_of, speak
from program import run
from programs import CONTENDER, our_outputs, peak_megabytes, save_inputs
from racing import Contender, Result, process, race, result_of
from runtime_peers import FILES, FLOAT_PEERS, INT8_PEERS, Tensors
from safetensors.torch import load_file

CALIBRATION_SAMPLES = 32
SCORED_SAMPLES = 16
LOADS = 5
TOKENS = 128
FLOAT_TARGET, INT8_TARGET = 1.3, 1.1
CASES = ((1, 1), (1, 2), (8, 2))  # The batch size and the threads.

# The lesser instruction sets to which each of ours is also held, and oneDNN's names for those.
LESSER_SETS = {
    "avx512-vnni": ["avx512", "avx2"],
    "cascade-lake-vnni": ["avx512", "avx2"],
    "avx512": ["avx2"],
    "avx2-vnni": ["avx2"],
}
IN_ONEDNN = {"avx512": "AVX512_CORE", "avx2": "AVX2"}


@dataclass
class Subject:
    id: str
    transformer: str | None = None  # Its type, as ONNX Runtime's optimizer names it.


MODELS = {
    "ResNet-18": Subject("timm/resnet18.a1_in1k"),
    "ResNet-50": Subject("timm/resnet50.a1_in1k"),
    "MobileNetV2": Subject("timm/mobilenetv2_100.ra_in1k"),
    "EfficientNet-B0": Subject("timm/efficientnet_b0.ra_in1k"),
    "MiniLM": Subject("sentence-transformers/all-MiniLM-L6-v2", "bert"),
    "DistilBERT": Subject("distilbert/distilbert-base-uncased", "bert"),
    "ViT-B/16": Subject("google/vit-base-patch16-224", "vit"),
    "Whisper-tiny's encoder": Subject("openai/whisper-tiny", "bart"),
}


@dataclass
class Comparison:
    """One of our files against a class of peers, at one instruction set, in each of `CASES`."""

    results: list[Result]
    instruction_set: str
    our_sqnr: float
    their_sqnr: float | None  # Of the fastest peer in the first case, unless that is float.


@dataclass
class Measured:
    name: str
    without_data: list[Comparison]
    with_data: list[Comparison]
    peaks: list[str]  # In megabytes, of the float program and the two compressed ones.
    load_seconds: float  # For each 100 MB, of the slower compressed program.


def inputs_in(file: Path) -> list[torch.Tensor]:
    return [tensor for _, tensor in sorted(load_file(file).items())]


def write_source(subject: Subject, data: Path, folder: Path) -> None:
    """Writes the float program, its inputs and outputs, and the peers' files."""
    from torchsmash_tools.recipes import recipe_for
    from torchsmash_tools.tracing import Positional, exported

    recipe = recipe_for(subject.id, pools=False)
    network = recipe.network.eval()
    count, text = CALIBRATION_SAMPLES + SCORED_SAMPLES, data / "wikitext-2" / "wiki.test.raw"
    source = data / "photos"
    if subject.transformer == "bert":
        encoder = network.get_submodule("model.base_model")
        network = Positional(encoder, ["input_ids", "attention_mask"]).eval()
        long_lines = (line for line in text.read_text("utf-8").splitlines() if len(line) > 400)
        (source := folder / "lines.txt").write_text("\n".join(long_lines), "utf-8")
    elif subject.transformer == "bart":
        source = speak(sentences_of(text, count), folder / "speech")
    samples = list(recipe.read(source, count, TOKENS).values())
    calibration = [tensor[SCORED_SAMPLES:] for tensor in samples]
    scored = [tensor[:SCORED_SAMPLES] for tensor in samples]
    examples = recipe.example(2, 16), recipe.example(1, 23)
    torch.export.save(exported(network, *examples, recipe.dynamic_axes), folder / "float.pt2")
    runtime_peers.write_files(folder, network, calibration, subject.transformer)
    save_inputs(calibration, folder / "calibration.safetensors")
    save_inputs(scored, folder / "scored.safetensors")
    save_inputs([network(*scored)], folder / "expected.safetensors")


def prepare(name: str, data: Path, work: Path) -> Path:
    subject = MODELS.get(name, Subject(name))
    folder = work / subject.id.replace("/", "-")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "expected.safetensors").exists():
        write_source(subject, data, folder)
    return folder


def sqnr_of(outputs: torch.Tensor, expected: torch.Tensor) -> float:
    return float(20 * (expected.norm() / (outputs - expected).norm()).log10())


def compare(
    name: str, file: Path, peers: list[str], target: float, isa: str, is_held: bool
) -> Comparison:
    """With `is_held`, both sides are held to the instruction set `isa`."""
    folder = file.parent
    scored: Tensors = inputs_in(folder / "scored.safetensors")
    limits = [f"TORCHSMASH_ISA={isa}", f"ONEDNN_MAX_CPU_ISA={IN_ONEDNN[isa]}"] if is_held else []
    results = []
    for batch in dict(CASES):
        data = save_inputs([tensor[:batch] for tensor in scored], folder / "timed.safetensors")
        commands = {"ours": [CONTENDER, file, data]} | {
            peer: [sys.executable, runtime_peers.__file__, peer, folder, data] for peer in peers
        }
        with ExitStack() as stack:
            contenders: dict[str, Contender] = {
                side: stack.enter_context(process("env", *limits, *command))
                for side, command in commands.items()
            }
            calls = max(1, round(0.1 / contenders["ours"].turn(1, 1)))
            for threads in (threads for size, threads in CASES if size == batch):
                times = race(contenders, threads, calls, rounds=7 if batch == 1 else 3)
                size = f"batch {batch}, {isa}"
                results.append(result_of(times, name, tuple(peers), target, size, threads))
    expected, fastest = inputs_in(folder / "expected.safetensors")[0], results[0].fastest
    ours, theirs = sqnr_of(our_outputs(file, scored)[0][0], expected), None
    if fastest in INT8_PEERS:
        theirs = sqnr_of(runtime_peers.outputs_of(folder / FILES[fastest], scored), expected)
    print(f"{name} | SQNR {ours:.1f} dB", f"| {fastest} {theirs:.1f} dB" if theirs else "")
    return Comparison(results, isa, ours, theirs)


def costs_of(file: Path) -> tuple[str, float]:
    """Returns the peak megabytes of a few calls at batch 1, and the median seconds that a new
    process takes to load 100 MB."""
    first = [tensor[:1] for tensor in inputs_in(file.with_name("scored.safetensors"))]
    data = save_inputs(first, file.with_name("timed.safetensors"))
    loads = []
    for _ in range(LOADS):
        with process(CONTENDER, file, data) as ours:
            ours.turn(2, 2)
            loads.append(ours.facts["load_seconds"])
            peak = peak_megabytes(ours.facts["process"])
    return peak, median(loads) * 1e8 / file.stat().st_size


@torch.no_grad()
def measure(name: str, data: Path, work: Path, own_isa: str) -> Measured:
    folder = prepare(name, data, work)
    source, plain, calibrated = (folder / f"{n}.pt2" for n in ("float", "plain", "calibrated"))
    run("smash", source, "-o", plain)
    run("smash", source, "-o", calibrated, "--data", folder / "calibration.safetensors")
    lesser = LESSER_SETS.get(own_isa, [])

    def comparisons(file: Path, files: dict[str, str], target: float) -> list[Comparison]:
        peers = [peer for peer in files if (folder / files[peer]).exists()]
        openvino = [peer for peer in peers if peer.startswith("OpenVINO")]
        held = [compare(name, file, openvino, target, isa, is_held=True) for isa in lesser]
        return [compare(name, file, peers, target, own_isa, is_held=False), *held]

    peaks, seconds = zip(*map(costs_of, (source, plain, calibrated)), strict=True)
    print(f"{name} | peak MB {', '.join(peaks)} | {max(seconds[1:]):.2f} s to load 100 MB")
    return Measured(
        name,
        comparisons(plain, FLOAT_PEERS, FLOAT_TARGET),
        comparisons(calibrated, INT8_PEERS, INT8_TARGET),
        list(peaks),
        max(seconds[1:]),
    )
