"""Trains a model whose first stage lives on the lower half of the ranks, and whose second on the upper half.

torchrun --standalone --nproc-per-node 2 examples/pipeline.py
"""

import torch
from torch import distributed, nn

import fuseline
from fuseline.distributed import placement, sbp, to_global
from fuseline.nn import FusedBatchNorm3d


def block(inputs, outputs):
    return [nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), FusedBatchNorm3d(outputs)]


def train(steps=20):
    everywhere = placement.all("cpu")
    ranks = everywhere.ranks
    lower, upper = placement("cpu", ranks[: (len(ranks) + 1) // 2]), placement("cpu", ranks[len(ranks) // 2 :])
    torch.manual_seed(distributed.get_rank())

    first = nn.Sequential(*block(1, 16))
    second = nn.Sequential(*block(16, 16), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 2))
    fuseline.compile(to_global(first, lower, sbp.broadcast))
    fuseline.compile(to_global(second, upper, sbp.broadcast))
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.02)

    # Every rank runs every line. On a stage that it has no part in, it only follows the shapes.
    for step in range(1, steps + 1):
        labels = torch.randint(2, (8,))
        x = torch.randn(8, 1, 12, 12, 12) * (1 + labels.view(-1, 1, 1, 1, 1))
        x, labels = to_global((x, labels), lower, sbp.split(0))
        optimizer.zero_grad()
        scores = second(to_global(first(x), upper))
        loss = nn.functional.cross_entropy(scores, to_global(labels, upper))
        loss.backward()
        optimizer.step()
        value = to_global(loss.detach(), everywhere, sbp.broadcast).item()
        if step % 5 == 0 and distributed.get_rank() == 0:
            print(f"step {step}: loss {value:.4f}", flush=True)
    return value


if __name__ == "__main__":
    train()
