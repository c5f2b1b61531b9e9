"""What the names in a file stand for, and their ways between fields and arrays."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy
from onnx import TypeProto, helper

from fuseline.frontends.onnx.fallbacks import VIEW
from fuseline.frontends.onnx.files import Stored
from fuseline.frontends.onnx.reference import type_of
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.builder import Builder
from fuseline.ir.dtypes import FLOAT32, OPAQUE, DType
from fuseline.ir.layout import as_field, dense_strides, significant
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import RANK, External, Shape, Value


class Scores(NamedTuple):
    """Attention's, or its weights once they have been through softmax."""

    terms: tuple[tuple["Item", Shape], ...]
    """Queries, keys and then addends, each with the batch axes that it was broadcast to."""
    has_keys_transposed: bool
    scale: float = 1
    is_softmax: bool = False


@dataclass(eq=False)
class Item:
    """It is known in one or more of these forms. The others are made on demand, so most never reach memory."""

    shape: Shape
    dtype: DType = FLOAT32
    field: Value | None = None
    arranged: Arranged | None = None
    """In place of `field`, if the axes are not in a field's order."""
    scores: Scores | None = None
    tensor: Value | None = None
    source: "Item | None" = None
    """The same numbers in the same order, under another shape."""
    is_grouped: bool = False
    """Whether it is a group norm's result, still with the groups in the channels' place."""
    constant: Any = None
    stored: Stored | None = None
    declared: TypeProto | None = None
    """For an `OPAQUE` one, whose shape means nothing."""

    @property
    def type(self) -> TypeProto:
        if self.declared is not None:
            return self.declared
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(numpy.dtype(self.dtype.name)), self.shape)


def constant_item(value: Any, stored: Stored | None = None) -> Item:
    if not isinstance(value, numpy.ndarray) or value.dtype.kind not in "biuf":
        return Item((0,), OPAQUE, constant=value, declared=type_of(value))
    return Item(value.shape, DType(value.dtype.name, value.itemsize), constant=value, stored=stored)


def inferred_item(kind: TypeProto) -> Item:
    tensor = kind.tensor_type
    if tensor.elem_type and tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind in "biuf" and dtype.isbuiltin == 1:
            return Item(tuple(axis.dim_value for axis in tensor.shape.dim), DType(dtype.name, dtype.itemsize))
    return Item((0,), OPAQUE, declared=kind)


def reshaped(item: Item, shape: Shape) -> Item:
    source = item.source or item
    return source if source.shape == shape else Item(shape, item.dtype, source=source)


def arranged_item(field: Value, arrangement: Arrangement) -> Item:
    shape = arrangement.sizes
    if len(shape) <= RANK and arrangement == Arrangement.of_tensor(shape):
        return Item(shape, field=field)
    return Item(shape, arranged=Arranged(field, arrangement))


def arranged_form(item: Item) -> Arranged | None:
    """If its numbers come from our kernels, and its axes are made of their field's."""
    source = item.source or item
    known = source.field and Arranged.in_order(source.field, source.shape)
    if (known := known or source.arranged) and known.field.strides is None:
        with suppress(DeclinedError):
            return known._replace(arrangement=known.arrangement.reshaped(item.shape))
    return None


def field_shape(shape: Shape, rank: int | None = None) -> Shape:
    return as_field((1,) * ((rank or 0) - len(shape)) + shape)


def require_field(item: Item, rank: int | None = None) -> None:
    if item.dtype == OPAQUE:
        raise DeclinedError("an input's shape depends on the data, or it holds no plain numbers")
    if item.dtype != FLOAT32:
        raise DeclinedError(f"the kernels take float32, and a tensor is {item.dtype}")
    if max(len(item.shape), rank or 0) > RANK or not prod(item.shape):
        raise DeclinedError(f"the kernels take up to five axes, none empty, and a tensor is {item.shape}")


class Forms:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.constants: list[Any] = []
        """The program's inputs after the model's own: arrays, or where they are stored."""

    def field(self, item: Item, rank: int | None = None) -> Value:
        """Broadcast to `rank` axes."""
        require_field(item, rank)
        for known in (item.field, item.source and item.source.field):
            if known and known.shape == field_shape(item.shape, rank):
                return known
        return self.field_as(item, Arrangement.of_tensor(item.shape, rank))

    def field_as(self, item: Item, whole: Arrangement) -> Value:
        """As a field that broadcasts to one of this arrangement."""
        require_field(item)
        wanted = whole.narrowed(item.shape)
        if (known := arranged_form(item)) and known.arrangement == wanted:
            return known.field
        tensor = self.tensor(item)
        return self.builder.view(tensor, wanted.shape, wanted.strides(tensor.strides or ()))

    def tensor(self, item: Item) -> Value:
        """With any strides."""
        if item.tensor is None:
            strides, source = dense_strides(item.shape), item.source or item
            if item.constant is not None:
                item.tensor = self.builder.input(item.shape, strides, item.dtype)
                self.constants.append(item.stored or item.constant)
            elif source.arranged and not source.tensor:
                field, arrangement = source.arranged
                layout = arrangement.strides(dense_strides(source.shape))
                item.tensor = self.builder.export_as(field, layout, item.shape, strides)
            elif source.field and not source.tensor:
                item.tensor = self.builder.export_as(
                    source.field, dense_strides(source.field.shape), item.shape, strides
                )
            else:
                item.tensor = self.view(self.dense(source), item.shape, strides)
        return item.tensor

    def dense(self, item: Item) -> Value:
        tensor, strides = self.tensor(item), dense_strides(item.shape)
        if significant(item.shape, tensor.strides or ()) == significant(item.shape, strides):
            return tensor
        # Only fields are ever laid out otherwise.
        return self.builder.export(self.field(item), item.shape, strides)

    def view(self, tensor: Value, shape: Shape, strides: Shape, start: tuple[int, int] | None = None) -> Value:
        """`start` is an axis and the index along it at which the view begins."""
        result = self.builder.tensor(shape, strides, tensor.dtype)
        self.builder.external(External(VIEW, "a view, which moves no data", start, is_view=True), [tensor], [result])
        return result
