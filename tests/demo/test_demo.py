import torch
from support import Ran

from fuseline.compiler.runner import recording
from fuseline.demo.nodules import Nodules, load_nodules
from fuseline.demo.training import area_under_curve, run_demo
from fuseline.ir.kernels import CorrelateGradient


def test_the_split_is_by_patient_and_leaves_out_undecided_ratings():
    training, held_out = load_nodules()
    assert len(training) + len(held_out) == 4253
    assert training.suspicious.sum() + held_out.suspicious.sum() == 962 + 691
    assert (held_out.patients % 5 == 0).all() and (training.patients % 5 != 0).all()


def test_masks_and_ratings_belong_together():
    _, held_out = load_nodules()
    volumes = held_out.volumes(torch.arange(len(held_out))).sum([1, 2, 3, 4])
    assert round(area_under_curve(volumes, held_out.suspicious), 2) == 0.84


def test_area_under_curve_counts_ties_as_half():
    assert area_under_curve(torch.tensor([0.1, 0.4, 0.4, 0.8]), torch.tensor([0, 0, 1, 1])) == 3.5 / 4


def test_a_short_run_learns_through_our_kernels():
    training, held_out = (Nodules(s.bits[::4], s.suspicious[::4], s.patients[::4]) for s in load_nodules())
    with recording() as events:
        result = run_demo(
            training,
            held_out,
            epochs=1,
            seed=0,
            track=lambda items, _: items[:1] if isinstance(items, range) else items,
        )
    assert Ran(events).kernels(CorrelateGradient)
    assert not any("conv" in name or "norm" in name for name in Ran(events).fallbacks)
    assert result.auc > 0.8
    assert list(result.step_seconds) == ["Fuseline", "PyTorch", "PyTorch, channels-last"]
