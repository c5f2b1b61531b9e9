"""The labels that nnunetv2 2.8.1 gave for generated models, from arrays and files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel
import numpy
import pytest
from nnunet_cases import CASES, LABELS, PLAIN, channels_of, write_case, write_model
from support import Ran, on_target

from fuseline import process
from fuseline.ir.kernels import Correlate, Pack, Remap
from fuseline.runtime.runner import recording
from fuseline.scans import Segmenter, components
from fuseline.scans.nnunet import stage

IMAGE, SPACING = channels_of(PLAIN)[0].T, numpy.float32(PLAIN.voxel[::-1]).tolist()


def assert_as_nnunet(name, folder):
    case, output = CASES[name], folder / "labels.nii.gz"
    model, paths = write_case(case, folder)
    with recording() as events:
        volumes = Segmenter.from_nnunet(model, step=case.step).segment_file(paths, output, probabilities=True)
    assert Ran(events).kernels(Correlate) and Ran(events).kernels(Remap)
    result, expected = nibabel.load(output), numpy.load(LABELS)[name]
    labels = numpy.asarray(result.dataobj)
    assert labels.dtype == numpy.uint8 and (result.affine == nibabel.load(paths[0]).affine).all()
    assert len(numpy.unique(expected)) > 2 and (labels == expected).mean() >= 0.999
    whole = volumes["whole"] if case.regions else sum(volumes.values())
    assert whole == pytest.approx(numpy.count_nonzero(labels) * numpy.prod(case.voxel) / 1000)
    probabilities = numpy.load(folder / "labels.npz")["probabilities"].transpose(0, 3, 2, 1)
    if case.regions:
        assert ((probabilities[2] > 0.5) == (labels == 3)).all()
    elif not case.postprocessing:
        assert numpy.allclose(probabilities.sum(0), 1, atol=1e-5) and (probabilities.argmax(0) == labels).all()
        # What differs is a near tie.
        assert (probabilities.max(0) - numpy.take_along_axis(probabilities, expected[None], 0)).max() < 0.1


@pytest.mark.parametrize("name", CASES)
def test_labels_are_nnunets(name, tmp_path):
    assert_as_nnunet(name, tmp_path)


def test_sums_in_float32_along_another_axis_give_nearly_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "SPARE_BYTES", -(1 << 30))
    assert_as_nnunet("folds, mirrored, thick slices", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx512", "avx2", "neon", "sse"])
@pytest.mark.parametrize("name", ["folds, mirrored, thick slices", "cascade"])
def test_each_vector_width_gives_them(name, target, tmp_path):
    with on_target(target):
        assert_as_nnunet(name, tmp_path)


def test_arrays_of_any_layout_and_type_give_them_on_several_threads(segmenter, assert_plain_labels):
    images = IMAGE[None], IMAGE.astype(">f8"), numpy.ascontiguousarray(IMAGE, numpy.uint8)
    before = [image.copy() for image in images]
    with ThreadPoolExecutor() as threads:
        first, *others = threads.map(lambda image: segmenter.segment(image, SPACING), images)
    assert_plain_labels(first.T)
    assert all(map(numpy.array_equal, [*others, *images], [first, first, *before]))


def test_a_budget_changes_only_how_often_weights_are_packed(tmp_path, monkeypatch):
    model, results, packs = write_model(replace(PLAIN, folds=2), tmp_path), [], []
    for budget in ("64", "0"):
        monkeypatch.setenv("FUSELINE_PACKED_MIB", budget)
        segmenter = Segmenter.from_nnunet(model)
        with recording() as events:
            results.append(segmenter.segment(IMAGE, SPACING))
        packs.append(len(Ran(events).kernels(Pack)))
    passes = len(Ran(events).kernels(Correlate)) // 5
    # The head packs its few weights each time.
    assert packs == [2 * 4 + passes, 5 * passes] and (results[0] == results[1]).all()


def test_options_choose_folds_mirroring_and_postprocessing(tmp_path, assert_plain_labels):
    model = write_model(replace(PLAIN, folds=2, mirror=(0, 1, 2), postprocessing=(1, 2, 3)), tmp_path)
    assert "folds 0 1, mirrored in 8 ways, postprocessed" in repr(Segmenter.from_nnunet(model))
    (model / "fold_0").rename(model / "fold_all")
    assert "fold 1," in repr(Segmenter.from_nnunet(model))
    assert_plain_labels(Segmenter.from_nnunet(model, "all", False, postprocess=False).segment(IMAGE, SPACING).T)


@pytest.mark.parametrize(
    ("image", "spacing", "message"),
    [
        (numpy.stack([IMAGE] * 2), SPACING, "has 2 channels, and the model takes 1"),
        (IMAGE[0], SPACING, r"shape \(27, 30\)"),
        (numpy.where(IMAGE[0, 0, 0] == IMAGE, numpy.nan, IMAGE), SPACING, "NaN"),
        (IMAGE * 1e300, SPACING, "infinity"),
        (IMAGE, (1, 0, 1), r"spacing is \(1, 0, 1\)"),
        (IMAGE, 1.0, "three positive numbers"),
        (IMAGE, numpy.divide(SPACING, 1000), "0.002 × .* metres"),
        (IMAGE, numpy.multiply(SPACING, 1000), "more than memory can hold"),
        (IMAGE, (2000, 1, 1), "millimetres"),
        (numpy.ones((2, 2000, 2000), "u1"), (150, 150, 150), "176 × 272,727 × 300,000 voxels, more than memory"),
    ],
)
def test_bad_images_are_refused_before_any_kernel_runs(segmenter, image, spacing, message):
    with recording() as events, pytest.raises(ValueError, match=message):
        segmenter.segment(image, spacing)
    assert not events


def test_what_memory_cannot_hold_is_refused(segmenter, monkeypatch):
    monkeypatch.setattr(process, "_memory_bytes", lambda: 1 << 29)
    monkeypatch.delattr(stage.Job, "run")
    with pytest.raises(MemoryError, match=r"spacing 60 × 60 × 60.*0.5 GiB.*millimetres"):
        segmenter.segment(numpy.ones((35, 44, 40), "u1"), (60, 60, 60))


def test_components_touch_by_corners_and_holes_leak_only_through_faces():
    mask = numpy.zeros((5, 5, 9), bool)
    mask[0, 0, 0] = mask[1, 1, 1] = mask[0, 0, 4] = mask[0, 0, 5] = True
    assert (components.largest_components(mask | (numpy.arange(mask.size) == 224).reshape(mask.shape)) == mask).all()
    solid = numpy.ones((3, 3, 3), bool)
    solid[0, 0, 0] = False
    hollow = solid.copy()
    hollow[1, 1, 1] = False
    assert (components.fill_holes(hollow) == solid).all()
