"""Logits, perplexity, KL divergence and greedy text must be those of transformers."""

import contextlib
import json
import math
import os
import subprocess

import pytest
import reference_logits
import torch
from reference_logits import reference
from safetensors.torch import load_file
from tokenizers import Tokenizer

PRETRAINED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = "The lighthouse keeper counted 1,204 ships that winter, and wrote each name in a book. " * 4
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
TINY = {
    "gpt2-untied": {"model_type": "gpt2", "tie_word_embeddings": False, "n_inner": 80},
    "gpt2-gelu": {"model_type": "gpt2", "activation_function": "gelu"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama-sharded-bf16": {"shard_size": "40KB", "dtype": torch.bfloat16},
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"rope_parameters": LLAMA3_ROPE},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "dtype": torch.float16},
    "qwen2-sliding": {"model_type": "qwen2", **QWEN_WINDOW},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "attention_bias": True},
    "qwen3-sliding-yarn": {"model_type": "qwen3", "rope_parameters": YARN, **QWEN_WINDOW},
    "llama-yarn": {
        "rope_parameters": YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0}
    },
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-sliding": {"model_type": "mistral", "sliding_window": 5},
    "gemma3": GEMMA,
    "gemma3-capped": GEMMA | {"query_pre_attn_scalar": 40, "final_logit_softcapping": 3.0},
}


def encode(folder, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return torch.tensor(tokenizer.encode(text, add_special_tokens=False).ids)


def check_logits(bin_dir, folder, tmp_path):
    ids = encode(folder, TEXT)[:80]
    output = tmp_path / "logits.safetensors"
    subprocess.run([bin_dir / "logits", folder, output, *map(str, ids.tolist())], check=True)
    oracle = [folder, tmp_path / "expected.safetensors", *map(str, ids.tolist())]
    # Another version of PyTorch rounds otherwise, on GPT-2 by more than 1e-3.
    if python := os.environ.get("TORCHSMASH_PYTHON"):
        subprocess.run([python, reference_logits.__file__, *oracle], check=True)
    else:
        reference_logits.write(*oracle)
    actual, expected = load_file(output), load_file(oracle[1])
    # Each way has its own oracle: on GPT-2, transformers' two ways differ by more than 1e-3.
    for way in ("whole", "cached"):
        error = (actual[way] - expected[way]).abs().max().item()
        print(f"{way}: largest difference {error:.2g}")
        assert error < 1e-3, way


@pytest.mark.parametrize("model_id", PRETRAINED)
def test_pretrained_logits(bin_dir, hub_folder, tmp_path, model_id):
    check_logits(bin_dir, hub_folder(model_id), tmp_path)


@pytest.mark.parametrize("name", TINY)
def test_logits_under_each_setting(bin_dir, tiny_model, tmp_path, name):
    check_logits(bin_dir, tiny_model(**TINY[name]), tmp_path)


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "gemma3"])
@pytest.mark.parametrize(("activations", "most"), [("float", 1e-5), ("int8", 0.05)])
def test_packed_weights_decode_one_sequence(
    bin_dir, cli, tiny_model, tmp_path, name, activations, most
):
    # The layers are large enough for several threads, and end in partial panels.
    folder = tiny_model(**TINY[name], hidden_size=128, intermediate_size=424)
    recipe = ["-a", "hadamard", "-a", f"rtn:bits=8,activations={activations}"]
    cli.json("smash", folder, "-o", tmp_path / "small", *recipe)
    cli.json("export", tmp_path / "small", "--to", "float", "-o", tmp_path / "float")
    ids, output = encode(folder, TEXT)[:40], tmp_path / "logits.safetensors"
    command = [bin_dir / "logits", tmp_path / "small", output, *map(str, ids.tolist())]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "3"})
    exact = reference(tmp_path / "float")(ids[None]).logits
    assert (load_file(output)["alone"] - exact).norm() < most * exact.norm()


def test_gemma_in_the_config_format_of_transformers_4(bin_dir, tiny_model, tmp_path):
    config = tiny_model(**GEMMA) / "config.json"
    settings = json.loads(config.read_text())
    for key in ("layer_types", "rope_parameters", "tie_word_embeddings", "_sliding_window_pattern"):
        settings.pop(key, None)
    settings |= {"sliding_window_pattern": 2, "rope_theta": 1e5, "rope_local_base_freq": 500.0}
    config.write_text(
        json.dumps(settings | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
    )
    check_logits(bin_dir, config.parent, tmp_path)


@pytest.mark.parametrize("name", ["llama-biases", "gemma3", "gpt2-gelu"])
@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (4, 0.3)])
def test_a_quantized_cache(bin_dir, tiny_model, tmp_path, name, bits, most):
    folder, output = tiny_model(**TINY[name]), tmp_path / "logits.safetensors"
    ids = encode(folder, TEXT)[:80]
    command = [bin_dir / "logits", folder, output, *map(str, ids.tolist())]
    subprocess.run(command, check=True, env=os.environ | {"KV_BITS": str(bits)})
    actual, exact = load_file(output), reference(folder)(torch.stack([ids, ids.flip(0)])).logits
    error = (actual["whole"] - exact).norm()
    assert most / 30 < error / exact.norm() < most
    # A value on the edge between two codes may go either way.
    assert (actual["cached"] - actual["whole"]).norm() < 0.3 * error


def test_eval_counts_a_quantized_cache_in_all_models_but_the_first(cli, tiny_model, tmp_path):
    folder = tiny_model(num_hidden_layers=20, head_dim=512, num_key_value_heads=4)
    (tmp_path / "text").write_text(TEXT)
    data = ["--data", tmp_path / "text", "--max-tokens", 64, "--kv-bits", 8]
    without_heap = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Its holes would count too.
    metrics = ["--metrics", "kl_divergence,inference_memory"]
    models = cli.json("eval", folder, folder, *data, *metrics, env=without_heap)
    first, second = (model["metrics"] for model in models["models"])
    assert second["kl_divergence"]["value"] > 0
    saved = first["inference_memory"]["value"] - second["inference_memory"]["value"]
    assert saved == pytest.approx(20 * 2 * 4 * 512 * 64 * 3 / 1e6, rel=0.3)
    assert "4, 8 or 32" in cli.error("generate", folder, "--prompt", "a", "--kv-bits", 5)


@pytest.mark.parametrize("model_id", PRETRAINED)
def test_perplexity(cli, hub_folder, wikitext, model_id):
    folder = hub_folder(model_id)
    windows = encode(folder, wikitext.read_text())[:2200].split(512)
    model = reference(folder)
    loss = sum(model(w[None], labels=w[None]).loss.item() * (len(w) - 1) for w in windows)
    scored = sum(len(w) - 1 for w in windows)
    expected = math.exp(loss / scored)

    arguments = ["--data", wikitext, "--metrics", "perplexity", "--max-tokens", 2200]
    result = cli.json("eval", folder, *arguments)["models"][0]["metrics"]["perplexity"]
    print(f"perplexity {result['value']:.5f}, transformers {expected:.5f}")
    assert result["protocol"]["scored"] == scored
    assert result["value"] == pytest.approx(expected, rel=1e-3)


def test_kl_divergence(cli, tiny_model, tmp_path):
    first, second = tiny_model(), tiny_model(num_hidden_layers=1)
    (tmp_path / "text").write_text(TEXT)
    ids = encode(first, TEXT)[None, :256]
    p, q = (reference(folder)(ids).logits[0].log_softmax(-1) for folder in (first, second))
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")

    models = cli.json("eval", first, second, "--data", tmp_path / "text", "--max-tokens", 256)
    result = models["models"][1]["metrics"]["kl_divergence"]
    assert result["value"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("model_id", PRETRAINED)
def test_greedy_text(cli, hub_folder, model_id):
    folder = hub_folder(model_id)
    prompt = "The capital of France is"
    ids = encode(folder, prompt)[None]
    expected = reference(folder).generate(ids, max_new_tokens=6, do_sample=False)
    result = cli.json("generate", model_id, "--prompt", prompt, "--max-tokens", 6)
    assert result["tokens"] == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, 'model_type = "mamba"'),
        ({"hidden_act": "relu"}, 'hidden_act = "relu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type = "dynamic"'),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "config.json implies [64, 64]"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2."),
        ({"num_hidden_layers": 1}, "no part of the model"),
        ({"tie_word_embeddings": True}, "ties it to"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(cli, tiny_model, settings, named):
    config = tiny_model() / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    assert named in cli.error("generate", config.parent, "--prompt", "a")


def test_a_bad_end_token_is_refused_with_the_name_of_its_file(cli, tiny_model, tmp_path):
    folder = tiny_model()
    (folder / "generation_config.json").write_text('{"eos_token_id": "end"}')
    refusal = cli.error("smash", folder, "-o", tmp_path / "out")
    assert "generation_config.json: eos_token_id" in refusal


def test_a_pretrained_model_can_be_had(hub_folder):
    """Tests of a model that cannot be downloaded skip. If all did, the suite would prove little."""
    for model in ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"):
        with contextlib.suppress(pytest.skip.Exception):
            assert (hub_folder(model) / "model.safetensors").is_file()
            return
    pytest.fail("no pretrained model could be downloaded or found in the cache")
