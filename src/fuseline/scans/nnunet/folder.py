"""Finds and checks all that a model folder holds."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy

from fuseline.ir.layout import as_field
from fuseline.ir.terms import Shape
from fuseline.runtime.arrays import Array
from fuseline.scans.nnunet.network import weight_shapes
from fuseline.scans.nnunet.pickles import Checkpoint, read_checkpoint
from fuseline.scans.nnunet.plans import Plans, UnsupportedError, read_plans, understanding
from fuseline.warning import warn

Folds = Iterable[int | str] | int | str | None

# The names of nnunetv2's own trainers are made of these. None changes the network in a way that no weight shows.
_STOCK_TRAINER = re.compile(
    r"nnUNetTrainer(_|\d|epochs?|ep|en|BN|No|no|Mirroring|onlyMirror|DA|Seg|[Oo]rd|Dummy2D|warmup|CosAnneal|Vanilla"
    r"|Ada[mn]|Dice|CE|Top[kK]|Loss|LS|Smooth|DeepSupervision|probabilisticOversampling|Benchmark|DataLoading)*"
)


class Fold(NamedTuple):
    """Weights as fields, in the order in which the network takes them."""

    trunk: list[Array]
    head: list[Array]


class Model(NamedTuple):
    plans: Plans
    mirror_axes: tuple[int, ...]
    folds: dict[str, Fold]


def read_model(folder: Path, folds: Folds, checkpoint: str) -> Model:
    _require_model(folder)
    paths = {fold: folder / f"fold_{fold}" / checkpoint for fold in _choose_folds(folder, folds, checkpoint)}
    checkpoints = {path: read_checkpoint(path) for path in paths.values()}
    first = next(iter(checkpoints.values()))
    plans = read_plans(folder, first.configuration)
    # It is the trainer that builds the network, and one of them swaps the norms without telling the plans.
    has_running = any(name.endswith(".running_mean") for name in first.weights)
    plans = plans._replace(architecture=plans.architecture._replace(has_running_statistics=has_running))
    with understanding(folder / "plans.json"):
        shapes = weight_shapes(plans.architecture, plans.patch)
    weights = {fold: _account_for(path, checkpoints[path], plans, shapes) for fold, path in paths.items()}
    if not set(first.mirror_axes) <= set(range(plans.axes)):
        raise ValueError(f"{folder} mirrors the axes {first.mirror_axes}, and its patch has {plans.axes}")
    if not _STOCK_TRAINER.fullmatch(first.trainer):
        warn(
            f"{folder} was trained with {first.trainer!r}, whose code Fuseline cannot see. Its weights fit the plans, "
            "but another activation would go unnoticed: compare one scan with nnUNetv2_predict."
        )
    return Model(plans, tuple(axis + 3 - plans.axes for axis in first.mirror_axes), weights)


def _require_model(folder: Path) -> None:
    if not folder.is_dir():
        problem = f"{folder} is a file" if folder.exists() else f"there is no folder {folder}"
        other = ". An ONNX file runs through fuseline.load" if folder.suffix.lower() == ".onnx" else ""
        raise FileNotFoundError(f"{problem}; name a trained nnU-Net's folder, which holds plans.json and fold_0{other}")
    if missing := [name for name in ("plans.json", "dataset.json") if not (folder / name).is_file()]:
        if (folder / "plans.pkl").exists():
            raise ValueError(
                f"{folder} is from nnU-Net v1, and Fuseline reads v2; use `fuseline run nnUNet_predict ...`"
            )
        below = sorted(
            str(path.parent) for pattern in ("*", "*/*", "..") for path in folder.glob(f"{pattern}/plans.json")
        )
        advice = f"name one of {', '.join(below[:5])}" if below else "name the folder that also holds fold_0"
        raise FileNotFoundError(f"{folder} has no {missing[0]}; {advice}")


def _choose_folds(folder: Path, folds: Folds, checkpoint: str) -> list[str]:
    names = (path.name.removeprefix("fold_") for path in folder.glob("fold_*") if path.is_dir())
    present = sorted(name for name in names if name.isdecimal() or name == "all")
    complete = [name for name in present if (folder / f"fold_{name}" / checkpoint).is_file()]
    if folds is None:
        # A model of all the data is no member of a cross-validation's ensemble.
        chosen = [name for name in complete if name != "all"] or complete or present or ["0"]
        if complete and (unfinished := sorted({*present} - {*complete, "all"})):
            warn(f"Fold {', '.join(unfinished)} of {folder} has no {checkpoint}, and is left out.")
    else:
        chosen = list(
            dict.fromkeys(map(str, folds if isinstance(folds, Iterable) and not isinstance(folds, str) else [folds]))
        )
    if not chosen:
        raise ValueError("folds is empty; give None for all that there are")
    for name in chosen:
        if name not in complete:
            others = sorted(path.name for path in (folder / f"fold_{name}").glob("*.pth"))
            advice = f"the folds that have one are: {', '.join(complete) or 'none'}"
            raise FileNotFoundError(
                f"fold {name} is missing, as there is no {folder / f'fold_{name}' / checkpoint}; "
                + (f"choose the checkpoint {' or '.join(others)}" if others else advice)
            )
    return chosen


def _account_for(path: Path, checkpoint: Checkpoint, plans: Plans, shapes: tuple[dict[str, Shape], ...]) -> Fold:
    weights, wanted = checkpoint.weights, shapes[0] | shapes[1]
    # The heads of the coarser stages only serve in training.
    stages = range(len(plans.architecture.decoder_depths))
    spare = {f"decoder.seg_layers.{stage}.{part}" for stage in stages for part in ("weight", "bias")}
    origin = f"{path}, from {checkpoint.trainer!r}, holds a network"
    if extra := [name for name in weights if name not in wanted and name not in spare]:
        raise UnsupportedError(
            f"{origin} with {len(extra)} weights that its plans have no place for, such as {extra[0]!r}"
        )
    for name, shape in wanted.items():
        if name not in weights:
            raise UnsupportedError(f"{origin} without its plans' {name!r}")
        if as_field(weights[name].shape) != shape:
            raise UnsupportedError(
                f"{origin} whose {name!r} has the shape {weights[name].shape}, where plans.json and dataset.json "
                f"give {shape[1:2] if weights[name].ndim == 1 else shape}"
            )
        if not numpy.isfinite(weights[name]).all():
            raise ValueError(
                f"{path} has NaN or infinity in {name!r}, so its training diverged; use another checkpoint"
            )
    return Fold(*([weights[name].reshape(shape) for name, shape in part.items()] for part in shapes))
