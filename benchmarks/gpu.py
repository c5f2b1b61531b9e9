"""On an NVIDIA GPU: checks every kernel against float64, then races the fused layer and the workloads.

Run it with `make gpu`. It needs no network, and exits with an error if a check fails.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from fused_batch_norm import LAYOUTS, compare

from fuseline.frontends.pytorch.driver import why_no_kernels
from fuseline.tools.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
LARGE, SMALL = (8, 32, 96, 96, 96), (4, 32, 32, 32, 32)
BENCH = [sys.executable, "-m", "fuseline", "bench", "--device=cuda", "--mode=training", "--no-memory"]


def main():
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    if reason := why_no_kernels(torch.device("cuda", 0)):
        sys.exit(f"The kernels cannot run here: {reason}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    start = time.perf_counter()

    # Compiling takes most of the time, so the races fill their caches during the checks, when nothing is timed.
    rehearsals = [subprocess.Popen([*BENCH, "--rounds=1", name], stdout=subprocess.DEVNULL) for name in WORKLOADS]
    checks = [sys.executable, "-m", "pytest", "-q", "-k", "triton", "--numprocesses=auto", "--maxprocesses=14"]
    # The other folders need packages that the kernels do not.
    checks += ["tests/compiler", "tests/nn", "tests/tools"]
    checked = subprocess.run(checks, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    for rehearsal in rehearsals:
        rehearsal.wait()
    if checked.returncode:
        sys.exit("A check failed, so nothing was timed.")

    for shape, dtype in ((LARGE, torch.float32), (LARGE, torch.float16), (SMALL, torch.float32)):
        for layout in LAYOUTS:
            compare(shape, layout, "cuda", dtype)
    raced = subprocess.run([*BENCH, "--rounds=51"])
    print(f"All of this took {time.perf_counter() - start:.0f} s.")
    sys.exit(raced.returncode)


if __name__ == "__main__":
    main()
