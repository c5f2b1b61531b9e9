"""Training resnet3d on ranks of one thread each: global tensors against one rank alone and against PyTorch's DDP.

torchrun --standalone --nproc-per-node 2 benchmarks/distributed.py
"""

import copy
import math
import statistics
import time
from collections import Counter

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import fuseline
from fuseline.distributed import placement, sbp, to_global
from fuseline.tools.timing import favour_peers
from fuseline.tools.workloads import WORKLOADS

ROUNDS = 11
ITEM_BYTES = {"float": 4, "double": 8, "long int": 8, "unsigned char": 1}


def trainer(model, prepare):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        x, labels = prepare()
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss.item()

    return step


def main():
    torch.set_num_threads(1)
    favour_peers()
    everywhere, workload = placement.all("cpu"), WORKLOADS["resnet3d"]
    rank, size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = workload.build()
    x, labels = torch.randn(size, *workload.input_shape), torch.randint(10, (size, *workload.target_shape))
    expected = torch.nn.functional.cross_entropy(copy.deepcopy(model)(x.flatten(0, 1)), labels.flatten()).item()
    own = x[rank], labels[rank]

    def fresh():
        return copy.deepcopy(model)

    alone = trainer(fuseline.compile(fresh()), lambda: own)
    global_model = fuseline.compile(to_global(fresh(), everywhere, sbp.broadcast))
    steps = {
        "global tensors": trainer(global_model, lambda: to_global(own, everywhere, sbp.split(0))),
        "DDP, compiled by Fuseline": trainer(DistributedDataParallel(fuseline.compile(fresh())), lambda: own),
        "DDP, eager": trainer(DistributedDataParallel(fresh()), lambda: own),
        "DDP, channels-last": trainer(
            DistributedDataParallel(fresh().to(memory_format=torch.channels_last_3d)), lambda: own
        ),
        "ranks that never communicate": alone,
        "one rank alone": alone if rank == 0 else lambda: None,
    }
    assert math.isclose(steps["global tensors"](), expected, rel_tol=1e-4), "the loss is not one process's"

    seconds = {name: [] for name in steps}
    for _ in range(2 + ROUNDS):
        for name, step in steps.items():
            distributed.barrier()
            start = time.perf_counter()
            step()
            distributed.barrier()
            seconds[name].append(time.perf_counter() - start)
    with profile(record_shapes=True) as profiler:
        steps["global tensors"]()
    if rank:
        return
    rates = {name: len(own[0]) * size / statistics.median(times[2:]) for name, times in seconds.items()}
    rates["one rank alone"] /= size
    for name, rate in rates.items():
        step_ms, ratio = statistics.median(seconds[name][2:]) * 1e3, rates["global tensors"] / rate
        print(f"{name}: {step_ms:.0f} ms a step, {rate:.1f} samples a second; global tensors are {ratio:.2f}× that")
    calls, sent = Counter(), Counter()
    for event in (event for event in profiler.events() if event.name.startswith("gloo:")):
        calls[event.name] += 1
        sent[event.name] += math.prod(event.input_shapes[0]) * ITEM_BYTES[event.input_dtypes[0]]
    for name, count in calls.items():
        print(f"{name}: {count} a step, with {sent[name]:,} bytes from each rank")


if __name__ == "__main__":
    main()
