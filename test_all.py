"""Every test. None needs a network; those that take `device` also run on CUDA where it exists."""

import ast
import errno
import gzip
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy
import torch
from PIL import Image
from pytest import approx
from torch import nn

import kmeans
import metrics
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist

ROOT = Path(__file__).parent
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
DIGITS = dict(np.load(mnist.BUNDLED))
IMAGES, LABELS = DIGITS["images"][::50], DIGITS["labels"][::50]  # 100 digits, ten of each
on_devices = pytest.mark.parametrize("device", DEVICES)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32)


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


# ---- Losses, worked by hand ----------------------------------------------------------------------


def test_jsd_losses():
    real, fake = tensor(0.8, 0.5).logit(), tensor(0.1, 0.6).logit()
    expected = -math.log(0.8 * 0.5) / 2 - 0.25 * math.log(0.9) - 0.75 * math.log(0.4)
    assert mnist.jsd_d_loss(real, fake, tensor(0.25, 0.75)) == approx(expected)
    assert mnist.jsd_g_loss(fake) == approx(math.log(0.9 * 0.4) / 2)
    assert mnist.jsd_g_loss(tensor(1000)) == -1000


def test_subspace_loss():
    logits = torch.tensor([[[0.9, 0.1], [0.7, 0.3]], [[0.5, 0.5], [0.2, 0.8]]]).log() + 5
    assert mnist.subspace_loss(logits) == approx(-math.log(0.9 * 0.3 * 0.5 * 0.8) / 4)


def test_wasserstein_losses():
    assert mnist.wasserstein_d_loss(tensor(3, 5), tensor(4, -8), tensor(0.75, 0.25)) == 1 - 4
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
    real, fake, weights = tensor(-0.3, -0.5), tensor(-0.1, -0.2), tensor(0.5, 0.5)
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
    assert gaussians.mode_scores(noise, modes, np.ones(8))["modes"] == 0


# ---- Networks and steps --------------------------------------------------------------------------


def build(script, flags="", k=3, features=None):
    args = script.Args(**script.new_run(script.parse_flags(flags.split()))["settings"])
    torch.manual_seed(0)
    return script.MSSGAN(args, k, features or (784 if script is mnist else 2)), args


@pytest.mark.parametrize("paper", [False, True])
def test_batched_generators_equal_ordinary_networks(paper):
    batched, z = gaussians.Generators(3, 5, 7, paper).double(), normal(11, 3, 5).double()
    out = batched(z).view(11, 3, 2)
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
        torch.testing.assert_close(alone(z[:, i, None]), batched(z)[i::3], atol=1e-4, rtol=0)


ROWS = ["", "--loss wgan-gp", "--loss began", "--loss beganv3", "--guide orthogonal"]
STEPS = [(mnist, row) for row in ROWS] + [(gaussians, "")]


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize(("script", "flags"), STEPS)
def test_a_step_stays_on_the_device(script, flags, preset, device):
    """On meta tensors, reading a value or a data-dependent shape raises."""
    model, args = build(script, f"{flags} --preset {preset} --width 4 --batch-size 8")
    model.to(device).guide.requires_grad_(False)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizers = script.make_optimizers(model, args)
    for optimizer in optimizers:
        optimizer.param_groups[0]["fused"] = device != "meta"
    x = torch.from_numpy(IMAGES[:, None]) if script is mnist else normal(50, 2)
    for step in range(2):
        losses = script.train_step(model, optimizers, x.to(device), args, step)
    assert losses.shape == (3,) and losses.device.type == device
    if device != "meta":
        after = dict(model.named_parameters())
        moved = {n.split(".")[0] for n in before if not torch.equal(before[n], after[n])}
        assert losses.isfinite().all() and moved - {"average"} == {"generators", "discriminator"}


def test_the_wasserstein_critic_has_no_batch_norm():
    for loss, expected in [("jsd", True), ("wgan-gp", False)]:
        critic = build(mnist, f"--preset paper --loss {loss}")[0].discriminator
        assert any(isinstance(layer, nn.BatchNorm2d) for layer in critic.modules()) == expected


def test_samples_follow_the_mixture_and_name_their_generator():
    model, _ = build(gaussians)
    model.mixture.copy_(tensor(0.7, 0.28, 0.02))
    model.generators.center[:, 0] = tensor(0, 100, 200)
    points, owners = gaussians.sample(model, 20_000, seed=0)
    assert (owners.bincount() / 20_000).tolist() == approx([0.7, 0.28, 0.02], abs=0.01)
    assert torch.equal((points[:, 0] / 100).round().long(), owners)
    assert len(points.unique(dim=0)) > 19_900


def test_dead_and_stray_generators_are_named(capsys):
    model, _ = build(gaussians)
    model.centers[:, 0] = tensor(0, 100, 200)
    model.generators.center[:, 0] = tensor(0, 100, 100)
    model.generators.radius[:, 0] = tensor(10, 0, 10)
    x = model.centers.repeat(50, 1) + 0.1 * normal(150, 2)
    gaussians.report({"method": "", "generators": gaussians.check_generators(model, x, True, 0)})
    healthy, dead, stray = capsys.readouterr().out.strip().splitlines()
    assert "WARNING" not in healthy and "has died" in dead and "has left" in stray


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
        ({"images": IMAGES[:5]}, "20 or more"),
        ({"images": IMAGES[:, :20]}, "28x28"),
        ({"images": IMAGES * np.nan}, "nan"),
        ({"images": IMAGES / 80 - 0.4}, "scale them"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "one label for each"),
        ({"images": np.array([{}])}, "pickle"),
        ({"images": IMAGES * 0}, "too few distinct"),
    ],
)
def test_bad_npz_is_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    assert cause in refusal(mnist, "--data", tmp_path / "a.npz", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bad_idx_is_refused(tmp_path, monkeypatch):
    assert "found no train-images" in refusal(mnist, "--data", tmp_path)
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


def test_without_a_network_the_bundled_digits_are_used_and_named(tmp_path, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise RuntimeError("Error downloading")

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
    assert len(data.x) == 100 and data.about["name"] == "MNIST/raw"


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 1e9), ((1e6, 1e-6), 0), (1, 0)])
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


# ---- Runs: the same guarantees for every script --------------------------------------------------


class Project:
    """A script, a tiny data file with an awkward name, and quick settings."""

    def __init__(self, script, folder):
        self.script = script
        self.data = folder / ("$\\x=$ é.npz" if script is mnist else "$\\x=$ é.npy")
        self.save_data(self.data)
        self.flags = ["--data", str(self.data), "--device", "cpu", "--generators", "3"]
        self.flags += ["--width", "4", "--batch-size", "8", "--guide-steps", "20"]

    def save_data(self, path, shift=0):
        if self.script is mnist:
            np.savez(path, images=IMAGES + np.uint8(shift), labels=[f"$\\{n}_$" for n in LABELS])
        else:
            np.save(path, normal(100, 2).numpy() + shift)

    def train(self, out, *flags):
        self.script.main([*self.flags, "--out", str(out), *map(str, flags)])
        return out


@pytest.fixture(scope="module", params=[gaussians, mnist], ids=lambda script: script.NAME)
def project(request, tmp_path_factory):
    project = Project(request.param, tmp_path_factory.mktemp("data"))
    project.finished = project.train(tmp_path_factory.mktemp("run"), "--steps", 120)
    return project


def checkpoint(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def assert_same_run(a, b):
    torch.testing.assert_close(checkpoint(a)["model"], checkpoint(b)["model"], rtol=0, atol=0)
    assert (a / "log.csv").read_bytes() == (b / "log.csv").read_bytes()


def test_the_run_folder(project):
    out, names = project.finished, {"checkpoint.pt", "metrics.json", "log.csv", "losses.png"}
    if project.script is mnist:
        names |= {"figure2_subspaces.png", "figure3_samples.png", "figure4_classes.png"}
        names |= {"preview.png"}
    else:
        names |= {"figure5_samples.png", "training.gif"}
        assert Image.open(out / "training.gif").n_frames > 5
    assert {file.name for file in out.iterdir()} == names
    assert list(project.data.parent.iterdir()) == [project.data]
    summary = json.loads((out / "metrics.json").read_text())
    assert summary["scores"]["model"].keys() == summary["scores"]["real"].keys()
    assert summary["settings"]["width"] == 4 and summary["device"] == "cpu"
    assert np.loadtxt(out / "log.csv", delimiter=",", skiprows=1)[:, 0].tolist() == [50, 100, 120]
    assert checkpoint(out)["format"] == 1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_resumes_bit_for_bit(project, stop, tmp_path):
    """The script runs from a folder that holds only it and the two shared files."""
    for module in (project.script, kmeans, metrics):
        shutil.copy(module.__file__, tmp_path)
    name, out = project.script.NAME, tmp_path / "my run"
    child = (
        f"import os, {name} as script; step = script.train_step\n"
        f"def signalled(*args):\n"
        f"    if args[-1] == 66: os.kill(os.getpid(), {int(stop)})\n"
        f"    return step(*args)\n"
        f"script.train_step = signalled; script.main()"
    )
    flags = [*project.flags, "--steps", "120", "--checkpoint-every", "21", "--out", out]
    done = subprocess.run([sys.executable, "-c", child, *flags], cwd=tmp_path, capture_output=True)
    assert done.returncode != 0 and b"Traceback" not in done.stderr
    assert checkpoint(out)["step"] == (63 if stop == signal.SIGKILL else 67)
    assert stop == signal.SIGKILL or f"--resume --out '{out}'" in done.stderr.decode()
    project.script.main(["--resume", "--out", str(out), "--device", "cpu"])
    assert_same_run(out, project.finished)


def test_a_full_disk_leaves_the_last_checkpoint_whole(project, tmp_path, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "log.csv").exists() and checkpoint(tmp_path)["step"] == 30:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    flags = [*project.flags, "--steps", 120, "--checkpoint-every", 30, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refusal(project.script, *flags)
    assert not list(tmp_path.glob(".*"))
    assert_same_run(project.train(tmp_path, "--resume"), project.finished)


def test_a_loss_that_is_not_finite_ends_the_run(project, tmp_path, monkeypatch):
    step = project.script.train_step
    monkeypatch.setattr(project.script, "train_step", lambda *a: step(*a) / (a[-1] < 7))
    flags = [*project.flags, "--checkpoint-every", 5, "--out", tmp_path]
    assert "finite by step 10" in refusal(project.script, *flags)
    assert checkpoint(tmp_path)["step"] == 5


def test_sampling_needs_no_data_and_follows_the_seed(project, tmp_path):
    run = checkpoint(project.finished)
    run["data"]["path"] = "gone"
    torch.save(run, tmp_path / "checkpoint.pt")
    draws = []
    for seed in ("1", "1", "2"):
        project.script.main(["--sample", "33", "--seed", seed, "--out", str(tmp_path)])
        draws.append(dict(np.load(tmp_path / "samples.npz")))
    first, again, other = (draw["samples"] for draw in draws)
    form = (np.uint8, (33, 1, 28, 28)) if project.script is mnist else (np.float32, (33, 2))
    assert (first.dtype, first.shape) == form and draws[0]["generator"].shape == (33,)
    assert (first == again).all() and (first != other).any()
    assert (tmp_path / "samples.png").exists()


def test_evaluate_repeats_the_scores_from_moved_data(project, tmp_path):
    shutil.copy(project.finished / "checkpoint.pt", tmp_path)
    moved = shutil.copy(project.data, tmp_path)
    project.script.main(["--evaluate", "--out", str(tmp_path), "--data", moved, "--device", "cpu"])
    a, b = (json.loads((out / "metrics.json").read_text()) for out in (tmp_path, project.finished))
    assert a["scores"] == b["scores"]


def test_a_saved_run_is_protected(project, tmp_path):
    script, out = project.script, project.finished
    before = {file: file.read_bytes() for file in out.iterdir()}
    project.save_data(other := tmp_path / project.data.name, shift=1)
    assert "--resume" in refusal(script, *project.flags, "--out", out)
    assert "not the data" in refusal(script, "--resume", "--out", out, "--data", other)
    for flag, value in [("--lr", 0.5), ("--seed", 1), ("--preset", "paper"), ("--epochs", 1)]:
        assert f"{flag} contradicts" in refusal(script, "--resume", "--out", out, flag, value)
    other_script = mnist if script is gaussians else gaussians
    assert script.NAME in refusal(other_script, "--sample", 1, "--out", out)
    assert before == {file: file.read_bytes() for file in out.iterdir()}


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
        "--generators 0", "--generators two", "--generators 101", "--steps 1.5", "--beta nan",
        "--lr -1", "--batch-size 999999", "--steps 1 --epochs 1", "--device abacus", "--resume",
        "--device meta", "--sample 0", "--sample 999999999", "--evaluate --resume", "--unknown",
    ],
)  # fmt: skip
@pytest.mark.parametrize("script", [gaussians, mnist])
def test_bad_flags_are_refused(script, flags):
    assert "--" in refusal(script, *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--generators 1 --batch-size 200",
        "--generators 30 --batch-size 1 --preset paper",
        "--generators auto --steps 2",
    ],
)
def test_odd_sizes_work(project, flags, tmp_path):
    length = [] if "--steps" in flags else ["--epochs", 1]
    if "paper" in flags:
        length = ["--steps", 2]
    run = checkpoint(project.train(tmp_path, *flags.split(), *length))
    assert run["step"] == run["steps"] == (1 if "--epochs" in length else 2)
    assert (tmp_path / "choice_of_k.png").exists() == ("auto" in flags)


@pytest.mark.parametrize("flags", ROWS[1:])
def test_table_1_rows_resume_on_colour_without_labels(flags, tmp_path, monkeypatch, capsys):
    project = Project(mnist, tmp_path)
    np.savez(project.data, images=np.stack([IMAGES, IMAGES[::-1], IMAGES], axis=1))
    flags = [*flags.split(), "--steps", 4, "--preset", "paper"]
    whole = project.train(tmp_path / "whole", *flags)
    assert "are missing: add labels" in capsys.readouterr().out
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(mnist.Progress, "update", lambda _: signal.raise_signal(signal.SIGINT))
        project.train(tmp_path / "cut", *flags)
    assert_same_run(project.train(tmp_path / "cut", "--resume"), whole)


def test_training_never_sees_the_labels(tmp_path):
    project = Project(mnist, tmp_path)
    labelled = project.train(tmp_path / "labelled", "--steps", 3)
    np.savez(project.data, images=IMAGES)
    assert_same_run(project.train(tmp_path / "bare", "--steps", 3), labelled)


@pytest.mark.parametrize("script", [gaussians, mnist])
def test_every_setting_changes_training(script):
    x = torch.from_numpy(IMAGES[:, None]) if script is mnist else normal(100, 2)

    def weights(flags):
        flags = f"--generators 2 --width 4 --batch-size 8 --guide-steps 2 {flags}"
        args = build(script, flags)[1]
        torch.manual_seed(args.seed)
        model = script.offline_step(x, args, {})
        optimizers = script.make_optimizers(model, args)
        for step in range(3):
            script.set_rates(optimizers, args, left=1 - step / 3)
            script.train_step(model, optimizers, x, args, step)
        return sum(float(weight.detach().double().sum()) for weight in model.parameters())

    for name, (default, _, allowed, _) in script.SETTINGS.items():
        if name not in ("steps", "epochs"):
            other = {int: 3, float: 0.3}.get(type(allowed[0]), allowed[1])
            base = "--loss began --began-gamma 2" * name.startswith("began")
            assert other != default
            assert weights(f"{base} --{name.replace('_', '-')} {other}") != weights(base), name


@pytest.mark.parametrize("script", [gaussians, mnist])
def test_a_flag_beats_its_preset_and_help_shows_defaults(script, capsys):
    args = build(script, "--lr 0.5 --preset paper --steps 7")[1]
    assert (args.lr, args.steps, args.epochs, args.mixture) == (0.5, 7, None, "uniform")
    with pytest.raises(SystemExit):
        script.main(["--help"])
    assert capsys.readouterr().out.count("(default:") == len(script.SETTINGS) + 5


# ---- The repository ------------------------------------------------------------------------------


def test_importing_is_silent_and_writes_nothing(tmp_path):
    command = [sys.executable, "-c", "import mssgan_mnist, mssgan_gaussians", "--nonsense"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True)
    assert done.stdout == b"" and not list(tmp_path.iterdir())


def definitions(script):
    source = Path(script.__file__).read_text(encoding="utf-8")
    nodes = [n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    sections = re.findall(r"^# ---- (\w+)", source, re.MULTILINE)
    return {node.name: ast.get_source_segment(source, node) for node in nodes}, sections


def test_the_scripts_share_sections_and_their_copies_are_identical():
    (a, a_sections), (b, b_sections) = definitions(gaussians), definitions(mnist)
    assert a_sections == b_sections
    assert {name for name in a.keys() & b.keys() if a[name] != b[name]} == {
        "Data", "load_data", "Generators", "MSSGAN", "train_step", "offline_step",
        "make_optimizers", "generate", "subspaces_of", "evaluate", "preview", "save_samples",
        "plot_results",
    }  # fmt: skip
