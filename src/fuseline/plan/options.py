"""What a plan is made for."""

from dataclasses import replace
from typing import NamedTuple

from fuseline.perf.machine import Machine
from fuseline.perf.profile import with_free_packing
from fuseline.settings import read_settings


class Options(NamedTuple):
    """All that shapes a plan, beside its graph."""

    machine: Machine
    winograd: bool
    force: bool
    has_onednn: bool = True
    """Whether PyTorch's convolutions use it, which they do not on macOS."""


def options_for(machine: Machine, frozen: bool) -> Options:
    settings = read_settings()
    if frozen:
        machine = replace(machine, profile=with_free_packing(machine.profile))
    return Options(machine, winograd=not settings.direct, force=settings.force)
