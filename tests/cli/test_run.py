"""`fuseline run`, in real processes. PyTorch takes seconds to import, so each program checks several things."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
import torch
from support import import_monai
from torch import nn

from fuseline.frontends.pytorch import networks
from fuseline.tools.unchanged.journal import Note, closing_line

RUN = [sys.executable, "-m", "fuseline", "run"]
NO_PYTORCH = "Fuseline compiled nothing: the program did not import PyTorch.\n"
posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no such signals or scripts")

COMMON = """
import copy, io, torch
from torch import nn

from fuseline.ir.program import Launch
from fuseline.runtime.runner import recording

def launches(function, *arguments):
    with recording() as events:
        function(*arguments)
    return sum(isinstance(event.instruction, Launch) for event in events)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv3d(2, 4, 1), nn.Conv3d(4, 2, 1)

    def forward(self, x):
        return self.last(self.first(x).relu())

def named(name):
    return type(name, (Net,), {})()

x = torch.randn(1, 2, 4, 4, 4)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("common.py").write_text(COMMON)


def finish(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def closing_line_of(program, *command):
    """The program makes its own assertions."""
    Path("program.py").write_text("from common import *\n" + textwrap.dedent(program))
    finished = finish(*RUN, *command, "program.py")
    assert finished.returncode == 0, finished.stderr
    return finished.stderr.splitlines()[-1]


@pytest.mark.parametrize("target", [["tools/show.py"], ["-m", "tools.show"], ["tools"]], ids=" ".join)
def test_a_program_sees_what_it_sees_under_python(target, monkeypatch):
    Path("tools").mkdir()
    Path("sitecustomize.py").write_text("print('the site has its own start-up')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    for name in ("show.py", "__main__.py"):
        Path("tools", name).write_text(
            "import sys\n"
            "print(sys.argv, sys.path, __name__, __file__, input())\n"
            "print(sorted(set(sys.modules) - {'atexit', '__future__'}))\n"
            "1 / 0"
        )
    arguments = [*target, "--help", "--", "-m", "", "a b", "--json"]
    plain, ours = (finish(*start, *arguments, input="typed\n") for start in ([sys.executable], RUN))
    # The command itself is a Python process of that site too.
    assert ours.stdout.endswith(plain.stdout) and "start-up" in plain.stdout
    assert (ours.returncode, ours.stderr) == (1, plain.stderr + NO_PYTORCH)


@pytest.mark.parametrize(("ending", "status", "text"), [("sys.exit('why')", 1, "why\n"), ("os._exit(7)", 7, "")])
def test_the_exit_status_is_the_programs(ending, status, text, monkeypatch):
    (temporary := Path("temporary").resolve()).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    finished = finish(*RUN, "python", "-c", f"import os, sys; {ending}")
    assert (finished.returncode, finished.stdout, finished.stderr) == (status, "", text + NO_PYTORCH)
    assert not list(temporary.iterdir())


def test_the_closing_line_is_last_and_comes_before_the_exit():
    with Path("log").open("w") as log:
        subprocess.run([*RUN, "python", "-c", "print('result')"], stdout=log, stderr=log, check=True)
    assert Path("log").read_text() == "result\n" + NO_PYTORCH


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_signal_ends_the_program_as_it_would(name):
    Path("wait.py").write_text(
        "import signal, time\nsignal.signal(2, signal.default_int_handler)\nprint(flush=True)\ntime.sleep(60)"
    )
    pipe, number = subprocess.PIPE, getattr(signal, name)
    with subprocess.Popen([*RUN, "wait.py"], stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, number)
        errors = process.stderr.read()
    assert process.returncode == -number and errors.endswith(NO_PYTORCH)
    assert errors.count("KeyboardInterrupt") == (name == "SIGINT")


@posix
def test_a_command_that_is_not_python_runs_too():
    Path("job").write_text("#!/bin/sh\nyes $1 | head -1; exit 3")
    Path("job").chmod(0o755)
    finished = finish(*RUN, "job", "word")
    assert (finished.returncode, finished.stdout) == (3, "word\n")
    assert finished.stderr.startswith("Fuseline compiled nothing: the program started no Python")


@posix
def test_another_environment_runs_as_it_is_and_is_named():
    venv.create("other", symlinks=True)
    Path("torch.py").write_text("")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = finish(*RUN, "other/bin/python", "-c", "import torch", env=environment)
    assert finished.returncode == 0 and "other/bin/python has no Fuseline" in finished.stderr


@pytest.mark.parametrize(
    ("target", "message"),
    [(["absent.py"], "there is no file 'absent.py'"), (["-m", "absent"], "has no module 'absent'; install")],
)
def test_a_missing_program_is_named(target, message):
    finished = finish(*RUN, *target, env=os.environ | {"COLUMNS": "500"})
    assert finished.returncode == 2 and message in finished.stderr and "compiled" not in finished.stderr


def test_networks_are_compiled_and_nothing_else():
    line = closing_line_of("""
        import traceback, warnings

        class PerceptualLoss(nn.Module):
            def __init__(self):
                super().__init__()
                self.features = named("Features")

            def forward(self, x):
                return self.features(x).square().mean()

        class System(nn.Module):
            def __init__(self):
                super().__init__()
                self.network, self.loss = nn.DataParallel(Net()), PerceptualLoss()

            def forward(self, x):
                return self.loss(self.network(x))

        warnings.filterwarnings("error", "Fuseline")
        system = System()
        network, keys = system.network.module, list(system.state_dict())
        assert launches(lambda: system(x).backward()) and list(system.state_dict()) == keys
        assert not launches(system.loss, x) and not launches(system.loss.forward, x)

        # New weights are used, in the network and in a copy of it.
        other = Net()
        network.load_state_dict(other.state_dict())
        expected = nn.functional.conv3d(x, *other.first.parameters()).relu()
        expected = nn.functional.conv3d(expected, *other.last.parameters())
        torch.testing.assert_close(network(x), expected)
        torch.save(network, "whole.pt")
        assert b"fuseline" not in open("whole.pt", "rb").read()
        assert launches(torch.load("whole.pt", weights_only=False), x)

        replaced = named("Replaced")
        replaced.forward = lambda x: replaced.first(x)
        assert not launches(replaced, x) and not launches(named("Double").double(), x.double())
        try:
            nn.MSELoss()(x, None)
        except AttributeError:
            assert "fuseline/frontends" not in traceback.format_exc()

        from torch._dynamo.utils import counters
        assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 2
    """)
    assert line == (
        "Fuseline compiled Net (2 of them); left PerceptualLoss to PyTorch (a loss or a metric); "
        "left Replaced to PyTorch (its forward has been replaced); "
        "left Double to PyTorch (in float64, and the kernels take float32)."
    )


def test_a_monai_bundle_trains():
    import_monai()
    item = "${'image': torch.randn(1, 8, 8, 8), 'label': torch.zeros(1, 8, 8, 8)}"
    network = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": [4, 8], "strides": [2]}
    bundle = {
        "imports": ["$import torch"],
        "network": {"_target_": "UNet", **network},
        "smooth": {"_target_": "GaussianSmoothd", "keys": "image", "sigma": 1},
        "dataset": {"_target_": "Dataset", "data": [item, item], "transform": "@smooth"},
        "loader": {"_target_": "DataLoader", "dataset": "@dataset", "num_workers": 1},
        "loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
        "inferer": {"_target_": "SimpleInferer"},
        "run": "$[@loss(@inferer(batch['image'], @network), batch['label']).backward() for batch in @loader]",
    }
    Path("train.json").write_text(json.dumps(bundle))
    program = "import monai.bundle\nassert launches(lambda: monai.bundle.run(config_file='train.json'))"
    assert closing_line_of(program) == "Fuseline compiled UNet."


@pytest.mark.slow
def test_other_ways_to_call_and_to_copy_a_network():
    line = closing_line_of("""
        import fuseline

        direct = named("Direct")
        assert launches(direct.forward, x) and launches(direct.forward, x) == launches(direct, x)

        class Coder(Net):
            def encode(self, x):
                return self.first(x)

        assert launches(Coder().encode, x)

        average, shallow = copy.deepcopy(direct), copy.copy(direct)
        assert launches(average, x)
        assert launches(shallow, x) and shallow.forward.__self__ is shallow

        frozen = fuseline.compile(named("Frozen").eval(), freeze=True)
        assert launches(frozen, x) and not frozen(x).requires_grad
        assert not launches(fuseline.uncompile(direct), x)
        assert fuseline.verify(named("Verified"), x).passed

        hooked, seen = named("Hooked"), []
        hooked.first.register_forward_hook(lambda *_: seen.append(1))
        assert launches(hooked, x) and seen == [1]

        class Odd(Net):
            def modules(self):
                raise NotImplementedError

        assert not launches(Odd(), x)
        assert not launches(getattr, nn.utils.parametrizations.weight_norm(nn.Conv3d(2, 2, 1)), "weight")

        class StandIn(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = named("Inner")

            def __setattr__(self, name, value):
                setattr(self.inner, name, value) if name == "forward" else super().__setattr__(name, value)

            def forward(self, x):
                return self.inner(x)

        assert launches(StandIn(), x)

        # As Lightning runs a step.
        system = nn.ModuleDict({"network": named("Stepped")})
        system.forward = lambda x: system.network(x)
        assert launches(nn.DataParallel(system), x)

        lazy = nn.LazyConv3d(3, 1)
        lazy(x)
        assert launches(lazy, x)

        moved = named("Moved")
        assert launches(moved, x)
        moved.to("meta")(x.to("meta"))
        assert "forward" not in vars(moved)
    """)
    assert line.startswith("Fuseline compiled Direct (3 of them), Conv3d, Frozen")


@pytest.mark.slow
def test_networks_that_are_made_for_each_step_are_not_traced_for_each():
    closing_line_of("""
        layers = nn.Sequential(nn.Conv3d(2, 2, 1), nn.ReLU(), nn.Conv3d(2, 2, 1))
        network = Net()
        network(x)
        for _ in range(10):
            layers[:2](x), copy.deepcopy(network)(x)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 6
        lasting = Net()
        assert [launches(lasting, x) for _ in range(25)][-1]
    """)


@pytest.mark.slow
def test_what_pytorch_compiles_or_exports_is_left_to_it():
    line = closing_line_of("""
        graphs = []

        def backend(module, inputs):
            graphs.append(module)
            return module.forward

        for _ in range(10):
            assert not launches(torch.compile(named("Theirs"), backend=backend, fullgraph=True), x)
            torch.compiler.reset()
        method, within = named("Method"), named("Within")
        method.compile(backend=backend)
        assert not launches(method, x)
        assert not launches(torch.compile(lambda x: within(x) + 1, backend=backend), x)
        assert len(graphs) == 12
        assert not launches(torch.export.export, named("Exported"), (x,))
        assert not launches(lambda: torch.save((graph := torch.fx.symbolic_trace(Net()), graph(x)), "graph.pt"))
        assert not launches(lambda: torch.jit.trace(named("Script"), x)(x))
        with torch.autocast("cpu"):
            assert not launches(named("Cast"), x)
    """)
    assert line.startswith("Fuseline compiled nothing: left Theirs and Method to PyTorch (the program gave it to torch")
    assert "(TorchScript)" in line and "left Cast to PyTorch (under autocast" in line


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=posix)])
def test_child_processes_compile_too_but_for_data_loading(method):
    line = closing_line_of(f"""
        class Denoised(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return launches(named("Denoiser"), x)

        def work(rank):
            assert launches(Net(), x)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
            assert not any(torch.utils.data.DataLoader(Denoised(), num_workers=1, multiprocessing_context={method!r}))
    """)
    assert line == "Fuseline compiled Net (2 of them); left Denoiser to PyTorch (part of data loading)."


@pytest.mark.slow
def test_each_rank_of_torchrun_compiles():
    program = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(Net())
        for _ in range(2):
            assert launches(lambda: model(x).sum().backward())
        torch.distributed.destroy_process_group()
    """
    line = closing_line_of(program, "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    assert line == "Fuseline compiled Net (2 of them)."


@pytest.mark.parametrize(
    ("name", "is_network"),
    [
        *((name, False) for name in ("VGGLoss", "LossNetwork", "LPIPS", "SetCriterion", "BlurTransform")),
        *((name, True) for name in ("SpatialTransformer", "ModelWithLoss", "LosslessCoder", "MetricNet", "UNet")),
    ],
)
def test_a_class_tells_its_purpose_by_its_name(name, is_network):
    heir = type("Heir", (type(name, (nn.Module,), {}),), {})
    assert (networks.other_purpose(heir()) is None) == is_network


def test_fixed_filters_and_linear_layers_make_no_network():
    def has_convolutions(module):
        return bool(list(networks.convolution_weights(module)))

    assert not has_convolutions(nn.Conv3d(3, 3, 3, groups=3).requires_grad_(False))
    assert not has_convolutions(nn.Linear(3, 3)) and not has_convolutions(nn.ParameterList([torch.ones(1, 4, 4)]))
    assert has_convolutions(nn.Conv1d(2, 3, 3).requires_grad_(False)) and has_convolutions(nn.LazyConv2d(3, 3))
    assert has_convolutions(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)))


def test_the_closing_line_stays_short():
    notes = [Note("compiled", name, "") for name in "ABCDEFA"] + [Note("left", name, "on a GPU") for name in "AGG"]
    expected = "Fuseline compiled A (2 of them), B, C, D and 2 more; left G to PyTorch (on a GPU)."
    assert closing_line(notes) == expected
    assert "called no network" in closing_line([Note("python", "", ""), Note("torch", "", "")])
