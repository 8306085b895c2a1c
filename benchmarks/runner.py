"""Run a script many times. Finished runs are kept and cut ones go on, so any benchmark can be
interrupted and started again. Each version of the code has a folder of its own.
"""

import importlib
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kmeans
import metrics
import mssgan_mnist

SOURCES = sorted(Path(mssgan_mnist.__file__).parent.glob("*gan_*.py"))
SOURCES += [Path(kmeans.__file__), Path(metrics.__file__)]
VERSION = zlib.crc32(b"".join(file.read_bytes() for file in SOURCES))
FOLDER = Path("runs/benchmarks", f"{VERSION:08x}")
FIGURES = Path("docs/figures")


class Job(NamedTuple):
    script: str
    flags: str
    seed: int

    @property
    def out(self) -> Path:
        return FOLDER / self.script / re.sub(r"[^\w.]+", "-", f"seed {self.seed} {self.flags}")

    def argv(self) -> list[str]:
        resume = ["--resume"] * (self.out / "checkpoint.pt").exists()
        return [*self.flags.split(), "--seed", str(self.seed), "--out", str(self.out), *resume]

    def summary(self) -> dict[str, Any]:
        return json.loads((self.out / "metrics.json").read_text())

    def load(self) -> Any:
        return importlib.import_module(self.script).load_run(self.out)


def timed(job: Job) -> dict[str, float]:
    """Run the whole command alone, as a user would: its seconds and peak memory in GB."""
    record = job.out / "cost.json"
    if not record.exists():
        (job.out / "checkpoint.pt").unlink(missing_ok=True)  # half a run has no meaningful time
        for name in ("metrics.json", "log.csv"):
            (job.out / name).unlink(missing_ok=True)
        start = time.perf_counter()
        command = [sys.executable, "-m", job.script, *job.argv()]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{job} failed")
        unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
        cost = {"seconds": time.perf_counter() - start, "memory": usage.ru_maxrss / unit}
        record.write_text(json.dumps(cost))
    return json.loads(record.read_text())


def start_worker() -> None:
    """One thread, and one scorer per data set: every run would train the same one again."""
    torch.set_num_threads(1)
    train_scorer, scorers = mssgan_mnist.train_scorer, {}

    def cached(data: mssgan_mnist.Data) -> Any:
        if data.source.path not in scorers:
            scorers[data.source.path] = train_scorer(data)
        return scorers[data.source.path]

    mssgan_mnist.train_scorer = cached


def work(job: Job) -> str:
    try:
        with open(os.devnull, "w") as silence, redirect_stdout(silence):
            importlib.import_module(job.script).main(job.argv())
    except SystemExit as stop:
        raise RuntimeError(f"{job}: {stop.code}") from None
    return f"done: {job.out}"


def finish(jobs: Iterable[Job]) -> None:
    """Complete the jobs, one per core: such small networks gain little from a second thread."""
    if waiting := [job for job in jobs if not (job.out / "metrics.json").exists()]:
        workers = min(len(waiting), torch.get_num_threads())
        with multiprocessing.get_context("spawn").Pool(workers, start_worker) as pool:
            for line in pool.imap_unordered(work, waiting):
                print(line, file=sys.stderr)


def least_inside(scores: dict[str, Any]) -> float:
    return min(row["inside"] for row in scores["generators"])


def mean_and_spread(values: list[float], form: str = ".1f") -> str:
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}"


def span(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    ends = [f"{pick(known):{form}}" for pick in (min, max)] if known else ["none"]
    return " to ".join(dict.fromkeys(ends))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
