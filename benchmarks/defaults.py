"""Checks that both defaults keep their bound, on fresh inputs, for models that no test uses.

It needs scikit-learn for the tabular data, and espeak-ng and sox to speak the sentences.
"""

import argparse
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from program import export, print_row, run, score
from safetensors.torch import load_file, save_file
from sklearn import datasets

MAX_KL_DIVERGENCE, MIN_SQNR = 0.05, 20

# For each model, its kind of input and its outputs. Those that end in "logits" are class scores.
PRETRAINED = {
    "intfloat/e5-small-v2": ("text", [""]),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("text", [""]),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("text", ["logits"]),
    "distilbert/distilbert-base-cased-distilled-squad": ("text", ["start_logits", "end_logits"]),
    "dslim/bert-base-NER": ("text", ["logits"]),
    "google/flan-t5-small": ("text", ["logits"]),
    "facebook/dinov2-small": ("photos", [""]),
    "microsoft/resnet-50": ("photos", [""]),
    "openai/whisper-base": ("speech", [""]),
    "facebook/wav2vec2-base-960h": ("speech", ["logits"]),
}
SAMPLES = {"text": 128, "photos": 128, "speech": 16}
TABLES = {"breast_cancer": 2, "wine": 3, "diabetes": 1}  # With the width of their outputs.


@dataclass
class Subject:
    name: str
    model: Path
    samples: Path
    outputs: list[str]


def sentences_of(text: Path, count: int) -> list[str]:
    pieces = text.read_text(encoding="utf-8").replace("\n", " ").split(" . ")
    plain = [p.strip() + "." for p in pieces if 50 < len(p) < 130 and not set(p) & set("<=@(")]
    return plain[:: len(plain) // count][:count]


def speak(sentences: list[str], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for i, sentence in enumerate(sentences):
        speech = subprocess.run(
            ["espeak-ng", "--stdout"], input=sentence.encode(), capture_output=True, check=True
        )
        resample = ["sox", "-R", "-V1", "-t", "wav", "-", "-r", "16000", f"{folder}/{i:02}.wav"]
        subprocess.run(resample, input=speech.stdout, check=True)
    return folder


def train_on_table(name: str, width: int, work: Path) -> Subject:
    """A small network with its scaler folded into the first layer, so it takes the raw columns."""
    options = {"scaled": False} if name == "diabetes" else {}
    table, labels = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    torch.manual_seed(0)
    order = torch.randperm(len(table))
    rows, targets = torch.tensor(table).float()[order], torch.tensor(labels)[order]
    mean, deviation = rows.mean(0), rows.std(0)
    first = torch.nn.Linear(rows.size(1), 128)
    rest = [torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, width)]
    net = torch.nn.Sequential(first, torch.nn.ReLU(), *rest)
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        output = net((rows - mean) / deviation)
        if width == 1:
            loss = (output[:, 0] - targets / 100).square().mean()
        else:
            loss = torch.nn.functional.cross_entropy(output, targets)
        torch.autograd.backward(loss)
        optimizer.step()
    with torch.no_grad():
        first.bias.sub_(first.weight.div_(deviation) @ mean)
    torch.jit.trace(net.eval(), rows[:1]).save(work / f"{name}.pt")
    save_file({"input": rows}, work / f"{name}.data.safetensors")
    return Subject(name, work / f"{name}.pt", work / f"{name}.data.safetensors", [""])


def subjects(data: Path, work: Path, only: list[str]) -> Iterator[Subject]:
    def is_wanted(name: str) -> bool:
        return not only or any(word in name for word in only)

    text = data / "wikitext-2" / "wiki.test.raw"
    lines = work / "sentences.txt"
    lines.write_text("\n".join(sentences_of(text, SAMPLES["text"])), encoding="utf-8")
    speech = speak(sentences_of(text, SAMPLES["speech"]), work / "speech")
    inputs = {"text": lines, "photos": data / "photos", "speech": speech}
    for name, (kind, outputs) in PRETRAINED.items():
        if is_wanted(name):
            model = work / f"{Path(name).name}.pt"
            samples = export(name, model, inputs[kind], SAMPLES[kind], "--length", 48)
            yield Subject(name, model, samples, outputs)
    for name, width in TABLES.items():
        if is_wanted(name):
            yield train_on_table(name, width, work)


def worst_loss(subject: Subject, small: Path, fresh: Path) -> tuple[str, bool]:
    """As text, and whether it is within the bound."""
    are_logits = subject.outputs[0].endswith("logits")
    metric = "kl_divergence" if are_logits else "sqnr"
    values = []
    for output in subject.outputs:
        selection = ["--select-output", output] if output else []
        scores = score([subject.model, small], metric, "--data", fresh, *selection)
        values.append(scores[1][metric])
    if are_logits:
        return f"KL {max(values):.2g}", max(values) <= MAX_KL_DIVERGENCE
    return f"{min(values):.1f} dB", min(values) >= MIN_SQNR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with wikitext-2 and photos")
    parser.add_argument("work", type=Path, help="a folder, in which exported models are reused")
    parser.add_argument("only", nargs="*", help="parts of the names of the models to run")
    arguments = parser.parse_args()
    work = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    known, fresh, small = (work / name for name in ("known.st", "fresh.st", "small.pt"))
    missed = []
    print_row("model", "size", "loss", "size with data", "loss with data", "seconds with data")
    for subject in subjects(arguments.data, work, arguments.only):
        tensors = load_file(subject.samples)
        for first, path in enumerate((known, fresh)):
            save_file({key: values[first::2].clone() for key, values in tensors.items()}, path)
        cells = []
        for data in ([], ["--data", known]):
            report = run("smash", subject.model, "-o", small, *data)
            loss, is_within = worst_loss(subject, small, fresh)
            cells += [f"{report['file_bytes'] / report['original_file_bytes']:.1%}", loss]
            missed += [] if is_within else [subject.name]
        print_row(subject.name, *cells, f"{report['seconds']:.0f}")
    if missed:
        raise SystemExit(f"beyond the bound: {', '.join(missed)}")


if __name__ == "__main__":
    main()
