"""Text to image with DM-GAN and a mode-seeking loss.

Paper: "Improving Training of Text-to-image Model Using Mode-seeking Function". A generator given a
caption tends to ignore its noise and draw one picture per caption. So draw each caption twice, and
penalise the generator when the two pictures are alike (Eq. 5). The paper leaves the networks to
DM-GAN (Zhu et al. 2019) and AttnGAN (Xu et al. 2018); we follow what their released code computes.

    python dmgan_ms.py                                       coloured shapes, minutes on a CPU
    python dmgan_ms.py --data birds                          CUB, COCO or your own captions
    python dmgan_ms.py --data birds --preset paper           section 3.2 as printed
    python dmgan_ms.py --sample 16 --prompt "a small red bird" --out runs/NAME
    torchrun --nproc-per-node 4 dmgan_ms.py --data birds     several GPUs

Parts 1 and 2 are the paper, and need only torch. "Ours" marks a departure from it.
Shapes: B captions, T words, Z noise, E text features, N image features, P pixels or regions.
"""

import argparse
import copy
import csv
import filecmp
import hashlib
import io
import json
import math
import os
import pickle
import re
import shlex
import signal
import sys
import textwrap
import threading
import time
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, lru_cache, partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import Optimizer
from torchvision.transforms.functional import pil_to_tensor
from torchvision.utils import make_grid

import kmeans
import metrics

# ---- 1. The method -------------------------------------------------------------------------------


def mode_seeking_loss(image_1: Tensor, image_2: Tensor, z_1: Tensor, z_2: Tensor) -> Tensor:
    """Eq. 5: how far the image moves with the noise. Row b of both images has the same condition.

    Ours: Eq. 1 adds the ratio itself, which would reward collapse. Like Mao et al. (2019), we add
    its reciprocal, with mean absolute differences over the whole batch.
    """
    ratio = F.l1_loss(image_1, image_2) / F.l1_loss(z_1, z_2)
    return 1 / (ratio + 1e-5)


def train_step(
    G: nn.Module, discriminators: Any, image_encoder: nn.Module,
    g_optimizer: Optimizer, d_optimizer: Optimizer,
    real: Tensor, text: "Text", labels: Tensor, z_1: Tensor, z_2: Tensor,
    lambda_kl: float, lambda_damsm: float, lambda_ms: float,
) -> Tensor:  # fmt: skip
    """Update the three discriminators by Eq. 3, then G by Eq. 1. Returns D's loss and G's terms.

    `real`, (B, 3, H, H), has the encoded captions `text` and the classes `labels`. Each z: (B, Z).
    """
    # Draw each caption twice. A pair shares its condition c: else G could meet Eq. 5 without z.
    twice = Text(*(torch.cat([part, part]) for part in text))
    epsilon = torch.randn_like(z_1)
    fakes, _, mean, log_variance = G(twice, torch.cat([z_1, z_2]), torch.cat([epsilon, epsilon]))
    stages = list(zip(discriminators, fakes, strict=True))  # each fake is (2B, 3, h, h)

    d_losses = [discriminator_loss(D, real, fake.detach(), text.sentence) for D, fake in stages]
    d_loss = torch.stack(d_losses).sum()
    descend(d_optimizer, d_loss)

    g_loss = torch.stack([generator_loss(*D(fake, twice.sentence)) for D, fake in stages]).sum()
    regions, codes = image_encoder(fakes[-1])
    halves = zip(regions.chunk(2), codes.chunk(2), strict=True)  # apart: a twin is no mismatch
    damsm = torch.stack([damsm_loss(*half, text, labels) for half in halves]).mean()
    kl = kl_loss(mean, log_variance)
    image_1, image_2 = fakes[-1].chunk(2)
    seeking = mode_seeking_loss(image_1, image_2, z_1, z_2)
    loss = g_loss + lambda_kl * kl + lambda_damsm * damsm + lambda_ms * seeking  # Eq. 1
    descend(g_optimizer, loss)
    return torch.stack([d_loss, g_loss, kl, damsm, seeking]).detach()


# Discriminators give logits, so softplus(-t) is -log D and softplus(t) is -log(1 - D). The terms
# have the release's weights, with which the paper's lambdas were chosen.


def generator_loss(alone: Tensor, paired: Tensor) -> Tensor:
    """Eq. 2, without its factor of 1/2: -log D(x) - log D(x, s)."""
    return F.softplus(-alone).mean() + F.softplus(-paired).mean()


def discriminator_loss(D: Any, real: Tensor, fake: Tensor, sentences: Tensor) -> Tensor:
    """Eq. 3, on B reals, their B sentences, and two fakes of each, (2B, 3, h, h).

    The paper omits the release's last term: each real image with the next one's sentence.
    """
    b = len(real)
    real = F.interpolate(real, fake.shape[2:], mode="bilinear", antialias=True)
    features = D.features(torch.cat([real, fake]))
    images = torch.cat([features, features[: b - 1]])
    texts = torch.cat([sentences, sentences, sentences, sentences[1:]])
    real_alone, fake_alone = D.is_real(features).split([b, 2 * b])
    real_paired, fake_paired, mismatched = D.matches(images, texts).split([b, 2 * b, b - 1])
    accept = [F.softplus(-logits).mean() for logits in (real_alone, real_paired)]
    reject = [F.softplus(logits).mean() for logits in (fake_alone, fake_paired, mismatched)]
    return torch.stack(accept).mean() + torch.stack(reject).mean()


def kl_loss(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Eq. 4, as a mean over the dimensions rather than their sum."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()


def damsm_loss(regions: Tensor, codes: Tensor, text: "Text", labels: Tensor) -> Tensor:
    """L_DAMSM of Eq. 1 (Xu et al. 2018): match words to regions, and sentences to images."""
    cosines = F.normalize(codes) @ F.normalize(text.sentence).T
    by_word = word_scores(regions, text.words, text.mask)
    return matching_loss(by_word, labels) + matching_loss(cosines, labels)


def word_scores(regions: Tensor, words: Tensor, mask: Tensor) -> Tensor:
    """DAMSM: how well caption j's words are found among image i's regions, (B, B)."""
    dots = torch.einsum("ipd,jtd->ijtp", regions, words)
    claims = dots.masked_fill(~mask[..., None], -math.inf).softmax(dim=2)  # words vie for a region
    found = torch.einsum("ijtp,ipd->ijtd", (4 * claims).softmax(dim=3), regions)  # gamma_1 = 4
    cosines = (found * F.normalize(words, dim=2)).sum(dim=3) / found.norm(dim=3).clamp(min=1e-8)
    return (5 * cosines).masked_fill(~mask, -math.inf).logsumexp(dim=2)  # gamma_2 = 5


def matching_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Each image must pick its caption from the batch, and each caption its image. Others of
    the same class are no mistakes, so they are left out."""
    rows = torch.arange(len(labels), device=labels.device)
    same = (labels[:, None] == labels) & (rows[:, None] != rows)
    logits = (10 * scores).masked_fill(same, -math.inf)  # gamma_3 = 10
    return F.cross_entropy(logits, rows) + F.cross_entropy(logits.T, rows)


def pretrain_step(
    text_encoder: nn.Module, image_encoder: "ImageEncoder", optimizer: Optimizer,
    real: Tensor, tokens: Tensor, labels: Tensor,
) -> Tensor:  # fmt: skip
    """The offline step: teach both encoders to match real images with their captions."""
    text_encoder.train()
    image_encoder.train(not image_encoder.inception)  # Ours: its statistics stay frozen too
    text = text_encoder(tokens)
    regions, codes = image_encoder(real)
    loss = damsm_loss(regions, codes, text, labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(text_encoder.parameters(), 0.25)
    optimizer.step()
    text_encoder.eval()
    image_encoder.eval()
    return loss.detach()


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """One update. Gradients are computed for this optimiser's weights only."""
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    optimizer.step()


# ---- 2. Networks ---------------------------------------------------------------------------------
# Layers are declared in the order of the released checkpoints, which load_in_order relies on.


class Text(NamedTuple):
    words: Tensor  # (B, T, E), zero at padding
    sentence: Tensor  # (B, E)
    mask: Tensor  # (B, T), true at words


class Drawing(NamedTuple):
    images: list[Tensor]  # of the three stages, (B, 3, H, H) in [-1, 1]
    attention: list[Tensor]  # of the two memories, (B, T, H, H)
    mean: Tensor  # of the condition
    log_variance: Tensor


class Generator(nn.Module):
    """Figure 1: a rough image from the sentence and z, refined twice with the words."""

    def __init__(self, text: int, noise: int, width: int, blocks: int, size: int) -> None:
        super().__init__()
        ups = round(math.log2(size / 16))  # from 4x4 to size / 4, and from 16 N channels to N
        widths = [round(width * 16 ** (1 - i / ups)) for i in range(ups + 1)]
        self.condition = nn.Sequential(nn.Linear(text, 4 * noise), nn.GLU())
        self.stem = nn.Sequential(
            nn.Linear(2 * noise, 32 * widths[0], bias=False), nn.BatchNorm1d(32 * widths[0]),
            nn.GLU(), nn.Unflatten(1, (-1, 4, 4)),
        )  # fmt: skip
        self.body = nn.Sequential(*(gated_up(a, b) for a, b in pairwise(widths)))
        self.to_image = nn.Conv2d(width, 3, 3, 1, 1, bias=False)
        self.stages: Any = nn.ModuleList(Stage(text, width, blocks) for _ in range(2))

    def forward(self, text: Text, z: Tensor, epsilon: Tensor) -> Drawing:
        # Conditioning augmentation: c is drawn from a Gaussian around the sentence.
        mean, log_variance = self.condition(text.sentence).chunk(2, dim=1)
        c = mean + epsilon * (log_variance / 2).exp()
        x = self.stem(torch.cat([c, z], dim=1))
        x = self.body(x.contiguous(memory_format=torch.channels_last))
        drawing = Drawing([self.to_image(x).tanh()], [], mean, log_variance)
        for stage in self.stages:
            x, attention = stage.memory(x, text)
            x = stage.body(x)
            drawing.images.append(stage.to_image(x).tanh())
            drawing.attention.append(attention)
        return drawing


class Stage(nn.Module):
    """Refinement: consult the memory, double the size, and show the result as an image."""

    def __init__(self, text: int, width: int, blocks: int) -> None:
        super().__init__()
        self.memory = Memory(text, width)
        residuals = [Residual(2 * width) for _ in range(blocks)]
        self.body = nn.Sequential(*residuals, gated_up(2 * width if blocks else width, width))
        self.to_image = nn.Conv2d(width, 3, 3, 1, 1, bias=False)


class Memory(nn.Module):
    """Section 3's dynamic memory: each pixel fetches the words that it needs."""

    def __init__(self, text: int, width: int) -> None:
        super().__init__()
        self.word_gate = nn.Linear(text, 1, bias=False)
        self.image_gate = nn.Linear(width, 1, bias=False)
        self.from_image, self.from_words = nn.Linear(width, 2 * width), nn.Linear(text, 2 * width)
        self.key, self.value = nn.Linear(2 * width, width), nn.Linear(2 * width, width)
        self.response_gate = nn.Linear(2 * width, 1)

    def forward(self, x: Tensor, text: Text) -> tuple[Tensor, Tensor]:
        """(B, N, H, H) -> the same shape, and the attention (B, T, H, H)."""
        cells = x.flatten(2).mT  # (B, P, N)
        # Memory writing: a slot per word, which blends the word with the image so far.
        image = cells.detach().mean(dim=1, keepdim=True)
        gate = (self.word_gate(text.words) + self.image_gate(image)).sigmoid()  # (B, T, 1)
        word, image = self.from_words(text.words).relu(), self.from_image(image).relu()
        memory = gate * word + (1 - gate) * image
        # Key addressing. Ours: the release hands most pixels another caption's mask; we do not.
        scores = self.key(memory).relu() @ cells.mT  # (B, T, P)
        attention = scores.masked_fill(~text.mask[..., None], -math.inf).softmax(dim=1)
        # Value reading, and the response gate. The paper says concatenation; the release blends.
        read = attention.mT @ self.value(memory).relu()  # (B, P, N)
        gate = self.response_gate(torch.cat([cells, read], dim=2)).sigmoid()
        response = (cells + gate * (read - cells)).unflatten(1, x.shape[2:])
        return response.movedim(3, 1), attention.unflatten(2, x.shape[2:])


class Residual(nn.Module):
    """x + BatchNorm(conv(GLU(BatchNorm(conv(x))))), with 3x3 convolutions.

    A stage's first block is given the memory's response r twice over, x = cat([r, r]). It takes r
    alone: adding the two halves of its weights gives the same output for half of the work.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Conv2d(width, 2 * width, 3).weight
        self.after = nn.Sequential(
            nn.BatchNorm2d(2 * width), GLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        weight, skip = self.weight, x
        if x.shape[1] < weight.shape[1]:  # x is r
            left, right = weight.chunk(2, dim=1)
            weight, skip = left + right, torch.cat([x, x], dim=1)
        return self.after(F.conv2d(x, weight, padding=1)).add_(skip)


def gated_up(inputs: int, outputs: int, norm: Callable = nn.BatchNorm2d) -> nn.Module:
    return Up(inputs, 2 * outputs, norm(2 * outputs), GLU())


class Up(nn.Module):
    """Twice the size, and then the layers `after`. Written plainly, it is

        nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *after

    After doubling, a 3x3 window covers only 2x2 distinct pixels. Adding up the weights that meet
    the same pixel gives a 4x4 transposed convolution with the same output for 4/9 of the work.
    """

    def __init__(self, inputs: int, outputs: int, *after: nn.Module) -> None:
        super().__init__()
        self.weight = nn.Conv2d(inputs, outputs, 3).weight
        self.after = nn.Sequential(*after)
        sums = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])  # along one axis
        self.sums = nn.Buffer(torch.kron(sums, sums), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        taps = self.weight.flatten(2).permute(1, 2, 0).contiguous()  # (inputs, 9, outputs)
        kernel = (self.sums @ taps).unflatten(1, (4, 4)).movedim(3, 1)  # channels-last, like x
        return self.after(F.conv_transpose2d(x, kernel, stride=2, padding=1))


class GLU(nn.Module):
    """nn.GLU(dim=1), value x sigmoid(gate), in a form whose gradients stay channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        if x.dtype != torch.bfloat16:
            return F.glu(x).movedim(-1, 1)
        value, gate = x.chunk(2, dim=-1)  # F.glu's sigmoid is slow on short rows of 16-bit numbers
        return (value * gate.contiguous().sigmoid()).movedim(-1, 1)


class Discriminator(nn.Module):
    """One stage's judge. Is the image real? And is it real and true to its sentence?"""

    def __init__(self, text: int, width: int, size: int, gain: float = 1) -> None:
        super().__init__()
        self.gain = gain  # Ours: spectral norm caps each slope, which leaves a narrow D faint

        def block(a: int, b: int, kernel: int) -> nn.Module:  # a kernel of 4 halves the size
            return nn.Sequential(
                spectral_norm(nn.Conv2d(a, b, kernel, kernel - 2, 1)), nn.LeakyReLU(0.2)
            )

        # Every trunk ends at 4x4 with 8 x width channels: a short one starts wider, and a long
        # one narrows again.
        downs = round(math.log2(size / 4))
        widths = [width * 2**i for i in range(max(4 - downs, 0), max(downs, 4))]
        self.trunk = nn.Sequential(
            *(block(a, b, 4) for a, b in pairwise([3, *widths])),
            *(block(a, a // 2, 3) for a in reversed(widths[4:])),
        )
        self.alone = nn.Conv2d(8 * width, 1, 4)
        self.paired = nn.Sequential(
            block(8 * width + text, 8 * width, 3), nn.Conv2d(8 * width, 1, 4)
        )

    def features(self, images: Tensor) -> Tensor:
        return self.trunk(self.gain * images.contiguous(memory_format=torch.channels_last))

    def is_real(self, features: Tensor) -> Tensor:
        return self.alone(features).flatten()

    def matches(self, features: Tensor, sentences: Tensor) -> Tensor:
        tiles = sentences[:, None, None].expand(-1, 4, 4, -1)  # a copy for each of the 4x4 cells
        pairs = torch.cat([features.movedim(1, 3), tiles], dim=3).movedim(3, 1)
        return self.paired(pairs).flatten()

    def forward(self, images: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        """Both logits for each image, (B,) and (B,)."""
        features = self.features(images)
        return self.is_real(features), self.matches(features, sentences)


class TextEncoder(nn.Module):
    """nn.LSTM(bidirectional=True), as two LSTMs: packed sequences need lengths on the host."""

    def __init__(self, vocabulary: int, embedding: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(vocabulary, embedding), nn.Dropout(0.5))
        self.ahead = nn.LSTM(embedding, width, batch_first=True)
        self.back = nn.LSTM(embedding, width, batch_first=True)
        nn.init.uniform_(next(self.embedding.parameters()), -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Text:
        """tokens: (B, T) word numbers, padded with 0."""
        mask, x = tokens > 0, self.embedding(tokens)
        lengths, places = mask.sum(dim=1, keepdim=True), tokens.shape[1]
        order = (lengths - 1 - torch.arange(places, device=x.device)) % places

        def reverse(values: Tensor) -> Tensor:  # each caption's words; its padding stays behind
            return values.gather(1, order[..., None].expand_as(values))

        ahead, _ = self.ahead(x)
        back = reverse(self.back(reverse(x))[0])
        sentence = torch.cat([reverse(ahead)[:, 0], back[:, 0]], dim=1)  # the two final states
        return Text(torch.cat([ahead, back], dim=2) * mask[..., None], sentence, mask)


class ImageEncoder(nn.Module):
    """(B, 3, H, W) -> regions (B, P, E) and a code for the whole image (B, E)."""

    def __init__(self, text: int, size: int, inception: nn.Module | None = None) -> None:
        super().__init__()
        self.size, self.inception = size, inception is not None
        if inception is not None:  # torchvision's, frozen; the regions are Mixed_6e's 17x17 cells
            layers = list(inception.children())
            self.early, self.late = nn.Sequential(*layers[:15]), nn.Sequential(*layers[15:18])
            self.size, region_width, code_width = 299, 768, 2048
        else:  # Ours: a small network, trained with the text encoder, with 4x4 regions
            widths = [min(16 * 2**i, 128) for i in range(round(math.log2(size / 4)))]
            layers = []
            for a, b in pairwise([3, *widths]):
                layers += [nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
            region_width, code_width = widths[-1], 128
            self.early = nn.Sequential(*layers)
            self.late = nn.Sequential(nn.Conv2d(region_width, code_width, 3), nn.ReLU())
        self.regions = nn.Linear(region_width, text, bias=False)
        self.code = nn.Linear(code_width, text)
        for layer in (self.regions, self.code):
            nn.init.uniform_(layer.weight, -0.1, 0.1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[3] != self.size:
            x = F.interpolate(x, self.size, mode="bilinear", align_corners=True)
        x = self.early(x.contiguous(memory_format=torch.channels_last))
        return self.regions(x.flatten(2).mT), self.code(self.late(x).mean(dim=(2, 3)))


# ---- 3. Our extensions, and first weights --------------------------------------------------------


class LightGenerator(nn.Module):
    """Ours: a cheaper Generator. Its features have half of each image's size, and narrow as they
    grow. It normalises each sample alone, rather than over a batch of a few captions."""

    def __init__(self, text: int, noise: int, width: int, blocks: int, size: int) -> None:
        super().__init__()
        norm = partial(nn.GroupNorm, 1)
        ups = round(math.log2(size / 32))  # from 4x4 to size / 8
        widths = [8 * width] * ups + [6 * width]
        self.condition = nn.Sequential(nn.Linear(text, 4 * noise), nn.GLU())
        self.stem = nn.Sequential(
            nn.Linear(2 * noise, 32 * widths[0], bias=False), norm(32 * widths[0]),
            nn.GLU(), nn.Unflatten(1, (-1, 4, 4)),
        )  # fmt: skip
        self.body = nn.Sequential(*(gated_up(a, b, norm) for a, b in pairwise(widths)))
        self.to_image = Up(6 * width, 3)
        self.stages = nn.ModuleList()
        for a, b in pairwise([6 * width, 4 * width, 2 * width]):
            memory = Memory(text, a)
            nn.init.constant_(memory.response_gate.bias, -2)  # at first it changes little
            residuals = [Residual(2 * a) for _ in range(blocks)]
            body = nn.Sequential(*residuals, gated_up(2 * a if blocks else a, b, norm))
            stage = {"memory": memory, "body": body, "to_image": Up(b, 3)}
            self.stages.append(nn.ModuleDict(stage))

    forward = Generator.forward  # the same three stages, through these layers


class LightDiscriminator(nn.Module):
    """Ours: a cheaper Discriminator, whose last layer sees the whole image. It meets the sentence
    in a dot product (Miyato and Koyama 2018) rather than a convolution."""

    def __init__(self, text: int, width: int, size: int, gain: float = 1) -> None:
        super().__init__()
        self.gain = gain
        widths = [width * 2 ** min(i, 3) for i in range(round(math.log2(size / 4)))]
        layers: list[nn.Module] = []
        for i, (a, b) in enumerate(pairwise([3, *widths])):  # to size / 2 - 1, and on down to 3x3
            layers += [spectral_norm(nn.Conv2d(a, b, 3 if i else 4, 2)), nn.LeakyReLU(0.1)]
        last = widths[-1]
        layers += [nn.Flatten(), spectral_norm(nn.Linear(9 * last, last)), nn.LeakyReLU(0.1)]
        self.trunk = nn.Sequential(*layers)
        self.alone = nn.Linear(last, 1)
        self.paired = nn.Linear(last, text)

    def features(self, images: Tensor) -> Tensor:
        images = shift(images) if self.training else images
        return self.trunk(self.gain * images.contiguous(memory_format=torch.channels_last))

    def is_real(self, features: Tensor) -> Tensor:
        return self.alone(features).flatten()

    def matches(self, features: Tensor, sentences: Tensor) -> Tensor:
        return self.is_real(features) + (self.paired(features) * sentences).sum(dim=1)

    forward = Discriminator.forward  # both logits, from the three methods above


def shift(images: Tensor) -> Tensor:
    """Ours: move each image by up to an eighth of its size, so that D cannot learn the real ones
    by heart. Fakes move too, so G has no reason to draw the grey edge (Zhao et al. 2020)."""
    count, _, size, _ = images.shape
    places = torch.arange(size, device=images.device)
    moves = torch.randint(-size // 8, size // 8 + 1, (2, count, 1, 1, 1), device=images.device)
    sources = places[:, None] + moves  # (2, B, 1, size, 1), the row or column that each one reads
    down, across = (sources == places).to(images.dtype)  # (B, 1, size, size), 1 where i reads j
    return down @ images @ across.mT


def initialise(G: Any, discriminators: nn.Module) -> None:
    for weight in [*G.parameters(), *discriminators.parameters()]:
        if weight.ndim > 1:
            nn.init.orthogonal_(weight)
    for layer in G.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.normal_(layer.weight, mean=1, std=0.02)
    nn.init.zeros_(G.condition.get_parameter("0.bias"))


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, rate: float) -> None:
    """A GAN circles its goal rather than reaching it, so its mean weights beat its last ones.
    Ours: BatchNorm's statistics are averaged too, as the last ones belong to the last weights."""
    means, values = ([*net.parameters(), *net.buffers()] for net in (average, live))
    for mean, value in zip(means, values, strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, rate)


class InBfloat16(nn.Module):
    """Ours: run the generator's layers in 16 bits. Its weights and all losses stay float32."""

    def __init__(self, G: nn.Module) -> None:
        super().__init__()
        self.G = G

    def forward(self, text: Text, z: Tensor, epsilon: Tensor) -> Drawing:
        with torch.autocast("cpu", torch.bfloat16):
            images, attention, mean, log_variance = self.G(text, z, epsilon)
        return Drawing([x.float() for x in images], attention, mean.float(), log_variance.float())


# ---- 4. Settings ---------------------------------------------------------------------------------


def flag(default: Any, meaning: str, within: tuple = (), words: tuple = (), kind: Any = str) -> Any:
    """A field that is also a flag. It takes a number `within` a range, or one of `words`."""
    about = {"meaning": meaning, "within": within, "words": words, "kind": kind}
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Config:
    """The settings that a run stores. The defaults are --preset fast."""

    preset: str = flag("fast", "defaults for the other flags", words=("fast", "paper"))
    seed: int = flag(0, "of the run; with --sample or --evaluate, of the draw", (0, 2**32))
    lambda_ms: float = flag(0.2, "weight of the mode-seeking loss; 0 is plain DM-GAN", (0.0, 1e3))
    lambda_kl: float = flag(1.0, "weight of the conditioning augmentation's loss", (0.0, 1e3))
    lambda_damsm: float = flag(0.02, "weight of the DAMSM loss", (0.0, 1e3))
    size: str = flag("64", "pixels a side at the last stage", words=("32", "64", "128", "256"))
    crop: float = flag(1.0, "share of an image's shorter side that is kept*", (0.5, 1.0))
    width: int = flag(16, "N, the generator's channels", (1, 128))
    width_d: int = flag(16, "the discriminators' base number of channels*", (1, 128))
    blocks: int = flag(0, "residual blocks in each memory stage*", (0, 8))
    noise: int = flag(32, "size of z, and of the condition c*", (1, 1024))
    text_width: int = flag(32, "the LSTM's size in each direction: E / 2", (1, 512))
    embedding: int = flag(64, "size of a word's embedding*", (1, 1024))
    words: int = flag(18, "most words of a caption in training*", (1, 100))
    damsm_words: int = flag(18, "the same in pre-training*", (1, 100))
    test_words: int = flag(25, "the same in evaluation*", (1, 100))
    damsm_steps: int = flag(1500, "pre-training; 36,800 is 200 epochs of CUB*", (1, 10**8))
    steps: int | None = flag(24_000, "generator updates", (1, 10**8))
    epochs: int | None = flag(None, "or this many passes over the images", (1, 10**4))
    batch_size: int = flag(8, "captions per step and rank; each is drawn twice", (2, 256))
    lr: float = flag(2.5e-3, "the generator's learning rate", (0.0, 1e3))
    lr_d: float = flag(1.5e-3, "the discriminators' learning rate", (0.0, 1e3))
    adam_beta1: float = flag(0.0, "Adam's momentum", (0.0, 0.9999))
    adam_beta2: float = flag(0.99, "Adam's memory of gradient sizes", (0.0, 0.9999))
    average: int = flag(400, "sample from G averaged over about this many steps*", (1, 10**6))
    # Ours
    networks: str = flag("light", "layers of G and D", words=("light", "paper"))
    image_encoder: str = flag("small", "DAMSM's image network", words=("small", "inception"))
    precision: str = flag("auto", "auto is bfloat16 on a CPU with it", words=("auto", "float32"))
    gain: float = flag(32.0, "multiplies the images that the discriminators see", (0.0, 1e3))
    weight_decay: float = flag(0.03, "as in AdamW", (0.0, 10.0))
    cooldown: float = flag(0.5, "last share of the run, over which the rates fall", (0.0, 1.0))


PAPER = Config(  # section 3.2, on CUB
    preset="paper", lambda_ms=1.0, lambda_damsm=5.0, size="256", crop=64 / 76, width=64, width_d=32,
    blocks=2, noise=100, text_width=128, embedding=300, damsm_steps=36_800, steps=None, epochs=600,
    batch_size=5, lr=2e-4, lr_d=2e-4, adam_beta1=0.5, adam_beta2=0.999, average=1000,
    networks="paper", image_encoder="inception", gain=1.0, weight_decay=0.0, cooldown=0.0,
)  # fmt: skip
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, kind of data): other defaults
    ("paper", "coco"): {"lambda_damsm": 50.0, "blocks": 3, "batch_size": 8, "epochs": 120}
    | {"words": 12, "damsm_words": 15, "test_words": 20, "damsm_steps": 172_400},
    ("fast", "shapes"): {"size": "32", "steps": 3000, "damsm_steps": 300, "width_d": 8}
    | {"lr": 0.015, "lr_d": 0.004, "lambda_damsm": 0.1, "average": 200, "gain": 4.0}
    | {"noise": 24, "words": 4, "damsm_words": 4, "test_words": 4}
    | {"networks": "paper", "blocks": 1, "weight_decay": 0.0, "precision": "float32"},
}
HELP_NOTES = "A * marks a value from DM-GAN's released code. The data changes these defaults:"
HELP_NOTES += "".join(f"\n  {', '.join(case)}: {values}" for case, values in ADJUSTED.items())
DATA_HELP = (
    "a folder that holds CUB with its captions, or COCO with its caption files, or images with "
    "a .txt of captions beside each or a metadata.jsonl or .csv; without it, coloured shapes"
)


def configure(kind: str = "", **given: Any) -> Config:
    """The preset, then what the kind of data changes, then what is given."""
    config = PAPER if given.get("preset") == "paper" else Config()
    return override(replace(config, **ADJUSTED.get((config.preset, kind), {})), given)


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
    prompt: str | None = flag(None, "what --sample draws; without it, test captions")
    network: str = flag("torchvision", "the Inception of FID", words=tuple(metrics.NETWORKS))
    fid_samples: int | None = flag(None, "by default 500; shapes: 0; paper: 30000", (0, 100_000))
    published: Path | None = flag(
        None, "a folder with captions.pickle and the .pth files: train from their encoders, "
        "or --sample or --evaluate their generator", kind=Path,
    )  # fmt: skip


# ---- 5. Data -------------------------------------------------------------------------------------

CUB_TEST_CLASSES = {  # the split of the text-to-image papers, which is not CUB's own
    1, 4, 6, 8, 9, 14, 23, 29, 31, 33, 34, 35, 36, 37, 38, 43, 49, 51, 53, 66, 72, 79, 83, 84, 86,
    91, 95, 96, 98, 101, 102, 103, 112, 114, 119, 121, 130, 135, 138, 147, 156, 163, 165, 166, 180,
    183, 185, 186, 187, 197,
}  # fmt: skip
PAINTS = {"red": "#d33", "green": "#3b4", "blue": "#36d", "yellow": "#dd3", "white": "#ddd"}
METADATA = ("metadata.jsonl", "metadata.csv")
SHAPES = ["circle", "square", "triangle", "cross"]
MODES = {  # for each version of the Source: x, y and radius, of 128 pixels
    1: list(product([42, 86], [42, 86], [26, 38])),
    2: list(product([36, 64, 92], [36, 64, 92], [26])),  # one size, as Eq. 5 favours large shapes
}


class Example(NamedTuple):
    image: Path | Image.Image  # a file is read each time that it is needed
    captions: list[str]
    label: int  # images of one class are not each other's mismatches
    box: tuple[int, ...] | None = None  # x, y, width, height


@dataclass
class Source:
    """What a run records of its data."""

    name: str
    path: str | None = None
    kind: str = ""  # shapes, cub, coco or folder
    samples: int = 0
    checksum: int = 0
    # A run keeps its way of reading. Version 1 goes by names alone, and cuts words at their marks.
    version: int = 1


class Data(NamedTuple):
    train: list[Example]
    test: list[Example]
    source: Source
    content: str = ""  # a digest of every image and caption


def pixels(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1], the range of the generators' tanh."""
    return images.div(127.5).sub_(1)


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().byte()


def draw_shape(color: str, shape: str, x: int, y: int, r: int) -> Image.Image:
    image = Image.new("RGB", (128, 128), "#222")
    pen, paint = ImageDraw.Draw(image), PAINTS[color]
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), paint)
    elif shape == "square":
        pen.rectangle((x - r, y - r, x + r, y + r), paint)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], paint)
    else:
        pen.rectangle((x - r, y - r / 3, x + r, y + r / 3), paint)
        pen.rectangle((x - r / 3, y - r, x + r / 3, y + r), paint)
    return image


def make_shapes(places: list[Any]) -> Iterator[Example]:
    """Each colour and shape in each place, about which the captions say nothing."""
    for label, (color, shape) in enumerate(product(PAINTS, SHAPES)):
        captions = [f"a {color} {shape}", f"the {shape} is {color}", f"one {shape} in {color}"]
        yield from (Example(draw_shape(color, shape, *place), captions, label) for place in places)


def split_words(caption: str, version: int = 2) -> list[str]:
    text = unicodedata.normalize("NFKC", caption).lower()
    return re.findall(r"\w+", text) if version == 1 else "".join(map(spaced, text)).split()


@cache
def spaced(character: str) -> str:
    """Letters, their marks and digits stay in words. Chinese and Japanese go one sign to a word."""
    if unicodedata.category(character)[0] not in "LMN" and character != "_":
        return " "
    unspaced = unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))
    return f" {character} " if unspaced else character


def read_text(file: Path) -> str:
    with suppress(UnicodeError):
        text = file.read_text(encoding="utf-8-sig")
        if not re.search("[\0-\x08]", text):  # as in UTF-16
            return text
    raise ValueError(f"{file} is not UTF-8 text; save it as that")


def read_lines(file: Path) -> list[str]:
    """The lines that hold a word."""
    return [line.strip() for line in read_text(file).splitlines() if re.search(r"\w", line)]


class Listing(NamedTuple):
    """The files under --data."""

    root: Path
    files: list[Path]
    version: int  # of the Source

    def locate(self, names: list[str], homes: list[str]) -> dict[str, Path]:
        """The file whose path ends in each name, from the first folder of `homes` that exists."""
        files, strict, skip = self.files, self.version > 1, len(self.root.parts)
        for home in homes if strict else []:
            if at_home := [file for file in files if home in map(str.lower, file.parts[skip:-1])]:
                files = at_home
                break
        found: dict[str, Path] = {}
        wanted, depths = set(names), {name.count("/") + 1 for name in names}
        for file, depth in product(files, depths):
            if (name := "/".join(file.parts[-depth:]).lower()) in wanted:
                if strict and name in found and not filecmp.cmp(found[name], file, shallow=False):
                    raise ValueError(f"{name} may be {found[name]} or {file}; move one away")
                found[name] = file
        if missing := [name for name in names if name not in found]:
            print(f"Left out: {len(missing):,} listed files that are missing, such as {missing[0]}")
        return found


def read_cub(folder: Listing, boxes_file: Path) -> tuple[list[Example], list[Example]]:
    """images.txt lists `id class/name.jpg`, and the captions are in some `class/name.txt`."""
    boxes = {line.split()[0]: line.split()[1:] for line in read_lines(boxes_file)}
    beside = (file for file in folder.files if file.parent == boxes_file.parent)
    listings = [file for file in beside if file.name.lower() == "images.txt"]
    if not listings:
        raise ValueError(f"images.txt is missing beside {boxes_file}")
    listed = {}
    for line in read_lines(listings[0]):
        try:
            number, name = line.lower().replace("\\", "/").split(maxsplit=1)
            x, y, w, h = (int(float(value)) for value in boxes[number])
            listed[name] = (name.rsplit(".", 1)[0] + ".txt", int(name.split(".")[0]), (x, y, w, h))
        except (ValueError, KeyError, OverflowError):
            wanted = f"`id 001.class/name.jpg`, with `id x y width height` in {boxes_file.name}"
            raise ValueError(f"images.txt has {line[:80]!r}; each line must be {wanted}") from None
    images = folder.locate(list(listed), ["images"])
    texts = folder.locate([text for text, _, _ in listed.values()], ["text_c10", "text"])
    examples = [
        Example(images[name], read_lines(texts[text])[:10], label, box)
        for name, (text, label, box) in listed.items()
        if name in images and text in texts
    ]
    train = [example for example in examples if example.label not in CUB_TEST_CLASSES]
    return train, [example for example in examples if example.label in CUB_TEST_CLASSES]


def read_coco(folder: Listing, split: str, year: str) -> list[Example]:
    """The captioned images of one split."""
    name = f"captions_{split}{year}.json"
    try:
        content = json.loads(folder.locate([name], [])[name].read_bytes())
        captions: dict[str, list[str]] = defaultdict(list)
        for row in content["annotations"]:
            if re.search(r"\w", row["caption"]):
                captions[str(row["image_id"])].append(row["caption"])
        ids = {
            row["file_name"].lower().replace("\\", "/"): str(row["id"]) for row in content["images"]
        }
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}, {error}"
        raise ValueError(f"{name} is missing or damaged: {cause}") from error
    images = folder.locate(list(ids), [split + year, split])
    return [
        Example(images[file], captions[i][:5], int(i) if i.isdecimal() else zlib.crc32(i.encode()))
        for file, i in ids.items()
        if file in images and captions[i]
    ]


def read_metadata(table: Path) -> Iterator[tuple[str, list[str]]]:
    """Each image's path and captions, from Hugging Face's metadata.jsonl or metadata.csv."""
    lines = [line + "\n" for line in read_text(table).split("\n") if line.strip()]
    try:
        if table.suffix.lower() == ".csv":
            rows: Iterable[Any] = csv.DictReader(lines, skipinitialspace=True)
        else:
            rows = map(json.loads, lines)
        for row in rows:
            if None in row:
                raise ValueError("commas must part the cells, and a cell with one needs quotes")
            row = {key.strip().lower(): value for key, value in row.items()}
            captions = row["text"] if isinstance(row["text"], list) else [row["text"]]
            path = table.parent / row["file_name"].strip().replace("\\", "/")
            yield str(path).lower(), [c.strip() for c in captions if re.search(r"\w", c)]
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise ValueError(f"each row of {table} needs a file_name and a text ({error})") from error


def read_folder(files: list[Path], version: int) -> tuple[list[Example], list[Example]]:
    """Each image's captions are the lines of the .txt beside it, or else its rows of metadata."""
    texts = {(f.parent, f.stem.lower()): f for f in files if f.suffix.lower() == ".txt"}
    listed: dict[str, list[str]] = defaultdict(list)
    images = [file for file in files if file.suffix.lower() in metrics.SUFFIXES]
    if any((file.parent, file.stem.lower()) not in texts for file in images):
        for table in (file for file in files if file.name.lower() in METADATA):
            for path, captions in read_metadata(table):
                listed[path] += captions
    examples = []
    for i, file in enumerate(images):
        text = texts.get((file.parent, file.stem.lower()))
        if not text and not listed:
            raise ValueError(f"{file.with_suffix('.txt')} is missing")
        examples.append(Example(file, read_lines(text) if text else listed[str(file).lower()], i))
    if version > 1:
        examples = distinct(examples)
    test = examples[9::10]
    del examples[9::10]
    return examples, test


def distinct(examples: list[Example]) -> list[Example]:
    """Each image once, with its copies' captions, folder by folder and shuffled within each by
    its content. So every tenth is a fair sample, whatever the names."""
    copies: dict[bytes, list[Example]] = defaultdict(list)
    for example, key in zip(examples, digests(examples), strict=True):
        copies[key].append(example)
    merged = []
    for key, group in copies.items():
        captions = list(dict.fromkeys(text for example in group for text in example.captions))
        file = min(Path(str(example.image)) for example in group)
        merged.append((file.parent, key, file, captions))
    return [Example(file, captions, i) for i, (*_, file, captions) in enumerate(sorted(merged))]


def digests(examples: list[Example]) -> Iterator[bytes]:
    def digest(example: Example) -> bytes:
        image = example.image
        content = image.read_bytes() if isinstance(image, Path) else image.tobytes()
        return hashlib.sha256(content).digest()

    return metrics.counted(metrics.in_parallel(digest, examples), len(examples), "Reading")


def read_any(path: Path, version: int) -> tuple[str, list[Example], list[Example]]:
    """The kind of data, and its training and test examples. A COCO caption file picks its year."""
    root = path
    if path.is_file():
        root = path.parents[1] if path.parent.name.lower() == "annotations" else path.parent
    suffixes = metrics.SUFFIXES | {".txt", ".json", ".jsonl", ".csv"}
    files = metrics.find_files(root, suffixes, clutter=version == 1)
    boxes = [file for file in files if file.name.lower() == "bounding_boxes.txt"]
    names = [file.name.lower() for file in ([path] if path.is_file() else files)]
    coco = [re.fullmatch(r"captions_(train|val)(2014|2017)\.json", name) for name in names]
    years = {match[2] for match in coco if match}
    if len(boxes) + len(years) > 1 or (path.is_file() and not years):
        raise ValueError(
            "name the folder of one data set, or the captions_train file of one COCO year"
        )
    folder = Listing(root, files, version)
    if boxes:
        return "cub", *read_cub(folder, boxes[0])
    if not years:
        return "folder", *read_folder(files, version)
    (year,) = years
    train, test = (read_coco(folder, split, year) for split in ("train", "val"))
    both = {example.image for example in train} & {example.image for example in test}
    if both and version > 1:
        raise ValueError(f"both splits list {both.pop()}; put them in train{year} and val{year}")
    return "coco", train, test


def load_data(
    path: Path | str | None = None, device: str = "cpu", stored: Source | None = None
) -> Data:
    """List the images and captions, as a `stored` run did. Images stay on disk until needed."""
    version = stored.version if stored else 2
    if path is None:
        train = test = list(make_shapes(MODES[version]))
        source = Source("shapes", None, "shapes", len(train), version=version)
    else:
        place = Path(path).resolve()
        kind, train, test = read_any(place, version)
        source = Source(place.name, str(place), kind, len(train), version=version)
    if len(train) < 2 or len(test) < 2:
        found = f"found {len(train)} and {len(test)}"
        raise ValueError(f"need 2 training and 2 test images (20 unlike ones in a folder), {found}")
    content = hashlib.sha256()
    for (image, captions, label, box), key in zip(train + test, digests(train + test), strict=True):
        if not captions:
            raise ValueError(f"{image} has no caption")
        content.update(repr((key, captions, label, box)).encode())
        size = image.stat().st_size if isinstance(image, Path) else 0
        facts = (size if version == 1 else key, captions, label, box)
        source.checksum = zlib.crc32(repr(facts).encode(), source.checksum)
    return Data(train, test, source, content.hexdigest())


def read_square(example: Example, size: int, crop: float = 1, jitter: Any = None) -> Tensor:
    """(3, size, size) uint8. `jitter`, three numbers in [0, 1], shifts and mirrors the crop."""
    if not isinstance(example.image, Path):
        return pil_to_tensor(example.image.resize((size, size), Image.Resampling.BILINEAR))
    image = metrics.read_image(example.image, least=None if example.box else 2 * size)
    if example.box:  # the bird, with a margin
        x, y, w, h = example.box
        x, y, r = x + w // 2, y + h // 2, int(0.75 * max(w, h))
        if not (r > 0 and 0 <= x < image.width and 0 <= y < image.height):
            raise ValueError(f"the box of {example.image} is empty or outside the image")
        right, bottom = min(x + r, image.width), min(y + r, image.height)
        image = image.crop((max(x - r, 0), max(y - r, 0), right, bottom))
    across, down, mirror = jitter or (0.5, 0.5, 0)
    side = min(image.size) * crop
    left, top = across * (image.width - side), down * (image.height - side)
    square = (left, top, left + side, top + side)
    image = image.resize((size, size), Image.Resampling.BILINEAR, square)
    return pil_to_tensor(image).flip(2) if mirror > 0.5 else pil_to_tensor(image)


def tokenize(captions: list[str], model: "DMGAN", most: int) -> Tensor:
    """(B, most) word numbers, padded with 0. A longer caption keeps a random subset, in order."""
    tokens = torch.zeros(len(captions), most, dtype=torch.long)
    for row, caption in zip(tokens, captions, strict=True):
        known = torch.tensor([model.vocabulary[word] for word in model.known_words(caption)])
        if len(known) == 0:
            fail(f"the vocabulary has no word of the caption {caption!r}; reword it")
        kept = torch.randperm(len(known))[:most].sort().values
        row[: len(kept)] = known[kept]
    return tokens


def pick(examples: list[Example], count: int) -> tuple[list[Example], list[str]]:
    """Random examples, and a random caption of each."""
    chosen = [examples[i] for i in torch.randint(len(examples), (count,)).tolist()]
    draws = zip(chosen, torch.randint(2**30, (count,)).tolist(), strict=True)
    return chosen, [example.captions[n % len(example.captions)] for example, n in draws]


def batches(run: "Run", data: Data, count: int, size: int, words: int) -> Callable[[], Any]:
    """A function that seeds the run's next step, and returns its batch: images in [-1, 1],
    (B, 3, size, size), their captions' tokens, (B, T), and their classes, (B,)."""
    pool, crop, device = ThreadPoolExecutor(os.cpu_count()), run.settings.crop, run.model.device

    def choose(step: int) -> tuple[list[Example], list[str], list[list[float]]]:
        torch.manual_seed(hash((run.settings.seed, RANK, step)))  # other batches on each rank
        return *pick(data.train, count), torch.rand(count, 3).tolist()

    @lru_cache(maxsize=1)
    def start_reading(step: int) -> list[Future[Tensor]]:
        chosen, _, jitters = choose(step)
        pairs = zip(chosen, jitters, strict=True)
        return [pool.submit(read_square, example, size, crop, jitter) for example, jitter in pairs]

    def next_batch() -> list[Tensor]:
        reading = start_reading(run.step + 1)
        with explained("the data changed during the run", "Restore it, then use --resume"):
            images = torch.stack([image.result() for image in reading])
        start_reading(run.step + 2)  # it is decoded while this batch trains
        chosen, captions, _ = choose(run.step + 1)  # last, so that the step goes on from its seed
        tokens = tokenize(captions, run.model, words)
        labels = torch.tensor([example.label for example in chosen])
        images = pixels(images.to(device, memory_format=torch.channels_last))
        return [images, tokens.to(device), labels.to(device)]

    return next_batch


# ---- 6. Training ---------------------------------------------------------------------------------

NAME, FORMAT = "dmgan_ms", 1  # stamped on checkpoints
# Settings that an older checkpoint lacks
ADDED: dict[str, Any] = {"precision": "float32", "networks": "paper", "weight_decay": 0.0}
LOGGED = ("discriminator", "generator", "kl", "damsm", "mode_seeking")  # what train_step returns
RANKS = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1  # torchrun
RANK = int(os.environ.get("RANK", 0)) if RANKS > 1 else 0


class DMGAN(nn.Module):
    """The networks that the settings ask for."""

    def __init__(self, config: Config, vocabulary: list[str], version: int = 2) -> None:
        super().__init__()
        self.version = version  # of split_words
        self.vocabulary = {word: i for i, word in enumerate(vocabulary, start=1)}  # 0 is padding
        self.noise, self.size, text = config.noise, int(config.size), 2 * config.text_width
        self.text_encoder = TextEncoder(len(vocabulary) + 1, config.embedding, config.text_width)
        inception = metrics.inception_layers(None) if config.image_encoder == "inception" else None
        self.image_encoder = ImageEncoder(text, self.size, inception)
        light = config.networks == "light"
        G = LightGenerator if light else Generator
        D = LightDiscriminator if light else Discriminator
        self.generator = G(text, config.noise, config.width, config.blocks, self.size)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        widths = [config.width_d] * 3
        if light:
            widths[-1] *= 2  # the judge of the final image
        self.discriminators = nn.ModuleList(
            D(text, width, self.size // n, config.gain)
            for width, n in zip(widths, (4, 2, 1), strict=True)
        )
        for net in (self.text_encoder, self.image_encoder, self.average):
            net.eval()

    def known_words(self, caption: str) -> list[str]:
        return [word for word in split_words(caption, self.version) if word in self.vocabulary]

    @property
    def device(self) -> torch.device:
        return self.generator.to_image.weight.device


@dataclass
class Run:
    """A model and its history. checkpoint.pt holds these fields, under these names."""

    settings: Config
    data: Source
    model: DMGAN
    optimizers: list[Optimizer]  # G's, the discriminators' and the encoders'
    out: Path  # its folder, which is not stored
    steps: int
    step: int = 0
    log: list[list[float]] = field(default_factory=list)
    totals: Tensor = field(default_factory=lambda: torch.zeros(len(LOGGED)))  # since the last row
    seconds: dict[str, float] = field(default_factory=dict)  # of each phase
    vocabulary: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)  # of test images, to draw without the data
    pretraining: bool = False  # while it lasts, the steps and the log are those of the encoders


def new_run(
    config: Config, data: Data, out: Path | str, device: str = "cpu", published: Path | None = None
) -> Run:
    """Check the data and build the model. With `published` encoders there is no pre-training."""
    if config.batch_size * config.width * (config.blocks + 2) * int(config.size) ** 2 > 2**30:
        fail("a step would need over 50 GB; lower --batch-size, --width or --size")
    examples = data.train + data.test
    captions = [caption for example in examples for caption in example.captions]
    with explained(f"cannot use {data.source.path} as --data", "Every image is read first"):
        share = examples[RANK::RANKS]
        sizes = metrics.in_parallel(lambda example: read_square(example, 16).shape, share)
        list(metrics.counted(sizes, len(share), "Checking images"))
    torch.manual_seed(config.seed)
    if published:
        config, model = load_published(published, config, ["text_encoder", "image_encoder"])
        tokenize(captions, model, 1)  # refuse now a caption with no known word
    else:
        words = {word for text in captions for word in split_words(text, data.source.version)}
        model = DMGAN(config, sorted(words), data.source.version)
        if model.image_encoder.inception:
            with explained("cannot start the image encoder", "Or use --image-encoder small"):
                net = metrics.inception_layers(metrics.download(metrics.NETWORKS["torchvision"]))
            encoder = model.image_encoder
            load_in_order(nn.Sequential(encoder.early, encoder.late), net.state_dict())
    if config.networks == "paper":
        initialise(model.generator, model.discriminators)
    optimizers = make_optimizers(model.to(device), config)
    steps = count_steps(config, len(data.train))
    run = Run(config, data.source, model, optimizers, unused_folder(out), steps)
    run.vocabulary, run.pretraining = list(model.vocabulary), published is None
    _, run.captions = pick(data.test, 100)
    return run


def model_for(saved: dict[str, Any]) -> DMGAN:
    """An untrained model of a checkpoint's sizes."""
    return DMGAN(saved["settings"], saved["vocabulary"], saved["data"].version)


def count_steps(config: Config, samples: int) -> int:
    return config.steps or math.ceil((config.epochs or 1) * samples / (config.batch_size * RANKS))


def make_optimizers(model: DMGAN, config: Config) -> list[Optimizer]:
    betas = (config.adam_beta1, config.adam_beta2)
    adam = partial(torch.optim.AdamW, betas=betas, weight_decay=config.weight_decay, fused=True)
    encoders = [*model.text_encoder.parameters(), *model.image_encoder.parameters()]
    trained = [weight for weight in encoders if weight.requires_grad]
    return [
        adam(model.generator.parameters(), config.lr),
        adam(model.discriminators.parameters(), config.lr_d),
        adam(trained, betas=(0.5, 0.999), weight_decay=0),
    ]


def set_rates(run: Run) -> None:
    """Ours: over the cooldown G's rate falls to 0, and D's only to half, so that D keeps up."""
    config, left = run.settings, 1 - run.step / run.steps
    if left <= 0:
        fail(f"the run has taken all of its {run.steps:,} steps; raise run.steps")
    scale = min(1, left / config.cooldown) if config.cooldown else 1
    run.optimizers[0].param_groups[0]["lr"] = config.lr * scale
    run.optimizers[1].param_groups[0]["lr"] = config.lr_d * max(scale, 0.5)


def pretrainer(run: Run, data: Data, eager: bool = False) -> Callable[[], Tensor]:
    """A function that takes the next step of pre-training, with the release's batch and rates."""
    config, model, optimizer = run.settings, run.model, run.optimizers[2]
    step: Callable[..., Tensor]
    step = partial(pretrain_step, model.text_encoder, model.image_encoder, optimizer)
    if model.device.type == "cuda" and RANKS == 1 and not eager:
        step = Graphed(step, [optimizer])
    next_batch = batches(run, data, 48, model.image_encoder.size, config.damsm_words)

    def take_step() -> Tensor:
        epoch = run.step * 48 * RANKS // len(data.train)
        optimizer.param_groups[0]["lr"] = max(2e-3 * 0.98**epoch, 2e-4)
        losses = torch.zeros(len(LOGGED), device=model.device)
        losses[LOGGED.index("damsm")] = step(*next_batch())
        return record(run, losses)

    return take_step


def stepper(run: Run, data: Data, eager: bool = False) -> Callable[[], Tensor]:
    """A function that takes the GAN's next step, and returns its losses."""
    config, model = run.settings, run.model
    g_optimizer, d_optimizer, _ = run.optimizers
    if run.pretraining:
        fail("the encoders are not pre-trained yet; call pretrain(run, data) first")
    G: nn.Module = model.generator
    if config.precision == "auto" and metrics.has_bfloat16(model.device):
        G = InBfloat16(G)

    def paper_step(real: Tensor, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            text = model.text_encoder(tokens)
        z_1, z_2 = torch.randn(2, len(real), config.noise, device=real.device)
        return train_step(
            G, model.discriminators, model.image_encoder, g_optimizer, d_optimizer,
            real, text, labels, z_1, z_2, config.lambda_kl, config.lambda_damsm, config.lambda_ms,
        )  # fmt: skip

    step: Callable[..., Tensor] = paper_step
    if model.device.type == "cuda" and RANKS == 1 and not eager:
        step = Graphed(step, [g_optimizer, d_optimizer])
    next_batch = batches(run, data, config.batch_size, model.size, config.words)

    def take_step() -> Tensor:
        set_rates(run)
        losses = step(*next_batch())
        span = min(1 + run.step / 8, config.average)  # Ours: short at first, to forget the start
        update_average(model.average, model.generator, rate=1 / span)
        return record(run, losses)

    return take_step


def pretrain(run: Run, data: Data, save_every: int | None = None, eager: bool = False) -> None:
    """Finish pre-training, and set the run at the GAN's first step."""
    print(f"Pre-training the encoders in {run.out}", flush=True)
    run.steps = run.settings.damsm_steps
    take_steps(run, pretrainer(run, data, eager), save_every)
    first, last = (row[1 + LOGGED.index("damsm")] for row in (run.log[0], run.log[-1]))
    print(f"DAMSM loss: {first:.2f} at first, {last:.2f} at last")
    run.pretraining, run.step, run.log = False, 0, []
    run.steps = count_steps(run.settings, len(data.train))
    run.seconds = {"pretraining": run.seconds["training"]}
    run.optimizers = make_optimizers(run.model, run.settings)


def train(run: Run, data: Data, save_every: int | None = None, eager: bool = False) -> None:
    if run.pretraining:
        pretrain(run, data, save_every, eager)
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


@torch.no_grad()
def draw_captions(model: DMGAN, captions: list[str], words: int) -> Drawing:
    text = model.text_encoder(tokenize(captions, model, words).to(model.device))
    z, epsilon = torch.randn(2, len(captions), model.noise).to(model.device)
    return model.average(text, z, epsilon)


def generate(model: DMGAN, captions: list[str], words: int = 25) -> Iterator[Tensor]:
    """An image of each caption, (3, size, size) uint8, a few at a time."""
    few = 2**17 // model.size**2
    for start in range(0, len(captions), few):
        yield from to_bytes(draw_captions(model, captions[start : start + few], words).images[-1])


@torch.no_grad()
def r_precision(model: DMGAN, images: Iterator[Tensor], tokens: Tensor, labels: Tensor) -> float:
    """How often an image's own caption is nearer to it than 99 other captions of other classes.
    The judges are the encoders of the DAMSM loss, so samples can score above real images."""
    _, wording = tokens.unique(dim=0, return_inverse=True)
    texts = map(model.text_encoder, tokens.to(model.device).split(256))
    sentences = F.normalize(torch.cat([text.sentence for text in texts])).cpu()
    parts, hits = torch.arange(len(tokens)).split(20), 0
    for rows in metrics.counted(parts, len(parts), "R-precision"):
        x = pixels(torch.stack([next(images) for _ in rows]).to(model.device))
        _, codes = model.image_encoder(x)
        scores = codes.cpu() @ sentences.T
        is_rival = (labels[rows, None] != labels) & (wording[rows, None] != wording)
        drawn = torch.multinomial(is_rival + 1e-12, 99, replacement=True)  # there may be none
        rivals = scores.masked_fill(~is_rival, -math.inf).gather(1, drawn)
        hits += int((scores.gather(1, rows[:, None]) > rivals).all(dim=1).sum())
    return hits / len(tokens)


def diversity(images: Iterable[Tensor]) -> float:
    """The mean absolute difference, in [-1, 1] pixels, between images 1 and 2, 3 and 4..."""
    stream = map(pixels, images)
    pairs = zip(stream, stream, strict=False)  # one iterator, so each pair takes the next two
    return float(np.mean([float(F.l1_loss(a, b)) for a, b in pairs]))


def shape_scores(images: Tensor, labels: Tensor, modes: list[Any]) -> dict[str, float]:
    """An image matches its caption if the nearest of many true shapes, in all places and sizes,
    has the caption's colour and shape, and leaves under a quarter of an empty picture's error.
    Of a caption's modes, those with a match are found, and exp(entropy) are in effective use."""

    def shapes_at(places: list[Any]) -> Tensor:  # (captions x places, pixels), caption by caption
        return pixels(torch.stack([read_square(e, 32) for e in make_shapes(places)])).flatten(1)

    x = F.adaptive_avg_pool2d(pixels(images.cpu()), 32).flatten(1)
    places = list(product(range(36, 93, 7), range(36, 93, 7), range(20, 45, 6)))
    true = shapes_at(places)
    nearest, background = kmeans.nearest(x, true), true[0, 0]
    empty_error = (true[nearest] - background).square().sum(dim=1)
    clear = kmeans.squared_errors(x, true, nearest) < empty_error / 4
    matches = clear & (nearest // len(places) == labels)
    drawn = F.one_hot(kmeans.nearest(x, shapes_at(modes)) % len(modes), len(modes))
    counts = torch.stack([drawn[matches & (labels == i)].sum(dim=0) for i in labels.unique()])
    found = (counts > 0).sum(dim=1).float()
    entropy = torch.special.entr(F.normalize(counts.float(), p=1)).sum(dim=1)
    return {
        "match": float(matches.float().mean()),
        "modes": float(found.mean()),
        "effective_modes": float(entropy.exp().minimum(found).mean()),  # 0 with no match at all
    }


def inception_scores(run: Run, data: Data, options: Options) -> dict[str, Any]:
    """Samples of test captions against test images, beside training images against the same."""
    config, model, count = run.settings, run.model, options.fid_samples
    if count is None and config.preset == "paper":
        count = 30_000
    elif count is None:
        count = 0 if data.source.kind == "shapes" else 500
    if count < 10 or min(len(data.train), len(data.test)) < 6:
        return {"method": "FID is missing: it takes --fid-samples 10 or more, and 6 test images"}
    try:
        net = metrics.Inception(options.network, str(model.device))
    except ValueError as error:
        return {"method": f"FID is missing: {error}, then use --evaluate"}

    def features(examples: list[Example], split: str) -> Tensor:
        chosen = [examples[i] for i in metrics.shuffled(len(examples))[:count]]
        images = metrics.in_parallel(
            partial(read_square, size=model.size, crop=config.crop), chosen
        )
        key = f"{NAME} {data.content} {split} {model.size} {config.crop} {len(chosen)}"
        return net.remembered(metrics.counted(images, len(chosen), f"Inception, {split}"), key)

    real, other = features(data.test, "test"), features(data.train, "train")
    _, captions = pick(data.test, count)
    images = generate(model, captions, config.test_words)
    fake = net.features(metrics.counted(images, count, "Inception"))
    return {
        "method": f"FID to coverage: {count:,} samples against {len(real):,} test images, in "
        f"Inception-v3 ({options.network}). Real: {len(other):,} training images against the same.",
        "model": metrics.image_scores(real, fake),
        "real": metrics.image_scores(real, other),
    }


def evaluate(run: Run, data: Data, options: Options, seed: int = 0) -> dict[str, Any]:
    torch.manual_seed(seed)
    config, model, count = run.settings, run.model, min(2000, 10 * len(data.test))
    chosen, captions = pick(data.test, count)
    tokens = tokenize(captions, model, config.test_words)
    tokens = tokens[[captions.index(caption) for caption in captions]]  # one cut of a long caption
    labels = torch.tensor([example.label for example in chosen])
    draw = partial(generate, model, words=config.test_words)
    read = partial(read_square, size=model.size, crop=config.crop)
    twice = [caption for caption in captions[: count // 4] for _ in range(2)]
    alike = [data.test[i] for i in metrics.shuffled(len(data.test))[:1000]]
    alike.sort(key=lambda example: example.label)
    fake = {
        "r_precision": r_precision(model, draw(captions), tokens, labels),
        "diversity": diversity(metrics.counted(draw(twice), len(twice), "Diversity")),
    }
    real = {
        "r_precision": r_precision(model, map(read, chosen), tokens, labels),
        "diversity": diversity(map(read, alike)),
    }
    method = f"R-precision: {count:,} test captions, by the run's own encoders. Diversity: "
    method += f"{count // 4:,} pairs with one caption; real pairs share a class, if any do.\n"
    if data.source.kind == "shapes":
        modes = MODES[data.source.version]
        fake |= shape_scores(torch.stack([*draw(captions)]), labels, modes)
        real |= shape_scores(torch.stack([*map(read, chosen)]), labels, modes)
        method += f"Match and modes (of {len(modes)} a caption): {count:,} images.\n"
    scores = inception_scores(run, data, options)
    fake, real = fake | scores.get("model", {}), real | scores.get("real", {})
    return {"method": method + scores["method"], "model": fake, "real": real}


# ---- 8. Plots ------------------------------------------------------------------------------------


def symbols(run: Run) -> str:
    return f"λ = {run.settings.lambda_ms:g}"


def show_rows(ax: Any, images: Tensor, columns: int, captions: list[str]) -> None:
    """uint8 images in a grid, with a caption to the left of each row."""
    grid = make_grid(images.cpu(), nrow=columns, padding=1, pad_value=255).permute(1, 2, 0)
    ax.imshow(grid.numpy(), interpolation="nearest")
    places = (np.arange(len(captions)) + 0.5) * (images.shape[2] + 1)
    texts = [textwrap.fill(caption, 30, max_lines=4) for caption in captions]
    ax.set_yticks(places, texts, size=8, parse_math=False)
    ax.set_xticks([])


def preview(run: Run, name: str = "preview.png") -> None:
    """Eight test captions, each drawn eight times, always from the same noise."""
    if run.pretraining:
        return
    torch.manual_seed(0)
    captions = run.captions[:8]
    eight_each = [caption for caption in captions for _ in range(8)]
    images = torch.stack([*generate(run.model, eight_each, run.settings.test_words)])
    with figure(run, name, (10, 6.8)) as ax:
        show_rows(ax, images, 8, captions)


def plot_stages(run: Run, caption: str) -> None:
    """One caption through the three stages, and where each memory reads each of its words."""
    model = run.model
    words = model.known_words(caption)
    drawing = draw_captions(model, [caption], len(words))
    with figure(run, "stages.png", (9, 3.6), panels=3) as axes:
        for ax, images in zip(axes, drawing.images, strict=True):
            show_rows(ax, to_bytes(images), 1, [])
            ax.set_title(f"{images.shape[3]} px")
        ax.figure.suptitle(textwrap.shorten(caption, 100), parse_math=False)
    maps = [F.interpolate(attention, model.size)[0].cpu() for attention in drawing.attention]
    read = (maps[0] + maps[1]).mean(dim=(1, 2))  # (T,) how much each word is read
    most = sorted(read.topk(min(8, len(words))).indices.tolist())
    with figure(run, "attention.png", (9, 3.2)) as ax:
        sheet = make_grid(torch.cat([m[most, None] for m in maps]), len(most), 1, pad_value=1)[0]
        ax.figure.colorbar(ax.imshow(sheet.numpy(), "cividis", vmin=0), label="attention")
        places = (np.arange(max(len(most), 2)) + 0.5) * (model.size + 1)
        ax.set_xticks(places[: len(most)], [words[i] for i in most], parse_math=False)
        ax.set_yticks(places[:2], ["memory 1", "memory 2"])


# ---- 9. Commands ---------------------------------------------------------------------------------


def execute(options: Options, given: dict[str, Any]) -> None:
    """Start, resume, score or sample a run. `given` holds the settings that were typed."""
    if options.prompt is not None and not options.sample:
        fail("--prompt goes with --sample N")
    if options.sample or options.evaluate:
        if RANKS > 1:
            fail("--sample and --evaluate use one process; run them without torchrun")
        return use_run(options, given)
    with ranks(options, options.data):
        if options.resume:
            run = reopen(options, given)
            data = open_data(options, run.data)
        else:
            if options.published:
                given.setdefault("preset", "paper")
            data = open_data(options)
            config = configure(data.source.kind, **given)
            run = new_run(config, data, options.out, options.device, options.published)
        train(run, data, options.checkpoint_every, options.eager)
        if RANK == 0:
            finish(run, data, options, run.settings.seed)


def use_run(options: Options, given: dict[str, Any]) -> None:
    """--sample or --evaluate, on a saved run or on the released generator."""
    data = None
    if options.published:
        source, parts = Source("DM-GAN's released weights"), ["text_encoder", "dmgan"]
        if options.evaluate:
            data = open_data(options)
            source, parts = data.source, [*parts, "image_encoder"]
        config = configure(source.kind, **{"preset": "paper"} | given)
        config, model = load_published(options.published, config, parts)
        run = Run(config, source, model.to(options.device), [], unused_folder(options.out), steps=0)
        if data:
            _, run.captions = pick(data.test, 100)
    else:
        run = reopen(options, given)
        if run.pretraining:
            fail(f"the run in {run.out} has not trained a generator yet; use --resume")
    seed = given.get("seed", run.settings.seed)
    if options.sample:
        save_samples(run, options.sample, seed, options.prompt)
    else:
        finish(run, data or open_data(options, run.data), options, seed)


def finish(run: Run, data: Data, options: Options, seed: int) -> None:
    save_scores(run, score(run, partial(evaluate, run, data, options), seed))
    preview(run, "figure2_samples.png")
    plot_stages(run, run.captions[0])
    print(f"Checkpoint, scores and figures are in {run.out}")


def save_samples(run: Run, count: int, seed: int, prompt: str | None) -> None:
    """Draw the prompt, or else the test captions that the run has kept."""
    model, pool, length = run.model, run.captions, run.settings.test_words
    if count * 3 * model.size**2 > 2**31:
        fail(f"--sample is limited to 2 GiB: {2**31 // (3 * model.size**2):,} images of this size")
    if prompt is not None:
        words = split_words(prompt, model.version)
        if unknown := [word for word in words if word not in model.vocabulary]:
            print("Not in the vocabulary, so left out:", ", ".join(dict.fromkeys(unknown)))
        pool, length = [prompt], len(words)
        if not 0 < len(words) - len(unknown) <= 100:
            example = max(model.vocabulary)
            fail(f"--prompt needs 1 to 100 words that the run knows, such as {example!r}")
    if not pool:
        fail("say what to draw with --prompt")
    torch.manual_seed(seed)
    captions = [pool[i] for i in torch.randint(len(pool), (count,)).tolist()]
    images = metrics.counted(generate(model, captions, length), count, "Drawing")
    samples = torch.stack([*images]).cpu()
    with metrics.whole_file(run.out / "samples.npz") as file:
        np.savez(file, samples=samples, captions=captions)
    with figure(run, "samples.png", (7, 1 + 0.82 * math.ceil(min(count, 64) / 8))) as ax:
        show_rows(ax, samples[:64], 8, [])
        ax.set_title(textwrap.shorten(prompt or "Test captions", 70), parse_math=False)
    plot_stages(run, captions[0])
    print(f"Wrote samples.npz, samples.png, stages.png and attention.png in {run.out}")


def load_published(folder: Path, config: Config, parts: list[str]) -> tuple[Config, DMGAN]:
    """AttnGAN's encoders and DM-GAN's generator. Word numbers must come from captions.pickle."""
    with explained(f"cannot use {folder} as --published", "It takes one data set's files"):
        with published_file(folder, "captions").open("rb") as file:
            words = PlainUnpickler(file, encoding="latin1").load()[2]
        load = partial(torch.load, map_location="cpu", weights_only=True)
        weights = {part: load(published_file(folder, part)) for part in parts}
        if "h_net2.residual.2.block.0.weight" in weights.get("dmgan", {}):  # COCO's has three
            config = replace(config, blocks=3)
        model = DMGAN(config, [str(words[i]) for i in range(1, len(words))])
        for part in parts:
            load_in_order(model.average if part == "dmgan" else getattr(model, part), weights[part])
    return config, model


def published_file(folder: Path, part: str) -> Path:
    files = [f for f in metrics.find_files(folder, {".pth", ".pickle"}) if part in f.name.lower()]
    if len(files) != 1:
        raise ValueError(f"need one file with {part} in its name, found {len(files)}")
    return files[0]


class PlainUnpickler(pickle.Unpickler):
    """Reads lists, dicts, numbers and text. It can import nothing, so it can run nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"the pickle asks for code ({module}.{name})")


def load_in_order(net: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load weights that have other names but the same order. A 1x1 convolution fits a Linear."""
    own = [values for name, values in net.state_dict().items() if "num_batches" not in name]
    given = [values for name, values in weights.items() if "num_batches" not in name]
    if [v.squeeze().shape for v in own] != [v.squeeze().shape for v in given]:
        raise ValueError(f"its weights do not fit this {type(net).__name__}")
    for target, values in zip(own, given, strict=True):
        target.copy_(values.reshape(target.shape))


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
