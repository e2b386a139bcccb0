"""SIMD vectors for Numba. Unlike loops that a compiler may vectorise, they stay in registers.

A vector holds one or more slots. Nothing is reordered, and nothing is fused unasked. Arrays are all
typed as read-only, since a caller's input may be, and so only these functions can write to one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32
_CHEAP_MASKS = REGISTER_BYTES == 64
"""Before AVX-512, a masked store can cost as much as twenty plain ones."""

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
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{verb}.v{vector.count}{vector.element.intrinsic_name}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _read(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, count: Any, lanes: int
) -> Any:
    """`count` cells and then zeros, or with None, `lanes` cells."""
    run = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    first = _address(context, builder, kind, array, start, count or _INT64(lanes))
    first = builder.bitcast(first, run.as_pointer())
    if count is None:
        return builder.load(first, align=1)
    mask = _below(builder, range(lanes), count)
    return _masked(builder, "load", run, run, first, _INT32(1), mask, run(None))


def _write(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, count: Any, slot: Any
) -> None:
    """The first `count` lanes, or with None, all."""
    lanes = slot.type.count
    first = _address(context, builder, kind, array, start, count or _INT64(lanes))
    first = builder.bitcast(first, slot.type.as_pointer())

    def masked() -> None:
        mask = _below(builder, range(lanes), count)
        _masked(builder, "store", ir.VoidType(), slot.type, slot, first, _INT32(1), mask)

    if count is None:
        builder.store(slot, first, align=1)
    elif _CHEAP_MASKS:
        masked()
    else:
        with builder.if_else(builder.icmp_signed("==", count, _INT64(lanes))) as (full, part):
            with full:
                builder.store(slot, first, align=1)
            with part:
                masked()


def _converted(context: Any, builder: Any, cells: Any, source: Any, target: Any) -> Any:
    """From one dtype to a float one that holds it, or else the nearest."""
    floats = ir.VectorType(context.get_value_type(target), cells.type.count)
    if isinstance(source, types.Integer):
        return (builder.sitofp if source.signed else builder.uitofp)(cells, floats)
    return cells if source == target else builder.fpext(cells, floats)


def _zipped(builder: Any, a: Any, b: Any) -> list[Any]:
    """``a[0], b[0], a[1], b[1], ...``, in two halves."""
    lanes = a.type.count
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    return [_pick(builder, a, order[:lanes], b), _pick(builder, a, order[lanes:], b)]


def _slots(builder: Any, vector: Any, kind: Vector) -> list[Any]:
    return [
        _pick(builder, vector, range(n * kind.lanes, (n + 1) * kind.lanes))
        for n in range(kind.slots)
    ]


def _take(table: Any, count: int, gap: int) -> tuple[Any, Callable[..., Any]]:
    result = types.UniTuple(table.dtype, count)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        span = _INT64((count - 1) * gap + 1)
        first = _address(context, builder, table, values[0], values[1], span)
        items = [builder.load(builder.gep(first, [_INT64(n * gap)])) for n in range(count)]
        return context.make_tuple(builder, result, items)

    return result, generate


@_primitive
def take(_: Any, table: Any, start: Any, count: Any) -> Any:
    """``tuple(table[start:][:count])``."""
    result, generate = _take(table, count.literal_value, 1)
    return result(table, types.int64, count), generate


@_primitive
def take_every(_: Any, table: Any, start: Any, count: Any, step: Any) -> Any:
    """``tuple(table[start::step][:count])``."""
    result, generate = _take(table, count.literal_value, step.literal_value)
    return result(table, types.int64, count, step), generate


def _array(context: Any, builder: Any, kind: Any, address: Any, length: Any) -> Any:
    array, cell = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
    data, size = builder.inttoptr(address, cell.as_pointer()), _INT64(context.get_abi_sizeof(cell))
    context.populate_array(
        array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
    )
    return array._getvalue()


@_primitive
def array_at(_: Any, address: Any, length: Any, like: Any) -> Any:
    """A flat array of the same type as `like`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _array(context, builder, like, *values[:2])

    return like(types.int64, types.int64, like), generate


@_primitive
def load(_: Any, cells: Any, base: Any, starts: Any, step: Any) -> Any:
    """A slot from each ``cells[base + start :: step]``. The array must hold whole slots."""
    result, gap = Vector(cells.dtype, len(starts)), step.literal_value

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        span, slots = result.lanes * gap, []
        for start in cgutils.unpack_tuple(builder, values[2]):
            at = builder.add(values[1], start)
            run = _read(context, builder, cells, values[0], at, None, span)
            slots.append(_pick(builder, run, range(0, span, gap)))
        return _joined(builder, slots)

    return result(cells, types.int64, types.UniTuple(types.int64, len(starts)), step), generate


@_primitive
def load_some(_: Any, cells: Any, start: Any, count: Any) -> Any:
    """One slot that holds ``cells[start : start + count]``, and then zeros."""
    result = Vector(cells.dtype, 1)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _read(context, builder, cells, *values, result.lanes)  # type: ignore[call-arg]

    return result(cells, types.int64, types.int64), generate


@_primitive
def store(_: Any, cells: Any, base: Any, starts: Any, counts: Any, most: Any, vector: Any) -> Any:
    """Write each slot's first ``min(count, most)`` lanes to ``cells[base + start :]``."""
    numbers = types.UniTuple(types.int64, vector.slots)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, base, starts, counts, most, whole = values
        for n, slot in enumerate(_slots(builder, whole, vector)):
            start, count = (builder.extract_value(items, n) for items in (starts, counts))
            count = builder.select(builder.icmp_signed("<", count, most), count, most)
            _write(context, builder, cells, array, builder.add(base, start), count, slot)

    return types.none(cells, types.int64, numbers, numbers, types.int64, vector), generate


@_primitive
def move(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy and convert one slot, or unless `count` is None, only so many of its lanes."""
    lanes, whole = Vector(target.dtype, 1).lanes, count == types.none

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        some = None if whole else values[4]
        cells = _read(context, builder, source, values[2], values[3], some, lanes)
        slot = _converted(context, builder, cells, source.dtype, target.dtype)
        _write(context, builder, target, values[0], values[1], some, slot)

    index = types.int64
    return types.none(target, index, source, index, count if whole else index), generate


@_primitive
def turn(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """Transpose and convert a matrix of at most a slot each way.

    `to` and `start` are each the first cell, the pitch of the rows, and how many rows there are.
    """
    lanes, matrix = Vector(target.dtype, 1).lanes, types.UniTuple(types.int64, 3)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        written, read = (cgutils.unpack_tuple(builder, values[n]) for n in (1, 3))

        def row(of: Sequence[Any], number: int) -> Any:
            """Past the last row, the last again."""
            last = builder.sub(of[2], _INT64(1))
            real = builder.icmp_signed("<", _INT64(number), last)
            return builder.add(
                of[0], builder.mul(builder.select(real, _INT64(number), last), of[1])
            )

        rows = [
            _read(context, builder, source, values[2], row(read, number), written[2], lanes)
            for number in range(lanes)
        ]
        rows = [_converted(context, builder, one, source.dtype, target.dtype) for one in rows]
        for _round in range(lanes.bit_length() - 1):
            pairs = zip(rows[: lanes // 2], rows[lanes // 2 :], strict=True)
            rows = [half for a, b in pairs for half in _zipped(builder, a, b)]
        for number, slot in enumerate(rows):
            with builder.if_then(builder.icmp_signed("<", _INT64(number), written[2])):
                at = builder.add(written[0], builder.mul(_INT64(number), written[1]))
                _write(context, builder, target, values[0], at, read[2], slot)

    return types.none(target, matrix, source, matrix), generate


@_primitive
def prefetch(_: Any, cells: Any, start: Any) -> Any:
    """Ask for a cell's cache line. It need not exist."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first = builder.gep(context.make_array(cells)(context, builder, values[0]).data, values[1:])
        arguments = builder.bitcast(first, cgutils.voidptr_t), _INT32(0), _INT32(2), _INT32(1)
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(
            cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), arguments
        )

    return types.none(cells, types.int64), generate


@_primitive
def cell_at(_: Any, cells: Any, index: Any) -> Any:
    """``cells[index]``, with no test for a negative index."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, cells, values[0], values[1], _INT64(1)))

    return cells.dtype(cells, types.int64), generate


@_primitive
def put(_: Any, cells: Any, index: Any, value: Any) -> Any:
    """``cells[index] = value``."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, cells, values[0], values[1], _INT64(1)))

    return types.none(cells, types.int64, cells.dtype), generate


@_primitive
def as_integers(_: Any, vector: Any) -> Any:
    """An array on the stack with the lanes, which must be whole numbers."""
    result, count = types.Array(types.int32, 1, "C"), vector.lanes * vector.slots

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        numbers = builder.fptosi(values[0], ir.VectorType(_INT32, count))
        builder.store(numbers, room := cgutils.alloca_once(builder, numbers.type))
        return _array(context, builder, result, builder.ptrtoint(room, _INT64), _INT64(count))

    return result(vector), generate


@_primitive
def add_slots(_: Any, cells: Any, base: Any, numbers: Any, vector: Any) -> Any:
    """Add each slot to slot ``base + number`` of an array, unless its number is negative."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = cgutils.unpack_tuple(builder, values[2]), _slots(builder, values[3], vector)
        for number, slot in zip(*pairs, strict=True):
            with builder.if_then(builder.icmp_signed(">=", number, _INT64(0))):
                at = builder.mul(builder.add(values[1], number), _INT64(vector.lanes))
                held = _read(context, builder, cells, values[0], at, None, vector.lanes)
                _write(context, builder, cells, values[0], at, None, builder.fadd(held, slot))

    return types.none(cells, types.int64, numbers, vector), generate


@_primitive
def weave(_: Any, a: Any, b: Any) -> Any:
    """Alternate the lanes of each pair of slots. The first halves come first, then the second."""
    result = types.UniTuple(a, 2)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = zip(*(_slots(builder, value, a) for value in values), strict=True)
        halves = zip(*(_zipped(builder, *pair) for pair in pairs), strict=True)
        return context.make_tuple(builder, result, [_joined(builder, half) for half in halves])

    return result(a, b), generate


@_primitive
def filled(_: Any, like: Any, slots: Any, value: Any) -> Any:
    """Some slots of an array's dtype, with one value in every lane."""
    result = Vector(like.dtype, slots.literal_value)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        scalar = context.cast(builder, values[2], value, like.dtype)
        return _splat(builder, scalar, result.lanes * result.slots)

    return result(like, slots, value), generate


def _spread(builder: Any, value: Any, kind: Any, like: Vector) -> Any:
    """A number in every lane, or one slot in every slot."""
    if isinstance(kind, Vector):
        return _joined(builder, [value] * (like.slots // kind.slots))
    return _splat(builder, value, like.lanes * like.slots)


@_primitive
def add(_: Any, vector: Any, term: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fadd(values[0], _spread(builder, values[1], term, vector))

    return vector(vector, term), generate


@_primitive
def divide(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, _, values: builder.fdiv(*values)


@_primitive
def add_product(_: Any, sums: Any, cells: Any, factor: Any, fused: Any) -> Any:
    """``sums + cells * factor``. If `fused`, a processor that can do so rounds only once."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        flags = ("contract",) if fused.literal_value else ()
        products = builder.fmul(values[1], _spread(builder, values[2], factor, sums), flags=flags)
        return builder.fadd(values[0], products, flags=flags)

    return sums(sums, cells, factor, fused), generate


@_primitive
def if_below(_: Any, count: Any, then: Any, otherwise: Any) -> Any:
    """Choose by whether a lane is among the first `count` of its slot."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(
            _below(builder, [*range(then.lanes)] * then.slots, values[0]), *values[1:]
        )

    return then(types.int64, then, otherwise), generate


@_primitive
def if_beats(_: Any, cell: Any, best: Any, minimum: Any, then: Any, otherwise: Any) -> Any:
    """Choose by whether `cell` is strictly better. A NaN beats all but an earlier NaN."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        better = builder.fcmp_unordered("<" if minimum.literal_value else ">", *values[:2])
        beatable = builder.fcmp_ordered("==", values[1], values[1])
        return builder.select(builder.and_(better, beatable), *values[3:])

    return then(cell, best, minimum, then, otherwise), generate
