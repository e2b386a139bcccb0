"""SIMD vectors for Numba. Unlike loops that a compiler may vectorise, they stay in registers.

A *slot* is one register's worth of neighbouring outputs, and a vector holds one or more slots.
Every operation rounds once, as NumPy's does: nothing is fused or reordered.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_primitive: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, slots: int) -> None:
        self.dtype, self.slots = dtype, slots
        self.lanes = 8 * REGISTER_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {slots})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        cell = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(cell, vector.lanes * vector.slots))


def _numbers(values: Iterable[int]) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT32, len(values)), values)


def _pick(builder: Any, vector: Any, lanes: Iterable[int], more: Any = None) -> Any:
    """Some lanes of a vector, which `more` continues."""
    return builder.shuffle_vector(vector, vector if more is None else more, _numbers(lanes))


def _joined(builder: Any, vectors: Sequence[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_pick(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return vectors[0]


def _splat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
    return _pick(builder, one, [0] * count)


def _below(builder: Any, lanes: Iterable[int], count: Any) -> Any:
    numbers = _numbers(lanes)
    limit = _splat(builder, builder.trunc(count, _INT32), numbers.type.count)
    return builder.icmp_signed("<", numbers, limit)


def _address(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: Any) -> Any:
    """Of some cells of a flat array. ``NUMBA_BOUNDSCHECK`` covers them."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed(">", count, _INT64(0))):
            for index in (start, builder.add(start, builder.sub(count, _INT64(1)))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [start])


def _masked(builder: Any, verb: str, result: Any, vector: Any, *arguments: Any) -> Any:
    bits = 32 if vector.element == ir.FloatType() else 64
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{verb}.v{vector.count}f{bits}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@_primitive
def take(_: Any, table: Any, start: Any, count: Any) -> Any:
    """``tuple(table[start : start + count])``."""
    result = types.UniTuple(table.dtype, count.literal_value)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first = _address(context, builder, table, values[0], values[1], _INT64(result.count))
        items = [builder.load(builder.gep(first, [_INT64(n)])) for n in range(result.count)]
        return context.make_tuple(builder, result, items)

    return result(table, types.int64, count), generate


@_primitive
def load(_: Any, cells: Any, base: Any, starts: Any, step: Any) -> Any:
    """A slot from each ``cells[base + start :: step]``. The array must hold whole slots."""
    result, gap = Vector(cells.dtype, len(starts)), step.literal_value

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        span, slots = result.lanes * gap, []
        run = ir.VectorType(context.get_value_type(cells.dtype), span)
        for start in cgutils.unpack_tuple(builder, values[2]):
            at = builder.add(values[1], start)
            first = _address(context, builder, cells, values[0], at, _INT64(span))
            whole = builder.load(builder.bitcast(first, run.as_pointer()), align=1)
            slots.append(_pick(builder, whole, range(0, span, gap)))
        return _joined(builder, slots)

    return result(cells, types.int64, types.UniTuple(types.int64, len(starts)), step), generate


@_primitive
def load_some(_: Any, cells: Any, start: Any, count: Any) -> Any:
    """One slot that holds ``cells[start : start + count]``, and then zeros."""
    result = Vector(cells.dtype, 1)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        slot = context.get_value_type(result)
        first = builder.bitcast(_address(context, builder, cells, *values), slot.as_pointer())
        mask = _below(builder, range(result.lanes), values[2])
        return _masked(builder, "load", slot, slot, first, _INT32(1), mask, slot(None))

    return result(cells, types.int64, types.int64), generate


@_primitive
def store(_: Any, cells: Any, base: Any, starts: Any, counts: Any, most: Any, vector: Any) -> Any:
    """Write each slot's first ``min(count, most)`` lanes to ``cells[base + start :]``."""
    lanes, numbers = vector.lanes, types.UniTuple(types.int64, vector.slots)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, base, starts, counts, most, whole = values
        for n in range(vector.slots):
            slot = _pick(builder, whole, range(n * lanes, (n + 1) * lanes))
            start, count = (builder.extract_value(items, n) for items in (starts, counts))
            count = builder.select(builder.icmp_signed("<", count, most), count, most)
            first = _address(context, builder, cells, array, builder.add(base, start), count)
            first = builder.bitcast(first, slot.type.as_pointer())
            # Before AVX-512, a masked store can cost as much as twenty plain ones.
            with builder.if_else(builder.icmp_signed("==", count, _INT64(lanes))) as (full, part):
                with full:
                    builder.store(slot, first, align=1)
                with part:
                    mask = _below(builder, range(lanes), count)
                    _masked(
                        builder, "store", ir.VoidType(), slot.type, slot, first, _INT32(1), mask
                    )

    return types.none(cells, types.int64, numbers, numbers, types.int64, vector), generate


@_primitive
def add_to(_: Any, cells: Any, start: Any, step: Any, vector: Any) -> Any:
    """``cells[start :: step] += vector``, and zero is added to the cells between."""
    gap, lanes = step.literal_value, vector.lanes * vector.slots

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        spaced = [lanes if lane % gap else lane // gap for lane in range(lanes * gap)]
        terms = _pick(builder, values[3], spaced, values[3].type(None))
        first = _address(context, builder, cells, values[0], values[1], _INT64(len(spaced)))
        first = builder.bitcast(first, terms.type.as_pointer())
        builder.store(builder.fadd(builder.load(first, align=1), terms), first, align=1)

    return types.none(cells, types.int64, step, vector), generate


@_primitive
def filled(_: Any, like: Any, slots: Any, value: Any) -> Any:
    """Some slots of an array's dtype, with one value in every lane."""
    result = Vector(like.dtype, slots.literal_value)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        scalar = context.cast(builder, values[2], value, like.dtype)
        return _splat(builder, scalar, result.lanes * result.slots)

    return result(like, slots, value), generate


@_primitive
def add(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, _, values: builder.fadd(*values)


@_primitive
def multiply(_: Any, vector: Any, factor: Any) -> Any:
    """By a number, or each slot by the same one slot."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if isinstance(factor, Vector):
            factors = _joined(builder, [values[1]] * vector.slots)
        else:
            factors = _splat(builder, values[1], values[0].type.count)
        return builder.fmul(values[0], factors)

    return vector(vector, factor), generate


@_primitive
def first_lanes(_: Any, vector: Any, count: Any) -> Any:
    """With zeros after the first `count` lanes of each slot."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kept = _below(builder, [*range(vector.lanes)] * vector.slots, values[1])
        return builder.select(kept, values[0], values[0].type(None))

    return vector(vector, types.int64), generate


@_primitive
def if_beats(_: Any, cell: Any, best: Any, minimum: Any, then: Any, otherwise: Any) -> Any:
    """Choose by whether `cell` is strictly better. A NaN beats all but an earlier NaN."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        better = builder.fcmp_unordered("<" if minimum.literal_value else ">", *values[:2])
        beatable = builder.fcmp_ordered("==", values[1], values[1])
        return builder.select(builder.and_(better, beatable), *values[3:])

    return then(cell, best, minimum, then, otherwise), generate
