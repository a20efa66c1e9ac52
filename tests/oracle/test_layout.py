"""The rules on the source tree that docs/architecture.md states."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("kernels", "torchsmash")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".h", ".cpp", ".cu")
}
# Each counts as a file of the last folder in its library.
UMBRELLA_HEADERS = {
    "torchsmash/runtime.h": "torchsmash/runtime/",
    "torchsmash/torchsmash.h": "torchsmash/report/",
    "torchsmash/hub.h": "torchsmash/hub/export/",
}


def folders_in_order():
    page = (ROOT / "docs/architecture.md").read_text()
    names = re.findall(r"^\| `([\w/]+/)` \|", page, re.MULTILINE)
    return [name if name.startswith("kernels/") else f"torchsmash/{name}" for name in names]


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_a_folder_includes_only_those_before_it():
    folders = folders_in_order()

    def place(name):
        own = [folder for folder in folders if name.startswith(folder)]
        assert own, f"docs/architecture.md does not list the folder of {name}"
        return folders.index(max(own, key=len))

    upward = [
        (name, included)
        for name, text in SOURCES.items()
        if name not in UMBRELLA_HEADERS
        for included in re.findall(r'#include "((?:kernels|torchsmash)/.+)"', text)
        if place(UMBRELLA_HEADERS.get(included, included)) > place(name)
    ]
    assert upward == []


def test_kernels_use_nothing_of_libtorch():
    assert not any(
        name.startswith("kernels/") for name in files_with(r"#include <(ATen|c10|torch)/")
    )


def test_only_torchscript_and_its_backend_name_jit():
    allowed = ("torchsmash/torchscript/", "torchsmash/model/backends/torchscript")
    others = {name for name in files_with(r"jit::|/jit/") if not name.startswith(allowed)}
    assert others == {"torchsmash/model/model.h"}


def test_few_files_ask_which_kind_a_model_is():
    askers = files_with(r"(?<!bool )(?<!bool Model::)\bis_script\(|\bcode_in\((?!const)")
    assert 0 < len(askers) <= 4, askers


def test_few_files_test_for_a_particular_algorithm():
    testers = files_with(r"""(contains\(|[!=]= )(\w+::kName\b|"(rtn|gptq|hadamard|static_act))""")
    assert 0 < len(testers) <= 4, testers
