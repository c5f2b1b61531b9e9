import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn

BURN_FILES = Path(__file__).parents[3] / "shared" / "data" / "burn"


class Run:
    """A small training run, with dropout so that the random state matters."""

    def __init__(self, seed=0, optimizer=torch.optim.Adam, scheduler=None, width=4, dtype=torch.float32):
        torch.manual_seed(seed)
        layers = nn.Conv2d(2, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()
        self.model = nn.Sequential(*layers, nn.Linear(4 * width, 3)).to(dtype)
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.dtype = dtype

    @property
    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        for _ in range(steps):
            x = torch.randn(5, 2, 4, 4, dtype=self.dtype)

            def closure(x=x):
                self.optimizer.zero_grad()
                (loss := self.model(x).square().mean()).backward()
                return loss

            loss = self.optimizer.step(closure)
            if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                self.scheduler.step(loss.item())
            elif self.scheduler:
                self.scheduler.step()
        return self

    def snapshot(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts.items() if part is not None})

    def assert_is(self, snapshot):
        _assert_identical(self.snapshot(), snapshot)


def _assert_identical(actual, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            _assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            _assert_identical(*pair)
    else:
        assert actual == expected


@pytest.fixture(scope="session")
def new_run():
    return Run


@pytest.fixture(scope="session")
def assert_identical():
    return _assert_identical


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference. The order of syncing and renaming has a test of its own."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(scope="session")
def burn_files():
    if not BURN_FILES.is_dir():
        pytest.skip("the files written by Burn are not in ../shared/data/burn")
    return BURN_FILES
