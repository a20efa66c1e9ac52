"""Compares Whisper's transcripts with transformers', or races CTranslate2 and whisper.cpp.

The recordings are those of spoken_text.py. The race needs the package ctranslate2, and the programs
of build_whisper_cpp.sh.
"""

import argparse
import csv
import re
import statistics
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from program import call, folder_of, print_row, run, smash

THREADS, BATCH, CLIPS_IN_A_ROUND = 2, 8, 20

Contender = Callable[[list[Path]], tuple[list[str], float]]
"""Returns the files' transcripts, and the seconds that they took after loading the model."""


def samples_of(file: Path) -> Any:
    with wave.open(str(file)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768)


def word_error_rate(transcripts: list[str], labels: list[str]) -> float:
    errors = words = 0
    for pair in zip(transcripts, labels, strict=True):
        heard, truth = (re.findall(r"\w+", text.lower().replace("'", "")) for text in pair)
        row = list(range(len(heard) + 1))
        for word in truth:
            above, row = row, [row[0] + 1]
            for i, other in enumerate(heard):
                row.append(min(above[i] + (word != other), above[i + 1] + 1, row[i] + 1))
        errors, words = errors + row[-1], words + len(truth)
    return errors / words


def ours(model: Path, *options: object) -> Contender:
    def transcribe(files: list[Path]) -> tuple[list[str], float]:
        result = run("transcribe", model, *files, *options)
        return [transcript["text"] for transcript in result["transcripts"]], result[
            "seconds_transcribing"
        ]

    return transcribe


def ctranslate2_int8(original: Path, work: Path, batch: int) -> Contender:
    import ctranslate2

    if not (folder := work / "ctranslate2").exists():
        converter = ctranslate2.converters.TransformersConverter(str(original))
        converter.convert(str(folder), quantization="int8")
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=THREADS)
    processor: Any = transformers.AutoProcessor.from_pretrained(original)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe(files: list[Path]) -> tuple[list[str], float]:
        # Its time leaves out the features, which it does not compute itself.
        features = processor(list(map(samples_of, files)), sampling_rate=16000, return_tensors="np")
        start, ids = time.monotonic(), []
        for first in range(0, len(files), batch):
            some = np.ascontiguousarray(features.input_features[first : first + batch])
            view = ctranslate2.StorageView.from_array(some)
            ids += [
                r.sequences_ids[0] for r in model.generate(view, [prompt] * len(some), beam_size=1)
            ]
        return processor.batch_decode(ids, skip_special_tokens=True), time.monotonic() - start

    return transcribe


def whisper_cpp(original: Path, work: Path, build: Path, kind: str) -> Contender:
    floats, model = work / "ggml-model.bin", work / f"ggml-{kind}.bin"
    if not floats.exists():
        filters = transformers.WhisperFeatureExtractor.from_pretrained(original).mel_filters.T
        (assets := work / "whisper" / "assets").mkdir(parents=True, exist_ok=True)
        np.savez(assets / "mel_filters.npz", mel_80=filters.astype(np.float32))
        converter = build / "source" / "whisper.cpp" / "models" / "convert-h5-to-ggml.py"
        call(sys.executable, converter, original, work, work)
    call(build / "bin" / "whisper-quantize", floats, model, kind)

    def transcribe(files: list[Path]) -> tuple[list[str], float]:
        greedy = ["--beam-size", 1, "--best-of", 1, "--no-fallback", "--no-timestamps"]
        command = [build / "bin" / "whisper-cli", "-m", model, "-t", THREADS, *greedy, *files]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        times = {
            k: float(v) / 1000 for k, v in re.findall(r"(\w+) time = +([\d.]+)", result.stderr)
        }
        return result.stdout.strip().split("\n"), times["total"] - times["load"]

    return transcribe


def race(original: Path, sound: Path, work: Path, build: Path) -> None:
    labels: dict[Path, str] = {}
    for folder in (sound / "clips", sound / "more-clips"):
        with (folder / "labels.csv").open(encoding="utf-8") as table:
            labels |= {folder / row["file"]: row["label"] for row in csv.DictReader(table)}
    contenders = {}
    for name, data in (("no data", []), ("calibrated", ["--data", sound / "calibration"])):
        if not (file := work / f"{name}.safetensors").exists():
            smash(original, file, "", *data)
        title = f"ours, {name}, {file.stat().st_size / 1e6:.0f} MB"
        contenders[title] = ours(file, "--language", "en", "--threads", THREADS)
    contenders |= {
        f"CTranslate2 int8, batches of {BATCH}": ctranslate2_int8(original, work, BATCH),
        "whisper.cpp Q8_0": whisper_cpp(original, work, build, "q8_0"),
    }
    files = list(labels)
    rounds = [
        {name: one(files[first : first + CLIPS_IN_A_ROUND]) for name, one in contenders.items()}
        for first in range(0, len(files), CLIPS_IN_A_ROUND)
    ]
    print_row("Program", "Word error rate", "Seconds", "Relative to ours", "To ours with data")
    for name in contenders:
        transcripts = [text for results in rounds for text in results[name][0]]
        rate = word_error_rate(transcripts, list(labels.values()))
        seconds = sum(results[name][1] for results in rounds)
        ratios = [
            statistics.median(results[name][1] / results[own][1] for results in rounds)
            for own in contenders
            if own.startswith("ours")
        ]
        print_row(name, f"{rate:.3f}", f"{seconds:.0f}", *(f"{ratio:.2f}" for ratio in ratios))


def compare(original: Path, sound: Path) -> None:
    pipeline: Any = transformers.pipeline("automatic-speech-recognition", str(original))
    greedy = {"num_beams": 1, "task": "transcribe"}
    cases: dict[str, tuple[list[Path], dict[str, Any], list[str]]] = {
        "clips": (sorted(sound.glob("clips/*.wav")), {}, []),
        "long, in chunks": ([sound / "long.wav"], {"chunk_length_s": 30}, []),
        "long, with timestamps": (
            [sound / "long.wav"],
            {"return_timestamps": True},
            ["--timestamps"],
        ),
    }
    for name, (files, theirs, options) in cases.items():
        expected = [
            pipeline(samples_of(f), generate_kwargs=greedy, **theirs)["text"].strip() for f in files
        ]
        actual, _ = ours(original, *options)(files)
        same = sum(a == b for a, b in zip(actual, expected, strict=True))
        print_row(name, f"{same} of {len(files)} equal", f"{word_error_rate(actual, expected):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Whisper model's id or folder")
    parser.add_argument("sound", type=Path, help="the folder from spoken_text.py")
    parser.add_argument("--race", type=Path, metavar="FOLDER", help="that of build_whisper_cpp.sh")
    arguments = parser.parse_args()
    original = folder_of(arguments.model)
    if arguments.race is None:
        return compare(original, arguments.sound)
    (work := arguments.sound / Path(arguments.model).name).mkdir(exist_ok=True)
    return race(original, arguments.sound, work, arguments.race)


if __name__ == "__main__":
    main()
