"""Text to image with DM-GAN and a mode-seeking loss.

Paper: "Improving Training of Text-to-image Model Using Mode-seeking Function". A generator given a
caption tends to ignore its noise and draw one picture per caption. So draw each caption twice, and
fine the generator when the two pictures are alike (Eq. 5). The paper leaves the networks to DM-GAN
(Zhu et al. 2019) and AttnGAN (Xu et al. 2018); we follow what their released code computes.

    python dmgan_ms.py                                       coloured shapes, minutes on a CPU
    python dmgan_ms.py --data birds --lambda-ms 1.5          CUB, COCO or your own captions
    python dmgan_ms.py --data birds --preset paper           section 3.2 as printed
    python dmgan_ms.py --sample 16 --prompt "a small red bird" --out runs/NAME
    torchrun --nproc-per-node 4 dmgan_ms.py --data birds     several GPUs

Shapes: B captions, T words, D text features, N image features, P pixels or regions.
"""

import argparse
import copy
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
import time
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache, partial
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
from torchvision.transforms.functional import pil_to_tensor
from torchvision.utils import make_grid

import kmeans
import metrics

Args = argparse.Namespace
Run = dict[str, Any]  # a checkpoint: settings, data, step, weights, optimisers and log

# ---- Settings ------------------------------------------------------------------------------------

SETTINGS: dict[str, tuple[Any, Any, tuple[Any, ...], str]] = {
    # flag: (fast, paper, range or choices, meaning). A * marks a value from the released code.
    "lambda_ms": (1.0, 1.0, (0.0, 1e3), "weight of the mode-seeking loss; 0 is plain DM-GAN"),
    "lambda_kl": (1.0, 1.0, (0.0, 1e3), "weight of the conditioning augmentation's loss"),
    "lambda_damsm": (0.02, 5.0, (0.0, 1e3), "weight of the DAMSM loss"),
    "size": ("64", "256", ("32", "64", "128", "256"), "pixels a side at the last of three stages"),
    "crop": (1.0, 64 / 76, (0.5, 1.0), "share of an image's shorter side that is kept*"),
    "width": (16, 64, (1, 128), "N, the generator's channels"),
    "width_d": (16, 32, (1, 128), "the discriminators' base number of channels*"),
    "gain": (16.0, 1.0, (0.0, 1e3), "multiplies the images that the discriminators see"),
    "blocks": (1, 2, (1, 8), "residual blocks in each memory stage*"),
    "noise": (32, 100, (1, 1024), "size of z, and of the condition c*"),
    "text_width": (32, 128, (1, 512), "the LSTM's size in each direction: D / 2"),
    "embedding": (64, 300, (1, 1024), "size of a word's embedding*"),
    "image_encoder": ("small", "inception", ("small", "inception"), "DAMSM's image network"),
    "words": (18, 18, (1, 100), "most words of a caption in training*"),
    "damsm_words": (18, 18, (1, 100), "the same in pre-training*"),
    "test_words": (25, 25, (1, 100), "the same in evaluation*"),
    "damsm_steps": (1500, 36_800, (1, 10**8), "pre-training; 36,800 is 200 epochs of CUB*"),
    "steps": (16_000, None, (1, 10**8), "generator updates"),
    "epochs": (None, 600, (1, 10**4), "or this many passes over the images"),
    "batch_size": (8, 5, (2, 256), "captions per step and rank; each is drawn twice"),
    "lr": (2e-3, 2e-4, (0.0, 1e3), "the generator's learning rate"),
    "lr_d": (2e-3, 2e-4, (0.0, 1e3), "the discriminators' learning rate"),
    "adam_beta1": (0.0, 0.5, (0.0, 0.9999), "Adam's momentum"),
    "adam_beta2": (0.99, 0.999, (0.0, 0.9999), "Adam's memory of gradient sizes"),
    "cooldown": (0.5, 0.0, (0.0, 1.0), "last share of the run, over which the rates fall"),
    "average": (400, 1000, (1, 10**6), "sample from G averaged over about this many steps*"),
    "seed": (0, 0, (0, 2**32), "of the run; with --sample or --evaluate, of the draw"),
}
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {  # (preset, kind of data): other defaults
    ("paper", "coco"): {"lambda_damsm": 50.0, "blocks": 3, "batch_size": 8, "epochs": 120}
    | {"words": 12, "damsm_words": 15, "test_words": 20, "damsm_steps": 172_400},
    ("fast", "shapes"): {"size": "32", "steps": 3000, "damsm_steps": 300, "width_d": 8, "noise": 8}
    | {"lr": 0.015, "lr_d": 0.004, "lambda_damsm": 0.1, "average": 200, "gain": 4.0}
    | {"words": 4, "damsm_words": 4, "test_words": 4},
}
NAME, FORMAT = "dmgan_ms", 1  # stamped on checkpoints
RANK = int(os.environ.get("RANK", 0))  # set by torchrun; only rank 0 prints and writes

# ---- Data ----------------------------------------------------------------------------------------

DATA_HELP = (
    "a folder that holds CUB with its captions, or COCO with its caption files, or images with "
    "a .txt of captions beside each (default: coloured shapes)"
)
CUB_TEST_CLASSES = {  # the split of the text-to-image papers, which is not CUB's own
    1, 4, 6, 8, 9, 14, 23, 29, 31, 33, 34, 35, 36, 37, 38, 43, 49, 51, 53, 66, 72, 79, 83, 84, 86,
    91, 95, 96, 98, 101, 102, 103, 112, 114, 119, 121, 130, 135, 138, 147, 156, 163, 165, 166, 180,
    183, 185, 186, 187, 197,
}  # fmt: skip
PAINTS = {"red": "#d33", "green": "#3b4", "blue": "#36d", "yellow": "#dd3", "white": "#ddd"}
SHAPES = ["circle", "square", "triangle", "cross"]
MODES = list(product([42, 86], [42, 86], [26, 38]))  # x, y and radius, of 128 pixels


class Example(NamedTuple):
    image: Path | Image.Image  # a file is read each time that it is needed
    captions: list[str]
    label: int  # images of one class are not each other's mismatches
    box: tuple[int, ...] | None = None  # x, y, width, height
    crop: float = 1  # share of the shorter side that is kept


class Data(NamedTuple):
    train: list[Example]
    test: list[Example]
    about: dict[str, Any]  # what a run records of it


class Batch(NamedTuple):
    images: Tensor  # (B, 3, size, size) in [-1, 1]
    tokens: Tensor  # (B, T), padded with 0
    labels: Tensor  # (B,)


def pixels(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1], the range of the generators' tanh."""
    return images.div(127.5).sub_(1)


def draw_shape(color: str, shape: str, x: int, y: int, r: int) -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "#222"))
    if shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], PAINTS[color])
    else:
        paint = pen.ellipse if shape == "circle" else pen.rectangle
        for a, b in [(r, r / 3), (r / 3, r)] if shape == "cross" else [(r, r)]:
            paint((x - a, y - b, x + a, y + b), PAINTS[color])
    return image


def make_shapes(places: list[Any] = MODES) -> Iterator[Example]:
    """Each colour and shape in each place and size, about which the captions say nothing."""
    for label, (color, shape) in enumerate(product(PAINTS, SHAPES)):
        captions = [f"a {color} {shape}", f"the {shape} is {color}", f"one {shape} in {color}"]
        yield from (Example(draw_shape(color, shape, *place), captions, label) for place in places)


def split_words(caption: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", caption).lower())


def read_lines(file: Path) -> list[str]:
    """The lines that hold a word."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as that") from None
    return [line.strip() for line in lines if re.search(r"\w", line)]


def need(files: dict[Any, Path], key: Any, what: str) -> Path:
    if key not in files:
        raise ValueError(f"{what} is missing")
    return files[key]


def read_cub(files: list[Path], boxes_file: Path) -> tuple[list[Example], list[Example]]:
    """images.txt lists `id class/name.jpg`, and the captions are in some `class/name.txt`."""
    named = {f"{file.parent.name}/{file.name}".lower(): file for file in files}
    boxes = {line.split()[0]: line.split()[1:] for line in read_lines(boxes_file)}
    splits: tuple[list[Example], list[Example]] = ([], [])
    listing = need(named, f"{boxes_file.parent.name}/images.txt".lower(), "images.txt")
    for line in read_lines(listing):
        try:
            number, name = line.lower().replace("\\", "/").split(maxsplit=1)
            text, label = name.rsplit(".", 1)[0] + ".txt", int(name.split(".")[0])
            x, y, w, h = (int(float(value)) for value in boxes[number])
        except (ValueError, KeyError, OverflowError):
            wanted = f"`id 001.class/name.jpg`, with `id x y width height` in {boxes_file.name}"
            raise ValueError(f"images.txt has {line[:80]!r}; each line must be {wanted}") from None
        captions = read_lines(need(named, text, f"the caption file {text}"))[:10]
        example = Example(need(named, name, name), captions, label, (x, y, w, h))
        splits[label in CUB_TEST_CLASSES].append(example)
    return splits


def coco_files(year: str) -> list[str]:
    return [f"captions_train{year}.json", f"captions_val{year}.json"]


def read_coco(files: list[Path], year: str) -> list[list[Example]]:
    named, splits = {file.name.lower(): file for file in files}, []
    for name in coco_files(year):
        try:
            content = json.loads(need(named, name, "it").read_bytes())
            captions: dict[int, list[str]] = defaultdict(list)
            for row in content["annotations"]:
                captions[row["image_id"]] += [row["caption"]] * bool(split_words(row["caption"]))
            images = {row["id"]: row["file_name"].lower() for row in content["images"]}
            splits.append(
                [Example(need(named, f, f), captions[i][:5], i) for i, f in images.items()]
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{name}: {type(error).__name__}, {error}") from error
    return splits


def read_folder(files: list[Path]) -> tuple[list[Example], list[Example]]:
    """Each image's captions are the lines of the .txt beside it. Every tenth image is for tests."""
    texts = {(f.parent, f.stem.lower()): f for f in files if f.suffix.lower() == ".txt"}
    splits: tuple[list[Example], list[Example]] = ([], [])
    for i, file in enumerate(f for f in files if f.suffix.lower() in metrics.SUFFIXES):
        text = need(texts, (file.parent, file.stem.lower()), str(file.with_suffix(".txt")))
        splits[i % 10 == 9].append(Example(file, read_lines(text), i))
    return splits


def load_data(path: Path | None, device: str) -> Data:
    """List the images and captions. The images stay on disk until a batch needs them."""
    kind, train, test = "shapes", *[[] if path else [*make_shapes()]] * 2
    if path:
        files = metrics.find_files(path := path.resolve(), metrics.SUFFIXES | {".txt", ".json"})
        boxes = [file for file in files if file.name.lower() == "bounding_boxes.txt"]
        names = {file.name.lower() for file in files}
        years = [year for year in ("2014", "2017") if names.intersection(coco_files(year))]
        if len(boxes) + len(years) > 1:
            raise ValueError("it holds more than one data set, or COCO of two years")
        if boxes:
            kind, (train, test) = "cub", read_cub(files, boxes[0])
        elif years:
            kind, (train, test) = "coco", read_coco(files, years[0])
        else:
            kind, (train, test) = "folder", read_folder(files)
    if len(train) < 2 or len(test) < 2:
        found = f"found {len(train)} and {len(test)}"
        raise ValueError(f"need 2 training and 2 test images (20 in a plain folder), {found}")
    checksum = 0
    for image, captions, label, box, _ in train + test:
        if not captions:
            raise ValueError(f"{image} has no caption")
        size = image.stat().st_size if isinstance(image, Path) else 0
        checksum = zlib.crc32(repr((size, captions, label, box)).encode(), checksum)
    about = {"name": path.name if path else kind, "path": path and str(path), "kind": kind}
    return Data(train, test, about | {"samples": len(train), "checksum": checksum})


def read_square(example: Example, size: int, jitter: list[float] | None = None) -> Tensor:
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
    side = min(image.size) * example.crop
    left, top = across * (image.width - side), down * (image.height - side)
    square = (left, top, left + side, top + side)
    image = image.resize((size, size), Image.Resampling.BILINEAR, square)
    return pil_to_tensor(image).flip(2) if mirror > 0.5 else pil_to_tensor(image)


def tokenize(captions: list[str], vocabulary: dict[str, int], most: int) -> Tensor:
    """(B, most) word numbers, padded with 0. A longer caption keeps a random subset, in order."""
    tokens = torch.zeros(len(captions), most, dtype=torch.long)
    for row, caption in zip(tokens, captions, strict=True):
        known = torch.tensor([vocabulary[w] for w in split_words(caption) if w in vocabulary])
        if len(known) == 0:  # only with --published
            fail(f"the vocabulary has no word of the caption {caption!r}; reword it")
        row[: len(known)] = known[torch.randperm(len(known))[:most].sort().values]
    return tokens


def pick(examples: list[Example], count: int) -> tuple[list[Example], list[str]]:
    """Random examples, and a random caption of each."""
    chosen = [examples[i] for i in torch.randint(len(examples), (count,)).tolist()]
    draws = zip(chosen, torch.randint(2**30, (count,)).tolist(), strict=True)
    return chosen, [example.captions[n % len(example.captions)] for example, n in draws]


def draw_batch(examples: list[Example], model: "DMGAN", count: int, size: int, words: int) -> Batch:
    chosen, captions = pick(examples, count)
    crops = list(zip(chosen, [size] * count, torch.rand(count, 3).tolist(), strict=True))
    with explained("the data changed during the run", "Restore it, then use --resume"):
        images = torch.stack([*metrics.in_parallel(lambda crop: read_square(*crop), crops)])
    images = pixels(images.to(model.device, memory_format=torch.channels_last))
    tokens = tokenize(captions, model.vocabulary, words).to(model.device)
    return Batch(images, tokens, torch.tensor([e.label for e in chosen], device=model.device))


# ---- Networks ------------------------------------------------------------------------------------
# Layers are declared in the order of the released checkpoints, which load_in_order relies on.


class Text(NamedTuple):
    words: Tensor  # (B, T, D), zero at padding
    sentence: Tensor  # (B, D)
    mask: Tensor  # (B, T), true at words


class TextEncoder(nn.Module):
    """A bidirectional LSTM, as two plain ones: packed sequences would need lengths on the host."""

    def __init__(self, vocabulary: int, embedding: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(vocabulary, embedding), nn.Dropout(0.5))
        self.ahead, self.back = (nn.LSTM(embedding, width, batch_first=True) for _ in range(2))
        nn.init.uniform_(next(self.embedding.parameters()), -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Text:
        mask, x, places = tokens > 0, self.embedding(tokens), tokens.shape[1]
        order = (mask.sum(dim=1, keepdim=True) - 1 - torch.arange(places, device=x.device)) % places

        def reverse(values: Tensor) -> Tensor:  # each caption's words; its padding stays behind
            return values.gather(1, order[..., None].expand_as(values))

        ahead, back = self.ahead(x)[0], reverse(self.back(reverse(x))[0])
        sentence = torch.cat([reverse(ahead)[:, 0], back[:, 0]], dim=1)  # the two final states
        return Text(torch.cat([ahead, back], dim=2) * mask[..., None], sentence, mask)


class ImageEncoder(nn.Module):
    """(B, 3, H, W) -> regions (B, P, D) and a code for the whole image (B, D)."""

    def __init__(self, text: int, size: int, inception: bool = False) -> None:
        super().__init__()
        self.size, self.inception = 299 if inception else size, inception
        if inception:  # frozen; its regions are the 17x17 cells of Mixed_6e
            layers = list(metrics.inception_layers(None).children())
            self.early, self.late = nn.Sequential(*layers[:15]), nn.Sequential(*layers[15:18])
            widths = [768, 2048]
        else:  # trained with the text encoder; its regions are 4x4
            layers, widths = [], [3, *(min(16 * 2**i, 128) for i in range(size.bit_length() - 3))]
            for a, b in pairwise(widths):
                layers += [nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
            self.early = nn.Sequential(*layers)
            self.late = nn.Sequential(nn.Conv2d(b, 128, 3), nn.ReLU())
            widths = [b, 128]
        self.regions, self.code = nn.Linear(widths[0], text, bias=False), nn.Linear(widths[1], text)
        for layer in (self.regions, self.code):
            nn.init.uniform_(layer.weight, -0.1, 0.1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[3] != self.size:
            x = F.interpolate(x, self.size, mode="bilinear", align_corners=True)
        x = self.early(x.contiguous(memory_format=torch.channels_last))
        return self.regions(x.flatten(2).mT), self.code(self.late(x).mean(dim=(2, 3)))


class GLU(nn.Module):
    """The first half of the channels, gated by the sigmoid of the second."""

    def forward(self, x: Tensor) -> Tensor:
        return F.glu(x.movedim(1, -1)).movedim(-1, 1)  # keeps gradients channels-last too


class Up(nn.Module):
    """Nearest x2, 3x3 convolution, BatchNorm, GLU.

    After doubling, a 3x3 window covers only 2x2 distinct pixels. Adding up the weights that meet
    the same pixel gives a 4x4 transposed convolution with the same output for 4/9 of the work.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Conv2d(inputs, 2 * outputs, 3).weight
        self.after = nn.Sequential(nn.BatchNorm2d(2 * outputs), GLU())
        sums = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])  # along one axis
        self.sums = nn.Buffer(torch.kron(sums, sums), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        taps = self.weight.flatten(2).permute(1, 2, 0).contiguous()  # (inputs, 9, outputs)
        kernel = (self.sums @ taps).unflatten(1, (4, 4)).movedim(3, 1)  # channels-last, like x
        return self.after(F.conv_transpose2d(x, kernel, stride=2, padding=1))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Conv2d(width, 2 * width, 3).weight
        self.after = nn.Sequential(
            nn.BatchNorm2d(2 * width), GLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        weight, skip = self.weight, x
        if x.shape[1] < weight.shape[1]:  # x stands for [x, x]: add the weights' halves instead
            weight, skip = torch.add(*weight.chunk(2, dim=1)), torch.cat([x, x], dim=1)
        return self.after(F.conv2d(x, weight, padding=1)).add_(skip)


class Memory(nn.Module):
    """Section 3's dynamic memory: each pixel fetches the words that it needs."""

    def __init__(self, text: int, width: int) -> None:
        super().__init__()
        self.word_gate, self.image_gate = (nn.Linear(n, 1, bias=False) for n in (text, width))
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
        # Key addressing. The release hands most pixels another caption's mask; we do not.
        scores = self.key(memory).relu() @ cells.mT  # (B, T, P)
        attention = scores.masked_fill(~text.mask[..., None], -math.inf).softmax(dim=1)
        # Value reading, and the response gate. The paper says concatenation; the release blends.
        read = attention.mT @ self.value(memory).relu()  # (B, P, N)
        gate = self.response_gate(torch.cat([cells, read], dim=2)).sigmoid()
        response = (cells + gate * (read - cells)).unflatten(1, x.shape[2:])
        return response.movedim(3, 1), attention.unflatten(2, x.shape[2:])


class Stage(nn.Module):
    """Refinement: consult the memory, double the size, and show the result as an image."""

    def __init__(self, text: int, width: int, blocks: int) -> None:
        super().__init__()
        self.memory = Memory(text, width)
        self.body = nn.Sequential(
            *(Residual(2 * width) for _ in range(blocks)), Up(2 * width, width)
        )
        self.to_image = nn.Conv2d(width, 3, 3, 1, 1, bias=False)


class Drawing(NamedTuple):
    images: list[Tensor]  # of the three stages, (B, 3, H, H) in [-1, 1]
    attention: list[Tensor]  # of the two memories, (B, T, H, H)
    mean: Tensor  # of the condition
    log_variance: Tensor


class Generator(nn.Module):
    """Figure 1: a rough image from the sentence and z, refined twice with the words."""

    def __init__(self, text: int, noise: int, width: int, blocks: int, size: int) -> None:
        super().__init__()
        ups = size.bit_length() - 5  # from 4x4 to size / 4, and from 16 N channels to N
        widths = [round(width * 16 ** (1 - i / ups)) for i in range(ups + 1)]
        self.condition = nn.Sequential(nn.Linear(text, 4 * noise), nn.GLU())
        self.stem = nn.Sequential(
            nn.Linear(2 * noise, 32 * widths[0], bias=False), nn.BatchNorm1d(32 * widths[0]),
            nn.GLU(), nn.Unflatten(1, (-1, 4, 4)),
        )  # fmt: skip
        self.body = nn.Sequential(*(Up(a, b) for a, b in pairwise(widths)))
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


class Discriminator(nn.Module):
    """One stage's judge. Is the image real? And is it real and true to its sentence?"""

    def __init__(self, text: int, width: int, size: int, gain: float = 1) -> None:
        super().__init__()
        self.gain = gain  # spectral norm caps each layer's slope, which leaves a narrow D faint

        def block(a: int, b: int, kernel: int) -> nn.Module:  # a kernel of 4 halves the size
            return nn.Sequential(
                spectral_norm(nn.Conv2d(a, b, kernel, kernel - 2, 1)), nn.LeakyReLU(0.2)
            )

        downs = size.bit_length() - 3  # to 4x4, where every trunk ends with 8 x width channels
        widths = [width * 2**i for i in range(max(4 - downs, 0), max(downs, 4))]
        self.trunk = nn.Sequential(
            *(block(a, b, 4) for a, b in pairwise([3, *widths])),
            *(block(a, a // 2, 3) for a in reversed(widths[4:])),
        )
        self.alone = nn.Conv2d(8 * width, 1, 4)
        self.paired = nn.Sequential(
            block(8 * width + text, 8 * width, 3), nn.Conv2d(8 * width, 1, 4)
        )

    def forward(self, x: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        """A logit per image, and one per sentence. Spare sentences meet the first images again."""
        x = self.trunk(self.gain * x.contiguous(memory_format=torch.channels_last))
        images = torch.cat([x, x[: len(sentences) - len(x)]])
        tiles = sentences[:, None, None].expand(-1, 4, 4, -1)
        pairs = torch.cat([images.movedim(1, 3), tiles], dim=3).movedim(3, 1)
        return self.alone(x).flatten(), self.paired(pairs).flatten()


class DMGAN(nn.Module):
    """All that a run learns."""

    def __init__(self, args: Args, vocabulary: list[str]) -> None:
        super().__init__()
        self.vocabulary = {word: i for i, word in enumerate(vocabulary, start=1)}  # 0 is padding
        self.noise, self.size, text = args.noise, int(args.size), 2 * args.text_width
        self.text_encoder = TextEncoder(len(vocabulary) + 1, args.embedding, args.text_width)
        self.image_encoder = ImageEncoder(text, self.size, args.image_encoder == "inception")
        self.generator = Generator(text, args.noise, args.width, args.blocks, self.size)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.discriminators = nn.ModuleList(
            Discriminator(text, args.width_d, self.size // n, args.gain) for n in (4, 2, 1)
        )
        for net in (self.text_encoder, self.image_encoder, self.average):
            net.eval()

    @property
    def device(self) -> torch.device:
        return self.generator.to_image.weight.device


# ---- Losses --------------------------------------------------------------------------------------
# Each is minimised. Discriminators give logits, so softplus(-t) = -log D and softplus(t) =
# -log(1 - D). The weights are the release's, which the paper's lambdas were chosen with.


def mode_seeking_loss(images: Tensor, z: Tensor) -> Tensor:
    """Eq. 5: the second half of the batch has the first half's conditions, with other noise.

    Eq. 1 adds the ratio itself, which would reward collapse. Like Mao et al. (2019), we add its
    reciprocal, with mean absolute differences over the whole batch.
    """
    (image_1, image_2), (z_1, z_2) = images.chunk(2), z.chunk(2)
    ratio = F.l1_loss(image_1, image_2) / F.l1_loss(z_1, z_2)
    return 1 / (ratio + 1e-5)


def generator_loss(alone: Tensor, paired: Tensor) -> Tensor:
    """Eq. 2, without its factor of 1/2: -log D(x) - log D(x, s)."""
    return F.softplus(-alone).mean() + F.softplus(-paired).mean()


def discriminator_loss(real: Iterable[Tensor], fake: Iterable[Tensor]) -> Tensor:
    """Eq. 3. `real` has two heads' logits. `fake` has a third, which the paper omits: real images
    with wrong sentences. Each of the two groups is averaged."""
    terms = [F.softplus(-t).mean() for t in real], [F.softplus(t).mean() for t in fake]
    return torch.stack(terms[0]).mean() + torch.stack(terms[1]).mean()


def kl_loss(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Eq. 4, as a mean over the dimensions rather than their sum."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()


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


def damsm_loss(regions: Tensor, codes: Tensor, text: Any, labels: Tensor) -> Tensor:
    """L_DAMSM of Eq. 1 (Xu et al. 2018): match words to regions, and sentences to images."""
    cosines = F.normalize(codes) @ F.normalize(text.sentence).T
    by_word = word_scores(regions, text.words, text.mask)
    return matching_loss(by_word, labels) + matching_loss(cosines, labels)


# ---- Training ------------------------------------------------------------------------------------

LOGGED = ("discriminator", "generator", "kl", "damsm", "mode_seeking")  # what a step returns


def train_step(model: DMGAN, optimizers: list[Any], batch: Batch, args: Args, step: int) -> Tensor:
    """Draw each caption twice, update the three discriminators, then the generator by Eq. 1."""
    b, (g_optimizer, d_optimizer, _) = len(batch.tokens), optimizers
    with torch.no_grad():
        text = model.text_encoder(batch.tokens)
    twice = Text(*(torch.cat([part, part]) for part in text))
    z = torch.randn(2 * b, args.noise, device=model.device)
    # A pair shares its condition c, as in Eq. 5. Otherwise G could meet L_ms while ignoring z.
    epsilon = torch.randn(b, args.noise, device=model.device).repeat(2, 1)
    fakes, _, mean, log_variance = parallel(model.generator)(twice, z, epsilon)

    d_loss = g_loss = z.new_zeros(())
    sentences = torch.cat([text.sentence, twice.sentence, text.sentence[1:]])  # the last are wrong
    for D, fake in zip(model.discriminators, fakes, strict=True):
        real = F.interpolate(batch.images, fake.shape[2:], mode="bilinear", antialias=True)
        alone, paired = parallel(D)(torch.cat([real, fake.detach()]), sentences)
        not_real = alone[b:], paired[b : 3 * b], paired[3 * b :]
        d_loss = d_loss + discriminator_loss((alone[:b], paired[:b]), not_real)
    descend(d_optimizer, d_loss)

    for D, fake in zip(model.discriminators, fakes, strict=True):
        g_loss = g_loss + generator_loss(*D(fake, twice.sentence))
    # Each half is matched alone, so that no caption is its own mismatch.
    halves = zip(*(part.chunk(2) for part in model.image_encoder(fakes[-1])), strict=True)
    first, second = (damsm_loss(regions, codes, text, batch.labels) for regions, codes in halves)
    damsm = (first + second) / 2
    kl, seeking = kl_loss(mean, log_variance), mode_seeking_loss(fakes[-1], z)
    loss = g_loss + args.lambda_kl * kl + args.lambda_damsm * damsm + args.lambda_ms * seeking
    descend(g_optimizer, loss)

    update_average(model.average, model.generator, rate=1 / min(1 + step / 8, args.average))
    return torch.stack([d_loss, g_loss, kl, damsm, seeking]).detach()


def pretrain_step(model: DMGAN, optimizer: Any, batch: Batch, epoch: int) -> Tensor:
    """Teach both encoders to match real images with their captions."""
    optimizer.param_groups[0]["lr"] = max(2e-3 * 0.98**epoch, 2e-4)
    model.text_encoder.train()
    model.image_encoder.train(not model.image_encoder.inception)  # frozen statistics stay frozen
    text = parallel(model.text_encoder)(batch.tokens)
    regions, codes = parallel(model.image_encoder)(batch.images)
    loss = damsm_loss(regions, codes, text, batch.labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.text_encoder.parameters(), 0.25)
    optimizer.step()
    model.text_encoder.eval()
    model.image_encoder.eval()
    return F.pad(loss.detach()[None], (3, 1))  # in its place among LOGGED


def train_both(model: DMGAN, data: Data, args: Args, run: Run, flags: Args) -> None:
    """Pre-train the encoders, unless that is done. Then train the GAN, with them frozen."""
    ranks, draw = int(os.environ.get("WORLD_SIZE", 1)), partial(draw_batch, data.train, model)
    nets = model.generator, *model.discriminators, model.image_encoder
    gan_step = sped_up(*nets) if flags.compile else train_step

    def pretrain(optimizers: list[Any], step: int) -> Tensor:
        batch = draw(48, model.image_encoder.size, args.damsm_words)
        return pretrain_step(model, optimizers[2], batch, step * 48 * ranks // len(data.train))

    def update(optimizers: list[Any], step: int) -> Tensor:
        batch = draw(args.batch_size, model.size, args.words)
        return gan_step(model, optimizers, batch, args, step)

    if "pretraining" in run:
        print(f"Pre-training the encoders in {flags.out}", flush=True)
        run["steps"] = args.damsm_steps
        train(model, pretrain, args, run, flags)
        print(f"DAMSM loss: {run['log'][0][4]:.2f} at first, {run['log'][-1][4]:.2f} at last")
        run |= {"step": 0, "log": [], "seconds": {"pretraining": run["seconds"]["training"]}}
        del run["pretraining"], run["optimizers"]
    print(f"Training in {flags.out}", flush=True)
    run["steps"] = args.steps or math.ceil(args.epochs * len(data.train) / args.batch_size / ranks)
    train(model, update, args, run, flags)


def new_model(data: Data, args: Args, run: Run, flags: Args) -> DMGAN:
    """Check the data, make the vocabulary, and start the weights as the release does."""
    if args.batch_size * args.width * (args.blocks + 2) * int(args.size) ** 2 > 2**30:
        fail("a step would need over 50 GB; lower --batch-size, --width or --size")
    everything = data.train + data.test
    captions = [caption for example in everything for caption in example.captions]
    with explained(f"cannot use {flags.data} as --data", "Every image is read before training"):
        sizes = metrics.in_parallel(lambda example: read_square(example, 16).shape, everything)
        list(metrics.counted(sizes, len(everything), "Checking images"))
    if flags.published:
        model = load_published(flags.published, args, run, ["text_encoder", "image_encoder"])
        tokenize(captions, model.vocabulary, 1)  # refuse now a caption with no known word
    else:
        words = {word for caption in captions for word in split_words(caption)}
        run |= {"vocabulary": sorted(words), "pretraining": True}
        model = DMGAN(args, run["vocabulary"])
        if model.image_encoder.inception:
            with explained("cannot start the image encoder", "Or use --image-encoder small"):
                net = metrics.inception_layers(metrics.download(metrics.NETWORKS["torchvision"]))
            encoder = model.image_encoder
            load_in_order(nn.Sequential(encoder.early, encoder.late), net.state_dict())
    for weight in [*model.generator.parameters(), *model.discriminators.parameters()]:
        if weight.ndim > 1:
            nn.init.orthogonal_(weight)
    for layer in model.generator.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.normal_(layer.weight, mean=1, std=0.02)
    nn.init.zeros_(model.generator.condition[0].bias)  # type: ignore[arg-type]
    return model.to(flags.device)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One update. Gradients are computed for this optimiser's weights only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, rate: float) -> None:
    """A GAN circles its goal rather than reaching it, so its mean weights beat its last ones.
    BatchNorm's statistics are averaged too: the last ones belong to the last weights."""
    means, values = ([*net.parameters(), *net.buffers()] for net in (average, live))
    for mean, value in zip(means, values, strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, rate)


def make_optimizers(model: Any, args: Args) -> list[Any]:
    """For G, for the three discriminators, and for pre-training the encoders."""
    adam = partial(torch.optim.Adam, betas=(args.adam_beta1, args.adam_beta2), fused=True)
    encoders = [*model.text_encoder.parameters(), *model.image_encoder.parameters()]
    damsm = adam([weight for weight in encoders if weight.requires_grad], betas=(0.5, 0.999))
    return [adam(model.generator.parameters()), adam(model.discriminators.parameters()), damsm]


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
def draw_captions(model: DMGAN, captions: list[str], words: int) -> Drawing:
    text = model.text_encoder(tokenize(captions, model.vocabulary, words).to(model.device))
    return model.average(text, *torch.randn(2, len(captions), model.noise).to(model.device))


def generate(model: DMGAN, captions: list[str], words: int) -> Iterator[Tensor]:
    """An image of each caption, (3, size, size) uint8, a few at a time."""
    few = 2**17 // model.size**2
    for start in range(0, len(captions), few):
        yield from to_bytes(draw_captions(model, captions[start : start + few], words).images[-1])


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().byte()


@torch.no_grad()
def r_precision(model: DMGAN, images: Iterable[Tensor], tokens: Tensor, labels: Tensor) -> float:
    """How often an image's own caption is nearer to it than 99 captions of other classes. The
    judges are the encoders of the DAMSM loss, so samples can score above real images."""
    texts = map(model.text_encoder, tokens.to(model.device).split(256))
    sentences = F.normalize(torch.cat([text.sentence for text in texts])).cpu()
    parts, images, hits = torch.arange(len(tokens)).split(20), iter(images), 0
    for rows in metrics.counted(parts, len(parts), "R-precision"):
        x = pixels(torch.stack([next(images) for _ in rows]).to(model.device))
        cosines = model.image_encoder(x)[1].cpu() @ sentences.T
        rivals = torch.multinomial((labels[rows, None] != labels) + 1e-12, 99, replacement=True)
        hits += int((cosines.gather(1, rows[:, None]) > cosines.gather(1, rivals)).all(dim=1).sum())
    return hits / len(tokens)


def diversity(images: Iterable[Tensor]) -> float:
    """The mean absolute difference, in [-1, 1] pixels, between images 1 and 2, 3 and 4..."""
    stream = map(pixels, images)
    return float(np.mean([float(F.l1_loss(a, b)) for a, b in zip(stream, stream, strict=False)]))


def shape_scores(images: Tensor, labels: Tensor) -> dict[str, float]:
    """An image matches its caption if the nearest of many true shapes, in all places and sizes,
    has the caption's colour and shape, and leaves under a quarter of an empty picture's error."""
    x = F.adaptive_avg_pool2d(pixels(images.cpu()), 32).flatten(1)
    places = list(product(range(36, 93, 7), range(36, 93, 7), range(20, 45, 6)))
    true, modes = (
        pixels(torch.stack([read_square(shape, 32) for shape in make_shapes(where)])).flatten(1)
        for where in (places, MODES)
    )
    nearest = kmeans.nearest(x, true)
    empty = (true[nearest] - modes[0, 0]).square().sum(dim=1)
    clear = kmeans.squared_errors(x, true, nearest) < empty / 4
    matches = clear & (nearest // len(places) == labels)
    drawn = labels * len(MODES) + kmeans.nearest(x, modes) % len(MODES)
    found = len(drawn[matches].unique()) / len(labels.unique())
    return {"match": float(matches.float().mean()), "modes": found}


def inception_scores(model: DMGAN, data: Data, args: Args, flags: Args) -> dict[str, Any]:
    """Samples of test captions against test images, beside training images against the same."""
    usual = 30_000 if args.preset == "paper" else 0 if data.about["kind"] == "shapes" else 500
    count = usual if flags.fid_samples is None else flags.fid_samples
    if count < 10 or min(len(data.train), len(data.test)) < 6:
        return {"method": "FID is missing: it takes --fid-samples 10 or more, and 6 test images"}
    try:
        net = metrics.Inception(flags.network, flags.device)
    except ValueError as error:
        return {"method": f"FID is missing: {error}, then use --evaluate"}

    def features(split: str) -> Tensor:
        examples = getattr(data, split)
        rows = shuffled(len(examples))[:count].tolist()
        images = metrics.in_parallel(lambda i: read_square(examples[i], model.size), rows)
        key = f"{NAME} {data.about['checksum']} {split} {model.size} {args.crop} {len(rows)}"
        return net.remembered(metrics.counted(images, len(rows), f"Inception, {split}"), key)

    real, other = features("test"), features("train")
    images = generate(model, pick(data.test, count)[1], args.test_words)
    fake = net.features(metrics.counted(images, count, "Inception"))
    return {
        "method": f"FID to coverage: {count:,} samples against {len(real):,} test images, in "
        f"Inception-v3 ({flags.network}). Real: {len(other):,} training images against the same.",
        "model": metrics.image_scores(real, fake),
        "real": metrics.image_scores(real, other),
    }


def evaluate(model: DMGAN, data: Data, args: Args, flags: Args, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    count, size = min(2000, 10 * len(data.test)), model.size
    chosen, captions = pick(data.test, count)
    tokens = tokenize(captions, model.vocabulary, args.test_words)
    labels = torch.tensor([example.label for example in chosen])
    draw = partial(generate, model, words=args.test_words)
    twice = [caption for caption in captions[: count // 4] for _ in range(2)]
    alike = sorted((data.test[i] for i in shuffled(len(data.test))[:1000]), key=lambda e: e.label)
    fake = {
        "r_precision": r_precision(model, draw(captions), tokens, labels),
        "diversity": diversity(metrics.counted(draw(twice), len(twice), "Diversity")),
    }
    real = {
        "r_precision": r_precision(model, (read_square(e, size) for e in chosen), tokens, labels),
        "diversity": diversity(read_square(example, size) for example in alike),
    }
    method = f"R-precision: {count:,} test captions, by the run's own encoders. Diversity: "
    method += f"{count // 4:,} pairs with one caption; real pairs share a class, if any do.\n"
    if data.about["kind"] == "shapes":
        fake |= shape_scores(torch.stack([*draw(captions)]), labels)
        real |= shape_scores(torch.stack([read_square(e, size) for e in chosen]), labels)
        method += f"Match and modes (of {len(MODES)} a caption): {count:,} images.\n"
    scores = inception_scores(model, data, args, flags)
    fake, real = fake | scores.get("model", {}), real | scores.get("real", {})
    return {"method": method + scores["method"], "model": fake, "real": real}


def shuffled(count: int) -> Tensor:
    """The same random order of rows in every run."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


# ---- Plots ---------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


@contextmanager
def figure(path: Path, run: Run, size: tuple[float, float], panels: int = 1) -> Iterator[Any]:
    """Axes to draw on. The saved picture names its data and its step."""
    fig = Figure(figsize=size, layout="constrained")
    yield fig.subplots(1, panels)
    fig.supxlabel(f"{run['data']['name']}, step {run['step']:,}", size=8, parse_math=False)
    write(path, partial(fig.savefig, format="png"))


def show_rows(ax: Any, images: Tensor, columns: int, captions: list[str]) -> None:
    """uint8 images in a grid, with a caption to the left of each row."""
    grid = make_grid(images.cpu(), nrow=columns, padding=1, pad_value=255).permute(1, 2, 0)
    ax.imshow(grid.numpy(), interpolation="nearest")
    places = (np.arange(len(captions)) + 0.5) * (images.shape[2] + 1)
    texts = [textwrap.fill(caption, 30, max_lines=4) for caption in captions]
    ax.set_yticks(places, texts, size=8, parse_math=False)
    ax.set_xticks([])


def preview(model: Any, run: Run, out: Path, name: str = "preview.png") -> None:
    """Eight test captions, each drawn eight times, always from the same noise."""
    if "pretraining" not in run:
        torch.manual_seed(0)
        captions, words = run["captions"][:8], run["settings"]["test_words"]
        images = generate(model, [caption for caption in captions for _ in range(8)], words)
        with figure(out / name, run, (10, 6.8)) as ax:
            show_rows(ax, torch.stack([*images]), 8, captions)


def plot_stages(model: DMGAN, caption: str, run: Run, out: Path) -> None:
    """One caption through the three stages, and where each memory reads each of its words."""
    words = [word for word in split_words(caption) if word in model.vocabulary]
    drawing = draw_captions(model, [caption], len(words))
    with figure(out / "stages.png", run, (9, 3.6), panels=3) as axes:
        for ax, images in zip(axes, drawing.images, strict=True):
            show_rows(ax, to_bytes(images), 1, [])
            ax.set_title(f"{images.shape[3]} px")
        ax.figure.suptitle(textwrap.shorten(caption, 100), parse_math=False)
    maps = [F.interpolate(attention, model.size)[0].cpu() for attention in drawing.attention]
    read = (maps[0] + maps[1]).mean(dim=(1, 2))
    most = sorted(read.topk(min(8, len(words))).indices.tolist())
    with figure(out / "attention.png", run, (9, 3.2)) as ax:
        sheet = make_grid(torch.cat([m[most, None] for m in maps]), len(most), 1, pad_value=1)[0]
        ax.figure.colorbar(ax.imshow(sheet.numpy(), "cividis", vmin=0), label="attention")
        places = (np.arange(max(len(most), 2)) + 0.5) * (model.size + 1)
        ax.set_xticks(places[: len(most)], [words[i] for i in most], parse_math=False)
        ax.set_yticks(places[:2], ["memory 1", "memory 2"])


def plot_results(model: DMGAN, data: Data, result: dict[str, Any], run: Run, out: Path) -> None:
    preview(model, run, out, "figure2_samples.png")
    plot_stages(model, run["captions"][0], run, out)


def plot_history(run: Run, out: Path) -> None:
    log = np.array(run["log"]).reshape(-1, 1 + len(LOGGED))
    with figure(out / "losses.png", run, (14, 3), panels=len(LOGGED)) as axes:
        for ax, name, values in zip(axes, LOGGED, log.T[1:], strict=True):
            ax.plot(log[:, 0], values, color=COLORS[0])
            ax.set(title=f"{name} loss", xlabel="step")


def save_samples(model: DMGAN, run: Run, flags: Args) -> None:
    """Draw --prompt, or else the test captions that the run has kept."""
    if flags.sample * 3 * model.size**2 > 2**31:
        fail(f"--sample is limited to 2 GiB: {2**31 // (3 * model.size**2):,} images of this size")
    if flags.prompt is None and "captions" not in run:
        fail("say what to draw with --prompt")
    pool = run["captions"] if flags.prompt is None else [flags.prompt]
    words = split_words(flags.prompt or "")
    if unknown := [word for word in words if word not in model.vocabulary]:
        print("Not in the vocabulary, so left out:", ", ".join(dict.fromkeys(unknown)))
    if flags.prompt is not None and not 0 < len(words) - len(unknown) <= 100:
        fail(f"--prompt needs 1 to 100 words that the run knows, such as {max(model.vocabulary)!r}")
    captions = [pool[i] for i in torch.randint(len(pool), (flags.sample,)).tolist()]
    images = generate(model, captions, len(words) or run["settings"]["test_words"])
    samples = torch.stack([*metrics.counted(images, flags.sample, "Drawing")]).cpu()
    flags.out.mkdir(parents=True, exist_ok=True)
    write(flags.out / "samples.npz", partial(np.savez, samples=samples, captions=captions))
    rows = math.ceil(len(samples[:64]) / 8)
    with figure(flags.out / "samples.png", run, (7, 1 + 0.82 * rows)) as ax:
        show_rows(ax, samples[:64], 8, [])
        ax.set_title(textwrap.shorten(flags.prompt or "Test captions", 70), parse_math=False)
    plot_stages(model, captions[0], run, flags.out)
    print(f"Wrote samples.npz, samples.png, stages.png and attention.png in {flags.out}")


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


def restore(run: Run) -> DMGAN:
    model = DMGAN(Args(**run["settings"]), run["vocabulary"])
    model.load_state_dict(run["model"])
    return model


class PlainUnpickler(pickle.Unpickler):
    """Reads lists, dicts, numbers and text. It can import nothing, so it can run nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"the pickle asks for code ({module}.{name})")


def load_in_order(net: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load weights that have other names but the same order. A 1x1 convolution fits a Linear."""
    own, given = (
        [v for k, v in d.items() if "num_batches" not in k] for d in (net.state_dict(), weights)
    )
    if [v.squeeze().shape for v in own] != [v.squeeze().shape for v in given]:
        raise ValueError(f"its weights do not fit this {type(net).__name__}")
    for target, values in zip(own, given, strict=True):
        target.copy_(values.reshape(target.shape))


def published_file(folder: Path, part: str) -> Path:
    files = [f for f in metrics.find_files(folder, {".pth", ".pickle"}) if part in f.name.lower()]
    if len(files) != 1:
        raise ValueError(f"need one file with {part} in its name, found {len(files)}")
    return files[0]


def load_published(folder: Path, args: Args, run: Run, parts: list[str]) -> DMGAN:
    """AttnGAN's encoders and DM-GAN's generator. Word numbers must come from captions.pickle."""
    with explained(f"cannot use {folder} as --published", "It takes one data set's files"):
        with published_file(folder, "captions").open("rb") as file:
            words = PlainUnpickler(file, encoding="latin1").load()[2]
        run["vocabulary"] = [str(words[i]) for i in range(1, len(words))]
        load = partial(torch.load, map_location="cpu", weights_only=True)
        weights = {part: load(published_file(folder, part)) for part in parts}
        if "h_net2.residual.2.block.0.weight" in weights.get("dmgan", {}):  # COCO's has three
            args.blocks = run["settings"]["blocks"] = 3
        model = DMGAN(args, run["vocabulary"])
        for part in parts:
            load_in_order(model.average if part == "dmgan" else getattr(model, part), weights[part])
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
    """Flags that are not stored with a run."""
    count = partial(parse_value, (0, 100_000))
    add("--fid-samples", type=count, metavar="N", help="(default: 500; shapes: 0; paper: 30000)")
    add("--prompt", metavar="TEXT", help="what --sample draws (default: test captions)")
    add("--published", type=Path, metavar="DIR", help="captions.pickle and the .pth files: "
        "train from their encoders, or --sample or --evaluate their generator")  # fmt: skip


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
    if flags.prompt is not None and not flags.sample:
        fail("--prompt goes with --sample N")
    if saved := flags.resume or (flags.saved and not flags.published):
        run, model = load_run(flags)
    else:
        vars(flags).setdefault("preset", "paper" if flags.published else "fast")
        run, model = new_run(flags), None
    if not flags.sample:
        data = open_data(flags, run)
        if not saved:
            run["settings"] = new_run(flags, data.about["kind"])["settings"]
    args = Args(**run["settings"])
    torch.manual_seed(getattr(flags, "seed", args.seed))
    if flags.saved and not saved:  # the released generator
        parts = ["text_encoder", "dmgan", *["image_encoder"] * flags.evaluate]
        model = load_published(flags.published, args, run, parts).to(flags.device)
        run.setdefault("data", {"name": "DM-GAN's released weights"})
    if flags.sample:
        return save_samples(model, run, flags)

    for examples in (data.train, data.test):
        examples[:] = [example._replace(crop=args.crop) for example in examples]
    if not saved:
        model = model or new_model(data, args, run, flags)
        run["captions"] = pick(data.test, 100)[1]
    if not flags.evaluate:
        train_both(model, data, args, run, flags)
    if RANK == 0:
        flags.out.mkdir(parents=True, exist_ok=True)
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
