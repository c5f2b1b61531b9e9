"""Calling a compiled model changes nothing for the rest of the process, and loses none of its interrupts."""

import ast
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
from support import Function, assert_close
from torch import nn
from torch._dynamo.trace_rules import get_torch_obj_rule_map

import fuseline
from fuseline.frontends.pytorch import torch_internals
from fuseline.nn import FusedBatchNorm2d

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals that one thread can send to another")


@pytest.fixture
def pythons_handler():
    # Processes that are started in the background ignore the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@posix_only
def test_no_interrupt_is_lost(pythons_handler):
    model, x = fuseline.compile(nn.Sequential(*(nn.Conv1d(2, 2, 1) for _ in range(8)))), torch.randn(1, 2, 4)
    model(x).sum().backward()
    delays, lost = random.Random(0), 0
    for _ in range(300):
        timer = threading.Timer(delays.uniform(0, 0.004), signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        try:
            timer.start()
            while not timer.finished.is_set():
                model(x).sum().backward()
            time.sleep(0.05)
            lost += 1
        except KeyboardInterrupt:
            timer.join()
    assert lost == 0
    # An interrupt may land just before a mode would have been restored.
    torch.set_grad_enabled(True)
    assert_close(model(x), fuseline.uncompile(model).double()(x.double()))


def test_an_interrupt_that_the_call_swallows_is_raised_and_an_event_loop_hears_of_it(pythons_handler):
    @torch.compiler.disable
    def swallow():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False), reader.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        with pytest.raises(KeyboardInterrupt):
            fuseline.compile(Function(lambda _, x: (x + 1, swallow())))(torch.ones(2, 3))
        assert signal.set_wakeup_fd(earlier) == writer.fileno() and reader.recv(9) == bytes([signal.SIGINT])


@posix_only
@pytest.mark.without_kernels
def test_a_native_signal_handler_survives_tracing_and_later_calls():
    program = """
import faulthandler, os, signal, time, torch, fuseline
from fuseline.runtime.runner import recording
signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT, chain=False)
model = fuseline.compile(torch.nn.ReLU())
with recording() as events:
    model(torch.ones(2, 4)), model(torch.ones(2, 4))
assert events
os.kill(os.getpid(), signal.SIGINT)
time.sleep(0.2)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0 and "most recent call first" in finished.stderr, finished.stderr


def test_the_tracer_is_as_it_was_after_a_trace_and_while_a_model_runs():
    def state():
        log = torch._dynamo.convert_frame.log
        rule = get_torch_obj_rule_map().get(torch.jit.isinstance)
        return rule, torch._dynamo.config.recompile_limit, list(log.filters), signal.getsignal(signal.SIGINT)

    before, seen = state(), []
    look = torch.compiler.disable(lambda: seen.append(state()))
    fuseline.compile(Function(lambda _, x: (x + torch.jit.isinstance(x, torch.Tensor), look())))(torch.ones(2, 3))
    assert seen == [before] == [state()]
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: x + torch.jit.isinstance(x, int), backend="eager", fullgraph=True)(torch.ones(1))


@pytest.mark.without_kernels
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["torch._functorch.aot_autograd.aot_function", "torch._dynamo.eval_frame.skip_code"])
def test_without_a_private_interface_the_model_runs_uncompiled_with_one_warning(name, freeze, request):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), FusedBatchNorm2d(4)).eval(), torch.randn(2, 3, 8, 8)
    expected = model(x).double()
    request.addfinalizer(torch_internals.missing_interface.cache_clear)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match=f"has no {name}") as caught:
        patch.delattr(name)
        torch_internals.missing_interface.cache_clear()
        results = [fuseline.compile(model, freeze=freeze)(x), model(x)]
    assert len(caught) == 1 and all(result.requires_grad != freeze for result in results)
    assert_close(results[1], expected)


@pytest.mark.without_kernels
def test_each_private_interface_of_the_compiler_is_looked_for():
    # Global tensors and the tools cannot fall back to anything.
    elsewhere = {"global_tensor", "operator_names", "after_backward", "with_state", "without_data", "plain_operators"}
    elsewhere |= {"tree_leaves_with_paths", "in_parts", "is_traced", "is_functional", "group_named"}
    elsewhere |= {"start_sum", "arrived", "wait_operator"}
    listed = {f"torch.{name}" for name in (torch_internals._LAYERS_NEED + torch_internals._TRACER_NEEDS).split()}
    used = set()
    for function in ast.parse(inspect.getsource(torch_internals)).body:
        if getattr(function, "name", None) not in elsewhere:
            for node in ast.walk(function):
                if isinstance(node, ast.ImportFrom):
                    used |= {f"{node.module}.{alias.name}" for alias in node.names}
                elif isinstance(node, ast.Attribute):
                    used.add(ast.unparse(node))
    private = {name for name in used if name.startswith("torch.") and "._" in name}
    assert len(private) > 20
    assert not [name for name in private if not any(f"{known}.".startswith(f"{name}.") for known in listed)]
