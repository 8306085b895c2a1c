"""Harder data for mssgan_mnist.py, made here and passed through --data.

python -m benchmarks.harder_mnist [stacked] [rare]
"""

import shutil
import sys
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import MNIST
from torchvision.transforms import RandomCrop

import metrics
import mssgan_mnist as mnist
from benchmarks.mnist import nearest_distance
from benchmarks.runner import FOLDER, Job, finish, print_row

SAMPLES = 50_000
RARE = [0, 4, 8]
STACKED = f"--data {FOLDER}/stacked.npz --preset many --networks covering --width 64 --noise 96"
STACKED += " --penalty 3 --beta 0.005 --weight-decay 0.03 --steps 10000"
STACKED_JOBS = [Job(mnist.NAME, f"{STACKED} --generators 2000", seed) for seed in range(3)]
CHANGES = ["--generators 1", "--generators 2000 --networks shared"]
CHANGED_JOBS = [Job(mnist.NAME, f"{STACKED} {change}", seed=0) for change in CHANGES]
RARE_JOBS = [Job(mnist.NAME, f"--data {FOLDER}/rare.npz --generators {k}", seed=0) for k in (1, 2)]


@cache
def digit_reader() -> nn.Module:
    """Three digits make a mode, so this is a stronger classifier than the script's scorer."""
    torch.manual_seed(0)
    train, test = (MNIST("data", train=train, download=True) for train in (True, False))
    net = nn.Sequential()
    for a, b, kernel in [(1, 24, 5), (24, 48, 3), (48, 96, 3)]:
        net.extend([nn.Conv2d(a, b, kernel, padding="same"), nn.MaxPool2d(2)])
        net.extend([nn.BatchNorm2d(b), nn.ReLU()])
    net.extend([nn.Flatten(), nn.Dropout(0.3), nn.Linear(96 * 9, 10)])
    net.to(memory_format=torch.channels_last)

    def loss(rows: Tensor) -> Tensor:
        images = RandomCrop(28, padding=2)(train.data[rows, None])
        return F.cross_entropy(net(images / 255), train.targets[rows], label_smoothing=0.05)

    mnist.fit(net, loss, len(train), steps=2500)
    net.eval()
    guesses = torch.cat([net(part[:, None] / 255).argmax(dim=1) for part in test.data.split(250)])
    print(f"The digit reader is right on {(guesses == test.targets).float().mean():.2%} of tests")
    return net


def digits_in(images: Tensor) -> Tensor:
    """The digit in each channel: (N, C, 28, 28) -> (N, C)."""
    parts = images.reshape(-1, 1, 28, 28).split(250)
    return torch.cat([digit_reader()(x / 255).argmax(dim=1) for x in parts]).view(len(images), -1)


def unclear_share(images: Tensor) -> float:
    """The share of digits of which the reader is under 70% sure."""
    parts = images.reshape(-1, 1, 28, 28).split(250)
    sureness = torch.cat([digit_reader()(x / 255).softmax(dim=1).amax(dim=1) for x in parts])
    return float((sureness < 0.7).float().mean())


def samples_of(job: Job) -> Tensor:
    return mnist.sample(job.load().model, SAMPLES, job.seed)[0]


def save(name: str, images: Tensor) -> Tensor:
    with metrics.whole_file(FOLDER / name) as file:
        np.savez(file, images=images.numpy())
    return images


def stack(digits: Tensor, count: int) -> Tensor:
    """Three random digits, of (N, 28, 28), as red, green and blue: 1,000 modes."""
    return digits[torch.from_numpy(np.random.RandomState(0).randint(len(digits), size=(count, 3)))]


def make_rare() -> Tensor:
    """MNIST with only every twentieth image of the RARE digits."""
    data = mnist.load_data(None, "cpu")
    assert data.labels is not None
    keep = ~torch.isin(data.labels, torch.tensor(RARE))
    for digit in RARE:
        keep[(data.labels == digit).nonzero()[::20]] = True
    return save("rare.npz", data.x[keep])


def lengthened(job: Job, steps: int) -> Job:
    """A job that goes on from a finished one."""
    longer = job._replace(flags=f"{job.flags} --steps {steps}")
    if not longer.out.exists():
        longer.out.mkdir()
        shutil.copy(job.out / "checkpoint.pt", longer.out)
    return longer


def stacked() -> None:
    training = save("stacked.npz", stack(mnist.load_data(None, "cpu").x[:, 0], 100_000))

    def print_modes(name: str, images: Tensor) -> None:
        modes = digits_in(images) @ torch.tensor([100, 10, 1])
        found, divergence = metrics.mode_coverage(modes, torch.ones(1000))
        distance = nearest_distance(images[:500], training)
        unclear = unclear_share(images[:5000])
        print_row(name, found, f"{divergence:.4f}", f"{unclear:.0%}", f"{distance:.2f}")

    finish(STACKED_JOBS + CHANGED_JOBS)
    longer = [lengthened(job, 45_000) for job in STACKED_JOBS]
    finish(longer)
    for job in STACKED_JOBS + longer + CHANGED_JOBS:
        run = job.load()
        name = f"{run.settings.networks}, K = {run.model.k}, seed {job.seed}, {run.step} steps"
        print_modes(f"{name}, {run.seconds['training']:.0f} s", samples_of(job))
    print_modes("Test digits", stack(MNIST("data", train=False).data, SAMPLES))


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
