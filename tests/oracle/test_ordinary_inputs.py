"""Files as other programs write them are read, or refused with their cause."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file


def scores(cli, model, data, *more):
    result = cli.json("eval", model, "--data", data, "--metrics", "perplexity", *more)
    perplexity = result["models"][0]["metrics"]["perplexity"]
    return perplexity["value"], perplexity["protocol"]["scored"]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_json_lines_are_scored_by_their_text(cli, tiny_model, tmp_path):
    model, texts = tiny_model(), ['One "quoted" line.', "Ünïcode\tand a tab."]
    (tmp_path / "plain").write_text("\n\n".join(texts))
    (tmp_path / "lines").write_text("".join(json.dumps({"id": 1, "text": t}) + "\n" for t in texts))
    assert scores(cli, model, tmp_path / "lines") == scores(cli, model, tmp_path / "plain")
    refused = {b'{"prompt": "a"}\n{"prompt": "b"}\n': "text", b"PAR1\x15\x04\x00PAR1": "Parquet"}
    for content, cause in refused.items():
        (tmp_path / "other").write_bytes(content)
        assert cause in cli.error("eval", model, "--data", tmp_path / "other")


def test_a_huge_binary_file_is_refused_by_its_start(cli, tiny_model, tmp_path):
    with (tmp_path / "binary").open("wb") as file:
        file.truncate(1 << 40)  # It takes no disk, and no machine could read it whole.
    assert "binary" in cli.error("eval", tiny_model(), "--data", tmp_path / "binary")


def test_the_start_of_a_long_text_scores_like_a_short_one(cli, tiny_model, random_text, tmp_path):
    (tmp_path / "long").write_text(random_text.read_text() * 100)
    model, most = tiny_model(), ["--max-tokens", 64]
    assert scores(cli, model, tmp_path / "long", *most) == scores(cli, model, random_text, *most)


def test_a_failed_read_is_an_error(cli, tiny_model):
    # This file opens, and reading its start fails.
    assert "cannot read" in cli.run("eval", tiny_model(), "--data", "/proc/self/mem").stderr


def test_tokens_that_only_the_tokenizers_config_lists(cli, tiny_model, tmp_path):
    folder, text = tiny_model(vocab_size=264), "one<|turn|>two<|turn|>"
    token = {"content": "<|turn|>", "special": True, "normalized": False}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {"256": token}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "text").write_text(text)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert scores(cli, folder, tmp_path / "text")[1] == len(expected) - 1 == 7


def test_a_model_that_is_not_causal_is_refused(cli, tiny_model):
    folder = tiny_model()
    edit(folder / "config.json", is_causal=False)
    assert "is_causal" in cli.error("generate", folder, "--prompt", "a")


@pytest.fixture
def photos(tmp_path):
    """The words that score a classifier of ten classes on three folders of `.jfif` files."""
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 10)
    torch.jit.script(torch.nn.Sequential(*layers).eval()).save(tmp_path / "model")
    for name in ("cat", "dog", "eel"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (9, 7)).save(tmp_path / "photos" / name / "1.jfif", "JPEG")
    return ["eval", tmp_path / "model", "--data", tmp_path / "photos", "--metrics", "accuracy"]


def test_class_names_must_be_as_many_as_the_models_classes(cli, photos, tmp_path):
    assert "names 3 classes, and the model has 10" in cli.run(*photos).stderr
    rows = "file,label\ncat/1.jfif,0E+00\ndog/1.jfif,1\neel/1.jfif,9\n"
    (tmp_path / "photos" / "labels.csv").write_text(rows)
    assert cli.json(*photos)["models"][0]["metrics"]["accuracy"]["protocol"]["scored"] == 3


def test_a_processor_that_is_nested(cli, photos, tmp_path):
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 5, "width": 6}}
    (tmp_path / "clip").mkdir()
    nested = {"processor_class": "CLIPProcessor", "image_processor": settings}
    (tmp_path / "clip" / "processor_config.json").write_text(json.dumps(nested))
    result = cli.json(*photos[:-1], "latency", "--processor", tmp_path / "clip")
    assert result["models"][0]["metrics"]["latency"]["protocol"]["input_shape"] == [1, 3, 5, 6]


def test_the_export_script_keeps_a_classifiers_head(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, num_labels=3, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "pairs").write_text("a b\tc\n")
    script = Path(__file__).parents[2] / "examples" / "export_torchscript.py"
    command = [sys.executable, script, tmp_path, tmp_path / "out.pt"]
    subprocess.run([*command, "--data", tmp_path / "pairs"], check=True)
    inputs = [x for _, x in sorted(load_file(tmp_path / "out.data.safetensors").items())]
    expected = model(**tokenizer("a b", "c", return_tensors="pt")).logits
    torch.testing.assert_close(torch.jit.load(tmp_path / "out.pt")(*inputs)["logits"], expected)

    edit(tmp_path / "config.json", architectures=["BertForNothing"])
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    assert "BertForNothing" in refusal and "Traceback" not in refusal


def test_the_export_script_keeps_a_detectors_heads(tmp_path):
    pytest.importorskip("torchvision", reason="the script needs torchvision for images")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 5}
    config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    processor.save_pretrained(tmp_path)
    script = Path(__file__).parents[2] / "examples" / "export_torchscript.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "out.pt"], check=True)
    pixels = torch.randn(3, 3, 32, 32)
    expected = {key: model(pixels)[key] for key in ("logits", "pred_boxes")}
    torch.testing.assert_close(torch.jit.load(tmp_path / "out.pt")(pixels), expected)
