"""Calibration and evaluation data, from Python's objects or from the library's readers."""

import copy
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from . import _native
from .batches import IGNORED_LABEL, batch_for, is_causal, is_encoder_decoder, parameters_of
from .errors import BadInputError
from .modules import Arguments, Model, is_from
from .preprocessing import own_processor, own_tokenizer, processed, processor_from, tokenizer_from
from .progress import Reporter

# What calibration takes at most: of batches, of images or sounds, and of a text's tokens.
CALIBRATION_BATCHES = 128
CALIBRATION_SAMPLES = 256
CALIBRATION_TOKENS = 18432
BATCH_SIZE = 8
CONTEXT = 512

Resolved = tuple[_native.DataModule, Arguments]


class Replayed:
    """Lets an iterator be read again from its start."""

    def __init__(self, items: Iterator[Any]) -> None:
        # A generator may fill the same tensor again.
        self._items: Iterator[Any] = map(copy.deepcopy, items)

    def __iter__(self) -> Iterator[Any]:
        self._items, again = itertools.tee(self._items)
        return again


@dataclass
class DataModule:
    """Data as it was given. It becomes batches once the model is known.

    `source` is one of these:
    - batches, such as a list or a `DataLoader` of tensors, tuples or dicts;
    - samples: a `Dataset`, a list of texts or of PIL images, or a tensor, a tuple or a dict whose
      tensors have the samples along their first axis;
    - a text or safetensors file, a folder of images or sound, or a dataset's name.
    """

    source: Any
    tokenizer: Any = None
    processor: Any = None
    batch_size: int | None = None  # For samples and files.
    max_samples: int | None = None  # Evenly spread over a file or a folder, or else the first.
    context: int | None = None  # The most tokens in a sample of text.

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_samples", "context"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise BadInputError(f"{name} must be at least 1, not {value}")
        if not isinstance(self.source, Iterable | Dataset | os.PathLike):
            raise TypeError(f"a {type(self.source).__name__} is no data")
        if isinstance(self.source, Iterator):
            self.source = Replayed(self.source)
        self.tokenizer = tokenizer_from(self.tokenizer)
        self.processor = processor_from(self.processor)

    def resolve(self, model: Model, calibrates: bool, show: Reporter) -> Resolved:
        """Returns the batches for this model: those to calibrate on, or else those to score."""
        if isinstance(self.source, str | os.PathLike):
            return self._read(model, calibrates, show)
        batches = itertools.islice(
            self._batches(model), CALIBRATION_BATCHES if calibrates else None
        )
        return collected(model, batches, self.max_samples)

    def _batches(self, model: Model) -> Iterator[Any]:
        source, size = self.source, self.batch_size or BATCH_SIZE
        if isinstance(source, torch.Tensor):
            yield from (self._prepared(model, part) for part in source.split(size))
        elif isinstance(source, Mapping | tuple) and (parts := split(source, size)):
            yield from (self._prepared(model, part) for part in parts)
        elif isinstance(source, Dataset) or is_from("datasets", source):
            yield from (self._prepared(model, batch) for batch in DataLoader(source, size))
        elif isinstance(source, Sequence) and source and isinstance(source[0], str):
            yield from self._tokenized(model, source, size)
        else:
            for batch in source:
                texts = [batch] if isinstance(batch, str) else batch
                if isinstance(texts, list | tuple) and all(isinstance(one, str) for one in texts):
                    yield from self._tokenized(model, texts, size)
                else:
                    yield self._prepared(model, batch)

    def _prepared(self, model: Model, batch: Any) -> Any:
        """Passes a PIL image, or the first tensor of a raw batch, through the processor."""
        if isinstance(batch, tuple) and len(batch) == 2 and is_from("PIL", batch[0]):
            return self._prepared(model, batch[0])[0], torch.as_tensor(batch[1])[None]
        if is_from("PIL", batch):
            pixels = torch.frombuffer(bytearray(batch.convert("RGB").tobytes()), dtype=torch.uint8)
            batch = pixels.view(1, batch.height, batch.width, 3).permute(0, 3, 1, 2)
            self.processor = self.processor or own_processor(model)
            if self.processor is None:
                raise BadInputError("images need a processor; give it with add_processor")
        if self.processor is None or isinstance(batch, Mapping):
            return batch
        raw, *labels = batch if isinstance(batch, tuple | list) else (batch,)
        if len(labels) > 1:
            raise BadInputError(
                f"a batch for a processor has its input and the labels, not {len(batch)} items"
            )
        inputs = in_type_of(model, processed(self.processor, [torch.as_tensor(raw)]))
        return inputs, labels[0] if labels else None

    def _tokenized(self, model: Model, texts: Sequence[str], size: int) -> Iterator[Any]:
        tokenizer = self._tokenizer_for(model)
        texts = [text for text in texts if text.strip()]
        pads = tokenizer.pad_token is not None
        size, length = size if pads else 1, self._context_for(model)
        for first in range(0, len(texts), size):
            part = list(texts[first : first + size])
            batch = dict(
                tokenizer(
                    part, padding=pads, truncation=True, max_length=length, return_tensors="pt"
                )
            )
            if is_causal(model):
                batch["labels"] = batch["input_ids"].masked_fill(
                    batch["attention_mask"] == 0, IGNORED_LABEL
                )
            yield batch

    def _tokenizer_for(self, model: Model) -> Any:
        if self.tokenizer is None:
            self.tokenizer = own_tokenizer(model)
        if self.tokenizer is None:
            raise BadInputError("text needs a tokenizer; give it with add_tokenizer")
        return self.tokenizer

    def _context_for(self, model: Model) -> int:
        positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        return self.context or min(CONTEXT, positions or CONTEXT)

    def _read(self, model: Model, calibrates: bool, show: Reporter) -> Resolved:
        source = os.fspath(self.source)
        is_raw, names = not _native.is_tensor_file(source), parameters_of(model)[0]
        if is_raw and self.processor is None:
            self.processor = own_processor(model)
        lines = Lines() if reads_sentences(model) else None
        keys: list[str] = []

        def encode(text: str) -> list[int]:
            tokens = self._tokenizer_for(model)(text, add_special_tokens=False, verbose=False)
            return list(tokens["input_ids"])

        def process(raw: list[torch.Tensor]) -> list[torch.Tensor]:
            inputs = in_type_of(model, processed(self.processor, raw))
            if not isinstance(inputs, Mapping):
                return list(inputs)
            keys[:] = inputs
            return list(inputs.values())

        context = lines.WINDOW if lines else self._context_for(model)
        data = _native.load_data(
            source,
            self.batch_size or 1,
            self.max_samples or (CALIBRATION_SAMPLES if calibrates and is_raw else None),
            lines.encode if lines else encode,
            context,
            process if is_raw and self.processor is not None else None,
            names,
            show,
        )
        chosen = data.for_calibration() if calibrates else data.test()
        if "window" in chosen.protocol() and (calibrates or self.max_samples):
            usual = CALIBRATION_SAMPLES if lines else max(2, CALIBRATION_TOKENS // context)
            data = chosen = chosen.spread(self.max_samples or usual)
        first = chosen.batch(0)[0]
        if lines and lines.texts:
            size = self.batch_size or BATCH_SIZE
            return collected(model, self._tokenized(model, lines.texts_in(chosen), size))
        if isinstance(model, _native.Program) or not (keys or is_from("transformers", model)):
            return data, Arguments(names[: len(first)])
        keys = keys or names[: len(first)]
        if not is_encoder_decoder(model):
            return data, Arguments(keys, by_name=True)
        chosen = chosen.spread(CALIBRATION_BATCHES // 4) if calibrates else chosen
        # A folder's labels are classes, which no decoder can read.
        batches = map(chosen.batch, range(len(chosen)))
        return collected(
            model, ((dict(zip(keys, x, strict=True)), None if is_raw else y) for x, y in batches)
        )


class Lines:
    """Lets the library's reader of text choose lines: each passes for a window of its number."""

    WINDOW = 2

    def __init__(self) -> None:
        self.texts: list[str] = []

    def encode(self, text: str) -> list[int]:
        first = len(self.texts)
        self.texts.extend(line for line in text.splitlines() if line.strip())
        return [i for i in range(first, len(self.texts)) for _ in range(self.WINDOW)]

    def texts_in(self, data: _native.DataModule) -> list[str]:
        windows = torch.cat([data.batch(i)[0][0] for i in range(len(data))])
        return [self.texts[number] for number in windows[:, 0].tolist()]


def reads_sentences(model: Model) -> bool:
    if isinstance(model, _native.Program):
        return len(model.input_names()) > 1
    return is_from("transformers", model) and not is_causal(model)


def split(samples: Mapping[str, Any] | tuple[Any, ...], size: int) -> list[Any]:
    """Returns batches of `size` samples, or nothing unless all members are tensors."""
    members = list(samples.values() if isinstance(samples, Mapping) else samples)
    if not members or not all(isinstance(member, torch.Tensor) for member in members):
        if isinstance(samples, Mapping):
            raise BadInputError(
                "a dict of samples must hold only tensors; a tokenizer needs return_tensors='pt'"
            )
        return []
    if len({member.shape[:1] for member in members}) > 1 or members[0].dim() == 0:
        raise BadInputError("the tensors differ in their number of samples; pass a list of batches")
    parts = list(zip(*(member.split(size) for member in members), strict=True))
    return (
        [dict(zip(samples, part, strict=True)) for part in parts]
        if isinstance(samples, Mapping)
        else parts
    )


def in_type_of(model: Model, inputs: Any) -> Any:
    """Converts a processor's floats to the model's type."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    dtype = next((one.dtype for one in weights if one.is_floating_point()), None)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    if isinstance(inputs, Mapping):
        return {key: convert(one) for key, one in inputs.items() if isinstance(one, torch.Tensor)}
    return tuple(map(convert, inputs))


def collected(model: Model, given: Iterable[Any], max_samples: int | None = None) -> Resolved:
    """Copies the batches, as a shuffled or augmented source would differ in each pass."""
    batches, left = [], max_samples or sys.maxsize
    for one in given:
        with torch.no_grad():
            batches.append(batch_for(model, one).copy_of_first(left))
        if (left := left - batches[-1].samples) == 0:
            break
    if not batches:
        raise BadInputError("the data has no batches")
    for i, batch in enumerate(batches):
        if batch.arguments != batches[0].arguments:
            names = [", ".join(one.arguments.names) for one in (batch, batches[0])]
            raise BadInputError(
                f"batch {i} has the inputs {names[0]}, but the first has {names[1]}"
            )
    return _native.DataModule([(one.inputs, one.labels) for one in batches]), batches[0].arguments


def data_from(data: Any, **settings: Any) -> DataModule:
    given = {key: value for key, value in settings.items() if value is not None}
    if not isinstance(data, DataModule):
        return DataModule(data, **given)
    return replace(data, **given) if given else data
