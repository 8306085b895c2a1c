"""The tables and figures of docs/celeba.md, on the faces in data/celeba.

python -m benchmarks.celeba [default] [few] [attributes] [table2] [ablations]
"""

import shutil
import statistics
import sys
from pathlib import Path

import torch

import metrics
import mssgan_celeba as celeba
from benchmarks.runner import FIGURES, FOLDER, Job, finish, print_row, timed

DEFAULT = Job(celeba.NAME, "", seed=3)
SEPARATE = "--tied 0.9 --width 16 --steps 15000 --batch-size 30 --lr 0.003 --lr-d 0.002"
SEPARATE += " --precision float32"
FEW = {
    name: Job(celeba.NAME, f"--data {FOLDER}/few --fid-samples 0 {flags}", seed=0)
    for name, flags in [("Narrow, not augmented", f"{SEPARATE} --augment-below 0"), ("Default", "")]
}
TABLE_2 = {  # the steps give each row about the same time on a CPU
    "MSSGAN": "--steps 2000",
    "One generator": "--generators 1 --steps 2200",
    "MGO-GAN": "--guide orthogonal --steps 1850",
    "BEGANv3": "--loss beganv3 --generators 1 --steps 1150",
    "WGAN-GP": "--loss wgan-gp --generators 1 --steps 1400",
    "DCGAN": "--preset paper --generators 1 --width 32 --batch-size 15 --precision auto "
    "--autoencoder-steps 150 --guide-steps 1 --steps 2000",
}
ABLATIONS = ["--tied 0", "--loss jsd", "--temperature 1"]


def short(flags: str) -> Job:
    return Job(celeba.NAME, f"{flags} --fid-samples 300", seed=0)


def print_scores(name: str, job: Job, side: str = "model") -> None:
    summary = job.summary()
    scores, rows = summary["scores"][side], summary["scores"]["generators"]
    forms = {"fid": ".1f", "kid": ".3f", "precision": ".2f", "recall": ".2f"}
    cells = [f"{scores[key]:{form}}" for key, form in forms.items()]
    if side == "model":
        cells += [
            f"{min(r['inside'] for r in rows):.1%}",
            f"{summary['seconds']['training']:.0f} s",
        ]
    print_row(name, *cells)


def default() -> None:
    print("{seconds:.0f} s, {memory:.2f} GB".format(**timed(DEFAULT)))
    print_scores("MSSGAN", DEFAULT)
    print_scores("Real", DEFAULT, "real")
    shutil.copy(DEFAULT.out / "figure6_samples.png", FIGURES / "faces.png")


def copy_few() -> torch.Tensor:
    """Copy the first 300 faces to a folder of their own, and return the next 1,000."""
    files = metrics.find_files(Path(celeba.DEFAULT_DATA))
    (FOLDER / "few").mkdir(parents=True, exist_ok=True)
    for file in files[:300]:
        shutil.copy(file, FOLDER / "few")
    return torch.stack([torch.tensor(celeba.read_square(file)) for file in files[300:1300]])


def few() -> None:
    net = metrics.Inception()
    held_out = net.features(copy_few())
    finish(FEW.values())
    figure = celeba.Figure((9, 6), layout="constrained")
    for ax, (name, job) in zip(figure.subplots(2, 1), FEW.items(), strict=True):
        images, _ = celeba.sample(job.load().model, 500)
        scores = metrics.image_scores(held_out, net.features(images))
        nearest = map(statistics.median, job.summary()["scores"]["nearest"].values())
        print_row(name, *(f"{value:.3f}" for value in (*scores.values(), *nearest)))
        celeba.show_rows(ax, images[:30], 1, "")
        ax.set(yticks=[], title=name)
    training = net.features(celeba.load_data(FOLDER / "few").x)
    print_row("Real", *(f"{v:.3f}" for v in metrics.image_scores(held_out, training).values()))
    figure.savefig(FIGURES / "few_faces.jpg", pil_kwargs={"quality": 90})


def attributes() -> None:
    study = shutil.copytree(DEFAULT.out, DEFAULT.out.with_name("attributes"), dirs_exist_ok=True)
    celeba.main(["--evaluate", "--attributes", "--fid-samples", "0", "--out", str(study)])
    shutil.copy(study / "attributes.png", FIGURES / "attributes.png")


def table2() -> None:
    jobs = {name: short(flags) for name, flags in TABLE_2.items()}
    finish(jobs.values())
    figure = celeba.Figure((11, 9), layout="constrained")
    for ax, (name, job) in zip(figure.subplots(3, 2).flat, jobs.items(), strict=True):
        print_scores(name, job)
        model = job.load().model
        owners = torch.arange(model.k).repeat_interleave(50 // model.k)
        images = celeba.generate(model, owners, torch.Generator().manual_seed(0))
        celeba.show_rows(ax, images, model.k, "generator")
        ax.set_title(name)
    print_scores("Real", job, "real")
    figure.savefig(FIGURES / "table2_samples.jpg", pil_kwargs={"quality": 90})


def ablations() -> None:
    brief = f"{SEPARATE} --steps 1200 --slack 0"
    jobs = {f"`{flags}`": short(f"{brief} {flags}") for flags in ["", *ABLATIONS]}
    for flags in ["", *ABLATIONS[:2]]:
        jobs[f"`{flags}`, full length"] = Job(celeba.NAME, f"{SEPARATE} {flags} --slack 0", seed=0)
    finish(jobs.values())
    for name, job in jobs.items():
        print_scores(name, job)


if __name__ == "__main__":
    parts = {
        "default": default,
        "few": few,
        "attributes": attributes,
        "table2": table2,
        "ablations": ablations,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
