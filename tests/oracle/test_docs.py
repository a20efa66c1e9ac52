"""The manual's C++ is compiled, and its commands run on small models of the same names."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import torch
from model_files import capture
from PIL import Image
from safetensors.torch import save_file
from snippets import PAGES, ROOT, blocks
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|Tracer)")

# What the snippets take for granted.
CONTEXT = """
#include <torch/optim.h>
#include <iostream>
#include "torchsmash/hub.h"
namespace hub = torchsmash::hub;
struct MyNet : torch::nn::Module {
  torch::nn::Embedding items = nullptr;
  at::Tensor forward(const at::Tensor&);
};
extern std::shared_ptr<MyNet> net, fresh_net;
extern at::Tensor x, h, inputs, labels, ids, mask, embedding, tensor;
extern torch::nn::Linear up, middle, down;
extern torch::optim::SGD optimizer;
extern torchsmash::SmashConfig config;
extern torchsmash::DataModule data;
void train_one_epoch(const std::shared_ptr<MyNet>&, torch::optim::SGD&);
"""


def test_the_cpp_compiles(bin_dir, tmp_path):
    snippets = [block for page in PAGES for block in blocks(page, "cpp")]
    assert len(snippets) > 15
    include = re.compile(r"^#include .*\n", re.MULTILINE)
    source = CONTEXT + "".join(include.findall("".join(snippets)))
    for number, snippet in enumerate(snippets):
        source += f"void snippet_{number}() {{\n{include.sub('', snippet)}}}\n"
    (tmp_path / "snippets.cpp").write_text(source)
    commands = json.loads((bin_dir.parent / "compile_commands.json").read_text())
    (entry,) = [entry for entry in commands if entry["file"].endswith("examples/demo.cpp")]
    flags = shlex.split(entry["command"].split(" -o ")[0])
    flags += ["-fsyntax-only", "-Wno-unused", "-Wno-unused-parameter", "-Wno-shadow"]
    subprocess.run([*flags, tmp_path / "snippets.cpp"], cwd=entry["directory"], check=True)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = nn.Module()
        self.unet.up_blocks = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4)))

    def forward(self, x):
        return self.unet.up_blocks(x) + x


@pytest.fixture(scope="module")
def stand_ins(cli, tiny_model, random_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    llama = tiny_model(num_hidden_layers=1)
    for name in ("MODEL", "HuggingFaceTB/SmolLM2-135M"):
        shutil.copytree(llama, folder / name)
    shutil.copytree(tiny_model("gpt2", num_hidden_layers=1), folder / "openai-community/gpt2")
    for name in ("text.txt", "other.txt", "DATA"):
        (folder / name).write_text(random_text.read_text()[:3000])

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    cnn = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 8)).eval()
    for name in ("model.pt", "resnet.pt"):
        torch.jit.trace(cnn, torch.rand(1, 3, 12, 12)).save(folder / name)
    for name in ("model.pt2", "resnet.pt2"):
        capture(cnn, "exported", torch.rand(2, 3, 12, 12)).save(folder / name)
    for suffix in ("pt", "pt2"):
        cli.json("smash", folder / f"model.{suffix}", "-o", folder / f"small.{suffix}")
    torch.jit.trace(UNet().eval(), torch.rand(1, 8, 8, 8)).save(folder / "unet.pt")
    save_file(cnn.state_dict(), folder / "in.safetensors")
    save_file({"input": torch.rand(4, 3, 12, 12)}, folder / "inputs.safetensors")
    for number in range(40):
        path = folder / "photos" / f"class{number % 8}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (12, 12, 3), dtype=torch.uint8).numpy()).save(path)
    return folder


def commands_of(page):
    """The program's own, but for those that need a GPU. Other tests run cmake and torchrun."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if "--device" not in line]
    return [words[1:] for words in commands if words and words[0].endswith("torchsmash")]


@pytest.mark.parametrize("page", [*filter(commands_of, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(cli, stand_ins, page, tmp_path):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    for arguments in commands_of(page):
        result = cli.run(*arguments, cwd=tmp_path)
        assert result.returncode == 0, (arguments, result.stderr)


def test_the_config_is_accepted(cli, stand_ins, tmp_path):
    (config,) = blocks(ROOT / "docs" / "algorithms.md", "json")
    (tmp_path / "config.json").write_text(config)
    report = cli.json(
        "smash", stand_ins / "MODEL", "--dry-run", "--config", tmp_path / "config.json"
    )
    assert {weight["algorithm"] for weight in report["weights"]} == {"rtn", None}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
