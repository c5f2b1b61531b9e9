"""What `plans.json` and `dataset.json` say about one configuration, as plain data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf, isfinite, prod
from pathlib import Path
from typing import Any, NamedTuple

from fuseline.ir.terms import Shape
from fuseline.scans.nnunet.network import ACTIVATIONS, Architecture
from fuseline.scans.resampling import Resampler

SCHEMES = (
    "CTNormalization",
    "ZScoreNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
    "NoNormalization",
)
_NETWORKS = {"PlainConvUNet": False, "ResidualEncoderUNet": True}
_READERS = (
    "SimpleITKIO",
    "SimpleITKIOWithReorient",
    "NibabelIO",
    "NibabelIOWithReorient",
    "NaturalImage2DIO",
    "Tiff3DIO",
)
_NO_RESAMPLING = "no_resampling_hack"
_NORMS = [f"{kind}Norm{axes}d" for kind in ("Instance", "Batch") for axes in (2, 3)]
# Whatever else is set changes the network in a way that we do not know.
_NETWORK_SETTINGS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage"),
    *("n_conv_per_stage_decoder", "conv_op", "conv_bias", "norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),
}


class UnsupportedError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, which Fuseline cannot build; use `fuseline run nnUNetv2_predict ...` for this model")


class Normalization(NamedTuple):
    scheme: str
    is_masked: bool
    """Whether only the voxels within the nonzero region are counted and changed."""
    mean: float = 0
    deviation: float = 1
    low: float = -inf
    high: float = inf


class Plans(NamedTuple):
    """Axes are the network's. A 2d configuration is one whose patch is one slice deep."""

    channel_names: tuple[str, ...]
    labels: dict[str, tuple[int, ...]]
    """By name, the values that a label or region is made of. Without the background."""
    regions: tuple[int, ...] | None
    """The value that each channel paints, if the channels are regions."""
    reader: str
    transpose: Shape
    """By the network's axis, the reader's."""
    spacing: tuple[float, ...]
    """Along the last axes. The others keep the scan's."""
    axes: int
    """Of the network's convolutions."""
    patch: Shape
    normalizations: tuple[Normalization, ...]
    for_scans: Resampler
    for_labels: Resampler
    for_logits: Resampler
    previous_stage: str | None
    architecture: Architecture

    @property
    def foreground(self) -> list[int]:
        return _foreground(self.labels)


def read_plans(folder: Path, configuration: str) -> Plans:
    plans, dataset = read_json(folder / "plans.json"), read_json(folder / "dataset.json")
    with understanding(folder / "dataset.json"):
        channels = dataset.get("channel_names") or dataset.get("modality") or dataset["channel_names"]
        names = tuple(str(name) for _, name in sorted(channels.items(), key=lambda entry: int(entry[0])))
        labels, regions = _labels(dataset)
    with understanding(folder / "plans.json"):
        own = _configuration(plans["configurations"], configuration)
        _known("preprocessor", own["preprocessor_name"], ["DefaultPreprocessor"])
        _known("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
        patch, spacing = _positive(own["patch_size"], int), _positive(own["spacing"], float)
        if len(patch) not in (2, 3) or len(spacing) != len(patch) or sorted(plans["transpose_forward"]) != [0, 1, 2]:
            raise ValueError("its patch_size, spacing and transpose_forward do not fit each other")
        previous, foreground = own.get("previous_stage"), len(_foreground(labels))
        inputs, outputs = len(names) + (foreground if previous else 0), len(regions) if regions else 1 + foreground
        patch = _three(patch)
        architecture = _architecture(own, inputs, outputs, len(spacing))
        if any(size % prod(steps) for size, *steps in zip(patch, *architecture.strides[1:], strict=True)):
            raise ValueError(f"its strides do not divide its patch_size, {own['patch_size']}")
        return Plans(
            channel_names=names,
            labels=labels,
            regions=regions,
            reader=_known("image reader", plans["image_reader_writer"], _READERS),
            transpose=tuple(plans["transpose_forward"]),
            spacing=() if own["resampling_fn_data"] == _NO_RESAMPLING else spacing,
            axes=len(spacing),
            patch=patch,
            normalizations=tuple(_normalization(plans, own, channel) for channel in range(len(names))),
            for_scans=_resampler(own, "data", (0, 1, 3)),
            for_labels=_resampler(own, "seg", (0, 1)) if previous else Resampler(0),
            for_logits=_resampler(own, "probabilities", (0, 1)),
            previous_stage=previous,
            architecture=architecture,
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong with its content."""
    try:
        yield
    except UnsupportedError as error:
        raise ValueError(f"{path} {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not as nnU-Net v2 writes it: {reason}") from None


def _known(kind: str, name: str, known: Sequence[str]) -> str:
    if name not in known:
        raise UnsupportedError(f"names the {kind} {name!r}")
    return name


def _positive(numbers: Sequence[Any], kind: type[Any]) -> tuple[Any, ...]:
    if not all(isfinite(number) and kind(number) > 0 for number in numbers):
        raise ValueError(f"{numbers} should be positive numbers")
    return tuple(map(kind, numbers))


def _three(sizes: Shape) -> Shape:
    return (1,) * (3 - len(sizes)) + sizes


def _foreground(labels: Mapping[str, tuple[int, ...]]) -> list[int]:
    return sorted({value for values in labels.values() for value in values} - {0})


def _labels(dataset: Mapping[str, Any]) -> tuple[dict[str, tuple[int, ...]], tuple[int, ...] | None]:
    listed = {name: values if isinstance(values, list) else [values] for name, values in dataset["labels"].items()}
    labels = {name: tuple(map(int, values)) for name, values in listed.items() if name != "ignore"}
    labels = {name: values for name, values in labels.items() if any(values)}
    if not labels or not 0 < min(_foreground(labels)) <= max(_foreground(labels)) < 1 << 16:
        raise ValueError("it needs labels from 1 to 65,535")
    if all(len(values) == 1 for values in labels.values()):
        # nnU-Net writes a channel's position, whatever the file calls it.
        positions = {value: position for position, value in enumerate(_foreground(labels), 1)}
        return {name: (positions[value],) for name, (value,) in labels.items()}, None
    order = tuple(map(int, dataset["regions_class_order"]))
    if len(order) != len(labels) or not 0 <= min(order) <= max(order) < 1 << 16:
        raise ValueError(f"its regions_class_order, {list(order)}, needs one label for each of {len(labels)} regions")
    return labels, order


def _configuration(configurations: Mapping[str, Any], name: str) -> dict[str, Any]:
    if name not in configurations:
        raise ValueError(f"it has no configuration {name!r}, or that inherits from itself")
    own, others = configurations[name], {other: each for other, each in configurations.items() if other != name}
    return _configuration(others, own["inherits_from"]) | own if "inherits_from" in own else dict(own)


def _normalization(plans: Mapping[str, Any], own: Mapping[str, Any], channel: int) -> Normalization:
    scheme = _known("normalisation", own["normalization_schemes"][channel], SCHEMES)
    if scheme != "CTNormalization":
        return Normalization(scheme, scheme == "ZScoreNormalization" and bool(own["use_mask_for_norm"][channel]))
    key = "foreground_intensity_properties_per_channel"
    known = plans.get(key, plans.get("foreground_intensity_properties_by_modality")) or plans[key]
    numbers = (known[str(channel)][name] for name in ("mean", "std", "percentile_00_5", "percentile_99_5"))
    return Normalization(scheme, False, *map(float, numbers))


def _resampler(own: Mapping[str, Any], role: str, orders: Sequence[int]) -> Resampler:
    functions = "resample_data_or_seg_to_shape", "resample_torch_fornnunet", _NO_RESAMPLING
    name, settings = _known("resampler", own[f"resampling_fn_{role}"], functions), own[f"resampling_fn_{role}_kwargs"]
    if name == _NO_RESAMPLING:
        return Resampler(0)
    if is_pytorch := name == "resample_torch_fornnunet":
        _known("resampling mode", settings.get("mode", "linear"), ["linear"])
        _known("resampling mode", settings.get("aniso_axis_mode", "nearest-exact"), ["nearest-exact"])
        if role == "seg" and settings.get("memefficient_seg_resampling"):
            raise UnsupportedError("resamples labels with memefficient_seg_resampling")
        order, across, separates = 1, 0, settings.get("force_separate_z")
    else:
        order, across = settings.get("order", 3), settings.get("order_z", 0)
        separates = settings.get("force_separate_z", False)
    if order not in orders or across not in (orders if role != "seg" else [0]):
        raise UnsupportedError(f"resamples {role} with order {order} and order_z {across}")
    return Resampler(order, across, separates, float(settings.get("separate_z_anisotropy_threshold", 3)), is_pytorch)


def _architecture(own: Mapping[str, Any], inputs: int, outputs: int, axes: int) -> Architecture:
    name, settings = _from_old_format(own) if "architecture" not in own else _from_new_format(own["architecture"])
    is_residual = _NETWORKS[_known("network", name, list(_NETWORKS))]
    for key, value in settings.items():
        if key not in _NETWORK_SETTINGS and value not in (None, False):
            raise UnsupportedError(f"gives its {name} {key}={value!r}")
    norm = _known("norm", _last_name(settings["norm_op"]), _NORMS)
    activation = _known("activation", _last_name(settings["nonlin"]), list(ACTIVATIONS))
    of_norm, of_activation = settings.get("norm_op_kwargs") or {}, settings.get("nonlin_kwargs") or {}
    stages = int(settings["n_stages"])

    def each(value: Any, count: int) -> list[Any]:
        if len(values := value if isinstance(value, list) else [value] * count) != count:
            raise ValueError(f"{value} should have {count} entries")
        return values

    def sizes(key: str) -> tuple[Shape, ...]:
        return tuple(_three(_positive(each(entry, axes), int)) for entry in each(settings[key], stages))

    return Architecture(
        inputs=inputs,
        outputs=outputs,
        features=_positive(each(settings["features_per_stage"], stages), int),
        kernels=sizes("kernel_sizes"),
        strides=sizes("strides"),
        depths=_positive(each(settings["n_blocks_per_stage" if is_residual else "n_conv_per_stage"], stages), int),
        decoder_depths=_positive(each(settings["n_conv_per_stage_decoder"], stages - 1), int),
        is_residual=is_residual,
        has_bias=bool(settings.get("conv_bias")),
        is_affine=bool(of_norm.get("affine", norm.startswith("Batch"))),
        epsilon=float(of_norm.get("eps", 1e-5)),
        activation=activation,
        activation_settings=tuple((key, value) for key, value in of_activation.items() if key != "inplace"),
    )


def _last_name(dotted: str | None) -> str:
    return str(dotted).rpartition(".")[2]


def _from_new_format(architecture: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    return _last_name(architecture["network_class_name"]), architecture["arch_kwargs"]


def _from_old_format(own: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    depths, base, most = own["n_conv_per_stage_encoder"], own["UNet_base_num_features"], own["unet_max_num_features"]
    return own["UNet_class_name"], {
        "n_stages": len(depths),
        "features_per_stage": [min(base << stage, most) for stage in range(len(depths))],
        "kernel_sizes": own["conv_kernel_sizes"],
        "strides": own["pool_op_kernel_sizes"],
        "n_conv_per_stage": depths,
        "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": own["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op": "InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "LeakyReLU",
    }
