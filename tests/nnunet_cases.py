"""Seeded nnU-Net v2 folders with random weights, and scans for them.

`benchmarks/nnunet_agreement.py` has nnunetv2 predict them, and stores its labels for `CASES`. Run it after any change.
"""

import json
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from unittest import mock

import nibabel
import numpy
import torch

LABELS = Path(__file__).parent / "scans" / "nnunet_labels.npz"
SCHEMES = [
    "CTNormalization",
    "ZScoreNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
    "NoNormalization",
]
READERS = ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]
KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


@dataclass(frozen=True)
class Case:
    seed: int = 0
    # The scan, by the file's x, y and z.
    shape: tuple = (30, 27, 14)
    voxel: tuple = (0.8, 0.85, 2.0)
    orientation: str = "LPS"
    schemes: tuple = ("CTNormalization",)
    masked: bool = False
    # The model, by the network's axes. A patch of two makes it 2d.
    spacing: tuple = (1.7, 1.1, 1.0)
    patch: tuple = (8, 16, 16)
    features: tuple = (8, 16)
    depth: int = 1
    flat_first: bool = False
    """Whether the first stage neither looks nor strides along the first axis."""
    classes: int = 4
    regions: bool = False
    residual: bool = False
    batch_norm: bool = False
    activation: str = "LeakyReLU"
    old_plans: bool = False
    reader: str = "SimpleITKIO"
    transpose: tuple = (0, 1, 2)
    resampler: str = "resample_data_or_seg_to_shape"
    order_z: int = 0
    mirror: tuple | None = None
    folds: int = 1
    step: float = 0.5
    cascade: bool = False
    postprocessing: tuple = ()


PLAIN = Case()
CASES = {
    "plain": PLAIN,
    "folds, mirrored, thick slices": replace(PLAIN, seed=1, voxel=(0.7, 0.7, 3.1), folds=2, mirror=(0, 2)),
    "old plans, postprocessed": replace(PLAIN, seed=2, old_plans=True, step=0.8, postprocessing=((1, 2, 3), 2)),
    "residual regions, reoriented, under the patch": Case(
        seed=3,
        shape=(17, 30, 15),
        voxel=(1.0, 1.1, 1.3),
        orientation="PIL",
        schemes=("ZScoreNormalization", "RescaleTo01Normalization"),
        masked=True,
        regions=True,
        residual=True,
        reader="NibabelIOWithReorient",
        transpose=(2, 0, 1),
    ),
    "2d, batch norm": Case(
        seed=19, schemes=("RGBTo01Normalization",), spacing=(1.0, 0.9), patch=(16, 16), batch_norm=True, mirror=(1,)
    ),
    "cascade": replace(PLAIN, seed=5, schemes=("ZScoreNormalization",), masked=True, cascade=True),
    "torch's resampler": replace(PLAIN, seed=6, schemes=("NoNormalization",), resampler="resample_torch_fornnunet"),
}


def random_case(seed):
    random = numpy.random.RandomState(seed)

    def pick(*choices):
        return choices[random.randint(len(choices))]

    def sometimes():
        return bool(random.rand() < 0.25)

    axes, stages, old_plans = 2 if sometimes() else 3, pick(2, 3), sometimes()
    voxel = random.uniform(0.7, 1.4, 3) * random.permutation([1, 1, pick(1, 1, 4)])
    return Case(
        seed=seed,
        shape=tuple(random.randint(9, 36, 3).tolist()),
        voxel=tuple(voxel.round(pick(1, 3)).tolist()),
        orientation="".join(pick(*pair) for pair in random.permutation(["RL", "AP", "SI"])),
        schemes=tuple(pick(*SCHEMES) for _ in range(pick(1, 1, 2))),
        masked=pick(False, True),
        spacing=tuple((random.uniform(0.9, 1.8, 3) * [pick(1, 1, 3), 1, 1]).round(2).tolist())[-axes:],
        patch=(pick(8, 16), 16, pick(16, 24))[-axes:],
        features=(8, 16, 20)[:stages],
        depth=pick(1, 2),
        flat_first=sometimes(),
        classes=pick(2, 4, 7, 25),
        regions=sometimes(),
        residual=not old_plans and pick(False, True),
        batch_norm=not old_plans and sometimes(),
        activation="LeakyReLU" if old_plans else pick("LeakyReLU", "LeakyReLU", "ReLU", "GELU", "ELU", "SiLU"),
        old_plans=old_plans,
        reader=pick(*READERS),
        transpose=tuple(random.permutation(3).tolist()),
        resampler="resample_torch_fornnunet" if sometimes() else PLAIN.resampler,
        order_z=pick(0, 0, 1),
        mirror=pick(None, (0,), tuple(range(axes))),
        folds=pick(1, 1, 2, 3),
        step=pick(0.5, 0.5, 0.8, 1.0),
        cascade=axes == 3 and sometimes(),
        postprocessing=pick((), (), (1,)),
    )


CASES["cascade with ties, torch's resampler"] = random_case(128)


def write_case(case, folder):
    """Returns the model's folder and the scan's files."""
    return write_model(case, folder), write_scan(case, folder / "images")


def affine_of(case):
    """A little oblique."""
    directions = dict(zip("RASLPI", [*numpy.eye(3), *-numpy.eye(3)], strict=True))
    axes = numpy.transpose([directions[letter] for letter in case.orientation]) * case.voxel
    return nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.07, 0.0, 0.04) @ axes, (31.5, -12.25, 80.0))


def channels_of(case):
    """Smooth blobs from 0 to 255. A masked scan has zeros around it, and a hole."""
    random, grid = numpy.random.RandomState(case.seed), numpy.meshgrid(*map(numpy.arange, case.shape), indexing="ij")
    radii = sum(((axis - size * 0.45) / (size * 0.5)) ** 2 for axis, size in zip(grid, case.shape, strict=True))
    channels = []
    for scheme in case.schemes:
        waves = (numpy.sin(numpy.tensordot(random.randn(3) * 0.3, grid, 1) + random.rand() * 6) for _ in range(6))
        voxels = (128 + 35 * sum(waves) + 3 * random.randn(*case.shape)).clip(1, 255).round()
        voxels *= (radii < 0.7) & (radii > 0.05) if case.masked else 1
        channels.append((voxels / 64).astype("f4") if scheme == "NoNormalization" else voxels.astype("i2"))
    return channels


def write_scan(case, folder, name="scan"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}_{number:04d}.nii.gz" for number in range(len(case.schemes))]
    for path, voxels in zip(paths, channels_of(case), strict=True):
        image = nibabel.Nifti1Image(voxels, None)
        image.set_qform(affine_of(case), 1)
        image.set_sform(affine_of(case), 1)
        nibabel.save(image, path)
    return paths


def write_model(case, parent):
    trainer, last = "nnUNetTrainerBN" if case.batch_norm else "nnUNetTrainer", "cascade" if case.cascade else "full"
    random, plans, dataset = numpy.random.RandomState(case.seed), _plans(case), _dataset(case)
    foreground = 3 if case.regions else case.classes - 1
    for configuration in ["low", "cascade"] if case.cascade else [last]:
        (folder := parent / f"{trainer}__nnUNetPlans__{configuration}").mkdir(parents=True)
        (folder / "plans.json").write_text(json.dumps(plans))
        (folder / "dataset.json").write_text(json.dumps(dataset))
        inputs = len(case.schemes) + foreground * (configuration == "cascade")
        weights = _weights(case, inputs, 3 if case.regions else case.classes, random)
        for fold in range(case.folds):
            own = {name: torch.tensor(x * random.uniform(0.9, 1.1, x.shape)).float() for name, x in weights.items()}
            checkpoint = {
                "network_weights": _with_aliases(own),
                "trainer_name": trainer,
                "inference_allowed_mirroring_axes": case.mirror,
                "init_args": {"configuration": configuration, "device": torch.device("cpu")},
                "optimizer_state": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
                "logging": {"train_losses": [numpy.float32(0.5)], "dice": [numpy.float64([0.1, 0.2])]},
            }
            (folder / f"fold_{fold}").mkdir()
            torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    if case.postprocessing:
        write_postprocessing(folder / "crossval_results_folds_0", case.postprocessing)
    return folder


def write_postprocessing(folder, steps, name=KEEP_LARGEST):
    """As nnunetv2 pickles it, by the function's name and with NumPy's integers."""
    module = ModuleType("remove_connected_components")
    vars(module)[name] = function = lambda: None
    function.__module__, function.__qualname__ = module.__name__, name
    labels = [list(map(numpy.int64, each)) if isinstance(each, tuple) else numpy.int64(each) for each in steps]
    folder.mkdir(exist_ok=True)
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        content = [function] * len(steps), [{"labels_or_regions": each} for each in labels]
        (folder / "postprocessing.pkl").write_bytes(pickle.dumps(content))


def _geometry(case):
    axes, stages = len(case.patch), len(case.features)
    kernels, strides = [[3] * axes for _ in range(stages)], [[2 if stage else 1] * axes for stage in range(stages)]
    if case.flat_first:
        kernels[0][0] = strides[1][0] = 1
    return kernels, strides


def _dataset(case):
    dataset = {"channel_names": {str(n): f"image {n}" for n in range(len(case.schemes))}, "file_ending": ".nii.gz"}
    if case.regions:
        labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "centre": 3, "ignore": 4}
        return dataset | {"labels": labels, "regions_class_order": [1, 2, 3]}
    return dataset | {"labels": {"background": 0} | {f"organ {label}": label for label in range(1, case.classes)}}


def _plans(case):
    (kernels, strides), axes, stages = _geometry(case), len(case.patch), len(case.features)
    full = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": case.patch,
        "spacing": case.spacing,
        "normalization_schemes": case.schemes,
        "use_mask_for_norm": [case.masked] * len(case.schemes),
    }
    for role, order in ("data", 3), ("seg", 1), ("probabilities", 1):
        settings = {"is_seg": role == "seg", "force_separate_z": None}
        if case.resampler == PLAIN.resampler:
            settings |= {"order": order, "order_z": 0 if role == "seg" else case.order_z}
        full |= {f"resampling_fn_{role}": case.resampler, f"resampling_fn_{role}_kwargs": settings}
    if case.old_plans:
        full |= {
            "UNet_class_name": "PlainConvUNet",
            "UNet_base_num_features": case.features[0],
            "unet_max_num_features": case.features[-1],
            "n_conv_per_stage_encoder": [case.depth] * stages,
            "n_conv_per_stage_decoder": [case.depth] * (stages - 1),
            "num_pool_per_axis": [stages - 1] * axes,
            "pool_op_kernel_sizes": strides,
            "conv_kernel_sizes": kernels,
        }
    else:
        name = "ResidualEncoderUNet" if case.residual else "PlainConvUNet"
        classes = {
            "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
            "dropout_op": None,
            "nonlin": f"torch.nn.{case.activation}",
        }
        settings = {
            "n_stages": stages,
            "features_per_stage": case.features,
            "kernel_sizes": kernels,
            "strides": strides,
            "n_blocks_per_stage" if case.residual else "n_conv_per_stage": [case.depth] * stages,
            "n_conv_per_stage_decoder": [case.depth] * (stages - 1),
            "conv_bias": True,
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op_kwargs": None,
            "nonlin_kwargs": {} if case.activation == "GELU" else {"inplace": True},
        }
        full["architecture"] = {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
            "arch_kwargs": settings | classes,
            "_kw_requires_import": list(classes),
        }
    intensities = {"mean": 120.0, "std": 50.0, "percentile_00_5": 30.0, "percentile_99_5": 230.0}
    return {
        "dataset_name": "Dataset001_Random",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": case.reader,
        "transpose_forward": case.transpose,
        "transpose_backward": numpy.argsort(case.transpose).tolist(),
        "configurations": {
            "full": full,
            "low": {"inherits_from": "full", "spacing": [1.3 * step for step in case.spacing]},
            "cascade": {"inherits_from": "full", "previous_stage": "low"},
        },
        "foreground_intensity_properties_per_channel": {str(n): intensities for n in range(len(case.schemes))},
    }


def _weights(case, inputs, outputs, random):
    (kernels, strides), weights, features = _geometry(case), {}, case.features
    one = [1] * len(case.patch)

    def convolution(name, shape, kernel, bias):
        # Taps that mostly agree give labels with some extent. Their differences show a kernel that is turned.
        taps = random.randn(*shape, *one) + 0.6 * random.randn(*shape, *kernel)
        weights[f"{name}.weight"] = taps / (numpy.prod(kernel) * shape[1] ** 0.5)
        if bias:
            weights[f"{name}.bias"] = 0.2 * random.randn(bias)

    def unit(name, before, after, kernel, has_bias=True):
        convolution(f"{name}.conv", (after, before), kernel, after * has_bias)
        weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"] = random.uniform(
            (0.7, -0.3), (1.3, 0.3), (after, 2)
        ).T
        if case.batch_norm:
            weights[f"{name}.norm.running_mean"] = 0.1 * random.randn(after)
            weights[f"{name}.norm.running_var"] = random.uniform(0.1, 0.4, after)
            weights[f"{name}.norm.num_batches_tracked"] = numpy.zeros(())
        return after

    width = unit("encoder.stem.convs.0", inputs, features[0], kernels[0]) if case.residual else inputs
    for stage, after in enumerate(features):
        for index in range(case.depth):
            if not case.residual:
                width = unit(f"encoder.stages.{stage}.0.convs.{index}", width, after, kernels[stage])
                continue
            block = f"encoder.stages.{stage}.blocks.{index}"
            if width != after:
                unit(f"{block}.skip.1", width, after, one, has_bias=False)
            width = unit(f"{block}.conv2", unit(f"{block}.conv1", width, after, kernels[stage]), after, kernels[stage])
    for step, stage in enumerate(reversed(range(len(features) - 1))):
        convolution(f"decoder.transpconvs.{step}", (width, features[stage]), strides[stage + 1], features[stage])
        width = 2 * features[stage]
        for index in range(case.depth):
            width = unit(f"decoder.stages.{step}.convs.{index}", width, features[stage], kernels[stage])
        convolution(head := f"decoder.seg_layers.{step}", (outputs, width), one, outputs)
        weights[f"{head}.weight"] = 5 * (weights[f"{head}.weight"] - weights[f"{head}.weight"].mean(1, keepdims=True))
    return weights


def _with_aliases(weights):
    """Each unit also lists its layers by number, and the decoder holds the encoder."""
    for name, weight in list(weights.items()):
        numbered = name.replace(".conv.", ".all_modules.0.").replace(".norm.", ".all_modules.1.")
        weights[numbered] = weight
    return weights | {f"decoder.{name}": weight for name, weight in weights.items() if name.startswith("encoder.")}
