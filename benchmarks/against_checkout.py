"""Races this checkout against another, such as a `git worktree` of an earlier commit, on the workloads.

Each has a process of its own, and they take turns.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

import fuseline
from fuseline.tools.timing import favour_peers
from fuseline.tools.workloads import WORKLOADS

# Long enough for the other's threads to stop spinning.
PAUSE_SECONDS = 0.02


def serve(name, mode):
    """Prints a step's seconds for each line that it reads."""
    favour_peers()
    torch.manual_seed(0)
    workload, training = WORKLOADS[name], mode == "training"
    model = fuseline.compile(workload.build().train(training), freeze=not training)
    x, target = torch.randn(workload.input_shape), torch.randint(workload.classes, workload.target_shape)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    @torch.set_grad_enabled(training)
    def step():
        optimizer.zero_grad()
        output = model(x)
        if training:
            torch.nn.functional.cross_entropy(output, target).backward()
            optimizer.step()

    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)


def turn(server):
    time.sleep(PAUSE_SECONDS)
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline())


def compare(checkouts, name, mode, rounds):
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    command = [sys.executable, __file__, "--serve", name, mode]
    other, this = (start(command, env=os.environ | {"PYTHONPATH": str(each / "src")}) for each in checkouts)
    with other, this:
        _, _, *times = ((turn(other), turn(this)) for _ in range(2 + rounds))
    before, now = map(median, zip(*times, strict=True))
    print(f"{name}, {mode}: {before * 1e3:.1f} ms there, {now * 1e3:.1f} ms here, {before / now:.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=("training", "inference"), default=("training", "inference"))
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not (options.checkout / "src" / "fuseline").is_dir():
        parser.error(f"{options.checkout} has no src/fuseline; name the root of a checkout")
    for name in options.workloads:
        for mode in options.modes:
            compare((options.checkout, Path(__file__).parent.parent), name, mode, options.rounds)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
