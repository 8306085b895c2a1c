"""The mode-seeking loss in a tiny conditional GAN: two classes of 2-D points, four modes each.

It needs only torch and matplotlib: `python docs/examples/mode_seeking.py`.
"""

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

MODES = torch.tensor(  # (class, mode, 2)
    [[[1, 0], [0, 1], [-1, 0], [0, -1]], [[0.7, 0.7], [-0.7, 0.7], [-0.7, -0.7], [0.7, -0.7]]]
)


def mode_seeking_loss(x_1: Tensor, x_2: Tensor, z_1: Tensor, z_2: Tensor) -> Tensor:
    """The reciprocal of Eq. 5. Row b of x_1 and of x_2 must come from the same condition."""
    ratio = F.l1_loss(x_1, x_2) / F.l1_loss(z_1, z_2)
    return 1 / (ratio + 1e-5)


class Conditional(nn.Module):
    """An MLP of two numbers and a class."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
        )

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return self.layers(torch.cat([x, F.one_hot(classes, 2)], dim=1))


def train(lambda_ms: float, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    G, D = Conditional(2), Conditional(1)
    g_optimizer = torch.optim.Adam(G.parameters(), 2e-3, (0.5, 0.999))
    d_optimizer = torch.optim.Adam(D.parameters(), 5e-4, (0.5, 0.999))
    for _ in range(1200):
        classes = torch.randint(2, (64,))
        real = MODES[classes, torch.randint(4, (64,))] + 0.05 * torch.randn(64, 2)
        z_1, z_2 = torch.randn(2, 64, 2)
        x_1, x_2 = G(z_1, classes), G(z_2, classes)  # each condition, drawn twice
        fake, twice = torch.cat([x_1, x_2]), torch.cat([classes, classes])

        d_loss = F.softplus(-D(real, classes)).mean() + F.softplus(D(fake.detach(), twice)).mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = F.softplus(-D(fake, twice)).mean()
        g_optimizer.zero_grad()
        (g_loss + lambda_ms * mode_seeking_loss(x_1, x_2, z_1, z_2)).backward()
        g_optimizer.step()
    return G


if __name__ == "__main__":
    figure, found = Figure(figsize=(8, 4)), {}
    for ax, lambda_ms in zip(figure.subplots(1, 2), [0, 1], strict=True):
        G, found[lambda_ms] = train(lambda_ms), 0
        for label, color in enumerate(["#0072B2", "#E69F00"]):
            points = G(torch.randn(1000, 2), torch.full((1000,), label)).detach()
            near = torch.cdist(points, MODES[label]) < 0.2
            found[lambda_ms] += int((near.sum(dim=0) >= 50).sum())  # 5% of the class's samples
            ax.scatter(points[:, 0], points[:, 1], s=3, color=color)
            ax.scatter(*MODES[label].T, s=500, facecolors="none", edgecolors=color)
        title = f"lambda = {lambda_ms}: {found[lambda_ms]} of 8 modes"
        ax.set(title=title, xlim=(-2, 2), ylim=(-2, 2))
        print(title)
    figure.savefig("mode_seeking.png")
    print("Wrote mode_seeking.png")
