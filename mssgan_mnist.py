"""MSSGAN on MNIST: one generator per K-means subspace, held there by a classifier.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073). A lone generator can fool the discriminator with a few kinds
of digit. So split the data into K subspaces, train a classifier C to tell them apart, and penalise
generator i whenever C puts its sample outside subspace i.

    python mssgan_mnist.py --generators 2                    minutes on a CPU
    python mssgan_mnist.py --preset paper                    section 3.1 as printed
    python mssgan_mnist.py --preset many                     ours: 1,000 subspaces, one network
    python mssgan_mnist.py --sample 1000 --out runs/NAME     draw from a saved run

Parts 1 and 2 are the paper, and need only torch and kmeans.py. "Ours" marks a departure from it.
Part 3 has --preset many, and the other rows of Table 1.
Shapes: N images, M reals in a batch, K generators, R samples from each, Z noise.
"""

import argparse
import copy
import gzip
import json
import math
import os
import re
import shlex
import signal
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.datasets import MNIST
from torchvision.utils import make_grid

import kmeans
import metrics

# ---- 1. The method -------------------------------------------------------------------------------


def train_step(
    G: nn.Module, D: nn.Module, C: nn.Module, g_optimizer: Optimizer, d_optimizer: Optimizer,
    real: Tensor, z: Tensor, mixture: Tensor, beta: float,
    penalty: float = 0, slack: float = 0, reuse: bool = False,
) -> Tensor:  # fmt: skip
    """Algorithm 1, whose loops over the generators are the K axis. Returns its three losses.

    G turns z, (R, K, Z), into samples, (R, K, ...). D and C take an ordinary batch such as `real`,
    (M, ...), and give 1 and K logits for each sample. The paper's `mixture`, (K,), is 1/K.
    It prints the algorithm with Eq. 12 and 13, but Table 1's MSSGAN has Eq. 9 and 10.
    """
    # Create a batch from each G_i, and update the discriminator by Eq. 9.
    fake = G(z)
    if fake.shape[:2] != z.shape[:2]:
        raise ValueError("G must return (R, K, ...): join generators with torch.stack(..., dim=1)")
    d_loss = discriminator_loss(D, real, fake.detach(), mixture, penalty)
    descend(d_optimizer, d_loss)

    # Update each generator by Eq. 10: fool D, and stay in your subspace.
    if not reuse:  # Ours: reusing D's batch spares a pass through G
        fake = G(torch.randn_like(z))
    batch = fake.flatten(0, 1)
    g_loss = jsd_g_loss(D(batch))
    c_loss = subspace_loss(C(batch).unflatten(0, z.shape[:2]), slack)
    descend(g_optimizer, g_loss + beta * c_loss)
    return torch.stack([d_loss, g_loss, c_loss]).detach()


def discriminator_loss(
    D: nn.Module, real: Tensor, fake: Tensor, mixture: Tensor, penalty: float = 0
) -> Tensor:
    """Eq. 9, negated. C's term does not depend on D, so it is left out."""
    real_logits, fake_logits, slope = judge(D, real, fake, with_slope=penalty > 0)
    loss = jsd_d_loss(real_logits, fake_logits, mixture)
    # Ours: a flat D keeps giving the generators a useful gradient (Mescheder et al. 2018).
    return loss + penalty * slope


def jsd_d_loss(real: Tensor, fake: Tensor, mixture: Tensor) -> Tensor:
    """Eq. 2 and 9 on logits: -log D(x) - sum_i mixture_i log(1 - D(G_i(z)))."""
    per_generator = F.logsigmoid(-fake).mean(dim=0)  # (R, K) -> (K,)
    return -F.logsigmoid(real).mean() - per_generator @ mixture


def jsd_g_loss(fake: Tensor) -> Tensor:
    """Eq. 3, and the first term of Eq. 10, on logits: log(1 - D(G_i(z)))."""
    return F.logsigmoid(-fake).mean()


def subspace_loss(logits: Tensor, slack: float = 0) -> Tensor:
    """The second term of Eq. 10, C(G_i(z)), which we read as Eq. 7 with target i."""
    log_chances = logits.log_softmax(dim=2)  # (R, generator, subspace)
    errors = -log_chances.diagonal(dim1=1, dim2=2).mean(dim=0)  # (K,)
    # Ours: Eq. 7 also repels samples from the borders, which cuts gaps into the data. So leave a
    # generator alone while the share of its samples that stray is below `slack`.
    strays = logits.argmax(dim=2) != torch.arange(len(errors), device=logits.device)
    fined = strays.float().mean(dim=0) >= slack  # (K,)
    return torch.where(fined, errors, 0).mean()


def offline_step(
    C: nn.Module, x: Tensor, k: int, steps: int, seed: int = 0
) -> tuple[Tensor, Tensor, float]:
    """Section 2.2: split x, (N, ...), into K subspaces, and teach C to tell them apart.

    Returns their centres, each sample's subspace, and C's accuracy.
    """
    centers, labels, _ = kmeans.kmeans(x.flatten(1), k, seed)
    return centers, labels, fit_classifier(C, x, labels, steps)


def fit_classifier(C: nn.Module, x: Tensor, labels: Tensor, steps: int) -> float:
    """Minimise Eq. 7 on nine tenths of x, freeze C, and return its accuracy on the other tenth."""
    held_out, seen = torch.randperm(len(x), device=x.device).tensor_split([len(x) // 10])
    fit(C, lambda rows: F.cross_entropy(C(x[seen[rows]]), labels[seen[rows]]), len(seen), steps)
    guesses = torch.cat([C(x[rows]).argmax(dim=1) for rows in held_out.split(512)])
    return int((guesses == labels[held_out]).sum()) / len(held_out)


def fit(net: nn.Module, loss: Callable[[Tensor], Tensor], count: int, steps: int) -> None:
    """Train a helper network and freeze it. `loss` takes a batch of row numbers below `count`."""
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    device = next(net.parameters()).device
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
        descend(optimizer, loss(torch.randint(count, (128,), device=device)))
    net.requires_grad_(False)


def judge(
    D: nn.Module, real: Tensor, fake: Tensor, with_slope: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """D's logits for reals, (M,), and fakes, (R, K), and its mean |dD/dx|^2 over both, or 0."""
    both = torch.cat([real, fake.flatten(0, 1)]).requires_grad_(with_slope)
    m = len(real)
    if any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in D.modules()):
        logits = torch.cat([D(both[:m]), D(both[m:])])  # its statistics must not mix the two
    else:
        logits = D(both)
    slope = squared_slopes(logits, both).mean() if with_slope else logits.new_zeros(())
    return logits[:m].flatten(), logits[m:].view(fake.shape[:2]), slope


def squared_slopes(logits: Tensor, x: Tensor) -> Tensor:
    """|dD/dx|^2 for each sample, as part of the graph, so that D can learn from it."""
    (gradient,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
    return gradient.square().flatten(1).sum(dim=1)


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """One update. Gradients are computed for this optimiser's weights only."""
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    optimizer.step()


# ---- 2. Networks ---------------------------------------------------------------------------------


class Generators(nn.Module):
    """K generators that share nothing, run side by side: (R, K, Z) -> (R, K, channels, 28, 28).

    A convolution with groups=K is K separate ones, each on its own block of channels.
    """

    def __init__(self, k: int, noise: int, width: int, channels: int, paper: bool = False) -> None:
        super().__init__()
        w = k * width
        up, conv = partial(nn.ConvTranspose2d, groups=k), partial(nn.Conv2d, groups=k)
        if paper:  # Ours: section 3.1's stride of 1 cannot reach 28x28 in three blocks, so 2
            self.stem = nn.Sequential(nn.Unflatten(1, (-1, 1, 1)))
            self.body = nn.Sequential(
                up(k * noise, 4 * w, 4), nn.LeakyReLU(0.02), nn.BatchNorm2d(4 * w),       # 4x4
                up(4 * w, 2 * w, 4, 2, 1), nn.LeakyReLU(0.02), nn.BatchNorm2d(2 * w),     # 8x8
                up(2 * w, w, 4, 2, 2), nn.LeakyReLU(0.02), nn.BatchNorm2d(w),             # 14x14
                up(w, k * channels, 4, 2, 1), nn.Tanh(),                                  # 28x28
            )  # fmt: skip
            initialise(self.body)
            # Ours: start dark, like a digit. From grey noise D wins at once, and Eq. 3 goes flat.
            *_, to_pixels, _tanh = self.body
            nn.init.constant_(to_pixels.get_parameter("bias"), -1)
        else:  # Ours: convolutions stop at 7x7, where they are cheap; GroupNorm suits small batches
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
        return self.body(x).unflatten(1, (z.shape[1], -1))


class GroupedLinear(nn.Module):
    """K separate nn.Linear layers as one batched product: (R, K inputs) -> (R, K outputs)."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(groups, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        x = x.view(len(x), len(self.weight), -1).transpose(0, 1)  # (K, R, inputs)
        return torch.baddbmm(self.bias, x, self.weight).transpose(0, 1).flatten(1)


def paper_discriminator(
    width: int, channels: int, batch_norm: bool = True, eps: float = 1.0
) -> nn.Module:
    """Section 3.1, with stride 2: (M, channels, 28, 28) -> (M, 1).

    The paper leaves BatchNorm's `eps` open. At the usual 1e-5 reals and fakes each come out with a
    variance of 1, which hides from D how their variances differ.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in [(channels, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.02)]  # 14x14, 7x7, 3x3
        norm = nn.BatchNorm2d(outputs, eps=eps) if batch_norm else nn.Identity()
        layers += [norm, nn.Dropout(0.5)]
    return initialise(nn.Sequential(*layers, nn.Flatten(), nn.Linear(36 * width, 1)))


def initialise(net: nn.Module) -> nn.Module:
    """The paper leaves the first weights open, so they are DCGAN's."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
    return net


class Encoder(nn.Module):
    """Ours: the fast discriminator, and the scorer. (M, channels, 28, 28) -> (M, outputs)."""

    def __init__(self, width: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4 * channels, width, 4, 2, 1), nn.LeakyReLU(0.02),                  # 7x7
            nn.Conv2d(width, 2 * width, 3, 2), nn.LeakyReLU(0.02),                        # 3x3
            nn.Flatten(), nn.Linear(18 * width, 4 * width), nn.LeakyReLU(0.02),
        )  # fmt: skip
        self.head = nn.Linear(4 * width, outputs)

    def features(self, x: Tensor) -> Tensor:
        x = x + 0.75  # MNIST's mean pixel is -0.74, and centred inputs learn faster
        x = F.pixel_unshuffle(x, 2)  # 2x2 pixels become channels, which spares a layer at 28x28
        return self.layers(x.contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


def classifier(k: int, channels: int) -> nn.Module:
    """C. The paper leaves its layers open; K-means borders are planes, so one is enough."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784 * channels, k))


# ---- 3. Our extensions, and the baselines --------------------------------------------------------
# --preset many. K subspaces guarantee only K modes, and K separate generators each learn from 1/K
# of a batch. So let a thousand share one network, and differ by where their noise lies.


def shared_step(
    G: nn.Module, D: nn.Module, C: nn.Module, g_optimizer: Optimizer, d_optimizer: Optimizer,
    real: Tensor, z: Tensor, beta: float,
    penalty: float = 0, slack: float = 0, covering: bool = False,
) -> Tensor:  # fmt: skip
    """Algorithm 1 at a cost that K hardly changes: one fake, from z (M, Z), for each real image."""
    owners = C(real).argmax(dim=1)  # so each generator is drawn as often as its subspace is
    fake = G(z, owners)
    as_one_generator, mixture = fake.detach()[:, None], fake.new_ones(1)
    d_loss = discriminator_loss(D, real, as_one_generator, mixture, penalty)  # Eq. 9
    descend(d_optimizer, d_loss)

    # -log D in place of Eq. 3, which goes flat if D gets ahead.
    g_loss = covering_g_loss(D(fake)) if covering else F.softplus(-D(fake)).mean()
    logits = C(fake)
    strays = logits.argmax(dim=1) != owners
    fined = strays.float().mean() >= slack  # as in subspace_loss, but over the whole batch
    c_loss = torch.where(fined, F.cross_entropy(logits, owners), 0)  # Eq. 7
    descend(g_optimizer, g_loss + beta * c_loss)  # Eq. 10
    return torch.stack([d_loss, g_loss, c_loss]).detach()


class SharedGenerators(nn.Module):
    """Generator i is one network, fed noise around centre i: (M, Z), (M,) -> (M, channels, 28, 28).

    The noise is as wide as a subspace. Given the bare centre, each would repeat about one image.
    """

    def __init__(self, k: int, noise: int, width: int, channels: int) -> None:
        super().__init__()
        self.network = Generators(1, noise, width, channels)
        self.centers = nn.Buffer(torch.zeros(k, noise))
        self.spread = nn.Buffer(torch.ones(noise))

    def forward(self, z: Tensor, owners: Tensor) -> Tensor:
        inputs = self.centers[owners] + self.spread * z
        return self.network(inputs[:, None])[:, 0]


@torch.no_grad()
def shared_offline_step(G: Any, C: Any, x: Tensor, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """K-means on x's first Z principal axes. Returns the centres, as pixels, and x's subspaces.

    Training would teach C so many classes poorly. So its two linear layers, pixels to axes
    and axes to logits, are set to K-means' own rule: the nearest centre c has most x.c - |c|^2 / 2.
    """
    C.requires_grad_(False)
    _flatten, to_axes, to_logits = C
    points, noise = x.flatten(1), len(G.spread)
    some = points[metrics.shuffled(len(x))[:10_000]]
    mean = some.mean(dim=0)
    axes = kmeans.principal_axes(some, noise, torch.Generator().manual_seed(seed))
    to_axes.load_state_dict({"weight": axes.T, "bias": -mean @ axes})
    codes = to_axes(points)  # (N, Z)
    centers, labels, _ = kmeans.kmeans(codes, k, seed)
    to_logits.load_state_dict({"weight": centers, "bias": -centers.square().sum(dim=1) / 2})
    scale = 0.7 / codes.std().clamp(min=1e-6)  # the network's inputs are then of a usual size
    G.centers.copy_(scale * centers)
    G.spread.copy_(scale * (codes - centers[labels]).std(dim=0))
    return mean + centers @ axes.T, labels


# --networks covering adds the next two, which draw clearer digits on Stacked MNIST. They are not
# the default because they resist collapse on their own, which would hide what C does.


def covering_g_loss(fake: Tensor) -> Tensor:
    """In place of Eq. 3: minus half the log of the mean odds D / (1 - D), from logits.

    Each sample's gradient is weighted by its odds, which estimate p_data / p_G. So G learns most
    from what it draws too rarely. It has Eq. 3's slope at D = 1/2, but never goes flat.
    """
    log_odds = fake.flatten()  # that is what a logit is
    log_mean_odds = log_odds.logsumexp(dim=0) - math.log(len(fake))
    return -log_mean_odds / 2


def smooth_discriminator(width: int, channels: int) -> nn.Module:
    """The fast D with smooth, normalised activations in place of LeakyReLU."""
    D = Encoder(width, channels, 1)
    conv_1, _, conv_2, _, flatten, linear, _ = D.layers
    D.layers = nn.Sequential(
        conv_1, nn.SiLU(),
        conv_2, nn.GroupNorm(1, 2 * width), nn.SiLU(),
        flatten, linear, nn.LayerNorm(4 * width), nn.SiLU(),
    )  # fmt: skip
    return D


# The rows of Table 1:
#   MGO-GAN   --guide orthogonal                 MSSGAN            --generators 2
#   BEGANv3   --loss beganv3 --generators 1      MSSGAN + BEGAN    --loss began --generators 5
#   WGAN-GP   --loss wgan-gp --generators 1      MSSGAN + WGAN-GP  --loss wgan-gp --generators 5


class Losses(NamedTuple):
    discriminator: Callable[..., Tensor]  # in place of discriminator_loss
    generator: Callable[[Tensor], Tensor]  # in place of jsd_g_loss
    guide: Callable[[Tensor], Tensor]  # in place of subspace_loss


def baseline_step(
    G: nn.Module, D: nn.Module, C: Callable, optimizers: list[Optimizer], losses: Losses,
    draw: Callable[[], tuple[Tensor, Tensor]], mixture: Tensor, config: "Config", penalty: float,
) -> Tensor:  # fmt: skip
    """Algorithm 1 with other losses, and any number of updates of D for each of G."""
    g_optimizer, d_optimizer = optimizers
    for _ in range(config.d_steps):
        real, z = draw()
        fake = G(z)
        d_loss = losses.discriminator(D, real, fake.detach(), mixture, penalty)
        descend(d_optimizer, d_loss)
    if config.fakes == "fresh":
        fake = G(torch.randn_like(z))
    batch = fake.flatten(0, 1)
    g_loss = losses.generator(D(batch))
    c_loss = losses.guide(C(batch).unflatten(0, z.shape[:2]))
    descend(g_optimizer, g_loss + config.beta * c_loss)
    return torch.stack([d_loss, g_loss, c_loss]).detach()


def critic_loss(
    D: nn.Module, real: Tensor, fake: Tensor, mixture: Tensor, penalty: float
) -> Tensor:
    """WGAN-GP's loss for D."""
    real_scores, fake_scores, _ = judge(D, real, fake)
    loss = wasserstein_d_loss(real_scores, fake_scores, mixture)
    if penalty > 0:
        loss = loss + penalty * wasserstein_penalty(D, real, fake.flatten(0, 1))
    return loss


def wasserstein_d_loss(real: Tensor, fake: Tensor, mixture: Tensor) -> Tensor:
    """Eq. 5 and 12, negated: D(G(z)) - D(x). Eq. 11 misprints D(G(z)) as D(x)."""
    return fake.mean(dim=0) @ mixture - real.mean()


def wasserstein_g_loss(fake: Tensor) -> Tensor:
    """Eq. 6, and the first term of Eq. 13: -D(G(z)). Also BEGAN's, where -D is an error."""
    return -fake.mean()


def wasserstein_penalty(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """WGAN-GP: (|dD/dx| - 1)^2 at a random point between each real image and a fake one."""
    between = real.lerp(fake, torch.rand_like(real[:, :1, :1, :1])).detach().requires_grad_()
    return ((squared_slopes(critic(between), between) + 1e-12).sqrt() - 1).square().mean()


def autoencoder_loss(
    D: "Autoencoder", real: Tensor, fake: Tensor, mixture: Tensor, penalty: float,
    balance: Tensor, gamma: float, rate: float,
) -> Tensor:  # fmt: skip
    """BEGAN's or BEGANv3's loss for D. It moves `balance`, k_t, in place."""
    real_scores, fake_scores, slope = judge(D, real, fake, with_slope=penalty > 0)
    loss, steered = began_d_loss(real_scores, fake_scores, mixture, balance.clone(), gamma, rate)
    balance.copy_(steered)
    if D.variational:  # the error is a mean over pixels, so the KL term is divided likewise
        mean, log_variance = D.encoder(real).chunk(2, dim=1)
        loss = loss + vae_loss(mean, log_variance) / real[0].numel()
    return loss + penalty * slope


def began_d_loss(
    real: Tensor, fake: Tensor, mixture: Tensor, balance: Tensor, gamma: float, rate: float
) -> tuple[Tensor, Tensor]:
    """BEGAN: error(x) - k_t error(G(z)), and the next k_t, which steers their ratio to gamma."""
    real_error = -real.mean()
    fake_error = -fake.mean(dim=0) @ mixture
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


class Autoencoder(nn.Module):
    """BEGAN's discriminator: an image scores minus its reconstruction error, (M, 1).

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


def choose_losses(config: "Config", balance: Tensor) -> Losses:
    guide: Callable[[Tensor], Tensor] = partial(subspace_loss, slack=config.slack)
    if config.guide == "orthogonal":
        guide = orthogonal_loss
    if config.loss == "wgan-gp":
        return Losses(critic_loss, wasserstein_g_loss, guide)
    if config.loss in ("began", "beganv3"):
        gamma, rate = config.began_gamma, config.began_rate
        began = partial(autoencoder_loss, balance=balance, gamma=gamma, rate=rate)
        return Losses(began, wasserstein_g_loss, guide)
    return Losses(discriminator_loss, jsd_g_loss, guide)


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, rate: float) -> None:
    """Ours: a GAN circles its goal rather than reaching it, so its mean weights beat its last.
    BatchNorm's statistics are averaged too, as the last ones belong to the last weights."""
    means, values = ([*net.parameters(), *net.buffers()] for net in (average, live))
    for mean, value in zip(means, values, strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, rate)


# ---- 4. Settings ---------------------------------------------------------------------------------


def flag(default: Any, meaning: str, within: tuple = (), words: tuple = (), kind: Any = str) -> Any:
    """A field that is also a flag. It takes a number `within` a range, or one of `words`."""
    about = {"meaning": meaning, "within": within, "words": words, "kind": kind}
    return field(default=default, metadata=about)


SHARED = ("shared", "covering")  # the --networks in which all generators are one network


@dataclass(frozen=True)
class Config:
    """The settings that a run stores. The defaults are --preset fast."""

    preset: str = flag("fast", "defaults for the other flags", words=("fast", "paper", "many"))
    seed: int = flag(0, "of the run; with --sample or --evaluate, of the draw", (0, 2**32))
    generators: int | str = flag(2, "K; auto picks it from the data", (1, 5000), ("auto",))
    beta: float = flag(0.02, "weight of the guide in Eq. 10", (0.0, 1e3))
    noise: int = flag(16, "size of z*", (1, 1024))
    width: int = flag(32, "base number of channels*", (1, 256))
    batch_size: int = flag(64, "reals per step; the generators share as many fakes*", (1, 2048))
    steps: int | None = flag(15_000, "generator updates", (1, 10**8))
    epochs: int | None = flag(None, "or this many passes over the data", (1, 10**4))
    guide_steps: int = flag(1000, "pre-training; 12,700 is 30 epochs of MNIST", (1, 10**6))
    lr: float = flag(3e-3, "the generators' learning rate", (0.0, 1e3))
    lr_d: float = flag(2e-3, "the discriminator's learning rate", (0.0, 1e3))
    adam_beta1: float = flag(0.0, "Adam's momentum", (0.0, 0.9999))
    adam_beta2: float = flag(0.99, "Adam's memory of gradient sizes", (0.0, 0.9999))
    norm_eps: float = flag(1.0, "of the BatchNorm in the paper's discriminator*", (1e-9, 1e3))
    # The baselines
    loss: str = flag("jsd", "the adversarial loss", words=("jsd", "wgan-gp", "began", "beganv3"))
    guide: str = flag("classifier", "MSSGAN's or MGO-GAN's", words=("classifier", "orthogonal"))
    d_steps: int = flag(1, "updates of D per step", (1, 100))
    began_gamma: float = flag(1.5, "BEGAN's target for fakes' error over reals'", (0.0, 2.0))
    began_rate: float = flag(0.1, "how fast BEGAN steers to it", (0.0, 1.0))
    # Ours: docs/mnist.md measures each
    networks: str = flag("fast", "layers of G and D", words=("fast", "paper", *SHARED))
    mixture: str = flag("shares", "weigh generators by subspace size?", words=("shares", "uniform"))
    fakes: str = flag("reused", "G learns on D's batch, or a new one", words=("reused", "fresh"))
    weight_decay: float = flag(0.0, "as in AdamW; 0.03 helps short runs", (0.0, 10.0))
    slack: float = flag(0.2, "share of its samples that may stray before C fines a G", (0.0, 1.0))
    cooldown: float = flag(0.8, "last share of the run, over which the rates fall", (0.0, 1.0))
    penalty: float = flag(1.0, "weight of D's gradient penalty", (0.0, 1e3))
    penalty_every: int = flag(4, "steps between penalties", (1, 100))
    average: float = flag(0.125, "sample from G averaged over this share of the run", (0.0, 1.0))


PAPER = Config(  # section 3.1
    preset="paper", beta=0.01, steps=None, epochs=200, guide_steps=12_700,
    lr=1e-3, lr_d=1e-3, adam_beta1=0.5, adam_beta2=0.999, began_gamma=0.5, began_rate=0.001,
    networks="paper", mixture="uniform", fakes="fresh", cooldown=0.0,
    slack=0.0, penalty=0.0, penalty_every=1, average=0.0,
)  # fmt: skip
MANY: dict[str, Any] = {"networks": "shared", "generators": 1000, "noise": 48, "penalty": 0.25}
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, loss or guide): other defaults
    ("paper", "wgan-gp"): {"generators": 5, "penalty": 10.0, "d_steps": 5},
    ("paper", "began"): {"generators": 5, "beta": 1e-4, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "beganv3"): {"generators": 1, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "orthogonal"): {"beta": 1.0},
    # These three losses were tuned with weight decay.
    ("fast", "wgan-gp"): {"beta": 0.2, "batch_size": 32, "lr": 8e-3, "lr_d": 4e-3}
    | {"penalty": 2.0, "penalty_every": 1, "d_steps": 3, "weight_decay": 0.03},
    # Without the penalty and a gamma above 1, BEGAN collapses onto the easiest digit, 1.
    ("fast", "began"): {"batch_size": 32, "penalty": 2.0, "weight_decay": 0.03},
    # At D's usual rate, exp(log_variance) can leap by thousands in one step and wreck the run.
    ("fast", "beganv3"): {"batch_size": 32, "penalty": 2.0, "began_gamma": 1.2, "lr_d": 1e-3}
    | {"weight_decay": 0.03},
    ("fast", "orthogonal"): {"mixture": "uniform"},
}
HELP_NOTES = "A * marks what the paper leaves open. --preset many is fast, but for"
HELP_NOTES += f"\n  {MANY}\nA baseline changes these defaults:"
HELP_NOTES += "".join(f"\n  {', '.join(case)}: {values}" for case, values in ADJUSTED.items())
DATA_HELP = "a folder of IDX files, or an .npz of images and labels; without it, MNIST"


def configure(**given: Any) -> Config:
    """The preset, then what its loss changes, then what its guide changes, then what is given."""
    config = PAPER if given.get("preset") == "paper" else Config()
    if given.get("preset") == "many":
        config = replace(config, **MANY)
    for choice in ("loss", "guide"):
        config = replace(config, **ADJUSTED.get((config.preset, given.get(choice, "")), {}))
    return override(config, given)


@dataclass(frozen=True)
class Options:
    """The flags that a run does not store."""

    data: str | None = flag(None, DATA_HELP)
    out: Path = flag(Path("runs/NAME"), "the run folder; by default a new one", kind=Path)
    device: str = flag("auto", "auto is cuda, else mps, else cpu")
    eager: bool = flag(False, "on CUDA, run each step's Python rather than replay a graph")
    checkpoint_every: int | None = flag(None, "in steps; by default about 30 s", (1, 500_000))
    resume: bool = flag(False, "go on with the run in --out; more --steps or --epochs lengthen it")
    evaluate: bool = flag(False, "score the run in --out")
    sample: int | None = flag(None, "draw this many from the run in --out", (1, 500_000))


# ---- 5. Data -------------------------------------------------------------------------------------

BUNDLED = Path(__file__).resolve().parent / "mssgan_digits" / "mnist_5k.npz"
MAX_BYTES = 2**30  # of a data file, unpacked


@dataclass
class Source:
    """What a run records of its data."""

    name: str
    path: str
    samples: int
    checksum: int


class Data(NamedTuple):
    x: Tensor  # (N, channels, 28, 28) uint8
    labels: Tensor | None  # (N,) for scoring only: training never sees them
    classes: list[str]
    source: Source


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
            raise ValueError(f"{files[0]} and {file} differ; give --data a folder with only one")
    if not files:
        return None
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    values = np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes)
    if len(values) != shape.prod():
        raise ValueError(f"{files[0]} is damaged or cut short; get a new copy")
    return values.reshape(shape)


def to_uint8(images: np.ndarray, strict: bool = True) -> Tensor:
    """28x28 images, channels first, last or absent, in any usual range -> (N, C, 28, 28)."""
    if images.shape[1:] in [(28, 28, 1), (28, 28, 3)]:
        images = images.transpose(0, 3, 1, 2)
    if images.shape[1:] not in [(784,), (28, 28), (1, 28, 28), (3, 28, 28)] or len(images) < 20:
        raise ValueError(f"need 20 or more 28x28 images of 1 or 3 channels, not {images.shape}")
    least, most = float(images.min()), float(images.max())
    for low, high in [(0, 1), (-1, 1), (0, 255)]:
        if low - 1e-3 <= least and most <= high + 1e-3:
            if strict and (most < high / 4 or (low < 0 and least > low / 2)):
                break  # they barely use this range, so they were meant for another
            if images.dtype != np.uint8 or high != 255:
                images = ((images.astype(np.float32) - low) * (255 / (high - low))).round()
            return torch.from_numpy(images.astype(np.uint8, "C")).view(len(images), -1, 28, 28)
    raise ValueError(f"pixels span {least:g} to {most:g}; scale them to 0..255, 0..1 or -1..1")


def load_data(
    path: Path | str | None = None, device: str = "cpu", stored: Source | None = None
) -> Data:
    """A `stored` run goes on with the pixels that it began with, however faint."""
    path = Path(path or download_mnist()).resolve()
    if path.is_dir():
        images, labels = read_idx(path, "images"), read_idx(path, "labels")
    elif path.suffix.lower() == ".npy":
        raise ValueError('convert it: numpy.savez("digits.npz", images=numpy.load(FILE))')
    else:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if archive.zip and sum(f.file_size for f in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 1 GiB; save uint8 pixels, or fewer images")
            keras = "images" not in archive
            images = archive.get("x_train" if keras else "images")
            labels = archive.get("y_train" if keras else "labels")
    if images is None:
        raise ValueError(
            "found no array called `images` or `x_train`, and no train-images-idx3-ubyte file "
            "(for EMNIST, save torchvision's EMNIST(...).data.mT as `images`)"
        )
    x = to_uint8(images, strict=stored is None)
    name = "5,000 bundled digits, not full MNIST" if path == BUNDLED else "/".join(path.parts[-2:])
    source = Source(name, str(path), len(x), zlib.crc32(x.numpy().data))
    if labels is None:
        return Data(x.to(device), None, [], source)
    if labels.ndim == 2 and len(labels) == len(x) and labels.shape[1] > 1:  # one-hot
        labels = labels.argmax(axis=1)
    classes, index = np.unique(labels.ravel(), return_inverse=True)
    if len(index) != len(x) or len(classes) > 1000:
        raise ValueError(f"need one label for each of {len(x)} images, of at most 1,000 classes")
    return Data(x.to(device), torch.from_numpy(index).to(device), list(map(str, classes)), source)


# ---- 6. Training ---------------------------------------------------------------------------------

NAME, FORMAT = "mssgan_mnist", 1  # stamped on checkpoints
ADDED: dict[str, Any] = {"slack": 0.0, "norm_eps": 1e-5}  # settings that an older checkpoint lacks
LOGGED = ("discriminator", "generator", "guide")  # what train_step returns


class MSSGAN(nn.Module):
    """Figure 1: the networks that the settings ask for."""

    def __init__(self, config: Config, k: int, channels: int = 1) -> None:
        super().__init__()
        self.k, self.noise = k, config.noise
        width, paper = config.width, config.networks == "paper"
        self.shared = config.networks in SHARED
        kind = SharedGenerators if self.shared else partial(Generators, paper=paper)
        self.generators = kind(k, config.noise, width, channels)
        self.average = copy.deepcopy(self.generators).requires_grad_(False).eval()
        self.discriminator: nn.Module = Encoder(width, channels, 1)
        if config.loss in ("began", "beganv3"):
            self.discriminator = Autoencoder(width, channels, config.loss == "beganv3")
        elif config.networks == "covering":
            self.discriminator = smooth_discriminator(width, channels)
        elif paper:  # a gradient penalty is per sample, and BatchNorm would mix the samples
            batch_norm = config.penalty == 0
            self.discriminator = paper_discriminator(width, channels, batch_norm, config.norm_eps)
        self.guide = classifier(k, channels)
        if config.guide == "orthogonal":
            self.guide = Encoder(width, channels, width)
        elif self.shared:
            layers = nn.Linear(784 * channels, config.noise), nn.Linear(config.noise, k)
            self.guide = nn.Sequential(nn.Flatten(), *layers)
        self.centers = nn.Buffer(torch.zeros(k, 784 * channels))  # of the subspaces
        self.mixture = nn.Buffer(torch.full((k,), 1 / k))  # how often each generator is drawn
        self.balance = nn.Buffer(torch.zeros(()))  # BEGAN's k_t
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


@dataclass
class Run:
    """A model and its history. checkpoint.pt holds these fields, under these names."""

    settings: Config
    data: Source
    model: MSSGAN
    optimizers: list[Optimizer]  # G's and D's
    out: Path  # its folder, which is not stored
    steps: int
    step: int = 0
    log: list[list[float]] = field(default_factory=list)
    totals: Tensor = field(default_factory=lambda: torch.zeros(len(LOGGED)))  # since the last row
    seconds: dict[str, float] = field(default_factory=dict)  # of each phase
    classifier_accuracy: float | None = None
    silhouettes: dict[int, float] | None = None  # of each K that auto tried
    labels: Tensor | None = None  # (N,) your own clustering, if it replaces K-means
    rng: Tensor = field(default_factory=torch.get_rng_state)


def new_run(config: Config, data: Data, out: Path | str, labels: Tensor | None = None) -> Run:
    """Build the model and do the offline step. `labels`, (N,), may give your own subspaces."""
    start, x = time.monotonic(), pixels(data.x)
    if labels is not None:
        labels = kmeans.check_labels(labels, x)
    k, silhouettes = count_generators(config, x.flatten(1), labels, most=12)
    check_networks(config, k, own_labels=labels is not None)
    torch.manual_seed(config.seed)
    model = MSSGAN(config, k, x.shape[1]).to(x.device)
    optimizers, steps = make_optimizers(model, config), count_steps(config, len(x))
    run = Run(config, data.source, model, optimizers, unused_folder(out), steps)
    run.silhouettes, run.labels = silhouettes, labels
    print("Finding the subspaces, and training the guide", flush=True)
    if labels is not None:
        if config.guide == "orthogonal":
            fail("MGO-GAN has no subspaces; leave out your labels, or use the classifier")
        centers = kmeans.means(x.flatten(1), labels)
        run.classifier_accuracy = fit_classifier(model.guide, x, labels, config.guide_steps)
    elif model.shared:
        centers, labels = shared_offline_step(model.generators, model.guide, x, k, config.seed)
        model.average.load_state_dict(model.generators.state_dict())
    elif config.guide == "orthogonal":  # MGO-GAN's encoder is not public: ours is an autoencoder's
        centers, labels, _ = kmeans.kmeans(x.flatten(1), k, config.seed)  # for the report
        net = Autoencoder(config.width, x.shape[1]).to(x.device)
        fit(net, lambda rows: -net(x[rows]).mean(), len(x), config.guide_steps)
        model.guide = net.encoder
    else:
        centers, labels, accuracy = offline_step(model.guide, x, k, config.guide_steps, config.seed)
        run.classifier_accuracy = accuracy
    keep_subspaces(run, centers, labels)
    run.rng = torch.get_rng_state()
    run.seconds["offline"] = time.monotonic() - start
    return run


def check_networks(config: Config, k: int, own_labels: bool) -> None:
    if config.networks not in SHARED:
        if k > 100 or k * config.width**2 > 2**19:
            limits = "keep --generators to 100, and --generators x --width^2 to 2^19"
            fail(f"the networks would need too much memory; {limits}, or use --preset many")
        return
    if config.noise > 784:
        fail("shared networks have one principal axis for each number of z; keep --noise to 784")
    if own_labels:
        fail("shared networks find their own subspaces; leave out your labels")
    for name in ("loss", "guide", "guide_steps", "d_steps", "mixture", "fakes"):
        if getattr(config, name) != getattr(Config(), name):
            fail(f"shared networks have a step of their own; leave out {dashed(name)}")


def model_for(saved: dict[str, Any]) -> MSSGAN:
    """An untrained model of a checkpoint's sizes."""
    k, features = saved["model"]["centers"].shape
    return MSSGAN(saved["settings"], k, channels=features // 784)


def count_generators(
    config: Config, points: Tensor, labels: Tensor | None, most: int
) -> tuple[int, dict[int, float] | None]:
    """K, and the silhouette of each K that was tried. Your own clustering has its own K."""
    if labels is not None:
        return int(labels.max()) + 1, None
    if isinstance(config.generators, int):
        if config.generators > len(points):
            fail(f"there are too few distinct samples for {config.generators} --generators")
        return config.generators, None
    k, silhouettes = kmeans.choose_k(points, most, config.seed)
    print(f"Generators: {k}, whose clusters stand apart best", flush=True)
    return k, silhouettes


def keep_subspaces(run: Run, centers: Tensor, labels: Tensor) -> None:
    """Store the offline step's result in the model, and report it."""
    shares = labels.bincount(minlength=run.model.k) / len(labels)
    if shares.min() == 0:
        fail(f"there are too few distinct samples for {run.model.k} --generators")
    run.model.centers.copy_(centers)
    if run.settings.mixture == "shares":  # Ours: 1/K would draw a small subspace too often
        run.model.mixture.copy_(shares)
    print(f"Subspaces: {run.model.k}, with {shares.min():.1%} to {shares.max():.1%} of the data")
    if run.classifier_accuracy is not None:
        print(f"Classifier: {run.classifier_accuracy:.1%} right on held-out data")
        if run.classifier_accuracy < 0.9:
            print("Section 5.2 advises 90%, so raise --guide-steps or lower --generators")


def count_steps(config: Config, samples: int) -> int:
    return config.steps or math.ceil((config.epochs or 1) * samples / config.batch_size)


def make_optimizers(model: MSSGAN, config: Config) -> list[Optimizer]:
    betas = (config.adam_beta1, config.adam_beta2)
    adam = partial(torch.optim.AdamW, betas=betas, weight_decay=config.weight_decay, fused=True)
    return [
        adam(model.generators.parameters(), config.lr),
        adam(model.discriminator.parameters(), config.lr_d),
    ]


def set_rates(run: Run) -> None:
    """Ours: over the cooldown G's rate falls to 0, and D's only to half, so that D keeps up."""
    config, left = run.settings, 1 - run.step / run.steps
    if left <= 0:
        fail(f"the run has taken all of its {run.steps:,} steps; raise run.steps")
    scale = min(1, left / config.cooldown) if config.cooldown else 1
    run.optimizers[0].param_groups[0]["lr"] = config.lr * scale
    run.optimizers[1].param_groups[0]["lr"] = config.lr_d * max(scale, 0.5)


def stepper(run: Run, data: Data, eager: bool = False) -> Callable[[], Tensor]:
    """A function that takes the run's next step, and returns its losses."""
    config, model, x = run.settings, run.model, data.x
    G, D, C = model.generators, model.discriminator, model.guide
    g_optimizer, d_optimizer = run.optimizers
    rows = max(2, math.ceil(config.batch_size / model.k))

    def draw() -> tuple[Tensor, Tensor]:
        z = torch.randn(rows, model.k, config.noise, device=x.device)
        return pixels(x[torch.randint(len(x), (rows * model.k,), device=x.device)]), z

    def paper_step(penalty: float) -> Tensor:
        real, z = draw()
        return train_step(
            G, D, C, g_optimizer, d_optimizer, real, z, model.mixture, config.beta,
            penalty, config.slack, reuse=config.fakes == "reused",
        )  # fmt: skip

    def many_step(penalty: float) -> Tensor:
        z = torch.randn(config.batch_size, config.noise, device=x.device)
        real = pixels(x[torch.randint(len(x), (config.batch_size,), device=x.device)])
        return shared_step(
            G, D, C, g_optimizer, d_optimizer, real, z, config.beta,
            penalty, config.slack, covering=config.networks == "covering",
        )  # fmt: skip

    step: Callable[[float], Tensor] = many_step if model.shared else paper_step
    if config.loss != "jsd" or config.guide != "classifier" or config.d_steps > 1:
        losses = choose_losses(config, model.balance)
        step = partial(baseline_step, G, D, C, run.optimizers, losses, draw, model.mixture, config)
    # Ours: the penalty is slow, so it is applied rarely, and that much more strongly.
    plain: Callable[[], Tensor] = partial(step, 0)
    penalised: Callable[[], Tensor] = partial(step, config.penalty * config.penalty_every)
    if x.is_cuda and not eager:
        plain, penalised = Graphed(plain, run.optimizers), Graphed(penalised, run.optimizers)
    torch.manual_seed(config.seed + run.step)  # a GPU goes on with new noise,
    torch.set_rng_state(run.rng)  # and the CPU with exactly the same

    def take_step() -> Tensor:
        set_rates(run)
        losses = penalised() if run.step % config.penalty_every == 0 else plain()
        update_average(model.average, G, rate=1 / (1 + config.average * run.step))
        run.rng = torch.get_rng_state()
        return record(run, losses)

    return take_step


def train(run: Run, data: Data, save_every: int | None = None, eager: bool = False) -> None:
    """Take the run's remaining steps, with previews and checkpoints."""
    print(f"Training in {run.out}", flush=True)
    take_step = stepper(run, data, eager)
    previews = {round(run.steps * (i / 30) ** 2 + 5, -1) for i in range(30)}  # dense at first
    start = time.monotonic() - run.seconds.get("training", 0)
    with deferred_signals(partial(save_run, run)) as signals:
        next_save = save_run(run)
        remaining = range(run.step + 1, run.steps + 1)
        for step in metrics.counted(remaining, run.steps, "Step", run.step):
            take_step()
            if step in previews or step == run.steps:
                with suppress(PermissionError):  # on Windows, a file that is open elsewhere
                    preview(run)
            run.seconds["training"] = time.monotonic() - start
            due = step % save_every == 0 if save_every else time.monotonic() > next_save
            stopping = bool(signals)
            if due or stopping or step == run.steps:
                next_save = save_run(run)
            if stopping:
                raise KeyboardInterrupt


# ---- 7. Samples and scores -----------------------------------------------------------------------

CHECKED = 2000  # samples of each generator, in check_generators


def sample(
    model: MSSGAN, count: int, seed: int = 0, generator: int | None = None
) -> tuple[Tensor, Tensor]:
    """Samples from the mixture, or from one generator, and the generator that made each."""
    rng = torch.Generator().manual_seed(seed)
    if generator is None:
        owners = kmeans.draw(model.mixture.cpu(), count, rng)
    else:
        owners = torch.full((count,), generator)
    return generate(model, owners, rng), owners.to(model.mixture.device)


def run_generators(G: nn.Module, model: MSSGAN, owners: Tensor, rng: torch.Generator) -> Tensor:
    """All K generators run together, so the n-th request for generator i takes G(z)[n, i]."""
    requests_so_far = F.one_hot(owners, model.k).cumsum(dim=0)  # (N, K)
    n = requests_so_far[torch.arange(len(owners)), owners] - 1
    z = torch.randn(int(n.max()) + 1, model.k, model.noise, generator=rng)
    return G(z.to(model.mixture.device))[n, owners]


@torch.no_grad()
def generate(model: MSSGAN, owners: Tensor, rng: torch.Generator) -> Tensor:
    """One sample from each generator named in `owners`: (N,) -> (N, channels, 28, 28) uint8."""

    def draw(part: Tensor) -> Tensor:
        if not model.shared:
            return run_generators(model.average, model, part, rng)
        z = torch.randn(len(part), model.noise, generator=rng)
        return model.average(z.to(model.mixture.device), part)

    return torch.cat([((draw(part) + 1) * 127.5).round().byte() for part in owners.split(256)])


def as_points(model: MSSGAN, x: Tensor) -> Tensor:
    """Samples as K-means sees them."""
    return pixels(x).flatten(1)


def subspaces_of(run: Run, x: Tensor, rows: Tensor) -> Tensor:
    """The subspace of each of these rows of the real data."""
    if run.labels is not None:
        return run.labels.to(x.device)[rows]
    parts = (as_points(run.model, x[part]) for part in rows.split(2048))
    return torch.cat([kmeans.nearest(points, run.model.centers) for points in parts])


def check_generators(run: Run, x: Tensor, rows: Tensor, guided: bool, seed: int) -> list[dict]:
    """Is each generator inside its subspace, and as varied as its real members among `rows`?"""
    model, subspaces = run.model, subspaces_of(run, x, rows).cpu()
    known: Tensor = model.centers
    known_subspaces = torch.arange(model.k)
    if run.labels is not None:  # your own clustering: a sample goes with the nearest real one
        known, known_subspaces = as_points(model, x[rows[:20_000]]), subspaces[:20_000]
    owners = torch.arange(model.k).repeat(min(CHECKED, 20_000 // model.k))
    fakes = generate(model, owners, torch.Generator().manual_seed(seed))
    parts = (as_points(model, part) for part in fakes.split(2048))
    landed = known_subspaces[torch.cat([kmeans.nearest(points, known) for points in parts]).cpu()]
    report = []
    for i in range(model.k):
        fake = fakes[owners == i]
        real = x[rows[subspaces == i][:CHECKED]]
        inside = float((landed[owners == i] == i).float().mean())
        made, wanted = (float(v.float().var(dim=0, correction=0).sum()) for v in (fake, real))
        variety = math.sqrt(made / wanted) if wanted else 1.0
        fault = ""
        if variety < 0.25:
            fault = "has died: its samples barely vary"
        elif guided and inside < 0.9 - run.settings.slack:
            fault = "has left its subspace"
        share = float(model.mixture[i])
        report.append({"share": share, "inside": inside, "variety": variety, "fault": fault})
    return report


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


def evaluate(run: Run, data: Data, seed: int = 0) -> dict[str, Any]:
    """The model's scores, beside those of one half of the data against the other."""
    order = metrics.shuffled(len(data.x))
    # A shared generator's subspace is small, so that straying next door is no fault.
    guided = run.settings.guide == "classifier" and run.settings.beta > 0 and not run.model.shared
    scores: dict[str, Any] = {"generators": check_generators(run, data.x, order, guided, seed)}
    classes, count = len(data.classes), min(50_000, 10 * len(data.x))
    if classes < 2:
        remedy = "add labels of two or more classes to the data, then use --evaluate"
        return scores | {"method": f"FID, SD, precision and recall are missing: {remedy}"}
    scorer, accuracy = train_scorer(data)
    real = embed(scorer, data.x[order])
    fake = embed(scorer, sample(run.model, count, seed)[0])
    first_half, second_half = zip(real[0].chunk(2), real[1].chunk(2), strict=True)
    return scores | {
        "method": f"{count:,} samples against {len(data.x):,} real images (precision to coverage: "
        f"at most 5,000 a side),\nin the 128 features of a classifier trained on their labels "
        f"({accuracy:.1%} right). Real: half against half.",
        "model": compare(real, fake, classes),
        "real": compare(first_half, second_half, classes),
        "class_shares": [metrics.class_shares(seen, classes).tolist() for _, seen in (fake, real)],
    }


# ---- 8. Plots ------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
SHOWN = 20  # generators in a figure


def symbols(run: Run) -> str:
    return f"K = {run.model.k:,}, β = {run.settings.beta:g}"


def show_rows(ax: Axes, images: Tensor, groups: int, name: str) -> None:
    """Images ten to a row, in `groups` equal blocks of rows."""
    grid = make_grid(images.cpu(), nrow=10, padding=1, pad_value=60).permute(1, 2, 0)
    ax.imshow(grid.numpy(), interpolation="nearest")
    borders = np.linspace(0, len(grid) - 1, groups + 1)
    ax.hlines(borders[1:-1], 0, grid.shape[1] - 1, color=COLORS[1])
    ax.set(xticks=[], ylabel=name, yticks=(borders[1:] + borders[:-1]) / 2)
    ax.set_yticklabels(map(str, range(groups)))


def preview(run: Run, name: str = "preview.png") -> None:
    """Figure 3: a block of rows per generator, always from the same noise."""
    k = min(run.model.k, SHOWN)
    owners = torch.arange(k).repeat_interleave(10 * max(10 // k, 1))
    images = generate(run.model, owners, torch.Generator().manual_seed(0))
    with figure(run, name, (5, 0.4 + 0.045 * len(images))) as ax:
        show_rows(ax, images, k, "generator")


def plot_results(run: Run, data: Data, scores: dict[str, Any]) -> None:
    model, rows = run.model, metrics.shuffled(len(data.x))[:3000]
    x, subspaces = data.x[rows], subspaces_of(run, data.x, rows).cpu()
    with figure(run, "figure2_subspaces.png", (10, 4.8), panels=2) as (left, right):
        points = as_points(model, x).cpu()
        _, _, axes = torch.pca_lowrank(points)
        across, up = (points @ axes[:, :2]).numpy().T
        left.scatter(across, up, s=4, c=[COLORS[i % len(COLORS)] for i in subspaces.tolist()])
        left.set(title="The subspaces", xlabel="principal axis 1", ylabel="principal axis 2")
        k, each = min(model.k, SHOWN), 10 * max(10 // model.k, 1)
        sheet = x.new_zeros(k, each, *x.shape[1:])
        for i, center in enumerate(model.centers[:k]):
            members = x[subspaces == i][: each - 1]
            sheet[i, 0] = ((center + 1) * 127.5).round().view(x.shape[1:])
            sheet[i, 1 : 1 + len(members)] = members
        show_rows(right, sheet.flatten(0, 1), k, "subspace")
        right.set_title("Each centre, then real members")
    preview(run, "figure3_samples.png")
    if "class_shares" in scores:
        with figure(run, "figure4_classes.png", (7, 3.5)) as ax:
            made, real = 100 * np.array(scores["class_shares"])
            places, every = np.arange(len(real)), math.ceil(len(real) / 20)
            ax.bar(places - 0.2, made, 0.4, color=COLORS[0], label="generated")
            ax.bar(places + 0.2, real, 0.4, color=COLORS[1], label="real")
            ax.set_xticks(places[::every], data.classes[::every], parse_math=False)
            ax.set(xlabel="class", ylabel="share of the images (%)")
            ax.legend(loc="lower right", ncols=2, bbox_to_anchor=(1, 1))


def report_generators(generators: list[dict]) -> None:
    if len(generators) > 100:
        inside = sum(row["share"] * row["inside"] for row in generators)
        print(f"{len(generators)} generators: {inside:.1%} of the samples inside their subspace")
        if dead := [i for i, row in enumerate(generators) if row["fault"]]:
            print(f"WARNING: {len(dead)} have died, and barely vary. The first are {dead[:10]}")
        return
    for i, row in enumerate(generators):
        warning = f". WARNING: it {row['fault']}" if row["fault"] else ""
        held = f"{row['inside']:.1%} inside its subspace"
        print(f"Generator {i}: {row['share']:.1%} of the samples, {held}{warning}")


def plot_choice_of_k(run: Run) -> None:
    if run.silhouettes:
        with figure(run, "choice_of_k.png", (6, 3.5)) as ax:
            ax.plot(list(run.silhouettes), list(run.silhouettes.values()), "o-", color=COLORS[0])
            ax.axvline(run.model.k, color=COLORS[1], zorder=0)
            ax.set(xlabel="generators", ylabel="mean silhouette", title="The highest is chosen")


# ---- 9. Commands ---------------------------------------------------------------------------------


def execute(options: Options, given: dict[str, Any]) -> None:
    """Start, resume, score or sample a run. `given` holds the settings that were typed."""
    if options.sample or options.evaluate:
        run = reopen(options, given)
        seed = given.get("seed", run.settings.seed)
        if options.sample:
            return save_samples(run, options.sample, seed)
        return finish(run, open_data(options, run.data), seed)
    with metrics.one_writer(options.out):
        if options.resume:
            run = reopen(options, given)
            data = open_data(options, run.data)
        else:
            data = open_data(options)
            run = new_run(configure(**given), data, options.out)
        train(run, data, options.checkpoint_every, options.eager)
        finish(run, data, run.settings.seed)


def finish(run: Run, data: Data, seed: int) -> None:
    scores = score(run, partial(evaluate, run, data), seed)
    report_generators(scores["generators"])
    save_scores(run, scores)
    plot_choice_of_k(run)
    plot_results(run, data, scores)
    print(f"Checkpoint, scores and figures are in {run.out}")


def save_samples(run: Run, count: int, seed: int) -> None:
    samples, owners = sample(run.model, count, seed)
    with metrics.whole_file(run.out / "samples.npz") as file:
        np.savez(file, samples=samples.cpu(), generator=owners.cpu())
    with figure(run, "samples.png", (5, 5)) as ax:
        show_rows(ax, samples[:100], 1, "")
        ax.set(yticks=[], title="Samples from the mixture")
    print(f"Wrote samples.npz and samples.png in {run.out}")


# ---- 10. Plumbing: the same in every script, and safe to skip ------------------------------------


class Refusal(Exception):
    """Bad input, with its remedy. The command shows it as one line."""


def fail(message: str) -> NoReturn:
    raise Refusal(" ".join(message.split()))


@contextmanager
def explained(context: str, remedy: str) -> Iterator[None]:
    """A damaged file can make a reader raise anything: give one line instead of a traceback."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        fail(f"{context}: {cause.rstrip('.')}. {remedy}")


class Graphed:
    """Ours: record a whole step once as a CUDA graph, then replay it.

    Small networks leave a GPU waiting for Python to launch each kernel. A replay launches them all
    at once, with new noise, inputs and learning rates. It runs none of the step's Python, so use
    --eager to print or branch there.
    """

    def __init__(self, step: Callable[..., Tensor], optimizers: list[Optimizer]) -> None:
        self.step, self.calls = step, 0
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= 3:  # cuDNN and Adam set themselves up, which cannot be recorded
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                losses = self.step(*inputs)
            torch.cuda.synchronize()
            return losses
        if self.calls == 4:  # a graph reads fixed addresses, so all that changes gets a tensor
            self.inputs = [values.clone() for values in inputs]
            self.rates = [torch.zeros((), device="cuda") for _ in self.groups]
            usual = [dict(group) for group in self.groups]
            for group, rate in zip(self.groups, self.rates, strict=True):
                group.update(lr=rate, capturable=True)
            recording = torch.cuda.graph(self.graph, stream=self.stream)
            with explained("cannot record the step as a CUDA graph", "Add --eager"), recording:
                self.losses = self.step(*self.inputs)
            for group, options in zip(self.groups, usual, strict=True):
                group.update(options)  # so that a checkpoint resumes on any device
        for recorded, values in zip(self.inputs, inputs, strict=True):
            recorded.copy_(values)
        for group, rate in zip(self.groups, self.rates, strict=True):
            rate.fill_(group["lr"])
        self.graph.replay()
        return self.losses.clone()


def record(run: Run, losses: Tensor) -> Tensor:
    """Count a step. Only every 50th is logged, since reading a GPU's numbers makes it wait."""
    run.step += 1
    run.totals = run.totals.to(losses.device) + losses
    if run.step % 50 == 0 or run.step == run.steps:
        check_finite([run.totals], run.step)
        last_row = run.log[-1][0] if run.log else 0
        run.log.append([run.step, *(run.totals / (run.step - last_row)).tolist()])
        run.totals.zero_()
    return losses


def check_finite(tensors: list[Tensor], step: int) -> None:
    if not torch.stack([values.isfinite().all() for values in tensors]).all():
        remedy = "the last good checkpoint is kept; start again with a lower --lr and --lr-d"
        fail(f"training stopped being finite by step {step:,}; {remedy}")


@contextmanager
def on_stop(handler: Callable[..., Any]) -> Iterator[None]:
    """Call the handler on Ctrl-C, on SIGTERM and, unless under nohup, when the terminal closes."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only it receives signals
        numbers.clear()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, usual in before.items():
            signal.signal(number, usual)


@contextmanager
def deferred_signals(save: Callable[[], object]) -> Iterator[list[int]]:
    """Collect requests to stop in a list, so that a step is never cut in half."""
    received: list[int] = []
    with on_stop(lambda number, _: received.append(number)):
        try:
            yield received
        except OSError:  # such as a closed pipe, which also comes between two steps
            save()
            raise


def unused_folder(out: Path | str) -> Path:
    if any(Path(out, name).exists() for name in ("checkpoint.pt", "metrics.json", "log.csv")):
        fail(f"{out} already holds a run; add --resume, or choose another --out")
    return Path(out)


def save_run(run: Run) -> float:
    """Write checkpoint.pt and log.csv, and return the time at which the next save is due."""
    start, weights = time.monotonic(), run.model.state_dict()
    check_finite([*weights.values(), run.totals.to(next(run.model.parameters()).device)], run.step)
    saved = {name: v for name, v in vars(run).items() if v is not None and v is not False}
    saved |= {"settings": asdict(run.settings), "data": asdict(run.data), "model": weights}
    saved["optimizers"] = [optimizer.state_dict() for optimizer in run.optimizers]
    with metrics.whole_file(saved.pop("out") / "checkpoint.pt") as file:
        torch.save({"script": NAME, "format": FORMAT} | saved, file)
    with suppress(PermissionError), metrics.whole_file(run.out / "log.csv") as file:
        rows: list[Any] = [["step", *LOGGED], *run.log]
        file.writelines((",".join(map(str, row)) + "\n").encode() for row in rows)
    now = time.monotonic()
    return now + max(30, 20 * (now - start))  # saving takes at most a twentieth of a run


def read_checkpoint(out: Path) -> dict[str, Any]:
    """The stored fields of a Run, with its settings and data typed again."""
    path = out / "checkpoint.pt"
    with explained(f"{path} is not a run of {NAME}.py", "Name a run's folder with --out"):
        saved = torch.load(path, map_location="cpu", weights_only=True)
        script, version = saved.pop("script"), saved.pop("format")
        if (script, version) != (NAME, FORMAT):
            raise ValueError(f"it is format {version} of {script}.py")
        settings = Config(**ADDED | saved["settings"])
        return saved | {"settings": settings, "data": Source(**saved["data"])}


def load_run(out: Path | str, device: str = "cpu") -> Run:
    saved = read_checkpoint(Path(out))
    with explained(f"cannot load the run in {out}", "Use --resume if its training has not begun"):
        model = model_for(saved).to(device)
        model.load_state_dict(saved["model"])
        optimizers = make_optimizers(model, saved["settings"])
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        saved.update(model=model, optimizers=optimizers, out=Path(out))
        return Run(**saved)


def reopen(options: Options, given: dict[str, Any]) -> Run:
    run = load_run(options.out, options.device)
    if run.step == 0 and not options.resume:
        fail(f"the run in {run.out} has not trained a generator yet; use --resume")
    config = agree(run.settings, given, options.resume, run.data.samples)
    run.steps += count_steps(config, run.data.samples) - count_steps(run.settings, run.data.samples)
    run.settings = config
    return run


def agree(stored: Config, given: dict[str, Any], resuming: bool, samples: int) -> Config:
    """A saved run keeps its settings, but --resume may lengthen it, and a draw has its own seed."""
    free = ["steps", "epochs"] if resuming else ["seed"]
    for name, value in given.items():
        if name not in free and value != (kept := getattr(stored, name)):
            fail(f"{dashed(name)} contradicts the run's {kept}; leave it out, or start a new run")
    config = override(stored, given) if resuming else stored
    if count_steps(config, samples) < (steps := count_steps(stored, samples)):
        fail(f"the run has {steps:,} steps, and can only grow; raise --steps or --epochs")
    return config


def override(config: Config, given: dict[str, Any]) -> Config:
    if "steps" in given or "epochs" in given:  # either one sets the whole length
        config = replace(config, steps=None, epochs=None)
    return replace(config, **given)


def open_data(options: Options, stored: Source | None = None) -> Data:
    """Load --data. A saved run knows where its data was, and insists on the same."""
    path = options.data or (stored.path if stored else None)
    if stored is None:
        unused_folder(options.out)  # before a long wait
    with explained(f"cannot use {path or 'the default'} as --data", f"It takes {DATA_HELP}"):
        data = load_data(path, options.device, stored)
    data.source.name = data.source.name.encode(errors="replace").decode()  # a name in any bytes
    if stored:
        if data.source.checksum != stored.checksum:
            remedy = "name an unchanged copy with --data, or start a new run"
            fail(f"the data in {path} differs from what this run began with; {remedy}")
        stored.path = data.source.path
    print(f"Data: {data.source.name}; {data.source.samples:,} samples on {options.device}")
    return data


def score(run: Run, scorer: Callable[[int], dict[str, Any]], seed: int) -> dict[str, Any]:
    """Score the run, and print the scores."""
    print("Scoring", flush=True)
    start = time.monotonic()
    scores: dict[str, Any] = {"seed": seed, **scorer(seed)}
    run.seconds["scoring"] = time.monotonic() - start
    print(scores["method"])
    if "model" in scores:
        print(f"{'':16}{'model':>12}{'real':>12}")
        for name, value in scores["model"].items():
            if isinstance(value, int | float):  # lists are left to metrics.json
                print(f"{name:16}{value:12.4g}{scores['real'][name]:12.4g}")
    return scores


def save_scores(run: Run, scores: dict[str, Any]) -> None:
    """Write metrics.json, which keeps all earlier scores, and losses.png."""
    facts = ("settings", "data", "step", "steps", "seconds", "classifier_accuracy", "silhouettes")
    summary = {name: vars(run)[name] for name in facts if vars(run).get(name) is not None}
    summary |= {"device": next(run.model.parameters()).device.type, "scores": scores}
    with suppress(FileNotFoundError, ValueError, KeyError):  # none yet, or no longer ours
        before = json.loads((run.out / "metrics.json").read_bytes())
        last = {"step": before["step"], "scores": before["scores"]}
        summary["earlier"] = [*before.get("earlier", []), last]
    with metrics.whole_file(run.out / "metrics.json") as file:
        file.write(json.dumps(summary, indent=1, default=asdict).encode())
    steps, *losses = np.array(run.log).reshape(-1, 1 + len(LOGGED)).T
    with figure(run, "losses.png", (3.2 * len(LOGGED), 3), panels=len(LOGGED)) as axes:
        for ax, name, values in zip(axes, LOGGED, losses, strict=True):
            ax.plot(steps, values)
            ax.set(title=f"{name} loss", xlabel="step")


@contextmanager
def figure(run: Run, name: str, size: tuple[float, float], panels: int = 1) -> Iterator[Any]:
    """Axes to draw on. The saved picture names its data, its main settings and its step."""
    fig = Figure(figsize=size, layout="constrained")
    yield fig.subplots(1, panels)
    fig.supxlabel(f"{run.data.name}, {symbols(run)}, step {run.step:,}", size=8, parse_math=False)
    with metrics.whole_file(run.out / name) as file:
        fig.savefig(file, format="png")


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(text: str, within: tuple, words: tuple, kind: Any) -> Any:
    if text in words or not (within or words):
        return kind(text)
    wanted = list(words)
    if within:
        low, high = within
        number = type(low)  # int or float
        with suppress(ValueError):
            if low <= number(text) <= high:
                return number(text)
        wanted.insert(0, f"{'an integer' if number is int else 'a number'} from {low} to {high}")
    raise argparse.ArgumentTypeError(f"got {text!r}; use {' or '.join(wanted)}")


def parse_flags(argv: list[str] | None) -> tuple[Options, dict[str, Any]]:
    """What to do, and those settings of Config that were given."""
    parser = argparse.ArgumentParser(description=__doc__, epilog=HELP_NOTES, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.error = fail  # type: ignore[method-assign]
    for setting in (*fields(Options), *fields(Config)):
        name, about = setting.name, dict(setting.metadata)
        meaning = about.pop("meaning")
        if setting.default is False:
            parser.add_argument(dashed(name), action="store_true", help=meaning)
            continue
        paper = f"; paper: {getattr(PAPER, name)}" if hasattr(PAPER, name) else ""
        text = f"{meaning} (default: {setting.default}{paper})"
        form = "N" if about["within"] else "|".join(about["words"]) or name.upper()
        parse = partial(parse_value, **about)
        parser.add_argument(dashed(name), type=parse, metavar=form, help=text)
    typed = {name: v for name, v in vars(parser.parse_args(argv)).items() if v is not None}
    given = {name: typed.pop(name) for name in asdict(PAPER) if name in typed}

    commands = [name for name in ("resume", "evaluate", "sample") if typed.get(name)]
    if len(commands) > 1:
        fail("give one of --resume, --evaluate and --sample")
    if commands and "out" not in typed:
        fail("name the saved run's folder with --out")
    if "steps" in given and "epochs" in given:
        fail("give --steps or --epochs, not both")
    typed.setdefault("out", Path("runs", f"{NAME}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    with explained(f"--device {typed.get('device')} is not usable here", "Try --device cpu"):
        typed["device"] = metrics.open_device(typed.get("device", "auto"))
    return Options(**typed), given


def main(argv: list[str] | None = None) -> None:
    options = Options()
    metrics.print_any_text()
    try:
        with on_stop(signal.default_int_handler):
            options, given = parse_flags(argv)
            execute(options, given)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    except BlockingIOError as error:
        sys.exit(f"error: cannot use {options.out}: {error}; wait for it, or choose another --out")
    except (KeyboardInterrupt, BrokenPipeError):
        if not (options.out / "checkpoint.pt").exists():
            sys.exit("\nStopped before training began: there is nothing to resume.")
        quoted = f'"{options.out}"' if sys.platform == "win32" else shlex.quote(str(options.out))
        sys.exit(f"\nStopped. To go on, use: --resume --out {quoted}")
    except OSError as error:
        remedy = "make room or fix --out. Saved work is whole"
        sys.exit(f"error: cannot write to {options.out} ({error}); {remedy}")


if __name__ == "__main__":
    main()
