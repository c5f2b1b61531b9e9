"""Guards ITK's NIfTI reader and writer.

Left to itself, it reads NaNs and the missing end of a truncated file as zeros, takes the voxels of `a.nii.gz` from an
`a.nii` beside it, and refuses a tilted gantry. It also writes a geometry in its own terms, and not in the input's.
"""

from math import prod
from pathlib import Path

import numpy

from fuseline.runtime.arrays import Array
from fuseline.scans.voxels import require_finite

HEADER_BYTES = 348
_FIELDS = {
    "sizeof_hdr": ("i4", 0),
    "dim": ("8i2", 40),
    "datatype": ("i2", 70),
    "bitpix": ("i2", 72),
    "pixdim": ("4f4", 76),
    "vox_offset": ("f4", 108),
    "scl_slope": ("f4", 112),
    "scl_inter": ("f4", 116),
    "xyzt_units": ("u1", 123),
    "form_codes": ("2i2", 252),
    "qform": ("6f4", 256),
    "sform": ("(3,4)f4", 280),
}
_FORMATS, _OFFSETS = zip(*_FIELDS.values(), strict=True)
_HEADER = numpy.dtype({"names": list(_FIELDS), "formats": _FORMATS, "offsets": _OFFSETS})
_GEOMETRY = "pixdim", "xyzt_units", "form_codes", "qform", "sform"
_FLOATS = {16: "f4", 64: "f8"}


def prepare(copy: Path) -> Array:
    """Checks and mends an uncompressed copy of a file, and returns the header as it was."""
    header = _header(copy)
    # Some writers leave it at zero, which stands for the first place that the voxels can have.
    if header["vox_offset"][0] < HEADER_BYTES:
        header["vox_offset"] = HEADER_BYTES + 4
    original, start = numpy.array(header), int(header["vox_offset"][0])
    axes, *sizes = header["dim"][0].tolist()
    voxels = prod(sizes[:axes])
    if (length := copy.stat().st_size) < (needed := start + voxels * int(header["bitpix"][0]) // 8):
        raise ValueError(f"it is truncated, with {length:,} of {needed:,} bytes; copy it again")
    if kind := _FLOATS.get(int(header["datatype"][0])):
        require_finite(numpy.fromfile(copy, header.dtype["dim"].base.byteorder + kind, voxels, offset=start), "it")
    # Such a slope stands for no scaling at all.
    if not numpy.nan_to_num(header["scl_slope"][0]):
        header["scl_slope"], header["scl_inter"] = 1, 0
    # ITK only needs the nearest rotation, as the result gets the original back.
    lengths = numpy.linalg.norm(matrix := header["sform"][0, :, :3], axis=0)
    if lengths.all() and numpy.isfinite(lengths).all():
        left, singular, right = numpy.linalg.svd(matrix / lengths)
        if 0.1 < singular.min() < 1 - 1e-5:
            header["sform"][0, :, :3] = left @ right * lengths
    _write_header(copy, header)
    return original


def restore_geometry(path: Path, original: Array) -> None:
    header = _header(path)
    for name in _GEOMETRY:
        header[name] = original[name]
    _write_header(path, header)


def _header(path: Path) -> Array:
    """Read, and not mapped: a traceback would keep the map, and Windows could then not remove the file."""
    with path.open("rb") as file:
        content = bytearray(file.read(HEADER_BYTES))
    for dtype in (_HEADER, _HEADER.newbyteorder()) if len(content) == HEADER_BYTES else ():
        if (header := numpy.frombuffer(content, dtype, 1))["sizeof_hdr"][0] == HEADER_BYTES:
            return header
    raise ValueError("it has no NIfTI-1 header; if it is NIfTI-2, save it as NIfTI-1 or NRRD")


def _write_header(path: Path, header: Array) -> None:
    with path.open("r+b") as file:
        file.write(header.view(numpy.uint8).data)
