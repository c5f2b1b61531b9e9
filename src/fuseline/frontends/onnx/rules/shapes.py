"""Reshaping, joining, slicing and padding."""

from itertools import accumulate
from math import prod

from onnx import TensorProto

from fuseline.frontends.onnx import geometry
from fuseline.frontends.onnx.items import Item, arranged_form, arranged_item, field_shape, require_field, reshaped
from fuseline.frontends.onnx.lowering import Lowering
from fuseline.frontends.onnx.rules.registry import computed, lowers
from fuseline.frontends.onnx.rules.windows import resampled
from fuseline.ir import maps, operators, selections
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.dtypes import FLOAT32, OPAQUE
from fuseline.ir.operators import DeclinedError, field_axis
from fuseline.ir.terms import CHANNEL, RANK, Function


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(lowering: Lowering, x: Item, _: Item | None = None) -> Item:
    shape, source = lowering.result_shape, x.source
    if x.dtype == OPAQUE or not prod(x.shape):
        require_field(x)
    # The way back from a group norm has the size that the file was exported with.
    is_way_back = source and x.is_grouped and len(shape) == len(source.shape) and shape[1] == source.shape[1]
    if source and is_way_back and (lowering.resized_axes - {0} or shape[1:] == source.shape[1:]):
        return source
    if prod(shape) != prod(x.shape):
        raise ValueError(f"the file has the shape {shape} built in; export it with dynamic axes")
    return reshaped(x, shape)


@lowers("Dropout")
def dropout(lowering: Lowering, x: Item, *_: Item | None) -> Item:
    if lowering.get("training_mode"):
        raise DeclinedError("it was exported in training mode")
    return x


@lowers("Cast", "CastLike")
def cast(lowering: Lowering, x: Item, like: Item | None = None) -> Item:
    if x.dtype != FLOAT32 or not (like.dtype == FLOAT32 if like else lowering.get("to") == TensorProto.FLOAT):
        raise DeclinedError("the kernels take float32 alone")
    return x


@lowers("Transpose")
def transpose(lowering: Lowering, x: Item) -> Item:
    require_field(x)
    order, shape = lowering.get("perm") or list(reversed(range(len(x.shape)))), lowering.result_shape
    if known := arranged_form(x):
        return arranged_item(known.field, known.arrangement.permuted(order))
    tensor = lowering.tensor(x)
    return Item(shape, tensor=lowering.view(tensor, shape, tuple((tensor.strides or ())[axis] for axis in order)))


@lowers("Expand")
def expand(lowering: Lowering, x: Item, _: Item) -> Item:
    require_field(x, rank := len(lowering.result_shape))
    require_field(lowering.inferred[0])
    shape = field_shape(lowering.result_shape)
    return computed(lowering.builder.apply(Function.COPY, lowering.field(x, rank), shape=shape), rank)


@lowers("Tile")
def tile(lowering: Lowering, x: Item, _: Item) -> Item:
    require_field(lowering.inferred[0])
    return computed(
        operators.repeat(lowering.builder, lowering.field(x), field_shape(lowering.result_shape)), len(x.shape)
    )


def _require_channels(lowering: Lowering, x: Item) -> None:
    require_field(x)
    if field_axis(axis := lowering.get("axis"), len(x.shape)) != CHANNEL:
        raise DeclinedError(f"only the channel axis is fused, and this is axis {axis} of {len(x.shape)}")


@lowers("Concat")
def concatenate(lowering: Lowering, *pieces: Item) -> Item:
    known = [each for each in map(arranged_form, pieces) if each]
    if len(known) == len(pieces) and (rolled := selections.joined(lowering.builder, known, lowering.get("axis"))):
        return arranged_item(*rolled)
    _require_channels(lowering, pieces[0])
    return computed(lowering.builder.concatenate(list(map(lowering.field, pieces))), len(lowering.result_shape))


@lowers("Split")
def split(lowering: Lowering, x: Item, _: Item | None = None) -> list[Item]:
    _require_channels(lowering, x)
    for piece in lowering.inferred:
        require_field(piece)
    lengths = [field_shape(piece.shape)[CHANNEL] for piece in lowering.inferred]
    pieces = zip(accumulate([0, *lengths]), lengths, strict=False)
    return [computed(lowering.builder.channel_slice(lowering.field(x), *piece), len(x.shape)) for piece in pieces]


@lowers("Slice")
def take_slice(lowering: Lowering, x: Item, *_: Item | None) -> Item:
    taken = geometry.slicing(x.shape, lowering.get)
    require_field(x)
    return _select(lowering, x, {axis: range(x.shape[axis])[part] for axis, part in taken.items()})


@lowers("Gather")
def gather(lowering: Lowering, x: Item, indices: Item) -> Item:
    require_field(x)
    axis, shape = lowering.get("axis") % len(x.shape), lowering.result_shape
    if indices.constant is None or len(indices.shape) > 1:
        raise DeclinedError("only a constant index, or a list of them, is taken without a copy")
    length, listed = x.shape[axis], indices.constant.reshape(-1).tolist()
    if outside := [index for index in listed if not -length <= index < length]:
        raise ValueError(f"the index {outside[0]} is outside an axis of {length}")
    if indices.shape:
        return _select(lowering, x, {axis: [index % length for index in listed]})
    strides = (tensor := lowering.tensor(x)).strides or ()
    return Item(shape, tensor=lowering.view(tensor, shape, strides[:axis] + strides[axis + 1 :], (axis, listed[0])))


def _select(lowering: Lowering, x: Item, positions: selections.Positions, fill: float = 0) -> Item:
    require_field(lowering.inferred[0])
    from_windows = x.source is not None and len(x.source.shape) > RANK
    if fitting := selections.arrangement_for(x.shape, positions, arranged_form(x), from_windows):
        source = Arranged(lowering.field_as(x, fitting), fitting)
    else:
        source = Arranged(lowering.field(x), Arrangement.of_tensor(x.shape))
    return arranged_item(*selections.select(lowering.builder, source, positions, fill))


@lowers("Pad")
def pad(lowering: Lowering, x: Item, *_: Item | None) -> Item:
    require_field(x)
    rank, pads = len(x.shape), lowering.get("pads")
    axes, mode = [axis % rank for axis in lowering.get("axes") or range(rank)], lowering.get("mode")
    amounts = {
        axis: pair for axis, pair in zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True) if any(pair)
    }
    require_field(lowering.inferred[0])
    if not amounts:
        return x
    if mode == "constant":
        fill = lowering.get("constant_value", lowering.get("value", 0))
        return _select(lowering, x, selections.padded(x.shape, amounts), sum(fill) if isinstance(fill, list) else fill)
    if any(min(pair) < 0 or (mode == "reflect" and max(pair) >= x.shape[axis]) for axis, pair in amounts.items()):
        raise DeclinedError("it crops, or reflects more than once")
    kind = {"edge": "replicate", "wrap": "circular", "reflect": "reflect"}[mode]
    return resampled(
        lowering,
        lowering.field(x),
        [maps.padding(size, *amounts.get(a, (0, 0)), kind) for a, size in enumerate(x.shape)],
    )
