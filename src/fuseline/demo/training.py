"""Trains the network, scores it on held-out patients, and times its step beside plain PyTorch's."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.compiler.frontend.in_place import compile
from fuseline.demo.network import PlainNorm, nodule_network
from fuseline.demo.nodules import Nodules
from fuseline.tools.timing import Track, race

BATCH = 32
LEARNING_RATE = 3e-3
TIMED_STEPS = 7


@dataclass(frozen=True)
class DemoResult:
    training_nodules: int
    held_out_nodules: int
    auc: float
    step_seconds: dict[str, float]


def run_demo(training: Nodules, held_out: Nodules, epochs: int, seed: int, track: Track) -> DemoResult:
    torch.manual_seed(seed)
    model = compile(nodule_network())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    # Every batch is full, so the kernels are planned once.
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(training)).split(BATCH) if len(rows) == BATCH]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    for rows in track(batches, "Training"):
        mirrored = [axis for axis in (2, 3, 4) if torch.rand(()) < 0.5]
        _step(model, optimizer, training.volumes(rows).flip(mirrored), training.suspicious[rows])
        schedule.step()

    model.eval()
    with torch.no_grad():
        chunks = track(torch.arange(len(held_out)).split(BATCH), "Scoring held-out patients")
        scores = torch.cat([model(held_out.volumes(rows)) for rows in chunks])
    auc = area_under_curve(scores, held_out.suspicious)

    x, target = training.volumes(batches[0]), training.suspicious[batches[0]]
    steps = {"Fuseline": partial(_step, model.train(), optimizer, x, target)}
    for name, layout in (("PyTorch", torch.contiguous_format), ("PyTorch, channels-last", torch.channels_last_3d)):
        plain = nodule_network(PlainNorm).to(memory_format=layout)  # type: ignore[call-overload]
        plain.load_state_dict(model.state_dict())
        steps[name] = partial(
            _step, plain, torch.optim.Adam(plain.parameters(), fused=True), x.to(memory_format=layout), target
        )
    return DemoResult(
        len(training), len(held_out), auc, race(steps, track(range(TIMED_STEPS), "Timing beside PyTorch"))
    )


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, target: Tensor) -> None:
    optimizer.zero_grad()
    functional.binary_cross_entropy_with_logits(model(x), target).backward()
    optimizer.step()


def area_under_curve(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive case scores above a negative one; a tie counts half."""
    differences = scores[labels == 1, None] - scores[labels == 0]
    return float((differences.sign().double().mean() + 1) / 2)
