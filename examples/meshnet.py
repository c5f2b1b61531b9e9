"""Labels the white and grey matter in a T1 scan of a brain with Brainchop's MeshNet, and draws a preview.

The model and its licence lie beside this file, and it is not for clinical use. This needs nibabel and SciPy, and for
the default scan nilearn, but no PyTorch.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import nibabel
import numpy
from nibabel.filebasedimages import ImageFileError
from nibabel.processing import conform

import fuseline
from fuseline.scans.preview import write_preview

MODEL = Path(__file__).with_name("meshnet.onnx")
TISSUES = {1: "white matter", 2: "grey matter"}


def read(path):
    scan = nibabel.squeeze_image(nibabel.load(path))
    if scan.ndim != 3:
        raise ValueError(f"its shape is {scan.shape}; save the T1 volume in a file of its own")
    # Some programs mask a brain with NaN, where others write zero.
    voxels = numpy.nan_to_num(scan.get_fdata(dtype=numpy.float32), nan=0, posinf=0, neginf=0)
    if not numpy.ptp(voxels):
        raise ValueError("it is blank; name a T1 scan")
    return nibabel.Nifti1Image(voxels, scan.affine)


def segment(scan, output):
    # As the network was trained: 256³ voxels of a millimetre, from 0 to 1, with the axes in the file's own order.
    image = conform(scan, order=1, orientation="LIA")
    voxels = image.get_fdata(dtype=numpy.float32)
    logits = fuseline.load(MODEL)(((voxels - voxels.min()) / numpy.ptp(voxels)).T[None, None])
    labels = logits[0].argmax(0).T.astype(numpy.uint8)
    result = nibabel.Nifti1Image(labels, image.affine)
    nibabel.save(result, output)
    preview = output.with_name(output.name.removesuffix(".gz")).with_suffix(".png")
    write_preview(upright(image), upright(result), (1, 1, 1), TISSUES, preview)
    print(f"Wrote {output} and {preview}")
    for label, tissue in TISSUES.items():
        print(f"{tissue}: {numpy.count_nonzero(labels == label) / 1000:.0f} ml")


def upright(image):
    """With axes that grow towards the head, the front and the right."""
    return numpy.asarray(nibabel.as_closest_canonical(image).dataobj).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="by default, the ICBM 152 template that comes with nilearn")
    parser.add_argument("--output", type=Path, default=Path("brain.nii.gz"), help="the labels; the preview goes beside")
    options = parser.parse_args()
    if options.scan and not options.scan.is_file():
        parser.error(f"there is no file {options.scan}")
    if options.scan and options.output.exists() and options.output.samefile(options.scan):
        parser.error(f"the labels would overwrite {options.scan}; choose another --output")
    if not options.output.name.endswith((".nii", ".nii.gz", ".mgz")) or not options.output.parent.is_dir():
        parser.error(f"cannot write {options.output}; name a .nii or .nii.gz file in a folder that exists")
    if options.scan:
        try:
            scan = read(options.scan)
        except (ValueError, OSError, EOFError, ImageFileError) as error:
            parser.error(f"cannot use {options.scan}: {error}")
    elif find_spec("nilearn"):
        from nilearn.datasets import load_mni152_template

        scan = load_mni152_template(resolution=1)
    else:
        parser.error("name a scan, or run `pip install nilearn` for its template of a brain")
    segment(scan, options.output)


if __name__ == "__main__":
    main()
