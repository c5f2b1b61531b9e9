"""One scan's way from its files to its result's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy
from xxhash import xxh3_128

from fuseline.files import replace_durably
from fuseline.runtime.arrays import Array
from fuseline.scans import images, names
from fuseline.scans.images import Geometry, Scan, Turn
from fuseline.scans.nnunet.pipeline import Pipeline
from fuseline.scans.voxels import count_values

SIGNATURE = "Fuseline"
"""A result's header notes this, a digest of its scan and model, and the endings of the files written beside it."""


@dataclass(frozen=True)
class Task:
    pipeline: Pipeline
    case: names.Case
    output: Path
    probabilities: bool
    preview: bool

    @property
    def extras(self) -> list[str]:
        return [".npz"] * self.probabilities + [".png"] * self.preview

    def check(self) -> None:
        """All that can be told from names."""
        if not (reader := self.pipeline.plans.reader).startswith(("SimpleITK", "Nibabel")):
            raise ValueError(
                f"the model reads its pictures with {reader}; pass their arrays to Segmenter.segment, or use "
                "`fuseline run nnUNetv2_predict ...`"
            )
        if len(self.case.paths) != 1:
            self.pipeline.require_channels(len(self.case.paths), self._name)
        for path in self.case.paths:
            names.require_scan(path)
        names.require_result(self.output, [names.beside(self.output, each) for each in self.extras], self.case.paths)

    def read(self) -> tuple[Scan, str]:
        """With the digest."""
        self.check()
        return images.read_scan(self.case.paths), self._digest()

    def would_replace_image(self) -> bool:
        """One that is not a result of ours."""
        notes = images.read_notes(self.output) if self.output.is_file() else None
        return notes is not None and notes.split()[:1] != [SIGNATURE]

    def finished(self, overwrite: bool) -> dict[str, float] | None:
        """The volumes, if an earlier run has left just this result. Only with `overwrite` may others' files go."""
        self.check()
        if overwrite or not self.output.exists():
            return None
        signature, digest, *extras = *(images.read_notes(self.output) or "").split(), "", ""
        if signature != SIGNATURE:
            raise FileExistsError(
                f"{self.output} is there already, and not from Fuseline; move it, or pass --overwrite"
            )
        has_extras = all(ending in extras and names.beside(self.output, ending).exists() for ending in self.extras)
        if digest != self._digest() or not has_extras:
            return None
        try:
            result = images.read_scan([self.output])
        except ValueError:
            return None
        return self._volumes(count_values(result.channels[0]), result.geometry)

    def run(self, scan: Scan, digest: str) -> dict[str, float]:
        if len((geometry := scan.geometry).size) < self.pipeline.plans.axes:
            raise ValueError(f"{self._name} is a picture with two axes, and the model takes volumes; use a 2d model")
        turn = geometry.upright() if self.pipeline.plans.reader.endswith("WithReorient") else Turn()
        channels, spacing = list(map(turn.apply, scan.channels)), turn.spacing(geometry.array_spacing)
        labels, probabilities = self.pipeline.segment(channels, spacing, self.probabilities, self._name)
        labels = turn.undo(labels)
        counts = count_values(labels)
        if probabilities is not None:
            with replace_durably(names.beside(self.output, ".npz")) as file:
                numpy.savez_compressed(file, probabilities=turn.undo(probabilities))
        if self.preview:
            from fuseline.scans.preview import write_preview

            upright, legend = geometry.upright(), _legend(self.pipeline.plans.labels, counts)
            volumes, spacing = map(upright.apply, (scan.channels[0], labels)), upright.spacing(geometry.array_spacing)
            write_preview(next(volumes), next(volumes), spacing, legend, names.beside(self.output, ".png"))
        # Last, as it stands for all three.
        images.write_labels(labels, geometry, " ".join([SIGNATURE, digest, *self.extras]), self.output)
        return self._volumes(counts, geometry)

    @property
    def _name(self) -> str:
        return " + ".join(path.name or str(path) for path in self.case.paths) or "the scan"

    def _digest(self) -> str:
        digest = xxh3_128(self.pipeline.digest)
        for path in self.case.paths:
            for each in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
                with each.open("rb") as file:
                    while piece := file.read(1 << 20):
                        digest.update(piece)
        return digest.hexdigest()

    def _volumes(self, counts: Array, geometry: Geometry) -> dict[str, float]:
        return {
            name: geometry.millilitres * sum(int(counts[value]) for value in set(values) if value < len(counts))
            for name, values in self.pipeline.plans.labels.items()
        }


def _legend(labels: Mapping[str, tuple[int, ...]], counts: Array) -> dict[int, str]:
    """Each value that occurs, with the smallest region that it is part of."""
    largest_first = sorted(labels.items(), key=lambda entry: -len(entry[1]))
    named = {value: name for name, values in largest_first for value in values}
    return {value: named.get(value, "") for value in range(1, len(counts)) if counts[value]}
