"""Contenders that take turns, so that noise hits them alike."""

import json
import os
import signal
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from program import PROGRAM

THREADS = (1, 2)
ROUNDS = 9


@dataclass
class Contender:
    turn: Callable[[int, int], float]  # From the threads and the inputs to the seconds of a call.
    facts: dict[str, Any] = field(default_factory=dict)


def native(**spec: object) -> AbstractContextManager[Contender]:
    return process(PROGRAM.with_name("contender"), json.dumps(spec))


@contextmanager
def process(*command: object) -> Iterator[Contender]:
    """Runs a contender, and stops it between turns, as its idle threads would spin."""
    job = subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def answer() -> Any:
        assert job.stdout is not None
        if not (line := job.stdout.readline()):
            raise SystemExit(f"the contender {command} failed")
        job.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def turn(threads: int, inputs: int) -> float:
        job.send_signal(signal.SIGCONT)
        print(threads, inputs, file=job.stdin, flush=True)
        return float(answer())

    try:
        yield Contender(turn, answer() | {"process": job.pid})
    finally:
        job.kill()
        job.wait()


@dataclass
class Race:
    seconds: dict[str, list[float]]  # Of each contender, in each round.

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def gain_over(self, name: str) -> float:
        pairs = zip(self.seconds[name], self.seconds["ours"], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def fastest(self, peers: tuple[str, ...]) -> str:
        """Of the contenders whose names start with one of `peers`."""
        return min((name for name in self.seconds if name.startswith(peers)), key=self.gain_over)


def confine(processes: list[int], cores: set[int]) -> None:
    for pid in processes:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(ProcessLookupError):  # The thread has ended since.
                os.sched_setaffinity(int(thread.name), cores)


def race(contenders: dict[str, Contender], threads: int, inputs: int, rounds: int = ROUNDS) -> Race:
    """A warm-up comes before the `rounds` that count."""
    entered = {name: c for name, c in contenders.items() if c.facts.get("available", True)}
    seconds: dict[str, list[float]] = {name: [] for name in entered}
    for contender in entered.values():
        contender.turn(threads, inputs)
    # A process tends to stay on its core, and one core of a virtual machine can be slower for
    # minutes. So a round gives all the same cores, once their runtimes have counted the machine's.
    processes = [c.facts.get("process", os.getpid()) for c in entered.values()]
    cores = sorted(os.sched_getaffinity(0))
    for first in range(rounds):
        confine(processes, {cores[(first + i) % len(cores)] for i in range(threads)})
        # A virtual core that was idle runs 10% slower or more at first, whoever has the turn.
        if threads < len(cores):
            list(entered.values())[-1].turn(threads, inputs)
        for name, contender in entered.items():
            seconds[name].append(contender.turn(threads, inputs))
    confine(processes, set(cores))
    return Race(seconds)


@dataclass
class Result:
    """One cell of the table."""

    work: str
    peer: str
    target: float | None  # None for a peer that is only shown beside the others.
    size: str
    threads: int
    our_seconds: float
    their_seconds: float
    gain: float
    fastest: str


def result_of(
    race: Race, work: str, peers: tuple[str, ...], target: float | None, size: str, threads: int
) -> Result:
    best = race.fastest(peers)
    times = race.median("ours"), race.median(best)
    result = Result(
        work, ", ".join(peers), target, size, threads, *times, race.gain_over(best), best
    )
    print(
        f"{work} | {size} | {threads} threads | {1000 * times[0]:.3f} ms |",
        f"{best} {1000 * times[1]:.3f} ms | {result.gain:.2f}x",
        flush=True,
    )
    return result
