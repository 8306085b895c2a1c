"""MSSGAN on faces, or on any folder of images, with subspaces from an autoencoder.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073), sections 3.3 and 4.3. The method is that of mssgan_mnist.py,
except that K-means sees an autoencoder's codes rather than pixels.

    python mssgan_celeba.py --data FOLDER                    minutes on a CPU
    python mssgan_celeba.py --data FOLDER --preset paper     section 3.3 as printed
    python mssgan_celeba.py --evaluate --attributes --out runs/NAME     who makes which attribute
    torchrun --nproc-per-node 4 mssgan_celeba.py --data FOLDER          several GPUs

The baselines of Table 2:

    MGO-GAN   --guide orthogonal             WGAN-GP   --generators 1 --loss wgan-gp
    BEGANv3   --generators 1 --loss beganv3  DCGAN     --generators 1 --loss logistic --preset paper

Shapes: N images, K generators, R rows per generator, B = R K rows per batch, Z noise.
"""

import argparse
import copy
import io
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import ImageOps
from torch import Tensor, nn
from torchvision import models
from torchvision.transforms.functional import normalize
from torchvision.utils import make_grid

import kmeans
import metrics

Args = argparse.Namespace
Run = dict[str, Any]  # a checkpoint: settings, data, step, weights, optimisers and log

# ---- Settings ------------------------------------------------------------------------------------

SETTINGS: dict[str, tuple[Any, Any, tuple[Any, ...], str]] = {
    # flag: (fast, paper, range or choices, meaning). A * marks what the paper leaves open.
    "generators": (5, 5, (1, 100, "auto"), "K; auto picks it from the data"),
    "beta": (0.3, 0.01, (0.0, 1e3), "weight of the guide in the generators' loss*"),
    "temperature": (5.0, 1.0, (0.01, 100.0), "divides the classifier's logits"),
    "guide": ("classifier", "classifier", ("classifier", "orthogonal"), "MSSGAN's or MGO-GAN's"),
    "loss": ("logistic", "jsd", ("logistic", "jsd", "wgan-gp", "began", "beganv3"), "adversarial*"),
    "mixture": ("shares", "uniform", ("shares", "uniform"), "weigh generators by subspace size?"),
    "networks": ("fast", "paper", ("fast", "paper"), "layers of G and D"),
    "width": (16, 64, (1, 256), "base number of channels"),
    "noise": (64, 100, (1, 1024), "size of z*"),
    "steps": (15_000, None, (1, 10**8), "generator updates"),
    "epochs": (None, 35, (1, 10**4), "or this many passes over the data"),
    "batch_size": (30, 128, (1, 1024), "reals per step and rank; the Gs share as many fakes"),
    "lr": (3e-3, 2e-4, (0.0, 1e3), "the generators' learning rate*"),
    "lr_d": (2e-3, 2e-4, (0.0, 1e3), "the discriminator's learning rate*"),
    "adam_beta1": (0.0, 0.5, (0.0, 0.9999), "Adam's momentum"),
    "adam_beta2": (0.99, 0.999, (0.0, 0.9999), "Adam's memory of gradient sizes"),
    "weight_decay": (0.03, 0.0, (0.0, 10.0), "as in AdamW"),
    "cooldown": (0.5, 0.0, (0.0, 1.0), "last share of the run, over which the rates fall"),
    "tied": (0.9, 0.0, (0.0, 1.0), "first share of the run, in which generators pool convolutions"),
    "penalty": (1.0, 0.0, (0.0, 1e3), "weight of D's gradient penalty"),
    "penalty_every": (8, 1, (1, 100), "steps between penalties"),
    "d_steps": (1, 1, (1, 100), "updates of D per step"),
    "began_gamma": (1.0, 0.5, (0.0, 2.0), "BEGAN's target for fakes' error over reals'"),
    "began_rate": (0.1, 0.001, (0.0, 1.0), "how fast BEGAN steers to it"),
    "fakes": ("reused", "fresh", ("reused", "fresh"), "does G learn on D's batch, or a new one?"),
    "average": (0.06, 0.0, (0.0, 1.0), "sample from G averaged over this share of the run"),
    "autoencoder_steps": (150, 5000, (1, 10**6), "pre-training of the autoencoder*"),
    "guide_steps": (1500, 5000, (1, 10**6), "pre-training of the classifier*"),
    "seed": (0, 0, (0, 2**32), "of the run; with --sample or --evaluate, of the draw"),
}
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, loss or guide): other defaults
    ("paper", "wgan-gp"): {"penalty": 10.0, "d_steps": 5},
    ("paper", "began"): {"beta": 1e-4, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "beganv3"): {"generators": 1, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "orthogonal"): {"beta": 1.0},
    ("fast", "wgan-gp"): {"penalty": 2.0, "penalty_every": 1},
    ("fast", "began"): {"beta": 0.02},
    ("fast", "orthogonal"): {"mixture": "uniform"},
}
NAME, FORMAT = "mssgan_celeba", 1  # stamped on checkpoints
RANK = int(os.environ.get("RANK", 0))  # set by torchrun; only rank 0 prints and writes

# ---- Data ----------------------------------------------------------------------------------------

DATA_HELP = (
    "a folder of images (default: data/celeba). For CelebA, unzip img_align_celeba.zip from "
    "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html there"
)
MAX_IMAGES = 500_000  # 6 GB


class Data(NamedTuple):
    x: Tensor  # (N, 3, 64, 64) uint8
    names: list[str]  # to look up attributes, which training never sees
    about: dict[str, Any]  # what a run records of it


def pixels(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1], the range of the generators' tanh."""
    return images.div(127.5).sub_(1)


def read_square(file: Path) -> np.ndarray:
    """The largest central square, at 64x64: (3, 64, 64) uint8."""
    square = ImageOps.fit(metrics.read_image(file, least=128), (64, 64))
    return np.asarray(square).transpose(2, 0, 1)


def load_data(path: Path | None, device: str) -> Data:
    path = (path or Path("data/celeba")).resolve()
    files = metrics.find_files(path)
    if not 20 <= len(files) <= MAX_IMAGES:
        raise ValueError(f"need 20 to {MAX_IMAGES:,} images, found {len(files):,}")
    print(f"Reading {len(files):,} images", flush=True)
    x = np.empty((len(files), 3, 64, 64), np.uint8)
    images = metrics.in_parallel(read_square, files)
    for i, image in enumerate(metrics.counted(images, len(x), "Reading")):
        x[i] = image
    checksum = zlib.crc32(x.data)
    about = {"name": path.name, "path": str(path), "samples": len(x), "checksum": checksum}
    return Data(torch.from_numpy(x).to(device), [file.stem.lower() for file in files], about)


def read_attributes(data: Data) -> tuple[list[str], Tensor, Tensor]:
    """The attributes' names, the rows of data.x that have them, and their values, 0 or 1."""
    folder = Path(data.about["path"])
    places = [*metrics.find_files(folder, {".txt", ".csv"}), *folder.parent.iterdir()]
    files = [f for f in places if re.fullmatch(r"list_attr_celeba\.(txt|csv)", f.name.lower())]
    if not files:
        raise ValueError(f"no list_attr_celeba.txt or .csv is in or beside {folder}")
    lines = files[0].read_text(encoding="utf-8-sig").splitlines()
    cell = r'[^\s,;"]+(?: [^\s,;"]+)*' if files[0].suffix.lower() == ".csv" else r"\S+"
    table = (row for line in lines if len(row := re.findall(cell, line)) > 1)
    header, index = next(table, []), {name: i for i, name in enumerate(data.names)}
    header = header[len(header) == 41 :]  # the .csv also names its column of file names
    if len(index) < len(data.names):
        raise ValueError("two images have the same name, so their attributes are ambiguous")
    found = {}
    for name, *values in table:
        if len(header) != 40 or len(values) != 40 or not {"1", "0", "-1"}.issuperset(values):
            raise ValueError(f"{files[0]}, row {name}: need 40 names, and 1 or -1 under each")
        if (row_of_x := index.get(name.rsplit(".", 1)[0].lower())) is not None:
            found[row_of_x] = bytes(value == "1" for value in values)
    if len(found) < 20:
        raise ValueError(f"{files[0]} lists only {len(found)} of the images; 20 are needed")
    rows = sorted(found)
    flat = torch.frombuffer(bytearray().join(found[i] for i in rows), dtype=torch.uint8)
    return header, torch.tensor(rows), flat.view(-1, 40).float()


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


class Up(nn.Module):
    """Nearest x2, then a grouped 3x3 convolution. Unlike DCGAN's layer, it draws no checkerboard.

    After doubling, a 3x3 window covers only 2x2 distinct pixels. Adding up the weights that meet
    the same pixel gives a 4x4 transposed convolution with the same output for 4/9 of the work.
    """

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.groups, scale = groups, (27 * inputs / groups) ** -0.5  # as in nn.Conv2d
        self.weight = nn.Parameter(scale * torch.randn(inputs, outputs // groups, 9))
        sums = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])  # along one axis
        self.sums = nn.Buffer(torch.kron(sums, sums), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = (self.weight @ self.sums.T).unflatten(2, (4, 4))
        kernel = kernel.contiguous(memory_format=torch.channels_last)  # like x
        return F.conv_transpose2d(x, kernel, stride=2, padding=1, groups=self.groups)


class Generators(nn.Module):
    """K separate generators, side by side in grouped layers, so K of them cost little more than
    one. No weight or activation is shared. (R, K, Z) -> (B, 3, 64, 64); row b is from b % K.
    """

    def __init__(self, k: int, noise: int, width: int, paper: bool = False) -> None:
        super().__init__()
        w = k * width
        up = partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1, groups=k, bias=False)
        if paper:  # section 3.3
            self.stem = nn.Sequential(
                nn.Unflatten(1, (-1, 1, 1)), up(k * noise, 8 * w, stride=1, padding=0)
            )
            self.body = nn.Sequential(
                nn.BatchNorm2d(8 * w), nn.ReLU(),                                         # 4x4
                up(8 * w, 4 * w), nn.BatchNorm2d(4 * w), nn.ReLU(),                       # 8x8
                up(4 * w, 2 * w), nn.BatchNorm2d(2 * w), nn.ReLU(),                       # 16x16
                up(2 * w, w), nn.BatchNorm2d(w), nn.ReLU(),                               # 32x32
                up(w, 3 * k), nn.Tanh(),                                                  # 64x64
            )  # fmt: skip
        else:
            self.stem = nn.Sequential(
                GroupedLinear(noise, 64 * width, k), nn.Unflatten(1, (4 * w, 4, 4))
            )
            self.body = nn.Sequential(
                nn.GroupNorm(k, 4 * w), nn.SiLU(),                                        # 4x4
                Up(4 * w, 4 * w, k), nn.GroupNorm(k, 4 * w), nn.SiLU(),                   # 8x8
                Up(4 * w, 2 * w, k), nn.GroupNorm(k, 2 * w), nn.SiLU(),                   # 16x16
                Up(2 * w, w, k), nn.SiLU(),                                               # 32x32
                Up(w, 3 * k, k), nn.Tanh(),                                               # 64x64
            )  # fmt: skip

    def forward(self, z: Tensor) -> Tensor:
        x = self.stem(z.flatten(1)).contiguous(memory_format=torch.channels_last)
        return self.body(x).reshape(-1, 3, 64, 64)


class Encoder(nn.Module):
    """(B, 3, 64, 64) -> (B, outputs): the fast discriminator."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 4, 2), nn.LeakyReLU(0.1),                                 # 31x31
            nn.Conv2d(width, 2 * width, 3, 2), nn.LeakyReLU(0.1),                         # 15x15
            nn.Conv2d(2 * width, 4 * width, 3, 2), nn.LeakyReLU(0.1),                     # 7x7
            nn.Conv2d(4 * width, 8 * width, 3, 2), nn.LeakyReLU(0.1),                     # 3x3
            nn.Flatten(), nn.Linear(72 * width, 8 * width), nn.LeakyReLU(0.1),
            nn.Linear(8 * width, outputs),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.contiguous(memory_format=torch.channels_last))


def paper_discriminator(width: int, batch_norm: bool) -> nn.Module:
    """Section 3.3, with the final sigmoid left to the loss: (B, 3, 64, 64) -> (B, 1)."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, width, 2 * width, 4 * width, 8 * width]):  # 32x32 to 4x4
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=not batch_norm)]
        layers += [nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, bias=False), nn.Flatten())


class Autoencoder(nn.Module):
    """BEGAN's discriminator: an image scores minus its reconstruction error, (B, 1).

    `variational` makes it BEGANv3's, which we reconstructed from MSSGAN's description of it.
    """

    def __init__(self, width: int, variational: bool = False) -> None:
        super().__init__()
        self.variational = variational
        self.encoder = Encoder(width, 128 if variational else 64)
        self.decoder = Generators(1, 64, math.ceil(width / 2))

    def forward(self, x: Tensor) -> Tensor:
        code = self.encoder(x)
        if self.variational:
            mean, log_variance = code.chunk(2, dim=1)
            code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return -(x - self.decoder(code)).flatten(1).abs().mean(dim=1, keepdim=True)


def compressor() -> nn.Sequential:
    """Section 3.3's autoencoder, whose layers the paper leaves open. Its first half, [0], maps
    (B, 3, 64, 64) to the 4x4x512 code, flattened."""
    encoder = nn.Sequential(
        nn.Conv2d(3, 64, 8, 8),
        nn.SiLU(),
        nn.Conv2d(64, 512, 2, 2),
        nn.Flatten(),
    )
    decoder = nn.Sequential(
        nn.Unflatten(1, (512, 4, 4)), nn.Conv2d(512, 256, 1), nn.PixelShuffle(2), nn.SiLU(),
        nn.Conv2d(64, 192, 1), nn.PixelShuffle(8),
    )  # fmt: skip
    return nn.Sequential(encoder, decoder)


class MSSGAN(nn.Module):
    """Figure 1: all that a run learns."""

    def __init__(self, args: Args, k: int, features: int) -> None:
        super().__init__()
        self.k, self.noise, paper = k, args.noise, args.networks == "paper"
        self.generators = Generators(k, args.noise, args.width, paper)
        self.average = copy.deepcopy(self.generators).requires_grad_(False).eval()
        self.discriminator: nn.Module = Encoder(args.width, 1)
        if args.loss in ("began", "beganv3"):
            self.discriminator = Autoencoder(args.width, args.loss == "beganv3")
        elif paper:  # a gradient penalty is per sample, and BatchNorm would mix the samples
            self.discriminator = paper_discriminator(args.width, args.penalty == 0)
        self.encoder = compressor()[0].requires_grad_(False)
        # The paper leaves C's layers open. The subspaces differ in broad areas: 8x8 shows them.
        self.guide: nn.Module = nn.Sequential(
            nn.AvgPool2d(8), nn.Flatten(), nn.Linear(192, 128), nn.SiLU(), nn.Linear(128, k)
        )
        if args.guide == "orthogonal":  # how MGO-GAN trains its encoder is not public
            self.guide = self.encoder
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


def logistic_g_loss(fake: Tensor) -> Tensor:
    """-log D(G(z)), with D's loss unchanged (Goodfellow et al. 2014). Eq. 3 goes flat once D is
    sure, so a generator that falls behind the others never recovers."""
    return -F.logsigmoid(fake).mean()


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
    D, rows = parallel(model.discriminator), len(x) // 2 // model.k
    weights = model.mixture.repeat(rows) / rows
    x.requires_grad_(penalty > 0 and args.loss != "wgan-gp")
    # One pass is faster, but the paper's BatchNorm must see reals and fakes apart.
    scores = torch.cat([D(half) for half in x.chunk(2)]) if args.networks == "paper" else D(x)
    real, fake = scores.view(2, -1)
    if args.loss == "wgan-gp":
        loss = wasserstein_d_loss(real, fake, weights)
        return loss + penalty * wasserstein_penalty(D, *x.chunk(2)) if penalty else loss
    if isinstance(net := model.discriminator, Autoencoder):
        steering = (model.balance, args.began_gamma, args.began_rate)
        loss, model.balance = began_d_loss(real, fake, weights, *steering)
        from_rank_0(model.balance)
        if net.variational:  # the error is a mean over pixels, so the KL term is divided likewise
            loss = loss + vae_loss(*net.encoder(x.chunk(2)[0]).chunk(2, dim=1)) / x[0].numel()
    else:
        loss = jsd_d_loss(real, fake, weights)
    # R1 + R2 (Mescheder et al. 2018): a flat D keeps giving the generators a useful gradient.
    return loss + penalty * squared_slopes(scores, x).mean() if penalty else loss


def train_step(model: MSSGAN, optimizers: list[Any], x: Tensor, args: Args, step: int) -> Tensor:
    """Algorithm 1, with its loops over the generators done as one batch."""
    G, D, k = parallel(model.generators), model.discriminator, model.k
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
    adversarial = {"jsd": jsd_g_loss, "logistic": logistic_g_loss}
    g_loss = adversarial.get(args.loss, wasserstein_g_loss)(D(fake))
    guidance = subspace_loss if args.guide == "classifier" else orthogonal_loss
    guide_loss = guidance(model.guide(fake).view(rows, k, -1) / args.temperature)
    descend(g_optimizer, g_loss + args.beta * guide_loss)

    if step < args.tied * args.steps:
        pool_weights(model.generators.body, k)
    update_average(model.average, model.generators, rate=1 / (1 + args.average * step))
    return torch.stack([d_loss, g_loss, guide_loss]).detach()


@torch.no_grad()
def pool_weights(layers: nn.Module, k: int) -> None:
    """Give each generator the mean of all K's weights. Every subspace has eyes and hair, so early
    on each generator can learn them from the whole batch rather than from its own few rows."""
    for weight in layers.parameters():
        each = weight.unflatten(0, (k, -1))
        each.copy_(each.mean(dim=0))


def offline_step(x: Tensor, args: Args, run: Run, keep: Callable[[], object] = object) -> MSSGAN:
    """Section 3.3: compress, split the codes into subspaces, train the guide and freeze it.

    `keep` saves the run after each phase, so a resumed run does not redo it.
    """
    if (12 if args.generators == "auto" else args.generators) * args.width**2 > 2**17:
        fail("the networks would need too much memory; keep --generators x --width^2 under 2^17")
    x = x[shuffled(len(x))[:20_000]]  # their codes take 650 MB, and more would not move a centre
    net = compressor().to(x.device)
    if "autoencoder" not in run:
        print("Autoencoder: training", flush=True)
        error = lambda rows: F.mse_loss(net(images := pixels(x[rows])), images)  # noqa: E731
        fit(net, error, len(x), args.autoencoder_steps)
        run["autoencoder"] = net.state_dict()
        keep()
    net.load_state_dict(run["autoencoder"])
    if "subspaces" not in run:
        codes = torch.empty(len(x), 4 * 4 * 512, device=x.device)
        for part, images in zip(codes.split(128), x.split(128), strict=True):
            part.copy_(net[0](pixels(images)).detach())
        run["subspaces"] = find_subspaces(codes, args, run, most=12)
        del codes, part
        keep()
    centers, labels, shares = (values.to(x.device) for values in run.pop("subspaces"))

    torch.manual_seed(args.seed)
    model = MSSGAN(args, *centers.shape).to(x.device)
    model.encoder.load_state_dict(net[0].state_dict())
    model.centers.copy_(centers)
    if args.mixture == "shares":  # the paper's 1/k would draw a small subspace too often
        model.mixture.copy_(shares)
    if args.guide == "classifier":
        pool, layers = model.guide[0], model.guide[1:]  # type: ignore[index]
        small = torch.cat([pool(pixels(images)) for images in x.split(128)])
        check_classifier(fit_classifier(layers, small, labels, args.guide_steps), run)
    model.guide.requires_grad_(False)
    del run["autoencoder"]
    return model


def shuffled(count: int) -> Tensor:
    """The same random order of rows in every run."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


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


def make_optimizers(model: Any, args: Args) -> list[Any]:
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


def train(
    model: nn.Module, update: Callable[..., Tensor], args: Args, run: Run, flags: Args
) -> None:
    """Repeat update(optimizers, step) from where the run stands, with a log and checkpoints."""
    optimizers, steps, log = make_optimizers(model, args), run["steps"], run["log"]
    for optimizer, state in zip(optimizers, run.get("optimizers", []), strict=False):
        optimizer.load_state_dict(state)
    from_rank_0(*model.state_dict().values())
    totals = run["totals"] = run["totals"].to(flags.device)  # the losses since the last log row
    previews = {round(steps * (i / 30) ** 2 + 5, -1) for i in range(30)}  # most change comes early
    # Once glibc has freed a block this large, it keeps smaller ones between steps for reuse.
    torch.empty(30_000_000, dtype=torch.uint8)
    progress = Progress(run)
    with stop_requests() as stop:
        next_save = save_run(model, optimizers, run, flags.out)
        for step in range(run["step"] + 1, steps + 1):
            torch.manual_seed(hash((args.seed, RANK, step)))  # other batches on each rank
            set_rates(optimizers, args, left=1 - (step - 1) / steps)
            totals += update(optimizers, step - 1)
            run["step"] = step
            if step % 50 == 0 or step == steps:  # reading a GPU's numbers makes it wait
                check_finite([totals], run)
                log.append([step, *(totals / ((step - 1) % 50 + 1)).tolist()])
                totals.zero_()
            if RANK == 0 and (step in previews or step == steps):
                preview(model, run, flags.out)
            progress.update()
            stopping = torch.tensor(len(stop))
            if dist.is_initialized():  # if one rank is told to stop, all do, at the same step
                dist.all_reduce(stopping)
            every = flags.checkpoint_every
            due = step % every == 0 if every else time.monotonic() > next_save
            if stopping or due or step == steps:
                next_save = save_run(model, optimizers, run, flags.out)
            if stopping:
                raise KeyboardInterrupt


def parallel(net: nn.Module) -> nn.Module:
    """Under torchrun, the network with its gradients averaged over the ranks."""
    return wrapped(net) if dist.is_initialized() else net


@cache
def wrapped(net: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)


def from_rank_0(*tensors: Tensor) -> None:
    """Under torchrun, overwrite the tensors with rank 0's."""
    for values in tensors if dist.is_initialized() else ():
        dist.broadcast(values, src=0)


# ---- Evaluation ----------------------------------------------------------------------------------


@torch.no_grad()
def generate(model: MSSGAN, owners: Tensor, rng: torch.Generator) -> Tensor:
    """One sample from each generator named in `owners`: (N,) -> (N, 3, 64, 64) uint8."""
    parts = (run_generators(model.average, model, part, rng) for part in owners.split(50))
    images = metrics.counted(map(to_bytes, parts), math.ceil(len(owners) / 50), "Drawing")
    return torch.cat([*images])


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().byte()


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


@torch.no_grad()
def subspaces_of(x: Tensor, model: MSSGAN) -> Tensor:
    codes = (model.encoder(pixels(part)) for part in x.split(128))
    return torch.cat([kmeans.nearest(part, model.centers) for part in codes])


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


def inception_scores(model: MSSGAN, data: Data, flags: Args, seed: int) -> dict[str, Any]:
    """Samples against real images, beside other real images against the same."""
    count = min(flags.fid_samples, len(data.x) // 2)
    if count < 10:
        return {"method": "FID is missing: use --evaluate with --fid-samples 10 or more"}
    try:
        net = metrics.Inception(flags.network, flags.device)
    except ValueError as error:
        return {"method": f"FID is missing: {error}, then use --evaluate"}
    rows = metrics.counted(shuffled(len(data.x))[: 2 * count], 2 * count, "Inception, real")
    key = f"{NAME} {data.about['checksum']} {len(data.x)} {count}"
    real, other = net.remembered((data.x[row] for row in rows), key).chunk(2)
    fake = net.features(metrics.counted(sample(model, count, seed)[0], count, "Inception"))
    return {
        "method": f"{count:,} samples against {count:,} real images, in Inception-v3 "
        f"({flags.network}). Real: {count:,} others against the same.",
        "model": metrics.image_scores(real, fake),
        "real": metrics.image_scores(real, other),
    }


def study_attributes(model: MSSGAN, data: Data, seed: int) -> dict[str, Any]:
    """Section 4.3: a frozen ResNet-50 with a new 40-way layer reads each generator's faces."""
    names, rows, values = read_attributes(data)
    net = models.resnet50()
    net.load_state_dict(metrics.download(models.ResNet50_Weights.IMAGENET1K_V1.url))
    net.fc = nn.Identity()
    net.eval().requires_grad_(False).to(data.x.device, memory_format=torch.channels_last)

    def features(x: Tensor) -> Tensor:
        parts = metrics.counted(x.split(16), math.ceil(len(x) / 16), "ResNet-50")
        larger = (F.interpolate(part / 255, 96, mode="bilinear") for part in parts)
        return torch.cat(
            [net(normalize(p, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])) for p in larger]
        )

    chosen = shuffled(len(rows))[:5000]
    x, y = features(data.x[rows[chosen]]), values[chosen].to(data.x.device)
    mean, seen = x.mean(dim=0), len(x) * 4 // 5
    x = x - mean
    torch.manual_seed(0)
    layer = nn.Linear(2048, 40).to(x.device)

    def loss(rows: Tensor) -> Tensor:  # dropout, since there are few faces for 2048 features
        return F.binary_cross_entropy_with_logits(layer(F.dropout(x[rows], 0.7) / 10), y[rows])

    fit(layer, loss, seen, steps=1000)
    layer.requires_grad_(False)
    each = min(1000, len(x))
    fakes = generate(model, torch.arange(model.k).repeat(each), torch.Generator().manual_seed(seed))
    made = layer((features(fakes) - mean) / 10).sigmoid().view(each, model.k, 40).mean(dim=0)
    return {
        "accuracy": float(((layer(x[seen:] / 10) > 0) == y[seen:]).float().mean()),
        "majority": float((y[:seen].mean(dim=0).round() == y[seen:]).float().mean()),
        "shares": dict(zip(names, (made / made.sum(dim=0)).T.tolist(), strict=True)),
    }


def evaluate(model: MSSGAN, data: Data, args: Args, flags: Args, seed: int) -> dict[str, Any]:
    held, x = args.guide == "classifier" and args.beta > 0, data.x[shuffled(len(data.x))[:20_000]]
    result: dict[str, Any] = {"generators": check_generators(model, x, held, seed)}
    result |= inception_scores(model, data, flags, seed)
    if flags.attributes:
        try:
            study = result["attributes"] = study_attributes(model, data, seed)
            line = "{accuracy:.1%} right on held-out faces; the majority guess, {majority:.1%}"
            result["method"] += "\nAttributes: " + line.format(**study)
        except ValueError as error:
            result["method"] += f"\nAttributes are missing: {error}, then use --evaluate"
    return result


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


def preview(model: Any, run: Run, out: Path, name: str = "preview.png") -> None:
    """Figure 6: a row per generator, always from the same noise."""
    owners = torch.arange(model.k).repeat_interleave(10 * max(5 // model.k, 1))
    images = generate(model, owners, torch.Generator().manual_seed(0))
    with figure(out / name, run, (9, 0.4 + 0.086 * len(images))) as ax:
        show_rows(ax, images, model.k, "generator")


def save_samples(samples: Tensor, owners: Tensor, run: Run, out: Path) -> None:
    write(out / "samples.npz", partial(np.savez, samples=samples, generator=owners))
    with figure(out / "samples.png", run, (5, 5)) as ax:
        show_rows(ax, samples[:100], 1, "")
        ax.set(yticks=[], title="Samples from the mixture")


@torch.no_grad()
def plot_results(model: MSSGAN, data: Data, result: dict[str, Any], run: Run, out: Path) -> None:
    preview(model, run, out, "figure6_samples.png")
    x = data.x[shuffled(len(data.x))[:3000]]
    subspaces, size = subspaces_of(x, model), (9, 0.7 + 0.86 * model.k)
    sheet = x.new_zeros(model.k, 10, 3, 64, 64)
    for i in subspaces.unique().tolist():
        members = x[subspaces == i]
        sheet[i, 0], sheet[i, 1 : 1 + len(members)] = members.float().mean(dim=0), members[:9]
    with figure(out / "figure2_subspaces.png", run, size) as ax:
        show_rows(ax, sheet.flatten(0, 1), model.k, "subspace")
        ax.set_title("Each subspace's mean image, then real members")

    a, b = torch.randn(2, model.k, model.noise, generator=torch.Generator().manual_seed(0))
    angles = torch.linspace(0, math.pi / 2, 10).view(10, 1, 1)  # an arc keeps z's usual length
    path = model.average((a * angles.cos() + b * angles.sin()).to(x.device))
    with figure(out / "interpolations.png", run, size) as ax:
        images = to_bytes(path).unflatten(0, (10, -1)).transpose(0, 1).flatten(0, 1)
        show_rows(ax, images, model.k, "generator")
        ax.set_title("From one z to another")

    if "attributes" in result:
        shares = result["attributes"]["shares"]
        with figure(out / "attributes.png", run, (11, 2.4 + 0.3 * model.k)) as ax:
            cells = ax.imshow(100 * np.array([*shares.values()]).T, cmap="cividis", aspect="auto")
            ax.set_xticks(range(40), shares, rotation=90, parse_math=False)
            ax.set(yticks=range(model.k), ylabel="generator", title="Who makes each attribute")
            ax.figure.colorbar(cells, label="share (%)")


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


def save_run(model: nn.Module | None, optimizers: list[Any], run: Run, out: Path) -> float:
    """Write checkpoint.pt and log.csv, and return the time at which the next save is due."""
    start = time.monotonic()
    if model is not None:
        run["model"] = model.state_dict()
        run["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
        check_finite([run["totals"], *run["model"].values()], run)
    if RANK == 0:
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


def load_run(flags: Args) -> tuple[Run, Any]:
    """The run, and its model if it has got that far."""
    path = flags.out / "checkpoint.pt"
    with explained(f"{path} is not a run of {NAME}.py", "Name a run's folder with --out"):
        run = torch.load(path, map_location="cpu", weights_only=True)
        if (run["script"], run["format"]) != (NAME, FORMAT):
            raise ValueError(f"it is format {run['format']} of {run['script']}.py")
        model = restore(run).to(flags.device) if "model" in run else None
    if not flags.resume and (run["step"] == 0 or "pretraining" in run):
        fail(f"the run in {flags.out} has not trained a generator yet; use --resume")
    for name, stored in run["settings"].items():
        if getattr(flags, name, stored) != stored and (name != "seed" or flags.resume):
            flag = "--" + name.replace("_", "-")
            fail(f"{flag} contradicts the run's {stored}; leave it out, or start a new run")
    return run, model


def restore(run: Run) -> MSSGAN:
    model = MSSGAN(Args(**run["settings"]), *run["model"]["centers"].shape)
    model.load_state_dict(run["model"])
    return model


def open_data(flags: Args, run: Run) -> Data:
    """Load the data. A new run records it; a saved one insists on the same."""
    path = flags.data or (Path(run["data"]["path"]) if run.get("data", {}).get("path") else None)
    if path and flags.out.resolve().is_relative_to(path.resolve()):
        fail(f"the run's pictures would join the data; choose an --out outside {path}")
    with explained(f"cannot use {path or 'the default'} as --data", f"It takes {DATA_HELP}"):
        data = load_data(path, flags.device)
    if run.setdefault("data", data.about)["checksum"] != data.about["checksum"]:
        fail(f"{path} is not the data of this run; give --data a copy of {run['data']['path']}")
    run["data"] |= data.about
    print(f"Data: {data.about['name']}; {data.about['samples']:,} images", flush=True)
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


def add_own_flags(add: Callable[..., Any]) -> None:
    """Flags that may change between a run and its --evaluate."""
    count = partial(parse_value, (0, 100_000))
    add("--fid-samples", type=count, default=1000, metavar="N", help="a side (default: 1000)")
    add("--attributes", action="store_true", help="add section 4.3's attribute study")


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
    count = partial(parse_value, (1, 100_000))
    add("--device", default=metrics.best_device(), help="(default: %(default)s)")
    add("--compile", action="store_true", help="torch.compile and TF32; not yet timed on a GPU")
    add("--data", type=Path, metavar="PATH", help=DATA_HELP)
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--checkpoint-every", type=count, metavar="STEPS", help="(default: about every 30 s)")
    add("--network", choices=metrics.NETWORKS, default="torchvision", help="(default: torchvision)")
    add_own_flags(add)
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
    if flags.attributes:
        with explained("cannot use --attributes", "Get CelebA's file, or leave the flag out"):
            read_attributes(data)
    per_step = args.batch_size * int(os.environ.get("WORLD_SIZE", 1))
    run.setdefault("steps", args.steps or math.ceil(args.epochs * len(data.x) / per_step))
    args.steps = run["steps"]
    if model is None:
        model = offline_step(data.x, args, run, lambda: save_run(None, [], run, flags.out))
        run["seconds"]["offline"] = time.monotonic() - start
    if not flags.evaluate:
        print(f"Training in {flags.out}", flush=True)
        nets = model.generators, model.discriminator, model.guide
        update = sped_up(*nets) if flags.compile else train_step
        train(model, lambda opts, step: update(model, opts, data.x, args, step), args, run, flags)
    if RANK == 0:
        finish(model, data, args, run, flags)


def finish(model: Any, data: Data, args: Args, run: Run, flags: Args) -> None:
    """Score the model, and write metrics.json and the figures."""
    print("Scoring", flush=True)
    start, seed = time.monotonic(), getattr(flags, "seed", args.seed)
    result = evaluate(model, data, args, flags, seed)
    run["seconds"]["scoring"] = time.monotonic() - start
    facts = ("settings", "data", "step", "steps", "seconds", "classifier_accuracy", "silhouettes")
    summary = {name: run[name] for name in facts if name in run}
    summary |= {"device": flags.device, "scores": {"seed": seed} | result}
    write(flags.out / "metrics.json", lambda f: f.write(json.dumps(summary, indent=1).encode()))
    report(result)
    plot_history(run, flags.out)
    plot_results(model, data, result, run, flags.out)
    print(f"Checkpoint, scores and figures are in {flags.out}")


@contextmanager
def ranks(flags: Args) -> Iterator[None]:
    """Under torchrun, join the other processes, each on its own GPU."""
    if "RANK" not in os.environ:
        yield
        return
    if flags.sample or flags.evaluate:
        fail("--sample and --evaluate use one process; run them without torchrun")
    if flags.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if flags.device == "cuda" else "gloo")
    try:
        with redirect_stdout(io.StringIO() if RANK else sys.stdout):
            yield
    finally:
        wrapped.cache_clear()
        dist.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ranks(flags):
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
