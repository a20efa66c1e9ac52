"""Counts the instructions of the CUDA kernels in their sm_90 machine code.

Usage: cuda_counts.py LIBRARY

A product's main loop is the shortest span from a backward branch to its target that holds a matrix
instruction. It has no loop inside, so counting each of its instructions once, taken or not, bounds
what a warp runs for a tile. Dequantization has no loop, and all of its code counts.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

Code = list[tuple[int, str]]

# The name of each `Format`, and the weights in its tile.
FORMATS = [
    ("4 bits", 4096),
    ("5 bits", 4096),
    ("8 bits", 2048),
    ("4 bits, 2:4", 4096),
    ("16 bits, 2:4", 2048),
]
LANES = 32
# Every group size runs the same code, so the limit for groups of 128 holds for 32 too.
MOST_IN_LOOP = 350
MOST_FOR_A_WEIGHT = 8


def disassemble(path: Path, architecture: str) -> dict[str, Code]:
    """Gives each function's instructions with their addresses."""
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    text = subprocess.check_output(
        ["cuobjdump", "-sass", "-arch", architecture, path],
        text=True,
        env=os.environ | {"PATH": tools},
    )
    _, *parts = re.split(r"Function : (\S+)", text)
    return {
        name: [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*?);", code)]
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


def loops_in(code: Code) -> list[Code]:
    branches = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", line), at) for at, line in code]
    spans = [(int(found[1], 16), at) for found, at in branches if found]
    return [[one for one in code if start <= one[0] <= end] for start, end in spans if start < end]


def main_loop_length(code: Code) -> int:
    multiplying = [
        loop for loop in loops_in(code) if any(re.search(r"\bHG?MMA\b", line) for _, line in loop)
    ]
    loop = min(multiplying, key=len)
    if len(loops_in(loop)) > 1:
        raise ValueError("the main loop holds another, so its length bounds nothing")
    return len(loop)


def main(library: Path) -> list[str]:
    """Prints the counts, and gives the limits that are passed."""
    functions = disassemble(library, "sm_90a")
    faults = [
        f"{name} spills"
        for name, code in functions.items()
        if any(re.search(r"\b(LDL|STL)\b", line) for _, line in code)
    ]

    def matching(pattern: str) -> list[Code]:
        return [code for name, code in functions.items() if re.search(pattern, name)]

    print("Instructions of a warp for 4,096 weights and 16 rows; and of a thread for one weight\n")
    print("| Weight | f16 | f16, general | bf16 | bf16, general | Dequantization |")
    print("|---|---|---|---|---|---|")
    for number, (name, weights) in enumerate(FORMATS):
        products = [
            matching(rf"multiplyI.*FormatE{number}E.*TypeE{kind}ELb{general}ELi2E")[0]
            for kind in (0, 1)
            for general in (0, 1)
        ]
        loops = [main_loop_length(code) * 4096 // weights for code in products]
        expanding = max(map(len, matching(rf"expandI.*FormatE{number}E"))) / (weights / LANES)
        print(f"| {name} | {' | '.join(map(str, loops))} | {expanding:.1f} |")
        if name.startswith("4 bits") and loops[0] > MOST_IN_LOOP:
            faults.append(f"the f16 loop for {name} has more than {MOST_IN_LOOP} instructions")
        if expanding > MOST_FOR_A_WEIGHT:
            faults.append(f"dequantizing {name} takes more than {MOST_FOR_A_WEIGHT} for a weight")
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(main(Path(sys.argv[1]))) or None)
