"""Single linear layers, whose weights come from memory and not from a cache."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import onnx_peer
from racing import THREADS, Contender, Result, native, race, result_of

SHAPES = [(576, 1536), (768, 3072), (4096, 4096), (4096, 14336)]
BYTES_IN_TURN = 256 << 20
WEIGHTS_IN_TURN = 50_000_000
BANDWIDTH = "read bandwidth"
DENSE = "ours, dense"
Q4_0 = ["rtn:format=q4_0"]
Q8_0 = ["rtn:format=q8_0"]
PEERS_AT_4 = ("ggml q4_0", "ONNX Runtime 4-bit")
PEERS_AT_8 = ("ggml q8_0", "ONNX Runtime 8-bit")
GGML_TYPES = {
    2: ("ggml q2_K",),
    3: ("ggml q3_K",),
    4: ("ggml q4_0", "ggml q4_K"),
    5: ("ggml q5_0", "ggml q5_K"),
}
TWO_OF_FOUR = "magnitude:pattern=2:4"


@dataclass
class Work:
    name: str
    algorithms: list[str]
    peers: tuple[str, ...]
    targets: dict[int, float]  # For each number of rows.
    beside: dict[int, str] = field(default_factory=dict)  # A further peer for some of them.
    dense: list[str] = field(default_factory=list)  # The algorithms of the peer `DENSE`.
    skips_half: bool = False


def trellis_works(bits: int) -> list[Work]:
    plain = f"rtn:bits={bits},group_size=row"
    trellis, rows = [f"{plain},codebook=trellis"], (1, 16, 256)
    name = f"trellis of {bits} bits"
    return [
        Work(name, trellis, (DENSE,), dict.fromkeys(rows, 0.8), dense=[plain]),
        Work(f"{name} against ggml", trellis, GGML_TYPES[bits], dict.fromkeys(rows, 1.3)),
    ]


WORKS = [
    Work("4-bit", Q4_0, PEERS_AT_4, {1: 1.5, 16: 2, 256: 2}, {1: BANDWIDTH}),
    Work("8-bit", Q8_0, (*PEERS_AT_8, "FBGEMM"), {1: 1.1}),
    Work("8-bit", Q8_0, PEERS_AT_8, {16: 1.4, 256: 1.4}, {16: "FBGEMM", 256: "FBGEMM"}),
    Work("2-bit", ["rtn:bits=2,group_size=32"], ("ggml q2_K",), {1: 1.2}),
    Work("3-bit", ["rtn:bits=3,group_size=32"], ("ggml q3_K",), {1: 1.2}),
    *(work for bits in GGML_TYPES for work in trellis_works(bits)),
    Work("2:4 with 4 bits", [TWO_OF_FOUR, "rtn:group_size=32"], (DENSE,), {1: 1.15}, dense=Q4_0),
    Work("2:4 in f16", [TWO_OF_FOUR, "half"], ("float32",), {1: 3}),
    Work("90% sparse float32", ["magnitude:sparsity=0.9"], ("float32",), {1: 4}),
    Work("50% activation sparsity, 4-bit", Q4_0, (DENSE,), {1: 1.3}, dense=Q4_0, skips_half=True),
    Work("50% activation sparsity, float32", [], (DENSE,), {1: 1.3}, skips_half=True),
]


def contenders_for(work: Work, rows: int, columns: int, stack: ExitStack) -> dict[str, Contender]:
    sizes = {"rows": rows, "columns": columns, "bytes_in_turn": BYTES_IN_TURN}
    sizes["layers_in_turn"] = -(-WEIGHTS_IN_TURN // (rows * columns))

    def start(kind: str, **spec: object) -> Contender:
        contender = stack.enter_context(native(kind=kind, **sizes, **spec))
        # Pruning 90% of a normal weight costs 0.75. A wrong product would cost 1 or more.
        if contender.facts.get("error", 0) > 0.85:
            raise SystemExit(f"{kind} {spec} gives wrong results")
        return contender

    ours = start("ours", algorithms=work.algorithms, skips_half=work.skips_half)
    found = {"ours": ours}
    for peer in {*work.peers, *work.beside.values()}:
        if peer.startswith("ggml"):
            found[peer] = start("ggml", type=peer.split()[1], repacked=False)
            found[f"{peer}, repacked"] = start("ggml", type=peer.split()[1], repacked=True)
        elif peer.startswith("ONNX"):
            found[peer] = onnx_peer.layers(int(peer.split()[-1][0]), **sizes)
        elif peer == DENSE:
            found[peer] = start("ours", algorithms=work.dense)
        elif peer == BANDWIDTH:
            found[peer] = reader_of(start("read"), ours.facts["bytes"])
        else:
            found[peer] = start(peer.lower())
    return found


def reader_of(reader: Contender, size: int) -> Contender:
    return Contender(lambda threads, inputs: size * reader.turn(threads, inputs))


def measure(work: Work) -> Iterator[Result]:
    for rows, columns in SHAPES:
        with ExitStack() as stack:
            contenders = contenders_for(work, rows, columns, stack)
            for inputs, target in work.targets.items():
                name = f"{work.name}, {inputs} row{'s' * (inputs > 1)}"
                beside = work.beside.get(inputs)
                entered = {n: c for n, c in contenders.items() if n != BANDWIDTH or n == beside}
                for threads in THREADS:
                    times = race(entered, threads, inputs)
                    place = f"{rows} × {columns}", threads
                    yield result_of(times, name, work.peers, target, *place)
                    if beside in times.seconds:
                        yield result_of(times, name, (beside,), None, *place)
