"""Time K-means and the Fréchet distance beside their peers, and a step against the generator count.

    pip install -e ".[benchmarks]" && python -m benchmarks.speed [kmeans] [frechet] [steps]

The contenders take turns, so that a slow moment of the machine falls on all of them.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy
import torch

import kmeans
import metrics
import mssgan_celeba
import mssgan_gaussians
import mssgan_mnist
from benchmarks.untrained import untrained


def race(contenders: list[Callable[[int], Any]], rounds: int) -> tuple[list[float], list[Any]]:
    """Each contender's median seconds, and its results. It is given the round as a seed."""
    seconds: list[list[float]] = [[] for _ in contenders]
    results: list[list[Any]] = [[] for _ in contenders]
    for seed in range(rounds):
        for contender, times, values in zip(contenders, seconds, results, strict=True):
            time.sleep(0.2)  # the last contender's threads spin for a moment after it returns
            start = time.perf_counter()
            values.append(contender(seed))
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds], results


def our_inertia(points: torch.Tensor, k: int, seed: int) -> float:
    return kmeans.kmeans(points, k, seed).inertia


def sklearn_inertia(points: torch.Tensor, k: int, seed: int) -> float:
    from sklearn.cluster import KMeans

    return KMeans(k, random_state=seed).fit(points.numpy()).inertia_


def faiss_inertia(points: torch.Tensor, k: int, seed: int) -> float:
    import faiss

    model = faiss.Kmeans(points.shape[1], k, seed=seed, max_points_per_centroid=len(points))
    return model.train(points.numpy())


def time_kmeans() -> None:
    digits = mssgan_mnist.pixels(mssgan_mnist.load_data(None, "cpu").x).flatten(1)
    cases = [("MNIST", digits, k) for k in (2, 5, 10, 100)]
    cases += [("MNIST, 2,000 digits", digits[-2000:], k) for k in (3, 8)]
    cases += [("grid, 500,000 points", mssgan_gaussians.load_data(Path("grid"), "cpu").x, 25)]
    cases += [("MNIST", digits, 2000)]
    print("| Data | k | Ours | scikit-learn | faiss | Inertia vs scikit-learn | vs faiss |")
    for name, points, k in cases:
        peers = (our_inertia, sklearn_inertia, faiss_inertia)
        rounds = 15 if len(points) <= 2000 else 3 if k < 2000 else 1  # a round takes 1 s to minutes
        (ours, *others), inertias = race([partial(f, points, k) for f in peers], rounds)
        cells = [f"{seconds:.3g} s ({seconds / ours:.1f}x)" for seconds in others]
        cells += [f"{sum(inertias[0]) / sum(peer) - 1:+.2%}" for peer in inertias[1:]]
        print(f"| {name} | {k} | {ours:.3g} s | {' | '.join(cells)} |", flush=True)


def sqrtm_distance(a: np.ndarray, b: np.ndarray) -> float:
    s1, s2 = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    offset = a.mean(axis=0, dtype=float) - b.mean(axis=0, dtype=float)
    return offset @ offset + np.trace(s1 + s2 - 2 * scipy.linalg.sqrtm(s1 @ s2).real)


def time_frechet() -> None:
    print("| Features | Ours | SciPy | Relative difference |")
    torch.manual_seed(0)
    mixing = torch.randn(2048, 2048) / 45  # correlated and not negative, like a network's features
    for count in (1000, 5000):
        a, b = ((torch.randn(count, 2048) @ mixing + shift).relu() for shift in (0, 0.1))
        contenders: list[Callable[[int], Any]] = [
            lambda _, a=a, b=b: metrics.frechet_distance(a, b),  # type: ignore[misc]
            lambda _, a=a, b=b: sqrtm_distance(a.numpy(), b.numpy()),  # type: ignore[misc]
        ]
        (ours, peer), (x, y) = race(contenders, rounds=3)
        cells = f"{ours:.2f} s | {peer:.1f} s ({peer / ours:.1f}x) | {abs(x[0] / y[0] - 1):.0e}"
        print(f"| {count:,} x 2048 a side | {cells} |", flush=True)


def some_steps(script: ModuleType, flags: str, steps: int = 40) -> Callable[[int], object]:
    take_step = script.stepper(*untrained(script, flags))
    return lambda _: [take_step() for _ in range(steps)]


def time_steps() -> None:
    cases = [(mssgan_mnist, (1, 2, 8)), (mssgan_gaussians, (1, 16)), (mssgan_celeba, (1, 5))]
    for script, counts in cases:
        seconds, _ = race([some_steps(script, f"--generators {k}") for k in counts], rounds=5)
        for k, time_k in zip(counts, seconds, strict=True):
            print(f"| {script.NAME} | {k} | {25 * time_k:.1f} ms | {time_k / seconds[0]:.2f}x |")


if __name__ == "__main__":
    parts = {"kmeans": time_kmeans, "frechet": time_frechet, "steps": time_steps}
    for part in sys.argv[1:] or parts:
        parts[part]()
