"""All that lies between a scan's voxels and its labels: one stage or a cascade, and then postprocessing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path

from xxhash import xxh3_128

from fuseline import progress
from fuseline.runtime.arrays import Array
from fuseline.scans.nnunet.folder import Folds, read_model
from fuseline.scans.nnunet.plans import Plans
from fuseline.scans.nnunet.postprocessing import Step, postprocess, read_postprocessing
from fuseline.scans.nnunet.stage import Job, Stage
from fuseline.scans.voxels import require_finite

LONGEST_CASCADE = 4


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    postprocessing: tuple[Step, ...]

    @property
    def plans(self) -> Plans:
        return self.stages[-1].model.plans

    def __str__(self) -> str:
        model = self.stages[-1].model
        parts = [
            f"{' and '.join(self.plans.channel_names)} to {counted(len(self.plans.labels), 'label')}",
            f"fold{'s' * (len(model.folds) > 1)} {' '.join(model.folds)}",
            f"mirrored in {1 << len(model.mirror_axes)} ways" if model.mirror_axes else "not mirrored",
            f"a cascade of {len(self.stages)} stages" * (len(self.stages) > 1),
            "postprocessed" * bool(self.postprocessing),
        ]
        return ", ".join(filter(None, parts))

    @cached_property
    def digest(self) -> bytes:
        """Of all that shapes a result."""
        digest = xxh3_128(repr(self.postprocessing).encode())
        for stage in self.stages:
            digest.update(repr((stage.model.plans, stage.model.mirror_axes, stage.step)).encode())
            for weight in (weight for fold in stage.model.folds.values() for part in fold for weight in part):
                digest.update(weight.data)
        return digest.digest()

    def require_channels(self, count: int, scan: str) -> None:
        if count != len(names := self.plans.channel_names):
            files = ", ".join(f"NAME_{number:04d} for {name}" for number, name in enumerate(names))
            raise ValueError(f"{scan} has {counted(count, 'channel')}, and the model takes {len(names)}: {files}")

    def segment(
        self, channels: Sequence[Array], spacing: Sequence[float], probabilities: bool, name: str = "the image"
    ) -> tuple[Array, Array | None]:
        self.require_channels(len(channels), name)
        for number, channel in enumerate(channels):
            require_finite(channel, f"channel {number} of {name}")
        jobs = [Job(stage, channels, spacing, probabilities and stage is self.stages[-1]) for stage in self.stages]
        total, ends = sum(job.passes for job in jobs), list[float]()
        with progress.waiting(f"segmenting {name}") as wait:

            def after_pass() -> None:
                ends.append(time.monotonic())
                # The first pass also compiles.
                pace = (ends[-1] - ends[0]) / max(len(ends) - 1, 1)
                left = f", {progress.duration(pace * (total - len(ends)))} left" if pace else ""
                wait.what = f"segmenting {name}, {len(ends) / total:.0%}{left}"

            labels, result = jobs[0].run(None, after_pass)
            for job in jobs[1:]:
                labels, result = job.run(labels, after_pass)
            postprocess(labels, self.postprocessing)
        return labels, result


def read_pipeline(
    folder: Path,
    folds: Folds,
    mirror: bool,
    step: float,
    checkpoint: str,
    postprocess: bool,
    previous_stage: Path | None,
    threads: int | None,
) -> Pipeline:
    if not isinstance(step, Real) or not 0 < step <= 1:
        raise ValueError(f"step is {step!r}; give a share of the patch, above 0 and at most 1")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ValueError(f"threads is {threads!r}; give a whole number from 1 up, or None")
    steps = read_postprocessing(folder) if postprocess else ()
    models = [read_model(folder, folds, checkpoint)]
    if previous_stage and not models[0].plans.previous_stage:
        raise ValueError(f"{folder} is no cascade, so it has no use for the previous stage {previous_stage}")
    while (later := models[0].plans).previous_stage:
        folder, previous_stage = previous_stage or _sibling(folder, later.previous_stage), None
        models.insert(0, read_model(folder, folds, checkpoint))
        earlier = models[0].plans
        fits = (earlier.foreground, len(earlier.channel_names)) == (later.foreground, len(later.channel_names))
        if not fits or len(models) > LONGEST_CASCADE:
            raise ValueError(
                f"{folder} is not the cascade's previous stage; name the folder of its {later.previous_stage}"
            )
    stages = (Stage(model if mirror else model._replace(mirror_axes=()), float(step), threads) for model in models)
    return Pipeline(tuple(stages), steps)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _sibling(folder: Path, configuration: str) -> Path:
    """nnU-Net names its folders TRAINER__PLANS__CONFIGURATION."""
    sibling = (folder := folder.resolve()).parent / f"{folder.name.rpartition('__')[0]}__{configuration}"
    if not sibling.is_dir():
        raise FileNotFoundError(
            f"{folder} is a cascade, and its previous stage, {configuration}, is not at {sibling}; "
            "name that model's folder with previous_stage or --previous-stage"
        )
    return sibling
