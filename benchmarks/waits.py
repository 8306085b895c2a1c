"""Time all that a user waits for, on the usual data and on ten times as much.

python -m benchmarks.waits [mssgan_gaussians] [mssgan_mnist] [mssgan_celeba] [dmgan_ms]
"""

import importlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import dmgan_ms
import metrics
import mssgan_gaussians
import mssgan_mnist
from benchmarks.image_speed import link
from benchmarks.runner import print_row
from benchmarks.speed import race, some_steps

FLAGS = {  # Inception has a fixed cost for each image: see image_speed.py
    "mssgan_gaussians": "--steps 48",
    "mssgan_mnist": "--steps 48",
    "mssgan_celeba": "--steps 16 --fid-samples 0",
    "dmgan_ms": "--steps 8 --damsm-steps 8 --fid-samples 0",
}
PHASES = {  # row: the functions that make it up
    "Loading": ["load_data"],
    "Offline phases": ["new_run"],
    "A step": ["train_step"],
    "A checkpoint": ["save_run"],
    "Evaluation": ["evaluate"],
    "Plots": ["plot_results", "plot_stages"],
}


def make_data(name: str, times: int, folder: Path) -> str:
    """The usual data, repeated."""
    if name == "mssgan_gaussians":
        points = mssgan_gaussians.load_data(None, "cpu").x
        np.save(path := folder / "data.npy", points.repeat(times, 1).numpy())
    elif name == "mssgan_mnist":
        x, labels = mssgan_mnist.load_data(None, "cpu")[:2]
        assert labels is not None
        images = x.repeat(times, 1, 1, 1).numpy()
        np.savez(path := folder / "data.npz", images=images, labels=labels.repeat(times).numpy())
    elif name == "mssgan_celeba":
        faces = metrics.find_files(Path("data/celeba"))
        link(faces, path := folder / "data", times * len(faces))
    else:
        birds = dmgan_ms.load_data(Path("data/birds"), "cpu")
        (path := folder / "data").mkdir()
        for i, bird in enumerate((birds.train + birds.test) * times):
            os.symlink(str(bird.image), path / f"{i:06}.jpg")
            (path / f"{i:06}.txt").write_text("\n".join(bird.captions), encoding="utf-8")
    return str(path)


class Terminal(io.StringIO):
    """Notes when anything is printed."""

    def __init__(self) -> None:
        super().__init__()
        self.times = [time.perf_counter()]

    def write(self, text: str) -> int:
        self.times.append(time.perf_counter())
        return len(text)


def measure(name: str, times: int) -> dict[str, float]:
    script, calls = importlib.import_module(name), defaultdict(list)

    def timed(function: Callable[..., Any], row: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            calls[row].append(time.perf_counter() - start)
            return result

        return wrapper

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        data, out = make_data(name, times, Path(scratch)), ["--out", f"{scratch}/run"]
        for row, functions in PHASES.items():
            for function in set(functions) & vars(script).keys():
                stack.enter_context(
                    patch.object(script, function, timed(vars(script)[function], row))
                )
        with redirect_stdout(terminal := Terminal()):
            script.main([*FLAGS[name].split(), "--data", data, *out])
            timed(script.main, "`--sample`")(["--sample", str(500 * times), *out])
    seconds = {row: sum(s) / (len(s) if row.startswith("A ") else 1) for row, s in calls.items()}
    return seconds | {"Longest silence": np.diff(terminal.times).max()}


def time_losses(name: str) -> None:
    """A step under each loss, at the usual batch and at ten times it."""
    script = importlib.import_module(name)
    batch = script.Config().batch_size
    (setting,) = (setting for setting in fields(script.Config) if setting.name == "loss")
    for loss in setting.metadata["words"]:
        flags = [f"--loss {loss} --batch-size {n * batch}" for n in (1, 10)]
        with redirect_stdout(io.StringIO()):
            seconds, _ = race([some_steps(script, line, steps=16) for line in flags], rounds=1)
        print_row(name, f"A step, `--loss {loss}`", *(f"{s / 16:.2g} s" for s in seconds))


def time_command(name: str, flag: str) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", name, flag], capture_output=True, check=False)
    return f"{time.perf_counter() - start:.1f} s"


if __name__ == "__main__":
    for name in sys.argv[1:] or FLAGS:
        print_row(name, "`--help`", time_command(name, "--help"))
        print_row(name, "A flag error", time_command(name, "--steps=0"))
        usual, large = (measure(name, times) for times in (1, 10))
        for row in usual:
            print_row(name, row, f"{usual[row]:.2g} s", f"{large[row]:.3g} s")
        if name in ("mssgan_mnist", "mssgan_celeba"):
            time_losses(name)
