"""Time the image code: FID beside pytorch-fid, DM-GAN's generator beside a plain one, and loading.

pip install -e ".[benchmarks]" && python -m benchmarks.image_speed [loading] [fid] [generator]
"""

import io
import os
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import dmgan_ms as dmgan
import metrics
from benchmarks import plain_dmgan
from benchmarks.runner import print_row
from benchmarks.speed import race


def link(files: list[Path], folder: Path, count: int) -> str:
    """A folder of `count` images, made of links to these."""
    folder.mkdir()
    for i in range(count):
        file = files[i % len(files)]
        os.symlink(file.resolve(), folder / f"{i:06}{file.suffix}")
    return str(folder)


def time_fid(count: int = 150) -> None:
    """Both run the TensorFlow network's layers, with torchvision's weights in place of its own."""
    from pytorch_fid import fid_score

    weights = metrics.download(metrics.NETWORKS["torchvision"])
    weights = {name: values for name, values in weights.items() if not name.startswith("Aux")}
    weights |= {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    faces = metrics.find_files(Path("data/celeba"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch("metrics.download", lambda _: weights),
        patch("pytorch_fid.inception.load_state_dict_from_url", lambda *_, **__: weights),
    ):
        folders = [link(faces[i::2], Path(scratch, str(i)), count) for i in range(2)]

        def ours(_: int) -> float:
            with redirect_stdout(printed := io.StringIO()):
                metrics.main([*folders, "--network", "tensorflow", "--device", "cpu"])
            return float(re.findall(r"FID (\S+)", printed.getvalue())[0])

        def peer(_: int) -> float:  # with its command's defaults
            return fid_score.calculate_fid_given_paths(folders, 50, "cpu", 2048, num_workers=2)

        (a, b), ((x,), (y,)) = race([ours, peer], rounds=1)
    print_row(f"{count} images a side", f"{a:.1f} s", f"{b:.1f} s ({b / a:.1f}x)", x, f"{y:.3f}")


def time_generator(batch: int = 4) -> None:
    torch.manual_seed(0)
    plain, ours = plain_dmgan.Generator(256, 100, 64, 2), dmgan.Generator(256, 100, 64, 2, 256)
    dmgan.load_in_order(ours, plain.state_dict())
    mask = torch.arange(18) < torch.randint(5, 19, (batch, 1))
    text = dmgan.Text(torch.randn(batch, 18, 256) * mask[..., None], torch.randn(batch, 256), mask)
    noise = torch.randn(2, batch, 100)

    def both_ways(net: Any, _: int) -> torch.Tensor:
        net.zero_grad()
        images = net(text, *noise)[0]
        torch.stack([image.square().mean() for image in images]).sum().backward()
        return images[-1].detach()

    (a, b), (x, y) = race([partial(both_ways, net) for net in (ours, plain)], rounds=15)
    error = (x[0] - y[0]).abs().max()
    print_row(f"batch {batch}", f"{a:.2f} s", f"{b:.2f} s ({b / a:.2f}x)", f"{error:.0e}")


def time_loading() -> None:
    """Each in a process of its own, for its peak memory. The full-size faces are used in turn."""
    code = (
        "import pathlib, resource, sys, time, mssgan_celeba; start = time.perf_counter();"
        "mssgan_celeba.load_data(pathlib.Path(sys.argv[1]), 'cpu');"
        "peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9;"
        "print(f'{time.perf_counter() - start:.1f} s | {peak:.2f} GB')"
    )
    faces = metrics.find_files(Path("data/celeba_originals"))
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-c", code, link(faces, Path(scratch, "faces"), count)]
            print_row(f"{count:,}", subprocess.check_output(command, text=True).splitlines()[-1])


if __name__ == "__main__":
    # Loading comes first: a child process starts with its parent's peak memory on record.
    parts: dict[str, Any] = {"loading": time_loading, "fid": time_fid, "generator": time_generator}
    for part in sys.argv[1:] or parts:
        parts[part]()
