"""Times whole processes that load an ONNX file and answer once: `python benchmarks/start_up.py [WORKLOAD ...]`.

It then compares later calls with those of `compile(freeze=True)`. It needs Linux, ONNX Runtime and OpenVINO.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy
import torch

import fuseline
from fuseline.tools.subjects import Subject
from fuseline.tools.timing import race

ROUNDS = 15
LOADERS = {
    "fuseline": "import fuseline; model = fuseline.load(path); call = lambda: model(x)",
    "onnxruntime": "import onnxruntime; session = onnxruntime.InferenceSession(path)\n"
    "call = lambda: session.run(None, {session.get_inputs()[0].name: x})",
    "openvino": "import openvino; settings = {'CACHE_DIR': path + '.cache', 'INFERENCE_PRECISION_HINT': 'f32'}\n"
    "model = openvino.Core().compile_model(path, 'CPU', settings); call = lambda: model(x)",
}
PROGRAM = """
import sys, time, numpy
path = sys.argv[1]; x = numpy.load(path + ".npy")
{}
start = time.perf_counter(); call(); print(time.perf_counter() - start)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def process(loader: str, path: Path, cache: Path) -> tuple[float, float, float]:
    """Seconds from launch to exit, seconds in the call, and peak megabytes."""
    command, start = [sys.executable, "-c", PROGRAM.format(LOADERS[loader]), path], time.perf_counter()
    call, kibibytes = subprocess.check_output(command, env=os.environ | {"FUSELINE_CACHE": str(cache)}).split()
    return time.perf_counter() - start, float(call), int(kibibytes) * 1024 / 1e6


def measure(name: str, folder: Path) -> None:
    instance, path = Subject(name).build(), folder / f"{name}.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(instance.model.eval(), (instance.x,), path, dynamo=False)
    numpy.save(f"{path}.npy", x := instance.x.numpy())
    samples = defaultdict(list)
    for number in range(1 + ROUNDS):
        for loader in LOADERS:
            samples[loader].append(process(loader, path, folder / name))
        if number < 3:
            samples["fuseline, empty cache"].append(process("fuseline", path, folder / f"{name} {number}"))
    for loader, rows in samples.items():
        whole, call, megabytes = map(statistics.median, zip(*rows[loader in LOADERS :], strict=True))
        print(f"{name}, {loader}: {whole:.3f} s, of which {call:.3f} s in the first call; {megabytes:.0f} MB")
    loaded, frozen = fuseline.load(path), fuseline.compile(instance.model, freeze=True)
    later = race({"loaded": lambda: loaded(x), "frozen": lambda: frozen(instance.x)}, range(41))
    print(f"{name}, later calls: " + ", ".join(f"{seconds * 1e3:.1f} ms {kind}" for kind, seconds in later.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for workload in sys.argv[1:] or ("resnet3d", "unet3d"):
            measure(workload, Path(directory))
