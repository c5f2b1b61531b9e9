"""The demo's data. `data/NOTICE.md` has its licence and credit."""

import csv
from dataclasses import dataclass
from importlib.resources import files

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

SIDE = 32
CREDIT = (
    "Data: nodule outlines and radiologists' ratings from LIDC-IDRI (Armato et al., The Cancer Imaging Archive), "
    "CC BY 3.0, rasterised, resampled and cropped. Not for clinical use."
)


@dataclass(frozen=True)
class Nodules:
    bits: NDArray[numpy.uint8]
    """A packed mask in each row; unpacked, the whole set would take half a gigabyte."""
    suspicious: Tensor
    patients: Tensor

    def __len__(self) -> int:
        return len(self.bits)

    def volumes(self, rows: Tensor) -> Tensor:
        masks = numpy.unpackbits(self.bits[rows.numpy()], axis=1)
        return torch.from_numpy(masks).float().view(-1, 1, SIDE, SIDE, SIDE)


def load_nodules() -> tuple[Nodules, Nodules]:
    """The training set and the held-out set, split by patient because a nodule appears once for each reader."""
    folder = files("fuseline.demo") / "data"
    with (folder / "masks32.npz").open("rb") as file:
        bits = numpy.load(file)["bits"]
    ratings = list(csv.DictReader((folder / "ratings.csv").read_text(encoding="utf-8").splitlines()))
    malignancy = torch.tensor([int(row["malignancy"]) for row in ratings])
    patients = torch.tensor([int(row["patient_id"].removeprefix("LIDC-IDRI-")) for row in ratings])

    def decided(chosen: Tensor) -> Nodules:
        rows = chosen & (malignancy != 3)
        return Nodules(bits[rows.numpy()], (malignancy[rows] > 3).float(), patients[rows])

    return decided(patients % 5 != 0), decided(patients % 5 == 0)
