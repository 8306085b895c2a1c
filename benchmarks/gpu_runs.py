"""Whole commands on a GPU, timed from start to exit: each default, then the papers' settings.

python -m benchmarks.gpu_runs [ring] [digits] [faces] [shapes] [birds]
python -m benchmarks.gpu_runs [paper_digits] [paper_faces] [paper_birds]
"""

import sys

from benchmarks.runner import Job, print_row, timed

RUNS = {
    "ring": ("mssgan_gaussians", ""),
    "digits": ("mssgan_mnist", "--generators 2"),
    "faces": ("mssgan_celeba", ""),
    "shapes": ("dmgan_ms", ""),
    "birds": ("dmgan_ms", "--data data/birds"),
    "paper_digits": ("mssgan_mnist", "--preset paper"),
    "paper_faces": ("mssgan_celeba", "--preset paper"),
    "paper_birds": (
        "dmgan_ms",
        "--data data/birds --preset paper --damsm-steps 600 --steps 2000 --fid-samples 500",
    ),
}

if __name__ == "__main__":
    print("| Run | Steps | Whole command | Phases | Scores (real data's) |")
    for name in sys.argv[1:] or RUNS:
        script, flags = RUNS[name]
        job = Job(script, f"{flags} --device cuda", seed=0)
        seconds, summary = timed(job)["seconds"], job.summary()
        phases = [f"{phase} {s:.0f} s" for phase, s in summary["seconds"].items()]
        model, real = (summary["scores"].get(side, {}) for side in ("model", "real"))
        scores = [
            f"{k} {v:.4g} ({real[k]:.4g})" for k, v in model.items() if isinstance(v, int | float)
        ]
        print_row(name, summary["steps"], f"{seconds:.0f} s", ", ".join(phases), ", ".join(scores))
