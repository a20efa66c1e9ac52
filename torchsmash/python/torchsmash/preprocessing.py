"""Tokenizers and processors, given as objects or by a model's id."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from . import _native
from .modules import is_from


def tokenizer_from(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def processor_from(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    if os.fspath(source).startswith("timm/") or os.path.isfile(source):
        return _native.load_processor(os.fspath(source))
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(source, trust_remote_code=False)


def reads_tokens(model: object) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def published_with(model: Any, read: Callable[[Any], Any]) -> Any:
    """`from_pretrained` names a model after its file, whose attachments stand for a folder."""
    source = getattr(model, "name_or_path", "")
    if not os.path.isfile(source):
        return read(source) if source else None
    files = _native.describe_file(source)[0]
    if not any("tokenizer" in name or "processor" in name for name in files):
        return None
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, Path(name).name).write_text(text, "utf-8")
        return read(folder)


def own_tokenizer(model: Any) -> Any:
    """Returns the tokenizer that a transformers model was published with, or None."""
    return published_with(model, tokenizer_from) if reads_tokens(model) else None


def own_processor(model: Any) -> Any:
    """Returns the processor that a transformers or timm model was published with, or None."""
    if is_from("timm", model) and hasattr(model, "pretrained_cfg"):
        from timm.data import resolve_model_data_config

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "config.json")
            file.write_text(json.dumps(resolve_model_data_config(model)))
            return processor_from(file)
    return None if reads_tokens(model) else published_with(model, processor_from)


def processed(processor: Any, raw: list[torch.Tensor]) -> Any:
    """`raw` is uint8 images, or float sound and optionally its sample rate."""
    if isinstance(processor, _native.Processor):
        return processor.process(raw)
    if not is_from("transformers", processor):
        result = processor(raw[0])
        return result if isinstance(result, Mapping | list | tuple) else [result]
    if raw[0].dtype == torch.uint8:
        images = list(raw[0].expand(-1, 3, -1, -1))
        return getattr(processor, "image_processor", processor)(images, return_tensors="pt")
    extractor = getattr(processor, "feature_extractor", processor)
    rate = int(raw[1].flatten()[0]) if len(raw) > 1 else extractor.sampling_rate
    return extractor(list(raw[0].numpy()), sampling_rate=rate, return_tensors="pt")


def files_of(preprocessor: Any) -> dict[str, str]:
    """Returns the text files that rebuild a tokenizer or a processor."""
    if isinstance(preprocessor, _native.Processor):
        return preprocessor.attachments()
    if not hasattr(preprocessor, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        preprocessor.save_pretrained(folder)
        # A SentencePiece model is binary, and tokenizer.json holds the same.
        texts = (
            file for file in Path(folder).iterdir() if file.suffix in (".json", ".jinja", ".txt")
        )
        return {file.name: file.read_text("utf-8") for file in texts}
