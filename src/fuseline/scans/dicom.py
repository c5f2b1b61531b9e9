"""A folder that holds one DICOM series."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy
import SimpleITK

_POSITION = "0020|0032"
# The tag 0002|0002, which has one encoding in all files, and tells a slice from a report or a set of contours.
_KIND = re.compile(rb"DICM.*?\x02\x00\x02\x00UI..([0-9.]+)", re.DOTALL)
_UNDECODED = re.compile(r"[\ud800-\udfff]")
# In voxels. Positions are often rounded, and one missing slice puts its neighbours at least a third of one off.
FARTHEST_SLICE = 0.25


def read_series(folder: Path) -> SimpleITK.Image:
    # SimpleITK would abort the process.
    if any(_UNDECODED.search(str(path)) for path in (folder, *folder.iterdir())):
        raise ValueError("its path or a file's name in it is not UTF-8, which SimpleITK needs; rename it")
    series = SimpleITK.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if not series:
        raise ValueError("none of its DICOM files holds an image that can be read; copy the series again")
    if len(series) > 1:
        raise ValueError(f"it holds {len(series)} DICOM series; give each a folder of its own")
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])
    _require_all_read(folder, files)
    if len(files) == 1:
        return SimpleITK.ReadImage(files[0])
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames(files)
    # Each slice has its own slope, and would else be cast to the first one's type.
    reader.SetOutputPixelType(SimpleITK.sitkFloat32)
    reader.MetaDataDictionaryArrayUpdateOn()
    image: SimpleITK.Image = reader.Execute()
    for index, name in enumerate(files):
        position = numpy.array(list(map(float, reader.GetMetaData(index, _POSITION).split("\\"))))
        distance = position - image.TransformIndexToPhysicalPoint((0, 0, index))
        if (abs(distance @ numpy.reshape(image.GetDirection(), (3, 3))) / image.GetSpacing()).max() > FARTHEST_SLICE:
            raise ValueError(
                f"{Path(name).name} lies {numpy.linalg.norm(distance):.2g} mm off an even stack, so slices are "
                "missing, repeated or tilted; complete the series, or convert it with dcm2niix"
            )
    return image


def _require_all_read(folder: Path, files: Sequence[str]) -> None:
    """GDCM passes over a damaged slice, which leaves no gap if it is the first or the last."""
    read, kind = {Path(name).name for name in files}, _kind_of(Path(files[0]))
    for path in sorted(folder.glob("[!.]*")):
        if kind and path.name not in read and path.is_file() and _kind_of(path) == kind:
            raise ValueError(f"its slice {path.name} is truncated or damaged; copy it again")


def _kind_of(path: Path) -> bytes | None:
    with path.open("rb") as file:
        match = _KIND.match(file.read(512), 128)
    return match[1] if match else None
