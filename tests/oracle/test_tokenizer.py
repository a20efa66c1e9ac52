"""The tokenizer must give exactly the ids of the `tokenizers` package."""

import functools
import json
import random
import subprocess
import unicodedata
from collections.abc import Callable
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

HUB_MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "t5": "google-t5/t5-small",
    "flan-t5": "google/flan-t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}

QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

ACCENTS = (
    "Café naïve Ångström Tiếng Việt: ǻ ṩ q\u0307\u0323 \u212b \u0958 한국어 \u1100\u1161\u11a7"
)
SPACES = "\t\n\v\f\r\x1c\x1f \x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
SPECIALS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "[MASK]",
    "<mask>",
    "<s>",
    "</s>",
    "<unk>",
    "<left>",
    "<right>",
    "<both>",
    "<both><both>",
    "\u1e69!",
]


def random_text(alphabet: list[str], length: int) -> str:
    return "".join(random.Random(0).choices(alphabet, k=length))


def samples() -> dict[str, str]:
    characters = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]
    assigned = [c for c in characters if unicodedata.category(c) not in ("Cn", "Co")]
    marks = [c for c in assigned if unicodedata.combining(c)]
    composed = [c for c in assigned if unicodedata.decomposition(c)]
    prose = (
        "I'm sure they'LL say it's 1234567.89 dollars, or ½ of ٤٢ — isn'T it? WE'VE 'ſ\r\n\r\n"
        "def f(x):\n    return x**2  # square\n\n\n\ttabbed   \n"
    )
    return {
        "empty": "",
        "prose": prose,
        "accents": " ".join(
            [
                ACCENTS,
                unicodedata.normalize("NFC", ACCENTS),
                unicodedata.normalize("NFD", ACCENTS),
            ]
        ),
        "cjk": "模型压缩，使它更小。日本語のテキスト、カタカナ。한국어 문장 𠮷野家 一二三",
        "emoji": "ok 👍🏽 👨\u200d👩\u200d👧 🇳🇴 ❤\ufe0f!! 1\ufe0f\u20e3",
        "controls": "".join(f"a{chr(c)}b {chr(c)}{chr(c)} " for c in range(256)),
        "whitespace": random_text([*SPACES, " ", " ", "a", "1", "!"], 20_000),
        "special_tokens": random_text(
            [
                *SPECIALS,
                " ",
                "\u2003\n",
                "word",
                "<|",
                "|>",
                "s\u0307\u0323!",
                "\u0301",
            ],
            5_000,
        ),
        "random_mix": random_text([*prose, *ACCENTS, *SPACES, "'s", "the", "ing"], 50_000),
        "random_unicode": random_text(assigned + list(prose) * 500, 50_000),
        "random_marks": unicodedata.normalize("NFD", random_text(composed, 10_000))
        + random_text(marks + composed, 20_000),
        "long_words": "a" * 100_000 + " " * 100_000 + "ab" * 50_000 + "\u0301\u0323" * 20_000,
    }


SAMPLES = samples()


def with_pattern(pattern: str) -> Sequence:
    return Sequence(
        [
            Split(Regex(pattern), "isolated"),
            ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def trained() -> Tokenizer:
    """Merges learnt with no splitting, so that any wrong word boundary changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    lines = [text[i : i + 40] for text in SAMPLES.values() for i in range(0, 4000, 40)]
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def qwen2_style() -> Tokenizer:
    tokenizer = trained()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = with_pattern(QWEN2_PATTERN)
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return tokenizer


def llama3_style() -> Tokenizer:
    # Without its later merges, the vocabulary has words that only `ignore_merges` reaches.
    settings = json.loads(trained().to_str())
    settings["model"].update(ignore_merges=True, merges=settings["model"]["merges"][:1000])
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer.pre_tokenizer = with_pattern(LLAMA3_PATTERN)
    start = "<|begin_of_text|>"
    tokenizer.add_special_tokens([start])
    template = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def stripping_tokens() -> Tokenizer:
    tokenizer = qwen2_style()
    tokenizer.pre_tokenizer = Sequence([Digits(), ByteLevel(add_prefix_space=True)])
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=True),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("<both><both>", normalized=False),
            AddedToken("\u1e69!", normalized=True),
        ]
    )
    return tokenizer


def removing_splits() -> Tokenizer:
    tokenizer = trained()
    tokenizer.pre_tokenizer = Sequence(
        [
            Split(".", "removed"),
            Split(Regex(r"\p{Han}+|^\d|e*$"), "isolated"),
            Split(Regex(r"[^\t]+"), "removed", invert=True),
            Split(Regex(r"\s*"), "isolated"),
            ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def unknown_bytes() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([SAMPLES["prose"]], trainer)
    return tokenizer


def with_byte_fallback(model: models.Model, trainer: type[trainers.Trainer]) -> Tokenizer:
    """Knows some of the samples' characters, and spells the others in bytes."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    training = trainer(vocab_size=600, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([SAMPLES["prose"], ACCENTS, "a  b   c"], training)
    settings = json.loads(tokenizer.to_str())
    vocabulary = settings["model"]["vocab"]
    for token in (f"<0x{byte:02X}>" for byte in range(256)):
        if isinstance(vocabulary, dict):
            vocabulary[token] = len(vocabulary)
        else:
            vocabulary.append([token, 0])
    settings["model"].update(byte_fallback=True, unk_id=0, unk_token="<unk>", fuse_unk=True)
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def llama2_style() -> Tokenizer:
    tokenizer = with_byte_fallback(models.BPE(), trainers.BpeTrainer)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), tokenizer.normalizer])
    tokenizer.add_tokens([AddedToken("<left>", normalized=True)])
    return tokenizer


def mistral_style() -> Tokenizer:
    tokenizer = with_byte_fallback(models.BPE(), trainers.BpeTrainer)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def merging_splits() -> Tokenizer:
    tokenizer = with_byte_fallback(models.BPE(), trainers.BpeTrainer)
    tokenizer.pre_tokenizer = Sequence(
        [Split("▁", "merged_with_previous"), Split(Regex("[aeiou]"), "merged_with_next")]
    )
    return tokenizer


def unigram_with_bytes() -> Tokenizer:
    tokenizer = with_byte_fallback(models.Unigram(), trainers.UnigramTrainer)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = Metaspace(prepend_scheme="never")
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


DERIVED = {
    make.__name__: make
    for make in (
        qwen2_style,
        llama3_style,
        stripping_tokens,
        removing_splits,
        unknown_bytes,
        llama2_style,
        mistral_style,
        merging_splits,
        unigram_with_bytes,
    )
}


@pytest.fixture(scope="module")
def derived_file(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    folder = tmp_path_factory.mktemp("tokenizers")

    def build_once(name: str) -> Path:
        path = folder / f"{name}.json"
        if not path.exists():
            DERIVED[name]().save(str(path))
        return path

    return build_once


@pytest.fixture(params=[*HUB_MODELS, *DERIVED])
def tokenizer_file(request: pytest.FixtureRequest, derived_file: Callable[[str], Path]) -> Path:
    if request.param in DERIVED:
        return derived_file(request.param)
    folder: Path = request.getfixturevalue("hub_folder")(
        HUB_MODELS[request.param], ["tokenizer.json"]
    )
    return folder / "tokenizer.json"


@functools.cache
def oracle_of(tokenizer_file: Path) -> Tokenizer:
    return Tokenizer.from_file(str(tokenizer_file))


def assert_same(bin_dir: Path, tokenizer_file: Path, text_file: Path) -> None:
    run = subprocess.run(
        [bin_dir / "tokenize", tokenizer_file, text_file],
        capture_output=True,
        check=False,
        timeout=60,
    )
    assert run.returncode == 0, run.stderr
    ours = json.loads(run.stdout)
    oracle = oracle_of(tokenizer_file)
    ids = oracle.encode(text_file.read_bytes().decode(), add_special_tokens=False).ids
    assert ours["ids"] == ids
    # As lists, because pytest takes minutes to explain how two long strings differ.
    assert list(ours["decoded"]) == list(oracle.decode(ids, skip_special_tokens=False))
    assert ours["prefix"] + ours["suffix"] == oracle.encode("", add_special_tokens=True).ids


@pytest.mark.parametrize("sample", SAMPLES)
def test_sample(bin_dir: Path, tokenizer_file: Path, tmp_path: Path, sample: str) -> None:
    text_file = tmp_path / "text"
    text_file.write_bytes(SAMPLES[sample].encode())
    assert_same(bin_dir, tokenizer_file, text_file)


def test_wikitext(bin_dir: Path, tokenizer_file: Path, wikitext: Path) -> None:
    assert_same(bin_dir, tokenizer_file, wikitext)
