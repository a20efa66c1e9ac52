"""ONNX Runtime's layers as contenders."""

import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from racing import Contender

BLOCK = 32


def session_of(model: bytes | Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its threads spin within a call, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def layer_graph(bits: int, rows: int, columns: int, count: int) -> bytes:
    """Products of one input with `count` random weights, with activations rounded to 8 bits."""
    random = np.random.default_rng()
    nodes, weights, outputs = [], [], []
    for i in range(count):
        blocks = (rows, columns // BLOCK)
        codes = random.integers(256, size=(*blocks, BLOCK * bits // 8), dtype=np.uint8)
        weights.append(onnx.numpy_helper.from_array(codes, f"w{i}"))
        weights.append(onnx.numpy_helper.from_array(random.random(blocks, np.float32), f"s{i}"))
        nodes.append(
            onnx.helper.make_node(
                "MatMulNBits",
                ["x", f"w{i}", f"s{i}"],
                [f"y{i}"],
                domain="com.microsoft",
                K=columns,
                N=rows,
                bits=bits,
                block_size=BLOCK,
                accuracy_level=4,
            )
        )
        outputs.append(matrix(f"y{i}", rows))
    graph = onnx.helper.make_graph(nodes, "layers", [matrix("x", columns)], outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return bytes(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )


def matrix(name: str, width: int) -> Any:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["inputs", width])


def seconds_a_layer(session: Any, inputs: int, rows: int, columns: int) -> float:
    binding = session.io_binding()
    x = np.random.default_rng().standard_normal((inputs, columns), np.float32)
    binding.bind_cpu_input("x", x)
    # One place for all results, as our layers reuse the memory of theirs.
    y = np.ones((inputs, rows), np.float32)
    outputs = session.get_outputs()
    for output in outputs:
        binding.bind_output(output.name, "cpu", 0, np.float32, y.shape, y.ctypes.data)
    start = time.perf_counter()
    session.run_with_iobinding(binding)
    return (time.perf_counter() - start) / len(outputs)


def layers(
    bits: int, rows: int, columns: int, layers_in_turn: int, bytes_in_turn: int
) -> Contender:
    @functools.lru_cache(maxsize=1)
    def sessions_for(threads: int, inputs: int) -> Iterator[Any]:
        """Warmed up. For one row a turn takes all layers, to hide the start of its threads."""
        count = bytes_in_turn * 8 // (bits * rows * columns) + 1
        size = count if inputs == 1 else layers_in_turn
        graph = layer_graph(bits, rows, columns, size)
        sessions = [session_of(graph, threads) for _ in range(-(-count // size))]
        for session in sessions:
            seconds_a_layer(session, inputs, rows, columns)
        return itertools.cycle(sessions)

    return Contender(
        lambda threads, inputs: seconds_a_layer(
            next(sessions_for(threads, inputs)), inputs, rows, columns
        )
    )
