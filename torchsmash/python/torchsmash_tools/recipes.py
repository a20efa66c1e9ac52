"""What the export scripts share: a Hugging Face or timm model as a function of tensors.

It is the class that the model's config names, with its head. In a text file for an encoder, each
line is a sample, and a tab separates the two texts of a pair.
"""

import argparse
import contextlib
import json
import sys
import warnings
import wave
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from .metric_networks import KINDS
from .tracing import CAUSAL, Pick, Positional, Tensors


@dataclass
class Recipe:
    network: torch.nn.Module
    example: Callable[[int, int], tuple[torch.Tensor, ...]]  # From a batch size and a length.
    read: Callable[[Path, int, int], Tensors]  # From a path, a sample count and a length.
    processor: dict[str, Any] | None = None  # With which torchsmash reads images or sound.
    dynamic_axes: tuple[int, ...] = (0,)  # Of each input.
    text_files: dict[str, str] = field(default_factory=dict)  # With which torchsmash reads text.


def sentence_pooling(name: str) -> Pick | None:
    """What sentence-transformers does after the encoder, if the model is one of theirs."""

    def settings(file: str) -> Any:
        path = transformers.utils.hub.cached_file(
            name, file, _raise_exceptions_for_missing_entries=False
        )
        return json.loads(Path(path).read_bytes()) if path else None

    steps = {step["type"].split(".")[-1]: step["path"] for step in settings("modules.json") or []}
    if "Pooling" not in steps:
        return None
    pooling = settings(f"{steps['Pooling']}/config.json") or {}
    modes = [key for key in pooling if key.startswith("pooling_mode") and pooling[key]]
    takes_first = modes == ["pooling_mode_cls_token"]
    is_known = takes_first or modes == ["pooling_mode_mean_tokens"]
    if not is_known or set(steps) - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"{name} pools in an unknown way; pass --hidden-states")

    def embed(outputs: Any, inputs: Tensors) -> Any:
        states, mask = outputs[0], inputs["attention_mask"].unsqueeze(-1)
        pooled = states[:, 0] if takes_first else (states * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(pooled) if "Normalize" in steps else pooled

    return embed


def spread(samples: Any, count: int) -> list[Any]:
    """Returns at most `count` samples, evenly spaced."""
    count = min(count, len(samples))
    return [samples[i * len(samples) // count] for i in range(count)]


def files_in(folder: Path, suffixes: set[str], count: int) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    if not files:
        raise ValueError(f"{folder} has no {' or '.join(sorted(suffixes))} file")
    return spread(files, count)


def image_recipe(
    network: torch.nn.Module, transform: Callable[[Any], Any], processor: dict[str, Any] | None
) -> Recipe:
    from PIL import Image

    shape = transform(Image.new("RGB", (256, 256))).shape

    def read(folder: Path, count: int, _length: int) -> Tensors:
        files = files_in(folder, {".jpg", ".jpeg", ".png"}, count)
        return {"input": torch.stack([transform(Image.open(f).convert("RGB")) for f in files])}

    return Recipe(network, lambda batch, _length: (torch.randn(batch, *shape),), read, processor)


def text_recipe(name: str, model: Any, pools: bool) -> Recipe:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    is_causal, has_head = type(model).__name__.endswith(CAUSAL), "For" in type(model).__name__
    names = ["input_ids"] if is_causal else ["input_ids", "attention_mask"]
    if model.config.is_encoder_decoder:
        names.append("decoder_input_ids")
    elif has_head and not is_causal and getattr(model.config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")

    def example(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        ids = torch.randint(model.config.vocab_size, (batch, length))
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0  # A mask of ones would be dropped from the graph.
        third = ids[:, 3:] if model.config.is_encoder_decoder else ids % 2
        return (ids, mask, third)[: len(names)]

    def read(file: Path, count: int, length: int) -> Tensors:
        text = file.read_text(encoding="utf-8-sig")
        if not is_causal:
            lines = spread([line for line in text.splitlines() if line.strip()], count)
            texts = [tuple(line.split("\t", 1)) if "\t" in line else line for line in lines]
            batch = tokenizer(
                texts,
                padding="max_length",
                truncation=True,
                max_length=length,
                return_token_type_ids=True,
                return_tensors="pt",
            )
            if model.config.is_encoder_decoder:  # The decoder is given each text to repeat.
                ids = batch["input_ids"].roll(1, 1)
                ids[:, 0] = model.config.decoder_start_token_id
                batch["decoder_input_ids"] = ids
            return {f"input.{i}": batch[key] for i, key in enumerate(names)}
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if len(ids) < length:
            raise ValueError(f"{file} has {len(ids)} tokens, fewer than --length")
        windows = torch.stack(spread(ids.unfold(0, length, length), count))
        labels = torch.nn.functional.pad(windows[:, 1:], (0, 1), value=-100)
        return {"input": windows, "label": labels}

    pooling = sentence_pooling(name) if pools and not has_head and not is_causal else None
    inputs = {"inputs": names, "pad_token_id": tokenizer.pad_token_id}
    if model.config.is_encoder_decoder:
        inputs["decoder_start_token_id"] = model.config.decoder_start_token_id
    if positions := getattr(model.config, "max_position_embeddings", None):
        inputs["max_length"] = min(positions, tokenizer.model_max_length)
    files = {"text_inputs.json": json.dumps(inputs)}
    if tokenizer.is_fast:
        files["tokenizer.json"] = tokenizer.backend_tokenizer.to_str()
    network = Positional(model, names, pooling)
    return Recipe(network, example, read, dynamic_axes=(0, 1), text_files=files)


def read_sound(file: Path, rate: int) -> Any:
    with wave.open(str(file)) as sound:
        if sound.getparams()[:3] != (1, 2, rate):
            raise ValueError(f"{file} is not mono with 16 bits at {rate} Hz")
        frames = bytearray(sound.readframes(sound.getnframes()))
    return (torch.frombuffer(frames, dtype=torch.int16) / 32768).numpy()


def speech_recipe(name: str, model: Any) -> Recipe:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    rate, key = extractor.sampling_rate, model.main_input_name
    is_whisper = model.config.model_type == "whisper"

    def features(sounds: list[Any]) -> Any:
        padding = "max_length" if is_whisper else "longest"
        return extractor(sounds, sampling_rate=rate, padding=padding, return_tensors="pt")[key]

    def example(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        return (features(list(torch.randn(batch, length * rate // 16).div(10).numpy())),)

    def read(folder: Path, count: int, _length: int) -> Tensors:
        return {"input": features([read_sound(f, rate) for f in files_in(folder, {".wav"}, count)])}

    # A decoder that generates is a loop, which no graph holds.
    network = Positional(model.get_encoder() if model.config.is_encoder_decoder else model, [key])
    if is_whisper:
        return Recipe(network, example, read, extractor.to_dict())
    return Recipe(network, example, read, dynamic_axes=(0, 1))


def vision_recipe(name: str, model: Any) -> Recipe:
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def pixels(image: Any) -> Any:
        return processor(image, return_tensors="pt").pixel_values[0]

    network = Positional(model, ["pixel_values"])
    if pixels(Image.new("RGB", (64, 48))).shape == pixels(Image.new("RGB", (48, 64))).shape:
        return image_recipe(network, pixels, json.loads(processor.to_json_string()))
    # This processor keeps each image's proportions, and samples must have one shape.
    recipe = image_recipe(network, lambda image: pixels(image.resize((512, 512))), None)
    return replace(recipe, dynamic_axes=(0, 2, 3))


def recipe_for(name: str, pools: bool = True) -> Recipe:
    if name.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
        config = timm.data.resolve_model_data_config(network)
        return image_recipe(network, timm.data.create_transform(**config), config)
    architecture = (transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"])[0]
    if not hasattr(transformers, architecture):
        raise ValueError(f"{name} is a {architecture}, which transformers does not have")
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "pixel_values":
        return vision_recipe(name, model)
    if model.main_input_name in ("input_features", "input_values"):
        return speech_recipe(name, model)
    if model.main_input_name != "input_ids" or hasattr(model.config, "vision_config"):
        raise ValueError(f"{name} is a {architecture}, whose inputs this script cannot make")
    return text_recipe(name, model, pools)


def prepared(arguments: argparse.Namespace) -> tuple[Recipe, dict[str, str]]:
    """Returns the model and the archive's extra files, and writes the data if that is asked for."""
    recipe = recipe_for(arguments.model, pools=not arguments.hidden_states)
    recipe.network.eval()
    # With a processor, the command reads images and sound itself, and their labels too.
    if arguments.data and not (arguments.for_command and recipe.processor):
        samples = min(arguments.samples, (arguments.max_tokens or sys.maxsize) // arguments.length)
        data = recipe.read(arguments.data, max(samples, 1), arguments.length)
        save_file(data, arguments.output.with_suffix(".data.safetensors"))
    attachments = dict(recipe.text_files)
    if recipe.processor:
        attachments["preprocessor_config.json"] = json.dumps(recipe.processor)
    if not attachments:
        return recipe, {}
    return recipe, {"torchsmash.json": json.dumps({"attachments": attachments})}


def run_command(
    parser: argparse.ArgumentParser, export: Callable[[argparse.Namespace], None]
) -> None:
    parser.add_argument("model", help="a Hugging Face id or folder, or timm/NAME")
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--hidden-states", action="store_true", help="leave out sentence pooling")
    parser.add_argument("--data", type=Path, help="a text file, or a folder of images or WAVs")
    parser.add_argument("--samples", type=int, default=64, help="the most samples to save")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample of text")
    parser.add_argument("--metric-network", choices=KINDS, help="see docs/evaluation.md")
    parser.add_argument("--max-tokens", type=int, help="the most tokens of text to save")
    parser.add_argument("--for-command", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.for_command:
        transformers.logging.set_verbosity_error()
        warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
            export(arguments)
    except (
        AssertionError,
        ImportError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        wave.Error,
    ) as error:
        cause = str(error).strip().partition("\n")[0]
        # The command takes the cause from standard output, and reports it as its own error.
        print(
            f"cannot export {arguments.model}: {cause}",
            file=sys.stdout if arguments.for_command else sys.stderr,
        )
        sys.exit(1)
