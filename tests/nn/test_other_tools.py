"""Tools that look for a `BatchNorm` find the subclass that the manual gives, and treat it as they treat PyTorch's."""

import warnings

import pytest
import torch
from support import Ran, assert_close
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from fuseline.nn import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from fuseline.runtime.runner import recording


class VisibleNorm(FusedBatchNorm1d, nn.BatchNorm1d):
    pass


def pair():
    plain = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU())
    fused = nn.Sequential(nn.Linear(3, 5), VisibleNorm(5))
    fused.load_state_dict(plain.state_dict())
    return fused, plain


def assert_same_state(fused, plain):
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("fused", "plain", "shape"),
    [
        (FusedBatchNorm1d, nn.BatchNorm1d, (4, 5)),
        (FusedBatchNorm2d, nn.BatchNorm2d, (2, 5, 3, 3)),
        (FusedBatchNorm3d, nn.BatchNorm3d, (2, 5, 3, 3, 3)),
    ],
)
def test_update_bn_finds_the_subclass_which_still_runs_our_kernels(fused, plain, shape):
    ours, theirs = type("Both", (fused, plain), {})(5, momentum=0.3), plain(5, momentum=0.3)
    batches = [3 + torch.randn(shape) for _ in range(3)]
    averaged = [AveragedModel(norm) for norm in (ours, theirs)]
    with recording() as events:
        for model in averaged:
            model(batches[0] * 9)
            update_bn(batches, model)
    assert_same_state(*averaged)
    assert averaged[0].module.momentum == 0.3 and Ran(events).kernels()
    assert_close(ours(batches[0], batches[1]), torch.relu(theirs(batches[0]) + batches[1]))
    assert not issubclass(fused, plain)


@pytest.mark.parametrize("train_bn", [False, True])
def test_lightning_freezes_and_thaws_the_subclass(train_bn):
    from lightning.pytorch.callbacks import BaseFinetuning

    models, x = pair(), torch.randn(8, 3)
    for change, trains in (
        (lambda model: BaseFinetuning.freeze(model, train_bn), train_bn),
        (BaseFinetuning.make_trainable, True),
    ):
        before = models[0][1].running_mean.clone()
        for model in models:
            change(model)
        assert_close(*(model(x) for model in models))
        assert_same_state(*models)
        assert models[0][1].weight.requires_grad == trains != torch.equal(models[0][1].running_mean, before)


def test_lightnings_weight_averaging_updates_the_subclass(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, x):
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    models, batches = pair(), [torch.randn(8, 3) for _ in range(2)]
    for model in models:
        with warnings.catch_warnings(action="ignore"):
            lightning.Trainer(
                accelerator="cpu",
                max_epochs=3,
                callbacks=[lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, 2)],
                default_root_dir=tmp_path,
                barebones=True,
            ).fit(Task(model), torch.utils.data.DataLoader(batches, batch_size=None))
    assert_same_state(*models)
    assert models[0][1].num_batches_tracked == len(batches)
