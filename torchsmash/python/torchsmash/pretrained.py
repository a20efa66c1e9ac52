"""Rebuilds a transformers, diffusers or timm model from the file that it was saved to."""

import importlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from . import _native
from .description import CONFIG, DIFFUSERS, GENERATION, TIMM, types_in
from .errors import BadInputError
from .serialization import load


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """This thread's new parameters take no memory. Buffers do, as not all of them are saved."""
    own = threading.get_ident()

    def move(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        if threading.get_ident() != own or weight.is_meta:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def class_in(package: str, name: str, base: str) -> Any:
    module = importlib.import_module(package)
    found = getattr(module, name, None)
    if not isinstance(found, type) or not issubclass(found, getattr(module, base)):
        raise BadInputError(f"{package} has no model {name!r}; build the model, and call load")
    return found


def built_by_timm(saved: dict[str, Any], settings: dict[str, Any]) -> Any:
    import timm

    known = {
        key: value
        for key, value in saved["settings"].items()
        if key in ("num_classes", "global_pool", "pretrained_cfg")
    }
    architecture = known["pretrained_cfg"]["architecture"]
    if ":" in architecture or not timm.is_model(
        architecture
    ):  # Others would be fetched from a hub.
        raise BadInputError(f"timm has no model {architecture!r}")
    model = timm.create_model(architecture, **(known | settings))
    for name, kind in types_in(model).items():
        if saved["modules"].get(name, kind) != kind:
            raise BadInputError(
                f"{name!r} was a {saved['modules'][name]}, but timm builds a {kind}; pass the "
                "arguments that create_model had, or build the model and call load"
            )
    return model


def built(files: dict[str, str], settings: dict[str, Any]) -> Any:
    if TIMM in files:
        return built_by_timm(json.loads(files[TIMM]), settings)
    if DIFFUSERS in files:
        config = json.loads(files[DIFFUSERS])
        return class_in("diffusers", config["_class_name"], "ModelMixin").from_config(
            config, **settings
        )
    import transformers

    config = json.loads(files[CONFIG])
    kind = class_in("transformers", (config.get("architectures") or [""])[0], "PreTrainedModel")
    # Such settings can name code on the hub, which opening a file must not run.
    config = {key: value for key, value in config.items() if not key.endswith("_implementation")}
    model = kind._from_config(kind.config_class.from_dict(config), **settings)
    if GENERATION in files:
        model.generation_config = transformers.GenerationConfig.from_dict(
            json.loads(files[GENERATION])
        )
    return model


def from_pretrained(path: str | os.PathLike[str], **settings: Any) -> Any:
    """Returns the model of a file from `smash`, in eval mode. Its floats are never in memory.

    `settings` go to the model's constructor, as `dtype` or timm's `img_size` do.
    """
    files, stored_names = _native.describe_file(path)
    if not files.keys() & {CONFIG, DIFFUSERS, TIMM}:
        raise BadInputError(
            f"'{path}' does not name its architecture; build the model, and call load"
        )
    with parameters_on_meta():
        model = built(files, settings)
    # The file decides which weights are tied, as a checkpoint can overrule its config.
    blanks: dict[tuple[int, str | None], nn.Parameter] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        # A page takes memory only once it is written, and a packed weight's never are.
        blank = nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad)
        owner, _, key = name.rpartition(".")
        setattr(
            model.get_submodule(owner),
            key,
            blanks.setdefault((id(weight), stored_names.get(name)), blank),
        )
    load(model, path)
    if CONFIG in files:
        model.name_or_path = os.path.abspath(path)  # Its own tokenizer or processor is in the file.
    return model.eval()
