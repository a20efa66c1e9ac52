"""The attachments that record a model's architecture."""

import json
from typing import Any

from torch import nn

from .modules import is_from

# The C++ library reads the first two, as a language model's.
CONFIG, GENERATION = "config.json", "generation_config.json"
DIFFUSERS, TIMM = "diffusers_config.json", "timm_config.json"


def types_in(model: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules()}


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
        pools = (module.pool_type for module in model.modules() if hasattr(module, "pool_type"))
        pool = getattr(model, "global_pool", None)
        if (pool := pool if isinstance(pool, str) else [None, *pools][-1]) is not None:
            settings["global_pool"] = pool
        return {TIMM: json.dumps({"settings": settings, "modules": types_in(model)})}
    return {}
