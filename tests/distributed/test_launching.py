"""Scripts as users start them, and ranks that die."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import SECONDS, World, environment, free_port
from torch import distributed

from fuseline import record
from fuseline.distributed import placement, sbp, to_global

EXAMPLES = Path(__file__).parents[2] / "examples"
DYING = """
import os, runpy, signal, sys
from pathlib import Path

example, calls = runpy.run_path(sys.argv[1]), []

def samples(count):
    calls.append(count)
    if len(calls) == 8 and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    return example["draw_samples"](count)

example["train"](Path(sys.argv[2]), 12, samples)
"""


def undisturbed(path):
    runpy.run_path(EXAMPLES / "data_parallel.py")["train"](path, 12)


@pytest.mark.slow
def test_torchrun_resumes_after_a_killed_rank_with_the_same_result(on_ranks, tmp_path):
    on_ranks(2, undisturbed, tmp_path / "undisturbed")
    (script := tmp_path / "dying.py").write_text(DYING)
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        script,
        EXAMPLES / "data_parallel.py",
        "resumed",
    ]
    variables = os.environ | {key: environment(0, 2, 0)[key] for key in ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS")}
    run = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS)
    assert run.returncode == 0 and "exitcode: -9" in run.stderr, run.stderr
    assert [line.partition(":")[0] for line in run.stdout.splitlines()] == ["step 5", "step 10", "step 12"]
    resumed, expected = (record.read(tmp_path / name).tensors for name in ("resumed", "undisturbed"))
    names = [name for name in expected if not name.startswith("rng")]
    assert len(names) > 10 and all(resumed[name].equal(expected[name]) for name in names)


def test_plain_python_is_a_world_of_one(tmp_path):
    command = [sys.executable, EXAMPLES / "data_parallel.py", "--steps=2"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=SECONDS).startswith("step 2: loss")


def pipeline():
    return runpy.run_path(EXAMPLES / "pipeline.py")["train"](10)


def test_the_pipeline_example_learns(on_ranks):
    first, second = on_ranks(2, pipeline)
    assert first == second < 0.3


def losing_a_rank(how):
    rank, x = distributed.get_rank(), to_global(torch.ones(3), placement("cpu", [0, 1]), sbp.partial_sum)
    if rank == 1:
        os.kill(os.getpid(), how)
    with pytest.raises(RuntimeError) as error:
        to_global(x, sbp=sbp.broadcast) if rank == 0 else to_global(torch.ones(1), placement.all("cpu"), sbp.broadcast)
    return str(error.value)


def joining():
    placement.all("cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("how", "message"), [("SIGKILL", "Connection"), ("SIGSTOP", "Timed out waiting 5000ms")])
def test_the_others_fail_when_a_rank_dies_or_freezes(how, message):
    world = World(3, FUSELINE_TIMEOUT="5")
    try:
        # The ranks meet under the same time-out, so all must have finished their imports.
        world.run(is_ready)
        world.run(joining)
        world.send(losing_a_rank, getattr(signal, how))
        assert message in world.receive(0)
        assert world.receive(2)
    finally:
        world.close()


def is_ready():
    return True
