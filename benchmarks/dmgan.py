"""The tables and figures of docs/dmgan.md: what lambda does, on shapes and on data/birds.

python -m benchmarks.dmgan [shapes] [birds] [sweep]
"""

import shutil
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.utils import save_image

import dmgan_ms as dmgan
from benchmarks.runner import FIGURES, Job, finish, print_row, timed
from mssgan_mnist import fit

LAMBDAS = [0, 1, 1.5]
COLORS = ["red", "yellow", "blue", "black", "white"]
PROMPTS = ["a small {} bird", "this bird is {} with a short beak", "a {} bird with {} wings"]
BIRDS = Job(dmgan.NAME, "--data data/birds", seed=0)
SWEEP = {v: Job(dmgan.NAME, f"--data data/birds --steps 8000 --lambda-ms {v}", 0) for v in LAMBDAS}
SHAPES = {v: [Job(dmgan.NAME, f"--lambda-ms {v}", seed) for seed in range(3)] for v in (0, 0.2)}


def figure_2(jobs: dict[float, Job], captions: list[str], name: str) -> None:
    """The same captions and noise under each lambda."""
    figure = dmgan.Figure((12, 0.5 + 0.6 * len(captions)), layout="constrained")
    for i, (value, job) in enumerate(jobs.items()):
        model = job.load().model
        torch.manual_seed(0)
        images = torch.stack([*dmgan.generate(model, [c for c in captions for _ in range(6)], 25)])
        ax = figure.add_subplot(1, len(jobs), i + 1, title=f"λ = {value}")
        dmgan.show_rows(ax, images, 6, captions if i == 0 else [])
    figure.savefig(FIGURES / name)


def shapes() -> None:
    finish(job for jobs in SHAPES.values() for job in jobs)
    forms = {"match": ".1%", "modes": ".2f", "effective_modes": ".1f", "diversity": ".3f"}
    for value, jobs in SHAPES.items():
        scores = [job.summary()["scores"] for job in jobs]
        cells = ([f"{s['model'][key]:{form}}" for s in scores] for key, form in forms.items())
        print_row(value, *map(", ".join, cells))
    print_row("Real", *(f"{scores[0]['real'][key]:{form}}" for key, form in forms.items()))


def histograms(images: Tensor) -> Tensor:
    """The root of each of 216 colours' share of the central quarter: (N, 3, 64, 64) -> (N, 216)."""
    red, green, blue = (images[..., 16:48, 16:48].long() * 6 // 256).flatten(2).unbind(dim=1)
    bins = 36 * red + 6 * green + blue
    return (torch.zeros(len(bins), 216).scatter_add(1, bins, torch.ones(bins.shape)) / 1024).sqrt()


@cache
def color_reader() -> tuple[nn.Module, float]:
    """A linear classifier of real birds' main colour, and its accuracy on the test birds, with
    the colours weighed equally. The GAN never sees it."""

    def labelled(examples: list[dmgan.Example]) -> tuple[Tensor, Tensor]:
        images, labels = [], []
        for example in examples:  # birds whose captions name one colour most, and in most captions
            counts = Counter(
                w for caption in example.captions for w in set(dmgan.split_words(caption))
            )
            color = max(
                [*COLORS, "brown", "grey", "gray", "green", "orange"], key=counts.__getitem__
            )
            if color in COLORS and counts[color] >= 8:
                images.append(dmgan.read_square(example, 64))
                labels.append(COLORS.index(color))
        return histograms(torch.stack(images)), torch.tensor(labels)

    data = dmgan.load_data(Path("data/birds"), "cpu")
    (x, y), (test_x, test_y) = labelled(data.train), labelled(data.test)
    torch.manual_seed(0)
    net, weights = nn.Linear(216, len(COLORS)), 1 / y.bincount()
    fit(net, lambda rows: F.cross_entropy(net(x[rows]), y[rows], weights), len(x), steps=3000)
    right = (net(test_x).argmax(dim=1) == test_y).float()
    return net, float(torch.stack([right[test_y == i].mean() for i in test_y.unique()]).mean())


def color_accuracy(job: Job) -> list[float]:
    """For each colour, the share of 300 prompted samples in which the reader sees it."""
    model, net, shares = job.load().model, color_reader()[0], []
    torch.manual_seed(0)
    for i, color in enumerate(COLORS):
        captions = [prompt.replace("{}", color) for prompt in PROMPTS] * 100
        seen = net(histograms(torch.stack([*dmgan.generate(model, captions, 25)]))).argmax(dim=1)
        shares.append(float((seen == i).float().mean()))
    return shares


def print_birds(jobs: dict[float, Job]) -> None:
    finish(jobs.values())
    forms = {"fid": ".1f", "kid": ".3f", "recall": ".2f", "r_precision": ".2f", "diversity": ".3f"}
    for value, job in jobs.items():
        scores, colors = job.summary()["scores"], color_accuracy(job)
        cells = [f"{scores['model'][key]:{form}}" for key, form in forms.items()]
        print_row(value, *cells, f"{sum(colors) / 5:.0%}", ", ".join(f"{c:.0%}" for c in colors))
    cells = [f"{scores['real'][key]:{form}}" for key, form in forms.items()]
    print_row("Real", *cells, f"{color_reader()[1]:.0%}")


def birds() -> None:
    print("{seconds:.0f} s, {memory:.2f} GB".format(**timed(BIRDS)))
    run = BIRDS.load()
    print_birds({run.settings.lambda_ms: BIRDS})
    print({phase: round(seconds) for phase, seconds in BIRDS.summary()["seconds"].items()})
    torch.manual_seed(0)
    sheet = torch.stack([*dmgan.generate(run.model, run.captions[:64])])
    save_image(sheet / 255, FIGURES / "birds_unpicked.jpg", nrow=16, pad_value=1)
    run.out = FIGURES
    run.captions = [PROMPTS[1].format(color) for color in [*COLORS, "brown"]]
    dmgan.preview(run, "birds.png")
    dmgan.main(
        ["--sample", "8", "--prompt", "a yellow bird with black wings", "--out", str(BIRDS.out)]
    )
    shutil.copy(BIRDS.out / "attention.png", FIGURES)


def sweep() -> None:
    print_birds(SWEEP)
    figure_2(SWEEP, [PROMPTS[0].format(color) for color in COLORS], "birds_lambda.png")


if __name__ == "__main__":
    parts = {"shapes": shapes, "birds": birds, "sweep": sweep}
    for part in sys.argv[1:] or parts:
        parts[part]()
