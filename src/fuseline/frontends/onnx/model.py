"""An ONNX file as a loaded model."""

import os
import threading
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy

from fuseline import process, progress
from fuseline.cache import remembered
from fuseline.frontends.loaded import LoadedModel
from fuseline.frontends.onnx.files import Contents, Files
from fuseline.frontends.onnx.variant import Recipe, Variant
from fuseline.perf.machine import default_threads
from fuseline.plan.constants import packed_bytes
from fuseline.runtime.arrays import Array
from fuseline.runtime.shelf import Shelf
from fuseline.settings import read_settings
from fuseline.warning import warn

# One that was dropped comes back from the disk in a fraction of a second.
MOST_VARIANTS = 8
SLOW_SHARE = 0.1


class OnnxModel(LoadedModel):
    fallbacks_run_in = "onnx"

    def __init__(self, content: bytes, path: Path | None, threads: int | None) -> None:
        name, self._files = path.name if path else "the model", Files(content)

        def describe() -> Contents:
            from fuseline.frontends.onnx import reading

            return reading.describe(content, str(path or "what was given"))

        self._contents = remembered(("contents", self._files.digests), describe)
        for location, length in self._contents.external.items():
            self._files.add_external(path, location, length)
        super().__init__(name, self._contents.inputs, self._contents.outputs, threads)
        self._variants = Shelf[tuple[Variant, list[float]]](MOST_VARIANTS)
        self._locks: dict[int, threading.Lock] = {}
        self._has_warned = False

    def compute(self, arrays: Sequence[Array]) -> list[Any]:
        variant, total = self._variant(arrays)
        start = time.perf_counter()
        results = variant(arrays)
        total[0] += time.perf_counter() - start
        slow = variant.frontend.seconds
        if slow and not self._has_warned and (share := slow.total() / total[0]) > SLOW_SHARE:
            self._has_warned = True
            warn(
                f"{self.name} spends {min(share, 1):.0%} of its time in operators that Fuseline leaves to onnx's "
                f"reference implementation, above all {', '.join(name for name, _ in slow.most_common(3))}. "
                "fuseline.explain says why."
            )
        return results

    def compute_plainly(self, arrays: Sequence[Array], wide: bool) -> list[Any]:
        from fuseline.frontends.onnx import planning

        return planning.evaluate(self.name, self._files, self._contents, arrays, wide)

    def _variant(self, arrays: Sequence[Array]) -> tuple[Variant, list[float]]:
        """With the seconds that its calls have taken."""
        key = self._threads or default_threads(), *((x.shape, x.dtype.name) for x in arrays)
        # A forked child must not wait for a thread of its parent's.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if known := self._variants.get(key):
                return known
            with progress.waiting(f"compiling {self.name}"):
                return self._prepare(arrays, key)

    def _prepare(self, arrays: Sequence[Array], signature: Hashable) -> tuple[Variant, list[float]]:
        options, settings = self.options(), read_settings()
        what = f"{self.name} on inputs of shape {', '.join(str(x.shape) for x in arrays)}"
        process.require_memory(input_bytes := sum(x.nbytes for x in arrays), what)

        def plan() -> Recipe:
            from fuseline.frontends.onnx import planning

            try:
                return planning.plan(self.name, self._files, self._contents, arrays, options)
            except MemoryError as error:
                raise MemoryError(f"{what}: {error}") from None

        key = self._files.digests, signature, options, settings.off, settings.packed_bytes, numpy.__version__
        recipe = plan() if settings.debug else remembered(key, plan)
        process.require_memory(input_bytes + recipe.peak_bytes, what)
        return self._variants.add(
            signature, packed_bytes(recipe.once), lambda: (Variant(recipe, self._files, options.machine), [0.0])
        )
