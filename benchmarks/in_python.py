"""Compresses Hugging Face models in place with the installed Python package.

By default it prints each model's loss, and the fall in resident memory, with and without data.
With --torchao it races the default against torchao's two int8 schemes.
"""

import argparse
import copy
import gc
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from PIL import Image
from program import print_row
from torchsmash_tools.recipes import read_sound

import torchsmash

SCORED = 8
CALIBRATED = 32


@dataclass
class Subject:
    model: Any
    use: Callable[[Any], Any]  # What its users do: `generate`, a pipeline, or a call.
    calibration: Any
    scored: list[dict[str, Any]]
    output: str = "logits"


def lines_of(file: Path, count: int) -> list[str]:
    lines = [line.strip() for line in file.read_text("utf-8").splitlines() if 300 < len(line) < 600]
    return lines[:: len(lines) // count][:count]


def text_subject(name: str, model: Any, data: Path) -> Subject:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    lines = lines_of(data / "wikitext-2" / "wiki.test.raw", SCORED)
    scored = [dict(tokenizer(line, return_tensors="pt")) for line in lines]
    text = data / "wikitext-2" / "wiki.valid.raw"
    if not model.can_generate():
        sentence = "Angela Merkel visited Paris with the United Nations."

        def tag(one: Any) -> Any:
            tagger = transformers.pipeline("token-classification", one, tokenizer=tokenizer)
            return " ".join(f"{word['word']}/{word['entity']}" for word in tagger(sentence))

        return Subject(model, tag, lines_of(text, 4 * CALIBRATED), scored)
    prompt = tokenizer("Translate to German: The house is small.", return_tensors="pt")

    def write(one: Any) -> Any:
        ids = one.generate(**prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    if not model.config.is_encoder_decoder:
        return Subject(model, write, text, scored)
    for batch in scored:
        batch["decoder_input_ids"] = model.generate(**batch, max_new_tokens=32)
    return Subject(model, write, lines_of(text, 4 * CALIBRATED), scored)


def speech_subject(name: str, model: Any, data: Path) -> Subject:
    processor = transformers.AutoProcessor.from_pretrained(name)
    sounds = [read_sound(file, 16000) for file in sorted((data / "speech").glob("*.wav"))]
    features = [dict(processor(one, sampling_rate=16000, return_tensors="pt")) for one in sounds]
    scored = [
        one | {"decoder_input_ids": model.generate(**one, return_dict_in_generate=True).sequences}
        for one in features[:SCORED]
    ]

    def transcribe(one: Any) -> Any:
        return processor.decode(one.generate(**features[0])[0], skip_special_tokens=True)

    return Subject(model, transcribe, features[SCORED : SCORED + 16], scored)


def vision_subject(name: str, model: Any, data: Path) -> Subject:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    files = sorted((data / "photos").glob("*.jpg"))[::12]
    images = [Image.open(file).convert("RGB") for file in files]
    scored = [dict(processor(image, return_tensors="pt")) for image in images[:SCORED]]
    task: Any = (
        "object-detection" if "Detection" in type(model).__name__ else "image-classification"
    )

    def look(one: Any) -> Any:
        found = transformers.pipeline(task, one, image_processor=processor)(images[5])
        return ", ".join(f"{item['label']} {item['score']:.2f}" for item in found[:2])

    return Subject(model, look, images[SCORED : SCORED + 12], scored)


def diffusion_subject(name: str) -> Subject:
    import diffusers

    pipeline = diffusers.DDIMPipeline.from_pretrained(name)
    pipeline.set_progress_bar_config(disable=True)
    calls: list[dict[str, Any]] = []

    def draw(_unet: Any) -> Any:
        generator = torch.Generator().manual_seed(0)
        images = pipeline(
            2, generator, num_inference_steps=CALIBRATED + SCORED, output_type="np"
        ).images
        return f"images of mean {images.mean():.3f} and deviation {images.std():.3f}"

    with pipeline.unet.register_forward_pre_hook(
        lambda _, x: calls.append({"sample": x[0], "timestep": x[1].expand(2)})
    ):
        draw(pipeline.unet)
    calibration = [call for i, call in enumerate(calls) if i % 5]
    return Subject(pipeline.unet, draw, calibration, calls[::5], "sample")


MODELS = [
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M",
    "dslim/bert-base-NER",
    "facebook/detr-resnet-50",
    "google/ddpm-cifar10-32",
    "google/vit-base-patch16-224",
]


def subject_for(name: str, data: Path) -> Subject:
    if "ddpm" in name:
        return diffusion_subject(name)
    architecture = (transformers.AutoConfig.from_pretrained(name).architectures or [""])[0]
    kind = getattr(transformers, architecture)
    makers = {
        "input_ids": text_subject,
        "input_features": speech_subject,
        "pixel_values": vision_subject,
    }
    return makers[kind.main_input_name](name, kind.from_pretrained(name, dtype=torch.float32), data)


def outputs_of(model: Any, subject: Subject) -> torch.Tensor:
    return torch.cat([model(**batch)[subject.output].flatten(0, -2) for batch in subject.scored])


def loss_of(outputs: torch.Tensor, expected: torch.Tensor, subject: Subject) -> str:
    sqnr = f"{20 * (expected.norm() / (outputs - expected).norm()).log10():.1f} dB"
    if subject.output != "logits":
        return sqnr
    before, after = expected.log_softmax(1), outputs.log_softmax(1)
    return f"KL {(before.exp() * (before - after)).sum(1).mean():.2g}, {sqnr}"


def resident_bytes() -> int:
    gc.collect()
    torchsmash._native.release_free_memory()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@torch.no_grad()
def in_place(name: str, data: Path, calibrates: bool) -> None:
    subject = subject_for(name, data)
    model = subject.model
    floats = sum(weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        weight.sum()  # A mapped weight is not resident until it is read.
    expected, original = outputs_of(model, subject), subject.use(model)
    before, start, config = resident_bytes(), time.monotonic(), torchsmash.SmashConfig()
    report = torchsmash.smash(
        model, config.add_data(subject.calibration) if calibrates else config, progress=False
    ).report()
    seconds, result = time.monotonic() - start, subject.use(model)
    del config
    fall = (before - resident_bytes()) / floats
    loss = loss_of(outputs_of(model, subject), expected, subject)
    print_row(name, calibrates, f"{report.bits:.1f} bits", loss, f"{fall:.0%}", f"{seconds:.0f} s")
    print(f"  before: {original!r}\n  after:  {result!r}", flush=True)


@torch.no_grad()
def against_torchao(name: str, data: Path, compiles: bool) -> None:
    from torchao import quantization as ao

    subject = subject_for(name, data)
    sides = [
        "float32",
        "torchsmash",
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
    ]
    models = {side: copy.deepcopy(subject.model) for side in sides}
    torchsmash.smash(models["torchsmash"], progress=False)
    for side in sides[2:]:
        ao.quantize_(models[side], getattr(ao, side)())
    expected = outputs_of(subject.model, subject)
    losses = {side: loss_of(outputs_of(models[side], subject), expected, subject) for side in sides}
    for side in sides[2:] if compiles else ():
        models[side].forward = torch.compile(models[side].forward, options={"freezing": True})
        if subject.model.can_generate():
            models[side].generation_config.cache_implementation = "static"
    use = subject.use if subject.model.can_generate() else lambda one: one(**subject.scored[0])
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(6):  # The first round warms up.
        for side, model in models.items():
            start = time.perf_counter()
            use(model)
            times[side].append(time.perf_counter() - start)
    for side in sides:
        ratios = [theirs / ours for theirs, ours in zip(times[side], times[sides[1]], strict=True)]
        milliseconds, ratio = 1000 * median(times[side][1:]), median(ratios[1:])
        print_row(name, side, f"{milliseconds:.0f} ms", f"{ratio:.2f}×", losses[side])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="has wikitext-2/, photos/, and 24 WAVs in speech/")
    parser.add_argument("models", nargs="*", default=MODELS, help="Hugging Face ids")
    parser.add_argument("--torchao", action="store_true")
    parser.add_argument("--compile", action="store_true", help="torchao's side, with Inductor")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for name in arguments.models:
        if arguments.torchao:
            against_torchao(name, arguments.data, arguments.compile)
            continue
        for calibrates in (False, True):  # Each has a process of its own, for its memory's sake.
            job = multiprocessing.get_context("fork").Process(
                target=in_place, args=(name, arguments.data, calibrates)
            )
            job.start()
            job.join()
            if job.exitcode != 0:
                raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
