"""Compiles the kernels of the norms for a GPU, and prints what each is made of as JSON.

It is a process of its own because Triton cannot both interpret and compile in one.
"""

import json
import math
import re
import subprocess
import sys
import tempfile

import torch
import triton
from torch import nn

from fuseline.codegen.cuda.generate import generate
from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.gpu_launch import compile_source
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.plan.planner import plan_graph


class Block(nn.Module):
    def __init__(self, norm, shape, layout):
        super().__init__()
        self.norm = norm
        self.x, self.addend = (nn.Parameter(torch.empty(shape, device="meta", memory_format=layout)) for _ in range(2))

    def forward(self, _):
        return torch.relu(self.norm(self.x) + self.addend)


def describe(launch, shape, target):
    dtypes = [value.dtype for value in launch.arguments]
    compiled = compile_source(generate(launch.kernel, len(dtypes)), dtypes, [True] * len(dtypes), target)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        # A stack frame alone is no spill: Triton 3.8 leaves one of a byte that nothing touches.
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        listing = subprocess.check_output(disassemble, text=True) if "STACK:0 " not in usage else ""
    code = compiled.asm["ptx"]
    whole = [value for value in launch.arguments if value.shape == shape]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", listing)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", code)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", code)),
        "narrow_loads": len(re.findall(r"ld\.global(?:\.v2)?\.b(?:16|32)", code)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.b32", code)),
        "fields_read": sum(value not in launch.outputs for value in whole),
        "fields_written": sum(value in launch.outputs for value in whole),
    }


def main(target, dtype, norm, layout, sizes):
    shape, options = tuple(map(int, sizes.split("x"))), current_options()
    layer = nn.BatchNorm3d(shape[1]) if norm == "batch" else nn.GroupNorm(math.gcd(8, shape[1]), shape[1])
    model = Block(layer, shape, getattr(torch, layout)).to(getattr(torch, dtype))
    plan = plan_graph(capture_graph(model, (1,), options), options)
    return [describe(launch, shape, target) for launch in (*plan.forward.launches, *plan.backward.launches)]


if __name__ == "__main__":
    print(json.dumps({case: main(*case.split()) for case in sys.argv[1:]}))
