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
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
        # Recent GPUs convolve in TF32 by default, which would set their scores apart from a CPU's.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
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
    """FID, KID, precision, recall, density and coverage of two sets of features in random order."""
    distances = {"fid": frechet_distance(real, fake), "kid": kernel_distance(real, fake)}
    return distances | precision_recall(real[:5000], fake[:5000])._asdict()


# ---- The command ---------------------------------------------------------------------------------


class Source(NamedTuple):
    images: Iterable[Tensor] = ()
    size: int = 0  # 0 if a statistics file does not say
    statistics: Gaussian | None = None


def open_source(path: Path, network: str | None) -> Source:
    """A folder of images, an .npz of `samples`, or an .npz of `mu` and `sigma`."""
    import numpy as np
    from torchvision.transforms.functional import pil_to_tensor

    if path.is_dir():
        files = find_files(path)
        images = in_parallel(lambda file: pil_to_tensor(read_image(file)), files, ahead=16)
        source = Source(images, len(files))
    else:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        if "mu" in arrays and "sigma" in arrays:
            return read_statistics(arrays, network)
        x = arrays.get("samples", np.zeros(0))
        if x.dtype != np.uint8 or x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ValueError("need `mu` and `sigma`, or `samples` as uint8 (N, 1 or 3, H, W)")
        source = Source(torch.from_numpy(x), len(x))
    if source.size < 2:
        raise ValueError(f"need at least 2 images, found {source.size}")
    return source


def read_statistics(arrays: dict[str, Any], network: str | None) -> Source:
    if "network" not in arrays and not network:
        raise ValueError("it does not name its network; for pytorch-fid's add --network tensorflow")
    if (made_by := str(arrays.get("network", network))) != (network or "torchvision"):
        raise ValueError(f"it is from another network; use --network {made_by}")
    mean, covariance = (torch.from_numpy(arrays[name].astype(float)) for name in ("mu", "sigma"))
    if mean.shape != (2048,) or covariance.shape != (2048, 2048):
        raise ValueError("`mu` and `sigma` must be of Inception's 2048 features")
    if not (mean + covariance).isfinite().all():
        raise ValueError("the statistics hold NaN or infinity")
    return Source(size=int(arrays.get("count", 0)), statistics=Gaussian(mean, covariance))


def compare_sources(paths: list[Path], flags: argparse.Namespace) -> None:
    import numpy as np

    sources, name = [], flags.network or "torchvision"
    for path in paths:
        try:
            sources.append(open_source(path, flags.network))
        except Exception as error:
            raise ValueError(f"cannot use {path}: {error}") from error
    raw = [source for source in sources if source.statistics is None]
    net = Inception(name, flags.device) if raw else None
    features = [net.features(counted(s.images, s.size, "Inception")) for s in raw if net]
    fitted = (Gaussian(*(v.cpu() for v in fit_gaussian(x.split(1024)))) for x in features)
    gaussians = [source.statistics or next(fitted) for source in sources]
    if len(sources) == 2:
        counts = " against ".join(f"{s.size:,}" if s.size else "an unknown count" for s in sources)
        print(f"Inception-v3 ({name}), images: {counts}\nFID {gaussian_distance(*gaussians):.3f}")
    if len(features) == 2:
        print(f"KID {kernel_distance(features[0], features[1]):.5f}")
    if flags.save:
        with whole_file(flags.save) as file:
            mu, sigma = gaussians[0]
            np.savez(file, mu=mu, sigma=sigma, network=name, count=sources[0].size)
        print(f"Wrote the statistics of {paths[0]} to {flags.save}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="FID and KID of two sets of images.")
    add = parser.add_argument
    add("real", type=Path, help="a folder of images, a samples.npz or a statistics file")
    add("fake", type=Path, nargs="?", help="the same")
    add("--network", choices=NETWORKS, help="(default: torchvision)")
    add("--save", type=Path, metavar="FILE", help="write REAL's statistics, in pytorch-fid's form")
    add("--device", default=best_device(), help="(default: %(default)s)")
    flags = parser.parse_args(argv)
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


def counted(items: Iterable[T], total: int, what: str, done: int = 0) -> Iterator[T]:
    """The items after the first `done`, with a live line of progress, or plain lines when piped."""
    start = shown = time.monotonic()
    live = sys.stdout.isatty()
    for count, item in enumerate(items, start=1):
        now, left = time.monotonic(), total - done - count
        if now - shown > (0.2 if live else 4) or (left == 0 and shown > start):
            shown, speed = now, count / (now - start)
            line = (
                f"{what}: {done + count:,} of {total:,}, {speed:.1f}/s, {left / speed:.0f} s left"
            )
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


def find_files(folder: Path, suffixes: set[str] = SUFFIXES) -> list[Path]:
    """The images at any depth, without hidden ones, in an order that ignores the nesting."""

    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        for name in sorted(folders):
            if name.startswith(".") or (target := (here / name).resolve()) in seen:
                folders.remove(name)  # a link may lead back up the tree
            else:
                seen.add(target)
        folders.sort()
        visible = [name for name in names if not name.startswith(".")]
        files += [here / name for name in visible if os.path.splitext(name)[1].lower() in suffixes]
    return sorted(files, key=lambda file: (file.name.lower(), str(file)))


def read_image(file: Path, least: int | None = None) -> "Image.Image":
    """Upright RGB, on white where transparent. A JPEG may come smaller, down to `least` pixels."""
    import numpy as np
    from PIL import Image, ImageOps

    try:
        with Image.open(file, formats=FORMATS) as stored:
            stored.draft(None, (least, least) if least else None)
            image = ImageOps.exif_transpose(stored)
    except Exception as error:
        raise ValueError(f"{file} is not a readable image ({error}); remove it") from error
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
