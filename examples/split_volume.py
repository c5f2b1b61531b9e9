"""Trains a U-Net on one volume at a time, of which each rank holds some planes, and resumes from its last record.

python examples/split_volume.py
torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/split_volume.py
"""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn

import fuseline
from fuseline import record
from fuseline.distributed import placement, sbp, to_global
from fuseline.tools.workloads import UNet3d


def own_planes(step):
    """Stands in for a data loader. All ranks take the same case, and each keeps its own planes."""
    x = torch.randn(1, 1, 28, 16, 16, generator=torch.Generator().manual_seed(step))
    labels, rank, ranks = (x[:, 0] > 0.5).long(), distributed.get_rank(), distributed.get_world_size()
    return x.tensor_split(ranks, 2)[rank], labels.tensor_split(ranks, 1)[rank]


def train(path, steps, load=own_planes):
    everywhere = placement.all("cpu")
    torch.manual_seed(0)
    model = fuseline.compile(to_global(UNet3d((8, 16), classes=2), everywhere, sbp.broadcast, spatial=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    done = record.load(path, model, optimizer)["step"] if path.exists() else 0

    for step in range(done + 1, steps + 1):
        x, labels = load(step)
        x, labels = to_global(x, everywhere, sbp.split(2)), to_global(labels, everywhere, sbp.split(1))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        if step % 5 == 0 or step == steps:
            record.save(path, model, optimizer, extra={"step": step})
            value = loss.item()
            if distributed.get_rank() == 0:
                print(f"step {step}: loss {value:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", type=Path, default=Path("split_volume.safetensors"))
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    train(options.record, options.steps)
