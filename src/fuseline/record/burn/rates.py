"""PyTorch's schedulers in Burn's terms: from the steps that one has taken to its `Progress`, and back to its rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuseline.frontends.pytorch.torch_internals import LAST_RATES
from fuseline.record.burn.releases import BURNPACK_RECORDS
from fuseline.record.burn.schedulers import CONSTANT, Progress
from fuseline.record.errors import RecordError, listed, warn
from fuseline.record.names import kind_of

_BEFORE_THE_FIRST = 2**64 - 1


@dataclass(frozen=True)
class _Counterpart:
    """Both frameworks count the rates that have been used: PyTorch's `last_epoch`, here `steps`."""

    kind: str
    rate: Callable[[Any, int, int], float]
    """Of the scheduler, the group and the steps."""
    fields: Callable[[Any, int], dict[str, Any]]
    steps: Callable[[Any, dict[str, Any]], int]


def _linear_rate(scheduler: Any, group: int, steps: int) -> float:
    share = min(steps, scheduler.total_iters) / scheduler.total_iters
    return float(scheduler.base_lrs[group] * (scheduler.start_factor * (1 - share) + scheduler.end_factor * share))


def _cosine_rate(scheduler: Any, group: int, steps: int) -> float:
    share = (1 + math.cos(math.pi * steps / scheduler.T_max)) / 2
    return float(scheduler.eta_min + (scheduler.base_lrs[group] - scheduler.eta_min) * share)


def _exponential_rate(scheduler: Any, group: int, steps: int) -> float:
    return float(scheduler.base_lrs[group] * scheduler.gamma**steps)


def _exponential_steps(scheduler: Any, fields: dict[str, Any]) -> int:
    ratio = fields["previous_lr"] / float(scheduler.base_lrs[0])
    steps = 1 if scheduler.gamma == 1 else round(math.log(ratio, scheduler.gamma)) + 1
    if not math.isclose(_exponential_rate(scheduler, 0, steps - 1), fields["previous_lr"], rel_tol=1e-6):
        raise ValueError("no step has that rate")
    return steps


_COUNTERPARTS = {
    "LinearLR": _Counterpart(
        "LinearScheduler",
        _linear_rate,
        lambda s, steps: {
            "previous_lr": _linear_rate(s, 0, steps - 1),
            "increment": _linear_rate(s, 0, 1) - _linear_rate(s, 0, 0),
            "remaining_iters": max(0, s.total_iters + 1 - steps),
        },
        lambda s, fields: s.total_iters + 1 - fields["remaining_iters"],
    ),
    "ExponentialLR": _Counterpart(
        "ExponentialScheduler",
        _exponential_rate,
        lambda s, steps: {"previous_lr": _exponential_rate(s, 0, steps - 1), "gamma": s.gamma},
        _exponential_steps,
    ),
    "CosineAnnealingLR": _Counterpart(
        "CosineScheduler",
        _cosine_rate,
        lambda s, steps: {
            "previous_lr": _cosine_rate(s, 0, steps - 1),
            "min_lr": s.eta_min,
            "max_lr": float(s.base_lrs[0]),
            "num_iters": s.T_max,
            "current_iter": steps - 1 if steps else _BEFORE_THE_FIRST,
        },
        lambda s, fields: 0 if fields["current_iter"] == _BEFORE_THE_FIRST else fields["current_iter"] + 1,
    ),
    "StepLR": _Counterpart(
        "StepScheduler",
        lambda s, group, steps: _exponential_rate(s, group, steps // s.step_size),
        lambda s, steps: {"iter_idx": steps - 1},
        lambda s, fields: fields["iter_idx"] + 1,
    ),
    "LambdaLR": _Counterpart(
        "NoamScheduler",
        lambda s, group, steps: float(s.base_lrs[group] * s.lr_lambdas[group](steps)),
        lambda s, steps: {"step": steps},
        lambda s, fields: fields["step"],
    ),
}


def _counterpart(scheduler: Any) -> _Counterpart:
    if (kind := kind_of(scheduler)) not in _COUNTERPARTS:
        raise RecordError(f"Burn has no counterpart to {kind}; only {listed(_COUNTERPARTS)} carry over")
    return _COUNTERPARTS[kind]


def burn_kind(scheduler: Any) -> str:
    return _counterpart(scheduler).kind


def progress_of(scheduler: Any, release: int) -> Progress:
    """No scheduler is a constant one."""
    if scheduler is None:
        return Progress(CONSTANT, {"nothing": None})
    counterpart = _counterpart(scheduler)
    fields = counterpart.fields(scheduler, scheduler.last_epoch)
    if "current_iter" in fields and scheduler.last_epoch > scheduler.T_max:
        warn("past its end, Burn's cosine schedule starts again from the top, where PyTorch's climbs back")
        if release not in BURNPACK_RECORDS:
            fields["current_iter"] %= scheduler.T_max + 1
    return Progress(counterpart.kind, fields)


def planned_advance(progress: Progress, scheduler: Any) -> Callable[[], None]:
    """Checks the record against the scheduler, and returns what then moves it and its optimizer's rates."""
    counterpart = _counterpart(scheduler)
    if progress.kind != counterpart.kind:
        raise RecordError(f"it holds a {progress.kind}, and a {kind_of(scheduler)} takes a {counterpart.kind}")
    try:
        if (steps := counterpart.steps(scheduler, progress.fields)) < 0:
            raise ValueError("it is before the first step")
        rates = [counterpart.rate(scheduler, group, steps) for group in range(len(scheduler.optimizer.param_groups))]
    except (ArithmeticError, ValueError) as error:
        raise RecordError(
            f"{progress.fields} is not on this scheduler's course ({error}); give it the settings that Burn's had"
        ) from error

    def advance() -> None:
        scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": steps, LAST_RATES: rates})
        # Loading the optimizer replaces its groups, so they are looked up only now.
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    return advance
