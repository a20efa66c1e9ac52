"""Exports many architectures with random weights, and checks that our runtime runs each exactly.

`vision` takes torchvision's classifiers, `text` small transformers, and `depth` times reading and
compressing ever longer graphs.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from program import ROOT, print_row, run
from programs import largest_error, our_outputs

sys.path.append(str(ROOT / "torchsmash" / "python"))

Inputs = tuple[torch.Tensor, ...]
Case = tuple[torch.nn.Module, Inputs, Inputs]  # With its example, and inputs of other sizes.

ENCODERS = """albert bert convbert deberta-v2 distilbert electra ernie mobilebert modernbert mpnet
roberta roformer"""
DECODERS = """bloom falcon gemma2 gpt2 gpt_neox granite llama mistral mixtral olmo2 opt phi3 qwen3
starcoder2"""
SEQUENCE_TO_SEQUENCE = "bart marian pegasus t5"


def classifier(name: str) -> Case:
    import torchvision

    network = torchvision.models.get_model(name).eval()
    for parameter in network.parameters():  # Some heads start at zero, which would hide any error.
        if parameter.dim() > 1 and not parameter.any():
            parameter.normal_(std=0.02)
    side = 299 if name == "inception_v3" else 224
    return network, (torch.randn(2, 3, side, side),), (torch.randn(1, 3, side, side),)


def transformer(name: str) -> Case:
    import transformers
    from torchsmash_tools.tracing import Positional, first_output

    config = transformers.AutoConfig.for_model(name)
    sizes = {"hidden_size": 64, "embedding_size": 64, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "decoder_layers": 2, "num_decoder_layers": 2}
    sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "decoder_attention_heads": 4}
    sizes |= {"word_embed_proj_dim": 64, "true_hidden_size": 32, "intra_bottleneck_size": 32}
    known = set(config.to_dict()) | set(config.attribute_map)
    config = transformers.AutoConfig.for_model(
        name, **{k: v for k, v in sizes.items() if k in known}
    )
    names = ["input_ids", "attention_mask", *["decoder_input_ids"] * config.is_encoder_decoder]
    maker = (
        transformers.AutoModelForCausalLM if name in DECODERS.split() else transformers.AutoModel
    )

    def inputs(batch: int, length: int) -> Inputs:
        ids, mask = torch.randint(3, 999, (batch, length)), torch.ones(batch, length).long()
        mask[0, -2:] = 0
        return (ids, mask, ids[:, 3:])[: len(names)]

    model = maker.from_config(config, dtype=torch.float32)
    return Positional(model, names, first_output).eval(), inputs(2, 16), inputs(3, 23)


def cases(kind: str) -> Iterator[tuple[str, Callable[[], Case]]]:
    if kind == "text":
        for name in f"{ENCODERS} {DECODERS} {SEQUENCE_TO_SEQUENCE}".split():
            yield name, partial(transformer, name)
        return
    import torchvision

    for name in torchvision.models.list_models(torchvision.models):
        yield name, partial(classifier, name)


def outcome(make: Callable[[], Case], axes: tuple[int, ...], file: Path) -> str:
    from torchsmash_tools.tracing import exported

    try:
        network, example, other = make()
        torch.export.save(exported(network, example, other, axes), file)
    except Exception as error:  # PyTorch raises all kinds.
        return f"PyTorch cannot export it: {str(error).strip().splitlines()[0]}"
    try:
        return f"{largest_error(our_outputs(file, other)[0], network(*other)):.0e}"
    except SystemExit as refusal:
        return str(refusal).strip()


def time_depths(file: Path) -> None:
    print_row("Nodes", "inspect, s", "smash, s")
    for nodes in (500, 5_000, 50_000):
        blocks = [
            (torch.nn.Linear(32, 32), *(torch.nn.Tanh() for _ in range(4)))
            for _ in range(nodes // 5)
        ]
        network = torch.nn.Sequential(*(torch.nn.Sequential(*block) for block in blocks))
        torch.export.save(torch.export.export(network, (torch.ones(2, 32),)), file)
        runs: list[Any] = [run("inspect", file), run("smash", file, "-o", f"{file}.out")]
        print_row(nodes, *(f"{each['seconds']:.1f}" for each in runs))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["vision", "text", "depth"])
    parser.add_argument("names", nargs="*", help="only the models that start with one of these")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.pt2"
        if arguments.kind == "depth":
            time_depths(file)
            return
        for name, make in cases(arguments.kind):
            if name.startswith(tuple(arguments.names) or ""):
                print_row(name, outcome(make, (0, 1) if arguments.kind == "text" else (0,), file))


if __name__ == "__main__":
    main()
