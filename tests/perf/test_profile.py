import json
import platform
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import Ran, assert_close

import fuseline
from fuseline.ir.kernels import Correlate
from fuseline.perf.built_in import BUILT_IN, FAMILIES
from fuseline.perf.cost import seconds
from fuseline.perf.fitting import Timing, fit_profile
from fuseline.perf.machine import current_machine, identity
from fuseline.perf.processor import vector_unit
from fuseline.perf.profile import load_profile, save_profile
from fuseline.perf.work import Demand, Work
from fuseline.runtime.runner import recording

SAMPLE = Path(__file__).with_name("profile-1.json")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    return tmp_path / "profile.json"


def with_units(**units):
    return replace(BUILT_IN, unit_seconds=BUILT_IN.unit_seconds._replace(**units))


def test_a_saved_profile_replaces_the_built_in_one(path):
    assert current_machine().profile is BUILT_IN
    save_profile(profile := with_units(launches=1.0), path, identity())
    assert current_machine().profile == profile


def test_a_profile_in_format_1_opens_whole():
    content = json.loads(SAMPLE.read_text())
    profile = load_profile(SAMPLE, content["machine"])
    assert content["unit_seconds"].items() <= profile.unit_seconds._asdict().items()
    assert profile.ceilings._asdict() == content["ceilings"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "line"),
        (lambda text: "[]", "list"),
        (lambda text: text.replace('"format": 1', '"format": 9'), "format is 9"),
        (lambda text: text.replace('"machine": "', '"machine": "another '), "measured on 'another"),
        (lambda text: text.replace('"launches": ', '"launches": -'), "launches is -"),
        (lambda text: text.replace('"launches": 1.0', '"launches": NaN'), "launches is nan"),
        (lambda text: text.replace('"launches": 1.0', '"launches": "1"'), "str"),
        (lambda text: text.replace('"norm"', '"nrom"'), "no entry 'norm'"),
    ],
)
def test_a_damaged_or_foreign_profile_is_ignored_with_a_warning(path, damage, message):
    save_profile(with_units(launches=1.0), path, identity())
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=f"{message}.*fuseline calibrate"):
        assert current_machine().profile is BUILT_IN


@pytest.mark.parametrize(
    ("units", "algorithm"),
    [
        ({}, "Winograd"),
        ({"transform_vectors": 1e-6, "library_flops": 1e-9}, "direct"),
        ({"filter_bytes": 1e-3}, "PyTorch"),
    ],
)
def test_the_profile_decides_the_algorithm(path, monkeypatch, units, algorithm):
    monkeypatch.delenv("FUSELINE_FORCE")
    save_profile(with_units(**units), path, identity())
    layer, x = torch.nn.Conv3d(32, 32, 3), torch.randn(1, 32, 18, 18, 18)
    with recording() as events:
        result = fuseline.compile(layer)(x)
    assert_close(result, torch.conv3d(x.double(), layer.weight.double(), layer.bias.double()))
    ran = ["Winograd" if max(kernel.schedule.tile) > 1 else "direct" for kernel in Ran(events).kernels(Correlate)]
    ran += ["PyTorch" for reason in Ran(events).fallbacks.values() if "predicted to be" in reason]
    assert ran == [algorithm]


def test_the_fit_finds_another_machines_unit_times_through_noise_and_outliers():
    generator = random.Random(0)
    truth = Work(*(unit * generator.uniform(0.15, 0.8) for unit in BUILT_IN.unit_seconds))
    machine = replace(current_machine(threads=4), profile=replace(BUILT_IN, unit_seconds=truth))
    timings = []
    for index in range(400):
        work = Work(*(generator.random() ** 8 * 1e-2 / unit for unit in truth))._replace(tasks=0)
        noise = generator.uniform(0.95, 1.05) * (5 if index % 21 == 0 else 1)
        timings.append(Timing(FAMILIES[index % 5], str(index), (Demand(work, 1, 1),), seconds(work, machine) * noise))
    profile = fit_profile(timings, BUILT_IN.ceilings, threads=4)
    assert profile.unit_seconds._replace(tasks=truth.tasks) == pytest.approx(truth, rel=0.15, abs=0)
    assert all(0.95 < scores.model_accuracy < 0.99 for scores in profile.scores)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch has other names there")
def test_the_target_in_a_profiles_identity_is_what_pytorch_finds():
    assert vector_unit() == torch.backends.cpu.get_cpu_capability().lower().replace("default", "sse")
