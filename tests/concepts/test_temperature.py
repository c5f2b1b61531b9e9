import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fuseline import record
from fuseline.concepts import AncestralInference, Annealing, Node, Table, VariationalInference


def variational(network, **options):
    return VariationalInference(network, [Node(network.variables["sky"], (), Table([0.2, 0.3, 0.5]))], **options)


BOTH = pytest.mark.parametrize("kind", [partial(AncestralInference, samples=40), partial(variational, samples=40)])


def gradients(engine):
    torch.manual_seed(1)
    wet = engine("wet")["wet"][0, 1]
    return torch.autograd.grad(wet, list(engine.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("curve", "expected"), [("exponential", [8, 4, 2, 1, 1, 1]), ("linear", [8, 17 / 3, 10 / 3, 1, 1, 1])]
)
def test_annealing_falls_to_its_floor_and_stays(curve, expected):
    assert [Annealing(8, 1, 3, curve=curve)(step) for step in range(6)] == pytest.approx(expected)


@BOTH
@pytest.mark.parametrize(
    "schedule", [Annealing(2, 0.5, 2), Annealing(2, 0.5, 2, curve="linear"), lambda n: 1 / (1 + n)]
)
def test_each_query_has_the_gradient_of_its_steps_constant_temperature(lawn, kind, schedule):
    engine, found = kind(lawn, temperature=schedule), []
    for step in range(3):
        assert engine.current_temperature == schedule(step)
        found.append(gradients(engine))
        assert_close(found[-1], gradients(kind(lawn, temperature=schedule(step))), atol=0, rtol=0)
    assert not all(map(torch.allclose, found[0], found[2]))


@BOTH
def test_only_queries_that_train_count(lawn, kind):
    engine = kind(lawn, temperature=Annealing(1, 0.1, 10))
    engine.eval()("wet")
    with torch.no_grad():
        engine.train()("wet")
    with pytest.raises(KeyError):
        engine("damp")
    assert engine.step == 0
    engine("wet")
    assert engine.step == 1


@BOTH
def test_the_step_survives_a_state_dict_a_record_and_copies(lawn, kind, tmp_path):
    engine, by_dict, by_record = (kind(lawn, temperature=Annealing(8, 1, 3)) for _ in range(3))
    engine("wet"), engine("wet")
    by_dict.load_state_dict(engine.state_dict())
    record.save(tmp_path / "engine.safetensors", model=engine)
    record.load(tmp_path / "engine.safetensors", model=by_record)
    for other in (by_dict, by_record, copy.deepcopy(engine).half(), pickle.loads(pickle.dumps(engine))):
        assert other.step == 2 and other.current_temperature == pytest.approx(2)


def test_only_a_schedule_adds_a_key_to_the_ancestral_engine(lawn):
    keys = {f"network.{key}" for key in lawn.state_dict()}
    for constant in (None, 0.5):
        engine = AncestralInference(lawn, 40, constant)
        engine("wet")
        assert set(engine.state_dict()) == keys and engine.current_temperature == constant
    engine.temperature = Annealing(8, 1, 3)
    engine("wet")
    engine.temperature = Annealing(4, 1, 2)
    assert set(engine.state_dict()) == keys | {"step"} and engine.current_temperature == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.1, 1, 10), "not from 0.1 to 1"),
        ((1, 0, 10), "floor above zero"),
        ((math.nan, 0.1, 10), "not from nan"),
        ((1, 0.1, 0), "steps must be a whole number above zero, not 0"),
    ],
)
def test_annealing_refuses_what_does_not_fall_to_a_floor(arguments, message):
    with pytest.raises(ValueError, match=message):
        Annealing(*arguments)


@BOTH
def test_bad_temperatures_are_named(lawn, kind):
    with pytest.raises(ValueError, match="did you mean 'linear'"):
        Annealing(1, 0.1, 10, curve="liner")
    with pytest.raises(ValueError, match="temperature must be above zero, not 0"):
        kind(lawn).temperature = 0
    with pytest.raises(ValueError, match="gives None at step 0"):
        kind(lawn, temperature=lambda step: None)("wet")
    engine = kind(lawn, temperature=lambda step: 1 - step)
    engine("wet")
    with pytest.raises(ValueError, match="gives 0 at step 1"):
        engine("wet")
