"""Harder data for mssgan_mnist.py, made here and passed through --data.

python -m benchmarks.harder_mnist [stacked] [rare]
"""

import sys
from functools import cache

import numpy as np
import torch
from torch import Tensor

import metrics
import mssgan_mnist as mnist
from benchmarks.runner import FOLDER, Job, finish, print_row

SAMPLES = 50_000
RARE = [0, 4, 8]
STACKED_JOB = Job(
    mnist.NAME, f"--data {FOLDER}/stacked.npz --width 64 --noise 64 --slack 0", seed=0
)
RARE_JOBS = [
    Job(mnist.NAME, f"--data {FOLDER}/rare.npz --generators {k} --slack 0", seed=0) for k in (1, 2)
]


@cache
def scorer() -> mnist.Encoder:
    """Trained on all of ordinary MNIST, so it knows every digit equally well."""
    return mnist.train_scorer(mnist.load_data(None, "cpu"))[0]


def digits_in(images: Tensor) -> Tensor:
    """The digit in each channel: (N, C, 28, 28) -> (N, C)."""
    return mnist.embed(scorer(), images.reshape(-1, 1, 28, 28))[1].view(len(images), -1)


def samples_of(job: Job) -> Tensor:
    return mnist.sample(job.load().model, SAMPLES, job.seed)[0]


def save(name: str, images: Tensor) -> Tensor:
    with metrics.whole_file(FOLDER / name) as file:
        np.savez(file, images=images.numpy())
    return images


def make_stacked() -> Tensor:
    """Three random digits as red, green and blue: 1,000 modes."""
    x, rng = mnist.load_data(None, "cpu").x, np.random.RandomState(0)
    return save("stacked.npz", x[torch.from_numpy(rng.randint(len(x), size=(100_000, 3))), 0])


def make_rare() -> Tensor:
    """MNIST with only every twentieth image of the RARE digits."""
    data = mnist.load_data(None, "cpu")
    assert data.labels is not None
    keep = ~torch.isin(data.labels, torch.tensor(RARE))
    for digit in RARE:
        keep[(data.labels == digit).nonzero()[::20]] = True
    return save("rare.npz", data.x[keep])


def stacked() -> None:
    real = make_stacked()
    finish([STACKED_JOB])
    for name, images in [("MSSGAN", samples_of(STACKED_JOB)), ("real", real[:SAMPLES])]:
        modes = digits_in(images) @ torch.tensor([100, 10, 1])
        found, divergence = metrics.mode_coverage(modes, torch.ones(1000))
        print_row(name, found, f"{divergence:.4f}")


def rare() -> None:
    real = make_rare()
    finish(RARE_JOBS)
    for name, images in [("real", real), *((job.flags, samples_of(job)) for job in RARE_JOBS)]:
        shares = metrics.class_shares(digits_in(images)[:, 0], 10)
        print_row(name, *(f"{shares[digit]:.2%}" for digit in RARE))


if __name__ == "__main__":
    parts = {"stacked": stacked, "rare": rare}
    for part in sys.argv[1:] or parts:
        parts[part]()
