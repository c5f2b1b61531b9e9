"""Other people's files: `python benchmarks/model_files.py [NAME ...]`, or `... torchscript FILE SHAPE`.

Each network is written by both of PyTorch's exporters, and compared with ONNX Runtime. The two published ones need timm
and transformers, and are downloaded.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import public_networks as public
import torch
from monai.networks import nets

import fuseline
from fuseline.tools.names import parse_shape
from fuseline.tools.runtimes import RUNTIMES
from fuseline.tools.timing import favour_peers, race
from fuseline.tools.verify import relative_error


def timm_resnet18():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


VOLUME, PICTURE = (1, 1, 64, 64, 64), (1, 3, 224, 224)
NETWORKS = {
    "UNet": (public.unet, VOLUME),
    "DynUNet": (public.dynunet, VOLUME),
    "BasicUNet": (public.basic_unet, VOLUME),
    "SegResNet": (public.segresnet, VOLUME),
    "AttentionUnet": (partial(nets.AttentionUnet, 3, 1, 4, (16, 32, 64, 128), (2, 2, 2)), VOLUME),
    "VNet": (public.vnet, (1, 1, 32, 32, 32)),
    "HighResNet": (partial(nets.HighResNet, 3, 1, 4), (1, 1, 32, 32, 32)),
    "DenseNet": (public.densenet121, VOLUME),
    "ResNet": (public.resnet18, (1, 1, 32, 32, 32)),
    "timm/resnet18.a1_in1k": (timm_resnet18, PICTURE),
    "microsoft/resnet-50": (public.resnet50, PICTURE),
}


def compare(name, folder):
    build, shape = NETWORKS[name]
    torch.manual_seed(0)
    module, x, path = build().eval(), torch.randn(shape), Path(folder) / "model.onnx"
    for dynamo in (False, True):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), path, dynamo=dynamo, verbose=False)
        model, (expected, *_) = fuseline.load(path), RUNTIMES["onnxruntime"](str(path), 2)([x.numpy()])
        error, report = relative_error(model(x.numpy()), expected), fuseline.explain(model, x)
        share = sum(fallback.measured_seconds for fallback in report.fallbacks) / report.measured_seconds
        print(f"{name}, {'dynamo' if dynamo else 'legacy'}: {error:.1e} from ONNX Runtime, {share:.1%} in fallbacks")


def torchscript(path, shape):
    favour_peers()
    model, module, x = fuseline.load(path), torch.jit.load(path, "cpu").eval(), torch.rand(parse_shape(shape))
    with torch.no_grad():
        error, times = (
            relative_error(model(x), module(x)),
            race({"ours": lambda: model(x), "own": lambda: module(x)}, range(3)),
        )
    print(f"{error:.1e} from PyTorch; {times['ours']:.2f} s against {times['own']:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["torchscript"]:
        torchscript(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as directory:
            for network in sys.argv[1:] or NETWORKS:
                compare(network, directory)
