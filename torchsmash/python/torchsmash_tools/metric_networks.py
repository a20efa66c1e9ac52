"""The networks through which torchsmash scores images. Each takes RGB from 0 to 1, at any size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional

KINDS = ["features", "clip", "clipiqa", "lpips", "arniqa"]


class Resized(torch.nn.Module):
    """Brings images to a network's own size, and normalizes them. CLIP crops, and FID squashes."""

    def __init__(
        self, side: int, mean: Sequence[float], deviation: Sequence[float], crops: bool = False
    ) -> None:
        super().__init__()
        self.side, self.crops = side, crops
        self.mean = torch.nn.Buffer(torch.tensor(mean).view(-1, 1, 1))
        self.deviation = torch.nn.Buffer(torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        size = [self.side, self.side]
        if self.crops:
            shorter = min(images.size(2), images.size(3))
            size = [length * self.side // shorter for length in images.shape[2:]]
        # Scripting `interpolate` would bring in all its modes, which an older LibTorch may lack.
        resized = torch.ops.aten._upsample_bicubic2d_aa(images, size, False)
        for axis, length in enumerate(size):
            # Export cannot tell the size of a slice whose start is symbolic.
            kept = torch.arange(self.side, device=images.device) + (length - self.side) // 2
            resized = resized.index_select(2 + axis, kept)
        result: torch.Tensor = (resized.clamp(0, 1) - self.mean) / self.deviation
        return result


class Wrapped(torch.nn.Module):
    """Makes a module of a function of a module."""

    def __init__(self, inner: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *images: torch.Tensor) -> Any:
        return self.call(self.inner, *images)


def resizer_of(name: str, side: int, crops: bool = False) -> Resized:
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    return Resized(side, settings["image_mean"], settings["image_std"], crops)


class Clip(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.clip: Any = transformers.CLIPModel.from_pretrained(name, dtype=torch.float32)
        vision: Any = self.clip.config.vision_config
        self.resize = resizer_of(name, vision.image_size, crops=True)

    def forward(self, images: torch.Tensor) -> Any:
        pooled = self.clip.vision_model(self.resize(images)).pooler_output
        return self.clip.visual_projection(pooled)

    def encode_text(self, ids: torch.Tensor) -> Any:
        return self.clip.text_projection(self.clip.text_model(ids).pooler_output)


def features(name: str) -> torch.nn.Module:
    if name.startswith("timm/"):
        import timm

        network = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
        config = timm.data.resolve_model_data_config(network)
        resize = Resized(config["input_size"][-1], config["mean"], config["std"])
        return torch.nn.Sequential(resize, network)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    side = 224 if model.config.model_type == "dinov2" else getattr(model.config, "image_size", 224)

    def pooled(inner: Any, images: torch.Tensor) -> Any:
        # A classifier's checkpoint has no weights for a transformer's pooler.
        output = inner(images)
        states = output.last_hidden_state
        return states[:, 0] if states.dim() == 3 else output.pooler_output.flatten(1)

    return torch.nn.Sequential(resizer_of(name, side), Wrapped(model, pooled))


def clip_iqa(name: str) -> torch.nn.Module:
    """Wang, Chan and Loy 2023: how much more an image is like one prompt than its opposite."""
    clip = Clip(name).eval()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(["Good photo.", "Bad photo."], padding=True, return_tensors="pt").input_ids
    prompts = functional.normalize(clip.encode_text(ids))

    def score(inner: Clip, images: torch.Tensor) -> torch.Tensor:
        return (100 * functional.normalize(inner(images)) @ prompts.T).softmax(1)[:, 0]

    return Wrapped(clip, score)


def network_for(kind: str, name: str) -> torch.nn.Module:
    if kind == "lpips":
        from torchmetrics.image import LearnedPerceptualImagePatchSimilarity as Lpips

        backbone: Any = name
        return Wrapped(Lpips(backbone).net, lambda net, a, b: net(a, b, normalize=True).flatten())
    if kind == "arniqa":
        from torchmetrics.image.arniqa import ARNIQA

        dataset: Any = name

        def score(net: Any, images: torch.Tensor) -> Any:
            # Its own forward would bake the half size into the trace.
            half = functional.interpolate(
                images,
                scale_factor=0.5,
                mode="bilinear",
                antialias=True,
                recompute_scale_factor=True,
            )
            mean = torch.tensor(net.imagenet_norm_mean).view(-1, 1, 1)
            deviation = torch.tensor(net.imagenet_norm_std).view(-1, 1, 1)
            codes = [net.encoder((x - mean) / deviation).flatten(1) for x in (images, half)]
            joined = torch.cat([functional.normalize(code) for code in codes], 1)
            return net._scale_score(net.regressor(joined)).flatten()

        return Wrapped(ARNIQA(dataset).model, score)
    makers: dict[str, Callable[[str], torch.nn.Module]] = {
        "features": features,
        "clip": Clip,
        "clipiqa": clip_iqa,
    }
    return makers[kind](name)


def examples_for(
    kind: str, network: torch.nn.Module, batch: int, side: int
) -> dict[str, tuple[torch.Tensor, ...]]:
    """Returns inputs for each of the network's methods."""
    shape = (batch, 3, side, side + 10 * batch**2)
    images = tuple(torch.rand(shape) for _ in range(2 if kind == "lpips" else 1))
    if not isinstance(network, Clip):
        return {"forward": images}
    ids = torch.randint(network.clip.config.text_config.vocab_size, (batch, side // 10))
    return {"forward": images, "encode_text": (ids,)}
