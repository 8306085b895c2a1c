"""On a GPU if there is one: the CUDA tests, then steps, K-means and FID beside plain versions.

pip install -e ".[test]" && python -m benchmarks.gpu [tests] [steps] [shared]
"""

import copy
import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import dmgan_ms as dmgan
import kmeans
import metrics
import mssgan_celeba as celeba
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist
from benchmarks.runner import print_row
from benchmarks.speed import race, settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 16  # a multiple of every --penalty-every


def plain_algorithm_1(script: ModuleType, model: Any, args: Any) -> Callable[..., Tensor]:
    """The same layers, batch and penalty, with a module and an optimiser for each generator."""
    one = script.MSSGAN(args, 1, model.centers.shape[1]).generators.to(DEVICE)
    generators, D, C = (
        [copy.deepcopy(one) for _ in range(model.k)],
        model.discriminator,
        model.guide,
    )
    d_optimizer, *g_optimizers = (torch.optim.Adam(net.parameters()) for net in [D, *generators])
    rows = math.ceil(args.batch_size / model.k)

    def update(_model: Any, _optimizers: Any, x: Tensor, args: Any, step: int) -> Tensor:
        noise = partial(torch.randn, rows, 1, args.noise, device=DEVICE)
        real = x[torch.randint(len(x), (rows * model.k,), device=DEVICE)]
        real = real if script is gaussians else script.pixels(real)
        with torch.no_grad():
            both = torch.cat([real, *(G(noise()) for G in generators)])
        scores = D(both.requires_grad_(step % args.penalty_every == 0)).view(2, -1)
        loss = script.jsd_d_loss(*scores, torch.ones_like(scores[1]) / len(real))
        if both.requires_grad:
            loss = loss + args.penalty * script.squared_slopes(scores, both).mean()
        script.descend(d_optimizer, loss)
        for i, (G, optimizer) in enumerate(zip(generators, g_optimizers, strict=True)):
            fake = G(noise())
            loss = script.jsd_g_loss(D(fake)) - args.beta * C(fake).log_softmax(dim=1)[:, i].mean()
            script.descend(optimizer, loss)
        return loss.detach()

    return update


def stepper(script: ModuleType, k: int, way: str) -> Callable[[int], float]:
    """Steps at the default sizes on random data, warmed up. Reading a loss waits for the GPU."""
    x: Any = torch.randn(1000, 2, device=DEVICE)
    if script is dmgan:
        model = script.DMGAN(args := settings(script, ""), list("abc")).to(DEVICE)
        nets = [model.generator, *model.discriminators, model.image_encoder]
        parts = torch.rand(8, 3, 64, 64), torch.randint(1, 4, (8, 18)), torch.arange(8)
        x = dmgan.Batch(*(part.to(DEVICE) for part in parts))
    else:
        if script is not gaussians:
            shape = (1000, 1, 28, 28) if script is mnist else (1000, 3, 64, 64)
            x = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
        model = script.MSSGAN(args := settings(script, ""), k, x[0].numel()).to(DEVICE)
        nets = [model.generators, model.discriminator, model.guide.requires_grad_(False)]
    optimizers, update = script.make_optimizers(model, args), script.train_step
    if way != "eager":
        update = plain_algorithm_1(script, model, args) if way == "plain" else script.sped_up(*nets)

    def run(_: int) -> float:
        torch.set_float32_matmul_precision("high" if way == "compiled" else "highest")
        return float([update(model, optimizers, x, args, step) for step in range(STEPS)][-1].sum())

    run(0)
    return run


def time_steps() -> None:
    print("| Script | Generators | Plain | Default | `--compile` |")
    for script, k in [(gaussians, 8), (mnist, 2), (celeba, 5), (dmgan, 1)]:
        ways = ["plain", "eager", "compiled"][script is dmgan :]  # it has no Algorithm 1
        torch.compiler.reset()
        seconds, _ = race([stepper(script, k, way) for way in ways], rounds=3)
        cells = [f"{1000 * s / STEPS:.1f} ms ({seconds[0] / s:.1f}x)" for s in seconds]
        print_row(script.NAME, k, *[""] * (script is dmgan), *cells)
    torch.set_float32_matmul_precision("highest")


def plain_kmeans(points: Tensor, k: int) -> float:
    """Lloyd's algorithm from one random start, until no label changes."""
    centers, labels = points[torch.randperm(len(points))[:k]], points.new_zeros(len(points))
    while not torch.equal(labels, labels := torch.cdist(points, centers).argmin(dim=1)):
        centers = torch.stack([points[labels == i].mean(dim=0) for i in range(k)])
    return float((points - centers[labels]).square().sum())


def plain_fid(a: Tensor, b: Tensor) -> float:
    a, b = a.double(), b.double()
    s1, s2 = a.T.cov(), b.T.cov()
    overlap = torch.linalg.eigvals(s1 @ s2).sqrt().real.sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + s1.trace() + s2.trace() - 2 * overlap)


def time_shared() -> None:
    torch.manual_seed(0)
    x = mnist.pixels(mnist.load_data(mnist.BUNDLED, DEVICE).x).flatten(1).repeat(12, 1)
    x += 0.1 * torch.randn_like(x)
    a, b = torch.rand(2, 5000, 2048, device=DEVICE)
    work: dict[str, list[Callable[[int], Any]]] = {
        "K-means": [lambda _: plain_kmeans(x, 5), lambda seed: kmeans.kmeans(x, 5, seed).inertia],
        "FID": [lambda _: plain_fid(a, b), lambda _: metrics.frechet_distance(a, b)],
    }
    print("| Work | Plain | Ours | Our result over theirs |")
    for name, contenders in work.items():
        (plain, ours), (p, q) = race(contenders, rounds=3)
        print_row(name, f"{plain:.2f} s", f"{ours:.2f} s ({plain / ours:.1f}x)", sum(q) / sum(p))


def tests() -> None:
    if DEVICE == "cuda":  # a failure is printed, and the timings still run
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda"], check=False)


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: timing the CPU")
    parts = {"tests": tests, "steps": time_steps, "shared": time_shared}
    for part in sys.argv[1:] or parts:
        parts[part]()
