"""Times whole processes that segment a scan, and takes their peak memory. It needs Linux.

python benchmarks/whole_scans.py peers [MODEL SCAN]   against nnunetv2, alone and with OpenVINO as its network
python benchmarks/whole_scans.py length               one scan, and one ten times as long
python benchmarks/whole_scans.py monai                streamed labels against the argmax of MONAI's logits
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import nnunet_cases

BODY = nnunet_cases.Case(
    shape=(512, 512, 96),
    voxel=(0.8, 0.8, 2.5),
    spacing=(1.5, 1.5, 1.5),
    patch=(128, 128, 128),
    features=(32, 64, 128, 256, 320, 320),
    depth=2,
    classes=25,
    old_plans=True,
    reader="NibabelIOWithReorient",
)
FUSELINE = """
from fuseline.cli import application
application(["segment", *sys.argv[1:]], standalone_mode=False)
"""
# In one process, which spares it its workers' start and memory.
NNUNET = """
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
predictor.initialize_from_trained_model_folder(sys.argv[1], [0])
{}
predictor.predict_from_files_sequential([[sys.argv[2]]], [sys.argv[3].removesuffix(".nii.gz")])
"""
OPENVINO = """
import os, openvino
folder = os.path.dirname(sys.argv[3])
if not os.path.exists(path := folder + "/network.onnx"):
    window = torch.zeros(1, 1, *predictor.configuration_manager.patch_size)
    torch.onnx.export(predictor.network.eval(), (window,), path, dynamo=False)
compiled = openvino.Core().compile_model(path, "CPU", {"CACHE_DIR": folder, "INFERENCE_PRECISION_HINT": "f32"})
predictor.network.forward = lambda x: torch.from_numpy(compiled(x.numpy(), share_outputs=True)[0])
if sys.argv[2] == "prepare":
    sys.exit()
"""
WINDOWS = """
import numpy, torch
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv3d(8, 105, 1))
arguments = torch.randn(1, 1, 256, 256, 256), 64, 1, network, 0.25, "gaussian"
with torch.no_grad():
    if sys.argv[1] == "monai":
        from monai.inferers import sliding_window_inference
        labels = sliding_window_inference(*arguments).argmax(1, keepdim=True)
    else:
        from fuseline.scans import sliding_window_inference
        labels = sliding_window_inference(*arguments, labels=True)
numpy.save(sys.argv[2], labels.byte().numpy())
"""


def process(name: str, program: str, *arguments: object) -> None:
    peak = 'print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])'
    command, start = [sys.executable, "-c", f"import sys\n{program}\n{peak}", *map(str, arguments)], time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True)
    if output.returncode:
        sys.exit(output.stderr)
    if name:
        print(f"{name}: {time.perf_counter() - start:.1f} s, {int(output.stdout.split()[-1]) >> 10} MiB", flush=True)


def report_agreement(ours: numpy.ndarray, theirs: numpy.ndarray) -> None:
    print(f"  {(ours != theirs).sum():,} of {ours.size:,} voxels differ, and {(ours == theirs).mean():.4%} agree")


def peers(folder: Path, model: object = None, scan: object = None) -> None:
    if model is None:
        model, (scan,) = nnunet_cases.write_case(BODY, folder)
    ours, theirs = folder / "ours.nii.gz", folder / "theirs.nii.gz"
    process("", NNUNET.format(OPENVINO), model, "prepare", theirs)
    process("fuseline, its first run", FUSELINE, model, scan, ours)
    for name, network in ("nnunetv2 with OpenVINO", OPENVINO), ("nnunetv2", ""):
        process(name, NNUNET.format(network), model, scan, theirs)
        process("fuseline", FUSELINE, model, scan, ours)
        report_agreement(*(numpy.asarray(nibabel.load(path).dataobj) for path in (ours, theirs)))


def length(folder: Path) -> None:
    """With a narrow network, so that all else weighs the more."""
    model, (short,) = nnunet_cases.write_case(replace(BODY, features=(8, 16), depth=1), folder)
    image, long = nibabel.load(short), folder / "long.nii.gz"
    nibabel.save(nibabel.Nifti1Image(numpy.tile(image.dataobj, 10), image.affine), long)
    for name, scan in ("", short), ("96 slices, 32 windows", short), ("960 slices, 384 windows", long):
        process(name, FUSELINE, model, scan, folder / "labels.nii.gz")


def monai(folder: Path) -> None:
    for name in ("fuseline", "monai", "fuseline"):
        process(name, WINDOWS, name, folder / name)
    report_agreement(*(numpy.load(folder / f"{name}.npy") for name in ("fuseline", "monai")))


if __name__ == "__main__":
    if not (benchmark := {each.__name__: each for each in (peers, length, monai)}.get("".join(sys.argv[1:2]))):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        benchmark(Path(directory), *sys.argv[2:])
