"""nnU-Net's two U-Nets in our IR, with the names that its checkpoints give their weights.

A network is cut before its last norm. The *trunk* is the same for every scan. The *head* applies that norm and the last
convolution, and adds the logits to a slab in its epilogue, so its code depends on the slab's strides.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuseline.ir import activations, maps, normalization
from fuseline.ir.builder import Builder
from fuseline.ir.layout import dense_strides
from fuseline.ir.terms import CHANNEL, DEPTH, Origin, Shape, Statistic, Value, Window
from fuseline.scans.blending import add_weighted

ONE = (1, 1, 1)

# They take a builder, a field, and what PyTorch's classes take.
ACTIVATIONS: dict[str, Any] = {
    "LeakyReLU": lambda builder, x, negative_slope=0.01: activations.leaky(builder, x, x, negative_slope),
    "ReLU": activations.relu,
    "ELU": lambda builder, x, alpha=1: activations.elu(builder, x, alpha),
    "GELU": lambda builder, x, approximate="none": activations.gelu(builder, x, approximate == "tanh")[0],
    "SiLU": activations.silu,
}


class Architecture(NamedTuple):
    inputs: int
    outputs: int
    features: Shape
    kernels: tuple[Shape, ...]
    strides: tuple[Shape, ...]
    depths: Shape
    """Convolutions in each of the encoder's stages, or residual blocks."""
    decoder_depths: Shape
    is_residual: bool
    has_bias: bool
    is_affine: bool
    epsilon: float
    activation: str
    activation_settings: tuple[tuple[str, Any], ...]
    has_running_statistics: bool = False

    @property
    def head(self) -> str:
        return f"decoder.seg_layers.{len(self.decoder_depths) - 1}"


class _Raw(NamedTuple):
    """A convolution's output, with what its norm needs."""

    field: Value
    mean: Value
    variance: Value


class _Layers:
    def __init__(self, builder: Builder, architecture: Architecture, weight: Callable[[str, Shape], Value]) -> None:
        self.builder, self.architecture, self.weight = builder, architecture, weight

    def trunk(self, x: Value) -> _Raw:
        architecture, skips = self.architecture, []
        if architecture.is_residual:
            x = self._unit(x, "encoder.stem.convs.0", 0, ONE)
        for stage, depth in enumerate(architecture.depths):
            for index in range(depth):
                stride = ONE if index else architecture.strides[stage]
                if architecture.is_residual:
                    x = self._block(x, f"encoder.stages.{stage}.blocks.{index}", stage, stride)
                else:
                    x = self._unit(x, f"encoder.stages.{stage}.0.convs.{index}", stage, stride)
            skips.append(x)
        for step, depth in enumerate(architecture.decoder_depths):
            stage = len(skips) - 2 - step
            wider = self._upsample(
                x, f"decoder.transpconvs.{step}", skips[stage].shape, architecture.strides[stage + 1]
            )
            x = self.builder.concatenate([wider, skips[stage]])
            for index in range(depth):
                name = f"decoder.stages.{step}.convs.{index}"
                raw = self._raw(x, name, stage, ONE)
                if stage or index < depth - 1:
                    x = self._activate(self._normalize(raw, name))
        return raw

    def head(self, raw: _Raw) -> Value:
        architecture, depths = self.architecture, self.architecture.decoder_depths
        x = self._activate(self._normalize(raw, f"decoder.stages.{len(depths) - 1}.convs.{depths[-1] - 1}"))
        return self._convolve(x, architecture.head, architecture.outputs, ONE, ONE, has_bias=True)

    def _unit(self, x: Value, name: str, stage: int, stride: Shape) -> Value:
        return self._activate(self._normalize(self._raw(x, name, stage, stride), name))

    def _block(self, x: Value, name: str, stage: int, stride: Shape) -> Value:
        skip, features = x, self.architecture.features[stage]
        if is_pooled := stride != ONE:
            axes = zip(x.shape[DEPTH:], stride, strict=True)
            skip = self.builder.resample(x, [maps.average(n, n // step, step, step, 0, None, True) for n, step in axes])
        if x.shape[CHANNEL] != features:
            unit = f"{name}.skip.{is_pooled:d}"
            projected = self._convolve(skip, f"{unit}.conv", features, ONE, ONE, has_bias=False)
            skip = self._normalize(self._measure(projected, unit), unit)
        x = self._unit(x, f"{name}.conv1", stage, stride)
        x = self._normalize(self._raw(x, f"{name}.conv2", stage, ONE), f"{name}.conv2")
        return self._activate(self.builder.add(x, skip))

    def _raw(self, x: Value, name: str, stage: int, stride: Shape) -> _Raw:
        features, kernel = self.architecture.features[stage], self.architecture.kernels[stage]
        return self._measure(
            self._convolve(x, f"{name}.conv", features, kernel, stride, self.architecture.has_bias), name
        )

    def _convolve(self, x: Value, name: str, features: int, kernel: Shape, stride: Shape, has_bias: bool) -> Value:
        self.builder.origin = Origin(name, "convolution")
        window = Window(kernel, stride, tuple((taps - 1) // 2 for taps in kernel))
        weight = self.weight(f"{name}.weight", (features, x.shape[CHANNEL], *kernel))
        y = self.builder.convolve(x, weight, window, False, (1, features, *window.outputs(x.shape[DEPTH:])))
        return self.builder.add(y, self._vector(f"{name}.bias", y)) if has_bias else y

    def _upsample(self, x: Value, name: str, shape: Shape, stride: Shape) -> Value:
        self.builder.origin = Origin(name, "convolution")
        weight = self.weight(f"{name}.weight", (x.shape[CHANNEL], shape[CHANNEL], *stride))
        y = self.builder.convolve(x, weight, Window(stride, stride, (0, 0, 0)), True, shape)
        return self.builder.add(y, self._vector(f"{name}.bias", y)) if self.architecture.has_bias else y

    def _measure(self, x: Value, name: str) -> _Raw:
        if self.architecture.has_running_statistics:
            return _Raw(x, *(self._vector(f"{name}.norm.running_{moment}", x) for moment in ("mean", "var")))
        return _Raw(x, *self.builder.reduce(Statistic.MOMENTS, x, over_batch=False)[:2])

    def _normalize(self, raw: _Raw, name: str) -> Value:
        statistics = normalization.from_moments(self.builder, raw.mean, raw.variance, self.architecture.epsilon)
        weight, bias = (
            self._vector(f"{name}.norm.{part}", raw.field) if self.architecture.is_affine else None
            for part in ("weight", "bias")
        )
        return normalization.normalize(self.builder, raw.field, statistics, weight, bias)

    def _activate(self, x: Value) -> Value:
        function: Callable[..., Value] = ACTIVATIONS[self.architecture.activation]
        return function(self.builder, x, **dict(self.architecture.activation_settings))

    def _vector(self, name: str, like: Value) -> Value:
        return self.weight(name, (1, like.shape[CHANNEL], *ONE))


def weight_shapes(architecture: Architecture, patch: Shape) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The trunk's and the head's, as fields, in the order in which their definitions take them."""
    builder, shapes = Builder(), dict[str, Shape]()

    def weight(name: str, shape: Shape) -> Value:
        shapes[name] = shape
        return builder.field(builder.input(shape, dense_strides(shape)))

    layers, shape = _Layers(builder, architecture, weight), (1, architecture.inputs, *patch)
    raw = layers.trunk(builder.field(builder.input(shape, dense_strides(shape))))
    of_trunk = dict(shapes)
    layers.head(raw)
    return of_trunk, {name: shape for name, shape in shapes.items() if name not in of_trunk}


def trunk(builder: Builder, window: Value, *weights: Value, architecture: Architecture) -> Sequence[Value]:
    remaining = iter(weights)
    return _Layers(builder, architecture, lambda *_: next(remaining)).trunk(window)


def head(builder: Builder, sums: Value, weights: Value, *operands: Value, architecture: Architecture) -> list[Value]:
    """`operands` are the trunk's results, and then the head's weights."""
    remaining = iter(operands[len(_Raw._fields) :])
    logits = _Layers(builder, architecture, lambda *_: next(remaining)).head(_Raw(*operands[: len(_Raw._fields)]))
    return add_weighted(builder, sums, weights, logits)
