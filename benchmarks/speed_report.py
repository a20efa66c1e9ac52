"""Writes the results of speed.py as tables and a plot."""

from pathlib import Path

import speed_language
import speed_programs
from matplotlib import rc_context
from matplotlib.figure import Figure
from racing import ROUNDS, THREADS, Result

MAIN_SHAPE = "4096 × 4096"


def by_row(results: list[Result]) -> list[list[Result]]:
    rows: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        rows.setdefault((result.work, result.peer), []).append(result)
    return list(rows.values())


def gains(results: list[Result]) -> str:
    """With those below their target in italics."""
    return ", ".join(
        f"*{r.gain:.2f}*" if round(r.gain, 2) < (r.target or 0) else f"{r.gain:.2f}"
        for r in results
    )


def start_of(row: list[Result]) -> list[str]:
    first = row[0]
    return [first.work, first.peer, f"{first.target:g}"] if first.target else ["", first.peer, ""]


def times_of(result: Result) -> list[str]:
    return [f"{1000 * seconds:.3g}" for seconds in (result.our_seconds, result.their_seconds)]


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def layer_table(results: list[Result]) -> str:
    sizes = list(dict.fromkeys(result.size for result in results))
    rows = []
    for row in by_row(results):
        cells = [[result for result in row if result.size == size] for size in sizes]
        rows.append(
            [*start_of(row), *map(gains, cells), *times_of(cells[sizes.index(MAIN_SHAPE)][-1])]
        )
    return table(["Workload", "Fastest of", "Target", *sizes, "Ours, ms", "Baseline, ms"], rows)


def program_table(comparisons: list[speed_programs.Comparison], has_sqnr: bool) -> str:
    head = ["Model", "Kernels", "Fastest baseline", "Speedup", "Ours, ms", "Baseline, ms"]
    rows = [
        [
            each.results[0].work,
            f"`{each.instruction_set}`",
            each.results[0].fastest,
            gains(each.results),
            *times_of(each.results[0]),
            f"{each.our_sqnr:.1f}",
            *([f"{each.their_sqnr:.1f}"] if has_sqnr else []),
        ]
        for each in comparisons
    ]
    return table([*head, "Our SQNR, dB", *(["Its SQNR, dB"] if has_sqnr else [])], rows)


def cost_table(programs: list[speed_programs.Measured]) -> str:
    rows = [[each.name, *each.peaks, f"{each.load_seconds:.2f}"] for each in programs]
    return table(["Model", "Float, MB", "No data, MB", "With data, MB", "Load, s per 100 MB"], rows)


def language_table(models: list[speed_language.Measured]) -> str:
    rows = [
        [
            row[0].work,
            model.formats,
            f"{row[0].target:g}" if row[0].target else "",
            gains(row),
            *times_of(row[-1]),
            *(f"{divergence:.3f}" for divergence in model.divergences),
        ]
        for model in models
        for row in by_row(model.results)
    ]
    head = ["Model", "Formats", "Target", "Speedup", "Ours, ms", "llama.cpp, ms"]
    return table([*head, "Our KL", "Its KL"], rows)


def plot(results: list[Result], path: Path) -> None:
    rows = [
        row
        for row in by_row(results)
        if row[0].target or row[0].peer.startswith(("ONNX", "FBGEMM"))
    ][::-1]
    figure = Figure(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for threads, colour in zip(THREADS, ("tab:blue", "tab:orange"), strict=True):
        points = [(r.gain, i) for i, row in enumerate(rows) for r in row if r.threads == threads]
        axes.scatter(
            *zip(*points, strict=True),
            s=18,
            color=colour,
            alpha=0.7,
            label=f"{threads} thread{'s' * (threads > 1)}",
        )
    targets = [(row[0].target, i) for i, row in enumerate(rows) if row[0].target]
    axes.scatter(*zip(*targets, strict=True), marker="|", s=160, color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(
        range(len(rows)), [f"{row[0].work} / {row[0].peer}" for row in rows], fontsize=8
    )
    axes.set_xscale("log")
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 4, 6]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.2)
    axes.set_xlabel("Our speed as a multiple of the baseline's; a dot for each shape")
    axes.legend(fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write_page(path: Path, title: str, machine: dict[str, str], parts: list[str]) -> None:
    start = [
        f"# {title}",
        "`make bench` writes this page. [Benchmarks](benchmarks.md#cpu-speed) has its method.",
        "\n".join(f"- {name}: {value}" for name, value in machine.items()),
    ]
    path.write_text("\n\n".join(start + parts) + "\n", encoding="utf-8")


def write_layers(machine: dict[str, str], layers: list[Result], docs: Path) -> None:
    plot(layers, docs / "speed.svg")
    parts = [
        f"A speedup is the baseline's time over ours, as the median of {ROUNDS} rounds, with "
        "1 thread and then with 2.\nThose below our target are in *italics*. A row with no target "
        "is a further baseline for the workload above it.",
        "![The speedups in the table](speed.svg)",
        f"Shapes are outputs × inputs. Times are for {MAIN_SHAPE} with 2 threads.",
        layer_table(layers),
    ]
    write_page(docs / "speed.md", "CPU speed of layers", machine, parts)


def write_models(
    machine: dict[str, str],
    programs: list[speed_programs.Measured],
    languages: list[speed_language.Measured],
    docs: Path,
    kernels: str,
) -> None:
    """CPUs with and without VNNI each have a page."""
    parts = [
        "A speedup is the fastest baseline's time over ours, as the median of the rounds. Those "
        "below our target are in *italics*.\nThe three of a row are for batch 1 with 1 thread, "
        "batch 1 with 2, and batch 8 with 2. Its baseline and its times are for the first.",
        "## The default without data, against float",
        f"The target is {speed_programs.FLOAT_TARGET}.",
        program_table([c for each in programs for c in each.without_data], has_sqnr=False),
        "## The default with data, against int8",
        f"The target is {speed_programs.INT8_TARGET}, at no lower SQNR than the baseline's.",
        program_table([c for each in programs for c in each.with_data], has_sqnr=True),
        "## Peak memory and load time",
        "Memory is that of the whole process, with LibTorch, at batch 1. "
        "Load time is the median of five processes.",
        cost_table(programs),
        "## Language models",
        "Speedups are with 1 thread and then with 2, or for a long context with 2. Times are for a "
        "token, with 2 threads.\nThe KL divergence is from the float model.",
        language_table(languages),
    ]
    if "vnni" in kernels:
        write_page(docs / "model-speed.md", "CPU speed of whole models, with VNNI", machine, parts)
    else:
        title = "CPU speed of whole models, without VNNI"
        write_page(docs / "model-speed-without-vnni.md", title, machine, parts)
