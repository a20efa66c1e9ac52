"""Exports a Hugging Face or timm model to TorchScript, and data for it to safetensors.

    python export_torchscript.py timm/resnet18.a1_in1k resnet.pt --data photos/
    torchsmash smash resnet.pt -o small.pt
    torchsmash eval resnet.pt small.pt --data photos/

With --metric-network it writes a network for fid, cmmd, clip_score, lpips or arniqa instead.

It needs torch and transformers, for images also pillow and torchvision, timm for its models, and
torchmetrics for LPIPS and ARNIQA.
"""

import argparse
import json
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from metric_networks import KINDS, trace_metric_network
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]


@dataclass
class Recipe:
    network: torch.nn.Module
    example: Callable[[int, int], tuple[torch.Tensor, ...]]  # From a batch size and a length.
    read: Callable[[Path, int, int], Tensors]  # From a path, a sample count and a length.
    processor: dict[str, Any] | None = None  # With which torchsmash reads images or sound.


class FirstOutput(torch.nn.Module):
    """Takes positional tensors and returns one, as tracing needs."""

    def __init__(self, model: torch.nn.Module, names: list[str], **settings: bool) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings)[0]


def files_in(folder: Path, suffixes: set[str], count: int) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    if not files:
        raise SystemExit(f"{folder} has no {' or '.join(sorted(suffixes))} file")
    return files[:count]


def image_recipe(
    network: torch.nn.Module, transform: Callable[[Any], torch.Tensor], processor: dict[str, Any]
) -> Recipe:
    from PIL import Image

    shape = transform(Image.new("RGB", (256, 256))).shape

    def read(folder: Path, count: int, _length: int) -> Tensors:
        files = files_in(folder, {".jpg", ".jpeg", ".png"}, count)
        return {"input": torch.stack([transform(Image.open(f).convert("RGB")) for f in files])}

    return Recipe(network, lambda batch, _length: (torch.randn(batch, *shape),), read, processor)


def text_recipe(name: str, is_causal: bool) -> Recipe:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = loader.from_pretrained(name, dtype=torch.float32)
    names = ["input_ids"] if is_causal else ["input_ids", "attention_mask"]

    def example(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        ids = torch.randint(model.config.vocab_size, (batch, length))
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0  # A mask of ones would be dropped from the trace.
        return (ids, mask)[: len(names)]

    def read(file: Path, count: int, length: int) -> Tensors:
        text = file.read_text(encoding="utf-8-sig")
        if not is_causal:
            lines = [line for line in text.splitlines() if line.strip()][:count]
            batch = tokenizer(lines, padding="max_length", truncation=True, max_length=length)
            return {f"input.{i}": torch.tensor(batch[key]) for i, key in enumerate(names)}
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if len(ids) < length:
            raise SystemExit(f"{file} has {len(ids)} tokens, fewer than --length")
        windows = ids.unfold(0, length, length)[:count].clone()
        labels = torch.nn.functional.pad(windows[:, 1:], (0, 1), value=-100)
        return {"input": windows, "label": labels}

    return Recipe(FirstOutput(model, names, use_cache=False), example, read)


def speech_recipe(name: str) -> Recipe:
    encoder = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).encoder
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    rate = extractor.sampling_rate

    def features(file: Path) -> Any:
        with wave.open(str(file)) as sound:
            if sound.getparams()[:3] != (1, 2, rate):
                raise SystemExit(f"{file} is not mono with 16 bits at {rate} Hz")
            frames = bytearray(sound.readframes(sound.getnframes()))
        samples = torch.frombuffer(frames, dtype=torch.int16) / 32768
        return extractor(samples.numpy(), sampling_rate=rate, return_tensors="pt").input_features

    def read(folder: Path, count: int, _length: int) -> Tensors:
        return {"input": torch.cat([features(f) for f in files_in(folder, {".wav"}, count)])}

    shape = (extractor.feature_size, extractor.nb_max_frames)
    network = FirstOutput(encoder, ["input_features"])
    return Recipe(
        network, lambda batch, _length: (torch.randn(batch, *shape),), read, extractor.to_dict()
    )


def recipe_for(name: str) -> Recipe:
    if name.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
        config = timm.data.resolve_model_data_config(network)
        return image_recipe(network, timm.data.create_transform(**config), config)
    config = transformers.AutoConfig.from_pretrained(name)
    architecture = (config.architectures or [""])[0]
    if config.model_type == "whisper":
        return speech_recipe(name)
    if architecture.endswith("ForImageClassification"):
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return image_recipe(
            FirstOutput(model, ["pixel_values"]),
            lambda image: processor(image, return_tensors="pt").pixel_values[0],
            json.loads(processor.to_json_string()),
        )
    return text_recipe(name, is_causal=architecture.endswith(("CausalLM", "LMHeadModel")))


@torch.no_grad()
def trace(recipe: Recipe, freeze: bool) -> Any:
    network = recipe.network.eval()
    traced = torch.jit.trace(network, recipe.example(2, 16), check_trace=False)
    if freeze:
        traced = torch.jit.freeze(traced)
    # A trace can bake in a size, and is then wrong for all others.
    inputs = recipe.example(1, 23)
    torch.testing.assert_close(traced(*inputs), network(*inputs), rtol=1e-3, atol=1e-2)
    return traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face id or folder, or timm/NAME")
    parser.add_argument("output", type=Path, help="the TorchScript file to write")
    parser.add_argument("--freeze", action="store_true", help="make the weights constants")
    parser.add_argument("--data", type=Path, help="a text file, or a folder of images or WAVs")
    parser.add_argument("--samples", type=int, default=64, help="the most samples to save")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample of text")
    parser.add_argument("--metric-network", choices=KINDS, help="see docs/evaluation.md")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if arguments.metric_network:
        trace_metric_network(arguments.metric_network, arguments.model).save(arguments.output)
        return
    recipe = recipe_for(arguments.model)
    if arguments.data:
        data = recipe.read(arguments.data, arguments.samples, arguments.length)
        save_file(data, arguments.output.with_suffix(".data.safetensors"))
    attachments = {"preprocessor_config.json": json.dumps(recipe.processor)}
    extra_files = {"torchsmash.json": json.dumps({"attachments": attachments})}
    traced = trace(recipe, arguments.freeze)
    traced.save(arguments.output, _extra_files=extra_files if recipe.processor else {})


if __name__ == "__main__":
    main()
