"""Scans and labels in files, through SimpleITK."""

import gzip
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy
import SimpleITK

from fuseline.files import native_folder, replace_durably
from fuseline.runtime.arrays import Array
from fuseline.scans import dicom, nifti
from fuseline.scans.names import ending_of

_NOTES = "ITK_FileNotes"
# Two channels lie on one grid if no corner of it differs by more than this many voxels.
SAME_PLACE = 0.1


@dataclass(frozen=True)
class Geometry:
    """In ITK's terms: x first, in millimetres, and growing towards the patient's left, back and head."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: Array
    direction: Array
    header: Array | None
    """If it comes from a NIfTI file."""

    @property
    def array_spacing(self) -> tuple[float, ...]:
        """By z, y and x. A picture is one very thick slice, as in nnU-Net."""
        return (*self.spacing, 999 * max(self.spacing))[2::-1]

    @property
    def millilitres(self) -> float:
        """Of a voxel. A picture counts as one millimetre thick."""
        return prod(self.spacing) * abs(float(numpy.linalg.det(self.direction))) / 1000

    def upright(self) -> "Turn":
        """To the nearest array whose z, y and x grow towards the head, the front and the right."""
        towards = numpy.eye(3)
        towards[: len(self.size), : len(self.size)] = self.direction
        towards = (towards * [[-1], [-1], [1]])[::-1, ::-1]
        remaining, axes = abs(towards), [0, 0, 0]
        for _ in range(3):
            world, own = map(int, numpy.unravel_index(remaining.argmax(), (3, 3)))
            axes[world], remaining[world], remaining[:, own] = own, -1, -1
        return Turn(tuple(axes), tuple(world for world, own in enumerate(axes) if towards[world, own] < 0))

    def corners(self) -> Array:
        ends = numpy.array(list(numpy.ndindex(*[2] * len(self.size)))) * self.size
        corners: Array = self.origin + (ends * self.spacing) @ self.direction.T
        return corners


@dataclass(frozen=True)
class Turn:
    """A permutation of a volume's last three axes, and then a flip of some. Both make views."""

    axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[int, ...] = ()

    def apply(self, volume: Array) -> Array:
        return self._flip(numpy.moveaxis(volume, [axis - 3 for axis in self.axes], (-3, -2, -1)))

    def undo(self, volume: Array) -> Array:
        return numpy.moveaxis(self._flip(volume), (-3, -2, -1), [axis - 3 for axis in self.axes])

    def spacing(self, spacing: Sequence[float]) -> list[float]:
        return [spacing[axis] for axis in self.axes]

    def _flip(self, volume: Array) -> Array:
        return numpy.flip(volume, tuple(axis - 3 for axis in self.flipped))


@dataclass(frozen=True)
class Scan:
    channels: list[Array]
    """By z, y and x, in the file's own type."""
    geometry: Geometry


def read_scan(paths: Sequence[Path]) -> Scan:
    first, *others = map(_read, paths)
    for path, other in zip(paths[1:], others, strict=True):
        if difference := _difference(first.geometry, other.geometry):
            raise ValueError(
                f"the channels {paths[0]} and {path} differ in their geometry, with {difference}; resample one onto "
                "the other's grid"
            )
    return Scan([channel for each in (first, *others) for channel in each.channels], first.geometry)


def read_notes(path: Path) -> str | None:
    """What `write_labels` has noted in the file, which may be nothing. None if it is no image."""
    try:
        with _copy_of(path) as copy:
            (reader := SimpleITK.ImageFileReader()).SetFileName(str(copy))
            reader.ReadImageInformation()
            return str(reader.GetMetaData(_NOTES)) if reader.HasMetaDataKey(_NOTES) else ""
    except (ValueError, RuntimeError):
        return None


def write_labels(labels: Array, geometry: Geometry, notes: str, path: Path) -> None:
    image = SimpleITK.GetImageFromArray(labels.reshape(geometry.size[::-1]))
    image.SetSpacing(geometry.spacing)
    image.SetOrigin(geometry.origin.tolist())
    image.SetDirection(geometry.direction.ravel().tolist())
    image.SetMetaData(_NOTES, notes)
    # ITK only writes to a name that ends in its format, which no half-written file among the results may have.
    with native_folder() as folder:
        copy = Path(folder, "labels" + ending_of(path).removesuffix(".gz"))
        SimpleITK.WriteImage(image, str(copy), useCompression=True)
        if copy.suffix == ".nii" and geometry.header is not None:
            nifti.restore_geometry(copy, geometry.header)
        content = copy.read_bytes()
    with replace_durably(path) as file:
        # With no time in it, the same labels give the same bytes.
        file.write(gzip.compress(content, 3, mtime=0) if ending_of(path).endswith(".gz") else content)


@contextmanager
def _copy_of(path: Path) -> Iterator[Path]:
    """Uncompressed, and under a name that ITK takes: it knows neither every letter case nor every alphabet."""
    with native_folder() as folder:
        copy, ending = Path(folder, "scan" + ending_of(path).removesuffix(".gz")), ending_of(path)
        try:
            with gzip.open(path) if ending.endswith(".gz") else path.open("rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"it is truncated, damaged or no gzip file ({error}); copy it again") from None
        yield copy


def _read(path: Path) -> Scan:
    header = None
    try:
        if path.is_dir():
            image = dicom.read_series(path)
        else:
            with _copy_of(path) as copy:
                header = nifti.prepare(copy) if copy.suffix == ".nii" else None
                image = SimpleITK.ReadImage(str(copy))
        voxels = SimpleITK.GetArrayFromImage(image)
        if voxels.dtype.kind == "c" or image.GetDimension() > 4:
            raise ValueError(f"it has {image.GetDimension()} axes of {voxels.dtype}; save a volume of real numbers")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except RuntimeError as error:
        reason = str(error).rpartition("ERROR: ")[2].strip().splitlines()[-1]
        raise ValueError(f"{path} is damaged, or not what its name says; ITK reports: {reason}") from None
    axes = min(image.GetDimension(), 3)
    direction = numpy.reshape(image.GetDirection(), (image.GetDimension(), -1))[:axes, :axes]
    size, origin = image.GetSize()[:axes], numpy.array(image.GetOrigin()[:axes])
    # A fourth axis, or the parts of a voxel, are channels.
    parts = numpy.moveaxis(voxels.reshape(-1, *(*size, 1)[2::-1], image.GetNumberOfComponentsPerPixel()), -1, 1)
    channels = [channel for volume in parts for channel in volume]
    return Scan(channels, Geometry(size, image.GetSpacing()[:axes], origin, direction, header))


def _difference(first: Geometry, second: Geometry) -> str:
    if first.size != second.size:
        return f"the shapes {first.size} and {second.size}"
    if abs(first.corners() - second.corners()).max() <= SAME_PLACE * min(first.spacing):
        return ""
    pairs = {
        name: numpy.array([getattr(first, name), getattr(second, name)]) for name in ("spacing", "direction", "origin")
    }
    name = next((name for name, pair in pairs.items() if not numpy.allclose(pair[0], pair[1], 0, 1e-4)), "origin")
    return f"the {name}s " + " and ".join(str(each.round(4).tolist()) for each in pairs[name])
