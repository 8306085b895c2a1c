"""MSSGAN with a list of ordinary modules and Algorithm 1's own loops, for data of any shape.

Copy it beside kmeans.py and run it, or use `python -m docs.examples.mssgan_plain`.
"""

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

import kmeans


def train_step(
    generators: list[nn.Module], D: nn.Module, C: nn.Module,
    g_optimizers: list[Optimizer], d_optimizer: Optimizer, real: Tensor, z: Tensor, beta: float,
) -> None:  # fmt: skip
    """Algorithm 1 by Eq. 9 and 10. z is (2, K, R, Z): noise for D's update, then for each G's."""
    d_loss = -F.logsigmoid(D(real)).mean()  # -log D(x)
    for i, G in enumerate(generators):
        with torch.no_grad():
            fake = G(z[0, i])
        d_loss = d_loss - F.logsigmoid(-D(fake)).mean() / len(generators)  # -log(1 - D(G_i(z))) / K
    descend(d_optimizer, d_loss)

    for i, G in enumerate(generators):
        fake = G(z[1, i])
        own_subspace = torch.full((len(fake),), i, device=fake.device)
        g_loss = F.logsigmoid(-D(fake)).mean() + beta * F.cross_entropy(C(fake), own_subspace)
        descend(g_optimizers[i], g_loss)


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=[weight for group in optimizer.param_groups for weight in group["params"]])
    optimizer.step()


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)
    )


def train(x: Tensor, generators: list[nn.Module], D: nn.Module, C: nn.Module, noise: int) -> None:
    """The offline step of section 2.2, then the GAN. x is (N, ...)."""
    k = len(generators)
    labels = kmeans.kmeans(x.flatten(1), k).labels
    c_optimizer = Adam(C.parameters(), lr=1e-2)
    for rows in torch.randint(len(x), (200, 128)):
        descend(c_optimizer, F.cross_entropy(C(x[rows]), labels[rows]))  # Eq. 7

    g_optimizers: list[Optimizer] = [Adam(G.parameters(), 1e-3, (0.0, 0.99)) for G in generators]
    d_optimizer = Adam(D.parameters(), 4e-3, (0.0, 0.99))
    for rows in torch.randint(len(x), (800, 64)):
        z = torch.randn(2, k, 64, noise, device=x.device)
        train_step(generators, D, C, g_optimizers, d_optimizer, x[rows], z, beta=0.1)


if __name__ == "__main__":
    torch.manual_seed(0)
    modes = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    data = modes.repeat(1000, 1) + 0.1 * torch.randn(4000, 2)
    generators = [mlp(8, 2) for _ in modes]
    train(data, generators, D=mlp(2, 1), C=mlp(2, len(modes)), noise=8)

    samples = torch.stack([G(torch.randn(300, 8)).detach() for G in generators])  # (K, 300, 2)
    figure = Figure(figsize=(4, 4))
    ax = figure.add_subplot(title="One colour per generator, on the data")
    ax.scatter(data[:, 0], data[:, 1], s=3, color="lightgrey")
    for points in samples:
        ax.scatter(points[:, 0], points[:, 1], s=3)
    figure.savefig("mssgan_plain.png")
    print("Wrote mssgan_plain.png")
