"""The machine, and what work costs on it. Nothing here launches a kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fuseline.perf.models import PerformanceModel, model_of

__all__ = ["PerformanceModel", "model_of"]


def __getattr__(name: str) -> Any:
    """A warm start needs the machine's description, and has no time to import the cost model."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.models"), name)
