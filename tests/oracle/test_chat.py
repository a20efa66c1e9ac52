"""Chat prompts must be those of `apply_chat_template`, and sampling that of transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from reference_logits import reference
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
TURNS = [" Is {text} \n", "\u2003<think>\nhm\n</think>\n\n Yes. ", "Wirklich? é\t", "Ja", " Why "]


@pytest.fixture
def smollm(hub_folder):
    return hub_folder(SMOLLM, [*FILES, "model.safetensors"])


def messages_of(system, turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return [{"role": "system", "content": system}] * (system is not None) + messages


def test_each_known_template(bin_dir, tiny_model):
    templates = sorted(
        Path(os.environ.get("TORCHSMASH_DATA", ""), "chat-templates").glob("*.jinja")
    )
    if not templates:
        pytest.skip("set TORCHSMASH_DATA to a folder with chat-templates/*.jinja")
    folder, tokens = tiny_model(), {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    for file in templates:
        template = file.read_text()
        (folder / "chat_template.jinja").write_text(template)
        systems = (
            [None, " Be brief.\n"] if "system" in template or "role'] +" in template else [None]
        )
        chats = [(system, TURNS[:count]) for system in systems for count in (1, 5)]
        ours = subprocess.check_output([bin_dir / "chat_prompts", folder, json.dumps(chats)])
        expected, _ = render_jinja_template(
            [messages_of(*chat) for chat in chats],
            chat_template=template,
            add_generation_prompt=True,
            **tokens,
        )
        assert json.loads(ours) == expected, file.name


def test_a_conversation(cli, smollm):
    tokenizer, model = AutoTokenizer.from_pretrained(smollm), reference(smollm)
    questions, turns = ["What is the capital of France?", "And of Italy?"], []
    arguments = ["--chat", "--max-tokens", 12, "--json"]
    lines = cli.run(
        "generate", smollm, *arguments, input="\n\n".join(questions)
    ).stdout.splitlines()
    for question, line in zip(questions, lines, strict=True):
        result, messages = json.loads(line), messages_of(None, [*turns, question])
        options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": False}
        assert result["prompt"] == tokenizer.apply_chat_template(
            messages, tokenize=False, **options
        )
        ids = tokenizer.apply_chat_template(messages, **options)
        reply = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        assert result["text"] == tokenizer.decode(reply, skip_special_tokens=True)
        turns += [question, result["text"]]


def test_a_plain_prompt_that_ends_at_once_gets_a_hint(cli, tiny_model):
    folder = tiny_model()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(256)]}))
    assert "--chat" not in cli.run("generate", folder, "--prompt", "a").stderr
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert "--chat" in cli.run("generate", folder, "--prompt", "a").stderr


def test_an_unknown_template_is_refused_unless_its_format_is_named(cli, tiny_model):
    folder = tiny_model()
    chat = ["generate", folder, "--chat", "--prompt", "Hi", "--system", "S", "--max-tokens", 1]
    assert "has no chat_template" in cli.error(*chat)
    (folder / "chat_template.jinja").write_text("<|im_start|>{{ messages }}")
    assert "--chat-template" in cli.error(*chat)
    assert "bos_token" in cli.error(*chat, "--chat-template", "llama3")
    assert cli.json(*chat, "--chat-template", "ChatML")["prompt"] == (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("source", ["options", "generation_config"])
def test_sampling_keeps_to_the_likeliest_tokens(cli, tiny_model, source):
    folder, settings = tiny_model(), {"temperature": 0.7, "top_k": 12, "top_p": 0.6}
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    own = settings | {"do_sample": True} if source == "generation_config" else {}
    (folder / "generation_config.json").write_text(json.dumps(own | {"eos_token_id": []}))
    chat = ["--chat", "--chat-template", "chatml", "--prompt", "a", "--max-tokens", 150]
    result = cli.json("generate", folder, *chat, *([] if own else options))
    prompt = AutoTokenizer.from_pretrained(folder).backend_tokenizer.encode(result["prompt"]).ids
    logits = reference(folder)(torch.tensor([prompt + result["tokens"]])).logits[0]
    scores, tokens = logits[len(prompt) - 1 : -1].topk(12)
    chances = (scores / 0.7).softmax(1)
    is_allowed = chances.cumsum(1) - chances < 0.6
    is_drawn = tokens == torch.tensor(result["tokens"])[:, None]
    assert (is_drawn & is_allowed).any(1).all()
    expected = (chances[:, 0] / (chances * is_allowed).sum(1)).mean()
    assert is_drawn[:, 0].float().mean().item() == pytest.approx(expected.item(), abs=0.12)


def test_the_repetition_penalty(cli, tiny_model):
    folder = tiny_model()
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder).backend_tokenizer.encode("abc").ids])
    expected = reference(folder).generate(ids, max_new_tokens=30, repetition_penalty=1.5)[0, 3:]
    arguments = ["--prompt", "abc", "--max-tokens", 30, "--repetition-penalty", 1.5]
    assert cli.json("generate", folder, *arguments)["tokens"] == expected[expected > 0].tolist()
