"""The machine, and what work costs on it. Nothing here launches a kernel."""

from fuseline.perf.models import PerformanceModel, model_of

__all__ = ["PerformanceModel", "model_of"]
