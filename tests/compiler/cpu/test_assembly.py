"""Real machine code for CPUs that the tests may not be running on."""

import re
from dataclasses import replace
from functools import cache
from math import prod
from types import SimpleNamespace

import pytest
from torch import nn

from fuseline.codegen.cpu import jit
from fuseline.codegen.cpu.generate import generate
from fuseline.codegen.cpu.jit import Host, compile_assembly
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.kernels import Correlate, CorrelateGradient
from fuseline.perf.machine import TARGETS, Machine
from fuseline.plan.options import Options
from fuseline.plan.planner import plan_graph

pytestmark = pytest.mark.without_kernels
HOSTS = {
    "avx512": Host("x86_64-unknown-linux-gnu", "skylake-avx512", "", ()),
    "avx2": Host("x86_64-unknown-linux-gnu", "haswell", "", ()),
    "neon": Host("aarch64-unknown-linux-gnu", "generic", "+neon", ()),
}
MULTIPLY_ADDS = {"avx512": r"vfmadd\d+ps\s.*%zmm", "avx2": r"vfmadd\d+ps\s.*%ymm", "neon": r"fmla\s+v\d+\.4s"}
LAYERS = {
    "winograd": (nn.Conv3d, (32, 64, 3, 1, 1), (2, 32, 32, 32, 32)),
    "strided": (nn.Conv3d, (32, 64, 3, 2, 1), (2, 32, 32, 32, 32)),
    "pointwise": (nn.Conv2d, (256, 64, 1), (8, 256, 28, 28)),
}


@cache
def planned(layer, target):
    kind, arguments, shape = LAYERS[layer]
    options = Options(Machine(TARGETS[target], 4, 32 << 10, 1 << 20, 32 << 20), winograd=True, force=True)
    plan = plan_graph(capture_graph(kind(*arguments, bias=False), shape, options), options)
    return {type(launch.kernel): launch.kernel for launch in plan.forward.launches + plan.backward.launches}


def product_loops(kernel, target):
    """The bodies of loops that do nothing but update a register tile."""
    cpu = HOSTS[target]
    assembly = compile_assembly(generate(kernel, TARGETS[target], cpu.architecture).text, cpu)
    # By basic blocks, since a loop that also prefetches has several.
    loops = [block for block in re.split(r"(?m)^(?:\.LBB\w+|(?:#|//) %bb\.\d+):", assembly) if "Loop" in block]
    sums = kernel.schedule.vectors * prod(kernel.schedule.rows)
    # Winograd's transforms multiply and add too, but they store their results.
    return [loop for loop in loops if len(re.findall(MULTIPLY_ADDS[target], loop)) >= sums and not stores(loop)]


def stores(loop):
    """Of vectors, to anywhere but the stack."""
    found = re.findall(r"(?m)^\s*(?:vmov\w+\s+%[yz]mm\d+, .*\(.*|(?:stp|str|stur)\s+q.*)", loop)
    return [line for line in found if not spills(line)]


def spills(loop):
    """Instructions that LLVM marks as moving a floating-point register to or from the stack."""
    return re.findall(r"(?m)^\s*(?:v\w+\s|(?:ld|st)\w+\s+[qdsv]\d).*(?:Spill|Reload)$", loop)


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", [Correlate, CorrelateGradient])
def test_the_inner_product_stays_in_registers(kind, layer, target):
    kernel = planned(layer, target)[kind]
    loops = product_loops(kernel, target)
    assert loops
    assert [line for loop in loops for line in spills(loop)] == []


@pytest.mark.parametrize("target", HOSTS)
def test_a_tile_that_is_too_large_is_seen_to_spill(target):
    kernel = planned("pointwise", target)[Correlate]
    schedule = kernel.schedule._replace(box=(1, 1, 2, 28), rows=(1, 1, 2, 28))
    assert any(map(spills, product_loops(replace(kernel, schedule=schedule), target)))


MASKED_LOAD = """
declare <4 x float> @llvm.masked.load.v4f32.p0(ptr, i32, <4 x i1>, <4 x float>)
define <4 x float> @load(ptr %from, <4 x i1> %mask) {
  %x = call <4 x float> @llvm.masked.load.v4f32.p0(ptr %from, i32 4, <4 x i1> %mask, <4 x float> zeroinitializer)
  ret <4 x float> %x
}
"""


@pytest.mark.parametrize(("name", "listed"), [("generic", "+neon,+sve2"), ("neoverse-v2", "+neon")])
def test_on_arm_neither_a_name_nor_a_list_brings_in_scalable_vectors(name, listed, monkeypatch):
    told = Host("aarch64-unknown-linux-gnu", name, listed, ())
    monkeypatch.setattr(jit.llvm, "get_process_triple", lambda: told.triple)
    monkeypatch.setattr(jit.llvm, "get_host_cpu_name", lambda: told.cpu)
    monkeypatch.setattr(jit.llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: told.features))
    assert "ld1w" in compile_assembly(MASKED_LOAD, told)
    assert "ld1w" not in compile_assembly(MASKED_LOAD, jit.host.__wrapped__())
