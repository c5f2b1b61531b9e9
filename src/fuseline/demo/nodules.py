"""The demo's data and its concepts. `data/NOTICE.md` has the licence and credit."""

import csv
import math
from dataclasses import dataclass
from importlib.resources import files

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuseline.concepts import Binary, Categorical, Ordinal

SIDE = 32
CREDIT = (
    "Data: nodule outlines and radiologists' ratings from LIDC-IDRI (Armato et al., The Cancer Imaging Archive), "
    "CC BY 3.0, rasterised, resampled and cropped. Not for clinical use."
)

DIAMETERS_MM = (5, 6, 8, 10, 15)
"""Where the states of size part, for a ball of the nodule's volume."""
SIZE = Ordinal("size", ["under 5 mm", "5-6 mm", "6-8 mm", "8-10 mm", "10-15 mm", "over 15 mm"])
DEGREES = ["none", "slight", "some", "clear", "marked"]
RATINGS = [
    Ordinal("subtlety", ["very subtle", "subtle", "fairly subtle", "fairly obvious", "obvious"]),
    Categorical("calcification", ["popcorn", "laminated", "solid", "off-centre", "central", "none"]),
    Ordinal("sphericity", ["linear", "elongated", "ovoid", "nearly round", "round"]),
    Ordinal("margin", ["blurred", "mostly blurred", "medium", "mostly sharp", "sharp"]),
    Ordinal("lobulation", DEGREES),
    Ordinal("spiculation", DEGREES),
    Ordinal("texture", ["ground glass", "mostly ground glass", "mixed", "mostly solid", "solid"]),
]
"""The radiologists gave numbers from 1 up, which these states put into words."""
CONCEPTS = [SIZE, *RATINGS]
SUSPICIOUS = Binary("suspicious")
"""A malignancy rated above 3, against one rated below."""


@dataclass(frozen=True)
class Nodules:
    bits: NDArray[numpy.uint8]
    """A packed mask in each row; unpacked, the whole set would take half a gigabyte."""
    labels: dict[str, Tensor]
    """For each concept and the task, the position of its state in each row."""
    patients: Tensor

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: Tensor) -> "Nodules":
        labels = {name: states[rows] for name, states in self.labels.items()}
        return Nodules(self.bits[rows.numpy()], labels, self.patients[rows])

    def volumes(self) -> Tensor:
        return torch.from_numpy(numpy.unpackbits(self.bits, axis=1)).float().view(-1, 1, SIDE, SIDE, SIDE)


def load_nodules() -> tuple[Nodules, Nodules]:
    """The training set and the held-out set, split by patient because a nodule appears once for each reader."""
    folder = files("fuseline.demo") / "data"
    with (folder / "masks32.npz").open("rb") as file:
        bits = numpy.load(file)["bits"]
    ratings = list(csv.DictReader((folder / "ratings.csv").read_text(encoding="utf-8").splitlines()))

    def column(name: str) -> Tensor:
        return torch.tensor([float(row[name].removeprefix("LIDC-IDRI-")) for row in ratings])

    diameters = (6 / math.pi * column("volume_mm3")) ** (1 / 3)
    malignancy, patients = column("malignancy"), column("patient_id").long()
    labels = {
        SIZE.name: torch.bucketize(diameters, torch.tensor(DIAMETERS_MM), right=True),
        **{rating.name: column(rating.name).long() - 1 for rating in RATINGS},
        SUSPICIOUS.name: (malignancy > 3).long(),
    }
    decided = Nodules(bits, labels, patients)[malignancy != 3]
    return decided[decided.patients % 5 != 0], decided[decided.patients % 5 == 0]
