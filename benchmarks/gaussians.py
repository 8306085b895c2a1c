"""The tables and figures of docs/gaussians.md.

python -m benchmarks.gaussians [default] [paper] [baselines] [borders] [lesson] [ablations] [skewed]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import mssgan_gaussians as gaussians
from benchmarks.lessons import POINTS
from benchmarks.runner import FIGURES, FOLDER, Job, finish, least_inside, print_row, span, timed

DEFAULT = ["--generators 2", "--generators 4", "--generators 8", "--data grid"]
PAPER = [f"--preset paper --generators {k}" for k in (2, 4, 8)]
BASELINES = [
    "--generators 1",
    "--generators 1 --data grid",
    "--generators 1 --penalty 0",
    "--generators 8 --penalty 0",
    "--generators 4 --beta 0",
]
ABLATIONS = [
    "--generators 4 --networks paper",
    "--generators 4 --penalty 0",
    "--generators 4 --cooldown 0",
    "--generators 4 --adam-beta1 0.5 --adam-beta2 0.999",
    "--generators 4 --start origin",
    "--generators 4 --start origin --beta 0",
    "--data grid --start origin",
]


def jobs(flags: str, seeds: int = 5) -> list[Job]:
    return [Job(gaussians.NAME, flags, seed) for seed in range(seeds)]


def print_scores(name: str, scores: list[dict[str, Any]], *more: str) -> None:
    """Each cell is the range over the seeds; the spread's is also over the modes."""
    forms = {"modes": "d", "within_3_sigma": ".1%", "reverse_kl": ".4f"}
    cells = [span([s[key] for s in scores], form) for key, form in forms.items()]
    print_row(name, *cells, span([x for s in scores for x in s["spreads"]], ".2f"), *more)


def table(rows: list[str], seeds: int = 5) -> None:
    finish(job for flags in rows for job in jobs(flags, seeds))
    for flags in rows:
        print_scores(f"`{flags}`", [job.summary()["scores"]["model"] for job in jobs(flags, seeds)])


def default() -> None:
    for flags in DEFAULT:
        seconds = span([timed(job)["seconds"] for job in jobs(flags)], ".0f")
        for side in ("model", "real"):
            scores = [job.summary()["scores"][side] for job in jobs(flags)]
            print_scores(f"`{flags}`, {side}", scores, f"{seconds} s")
        inside = [least_inside(job.summary()["scores"]) for job in jobs(flags)]
        print("Inside, worst generator:", span(inside, ".1%"))


def paper() -> None:
    """Figure 5 at the paper's settings, on seed 0."""
    table(PAPER)
    table(["--preset paper --noise 100"], seeds=1)
    figure = Figure((10, 3.6), layout="constrained")
    for ax, flags in zip(figure.subplots(1, 3), PAPER, strict=True):
        run = jobs(flags)[0].load()
        gaussians.draw_points(ax, *gaussians.sample(run.model, 5000), run.data)
        ax.set(title=gaussians.symbols(run), xlim=(-1.4, 1.4), ylim=(-1.4, 1.4))
    figure.savefig(FIGURES / "ring.png")


def save_points(name: str, points: np.ndarray) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.save(FOLDER / name, points)
    return FOLDER / name


def borders() -> None:
    """Six generators on a noisy circle: how full is the emptiest 3 degrees?"""
    rng = np.random.RandomState(1)
    angles = rng.uniform(0, 2 * np.pi, 200_000)
    path = save_points("circle.npy", rng.normal([np.cos(angles), np.sin(angles)], 0.04).T)
    rows = {f: jobs(f"--data {path} --generators 6 {f}") for f in ("--slack 0", "")}
    finish(job for row in rows.values() for job in row)
    figure = Figure((7.5, 4), layout="constrained")
    for ax, (flags, row) in zip(figure.subplots(1, 2), rows.items(), strict=True):
        thinnest = []
        for job in row:
            run = job.load()
            x, y = run.data.to_units(gaussians.sample(run.model, 120_000, job.seed)[0]).T
            counts, _ = np.histogram(np.arctan2(y, x), 120, (-np.pi, np.pi))
            thinnest.append(counts.min() / 1000)
        inside = [least_inside(job.summary()["scores"]) for job in row]
        print_row(flags or "default", span(thinnest, ".2f"), span(inside, ".1%"))
        run = row[0].load()
        gaussians.draw_points(ax, *gaussians.sample(run.model, 5000), run.data)
        ax.set_title(f"{gaussians.symbols(run)}, slack {run.settings.slack}")
    figure.savefig(FIGURES / "borders.png")


def skewed() -> None:
    """The ring, with weights that fall geometrically to a thirtieth of the first."""
    rng, modes, shares = np.random.RandomState(0), gaussians.MODES["ring"], np.geomspace(30, 1, 8)
    chosen = rng.choice(8, 500_000, p=shares / shares.sum())
    path = save_points("skewed.npy", rng.normal(modes[chosen], gaussians.SIGMA))
    rows = {f: jobs(f"--data {path} {f}") for f in ("", "--generators 1")}
    rows["--mixture uniform"] = jobs(f"--data {path} --mixture uniform", seeds=2)
    finish(job for row in rows.values() for job in row)
    for flags, row in rows.items():
        scores = []
        for job in row:
            run = job.load()
            points = run.data.to_units(gaussians.sample(run.model, 50_000, job.seed)[0])
            scores.append(gaussians.mode_scores(points, modes, shares))
        print_scores(f"`{flags}`" if flags else "default", scores)


if __name__ == "__main__":
    parts = {
        "default": default,
        "paper": paper,
        "baselines": lambda: table(BASELINES),
        "borders": borders,
        "lesson": lambda: table([f"{POINTS} --beta 0", POINTS]),
        "ablations": lambda: table(ABLATIONS, seeds=2),
        "skewed": skewed,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
