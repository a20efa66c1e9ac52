"""Whisper must give transformers' greedy transcripts."""

import copy
import shutil
import subprocess
import wave

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torchmetrics.functional.text import word_error_rate

RATE, SECONDS, WORDS = 16000, 3, 60
END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_SPEECH, NO_TIMESTAMPS = range(WORDS, WORDS + 7)
SENTENCES = [
    "The keeper of the lighthouse wrote a letter to his sister.",
    "Please close the window before you leave the house.",
    "How many people live in the city today?",
]


def write_wave(path, samples, rate=RATE):
    """`samples` are floats of shape [time] or [time, channels]."""
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return path


def tones(seconds, seed, rate=RATE):
    """A new chord four times a second, in steps that 16 bits hold."""
    time = np.arange(int(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(100, 3000, (int(4 * seconds) + 1, 3))
    fade = np.sin(4 * np.pi * time) ** 2
    sound = fade * np.sin(2 * np.pi * pitches[(4 * time).astype(int)].T * time).sum(0) / 8
    return (np.round(sound * 32768) / 32768).astype(np.float32)


class TinyWhisper:
    """A random model with windows of three seconds, whose words are w0, w1 and so on."""

    def __init__(self, folder):
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
        ids = {"eos_token_id": END, "bos_token_id": END, "pad_token_id": END}
        ids |= {"decoder_start_token_id": START, "begin_suppress_tokens": [END]}
        config = transformers.WhisperConfig(
            vocab_size=NO_TIMESTAMPS + 2 + 50 * SECONDS,
            d_model=64,
            max_source_positions=50 * SECONDS,
            max_target_positions=24,
            init_std=0.15,
            tie_word_embeddings=False,
            **{f"{side}coder_{key}": size for side in ("en", "de") for key, size in sizes.items()},
            **ids,
        )
        torch.manual_seed(0)
        self.model = transformers.WhisperForConditionalGeneration(config).eval()
        self.model.proj_out.weight.data[NO_TIMESTAMPS:] *= 0.3  # Words must outweigh them.
        self.model.generation_config = transformers.GenerationConfig(
            is_multilingual=True,
            lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
            task_to_id={"transcribe": TRANSCRIBE},
            no_timestamps_token_id=NO_TIMESTAMPS,
            max_initial_timestamp_index=50,
            suppress_tokens=[3, START, ENGLISH, GERMAN, TRANSCRIBE, NO_SPEECH],
            max_length=24,
            **ids,
        )
        self.extractor = transformers.WhisperFeatureExtractor(chunk_length=SECONDS)
        tokenizer = Tokenizer(models.BPE({f"Ġw{i}": i for i in range(WORDS)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.decoder = decoders.ByteLevel()
        self.folder = folder
        self.model.save_pretrained(folder)
        self.extractor.save_pretrained(folder)
        tokenizer.save(str(folder / "tokenizer.json"))

    def generate(self, sound, **options):
        whole = {"truncation": False, "padding": "longest"} if len(sound) > SECONDS * RATE else {}
        features = self.extractor(sound, sampling_rate=RATE, return_tensors="pt", **whole)
        return self.model.generate(features.input_features, task="transcribe", **options)

    def words(self, sound, **options):
        return [token for token in self.generate(sound, **options)[0].tolist() if token < END]


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens if token < END)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyWhisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def clips(tmp_path):
    sounds = [tones(1 + i / 5, i) for i in range(10)]
    return {write_wave(tmp_path / "clips" / f"{i}.wav", x): x for i, x in enumerate(sounds)}


def texts(cli, *arguments):
    return [result["text"] for result in cli.json("transcribe", *arguments)["transcripts"]]


@pytest.mark.parametrize("language", [None, "de"])
def test_a_batch_of_clips(cli, tiny, clips, language):
    expected = [text_of(tiny.words(sound, language=language)) for sound in clips.values()]
    assert len(set(expected)) > 5
    assert texts(cli, tiny.folder, *clips, *["--language", language] * bool(language)) == expected


def test_chunks_that_agree_only_by_chance_lose_no_words(cli, tiny, tmp_path):
    sound = tones(1, 0)
    chunk = np.concatenate([sound, np.zeros(2 * RATE, np.float32)])
    twice = write_wave(tmp_path / "twice.wav", np.concatenate([chunk, sound, 0 * sound]))
    second = np.concatenate([0 * sound, sound, 0 * sound])
    assert texts(cli, tiny.folder, twice) == [text_of(tiny.words(chunk) + tiny.words(second))]


def test_timestamps(cli, tiny, tmp_path):
    sound = tones(12, 1)
    (segments,) = tiny.generate(sound, return_timestamps=True, return_segments=True)["segments"]
    expected = [(float(s["start"]), text_of(s["tokens"].tolist())) for s in segments]
    file = write_wave(tmp_path / "long.wav", sound)
    (result,) = cli.json("transcribe", tiny.folder, file, "--timestamps")["transcripts"]
    assert len(result["segments"]) > 3
    assert [(segment["start"], segment["text"]) for segment in result["segments"]] == [
        (pytest.approx(min(start, 12)), text) for start, text in expected if text
    ]
    assert cli.run("transcribe", tiny.folder, file, "--timestamps").stdout.startswith("[0:00:0")


def beam_search(tiny, sound, beams):
    """The search of Radford et al. 2022, on transformers' model in float64, with no cache."""
    model, prompt = copy.deepcopy(tiny.model).double(), [START, GERMAN, TRANSCRIBE, NO_TIMESTAMPS]
    features = tiny.extractor(
        sound, sampling_rate=RATE, return_tensors="pt"
    ).input_features.double()
    live, finished = [(0.0, [])], []
    while len(finished) < beams and len(prompt + live[0][1]) < model.config.max_target_positions:
        ids = torch.tensor([prompt + tokens for _, tokens in live])
        logits = model(features.expand(len(ids), -1, -1), decoder_input_ids=ids).logits[:, -1]
        logits[:, model.generation_config.suppress_tokens + [END] * (not live[0][1])] = -np.inf
        longer = [
            (score + gain, [*tokens, token])
            for (score, tokens), gains in zip(live, logits.log_softmax(1).tolist(), strict=True)
            for token, gain in enumerate(gains)
        ]
        live = []
        for score, tokens in sorted(longer, reverse=True):
            if len(live) < beams:
                (finished if tokens[-1] == END else live).append((score, tokens))
    return max(finished or live, key=lambda found: found[0] / len(found[1]))[1]


@torch.no_grad()
def test_beam_search(cli, clips, tmp_path):
    tiny = TinyWhisper(tmp_path / "model")
    head = tiny.model.proj_out.weight
    head[END] = 1.3 * head[9].roll(1)  # With this row, some transcripts end before the limit.
    tiny.model.save_pretrained(tiny.folder)
    found = [beam_search(tiny, sound, 3) for sound in clips.values()]
    assert len(set(map(len, found))) > 3
    expected = list(map(text_of, found))
    assert texts(cli, tiny.folder, *clips, "--language", "de", "--beam", 3) == expected
    assert texts(cli, tiny.folder, *clips, "--language", "de") != expected


def test_on_a_gpu(cli, on_gpu, tiny, clips):
    some = [tiny.folder, *list(clips)[:2], "--beam", 2]
    assert texts(cli, *some, *on_gpu) == texts(cli, *some)


def test_silence_stereo_and_bad_files(cli, tiny, tmp_path):
    sound = tones(2, 0)
    silent = write_wave(tmp_path / "silent.wav", np.zeros(5 * RATE))
    stereo = write_wave(tmp_path / "stereo.wav", np.stack([2 * sound, 0 * sound], 1))
    assert texts(cli, tiny.folder, silent, stereo) == ["", text_of(tiny.words(sound))]
    (tmp_path / "empty.wav").touch()
    assert "empty.wav" in cli.error("transcribe", tiny.folder, tmp_path / "empty.wav")
    result = cli.run("transcribe", tiny.folder, tmp_path / "empty.wav", stereo)
    assert (result.returncode, result.stdout) == (2, f"{stereo}: {text_of(tiny.words(sound))}\n")
    assert "de, en" in cli.error("transcribe", tiny.folder, stereo, "--language", "german")
    assert "speech model" in cli.error("generate", tiny.folder, "--prompt", "a")


def test_word_error_rates(cli, tiny, clips, tmp_path):
    folder, small = tmp_path / "clips", tmp_path / "small"
    cli.json("smash", tiny.folder, "-o", small, "--data", folder, "-a", "gptq:bits=3")
    original, compressed = texts(cli, tiny.folder, *clips), texts(cli, small, *clips)

    def rates(metric):
        models = cli.json("eval", tiny.folder, small, "--data", folder, "--metrics", metric)[
            "models"
        ]
        return [model["metrics"]["wer"]["value"] for model in models]

    pairwise = word_error_rate(compressed, original).item()
    assert pairwise > 0
    assert rates("wer") == pytest.approx([0, pairwise])
    alone = ["eval", tiny.folder, "--data", folder, "--metrics"]
    assert "second model" in cli.error(*alone, "WER:name=errors")
    labels = [" ".join(text.split()[::2]) for text in original]
    lines = [f'{f.name},"{text.upper()}, w1."' for f, text in zip(clips, labels, strict=True)]
    (folder / "labels.csv").write_text("\n".join(["file,label", *lines]))
    labels = [text + " w1" for text in labels]
    assert rates("wer") == pytest.approx(
        [word_error_rate(x, labels) for x in (original, compressed)]
    )
    assert rates("wer:against=original") == pytest.approx([0, pairwise])
    assert "second model" in cli.error(*alone, "wer:against=original")


def test_a_16_bit_checkpoint_keeps_its_type_and_exports(cli, tiny, clips, tmp_path):
    half, small = shutil.copytree(tiny.folder, tmp_path / "half"), tmp_path / "small"
    copy.deepcopy(tiny.model).half().save_pretrained(half)
    report = cli.json("smash", half, "-o", small, "--data", tmp_path / "clips", "-a", "gptq:bits=8")
    assert report["original_bytes"] == 2 * tiny.model.num_parameters()
    assert "--to float" in cli.error("export", small, "-o", tmp_path / "x.gguf", "--to", "gguf")
    cli.json("export", small, "-o", tmp_path / "float", "--to", "float")
    exported = copy.copy(tiny)
    exported.model = type(tiny.model).from_pretrained(tmp_path / "float")
    assert texts(cli, tmp_path / "float", *clips) == [
        text_of(exported.words(x)) for x in clips.values()
    ]


def test_a_search_keeps_the_word_error_rate(cli, tiny, clips, tmp_path):
    arguments = ["--data", tmp_path / "clips", "--max-drop", "wer=0.3", "-a", "rtn"]
    quality = cli.json("smash", tiny.folder, "-o", tmp_path / "small", *arguments)["search"][
        "quality"
    ]
    assert (quality["metric"], quality["original"]) == ("wer", 0)
    assert quality["value"] <= 0.3
    refusal = cli.error("smash", tiny.folder, "--dry-run", *arguments, "--for", "gguf")
    assert "only a language model" in refusal


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng must speak the sentences")
def test_the_real_model(cli, hub_folder, tmp_path):
    names = ["config.json", "generation_config.json", "preprocessor_config.json"]
    folder = hub_folder("openai/whisper-tiny", [*names, "tokenizer.json", "model.safetensors"])
    files = [tmp_path / f"{i}.wav" for i in range(len(SENTENCES))]
    for file, sentence in zip(files, SENTENCES, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", file, sentence], check=True)
    cli.json("smash", folder, "-o", tmp_path / "small")
    for model, beams in ((folder, 1), (tmp_path / "small", 1), (tmp_path / "small", 4)):
        results = cli.json("transcribe", model, *files, "--beam", beams)["transcripts"]
        assert {result["language"] for result in results} == {"en"}
        assert word_error_rate([result["text"] for result in results], SENTENCES) < 0.3

    # The first recording has speech in the overlap of its chunks, and the second a noisy pause.
    sounds = []
    for file in files:
        with wave.open(str(file)) as sound:
            rate = sound.getframerate()
            sounds.append(np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 32768)
    for pauses in ((18, 1), (28, 1)):
        first, second = (np.random.default_rng(0).normal(0, 2e-4, n * rate) for n in pauses)
        parts = [sounds[0], first, sounds[1], second, sounds[2], second, second, second]
        (text,) = texts(cli, folder, write_wave(files[0], np.concatenate(parts), rate))
        assert text.startswith("The keeper")
        assert text.endswith(" ".join(["his sister.", *SENTENCES[1:]]))
