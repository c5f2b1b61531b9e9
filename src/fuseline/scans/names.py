"""Which files are scans, which belong together, and where their results go."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ENDINGS = ".nii.gz", ".nii", ".nrrd", ".mha"
_FORMATS = ", ".join(ENDINGS)
_OTHER_FORMATS = ".mhd", ".nhdr", ".hdr", ".mgz", ".mnc"
_CHANNEL = re.compile(r"(.+)_([0-9]{4})")


class Case(NamedTuple):
    """One scan: a file or a DICOM folder for each channel, or one for all."""

    name: str
    paths: tuple[Path, ...]

    def result_in(self, folder: Path) -> Path:
        return folder / (self.name + (ending_of(self.paths[0]) or ENDINGS[0]))


def ending_of(path: Path) -> str:
    return next((ending for ending in ENDINGS if path.name.lower().endswith(ending)), "")


def beside(result: Path, ending: str) -> Path:
    return result.with_name(_stem(result) + ending)


def is_dicom(folder: Path) -> bool:
    def is_slice(path: Path) -> bool:
        with path.open("rb") as file:
            return path.name != "DICOMDIR" and (file.read(132)[128:] == b"DICM" or path.suffix.lower() == ".dcm")

    return folder.is_dir() and any(is_slice(path) for path in _visible(folder) if path.is_file())


def cases_in(folder: Path) -> list[Case]:
    """Numbers are channels only where they start at `_0000`, as many data sets number their patients that way."""
    scans = [
        path
        for path in _visible(folder)
        if (os.access(path, os.R_OK) and is_dicom(path)) or (ending_of(path) and not path.is_dir())
    ]
    numbered = defaultdict[str, list[Path]](list)
    for path in scans:
        if match := _CHANNEL.fullmatch(_stem(path)):
            numbered[match[1].casefold()].append(path)
    groups = [sorted(paths, key=_channel) for paths in numbered.values() if min(map(_channel, paths)) == 0]
    grouped = {path for paths in groups for path in paths}
    cases = [Case(_stem(paths[0]).removesuffix("_0000"), tuple(paths)) for paths in groups]
    return sorted(cases + [Case(_stem(path), (path,)) for path in scans if path not in grouped])


def passed_over(folder: Path, cases: Sequence[Case], output: Path) -> list[str]:
    """What may be a scan to its owner, and is none of these."""
    known = {path.resolve() for case in cases for path in case.paths} | {output.resolve()}
    others = (path for path in _visible(folder) if path.resolve() not in known)
    found = [path.name for path in others if path.is_dir() or path.suffix.lower() in _OTHER_FORMATS]
    return ["the folder's own DICOM files"] * is_dicom(folder) + found


def case_of(path: Path, channels: int) -> Case:
    """A first channel brings along the others that the model needs."""
    require_scan(path)
    stem = _stem(Path(os.path.abspath(path)))  # noqa: PTH100
    if channels > 1 and stem.endswith("_0000"):
        return next((case for case in cases_in(path.parent) if path in case.paths), Case(stem, (path,)))
    return Case(stem.removesuffix("_0000") or stem, (path,))


def require_numbering(case: Case) -> None:
    if len(case.paths) > 1 and list(map(_channel, case.paths)) != list(range(len(case.paths))):
        names = ", ".join(path.name for path in case.paths)
        raise ValueError(f"{names} look like the channels of one scan, but one is missing or there twice; rename them")


def require_scan(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"there is no scan {path}")
    if not (is_dicom(path) if path.is_dir() else ending_of(path)):
        raise ValueError(f"{path} is no scan; give a file that ends in {_FORMATS}, or the folder of a DICOM series")


def require_result(result: Path, others: Sequence[Path], inputs: Sequence[Path]) -> None:
    """That it and the files beside it can be written, and harm no input."""
    if not ending_of(result):
        raise ValueError(f"the result {result} has no known format; end its name in one of {_FORMATS}")
    # A way through a folder that is yet to be made may lead back to an input.
    for path in map(Path.resolve, (result, *others)):
        if path.is_dir():
            raise IsADirectoryError(f"the result {path} is a folder; name a file")
        if path.exists() and (victim := next((each for each in inputs if each.exists() and each.samefile(path)), None)):
            raise ValueError(f"the result {path} would overwrite the input {victim}; choose another name or folder")
    folder = next(parent for parent in result.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"the result {result} cannot be written, as {folder} is no writable folder")


def _visible(folder: Path) -> list[Path]:
    """macOS leaves a hidden twin of each file on other systems' disks."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _stem(path: Path) -> str:
    return path.name[: len(path.name) - len(ending_of(path))]


def _channel(path: Path) -> int:
    return int(_stem(path)[-4:])
