"""The tables and figures of docs/gaussians.md.

python -m benchmarks.gaussians [default] [baselines] [ablations] [skewed] [figures]
"""

import shutil
import sys
from typing import Any

import numpy as np

import mssgan_gaussians as gaussians
from benchmarks.runner import FIGURES, FOLDER, Job, finish, print_row, span, timed

DEFAULT = ["--generators 2", "--generators 4", "--generators 8", "--data grid"]
BASELINES = [
    "--preset paper",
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


def skewed() -> None:
    """The ring, with weights that fall geometrically to a thirtieth of the first."""
    rng, modes, shares = np.random.RandomState(0), gaussians.MODES["ring"], np.geomspace(30, 1, 8)
    chosen = rng.choice(8, 500_000, p=shares / shares.sum())
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.save(path := FOLDER / "skewed.npy", rng.normal(modes[chosen], gaussians.SIGMA))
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


def figures() -> None:
    """Figure 5, and the README's animation from the seed whose plain GAN has the median score."""
    plain, ours = (jobs(f"--generators {k} --penalty 0") for k in (1, 8))
    finish([*plain, *ours, ring := jobs("--generators 4")[0]])
    seed = sorted(plain, key=lambda job: job.summary()["scores"]["model"]["reverse_kl"])[2].seed
    runs = {"Plain GAN": plain[seed].load(), "MSSGAN": ours[seed].load()}
    FIGURES.mkdir(parents=True, exist_ok=True)
    gaussians.animate(runs, (-1.5, 1.5), (-1.5, 1.5), FIGURES / "collapse.gif")
    shutil.copy(ring.out / "figure5_samples.png", FIGURES / "ring.png")
    print(f"The animation shows seed {seed}")


if __name__ == "__main__":
    parts = {
        "default": default,
        "baselines": lambda: table(BASELINES),
        "ablations": lambda: table(ABLATIONS, seeds=2),
        "skewed": skewed,
        "figures": figures,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
