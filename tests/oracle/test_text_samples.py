"""A program that carries its tokenizer must get the inputs that transformers makes of a text."""

import json
import random

import pytest
import torch
from transformers import AutoTokenizer

LENGTH = 16


class Given(torch.nn.Module):
    def forward(self, input_ids, attention_mask, token_type_ids):
        return (
            torch.stack([input_ids, attention_mask, token_type_ids])
            .float()
            .movedim(0, 1)
            .flatten(1)
        )


class Expected(Given):
    def __init__(self, inputs):
        super().__init__()
        self.register_buffer("result", super().forward(*inputs))

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.result + 0 * super().forward(input_ids, attention_mask, token_type_ids)


def random_lines(count):
    words = random.Random(0)
    vocabulary = ["Café", "ships,", "counted", "1,204", "模型", "unbelievably"]
    return [" ".join(words.choices(vocabulary, k=words.randint(1, 9))) for _ in range(count)]


@pytest.mark.parametrize("model_id", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("form", ["lines", "pairs", "json"])
def test_ids_masks_and_types(cli, hub_folder, tmp_path, model_id, form):
    tokenizer = AutoTokenizer.from_pretrained(
        hub_folder(model_id, ["config.json", "tokenizer.json"])
    )
    lines = random_lines(60)
    samples = lines[:30] if form == "lines" else list(zip(lines[:30], lines[30:], strict=True))
    settings = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    batch = tokenizer(samples, return_token_type_ids=True, return_tensors="pt", **settings)
    inputs = tuple(batch[name] for name in ("input_ids", "attention_mask", "token_type_ids"))
    files = {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"pad_token": tokenizer.pad_token}),
    }
    extra_files = {"torchsmash.json": json.dumps({"attachments": files})}
    torch.jit.trace(Given(), inputs).save(tmp_path / "given.pt", _extra_files=extra_files)
    torch.jit.trace(Expected(inputs), inputs).save(tmp_path / "expected.pt")
    line_of = {
        "lines": str,
        "pairs": "\t".join,
        "json": lambda pair: json.dumps({"text": pair[0], "text_pair": pair[1]}),
    }[form]
    (tmp_path / "text").write_text("\n\n".join(map(line_of, samples)))

    data = ["--data", tmp_path / "text", "--context", LENGTH, "--batch-size", 30]
    result = cli.json(
        "eval", tmp_path / "given.pt", tmp_path / "expected.pt", *data, "--metrics", "mse"
    )
    assert result["models"][1]["metrics"]["mse"]["value"] == 0
    assert "tokenizer" in cli.error("eval", tmp_path / "expected.pt", "--data", tmp_path / "text")
