"""Checks the evaluator itself on real models and data.

The parts are photos (our image pipeline against timm's), fid, copies (the speed of a model against
a copy of itself), memory (against /usr/bin/time) and text (the cost and the error of pairwise KL).
It needs timm, torchvision and torchmetrics, and the programs of `make test`.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from program import PROGRAM, ROOT, call, print_row, run, smash
from safetensors.torch import load_file, save_file

RESNET = "timm/resnet18.a1_in1k"
LANGUAGE_MODEL = "distilbert/distilgpt2"


def exported(model: str, output: Path, *more: object) -> Path:
    if not output.exists():
        call(sys.executable, ROOT / "examples" / "export_torchscript.py", model, output, *more)
    return output


def metrics_of(*arguments: object) -> list[Any]:
    return [model["metrics"] for model in run("eval", *arguments)["models"]]


def our_inputs(photos: Path, work: Path) -> torch.Tensor:
    call(PROGRAM.with_name("read_data"), photos, work / "read", RESNET)
    tensors = load_file(work / "read")
    return torch.cat([tensors[f"test.{i}.input"] for i in range(len(list(photos.glob("*.jpg"))))])


def check_photos(photos: Path, _text: Path, work: Path) -> None:
    import timm
    from PIL import Image

    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    theirs = torch.stack(
        [transform(Image.open(f).convert("RGB")) for f in sorted(photos.glob("*.jpg"))]
    )
    ours = our_inputs(photos, work)
    classes = [torch.cat([network(part) for part in x.split(16)]).argmax(1) for x in (ours, theirs)]
    print(f"Same class: {int((classes[0] == classes[1]).sum())} of {len(ours)}")
    print(f"Largest difference in an input: {(ours - theirs).abs().max():.4f}")


class Posterize(torch.nn.Module):
    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images * (self.levels - 1)).round() / (self.levels - 1)


def check_fid(photos: Path, _text: Path, work: Path) -> None:
    from torchmetrics.image.fid import FrechetInceptionDistance

    network = exported("facebook/dinov2-small", work / "dino.pt", "--metric-network", "features")
    images = our_inputs(photos, work)[::5]
    images = (images - images.amin((0, 2, 3), keepdim=True)) / (
        images.amax((0, 2, 3), keepdim=True) - images.amin((0, 2, 3), keepdim=True)
    )
    save_file({"input": images.contiguous()}, work / "images")
    features = torch.jit.load(network)
    print_row("Levels", "fid", "torchmetrics", "cmmd", "The paper's formula")
    real = torch.cat([features(part) for part in images.split(16)]).double()
    for levels in (16, 4):
        torch.jit.script(Posterize(levels)).save(work / "posterize.pt")
        requests = ",".join(f"{name}:network={network},call_type=x_y" for name in ("fid", "cmmd"))
        data = ["--data", work / "images", "--batch-size", 16]
        ours = metrics_of(work / "posterize.pt", *data, "--metrics", requests)[0]
        fake = torch.cat([features(Posterize(levels)(part)) for part in images.split(16)]).double()
        identity: Any = torch.nn.Identity()
        identity.num_features = real.shape[1]
        oracle = FrechetInceptionDistance(identity)
        oracle.update(real, real=True)
        oracle.update(fake, real=False)
        a, b = (torch.nn.functional.normalize(x) for x in (real, fake))
        kernels = [
            (-(torch.cdist(x, y) ** 2) / 200).exp().mean() for x, y in ((a, a), (b, b), (a, b))
        ]
        fid, cmmd = (
            f"{ours[name]['value']:.5f} ± {ours[name]['stderr']:.2g}" for name in ("fid", "cmmd")
        )
        print_row(
            levels,
            fid,
            f"{oracle.compute():.5f}",
            cmmd,
            f"{1000 * (kernels[0] + kernels[1] - 2 * kernels[2]):.5f}",
        )


def cases(photos: Path, text: Path, work: Path) -> dict[str, tuple[object, list[object]]]:
    """Models, with the arguments for their data."""
    resnet, small = exported(RESNET, work / "resnet.pt"), work / "small.safetensors"
    if not small.exists():
        smash(LANGUAGE_MODEL, small, "rtn:bits=4")
    tokens: list[object] = ["--data", text, "--context", 128, "--max-tokens", 128]
    return {
        "ResNet-18, batch 1": (resnet, ["--data", photos]),
        "ResNet-18, batch 16": (resnet, ["--data", photos, "--batch-size", 16]),
        "distilgpt2, 128 tokens": (LANGUAGE_MODEL, tokens),
        "distilgpt2 at 4 bits, 128 tokens": (small, tokens),
    }


def check_copies(photos: Path, text: Path, work: Path) -> None:
    print_row("Model", "Runs with no measurable difference", "Speed ratios", "Median half-width")
    for name, (model, data) in cases(photos, text, work).items():
        if not isinstance(model, Path) or "--batch-size" in data:
            continue
        pair = [model, shutil.copyfile(model, work / "copy")]
        results = [
            metrics_of(*order, *data, "--metrics", "latency")[1]["latency"]["protocol"]
            for order in [pair, pair[::-1]] * 5
        ]
        same = sum(result["verdict"] == "no measurable difference" for result in results)
        ratios = [result["speedup"] for result in results]
        width = statistics.median(r["speedup_high"] / r["speedup"] - 1 for r in results)
        print_row(
            name,
            f"{same} of {len(results)}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{width:.0%}",
        )


def peak_by_time(*arguments: object) -> float:
    command = ["/usr/bin/time", "-v", PROGRAM, *arguments]
    text = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stderr
    return 1024e-6 * int(text.split("Maximum resident set size (kbytes):")[1].split()[0])


def check_memory(photos: Path, text: Path, work: Path) -> None:
    empty = peak_by_time("--version")
    print_row("Model", "inference_memory, MB", "time -v above an empty run, MB", "Ratio")
    for name, (model, data) in cases(photos, text, work).items():
        ours = metrics_of(model, *data, "--metrics", "inference_memory")[0]["inference_memory"]
        # Another run, which only calls the model.
        command = ["eval", model, *data, "--metrics", "latency:runs=3,warm_ups=0"]
        theirs = statistics.mean(peak_by_time(*command) for _ in range(5)) - empty
        print_row(
            name,
            f"{ours['value']:.0f} ± {ours['stderr']:.0f}",
            f"{theirs:.0f}",
            f"{ours['value'] / theirs:.2f}",
        )


def check_text(_photos: Path, text: Path, work: Path) -> None:
    models = [work / f"{bits}.safetensors" for bits in (8, 4, 3)]
    for model in models:
        smash(LANGUAGE_MODEL, model, f"rtn:bits={model.stem}")
    both = "kl_divergence:classes=all,name=all,kl_divergence:classes=top,name=top"
    results = metrics_of(
        LANGUAGE_MODEL, *models, "--data", text, "--max-tokens", 8192, "--metrics", both
    )
    print_row("Bits", "Exact KL", "From the sketch", "Ratio")
    for model, result in zip(models, results[1:], strict=True):
        exact, sketched = result["all"]["value"], result["top"]["value"]
        print_row(model.stem, f"{exact:.5g}", f"{sketched:.5g}", f"{sketched / exact:.4f}")
    whole = run("eval", LANGUAGE_MODEL, models[1], "--data", text, "--metrics", "kl_divergence")
    result = whole["models"][1]["metrics"]["kl_divergence"]
    print(f"The whole text: {result}, {whole['peak_bytes'] / 1e9:.2f} GB, {whole['seconds']:.0f} s")


def main() -> None:
    parts = {
        "photos": check_photos,
        "fid": check_fid,
        "copies": check_copies,
        "memory": check_memory,
        "text": check_text,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("text", type=Path, help="wiki.test.raw")
    parser.add_argument("work", type=Path, help="a folder, in which exported models are reused")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name in arguments.parts:
        parts[name](arguments.photos, arguments.text, arguments.work)


if __name__ == "__main__":
    main()
