"""Trains one model on all ranks, each with its part of the batch, and resumes from its last record.

python examples/data_parallel.py
torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/data_parallel.py
"""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn

import fuseline
from fuseline import record
from fuseline.distributed import placement, sbp, to_global
from fuseline.nn import FusedBatchNorm3d


def build_model():
    return nn.Sequential(
        nn.Conv3d(1, 16, 3, padding=1, bias=False),
        FusedBatchNorm3d(16),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16, 2),
    )


def draw_samples(count):
    """Stands in for a data loader: volumes of noise, of which the second class is louder."""
    labels = torch.randint(2, (count,))
    return torch.randn(count, 1, 12, 12, 12) * (1 + labels.view(-1, 1, 1, 1, 1)), labels


def train(path, steps, samples=draw_samples):
    everywhere = placement.all("cpu")
    torch.manual_seed(distributed.get_rank())
    model = fuseline.compile(to_global(build_model(), everywhere, sbp.broadcast))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, fused=True)
    done = record.load(path, model, optimizer)["step"] if path.exists() else 0

    for step in range(done + 1, steps + 1):
        x, labels = to_global(samples(4), everywhere, sbp.split(0))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        if step % 5 == 0 or step == steps:
            record.save(path, model, optimizer, extra={"step": step})
            # Reading a global tensor may need the other ranks, so all do it, and one prints.
            value = loss.item()
            if distributed.get_rank() == 0:
                print(f"step {step}: loss {value:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", type=Path, default=Path("data_parallel.safetensors"))
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    train(options.record, options.steps)
