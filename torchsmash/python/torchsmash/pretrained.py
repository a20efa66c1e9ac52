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
from .errors import BadInputError
from .modules import is_from
from .serialization import load

# The C++ library reads the first two, as a language model's.
CONFIG, GENERATION = "config.json", "generation_config.json"
DIFFUSERS, TIMM = "diffusers_config.json", "timm_config.json"


def description_of(model: Any) -> dict[str, str]:
    """Returns the attachments from which `from_pretrained` builds this model."""
    name = type(model).__name__
    if is_from("transformers", model) and hasattr(model, "name_or_path"):
        config = json.loads(model.config.to_json_string())
        config |= {"architectures": [name], "dtype": str(model.dtype).removeprefix("torch.")}
        files = {CONFIG: json.dumps(config)}
        if model.can_generate():
            files[GENERATION] = model.generation_config.to_json_string()
        return files
    if is_from("diffusers", model) and hasattr(model, "to_json_string"):
        config = json.loads(model.to_json_string())
        config.pop("_name_or_path", None)
        return {DIFFUSERS: json.dumps(config)}
    if is_from("timm", model) and hasattr(model, "pretrained_cfg"):
        config = {key: value for key, value in model.pretrained_cfg.items() if key != "file"}
        settings = {"num_classes": model.num_classes, "pretrained_cfg": config}
        return {TIMM: json.dumps(settings)}
    return {}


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


def built(files: dict[str, str], settings: dict[str, Any]) -> Any:
    if TIMM in files:
        import timm

        given = json.loads(files[TIMM]) | settings
        architecture = given["pretrained_cfg"]["architecture"]
        if not timm.is_model(architecture):  # Other names would be fetched from a hub.
            raise BadInputError(f"timm has no model {architecture!r}")
        return timm.create_model(
            architecture,
            num_classes=given.pop("num_classes"),
            pretrained_cfg=given["pretrained_cfg"],
            **settings,
        )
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
    return model.eval()
