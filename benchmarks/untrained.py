"""A run with random weights and made-up data, to time or test a step without the offline phases."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import dmgan_ms as dmgan
import mssgan_gaussians as gaussians
import mssgan_mnist as mnist


def settings(script: ModuleType, flags: str) -> Any:
    return script.configure(**script.parse_flags(flags.split())[1])


def untrained(script: ModuleType, flags: str = "", device: str = "cpu") -> tuple[Any, Any]:
    """The run and its data. DM-GAN gets its shapes, and the others noise."""
    config = settings(script, flags)
    torch.manual_seed(config.seed)
    model: Any
    if script is dmgan:
        data = script.load_data()
        words = {word for example in data.train for word in " ".join(example.captions).split()}
        model = script.DMGAN(config, sorted(words))
    elif script is gaussians:
        data = script.Data(torch.randn(1000, 2).to(device), None)
        paper = config.networks == "paper"
        model = script.MSSGAN(config.generators, config.noise, config.width, paper)
    else:
        shape = (1, 28, 28) if script is mnist else (3, 64, 64)
        x = torch.randint(256, (100, *shape), dtype=torch.uint8).to(device)
        data = script.Data(x, None, [], None) if script is mnist else script.Data(x, [], None)
        model = script.MSSGAN(config, config.generators)
    optimizers = script.make_optimizers(model.to(device), config)
    return script.Run(config, None, model, optimizers, Path(), config.steps or 10**6), data
