"""Three lessons: each is one command without the paper's term and with it, on the default seed.

python -m benchmarks.lessons [points] [digits] [captions]
"""

import sys
from typing import Any

import torch
from matplotlib.figure import Figure

import dmgan_ms as dmgan
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist
from benchmarks.runner import FIGURES, Job, finish

# No gradient penalty, which is a cure of its own, and the paper's momentum.
FRAGILE = "--penalty 0 --adam-beta1 0.5 --adam-beta2 0.999"
POINTS = "--preset paper --generators 8 --width 32 --lr 0.001 --steps 2000"  # G outruns D
DIGITS = f"--preset many {FRAGILE} --steps 1500"
CAPTIONS = "--noise 100 --steps 2000 --lambda-ms"  # z as in DM-GAN's release
LESSONS = {
    "captions": [Job(dmgan.NAME, f"{CAPTIONS} {value}", 0) for value in (0, 0.3)],
    "digits": [Job(mnist.NAME, flags, 0) for flags in (f"{DIGITS} --beta 0", DIGITS)],
    "points": [Job(gaussians.NAME, flags, 0) for flags in (f"{POINTS} --beta 0", POINTS)],
}


def points(runs: list[gaussians.Run]) -> None:
    named = {gaussians.symbols(run): run for run in runs}
    gaussians.animate(named, (-1.5, 1.5), (-1.5, 1.5), FIGURES / "lesson_points.gif")


def digits(runs: list[mnist.Run]) -> None:
    figure = Figure((8, 4.3), layout="constrained")
    names = ["Without the classifier", "With it"]
    for ax, name, run in zip(figure.subplots(1, 2), names, runs, strict=True):
        mnist.show_rows(ax, mnist.sample(run.model, 100)[0], 1, "")
        ax.set(yticks=[], title=f"{name}: {mnist.symbols(run)}")
    figure.savefig(FIGURES / "lesson_digits.png")


def captions(runs: list[dmgan.Run]) -> None:
    texts = [f"a {color} {shape}" for color, shape in zip(dmgan.PAINTS, dmgan.SHAPES, strict=False)]
    figure = Figure((9, 5.8), layout="constrained")
    for ax, run in zip(figure.subplots(2, 1), runs, strict=True):
        torch.manual_seed(0)
        images = dmgan.generate(run.model, [text for text in texts for _ in range(12)])
        dmgan.show_rows(ax, torch.stack([*images]), 12, texts)
        ax.set_title(dmgan.symbols(run))
    figure.savefig(FIGURES / "lesson_captions.png", bbox_inches="tight")


if __name__ == "__main__":
    parts: dict[str, Any] = {"captions": captions, "digits": digits, "points": points}
    chosen = sys.argv[1:] or list(parts)
    finish(job for part in chosen for job in LESSONS[part])
    FIGURES.mkdir(parents=True, exist_ok=True)
    for part in chosen:
        parts[part]([job.load() for job in LESSONS[part]])
    print(f"The pictures are in {FIGURES}")
