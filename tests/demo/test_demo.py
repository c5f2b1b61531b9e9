import pytest
import torch
from support import Ran
from torch import nn

from fuseline.concepts import ConceptBottleneck
from fuseline.demo import run, training
from fuseline.demo.nodules import CONCEPTS, SUSPICIOUS, load_nodules
from fuseline.demo.run import Options, run_demo
from fuseline.ir.kernels import CorrelateGradient
from fuseline.runtime.runner import recording


@pytest.fixture(scope="module")
def nodules():
    return load_nodules()


def test_the_split_is_by_patient_and_leaves_out_undecided_ratings(nodules):
    seen, held_out = nodules
    assert len(seen) + len(held_out) == 4253
    assert seen.labels["suspicious"].sum() + held_out.labels["suspicious"].sum() == 962 + 691
    assert (held_out.patients % 5 == 0).all() and (seen.patients % 5 != 0).all()


def test_masks_and_ratings_belong_together(nodules):
    held_out = nodules[1]
    diameters = (6 / torch.pi * held_out.volumes().sum([1, 2, 3, 4])) ** (1 / 3)
    medians = [diameters[held_out.labels["size"] == state].median() for state in range(6)]
    assert torch.bucketize(torch.stack(medians), torch.tensor([5, 6, 8, 10, 15])).tolist() == list(range(6))
    for concept in CONCEPTS:
        assert nodules[0].labels[concept.name].max() == len(concept.states) - 1


@pytest.mark.slow
def test_a_short_run_learns_through_our_kernels(nodules, monkeypatch):
    monkeypatch.setattr(training, "TIMED_STEPS", 1)
    monkeypatch.setattr(training, "BATCH", 8)
    monkeypatch.setattr(run, "BATCH", 8)
    seen, held_out = nodules[0][torch.arange(320) * 10], nodules[1][torch.arange(96) * 8]
    with recording() as events:
        result = run_demo(seen, held_out, Options(epochs=1), lambda items, _: items)
    assert Ran(events).kernels(CorrelateGradient)
    assert not any("conv" in name or "norm" in name for name in Ran(events).fallbacks)
    curve = result.curve.scores["information"]
    assert len(curve) == 9 and curve[0] > 0.75 and curve[-1] > 0.85
    assert [reading.concept for reading in result.case.readings] == [concept.name for concept in CONCEPTS]
    assert list(result.step_seconds) == ["fuseline", "eager", "channels-last"]


def test_an_interrupted_run_resumes_to_the_same_result(nodules, monkeypatch, tmp_path):
    def small_model():
        backbone = nn.Sequential(nn.AvgPool3d(16), nn.Flatten(), nn.BatchNorm1d(8))
        return ConceptBottleneck(backbone, 8, CONCEPTS, SUSPICIOUS, teacher_forcing=0.5)

    def interrupted(items, description):
        if description == "Epoch 2 of 3":
            raise KeyboardInterrupt
        return items

    monkeypatch.setattr(run, "nodule_model", small_model)
    monkeypatch.setattr(run, "POLICIES", ["random"])
    monkeypatch.setattr(run, "compile", lambda model: model)
    monkeypatch.setattr(run, "time_steps", lambda *_: {})
    data, path = [part[torch.arange(32) * 24] for part in nodules], tmp_path / "demo.safetensors"
    whole = run_demo(*data, Options(epochs=3), lambda items, _: items)
    with pytest.raises(KeyboardInterrupt):
        run_demo(*data, Options(epochs=3, save=path), interrupted)
    assert run_demo(*data, Options(resume=path, save=path), lambda items, _: items) == whole
    assert run_demo(*data, Options(resume=path), interrupted) == whole
    assert run_demo(*data, Options(resume=path, epochs=4), interrupted) != whole
