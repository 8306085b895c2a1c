"""Scores for generative models, on torch tensors.

    frechet_distance(real_features, fake_features)   quality and variety in one number (FID)
    precision_recall(real_features, fake_features)   the two told apart
    sample_distribution(labels, classes)             are all classes drawn equally often?
    mode_coverage(labels, shares)                    how many modes are drawn, and how fairly?

Features are (N, D), a row per sample. Labels are (N,) integers. Work stays on their device.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 2**21  # values in a temporary, so memory never grows as N x N


def precise(values: Tensor) -> Tensor:
    """The values in float64, which MPS lacks: there they go to the CPU."""
    return (values.cpu() if values.is_mps else values).detach().double()


def check_features(real: Tensor, fake: Tensor, least: int) -> None:
    if real.ndim != 2 or fake.ndim != 2 or not 0 < real.shape[1] == fake.shape[1]:
        shapes = f"{tuple(real.shape)} and {tuple(fake.shape)}"
        raise ValueError(f"features must have shapes (N, D) and (M, D), not {shapes}")
    if min(len(real), len(fake)) < least:
        raise ValueError(f"need at least {least} samples a side, got {len(real)} and {len(fake)}")


# ---- Fréchet distance ----------------------------------------------------------------------------


class Gaussian(NamedTuple):
    mean: Tensor  # (D,)
    covariance: Tensor  # (D, D)


def fit_gaussian(batches: Iterable[Tensor]) -> Gaussian:
    """Mean and covariance in float64, from batches of features that need not fit in memory."""
    count = 0
    for batch in map(precise, filter(len, batches)):
        if count == 0:  # sums around a point near the mean do not cancel when it is taken out
            origin = batch.mean(dim=0)
            total, products = torch.zeros_like(origin), origin.new_zeros(len(origin), len(origin))
        batch = batch - origin
        count += len(batch)
        total += batch.sum(dim=0)
        products.addmm_(batch.T, batch)
    if count < 2:
        raise ValueError(f"a covariance needs at least 2 samples, got {count}")
    if not products.isfinite().all():
        raise ValueError("features hold NaN or infinity")
    mean = total / count
    return Gaussian(origin + mean, products.addr_(mean, mean, alpha=-count) / (count - 1))


def gaussian_distance(real: Gaussian, fake: Gaussian) -> float:
    """MSSGAN Eq. 14: |m1 - m2|^2 + tr(S1 + S2 - 2 (S1 S2)^1/2). The paper omits the square."""
    # For any R with R R' = S1, the symmetric R' S2 R has the eigenvalues of S1 S2. The trace of
    # the root is the sum of their roots: no matrix square root, and no complex numbers.
    root, singular = torch.linalg.cholesky_ex(real.covariance)
    if singular:
        variances, axes = torch.linalg.eigh(real.covariance)
        root = (axes * variances.clamp(min=0).sqrt())[:, variances > 0]
    eigenvalues = torch.linalg.eigvalsh(root.T @ fake.covariance @ root)
    # Rounding turns zeros into +-1e-16 of the total, whose roots would add up to an error.
    overlap = eigenvalues[eigenvalues > 1e-16 * eigenvalues.abs().sum()].sqrt().sum()
    spread = real.covariance.trace() + fake.covariance.trace() - 2 * overlap
    return max(float((real.mean - fake.mean).square().sum() + spread), 0.0)


def frechet_distance(real_features: Tensor, fake_features: Tensor) -> float:
    """FID in the given features. Few samples bias it upward, so report their number with it."""
    check_features(real_features, fake_features, least=2)
    rows = max(1, CHUNK // real_features.shape[1])
    real, fake = (fit_gaussian(x.split(rows)) for x in (real_features, fake_features))
    return gaussian_distance(real, fake)


# ---- Precision, recall, density and coverage -----------------------------------------------------


class PrecisionRecall(NamedTuple):
    precision: float  # share of fakes inside some real's ball: quality
    recall: float  # share of reals inside some fake's ball: variety
    density: float  # real balls around a fake, on average, over `neighbours`; may exceed 1
    coverage: float  # share of real balls that hold a fake


def distance_rows(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """The (N, M) squared distances from the rows of a to those of b, a few rows at a time."""
    norms = b.square().sum(dim=1)
    for part in a.split(max(1, CHUNK // len(b))):
        yield torch.addmm(norms, part, b.T, alpha=-2).add_(part.square().sum(dim=1, keepdim=True))


def precision_recall(real: Tensor, fake: Tensor, neighbours: int = 5) -> PrecisionRecall:
    """Precision and recall (Kynkäänniemi et al. 2019), density and coverage (Naeem et al. 2020).

    Each point has an open ball that reaches to its `neighbours`-th nearest point of its own set.
    """
    check_features(real, fake, least=neighbours + 1)
    if neighbours < 1 or not (real.isfinite().all() and fake.isfinite().all()):
        raise ValueError("features must be finite, and neighbours at least 1")
    origin = precise(real).mean(dim=0)
    real, fake = precise(real) - origin, precise(fake) - origin

    def squared_radii(x: Tensor) -> Tensor:
        # A point is its own nearest, hence + 1. The margin keeps rounding from putting a point
        # that lies exactly on a ball, such as a duplicate, inside it.
        closest = (d.topk(neighbours + 1, largest=False).values for d in distance_rows(x, x))
        radii = torch.cat([d[:, -1] for d in closest])
        return radii - 1e-12 * (radii + x.square().sum(dim=1))

    real_radii, fake_radii = squared_radii(real), squared_radii(fake)
    balls = torch.zeros_like(fake_radii)  # for each fake, how many real balls hold it
    done = recalled = covered = 0
    for distances in distance_rows(real, fake):
        inside = distances < real_radii[done : done + len(distances), None]
        balls += inside.sum(dim=0, dtype=torch.int32)
        covered += int(inside.any(dim=1).sum())
        recalled += int((distances < fake_radii).any(dim=1).sum())
        done += len(distances)
    precision, density = float(balls.sign().mean()), float(balls.mean()) / neighbours
    return PrecisionRecall(precision, recalled / done, density, covered / done)


# ---- Classes and modes ---------------------------------------------------------------------------


class ModeCoverage(NamedTuple):
    modes: int  # how many hold at least one sample
    reverse_kl: float  # KL(samples || truth), in nats


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """The share of the labels that each class has: (N,) -> (classes,), summing to 1."""
    if labels.ndim != 1 or len(labels) == 0 or labels.is_floating_point():
        raise ValueError("labels must be a non-empty (N,) tensor of integers")
    if labels.min() < 0 or int(labels.max()) >= classes:
        raise ValueError(f"labels must lie in 0..{classes - 1}")
    return precise(labels.bincount(minlength=classes)) / len(labels)


def sample_distribution(labels: Tensor, classes: int, real_labels: Tensor | None = None) -> float:
    """MSSGAN Eq. 15: SD = sum over classes of |100 / classes - percentage drawn|.

    Unbalanced data has a floor: a perfect model of MNIST scores 3.8. Given `real_labels`, their
    percentages replace 100 / classes ("SD to data"), and a perfect model scores 0.
    """
    target = 1 / classes if real_labels is None else class_shares(real_labels, classes)
    return 100 * float((class_shares(labels, classes) - target).abs().sum())


def mode_coverage(labels: Tensor, shares: Tensor) -> ModeCoverage:
    """Compare each sample's mode, (N,), with the modes' true shares or counts, (M,).

    Sampling noise alone gives a reverse KL of about (M - 1) / 2N.
    """
    drawn = class_shares(labels, len(shares))
    truth = precise(shares).to(drawn.device)
    if not (truth.isfinite().all() and truth.min() >= 0 and truth.sum() > 0):
        raise ValueError("shares must be finite, not negative and not all zero")
    divergence = (drawn.xlogy(drawn) - drawn.xlogy(truth / truth.sum())).sum()
    return ModeCoverage(int((drawn > 0).sum()), max(float(divergence), 0.0))
