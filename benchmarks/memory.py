"""Resident memory over many steps and over many input sizes, and the cost of a voxel as the volume grows.

Each measurement has a process of its own, under the default allocator. It needs Linux and glibc.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import fuseline
from fuseline.runtime.pool import pool
from fuseline.tools.workloads import WORKLOADS, UNet3d

UNET = WORKLOADS["unet3d"]
# Ten times the voxels, in sizes that the network can halve three times.
LARGE, LARGE_IF_QUICK = (128, 128, 160), (64, 64, 80)


def resident_megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def trainer(model):
    """A function that takes one training step on a volume of a given size, and returns its seconds."""
    optimizer = torch.optim.Adam(fuseline.compile(model).parameters(), fused=True)

    def step(extent):
        x, target = torch.randn(1, 1, *extent), torch.randint(UNET.classes, (1, *extent))
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), target).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def follow(what, extents):
    step, every = trainer(UNet3d((8, 16))), max(1, len(extents) // 10)
    for count, extent in enumerate(extents, 1):
        step(extent)
        if count == 1 or count % every == 0:
            print(f"{what} {count}: {resident_megabytes():.1f} MB, pool {pool.held_bytes / 2**20:.1f} MB", flush=True)
    # The C library keeps much of what PyTorch's own operators have freed.
    ctypes.CDLL(None).malloc_trim(0)
    print(f"less the allocator's free memory: {resident_megabytes():.1f} MB", flush=True)
    del step
    fuseline.empty_cache()
    print(f"without the model, after empty_cache: {resident_megabytes():.1f} MB", flush=True)


def per_voxel(extent, steps):
    """Seconds and peak bytes. What the compiler itself takes is left out, as it would flatter the larger volume."""
    step, voxels = trainer(UNET.build()), torch.Size(extent).numel()
    step(extent)
    fuseline.empty_cache()
    idle = resident_megabytes()
    # Resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    step(extent)
    seconds = statistics.median(step(extent) for _ in range(steps))
    return seconds / voxels, (resident_megabytes("VmHWM") - idle) * 2**20 / voxels


def alone(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as process:
        result = process.apply(function, arguments)
        process.close()
        process.join()
    return result


def steps(quick):
    alone(follow, "step", [(32, 32, 32)] * (100 if quick else 1000))


def sizes(quick):
    extents = [(24 + 2 * (number // 10), 24 + 2 * (number % 10), 32) for number in range(100)]
    alone(follow, "size", extents[:5] if quick else extents)


def voxels(quick):
    extents = [(32, 32, 32), LARGE_IF_QUICK] if quick else [UNET.input_shape[2:], LARGE]
    costs = [alone(per_voxel, extent, 3 if quick else 9) for extent in extents]
    for extent, (seconds, size) in zip(extents, costs, strict=True):
        print(f"unet3d at {'×'.join(map(str, extent))}: {seconds * 1e9:.0f} ns and {size:.0f} bytes a voxel")
    time_change, memory_change = (large / small - 1 for small, large in zip(*costs, strict=True))
    print(f"at ten times the voxels: time {time_change:+.0%} and memory {memory_change:+.0%} a voxel", flush=True)


def main():
    parts = {part.__name__: part for part in (steps, sizes, voxels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--quick", action="store_true", help="fewer steps and sizes, and smaller volumes")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.quick)


if __name__ == "__main__":
    main()
