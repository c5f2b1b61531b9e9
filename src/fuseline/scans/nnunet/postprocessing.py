"""The steps that nnUNetv2_find_best_configuration has chosen: each keeps the largest component of some labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from fuseline.runtime.arrays import Array
from fuseline.scans.nnunet.pickles import integer, read_pickle
from fuseline.scans.nnunet.plans import UnsupportedError, read_json, understanding


class Step(NamedTuple):
    labels: tuple[int, ...]
    background: int


def read_postprocessing(folder: Path) -> tuple[Step, ...]:
    """From the model's folder, or else from that of its cross-validation."""
    found = {path: _read(path) for path in _files([folder]) or _files(sorted(folder.glob("crossval_results_*")))}
    if len(set(found.values())) > 1:
        raise ValueError(f"{' and '.join(map(str, found))} differ; copy the one that you want into {folder}")
    return next(iter(found.values()), ())


def postprocess(labels: Array, steps: Sequence[Step]) -> None:
    for step in steps:
        from fuseline.scans.components import largest_components

        mask = numpy.stack([numpy.isin(plane, step.labels) for plane in labels])
        labels[mask & ~largest_components(mask)] = step.background


def _files(folders: Sequence[Path]) -> list[Path]:
    candidates = ([folder / f"postprocessing.{ending}" for ending in ("pkl", "json")] for folder in folders)
    return [path for paths in candidates for path in list(filter(Path.is_file, paths))[:1]]


def _read(path: Path) -> tuple[Step, ...]:
    content = read_json(path) if path.suffix == ".json" else read_pickle(path)
    with understanding(path):
        if path.suffix == ".json":
            names, settings = content["postprocessing_fns"], content["postprocessing_kwargs"]
        else:
            names, settings = [function.name for function in content[0]], content[1]
        if unknown := [name for name in names if name != "remove_all_but_largest_component_from_segmentation"]:
            raise UnsupportedError(f"names the step {unknown[0]!r}")
        return tuple(
            Step(tuple(_flattened(each["labels_or_regions"])), integer(each.get("background_label", 0)))
            for each in settings
        )


def _flattened(labels: Any) -> Iterator[int]:
    if isinstance(labels, list | tuple):
        for each in labels:
            yield from _flattened(each)
    else:
        yield integer(labels)
