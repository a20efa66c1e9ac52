"""The command line and the examples, as their users meet them."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(dtype=torch.bfloat16, tie_word_embeddings=True)


@pytest.fixture
def existing(cli, tmp_path):
    """An earlier output that no failed command may touch or leave anything beside."""
    path = tmp_path / "outputs" / "model.safetensors"
    path.parent.mkdir()
    save_file({"weight": torch.randn(64, 64)}, tmp_path / "earlier")
    cli.json("smash", tmp_path / "earlier", "-o", path)
    precious = path.read_bytes()
    yield path
    assert path.read_bytes() == precious
    assert list(path.parent.iterdir()) == [path]


def test_a_saved_model_runs_without_its_source(cli, model, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    output = tmp_path / "new" / "out.safetensors"
    report = cli.json("smash", source, "-o", output, "--exclude", "*.mlp.*")
    shutil.rmtree(source)

    weights = {weight["name"]: weight for weight in cli.json("inspect", output)["weights"]}
    assert weights == {weight["name"]: weight for weight in report["weights"]}
    assert weights["model.embed_tokens.weight"]["tied"] == ["lm_head.weight"]
    assert weights["model.layers.0.self_attn.q_proj.weight"]["format"] == "q8_0"
    assert weights["model.layers.0.mlp.up_proj.weight"]["format"] == "bf16"

    metrics = cli.json("eval", model, output, "--max-tokens", 512)["models"][1]["metrics"]
    assert 0 < metrics["kl_divergence"]["value"] < 1e-3
    assert metrics["disk_memory"]["value"] * 1e6 == pytest.approx(output.stat().st_size)
    assert metrics["latency"]["unit"] == "ms"


def test_a_saved_model_can_be_compressed_further(cli, model, tmp_path):
    cli.json("smash", model, "-o", tmp_path / "a", "-a", "rtn:include=*.mlp.*")
    report = cli.json("smash", tmp_path / "a", "-o", tmp_path / "b")
    assert {weight["format"] for weight in report["weights"]} == {"q4_0", "q8_0", "bf16"}
    assert report["original_bytes"] == cli.json("inspect", model)["bytes"]


@pytest.mark.parametrize("algorithm", ["rtn:bits=8", "gptq:bits=8"])
def test_float32_norms_leave_the_other_weights_in_16_bits(
    cli, model, random_text, tmp_path, algorithm
):
    source, output = shutil.copytree(model, tmp_path / "source"), tmp_path / "out"
    tensors = load_file(model / "model.safetensors")
    norms = {name: 1.001 * values.float() for name, values in tensors.items() if "norm" in name}
    tensors |= norms
    save_file(tensors, source / "model.safetensors")
    options = ["-a", algorithm, "--exclude", "*.mlp.*", "--data", random_text, "--max-tokens", 1024]
    report = cli.json("smash", source, "-o", output, *options)

    assert report["original_bytes"] == sum(values.nbytes for values in tensors.values())
    saved = load_file(output)
    for name in [*norms, "model.layers.0.mlp.up_proj.weight"]:
        torch.testing.assert_close(saved[name], tensors[name], rtol=0, atol=0)
    metrics = cli.json("eval", source, output, "--max-tokens", 512)["models"][1]["metrics"]
    assert 0 < metrics["kl_divergence"]["value"] < 1e-3


def test_sampling_follows_the_seed(cli, model):
    def sample(seed):
        arguments = ["--prompt", "Hi", "--temperature", 1, "--max-tokens", 12, "--seed", seed]
        return cli.json("generate", model, *arguments)["tokens"]

    assert sample(1) == sample(1) != sample(2)


def test_the_instruction_set_can_be_chosen(cli, model):
    arguments = ["smash", model, "--dry-run"]
    report = cli.json(*arguments, env=os.environ | {"TORCHSMASH_ISA": "portable"})
    assert report["weights"][2]["kernel"] == "portable/int8_w8"
    assert "runs only" in cli.error(*arguments, env=os.environ | {"TORCHSMASH_ISA": "mmx"})


def test_listed_defaults_are_accepted(cli, tiny_model):
    listing = cli.json("algorithms")
    assert {metric["name"] for metric in listing["metrics"]} >= {"perplexity", "latency"}
    algorithms = {algorithm["name"]: algorithm["options"] for algorithm in listing["algorithms"]}
    assert len(algorithms) == 20
    # Two take only TorchScript, and the third has no budget by default.
    for name in ("step_cache", "compile", "mixed_precision"):
        del algorithms[name]
    folder = tiny_model()
    for name, options in algorithms.items():
        text = name + ":" + ",".join(f"{o['name']}={o['default']}" for o in options)
        more = ["-a", "rtn"] if name in ("distill", "batcher") else []
        data = ["--max-tokens", 256, "--context", 128]
        report = cli.json("smash", folder, "--dry-run", "-a", text, *more, *data)
        ran = [weight["algorithm"] or "" for weight in report["weights"]]
        assert any(name in steps for steps in ran) or name == "batcher"
        assert report["bytes"] < report["original_bytes"] or name == "activation_sparsity"


def test_bad_arguments(cli, model, existing, tmp_path):
    def refusal(*arguments):
        return cli.error("smash", model, "-o", existing, *arguments)

    config = tmp_path / "config.json"
    config.write_text('{"rtn": {"bits": 4,}}')
    assert "line 1" in refusal("--config", config)
    config.write_text(json.dumps({"rtn": {"bitz": 4}}))
    assert 'did you mean "bits"' in refusal("--config", config)
    assert "No such file" in refusal("--config", tmp_path / "absent")
    assert "must be 2 to 8" in refusal("-a", "rtn:bits=1")
    assert "matches no weight" in refusal("--exclude", "head")
    assert "would both compress" in refusal("-a", "rtn", "-a", "half")
    assert "--frobnicate" in refusal("--frobnicate")
    for name in ("model.safetensors", "config.json"):
        assert "is an input" in cli.error("smash", model, "-o", model / name)
    assert 'did you mean "smash"' in cli.error("smsh")
    assert "two or more" in cli.error("eval", model, "--metrics", "kl_divergence")
    assert "context of 256" in cli.error("generate", model, "--prompt", "a" * 300)


def test_bad_weights(cli, model, existing, tmp_path):
    weights = shutil.copytree(model, tmp_path / "source") / "model.safetensors"
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, weights)
    refusal = cli.error("smash", weights.parent, "-o", existing)
    assert "'model.layers.1.mlp.up_proj.weight' holds NaN" in refusal
    assert "NaN" in cli.error("generate", weights.parent, "--prompt", "a")
    os.truncate(weights, weights.stat().st_size - 1)
    assert "truncated" in cli.error("smash", weights.parent, "-o", existing)


def test_a_full_disk(cli, model, existing):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    refusal = cli.error("smash", model, "-o", existing, code=3, preexec_fn=limit_files)
    assert "cannot write" in refusal


def test_the_example_loads_in_a_second_process(bin_dir, tmp_path):
    first, second = (
        subprocess.check_output([bin_dir / program, tmp_path / "net"], text=True)
        for program in ("compress_module", "load_module")
    )
    assert "fused, 0 dense fallbacks" in first
    assert "Packed: true" in second
    assert first.split("Scores:")[1] == second.split("Scores:")[1]
