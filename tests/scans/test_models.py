"""Model folders that are damaged, foreign or hostile."""

import argparse
import json
import os
import shutil
from dataclasses import replace

import numpy
import pytest
import torch
from nnunet_cases import KEEP_LARGEST, PLAIN, write_model, write_postprocessing

from fuseline.scans import Segmenter
from fuseline.scans.nnunet.pickles import read_checkpoint
from fuseline.scans.nnunet.postprocessing import Step, read_postprocessing

CHECKPOINT, FIRST = "fold_0/checkpoint_final.pth", "encoder.stages.0.0.convs.0.conv.weight"
NETWORK = "configurations", "full", "architecture"


def edit_checkpoint(model, change):
    change(content := torch.load(model / CHECKPOINT, weights_only=False))
    torch.save(content, model / CHECKPOINT)


def edit_json(path, keys, value):
    inner = content = json.loads(path.read_text())
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = value
    path.write_text(json.dumps(content))


def test_a_checkpoint_runs_no_code(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_checkpoint(model, lambda content: content.update(trap=Trap(), options=argparse.Namespace(a={1}), b=range(2)))
    assert Segmenter.from_nnunet(model).labels == {"organ 1": (1,), "organ 2": (2,), "organ 3": (3,)}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_type_and_strides_are_read(model, dtype):
    weight = torch.randn(3, 3, 3, 1, 9).to(dtype)[..., 1:].permute(4, 3, 0, 2, 1)
    edit_checkpoint(model, lambda content: content["network_weights"].update({FIRST: torch.nn.Parameter(weight)}))
    assert numpy.array_equal(read_checkpoint(model / CHECKPOINT).weights[FIRST], weight.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.update({"gate.weight": torch.ones(1)}), "no place for.*'gate.weight'.*fuseline run"),
        (lambda weights: weights.pop(FIRST), f"without its plans' '{FIRST}'.*fuseline run"),
        (lambda weights: weights.update({FIRST: torch.ones(8, 2, 3, 3, 3)}), r"shape \(8, 2, 3, 3, 3\)"),
        (lambda weights: weights[FIRST].fill_(torch.nan), "NaN"),
    ],
)
def test_every_weight_is_accounted_for(model, change, message):
    edit_checkpoint(model, lambda content: change(content["network_weights"]))
    with pytest.raises(ValueError, match=message):
        Segmenter.from_nnunet(model)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("label_manager",), "Mine"),
        (("image_reader_writer",), "Mine"),
        (("configurations", "full", "preprocessor_name"), "Mine"),
        (("configurations", "full", "normalization_schemes"), ["Mine"]),
        (("configurations", "full", "resampling_fn_data"), "Mine"),
        ((*NETWORK, "network_class_name"), "nets.Mine"),
        ((*NETWORK, "arch_kwargs", "norm_op"), "torch.nn.Mine"),
        ((*NETWORK, "arch_kwargs", "nonlin"), "torch.nn.Mine"),
        ((*NETWORK, "arch_kwargs", "block"), "Mine"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(model, keys, value):
    edit_json(model / "plans.json", keys, value)
    with pytest.raises(ValueError, match=r"plans.json .*'Mine'.*fuseline run"):
        Segmenter.from_nnunet(model)


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("plans.json", ("configurations", "full", "inherits_from"), "low", "inherits from itself"),
        ("plans.json", ("configurations", "full", "patch_size"), [9, 16, 16], "do not divide"),
        ("plans.json", ("configurations", "full", "spacing"), [0, 1, 1], "positive"),
        ("plans.json", ("configurations", "full"), {}, "no 'preprocessor_name'"),
        ("dataset.json", ("labels", "both"), [1, 2], "no 'regions_class_order'"),
        ("dataset.json", ("labels", "more"), 4, "seg_layers"),
    ],
)
def test_plans_that_do_not_fit_are_named(model, name, keys, value, message):
    edit_json(model / name, keys, value)
    with pytest.raises(ValueError, match=message) as error:
        Segmenter.from_nnunet(model)
    assert name in str(error.value)


def test_plans_may_be_saved_as_windows_does(model):
    for name, encoding in ("plans.json", "utf-8-sig"), ("dataset.json", "utf-16"):
        (model / name).write_text((model / name).read_text().replace("organ 1", "Größe"), encoding)
    assert "Größe" in Segmenter.from_nnunet(model).labels


def test_damaged_checkpoints_are_named(model):
    whole = (model / CHECKPOINT).read_bytes()
    weight = read_checkpoint(model / CHECKPOINT).weights[FIRST].tobytes()
    for content in b"", whole[:-100], b"version https://git-lfs", whole.replace(weight, weight[::-1]):
        (model / CHECKPOINT).write_bytes(content)
        with pytest.raises(ValueError, match=r"checkpoint_final.pth is no whole"):
            Segmenter.from_nnunet(model)


def test_missing_parts_are_named_with_the_way_out(model):
    with pytest.raises(FileNotFoundError, match=r"fold 3 is missing.*have one are: 0"):
        Segmenter.from_nnunet(model, [0, 3])
    with pytest.raises(FileNotFoundError, match=r"best.pth; choose the checkpoint checkpoint_final.pth"):
        Segmenter.from_nnunet(model, checkpoint="best.pth")
    with pytest.raises(FileNotFoundError, match=f"no plans.json; name one of .*{model.name}"):
        Segmenter.from_nnunet(model.parent)
    with pytest.raises(ValueError, match="step is 0"):
        Segmenter.from_nnunet(model, step=0)
    (model / "fold_1").mkdir()
    with pytest.warns(UserWarning, match="Fold 1 .* is left out"):
        Segmenter.from_nnunet(model)


def test_a_trainer_that_we_cannot_see_is_told_of(model):
    edit_checkpoint(model, lambda content: content.update(trainer_name="nnUNetTrainerMish"))
    with pytest.warns(UserWarning, match="nnUNetTrainerMish"):
        Segmenter.from_nnunet(model)


def test_a_cascades_first_stage_can_lie_elsewhere(tmp_path):
    model = write_model(replace(PLAIN, cascade=True), tmp_path)
    moved = shutil.move(next(tmp_path.glob("*__low")), tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="previous stage, low,"):
        Segmenter.from_nnunet(model)
    assert "a cascade of 2 stages" in repr(Segmenter.from_nnunet(model, previous_stage=moved))


def test_postprocessing_is_read_from_either_file_and_never_guessed(tmp_path):
    steps = {"postprocessing_fns": [KEEP_LARGEST], "postprocessing_kwargs": [{"labels_or_regions": [[1, 2], 300]}]}
    (tmp_path / "crossval_results_folds_0").mkdir()
    (tmp_path / "crossval_results_folds_0" / "postprocessing.json").write_text(json.dumps(steps))
    assert read_postprocessing(tmp_path) == (Step((1, 2, 300), 0),)
    write_postprocessing(tmp_path / "crossval_results_folds_0_1", [2])
    with pytest.raises(ValueError, match="differ; copy the one"):
        read_postprocessing(tmp_path)
    write_postprocessing(tmp_path, [(1, 300)])
    assert read_postprocessing(tmp_path) == (Step((1, 300), 0),)
    write_postprocessing(tmp_path, [1], "smooth")
    with pytest.raises(ValueError, match="'smooth'"):
        read_postprocessing(tmp_path)
