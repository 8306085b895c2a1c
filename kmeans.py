"""K-means on torch tensors, on whatever device the points are on.

    centers, labels, inertia = kmeans(points, k=5, seed=0)

It is fast because the search is done on a stand-in for the data, a weighted sample or the first
principal axes, and only its winner is refined on all of it. And Lloyd's update reads only the
points that changed cluster.

Shapes: N points, D features, K clusters.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

SAMPLE = 2048  # points that the restarts see, or 32 per cluster if that is more
CHUNK = 2**19  # values in a temporary: it stays in cache, and memory never grows as N x K
TOLERANCE = 1e-4  # Lloyd stops once a round gains less than this share of the inertia
ROUGH = 1e-2  # the same, for starts that are only compared with each other
MAX_ROUNDS = 300
MANY = 64  # clusters, from which a round is dear, and a start's luck evens out over them
AXES = 48  # the most principal axes that stand in for the features


class Clustering(NamedTuple):
    centers: Tensor  # (K, D)
    labels: Tensor  # (N,) each point's nearest centre
    inertia: float  # sum of the squared distances to those centres


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """A caller's float16 would round the distances of far points together."""

    @wraps(function)
    def wrapper(points: Tensor, *args: Any, **options: Any) -> Any:
        with torch.autocast(points.device.type, enabled=False):
            return function(points, *args, **options)

    return wrapper


@without_autocast
def nearest(points: Tensor, centers: Tensor) -> Tensor:
    """Index of each point's nearest centre: (N, D), (K, D) -> (N,)."""
    # With o any origin and u = c - o: |x - c|^2 = |u|^2 + 2 o.u - 2 x.u + a term without c.
    # An origin among the centres keeps u small, so data far from zero keeps its precision.
    origin = centers.median(dim=0).values
    u = centers - origin
    bias = u.square().sum(dim=1) + 2 * u @ origin
    parts = points.split(max(1, CHUNK // len(centers)))
    scores = (torch.addmm(bias, x, u.T, alpha=-2) for x in parts)
    return torch.cat([part.min(dim=1).indices for part in scores])  # argmin is slower on a CPU


def squared_errors(points: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """Squared distance from each point to its own centre, from exact differences: (N,)."""
    rows, errors = max(1, CHUNK // points.shape[1]), points.new_empty(len(points))
    for x, i, out in zip(points.split(rows), labels.split(rows), errors.split(rows), strict=True):
        out.copy_(centers.index_select(0, i).sub_(x).norm(dim=1))
    return errors.square_()


def draw(odds: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Indices drawn with replacement, in proportion to `odds`; one seed serves every device."""
    total = odds.cpu().double().cumsum(dim=0)
    targets = total[-1] * torch.rand(count, generator=rng, dtype=torch.float64)
    return torch.searchsorted(total, targets).to(odds.device)


def plus_plus(points: Tensor, weights: Tensor, k: int, rng: torch.Generator) -> Tensor:
    """Greedy k-means++: draw a few far points, keep the one that lowers the inertia most."""
    centred = points - points[:: len(points) // 16 + 1].median(dim=0).values  # for precision
    norms = centred.square().sum(dim=1)
    errors = torch.full_like(weights, math.inf)
    chosen: list[Tensor] = []
    for _ in range(k):
        odds, trials = (weights * errors, 2 + int(math.log(k))) if chosen else (weights, 1)
        tried = draw(odds, trials, rng)
        distances = norms[tried, None] - 2 * centred[tried] @ centred.T + norms  # (trials, N)
        outcomes = distances.clamp(min=0).minimum(errors)
        best = (outcomes @ weights).argmin()
        errors = outcomes[best]
        chosen.append(tried[best])
    return points[torch.stack(chosen)]


def lloyd(points: Tensor, weights: Tensor, centers: Tensor, rough: bool = False) -> Clustering:
    """Move each centre to the mean of its points, assign the points again, and repeat."""

    def pull(rows: Tensor, owners: Tensor) -> Tensor:
        """For each centre, the weighted sum of (point - centre) over the rows it owns: (K, D)."""
        total = torch.zeros_like(centers)
        for part in rows.split(max(1, CHUNK // points.shape[1])):
            offsets = points.index_select(0, part).sub_(centers.index_select(0, owners[part]))
            total.index_add_(0, owners[part], offsets.mul_(weights[part, None]))
        return total

    clusters = torch.arange(len(centers), device=points.device)
    labels = nearest(points, centers)
    tolerance = TOLERANCE if len(centers) < MANY else 10 * TOLERANCE
    if rough:
        tolerance = ROUGH
    enough = tolerance * (squared_errors(points, centers, labels) @ weights)
    force = pull(torch.arange(len(points), device=points.device), labels)
    for _ in range(MAX_ROUNDS):
        mass = labels.bincount(weights, minlength=len(centers)).to(points.dtype)[:, None]
        shift = torch.where(mass > 0, force / mass, 0)
        centers = centers + shift
        gain = (mass * shift.square()).sum()
        if len(empty := clusters[mass[:, 0] == 0]):  # restart them on the worst-served points
            worst = squared_errors(points, centers, labels).topk(len(empty))
            centers[empty] = points[worst.indices]
            gain += worst.values.sum()
        before, labels = labels, nearest(points, centers)
        if gain <= enough:
            break
        # A centre is the mean of its old points, whose pulls cancel: only the movers count.
        moved = (labels != before).nonzero()[:, 0]
        force = pull(moved, labels) - pull(moved, before)
    inertia = (squared_errors(points, centers, labels) * weights).cpu().double().sum()
    return Clustering(centers, labels, float(inertia))


def weighted_sample(points: Tensor, k: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Enough of the points to find k clusters in, and a weight for each.

    A uniform sample would miss a rare distant cluster. So half of the draws go to points in
    proportion to their error under rough centres, and the weights undo that bias.
    """
    ones, size = points.new_ones(len(points)), max(SAMPLE, 32 * k)
    if len(points) <= size:
        return points, ones
    rough = plus_plus(points[draw(ones, SAMPLE, rng)], ones[:SAMPLE], min(k, MANY), rng)
    owners = nearest(points, rough)
    errors = squared_errors(points, rough, owners)
    odds = 1 + (errors / errors.mean()).nan_to_num()
    # A rough centre may sit on that cluster and hide its errors: each is due about 16 draws.
    odds = odds.maximum(32 * len(points) / size / owners.bincount()[owners])
    rows = draw(odds, size, rng)
    return points[rows], 1 / odds[rows]


def principal_axes(points: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Orthonormal directions in which the points vary most, roughly: (N, D) -> (D, count)."""
    centred = points - points.mean(dim=0)
    axes = torch.randn(points.shape[1], count, generator=rng).to(points.device, points.dtype)
    for _ in range(3):  # the covariance stretches any direction towards them
        stretched = ((centred @ axes).T @ centred).T  # X'X axes, without the (D, D) matrix
        axes = torch.linalg.qr(stretched.cpu().double()).Q.to(points.dtype).to(points.device)
    return axes


@torch.no_grad()
@without_autocast
def kmeans(points: Tensor, k: int, seed: int = 0, restarts: int | None = None) -> Clustering:
    """Cluster (N, D) points. With fewer than k distinct points, the spare clusters stay empty."""
    if restarts is None:
        restarts = 4 if k < MANY else 1
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(f"points must have shape (N, D), not {tuple(points.shape)}")
    if not 1 <= k <= len(points) or restarts < 1:
        raise ValueError(f"cannot make {k} clusters of {len(points)} points in {restarts} tries")
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    if not points.norm() < torch.finfo(points.dtype).max ** 0.4:
        raise ValueError("points hold NaN, infinity or values too large to square")
    rng = torch.Generator().manual_seed(seed)
    sample, weights = weighted_sample(points, k, rng)
    ones, axes = points.new_ones(len(points)), min(k + 8, AXES)  # k centres span k - 1 axes
    sample_saves_little = sample is points or k >= MANY
    if sample_saves_little and min(points.shape) > 4 * axes:  # so save on the features
        flattened = kmeans(points @ principal_axes(sample, axes, rng), k, seed, restarts)
        return lloyd(points, ones, means(points, flattened.labels, k))
    starts = [plus_plus(sample, weights, k, rng) for _ in range(restarts)]
    # With few points, the starts would be most of the work and refining their winner is cheap.
    tries = [lloyd(sample, weights, start, rough=sample is points) for start in starts]
    best = min(tries, key=lambda result: result.inertia)
    return lloyd(points, ones, best.centers)


def check_labels(labels: Any, points: Tensor) -> Tensor:
    """A clustering from elsewhere, as (N,) integers on the device of the points."""
    labels = torch.as_tensor(labels, device=points.device)
    used = labels.unique().tolist()
    if labels.shape != points.shape[:1] or used != list(range(len(used))):
        raise ValueError(f"need {len(points)} labels that use every number from 0 to K - 1")
    return labels.long()


def means(points: Tensor, labels: Tensor, k: int = 0) -> Tensor:
    """The means of k clusters or more, with zero for an empty one: (N, D), (N,) -> (K, D)."""
    sizes = labels.bincount(minlength=k).clamp(min=1)[:, None]
    return points.new_zeros(len(sizes), points.shape[1]).index_add_(0, labels, points) / sizes


@without_autocast
def choose_k(points: Tensor, most: int, seed: int = 0) -> tuple[int, dict[int, float]]:
    """The k from 2 to `most` with the highest mean silhouette, and every k's score.

    A point's silhouette is (b - a) / max(a, b), where a is its mean distance to the rest of its
    cluster and b that to the nearest other cluster. Merging two true clusters raises a, splitting
    one lowers b. It is measured on a sample. Identical points give k = 1.
    """
    rows = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))[:SAMPLE]
    sample = points[rows].to(torch.promote_types(points.dtype, torch.float32))
    sample = sample - sample.median(dim=0).values
    distances, scores = torch.cdist(sample, sample).fill_diagonal_(0), {}
    for k in range(2, min(most, len(sample) - 1) + 1):
        members = kmeans(sample, k, seed).labels[:, None] == torch.arange(k, device=points.device)
        sizes = members.sum(dim=0)
        if sizes.min() == 0:
            break
        to_each = distances @ members.to(sample.dtype) / (sizes - members.int())  # (N, K)
        a, b = to_each[members], to_each.masked_fill(members, math.inf).amin(dim=1)
        scores[k] = float(((b - a) / a.maximum(b)).nan_to_num().mean())  # a lone point scores 0
    return max(scores, key=scores.__getitem__, default=1), scores
