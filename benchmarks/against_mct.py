"""Compares mixed precision on ResNet-18 with that of Sony's Model Compression Toolkit.

Both get the same photos to calibrate on, and are scored on others by how often they agree with the
float model. Our budget is what the toolkit counts for its result: its codes, without their scales
or any bias, which we do count. It needs model-compression-toolkit and timm.
"""

import argparse
import tempfile
import time
from pathlib import Path

import model_compression_toolkit as mct
import timm
import torch
from PIL import Image
from program import print_row, score, smash

RESNET = "timm/resnet18.a1_in1k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help=f"{RESNET} from export_torchscript.py")
    parser.add_argument("calibration", type=Path, help="a folder of JPEG files")
    parser.add_argument("test", type=Path, help="another")
    parser.add_argument("--bits", type=float, nargs="+", default=[4], help="on average")
    arguments = parser.parse_args()

    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    seen, unseen = (
        torch.stack([transform(Image.open(f).convert("RGB")) for f in sorted(folder.glob("*.jpg"))])
        for folder in (arguments.calibration, arguments.test)
    )

    @torch.no_grad()
    def classes(model: torch.nn.Module) -> torch.Tensor:
        return torch.cat([model(batch) for batch in unseen.split(16)]).argmax(1)

    exact = classes(network)
    elements = sum(p.numel() for p in network.parameters() if p.dim() > 1)
    print_row("Tool", "Weights, MB", "Same class", "Seconds")
    for bits in arguments.bits:
        start = time.monotonic()
        theirs, info = mct.ptq.pytorch_post_training_quantization(
            network,
            lambda: ([batch.numpy()] for batch in seen.split(20)),
            mct.core.ResourceUtilization(weights_memory=elements * bits / 8),
            mct.core.CoreConfig(mixed_precision_config=mct.core.MixedPrecisionQuantizationConfig()),
        )
        seconds, size = (
            time.monotonic() - start,
            int(info.final_resource_utilization.weights_memory),
        )
        same = (classes(theirs.eval()) == exact).float().mean()
        print_row("MCT", f"{size / 1e6:.3f}", f"{same:.2%}", f"{seconds:.0f}")
        with tempfile.TemporaryDirectory() as folder:
            small = Path(folder) / "small.pt"
            data = ["--data", arguments.calibration, "--batch-size", 4, "--flavor", "runtime"]
            ours = smash(
                arguments.model, small, f"compile mixed_precision:max_weights={size}", *data
            )
            test = ["--data", arguments.test, "--batch-size", 8]
            agreement = score([arguments.model, small], "top1_agreement", *test)[1][
                "top1_agreement"
            ]
        print_row(
            "torchsmash", f"{ours['bytes'] / 1e6:.3f}", f"{agreement:.2%}", f"{ours['seconds']:.0f}"
        )


if __name__ == "__main__":
    main()
