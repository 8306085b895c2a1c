"""The tables and figures of docs/mnist.md.

python -m benchmarks.mnist [default] [many] [paper] [lesson] [table1] [ablations] [close]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import MNIST

import kmeans
import mssgan_mnist as mnist
from benchmarks.lessons import DIGITS
from benchmarks.runner import FIGURES, Job, finish, least_inside, mean_and_spread, print_row, timed

SHORT = "--weight-decay 0.03"  # for Table 1 and the ablations, as it helps short runs
TABLE_1 = {  # the steps give each row about the same time on the CPU of docs/mnist.md
    "Plain GAN": "--generators 1 --steps 5000",
    "MGO-GAN": "--guide orthogonal --steps 4000",
    "MSSGAN": "--generators 2 --steps 5000",
    "BEGANv3": "--loss beganv3 --generators 1 --steps 5000",
    "MSSGAN + BEGAN": "--loss began --generators 5 --steps 6000",
    "WGAN-GP": "--loss wgan-gp --generators 1 --steps 2750",
    "MSSGAN + WGAN-GP": "--loss wgan-gp --generators 5 --steps 2500",
}
ABLATIONS = [
    "--generators 2",
    "--generators 1",
    "--generators 5",
    "--generators 10",
    "--beta 0",
    "--networks paper",
    "--penalty 0",
    "--adam-beta1 0.5 --adam-beta2 0.999",
    "--cooldown 0",
    "--average 0",
    "--lr 0.001 --lr-d 0.001",
    "--noise 100",
    "--penalty-every 1",
    "--fakes fresh",
    "--weight-decay 0",
    "--mixture uniform",
    "--slack 0",
]


def jobs(flags: str, seeds: int = 3) -> list[Job]:
    return [Job(mnist.NAME, flags, seed) for seed in range(seeds)]


def nearest_distance(images: Tensor, training: Tensor) -> float:
    """The median distance, in pixels of range 0..1, from an image to its nearest training image."""
    points, known = (x.flatten(1) / 255 for x in (images, training))
    return float(
        kmeans.squared_errors(points, known, kmeans.nearest(points, known)).median().sqrt()
    )


def full_run(flags: str) -> Job:
    """A timed run, and whether its samples are copies of training images."""
    job = Job(mnist.NAME, flags, seed=0)
    cost, training = timed(job), mnist.load_data(None, "cpu").x
    scores = job.summary()["scores"]
    distance = nearest_distance(mnist.sample(job.load().model, 2000, job.seed)[0], training)
    cells = [f"{value:.2f}" for value in (*scores["model"].values(), distance)]
    inside = sum(row["share"] * row["inside"] for row in scores["generators"])
    print_row(flags, *cells, f"{inside:.1%}", "{seconds:.0f} s, {memory:.2f} GB".format(**cost))
    distance = nearest_distance(MNIST("data", train=False).data[::5], training)
    print_row("real", *(f"{value:.2f}" for value in (*scores["real"].values(), distance)))
    return job


def default() -> None:
    FIGURES.mkdir(parents=True, exist_ok=True)
    shutil.copy(full_run("--generators 2").out / "figure3_samples.png", FIGURES / "digits.png")


def many() -> None:
    table({"`many`": jobs("--preset many")})


def paper() -> None:
    table({"`--preset paper`": jobs("--preset paper --epochs 5")})


def lesson() -> None:
    changes = ["", "--beta 0", "--generators 1"]
    table({f"`{change}`": jobs(f"{DIGITS} {change}".strip()) for change in changes})


def table(rows: dict[str, list[Job]]) -> None:
    finish(job for row in rows.values() for job in row)
    for name, row in rows.items():
        summaries = [job.summary() for job in row]
        scores = [summary["scores"] for summary in summaries]
        forms = {
            "fid": ".1f",
            "sd": ".1f",
            "sd_to_data": ".1f",
            "precision": ".2f",
            "recall": ".2f",
        }
        cells = [mean_and_spread([s["model"][key] for s in scores], f) for key, f in forms.items()]
        seconds = np.mean([summary["seconds"]["training"] for summary in summaries])
        print_row(name, *cells, f"{min(map(least_inside, scores)):.0%}", f"{seconds:.0f} s")


def table1() -> None:
    rows = {name: jobs(f"{SHORT} {flags}") for name, flags in TABLE_1.items()}
    table(rows)
    draw_rows({name: row[0] for name, row in rows.items()}, FIGURES)


def draw_rows(rows: dict[str, Job], folder: Path) -> None:
    """The paper's Figures 3 and 4, for every row."""
    samples, classes = (mnist.Figure(size, layout="constrained") for size in [(12, 6.2), (12, 4.5)])
    for i, (name, job) in enumerate(rows.items(), start=1):
        model = job.load().model
        owners = torch.arange(model.k).repeat_interleave(100 // model.k)
        images = mnist.generate(model, owners, torch.Generator().manual_seed(0))
        mnist.show_rows(
            ax := samples.add_subplot(2, 4, i, title=name), images, model.k, "generator"
        )
        made, real = 100 * np.array(job.summary()["scores"]["class_shares"])
        ax = classes.add_subplot(2, 4, i, title=name, xticks=range(10), ylim=(0, 25))
        ax.bar(range(10), made, color=mnist.COLORS[0], label="generated")
        ax.plot(real, "_", color=mnist.COLORS[1], markersize=14, markeredgewidth=2, label="real")
        ax.set(xlabel="digit", ylabel="share (%)")
    classes.legend(*ax.get_legend_handles_labels(), loc="lower right")
    samples.savefig(folder / "table1_samples.png")
    classes.savefig(folder / "table1_classes.png")


def ablations() -> None:
    table({f"`{flags}`": jobs(f"{SHORT} {flags} --steps 5000", seeds=2) for flags in ABLATIONS})


def border_share(job: Job, real: Tensor) -> float:
    """The share of samples in the band around the border that holds a tenth of the real images."""
    model = job.load().model
    first, second = model.centers

    def distances(images: Tensor) -> Tensor:  # up to a factor
        return ((mnist.as_points(model, images) - (first + second) / 2) @ (first - second)).abs()

    fake, _ = mnist.sample(model, 50_000, job.seed)
    return float((distances(fake) < distances(real).quantile(0.1)).float().mean())


def close() -> None:
    """The ablations that short runs cannot decide, at full length."""
    changes = ["--generators 2", "--weight-decay 0.03", "--mixture uniform", "--slack 0"]
    rows = {f"`{flags}`": jobs(flags) for flags in changes}
    table(rows)
    real = mnist.load_data(None, "cpu").x
    for name, row in rows.items():
        shares = [100 * border_share(job, real) for job in row]
        print_row(name, f"{mean_and_spread(shares)}% at the border")


if __name__ == "__main__":
    parts = {
        "default": default,
        "many": many,
        "paper": paper,
        "lesson": lesson,
        "table1": table1,
        "ablations": ablations,
        "close": close,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
