"""Times contenders fairly: a process each, one awake at a time, in alternating rounds."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from contenders import Runner

Problem = tuple[Any, ...]  # a builder's arguments
Builder = Callable[..., Runner | None]


def seconds_per_call(call: Callable[[], Any], budget: float = 0.03) -> float:
    """The median of the calls that fit in ``budget``, after one to warm the caches."""
    call()
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def alternate(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each timer's seconds, from rounds in which they take turns.

    A shared machine changes speed from one second to the next. So each timer is compared only with
    the others of its round, and the median of those ratios is scaled to the fastest round.
    """
    times = np.array([[timer() for timer in timers.values()] for _ in range(rounds)])
    levels = np.exp(np.log(times).mean(axis=1, keepdims=True))
    return dict(zip(timers, np.median(times / levels, axis=0) * levels.min(), strict=True))


def time_in_turns(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """The seconds that each call takes in this process, timed in alternating rounds."""
    timers = {str(at): functools.partial(seconds_per_call, call) for at, call in enumerate(calls)}
    return list(alternate(timers, rounds).values())


def geometric_mean(values: Iterable[float]) -> float:
    """The mean of ratios."""
    return statistics.geometric_mean(values)


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a Markdown table."""
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(row), "|", flush=True)
    print()


def _settle(interval: float = 0.01, patience: float = 30) -> None:
    """Returns once this process is asleep. Thread pools spin for a while after their work."""
    for _ in range(round(patience / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return
    raise SystemExit(f"a contender's threads were still busy {patience} s after its turn")


def _serve(build: Builder, pipe: Connection) -> None:
    runner = None
    while True:
        problem = pipe.recv()
        if problem is not None:
            runner = build(*problem)
            answer = runner and runner.check()
        else:
            answer = runner and seconds_per_call(runner.call)
        _settle()
        pipe.send(answer)


class Worker:
    """A contender's process, which answers only once its threads are at rest."""

    def __init__(self, build: Builder) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(build, theirs))
        self.process.start()
        theirs.close()

    def ask(self, problem: Problem | None = None) -> Any:
        """Builds a problem and returns its result, or times the one built."""
        self.pipe.send(problem)
        return self.pipe.recv()


@contextlib.contextmanager
def started(builders: Mapping[str, Builder]) -> Iterator[dict[str, Worker]]:
    """Starts a worker per contender, and ends them all on the way out."""
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]
    # Left free, PyTorch's spinning threads can wake on one core, and then take many times as long.
    os.environ["OMP_PROC_BIND"] = "true"
    workers = {name: Worker(build) for name, build in builders.items()}
    try:
        yield workers
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.join()


def race(
    workers: Mapping[str, Worker],
    problem: Problem,
    rounds: int,
    tolerance: float = 1e-4,
) -> dict[str, float]:
    """Seconds per call of each contender that takes the problem, once all agree on its result."""
    results = {name: worker.ask(problem) for name, worker in workers.items()}
    results = {name: result for name, result in results.items() if result is not None}
    first = next(iter(results.values()))
    for name, result in results.items():
        error = np.abs(result - first).max() / np.abs(first).max()
        if not error <= tolerance:
            raise SystemExit(f"{name} differs by {error:.1e} on {problem}")
    return alternate({name: workers[name].ask for name in results}, rounds)
