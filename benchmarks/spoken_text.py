"""Speaks WikiText-2's sentences with a Piper voice, as recordings for the speech benchmarks.

It needs piper-tts and sox, and writes clips/, more-clips/, calibration/ and long.wav.
"""

import argparse
import csv
import re
import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from program import call

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def sentences_by_folder(text: str) -> dict[str, list[str]]:
    """They have no digits and no names, whose spelling a transcript cannot tell."""
    pieces = text.replace("\n", " ").replace(" , ", ", ").split(" . ")
    plain = [piece + "." for piece in pieces if re.fullmatch(r"[A-Z][a-z, ]{80,220}", piece)]
    few = plain[:: len(plain) // 52][:52][::-1]
    rest = [sentence for sentence in plain if sentence not in few]
    return {
        "clips": few[:20],
        "calibration": few[20:],
        "more-clips": rest[:: len(rest) // 120][:120],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="wiki.test.raw")
    parser.add_argument("output", type=Path, help="a folder")
    arguments = parser.parse_args()
    hf_hub_download("rhasspy/piper-voices", VOICE + ".json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    spoken = arguments.output / "spoken.wav"
    for name, sentences in sentences_by_folder(arguments.text.read_text(encoding="utf-8")).items():
        folder = arguments.output / name
        folder.mkdir(parents=True, exist_ok=True)
        labels = [(f"{i:02}.wav", sentence) for i, sentence in enumerate(sentences)]
        for file, sentence in labels:
            with wave.open(str(spoken), "wb") as sound:
                voice.synthesize_wav(sentence, sound, without_noise)
            call("sox", "-R", spoken, folder / file, "gain", -3, "rate", 16000, "pad", 0.2, 0.4)
        with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows([("file", "label"), *labels])
    spoken.unlink()
    call("sox", *sorted(arguments.output.glob("clips/*.wav")), arguments.output / "long.wav")


if __name__ == "__main__":
    main()
