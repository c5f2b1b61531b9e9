"""A picture of three planes, with the labels over the scan."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy
from PIL import Image, ImageDraw, ImageFont

from fuseline.files import replace_durably
from fuseline.ir.layout import ceil_divide
from fuseline.runtime.arrays import Array
from fuseline.terminal import printable

PANEL, MARGIN, LINE = 400, 12, 20
COLUMNS, LONGEST_NAME = 4, 36
OPACITY = 0.35
# By the axis that is cut: the plane's name, and what lies to its left and right.
_PLANES = ("axial", "R", "L"), ("coronal", "R", "L"), ("sagittal", "A", "P")


def write_preview(scan: Array, labels: Array, spacing: Sequence[float], legend: Mapping[int, str], path: Path) -> None:
    """The volumes' axes grow towards the head, the front and the right. The planes are where most is labelled."""
    colours = numpy.array([_colour(label) for label in range(int(labels.max()) + 1)])
    cuts = [_fullest(labels, axis) for axis in range(3)]
    low, high = numpy.percentile(numpy.concatenate([scan[cut].ravel() for cut in cuts]), (1, 99))
    top = PANEL + 2 * MARGIN + LINE
    picture = Image.new("RGB", (3 * PANEL + 4 * MARGIN, top + LINE * ceil_divide(len(legend), COLUMNS) + MARGIN))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    lengths = [size * step for size, step in zip(scan.shape, spacing, strict=True)]
    scale = PANEL / max(length for length, size in zip(lengths, scan.shape, strict=True) if size > 1 or scan.size == 1)
    for axis, (name, left, right) in enumerate(_PLANES):
        height, width = (min(PANEL, max(1, round(scale * lengths[other]))) for other in range(3) if other != axis)
        # As radiologists look at them.
        grey = Image.fromarray(((scan[cuts[axis]][::-1, ::-1] - low) / (high - low or 1)).clip(0, 1).astype("f4"))
        over = Image.fromarray(labels[cuts[axis]][::-1, ::-1].astype(numpy.int32))
        panel = _overlaid(
            numpy.asarray(grey.resize((width, height), Image.Resampling.BILINEAR)),
            numpy.asarray(over.resize((width, height), Image.Resampling.NEAREST)),
            colours,
        )
        x = MARGIN + axis * (PANEL + MARGIN)
        picture.paste(panel, (x + (PANEL - width) // 2, MARGIN + LINE + (PANEL - height) // 2))
        for place, text, anchor in (0, left, "la"), (PANEL // 2, name, "ma"), (PANEL, right, "ra"):
            draw.text((x + place, MARGIN), text, "silver", font, anchor)
    for index, (label, text) in enumerate(legend.items()):
        x, y = MARGIN + index % COLUMNS * picture.width // COLUMNS, top + index // COLUMNS * LINE
        draw.rectangle((x, y + 3, x + 11, y + 14), _colour(label))
        draw.text((x + LINE, y), f"{label}  {printable(text)}"[:LONGEST_NAME], "white", font)
    with replace_durably(path) as file:
        picture.save(file, "PNG")


def _fullest(labels: Array, axis: int) -> tuple[slice | int, ...]:
    """Of those that are nearly the fullest, the one in the middle."""
    counts = numpy.array(list(map(numpy.count_nonzero, numpy.moveaxis(labels, axis, 0))))
    fullest = numpy.flatnonzero(counts >= 0.9 * counts.max())
    return (*[slice(None)] * axis, int(fullest[len(fullest) // 2]))


def _overlaid(grey: Array, labels: Array, colours: Array) -> Image.Image:
    """Outlines are opaque."""
    is_edge = (numpy.diff(labels, axis=0, prepend=0) != 0) | (numpy.diff(labels, axis=1, prepend=0) != 0)
    is_edge |= (numpy.diff(labels, axis=0, append=0) != 0) | (numpy.diff(labels, axis=1, append=0) != 0)
    share = ((labels > 0) * numpy.where(is_edge, 1, OPACITY))[..., None]
    return Image.fromarray((255 * grey[..., None] * (1 - share) + colours[labels] * share).astype(numpy.uint8))


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden angle keep neighbouring labels apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.381966 % 1, 0.85 - label % 3 * 0.2, 1))
