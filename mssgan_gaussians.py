"""MSSGAN on 2-D points: see mode collapse, and its cure, in half a minute. Read this file first.

Paper: "MSSGAN: Enforcing Multiple Generators to Learn Multiple Subspaces to Avoid the Mode
Collapse" (doi 10.3390/make5040073). A lone generator can fool the discriminator with part of the
data. So split the data into K subspaces, train a classifier to tell them apart, and fine
generator i whenever that classifier puts its sample outside subspace i.

    python mssgan_gaussians.py --generators 4                the ring of section 3.2
    python mssgan_gaussians.py --data grid --generators 1    a plain GAN on 25 modes,
    python mssgan_gaussians.py --data grid                   and MSSGAN, which picks K itself
    python mssgan_gaussians.py --data points.npy             your own N x 2 points

The method ends with `offline_step`. The rest scores, draws and saves.

Shapes: N points, K generators, R rows per generator, B = R K rows per batch, Z noise, M modes.
"""

import argparse
import io
import json
import math
import os
import shlex
import signal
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
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image
from torch import Tensor, nn

import kmeans
import metrics

Args = argparse.Namespace
Run = dict[str, Any]  # a checkpoint: settings, data, step, weights, optimisers and log

# ---- Settings ------------------------------------------------------------------------------------

SETTINGS: dict[str, tuple[Any, Any, tuple[Any, ...], str]] = {
    # flag: (fast, paper, range or choices, meaning). A * marks what the paper leaves open.
    "generators": ("auto", 4, (1, 100, "auto"), "K; auto picks it from the data"),
    "beta": (0.1, 0.1, (0.0, 1e3), "weight of the classifier in the generators' loss"),
    "mixture": ("shares", "uniform", ("shares", "uniform"), "weigh generators by subspace size?"),
    "start": ("subspace", "origin", ("subspace", "origin"), "where each generator begins"),
    "networks": ("fast", "paper", ("fast", "paper"), "layers of G and D"),
    "width": (48, 128, (1, 512), "of the hidden layers*"),
    "noise": (8, 100, (1, 1024), "size of z"),
    "steps": (5000, None, (1, 10**8), "generator updates"),
    "epochs": (None, 20, (1, 10**4), "or this many passes over the data"),
    "batch_size": (256, 500, (1, 2**16), "reals per step; the generators share as many fakes*"),
    "lr": (4e-3, 1e-4, (0.0, 1e3), "the generators' learning rate"),
    "lr_d": (3e-3, 1e-4, (0.0, 1e3), "the discriminator's learning rate"),
    "adam_beta1": (0.0, 0.5, (0.0, 0.9999), "Adam's momentum"),
    "adam_beta2": (0.99, 0.999, (0.0, 0.9999), "Adam's memory of gradient sizes"),
    "cooldown": (0.8, 0.0, (0.0, 1.0), "last share of the run, over which the rates fall"),
    "penalty": (0.05, 0.0, (0.0, 1e3), "weight of D's gradient penalty"),
    "penalty_every": (4, 1, (1, 100), "steps between penalties"),
    "guide_steps": (500, 500, (1, 10**6), "pre-training of the classifier*"),
    "seed": (0, 0, (0, 2**32), "of the run; with --sample or --evaluate, of the draw"),
}
ADJUSTED: dict[tuple[str, str], dict[str, Any]] = {}  # here no flag changes another's default
NAME, FORMAT = "mssgan_gaussians", 1  # stamped on checkpoints

# ---- Data ----------------------------------------------------------------------------------------

DATA_HELP = "ring, grid, or an .npy file of N x 2 points (default: ring)"
SIGMA = 0.05
MODES = {
    "ring": np.array([(math.cos(i * math.pi / 4), math.sin(i * math.pi / 4)) for i in range(8)]),
    "grid": np.array([(x, y) for x in range(-4, 5, 2) for y in range(-4, 5, 2)], dtype=float),
}


class Data(NamedTuple):
    x: Tensor  # (N, 2), standardised
    about: dict[str, Any]  # what a run records of it, such as the way back to the user's units


def load_data(path: Path | None, device: str) -> Data:
    name = source = str(path or "ring")
    if name in MODES:  # section 3.2; RandomState gives the same points in every NumPy
        rng, modes = np.random.RandomState(0), MODES[name]
        points = rng.normal(modes[rng.randint(len(modes), size=500_000)], SIGMA).round(6)
    else:
        name, source = Path(name).name, str(Path(name).resolve())
        points = np.lib.format.open_memmap(source, mode="r")  # so far, only the header is read
        if points.shape[1:] != (2,) or not 20 <= len(points) <= 1e7 or np.iscomplexobj(points):
            raise ValueError(f"need 20 to 10 million real points as N x 2, not {points.shape}")
        points = np.array(points, np.float64, order="C")
        if not (abs(points) < 1e100).all() or (points == points[0]).all():
            raise ValueError("the points must be finite, below 1e100 and not all the same")
    # One scale keeps distances true. Axes over ten times apart are taken to be in different units.
    origin, scale = points.mean(axis=0), (points - points[0]).std(axis=0)
    if not 0 < scale.min() < scale.max() / 10:
        scale[:] = scale.max()
    about = {"name": name, "path": source, "checksum": zlib.crc32(points.data)}
    about |= {"origin": origin.tolist(), "scale": scale.tolist()}
    return Data(torch.from_numpy((points - origin) / scale).float().to(device), about)


def to_units(x: Tensor, about: dict[str, Any]) -> np.ndarray:
    """Standardised points -> the data's own units, in float64."""
    return x.cpu().double().numpy() * about["scale"] + about["origin"]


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
    one. No weight or activation is shared. (R, K, Z) -> (B, 2); row b is from generator b % K.
    """

    def __init__(self, k: int, noise: int, width: int, paper: bool = False) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        # Section 3.2 has two blocks. A third makes the jump from mode to mode sharper.
        for inputs in [noise, width] if paper else [noise, width, width]:
            norm = nn.BatchNorm1d(k * width) if paper else nn.Identity()
            layers += [GroupedLinear(inputs, width, k), norm, nn.ReLU()]
        self.layers = nn.Sequential(*layers, GroupedLinear(width, 2, k))
        self.center, self.radius = nn.Buffer(torch.zeros(k, 2)), nn.Buffer(torch.ones(k, 1))

    def forward(self, z: Tensor) -> Tensor:
        offsets = self.layers(z.flatten(1)).view(len(z), -1, 2)  # (R, K, 2)
        return (self.center + self.radius * offsets).flatten(0, 1)


class Waves(nn.Module):
    """A point, and waves of it from coarse to fine: (B, 2) -> (B, 66).

    A small MLP is too smooth to see how wide a mode is, so the generators would shrink it.
    """

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(32) * math.pi * (3 - math.sqrt(5))  # the golden angle spreads them
        frequencies = torch.logspace(0, 5, 32, base=2)
        self.vectors = nn.Buffer(frequencies * torch.stack([angles.cos(), angles.sin()]))  # (2, 32)
        self.heights, self.zoom = nn.Buffer(frequencies.rsqrt()), nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        phases = x @ (self.zoom * self.vectors)
        return torch.cat([x, self.heights * phases.sin(), self.heights * phases.cos()], dim=1)


class MSSGAN(nn.Module):
    """Figure 1: all that a run learns."""

    def __init__(self, args: Args, k: int, features: int) -> None:
        super().__init__()
        self.k, self.noise, width = k, args.noise, args.width
        self.generators = Generators(k, args.noise, width, args.networks == "paper")
        self.waves = Waves()
        first: list[nn.Module] = [nn.Linear(features, width)]  # D's sigmoid is in the losses
        if args.networks == "fast":
            first = [self.waves, nn.Linear(66, width), nn.LeakyReLU(0.02), nn.Linear(width, width)]
        self.discriminator = nn.Sequential(*first, nn.LeakyReLU(0.02), nn.Linear(width, 1))
        self.guide = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, k))  # C
        self.centers = nn.Buffer(torch.zeros(k, features))
        self.mixture = nn.Buffer(torch.full((k,), 1 / k))  # how often each generator is drawn


# ---- Losses --------------------------------------------------------------------------------------
# `real` and `fake` are D's scores, (B,), before any sigmoid. Each loss is minimised. `weights`,
# (B,), sum to 1 over the fakes: equal weights give the paper's 1/k. The classifier's term in
# Eq. 9 does not depend on D, so D's loss leaves it out.


def jsd_d_loss(real: Tensor, fake: Tensor, weights: Tensor) -> Tensor:
    """Eq. 2 and 9, negated: -log D(x) - log(1 - D(G(z)))."""
    return -F.logsigmoid(real).mean() - F.logsigmoid(-fake) @ weights


def jsd_g_loss(fake: Tensor) -> Tensor:
    """Eq. 3, and the first term of Eq. 10: log(1 - D(G(z)))."""
    return F.logsigmoid(-fake).mean()


def subspace_loss(logits: Tensor) -> Tensor:
    """C(G_i(z)) in Eq. 10 and 13, which we read as Eq. 7 with target i. logits: (R, K, K)."""
    return -logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2).mean()


def squared_slopes(scores: Tensor, x: Tensor) -> Tensor:
    """|dD/dx|^2 for each sample, (B,), as part of the graph, so that D can learn from it."""
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return gradient.square().flatten(1).sum(dim=1)


# ---- Training ------------------------------------------------------------------------------------

LOGGED = ("discriminator", "generator", "guide")  # what train_step returns


def train_step(model: MSSGAN, optimizers: list[Any], x: Tensor, args: Args, step: int) -> Tensor:
    """Algorithm 1, with its loops over the generators done as one batch."""
    G, D, k = model.generators, model.discriminator, model.k
    g_optimizer, d_optimizer = optimizers
    rows = max(2, math.ceil(args.batch_size / k))
    penalty = 0 if step % args.penalty_every else args.penalty * args.penalty_every

    # Create a batch from each G_i and one from the real distribution. Update the discriminator.
    with torch.no_grad():
        fake = G(torch.randn(rows, k, args.noise, device=x.device))
    real = x[torch.randint(len(x), (rows * k,), device=x.device)]
    both = torch.cat([real, fake]).requires_grad_(penalty > 0)
    scores = D(both).view(2, -1)
    d_loss = jsd_d_loss(scores[0], scores[1], weights=model.mixture.repeat(rows) / rows)
    if penalty:  # R1 + R2 (Mescheder et al. 2018): a flat D keeps giving a useful gradient
        d_loss = d_loss + penalty * squared_slopes(scores, both).mean() / model.waves.zoom**2
    descend(d_optimizer, d_loss)

    # Update each generator: fool D, and stay in your subspace (Eq. 10).
    fake = G(torch.randn(rows, k, args.noise, device=x.device))
    g_loss = jsd_g_loss(D(fake))
    guide_loss = subspace_loss(model.guide(fake).view(rows, k, k))
    descend(g_optimizer, g_loss + args.beta * guide_loss)
    return torch.stack([d_loss, g_loss, guide_loss]).detach()


def offline_step(x: Tensor, args: Args, run: Run) -> MSSGAN:
    """Section 2.2: split the data into subspaces, then train the classifier and freeze it."""
    centers, labels, shares = find_subspaces(x, args, run, most=32)
    model = MSSGAN(args, *centers.shape).to(x.device)
    model.centers.copy_(centers)
    if args.mixture == "shares":  # the paper's 1/k would draw a small subspace too often
        model.mixture.copy_(shares)
    if args.start == "subspace":  # each generator works in its subspace's position and size
        variances = labels.bincount(kmeans.squared_errors(x, centers, labels)) / labels.bincount()
        model.generators.center.copy_(centers)
        radius = model.generators.radius.copy_((variances / 2).sqrt()[:, None])
        # D's waves and penalty suit modes as small as the ring's, 0.07. Zoom in on smaller ones.
        model.waves.zoom.copy_((0.07 / radius.median()).clamp(1, 1000))
    check_classifier(fit_classifier(model.guide, x, labels, args.guide_steps), run)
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


def make_optimizers(model: MSSGAN, args: Args) -> list[Any]:
    adam = partial(torch.optim.Adam, betas=(args.adam_beta1, args.adam_beta2), fused=True)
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
    """One sample from each generator named in `owners`: (N,) -> (N, 2), standardised."""
    model.generators.eval()
    parts = [run_generators(model.generators, model, part, rng) for part in owners.split(1024)]
    model.generators.train()
    return torch.cat(parts)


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
    return kmeans.nearest(x, model.centers)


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


def mode_scores(points: np.ndarray, modes: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    """Score (N, 2) points against known modes, (M, 2), whose true shares are (M,)."""
    distances, nearest = torch.cdist(torch.from_numpy(points), torch.from_numpy(modes)).min(dim=1)
    hits = nearest[distances < 3 * SIGMA]
    found, divergence = (
        metrics.mode_coverage(hits, torch.tensor(shares)) if len(hits) else (0, None)
    )
    # Shrunken modes would win on `within_3_sigma`. So also give the spread of each mode found:
    # its points' median distance from it, over a true Gaussian's.
    true_median = SIGMA * math.sqrt(2 * math.log(2))
    spreads = {int(m): float(distances[nearest == m].median()) / true_median for m in hits.unique()}
    return {
        "modes": found,
        "within_3_sigma": len(hits) / len(points),
        "reverse_kl": divergence,
        "least_spread": min(spreads.values(), default=None),
        "most_spread": max(spreads.values(), default=None),
        "spreads": [spreads.get(m) for m in range(len(modes))],
    }


def evaluate(model: MSSGAN, data: Data, args: Args, seed: int) -> dict[str, Any]:
    order = torch.randperm(len(data.x), generator=torch.Generator().manual_seed(0))
    fake, (first, second) = sample(model, 50_000, seed)[0], data.x[order[:100_000]].chunk(2)
    if (modes := MODES.get(data.about["path"])) is not None:
        method = f"50,000 samples and as many real points, against the {len(modes)} true modes"
        shares = np.ones(len(modes))
        scores = [mode_scores(to_units(x, data.about), modes, shares) for x in (fake, second)]
    else:
        method = (
            f"{len(second):,} samples and as many real points, against {len(first):,} others, in "
            "standardised coordinates (precision to coverage: at most 5,000 a side)"
        )
        scores = [
            {"frechet": metrics.frechet_distance(first, x)}
            | metrics.precision_recall(first[:5000], x[:5000])._asdict()
            for x in (fake[: len(second)], second)
        ]
    generators = check_generators(model, data.x, args.beta > 0, seed)
    return {"method": method, "model": scores[0], "real": scores[1], "generators": generators}


# ---- Plots ---------------------------------------------------------------------------------------

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


@contextmanager
def figure(path: Path, run: Run, size: tuple[float, float], panels: int = 1) -> Iterator[Any]:
    """Axes to draw on. The saved picture names its data and its step."""
    fig = Figure(figsize=size, layout="constrained")
    yield fig.subplots(1, panels)
    fig.supxlabel(f"{run['data']['name']}, step {run['step']:,}", size=8, parse_math=False)
    write(path, partial(fig.savefig, format="png"))


def colors(owners: Tensor) -> np.ndarray:
    return to_rgba_array(COLORS)[owners.cpu().numpy() % len(COLORS)]


def draw_points(ax: Axes, x: Tensor, owners: Tensor, about: dict[str, Any]) -> None:
    """One colour per generator, and the true modes' 3-sigma circles where they are known."""
    for mode in MODES.get(about["path"], ()):
        ax.add_patch(Circle(mode, 3 * SIGMA, fill=False, color="red", linewidth=0.7))
    ax.set(xlabel="x", ylabel="y", aspect=about["scale"][0] / about["scale"][1])
    points = to_units(x, about)
    ax.scatter(points[:, 0], points[:, 1], s=3, c=colors(owners), linewidths=0)


def preview(model: MSSGAN, run: Run, out: Path) -> None:
    """Keep a frame for the animation, always from the same noise."""
    run.setdefault("frames", {})[run["step"]] = [v.cpu() for v in sample(model, 2000, seed=0)]


def save_samples(samples: Tensor, owners: Tensor, run: Run, out: Path) -> None:
    points = to_units(samples, run["data"])
    origin, scale = np.abs([run["data"]["origin"], run["data"]["scale"]])
    if (origin < 1e3 * scale).all() and (abs(np.log10(scale)) < 30).all():
        points = points.astype(np.float32)  # elsewhere float32 would round the points together
    write(out / "samples.npz", partial(np.savez, samples=points, generator=owners))
    with figure(out / "samples.png", run, (5, 5)) as ax:
        draw_points(ax, samples[:10_000], owners[:10_000], run["data"])


def plot_results(model: MSSGAN, data: Data, result: dict[str, Any], run: Run, out: Path) -> None:
    real = data.x[:: max(1, len(data.x) // 5000)]
    margin = 0.1 * (real.amax(dim=0) - real.amin(dim=0)).max()
    corners = torch.stack([real.amin(dim=0) - margin, real.amax(dim=0) + margin])
    xlim, ylim = map(tuple, to_units(corners, data.about).T)
    mesh = torch.cartesian_prod(*(torch.linspace(a, b, 300) for a, b in corners.T.tolist()))
    regions = model.guide(mesh.to(real.device)).argmax(dim=1).view(300, 300).T.cpu()
    with figure(out / "figure5_samples.png", run, (10, 5.3), panels=2) as (left, right):
        draw_points(left, real, subspaces_of(real, model), data.about)
        left.set(title="Real points, by subspace", xlim=xlim, ylim=ylim)
        right.imshow(colors(regions), extent=xlim + ylim, origin="lower", alpha=0.15)
        borders = np.arange(model.k) + 0.5  # colours repeat beyond eight generators
        right.contour(regions.numpy(), borders, extent=xlim + ylim, colors="grey", linewidths=0.4)
        draw_points(right, *sample(model, 5000, seed=0), data.about)
        right.set(title="Samples, by generator, on the classifier's regions", xlim=xlim, ylim=ylim)
    animate([run], [run["data"]["name"]], (xlim, ylim), out / "training.gif")


def animate(runs: list[Run], titles: list[str], limits: tuple[Any, Any], path: Path) -> None:
    """The frames of one or more runs of equal length, side by side, as a GIF."""
    fig = Figure(figsize=(3.6 * len(runs), 3.6), dpi=90)
    canvas, axes = FigureCanvasAgg(fig), fig.subplots(1, len(runs), squeeze=False)[0]
    pictures: list[Image.Image] = []
    fig.subplots_adjust(0.02, 0.02, 0.98, 0.9, wspace=0.04)
    for step in runs[0].get("frames", ()):
        for ax, run, title in zip(axes, runs, titles, strict=True):
            x, owners = run["frames"][step]
            if not pictures:
                draw_points(ax, x, owners, run["data"])
                ax.set(xlim=limits[0], ylim=limits[1], xticks=[], yticks=[], xlabel="", ylabel="")
            ax.collections[0].set_offsets(to_units(x, run["data"]))
            ax.set_title(f"{title}, step {step:,}", size=10, parse_math=False)
        canvas.draw()
        pictures.append(Image.fromarray(np.array(canvas.buffer_rgba())))
    if pictures:
        timing: dict[str, Any] = {"duration": [150] * (len(pictures) - 1) + [2500], "loop": 0}
        first, *rest = pictures
        write(path, partial(first.save, format="gif", save_all=True, append_images=rest, **timing))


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
