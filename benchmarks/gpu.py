"""On a CUDA GPU: the tests, then steps, K-means and FID beside plain versions and the CPU.

pip install -e ".[test]" && python -m benchmarks.gpu [tests] [steps] [shared]
"""

import copy
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import dmgan_ms as dmgan
import kmeans
import metrics
import mssgan_celeba as celeba
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist
from benchmarks.runner import print_row
from benchmarks.speed import race
from benchmarks.untrained import settings, untrained
from docs.examples import mssgan_plain

DEVICE = "cuda"
STEPS = 32  # a multiple of every --penalty-every, and enough to record both graphs
PAPER_STEP = {  # flags that leave only Algorithm 1, which is all that the plain version does
    gaussians: "--penalty 0 --slack 0",
    mnist: "--penalty 0 --slack 0 --fakes fresh",
    celeba: "--penalty 0 --slack 0 --fakes fresh --loss jsd --tied 0 --temperature 1",
}


def plain_stepper(script: ModuleType, flags: str) -> Callable[[], object]:
    """docs/examples/mssgan_plain.py, with the same layers and batch as the script."""
    run, data = untrained(script, flags, DEVICE)
    config, k, D, C = run.settings, run.model.k, run.model.discriminator, run.model.guide
    rows = math.ceil(config.batch_size / k)
    one = untrained(script, f"{flags} --generators 1", DEVICE)[0].model.generators
    one = nn.Sequential(nn.Unflatten(1, (1, -1)), one, nn.Flatten(0, 1))  # without its K axis
    generators: list[nn.Module] = [copy.deepcopy(one) for _ in range(k)]
    d_optimizer = torch.optim.Adam(D.parameters(), config.lr_d)
    g_optimizers: list[Any] = [torch.optim.Adam(G.parameters(), config.lr) for G in generators]

    def take_step() -> None:
        real = data.x[torch.randint(len(data.x), (rows * k,), device=DEVICE)]
        real = real if script is gaussians else script.pixels(real)
        z = torch.randn(2, k, rows, config.noise, device=DEVICE)
        mssgan_plain.train_step(generators, D, C, g_optimizers, d_optimizer, real, z, config.beta)

    return take_step


def some_steps(take_step: Callable[[], object]) -> Callable[[int], None]:
    def run(_: int) -> None:
        for _ in range(STEPS):
            take_step()
        torch.cuda.synchronize()

    run(0)  # warm up, and record the graphs
    return run


def time_steps() -> None:
    print("| Script | Flags | Plain | `--eager` | Default | Gain over the first |")
    cases = [(gaussians, "--generators 8"), (mnist, ""), (celeba, ""), (dmgan, "")]
    cases += [(script, f"{flags} {PAPER_STEP[script]}") for script, flags in cases[:3]]
    cases += [(gaussians, "--preset paper"), (mnist, "--preset paper")]
    cases += [(celeba, "--preset paper --loss jsd")]
    for script, flags in cases:
        ways = {}
        if script is not dmgan and settings(script, flags).penalty == 0:
            ways["plain"] = plain_stepper(script, flags)
        ways["eager"] = script.stepper(*untrained(script, flags, DEVICE), eager=True)
        ways["default"] = script.stepper(*untrained(script, flags, DEVICE))
        seconds, _ = race([some_steps(take_step) for take_step in ways.values()], rounds=3)
        cells = {way: f"{1000 * s / STEPS:.2f} ms" for way, s in zip(ways, seconds, strict=True)}
        gain = f"{seconds[0] / seconds[-1]:.1f}x"
        print_row(
            script.NAME, flags, cells.get("plain", ""), cells["eager"], cells["default"], gain
        )


def plain_kmeans(points: Tensor, k: int, seed: int) -> float:
    """Lloyd's algorithm from one random start, until no label changes."""
    rows = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))[:k]
    centers, before = points[rows], None
    for _ in range(kmeans.MAX_ROUNDS):
        labels = torch.cdist(points, centers).argmin(dim=1)
        if before is not None and torch.equal(labels, before):
            break
        sums = torch.zeros_like(centers).index_add_(0, labels, points)
        centers, before = sums / labels.bincount(minlength=k).clamp(min=1)[:, None], labels
    return float((points - centers[labels]).square().sum())


def plain_fid(a: Tensor, b: Tensor) -> float:
    a, b = a.double(), b.double()
    s1, s2 = a.T.cov(), b.T.cov()
    overlap = torch.linalg.eigvals(s1 @ s2).sqrt().real.sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + s1.trace() + s2.trace() - 2 * overlap)


def compare(name: str, ours: Callable[..., float], plain: Callable[..., float], *x: Tensor) -> None:
    """Both take the tensors and a seed. Ours runs on the GPU and on the CPU, plain on the GPU."""
    moved = [values.to(DEVICE) for values in x]
    ours(*moved, 0)
    contenders: list[Callable[[int], float]] = [
        lambda seed: ours(*moved, seed),
        lambda seed: plain(*moved, seed),
        lambda seed: ours(*x, seed),
    ]
    (seconds, *others), (values, *references) = race(contenders, rounds=3)
    cells = [f"{1000 * s:.0f} ms ({s / seconds:.1f}x)" for s in others]
    cells += [f"{sum(values) / sum(reference) - 1:+.0e}" for reference in references]
    print_row(name, f"{1000 * seconds:.0f} ms", *cells)


def time_shared() -> None:
    print("| Work | Ours | Plain | Ours on the CPU | Result vs plain | vs the CPU |")
    torch.manual_seed(0)
    digits = mnist.load_data(None, "cpu")
    x = mnist.pixels(digits.x).flatten(1)
    grid = gaussians.load_data(Path("grid"), "cpu").x
    for name, points, k in [(digits.source.name, x, 5), ("the same", x, 100), ("grid", grid, 25)]:
        compare(
            f"K-means, {name}, k = {k}",
            lambda x, seed, k=k: kmeans.kmeans(x, k, seed).inertia,
            lambda x, seed, k=k: plain_kmeans(x, k, seed),
            points,
        )
    mixing = torch.randn(2048, 2048) / 45  # correlated and not negative, like a network's features
    a, b = ((torch.randn(10_000, 2048) @ mixing + shift).relu() for shift in (0, 0.1))
    compare(
        "FID, 10,000 x 2048 a side",
        lambda a, b, _: metrics.frechet_distance(a, b),
        lambda a, b, _: plain_fid(a, b),
        a,
        b,
    )


def tests() -> None:
    """A failure is printed, and the timings still run."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda"], check=False)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA GPU; benchmarks.speed times the CPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    parts = {"tests": tests, "steps": time_steps, "shared": time_shared}
    for part in sys.argv[1:] or parts:
        parts[part]()
