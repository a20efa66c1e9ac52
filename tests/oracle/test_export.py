"""Exported language models, as transformers and the gguf package read them."""

import json
import os
import subprocess

import gguf
import pytest
import torch
from safetensors.torch import load_file
from test_language_models import TINY
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

TEXT = "The lighthouse keeper counted 1,204 ships that winter, and wrote each name in a book. "
IDS = list(range(30, 70))


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {
        "llama": tiny_model(attention_bias=True),
        "qwen2": tiny_model("qwen2", tie_word_embeddings=True),
        "gpt2": tiny_model("gpt2"),
    }


@pytest.fixture
def smash(cli, tmp_path):
    def run(model, algorithms):
        (tmp_path / "text").write_text(TEXT * 6)
        flags = [part for algorithm in algorithms.split() for part in ("-a", algorithm)]
        data = ["--data", tmp_path / "text", "--context", 64]
        cli.json("smash", model, "-o", tmp_path / "small", *flags, *data)
        return tmp_path / "small"

    return run


@pytest.mark.parametrize(
    ("model", "algorithms", "target"),
    [
        ("llama", "structured hadamard gptq:activations=float low_rank:rank=4", "float"),
        ("gpt2", "structured magnitude distill:steps=4", "float"),
        ("llama", "gptq:activations=float", "compressed-tensors"),
        (
            "llama",
            "structured:multiple=32 magnitude rtn:bits=3,symmetric=false,activations=float",
            "compressed-tensors",
        ),
        (
            "qwen2",
            "rtn:bits=8,group_size=row,activations=float,exclude=*.1.mlp.*",
            "compressed-tensors",
        ),
    ],
)
def test_transformers_gives_our_logits(cli, bin_dir, folders, smash, model, algorithms, target):
    small = smash(folders[model], algorithms)
    folder, logits = small.with_name("model-0.1b"), small.with_name("logits")
    cli.json("export", small, "-o", folder, "--to", target)
    subprocess.run([bin_dir / "logits", small, logits, *map(str, IDS)], check=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        theirs = loaded(torch.tensor([IDS])).logits[0]
    # compressed-tensors gets its tables as f16.
    tolerance = 1e-4 if target == "float" else 5e-3
    torch.testing.assert_close(theirs, load_file(logits)["whole"][0], rtol=0, atol=tolerance)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.decode(tokenizer(TEXT).input_ids) == TEXT


@pytest.mark.parametrize(
    ("model", "algorithms", "kind"),
    [
        ("llama", "gptq distill:steps=4", "Q4_0"),
        ("gpt2", "structured rtn:bits=3,group_size=row", "Q4_0"),
        ("qwen2", "magnitude:pattern=2:4 rtn:symmetric=false,head_bits=7", "Q5_0"),
        ("llama", "hqq:group_size=32,head_bits=5", "Q4_1"),
        ("llama", "rtn:bits=5,offset=true,head_bits=5", "Q5_1"),
        ("llama", "rtn:bits=6,symmetric=false,head_bits=6", "Q8_0"),
        ("qwen2", "rtn:codebook=iq4_nl", "IQ4_NL"),
        ("gpt2", "half", "F16"),
    ],
)
def test_gguf_holds_exactly_our_values(cli, folders, smash, model, algorithms, kind):
    small = smash(folders[model], algorithms)
    cli.json("export", small, "-o", small.with_suffix(".gguf"), "--to", "gguf")
    cli.json("export", small, "-o", small.with_suffix(".safetensors"), "--to", "float")
    reader = gguf.GGUFReader(small.with_suffix(".gguf"))
    stored = {tensor.name: tensor for tensor in reader.tensors}
    assert stored["blk.1.ffn_up.weight"].tensor_type.name == kind
    width = reader.fields[f"{model}.feed_forward_length"].contents()
    assert width == stored["blk.1.ffn_up.weight"].shape[1]
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 256

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model.upper()], 2)
    for name, expected in load_file(small.with_suffix(".safetensors")).items():
        tensor = stored.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if model == "gpt2" and ".c_" in name:
            values = values.t()
        elif model == "llama" and (".q_proj" in name or ".k_proj" in name):
            values = values.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)
        torch.testing.assert_close(values, expected, rtol=0, atol=1e-7, msg=name)
    assert not stored


@pytest.mark.parametrize(("target", "to"), [("gguf", "gguf"), ("vllm", "compressed-tensors")])
def test_a_search_for_a_target_mixes_formats_that_it_holds(cli, folders, smash, target, to):
    plain = smash(folders["qwen2"], "rtn:bits=7")
    size = plain.stat().st_size + (15000 if target == "vllm" else 0)  # Its embedding stays f16.
    plain.unlink()
    small = smash(folders["qwen2"], f"mixed_precision:max_size={size},for={target}")
    formats = {w["format"] for w in cli.json("inspect", small)["weights"] if "proj.w" in w["name"]}
    assert len(formats) > 1
    cli.json("export", small, "-o", small.with_name("exported"), "--to", to)


@pytest.mark.parametrize(
    ("model", "arguments", "named"),
    [
        ("gpt2", "--for vllm", "Conv1D"),
        ("llama", "--for vllm --exclude *.0.self_attn.q_proj", "exclude both or neither"),
        ("llama", "--for gguf -a mixed_precision:exclude=*.down_proj", "from the quantizer too"),
        ("llama", "--for gguf -a hadamard", "leave out hadamard"),
        ("llama", "-a mixed_precision:codebook=trellis,bits=6/8", "a trellis has 2 to 5 bits"),
    ],
)
def test_a_search_refuses_what_it_could_not_deliver(
    cli, folders, tmp_path, model, arguments, named
):
    (tmp_path / "text").write_text(TEXT * 6)
    search = ["--dry-run", "--max-size", "200kB", "--data", tmp_path / "text"]
    assert named in cli.error("smash", folders[model], *search, *arguments.split())


def test_a_plan_keeps_its_target(cli, folders, tmp_path):
    plan, small = tmp_path / "plan.json", tmp_path / "small"
    (tmp_path / "text").write_text(TEXT * 6)
    smash = ["smash", folders["qwen2"], "-o", small, "--data", tmp_path / "text", "--context", 64]
    found = cli.json(*smash, "--max-size", "130kB", "--for", "vllm", "--save-plan", plan)
    assert not found["warnings"]
    cli.json(*smash, "-a", f"mixed_precision:plan={plan}")
    cli.json("export", small, "-o", tmp_path / "exported", "--to", "compressed-tensors")
    plan.write_text(plan.read_text().replace('"bits":8', '"bits":3'))
    assert "takes bits=4/8/16" in cli.error(*smash, "-a", f"mixed_precision:plan={plan}")


def sentence_piece(style):
    """A BPE with byte fallback, and with 320 tokens."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<s>", "</s>", "<unk>"]
    tokenizer.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=64, special_tokens=specials)
    )
    settings = json.loads(tokenizer.to_str())
    settings["model"]["vocab"] |= {f"<0x{byte:02X}>": 64 + byte for byte in range(256)}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    if style == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁")] * (style == "llama2") + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize(
    ("settings", "style"),
    [
        (
            TINY["llama-yarn"] | {"rope_parameters": TINY["qwen3-sliding-yarn"]["rope_parameters"]},
            "llama2",
        ),
        (TINY["mistral"], "mistral"),
        (TINY["gemma3"] | {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}, "gemma"),
        (TINY["qwen3-sliding-yarn"] | {"use_sliding_window": False}, None),
    ],
    ids=["llama2", "mistral", "gemma3", "qwen3"],
)
def test_the_family_in_other_runtimes(cli, bin_dir, tiny_model, tmp_path, settings, style):
    folder, small = (
        tiny_model(vocab_size=320 if style else 256, initializer_range=0.3, **settings),
        tmp_path / "small",
    )
    if style:
        sentence_piece(style).save(str(folder / "tokenizer.json"))
    cli.json("smash", folder, "-o", small, "-a", "rtn:bits=8,activations=float")
    cli.json("export", small, "-o", tmp_path / "folder", "--to", "compressed-tensors")
    subprocess.run([bin_dir / "logits", small, tmp_path / "logits", *map(str, IDS)], check=True)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "folder", dtype=torch.float32)
    with torch.no_grad():
        theirs = loaded(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(theirs, load_file(tmp_path / "logits")["whole"][0], rtol=0, atol=0.1)

    cli.json("smash", folder, "-o", small, "-a", "half")
    cli.json("export", small, "-o", tmp_path / "small.gguf", "--to", "gguf")
    if not (program := os.environ.get("TORCHSMASH_LLAMA_SIMPLE")):
        pytest.skip("set TORCHSMASH_LLAMA_SIMPLE to llama.cpp's llama-simple, to run the GGUF too")
    prompt = "The keeper of the lighthouse counted é ships."
    ours = subprocess.check_output(
        [cli.program, "generate", small, "--prompt", prompt, "--max-tokens", "24"]
    )
    theirs = subprocess.check_output([program, "-m", tmp_path / "small.gguf", "-n", "24", prompt])
    assert len(set(ours[len(prompt) :])) > 4
    assert theirs.endswith(ours.replace(b"\0", b""))  # It prints C strings.


def test_gguf_has_the_tokenizer(cli, hub_folder, tmp_path):
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.json("smash", folder, "-o", tmp_path / "small", "-a", "rtn:format=q4_0")
    cli.json("export", tmp_path / "small", "-o", tmp_path / "small.gguf", "--to", "gguf")
    fields = gguf.GGUFReader(tmp_path / "small.gguf").fields
    expected = gguf.SpecialVocab(folder, load_merges=True)
    assert fields["tokenizer.ggml.merges"].contents() == expected.merges
    assert fields["tokenizer.ggml.eos_token_id"].contents() == expected.special_token_ids["eos"]
    assert fields["tokenizer.ggml.pre"].contents() == "smollm"
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    assert fields["tokenizer.ggml.tokens"].contents() == sorted(vocabulary, key=vocabulary.get)


@pytest.mark.parametrize(
    ("model", "algorithms", "target", "cause"),
    [
        ("llama", "hadamard:include=*.1.mlp.up_proj rtn", "gguf", "rotates"),
        ("llama", "rtn:codebook=nf4,include=*.1.mlp.up_proj", "gguf", "codebook"),
        ("llama", "rtn:codebook=trellis,include=*.1.mlp.up_proj", "gguf", "trellis"),
        ("llama", "rtn:group_size=16,include=*.1.mlp.up_proj", "gguf", "multiples of 32"),
        ("llama", "structured:include=*.1.mlp.*", "float", "one width"),
        ("llama", "rtn static_activations:include=*.1.mlp.up_proj", "float", "fixed input range"),
        ("llama", "rtn low_rank:rank=4,include=*.1.mlp.up_proj", "compressed-tensors", "factors"),
        ("llama", "hqq:include=*.1.mlp.up_proj", "compressed-tensors", "offsets"),
        ("gpt2", "rtn:include=*.1.mlp.c_fc", "compressed-tensors", "Conv1D"),
    ],
)
def test_what_a_format_lacks_is_refused_by_layer(
    cli, folders, smash, model, algorithms, target, cause
):
    small = smash(folders[model], algorithms)
    result = cli.run("export", small, "-o", small.with_name("out"), "--to", target)
    assert result.returncode == 2
    assert ".1.mlp." in result.stderr and cause in result.stderr
    assert sorted(path.name for path in small.parent.iterdir()) == ["small", "text"]


def test_only_an_earlier_export_is_replaced(cli, folders, smash):
    small = smash(folders["llama"], "rtn")
    assert "other files" in cli.error("export", small, "-o", folders["llama"], "--to", "float")
    assert "--force" in cli.error("export", small, "-o", small.with_name("text"), "--to", "gguf")
    for target in ("compressed-tensors", "float"):
        cli.json("export", small, "-o", small.with_name("out"), "--to", target)
    assert "quantization_config" not in (small.with_name("out") / "config.json").read_text()
    (small.with_name("out") / "notes.txt").touch()
    assert "other files" in cli.error(
        "export", small, "-o", small.with_name("out"), "--to", "float"
    )


def test_the_chat_template_is_kept(cli, tiny_model, smash):
    folder, template = tiny_model(), "{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    small = smash(folder, "rtn")
    for target in ("float", "gguf"):
        cli.json("export", small, "-o", small.with_name(target), "--to", target)
    assert AutoTokenizer.from_pretrained(small.with_name("float")).chat_template == template
    fields = gguf.GGUFReader(small.with_name("gguf")).fields
    assert fields["tokenizer.chat_template"].contents() == template


def test_named_templates_and_special_tokens_are_kept(cli, tiny_model, smash):
    folder = tiny_model()
    templates = [{"name": name, "template": name.upper()} for name in ("tools", "default")]
    for name, settings in {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": templates,
        },
        "generation_config": {"eos_token_id": [0, 7, 9]},
        "special_tokens_map": {"pad_token": "a"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    small = smash(folder, "rtn")
    for target in ("float", "gguf"):
        cli.json("export", small, "-o", small.with_name(target), "--to", target)
    assert AutoTokenizer.from_pretrained(small.with_name("float")).pad_token == "a"
    fields = gguf.GGUFReader(small.with_name("gguf")).fields
    keys = gguf.Keys.Tokenizer
    assert [fields[key].contents() for key in (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID)] == [0, 7, 9]
    assert fields[keys.CHAT_TEMPLATE].contents() == "DEFAULT"
    assert fields[keys.CHAT_TEMPLATE_N.format(name="tools")].contents() == "TOOLS"
    assert fields[keys.CHAT_TEMPLATES].contents() == ["tools"]


def test_gguf_takes_its_special_tokens_and_templates_as_the_converter_does(cli, tiny_model, smash):
    folder = tiny_model(vocab_size=264)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"bos_token": "<start>", "eos_token": "<end>"})
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(folder)
    small = smash(folder, "rtn")
    for target in ("float", "gguf"):
        cli.json("export", small, "-o", small.with_name(target), "--to", target)
    fields = gguf.GGUFReader(small.with_name("gguf")).fields
    expected = gguf.SpecialVocab(folder).special_token_ids
    for role in ("bos", "eos"):
        assert fields[f"tokenizer.ggml.{role}_token_id"].contents() == expected[role] > 0
    assert fields["tokenizer.chat_template.tool_use"].contents() == "{{ 2 }}"
    exported = AutoTokenizer.from_pretrained(small.with_name("float"))
    assert exported.chat_template == tokenizer.chat_template


def test_compressed_tensors_suits_vllm(cli, folders, smash):
    def export(algorithms):
        small = smash(folders["llama"], algorithms)
        return "export", small, "-o", small.with_name("out"), "--to", "compressed-tensors"

    words = export("rtn:bits=8")
    cli.json(*words)
    config = json.loads((words[3] / "config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    assert "k_proj" in cli.error(*export("rtn:exclude=*.k_proj"))
    assert "32, 64 or 128" in cli.error(*export("rtn:group_size=16"))
