"""Writes the results of speed.py as a table and a plot."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from racing import ROUNDS, THREADS, Result
from speed_models import Measured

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


def model_table(models: list[Measured]) -> str:
    rows = [
        [
            *start_of(row),
            gains(row),
            *times_of(row[-1]),
            model.quality["ours"] if row[0].target else "",
            model.quality.get(row[0].peer, "the reference"),
        ]
        for model in models
        for row in by_row(model.results)
    ]
    return table(
        [
            "Model",
            "Baseline",
            "Target",
            "Speedup",
            "Ours, ms",
            "Baseline, ms",
            "Our quality",
            "Its quality",
        ],
        rows,
    )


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


def write(
    machine: dict[str, str], layers: list[Result], models: list[Measured], docs: Path
) -> None:
    plot(layers + [result for model in models for result in model.results], docs / "speed.svg")
    parts = [
        "# CPU speed",
        "`make bench` writes this page. [Benchmarks](benchmarks.md#cpu-speed) has its method.",
        "\n".join(f"- {name}: {value}" for name, value in machine.items()),
        f"A speedup is the baseline's time over ours, as the median of {ROUNDS} rounds, with "
        "1 thread and then with 2.\nThose below our target are in *italics*. A row with no target "
        "is a further baseline for the workload above it.",
        "![The speedups in both tables](speed.svg)",
        "## Layers",
        f"Shapes are outputs × inputs. Times are for {MAIN_SHAPE} with 2 threads.",
        layer_table(layers),
        "## Whole models",
        "Times are for a token or a sample, with 2 threads. Quality is against the float model.",
        model_table(models),
    ]
    (docs / "speed.md").write_text("\n\n".join(parts) + "\n")
