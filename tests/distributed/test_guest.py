"""Code that did not ask for global tensors does not notice them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from ranks import SECONDS, World
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from fuseline.distributed import placement, sbp, to_global, to_local

TABLES = """
import torch
from torch._library.simple_registry import find_torch_dispatch_rule
from torch.distributed.tensor import DTensor

handlers = dict(DTensor._op_dispatcher._custom_op_handlers)
from fuseline.distributed import placement, sbp, to_global

assert DTensor._op_dispatcher._custom_op_handlers == handlers
assert find_torch_dispatch_rule(torch.ops.aten.convolution.default, DTensor) is None
to_global(torch.ones(2), placement.all("cpu"), sbp.split(0)).sum(0)
assert DTensor._op_dispatcher._custom_op_handlers == handlers
assert find_torch_dispatch_rule(torch.ops.aten.convolution.default, DTensor) is not None
"""


def test_importing_registers_nothing_and_dtensors_handlers_never_change():
    run = subprocess.run([sys.executable, "-c", TABLES], capture_output=True, text=True, timeout=SECONDS)
    assert run.returncode == 0, run.stderr


USES = {
    "convolution": lambda x: functional.conv1d(x, x[:, :, :1]),
    "convolution with a local weight": lambda x: functional.conv1d(x, torch.ones(2, 2, 1)),
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "pooling": lambda x: functional.max_pool1d(x, 2),
    "loss": lambda x: functional.mse_loss(x, x.sin()),
    "sum": lambda x: x.sum(()),
    "maximum": lambda x: x.amax(0),
    "item": lambda x: x.sum().item(),
    "fill": lambda x: x.sum(0).fill_(1),
    "division": lambda x: x / x.sum(0),
    "random": torch.rand_like,
    "list": lambda x: torch._foreach_norm([x, x])[1],
}


def outcome(use, x):
    torch.manual_seed(distributed.get_rank())
    try:
        result = use(x)
    except Exception as error:
        return type(error)
    return (result.placements, result.to_local().tolist()) if isinstance(result, DTensor) else result


def before_and_after_our_rules():
    distributed.init_process_group("gloo")
    mesh, x = DeviceMesh("cpu", [0, 1]), torch.randn(4, 2, 6)
    theirs = [distribute_tensor(x, mesh, [each]) for each in (sbp.broadcast, sbp.split(0))]

    def outcomes(tensors):
        return {name: [outcome(use, tensor) for tensor in tensors] for name, use in USES.items()}

    before = outcomes(theirs)
    ours = [to_global(tensor.to_local(), placement.all("cpu"), tensor.placements) for tensor in theirs]
    assert outcomes(theirs) == before
    assert outcomes(ours)["item"] != before["item"]


def test_other_tensors_keep_dtensors_results_and_errors():
    # In the shared worlds, our rules are there from the start.
    with closing(World(2)) as world:
        world.run(before_and_after_our_rules)


def with_another_librarys_handler():
    handlers, operator = DTensor._op_dispatcher._custom_op_handlers, torch.ops.aten.amax.default
    ours = to_global(torch.arange(4.0), placement.all("cpu"), sbp.broadcast)
    theirs = distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [0, 1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(handlers, operator, lambda *_: torch.tensor(-1.0))
        return theirs.amax().item(), ours.amax().item()


def test_another_librarys_handler_gets_its_own_tensors_and_not_ours(on_ranks):
    assert on_ranks(2, with_another_librarys_handler) == [(-1, 3)] * 2


def one_optimizer_for_both(way):
    mesh, value = DeviceMesh("cpu", [0, 1]), torch.randn(4)
    makers = [
        lambda x: distribute_tensor(x, mesh, [sbp.split(0)]),
        lambda x: to_global(x, placement("cpu", [1]), sbp.broadcast),
        torch.clone,
    ]
    theirs, ours, local = parameters = [nn.Parameter(make(value.clone())) for make in makers]
    for parameter, make in zip(parameters, makers, strict=True):
        parameter.grad = make(value.sin())
    torch.optim.AdamW(parameters, lr=0.1, **{way: True}).step()
    assert not local.equal(value)
    whole = to_local(to_global(ours, placement.all("cpu"), sbp.broadcast))
    torch.testing.assert_close([theirs.full_tensor(), whole], [local, local])


@pytest.mark.parametrize("way", ["fused", "foreach"])
def test_one_optimizer_may_hold_their_tensors_before_ours(on_ranks, way):
    on_ranks(2, one_optimizer_for_both, way)


class Pausing(TorchDispatchMode):
    """Holds its thread within DTensor's own rule, where that computes on the piece."""

    def __init__(self):
        super().__init__()
        self.inside, self.resume = threading.Event(), threading.Event()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.inside.set()
        assert self.resume.wait(SECONDS)
        return function(*args, **(kwargs or {}))


def while_another_thread_is_in_dtensors_rule(whose):
    ours = to_global(torch.ones(2, 3), placement.all("cpu"), sbp.split(0))
    other = ours if whose == "ours" else distribute_tensor(torch.ones(4, 3), DeviceMesh("cpu", [0, 1]), [sbp.split(0)])
    # The first call works the sbp out under a lock.
    other.sum([1])
    pausing = Pausing()

    def sum_rows():
        with pausing:
            return other.sum([1])

    with ThreadPoolExecutor(1) as thread:
        rows = thread.submit(sum_rows)
        try:
            assert pausing.inside.wait(SECONDS)
            # DTensor's own rule gets an empty list of axes wrong.
            total = ours.sum(()).item()
        finally:
            pausing.resume.set()
    return total, rows.result().to_local().tolist()


@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_a_rule_holds_while_another_thread_is_in_dtensors_own(on_ranks, whose):
    assert on_ranks(2, while_another_thread_is_in_dtensors_rule, whose) == [(12, [3, 3])] * 2
