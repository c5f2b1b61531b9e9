"""What the commands need before they know whether they need PyTorch."""

from pathlib import Path

WORKLOAD_NAMES = ("resnet3d", "unet3d", "resnet18", "mobilenet_v2")
OURS, EAGER = "fuseline", "eager"
PEERS = (EAGER, "channels-last", "inductor", "onnxruntime", "openvino")
CALIBRATION_SECONDS = 100


class SubjectError(ValueError):
    """The user named a model or an input that cannot be measured."""


def is_model_file(name: str) -> bool:
    """As opposed to a workload, or a callable that builds a module."""
    path = Path(name)
    is_file = path.suffix.lower() in (".onnx", ".pt", ".pt2") or (path.suffix != ".py" and path.is_file())
    return is_file and name not in WORKLOAD_NAMES


def parse_shape(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise SubjectError(f"{text!r} is not a shape; give positive sizes with commas, as in 4,1,32,32,32")
    return tuple(map(int, parts))
