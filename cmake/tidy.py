"""Runs clang-tidy on the project's sources in a build folder's compilation database.

Reading LibTorch's headers is most of its time, so the files that share their flags are checked
together. Only those that define the same name are kept apart. A unity file of the build stands for
its sources.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The name of a type, alias, macro, function or constant that starts at a line's first column.
DEFINITION = re.compile(
    r"^(?:(?:class|struct|enum class|using|#define) (\w+)\b(?!::)"
    r"|(?!namespace)\w[\w:<>,&* ]* (\w+)(?:\(| =))",
    re.MULTILINE,
)


def sources_in(file: Path) -> list[Path]:
    if file.parent.name != "Unity":
        return [file]
    return [Path(name).resolve() for name in re.findall(r'#include "(.+)"', file.read_text())]


def without_clashes(files: list[Path]) -> list[list[Path]]:
    parts: list[tuple[list[Path], set[str]]] = []
    for file in files:
        text = "".join(source.read_text() for source in sources_in(file))
        names = {"".join(found) for found in DEFINITION.findall(text)} - {"namespace"}
        if all(names & taken for _, taken in parts):
            parts.append(([], set()))
        members, taken = next(part for part in parts if not names & part[1])
        members.append(file)
        taken |= names
    return [members for members, _ in parts]


def groups_of(build: Path, prefixes: list[Path]) -> list[list[Path]]:
    groups = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        sources = sources_in(file)
        if sources[0].suffix != ".cpp" or sources[0].is_relative_to(build):
            continue
        if any(source.is_relative_to(p.resolve()) for source in sources for p in prefixes):
            flags = entry["command"].split(" -o ")[0]
            groups[sources[0].relative_to(ROOT).parts[0], flags].append(file)
    parts = [part for files in groups.values() for part in without_clashes(files)]
    return sorted(parts, key=len, reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build", type=Path)
    parser.add_argument("only", type=Path, nargs="*", default=[ROOT], help="files or folders")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    program = Path(sys.executable).with_name("clang-tidy")

    def passes(files: list[Path]) -> bool:
        # -Xclang puts them after the precompiled header, which must come first.
        others = [
            f"--extra-arg={a}" for f in files[1:] for a in ("-Xclang", "-include", "-Xclang", f)
        ]
        command = [str(program), "-p", str(arguments.build), "--quiet", str(files[0]), *others]
        return subprocess.run(command).returncode == 0

    groups = groups_of(arguments.build.resolve(), arguments.only)
    if not groups:
        sys.exit("the build compiles no such files")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        sys.exit(0 if all(list(pool.map(passes, groups))) else "clang-tidy found faults")


if __name__ == "__main__":
    main()
