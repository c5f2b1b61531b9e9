"""What is measured: one of the workloads, or a user's model named as `module:callable` or `file.py:callable`."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.tools.names import SubjectError
from fuseline.tools.running import results_of
from fuseline.tools.workloads import WORKLOADS


@dataclass(frozen=True)
class Instance:
    model: nn.Module
    x: Tensor
    loss: Callable[[Any], Tensor]


@dataclass(frozen=True)
class Subject:
    """Only names, so that it can be sent to another process."""

    name: str
    input_shape: tuple[int, ...] | None = None
    device: str = "cpu"

    def build(self) -> Instance:
        """Gives the same weights and input every time."""
        torch.manual_seed(0)
        workload = WORKLOADS.get(self.name)
        model = build_model(self.name)
        shape = self.input_shape or (workload.input_shape if workload else None)
        if shape is None:
            raise SubjectError(f"{self.name} needs an input shape; give one as in --input 4,1,32,32,32")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise SubjectError("PyTorch finds no CUDA device; leave out --device cuda")
        model, x = model.to(self.device), torch.randn(shape).to(self.device)
        if workload:
            target_shape = (shape[0], *shape[2:])[: len(workload.target_shape)]
            labels = torch.randint(workload.classes, target_shape).to(self.device)
            return Instance(model, x, lambda output: functional.cross_entropy(output, labels))
        return Instance(model, x, _distance_from_one)


def _distance_from_one(output: Any) -> Tensor:
    """A loss that any output has."""
    return torch.stack([(result - 1).square().mean() for result in results_of(output)]).sum()


def build_model(name: str) -> nn.Module:
    if name in WORKLOADS:
        return WORKLOADS[name].build()
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise SubjectError(
            f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}, "
            "or name your own model as its file, module:callable or file.py:callable"
        )
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SubjectError(f"there is no file {source!r}; give its path from {Path.cwd()}")
    # As `python file.py` and `python -m module` would, so that the user's own imports work.
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        names = vars(_import_file(Path(source)) if is_file else importlib.import_module(source))
    except Exception as error:
        raise SubjectError(f"{source} could not be imported: {error}") from error
    if not callable(factory := names.get(attribute)) or isinstance(factory, nn.Module):
        raise SubjectError(f"{source} has no function or class {attribute!r}; name one that builds the model")
    try:
        model = factory()
    except Exception as error:
        raise SubjectError(f"{name}() failed: {error}; name a function that needs no arguments") from error
    if not isinstance(model, nn.Module):
        raise SubjectError(f"{name}() returned {type(model).__name__}; it must return a torch.nn.Module")
    return model


def _import_file(path: Path) -> ModuleType:
    specification = importlib.util.spec_from_file_location("fuseline_subject", path)
    assert specification is not None and specification.loader is not None
    # Tracing looks a function's module up by name.
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
