"""Fixtures for the tests that compare the built programs with Python's own packages."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from model_files import cosine, load_stock
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
HUB_FILES = ["config.json", "tokenizer.json", "model.safetensors", "generation_config.json"]


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("TORCHSMASH_BIN", ROOT / "build" / "bin"))


@pytest.fixture(scope="session")
def wikitext():
    if "TORCHSMASH_DATA" not in os.environ:
        pytest.skip("set TORCHSMASH_DATA to a folder with wikitext-2/wiki.{test,valid}.raw")
    return Path(os.environ["TORCHSMASH_DATA"]) / "wikitext-2" / "wiki.test.raw"


@pytest.fixture(scope="session")
def hub_folder():
    def download(model_id, names=HUB_FILES):
        try:
            # By name, since a mirror may serve a model's files and not list them.
            paths = [hf_hub_download(model_id, name) for name in names]
            return Path(paths[0]).parent
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            pytest.skip(f"cannot download {model_id}: {type(error).__name__}")

    return download


@pytest.fixture
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Cli:
    def __init__(self, program):
        self.program = program

    def run(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", **options)

    def start(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, **pipes, **options)

    def json(self, *arguments, **options):
        result = self.run(*arguments, "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def error(self, *arguments, code=2, **options):
        """The one line that a refused command prints."""
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stdout) == (code, ""), result.stderr
        (line,) = result.stderr.splitlines()
        return line


@pytest.fixture(scope="session")
def cli(bin_dir):
    return Cli(bin_dir / "torchsmash")


@pytest.fixture
def smash(cli, tmp_path):
    def run(script, *arguments, **saving):
        script.save(tmp_path / "in.pt", **saving)
        return cli.json("smash", tmp_path / "in.pt", "-o", tmp_path / "out.pt", *arguments)

    return run


@pytest.fixture
def check_output(bin_dir, tmp_path):
    """Compares `expected` with out.pt, of either kind, in Python and on packed weights."""

    def run(expected, *inputs):
        save_file({f"input.{i}": x for i, x in enumerate(inputs)}, tmp_path / "data")
        files = [tmp_path / name for name in ("out.pt", "data", "result")]
        subprocess.run([bin_dir / "run_script", *files], check=True)
        with safe_open(tmp_path / "result", "pt") as result:
            assert result.metadata()["fallbacks"] == "0"
            ours = result.get_tensor("output")
        stock = load_stock(tmp_path / "out.pt")(*inputs)
        stock = stock if isinstance(stock, torch.Tensor) else stock[0]
        torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)
        assert 0.999 < cosine(stock, expected) < 1

    return run


@pytest.fixture(scope="session")
def random_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(random.Random(0).choices([*map(chr, range(32, 127))], k=20_000)))
    return path


@pytest.fixture(scope="session")
def wait_for_layers():
    def wait(run, output):
        """Returns once the running `smash` has finished three weights."""
        while len(list(output.parent.glob(output.name + ".resume/*-layer"))) < 3:
            assert run.poll() is None, run.communicate()
            time.sleep(0.001)

    return wait


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Saves a small random model, whose tokens are bytes, as transformers does."""

    def make(model_type="llama", dtype=torch.float32, shard_size="1GB", **settings):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
        if model_type != "gpt2":
            sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
        sizes |= {"vocab_size": 256, "max_position_embeddings": 256}
        config = AutoConfig.for_model(
            model_type, bos_token_id=0, eos_token_id=0, **(sizes | settings)
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        folder = tmp_path_factory.mktemp(model_type)
        model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return make


@pytest.fixture(scope="module")
def on_gpu(bin_dir):
    """The arguments that run a command on the simulated GPU."""
    library = bin_dir.parent / "lib" / "libsimulated_gpu.so"
    if not library.exists():
        pytest.skip("a LibTorch with CUDA takes no simulated GPU")
    return ["--load-library", library, "--device", "cuda"]
