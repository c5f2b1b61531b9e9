"""Training unet3d on one volume that is split along its depth, on ranks of one thread each.

    torchrun --standalone --nproc-per-node 2 benchmarks/split_volume.py speed
    torchrun --standalone --nproc-per-node 4 benchmarks/split_volume.py memory
    python benchmarks/split_volume.py memory

`speed` takes turns with ranks that each train on their own planes and never communicate, and sets the step beside its
prediction for the given link. `memory` gives each rank's peak; under plain `python`, that of a local model.
"""

import argparse
import copy
import os
import statistics
import time

import torch
from torch import distributed
from torch.nn import functional

import fuseline
from fuseline.distributed import placement, sbp, to_global
from fuseline.tools.outcomes import resident_bytes
from fuseline.tools.workloads import UNet3d


def own_planes(side):
    x, labels = torch.randn(1, 1, side, side, side), torch.randint(4, (1, side, side, side))
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return x.chunk(size, 2)[rank].clone(), labels.chunk(size, 1)[rank].clone()


def trainer(model, x, labels, axis=None):
    if is_global := axis is not None:
        to_global(model, everywhere := placement.all("cpu"), sbp.broadcast, spatial=axis > 0)
    optimizer = torch.optim.Adam(fuseline.compile(model).parameters(), fused=True)

    def step():
        volume = to_global(x, everywhere, sbp.split(axis)) if is_global else x
        truth = to_global(labels, everywhere, sbp.split(max(0, axis - 1))) if is_global else labels
        optimizer.zero_grad()
        functional.cross_entropy(model(volume), truth).backward()
        optimizer.step()

    return step


def memory(options):
    step = trainer(UNet3d(), *own_planes(options.side), options.split if "RANK" in os.environ else None)
    idle = resident_bytes("VmRSS")
    for _ in range(3):
        step()
    print(f"rank {os.environ.get('RANK', 'alone')}: {(resident_bytes('VmHWM') - idle) / 1e6:.0f} MB", flush=True)


def speed(options):
    model, own = UNet3d(), own_planes(options.side)
    split, apart = copy.deepcopy(model), copy.deepcopy(model)
    steps = {"split": trainer(split, *own, options.split), "apart": trainer(apart, *own)}
    x = to_global(own[0], placement.all("cpu"), sbp.split(options.split))
    gradient = torch.randn_like(split(x))
    steps["without the loss and the optimizer"] = lambda: split(x).backward(gradient)
    seconds = {name: [] for name in steps}
    for _ in range(2 + options.rounds):
        for name, step in steps.items():
            split.zero_grad()
            distributed.barrier()
            start = time.perf_counter()
            step()
            distributed.barrier()
            seconds[name].append(time.perf_counter() - start)
    if distributed.get_rank() == 0:
        together, alone, bare = (statistics.median(times[2:]) for times in seconds.values())
        print(f"A step takes {together:.3f} s, and {alone:.3f} s without communication: {alone / together:.1%}")
        link = {"bandwidth": options.bandwidth, "latency": options.latency}
        predicted = fuseline.predict(
            model, x.shape, threads=1, ranks=distributed.get_world_size(), split=options.split, **link
        )
        error = predicted.step_seconds / bare - 1
        print(f"Forward and backward take {bare:.3f} s; predicted {predicted.step_seconds:.3f} s ({error:+.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--side", type=int, default=160, help="of the volume; a multiple of 8 times the ranks")
    parser.add_argument("--split", type=int, choices=[0, 2], default=2, help="with 0, the pieces are samples")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bandwidth", type=float, default=1e10, help="bytes a second, for the prediction")
    parser.add_argument("--latency", type=float, default=1e-4, help="seconds, for the prediction")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    {"speed": speed, "memory": memory}[options.measure](options)


if __name__ == "__main__":
    main()
