"""Segments a T1 scan of a brain with Brainchop's MeshNet: `python meshnet.py model.onnx t1.nii.gz labels.nii.gz`.

The model is `public/model.onnx` of https://github.com/niivue/niivue-onnx, and is not for clinical use. This needs
nibabel and SciPy, but no PyTorch.
"""

import sys

import nibabel
import numpy
from nibabel.processing import conform

import fuseline

TISSUES = {1: "white matter", 2: "grey matter"}


def main(model, scan, output):
    # As the network was trained: 256³ voxels of a millimetre, from 0 to 1, with the axes in the file's own order.
    image = conform(nibabel.load(scan), order=1, orientation="LIA")
    voxels = image.get_fdata(dtype=numpy.float32)
    logits = fuseline.load(model)(((voxels - voxels.min()) / numpy.ptp(voxels)).T[None, None])
    labels = logits[0].argmax(0).T.astype(numpy.uint8)
    nibabel.save(nibabel.Nifti1Image(labels, image.affine), output)
    for label, tissue in TISSUES.items():
        print(f"{tissue}: {numpy.count_nonzero(labels == label) / 1000:.0f} ml")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
