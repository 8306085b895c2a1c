"""Every test. None needs a network; those that take `device` also run on CUDA where it exists."""

import contextlib
import copy
import dataclasses
import errno
import functools
import gc
import gzip
import inspect
import io
import json
import math
import os
import pickle
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import types
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import scipy
import torch
import torchvision
from PIL import Image, ImageOps
from pytest import approx
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

import dmgan_ms as dmgan
import kmeans
import metrics
import mssgan_celeba as celeba
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist
from benchmarks import plain_dmgan
from benchmarks.untrained import settings, untrained
from docs.examples import mssgan_plain
from test_fixtures.simulated_device import Simulated

gc.freeze()  # or each full collection walks all that torch imported
ROOT = Path(__file__).parent
SCRIPTS = [gaussians, mnist, celeba, dmgan]
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
DIGITS = dict(np.load(mnist.BUNDLED))
IMAGES, LABELS = DIGITS["images"][::50], DIGITS["labels"][::50]  # 100 digits, ten of each
on_devices = pytest.mark.parametrize("device", DEVICES)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32)


def picture(seed, size=(40, 48)):
    """Smooth random colours."""
    cells = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        content.save(path)
    return path


def save_pictures(folder, count, shift=0):
    """Images with a caption file beside each."""
    for i in range(count):
        save(folder / f"{i:03}.png", picture(i + shift))
        color = ["red", "blue", "green"][(i + shift) % 3]
        save(folder / f"{i:03}.txt", f"a {color} thing for $\\x=$\nthing number {i} is {color}")
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_downloads(tmp_path_factory):
    """An empty torch cache, and weights at a closed port of this machine."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fetch, url = torch.hub.download_url_to_file, f"http://127.0.0.1:{closed.getsockname()[1]}"
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        patch.setenv("no_proxy", "*")
        patch.setattr(torch.hub, "download_url_to_file", lambda _, *a, **k: fetch(url, *a, **k))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_core_for_each_worker(request):
    """A test's child processes get the same number of threads, so that they round alike."""
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(request.config, "workerinput"):  # under pytest -n
            torch.set_num_threads(1)
            for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
                patch.setenv(name, "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def few_faces_checked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(celeba, "CHECKED", 20)
        yield


@pytest.fixture(scope="session")
def inception_weights():
    torch.manual_seed(0)
    weights = torchvision.models.Inception3(aux_logits=False, init_weights=False).state_dict()
    for name, values in weights.items():
        if values.ndim == 4:
            nn.init.kaiming_normal_(values)
        elif ".bn." in name and values.ndim:
            values += 0.1 * torch.randn_like(values)
    return weights


@pytest.fixture
def random_inception(inception_weights, monkeypatch):
    monkeypatch.setattr(metrics, "download", lambda url: inception_weights)


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but saved empty, which saves time."""
    monkeypatch.setattr(mnist.Figure, "savefig", lambda *_, **__: None)


@pytest.fixture
def briefly_fitted(monkeypatch):
    """Helper networks take at most 300 steps, which saves time."""
    fit = mnist.fit
    for script in (mnist, celeba):
        monkeypatch.setattr(
            script, "fit", lambda net, loss, count, steps: fit(net, loss, count, min(steps, 300))
        )


@pytest.fixture
def unscored(monkeypatch):
    """Runs stop after training, which saves time."""
    for script in SCRIPTS:
        monkeypatch.setattr(script, "score", lambda *_: {"generators": []})
        monkeypatch.setattr(
            script, "plot_stages" if script is dmgan else "plot_results", lambda *_: None
        )
        monkeypatch.setattr(script, "preview", lambda *_: None)
        monkeypatch.setattr(script, "save_scores", lambda *_: None)


# ---- kmeans.py -----------------------------------------------------------------------------------


@on_devices
@pytest.mark.parametrize("seed", range(6))
def test_kmeans_agrees_with_scipy(seed, device):
    n, d, k = [(50, 1, 2), (300, 2, 5), (3000, 3, 7), (9000, 20, 4), (40, 90, 3), (5000, 2, 9)][
        seed
    ]
    points = normal(n, d, seed=seed) + 3 * normal(k, d, seed=seed + 9)[torch.arange(n) % k]
    centers, labels, inertia = kmeans.kmeans(points.to(device), k, seed)
    assert centers.device.type == labels.device.type == device
    x = points.double().numpy()
    expected, distances = scipy.cluster.vq.vq(x, centers.double().cpu().numpy())
    assert (labels.cpu().numpy() == expected).all()
    assert inertia == approx((distances**2).sum(), rel=1e-5)
    converged, _ = scipy.cluster.vq.kmeans2(x, centers.double().cpu().numpy(), iter=100)
    assert inertia <= 1.005 * (scipy.cluster.vq.vq(x, converged)[1] ** 2).sum()
    np.random.seed(seed)
    peers = [scipy.cluster.vq.kmeans2(x, k, iter=50, minit="++")[0] for _ in range(9)]
    typical = np.median([(scipy.cluster.vq.vq(x, peer)[1] ** 2).sum() for peer in peers])
    assert inertia <= 1.005 * typical  # any one start may be lucky


@on_devices
@pytest.mark.parametrize(("n", "k"), [(500, 5), (6000, 70)])
def test_kmeans_on_principal_axes_finds_every_blob(n, k, device):
    """The last blob has three points, and lies along a feature in which no other point varies."""
    truth = torch.arange(n) % (k - 1)
    truth[:3] = k - 1
    points = 1000 + 0.01 * normal(n, 200) + normal(k, 200, seed=1)[truth]
    points[:, 0] = 50 * (truth == k - 1)
    centers, labels, inertia = kmeans.kmeans(points.to(device), k)
    assert len((truth * k + labels.cpu()).unique()) == len(labels.unique()) == k
    assert inertia == approx(float((points - centers[labels].cpu()).square().sum()), rel=1e-4)
    copies = points[1:5].repeat(n // 4, 1).to(device)
    assert kmeans.kmeans(copies, k).inertia == approx(0, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_principal_axes_agree_with_scipy(seed):
    points = 50 + normal(400, 30, seed=seed) @ (normal(30, 30) * 0.4 ** torch.arange(30)[:, None])
    axes = kmeans.principal_axes(points, 5, torch.Generator().manual_seed(seed)).numpy()
    exact = scipy.linalg.eigh(np.cov(points.numpy().T))[1][:, -3:]
    assert axes.T @ axes == approx(np.eye(5), abs=1e-5)
    assert np.linalg.norm(axes.T @ exact, axis=0) == approx(1, abs=1e-3)


def test_kmeans_with_one_cluster_is_the_mean():
    centers, labels, inertia = kmeans.kmeans(torch.tensor([[0, 0], [2, 0], [4, 6]]), 1)
    assert centers.tolist() == [[2, 2]] and labels.tolist() == [0, 0, 0]
    assert inertia == approx(8 + 4 + 20)


@pytest.mark.parametrize("copies", [2, 3000])
@pytest.mark.parametrize("k", [3, 5])
def test_kmeans_on_duplicates(k, copies):
    points = normal(3, 4).repeat(copies, 1)
    centers, labels, inertia = kmeans.kmeans(points, k)
    assert inertia == 0 and torch.equal(centers[labels], points) and centers.isfinite().all()


def test_kmeans_far_from_the_origin():
    centers, labels, inertia = kmeans.kmeans(10_000 + tensor(0, 0.125, 1, 1.125)[:, None], 2)
    assert (centers[labels, 0] - 10_000).tolist() == [0.0625, 0.0625, 1.0625, 1.0625]
    assert inertia == approx(4 * 0.0625**2)


@pytest.mark.parametrize("place", [0.0, 1e3, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_kmeans_finds_a_rare_distant_cluster(place, seed):
    points = 0.1 * normal(100_000, 2, seed=seed)
    points[:, 0] += 100 * (-1) ** torch.arange(100_000)
    points[:3] = place
    assert sorted(kmeans.kmeans(points, 3, seed).labels.bincount().tolist()) == [3, 49_998, 49_999]


def test_kmeans_finds_five_far_points_even_under_a_rough_centre():
    points = 0.01 * normal(200_000, 2)
    points[:5] += 100  # the first draw of 2,048 holds one of them on one seed of twenty
    for seed in range(40):
        assert kmeans.kmeans(points, 2, seed).labels.bincount().min() == 5


def test_kmeans_ignores_the_callers_autocast():
    with torch.autocast("cpu", torch.float16):
        assert kmeans.kmeans(tensor(0, 1, 1000, 1001)[:, None], 2).inertia == 1


def test_lloyd_refills_an_empty_cluster():
    points = tensor(0, 1, 10, 11, 20, 21)[:, None]
    result = kmeans.lloyd(points, torch.ones(6), tensor(0, 10, 999)[:, None])
    assert sorted(result.centers[:, 0].tolist()) == approx([0.5, 10.5, 20.5])


def test_kmeans_seed_is_its_own():
    points, state = normal(5000, 3), torch.get_rng_state()
    first, again, other = (kmeans.kmeans(points, 6, seed).centers for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("count", [3, 50_000])
def test_kmeans_refuses_values_that_are_not_finite(bad, count):
    points = normal(count, 2)
    points[1, 1] = bad
    with pytest.raises(ValueError, match="NaN"):
        kmeans.kmeans(points, 2)


@pytest.mark.parametrize(("shape", "k"), [((2, 3), 3), ((2, 3), 0), ((0, 3), 1), ((5,), 1)])
def test_kmeans_refuses_bad_sizes(shape, k):
    with pytest.raises(ValueError, match=r"clusters|shape"):
        kmeans.kmeans(torch.zeros(shape), k)


@on_devices
def test_silhouette_by_hand(device):
    k, scores = kmeans.choose_k(tensor(0, 1, 10, 12)[:, None].to(device), most=9)
    two = (10 / 11 + 9 / 10 + 7.5 / 9.5 + 9.5 / 11.5) / 4
    assert k == 2 and scores == approx({2: two, 3: (9 / 10 + 8 / 9) / 4})
    assert kmeans.choose_k(torch.ones(9, 2), most=5) == (1, {})


@pytest.mark.parametrize(("name", "k"), [("ring", 8), ("grid", 25)])
def test_choose_k_counts_the_modes(name, k):
    assert kmeans.choose_k(gaussians.load_data(Path(name), "cpu").x, most=32)[0] == k


# ---- metrics.py ----------------------------------------------------------------------------------


@on_devices
@pytest.mark.parametrize("seed", range(4))
def test_frechet_distance_agrees_with_scipy(seed, device, monkeypatch):
    monkeypatch.setattr(metrics, "CHUNK", 500)
    d = 2 + 9 * seed
    a = normal(300, d, seed=seed).double() @ normal(d, d, seed=5).double() + 1e6
    b = normal(200, d, seed=seed + 10).double() * 2 + 1e6 + 1
    s1, s2 = np.cov(a.numpy().T), np.cov(b.numpy().T)
    expected = (a.mean(0) - b.mean(0)).square().sum().item()
    expected += np.trace(s1 + s2 - 2 * scipy.linalg.sqrtm(s1 @ s2).real)
    assert metrics.frechet_distance(a.to(device), b.to(device)) == approx(expected, rel=1e-8)


def test_frechet_distance_by_hand():
    # Means 1 and 5, variances 2 and 8: 4^2 + 2 + 8 - 2 * 4.
    assert metrics.frechet_distance(tensor(0, 2)[:, None], tensor(3, 7)[:, None]) == approx(18)


@pytest.mark.parametrize(("n", "m"), [(10, 12), (10, 200), (200, 2)])
def test_frechet_distance_on_singular_covariances(n, m):
    a, b = normal(n, 64).double(), normal(m, 64, seed=1).double()
    u, v = (a - a.mean(0)) / (n - 1) ** 0.5, (b - b.mean(0)) / (m - 1) ** 0.5
    expected = (a.mean(0) - b.mean(0)).square().sum() + u.square().sum() + v.square().sum()
    expected -= 2 * scipy.linalg.svdvals((u @ v.T).numpy()).sum()
    assert metrics.frechet_distance(a, b) == approx(float(expected), rel=1e-7)
    assert 0 <= metrics.frechet_distance(a, a) < 1e-6
    assert metrics.frechet_distance(torch.ones(5, 3), torch.zeros(4, 3)) == 3


@on_devices
@pytest.mark.parametrize("seed", range(4))
def test_precision_recall_agrees_with_scipy(seed, device, monkeypatch):
    monkeypatch.setattr(metrics, "CHUNK", 1000)
    real, fake = normal(150, 3, seed=seed) + 1000, normal(90, 3, seed=seed + 7) * 0.7 + 1000.5
    fake[: 10 * seed] = real[:10].repeat(seed, 1)  # copies lie exactly on other points' balls
    cdist, k = scipy.spatial.distance.cdist, 2 + seed
    real_radii, fake_radii = (np.sort(cdist(x, x))[:, k] for x in (real, fake))
    inside = cdist(real, fake) < real_radii[:, None]
    recall = (cdist(real, fake) < fake_radii).any(1).mean()
    expected = inside.any(0).mean(), recall, inside.sum() / k / 90, inside.any(1).mean()
    assert metrics.precision_recall(real.to(device), fake.to(device), k) == approx(expected)


def test_sample_distribution_by_hand():
    labels = torch.tensor([0, 0, 0, 1])  # 75, 25, 0 and 0%
    assert metrics.sample_distribution(labels, 4) == approx(50 + 0 + 25 + 25)
    assert metrics.sample_distribution(labels, 4, torch.tensor([0, 1])) == approx(25 + 25)


def test_mode_coverage_agrees_with_scipy():
    found, divergence = metrics.mode_coverage(torch.tensor([0, 0, 0, 2]), tensor(1, 2, 5))
    assert found == 2 and divergence == approx(scipy.stats.entropy([3, 0, 1], [1, 2, 5]))


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (metrics.frechet_distance, normal(1, 3), normal(9, 3)),
        (metrics.frechet_distance, normal(9, 2), normal(9, 3)),
        (metrics.frechet_distance, normal(9, 3), normal(9, 3) * math.nan),
        (metrics.precision_recall, normal(5, 3), normal(9, 3)),
        (metrics.precision_recall, normal(9, 3) * math.inf, normal(9, 3)),
        (metrics.sample_distribution, torch.tensor([0, 4]), 4),
        (metrics.sample_distribution, torch.tensor([], dtype=torch.long), 4),
        (metrics.mode_coverage, torch.tensor([0]), tensor(0, 0)),
    ],
)
def test_metrics_refuse_bad_input(function, a, b):
    with pytest.raises(ValueError):
        function(a, b)


@on_devices
def test_kernel_distance_by_hand_and_unbiased(device):
    real, fake = tensor(0, 1)[:, None].to(device), tensor(1, 2)[:, None].to(device)
    assert metrics.kernel_distance(real, fake) == approx(1 + 27 - 2 * (1 + 1 + 8 + 27) / 4)
    a, b = normal(6000, 8).to(device), normal(6000, 8, seed=1).to(device)
    assert abs(metrics.kernel_distance(a, b, block=50)) < 0.02
    whole, blocks = (metrics.kernel_distance(a[:2000], b[:2000] + 1, n) for n in (2000, 200))
    assert blocks == approx(whole, rel=0.05) and whole > 1


@on_devices
@pytest.mark.usefixtures("random_inception")
def test_inception_equals_torchvision_at_any_batch_size(inception_weights, device):
    plain = torchvision.models.Inception3(aux_logits=False, init_weights=False).eval()
    plain.load_state_dict(inception_weights)
    plain.fc = nn.Identity()
    images = torch.stack([pil_to_tensor(picture(seed)) for seed in range(3)])
    expected = plain(nn.functional.interpolate(images / 127.5 - 1, 299, mode="bilinear")).detach()
    net = metrics.Inception(device=device)
    for size in (1, 2):
        torch.testing.assert_close(net.features(images, size).cpu(), expected, atol=1e-3, rtol=1e-3)
    first = net.remembered(images[:1], device)
    assert torch.equal(net.remembered([], device), first)  # the images are not needed again


@pytest.mark.usefixtures("random_inception")
def test_the_tensorflow_network_equals_pytorch_fids(inception_weights, monkeypatch):
    peer = pytest.importorskip("pytorch_fid.inception")
    weights = inception_weights | {"fc.weight": torch.ones(1008, 2048), "fc.bias": torch.ones(1008)}
    monkeypatch.setattr(peer, "load_state_dict_from_url", lambda *_, **__: weights)
    image = pil_to_tensor(picture(0))[None]
    expected = peer.InceptionV3().eval()(image / 255)[0].flatten(1)
    ours = metrics.Inception("tensorflow").features(image)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("random_inception")
def test_the_metrics_command_takes_folders_samples_and_statistics(tmp_path, capsys, monkeypatch):
    def in_256_features(*sides, distance=metrics.gaussian_distance):  # all 2048 take seconds
        return distance(*(metrics.Gaussian(m[:256], s[:256, :256]) for m, s in sides))

    monkeypatch.setattr(metrics, "gaussian_distance", in_256_features)

    def fid(*argv):
        metrics.main([*map(str, argv), "--device", "cpu"])
        return float(re.findall(r"FID (\S+)", capsys.readouterr().out)[0])

    real, fake, saved = save_pictures(tmp_path / "a", 2), tmp_path / "b.npz", tmp_path / "a.npz"
    np.savez(fake, samples=np.stack([picture(7), picture(8)]).transpose(0, 3, 1, 2))
    direct = fid(real, fake, "--save", saved)
    assert direct > 0 and fid(saved, fake) == approx(direct, rel=1e-4)
    assert "--network torchvision" in refusal(metrics, saved, fake, "--network", "tensorflow")
    assert "new file" in refusal(metrics, real, "--save", saved)
    np.savez(saved, mu=np.zeros(2048), sigma=np.eye(2048))
    assert "does not name" in refusal(metrics, saved, fake)
    assert fid(saved, fake, "--network", "torchvision") > 0


@pytest.mark.parametrize(
    ("version", "device"), [("2.9.0", "cpu"), ("2.13.0", "cpu"), ("2.14.1", "mps"), ("3.0", "mps")]
)
def test_a_mac_uses_mps_only_where_its_gradients_are_right(version, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert metrics.best_device() == device


@pytest.fixture
def corner_features(monkeypatch):
    """A quick stand-in for Inception, which notices any other crop or size."""

    def features(net, images):
        rows = [image[:, :8, :8].flatten().float() for image in images]
        return nn.functional.pad(torch.stack(rows), (0, 2048 - 192))

    monkeypatch.setattr(metrics.Inception, "__init__", lambda *_: None)
    monkeypatch.setattr(metrics.Inception, "features", features)
    monkeypatch.setattr(metrics, "gaussian_distance", lambda a, b: float((a.mean - b.mean).norm()))


@pytest.mark.usefixtures("corner_features")
def test_a_folders_own_crops_score_0_through_the_command(tmp_path, capsys):
    def fid(*argv):
        metrics.main([*map(str, argv)])
        return float(re.findall(r"FID (\S+)", capsys.readouterr().out)[0])

    real, run, saved = save_pictures(tmp_path / "real", 20), tmp_path / "run", tmp_path / "a.npz"
    save(run / "checkpoint.pt", "")
    assert "--sample" in refusal(metrics, real, run)
    np.savez(run / "samples.npz", samples=celeba.load_data(real).x)
    metrics.main([str(real), "--save", str(saved)])
    assert fid(real, run) == fid(run, real) == fid(saved, run) == fid(saved, real) == 0
    data = dmgan.load_data(real)
    squares = [dmgan.read_square(example, 32) for example in data.train + data.test]
    np.savez(run / "samples.npz", samples=torch.stack(squares), captions=["a"] * 20)
    assert fid(real, run) == 0 and "--save again" in refusal(metrics, saved, run)


@pytest.mark.usefixtures("corner_features")
def test_statistics_are_saved_whole_or_not_at_all(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    real = save_pictures(tmp_path / "real", 2)
    assert "No space" in refusal(metrics, real, "--save", tmp_path / "a.npz")
    assert list(tmp_path.iterdir()) == [real]


@pytest.mark.usefixtures("random_inception")
def test_inception_takes_bytes_and_ignores_autocast():
    net, image = metrics.Inception(), pil_to_tensor(picture(0))[None]
    with torch.autocast("cpu"):
        features = net.features(image)
    assert torch.equal(features, net.features(image))
    with pytest.raises(ValueError, match="uint8"):
        net.features(image / 255)


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_perfect_on_the_data_itself_in_any_order(seed):
    order = torch.randperm(600, generator=torch.Generator().manual_seed(seed))
    x, other = normal(600, 2, seed=seed), normal(600, 2, seed=seed + 9)
    for points in (x, x.round(), x[:100].repeat(6, 1)):
        assert metrics.precision_recall(points, points[order]) == approx([1] * 4)
        assert metrics.frechet_distance(points, points[order]) < 1e-9
    assert min(metrics.precision_recall(x.round(), other.round())) > 0.9
    assert metrics.image_scores(x[order], other) == approx(metrics.image_scores(x, other))
    assert metrics.precision_recall(x, x[:6].repeat(100, 1)).recall == 6 / 600  # collapse shows


def test_threads_keep_the_order(monkeypatch):
    second_is_done = threading.Event()

    def work(i):
        assert i != 0 or second_is_done.wait(60)
        second_is_done.set()
        return -i

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert [*metrics.in_parallel(work, range(11), ahead=4)] == [-i for i in range(11)]


def test_missing_weights_say_where_to_put_them(tmp_path):
    message = refusal(metrics, save_pictures(tmp_path, 2), tmp_path)
    assert metrics.NETWORKS["torchvision"] in message and torch.hub.get_dir() in message


# ---- Losses, worked by hand ----------------------------------------------------------------------


def test_jsd_losses():
    real, fake = tensor(0.8, 0.5).logit(), tensor(0.1, 0.6).logit()
    expected = -math.log(0.8 * 0.5) / 2 - 0.25 * math.log(0.9) - 0.75 * math.log(0.4)
    assert mnist.jsd_d_loss(real, fake[None], tensor(0.25, 0.75)) == approx(expected)
    assert mnist.jsd_g_loss(fake) == approx(math.log(0.9 * 0.4) / 2)
    assert mnist.jsd_g_loss(tensor(1000)) == -1000


def test_the_covering_loss_weighs_by_odds_and_never_goes_flat():
    logits = tensor(0.5, 0.75).logit()  # odds of 1 and 3
    assert mnist.covering_g_loss(logits) == approx(-math.log(2) / 2)
    for shift in (0, -200):
        slopes = torch.func.grad(mnist.covering_g_loss)(logits.double() + shift)
        assert slopes.tolist() == approx([-1 / 8, -3 / 8])


def test_subspace_loss():
    logits = torch.tensor([[[0.9, 0.1], [0.7, 0.3]], [[0.5, 0.5], [0.2, 0.8]]]).log() + 5
    assert mnist.subspace_loss(logits) == approx(-math.log(0.9 * 0.3 * 0.5 * 0.8) / 4)
    # Generator 0 has no stray, and generator 1 has one of two.
    assert mnist.subspace_loss(logits, slack=0.5) == approx(-math.log(0.3 * 0.8) / 4)
    assert mnist.subspace_loss(logits, slack=0.51) == 0


def test_wasserstein_losses():
    assert mnist.wasserstein_d_loss(tensor(3, 5), tensor(4, -8)[None], tensor(0.75, 0.25)) == 1 - 4
    assert mnist.wasserstein_g_loss(tensor(4, -8)) == 2


def test_gradient_penalties():
    x = tensor(1, 2, 0, 3).view(2, 2).requires_grad_()
    assert mnist.squared_slopes(x.square().sum(1), x).tolist() == [4 + 16, 36]
    critic = nn.Sequential(nn.Flatten(), nn.Linear(2, 1))
    critic[1].weight.data = tensor(3, 4)[None]
    penalty = mnist.wasserstein_penalty(critic, normal(5, 1, 1, 2), normal(5, 1, 1, 2, seed=1))
    penalty.backward()
    assert penalty.item() == approx((5 - 1) ** 2)
    assert critic[1].weight.grad[0].tolist() == approx([8 * 3 / 5, 8 * 4 / 5])


def test_began_losses():
    real, fake, weights = tensor(-0.3, -0.5), tensor(-0.1, -0.2)[None], tensor(0.5, 0.5)
    loss, balance = mnist.began_d_loss(real, fake, weights, torch.tensor(0.2), 0.5, 0.001)
    assert loss == approx(0.4 - 0.2 * 0.15) and balance == approx(0.2 + 0.001 * (0.2 - 0.15))
    assert mnist.began_d_loss(real, 9 * fake, weights, torch.tensor(0.0), 0.5, 0.001)[1] == 0
    kl = mnist.vae_loss(tensor(2, 0)[None], tensor(1, 4).log()[None])
    assert kl == approx(0.5 * (4 + 4 - 1 - math.log(4)))


def test_orthogonal_loss():
    codes = torch.tensor([[[2.0, 0], [0, 5], [-3, 4]]])  # |cosines| 0, 0.6 and 0.8
    assert mnist.orthogonal_loss(codes) == approx(1.4 / 3)
    assert mnist.orthogonal_loss(codes[:, :1]) == 0


def test_mode_scores_notice_shrunken_and_missing_modes():
    modes, noise = gaussians.MODES["ring"], normal(40_000, 2).double().numpy() * 0.05
    true = gaussians.mode_scores(np.tile(modes, (5000, 1)) + noise, modes, np.ones(8))
    assert true["within_3_sigma"] == approx(1 - math.exp(-4.5), abs=0.002)
    assert true["spreads"] == approx([1] * 8, abs=0.04)
    bad = gaussians.mode_scores(np.tile(modes[:4], (10_000, 1)) + noise / 2, modes, np.ones(8))
    assert (bad["modes"], bad["reverse_kl"]) == (4, approx(math.log(2)))
    assert bad["most_spread"] == approx(0.5, abs=0.02)
    strays = np.concatenate([np.tile(modes[:7], (1000, 1)), modes[[7] * 20]])
    assert gaussians.mode_scores(strays, modes, np.ones(8))["modes"] == 7
    assert gaussians.mode_scores(noise, modes, np.ones(8))["modes"] == 0


def test_logistic_loss():
    assert celeba.logistic_g_loss(tensor(0.1, 0.6).logit()) == approx(-math.log(0.1 * 0.6) / 2)


def test_dmgan_adversarial_and_kl_losses():
    def logits(*chances):
        return [tensor(chance).logit() for chance in chances]

    assert dmgan.generator_loss(*logits(0.2, 0.5)) == approx(-math.log(0.2 * 0.5))
    assert dmgan.kl_loss(tensor(2, 0), tensor(1, 4).log()) == approx((4 + 3 - math.log(4)) / 4)


def test_mode_seeking_fines_collapse():
    z = tensor(0, 1), tensor(4, 3)  # a mean distance of 3
    assert dmgan.mode_seeking_loss(tensor(0, 0), tensor(1, -0.5), *z) == approx(3 / 0.75, rel=1e-4)
    assert dmgan.mode_seeking_loss(tensor(0, 1), tensor(0, 1), *z) == approx(1e5)


@pytest.mark.parametrize("seed", range(3))
def test_damsm_equals_a_loop_over_pairs(seed):
    regions, codes = normal(3, 5, 4, seed=seed), normal(3, 4, seed=seed + 3)
    lengths, labels = [6, 1, 3], torch.tensor([0, 1, seed])
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    text = dmgan.Text(normal(3, 6, 4, seed=seed + 6) * mask[..., None], normal(3, 4, seed=9), mask)
    scores, softmax = np.zeros((2, 3, 3)), scipy.special.softmax
    cosine = lambda a, b: 1 - scipy.spatial.distance.cosine(a, b)  # noqa: E731
    for i, j in np.ndindex(3, 3):
        v, e = regions[i].numpy(), text.words[j, : lengths[j]].numpy()
        found = softmax(4 * softmax(e @ v.T, axis=0), axis=1) @ v
        by_word = math.log(sum(math.exp(5 * cosine(*pair)) for pair in zip(found, e, strict=True)))
        hidden = i != j and labels[i] == labels[j]
        scores[:, i, j] = -np.inf if hidden else (by_word, cosine(codes[i], text.sentence[j]))
    expected = sum(
        -np.log(softmax(10 * s, axis).diagonal()).mean() for s in scores for axis in (0, 1)
    )
    assert dmgan.damsm_loss(regions, codes, text, labels) == approx(expected, rel=1e-4)


def test_shape_scores_notice_wrong_shapes_and_lost_modes():
    modes = dmgan.MODES[2]
    shapes = [*dmgan.make_shapes(modes)]
    images = torch.stack([dmgan.read_square(shape, 32) for shape in shapes])
    labels = torch.tensor([shape.label for shape in shapes])
    images = images.view(20, 9, 3, 32, 32)[:, [0, 0, 0, 0, 0, 0, 4, 4, 8]].flatten(0, 1)
    images[:9] = images[9:18].clone()  # squares for circles
    images[-9:] = images[0, 0, 0, 0]  # the last caption gets empty pictures
    effective = math.exp(scipy.stats.entropy([6, 2, 1]))
    expected = {"match": 0.9, "modes": 0.9 * 3, "effective_modes": 0.9 * effective}
    assert dmgan.shape_scores(images, labels, modes) == approx(expected)


# ---- Networks and steps --------------------------------------------------------------------------


def build(script, flags="", k=3):
    return untrained(script, flags if script is dmgan else f"--generators {k} {flags}")[0].model


@pytest.mark.parametrize("paper", [False, True])
def test_batched_generators_equal_ordinary_networks(paper):
    batched, z = gaussians.Generators(3, 5, 7, paper).double(), normal(11, 3, 5).double()
    out = batched(z)
    out.sin().sum().backward()
    grouped = [layer for layer in batched.layers if isinstance(layer, gaussians.GroupedLinear)]
    for i in range(3):
        linears, x = [nn.Linear(*layer.weight.shape[1:]) for layer in grouped], z[:, i]
        for linear, layer in zip(linears, grouped, strict=True):
            linear.weight.data, linear.bias.data = layer.weight.data[i].T, layer.bias.data[i, 0]
        for linear in linears[:-1]:
            x = (nn.BatchNorm1d(7).double() if paper else nn.Identity())(linear(x)).relu()
        (x := linears[-1](x)).sin().sum().backward()
        torch.testing.assert_close(x, out[:, i])
        for linear, layer in zip(linears, grouped, strict=True):
            torch.testing.assert_close(linear.weight.grad.T, layer.weight.grad[i])
            torch.testing.assert_close(linear.bias.grad, layer.bias.grad[i, 0])


@pytest.mark.parametrize("paper", [False, True])
def test_digit_generators_share_nothing(paper):
    batched, z = mnist.Generators(3, 5, 4, 3, paper), normal(6, 3, 5)
    for i in range(3):
        alone = mnist.Generators(1, 5, 4, 3, paper)
        for own, all_three in zip(alone.parameters(), batched.parameters(), strict=True):
            own.data = all_three.data.chunk(3)[i]
        torch.testing.assert_close(alone(z[:, [i]]), batched(z)[:, [i]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("paper", [False, True])
def test_face_generators_share_nothing_until_pooled(paper):
    batched, z = celeba.Generators(3, 5, 2, paper), normal(4, 3, 5)
    for i in range(3):
        alone = celeba.Generators(1, 5, 2, paper)
        for own, all_three in zip(alone.parameters(), batched.parameters(), strict=True):
            own.data = all_three.data.chunk(3)[i]
        torch.testing.assert_close(alone(z[:, [i]]), batched(z)[:, [i]], atol=1e-4, rtol=0)
    expected = [sum(weight.chunk(3)) / 3 for weight in batched.body.parameters()]
    celeba.pool_weights(batched.body, 3)
    torch.testing.assert_close([w.chunk(3)[2] for w in batched.body.parameters()], expected)


def test_shared_face_generators_equal_separate_ones_with_the_same_convolutions():
    shared, separate = celeba.Generators(3, 5, 2, shared=True), celeba.Generators(3, 5, 2)
    separate.stem = shared.stem
    for one, three in zip(shared.body.parameters(), separate.body.parameters(), strict=True):
        three.data = torch.cat([one.data] * 3)
    z = normal(4, 3, 5)
    torch.testing.assert_close(shared(z), separate(z), atol=1e-4, rtol=0)


def test_tied_asks_for_separate_generators():
    assert celeba.configure().networks == "gated"
    assert celeba.configure(tied=0).networks == "fast"
    assert celeba.configure(tied=0.5, preset="paper").networks == "paper"
    for networks in celeba.SHARING:
        with pytest.raises(celeba.Refusal, match="--networks fast"):
            celeba.configure(tied=0.5, networks=networks)


def test_a_gated_face_depends_only_on_its_own_noise_and_first_layer():
    G, z = celeba.Generators(3, 5, 2, gated=True), normal(4, 3, 5).requires_grad_()
    G(z)[2, 1].sum().backward()
    assert z.grad.abs().sum(dim=2).nonzero().tolist() == [[2, 1]]
    assert G.stem[0].weight.grad.abs().sum(dim=(1, 2)).nonzero().tolist() == [[1]]


def test_modulated_generators_equal_plain_layers_on_one_face_at_a_time():
    G, z = celeba.ModulatedGenerators(3, 5, 2), normal(4, 3, 5)
    for seed, weight in enumerate(G.parameters()):  # so that no shift, bias or scale is zero
        weight.data += 0.1 * normal(*weight.shape, seed=seed)

    def doubled(up, x):
        weight = up.weight.unflatten(2, (3, 3)).transpose(0, 1)
        return nn.functional.conv2d(nn.Upsample(scale_factor=2)(x), weight, padding=1)

    for row, i in [(0, 0), (2, 1), (3, 2)]:
        x = G.stem(z[row, i] + G.shift[i]) + G.bias[i]
        x = nn.GLU(dim=1)(G.gate[0](x.view(1, 16, 4, 4)))
        for (up, norm, _), scale in zip(G.blocks, G.scales, strict=True):
            x = nn.GLU(dim=1)(norm(doubled(up, x)))
            x = x + x * scale(z[row, i]).view(-1, 1, 1)
        torch.testing.assert_close(G(z)[row, i], doubled(G.to_image[0], x).tanh()[0])


def test_a_sharp_discriminator_sees_detail_doubled_and_flat_areas_as_they_are():
    D, x = celeba.Encoder(1, 1, sharp=True), torch.ones(1, 3, 64, 64)
    D.layers = nn.Identity()
    x[0, 1, 10, 20] += 9
    expected = torch.ones_like(x)
    expected[0, 1, 9:12, 19:22] = 0  # 2 x 1 - (8 + 10) / 9
    expected[0, 1, 10, 20] = 18
    torch.testing.assert_close(D(x), expected)


@pytest.mark.parametrize("networks", [*celeba.SHARING, "fast"])
def test_only_modulated_networks_have_the_sharp_discriminator(networks):
    model = celeba.MSSGAN(celeba.configure(networks=networks, width=1), k=2)
    assert model.discriminator.sharp == (networks == "modulated")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_glu_equals_torchs_in_value_and_gradient(dtype):
    x = normal(2, 6, 3, 4).to(dtype).requires_grad_()
    ours, plain = celeba.GLU()(x), nn.GLU(dim=1)(x)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_up_equals_nearest_then_convolution():
    up, x = celeba.Up(3, 5, 1), normal(2, 3, 4, 4)
    weight = up.weight.unflatten(2, (3, 3)).transpose(0, 1)
    expected = nn.functional.conv2d(nn.Upsample(scale_factor=2)(x), weight, padding=1)
    torch.testing.assert_close(up(x), expected)


def test_the_paper_presets_have_the_papers_sizes():
    def sizes(*nets):
        return [sum(weight.numel() for weight in net.parameters()) for net in nets]

    with torch.device("meta"):
        faces = celeba.MSSGAN(celeba.PAPER, k=1)
        birds = dmgan.DMGAN(dmgan.PAPER, ["word"])
        coco = dmgan.DMGAN(dmgan.configure("coco", preset="paper"), ["word"])
        text = dmgan.TextEncoder(5450, 300, 128)
        assert faces.encoder(torch.empty(1, 3, 64, 64)).shape == (1, 4 * 4 * 512)
    assert sizes(faces.generators, faces.discriminator) == [3_576_704, 2_765_696]
    assert sizes(birds.generator, coco.generator, text) == [21_449_042, 22_335_314, 2_075_320]
    assert sizes(*birds.discriminators) == [1_878_242, 5_155_810, 18_264_546]
    assert sizes(birds.image_encoder) == [22_506_720]


TOKENS = torch.tensor([[1, 2, 3, 4, 5], [6, 0, 0, 0, 0], [7, 8, 1, 0, 0]])
SMALL_DMGAN = "--size 32 --width 2 --width-d 2 --text-width 4 --embedding 4 --noise 4"
DMGAN_NETWORKS = ["--networks light --blocks 0", "--networks paper --blocks 1"]


def test_the_text_encoder_is_a_bidirectional_lstm():
    ours, lstm = dmgan.TextEncoder(10, 4, 3).eval(), nn.LSTM(4, 3, bidirectional=True)
    dmgan.load_in_order(nn.Sequential(ours.ahead, ours.back), lstm.state_dict())
    text = ours(TOKENS)
    for i, row in enumerate(TOKENS):
        words, (last, _) = lstm(ours.embedding(row[row > 0]))
        torch.testing.assert_close(
            text.words[i], nn.functional.pad(words, (0, 0, 0, 5 - len(words)))
        )
        torch.testing.assert_close(text.sentence[i], last.flatten())


@pytest.mark.parametrize("flags", DMGAN_NETWORKS)
def test_a_batch_equals_its_captions_run_singly(flags):
    model, noise = build(dmgan, f"{SMALL_DMGAN} {flags}").eval(), normal(2, 3, 4)
    together = model.generator(model.text_encoder(TOKENS), *noise)
    for i, row in enumerate(TOKENS):
        alone = model.generator(model.text_encoder(row[row > 0][None]), *noise[:, i, None])
        torch.testing.assert_close(alone.images, [images[i, None] for images in together.images])


def test_the_generator_equals_its_plain_layers_with_their_gradients():
    torch.manual_seed(0)
    plain, ours = plain_dmgan.Generator(6, 4, 2, 2), dmgan.Generator(6, 4, 2, 2, 256)
    dmgan.load_in_order(ours, plain.state_dict())
    text = dmgan.TextEncoder(10, 4, 3).double().requires_grad_(False)(TOKENS)
    results = []
    for net in (ours.double(), plain.double()):
        images = net(text, *normal(2, 3, 4).double())[0]
        sum(image.sin().mean() for image in images).backward()
        results.append([*images, *(weight.grad.flatten() for weight in net.parameters())])
    torch.testing.assert_close(*results)


def test_dmgans_up_equals_nearest_then_convolution():
    layer, x = dmgan.Up(5, 3), normal(2, 5, 4, 4)
    expected = nn.functional.conv2d(nn.Upsample(scale_factor=2)(x), layer.weight, padding=1)
    assert expected.shape == (2, 3, 8, 8)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("blocks", [0, 2])
@pytest.mark.parametrize("networks", ["light", "paper"])
def test_each_stage_draws_its_size_and_has_a_judge(networks, blocks, size):
    model = build(dmgan, f"{SMALL_DMGAN} --networks {networks} --blocks {blocks} --size {size}")
    text = model.text_encoder(TOKENS)
    images = model.generator(text, *normal(2, 3, 4)).images
    assert [x.shape for x in images] == [(3, 3, size // n, size // n) for n in (4, 2, 1)]
    for D, x in zip(model.discriminators.eval(), images, strict=True):
        (alone, paired), (same, other) = D(x, text.sentence), D(x, -text.sentence)
        assert alone.shape == paired.shape == (3,)
        assert torch.equal(alone, same) and (paired != other).all()


@pytest.mark.parametrize("size", [8, 16])
def test_shift_gives_each_image_one_of_the_moves_within_an_eighth(size):
    image, most = normal(3, size, size), size // 8
    padded = nn.functional.pad(image, [most] * 4)
    starts = range(2 * most + 1)
    moves = torch.stack([padded[:, i : i + size, j : j + size] for i in starts for j in starts])
    torch.manual_seed(0)
    shifted = dmgan.shift(image.expand(300, -1, -1, -1))
    equal = (shifted[:, None] == moves).flatten(2).all(dim=2)  # (images, moves)
    assert equal.any(dim=1).all() and equal.any(dim=0).all()


def test_the_light_discriminator_shifts_only_in_training():
    torch.manual_seed(0)
    D, twins = dmgan.LightDiscriminator(4, 2, 16), normal(1, 3, 16, 16).expand(8, -1, -1, -1)
    assert D.features(twins).std(dim=0).max() > 0.01
    assert D.eval().features(twins).std(dim=0).max() < 1e-5


def gradients(*nets):
    return [weight.grad for net in nets for weight in net.parameters()]


def sgd(net, rate=0.1):
    """Its first weight is a parameter group of its own, so a step must move every group."""
    first, *rest = net.parameters()
    return torch.optim.SGD([{"params": [first]}, {"params": rest}], rate)


class Joined(nn.ModuleList):
    """Ordinary generators, behind the K axis."""

    def forward(self, z):
        return torch.stack([G(z[:, i]) for i, G in enumerate(self)], dim=1)


def ordinary_networks(k, shape, seed):
    torch.manual_seed(seed)
    size = math.prod(shape)
    G = Joined(nn.Sequential(nn.Linear(4, size), nn.Unflatten(1, shape)) for _ in range(k))
    D, C = (
        nn.Sequential(nn.Flatten(), nn.Linear(size, 6), nn.Tanh(), nn.Linear(6, n)) for n in (1, k)
    )
    return G.double(), D.double(), C.double()


@pytest.mark.parametrize(("k", "shape"), [(1, (2,)), (3, (2, 5)), (5, (1, 2, 3, 2))])
@pytest.mark.parametrize("script", [gaussians, mnist, celeba])
def test_the_step_equals_algorithm_1_with_its_own_loops(script, k, shape):
    (G, D, C), (plain_G, plain_D, _) = (ordinary_networks(k, shape, seed=k) for _ in range(2))
    real, z = normal(7, *shape).double(), normal(5, k, 4, seed=1).double()
    torch.manual_seed(0)
    both = torch.stack([z, torch.randn_like(z)]).transpose(1, 2)
    torch.manual_seed(0)
    # Ours averages the K generators' losses, so the same move takes K times the rate.
    script.train_step(G, D, C, sgd(G, 0.1 * k), sgd(D), real, z, z.new_full((k,), 1 / k), beta=0.7)
    optimizers = [sgd(one) for one in plain_G]
    mssgan_plain.train_step([*plain_G], plain_D, C, optimizers, sgd(plain_D), real, both, beta=0.7)
    torch.testing.assert_close(gradients(D), gradients(plain_D))
    torch.testing.assert_close([k * grad for grad in gradients(G)], gradients(plain_G))
    torch.testing.assert_close([*G.parameters()], [*plain_G.parameters()])


@pytest.mark.parametrize("script", [gaussians, mnist, celeba])
def test_the_step_refuses_generators_that_are_joined_otherwise(script):
    (G, D, C), z = ordinary_networks(2, (2,), seed=0), normal(5, 2, 4).double()
    for join in (torch.cat, torch.stack):
        wrong = lambda z, join=join: join([one(z[:, i]) for i, one in enumerate(G)])  # noqa: E731
        with pytest.raises(ValueError, match=r"torch\.stack"):
            script.train_step(wrong, D, C, sgd(G), sgd(D), z[:, 0, :2], z, z[0, :, 0], 1)


def test_batch_norm_sees_reals_and_fakes_apart():
    D = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    real, fake, _ = mnist.judge(D, tensor(0, 1)[:, None], tensor(100, 101).view(2, 1, 1))
    torch.testing.assert_close(real, fake.flatten())


def test_the_papers_discriminator_can_see_a_batchs_contrast():
    def change(eps):
        torch.manual_seed(0)
        convolution, activation, norm, *_ = mnist.paper_discriminator(4, 1, eps=eps)
        nn.init.zeros_(convolution.bias)
        faint, strong = (norm(activation(convolution(s * normal(8, 1, 28, 28)))) for s in (1, 2))
        return (strong.norm() / faint.norm()).item()

    assert change(1e-5) == approx(1, abs=0.01)
    assert change(mnist.PAPER.norm_eps) == approx(2, abs=0.02)


@pytest.mark.parametrize("script", [mnist, celeba, dmgan])
def test_batch_norms_statistics_are_averaged_with_the_weights(script):
    average, live = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    nn.init.constant_(live.weight, 5)
    live.running_mean.fill_(8)
    script.update_average(average, live, rate=0.25)
    assert (average.weight.item(), average.running_mean.item()) == (2, 2)


@pytest.mark.parametrize("seed", range(3))
def test_augment_moves_zooms_and_mirrors_within_its_limits(seed):
    """A red square of 8x8 lies 12 pixels left of the centre, on grey."""
    x = torch.zeros(300, 3, 64, 64)
    x[:, 0, 28:36, 16:24] = 1
    torch.manual_seed(seed)
    red, green, blue = celeba.augment(x).unbind(dim=1)
    square = (red - green > 0.3).float()
    assert torch.equal(green, blue)
    area, places = square.sum(dim=(1, 2)), torch.arange(64) - 31.5
    down, across = square.sum(dim=2) @ places / area, square.sum(dim=1) @ places / area
    assert 7**2 <= area.min() < 8**2 < area.max() <= 9**2
    assert -9.5 < down.min() < -6 and 6 < down.max() < 9.5
    assert across.abs().min() > 3 and across.abs().max() < 23
    assert (across > 0).float().mean() == approx(1 / 3, abs=0.08)


@pytest.mark.parametrize(("flags", "altered"), [("", True), ("--augment-below 60", False)])
def test_only_a_small_collection_is_augmented(flags, altered, tmp_path):
    data = celeba.load_data(save_pictures(tmp_path / "data", 60))
    config = settings(celeba, f"{TINY} --autoencoder-steps 1 --guide-steps 1 {flags}")
    celeba.save_run(run := celeba.new_run(config, data, tmp_path / "run"))
    for model in (run.model, celeba.load_run(run.out).model):
        first, second = (model.discriminator(celeba.pixels(data.x)) for _ in range(2))
        assert torch.equal(first, second) != altered


def test_copies_show_in_the_nearest_distances(monkeypatch):
    x = torch.tensor([0, 51, 153], dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 64, 64)
    fakes = torch.cat([x[1:2], x[2:] + 102])
    monkeypatch.setattr(celeba, "sample", lambda *_: (fakes, None))
    nearest = celeba.nearest_distances(None, x, torch.tensor([2, 0, 1]), seed=0)
    assert nearest["model"] == approx([0, 0.4], abs=1e-3)
    assert nearest["real"] == approx([0.4, 0.2, 0.2], abs=1e-3)


def literal_mssgan_step(config, model, x):
    """The first step of a run, from the equations and one generator at a time: D's loss, then the
    generators' with D unchanged. It draws the same random numbers as the script."""
    G, D, k = model.generators, model.discriminator, model.k
    loss, rows = getattr(config, "loss", "jsd"), config.batch_size // k
    z = torch.randn(rows, k, config.noise)
    real = x[torch.randint(len(x), (config.batch_size,))]
    real = real if real.ndim == 2 else real / 127.5 - 1
    fake = G(z).detach()

    def mixed(term):
        return sum(model.mixture[i] * term(D(fake[:, i])).mean() for i in range(k))

    def slopes(samples):
        points = [sample[None].clone().requires_grad_() for sample in samples]
        each = [torch.autograd.grad(D(p).sum(), p, create_graph=True)[0].norm() for p in points]
        return torch.stack(each)

    if loss == "wgan-gp":
        share = torch.rand(len(real), 1, 1, 1)
        fine = (
            (slopes((1 - share) * real + share * fake.flatten(0, 1)[: len(real)]) - 1) ** 2
        ).mean()
        d_loss = mixed(lambda score: score) - D(real).mean()
    else:
        fine = (slopes([*real, *fake.flatten(0, 1)]) ** 2).mean()
        d_loss = -D(real).sigmoid().log().mean() - mixed(lambda t: (1 - t.sigmoid()).log())
        if loss == "began":
            d_loss = -D(real).mean() - model.balance * mixed(lambda score: -score)
    d_loss = d_loss + config.penalty * config.penalty_every * fine

    fake = G(z if getattr(config, "fakes", "fresh") == "reused" else torch.randn_like(z))
    g_loss = 0
    for i in range(k):
        score = D(fake[:, i])
        fooling = {"jsd": (1 - score.sigmoid()).log(), "logistic": -score.sigmoid().log()}
        codes = model.guide(fake[:, i]) / getattr(config, "temperature", 1)
        guide = -codes.softmax(dim=1)[:, i].log().mean()
        if sum(int(code.argmax()) != i for code in codes) < config.slack * rows:
            guide = 0
        if getattr(config, "guide", "") == "orthogonal":
            others = [model.guide(fake[:, j]).detach() for j in range(k) if j != i]
            guide = torch.stack([torch.cosine_similarity(codes, o).abs() for o in others]).mean()
        g_loss = g_loss + (fooling.get(loss, -score).mean() + config.beta * guide) / k
    return d_loss, g_loss


ROWS = ["", "--loss wgan-gp", "--loss began", "--loss beganv3", "--guide orthogonal"]
STEPS = [(script, row) for script in (mnist, celeba) for row in ROWS] + [(gaussians, "")]
EVERY_STEP = [(*case, preset) for case in STEPS for preset in ("fast", "paper")]
EVERY_STEP += [(mnist, "", "many"), (mnist, "--networks covering", "many")]
EVERY_STEP += [(celeba, "--augment-below 1000000", "fast")]
EVERY_STEP += [(celeba, "--networks modulated", "fast")]
TINY = "--generators 3 --width 4 --batch-size 6"


@pytest.mark.parametrize(
    ("script", "flags"),
    [case for case in STEPS if "v3" not in case[1]]
    + [(mnist, "--fakes fresh"), (celeba, "--loss jsd --fakes fresh --tied 0")],
)
def test_a_runs_step_has_the_gradients_of_its_equations(script, flags, monkeypatch):
    monkeypatch.setattr(metrics, "has_bfloat16", lambda device: False)
    flags += f" {TINY} --beta 0.7 --lr-d 0" + " --d-steps 1" * (script is not gaussians)
    run, data = untrained(script, flags)
    run.model.mixture.copy_(tensor(0.5, 0.3, 0.2))
    if script is not gaussians:
        run.model.balance.fill_(0.4)
    model = copy.deepcopy(run.model)
    script.stepper(run, data)()
    untrained(script, flags)  # the same random state as before the step
    if script is celeba:
        torch.manual_seed(hash((0, 0, 1)))
    losses = literal_mssgan_step(run.settings, model, data.x)
    for name, loss in zip(["discriminator", "generators"], losses, strict=True):
        expected = torch.autograd.grad(loss, [*getattr(model, name).parameters()])
        got = torch.cat([grad.flatten() for grad in gradients(getattr(run.model, name))])
        expected = torch.cat([grad.flatten() for grad in expected])
        assert (got - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize(
    ("script", "flags"),
    [(celeba, "--width 8"), (celeba, "--width 8 --networks modulated"), (dmgan, "--size 32")],
)
def test_bfloat16_rounds_the_layers_and_keeps_the_losses_whole(script, flags, monkeypatch):
    def first_step(native, precision="auto"):
        monkeypatch.setattr(metrics, "has_bfloat16", lambda device: native)
        run, data = untrained(script, f"{flags} --lr-d 0 --precision {precision}")
        losses = script.stepper(run, data)()
        weights = (optimizer.param_groups[0]["params"] for optimizer in run.optimizers[:2])
        return losses, [torch.cat([w.grad.flatten() for w in group]) for group in weights]

    (exact_losses, exact), (losses, rounded) = first_step(False), first_step(True)
    assert losses == approx(exact_losses, rel=0.02)
    assert (losses[:2] != losses[:2].bfloat16()).all()
    for a, b in zip(exact, rounded, strict=True):
        assert 1e-4 < (a - b).norm() / a.norm() < 0.3
    assert torch.equal(first_step(True, "float32")[0], exact_losses)


@pytest.mark.parametrize(("networks", "slack"), [("shared", 0), ("shared", 1), ("covering", 0)])
def test_the_shared_step_has_the_gradients_of_its_equations(networks, slack):
    run, _ = untrained(mnist, f"--networks {networks} --generators 2 --width 4 --noise 16")
    G, D, C = (
        net.double() for net in (run.model.generators, run.model.discriminator, run.model.guide)
    )
    G.centers.copy_(normal(2, 16))
    G.spread.copy_(normal(16, seed=2).abs())
    real, z = 30 * normal(12, 1, 28, 28).double(), normal(12, 16, seed=1).double()
    d_loss = fooling = odds = c_loss = 0
    for x, noise in zip(real[:, None], z, strict=True):
        i = C(x).argmax()
        fake = G.network((G.centers[i] + G.spread * noise)[None, None])[0]
        d_loss += -D(x).sigmoid().log() - (1 - D(fake.detach()).sigmoid()).log()
        fooling += -D(fake).sigmoid().log()
        odds += D(fake).sigmoid() / (1 - D(fake).sigmoid())
        c_loss += -C(fake).softmax(dim=1)[0, i].log() * (1 - slack)
    covering = networks == "covering"
    g_loss = (-(odds / 12).log() / 2 if covering else fooling / 12) + 0.7 * c_loss / 12
    expected = [
        torch.autograd.grad(loss, [*net.parameters()])
        for loss, net in [(d_loss / 12, D), (g_loss, G)]
    ]
    mnist.shared_step(G, D, C, sgd(G), sgd(D, 0), real, z, 0.7, slack=slack, covering=covering)
    torch.testing.assert_close([gradients(D), gradients(G)], expected)


@pytest.mark.parametrize("networks", mnist.SHARED)
def test_only_covering_networks_have_the_smooth_d_and_the_covering_loss(networks, monkeypatch):
    run, data = untrained(mnist, f"--networks {networks} {TINY}")
    monkeypatch.setattr(mnist, "covering_g_loss", lambda logits: 0 * logits.sum() + 77)
    _, g_loss, _ = mnist.stepper(run, data)()
    kinks = any(isinstance(layer, nn.LeakyReLU) for layer in run.model.discriminator.modules())
    assert (g_loss == 77) == (not kinks) == (networks == "covering")


@on_devices
def test_the_shared_classifier_is_k_means_own_rule(device, tmp_path):
    data = mnist.load_data(mnist.BUNDLED, device)
    run = mnist.new_run(mnist.configure(preset="many", generators=40), data, tmp_path)
    model, x = run.model, mnist.pixels(data.x)
    nearest, _ = scipy.cluster.vq.vq(x.flatten(1).cpu().numpy(), model.centers.cpu().numpy())
    assert (model.guide(x).argmax(dim=1).cpu().numpy() == nearest).mean() > 0.999
    assert model.mixture.tolist() == approx(np.bincount(nearest) / len(x), abs=1e-3)
    G = model.average
    stretch = torch.pdist(G.centers) / torch.pdist(model.centers)
    assert stretch.min().item() == approx(stretch.max().item(), rel=1e-3) and stretch.min() > 0
    offsets = (x.flatten(1) - model.centers[nearest]) @ model.guide[1].weight.T
    torch.testing.assert_close(G.spread, stretch[0] * offsets.std(dim=0), rtol=0.01, atol=0)


def test_the_classifier_keeps_shared_generators_apart(tmp_path):
    data, inside = mnist.load_data(mnist.BUNDLED), {}
    for beta in (0.0, 0.02):
        sizes = {"generators": 20, "width": 8, "batch_size": 16, "steps": 300, "slack": 0}
        run = mnist.new_run(mnist.configure(preset="many", beta=beta, **sizes), data, tmp_path)
        take_step = mnist.stepper(run, data)
        for _ in range(run.steps):
            take_step()
        images, owners = mnist.sample(run.model, 300)
        nearest = kmeans.nearest(mnist.as_points(run.model, images), run.model.centers)
        inside[beta] = (nearest == owners).float().mean()
    assert inside[0] < 0.3 and inside[0.02] > 0.7


@pytest.mark.parametrize("flags", DMGAN_NETWORKS)
def test_the_dmgan_step_has_the_gradients_of_its_equations(flags):
    torch.manual_seed(0)
    model = build(dmgan, f"{SMALL_DMGAN} {flags}").double().eval()  # so each sample can run alone
    plain, labels = copy.deepcopy(model), torch.arange(3)
    real, (z_1, z_2) = normal(3, 3, 32, 32).double().tanh(), normal(2, 3, 4, seed=1).double()
    text = dmgan.Text(*(part.detach() for part in model.text_encoder(TOKENS)))
    torch.manual_seed(0)
    epsilon = torch.randn_like(z_1)
    torch.manual_seed(0)
    nets = model.generator, model.discriminators, model.image_encoder
    optimizers = sgd(model.generator), sgd(model.discriminators)
    logged = dmgan.train_step(*nets, *optimizers, real, text, labels, z_1, z_2, 0.3, 0.05, 0.7)

    first, second = (plain.generator(text, z, epsilon) for z in (z_1, z_2))  # the same c
    s, d_loss, g_loss = text.sentence, 0, 0
    for stage, D in enumerate(plain.discriminators):
        x = nn.functional.interpolate(real, 8 * 2**stage, mode="bilinear", antialias=True)
        d_loss -= sum(t.sigmoid().log().mean() for t in D(x, s)) / 2
        d_loss -= (1 - D(x[:-1], s[1:])[1].sigmoid()).log().mean() / 3
        for drawing in (first, second):
            logits = D(drawing.images[stage].detach(), s)
            d_loss -= sum((1 - t.sigmoid()).log().mean() for t in logits) / 3 / 2
    mssgan_plain.descend(sgd(plain.discriminators), d_loss)
    damsm = 0
    for drawing in (first, second):
        for D, image in zip(plain.discriminators, drawing.images, strict=True):
            g_loss -= sum(t.sigmoid().log().mean() for t in D(image, s)) / 2
        damsm += dmgan.damsm_loss(*plain.image_encoder(drawing.images[-1]), text, labels) / 2
    Normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(
        Normal(first.mean, (first.log_variance / 2).exp()), Normal(0, 1)
    ).mean()
    ratio = (first.images[-1] - second.images[-1]).abs().mean() / (z_1 - z_2).abs().mean()
    seeking = 1 / (ratio + 1e-5)
    mssgan_plain.descend(sgd(plain.generator), g_loss + 0.3 * kl + 0.05 * damsm + 0.7 * seeking)
    torch.testing.assert_close(logged, torch.stack([d_loss, g_loss, kl, damsm, seeking]))
    torch.testing.assert_close(
        gradients(*nets[:2]), gradients(plain.generator, plain.discriminators)
    )


def untrained_on(device, script, flags):
    run, data = untrained(script, flags, device)
    for optimizer in run.optimizers:
        optimizer.param_groups[0]["fused"] = device != "meta"
    if script is gaussians and device == "meta":  # it is read once, before the first step
        run.model.waves.zoom = torch.ones(())
    return run, data


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("flags", DMGAN_NETWORKS)
def test_dmgan_steps_stay_on_the_device(device, flags):
    run, data = untrained_on(device, dmgan, f"{SMALL_DMGAN} {flags}")
    for stepper in (dmgan.pretrainer, dmgan.stepper):
        losses = stepper(run, data)()
        assert losses.shape == (5,) and losses.device.type == device
        assert device == "meta" or losses.isfinite().all()


def test_the_next_batch_is_read_ahead_and_only_once(monkeypatch):
    run, data = untrained(dmgan, SMALL_DMGAN)
    read, reads = dmgan.read_square, threading.Semaphore(0)
    run.step = 1
    expected = [*dmgan.batches(run, data, 5, 16, 4)(), torch.rand(3)]
    monkeypatch.setattr(dmgan, "read_square", lambda *given: reads.release() or read(*given))
    run.step, next_batch = 0, dmgan.batches(run, data, 5, 16, 4)
    next_batch()
    assert all(reads.acquire(timeout=60) for _ in range(10))
    monkeypatch.setattr(dmgan, "read_square", None)  # reading this batch again would fail
    run.step = 1
    torch.testing.assert_close([*next_batch(), torch.rand(3)], expected, rtol=0, atol=0)


def test_each_lambda_weighs_its_own_term(monkeypatch):
    def weights(flags):
        run, data = untrained(dmgan, f"{SMALL_DMGAN} {flags}")
        dmgan.stepper(run, data)()
        return torch.cat([weight.flatten() for weight in run.model.generator.parameters()])

    for flag, loss in [("ms", "mode_seeking_loss"), ("kl", "kl_loss"), ("damsm", "damsm_loss")]:
        without = weights(f"--lambda-{flag} 0")
        assert not torch.equal(weights(""), without)
        with monkeypatch.context() as patch:
            patch.setattr(dmgan, loss, lambda *_: torch.zeros(()))
            torch.testing.assert_close(weights(""), without)


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize(("script", "flags", "preset"), EVERY_STEP)
def test_a_step_stays_on_the_device(script, flags, preset, device, monkeypatch):
    """On meta tensors, reading a value or a data-dependent shape raises."""
    if device == "meta":  # it is asked once, before the first step
        monkeypatch.setattr(gaussians, "usable_slack", lambda C, x, slack: slack)
    run, data = untrained_on(device, script, f"{flags} --preset {preset} {TINY}")
    before = {name: weight.detach().clone() for name, weight in run.model.named_parameters()}
    take_step = script.stepper(run, data)
    for _ in range(2):
        losses = take_step()
    assert losses.shape == (3,) and losses.device.type == device
    if device != "meta":
        after = dict(run.model.named_parameters())
        moved = {n.split(".")[0] for n in before if not torch.equal(before[n], after[n])}
        assert losses.isfinite().all() and moved - {"average"} == {"generators", "discriminator"}


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def eager_and_replayed(script, flags, stepper):
    """Sixteen steps each way. A graph holds its rates in float32, in which these are exact."""
    flags += f" --steps 16 --cooldown 1 --lr {2**-9} --lr-d {2**-10}"
    results = []
    for eager in (True, False):
        run, data = untrained(script, flags, "cuda")
        take_step = stepper(run, data, eager)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            results.append([[take_step() for _ in range(16)], run.model.state_dict()])
    return results


@needs_cuda
@pytest.mark.parametrize(("script", "flags", "preset"), EVERY_STEP)
def test_cuda_graphs_equal_eager_steps(script, flags, preset):
    flags += f" --preset {preset} {TINY} --penalty-every 2"
    torch.testing.assert_close(*eager_and_replayed(script, flags, script.stepper), rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("flags", DMGAN_NETWORKS)
def test_cuda_graphs_equal_eager_steps_on_new_batches(flags):
    results = eager_and_replayed(dmgan, f"{SMALL_DMGAN} {flags}", dmgan.stepper)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    (eager, _), (replayed, _) = eager_and_replayed(dmgan, SMALL_DMGAN, dmgan.pretrainer)
    torch.testing.assert_close(eager, replayed, rtol=1e-3, atol=0)  # its rates are not exact


def test_the_wasserstein_critic_has_no_batch_norm():
    for loss, expected in [("jsd", True), ("wgan-gp", False)]:
        critic = build(mnist, f"--preset paper --loss {loss}").discriminator
        assert any(isinstance(layer, nn.BatchNorm2d) for layer in critic.modules()) == expected


def test_samples_follow_the_mixture_and_name_their_generator():
    model = build(gaussians)
    model.mixture.copy_(tensor(0.7, 0.28, 0.02))
    model.generators.center[:, 0] = tensor(0, 100, 200)
    points, owners = gaussians.sample(model, 20_000, seed=0)
    assert (owners.bincount() / 20_000).tolist() == approx([0.7, 0.28, 0.02], abs=0.01)
    assert torch.equal((points[:, 0] / 100).round().long(), owners)
    assert len(points.unique(dim=0)) > 19_900
    assert gaussians.sample(model, 9, generator=2)[0][:, 0].tolist() == approx([200] * 9, abs=9)


def test_dead_and_stray_generators_are_named(capsys):
    run, _ = untrained(gaussians, "--generators 3")
    model = run.model
    model.centers[:, 0] = tensor(0, 100, 200)
    model.generators.center[:, 0] = tensor(0, 100, 100)
    model.generators.radius[:, 0] = tensor(10, 0, 10)
    x = model.centers.repeat(50, 1) + 0.1 * normal(150, 2)
    gaussians.report_generators(gaussians.check_generators(run, x, torch.arange(150), True, 0))
    healthy, dead, stray = capsys.readouterr().out.strip().splitlines()
    assert "WARNING" not in healthy and "has died" in dead and "has left" in stray


@pytest.mark.parametrize("script", [gaussians, mnist])
@pytest.mark.parametrize(("slack", "warned"), [(0, True), (0.1, True), (0.2, False)])
def test_the_report_allows_the_strays_that_slack_does(script, slack, warned, monkeypatch):
    """A quarter of generator 0's samples lie in subspace 1."""
    run, data = untrained(script, f"--generators 2 --slack {slack}")
    x = data.x[:2]
    run.model.centers.copy_(x if script is gaussians else mnist.as_points(run.model, x))
    landed = torch.tensor([0, 1, 0, 1, 0, 1, 1, 1]).repeat(500)
    monkeypatch.setattr(script, "generate", lambda *_: x[landed])
    first, _ = script.check_generators(run, x, torch.arange(2), True, 0)
    assert first["inside"] == 0.75 and ("has left" in first["fault"]) == warned


def test_a_dead_generator_is_named_on_data_sorted_by_mode():
    run, _ = untrained(gaussians, "--generators 1")
    run.data = gaussians.Source("", "ring", 0, 0, [0, 0], [1, 1])
    run.model.generators.radius.fill_(0.1)
    x = tensor(0, 9).repeat_interleave(3000)[:, None] + 0.01 * normal(6000, 2)
    assert "has died" in gaussians.evaluate(run, gaussians.Data(x, None))["generators"][0]["fault"]


def test_a_perfect_judge_has_an_r_precision_of_1_among_equal_captions():
    tokens = torch.tensor([[1], [2]]).repeat(100, 1)
    model = types.SimpleNamespace(
        device="cpu",
        text_encoder=lambda t: dmgan.Text(None, torch.eye(3)[t[:, 0]], None),
        image_encoder=lambda x: (None, x.flatten(1)),
    )
    images = (255 * torch.eye(3)[tokens[:, 0]]).byte()
    assert dmgan.r_precision(model, iter(images), tokens, torch.arange(200)) == 1
    assert dmgan.r_precision(model, iter(images.flip(0)), tokens, torch.arange(200)) == 0


# ---- Data ----------------------------------------------------------------------------------------


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix.lower() == ".gz" else raw)


@pytest.mark.parametrize(
    "names",
    [
        ["train-{}-idx{}-ubyte"],
        ["a/b c/TRAIN-{}-IDX{}-UBYTE.GZ"],
        ["raw/train-{}-idx{}-ubyte", "raw/train-{}-idx{}-ubyte.gz"],
        ["train-{0}-idx{1}-ubyte/train-{0}.idx{1}-ubyte"],
    ],
)
def test_idx_files_as_people_keep_them(names, tmp_path):
    for name in names:
        write_idx(tmp_path / name.format("images", 3), IMAGES)
        write_idx(tmp_path / name.format("labels", 1), LABELS)
    (tmp_path / "._train-images-idx3-ubyte").write_text("left by macOS")
    data = mnist.load_data(tmp_path, "cpu")
    assert (data.x[:, 0].numpy() == IMAGES).all() and data.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "images",
    [
        IMAGES.astype(">i8"),
        IMAGES.reshape(-1, 784),
        np.asfortranarray(IMAGES),
        IMAGES[..., None] / 255,
        IMAGES[:, None].astype(np.float32) / 127.5 - 1,
        IMAGES[..., None].repeat(3, axis=3),
    ],
)
def test_npz_images_as_people_save_them(images, tmp_path):
    np.savez(tmp_path / "a.npz", images=images)
    assert (mnist.load_data(tmp_path / "a.npz", "cpu").x.numpy() == IMAGES[:, None]).all()


def refusal(script, *flags):
    """The one line with which a command must fail."""
    with pytest.raises(SystemExit) as caught:
        script.main([str(flag) for flag in flags])
    message = caught.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": IMAGES}, "`images`"),
        ({"images": (IMAGES + 0.99) / 255}, "scale them"),
        ({"images": IMAGES / 255 - 0.01}, "scale them"),
        ({"images": IMAGES // 16}, "scale them"),
        ({"images": IMAGES[:5]}, "20 or more"),
        ({"images": IMAGES[:, :20]}, "28x28"),
        ({"images": IMAGES * np.nan}, "nan"),
        ({"images": IMAGES / 80 - 0.4}, "scale them"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "one label for each"),
        ({"images": np.array([{}])}, "pickle"),
        ({"images": IMAGES[[0] * 20]}, "too few distinct"),
    ],
)
def test_bad_npz_is_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    assert cause in refusal(mnist, "--data", tmp_path / "a.npz", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bad_idx_is_refused(tmp_path, monkeypatch):
    assert "no train-images" in refusal(mnist, "--data", tmp_path)
    write_idx(file := tmp_path / "MNIST/train-images-idx3-ubyte", IMAGES)
    write_idx(tmp_path / "Fashion/train-images-idx3-ubyte", 255 - IMAGES)
    assert "differ" in refusal(mnist, "--data", tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    assert "cut short" in refusal(mnist, "--data", file.parent)
    assert "memory" in refusal(mnist, "--data", mnist.BUNDLED, "--generators", 99, "--width", 256)
    monkeypatch.setattr(mnist, "MAX_BYTES", 1000)
    for path in (tmp_path / "Fashion", mnist.BUNDLED):
        assert "1 GiB" in refusal(mnist, "--data", path)


@pytest.mark.parametrize(
    "points",
    [np.zeros((99, 3)), np.eye(2), np.full((99, 2), 0.1), np.full((99, 2), np.nan), np.array([{}])],
)
def test_bad_points_are_refused(points, tmp_path):
    np.save(tmp_path / "a.npy", points)
    assert "a.npy as --data" in refusal(gaussians, "--data", tmp_path / "a.npy")


@pytest.mark.usefixtures("unrendered", "briefly_fitted")
def test_without_a_network_the_bundled_digits_are_used_and_named(tmp_path, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise RuntimeError("Error downloading")

    sample = mnist.sample
    monkeypatch.setattr(mnist, "sample", lambda model, _, seed: sample(model, 2000, seed))
    monkeypatch.setattr(mnist, "MNIST", offline)
    monkeypatch.chdir(tmp_path)
    assert "missing as --data" in refusal(mnist, "--data", "missing")
    mnist.main(["--steps", "500", "--device", "cpu"])
    summary = json.loads(next(tmp_path.glob("runs/*/metrics.json")).read_text())
    assert "bundled" in capsys.readouterr().out and "bundled" in summary["data"]["name"]
    # The same run shows that the default recipe learns.
    assert summary["classifier_accuracy"] > 0.9 and summary["scores"]["model"]["recall"] > 0.1
    assert all(row["inside"] > 0.9 for row in summary["scores"]["generators"])


def test_the_download_is_used(tmp_path, monkeypatch):
    def fetch(url, download_root, filename, md5):
        write_idx(Path(download_root, filename[:-3]), IMAGES if "images" in url else LABELS)

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", fetch)
    monkeypatch.chdir(tmp_path)
    data = mnist.load_data(None, "cpu")
    assert len(data.x) == 100 and data.source.name == "MNIST/raw"


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 1e9), ((1e6, 1e-6), 0)])
def test_points_at_any_scale_are_learned(scale, offset, tmp_path):
    clusters = np.array([[0, 0], [0, 0], [0, 0], [6, 6]]).repeat(500, axis=0)
    np.save(tmp_path / "a.npy", (clusters + 0.5 * normal(2000, 2).numpy()) * scale + offset)
    flags = ["--data", str(tmp_path / "a.npy"), "--out", str(tmp_path)]
    gaussians.main([*flags, "--steps", "500", "--generators", "2"])
    gaussians.main([*flags, "--sample", "5000"])
    points = (np.load(tmp_path / "samples.npz")["samples"].astype(float) - offset) / scale
    far = points[points[:, 0] > 3]
    assert len(far) / 5000 == approx(0.25, abs=0.03)
    assert far.mean(axis=0) == approx([6, 6], abs=0.2) and far.std(axis=0) == approx(0.5, rel=0.3)


@pytest.mark.parametrize(("spread", "fined"), [(0.05, True), (1.0, False)])
def test_slack_applies_only_where_subspaces_touch(spread, fined, tmp_path):
    clusters = np.array([[-1, 0], [1, 0]]).repeat(500, axis=0)
    np.save(tmp_path / "a.npy", clusters + spread * normal(1000, 2).numpy())
    data = gaussians.load_data(tmp_path / "a.npy")
    run = gaussians.new_run(gaussians.configure(generators=2), data, tmp_path / "run")
    *_, fine = gaussians.stepper(run, data)()  # each generator starts inside its subspace
    assert (fine > 0) == fined


def test_images_as_people_save_them(tmp_path):
    image, exif = picture(0), Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    image.rotate(90, expand=True).save(tmp_path / "turned.JPG", exif=exif, quality=100)
    image.convert("CMYK").save(tmp_path / "print.jpeg", quality=100)
    image.convert("RGBA").save(tmp_path / "png named.jpg", "PNG")
    for file in tmp_path.iterdir():
        assert np.abs(np.array(metrics.read_image(file), int) - np.array(image)).mean() < 2, file
    grey = np.array(image.convert("L"))
    for values in (grey, grey.astype(np.uint16) * 257):
        read = metrics.read_image(save(tmp_path / "grey.png", Image.fromarray(values)))
        assert (np.array(read) == grey[..., None]).all()
    clear = metrics.read_image(save(tmp_path / "clear.png", Image.new("RGBA", (1, 1))))
    assert clear.getpixel((0, 0)) == (255, 255, 255)


def test_nesting_and_stray_files_do_not_change_the_faces(tmp_path):
    flat, nested = save_pictures(tmp_path / "flat", 20), tmp_path / "nested"
    for i in range(20):
        save(nested / f"{i % 3}/deeper/{i:03}.PNG", picture(i))
    for name in ("._001.png", ".cache/a.png", "Thumbs.db"):
        save(nested / name, "not an image")
    (nested / "0/loop").symlink_to(nested)
    assert torch.equal(*(celeba.load_data(folder, "cpu").x for folder in (flat, nested)))
    for script in (celeba, dmgan):
        (flat / "007.png").write_bytes((flat / "006.png").read_bytes()[:-99])
        assert "007.png" in refusal(script, "--data", flat, "--out", tmp_path / "run")
        assert "outside" in refusal(script, "--data", flat, "--out", flat / "run")
    assert "img_align_celeba.zip" in refusal(celeba, "--data", tmp_path / "none")
    assert not (tmp_path / "run").exists()


def save_attributes(path, separator=" ", first="20\n", end="\n"):
    rows = [[f"{i:03}.jpg", *("1" if i == j else "-1" for j in range(40))] for i in range(20)]
    lines = [separator.join(row) + end for row in [[f"${j}$" for j in range(40)], *rows[::-1]]]
    return save(path, first + "".join(lines))


@pytest.mark.parametrize(
    "form",
    [
        ("list_attr_celeba.txt",),
        ("faces/Anno/LIST_ATTR_CELEBA.TXT", "  ", "\ufeff20\r\n", " \r\n\r\n"),
        ("list_attr_celeba.csv", ",", "image_id,"),
    ],
)
def test_attribute_files(form, tmp_path):
    data = celeba.load_data(save_pictures(tmp_path / "faces", 21), "cpu")
    file = save_attributes(tmp_path / form[0], *form[1:])
    names, rows, values = celeba.read_attributes(data)
    assert names == [f"${j}$" for j in range(40)] and rows.tolist() == [*range(20)]
    assert torch.equal(values, torch.eye(20, 40))
    file.write_bytes(file.read_bytes()[:-30])
    assert "000.jpg" in refusal(celeba, "--data", tmp_path / "faces", "--attributes")


@pytest.mark.parametrize(("crop", "brightness"), [(1, 0.25), (0.5, 1)])
def test_crop_keeps_its_share_of_the_image(crop, brightness, tmp_path):
    image = Image.new("L", (128, 128))
    image.paste(255, (32, 32, 96, 96))
    for file in save_pictures(tmp_path / "data", 20).glob("*.png"):
        image.putpixel((0, int(file.stem)), 1)  # no two alike
        image.save(file)
    run, _ = untrained(dmgan, f"{SMALL_DMGAN} --crop {crop}")
    data = dmgan.load_data(tmp_path / "data")
    centred = dmgan.read_square(data.test[0], 64, crop)
    assert float(centred.float().mean()) / 255 == approx(brightness, abs=0.02)
    shifted = (dmgan.batches(run, data, 200, 16, 4)()[0] + 1) / 2  # on average 3/4 by 3/4 is white
    assert float(shifted.mean()) == approx(0.25 if crop == 1 else 0.75**2, abs=0.05)


def test_cub_is_split_by_class_and_cropped_to_the_bird(tmp_path, capsys):
    names = ["001.Test/a", "002.Train/b", "003.Train/c", "004.Test/d"]
    image = Image.new("L", (200, 100))
    image.paste(255, (130, 20, 190, 80))  # the box with its margin
    for name in names:
        save(tmp_path / f"CUB/images/{name}.jpg", image)
        save(tmp_path / f"CUB/images_cropped/{name}.jpg", picture(0))
        save(tmp_path / f"text_c10/{name}.txt", f"\r\nbird {name[-1]}\r\n\r\n" + "more\r\n" * 10)
    save(tmp_path / "CUB/images.txt", "".join(f"{i} {n}.jpg\n" for i, n in enumerate(names)))
    save(tmp_path / "CUB/bounding_boxes.txt", "".join(f"{i} 140.0 40.0 40 20\n" for i in range(4)))
    data = dmgan.load_data(tmp_path, "cpu")
    assert [(e.label, e.captions[0], len(e.captions)) for e in data.train + data.test] == [
        (2, "bird b", 10), (3, "bird c", 10), (1, "bird a", 10), (4, "bird d", 10),
    ]  # fmt: skip
    assert dmgan.read_square(data.train[0], 8).min() > 240
    for box in ("0 0 0 0", "900 9 5 5", "nan 1 1 1", "1 1 inf 1", "1 2 3"):
        save(tmp_path / "CUB/bounding_boxes.txt", "".join(f"{i} {box}\n" for i in range(4)))
        assert re.search(r"\.jpg is empty|Test/a\.jpg'", refusal(dmgan, "--data", tmp_path))
    save(tmp_path / "CUB/bounding_boxes.txt", "".join(f"{i} 1 1 9 9\n" for i in range(4)))
    (tmp_path / "text_c10/003.Train/c.txt").unlink()
    assert "found 1 and 2" in refusal(dmgan, "--data", tmp_path)
    assert "such as 003.train/c.txt" in capsys.readouterr().out


@pytest.mark.parametrize("year", [2014, 2017])
def test_coco_pairs_captions_by_id(year, tmp_path):
    for split, ids in [("train", [9, 4, 6]), ("val", [1, 2])]:
        files = {i: save(tmp_path / f"{split}{year}/{i}.jpg", picture(i)).name for i in ids}
        content = {
            "images": [{"id": i, "file_name": name} for i, name in files.items()],
            "annotations": [{"image_id": i, "caption": f"é {i}"} for i in sorted(ids * 6)],
        }
        file = save(tmp_path / f"annotations/captions_{split}{year}.json", json.dumps(content))
    data = dmgan.load_data(tmp_path, "cpu")
    assert (data.source.kind, len(data.train), len(data.test)) == ("coco", 3, 2)
    assert all(e.captions == [f"é {e.image.stem}"] * 5 for e in data.train + data.test)
    save(file, "{")
    assert file.name in refusal(dmgan, "--data", tmp_path)


def test_caption_faults_are_named(tmp_path):
    file = save_pictures(tmp_path, 20) / "003.txt"
    for content, cause in [
        (b"\n.\n", "003.png has no caption"),
        (b"caf\xe9", "UTF-8"),
        ("a bird".encode("utf-16-le"), "UTF-8"),
    ]:
        file.write_bytes(content)
        assert cause in refusal(dmgan, "--data", tmp_path)
    file.unlink()
    assert "003.txt is missing" in refusal(dmgan, "--data", tmp_path)


def test_long_captions_keep_their_word_order():
    model = dmgan.DMGAN(settings(dmgan, SMALL_DMGAN), list("abcdef"))
    short, *long = dmgan.tokenize(["B, z-A!"] + ["a b c d e f"] * 30, model, 3).tolist()
    assert short == [2, 1, 0] and all(a < b < c for a, b, c in long)
    assert {token for row in long for token in row} == set(model.vocabulary.values())


GREY = np.array(picture(0).convert("L"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("float.tif", (GREY / 255).astype(np.float32)),
        ("int32.tif", GREY.astype(np.int32)),
        ("signed.tif", GREY.astype(np.int32) * 12 - 1000),
        ("twelve bits.png", GREY.astype(np.uint16) * 16),
    ],
)
def test_pixels_without_a_known_white_are_refused(name, values, tmp_path):
    with pytest.raises(ValueError, match="8 bits"):
        metrics.read_image(save(tmp_path / name, Image.fromarray(values)))


def test_16_bit_colour_is_read_only_if_its_bits_are_in_use(tmp_path):
    def png(value):  # one pixel, since Pillow cannot write these
        chunks = [
            b"IHDR\0\0\0\1\0\0\0\1\x10\2\0\0\0",
            b"IDAT" + zlib.compress(b"\0" + value * 3),
            b"IEND",
        ]
        body = [
            (len(c) - 4).to_bytes(4, "big") + c + zlib.crc32(c).to_bytes(4, "big") for c in chunks
        ]
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
        return tmp_path / "a.png"

    assert metrics.read_image(png(b"\xc8\0")).getpixel((0, 0)) == (200, 200, 200)
    with pytest.raises(ValueError, match="8 bits"):
        metrics.read_image(png(b"\x0f\xff"))


def test_transparent_16_bit_grey_is_white(tmp_path):
    Image.fromarray(np.array([[0, 32896]], np.uint16)).save(tmp_path / "a.png", transparency=0)
    assert np.array(metrics.read_image(tmp_path / "a.png"))[0, :, 0].tolist() == [255, 128]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_every_orientation_is_undone(orientation, suffix, tmp_path):
    exif, file = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    picture(0).save(file, exif=exif)
    with Image.open(file) as image:
        assert np.array_equal(metrics.read_image(file), ImageOps.exif_transpose(image))


def test_a_faulty_tag_does_not_stop_the_rotation(tmp_path):
    tags = b"\x12\1\3\0\1\0\0\0\6\0\0\0" + b"\x1a\1\2\0\3\0\0\0" + b"72\0\0"  # XResolution as text
    picture(0).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert metrics.read_image(tmp_path / "a.jpg").size == (48, 40)


def test_huge_images_are_refused_or_read_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "in_parallel", lambda work, files, ahead: ahead)
    for side, ahead in [(100, 16), (9000, 1)]:
        file = save(tmp_path / "a.png", Image.new("1", (side, side)))
        assert metrics.images_of(metrics.Source(1, [file]), None) == ahead
    with pytest.raises(ValueError, match="178,956,970 pixels; shrink"):
        metrics.read_image(save(file, Image.new("1", (14_000, 14_000))))


def test_thumbnails_and_runs_stay_out_of_the_data(tmp_path, monkeypatch):
    folder = save_pictures(tmp_path / "data/celeba", 20)
    for name in ("@eaDir/000.png/SYNOPHOTO_THUMB_M.jpg", "run/losses.png"):
        save(folder / name, picture(0))
    save(folder / "run/checkpoint.pt", "")
    save(folder / "run/log.csv", "")
    assert len(celeba.load_data(folder).x) == 20 and len(dmgan.load_data(folder).train) == 18
    assert len(celeba.load_data(folder, stored=celeba.Source("", "", 22, 0)).x) == 22
    monkeypatch.chdir(tmp_path)
    assert "outside" in refusal(celeba, "--out", "data/celeba/run1")


@pytest.mark.parametrize("seed", range(3))
def test_a_folders_test_set_is_fair_whatever_the_names(seed, tmp_path):
    names = np.random.default_rng(seed).permutation(10)
    for kind, i in np.ndindex(10, 20):
        save(tmp_path / f"{names[kind]}/{i:03}.png", picture(20 * kind + i, (4, 4)))
        save(tmp_path / f"{names[kind]}/{i:03}.txt", f"kind {kind}")

    def split():
        data = dmgan.load_data(tmp_path)
        return [{e.image.read_bytes(): e.captions for e in part} for part in data[:2]]

    train, test = split()
    assert sorted(test.values()) == sorted([[f"kind {kind}"] for kind in range(10)] * 2)
    shutil.copytree(tmp_path, tmp_path.with_name("copy"), dirs_exist_ok=True)
    tmp_path.with_name("copy").rename(tmp_path / "backup")
    assert split() == [train, test] and not train.keys() & test.keys()


def test_other_pixels_of_the_same_size_are_other_data(tmp_path):
    for shift, i in np.ndindex(2, 20):
        save(tmp_path / f"{shift}/{i}.bmp", picture(i + 20 * shift))
        save(tmp_path / f"{shift}/{i}.txt", "a thing")
    a, b = (dmgan.load_data(tmp_path / name) for name in "01")
    assert a.source.checksum != b.source.checksum
    a, b = (dmgan.load_data(tmp_path / name, stored=dmgan.Source("", version=1)) for name in "01")
    assert a.content != b.content  # which names their cached features


def save_coco(folder, year=2017, name="{i}.jpg", home="{split}", make_id=int):
    for split, shift in [("train", 0), ("val", 10)]:
        images, annotations = [], []
        for i in range(4):
            save(folder / home.format(split=split, year=year) / f"{i}.jpg", picture(i + shift))
            images.append({"id": make_id(i), "file_name": name.format(split=split, i=i)})
            annotations += [{"image_id": make_id(i), "caption": f"{split} {i}"}] * (i < 3)
        content = json.dumps({"images": images, "annotations": annotations})
        save(folder / f"annotations/captions_{split}{year}.json", content)


@pytest.mark.parametrize(
    "form",
    [{}, {"name": "{split}/{i}.jpg"}, {"home": "{split}{year}"}, {"make_id": "id-{}".format}],
)
def test_coco_images_come_from_their_own_split(form, tmp_path):
    save_coco(tmp_path, **form)
    save(tmp_path / "train2017_thumbs/0.jpg", picture(99))
    data = dmgan.load_data(tmp_path)
    assert len(data.train) == len(data.test) == 3  # the fourth has no caption
    for image, (caption,), *_ in data.train + data.test:
        assert f"{image.parent.name.removesuffix('2017')} {image.stem}" == caption
    data.train[0].image.write_bytes(b"broken")
    assert "remove it" in refusal(dmgan, "--data", tmp_path, "--out", tmp_path.with_name("run"))
    data.train[0].image.unlink()
    assert len(dmgan.load_data(tmp_path).train) == 2


def test_coco_is_refused_where_it_is_ambiguous(tmp_path):
    save_coco(tmp_path / "unnamed", home="my {split}")
    assert "0.jpg may be" in refusal(dmgan, "--data", tmp_path / "unnamed")
    for year in (2014, 2017):
        save_coco(tmp_path / "both", year, home="{split}{year}")
    assert "captions_train file" in refusal(dmgan, "--data", tmp_path / "both")
    data = dmgan.load_data(tmp_path / "both/annotations/captions_train2014.json")
    assert data.test[0].image.parent.name == "val2014"


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("metadata.jsonl", "", '{{"file_name": "a/{i}.png", "text": "red, {i}"}}\n\n'),
        ("Metadata.CSV", "\ufefffile_name,text\r\n", 'a/{i}.png,"red, {i}"\r\n \r\n'),
    ],
)
def test_hugging_face_captions(name, head, row, tmp_path):
    for i in range(20):
        save(tmp_path / f"train/a/{i}.png", picture(i))
    table = save(tmp_path / "train" / name, head + "".join(row.format(i=i) for i in range(20)))
    data = dmgan.load_data(tmp_path)
    assert all(e.captions == [f"red, {e.image.stem}"] for e in data.train + data.test)
    table.write_bytes(table.read_bytes().replace(b"text", b"words"))
    assert "file_name and a text" in refusal(dmgan, "--data", tmp_path)


def test_words_survive_in_every_script():
    for words in ("काला कील केला", "கருப்பு பறவை", "นก สีดำ".replace("ำ", "ํา"), "طَائِر أَسْوَد"):
        assert dmgan.split_words(words + "!") == words.split()
    assert set(dmgan.split_words("红色的小鸟")) < set(dmgan.split_words("一只红色的小鸟"))
    assert dmgan.split_words("काला", version=1) == ["क", "ल"]


@pytest.mark.parametrize("head", ["", "x,y\n", '\ufeff"x","y"\r\n\r\n', "0,1\n"])
def test_points_in_a_csv(head, tmp_path):
    points = normal(30, 2).double().numpy()
    text = head + "".join(f"{x},{y}\r\n" for x, y in points)
    data = gaussians.load_data(save(tmp_path / "a.CSV", text))
    assert data.source.to_units(data.x) == approx(points, abs=1e-6)
    assert "#N/A" in refusal(gaussians, "--data", save(tmp_path / "c.csv", text + "#N/A,1\n"))
    file = save(tmp_path / "b.csv", text.replace(",", ";").replace(".", ","))
    assert "semicolons" in refusal(gaussians, "--data", file)


@pytest.mark.parametrize(("count", "value"), [(1, -9999), (1, 30), (300, -9999)])
def test_outliers_are_refused_by_row(count, value, tmp_path):
    points = gaussians.load_data("ring").x[:20_000].numpy()
    points[77 : 77 + count, 0] = value
    np.save(file := tmp_path / "a.npy", points)
    assert "point 78," in refusal(gaussians, "--data", file)
    assert len(gaussians.load_data(file, stored=object()).x) == 20_000  # a stored run goes on


def test_digits_as_keras_saves_them(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=np.eye(10)[LABELS], x_test=IMAGES[:3])
    data = mnist.load_data(tmp_path / "a.npz")
    assert (data.x[:, 0].numpy() == IMAGES).all() and data.labels.tolist() == LABELS.tolist()
    np.save(tmp_path / "a.npy", IMAGES)
    assert "numpy.savez" in refusal(mnist, "--data", tmp_path / "a.npy")
    write_idx(tmp_path / "emnist-digits-train-images-idx3-ubyte", IMAGES)
    assert "EMNIST" in refusal(mnist, "--data", tmp_path)


def test_celebas_own_layout(tmp_path):
    data = celeba.load_data(save_pictures(tmp_path / "Img/img_align_celeba", 20))
    save_attributes(tmp_path / "Anno/list_attr_celeba.txt")
    assert torch.equal(celeba.read_attributes(data)[2], torch.eye(20, 40))


# ---- Runs: the same guarantees for every script --------------------------------------------------


class Project:
    """A script, a tiny data file with an awkward name, and quick settings."""

    def __init__(self, script, folder):
        self.script = script
        self.data = folder / ("$\\x=$ é" + {mnist: ".npz", gaussians: ".npy"}.get(script, ""))
        self.save_data(self.data)
        self.steps = 120 if script in (gaussians, mnist) else 12
        own = "--generators 3 --guide-steps 20" + " --autoencoder-steps 2" * (script is celeba)
        own = f"{SMALL_DMGAN} --damsm-steps 3" if script is dmgan else own
        self.flags = ["--data", str(self.data), "--device", "cpu", *own.split()]
        self.flags += ["--width", "4", "--batch-size", "8"]

    def save_data(self, path, shift=0):
        if self.script is mnist:
            np.savez(path, images=IMAGES + np.uint8(shift), labels=[f"$\\{n}_$" for n in LABELS])
        elif self.script is gaussians:
            np.save(path, normal(100, 2).numpy() + shift)
        else:
            save_pictures(path, 60, shift)

    def train(self, out, *flags):
        self.script.main([*self.flags, "--out", str(out), *map(str, flags)])
        return out


@functools.cache  # pytest would train it again whenever its tests are not adjacent
def finished_project(script, base):
    (folder := base / script.NAME / "data").mkdir(parents=True)
    project = Project(script, folder)
    project.finished = project.train(folder.with_name("run"), "--steps", project.steps)
    return project


@pytest.fixture(scope="module", params=SCRIPTS, ids=lambda script: script.NAME)
def project(request, tmp_path_factory):
    return finished_project(request.param, tmp_path_factory.getbasetemp())


def checkpoint(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def assert_same_run(a, b):
    torch.testing.assert_close(checkpoint(a)["model"], checkpoint(b)["model"], rtol=0, atol=0)
    assert (a / "log.csv").read_bytes() == (b / "log.csv").read_bytes()


@contextlib.contextmanager
def interrupted(script, monkeypatch, when=lambda run: True):
    """Ctrl-C arrives at the end of the first step after which `when` holds."""
    record = script.record

    def signalled(run, losses):
        record(run, losses)
        if when(run):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(script, "record", signalled)
        yield


def test_the_run_folder(project):
    out, names = project.finished, {"checkpoint.pt", "metrics.json", "log.csv", "losses.png"}
    figures = {
        gaussians: "figure5_samples",
        mnist: "preview figure2_subspaces figure3_samples figure4_classes",
        celeba: "preview figure2_subspaces figure6_samples interpolations nearest",
        dmgan: "preview figure2_samples stages attention",
    }
    names |= {f"{name}.png" for name in figures[project.script].split()}
    if project.script is gaussians:
        names |= {"training.gif"}
        assert Image.open(out / "training.gif").n_frames > 5
    assert {file.name for file in out.iterdir()} == names
    assert list(project.data.parent.iterdir()) == [project.data]
    summary = json.loads((out / "metrics.json").read_text())
    scores = summary["scores"]
    if project.script is celeba:  # without Inception it can only check its generators
        assert len(scores["generators"]) == 3
    else:
        assert scores["model"].keys() == scores["real"].keys() != set()
    assert ("FID is missing: no weights" in scores["method"]) == (project.script in (celeba, dmgan))
    assert summary["settings"]["width"] == 4 and summary["device"] == "cpu"
    log = np.loadtxt(out / "log.csv", delimiter=",", skiprows=1, ndmin=2)
    assert log[:, 0].tolist() == [*range(50, project.steps, 50), project.steps]
    assert checkpoint(out)["format"] == 1


@pytest.mark.usefixtures("unscored")
@pytest.mark.parametrize(
    ("project", "stop"),
    [
        *zip(SCRIPTS, [signal.SIGKILL] * 4, strict=True),
        (gaussians, signal.SIGTERM),
        (gaussians, signal.SIGHUP),
    ],
    indirect=["project"],
)
def test_a_stopped_run_resumes_bit_for_bit(project, stop, tmp_path):
    """The script runs from a folder that holds only it and the two shared files."""
    for module in (project.script, kmeans, metrics):
        shutil.copy(module.__file__, tmp_path)
    name, out = project.script.NAME, tmp_path / "my run"
    every = project.steps // 4 - 1
    cut = 3 * every + 1
    child = (
        f"import os, signal, {name} as script; set_rates = script.set_rates\n"
        f"signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # the tests may run under nohup
        f"def signalled(run):\n"
        f"    if run.step == {cut}: os.kill(os.getpid(), {int(stop)})\n"
        f"    set_rates(run)\n"
        f"script.set_rates = signalled; script.main()"
    )
    flags = [
        *project.flags,
        f"--steps={project.steps}",
        f"--checkpoint-every={every}",
        "--out",
        out,
    ]
    done = subprocess.run([sys.executable, "-c", child, *flags], cwd=tmp_path, capture_output=True)
    assert done.returncode != 0 and b"Traceback" not in done.stderr
    assert checkpoint(out)["step"] == (cut - 1 if stop == signal.SIGKILL else cut + 1)
    assert stop == signal.SIGKILL or f"--resume --out '{out}'" in done.stderr.decode()
    project.script.main(["--resume", "--out", str(out), "--device", "cpu"])
    assert_same_run(out, project.finished)


def test_the_resume_hint_has_quotes_that_windows_reads(tmp_path, monkeypatch):
    out = save(tmp_path / "my run/checkpoint.pt", "").parent
    windows = types.SimpleNamespace(platform="win32", exit=sys.exit)
    monkeypatch.setattr(gaussians, "sys", windows)
    monkeypatch.setattr(gaussians, "execute", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match=re.escape(f'--out "{out}"')):
        gaussians.main(["--out", str(out)])


@needs_cuda
@pytest.mark.parametrize("devices", ["cuda cpu cuda", "cpu cuda:0 cpu"])
def test_a_run_moves_between_cuda_and_the_cpu(project, devices, tmp_path, monkeypatch):
    """It starts on the first device, ends on the second, and is scored and sampled on the third."""
    first, second, third = devices.split()

    with interrupted(project.script, monkeypatch, lambda run: run.step == 20):
        project.train(tmp_path, "--steps", 40, "--device", first)
    run = checkpoint(project.train(tmp_path, "--resume", "--device", second))
    group = run["optimizers"][0]["param_groups"][0]
    assert run["step"] == 40 and isinstance(group["lr"], float) and not group["capturable"]
    project.train(tmp_path, "--evaluate", "--device", third)
    draws = []
    for device in (second, third):
        project.train(tmp_path, "--sample", 9, "--device", device)
        draws.append(np.load(tmp_path / "samples.npz")["samples"].astype(float))
    assert draws[0] == approx(draws[1], abs=1e-3 if project.script is gaussians else 2)


@pytest.fixture(params=["cuda", "mps"])
def simulated(request, monkeypatch, unrendered):
    """The name of a device whose rules the CPU keeps, with a cheap stand-in for Inception."""

    def layers(_):
        net = nn.Sequential(nn.AdaptiveAvgPool2d(2))
        net.Conv2d_1a_3x3 = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 8, 2), flat=nn.Flatten()))
        return net.requires_grad_(False)

    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(metrics, "download", lambda _: {})
    monkeypatch.setattr(metrics, "inception_layers", layers)
    with Simulated(request.param):
        yield request.param


def test_every_command_keeps_a_devices_rules(project, simulated, tmp_path, monkeypatch):
    flags = ["--device", simulated, "--eager"]
    flags += ["--fid-samples", 10] * (project.script in (celeba, dmgan))
    with monkeypatch.context() as patch:
        patch.setattr(project.script, "finish", lambda *_: None)  # --evaluate runs it
        project.train(tmp_path, "--steps", 1, *flags)
        project.train(tmp_path, "--resume", "--steps", 2, *flags)
    project.train(tmp_path, "--sample", 3, *flags)
    project.train(tmp_path, "--evaluate", *flags)
    summary = json.loads((tmp_path / "metrics.json").read_text())
    assert summary["device"] == simulated and "model" in summary["scores"]


def test_shared_generators_and_the_metrics_command_keep_a_devices_rules(simulated, tmp_path):
    data = mnist.load_data(Project(mnist, tmp_path).data, simulated)
    run = mnist.new_run(mnist.configure(preset="many", generators=5, width=4), data, tmp_path)
    assert mnist.stepper(run, data, eager=True)().device.type == simulated
    assert mnist.sample(run.model, 3)[0].device.type == simulated
    folders = [str(save_pictures(tmp_path / str(shift), 6, shift)) for shift in (0, 9)]
    metrics.main([*folders, "--device", simulated])
    with pytest.raises(RuntimeError, match="one device"):  # the simulation notices a mistake
        run.model.discriminator(torch.zeros(1, 1, 28, 28))


@pytest.mark.usefixtures("unscored")
def test_a_full_disk_leaves_the_last_checkpoint_whole(project, tmp_path, monkeypatch):
    every = project.steps // 3

    def fsync(descriptor):
        if (tmp_path / "log.csv").exists() and checkpoint(tmp_path)["step"] == every:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    flags = [
        *project.flags,
        "--steps",
        project.steps,
        "--checkpoint-every",
        every,
        "--out",
        tmp_path,
    ]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refusal(project.script, *flags)
    assert not list(tmp_path.glob(".*"))
    assert_same_run(project.train(tmp_path, "--resume"), project.finished)


@pytest.mark.usefixtures("unscored")
def test_a_loss_that_is_not_finite_ends_the_run(project, tmp_path, monkeypatch):
    record = project.script.record
    monkeypatch.setattr(project.script, "record", lambda run, x: record(run, x / (run.step < 7)))
    flags = [*project.flags, "--checkpoint-every", 5, "--out", tmp_path]
    assert "finite by step 10" in refusal(project.script, *flags)
    assert checkpoint(tmp_path)["step"] == 5


@pytest.mark.parametrize(("seconds", "pause"), [(0.1, 30), (4, 80)])
def test_slow_checkpoints_are_spaced_out(project, seconds, pause, tmp_path, monkeypatch):
    script, clock = project.script, iter([100, 100 + seconds])
    run = dataclasses.replace(script.load_run(project.finished), out=tmp_path)
    monkeypatch.setattr(script, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    assert script.save_run(run) == approx(100 + seconds + pause)


def test_sampling_needs_no_data_and_follows_the_seed(project, tmp_path):
    run = checkpoint(project.finished)
    run["data"]["path"] = "gone"
    torch.save(run, tmp_path / "checkpoint.pt")
    draws = []
    for seed in ("1", "1", "2"):
        project.script.main(["--sample", "33", "--seed", seed, "--out", str(tmp_path)])
        draws.append(dict(np.load(tmp_path / "samples.npz")))
    first, again, other = (draw["samples"] for draw in draws)
    shape = {gaussians: (2,), mnist: (1, 28, 28), celeba: (3, 64, 64), dmgan: (3, 32, 32)}
    assert first.shape == (33, *shape[project.script])
    assert first.dtype == (np.float32 if project.script is gaussians else np.uint8)
    assert draws[0]["captions" if project.script is dmgan else "generator"].shape == (33,)
    assert (first == again).all() and (first != other).any()
    assert (tmp_path / "samples.png").exists()


@pytest.mark.usefixtures("unrendered")
def test_evaluate_repeats_the_scores_from_moved_data(project, tmp_path):
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    project.save_data(moved := tmp_path / project.data.name)
    moved = str(moved)
    project.script.main(["--evaluate", "--out", str(tmp_path), "--data", moved, "--device", "cpu"])
    a, b = (json.loads((out / "metrics.json").read_text()) for out in (tmp_path, project.finished))
    assert a["scores"] == b["scores"]


RELEASED = {  # the runs in test_fixtures/format1*.zip: each one's script and data
    "gaussians": (gaussians, "points.npy"),
    "mnist": (mnist, "digits.npz"),
    "mnist_paper": (mnist, "digits.npz"),
    "celeba": (celeba, "pictures"),
    "celeba_offline": (celeba, "pictures"),
    "dmgan": (dmgan, "pictures"),
    "dmgan_pretraining": (dmgan, "pictures"),
}


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize("name", RELEASED)
def test_runs_of_format_1_sample_and_resume(name, tmp_path):
    for archive in (ROOT / "test_fixtures").glob("format1*.zip"):
        shutil.unpack_archive(archive, tmp_path)
    (script, data), out = RELEASED[name], tmp_path / name
    expected, flags = np.load(out / "expected.npz"), ["--out", str(out), "--device", "cpu"]
    if "samples" in expected:
        script.main(["--sample", "2", *flags])
        samples = np.load(out / "samples.npz")["samples"].astype(float)
        assert samples == approx(expected["samples"], abs=1e-5 if script is gaussians else 1)
    script.main(["--resume", "--data", str(tmp_path / data), *flags])
    log = np.loadtxt(out / "log.csv", delimiter=",", skiprows=1)
    assert log == approx(expected["log"], rel=0.02)  # rounding differs between machines
    assert json.loads((out / "metrics.json").read_text())["step"] == 8


def test_a_saved_run_is_protected(project, tmp_path):
    script, out = project.script, project.finished
    before = {file: file.read_bytes() for file in out.iterdir()}
    project.save_data(other := tmp_path / project.data.name, shift=1)
    assert "--resume" in refusal(script, *project.flags, "--out", out)
    assert "differs from what this run began with" in refusal(
        script, "--resume", "--out", out, "--data", other
    )
    for flag, value in [("--lr", 0.5), ("--seed", 1), ("--preset", "paper")]:
        assert f"{flag} contradicts" in refusal(script, "--resume", "--out", out, flag, value)
    assert "can only grow" in refusal(script, "--resume", "--out", out, "--steps", 2)
    assert "--steps contradicts" in refusal(script, "--evaluate", "--out", out, "--steps", 999)
    other_script = mnist if script is gaussians else gaussians
    assert script.NAME in refusal(other_script, "--sample", 1, "--out", out)
    assert before == {file: file.read_bytes() for file in out.iterdir()}


@pytest.mark.usefixtures("unscored")
@pytest.mark.parametrize("finished", [False, True])
def test_a_lengthened_run_equals_a_long_one_at_a_steady_rate(
    project, finished, tmp_path, monkeypatch
):
    flags = ["--cooldown", 0]
    whole, short = project.train(tmp_path / "whole", *flags, "--steps", 8), tmp_path / "short"
    if finished:
        project.train(short, *flags, "--steps", 5)
    else:
        with interrupted(project.script, monkeypatch, lambda run: run.step == 4):
            project.train(short, *flags, "--steps", 5)
    a, b = checkpoint(project.train(short, "--resume", "--steps", 8)), checkpoint(whole)
    torch.testing.assert_close(a["model"], b["model"], rtol=0, atol=0)
    assert a["settings"] == b["settings"]
    log = np.array(a["log"])  # its rows are means over 5 and 3 steps, or over all 8
    assert np.diff(log[:, 0], prepend=0) @ log[:, 1:] / 8 == approx(b["log"][0][1:], rel=1e-5)


@pytest.mark.usefixtures("unscored")
def test_a_finished_run_goes_on_at_the_longer_runs_rate(project, tmp_path, monkeypatch):
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    with interrupted(project.script, monkeypatch):
        project.train(tmp_path, "--resume", "--epochs", 100)
    run = project.script.load_run(tmp_path)
    assert run.steps == math.ceil(100 * run.data.samples / 8) and run.step == project.steps + 1
    assert run.optimizers[0].param_groups[0]["lr"] == run.settings.lr


@pytest.mark.usefixtures("unscored")
def test_a_folder_has_one_writer(project, tmp_path, monkeypatch):
    record, refusals = project.script.record, []

    def intrude(run, losses):
        if not refusals:
            refusals.append(refusal(project.script, "--resume", "--out", tmp_path))
        return record(run, losses)

    monkeypatch.setattr(project.script, "record", intrude)
    assert checkpoint(project.train(tmp_path, "--steps", 2))["step"] == 2
    assert "another process" in refusals[0]


@pytest.mark.usefixtures("unrendered")
def test_earlier_scores_survive(project, tmp_path):
    for name in ("checkpoint.pt", "metrics.json"):
        shutil.copy(project.finished / name, tmp_path)
    first = json.loads((tmp_path / "metrics.json").read_text())["scores"]
    run = dataclasses.replace(project.script.load_run(tmp_path))
    for note in ("second", "third"):
        project.script.save_scores(run, {"method": note})
    summary = json.loads((tmp_path / "metrics.json").read_text())
    assert [row["scores"] for row in summary["earlier"]] == [first, {"method": "second"}]


def refuse_to_replace(monkeypatch, names):
    replace = Path.replace

    def guarded(path, target):
        if target.name in names:
            raise PermissionError(errno.EACCES, "in use")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", guarded)


def test_a_locked_log_or_preview_does_not_end_training(project, tmp_path, monkeypatch):
    monkeypatch.setattr(project.script, "finish", lambda *_: None)
    refuse_to_replace(monkeypatch, ["log.csv", "preview.png"])
    assert checkpoint(project.train(tmp_path, "--steps", 2))["step"] == 2


def test_a_read_only_run_prints_its_scores(project, monkeypatch, capsys):
    scores = {"method": "by hand", "model": {"fid": 1.25}, "real": {"fid": 0}, "generators": []}
    monkeypatch.setattr(project.script, "evaluate", lambda *_: scores)
    refuse_to_replace(monkeypatch, ["metrics.json"])
    assert "cannot write" in refusal(project.script, "--evaluate", "--out", project.finished)
    assert "1.25" in capsys.readouterr().out


@pytest.mark.usefixtures("unscored")
def test_a_closed_pipe_saves(project, tmp_path, monkeypatch):
    def counted(items, total, what, done=0):
        for item in items:
            if total == 7 and item == 3:
                raise BrokenPipeError
            yield item

    monkeypatch.setattr(metrics, "counted", counted)
    with pytest.raises(SystemExit, match="--resume"):
        project.train(tmp_path, "--steps", 7)
    assert checkpoint(tmp_path)["step"] == 2


@pytest.mark.parametrize("script", [gaussians, celeba])
def test_odd_names_and_callers(script, tmp_path, monkeypatch):
    """Cyrillic and Latin-1 bytes on a cp1252 terminal, from a thread."""
    project, name = Project(script, tmp_path), "данные " + os.fsdecode(b"\xe9")
    data = project.data.rename(project.data.with_name(name + project.data.suffix))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    flags = tmp_path / "run", "--data", data, "--steps", 2
    (thread := threading.Thread(target=project.train, args=flags)).start()
    thread.join()
    assert (tmp_path / "run/losses.png").exists()


def test_a_checkpoint_cannot_run_code_or_crash(project, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = (project.finished / "checkpoint.pt").read_bytes()
    torch.save(Trap(), tmp_path / "checkpoint.pt")
    for content in ((tmp_path / "checkpoint.pt").read_bytes(), whole[:-99], b""):
        (tmp_path / "checkpoint.pt").write_bytes(content)
        assert "checkpoint.pt" in refusal(project.script, "--resume", "--out", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--generators 0", "--generators two", "--generators 5001", "--steps 1.5", "--beta nan",
        "--lr -1", "--batch-size 999999", "--steps 1 --epochs 1", "--device abacus",
        "--device meta", "--sample 0", "--sample 999999999", "--evaluate --resume", "--unknown",
    ],
)  # fmt: skip
@pytest.mark.parametrize("script", SCRIPTS)
def test_bad_flags_are_refused_by_name(script, flags):
    assert flags.split()[0] in refusal(script, *flags.split())
    assert "--out" in refusal(script, "--resume")


@pytest.mark.parametrize(
    "flags",
    [
        "--generators 1 --batch-size 200",
        "--generators 30 --batch-size 1 --preset paper",
        "--generators auto --steps 2",
    ],
)
@pytest.mark.parametrize("script", [gaussians, mnist, celeba])
def test_odd_sizes_work(script, flags, tmp_path, monkeypatch):
    project = Project(script, tmp_path)
    length = [] if "--steps" in flags else ["--epochs", 1]
    if "paper" in flags:
        length = ["--steps", 2]
    run = checkpoint(project.train(tmp_path, *flags.split(), *length))
    assert run["step"] == run["steps"] == (1 if "--epochs" in length else 2)
    assert (tmp_path / "choice_of_k.png").exists() == ("auto" in flags)


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize("flags", ROWS[1:])
def test_table_1_rows_resume_on_colour_without_labels(
    flags, tmp_path, monkeypatch, capsys, request
):
    project = Project(mnist, tmp_path)
    np.savez(project.data, images=np.stack([IMAGES, IMAGES[::-1], IMAGES], axis=1))
    flags = [*flags.split(), "--steps", 4, "--preset", "paper"]
    whole = project.train(tmp_path / "whole", *flags)
    assert "are missing: add labels" in capsys.readouterr().out
    request.getfixturevalue("unscored")
    with interrupted(mnist, monkeypatch):
        project.train(tmp_path / "cut", *flags)
    assert_same_run(project.train(tmp_path / "cut", "--resume"), whole)


def test_many_generators_resume_sample_and_report(tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "digits.npz", images=DIGITS["images"][::10])
    data = ["--data", str(tmp_path / "digits.npz"), "--device", "cpu"]
    flags = [*data, *shlex.split("--preset many --generators 120 --width 4 --steps 4")]
    mnist.main([*flags, "--out", str(tmp_path / "whole")])
    report = capsys.readouterr().out
    assert "120 generators: " in report and "Generator 0" not in report
    with interrupted(mnist, monkeypatch):
        mnist.main([*flags, "--out", str(tmp_path / "cut")])
    mnist.main(["--resume", "--device", "cpu", "--out", str(tmp_path / "cut")])
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    mnist.main(["--sample", "900", "--out", str(tmp_path / "cut")])
    assert 100 < np.load(tmp_path / "cut/samples.npz")["generator"].max() < 120
    out = ["--out", str(tmp_path / "refused")]
    assert "--preset many" in refusal(mnist, *data, *out, "--generators", "101")
    for flag in ("--loss began", "--guide orthogonal", "--mixture uniform", "--noise 785"):
        assert flag.split()[0] in refusal(mnist, *flags, *out, *flag.split())


@pytest.mark.usefixtures("unscored")
def test_training_never_sees_the_labels(tmp_path):
    project = Project(mnist, tmp_path)
    labelled = project.train(tmp_path / "labelled", "--steps", 3)
    np.savez(project.data, images=IMAGES)
    assert_same_run(project.train(tmp_path / "bare", "--steps", 3), labelled)


@pytest.mark.usefixtures("unscored")
def test_faces_resume_in_the_autoencoder_and_after_it(tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    project = Project(celeba, tmp_path)
    whole, cut = project.train(tmp_path / "whole", "--steps", 2), tmp_path / "cut"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        descend = celeba.descend
        patch.setattr(
            celeba, "descend", lambda *a: descend(*a) or signal.raise_signal(signal.SIGINT)
        )
        project.train(cut, "--steps", 2)
    assert checkpoint(cut)["done"] == 1
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(celeba, "offline_step", stop)
        project.train(cut, "--resume")
    assert "--resume" in refusal(celeba, "--sample", 1, "--out", cut)
    assert checkpoint(cut)["done"] == 2
    assert_same_run(project.train(cut, "--resume"), whole)


@pytest.mark.usefixtures("unscored")
def test_dmgan_resumes_after_every_step_of_both_phases(tmp_path, monkeypatch):
    project = Project(dmgan, tmp_path)
    whole, cut = project.train(tmp_path / "whole", "--steps", 2), tmp_path / "cut"
    for i in range(3 + 2):
        with interrupted(dmgan, monkeypatch):
            project.train(cut, "--steps", 2, *["--resume"][:i])
    assert_same_run(cut, whole)


RANK_SCRIPT = """
import signal, sys, torch, {name} as script
record, write, seen, written = script.record, script.metrics.whole_file, [], []

def watched(run, losses):
    if getattr(run, "pretraining", False):
        return record(run, losses)
    seen.append(record(run, losses))
    torch.save([seen, written, dict(run.model.named_parameters())], f"rank{{script.RANK}}.pt")
    if script.RANK == 1 and len(seen) == 5:  # the second run's second step
        signal.raise_signal(signal.SIGTERM)
    return seen[-1]

script.record, script.finish = watched, lambda *_: None
script.metrics.whole_file = lambda path: written.append(path.name) or write(path)
script.dist.init_process_group("gloo")  # one group serves all three runs
leave = script.dist.destroy_process_group
script.dist.init_process_group = script.dist.destroy_process_group = lambda *_: None
script.main([*sys.argv[1:], "--out", "whole"])
try:
    script.main([*sys.argv[1:], "--out", "cut"])
    sys.exit("it did not stop")
except SystemExit as stop:
    assert "Stopped" in stop.code
script.dist.barrier()
script.main(["--resume", "--out", "cut", "--device", "cpu"])
leave()  # or Gloo's threads may abort the exit
"""


@pytest.mark.parametrize("script", [celeba, dmgan])
def test_two_ranks_under_torchrun(script, tmp_path):
    flags = [*Project(script, tmp_path).flags, "--steps", "3"]
    save(tmp_path / "child.py", RANK_SCRIPT.format(name=script.NAME))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run([*command, "child.py", *flags], cwd=tmp_path, env=env, check=True, timeout=200)
    (losses, written, weights), other = (torch.load(tmp_path / f"rank{r}.pt") for r in (0, 1))
    assert len(losses) == 6 and not torch.equal(losses[0], other[0][0])
    assert "checkpoint.pt" in written and other[1] == []
    torch.testing.assert_close(weights, other[2], rtol=0, atol=0)
    whole, cut = (checkpoint(tmp_path / name)["model"] for name in ("whole", "cut"))
    torch.testing.assert_close(whole, cut, rtol=0, atol=0)


@pytest.mark.usefixtures("random_inception", "unrendered")
@pytest.mark.parametrize("project", [celeba, dmgan], indirect=True, ids=lambda script: script.NAME)
def test_scores_name_their_network(project, tmp_path, monkeypatch):
    def features(net, images):  # Inception itself is tested above
        return torch.stack([image.float().mean(dim=(1, 2)) for image in images])

    monkeypatch.setattr(metrics.Inception, "features", features)
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    project.train(tmp_path, "--evaluate", "--network", "tensorflow")
    scores = json.loads((tmp_path / "metrics.json").read_text())["scores"]
    assert "(tensorflow)" in scores["method"] and scores["model"]["fid"] > scores["real"]["fid"]


@pytest.mark.parametrize("project", [celeba], indirect=True, ids=[celeba.NAME])
@pytest.mark.usefixtures("briefly_fitted")
def test_the_attribute_study(project, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "download", lambda _: {})
    monkeypatch.setattr(celeba.models, "resnet50", lambda: nn.Sequential(
        nn.Flatten(), nn.AdaptiveAvgPool1d(2048)
    ))  # fmt: skip
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    project.save_data(tmp_path / "faces")
    save_attributes(tmp_path / "list_attr_celeba.txt")
    flags = ["--evaluate", "--attributes", "--fid-samples", 0, "--data", tmp_path / "faces"]
    summary = json.loads((project.train(tmp_path, *flags) / "metrics.json").read_text())
    study = summary["scores"]["attributes"]
    assert study["accuracy"] >= study["majority"] == approx(39 / 40)
    assert (tmp_path / "attributes.png").exists()
    assert [sum(shares) for shares in study["shares"].values()] == approx([1] * 40)


@pytest.mark.parametrize("project", [dmgan], indirect=True, ids=[dmgan.NAME])
def test_prompts(project, tmp_path, capsys):
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    flags, draws = ["--sample", "2", "--out", str(tmp_path), "--prompt"], []
    for prompt in ("red thing", "RED, $\\zebra$ thing!", "blue thing"):
        dmgan.main([*flags, prompt])
        draws.append(np.load(tmp_path / "samples.npz")["samples"])
    assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).any()
    assert "left out: zebra" in capsys.readouterr().out and (tmp_path / "attention.png").exists()
    for prompt in ("zebra", ""):
        assert "words that the run knows" in refusal(dmgan, *flags, prompt)


def test_published_weights(tmp_path):
    """The files are made here, to the released layout, with fewer channels."""
    words = dict(enumerate(["<end>", "red", "bird"]))
    (captions := tmp_path / "captions.pickle").write_bytes(pickle.dumps([[], [], words, {}], 2))
    text = nn.ModuleDict({"encoder": nn.Embedding(3, 4), "rnn": nn.LSTM(4, 4, bidirectional=True)})
    plain = plain_dmgan.Generator(8, 4, 2, 2).eval()
    torch.save(text.state_dict(), tmp_path / "text_encoder200.pth")
    torch.save(plain.state_dict(), tmp_path / "bird_DMGAN.pth")
    flags = [*SMALL_DMGAN.split()[2:], "--image-encoder", "small", "--published", str(tmp_path)]
    flags += ["--sample", "1", "--prompt", "red bird", "--out", str(tmp_path / "run")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", torch.ones)
        dmgan.main([*flags, "--device", "cpu"])
    each, (last, _) = text.rnn(text.encoder.weight[1:])
    mask = torch.ones(1, 2, dtype=torch.bool)
    expected = plain((each[None], last.view(1, -1), mask), *torch.ones(2, 1, 4))[0][-1]
    drawn = dmgan.pixels(torch.from_numpy(np.load(tmp_path / "run/samples.npz")["samples"]))
    torch.testing.assert_close(drawn, expected, atol=0.005, rtol=0)
    captions.write_bytes(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    assert "asks for code" in refusal(dmgan, *flags) and not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("unscored")
def test_training_starts_from_published_encoders(tmp_path):
    project, folder = Project(dmgan, tmp_path), tmp_path / "published"
    words = dict(enumerate(["<end>", "thing", *"12345678"]))
    released = dmgan.DMGAN(settings(dmgan, SMALL_DMGAN), list("abcdefghi"))
    save(folder / "captions.pickle", pickle.dumps([[], [], words, {}], 0).decode())
    for name in ("text_encoder", "image_encoder"):
        torch.save(getattr(released, name).state_dict(), folder / f"{name}200.pth")
    run = checkpoint(
        project.train(tmp_path / "run", "--steps", 1, "--preset", "fast", "--published", folder)
    )
    for name, values in released.state_dict().items():
        assert "encoder" not in name or torch.equal(run["model"][name], values)
    assert run["vocabulary"][0] == "thing" and "pretraining" not in run["seconds"]


@pytest.mark.parametrize("script", [gaussians, mnist, celeba])
def test_every_setting_changes_training(script, tmp_path):
    data = script.load_data(Project(script, tmp_path).data)

    @functools.cache
    def weights(flags):
        flags = f"--generators 2 --width 4 --batch-size 8 --guide-steps 2 --steps 3 {flags}"
        flags = f"--slack 0 {flags}"  # so that C always has a say
        config = settings(script, "--autoencoder-steps 1 " * (script is celeba) + flags)
        run = script.new_run(config, data, tmp_path / flags)
        take_step = script.stepper(run, data)
        for _ in range(3):
            take_step()
        return sum(float(weight.detach().double().sum()) for weight in run.model.parameters())

    for setting in dataclasses.fields(script.Config):
        name, about = setting.name, setting.metadata
        if name not in ("steps", "epochs", "precision"):  # precision depends on the CPU
            other = {int: 3, float: 0.25}[type(about["within"][0])] if about["within"] else None
            other = other or about["words"][1]
            other = 1 if name == "slack" else other
            base = "--loss began --began-gamma 2" * name.startswith("began")
            base = "--networks paper --penalty 0" if name == "norm_eps" else base
            assert other != setting.default
            assert weights(f"{base} --{name.replace('_', '-')} {other}") != weights(base), name


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_flag_beats_its_preset_and_help_shows_defaults(script, capsys):
    config = settings(script, "--lr 0.5 --preset paper --steps 7")
    assert (config.lr, config.steps, config.epochs, config.cooldown) == (0.5, 7, None, 0)
    with pytest.raises(SystemExit):
        script.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert (
        f"learning rate (default: {script.Config().lr}; paper: {script.PAPER.lr})"
        in text.replace("*", "")
    )


@pytest.mark.parametrize("script", [mnist, celeba])
def test_the_order_of_flags_does_not_matter(script):
    a, b = "--loss began", "--guide orthogonal"
    first, second = (
        settings(script, f"--preset paper {flags}") for flags in (f"{a} {b}", f"{b} {a}")
    )
    assert first == second and (first.beta, first.lr) == (1, 1e-4)


@pytest.mark.parametrize("script", [gaussians, mnist, celeba])
def test_your_own_clustering_guides_and_judges(script, tmp_path, monkeypatch):
    """Every other sample is a subspace here, which no nearest centre can tell."""
    data = script.load_data(Project(script, tmp_path).data)
    labels, flags = np.arange(len(data.x)) % 2, "--generators 7 --width 4 --guide-steps 5"
    config = settings(script, flags + " --autoencoder-steps 1" * (script is celeba))
    script.save_run(script.new_run(config, data, tmp_path / "run", labels))
    run, rows = script.load_run(tmp_path / "run"), torch.arange(len(data.x))
    assert run.model.mixture.tolist() == [0.5, 0.5]
    for shift, inside in [(0, 1), (1, 0)]:  # each generator copies its own samples, or the other's
        copies = lambda _, owners, __, n=shift: data.x[(torch.arange(len(owners)) + n) % len(rows)]  # noqa: E731
        monkeypatch.setattr(script, "generate", copies)
        report = script.check_generators(run, data.x, rows, True, 0)
        assert [row["inside"] for row in report] == [inside] * 2
    for bad in (labels[1:], labels * 2, labels / 2):
        with pytest.raises(ValueError, match="every number"):
            script.new_run(config, data, tmp_path / "other", bad)
    with pytest.raises(script.Refusal, match="already holds"):
        script.new_run(config, data, tmp_path / "run")


def test_faces_learn(tmp_path):
    """Half of the pictures are red above black, and half black above blue."""
    x = torch.zeros(40, 3, 64, 64, dtype=torch.uint8)
    x[:20, 0, :32], x[20:, 2, 32:] = 200, 200
    data = celeba.Data(x, [], celeba.Source("flags", "", 40, 0))
    flags = "--generators 2 --width 4 --batch-size 8 --autoencoder-steps 5 --guide-steps 50"
    run = celeba.new_run(settings(celeba, f"{flags} --steps 300"), data, tmp_path)
    take_step = celeba.stepper(run, data)
    for _ in range(300):
        take_step()
    subspaces = celeba.subspaces_of(run, x, torch.arange(40))
    for i in range(2):
        fake, _ = celeba.sample(run.model, 20, generator=i)
        assert (fake.float() - x[subspaces == i]).abs().mean() < 20  # the other kind is 67 away


@pytest.mark.usefixtures("unscored")
def test_dmgan_learns_to_follow_its_captions(tmp_path):
    colors = ["red", "blue"]
    examples = [dmgan.Example(Image.new("RGB", (8, 8), c), [c], i) for i, c in enumerate(colors)]
    data = dmgan.Data(examples, examples, dmgan.Source("paints", samples=2))
    config = dmgan.configure(
        "shapes", width=4, batch_size=4, damsm_steps=20, steps=100, lambda_ms=0
    )
    run = dmgan.new_run(config, data, tmp_path)
    dmgan.train(run, data)
    for example in examples:
        fake = torch.stack([*dmgan.generate(run.model, example.captions * 8)])
        assert (fake.float() - dmgan.read_square(example, 32)).abs().mean() < 50  # the other: 170


# ---- The repository ------------------------------------------------------------------------------


def test_importing_is_silent_and_writes_nothing(tmp_path):
    command = [sys.executable, "-c", "import " + ", ".join(s.NAME for s in SCRIPTS), "--nonsense"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True)
    assert done.stdout == b"" and not list(tmp_path.iterdir())


def parts(script):
    """A script's imports, then each numbered part."""
    return re.split(r"^(?=# ---- )", Path(script.__file__).read_text(encoding="utf-8"), flags=re.M)


def test_the_scripts_copies_are_identical():
    assert len({parts(script)[-1] for script in SCRIPTS}) == 1  # the plumbing
    shared = "descend set_rates flag"
    mssgan = (
        f"{shared} discriminator_loss jsd_d_loss jsd_g_loss subspace_loss judge squared_slopes "
    )
    mssgan += "fit fit_classifier GroupedLinear sample run_generators keep_subspaces"
    baselines = (
        "baseline_step critic_loss wasserstein_d_loss wasserstein_g_loss wasserstein_penalty "
    )
    baselines += "autoencoder_loss began_d_loss vae_loss orthogonal_loss update_average"
    for a, b, names in [
        (gaussians, mnist, f"{mssgan} offline_step train"),
        (mnist, celeba, f"{mssgan} {baselines} check_generators"),
        (celeba, dmgan, f"{shared} take_steps shared_gradients ranks"),
    ]:
        for name in names.split():
            assert inspect.getsource(getattr(a, name)) == inspect.getsource(getattr(b, name)), name


PASTED_IMPORTS = """
import math, torch, torch.nn.functional as F, kmeans
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import Adam, Optimizer
"""
PASTED_STEP = """
offline_step(C, x, {codes} 2, 3)
losses = train_step(G, D, C, Adam(G.parameters()), Adam(D.parameters()), x, torch.randn(4, 2, 5),
                    torch.ones(2) / 2, 0.1)
"""
PASTED_USE = {
    gaussians: "m, x = MSSGAN(2, 5, 4), torch.randn(20, 2)\n"
    "G, D, C = m.generators, m.discriminator, m.guide" + PASTED_STEP.format(codes=""),
    mnist: "G, D, C = Generators(2, 5, 4, 1), paper_discriminator(4, 1), classifier(2, 1)\n"
    "x = torch.randn(20, 1, 28, 28)" + PASTED_STEP.format(codes=""),
    celeba: "G, D, C = Generators(2, 5, 4), Encoder(4, 1), classifier(2)\n"
    "x = torch.randn(20, 3, 64, 64)" + PASTED_STEP.format(codes="compressor()[0](x),"),
    dmgan: """
T, E, G = TextEncoder(9, 4, 3), ImageEncoder(6, 32), Generator(6, 5, 2, 1, 32)
Ds = nn.ModuleList(Discriminator(6, 2, size) for size in (8, 16, 32))
x, tokens, labels = torch.randn(3, 3, 32, 32), torch.randint(1, 9, (3, 4)), torch.arange(3)
pretrain_step(T, E, Adam([*T.parameters(), *E.parameters()]), x, tokens, labels)
losses = train_step(G, Ds, E, Adam(G.parameters()), Adam(Ds.parameters()), x,
                    T.requires_grad_(False)(tokens), labels, *torch.randn(2, 3, 5), 1, 1, 1)
""",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_method_comes_first_and_runs_when_pasted_alone(script):
    assert inspect.getsourcelines(script.train_step)[1] <= 90
    _, method, networks, *_ = parts(script)
    exec(PASTED_IMPORTS + method + networks + PASTED_USE[script], pasted := {})
    assert pasted["losses"].isfinite().all()


def test_the_scores_need_only_torch():
    code = "import sys, torch; sys.modules.update(numpy=None, PIL=None, torchvision=None)\n"
    code += (
        "import kmeans, metrics; print(metrics.frechet_distance(torch.eye(2), torch.eye(2) + 1))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert float(done.stdout) == approx(2)


def run_example(name, folder, monkeypatch):
    path = ROOT / f"docs/examples/{name}.py"
    assert len(path.read_text().splitlines()) <= 80
    monkeypatch.chdir(folder)
    variables = runpy.run_path(path, run_name="__main__")
    assert (folder / f"{name}.png").exists()
    return variables


def test_the_plain_example_gives_each_generator_a_mode(tmp_path, monkeypatch):
    example = run_example("mssgan_plain", tmp_path, monkeypatch)
    distances, nearest = torch.cdist(example["samples"].mean(dim=1), example["modes"]).min(dim=1)
    assert sorted(nearest.tolist()) == [0, 1, 2, 3] and distances.max() < 0.4


def test_the_mode_seeking_example_finds_the_modes(tmp_path, monkeypatch):
    found = run_example("mode_seeking", tmp_path, monkeypatch)["found"]
    assert found[0] <= 4 and found[1] >= 7


@pytest.mark.usefixtures("unrendered", "briefly_fitted")
def test_the_python_page_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.setattr(mnist, "count_steps", lambda *_: 2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mnist, "download_mnist", lambda: Project(mnist, tmp_path).data)
    Project(mnist, tmp_path).train("runs/digits", "--steps", 2)
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), shown := {})
    assert Image.open("digit_0.png").size == (28, 28) and shown["owners"].tolist() == [1] * 16
    assert checkpoint(Path("runs/digits"))["step"] == 2 + 10
    assert checkpoint(Path("runs/by_digit"))["model"]["mixture"].tolist() == approx([0.1] * 10)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_docs_name_real_functions_flags_and_files(page):
    text = page.read_text(encoding="utf-8")
    modules = {module.__name__: module for module in [*SCRIPTS, kmeans, metrics]}
    for module, name in re.findall(rf"`({'|'.join(modules)})\.(?!py|json)(\w+)`", text):
        assert hasattr(modules[module], name), name
    for script, flags in re.findall(r"python (mssgan\w+|dmgan_ms)\.py([^`#\n]*)", text):
        modules[script].parse_flags(shlex.split(flags))
    for name, part in re.findall(r"python -m benchmarks\.(\w+) ?(\w*)", text):
        source = (ROOT / f"benchmarks/{name}.py").read_text(encoding="utf-8")
        assert not part or f'"{part}":' in source
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
