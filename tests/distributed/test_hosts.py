"""Two hosts, as network namespaces with a slow link between them."""

import runpy
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from ranks import SECONDS

from fuseline import record

ROOT = Path(__file__).parents[2]
TIMEOUT, STEPS = 30, 15
# A rank's time to raise the error and exit, and torchrun's to notice.
GRACE = 15
PAUSING = """
import runpy, sys, time
from pathlib import Path

example = runpy.run_path(sys.argv[1])

def load(step):
    if step == int(sys.argv[4]):
        print("pausing", flush=True)
        time.sleep(2)
    return example["own_planes"](step)

example["train"](Path(sys.argv[2]), int(sys.argv[3]), load)
"""


@pytest.fixture
def hosts():
    with ExitStack() as undo:
        try:
            both = undo.enter_context(runpy.run_path(ROOT / "benchmarks/two_hosts.py")["two_hosts"](100e6))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', None) or error}")
        yield both


@pytest.mark.slow
def test_training_survives_a_killed_host_and_a_dropped_link_with_the_same_bits(hosts, tmp_path):
    (script := tmp_path / "pausing.py").write_text(PAUSING)

    def run(name, pause=0, fault=None):
        """The first host's steps, or for a fault its error."""
        arguments = [script, ROOT / "examples/split_volume.py", tmp_path / name, str(STEPS), str(pause)]
        limit = {"FUSELINE_TIMEOUT": str(TIMEOUT if fault else SECONDS)}
        with (log := tmp_path / "errors").open("w") as errors:
            first = hosts[0].start(arguments, limit, stdout=subprocess.PIPE, stderr=errors, text=True)
            second = hosts[1].start(arguments, limit, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with first, second, ExitStack() as undo:
            for host in hosts:
                undo.callback(host.kill)
            if not fault:
                lines = first.communicate(timeout=SECONDS)[0].splitlines()
                assert first.returncode == second.wait(SECONDS) == 0, log.read_text()
                return [line.split(": loss ") for line in lines]
            assert "pausing\n" in first.stdout, log.read_text()
            fault()
            assert first.wait(TIMEOUT + GRACE) != 0
            return log.read_text()

    (_, early), *_, (_, late) = run("undisturbed")
    assert float(late) < float(early)
    assert "Connection" in run("resumed", 8, hosts[1].kill)
    assert f"Timed out waiting {TIMEOUT}000ms" in run("resumed", 13, lambda: hosts[1].set_link("down"))
    hosts[1].set_link("up")
    assert run("resumed") == [["step 15", late]]
    resumed, expected = (record.read(tmp_path / name).tensors for name in ("resumed", "undisturbed"))
    names = [name for name in expected if not name.startswith("rng")]
    assert len(names) > 10 and all(resumed[name].equal(expected[name]) for name in names)
