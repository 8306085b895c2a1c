"""DM-GAN's generator written plainly, layer by layer, as the baseline for dmgan_ms.Generator.

Its weights are in the released order, so dmgan_ms.load_in_order copies them into ours.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn


def conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def gated(inputs: int, outputs: int) -> list[nn.Module]:
    return [conv(inputs, 2 * outputs), nn.BatchNorm2d(2 * outputs), nn.GLU(dim=1)]


def up(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), *gated(inputs, outputs))


def project(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 1), nn.ReLU())


class Stage(nn.Module):
    def __init__(self, text: int, n: int, blocks: int) -> None:
        super().__init__()
        self.a, self.b = nn.Conv1d(text, 1, 1, bias=False), nn.Conv1d(n, 1, 1, bias=False)
        self.m_r, self.m_w = project(n, 2 * n), project(text, 2 * n)
        self.key, self.value = project(2 * n, n), project(2 * n, n)
        self.gate = nn.Conv2d(2 * n, 1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(*gated(2 * n, 2 * n), conv(2 * n, 2 * n), nn.BatchNorm2d(2 * n))
            for _ in range(blocks)
        )
        self.up, self.to_image = up(2 * n, n), conv(n, 3)

    def forward(self, x: Tensor, words: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """words: (B, D, T). Returns the next features and their image."""
        pooled = x.detach().flatten(2).mean(dim=2, keepdim=True)
        g = (self.a(words) + self.b(pooled)).sigmoid()
        memory = g * self.m_w(words) + (1 - g) * self.m_r(pooled)
        scores = (x.flatten(2).mT @ self.key(memory)).masked_fill(~mask[:, None], -torch.inf)
        read = (self.value(memory) @ scores.softmax(dim=2).mT).view_as(x)
        h = self.gate(torch.cat([x, read], dim=1)).sigmoid()
        response = h * read + (1 - h) * x
        x = torch.cat([response, response], dim=1)
        for block in self.blocks:
            x = x + block(x)
        x = self.up(x)
        return x, self.to_image(x).tanh()


class Generator(nn.Module):
    def __init__(self, text: int, noise: int, n: int, blocks: int) -> None:
        super().__init__()
        self.condition = nn.Sequential(nn.Linear(text, 4 * noise), nn.GLU())
        self.initial = nn.Sequential(
            nn.Linear(2 * noise, 512 * n, bias=False), nn.BatchNorm1d(512 * n), nn.GLU(),
            nn.Unflatten(1, (16 * n, 4, 4)),
            *(up(a * n, b * n) for a, b in pairwise([16, 8, 4, 2, 1])),
        )  # fmt: skip
        self.to_image = conv(n, 3)
        self.stages = nn.ModuleList(Stage(text, n, blocks) for _ in range(2))

    def forward(self, text: tuple[Tensor, ...], z: Tensor, epsilon: Tensor) -> tuple[list[Tensor]]:
        words, sentence, mask = text
        mean, log_variance = self.condition(sentence).chunk(2, dim=1)
        x = self.initial(torch.cat([mean + epsilon * (log_variance / 2).exp(), z], dim=1))
        images = [self.to_image(x).tanh()]
        for stage in self.stages:
            x, image = stage(x, words.mT, mask)
            images.append(image)
        return (images,)
