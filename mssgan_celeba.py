"""MSSGAN on faces, or on any folder of images, with subspaces from an autoencoder.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073), sections 3.3 and 4.3. The method is that of mssgan_mnist.py,
except that K-means sees an autoencoder's codes rather than pixels.

    python mssgan_celeba.py --data FOLDER                    minutes on a CPU
    python mssgan_celeba.py --data FOLDER --preset paper     section 3.3 as printed
    python mssgan_celeba.py --evaluate --attributes --out runs/NAME     who makes which attribute
    torchrun --nproc-per-node 4 mssgan_celeba.py --data FOLDER          several GPUs

Parts 1 and 2 are the paper, and need only torch and kmeans.py. "Ours" marks a departure from it.
Part 3 has the other rows of its Table 2.
Shapes: N images, M reals in a batch, K generators, R samples from each, Z noise.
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
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision import models
from torchvision.transforms.functional import normalize
from torchvision.utils import make_grid

import kmeans
import metrics

# ---- 1. The method -------------------------------------------------------------------------------


def train_step(
    G: nn.Module, D: nn.Module, C: Callable, g_optimizer: Optimizer, d_optimizer: Optimizer,
    real: Tensor, z: Tensor, mixture: Tensor, beta: float,
    penalty: float = 0, slack: float = 0, reuse: bool = False, logistic: bool = False,
) -> Tensor:  # fmt: skip
    """Algorithm 1, whose loops over the generators are the K axis. Returns its three losses.

    G turns z, (R, K, Z), into samples, (R, K, ...). D and C take an ordinary batch such as `real`,
    (M, ...), and give 1 and K logits for each sample. The paper's `mixture`, (K,), is 1/K.
    It prints the algorithm with Eq. 12 and 13, but section 3.3's sigmoid calls for Eq. 9 and 10.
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
    g_loss = logistic_g_loss(D(batch)) if logistic else jsd_g_loss(D(batch))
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


def logistic_g_loss(fake: Tensor) -> Tensor:
    """Ours: -log D(G_i(z)) in place of Eq. 3 (Goodfellow et al. 2014). Eq. 3 goes flat once D is
    sure, so a generator that falls behind the others never recovers."""
    return -F.logsigmoid(fake).mean()


def offline_step(
    C: nn.Module, x: Tensor, codes: Tensor, k: int, steps: int, seed: int = 0
) -> tuple[Tensor, Tensor, float]:
    """Section 3.3: split x into K subspaces by an autoencoder's codes, (N, features), and teach C
    to tell them apart from x itself. Returns their centres, x's subspaces, and C's accuracy."""
    centers, labels, _ = kmeans.kmeans(codes, k, seed)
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
    """K separate generators, run side by side: (R, K, Z) -> (R, K, 3, 64, 64).

    A convolution with groups=K is K separate ones, each on its own block of channels.
    Ours: with `shared`, only their first layers differ. Every subspace has eyes and hair, so the
    other layers may as well learn them from the whole batch. `gated` ones share too, and use GLU.
    """

    def __init__(
        self, k: int, noise: int, width: int,
        paper: bool = False, shared: bool = False, gated: bool = False,
    ) -> None:  # fmt: skip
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
        elif gated:  # Ours
            w = width
            self.stem = nn.Sequential(GroupedLinear(noise, 128 * w, k))
            self.body = nn.Sequential(
                nn.GroupNorm(1, 8 * w), GLU(),                                            # 4x4
                Up(4 * w, 6 * w, 1), nn.GroupNorm(1, 6 * w), GLU(),                       # 8x8
                Up(3 * w, 4 * w, 1), nn.GroupNorm(1, 4 * w), GLU(),                       # 16x16
                Up(2 * w, 2 * w, 1), nn.GroupNorm(1, 2 * w), GLU(),                       # 32x32
                Up(w, 3, 1), nn.Tanh(),                                                   # 64x64
            )  # fmt: skip
        else:  # Ours
            self.stem = nn.Sequential(GroupedLinear(noise, 64 * width, k))
            if shared:  # the body is then that of a single generator
                k = 1
                w = width
            self.body = nn.Sequential(
                nn.GroupNorm(k, 4 * w), nn.SiLU(),                                        # 4x4
                Up(4 * w, 4 * w, k), nn.GroupNorm(k, 4 * w), nn.SiLU(),                   # 8x8
                Up(4 * w, 2 * w, k), nn.GroupNorm(k, 2 * w), nn.SiLU(),                   # 16x16
                Up(2 * w, w, k), nn.SiLU(),                                               # 32x32
                Up(w, 3 * k, k), nn.Tanh(),                                               # 64x64
            )  # fmt: skip
        self.channels = 8 * w if paper or gated else 4 * w  # of the body's input

    def forward(self, z: Tensor) -> Tensor:
        x = self.stem(z.flatten(1))
        # Separate bodies take R rows with K blocks of channels. A shared one takes R x K rows.
        x = x.reshape(-1, self.channels, 4, 4)
        x = self.body(x.contiguous(memory_format=torch.channels_last))
        return x.reshape(len(z), -1, 3, 64, 64)


class ModulatedGenerators(nn.Module):
    """Ours: K generators with common layers, (R, K, Z) -> (R, K, 3, 64, 64).

    G_i owns only a shift of z and a bias of the first layer. z also scales the channels of each
    later layer (Chen et al. 2019), so that colour and fine detail need not pass through 4x4.
    """

    def __init__(self, k: int, noise: int, width: int) -> None:
        super().__init__()
        channels = [4 * width, 3 * width, 2 * width, width]  # at 4x4, 8x8, 16x16 and 32x32
        self.shift = nn.Parameter(torch.zeros(k, noise))
        self.bias = nn.Parameter(torch.zeros(k, 2 * channels[0] * 4 * 4))
        self.stem = nn.Linear(noise, 2 * channels[0] * 4 * 4)
        self.gate = nn.Sequential(nn.GroupNorm(1, 2 * channels[0]), GLU())
        self.blocks = nn.ModuleList()
        self.scales = nn.ModuleList()
        for inputs, outputs in pairwise(channels):
            block = nn.Sequential(Up(inputs, 2 * outputs, 1), nn.GroupNorm(1, 2 * outputs), GLU())
            self.blocks.append(block)
            scale = nn.Linear(noise, outputs)
            scale.weight.data *= 0.2  # so that each factor starts near 1
            scale.bias.data.zero_()
            self.scales.append(scale)
        self.to_image = nn.Sequential(Up(width, 3, 1), nn.Tanh())

    def forward(self, z: Tensor) -> Tensor:
        rows = z.flatten(0, 1)  # (R K, Z)
        x = self.stem(z + self.shift) + self.bias
        x = x.view(len(rows), -1, 4, 4)
        x = self.gate(x.contiguous(memory_format=torch.channels_last))
        for block, scale in zip(self.blocks, self.scales, strict=True):
            factors = 1 + scale(rows)  # (R K, channels)
            x = block(x) * factors[:, :, None, None]
        return self.to_image(x).unflatten(0, z.shape[:2])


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


class Up(nn.Module):
    """Ours, since DCGAN's layer draws a checkerboard. Written plainly, it is

        nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, 1, 1, groups=groups, bias=False)

    After doubling, a 3x3 window covers only 2x2 distinct pixels. Adding up the weights that meet
    the same pixel gives a 4x4 transposed convolution with the same output for 4/9 of the work.
    """

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        scale = (27 * inputs / groups) ** -0.5  # the spread of nn.Conv2d's first weights
        self.weight = nn.Parameter(scale * torch.randn(inputs, outputs // groups, 9))
        sums = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])  # along one axis
        self.sums = nn.Buffer(torch.kron(sums, sums), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = (self.weight @ self.sums.T).unflatten(2, (4, 4))
        kernel = kernel.contiguous(memory_format=torch.channels_last)  # like x
        return F.conv_transpose2d(x, kernel, stride=2, padding=1, groups=self.groups)


class GLU(nn.Module):
    """DM-GAN's activation: half of the channels switch the other half on and off.
    It is nn.GLU(dim=1), value x sigmoid(gate), in a form whose gradients stay channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        if x.dtype != torch.bfloat16:
            return F.glu(x).movedim(-1, 1)
        value, gate = x.chunk(2, dim=-1)  # F.glu's sigmoid is slow on short rows of 16-bit numbers
        return (value * gate.contiguous().sigmoid()).movedim(-1, 1)


def paper_discriminator(width: int, batch_norm: bool = True) -> nn.Module:
    """Section 3.3, with the final sigmoid left to the losses: (M, 3, 64, 64) -> (M, 1)."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, width, 2 * width, 4 * width, 8 * width]):  # 32x32 to 4x4
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=not batch_norm)]
        layers += [nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, bias=False), nn.Flatten())


class Encoder(nn.Module):
    """Ours: the fast discriminator, (M, 3, 64, 64) -> (M, outputs)."""

    def __init__(self, width: int, outputs: int, sharp: bool = False) -> None:
        super().__init__()
        self.sharp = sharp
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 4, 2), nn.LeakyReLU(0.1),                                 # 31x31
            nn.Conv2d(width, 2 * width, 3, 2), nn.LeakyReLU(0.1),                         # 15x15
            nn.Conv2d(2 * width, 4 * width, 3, 2), nn.LeakyReLU(0.1),                     # 7x7
            nn.Conv2d(4 * width, 8 * width, 3, 2), nn.LeakyReLU(0.1),                     # 3x3
            nn.Flatten(), nn.Linear(72 * width, 8 * width), nn.LeakyReLU(0.1),
            nn.Linear(8 * width, outputs),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        if self.sharp:  # Fine detail is faint, and a flat D would overlook it. So double it.
            x = x.contiguous()  # pooling three channels is several times slower in channels-last
            x = 2 * x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        return self.layers(x.contiguous(memory_format=torch.channels_last))


def classifier(k: int) -> nn.Sequential:
    """C. The paper leaves its layers open; the subspaces differ in broad areas, which 8x8 shows."""
    return nn.Sequential(
        nn.AvgPool2d(8), nn.Flatten(), nn.Linear(192, 128), nn.SiLU(), nn.Linear(128, k)
    )


def compressor() -> nn.Sequential:
    """Section 3.3's autoencoder, whose layers the paper leaves open. Its first half, [0], maps
    (M, 3, 64, 64) to the 4x4x512 code, flattened."""
    encoder = nn.Sequential(
        nn.Conv2d(3, 64, 8, 8), nn.SiLU(), nn.Conv2d(64, 512, 2, 2), nn.Flatten()
    )
    decoder = nn.Sequential(
        nn.Unflatten(1, (512, 4, 4)), nn.Conv2d(512, 256, 1), nn.PixelShuffle(2), nn.SiLU(),
        nn.Conv2d(64, 192, 1), nn.PixelShuffle(8),
    )  # fmt: skip
    return nn.Sequential(encoder, decoder)


# ---- 3. Baselines and our extensions -------------------------------------------------------------
# The rows of Table 2:
#   MGO-GAN   --guide orthogonal             WGAN-GP   --generators 1 --loss wgan-gp
#   BEGANv3   --generators 1 --loss beganv3  DCGAN     --generators 1 --preset paper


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
        return -(x - self.decoder(code).view_as(x)).flatten(1).abs().mean(dim=1, keepdim=True)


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
    g_loss = jsd_g_loss if config.loss == "jsd" else logistic_g_loss
    return Losses(discriminator_loss, g_loss, guide)


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, rate: float) -> None:
    """Ours: a GAN circles its goal rather than reaching it, so its mean weights beat its last.
    BatchNorm's statistics are averaged too, as the last ones belong to the last weights."""
    means, values = ([*net.parameters(), *net.buffers()] for net in (average, live))
    for mean, value in zip(means, values, strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, rate)


@torch.no_grad()
def pool_weights(layers: nn.Module, k: int) -> None:
    """Ours: give each generator the mean of all K's weights. It is slower than sharing them, but
    can be stopped, so that the generators end as K separate networks."""
    for weight in layers.parameters():
        each = weight.unflatten(0, (k, -1))
        each.copy_(each.mean(dim=0))


def augment(x: Tensor) -> Tensor:
    """Ours: a D that sees few images learns them by heart, so it is shown each one altered anew.
    Fakes are altered alike, so G has no reason to copy the alterations (Zhao et al. 2020)."""

    def between(low: float, high: float) -> Tensor:  # a number for each image, (M, 1, 1, 1)
        return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)

    grey = x.mean(dim=1, keepdim=True)
    x = grey.lerp(x, between(0.5, 1.5))  # saturation
    x = x * between(0.7, 1.3) + between(-0.3, 0.3)  # contrast and brightness

    places = torch.arange(64, device=x.device) - 31.5  # of the pixels, from the centre
    zoom = between(0.9, 1.1)
    mirror = torch.where(between(0, 1) < 1 / 3, -1, 1)  # at 1/2, D could not tell left from right

    def moved(scale: Tensor) -> Tensor:  # (M, 1, 64, 64), with a 1 where pixel i reads pixel j
        sources = scale * places[:, None] + between(-8, 8)
        return ((sources - places).abs() < 0.5).to(x.dtype)

    return moved(zoom) @ x @ moved(mirror * zoom).mT


class InBfloat16(nn.Module):
    """Ours: run a network's layers in 16 bits. Its weights and its output stay float32."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.net(x).float()


# ---- 4. Settings ---------------------------------------------------------------------------------


def flag(default: Any, meaning: str, within: tuple = (), words: tuple = (), kind: Any = str) -> Any:
    """A field that is also a flag. It takes a number `within` a range, or one of `words`."""
    about = {"meaning": meaning, "within": within, "words": words, "kind": kind}
    return field(default=default, metadata=about)


LOSSES = ("logistic", "jsd", "wgan-gp", "began", "beganv3")
SHARING = ("gated", "modulated", "shared")  # the networks whose generators have one body


@dataclass(frozen=True)
class Config:
    """The settings that a run stores. The defaults are --preset fast."""

    preset: str = flag("fast", "defaults for the other flags", words=("fast", "paper"))
    seed: int = flag(0, "of the run; with --sample or --evaluate, of the draw", (0, 2**32))
    generators: int | str = flag(5, "K; auto picks it from the data", (1, 100), ("auto",))
    beta: float = flag(0.3, "weight of the guide in Eq. 10*", (0.0, 1e3))
    noise: int = flag(64, "size of z*", (1, 1024))
    width: int = flag(32, "base number of channels", (1, 256))
    batch_size: int = flag(15, "reals per step and rank; the Gs share as many fakes", (1, 1024))
    steps: int | None = flag(25_000, "generator updates", (1, 10**8))
    epochs: int | None = flag(None, "or this many passes over the data", (1, 10**4))
    autoencoder_steps: int = flag(150, "pre-training of the autoencoder*", (1, 10**6))
    guide_steps: int = flag(1500, "pre-training of the classifier*", (1, 10**6))
    lr: float = flag(2.5e-3, "the generators' learning rate*", (0.0, 1e3))
    lr_d: float = flag(1.5e-3, "the discriminator's learning rate*", (0.0, 1e3))
    adam_beta1: float = flag(0.0, "Adam's momentum", (0.0, 0.9999))
    adam_beta2: float = flag(0.99, "Adam's memory of gradient sizes", (0.0, 0.9999))
    # The baselines
    loss: str = flag("logistic", "the adversarial loss*", words=LOSSES)
    guide: str = flag("classifier", "MSSGAN's or MGO-GAN's", words=("classifier", "orthogonal"))
    d_steps: int = flag(1, "updates of D per step", (1, 100))
    began_gamma: float = flag(1.0, "BEGAN's target for fakes' error over reals'", (0.0, 2.0))
    began_rate: float = flag(0.1, "how fast BEGAN steers to it", (0.0, 1.0))
    # Ours: see docs/celeba.md
    networks: str = flag("gated", "layers of G and D", words=(*SHARING, "fast", "paper"))
    precision: str = flag("auto", "auto is bfloat16 on a CPU with it", words=("auto", "float32"))
    mixture: str = flag("shares", "weigh generators by subspace size?", words=("shares", "uniform"))
    fakes: str = flag("reused", "G learns on D's batch, or a new one", words=("reused", "fresh"))
    temperature: float = flag(5.0, "divides the classifier's logits", (0.01, 100.0))
    tied: float = flag(0.9, "use separate Gs, averaged for this share of the run", (0.0, 1.0))
    augment_below: int = flag(2000, "augment D's input if the images are fewer", (0, 10**6))
    weight_decay: float = flag(0.03, "as in AdamW", (0.0, 10.0))
    slack: float = flag(0.15, "share of its samples that may stray before C fines a G", (0.0, 1.0))
    cooldown: float = flag(0.5, "last share of the run, over which the rates fall", (0.0, 1.0))
    penalty: float = flag(1.0, "weight of D's gradient penalty", (0.0, 1e3))
    penalty_every: int = flag(8, "steps between penalties", (1, 100))
    average: float = flag(0.06, "sample from G averaged over this share of the run", (0.0, 1.0))


PAPER = Config(  # section 3.3. It names no loss, and under Eq. 3 D wins at once: so -log D
    preset="paper", beta=0.01, noise=100, width=64, batch_size=128, steps=None, epochs=35,
    autoencoder_steps=5000, guide_steps=5000, lr=2e-4, lr_d=2e-4, adam_beta1=0.5, adam_beta2=0.999,
    began_gamma=0.5, began_rate=0.001,
    networks="paper", mixture="uniform", fakes="fresh", temperature=1.0, slack=0.0, tied=0.0,
    augment_below=0, weight_decay=0.0, cooldown=0.0, penalty=0.0, penalty_every=1, average=0.0,
)  # fmt: skip
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, loss or guide): other defaults
    ("paper", "wgan-gp"): {"penalty": 10.0, "d_steps": 5},
    ("paper", "began"): {"beta": 1e-4, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "beganv3"): {"generators": 1, "lr": 1e-4, "lr_d": 1e-4},
    ("paper", "orthogonal"): {"beta": 1.0},
    ("fast", "wgan-gp"): {"penalty": 2.0, "penalty_every": 1},
    ("fast", "began"): {"beta": 0.02},
    ("fast", "orthogonal"): {"mixture": "uniform"},
}
HELP_NOTES = "A * marks what the paper leaves open. A baseline changes these defaults:"
HELP_NOTES += "".join(f"\n  {', '.join(case)}: {values}" for case, values in ADJUSTED.items())
DATA_HELP = (
    "a folder of images; without it, data/celeba. For CelebA, unzip img_align_celeba.zip from "
    "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html there"
)


def configure(**given: Any) -> Config:
    """The preset, then what its loss changes, then what its guide changes, then what is given."""
    config = PAPER if given.get("preset") == "paper" else Config()
    if "tied" in given and given.get("networks") in SHARING:
        fail("--tied pools separate generators; leave it out, or use --networks fast")
    if "tied" in given and config.networks in SHARING:
        config = replace(config, networks="fast")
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
    sample: int | None = flag(None, "draw this many from the run in --out", (1, 100_000))
    network: str = flag("torchvision", "the Inception of FID", words=tuple(metrics.NETWORKS))
    fid_samples: int = flag(1000, "images a side", (0, 100_000))
    attributes: bool = flag(False, "add section 4.3's attribute study")


# ---- 5. Data -------------------------------------------------------------------------------------

DEFAULT_DATA = "data/celeba"
MAX_IMAGES = 500_000  # 6 GB


@dataclass
class Source:
    """What a run records of its data."""

    name: str
    path: str
    samples: int
    checksum: int


class Data(NamedTuple):
    x: Tensor  # (N, 3, 64, 64) uint8
    names: list[str]  # to look up attributes, which training never sees
    source: Source


def pixels(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1], the range of the generators' tanh."""
    return images.div(127.5).sub_(1)


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().byte()


def read_square(file: Path) -> np.ndarray:
    """The largest central square, at 64x64: (3, 64, 64) uint8."""
    return np.asarray(metrics.read_fitted(file)).transpose(2, 0, 1)


def load_data(
    path: Path | str | None = None, device: str = "cpu", stored: Source | None = None
) -> Data:
    path = Path(path or DEFAULT_DATA).resolve()
    files = metrics.find_files(path)
    if stored and stored.samples != len(files):  # an older run may have trained on thumbnails
        files = metrics.find_files(path, clutter=True)
    if not 20 <= len(files) <= MAX_IMAGES:
        raise ValueError(f"need 20 to {MAX_IMAGES:,} images, found {len(files):,}")
    print(f"Reading {len(files):,} images", flush=True)
    x = np.empty((len(files), 3, 64, 64), np.uint8)
    images = metrics.in_parallel(read_square, files)
    for i, image in enumerate(metrics.counted(images, len(x), "Reading")):
        x[i] = image
    source = Source(path.name, str(path), len(x), zlib.crc32(x.data))
    return Data(torch.from_numpy(x).to(device), [file.stem.lower() for file in files], source)


def read_attributes(data: Data) -> tuple[list[str], Tensor, Tensor]:
    """The attributes' names, the rows of data.x that have them, and their values, 0 or 1."""
    folder = Path(data.source.path)
    places = [*metrics.find_files(folder, {".txt", ".csv"}), *folder.parent.iterdir()]
    for above in folder.parents[:2]:  # CelebA has Anno beside Img/img_align_celeba
        places += above.glob("[Aa]nno/*")
    files = [f for f in places if re.fullmatch(r"list_attr_celeba\.(txt|csv)", f.name.lower())]
    if not files:
        raise ValueError(f"no list_attr_celeba.txt or .csv is in or beside {folder}")
    lines = files[0].read_text(encoding="utf-8-sig").splitlines()
    # A cell of the .csv ends at a comma or semicolon, and may be quoted or hold spaces.
    cell = r'[^\s,;"]+(?: [^\s,;"]+)*' if files[0].suffix.lower() == ".csv" else r"\S+"
    table = (row for line in lines if len(row := re.findall(cell, line)) > 1)
    header = next(table, [])
    if len(header) == 41:  # the .csv also names its column of file names
        del header[0]
    index = {name: i for i, name in enumerate(data.names)}
    if len(index) < len(data.names):
        raise ValueError("two images have the same name, so their attributes are ambiguous")
    found = {}
    for name, *values in table:
        if len(header) != 40 or len(values) != 40 or not {"1", "0", "-1"}.issuperset(values):
            raise ValueError(f"{files[0]}, row {name}: need 40 names, and 1 or -1 under each")
        if (stem := name.rsplit(".", 1)[0].lower()) in index:
            found[index[stem]] = [value == "1" for value in values]
    if len(found) < 20:
        raise ValueError(f"{files[0]} lists only {len(found)} of the images; 20 are needed")
    rows = sorted(found)
    return header, torch.tensor(rows), torch.tensor([found[i] for i in rows]).float()


# ---- 6. Training ---------------------------------------------------------------------------------

NAME, FORMAT = "mssgan_celeba", 1  # stamped on checkpoints
# Settings that an older checkpoint lacks
ADDED: dict[str, Any] = {"slack": 0.0, "augment_below": 0, "precision": "float32"}
LOGGED = ("discriminator", "generator", "guide")  # what train_step returns
CLUSTERED = 20_000  # images; their codes take 650 MB, and more would not move a centre
RANKS = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1  # torchrun
RANK = int(os.environ.get("RANK", 0)) if RANKS > 1 else 0


class MSSGAN(nn.Module):
    """Figure 1: the networks that the settings ask for."""

    def __init__(self, config: Config, k: int, samples: int = MAX_IMAGES) -> None:
        super().__init__()
        self.k, self.noise = k, config.noise
        width, paper = config.width, config.networks == "paper"
        shared, gated = config.networks in SHARING, config.networks == "gated"
        modulated = config.networks == "modulated"
        self.generators: Any = (
            ModulatedGenerators(k, config.noise, width)
            if modulated
            else Generators(k, config.noise, width, paper, shared, gated)
        )
        self.average = copy.deepcopy(self.generators).requires_grad_(False).eval()
        self.discriminator: nn.Module = Encoder(width, 1, sharp=modulated)
        if config.loss in ("began", "beganv3"):
            self.discriminator = Autoencoder(width, config.loss == "beganv3")
        elif paper:  # a gradient penalty is per sample, and BatchNorm would mix the samples
            self.discriminator = paper_discriminator(width, config.penalty == 0)
        if samples < config.augment_below:
            self.discriminator.register_forward_pre_hook(lambda _, inputs: augment(*inputs))
        self.encoder: Any = compressor()[0].requires_grad_(False)
        self.guide: Any = classifier(k)
        if config.guide == "orthogonal":  # MGO-GAN's encoder is not public: ours is this one
            self.guide = self.encoder
        self.centers = nn.Buffer(torch.zeros(k, 4 * 4 * 512))  # of the subspaces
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


def train_autoencoder(config: Config, data: Data, out: Path, saved: dict[str, Any]) -> nn.Module:
    """The compressor's encoder. It may take minutes, so it has checkpoints too: `saved` is one,
    or holds only the labels."""
    x = data.x[metrics.shuffled(len(data.x))[:CLUSTERED]]
    torch.manual_seed(config.seed)
    net, steps, done = compressor().to(x.device), config.autoencoder_steps, 0
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    if "autoencoder" in saved:
        net.load_state_dict(saved["autoencoder"])
        done = saved.get("done", steps)
    if "optimizer" in saved:
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["rng"])

    def save() -> float:
        state = {"script": NAME, "format": FORMAT, "labels": saved.get("labels"), "done": done}
        state |= {"settings": asdict(config), "data": asdict(data.source)}
        state |= {"autoencoder": net.state_dict(), "optimizer": optimizer.state_dict()}
        if RANK == 0:
            with metrics.whole_file(out / "checkpoint.pt") as file:
                torch.save(state | {"rng": torch.get_rng_state()}, file)
        return time.monotonic() + 30

    print("Training the autoencoder", flush=True)
    with deferred_signals(save) as signals:
        next_save = save()
        for step in metrics.counted(range(done, steps), steps, "Step", done):
            optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
            images = pixels(x[torch.randint(len(x), (128,), device=x.device)])
            descend(optimizer, F.mse_loss(net(images), images))
            done = step + 1
            stopping = bool(signals)
            if stopping or done == steps or time.monotonic() > next_save:
                next_save = save()
            if stopping:
                raise KeyboardInterrupt
    return net[0].requires_grad_(False)


def new_run(
    config: Config, data: Data, out: Path | str, labels: Tensor | None = None,
    saved: dict[str, Any] | None = None,
) -> Run:  # fmt: skip
    """Build the model and do the offline step. `labels`, (N,), may give your own subspaces.

    `saved` is this folder's checkpoint, if the run was stopped before it had a model.
    """
    if (12 if config.generators == "auto" else int(config.generators)) * config.width**2 > 2**17:
        fail("the networks would need too much memory; keep --generators x --width^2 under 2^17")
    start, rows = time.monotonic(), metrics.shuffled(len(data.x))[:CLUSTERED]
    own_labels = None if labels is None else kmeans.check_labels(labels, data.x)
    labels = None if own_labels is None else own_labels[rows]
    if labels is not None and config.guide == "orthogonal":
        fail("MGO-GAN has no subspaces; leave out your labels, or use the classifier")
    if saved is None and RANK == 0:
        unused_folder(out)
    encoder = train_autoencoder(config, data, Path(out), saved or {"labels": own_labels})
    codes = encode(encoder, data.x[rows])
    k, silhouettes = count_generators(config, codes, labels, most=12)
    if RANKS > 1:  # rounding may have made another rank choose another K
        dist.broadcast(chosen := torch.tensor(k), src=0)
        k = int(chosen)

    torch.manual_seed(config.seed)
    model = MSSGAN(config, k, len(data.x)).to(codes.device)
    model.encoder.load_state_dict(encoder.state_dict())
    optimizers, steps = make_optimizers(model, config), count_steps(config, len(data.x))
    run = Run(config, data.source, model, optimizers, Path(out), steps)
    run.silhouettes, run.labels = silhouettes, own_labels
    if config.guide == "orthogonal":
        centers, labels, _ = kmeans.kmeans(codes, k, config.seed)  # for the report
    else:
        pool, C = model.guide[0], model.guide[1:]  # pooling has no weights, so it is done once
        x = torch.cat([pool(pixels(data.x[part])) for part in rows.split(128)])
        if labels is None:
            centers, labels, accuracy = offline_step(
                C, x, codes, k, config.guide_steps, config.seed
            )
        else:
            centers = kmeans.means(codes, labels)
            accuracy = fit_classifier(C, x, labels, config.guide_steps)
        run.classifier_accuracy = accuracy
    keep_subspaces(run, centers, labels)
    run.seconds["offline"] = time.monotonic() - start
    return run


def encode(encoder: nn.Module, x: Tensor) -> Tensor:
    """The codes of uint8 images, a few at a time: (N, 3, 64, 64) -> (N, 8192)."""
    codes = torch.empty(len(x), 4 * 4 * 512, device=x.device)
    for part, images in zip(codes.split(128), x.split(128), strict=True):
        part.copy_(encoder(pixels(images)))
    return codes


def model_for(saved: dict[str, Any]) -> MSSGAN:
    """An untrained model of a checkpoint's sizes."""
    if "autoencoder" in saved:
        raise ValueError("it has only its autoencoder so far")
    return MSSGAN(saved["settings"], len(saved["model"]["centers"]), saved["data"].samples)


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
    return config.steps or math.ceil((config.epochs or 1) * samples / (config.batch_size * RANKS))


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
    G: nn.Module = model.generators
    D = model.discriminator
    if config.precision == "auto" and metrics.has_bfloat16(x.device):
        G = InBfloat16(G)
        D = D if isinstance(D, Autoencoder) else InBfloat16(D)  # BEGAN's output is a loss
    g_optimizer, d_optimizer = run.optimizers
    rows = max(2, math.ceil(config.batch_size / model.k))

    def C(images: Tensor) -> Tensor:
        """Ours: softened, it pushes samples less far from the subspaces' borders."""
        return model.guide(images) / config.temperature

    def draw() -> tuple[Tensor, Tensor]:
        z = torch.randn(rows, model.k, config.noise, device=x.device)
        return pixels(x[torch.randint(len(x), (rows * model.k,), device=x.device)]), z

    def paper_step(penalty: float) -> Tensor:
        real, z = draw()
        return train_step(
            G, D, C, g_optimizer, d_optimizer, real, z, model.mixture, config.beta,
            penalty, config.slack, config.fakes == "reused", config.loss == "logistic",
        )  # fmt: skip

    step: Callable[[float], Tensor] = paper_step
    if config.loss not in ("jsd", "logistic") or config.guide != "classifier" or config.d_steps > 1:
        losses = choose_losses(config, model.balance)
        step = partial(baseline_step, G, D, C, run.optimizers, losses, draw, model.mixture, config)
    # Ours: the penalty is slow, so it is applied rarely, and that much more strongly.
    plain: Callable[[], Tensor] = partial(step, 0)
    penalised: Callable[[], Tensor] = partial(step, config.penalty * config.penalty_every)
    if x.is_cuda and RANKS == 1 and not eager:
        plain, penalised = Graphed(plain, run.optimizers), Graphed(penalised, run.optimizers)

    def take_step() -> Tensor:
        torch.manual_seed(hash((config.seed, RANK, run.step + 1)))  # other batches on each rank
        set_rates(run)
        losses = penalised() if run.step % config.penalty_every == 0 else plain()
        if RANKS > 1:
            dist.broadcast(model.balance, src=0)
        if config.networks not in SHARING and run.step < config.tied * run.steps:
            pool_weights(model.generators.body, model.k)
        update_average(model.average, model.generators, rate=1 / (1 + config.average * run.step))
        return record(run, losses)

    return take_step


def train(run: Run, data: Data, save_every: int | None = None, eager: bool = False) -> None:
    print(f"Training in {run.out}", flush=True)
    take_steps(run, stepper(run, data, eager), save_every)


def take_steps(run: Run, take_step: Callable[[], Tensor], save_every: int | None) -> None:
    """Take the run's remaining steps, with previews and checkpoints."""
    previews = {round(run.steps * (i / 30) ** 2 + 5, -1) for i in range(30)}  # dense at first
    # Once glibc has freed a block this large, it keeps smaller ones between steps for reuse.
    torch.empty(30_000_000, dtype=torch.uint8)
    start = time.monotonic() - run.seconds.get("training", 0)
    with deferred_signals(partial(save_run, run)) as signals, shared_gradients(run.model):
        next_save = save_run(run) if RANK == 0 else math.inf
        remaining = range(run.step + 1, run.steps + 1)
        for step in metrics.counted(remaining, run.steps, "Step", run.step):
            take_step()
            if RANK == 0 and (step in previews or step == run.steps):
                with suppress(PermissionError):  # on Windows, a file that is open elsewhere
                    preview(run)
            run.seconds["training"] = time.monotonic() - start
            due = step % save_every == 0 if save_every else time.monotonic() > next_save
            stopping = torch.tensor(len(signals))
            if RANKS > 1:  # if one rank is told to stop, all do, at the same step
                dist.all_reduce(stopping)
            if RANK == 0 and (due or stopping or step == run.steps):
                next_save = save_run(run)
            if stopping:
                raise KeyboardInterrupt


@contextmanager
def shared_gradients(model: nn.Module) -> Iterator[None]:
    """Under torchrun, start from rank 0's weights, and average each gradient over the ranks."""

    def average(weight: Any) -> None:
        dist.all_reduce(weight.grad.div_(RANKS))

    with ExitStack() as hooks:
        if RANKS > 1:
            for values in model.state_dict().values():
                dist.broadcast(values, src=0)
            for weight in model.parameters():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(average))
        yield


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
    """One sample from each generator named in `owners`: (N,) -> (N, 3, 64, 64) uint8."""
    parts = (run_generators(model.average, model, part, rng) for part in owners.split(50))
    images = metrics.counted(map(to_bytes, parts), math.ceil(len(owners) / 50), "Drawing")
    return torch.cat([*images])


def as_points(model: MSSGAN, x: Tensor) -> Tensor:
    """Samples as K-means sees them."""
    return encode(model.encoder, x)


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


def distances_to(x: Tensor, rows: Tensor, images: Tensor) -> Tensor:
    """The root mean square difference, in pixels of 0..1, from each image to each row of x."""
    points = images.flatten(1) / 255
    columns = [torch.cdist(points, x[part].flatten(1) / 255) for part in rows.split(512)]
    return torch.cat(columns, dim=1).cpu() / math.sqrt(points.shape[1])


def nearest_distances(model: MSSGAN, x: Tensor, rows: Tensor, seed: int) -> dict[str, list[float]]:
    """How far samples, and real images, lie from the nearest training image. Copies lie nearer."""
    fake = distances_to(x, rows, sample(model, 200, seed)[0])
    real = distances_to(x, rows, x[rows[:200]])
    real.diagonal().fill_(math.inf)  # so each is held out from its own search
    return {"model": fake.amin(dim=1).tolist(), "real": real.amin(dim=1).tolist()}


def inception_scores(model: MSSGAN, data: Data, options: Options, seed: int) -> dict[str, Any]:
    """Samples against real images, beside other real images against the same."""
    count = min(options.fid_samples, len(data.x) // 2)
    if count < 10:
        return {"method": "FID is missing: use --evaluate with --fid-samples 10 or more"}
    try:
        net = metrics.Inception(options.network, str(data.x.device))
    except ValueError as error:
        return {"method": f"FID is missing: {error}, then use --evaluate"}
    rows = metrics.counted(metrics.shuffled(len(data.x))[: 2 * count], 2 * count, "Inception, real")
    key = f"{NAME} {data.source.checksum} {len(data.x)} {count}"
    real, other = net.remembered((data.x[row] for row in rows), key).chunk(2)
    fake = net.features(metrics.counted(sample(model, count, seed)[0], count, "Inception"))
    return {
        "method": f"{count:,} samples against {count:,} real images, in Inception-v3 "
        f"({options.network}). Real: {count:,} others against the same.",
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

    chosen = metrics.shuffled(len(rows))[:5000]
    x, y = features(data.x[rows[chosen]]), values[chosen].to(data.x.device)
    seen = len(x) * 4 // 5
    mean = x[:seen].mean(dim=0)
    x = x - mean
    torch.manual_seed(0)
    layer = nn.Linear(2048, 40).to(x.device)
    layer.bias.data = y[:seen].mean(dim=0).logit(eps=0.01)  # it starts from the majority guess

    def loss(rows: Tensor) -> Tensor:  # dropout and decay, as faces are few for 2048 features
        error = F.binary_cross_entropy_with_logits(layer(F.dropout(x[rows], 0.7) / 10), y[rows])
        return error + layer.weight.square().sum() / (40 * seen)

    fit(layer, loss, seen, steps=1000)
    each = min(1000, len(x))
    fakes = generate(model, torch.arange(model.k).repeat(each), torch.Generator().manual_seed(seed))
    made = layer((features(fakes) - mean) / 10).sigmoid().view(each, model.k, 40).mean(dim=0)
    return {
        "accuracy": float(((layer(x[seen:] / 10) > 0) == y[seen:]).float().mean()),
        "majority": float((y[:seen].mean(dim=0).round() == y[seen:]).float().mean()),
        "shares": dict(zip(names, (made / made.sum(dim=0)).T.tolist(), strict=True)),
    }


def evaluate(run: Run, data: Data, options: Options, seed: int = 0) -> dict[str, Any]:
    rows = metrics.shuffled(len(data.x))[:CLUSTERED]
    guided = run.settings.guide == "classifier" and run.settings.beta > 0
    scores: dict[str, Any] = {"generators": check_generators(run, data.x, rows, guided, seed)}
    scores |= inception_scores(run.model, data, options, seed)
    nearest = scores["nearest"] = nearest_distances(run.model, data.x, rows, seed)
    scores["method"] += (
        f"\nMedian pixel distance to the nearest of {len(rows):,} training images: "
        f"{np.median(nearest['model']):.3f} from {len(nearest['model'])} samples, "
        f"{np.median(nearest['real']):.3f} from {len(nearest['real'])} real images, each held out"
    )
    if options.attributes:
        try:
            study = scores["attributes"] = study_attributes(run.model, data, seed)
            line = "{accuracy:.1%} right on held-out faces; the majority guess, {majority:.1%}"
            scores["method"] += "\nAttributes: " + line.format(**study)
        except ValueError as error:
            scores["method"] += f"\nAttributes are missing: {error}, then use --evaluate"
    return scores


# ---- 8. Plots ------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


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
    """Figure 6: a row per generator, always from the same noise."""
    k = run.model.k
    owners = torch.arange(k).repeat_interleave(10 * max(5 // k, 1))
    images = generate(run.model, owners, torch.Generator().manual_seed(0))
    with figure(run, name, (9, 0.4 + 0.086 * len(images))) as ax:
        show_rows(ax, images, k, "generator")


def plot_results(run: Run, data: Data, scores: dict[str, Any]) -> None:
    preview(run, "figure6_samples.png")
    model, rows = run.model, metrics.shuffled(len(data.x))[:3000]
    x, subspaces = data.x[rows], subspaces_of(run, data.x, rows)
    size = (9, 0.7 + 0.86 * model.k)
    sheet = x.new_zeros(model.k, 10, 3, 64, 64)
    for i in subspaces.unique().tolist():
        members = x[subspaces == i]
        sheet[i, 0] = members.float().mean(dim=0)
        sheet[i, 1 : 1 + len(members)] = members[:9]
    with figure(run, "figure2_subspaces.png", size) as ax:
        show_rows(ax, sheet.flatten(0, 1), model.k, "subspace")
        ax.set_title("Each subspace's mean image, then real members")

    a, b = torch.randn(2, model.k, model.noise, generator=torch.Generator().manual_seed(0))
    angles = torch.linspace(0, math.pi / 2, 10).view(10, 1, 1)  # an arc keeps z's usual length
    path = model.average((a * angles.cos() + b * angles.sin()).to(x.device))  # (10, K, ...)
    with figure(run, "interpolations.png", size) as ax:
        show_rows(ax, to_bytes(path).transpose(0, 1).flatten(0, 1), model.k, "generator")
        ax.set_title("From one z to another")

    plot_nearest(run, data.x, scores["nearest"]["model"], scores["seed"])
    if "attributes" in scores:
        shares = scores["attributes"]["shares"]
        with figure(run, "attributes.png", (11, 2.4 + 0.3 * model.k)) as ax:
            cells = ax.imshow(100 * np.array([*shares.values()]).T, cmap="cividis", aspect="auto")
            ax.set_xticks(range(40), shares, rotation=90, parse_math=False)
            ax.set(yticks=range(model.k), ylabel="generator", title="Who makes each attribute")
            ax.figure.colorbar(cells, label="share (%)")


def plot_nearest(run: Run, x: Tensor, distances: list[float], seed: int) -> None:
    rows = metrics.shuffled(len(x))[:CLUSTERED]
    closest = torch.tensor(distances).argsort()[:10]
    fake = sample(run.model, len(distances), seed)[0][closest]
    real = x[rows[distances_to(x, rows, fake).argmin(dim=1)]]
    with figure(run, "nearest.png", (9, 2.4)) as ax:
        show_rows(ax, torch.cat([fake, real]), 2, "")
        ax.set(yticklabels=["sample", "training image"], title="The samples most like a copy")


def report_generators(generators: list[dict]) -> None:
    for i, row in enumerate(generators):
        warning = f". WARNING: it {row['fault']}" if row["fault"] else ""
        inside = f"{row['inside']:.1%} inside its subspace"
        print(f"Generator {i}: {row['share']:.1%} of the samples, {inside}{warning}")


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
        if RANKS > 1:
            fail("--sample and --evaluate use one process; run them without torchrun")
        run = reopen(options, given)
        seed = given.get("seed", run.settings.seed)
        if options.sample:
            return save_samples(run, options.sample, seed)
        return finish(run, open_faces(options, run.data), options, seed)
    with ranks(options, None if options.resume else options.data or DEFAULT_DATA):
        run, data = open_run(options, given)
        train(run, data, options.checkpoint_every, options.eager)
        if RANK == 0:
            finish(run, data, options, run.settings.seed)


def finish(run: Run, data: Data, options: Options, seed: int) -> None:
    scores = score(run, partial(evaluate, run, data, options), seed)
    report_generators(scores["generators"])
    save_scores(run, scores)
    plot_choice_of_k(run)
    plot_results(run, data, scores)
    print(f"Checkpoint, scores and figures are in {run.out}")


def open_run(options: Options, given: dict[str, Any]) -> tuple[Run, Data]:
    """A saved run, a run that has only its autoencoder so far, or a new one."""
    saved = read_checkpoint(options.out) if options.resume else {}
    if "autoencoder" in saved:
        config = agree(saved["settings"], given, True, saved["data"].samples)
        data = open_faces(options, saved["data"])
        return new_run(config, data, options.out, saved.get("labels"), saved), data
    if options.resume:
        run = reopen(options, given)
        return run, open_faces(options, run.data)
    data = open_faces(options, None)
    return new_run(configure(**given), data, options.out), data


def open_faces(options: Options, stored: Source | None) -> Data:
    data = open_data(options, stored)
    if options.attributes:  # refuse a bad file now, rather than after training
        with explained("cannot use --attributes", "Get CelebA's file, or leave the flag out"):
            read_attributes(data)
    return data


def save_samples(run: Run, count: int, seed: int) -> None:
    samples, owners = sample(run.model, count, seed)
    with metrics.whole_file(run.out / "samples.npz") as file:
        np.savez(file, samples=samples.cpu(), generator=owners.cpu())
    with figure(run, "samples.png", (5, 5)) as ax:
        show_rows(ax, samples[:100], 1, "")
        ax.set(yticks=[], title="Samples from the mixture")
    print(f"Wrote samples.npz and samples.png in {run.out}")


@contextmanager
def ranks(options: Options, data: str | None) -> Iterator[None]:
    """Hold the run's folder and, under torchrun, join the other processes. Only rank 0 prints."""
    if data and options.out.resolve().is_relative_to(Path(data).resolve()):
        fail(f"{data} is only read; choose an --out outside it")
    with ExitStack() as stack:
        if RANK == 0:
            stack.enter_context(metrics.one_writer(options.out))
        else:
            stack.enter_context(redirect_stdout(io.StringIO()))
        if RANKS > 1:
            on_cuda = options.device.startswith("cuda")
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")
            stack.callback(dist.destroy_process_group)
        yield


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
