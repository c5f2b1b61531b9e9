"""Other people's networks, as PyTorch's two exporters write them."""

import runpy
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy
import pytest
import torch
from nibabel.processing import conform
from onnx_support import assert_as_onnx_runtime, assert_close, export, random
from support import import_monai, randomized

import fuseline
from fuseline.ir.kernels import Attend
from fuseline.scans import Segmenter

nets = import_monai().networks.nets
MESHNET = Path(__file__).parents[2] / "examples/meshnet.onnx"
BRAIN = Path(nibabel.__file__).parent / "tests/data/anatomical.nii"
NETWORKS = {
    "UNet": lambda: nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1),
    "SegResNet": lambda: nets.SegResNet(3, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)),
    "DynUNet": lambda: nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 8, 16]),
    "BasicUNet": lambda: nets.BasicUNet(3, 1, 2, (4, 4, 8, 8, 16, 4)),
    "AttentionUnet": lambda: nets.AttentionUnet(3, 1, 2, (4, 8, 16), (2, 2)),
    "VNet": lambda: nets.VNet(3, 1, 2),
    "HighResNet": lambda: nets.HighResNet(3, 1, 2),
    "DenseNet": lambda: nets.DenseNet(3, 1, 2, 8, 4, (4, 2)),
    "ResNet": lambda: nets.resnet10(spatial_dims=3, n_input_channels=1, num_classes=3, widen_factor=0.125),
}
QUICK = ("SegResNet", "DenseNet")


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in NETWORKS])
def test_monai(name, dynamo, tmp_path):
    module, x = randomized(NETWORKS[name]()), random(1, 1, 32, 32, 32)
    path = export(module, (torch.from_numpy(x),), tmp_path / "m.onnx", dynamo=dynamo, input_names=["x"])
    assert_as_onnx_runtime(path, {"x": x}, tolerance=1e-4)
    if name in ("UNet", "SegResNet") and not (dynamo and name == "SegResNet"):
        other = torch.randn(2, 1, 16, 24, 32)
        assert_close(fuseline.load(path)(other.numpy()), module(other).detach().numpy(), 1e-4)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 13), (True, 18), (True, 21)])
def test_opsets_and_dynamic_axes(dynamo, opset, tmp_path):
    axes = (
        {"dynamic_shapes": [{2: "depth", 3: "height"}]}
        if dynamo
        else {"dynamic_axes": {"x": {2: "depth", 3: "height"}}}
    )
    module, example = randomized(NETWORKS["SegResNet"]()), (torch.randn(1, 1, 8, 8, 8),)
    path = export(module, example, tmp_path / "m.onnx", dynamo=dynamo, opset_version=opset, input_names=["x"], **axes)
    assert_as_onnx_runtime(path, {"x": random(1, 1, 12, 6, 8)}, tolerance=1e-4)


def test_a_trained_meshnet_on_a_real_brain(tmp_path):
    import onnx

    brain = nibabel.load(BRAIN).get_fdata(dtype=numpy.float32)
    model, x = onnx.load(MESHNET), numpy.ascontiguousarray(brain[None, None] / brain.max())
    # ONNX Runtime holds a file to its declared size.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    assert_as_onnx_runtime(model, {model.graph.input[0].name: x}, tolerance=1e-4)
    assert fuseline.verify(MESHNET, x)


@pytest.mark.without_kernels
def test_the_example_takes_nan_for_background_and_drops_a_unit_axis(tmp_path):
    brain = nibabel.load(BRAIN)
    voxels = brain.get_fdata(dtype=numpy.float32).clip(0)
    masked = numpy.where(voxels > 0, voxels, numpy.nan)
    nibabel.save(nibabel.Nifti1Image(masked[..., None], brain.affine), tmp_path / "t1.nii")
    scan = runpy.run_path(MESHNET.with_suffix(".py"))["read"](tmp_path / "t1.nii")
    assert numpy.isnan(masked).any() and numpy.array_equal(scan.affine, brain.affine)
    assert numpy.array_equal(scan.dataobj, voxels)


@pytest.mark.without_kernels
@pytest.mark.parametrize(
    ("voxels", "output", "message"),
    [
        (random(4, 4, 4, 2), "labels.nii", "its shape is (4, 4, 4, 2)"),
        (numpy.ones((4, 4, 4)), "labels.nii", "it is blank"),
        (random(4, 4, 4), "nowhere/labels.nii", "in a folder that exists"),
        (random(4, 4, 4), "labels.txt", "name a .nii"),
    ],
)
def test_the_example_refuses_what_it_cannot_segment_or_write(voxels, output, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["meshnet.py", "t1.nii", "--output", output])
    nibabel.save(nibabel.Nifti1Image(voxels, numpy.eye(4)), "t1.nii")
    with pytest.raises(SystemExit):
        runpy.run_path(MESHNET.with_suffix(".py"))["main"]()
    assert message in capsys.readouterr().err


@pytest.mark.without_kernels
def test_an_onnx_file_in_place_of_an_nnunet_is_sent_to_load():
    with pytest.raises(FileNotFoundError, match=r"meshnet\.onnx is a file; name a trained nnU-Net.*fuseline\.load"):
        Segmenter.from_nnunet(MESHNET)


@pytest.mark.slow
def test_the_example_finds_both_tissues_in_a_piece_of_a_real_brain(tmp_path):
    example = MESHNET.with_suffix(".py")
    subprocess.run([sys.executable, example, BRAIN, "--output", tmp_path / "labels.nii.gz"], check=True)
    assert (tmp_path / "labels.png").read_bytes().startswith(b"\x89PNG")
    labels = nibabel.load(tmp_path / "labels.nii.gz")
    voxels = conform(nibabel.load(BRAIN), order=1, orientation="LIA").get_fdata()
    white, grey = (voxels[numpy.asarray(labels.dataobj) == label] for label in (1, 2))
    assert min(white.size, grey.size) > 500
    assert white.mean() > grey.mean(), "white matter is the brighter in a T1 scan"


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv3d(6, 6, 3, padding=2, dilation=2, groups=2), torch.nn.Conv3d(6, 2, 1)
        self.block = import_monai().networks.blocks.TransformerBlock(6, 10, 2)

    def forward(self, x):
        return self.last(x + self.block(self.first(x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize("opset", [13, 17])
def test_layer_norm_linear_layers_and_attention_between_convolutions(opset, tmp_path):
    x = random(2, 6, 3, 4, 5)
    options = {"opset_version": opset, "input_names": ["x"]}
    ran = assert_as_onnx_runtime(
        export(randomized(Mixer()), (torch.tensor(x),), tmp_path / "m.onnx", **options), {"x": x}
    )
    assert len(ran.kernels(Attend)) == 1


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_in_windows_with_a_bias_and_a_mask(dynamo, tmp_path):
    module = randomized(nets.swin_unetr.WindowAttention(6, 2, (2, 3, 3), qkv_bias=True))
    inputs = {"x": random(6, 18, 6), "mask": random(3, 18, 18)}
    path = export(
        module, tuple(map(torch.tensor, inputs.values())), tmp_path / "m.onnx", dynamo=dynamo, input_names=list(inputs)
    )
    assert len(assert_as_onnx_runtime(path, inputs).kernels(Attend)) == 1
