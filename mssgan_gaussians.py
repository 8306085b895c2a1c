"""MSSGAN on 2-D points: see mode collapse, and its cure, in half a minute. Read this file first.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073). A lone generator can fool the discriminator with part of the
data. So split the data into K subspaces, train a classifier C to tell them apart, and penalise
generator i whenever C puts its sample outside subspace i.

    python mssgan_gaussians.py --generators 4                the ring of section 3.2
    python mssgan_gaussians.py --data grid --generators 1    a plain GAN on 25 modes,
    python mssgan_gaussians.py --data grid                   and MSSGAN, which picks K itself
    python mssgan_gaussians.py --data points.npy             your own N x 2 points

Parts 1 and 2 are the paper, and need only torch and kmeans.py. "Ours" marks a departure from it.
Shapes: N points, M reals in a batch, K generators, R samples from each, Z noise.
"""

import argparse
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
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer

import kmeans
import metrics

# ---- 1. The method -------------------------------------------------------------------------------


def train_step(
    G: nn.Module, D: nn.Module, C: nn.Module, g_optimizer: Optimizer, d_optimizer: Optimizer,
    real: Tensor, z: Tensor, mixture: Tensor, beta: float, penalty: float = 0, slack: float = 0,
) -> Tensor:  # fmt: skip
    """Algorithm 1, whose loops over the generators are the K axis. Returns its three losses.

    G turns z, (R, K, Z), into samples, (R, K, ...). D and C take an ordinary batch such as `real`,
    (M, ...), and give 1 and K logits for each sample. The paper's `mixture`, (K,), is 1/K.
    It prints the algorithm with Eq. 12 and 13, but section 3.2's sigmoid calls for Eq. 9 and 10.
    """
    # Create a batch from each G_i, and update the discriminator by Eq. 9.
    with torch.no_grad():
        fake = G(z)
    if fake.shape[:2] != z.shape[:2]:
        raise ValueError("G must return (R, K, ...): join generators with torch.stack(..., dim=1)")
    d_loss = discriminator_loss(D, real, fake, mixture, penalty)
    descend(d_optimizer, d_loss)

    # Update each generator by Eq. 10: fool D, and stay in your subspace.
    batch = G(torch.randn_like(z)).flatten(0, 1)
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


class MSSGAN(nn.Module):
    """Figure 1: K generators, one discriminator, and the classifier that guides them."""

    def __init__(self, k: int, noise: int, width: int, paper: bool = False) -> None:
        super().__init__()
        self.k, self.noise = k, noise
        self.generators = Generators(k, noise, width, paper)
        self.waves = Waves()
        first: list[nn.Module] = [nn.Linear(2, width)]  # section 3.2; its sigmoid is in the losses
        if not paper:  # Ours
            first = [self.waves, nn.Linear(66, width), nn.LeakyReLU(0.02), nn.Linear(width, width)]
        self.discriminator = nn.Sequential(*first, nn.LeakyReLU(0.02), nn.Linear(width, 1))
        self.guide = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, k))  # C
        self.centers = nn.Buffer(torch.zeros(k, 2))  # of the subspaces
        self.mixture = nn.Buffer(torch.full((k,), 1 / k))  # how often each generator is drawn


class Generators(nn.Module):
    """K MLPs that share nothing, run side by side: (R, K, Z) -> (R, K, 2)."""

    def __init__(self, k: int, noise: int, width: int, paper: bool = False) -> None:
        super().__init__()
        blocks = 2 if paper else 3  # Ours: a third makes the jump from mode to mode sharper
        self.layers = nn.Sequential()
        for block in range(blocks):
            self.layers.append(GroupedLinear(width if block else noise, width, k))
            self.layers.append(nn.BatchNorm1d(k * width) if paper else nn.Identity())
            self.layers.append(nn.ReLU())
        self.layers.append(GroupedLinear(width, 2, k))
        self.center = nn.Buffer(torch.zeros(k, 2))  # Ours: see start_in_subspaces
        self.radius = nn.Buffer(torch.ones(k, 1))

    def forward(self, z: Tensor) -> Tensor:
        offsets = self.layers(z.flatten(1)).view(len(z), -1, 2)
        return self.center + self.radius * offsets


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


class Waves(nn.Module):
    """Ours: a point and its Fourier features, (M, 2) -> (M, 66).

    Without them a small D is too smooth to see how wide a mode is, and the generators shrink it.
    """

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(32) * math.pi * (3 - math.sqrt(5))  # the golden angle spreads them
        frequencies = torch.logspace(0, 5, 32, base=2)
        self.vectors = nn.Buffer(frequencies * torch.stack([angles.cos(), angles.sin()]))  # (2, 32)
        self.heights = nn.Buffer(frequencies.rsqrt())
        self.zoom = nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        phases = x @ (self.zoom * self.vectors)
        return torch.cat([x, self.heights * phases.sin(), self.heights * phases.cos()], dim=1)


# ---- 3. Our extensions ---------------------------------------------------------------------------


def start_in_subspaces(model: MSSGAN, x: Tensor, labels: Tensor) -> None:
    """Ours: move and scale each generator's output to its subspace's position and size."""
    errors = kmeans.squared_errors(x, model.centers, labels)
    radii = (labels.bincount(errors) / labels.bincount() / 2).sqrt()
    model.generators.center.copy_(model.centers)
    model.generators.radius.copy_(radii[:, None])
    # D's waves and penalty suit modes as small as the ring's, 0.07. Zoom in on smaller ones.
    model.waves.zoom.copy_((0.07 / radii.median()).clamp(1, 1000))


def usable_slack(C: nn.Module, x: Tensor, slack: float) -> float:
    """Ours: none unless points lie on the borders, where C is unsure. Empty borders cut no gaps,
    and slack would only let two generators trade a mode."""
    stride = len(x) // 10_000 + 1  # at most 10,000 points, from all over the data
    chances = C(x[::stride]).softmax(dim=1)  # (points, K)
    unsure = chances.amax(dim=1) < 0.9
    return slack if unsure.float().mean() > 0.001 else 0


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
    generators: int | str = flag("auto", "K; auto picks it from the data", (1, 100), ("auto",))
    beta: float = flag(0.1, "weight of the classifier in Eq. 10", (0.0, 1e3))
    noise: int = flag(8, "size of z*", (1, 1024))
    width: int = flag(48, "of the hidden layers*", (1, 512))
    batch_size: int = flag(256, "reals per step; the generators share as many fakes*", (1, 2**16))
    steps: int | None = flag(5000, "generator updates", (1, 10**8))
    epochs: int | None = flag(None, "or this many passes over the data", (1, 10**4))
    guide_steps: int = flag(500, "pre-training of the classifier*", (1, 10**6))
    lr: float = flag(4e-3, "the generators' learning rate", (0.0, 1e3))
    lr_d: float = flag(3e-3, "the discriminator's learning rate", (0.0, 1e3))
    adam_beta1: float = flag(0.0, "Adam's momentum", (0.0, 0.9999))
    adam_beta2: float = flag(0.99, "Adam's memory of gradient sizes", (0.0, 0.9999))
    # Ours: docs/gaussians.md measures each
    networks: str = flag("fast", "layers of G and D", words=("fast", "paper"))
    mixture: str = flag("shares", "weigh generators by subspace size?", words=("shares", "uniform"))
    start: str = flag("subspace", "where each generator begins", words=("subspace", "origin"))
    slack: float = flag(0.22, "share of samples that may stray, where subspaces touch", (0.0, 1.0))
    cooldown: float = flag(0.8, "last share of the run, over which the rates fall", (0.0, 1.0))
    penalty: float = flag(0.05, "weight of D's gradient penalty", (0.0, 1e3))
    penalty_every: int = flag(4, "steps between penalties", (1, 100))


PAPER = Config(  # section 3.2. It gives no size for z: with 100, each generator keeps one mode
    preset="paper", generators=4, noise=2, width=128, batch_size=500, steps=None, epochs=20,
    lr=1e-4, lr_d=1e-4, adam_beta1=0.5, adam_beta2=0.999, networks="paper", mixture="uniform",
    start="origin", slack=0.0, cooldown=0.0, penalty=0.0, penalty_every=1,
)  # fmt: skip
HELP_NOTES = "A * marks what the paper leaves open."
DATA_HELP = "ring, grid, or an .npy or .csv file of N x 2 points; without it, the ring"


def configure(**given: Any) -> Config:
    """The preset, then what is given."""
    return override(PAPER if given.get("preset") == "paper" else Config(), given)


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

SIGMA = 0.05
MODES = {
    "ring": np.array([(math.cos(i * math.pi / 4), math.sin(i * math.pi / 4)) for i in range(8)]),
    "grid": np.array([(x, y) for x in range(-4, 5, 2) for y in range(-4, 5, 2)], dtype=float),
}


@dataclass
class Source:
    """What a run records of its data, with the way back to the user's units."""

    name: str
    path: str
    samples: int
    checksum: int
    origin: list[float]
    scale: list[float]

    def to_units(self, x: Tensor) -> np.ndarray:
        return x.cpu().double().numpy() * self.scale + self.origin


class Data(NamedTuple):
    x: Tensor  # (N, 2), standardised
    source: Source


def read_csv(path: str) -> np.ndarray:
    """Two columns, under a header or none."""
    if os.path.getsize(path) > 2**30:
        raise ValueError("a .csv is limited to 1 GiB; save fewer points")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = [line.rstrip(", \t\n") for line in file if line.strip(', \t\n"')]
    if not lines or "," not in lines[-1] or re.search("[;\t\0]", lines[-1]):
        raise ValueError("need UTF-8 lines of x,y: commas, not semicolons, tabs or spaces")
    named = not re.match(r'[\s"]*([-+.\d,]|nan\b|inf\b)', lines[0], re.IGNORECASE)
    numbered = lines[0] == "0,1" and "." in lines[-1]  # as pandas heads unnamed columns
    if named or numbered:
        del lines[0]
    return np.loadtxt(lines, delimiter=",", quotechar='"', comments=None, ndmin=2)


def refuse_outliers(points: np.ndarray) -> None:
    """A few far values, such as -9999 for "missing", would set the scale and take a generator."""
    for values in points.T:
        distances = abs(values - np.median(values))
        distinct = np.unique(distances)
        usual = distinct[-min(20, (len(distinct) + 1) // 2)]
        if distinct[-1] > 10 * usual:
            row = distances.argmax()
            raise ValueError(f"point {row + 1:,}, {points[row].tolist()}, is an outlier; remove it")


def load_data(
    path: Path | str | None = None, device: str = "cpu", stored: Source | None = None
) -> Data:
    """A `stored` run goes on with the points that it began with, whatever they are."""
    name = place = str(path or "ring")
    if name in MODES:  # section 3.2; RandomState gives the same points in every NumPy
        rng, modes = np.random.RandomState(0), MODES[name]
        points = rng.normal(modes[rng.randint(len(modes), size=500_000)], SIGMA).round(6)
    else:
        name, place = Path(name).name, str(Path(name).resolve())
        if name.lower().endswith(".csv"):
            points = read_csv(place)
        else:
            points = np.lib.format.open_memmap(place, mode="r")  # so far, only the header is read
        if points.shape[1:] != (2,) or not 20 <= len(points) <= 1e7 or np.iscomplexobj(points):
            raise ValueError(f"need 20 to 10 million real points as N x 2, not {points.shape}")
        points = np.array(points, np.float64, order="C")
        if not (abs(points) < 1e100).all() or (points == points[0]).all():
            raise ValueError("the points must be finite, below 1e100 and not all the same")
        if stored is None:
            refuse_outliers(points)
    # One scale keeps distances true. Axes over ten times apart are taken to be in different units.
    origin, scale = points.mean(axis=0), (points - points[0]).std(axis=0)
    if not 0 < scale.min() < scale.max() / 10:
        scale[:] = scale.max()
    x = torch.from_numpy((points - origin) / scale).float().to(device)
    checksum = zlib.crc32(points.data)
    return Data(x, Source(name, place, len(x), checksum, origin.tolist(), scale.tolist()))


# ---- 6. Training ---------------------------------------------------------------------------------

NAME, FORMAT = "mssgan_gaussians", 1  # stamped on checkpoints
ADDED: dict[str, Any] = {"slack": 0.0}  # settings that an older checkpoint lacks
LOGGED = ("discriminator", "generator", "guide")  # what train_step returns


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
    frames: dict[int, list[Tensor]] = field(default_factory=dict)  # of training.gif


def new_run(config: Config, data: Data, out: Path | str, labels: Tensor | None = None) -> Run:
    """Build the model and do the offline step. `labels`, (N,), may give your own subspaces."""
    start, x = time.monotonic(), data.x
    if labels is not None:
        labels = kmeans.check_labels(labels, x)
    k, silhouettes = count_generators(config, x, labels, most=32)
    torch.manual_seed(config.seed)
    model = MSSGAN(k, config.noise, config.width, config.networks == "paper").to(x.device)
    optimizers, steps = make_optimizers(model, config), count_steps(config, len(x))
    run = Run(config, data.source, model, optimizers, unused_folder(out), steps)
    run.silhouettes, run.labels = silhouettes, labels
    if labels is None:
        centers, labels, accuracy = offline_step(model.guide, x, k, config.guide_steps, config.seed)
    else:
        centers = kmeans.means(x, labels)
        accuracy = fit_classifier(model.guide, x, labels, config.guide_steps)
    run.classifier_accuracy = accuracy
    keep_subspaces(run, centers, labels)
    if config.start == "subspace":
        start_in_subspaces(model, x, labels)
    run.rng = torch.get_rng_state()
    run.seconds["offline"] = time.monotonic() - start
    return run


def model_for(saved: dict[str, Any]) -> MSSGAN:
    """An untrained model of a checkpoint's sizes."""
    config, k = saved["settings"], len(saved["model"]["centers"])
    return MSSGAN(k, config.noise, config.width, config.networks == "paper")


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
    adam = partial(torch.optim.Adam, betas=(config.adam_beta1, config.adam_beta2), fused=True)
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
    slack = usable_slack(C, x, config.slack)

    def step(penalty: float) -> Tensor:
        z = torch.randn(rows, model.k, config.noise, device=x.device)
        real = x[torch.randint(len(x), (rows * model.k,), device=x.device)]
        return train_step(
            G, D, C, g_optimizer, d_optimizer, real, z, model.mixture, config.beta, penalty, slack
        )

    # Ours: the penalty is slow, so it is applied rarely, and that much more strongly.
    weight = float(config.penalty * config.penalty_every * model.waves.zoom**-2)
    plain: Callable[[], Tensor] = partial(step, 0)
    penalised: Callable[[], Tensor] = partial(step, weight)
    if x.is_cuda and not eager:
        plain, penalised = Graphed(plain, run.optimizers), Graphed(penalised, run.optimizers)
    torch.manual_seed(config.seed + run.step)  # a GPU goes on with new noise,
    torch.set_rng_state(run.rng)  # and the CPU with exactly the same

    def take_step() -> Tensor:
        set_rates(run)
        losses = penalised() if run.step % config.penalty_every == 0 else plain()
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
    """One sample from each generator named in `owners`: (N,) -> (N, 2), standardised."""
    model.generators.eval()
    parts = [run_generators(model.generators, model, part, rng) for part in owners.split(1024)]
    model.generators.train()
    return torch.cat(parts)


def subspaces_of(run: Run, x: Tensor, rows: Tensor) -> Tensor:
    """The subspace of each of these rows of the real data."""
    if run.labels is not None:
        return run.labels.to(x.device)[rows]
    return kmeans.nearest(x[rows], run.model.centers)


def check_generators(run: Run, x: Tensor, rows: Tensor, guided: bool, seed: int) -> list[dict]:
    """Is each generator inside its subspace, and as varied as its real members among `rows`?"""
    model, subspaces = run.model, subspaces_of(run, x, rows).cpu()
    known: Tensor = model.centers
    known_subspaces = torch.arange(model.k)
    if run.labels is not None:  # your own clustering: a sample goes with the nearest real one
        known, known_subspaces = x[rows[:20_000]], subspaces[:20_000]
    owners = torch.arange(model.k).repeat(min(CHECKED, 20_000 // model.k))
    fakes = generate(model, owners, torch.Generator().manual_seed(seed))
    slack = usable_slack(model.guide, x, run.settings.slack)
    report = []
    for i in range(model.k):
        fake = fakes[owners == i]
        real = x[rows[subspaces == i][:CHECKED]]
        nearest = kmeans.nearest(fake, known).cpu()
        inside = float((known_subspaces[nearest] == i).float().mean())
        made, wanted = (float(v.float().var(dim=0, correction=0).sum()) for v in (fake, real))
        variety = math.sqrt(made / wanted) if wanted else 1.0
        fault = ""
        if variety < 0.25:
            fault = "has died: its samples barely vary"
        elif guided and inside < 0.9 - slack:
            fault = "has left its subspace"
        share = float(model.mixture[i])
        report.append({"share": share, "inside": inside, "variety": variety, "fault": fault})
    return report


def mode_scores(points: np.ndarray, modes: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    """Score (N, 2) points against known modes, whose true shares are given."""
    distances, nearest = torch.cdist(torch.from_numpy(points), torch.from_numpy(modes)).min(dim=1)
    hits = nearest[distances < 3 * SIGMA]
    divergence = metrics.mode_coverage(hits, torch.tensor(shares)).reverse_kl if len(hits) else None
    # A mode is found if it has a tenth of its share: a few strays would leave it looking empty.
    due = len(points) * shares / shares.sum()
    found = np.flatnonzero(hits.bincount(minlength=len(modes)).numpy() >= due / 10).tolist()
    # Shrunken modes would win on `within_3_sigma`. So also give the spread of each mode found:
    # its points' median distance from it, over a true Gaussian's.
    true_median = SIGMA * math.sqrt(2 * math.log(2))
    spreads = {m: float(distances[nearest == m].median()) / true_median for m in found}
    return {
        "modes": len(found),
        "within_3_sigma": len(hits) / len(points),
        "reverse_kl": divergence,
        "least_spread": min(spreads.values(), default=None),
        "most_spread": max(spreads.values(), default=None),
        "spreads": [spreads.get(m) for m in range(len(modes))],
    }


def evaluate(run: Run, data: Data, seed: int = 0) -> dict[str, Any]:
    """The model's scores, beside those of held-out real points."""
    order = metrics.shuffled(len(data.x))
    reference, real = data.x[order[:100_000]].chunk(2)
    fake, _ = sample(run.model, 50_000, seed)
    scores: dict[str, Any] = {}
    if run.data.path in MODES:
        modes = MODES[run.data.path]
        scores["method"] = f"50,000 samples and as many real points, against {len(modes)} modes"
        for side, points in [("model", fake), ("real", real)]:
            scores[side] = mode_scores(run.data.to_units(points), modes, np.ones(len(modes)))
    else:
        scores["method"] = (
            f"{len(real):,} samples and as many real points, against {len(reference):,} others, in "
            "standardised coordinates (precision to coverage: at most 5,000 a side)"
        )
        for side, points in [("model", fake[: len(real)]), ("real", real)]:
            scores[side] = {"frechet": metrics.frechet_distance(reference, points)}
            scores[side] |= metrics.precision_recall(reference[:5000], points[:5000])._asdict()
    scores["generators"] = check_generators(run, data.x, order, run.settings.beta > 0, seed)
    return scores


# ---- 8. Plots ------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


def symbols(run: Run) -> str:
    return f"K = {run.model.k:,}, β = {run.settings.beta:g}"


def colors(owners: Tensor) -> np.ndarray:
    return to_rgba_array(COLORS)[owners.cpu().numpy() % len(COLORS)]


def draw_points(ax: Axes, x: Tensor, owners: Tensor, source: Source) -> None:
    """One colour per generator, and the true modes' 3-sigma circles where they are known."""
    for mode in MODES.get(source.path, ()):
        ax.add_patch(Circle(mode, 3 * SIGMA, fill=False, color="red", linewidth=0.7))
    points = source.to_units(x)
    ax.scatter(points[:, 0], points[:, 1], s=3, c=colors(owners), linewidths=0)
    ax.set(xlabel="x", ylabel="y", aspect=source.scale[0] / source.scale[1])


def preview(run: Run) -> None:
    """Keep a frame for the animation, always from the same noise."""
    run.frames[run.step] = [values.cpu() for values in sample(run.model, 2000)]


def plot_results(run: Run, data: Data) -> None:
    """Figure 5, and an animation of how it came about."""
    model, rows = run.model, metrics.shuffled(len(data.x))[:5000]
    real = data.x[rows]
    low, high = real.aminmax(dim=0)
    margin = 0.1 * (high - low).max()
    corners = torch.stack([low - margin, high + margin])
    xlim, ylim = map(tuple, run.data.to_units(corners).T)
    mesh = torch.cartesian_prod(*(torch.linspace(a, b, 300) for a, b in corners.T.tolist()))
    regions = model.guide(mesh.to(real.device)).argmax(dim=1).view(300, 300).T.cpu()
    with figure(run, "figure5_samples.png", (10, 5.3), panels=2) as (left, right):
        draw_points(left, real, subspaces_of(run, data.x, rows), run.data)
        left.set(title="Real points, by subspace", xlim=xlim, ylim=ylim)
        right.imshow(colors(regions), extent=xlim + ylim, origin="lower", alpha=0.15)
        borders = np.arange(model.k) + 0.5  # colours repeat beyond eight generators
        right.contour(regions.numpy(), borders, extent=xlim + ylim, colors="grey", linewidths=0.4)
        draw_points(right, *sample(model, 5000), run.data)
        right.set(title="Samples, by generator, on the classifier's regions", xlim=xlim, ylim=ylim)
    if run.frames:
        animate({symbols(run): run}, xlim, ylim, run.out / "training.gif")


def animate(runs: dict[str, Run], xlim: Any, ylim: Any, path: Path) -> None:
    """The frames of one or more runs of equal length, side by side under their names, as a GIF."""
    fig = Figure(figsize=(3.6 * len(runs), 3.6), dpi=90)
    canvas, axes = FigureCanvasAgg(fig), fig.subplots(1, len(runs), squeeze=False)[0]
    fig.subplots_adjust(0.02, 0.02, 0.98, 0.9, wspace=0.04)
    pictures: list[Image.Image] = []
    for step in next(iter(runs.values())).frames:
        for ax, (title, run) in zip(axes, runs.items(), strict=True):
            x, owners = run.frames[step]
            if not pictures:
                draw_points(ax, x, owners, run.data)
                ax.set(xlim=xlim, ylim=ylim, xticks=[], yticks=[], xlabel="", ylabel="")
            ax.collections[0].set_offsets(run.data.to_units(x))
            ax.set_title(f"{title}, step {step:,}", size=10, parse_math=False)
        canvas.draw()
        pictures.append(Image.fromarray(np.array(canvas.buffer_rgba())))
    first, *rest = pictures
    durations = [150] * len(rest) + [2500]
    with metrics.whole_file(path) as file:
        first.save(file, "gif", save_all=True, append_images=rest, duration=durations, loop=0)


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
    plot_results(run, data)
    print(f"Checkpoint, scores and figures are in {run.out}")


def save_samples(run: Run, count: int, seed: int) -> None:
    samples, owners = sample(run.model, count, seed)
    points = run.data.to_units(samples)
    origin, scale = np.abs([run.data.origin, run.data.scale])
    if (origin < 1e3 * scale).all() and (abs(np.log10(scale)) < 30).all():
        points = points.astype(np.float32)  # elsewhere float32 would round the points together
    with metrics.whole_file(run.out / "samples.npz") as file:
        np.savez(file, samples=points, generator=owners.cpu())
    with figure(run, "samples.png", (5, 5)) as ax:
        draw_points(ax, samples[:10_000], owners[:10_000], run.data)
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
