"""How often does each model collapse on digits, under optimiser settings that nobody tuned?

python -m benchmarks.collapse
"""

import io
import random
from contextlib import redirect_stdout
from typing import Any

import metrics
import mssgan_mnist as mnist
from benchmarks.runner import FOLDER, print_row

MODELS: dict[str, dict[str, Any]] = {
    "Plain GAN": {"preset": "many", "generators": 1},
    "fast": {},
    "many": {"preset": "many"},
}


def random_settings(seed: int) -> dict[str, Any]:
    """Rates from 3e-4 to 1e-2. Even seeds have no gradient penalty, and odd ones a weight of 1."""
    rng = random.Random(seed)
    return {
        "seed": seed,
        "lr": 10 ** rng.uniform(-3.5, -2),
        "lr_d": 10 ** rng.uniform(-3.5, -2),
        "adam_beta1": rng.choice([0.0, 0.5, 0.9]),
        "adam_beta2": rng.choice([0.9, 0.99, 0.999]),
        "penalty": float(seed % 2),
    }


def has_collapsed(settings: dict[str, Any], data: mnist.Data, scorer: mnist.Encoder) -> bool:
    """After 600 steps, is any digit under 2.5% of 5,000 samples, a quarter of its share?"""
    with redirect_stdout(io.StringIO()):
        run = mnist.new_run(mnist.configure(steps=600, **settings), data, FOLDER / "unsaved")
        take_step = mnist.stepper(run, data)
        for _ in range(run.steps):
            take_step()
        _, digits = mnist.embed(scorer, mnist.sample(run.model, 5000)[0])
    return bool(metrics.class_shares(digits, 10).min() < 0.025)


if __name__ == "__main__":
    data = mnist.load_data()
    scorer, _ = mnist.train_scorer(data)
    for name, model in MODELS.items():
        outcomes = [has_collapsed(model | random_settings(i), data, scorer) for i in range(20)]
        print_row(name, f"{sum(outcomes[::2])} of 10", f"{sum(outcomes[1::2])} of 10")
