"""Scores for generative models, on torch tensors.

    frechet_distance(real_features, fake_features)   quality and variety in one number (FID)
    kernel_distance(real_features, fake_features)    the same without FID's bias (KID)
    precision_recall(real_features, fake_features)   quality and variety told apart
    sample_distribution(labels, classes)             are all classes drawn equally often?
    mode_coverage(labels, shares)                    how many modes are drawn, and how fairly?
    Inception().features(images)                     the features that FID and KID usually use

Features are (N, D), a row per sample. Labels are (N,) integers. Work stays on their device.
The scores need only torch: what reads images imports its other packages itself.

    python metrics.py REAL FAKE                      FID and KID of two sets of images
    python metrics.py REAL --save real.npz           keep the statistics, to use as REAL
"""

import argparse
import hashlib
import io
import math
import os
import socket
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from PIL import Image

T = TypeVar("T")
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


# ---- Kernel distance -----------------------------------------------------------------------------


def kernel_distance(real: Tensor, fake: Tensor, block: int = 1000) -> float:
    """KID (Bińkowski et al. 2018): the squared MMD under the kernel (a.b / D + 1)^3.

    It is unbiased, so it may be negative. Large sets are cut into random blocks, whose estimates
    are averaged, so time grows linearly.
    """
    check_features(real, fake, least=2)
    rng, blocks = torch.Generator().manual_seed(0), math.ceil(min(len(real), len(fake)) / block)
    rows = (torch.randperm(len(x), generator=rng).tensor_split(blocks) for x in (real, fake))
    total = 0.0
    for i, j in zip(*rows, strict=True):
        x, y = precise(real[i[: 2 * block]]), precise(fake[j[: 2 * block]])
        xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in [(x, x), (y, y), (x, y)])
        within = sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (xx, yy))
        total += float(within - 2 * xy.mean())
    if not math.isfinite(total):
        raise ValueError("features hold NaN or infinity")
    return total / blocks


# ---- Precision, recall, density and coverage -----------------------------------------------------


class PrecisionRecall(NamedTuple):
    precision: float  # share of fakes inside some real's ball: quality
    recall: float  # share of reals inside some fake's ball: variety
    density: float  # fakes in a real ball over reals in it, on average; may exceed 1
    coverage: float  # share of real balls that hold a fake


def distance_rows(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """The (N, M) squared distances from the rows of a to those of b, a few rows at a time."""
    norms = b.square().sum(dim=1)
    for part in a.split(max(1, CHUNK // len(b))):
        yield torch.addmm(norms, part, b.T, alpha=-2).add_(part.square().sum(dim=1, keepdim=True))


def precision_recall(real: Tensor, fake: Tensor, neighbours: int = 5) -> PrecisionRecall:
    """Precision and recall (Kynkäänniemi et al. 2019), density and coverage (Naeem et al. 2020).

    Each point has an open ball that reaches to its `neighbours`-th nearest point of its own set.
    A ball always holds its own centre, even where duplicates leave it no radius.
    """
    check_features(real, fake, least=neighbours + 1)
    if neighbours < 1 or not (real.isfinite().all() and fake.isfinite().all()):
        raise ValueError("features must be finite, and neighbours at least 1")
    origin = precise(real).mean(dim=0)
    real, fake = precise(real) - origin, precise(fake) - origin

    def balls(x: Tensor) -> tuple[Tensor, Tensor]:
        """Each ball's squared radius, and how many of x it holds: `neighbours`, but for ties."""
        radii, counts = [], []
        parts = x.split(max(1, CHUNK // len(x)))
        for distances, part in zip(distance_rows(x, x), parts, strict=True):
            reach = distances.topk(neighbours + 1, largest=False).values[:, -1]  # itself is first
            # Rounding must not put a point on the ball inside it, or the centre outside.
            margin = 1e-12 * (reach + part.square().sum(dim=1)) + 1e-300
            radii.append((reach - margin).maximum(margin))
            counts.append((distances < radii[-1][:, None]).sum(dim=1, dtype=torch.int32))
        return torch.cat(radii), torch.cat(counts)

    (real_radii, reals_inside), (fake_radii, _) = balls(real), balls(fake)
    held = torch.zeros_like(fake_radii, dtype=torch.bool)  # is this fake in any real ball?
    counts, done, recalled = [], 0, 0
    for distances in distance_rows(real, fake):
        inside = distances < real_radii[done : done + len(distances), None]
        held |= inside.any(dim=0)
        counts.append(inside.sum(dim=1, dtype=torch.int32))
        recalled += int((distances < fake_radii).any(dim=1).sum())
        done += len(distances)
    fakes_inside = torch.cat(counts).double()
    density = float((fakes_inside / reals_inside).sum()) / len(fake)
    coverage = float(fakes_inside.sign().mean())
    return PrecisionRecall(float(held.double().mean()), recalled / done, density, coverage)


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


# ---- Inception -----------------------------------------------------------------------------------

IMAGENET = "https://download.pytorch.org/models/inception_v3_google-0cc3c7bd.pth"
NETWORKS = {  # scores from different rows cannot be compared
    "torchvision": IMAGENET,
    "tensorflow": "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth",  # the FID network of most papers
    "dmgan": IMAGENET,  # with DM-GAN's input scaling
}


def download(url: str) -> dict[str, Tensor]:
    """Weights from torch's cache, fetched on first use."""
    socket.setdefaulttimeout(15)  # a network that drops packets must not hang the run
    try:
        return torch.hub.load_state_dict_from_url(
            url, map_location="cpu", check_hash=True, weights_only=True
        )
    except Exception as error:
        folder = Path(torch.hub.get_dir(), "checkpoints")
        raise ValueError(f"no weights ({type(error).__name__}); save {url} in {folder}") from error


def inception_layers(weights: dict[str, Tensor] | None) -> Any:
    """Inception-v3 up to its 2048 pooled features, frozen. It takes (B, 3, 299, 299) in [-1, 1]."""
    from torchvision import models

    net = models.Inception3(aux_logits=False, init_weights=False)
    net.fc = nn.Identity()
    if weights is not None:
        net.load_state_dict({k: v for k, v in weights.items() if not k.startswith(("Aux", "fc"))})
    return net.eval().requires_grad_(False)


def replace_pool(block: Any, pool: Callable[..., Tensor]) -> None:
    """Feed an Inception block's pooling branch with another pool of the block's input."""
    inputs: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    block.branch_pool.register_forward_pre_hook(lambda *_: pool(inputs.pop(), 3, 1, 1))


class Inception:
    """The feature network of FID and KID. `network` is a key of NETWORKS."""

    def __init__(self, network: str = "torchvision", device: str = "cpu") -> None:
        self.network, self.device = network, device
        self.net = net = inception_layers(download(NETWORKS[network]))
        if network == "tensorflow":  # its averages leave out the padding, and its last is a maximum
            for name in ("5b", "5c", "5d", "6b", "6c", "6d", "6e", "7b"):
                average = partial(F.avg_pool2d, count_include_pad=False)
                replace_pool(getattr(net, f"Mixed_{name}"), average)
            replace_pool(net.Mixed_7c, F.max_pool2d)
        for block in [block for block in net.modules() if hasattr(block, "bn")]:
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
        net.to(device, memory_format=torch.channels_last)

    def prepare(self, image: Tensor) -> Tensor:
        """uint8 (1 or 3, H, W) -> the network's input, (1, 3, 299, 299)."""
        if image.dtype != torch.uint8:
            raise ValueError(f"images must be uint8, from 0 to 255, not {image.dtype}")
        x, released = image.to(self.device).expand(1, 3, -1, -1).float(), self.network == "dmgan"
        x = F.interpolate(x, 299, mode="bilinear", antialias=released)
        if released:  # a rescaling meant for standardised pixels, applied to pixels in [0, 1]
            scale, shift = x.new_tensor([[0.458, 0.448, 0.45], [-0.03, -0.088, -0.188]])
            return x.round() / 255 * scale[:, None, None] + shift[:, None, None]
        return x / 127.5 - 1

    @torch.no_grad()
    def features(self, images: Iterable[Tensor], batch_size: int | None = None) -> Tensor:
        """uint8 images (C, H, W) of any sizes -> (N, 2048)."""
        size = batch_size or (4 if self.device == "cpu" else 128)  # 4 stay in a CPU's cache
        inputs, rows = map(self.prepare, images), []
        # Scores must not move with the caller's autocast, or with a GPU's TF32.
        no_autocast = torch.autocast(torch.device(self.device).type, enabled=False)
        with no_autocast, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            while batch := list(islice(inputs, size)):
                x = torch.cat(batch).contiguous(memory_format=torch.channels_last)
                rows.append(self.net(x))
        return torch.cat(rows)

    def remembered(self, images: Iterable[Tensor], key: str) -> Tensor:
        """features(), computed once for each `key` and kept beside torch's weights."""
        weights = self.net.Conv2d_1a_3x3.conv.bias.cpu().numpy().round(3).tobytes()
        name = hashlib.sha256(f"{self.network} {key}".encode() + weights).hexdigest()[:32]
        file = Path(torch.hub.get_dir(), "inception_features", f"{name}.pt")
        with suppress(Exception):  # absent or damaged: compute them again
            return torch.load(file, map_location=self.device, weights_only=True)
        features = self.features(images)
        with suppress(OSError, RuntimeError):  # a cache that cannot be written costs only time
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(features, file)
        return features


def image_scores(real: Tensor, fake: Tensor) -> dict[str, float]:
    """FID and KID, and precision to coverage on at most 5,000 random rows a side."""
    distances = {"fid": frechet_distance(real, fake), "kid": kernel_distance(real, fake)}
    real, fake = (x[shuffled(len(x))[:5000]] for x in (real, fake))
    return distances | precision_recall(real, fake)._asdict()


# ---- The command ---------------------------------------------------------------------------------


class Form(NamedTuple):
    """The size and the filter with which a script reads its training images."""

    width: int
    height: int
    resampling: str

    def __str__(self) -> str:
        return f"_{self.width}x{self.height}_{self.resampling}"


FACES = Form(64, 64, "bicubic")


class Source(NamedTuple):
    size: int  # 0 if a statistics file does not say
    files: Sequence[Path] = ()
    arrays: dict[str, Any] | None = None  # `samples`, or `mu` and `sigma`
    form: Form | None = None  # of samples


def open_source(path: Path, network: str | None) -> Source:
    """A folder of images, a run's folder, an .npz of `samples`, or an .npz of `mu` and `sigma`."""
    import numpy as np

    if (path / "checkpoint.pt").exists():
        path = path / "samples.npz"
        if not path.exists():
            raise ValueError("this run has no samples.npz; make one with --sample N")
    if path.is_dir():
        files = find_files(path)
        source = Source(len(files), files)
    else:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        if "mu" in arrays and "sigma" in arrays:
            if "network" not in arrays and not network:
                raise ValueError(
                    "it does not name its network; for pytorch-fid's add --network tensorflow"
                )
            if (made_by := str(arrays.get("network", network))) != (network or "torchvision"):
                raise ValueError(f"it is from another network; use --network {made_by}")
            return Source(int(arrays.get("count", 0)), arrays=arrays)
        x = arrays.get("samples", np.zeros(0))
        if x.dtype != np.uint8 or x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ValueError("need `mu` and `sigma`, or `samples` as uint8 (N, 1 or 3, H, W)")
        form = Form(x.shape[3], x.shape[2], "bilinear" if "captions" in arrays else "bicubic")
        source = Source(len(x), arrays=arrays, form=form)
    if source.size < 2:
        raise ValueError(f"need at least 2 images, found {source.size}")
    return source


def stored_gaussian(arrays: dict[str, Any], form: Form | None) -> Gaussian:
    """The statistics in a file: those of its images in this form, if it was made of a folder."""
    suffix = str(form) if form and f"mu{FACES}" in arrays else ""
    if f"mu{suffix}" not in arrays:
        raise ValueError("the statistics are for other samples; --save again, with these as FAKE")
    mean, covariance = (torch.from_numpy(arrays[n + suffix].astype(float)) for n in ("mu", "sigma"))
    if mean.shape != (2048,) or covariance.shape != (2048, 2048):
        raise ValueError("`mu` and `sigma` must be of Inception's 2048 features")
    if not (mean + covariance).isfinite().all():
        raise ValueError("the statistics hold NaN or infinity")
    return Gaussian(mean, covariance)


def images_of(source: Source, form: Form | None) -> Iterable[Tensor]:
    """Samples as they are, and files whole or in the given form."""
    from torchvision.transforms.functional import pil_to_tensor

    if source.arrays:
        return torch.from_numpy(source.arrays["samples"])
    largest = max(map(count_pixels, source.files))
    read = partial(read_fitted, form=form) if form else read_image
    ahead = max(1, min(16, 2**26 // largest))  # so that large photographs fit in memory
    return in_parallel(lambda file: pil_to_tensor(read(file)), source.files, ahead)


def compare_sources(paths: list[Path], flags: argparse.Namespace) -> None:
    """Against samples, a folder is read as for training; against a folder, whole."""
    import numpy as np

    sources, name = [], flags.network or "torchvision"
    for path in paths:
        try:
            sources.append(open_source(path, flags.network))
        except Exception as error:
            raise ValueError(f"cannot use {path}: {error}") from error
    form = sources[0].form or sources[-1].form
    stored = {i: s.arrays for i, s in enumerate(sources) if s.arrays and not s.form}
    known = {i: stored_gaussian(arrays, form) for i, arrays in stored.items()}
    net = cache(partial(Inception, name, flags.device))

    @cache
    def features(i: int, form: Form | None) -> Tensor:
        return net().features(counted(images_of(sources[i], form), sources[i].size, "Inception"))

    def gaussian(i: int, form: Form | None) -> Gaussian:
        return known.get(i) or Gaussian(
            *(v.cpu() for v in fit_gaussian(features(i, form).split(1024)))
        )

    if len(sources) == 2:
        counts = " against ".join(f"{s.size:,}" if s.size else "an unknown count" for s in sources)
        fid = gaussian_distance(gaussian(0, form), gaussian(1, form))
        print(f"Inception-v3 ({name}), images: {counts}\nFID {fid:.3f}")
        if not known:
            print(f"KID {kernel_distance(features(0, form), features(1, form)):.5f}")
    if flags.save:
        arrays: dict[str, Any] = {"network": name, "count": sources[0].size}
        for each in {None, FACES, form} if sources[0].files else {None}:
            arrays[f"mu{each or ''}"], arrays[f"sigma{each or ''}"] = gaussian(0, each)
        with whole_file(flags.save) as file:
            np.savez(file, **arrays | stored.get(0, {}))
        print(f"Wrote the statistics of {paths[0]} to {flags.save}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="FID and KID of two sets of images.")
    add = parser.add_argument
    add("real", type=Path, help="a folder of images, a run, a samples.npz or a statistics file")
    add("fake", type=Path, nargs="?", help="the same")
    add("--network", choices=NETWORKS, help="(default: torchvision)")
    add("--save", type=Path, metavar="FILE", help="write REAL's statistics, in pytorch-fid's form")
    add("--device", default=best_device(), help="(default: %(default)s)")
    flags = parser.parse_args(argv)
    print_any_text()
    if not (flags.fake or flags.save):
        sys.exit("error: give FAKE, or --save FILE")
    if flags.save and (flags.save.exists() or not flags.save.parent.is_dir()):
        sys.exit(f"error: --save needs a new file in an existing folder, not {flags.save}")
    try:
        compare_sources([path for path in (flags.real, flags.fake) if path], flags)
    except (ValueError, OSError, RuntimeError, AssertionError) as error:  # the last two: --device
        sys.exit("error: " + str(error).partition("\n")[0])


# ---- Helpers that the scripts share: files, progress and devices ---------------------------------

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"]  # not EPS, which is a program
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm"}
SUFFIXES |= {".pgm", ".heic", ".avif"}  # the last two are refused by name, not silently left out
CLUTTER = {"@eadir", "@__thumb", "@recycle", "#recycle", "$recycle.bin"}  # left by NAS and Windows
MAX_PIXELS = 178_956_970  # Pillow's own limit


def counted(items: Iterable[T], total: int, what: str, done: int = 0) -> Iterator[T]:
    """The items after the first `done`, with a live line of progress, or plain lines when piped."""
    start = shown = time.monotonic()
    live = sys.stdout.isatty()
    for count, item in enumerate(items, start=1):
        now, left = time.monotonic(), total - done - count
        if now - shown > (0.2 if live else 4) or (left == 0 and shown > start):
            shown, speed = now, count / (now - start)
            pace = f"{speed:.1f}/s, {left / speed:.0f} s left"
            line = f"{what}: {done + count:,} of {total:,}, {pace}"
            print(line, end="   \r" if live and left else "    \n", flush=True)
        yield item


def shuffled(count: int) -> Tensor:
    """The same random order of rows in every run."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """What is written replaces `path` whole or not at all, even under kill -9 or on a full disk."""
    buffer = io.BytesIO()
    yield buffer
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def one_writer(folder: Path) -> Iterator[None]:
    """Raise BlockingIOError if another process is training here. SQLite's lock works on every
    system, and ends with its process, even under kill -9."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    (lock := folder / ".lock").touch()
    with closing(sqlite3.connect(lock, timeout=0)) as connection:
        try:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise BlockingIOError(f"another process is training there: {error}") from None
        try:
            yield
        finally:
            with suppress(OSError):  # a refused command leaves nothing behind
                lock.unlink()
                for path in new_folders:
                    path.rmdir()


def print_any_text() -> None:
    """A name that the terminal's encoding lacks is escaped, and ends no run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def find_files(folder: Path, suffixes: set[str] = SUFFIXES, clutter: bool = False) -> list[Path]:
    """The images at any depth, in an order that ignores the nesting. Hidden files are left out,
    and so are thumbnails, wastebaskets and runs' figures, unless `clutter` is asked for."""

    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        is_run = {"checkpoint.pt", "log.csv"}.issubset(names)
        if not clutter and here != folder and (is_run or here.name.lower() in CLUTTER):
            folders.clear()
            continue
        for name in sorted(folders):
            if name.startswith(".") or (target := (here / name).resolve()) in seen:
                folders.remove(name)  # a link may lead back up the tree
            else:
                seen.add(target)
        folders.sort()
        visible = [name for name in names if not name.startswith(".")]
        files += [here / name for name in visible if os.path.splitext(name)[1].lower() in suffixes]
    return sorted(files, key=lambda file: (file.name.lower(), str(file)))


@contextmanager
def opened(file: Path) -> Iterator["Image.Image"]:
    """An image whose header alone has been read. Any fault in it names the file."""
    from PIL import Image

    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{file} has over {MAX_PIXELS:,} pixels; shrink or remove it") from None
    except Exception as error:
        raise ValueError(f"{file} is not a readable image ({error}); remove it") from error


def count_pixels(file: Path) -> int:
    with opened(file) as image:
        return image.width * image.height


def read_image(file: Path, least: int | None = None) -> "Image.Image":
    """Upright RGB, on white where transparent. A JPEG may come smaller, down to `least` pixels."""
    from PIL import Image

    with opened(file) as image:
        image.draft(None, (least, least) if least else None)
        deep = image.mode[0] in "IF" or ";16" in str(getattr(image, "tile", ""))
        image.load()
        orientation = image.getexif().get(0x0112)
    if deep:
        image = to_8_bits(image, file)
    # ImageOps.exif_transpose also rewrites the other tags, and fails on faulty ones.
    turns = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270"]
    turns += ["TRANSVERSE", "ROTATE_90"]
    if turn := dict(enumerate(turns, start=2)).get(orientation or 1):
        image = image.transpose(Image.Transpose[turn])
    if image.mode in ("RGBA", "LA", "PA", "P") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_8_bits(image: "Image.Image", file: Path) -> "Image.Image":
    """16 bits are read if they are in use. With fewer, or other numbers, white is unknown."""
    import numpy as np
    from PIL import Image

    unscaled = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")
    values = np.asarray(image)
    if image.mode[0] == "I":  # grey, which convert() would clip to white
        clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, values // 257).astype(np.uint8))
    if unscaled or (values.any() and np.asarray(image.convert("RGB")).max() < 64):
        raise ValueError(f"{file} does not say which value is white; save it with 8 bits a channel")
    return image


def read_fitted(file: Path, form: Form = FACES) -> "Image.Image":
    """The largest central part of this shape, at this size."""
    from PIL import Image, ImageOps

    image = read_image(file, least=2 * max(form.width, form.height))
    return ImageOps.fit(image, (form.width, form.height), Image.Resampling[form.resampling.upper()])


def in_parallel(work: Callable[[Any], T], items: Sequence[Any], ahead: int = 256) -> Iterator[T]:
    """map() on threads, at most `ahead` items in advance. Pillow decodes without Python's lock."""
    with ThreadPool(torch.get_num_threads()) as pool:
        for start in range(0, len(items), ahead):
            yield from pool.map(work, items[start : start + ahead])


def best_device() -> str:
    """CUDA, else MPS, else the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    # On MPS, older versions give BatchNorm wrong gradients when channels come last in memory:
    # github.com/pytorch/pytorch/issues/175189.
    if torch.mps.is_available() and torch.__version__ >= "2.14.1":
        return "mps"
    return "cpu"


def has_bfloat16(device: torch.device) -> bool:
    """Is it a CPU that multiplies 16-bit floats itself? Emulated, they are slower than float32."""
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def open_device(name: str) -> str:
    """Resolve "auto", and raise if the device does not work. A torchrun rank takes its own GPU."""
    name = best_device() if name == "auto" else name
    if (device := torch.device(name)).type == "cuda":  # graphs and NCCL use the current GPU
        own = int(os.environ.get("LOCAL_RANK", 0))
        torch.cuda.set_device(own if device.index is None else device.index)
    torch.zeros(1, device=name).cpu()
    return name


if __name__ == "__main__":
    main()
