"""Trains the model, with a record after each epoch, and times its step beside plain PyTorch's."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fuseline import record
from fuseline.concepts import ConceptModel
from fuseline.demo import BATCH
from fuseline.demo.network import PlainNorm, nodule_model
from fuseline.demo.nodules import Nodules
from fuseline.tools.timing import Track, race

LEARNING_RATES = (3e-3, 3e-2)
"""At their peak, for the backbone and for the few weights after it, which have further to go."""
WARM_UP = 0.3
TIMED_STEPS = 7


@dataclass
class Progress:
    epochs: int
    finished: int = 0


def make_optimizer(model: ConceptModel) -> torch.optim.Optimizer:
    backbone = list(model.backbone.parameters())
    heads = [weight for weight in model.parameters() if weight not in set(backbone)]
    return torch.optim.Adam([{"params": backbone}, {"params": heads}], fused=True)


def resume(path: Path, model: ConceptModel, optimizer: torch.optim.Optimizer) -> Progress:
    extra = record.load(path, model=model, optimizer=optimizer)
    try:
        return Progress(**extra)
    except TypeError:
        raise record.RecordError(
            f"{path} does not say how far training got; give a record that the demo saved"
        ) from None


def train(
    model: ConceptModel,
    optimizer: torch.optim.Optimizer,
    nodules: Nodules,
    progress: Progress,
    path: Path | None,
    track: Track,
) -> None:
    """Runs the epochs that are left. A record holds the random generator too, so a resumed run goes on unchanged."""
    model.train()
    while progress.finished < progress.epochs:
        # Every batch is full, so the kernels are planned once.
        batches = [rows for rows in torch.randperm(len(nodules)).split(BATCH) if len(rows) == BATCH]
        for step, rows in enumerate(track(batches, f"Epoch {progress.finished + 1} of {progress.epochs}")):
            share = _rate_share((progress.finished + (step + 0.5) / len(batches)) / progress.epochs)
            for group, peak in zip(optimizer.param_groups, LEARNING_RATES, strict=True):
                group["lr"] = share * peak
            batch, mirrored = nodules[rows], [axis for axis in (2, 3, 4) if torch.rand(()) < 0.5]
            _step(model, optimizer, batch.volumes().flip(mirrored), batch.labels)
        progress.finished += 1
        if path:
            record.save(path, model=model, optimizer=optimizer, extra=asdict(progress))


def _rate_share(elapsed: float) -> float:
    """Up and down again, in two half cosines. It has no state, so a resumed run may have more epochs than it had."""
    height = elapsed / WARM_UP if elapsed < WARM_UP else (1 - elapsed) / (1 - WARM_UP)
    return (1 - math.cos(math.pi * height)) / 2


def time_steps(model: ConceptModel, batch: Nodules, track: Track) -> dict[str, float]:
    """The median seconds of a training step, under the names that `bench` uses. It goes on training the model."""
    x = batch.volumes()
    steps = {"fuseline": partial(_step, model.train(), make_optimizer(model), x, batch.labels)}
    for name, layout in (("eager", torch.contiguous_format), ("channels-last", torch.channels_last_3d)):
        plain = nodule_model(PlainNorm).to(memory_format=layout)  # type: ignore[call-overload]
        plain.load_state_dict(model.state_dict())
        steps[name] = partial(_step, plain, make_optimizer(plain), x.to(memory_format=layout), batch.labels)
    return race(steps, track(range(TIMED_STEPS), "Timing beside PyTorch"))


def _step(model: ConceptModel, optimizer: torch.optim.Optimizer, x: Tensor, labels: dict[str, Tensor]) -> None:
    optimizer.zero_grad()
    model.loss(x, labels).backward()
    optimizer.step()
