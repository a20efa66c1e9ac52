"""Usage: runtime_peers.py PEER FOLDER INPUTS.safetensors

ONNX Runtime, OpenVINO and LibTorch on a whole model, each as its makers advise. As a program it is
one contender, which speaks like `program_contender`.
"""

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Tensors = Sequence[torch.Tensor]
Run = Callable[[Tensors], Any]

FLOAT_PEERS = {"ONNX Runtime": "ort.onnx", "OpenVINO": "float.xml", "LibTorch": "frozen.pt"}
INT8_PEERS = {
    "ONNX Runtime static int8": "static.onnx",
    "ONNX Runtime dynamic int8": "dynamic.onnx",
    "OpenVINO int8": "int8.xml",
}
FILES = FLOAT_PEERS | INT8_PEERS


def feed(inputs: Tensors) -> dict[str, Any]:
    return {f"x{i}": tensor.numpy() for i, tensor in enumerate(inputs)}


def batches_of_one(inputs: Tensors) -> list[Tensors]:
    return list(zip(*(tensor.split(1) for tensor in inputs), strict=True))


def write_onnx_runtime_files(folder: Path, samples: list[Tensors], transformer: str | None) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    exact, ready = folder / "float.onnx", folder / "ort.onnx"
    # Without VNNI, its kernels saturate on weights of 8 bits.
    options = {"per_channel": True, "reduce_range": "vnni" not in Path("/proc/cpuinfo").read_text()}
    if transformer:
        optimize_model(str(exact), transformer).save_model_to_file(str(ready))
        quantization.quantize_dynamic(
            ready,
            folder / "dynamic.onnx",
            ["MatMul", "Gemm", "Attention"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **options,
        )
        return
    quantization.quant_pre_process(exact, ready, skip_symbolic_shape=True)
    feeds = map(feed, samples)
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        ready, folder / "static.onnx", reader, activation_type=unsigned, **options
    )


def write_openvino_files(
    folder: Path, traced: Any, samples: list[Tensors], transformer: str | None
) -> None:
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    import nncf
    import openvino

    shapes = [[-1, *tensor.shape[1:]] for tensor in samples[0]]
    model = openvino.convert_model(traced, example_input=tuple(samples[0]), input=shapes)
    openvino.save_model(model, folder / "float.xml", compress_to_fp16=False)
    quantized = nncf.quantize(
        model,
        nncf.Dataset(samples, lambda sample: [tensor.numpy() for tensor in sample]),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def write_files(folder: Path, network: Any, calibration: Tensors, transformer: str | None) -> None:
    """`transformer` is the model's type as ONNX Runtime's optimizer names it, or None for a CNN."""
    if (folder / "int8.xml").exists():
        return
    samples = batches_of_one(calibration)
    example = tuple(tensor[:2] for tensor in calibration)
    traced = torch.jit.trace(network, example, check_trace=False)
    torch.jit.freeze(traced).save(folder / "frozen.pt")
    names = list(feed(example))
    axes = {name: {0: "batch"} for name in names}
    torch.onnx.export(
        traced, example, folder / "float.onnx", input_names=names, dynamic_axes=axes, dynamo=False
    )
    write_onnx_runtime_files(folder, samples, transformer)
    write_openvino_files(folder, traced, samples, transformer)


def load(file: Path, example: Tensors, threads: int) -> Run:
    """Returns a function from inputs that are shaped like `example` to the model's first output."""
    if file.suffix == ".onnx":
        from onnx_peer import session_of

        session = session_of(file, threads)
        return lambda inputs: session.run(None, feed(inputs))[0]
    if file.suffix == ".xml":
        import openvino

        model = openvino.Core().read_model(file)
        model.reshape({i: list(tensor.shape) for i, tensor in enumerate(example)})
        # It would otherwise take bfloat16 for float where a CPU has that, and leave out the second
        # hardware thread of a core.
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        request = openvino.compile_model(model, "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(
            [tensor.numpy() for tensor in inputs], share_inputs=True, share_outputs=True
        )[0]
    module = torch.jit.load(file)
    if example[0].dim() == 4:
        module = torch.jit.optimize_for_inference(module)
    return lambda inputs: module(*inputs)


def outputs_of(file: Path, inputs: Tensors) -> torch.Tensor:
    samples = batches_of_one(inputs)
    run = load(file, samples[0], 2)
    return torch.cat([torch.tensor(run(sample)) for sample in samples])


@torch.no_grad()
def serve(file: Path, data: Path) -> None:
    inputs = [tensor for _, tensor in sorted(load_file(data).items())]

    @functools.cache
    def warmed_up(threads: int) -> Run:
        run = load(file, inputs, threads)
        for _ in range(2 if file.suffix == ".pt" else 0):  # TorchScript profiles its first calls.
            run(inputs)
        return run

    print("{}", flush=True)
    for line in sys.stdin:
        threads, calls = map(int, line.split())
        torch.set_num_threads(threads)
        run = warmed_up(threads)
        start = time.perf_counter()
        for _ in range(calls):
            run(inputs)
        print((time.perf_counter() - start) / calls, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[2]) / FILES[sys.argv[1]], Path(sys.argv[3]))
