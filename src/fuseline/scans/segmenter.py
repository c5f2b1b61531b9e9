"""A trained nnU-Net, from arrays to arrays and from files to files."""

import os
from collections.abc import Iterable, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy

from fuseline.runtime.arrays import Array
from fuseline.scans import names
from fuseline.scans.nnunet.pipeline import Pipeline, read_pipeline

PathLike = str | os.PathLike[str]


class Segmenter:
    """Gives nnU-Net's labels, without PyTorch. Several threads may use it at once."""

    def __init__(self, pipeline: Pipeline) -> None:
        """Use `from_nnunet`."""
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"to read the model {pipeline!r}, call Segmenter.from_nnunet")
        self._pipeline = pipeline

    @classmethod
    def from_nnunet(
        cls,
        folder: PathLike,
        folds: Iterable[int | str] | int | str | None = None,
        mirror: bool = True,
        step: float = 0.5,
        checkpoint: str = "checkpoint_final.pth",
        *,
        postprocess: bool = True,
        previous_stage: PathLike | None = None,
        threads: int | None = None,
    ) -> Self:
        """Reads the folder that holds `plans.json`, `dataset.json` and `fold_0`. It runs no code from it.

        `folds` are averaged, by default all that there are. `mirror` averages over the flips that the model allows.
        `step` is the distance between windows, as a share of the patch. `postprocess` applies the steps that nnU-Net
        chose for the model, if it did. `previous_stage` is a cascade's first model, if that does not lie beside it.
        """
        earlier = None if previous_stage is None else Path(previous_stage)
        return cls(read_pipeline(Path(folder), folds, mirror, step, checkpoint, postprocess, earlier, threads))

    def __repr__(self) -> str:
        return f"<Segmenter: {self._pipeline}>"

    @property
    def labels(self) -> dict[str, tuple[int, ...]]:
        """By name, the values that make up each label or region."""
        return dict(self._pipeline.plans.labels)

    @overload
    def segment(self, image: Any, spacing: Sequence[float], *, probabilities: Literal[False] = False) -> Array: ...

    @overload
    def segment(self, image: Any, spacing: Sequence[float], *, probabilities: Literal[True]) -> tuple[Array, Array]: ...

    def segment(self, image: Any, spacing: Sequence[float], *, probabilities: bool = False) -> Any:
        """From `image[channel, z, y, x]` to `labels[z, y, x]`, and with `probabilities` to a pair with those.

        Axes and spacing are as the model's reader in nnU-Net gives them: nothing is reoriented here.
        """
        array = numpy.asarray(image)
        if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "biuf":
            raise ValueError(
                f"the image is {array.dtype} of shape {array.shape}; give real numbers by [channel, z, y, x]"
            )
        steps = numpy.ravel(spacing).tolist()
        if len(steps) != 3 or not all(isinstance(step, int | float) and isfinite(step) and step > 0 for step in steps):
            raise ValueError(
                f"the spacing is {spacing!r}; give three positive numbers, in millimetres along z, y and x"
            )
        result = self._pipeline.segment(list(array.reshape(-1, *array.shape[-3:])), steps, probabilities)
        return result if probabilities else result[0]

    def segment_file(
        self,
        scan: PathLike | Sequence[PathLike],
        output: PathLike,
        *,
        probabilities: bool = False,
        preview: bool = False,
    ) -> dict[str, float]:
        """Writes the labels with the scan's geometry, and returns each one's volume in millilitres.

        `scan` is a path for each channel, or a single one: NIfTI, NRRD, MHA, or the folder of a DICOM series.
        `probabilities` and `preview` write a `.npz` and a `.png` beside the output.
        """
        from fuseline.scans.tasks import Task

        if isinstance(scan, str | os.PathLike):
            names.require_numbering(case := names.case_of(Path(scan), len(self._pipeline.plans.channel_names)))
        else:
            case = names.Case(Path(output).name, tuple(map(Path, scan)))
        task = Task(self._pipeline, case, Path(output), probabilities, preview)
        return task.run(*task.read())
