"""MSSGAN on MNIST: one generator per K-means subspace, held there by a classifier.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073). A lone generator can fool the discriminator with a few kinds
of digit. So split the data into K subspaces, train a classifier to tell them apart, and fine
generator i whenever that classifier puts its sample outside subspace i.

    python mssgan_mnist.py --generators 2                    minutes on a CPU
    python mssgan_mnist.py --preset paper                    section 3.1 as printed
    python mssgan_mnist.py --sample 1000 --out runs/NAME     draw from a saved run

The rows of Table 1:

    MGO-GAN   --guide orthogonal                 MSSGAN            --generators 2
    BEGANv3   --loss beganv3 --generators 1      MSSGAN + BEGAN    --loss began --generators 5
    WGAN-GP   --loss wgan-gp --generators 1      MSSGAN + WGAN-GP  --loss wgan-gp --generators 5

Shapes: N images, C channels, K generators, R rows per generator, B = R K rows per batch, Z noise.
"""

import argparse
import copy
import gzip
import io
import json
import math
import os
import re
import shlex
import signal
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.datasets import MNIST
from torchvision.utils import make_grid

import kmeans
import metrics

Args = argparse.Namespace
Run = dict[str, Any]  # a checkpoint: settings, data, step, weights, optimisers and log

# ---- Settings ------------------------------------------------------------------------------------

SETTINGS: dict[str, tuple[Any, Any, tuple[Any, ...], str]] = {
    # flag: (fast, paper, range or choices, meaning). A * marks what the paper leaves open.
    "generators": (2, 2, (1, 100, "auto"), "K; auto picks it from the data"),
    "beta": (0.02, 0.01, (0.0, 1e3), "weight of the guide in the generators' loss"),
    "guide": ("classifier", "classifier", ("classifier", "orthogonal"), "MSSGAN's or MGO-GAN's"),
    "loss": ("jsd", "jsd", ("jsd", "wgan-gp", "began", "beganv3"), "the adversarial loss"),
    "mixture": ("shares", "uniform", ("shares", "uniform"), "weigh generators by subspace size?"),
    "networks": ("fast", "paper", ("fast", "paper"), "layers of G and D"),
    "width": (32, 32, (1, 256), "base number of channels*"),
    "noise": (16, 100, (1, 1024), "size of z"),
    "steps": (15_000, None, (1, 10**8), "generator updates"),
    "epochs": (None, 200, (1, 10**4), "or this many passes over the data"),
    "batch_size": (64, 64, (1, 2048), "reals per step; the generators share as many fakes*"),
    "lr": (3e-3, 1e-3, (0.0, 1e3), "the generators' learning rate"),
    "lr_d": (2e-3, 1e-3, (0.0, 1e3), "the discriminator's learning rate"),
    "adam_beta1": (0.0, 0.5, (0.0, 0.9999), "Adam's momentum"),
    "adam_beta2": (0.99, 0.999, (0.0, 0.9999), "Adam's memory of gradient sizes"),
    "weight_decay": (0.03, 0.0, (0.0, 10.0), "as in AdamW"),
    "cooldown": (0.8, 0.0, (0.0, 1.0), "last share of the run, over which the rates fall"),
    "penalty": (1.0, 0.0, (0.0, 1e3), "weight of D's gradient penalty"),
    "penalty_every": (4, 1, (1, 100), "steps between penalties"),
    "d_steps": (1, 1, (1, 100), "updates of D per step"),
    "began_gamma": (1.5, 0.5, (0.0, 2.0), "BEGAN's target for fakes' error over reals'"),
    "began_rate": (0.1, 0.001, (0.0, 1.0), "how fast BEGAN steers to it"),
    "fakes": ("reused", "fresh", ("reused", "fresh"), "does G learn on D's batch, or a new one?"),
    "average": (0.125, 0.0, (0.0, 1.0), "sample from G averaged over this share of the run"),
    "guide_steps": (1000, 12_700, (1, 10**6), "pre-training; 12,700 is 30 epochs of MNIST"),
    "seed": (0, 0, (0, 2**32), "of the run; with --sample or --evaluate, of the draw"),
}
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, loss or guide): other defaults
    ("paper", "wgan-gp"): {"generators": 5, "penalty": 10.0, "d_steps": 5},
    ("paper", "began"): {"generators": 5, "beta": 1e-4, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "beganv3"): {"generators": 1, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "orthogonal"): {"beta": 1.0},
    ("fast", "wgan-gp"): {"beta": 0.2, "batch_size": 32, "lr": 8e-3, "lr_d": 4e-3}
    | {"penalty": 2.0, "penalty_every": 1, "d_steps": 3},
    # Without the penalty and a gamma above 1, BEGAN collapses onto the easiest digit, 1.
    ("fast", "began"): {"batch_size": 32, "penalty": 2.0},
    ("fast", "beganv3"): {"batch_size": 32, "penalty": 2.0, "began_gamma": 1.2},
    ("fast", "orthogonal"): {"mixture": "uniform"},
}
NAME, FORMAT = "mssgan_mnist", 1  # stamped on checkpoints

# ---- Data ----------------------------------------------------------------------------------------

BUNDLED = Path(__file__).resolve().parent / "mssgan_digits" / "mnist_5k.npz"
DATA_HELP = "a folder of IDX files, or an .npz of images and labels (default: download MNIST)"
MAX_BYTES = 2**30  # of a data file, unpacked


class Data(NamedTuple):
    x: Tensor  # (N, C, 28, 28) uint8
    labels: Tensor | None  # (N,) for scoring only: training never sees them
    classes: list[str]
    about: dict[str, Any]  # what a run records of it


def pixels(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1], the range of the generators' tanh."""
    return images.div(127.5).sub_(1)


def download_mnist() -> Path:
    """MNIST, downloaded on first use; without a network, the bundled digits."""
    socket.setdefaulttimeout(15)  # a network that drops packets must not hang the run
    try:
        return Path(MNIST("data", download=True).raw_folder)
    except (OSError, RuntimeError, EOFError):
        print("MNIST could not be downloaded or read from data/MNIST: using 5,000 bundled digits")
        return BUNDLED


def read_idx(folder: Path, kind: str) -> np.ndarray | None:
    """The training "images" or "labels" in MNIST's format, from anywhere below the folder."""
    pattern = re.compile(rf"train-{kind}[-.]idx\d[-.]ubyte(\.gz)?", re.IGNORECASE)
    files = [f for f in sorted(folder.rglob("*")) if pattern.fullmatch(f.name) and f.is_file()]
    raw = b""
    for file in files:
        with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
            before, raw = raw, stream.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES or raw[:3] != b"\0\0\x08":  # 8 is IDX's code for uint8
            raise ValueError(f"{file} is not an IDX file of uint8 under 1 GiB")
        if before and before != raw:
            raise ValueError(f"{files[0]} and {file} differ; name the folder of one of them")
    if not files:
        return None
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    values = np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes)
    if len(values) != shape.prod():
        raise ValueError(f"{files[0]} is damaged or cut short; get a new copy")
    return values.reshape(shape)


def to_uint8(images: np.ndarray) -> Tensor:
    """28x28 images, channels first, last or absent, in any usual range -> (N, C, 28, 28)."""
    if images.shape[1:] in [(28, 28, 1), (28, 28, 3)]:
        images = images.transpose(0, 3, 1, 2)
    if images.shape[1:] not in [(784,), (28, 28), (1, 28, 28), (3, 28, 28)] or len(images) < 20:
        raise ValueError(f"need 20 or more 28x28 images of 1 or 3 channels, not {images.shape}")
    least, most = float(images.min()), float(images.max())
    for low, high in [(0, 1), (-1, 1), (0, 255)]:
        if low - 1e-3 <= least and most <= high + 1e-3:
            if images.dtype != np.uint8 or high != 255:
                images = ((images.astype(np.float32) - low) * (255 / (high - low))).round()
            return torch.from_numpy(images.astype(np.uint8, "C")).view(len(images), -1, 28, 28)
    raise ValueError(f"pixels span {least:g} to {most:g}; scale them to 0..255, 0..1 or -1..1")


def load_data(path: Path | None, device: str) -> Data:
    path = (path or download_mnist()).resolve()
    if path.is_dir():
        images, labels = read_idx(path, "images"), read_idx(path, "labels")
    else:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if archive.zip and sum(f.file_size for f in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 1 GiB; save uint8 pixels, or fewer images")
            images, labels = archive.get("images"), archive.get("labels")
    if images is None:
        raise ValueError("found no train-images-idx3-ubyte file, and no array called `images`")
    x = to_uint8(images)
    name = "5,000 bundled digits, not full MNIST" if path == BUNDLED else "/".join(path.parts[-2:])
    about = {"name": name, "path": str(path), "checksum": zlib.crc32(x.numpy().data)}
    if labels is None:
        return Data(x.to(device), None, [], about)
    classes, index = np.unique(labels.ravel(), return_inverse=True)
    if len(index) != len(x) or len(classes) > 1000:
        raise ValueError(f"need one label for each of {len(x)} images, of at most 1,000 classes")
    return Data(x.to(device), torch.from_numpy(index).to(device), list(map(str, classes)), about)


# ---- Networks ------------------------------------------------------------------------------------


class GroupedLinear(nn.Module):
    """K separate linear layers as one batched product: (R, K inputs) -> (R, K outputs)."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(groups, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        x = x.view(len(x), len(self.weight), -1).transpose(0, 1)  # (K, R, inputs)
        return torch.baddbmm(self.bias, x, self.weight).transpose(0, 1).flatten(1)


class Generators(nn.Module):
    """K separate generators, side by side in grouped layers, so K of them cost little more than
    one. No weight or activation is shared. (R, K, Z) -> (B, C, 28, 28); row b is from b % K.
    """

    def __init__(self, k: int, noise: int, width: int, channels: int, paper: bool = False) -> None:
        super().__init__()
        w = k * width
        up, conv = partial(nn.ConvTranspose2d, groups=k), partial(nn.Conv2d, groups=k)
        if paper:  # Section 3.1 says stride 1, which cannot reach 28x28 in three blocks: we use 2.
            last = up(w, k * channels, 4, 2, 1)
            self.stem = nn.Sequential(nn.Unflatten(1, (-1, 1, 1)))
            self.body = nn.Sequential(
                up(k * noise, 4 * w, 4), nn.LeakyReLU(0.02), nn.BatchNorm2d(4 * w),       # 4x4
                up(4 * w, 2 * w, 4, 2, 1), nn.LeakyReLU(0.02), nn.BatchNorm2d(2 * w),     # 8x8
                up(2 * w, w, 4, 2, 2), nn.LeakyReLU(0.02), nn.BatchNorm2d(w),             # 14x14
                last, nn.Tanh(),                                                          # 28x28
            )  # fmt: skip
            # Ours: the paper leaves the first weights open. Start dark and faint, like the mean
            # digit. From grey noise D wins at once, Eq. 3 goes flat, and G never learns.
            last.weight.data *= 0.3
            last.bias = nn.Parameter(torch.full((k * channels,), -1.0))
        else:  # Convolutions stop at 7x7, where they are cheap. GroupNorm needs no large batch.
            self.stem = nn.Sequential(
                GroupedLinear(noise, 4 * width, k), nn.GroupNorm(k, 4 * w), nn.SiLU(),
                GroupedLinear(4 * width, 16 * width, k), nn.Unflatten(1, (w, 4, 4)),      # 4x4
            )  # fmt: skip
            self.body = nn.Sequential(
                nn.GroupNorm(k, w), nn.SiLU(),
                up(w, w, 3, 2, 1), nn.GroupNorm(k, w), nn.SiLU(),                         # 7x7
                conv(w, w, 3, 1, 1), nn.GroupNorm(k, w), nn.SiLU(),
                conv(w, 16 * k * channels, 3, 1, 1), nn.PixelShuffle(4), nn.Tanh(),       # 28x28
            )  # fmt: skip

    def forward(self, z: Tensor) -> Tensor:
        x = self.stem(z.flatten(1)).contiguous(memory_format=torch.channels_last)
        return self.body(x).reshape(z.shape[0] * z.shape[1], -1, 28, 28)


class Encoder(nn.Module):
    """(B, C, 28, 28) -> (B, outputs): the fast discriminator, and every other reader of digits."""

    def __init__(self, width: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4 * channels, width, 4, 2, 1), nn.LeakyReLU(0.02),                  # 7x7
            nn.Conv2d(width, 2 * width, 3, 2), nn.LeakyReLU(0.02),                        # 3x3
            nn.Flatten(), nn.Linear(18 * width, 4 * width), nn.LeakyReLU(0.02),
        )  # fmt: skip
        self.head = nn.Linear(4 * width, outputs)

    def features(self, x: Tensor) -> Tensor:
        # MNIST's mean pixel is -0.74, and centred inputs learn faster. Folding 2x2 pixels into
        # channels spares a convolution at full size.
        x = F.pixel_unshuffle(x + 0.75, 2)  # 14x14
        return self.layers(x.contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


def paper_discriminator(width: int, channels: int, batch_norm: bool) -> nn.Module:
    """Section 3.1, with stride 2: (B, C, 28, 28) -> (B, 1)."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(channels, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.02)]  # 14x14, 7x7, 3x3
        layers += [nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36 * width, 1))


class Autoencoder(nn.Module):
    """BEGAN's discriminator: an image scores minus its reconstruction error, (B, 1).

    `variational` makes it BEGANv3's, which we reconstructed from MSSGAN's description of it.
    """

    def __init__(self, width: int, channels: int, variational: bool = False) -> None:
        super().__init__()
        self.variational = variational
        self.encoder = Encoder(width, channels, 2 * width if variational else width)
        self.decoder = nn.Sequential(
            nn.Linear(width, 8 * width), nn.ReLU(), nn.Linear(8 * width, 784 * channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        code = self.encoder(x)
        if self.variational:
            mean, log_variance = code.chunk(2, dim=1)
            code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        # BEGAN allows L1 or L2. Most pixels are black, so L1 stalls at an all-black image.
        return -(x.flatten(1) - self.decoder(code)).square().mean(dim=1, keepdim=True)


class MSSGAN(nn.Module):
    """Figure 1: all that a run learns."""

    def __init__(self, args: Args, k: int, features: int) -> None:
        super().__init__()
        self.k, self.noise = k, args.noise
        channels, paper = features // 784, args.networks == "paper"
        self.generators = Generators(k, args.noise, args.width, channels, paper)
        self.average = copy.deepcopy(self.generators).requires_grad_(False).eval()
        self.discriminator: nn.Module = Encoder(args.width, channels, 1)
        if args.loss in ("began", "beganv3"):
            self.discriminator = Autoencoder(args.width, channels, args.loss == "beganv3")
        elif paper:  # a gradient penalty is per sample, and BatchNorm would mix the samples
            self.discriminator = paper_discriminator(args.width, channels, args.penalty == 0)
        # The paper leaves C's layers open. K-means borders are planes, so one layer is enough.
        self.guide: nn.Module = nn.Sequential(nn.Flatten(), nn.Linear(features, k))
        if args.guide == "orthogonal":
            self.guide = Encoder(args.width, channels, args.width)
        self.centers = nn.Buffer(torch.zeros(k, features))
        self.mixture = nn.Buffer(torch.full((k,), 1 / k))  # how often each generator is drawn
        self.balance: Tensor = nn.Buffer(torch.zeros(()))  # BEGAN's k_t
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


# ---- Losses --------------------------------------------------------------------------------------
# `real` and `fake` are D's scores, (B,), before any sigmoid. Each loss is minimised. `weights`,
# (B,), sum to 1 over the fakes: equal weights give the paper's 1/k. The classifier's term in
# Eq. 9 and 12 does not depend on D, so D's losses leave it out.


def jsd_d_loss(real: Tensor, fake: Tensor, weights: Tensor) -> Tensor:
    """Eq. 2 and 9, negated: -log D(x) - log(1 - D(G(z)))."""
    return -F.logsigmoid(real).mean() - F.logsigmoid(-fake) @ weights


def jsd_g_loss(fake: Tensor) -> Tensor:
    """Eq. 3, and the first term of Eq. 10: log(1 - D(G(z)))."""
    return F.logsigmoid(-fake).mean()


def subspace_loss(logits: Tensor) -> Tensor:
    """C(G_i(z)) in Eq. 10 and 13, which we read as Eq. 7 with target i. logits: (R, K, K)."""
    return -logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean()


def wasserstein_d_loss(real: Tensor, fake: Tensor, weights: Tensor) -> Tensor:
    """Eq. 5 and 12, negated: D(G(z)) - D(x). Eq. 11 misprints D(G(z)) as D(x)."""
    return fake @ weights - real.mean()


def wasserstein_g_loss(fake: Tensor) -> Tensor:
    """Eq. 6, and the first term of Eq. 13: -D(G(z)). Also BEGAN's, where -D is an error."""
    return -fake.mean()


def began_d_loss(
    real: Tensor, fake: Tensor, weights: Tensor, balance: Tensor, gamma: float, rate: float
) -> tuple[Tensor, Tensor]:
    """BEGAN: error(x) - k_t error(G(z)), and the next k_t, which steers their ratio to gamma."""
    real_error, fake_error = -real.mean(), -fake @ weights
    steered = balance + rate * (gamma * real_error - fake_error).detach()
    return real_error - balance * fake_error, steered.clamp(0, 1)


def vae_loss(mean: Tensor, log_variance: Tensor) -> Tensor:
    """BEGANv3, our reconstruction: KL(N(mean, variance) || N(0, 1)) for codes of shape (B, Z)."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1).mean()


def orthogonal_loss(codes: Tensor) -> Tensor:
    """MGO-GAN, our reconstruction: mean |cosine| between two generators' codes, (R, K, Z)."""
    k, unit = codes.shape[1], F.normalize(codes, dim=2)
    cosines = (unit @ unit.detach().mT).abs()  # (R, K, K); each generator moves only itself
    others = 1 - torch.eye(k, device=codes.device)
    return (cosines * others).sum(dim=2).mean() / max(k - 1, 1)


def squared_slopes(scores: Tensor, x: Tensor) -> Tensor:
    """|dD/dx|^2 for each sample, (B,), as part of the graph, so that D can learn from it."""
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return gradient.square().flatten(1).sum(dim=1)


def wasserstein_penalty(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """WGAN-GP: (|dD/dx| - 1)^2 at a random point between each real image and a fake one."""
    between = real.lerp(fake, torch.rand_like(real[:, :1, :1, :1])).detach().requires_grad_()
    return ((squared_slopes(critic(between), between) + 1e-12).sqrt() - 1).square().mean()


# ---- Training ------------------------------------------------------------------------------------

LOGGED = ("discriminator", "generator", "guide")  # what train_step returns


def discriminator_loss(model: MSSGAN, args: Args, x: Tensor, penalty: float) -> Tensor:
    """Eq. 9 or 12, or BEGAN's loss. x holds B reals, then B fakes."""
    D, rows = model.discriminator, len(x) // 2 // model.k
    weights = model.mixture.repeat(rows) / rows
    x.requires_grad_(penalty > 0 and args.loss != "wgan-gp")
    # One pass is faster, but the paper's BatchNorm must see reals and fakes apart.
    scores = torch.cat([D(half) for half in x.chunk(2)]) if args.networks == "paper" else D(x)
    real, fake = scores.view(2, -1)
    if args.loss == "wgan-gp":
        loss = wasserstein_d_loss(real, fake, weights)
        return loss + penalty * wasserstein_penalty(D, *x.chunk(2)) if penalty else loss
    if isinstance(D, Autoencoder):
        steering = (model.balance, args.began_gamma, args.began_rate)
        loss, model.balance = began_d_loss(real, fake, weights, *steering)
        if D.variational:  # the error is a mean over pixels, so the KL term is divided likewise
            loss = loss + vae_loss(*D.encoder(x.chunk(2)[0]).chunk(2, dim=1)) / x[0].numel()
    else:
        loss = jsd_d_loss(real, fake, weights)
    # R1 + R2 (Mescheder et al. 2018): a flat D keeps giving the generators a useful gradient.
    return loss + penalty * squared_slopes(scores, x).mean() if penalty else loss


def train_step(model: MSSGAN, optimizers: list[Any], x: Tensor, args: Args, step: int) -> Tensor:
    """Algorithm 1, with its loops over the generators done as one batch."""
    G, D, k = model.generators, model.discriminator, model.k
    g_optimizer, d_optimizer = optimizers
    rows = max(2, math.ceil(args.batch_size / k))
    penalty = 0 if step % args.penalty_every else args.penalty * args.penalty_every

    # Create a batch from each G_i and one from the real distribution. Update the discriminator.
    for _ in range(args.d_steps):
        fake = G(torch.randn(rows, k, args.noise, device=x.device))
        real = pixels(x[torch.randint(len(x), (rows * k,), device=x.device)])
        d_loss = discriminator_loss(model, args, torch.cat([real, fake.detach()]), penalty)
        descend(d_optimizer, d_loss)

    # Update each generator: fool D, and stay in your subspace (Eq. 10 or 13).
    if args.fakes == "fresh":
        fake = G(torch.randn(rows, k, args.noise, device=x.device))
    g_loss = (jsd_g_loss if args.loss == "jsd" else wasserstein_g_loss)(D(fake))
    guidance = subspace_loss if args.guide == "classifier" else orthogonal_loss
    guide_loss = guidance(model.guide(fake).view(rows, k, -1))
    descend(g_optimizer, g_loss + args.beta * guide_loss)

    update_average(model.average, G, rate=1 / (1 + args.average * step))
    return torch.stack([d_loss, g_loss, guide_loss]).detach()


def offline_step(x: Tensor, args: Args, run: Run) -> MSSGAN:
    """Section 2.2: split the data into subspaces, then train the guide and freeze it."""
    if (12 if args.generators == "auto" else args.generators) * args.width**2 > 2**19:
        fail("the networks would need too much memory; keep --generators x --width^2 under 2^19")
    images = pixels(x)
    centers, labels, shares = find_subspaces(images.flatten(1), args, run, most=12)
    model = MSSGAN(args, *centers.shape).to(x.device)
    model.centers.copy_(centers)
    if args.mixture == "shares":  # the paper's 1/k would draw a small subspace too often
        model.mixture.copy_(shares)
    if args.guide == "classifier":
        check_classifier(fit_classifier(model.guide, images, labels, args.guide_steps), run)
    else:  # how MGO-GAN trains its encoder is not public: ours is half of an autoencoder
        print("Guide: training an autoencoder", flush=True)
        net = Autoencoder(args.width, x.shape[1]).to(x.device)
        fit(net, lambda rows: -net(images[rows]).mean(), len(x), args.guide_steps)
        model.guide = net.encoder
    model.guide.requires_grad_(False)
    return model


def find_subspaces(points: Tensor, args: Args, run: Run, most: int) -> tuple[Tensor, ...]:
    """K-means: the centres (K, D), each point's subspace (N,), and the subspaces' shares (K,)."""
    k = args.generators
    if k == "auto":
        k, run["silhouettes"] = kmeans.choose_k(points, most, args.seed)
        best = run["silhouettes"].get(k, 0)
        print(f"Generators: {k}, whose clusters stand apart best (silhouette {best:.2f})")
    centers, labels, _ = kmeans.kmeans(points, min(k, len(points)), args.seed)
    shares = labels.bincount(minlength=k) / len(labels)
    if shares.min() == 0:
        fail(f"the data has too few distinct samples for {k} subspaces; lower --generators")
    print("Subspaces:", *(f"{share:.1%}" for share in shares), flush=True)
    return centers, labels, shares


def fit(net: nn.Module, loss: Callable[[Tensor], Tensor], count: int, steps: int) -> None:
    """Ordinary training of a helper network; `loss` takes a batch of row numbers below `count`."""
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    device = next(net.parameters()).device
    for step in metrics.counted(range(steps), steps, "Step"):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
        descend(optimizer, loss(torch.randint(count, (128,), device=device)))


def fit_classifier(net: nn.Module, x: Tensor, labels: Tensor, steps: int) -> float:
    """Minimise Eq. 7 on nine tenths of the data; return the accuracy on the other tenth."""
    order = torch.randperm(len(x), device=x.device)
    test, seen = order.tensor_split([len(x) // 10])
    fit(net, lambda rows: F.cross_entropy(net(x[seen[rows]]), labels[seen[rows]]), len(seen), steps)
    right = sum(int((net(x[rows]).argmax(dim=1) == labels[rows]).sum()) for rows in test.split(512))
    return right / len(test)


def check_classifier(accuracy: float, run: Run) -> None:
    run["classifier_accuracy"] = accuracy
    advice = "; section 5.2 advises 90%, so raise --guide-steps or lower --generators"
    print(f"Classifier: {accuracy:.1%} right on held-out data{advice * (accuracy < 0.9)}")


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One update. Gradients are computed for this optimiser's weights only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, rate: float) -> None:
    """A GAN circles its goal rather than reaching it, so its mean weights beat its last ones."""
    for mean, weight in zip(average.parameters(), live.parameters(), strict=True):
        mean.lerp_(weight, rate)
    for kept, statistic in zip(average.buffers(), live.buffers(), strict=True):
        kept.copy_(statistic)


def make_optimizers(model: MSSGAN, args: Args) -> list[Any]:
    betas = (args.adam_beta1, args.adam_beta2)
    adam = partial(torch.optim.AdamW, betas=betas, weight_decay=args.weight_decay, fused=True)
    return [adam(model.generators.parameters()), adam(model.discriminator.parameters())]


def set_rates(optimizers: list[Any], args: Args, left: float) -> None:
    """Over the cooldown G's rate falls to 0, and D's only to half, so that D keeps up with G."""
    scale = min(1, left / args.cooldown) if args.cooldown else 1
    optimizers[0].param_groups[0]["lr"] = args.lr * scale
    optimizers[1].param_groups[0]["lr"] = args.lr_d * max(scale, 0.5)


def sped_up(*nets: nn.Module) -> Callable[..., Tensor]:
    """train_step under --compile. On a GPU, small networks wait on kernel launches: so fuse their
    kernels, replay them as CUDA graphs, and multiply in TF32."""
    torch.set_float32_matmul_precision("high")
    torch.compiler.set_stance("force_eager")  # previews and scores have shapes of their own
    for net in nets:
        net.forward = torch.compile(net.forward, mode="reduce-overhead", dynamic=False)

    def update(model: Any, optimizers: list[Any], batch: Any, args: Args, step: int) -> Tensor:
        # A gradient penalty differentiates twice, which compiled code cannot.
        penalised = vars(args).get("penalty") and step % args.penalty_every == 0
        stance = torch.compiler.set_stance("force_eager" if penalised else "default")
        with stance, explained("--compile failed", "Leave it out"):
            torch.compiler.cudagraph_mark_step_begin()
            return train_step(model, optimizers, batch, args, step)

    return update


def train(model: MSSGAN, x: Tensor, args: Args, run: Run, flags: Args) -> None:
    """Repeat train_step from where the run stands, with a log, previews and checkpoints."""
    optimizers, steps, log = make_optimizers(model, args), run["steps"], run["log"]
    if "optimizers" in run:
        for optimizer, state in zip(optimizers, run["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        torch.manual_seed(args.seed + run["step"])  # a GPU goes on with new noise,
        torch.set_rng_state(run["rng"])  # and the CPU with exactly the same
    totals = run["totals"] = run["totals"].to(x.device)  # the losses since the last log row
    previews = {round(steps * (i / 30) ** 2 + 5, -1) for i in range(30)}  # most change comes early
    nets = model.generators, model.discriminator, model.guide
    update, progress = sped_up(*nets) if flags.compile else train_step, Progress(run)
    with stop_requests() as stop:
        next_save = save_run(model, optimizers, run, flags.out)
        for step in range(run["step"] + 1, steps + 1):
            set_rates(optimizers, args, left=1 - (step - 1) / steps)
            totals += update(model, optimizers, x, args, step - 1)
            run["step"] = step
            if step % 50 == 0 or step == steps:  # reading a GPU's numbers makes it wait
                check_finite([totals], run)
                log.append([step, *(totals / ((step - 1) % 50 + 1)).tolist()])
                totals.zero_()
            if step in previews or step == steps:
                preview(model, run, flags.out)
            progress.update()
            every = flags.checkpoint_every
            due = step % every == 0 if every else time.monotonic() > next_save
            if stop or due or step == steps:
                stopping = bool(stop)  # one that arrives during the save is met a step later
                next_save = save_run(model, optimizers, run, flags.out)
                if stopping:
                    raise KeyboardInterrupt


# ---- Evaluation ----------------------------------------------------------------------------------


@torch.no_grad()
def generate(model: MSSGAN, owners: Tensor, rng: torch.Generator) -> Tensor:
    """One sample from each generator named in `owners`: (N,) -> (N, C, 28, 28) uint8."""
    parts = (run_generators(model.average, model, part, rng) for part in owners.split(256))
    return torch.cat([((images + 1) * 127.5).round().byte() for images in parts])


def run_generators(G: nn.Module, model: MSSGAN, owners: Tensor, rng: torch.Generator) -> Tensor:
    """All generators run together; the n-th request for generator i takes its n-th row."""
    row = F.one_hot(owners, model.k).cumsum(dim=0).gather(1, owners[:, None])[:, 0] - 1
    z = torch.randn(int(row.max()) + 1, model.k, model.noise, generator=rng)
    return G(z.to(model.mixture.device))[row * model.k + owners]


def sample(model: MSSGAN, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Samples from the mixture, and the generator that made each."""
    rng = torch.Generator().manual_seed(seed)
    owners = kmeans.draw(model.mixture.cpu(), count, rng)
    return generate(model, owners, rng), owners.to(model.mixture.device)


def subspaces_of(x: Tensor, model: MSSGAN) -> Tensor:
    return torch.cat([kmeans.nearest(pixels(p).flatten(1), model.centers) for p in x.split(512)])


def check_generators(model: MSSGAN, x: Tensor, held: bool, seed: int) -> list[dict[str, Any]]:
    """Is each generator inside its subspace, by K-means itself, and as varied as that subspace?"""
    rng, subspaces, rows = torch.Generator().manual_seed(seed), subspaces_of(x, model), []
    owners = torch.arange(model.k).repeat(min(2000, 20_000 // model.k))
    fakes = generate(model, owners, rng)
    for i in range(model.k):
        fake, real = fakes[i :: model.k], x[(subspaces == i).nonzero()[:2000, 0]]
        inside = float((subspaces_of(fake, model) == i).float().mean())
        made, wanted = (float(v.float().var(dim=0, correction=0).sum()) for v in (fake, real))
        variety = math.sqrt(made / wanted) if wanted else 1.0
        fault = "has left its subspace" if held and inside < 0.9 else ""
        fault = "has died: its samples barely vary" if variety < 0.25 else fault
        share = float(model.mixture[i])
        rows.append({"share": share, "inside": inside, "variety": variety, "fault": fault})
    return rows


def train_scorer(data: Data) -> tuple[Encoder, float]:
    """The digit classifier of section 2.4.2, and its accuracy. Every run gets the same one."""
    assert data.labels is not None
    print("Training the scorer", flush=True)
    torch.manual_seed(0)
    net = Encoder(32, data.x.shape[1], len(data.classes)).to(data.x.device)
    return net, fit_classifier(net, pixels(data.x), data.labels, min(1500, len(data.x) // 5))


@torch.no_grad()
def embed(scorer: Encoder, x: Tensor) -> tuple[Tensor, Tensor]:
    """The scorer's features, (N, 128), and the class that it sees in each image, (N,)."""
    print(f"Features of {len(x):,} images", flush=True)
    parts = metrics.counted(x.split(256), math.ceil(len(x) / 256), "Batch")
    features = torch.cat([scorer.features(pixels(part)) for part in parts])
    return features, scorer.head(features).argmax(dim=1)


def compare(real: tuple[Tensor, ...], fake: tuple[Tensor, ...], classes: int) -> dict[str, float]:
    """Scores of two outputs of embed(), each in random order."""
    return {
        "fid": metrics.frechet_distance(real[0], fake[0]),
        "sd": metrics.sample_distribution(fake[1], classes),
        "sd_to_data": metrics.sample_distribution(fake[1], classes, real[1]),
        **metrics.precision_recall(real[0][:5000], fake[0][:5000])._asdict(),
    }


def evaluate(model: MSSGAN, data: Data, args: Args, seed: int) -> dict[str, Any]:
    held = args.guide == "classifier" and args.beta > 0
    result: dict[str, Any] = {"generators": check_generators(model, data.x, held, seed)}
    classes, count = len(data.classes), min(50_000, 10 * len(data.x))
    if classes < 2:
        remedy = "add labels of two or more classes to the data, then use --evaluate"
        return result | {"method": f"FID, SD, precision and recall are missing: {remedy}"}
    scorer, accuracy = train_scorer(data)
    order = torch.randperm(len(data.x), generator=torch.Generator().manual_seed(0))
    real = embed(scorer, data.x[order])
    fake = embed(scorer, sample(model, count, seed)[0])
    halves = zip(*(values.chunk(2) for values in real), strict=True)
    return result | {
        "method": f"{count:,} samples against {len(data.x):,} real images (precision to coverage: "
        f"at most 5,000 a side),\nin the 128 features of a classifier trained on their labels "
        f"({accuracy:.1%} right). Real: half against half.",
        "model": compare(real, fake, classes),
        "real": compare(next(halves), next(halves), classes),
        "class_shares": [metrics.class_shares(x[1], classes).tolist() for x in (fake, real)],
    }


# ---- Plots ---------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


@contextmanager
def figure(path: Path, run: Run, size: tuple[float, float], panels: int = 1) -> Iterator[Any]:
    """Axes to draw on. The saved picture names its data and its step."""
    fig = Figure(figsize=size, layout="constrained")
    yield fig.subplots(1, panels)
    fig.supxlabel(f"{run['data']['name']}, step {run['step']:,}", size=8, parse_math=False)
    write(path, partial(fig.savefig, format="png"))


def show_rows(ax: Axes, images: Tensor, groups: int, name: str) -> None:
    """Images ten to a row, in `groups` equal blocks of rows."""
    grid = make_grid(images.cpu(), nrow=10, padding=1, pad_value=60).permute(1, 2, 0)
    ax.imshow(grid.numpy(), interpolation="nearest")
    borders = np.linspace(0, len(grid) - 1, groups + 1)
    ax.hlines(borders[1:-1], 0, grid.shape[1] - 1, color=COLORS[1])
    ax.set(xticks=[], ylabel=name, yticks=(borders[1:] + borders[:-1]) / 2)
    ax.set_yticklabels(map(str, range(groups)))


def preview(model: MSSGAN, run: Run, out: Path, name: str = "preview.png") -> None:
    """Figure 3: a block of rows per generator, always from the same noise."""
    owners = torch.arange(model.k).repeat_interleave(10 * max(10 // model.k, 1))
    images = generate(model, owners, torch.Generator().manual_seed(0))
    with figure(out / name, run, (5, 0.4 + 0.045 * len(images))) as ax:
        show_rows(ax, images, model.k, "generator")


def save_samples(samples: Tensor, owners: Tensor, run: Run, out: Path) -> None:
    write(out / "samples.npz", partial(np.savez, samples=samples, generator=owners))
    with figure(out / "samples.png", run, (5, 5)) as ax:
        show_rows(ax, samples[:100], 1, "")
        ax.set(yticks=[], title="Samples from the mixture")


def plot_results(model: MSSGAN, data: Data, result: dict[str, Any], run: Run, out: Path) -> None:
    x = data.x[:: max(1, len(data.x) // 3000)]
    subspaces = subspaces_of(x, model).cpu()
    with figure(out / "figure2_subspaces.png", run, (10, 4.8), panels=2) as (left, right):
        points = pixels(x).flatten(1).cpu()
        plane = points @ torch.pca_lowrank(points)[2][:, :2]
        left.scatter(*plane.numpy().T, s=4, c=[COLORS[i % 8] for i in subspaces.tolist()])
        left.set(title="K-means subspaces", xlabel="principal axis 1", ylabel="principal axis 2")
        per = 10 * max(10 // model.k, 1)
        sheet = x.new_zeros(model.k, per, *x.shape[1:])
        for i, center in enumerate(model.centers):
            members = x[subspaces == i][: per - 1]
            sheet[i, 0] = ((center + 1) * 127.5).round().view(x.shape[1:])
            sheet[i, 1 : 1 + len(members)] = members
        show_rows(right, sheet.flatten(0, 1), model.k, "subspace")
        right.set_title("Each centre, then real members")
    preview(model, run, out, "figure3_samples.png")
    if "class_shares" in result:
        with figure(out / "figure4_classes.png", run, (7, 3.5)) as ax:
            made, real = 100 * np.array(result["class_shares"])
            places, every = np.arange(len(real)), math.ceil(len(real) / 20)
            ax.bar(places - 0.2, made, 0.4, color=COLORS[0], label="generated")
            ax.bar(places + 0.2, real, 0.4, color=COLORS[1], label="real")
            ax.set_xticks(places[::every], data.classes[::every], parse_math=False)
            ax.set(xlabel="class", ylabel="share of the images (%)")
            ax.legend(loc="lower right", ncols=2, bbox_to_anchor=(1, 1))


def plot_history(run: Run, out: Path) -> None:
    log = np.array(run["log"]).reshape(-1, 1 + len(LOGGED))
    with figure(out / "losses.png", run, (10, 3), panels=len(LOGGED)) as axes:
        for ax, name, values in zip(axes, LOGGED, log.T[1:], strict=True):
            ax.plot(log[:, 0], values, color=COLORS[0])
            ax.set(title=f"{name} loss", xlabel="step")
    if scores := run.get("silhouettes"):
        with figure(out / "choice_of_k.png", run, (6, 3.5)) as ax:
            ax.plot(list(scores), list(scores.values()), "o-", color=COLORS[0])
            ax.axvline(max(scores, key=scores.get), color=COLORS[1], zorder=0)
            ax.set(xlabel="generators", ylabel="mean silhouette", title="The highest is chosen")


# ---- Runs: flags, files and the terminal ---------------------------------------------------------


def fail(message: str) -> NoReturn:
    sys.exit("error: " + " ".join(message.split()))


@contextmanager
def explained(context: str, remedy: str) -> Iterator[None]:
    """A damaged file can make a reader raise anything: give one line instead of a traceback."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        fail(f"{context}: {cause.rstrip('.')}. {remedy}")


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, so that a step is never cut in half."""
    requests: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(s, lambda number, _: requests.append(number)) for s in signals]
    try:
        yield requests
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)


class Progress:
    """Adds up a run's training time, and shows it: one live line, or plain lines when piped."""

    def __init__(self, run: Run) -> None:
        self.run, self.before = run, run["seconds"].get("training", 0.0)
        self.start = self.shown = time.monotonic()

    def update(self) -> None:
        now, live = time.monotonic(), sys.stdout.isatty()
        step, steps = self.run["step"], self.run["steps"]
        seconds = self.run["seconds"]["training"] = self.before + now - self.start
        if now - self.shown > (0.2 if live else 4) or step == steps:
            self.shown, speed = now, step / seconds
            line = f"Step {step:,} of {steps:,}, {speed:.0f}/s, {(steps - step) / speed:.0f} s left"
            print(f"{line}   \r" if live and step < steps else f"{line}\n", end="", flush=True)


def write(path: Path, save: Callable[[io.BytesIO], object]) -> None:
    """Replace a file whole or not at all, even under kill -9 or on a full disk."""
    save(buffer := io.BytesIO())
    partial_file = path.with_name(f".{path.name}.partial")
    try:
        with partial_file.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)


def check_finite(tensors: list[Tensor], run: Run) -> None:
    if not all(values.isfinite().all() for values in tensors):
        remedy = "the last good checkpoint is kept; start again with a lower --lr and --lr-d"
        fail(f"training stopped being finite by step {run['step']:,}; {remedy}")


def save_run(model: MSSGAN, optimizers: list[Any], run: Run, out: Path) -> float:
    """Write checkpoint.pt and log.csv, and return the time at which the next save is due."""
    start = time.monotonic()
    run["model"], run["rng"] = model.state_dict(), torch.get_rng_state()
    run["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
    check_finite([run["totals"], *run["model"].values()], run)
    out.mkdir(parents=True, exist_ok=True)
    write(out / "checkpoint.pt", partial(torch.save, run))
    table = "".join(",".join(map(str, row)) + "\n" for row in [["step", *LOGGED], *run["log"]])
    write(out / "log.csv", lambda file: file.write(table.encode()))
    now = time.monotonic()
    return now + max(30, 20 * (now - start))  # saving takes at most a twentieth of a run


def new_run(flags: Args, *cases: str) -> Run:
    """The preset's values, then those of ADJUSTED for these flags and cases, then the flags."""
    if any((flags.out / name).exists() for name in ("checkpoint.pt", "metrics.json", "log.csv")):
        fail(f"{flags.out} already holds a run; add --resume, or choose another --out")
    given = {name: value for name, value in vars(flags).items() if name in SETTINGS}
    preset = getattr(flags, "preset", "fast")
    settings = {name: row[preset == "paper"] for name, row in SETTINGS.items()}
    for value in [*cases, *given.values()]:
        settings |= ADJUSTED.get((preset, value), {})
    if "steps" in given or "epochs" in given:
        settings |= {"steps": None, "epochs": None}
    run = {"script": NAME, "format": FORMAT, "settings": {"preset": preset} | settings | given}
    return run | {"step": 0, "log": [], "totals": torch.zeros(len(LOGGED)), "seconds": {}}


def load_run(flags: Args) -> tuple[Run, MSSGAN]:
    path = flags.out / "checkpoint.pt"
    with explained(f"{path} is not a run of {NAME}.py", "Name a run's folder with --out"):
        run = torch.load(path, map_location="cpu", weights_only=True)
        if (run["script"], run["format"]) != (NAME, FORMAT):
            raise ValueError(f"it is format {run['format']} of {run['script']}.py")
        model = MSSGAN(Args(**run["settings"]), *run["model"]["centers"].shape)
        model.load_state_dict(run["model"])
    for name, stored in run["settings"].items():
        if getattr(flags, name, stored) != stored and (name != "seed" or flags.resume):
            flag = "--" + name.replace("_", "-")
            fail(f"{flag} contradicts the run's {stored}; leave it out, or start a new run")
    return run, model.to(flags.device)


def open_data(flags: Args, run: Run) -> Data:
    """Load the data. A new run records it; a saved one insists on the same."""
    path = flags.data or (Path(run["data"]["path"]) if "data" in run else None)
    with explained(f"cannot use {path or 'the default'} as --data", f"It takes {DATA_HELP}"):
        data = load_data(path, flags.device)
    if run.setdefault("data", data.about)["checksum"] != data.about["checksum"]:
        fail(f"{path} is not the data of this run; give --data a copy of {run['data']['path']}")
    run["data"] |= {"path": data.about["path"], "samples": len(data.x)}
    print(f"Data: {run['data']['name']}; {len(data.x):,} samples on {flags.device}", flush=True)
    return data


def parse_value(allowed: tuple[Any, ...], text: str) -> Any:
    """`allowed` holds words, or a lowest and a highest number, or both."""
    words = [value for value in allowed if isinstance(value, str)]
    if text in words:
        return text
    if len(words) < len(allowed):
        low, high = allowed[:2]
        with suppress(ValueError):
            if low <= (value := type(low)(text)) <= high:
                return value
        words.insert(0, f"{'an integer' if type(low) is int else 'a number'} from {low} to {high}")
    raise argparse.ArgumentTypeError(f"got {text!r}; use {' or '.join(words)}")


def parse_flags(argv: list[str] | None) -> Args:
    """Settings appear in the result only if they were given."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.error = fail  # type: ignore[method-assign]
    add, unset = parser.add_argument, argparse.SUPPRESS
    add("--preset", choices=["fast", "paper"], default=unset, help="(default: fast)")
    for name, (fast, paper, allowed, meaning) in SETTINGS.items():
        notes = [f"default: {fast}", f"paper: {paper}"]
        notes += [f"{' '.join(case)}: {v[name]}" for case, v in ADJUSTED.items() if name in v]
        text, parse = f"{meaning} ({'; '.join(notes)})", partial(parse_value, allowed)
        form = "|".join(allowed) if isinstance(allowed[0], str) else "N"
        add("--" + name.replace("_", "-"), type=parse, default=unset, metavar=form, help=text)
    count = partial(parse_value, (1, 500_000))
    add("--device", default=metrics.best_device(), help="(default: %(default)s)")
    add("--compile", action="store_true", help="torch.compile and TF32; not yet timed on a GPU")
    add("--data", type=Path, metavar="PATH", help=DATA_HELP)
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--checkpoint-every", type=count, metavar="STEPS", help="(default: about every 30 s)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the run in --out")
    add("--evaluate", action="store_true", help="score the run in --out")
    add("--sample", type=count, metavar="N", help="write samples.npz from the run in --out")
    flags = parser.parse_args(argv)
    flags.saved = flags.resume or flags.evaluate or flags.sample
    if flags.saved and not flags.out:
        fail("name the saved run's folder with --out")
    if "steps" in flags and "epochs" in flags:
        fail("give --steps or --epochs, not both")
    flags.out = flags.out or Path("runs", f"{NAME}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    with explained(f"--device {flags.device} is not usable here", "Try --device cpu"):
        torch.zeros(1, device=flags.device).cpu()
    return flags


def report(result: dict[str, Any]) -> None:
    print(result["method"])
    if "model" in result:
        print(f"{'':16}{'model':>12}{'real':>12}")
        for name, value in result["model"].items():
            if isinstance(value, int | float):  # lists are left to metrics.json
                print(f"{name:16}{value:12.4g}{result['real'][name]:12.4g}")
    for i, row in enumerate(result.get("generators", [])):
        line = "{share:.1%} of the samples, {inside:.1%} inside its subspace".format(**row)
        print(f"Generator {i}: {line}{row['fault'] and '. WARNING: it ' + row['fault']}")


def execute(flags: Args) -> None:
    run, model = load_run(flags) if flags.saved else (new_run(flags), None)
    args = Args(**run["settings"])
    seed = getattr(flags, "seed", args.seed)
    torch.manual_seed(seed)
    if model and flags.sample:
        samples, owners = sample(model, flags.sample, seed)
        save_samples(samples.cpu(), owners.cpu(), run, flags.out)
        print(f"Wrote samples.npz and samples.png in {flags.out}")
        return

    data, start = open_data(flags, run), time.monotonic()
    if model is None:
        model = offline_step(data.x, args, run)
        run["steps"] = args.steps or math.ceil(args.epochs * len(data.x) / args.batch_size)
        run["seconds"]["offline"] = time.monotonic() - start
    if not flags.evaluate:
        print(f"Training in {flags.out}", flush=True)
        train(model, data.x, args, run, flags)

    print("Scoring", flush=True)
    start = time.monotonic()
    result = evaluate(model, data, args, seed)
    run["seconds"]["scoring"] = time.monotonic() - start
    facts = ("settings", "data", "step", "steps", "seconds", "classifier_accuracy", "silhouettes")
    summary = {name: run[name] for name in facts if name in run}
    summary |= {"device": flags.device, "scores": {"seed": seed} | result}
    write(flags.out / "metrics.json", lambda f: f.write(json.dumps(summary, indent=1).encode()))
    report(result)
    plot_history(run, flags.out)
    plot_results(model, data, result, run, flags.out)
    print(f"Checkpoint, scores and figures are in {flags.out}")


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        execute(flags)
    except KeyboardInterrupt:
        if not (flags.out / "checkpoint.pt").exists():
            sys.exit("\nStopped before training began: there is nothing to resume.")
        sys.exit(f"\nStopped. To go on, use: --resume --out {shlex.quote(str(flags.out))}")
    except OSError as error:
        fail(f"cannot write to {flags.out} ({error}); make room or fix --out. Saved work is whole")
    finally:
        signal.signal(signal.SIGTERM, handler)


if __name__ == "__main__":
    main()
