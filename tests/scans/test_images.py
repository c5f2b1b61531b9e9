"""Scans as users have them."""

import gzip
import locale
import os
import shutil
import sys
from dataclasses import replace

import nibabel
import numpy
import psutil
import pytest
import SimpleITK
from nnunet_cases import PLAIN, affine_of, channels_of, write_model, write_scan
from PIL import Image

from fuseline.scans import Segmenter, images
from fuseline.scans.preview import write_preview

VOXELS, AFFINE = channels_of(PLAIN)[0], affine_of(PLAIN)


def save(path, voxels=VOXELS, affine=AFFINE, endianness=None, **fields):
    """Past nibabel's own scaling."""
    header = nibabel.Nifti1Image(voxels, affine, nibabel.Nifti1Header(endianness=endianness), dtype=voxels.dtype).header
    for name, value in ({"scl_slope": 1, "scl_inter": 0, "vox_offset": 352} | fields).items():
        header[name] = value
    content = header.binaryblock + bytes(4) + voxels.astype(header.get_data_dtype()).tobytes("F")
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


def write_series(source, folder, series="1.2.3"):
    """Each slice has an intercept of its own, and the files' names are out of order."""
    folder.mkdir(exist_ok=True)
    image, writer = SimpleITK.ReadImage(str(source)), SimpleITK.ImageFileWriter()
    # Writing DICOM sets the process's locale to "C", in which later tests would read files as ASCII.
    earlier = locale.setlocale(locale.LC_ALL)
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for index in range(image.GetDepth()):
        tags = {
            "0008|0060": "CT",
            "0020|000e": series,
            "0020|0032": "\\".join(f"{x:.5f}" for x in image.TransformIndexToPhysicalPoint((0, 0, index))),
            "0020|0037": "\\".join(f"{x:.7f}" for x in numpy.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()),
            "0028|1052": str(-1000 - index),
            "0028|1053": "1",
        }
        picture = image[:, :, index]
        for tag, value in tags.items():
            picture.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"IM{series[-1]}{index * 5 % image.GetDepth()}"))
        writer.Execute(picture)
    locale.setlocale(locale.LC_ALL, earlier)
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CT_0000.Nii.GZ", {}),
        ("größe 日本.NII", {"endianness": ">"}),
        ("a.nii", {"voxels": VOXELS.astype("f8"), "endianness": ">"}),
        ("a.nii", {"voxels": (VOXELS * 2 + 100).astype("u4"), "scl_slope": 0.5, "scl_inter": -50}),
        ("a.nii", {"voxels": (VOXELS - 128).astype("i1"), "scl_inter": 128}),
        ("a.nii", {"voxels": VOXELS.astype("i8")[..., None], "scl_slope": numpy.nan, "scl_inter": 7}),
        ("a.nii", {"affine": AFFINE * [[1e-3], [1e-3], [1e-3], [1]], "xyzt_units": 1}),
        ("a.nii", {"sform_code": 0, "qform_code": 0}),
        ("a.nii", {"sform_code": 0, "qform_code": 1, "srow_x": [numpy.nan] * 4}),
        ("a.nii", {"vox_offset": 0}),
        ("a.nii", {"srow_y": AFFINE[1] + [0, 0, 0.4, 0]}),
    ],
)
def test_nifti_files_give_the_same_labels_on_their_own_grid(name, options, segmenter, tmp_path, assert_plain_labels):
    scan = save(tmp_path / name, **options)
    volumes = segmenter.segment_file(scan, output := tmp_path / "new" / "labels.nii.gz")
    assert_plain_labels(output)
    original, result = (
        nibabel.load(shutil.copy(scan, tmp_path / f"copy{name[name.index('.') :].lower()}")),
        nibabel.load(output),
    )
    assert (result.affine == original.affine).all() and result.header["xyzt_units"] == original.header["xyzt_units"]
    assert sum(volumes.values()) == pytest.approx(numpy.count_nonzero(result.dataobj) * 0.8 * 0.85 * 2 / 1000, 1e-5)


def test_an_uncompressed_twin_is_left_alone(segmenter, tmp_path, assert_plain_labels):
    save(tmp_path / "a.nii", VOXELS * 0)
    segmenter.segment_file(save(tmp_path / "a.nii.gz"), tmp_path / "labels.nii")
    assert_plain_labels(tmp_path / "labels.nii")


@pytest.mark.parametrize("kind", ["a.NRRD", "a.MHA", "series"])
def test_other_formats_give_them_too(kind, plain, segmenter, tmp_path, assert_plain_labels):
    original = SimpleITK.ReadImage(str(plain[1]))
    if kind == "series":
        write_series(plain[1], tmp_path / kind)
    else:
        SimpleITK.WriteImage(original, str(tmp_path / kind.lower()))
        (tmp_path / kind.lower()).rename(tmp_path / kind)
    for ending in (".nii.gz", ".nrrd", ".mha"):
        segmenter.segment_file(tmp_path / kind, output := tmp_path / f"labels{ending}")
        result = SimpleITK.ReadImage(str(output))
        assert_plain_labels(SimpleITK.GetArrayFromImage(result).T)
        assert result.IsSameImageGeometryAs(original, 1e-4, 1e-5)
        assert images.read_notes(output).startswith("Fuseline ")


def test_a_series_with_a_gap_or_a_companion_is_refused(plain, segmenter, tmp_path):
    (write_series(plain[1], tmp_path / "series") / "IM35").unlink()
    with pytest.raises(ValueError, match="slices are missing"):
        segmenter.segment_file(tmp_path / "series", tmp_path / "labels.nii")
    with pytest.raises(ValueError, match="2 DICOM series"):
        segmenter.segment_file(write_series(plain[1], tmp_path / "series", "1.2.4"), tmp_path / "labels.nii")


def test_a_series_with_a_damaged_end_is_refused_and_other_dicom_files_are_passed_over(plain, tmp_path):
    first = write_series(plain[1], tmp_path) / "IM30"
    content = first.read_bytes()[:-500]
    (tmp_path / "report").write_bytes(content.replace(b"1.2.840.10008.5.1.4.1.1.2", b"1.2.840.10008.5.1.4.1.1.9"))
    assert images.read_scan([tmp_path]).geometry.size == PLAIN.shape
    first.write_bytes(content)
    with pytest.raises(ValueError, match="its slice IM30 is truncated"):
        images.read_scan([tmp_path])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_series_whose_name_is_not_utf_8_is_refused(plain, tmp_path):
    folder = write_series(plain[1], tmp_path / "series").rename(tmp_path / os.fsdecode(b"M\xfcller"))
    with pytest.raises(ValueError, match="is not UTF-8"):
        images.read_scan([folder])


def test_every_orientation_is_turned_as_nibabel_turns_it(tmp_path):
    for letters in ("RAS", "LPS", "PIL", "SRP", "ALI", "IAR", "LSA"):
        image = nibabel.load(path := save(tmp_path / "a.nii", affine=affine_of(replace(PLAIN, orientation=letters))))
        scan, canonical = images.read_scan([path]), nibabel.as_closest_canonical(image)
        turn = scan.geometry.upright()
        assert numpy.array_equal(upright := turn.apply(scan.channels[0]), numpy.asarray(canonical.dataobj).T)
        assert turn.spacing(scan.geometry.array_spacing) == pytest.approx(canonical.header.get_zooms()[::-1])
        assert numpy.array_equal(turn.undo(upright), VOXELS.T)


def test_a_fourth_axis_holds_channels_and_two_axes_one_slice(tmp_path):
    scan = images.read_scan([save(tmp_path / "a.nii", numpy.stack([VOXELS, -VOXELS], -1))])
    assert numpy.array_equal(scan.channels, [VOXELS.T, -VOXELS.T])
    scan = images.read_scan([save(tmp_path / "a.nii", VOXELS[..., 0], numpy.diag([2, 3, 1, 1]))])
    assert numpy.array_equal(scan.channels, [VOXELS.T[:1]]) and scan.geometry.array_spacing == (2997, 3, 2)
    images.write_labels(scan.channels[0].astype("u1"), scan.geometry, "", tmp_path / "b.nii")
    assert numpy.array_equal(nibabel.load(tmp_path / "b.nii").dataobj, VOXELS[..., 0])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_nans_and_truncation_are_named(name, segmenter, tmp_path):
    voxels = VOXELS.T.astype("f4")
    voxels[1, 2, 3] = numpy.nan
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels), str(path := tmp_path / name))
    with pytest.raises(ValueError, match=f"{name}.* has NaN or infinity in 1 of"):
        segmenter.segment_file(path, tmp_path / "labels.nii")
    for length in (path.stat().st_size - 100, 100, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ValueError, match=f"{name}.*(truncated|damaged|no NIfTI-1 header)"):
            segmenter.segment_file(path, tmp_path / "labels.nii")
    assert list(tmp_path.iterdir()) == [path]


def test_channels_must_be_all_there_and_on_one_grid(tmp_path):
    case, output = replace(PLAIN, schemes=PLAIN.schemes * 2), tmp_path / "labels.nii"
    segmenter, (first, second) = Segmenter.from_nnunet(write_model(case, tmp_path)), write_scan(case, tmp_path)
    for options, message in [
        ({"voxels": VOXELS[1:]}, "shapes"),
        ({"affine": AFFINE @ numpy.diag([1, 1.1, 1, 1])}, "spacings"),
        ({"affine": AFFINE @ numpy.diag([1, -1, 1, 1])}, "directions"),
        ({"affine": AFFINE + numpy.eye(4, k=3)}, "origins"),
    ]:
        save(second, **options)
        with pytest.raises(ValueError, match=f"scan_0000.*scan_0001.*{message}"):
            segmenter.segment_file(first, output)
    with pytest.raises(ValueError, match="1 channel, and the model takes 2: NAME_0000 for image 0, NAME_0001"):
        segmenter.segment_file([first], output)


def test_a_result_never_replaces_an_input(segmenter, tmp_path):
    content = (scan := save(tmp_path / "a.nii")).read_bytes()
    (tmp_path / "link.nii").symlink_to(scan)
    for output in scan, tmp_path / "link.nii", tmp_path / "new" / ".." / "a.nii":
        with pytest.raises(ValueError, match="would overwrite the input"):
            segmenter.segment_file(scan, output)
    with pytest.raises(ValueError, match="no known format"):
        segmenter.segment_file(scan, tmp_path / "labels.txt")
    with pytest.raises(PermissionError, match="no writable folder"):
        segmenter.segment_file(scan, scan / "labels.nii")
    assert scan.read_bytes() == content


def test_a_preview_shows_the_patients_right_on_the_left_and_the_front_on_top(tmp_path):
    labels = numpy.zeros((10, 10, 10), "u1")
    labels[7:, 7:, 7:] = 1
    write_preview(labels * 0.0, labels, (1, 1, 1), {1: "<b>\x1b\n肝"}, tmp_path / "a.png")
    picture = numpy.asarray(Image.open(tmp_path / "a.png"))[32:432]
    for panel in range(3):
        coloured = numpy.argwhere(picture[:, 12 + 412 * panel :][:, :400].any(-1))
        assert coloured.min(0).tolist() == [0, 0] and coloured.max(0).tolist() == [119, 119]


@pytest.mark.skipif(sys.platform != "linux", reason="Windows shows it by itself, as it removes no mapped file")
def test_an_error_keeps_no_copy_of_the_scan_mapped(tmp_path):
    with pytest.raises(ValueError, match="NaN") as error:
        images.read_scan([save(tmp_path / "a.nii", VOXELS * numpy.float32("nan"))])
    assert error.traceback and not [each for each in psutil.Process().memory_maps() if "scan.nii" in each.path]


def test_a_series_may_have_any_name(plain, tmp_path):
    folder = write_series(plain[1], tmp_path / "series").rename(tmp_path / "größe 日本")
    next(folder.iterdir()).rename(folder / "größe 日本")
    assert images.read_scan([folder]).geometry.size == PLAIN.shape
