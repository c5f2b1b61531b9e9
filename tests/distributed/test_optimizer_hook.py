"""The hook on all optimizers is there exactly while something needs it."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

import fuseline
from fuseline.distributed import placement, sbp, to_global, to_local


def hooks():
    # A parameter may only become garbage through the collection that frees its model.
    for _ in range(3):
        gc.collect()
    return len(_global_optimizer_pre_hooks)


def global_model():
    return to_global(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)), placement.all("cpu"), sbp.broadcast)


def step(model):
    """Returns the sbp of the gradients that the step used."""
    x = torch.randn(2, 2, 3, dtype=next(model.parameters()).dtype)
    model(to_global(x, placement.all("cpu"), sbp.split(0))).sin().sum().backward()
    torch.optim.SGD(model.parameters()).step()
    return {parameter.grad.placements for parameter in model.parameters()}


def while_modules_live(compiled):
    counts = [hooks()]
    first, second = global_model(), global_model()
    step(fuseline.compile(first) if compiled else first)
    counts.append(hooks())
    to_local(second)
    counts.append(hooks())
    del first
    counts.append(hooks())
    to_global(second, placement.all("cpu"), sbp.broadcast)
    counts.append(hooks())
    to_local(second)
    return [*counts, hooks()]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_it_comes_and_goes_with_global_modules(on_ranks, compiled):
    assert on_ranks(2, while_modules_live, compiled) == [[0, 1, 1, 0, 1, 0]] * 2


DESCENDANTS = {
    "deep copy": copy.deepcopy,
    "deep copy of a layer": lambda model: copy.deepcopy(model[0]),
    "cast": lambda model: model.double(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


def outliving(name):
    model = DESCENDANTS[name](global_model())
    assert hooks() == 1
    assert step(model) == {(sbp.broadcast,)}
    del model
    assert hooks() == 0


@pytest.mark.parametrize("name", DESCENDANTS)
def test_what_outlives_the_original_keeps_it_and_has_its_gradients_summed(on_ranks, name):
    on_ranks(2, outliving, name)


def with_only_a_stale_optimizer():
    model = global_model()
    optimizer = torch.optim.SGD(model.parameters())
    to_local(model)
    assert hooks() == 1
    with pytest.raises(RuntimeError, match=r"replaced 0\.weight; build the optimizer after"):
        optimizer.step()
    del optimizer
    assert hooks() == 0


def test_replaced_parameters_keep_it(on_ranks):
    on_ranks(2, with_only_a_stale_optimizer)


def dying_within_a_step(on_another_thread):
    models, counts = [], []

    def drop():
        models.clear()
        counts.append(hooks())

    def theirs(*_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(drop).result() if on_another_thread else drop()

    assert hooks() == 0
    with register_optimizer_step_pre_hook(theirs):
        models.append(global_model())
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    return [*counts, hooks()]


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_it_waits_for_the_end_of_a_step_that_is_walking_the_hooks(on_ranks, on_another_thread):
    assert on_ranks(2, dying_within_a_step, on_another_thread) == [[2, 0]] * 2
