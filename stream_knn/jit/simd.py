"""SIMD values for kernels.

A `Vec` holds a fixed number of values in registers. Arithmetic and comparisons work lane by
lane, and a scalar operand stands for itself in every lane. LLVM maps them to whatever the CPU has.
The search needs this because its loops are too short for the compiler to vectorize well by itself.
Nothing here checks bounds: arrays are one-dimensional, contiguous and long enough.

This is the one file that reaches into Numba's internals to generate code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core import types as numba_types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros
from numba.extending import intrinsic, lower_builtin, models, register_model
from numba.np.arrayobj import populate_array

types: Any = numba_types  # Numba annotates only part of it
Vec = Any
Build = Callable[..., Any]

I32 = ir.IntType(32)
# Of the CPU that is compiled for, which need not be this one.
CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")


class VecType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"lanes_{width}_{dtype}")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: VecType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


register_model(VecType)(_Model)


def shuffle(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(places))(places))


def spread(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
    return shuffle(builder, one, one, [0] * width)


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, wanted: VecType) -> Any:
    if isinstance(given, VecType):
        return value
    return spread(builder, context.cast(builder, value, given, wanted.dtype), wanted.width)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _operator(function: Any, build: Build, compares: bool = False) -> None:
    """Define a binary operator whose left operand is lanes."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, given: tuple[Any, ...], _: object) -> Any:
            if len(given) == 2 and isinstance(given[0], VecType):
                return (VecType(types.boolean, given[0].width) if compares else given[0])(*given)
            return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = signature.args
        return build(builder, values[0], _as_lanes(context, builder, values[1], right, left))

    infer_global(function)(Template)
    lower_builtin(function, VecType, types.Any)(lower)


def _comparison(symbol: str) -> Build:
    """False where either side is NaN."""

    def build(builder: Any, left: Any, right: Any) -> Any:
        is_integer = isinstance(left.type.element, ir.IntType)
        return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, left, right)

    return build


def _arithmetic(name: str) -> Build:
    """Integers wrap around."""

    def build(builder: Any, left: Any, right: Any) -> Any:
        is_integer = isinstance(left.type.element, ir.IntType)
        return getattr(builder, name if is_integer else f"f{name}")(left, right)

    return build


def _extreme(symbol: str) -> Build:
    """The right operand where either is NaN."""
    return lambda builder, left, right: builder.select(
        _comparison(symbol)(builder, left, right), left, right
    )


for _name in ("add", "sub", "mul"):
    _operator(getattr(operator, _name), _arithmetic(_name))
_operator(operator.and_, lambda builder, left, right: builder.and_(left, right))
_operator(operator.or_, lambda builder, left, right: builder.or_(left, right))
for _symbol, _name in (("<", "lt"), ("<=", "le"), ("==", "eq"), (">=", "ge"), (">", "gt")):
    _operator(getattr(operator, _name), _comparison(_symbol), compares=True)


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> Any:
    """A pointer to `array[start]`, which are the first two arguments."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), vector.as_pointer())


def _load(_: object, array: Any, start: Any, width: Any) -> Any:
    """`array[start : start + width]`, for a constant width."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, values, vector), align=4)

    return VecType(array.dtype, width.literal_value)(array, types.intp, width), build


def _load_some(_: object, array: Any, start: Any, stop: Any, width: Any) -> Any:
    """Like `load`, but with zeros in place of whatever lies from `stop` on."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        count = spread(builder, builder.trunc(builder.sub(values[2], values[1]), I32), vector.count)
        mask = builder.icmp_signed("<", count.type(list(range(vector.count))), count)
        pointer = _address(context, builder, signature, values, vector)
        name = f"llvm.masked.load.{_suffix(vector)}.p0"
        return call(builder, name, vector, pointer, I32(4), mask, vector(None))

    return VecType(array.dtype, width.literal_value)(array, types.intp, types.intp, width), build


def _store(_: object, array: Any, start: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, values[2].type), 4)

    return types.void(array, types.intp, lanes), build


def _repeat(_: object, value: Any, width: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return spread(builder, values[0], width.literal_value)

    return VecType(types.unliteral(value), width.literal_value)(value, width), build


def _where(_: object, mask: Any, first: Any, second: Any) -> Any:
    """At least one of the two choices is lanes."""
    result = first if isinstance(first, VecType) else second

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(
            values[0], *(_as_lanes(context, builder, *pair, result) for pair in pairs)
        )

    return result(mask, first, second), build


def _shift_in(_: object, before: Any, lanes: Any) -> Any:
    """The lanes moved up by one, with the last of `before` in front."""
    places = list(range(lanes.width - 1, 2 * lanes.width - 1))
    return lanes(before, lanes), lambda _, builder, __, values: shuffle(
        builder, values[0], values[1], places
    )


def _joined(_: object, low: Any, high: Any) -> Any:
    places = list(range(2 * low.width))
    result = VecType(low.dtype, len(places))
    return result(low, high), lambda _, builder, __, values: shuffle(
        builder, values[0], values[1], places
    )


def _elementwise(name: str) -> Any:
    def typed(_: object, lanes: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return call(builder, f"llvm.{name}.{_suffix(values[0].type)}", values[0].type, *values)

        return lanes(lanes), build

    return typed


def _raised(_: object, lanes: Any, power: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, powers = values[0].type, spread(builder, values[1], lanes.width)
        return call(builder, f"llvm.pow.{_suffix(vector)}", vector, values[0], powers)

    return lanes(lanes, lanes.dtype), build


def _conversion(instruction: str, dtype: Any) -> Any:
    def typed(_: object, lanes: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector = context.get_value_type(signature.return_type)
            return getattr(builder, instruction)(values[0], vector)

        return VecType(dtype, lanes.width)(lanes), build

    return typed


def _pairwise(combine: Build) -> Any:
    """The second operand may be a scalar."""

    def typed(_: object, lanes: Any, other: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return combine(builder, values[0], _as_lanes(context, builder, values[1], other, lanes))

        return lanes(lanes, other), build

    return typed


def _add_product(_: object, sums: Any, lanes: Any, other: Any) -> Any:
    """`sums + lanes * other`. CPUs round it differently, so no result may rest on its last bit."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, factor = values[0].type, _as_lanes(context, builder, values[2], other, lanes)
        return call(
            builder, f"llvm.fmuladd.{_suffix(vector)}", vector, values[1], factor, values[0]
        )

    return sums(sums, lanes, other), build


def _count_from(_: object, start: Any, width: Any) -> Any:
    """The int32 `start`, `start + 1`, and so on."""
    result = VecType(types.int32, width.literal_value)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        starts = _as_lanes(context, builder, values[0], types.intp, result)
        return builder.add(starts, starts.type(list(range(result.width))))

    return result(types.intp, width), build


def _prefetch(_: object, array: Any, start: Any) -> Any:
    """Ask for the cache line of an element, counted through the whole of a contiguous array."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _address(context, builder, signature, values, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.void(array, types.intp), build


def _scratch(_: object, dtype: Any, length: Any) -> Any:
    """An array on the stack, which lasts until the calling kernel returns. Never in a loop."""
    result = types.Array(dtype.dtype, 1, "C")

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_data_type(result.dtype)
        data, size = builder.alloca(element, values[1]), context.get_abi_sizeof(element)
        data.align = 64
        array, step = context.make_array(result)(context, builder), values[1].type(size)
        populate_array(array, data, [values[1]], [step], step, None)
        return array._getvalue()

    return result(dtype, types.intp), build


def _word(_: object, array: Any, start: Any) -> Any:
    """The four bytes from `array[start]`, as an int32."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, I32), align=4)

    return types.int32(array, types.intp), build


def _lane_of(_: object, lanes: Any, lane: Any) -> Any:
    return lanes.dtype(lanes, lane), lambda _, builder, __, values: builder.extract_element(*values)


def _bits(_: object, mask: Any) -> Any:
    """A comparison's result as a uint64, with lane 0 in the lowest bit."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = builder.bitcast(values[0], ir.IntType(mask.width))
        return packed if mask.width == 64 else builder.zext(packed, ir.IntType(64))

    return types.uint64(mask), build


def _count_bits(_: object, flags: Any) -> Any:
    return types.intp(types.uint64), lambda _, builder, __, values: builder.ctpop(values[0])


def _unless_cleared(_: object, flags: Any, lanes: Any, other: Any) -> Any:
    """The lanes whose bit is set in the uint64 `flags`, and the scalar `other` in the rest."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = builder.trunc(values[0], ir.IntType(lanes.width))
        mask = builder.bitcast(packed, ir.VectorType(ir.IntType(1), lanes.width))
        return builder.select(mask, values[1], _as_lanes(context, builder, values[2], other, lanes))

    return lanes(types.uint64, lanes, other), build


def _reduction(combine: Build) -> Any:
    """Halve and combine, in a fixed order, so that every CPU rounds alike."""

    def typed(_: object, lanes: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            rest = values[0]
            while (half := rest.type.count // 2) > 0:
                low, high = (list(range(start, start + half)) for start in (0, half))
                rest = combine(
                    builder, shuffle(builder, rest, rest, low), shuffle(builder, rest, rest, high)
                )
            return builder.extract_element(rest, I32(0))

        return lanes.dtype(lanes), build

    return typed


def define(typed: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = intrinsic(prefer_literal=True)(typed)
    return function


load, load_some, store, repeat = map(define, (_load, _load_some, _store, _repeat))
where, shift_in, raised, lane_of = map(define, (_where, _shift_in, _raised, _lane_of))
add_product, count_from = map(define, (_add_product, _count_from))
magnitude, roots, rounded = (define(_elementwise(name)) for name in ("fabs", "sqrt", "rint"))
bits, count_bits, unless_cleared = map(define, (_bits, _count_bits, _unless_cleared))
prefetch, scratch, word, joined = map(define, (_prefetch, _scratch, _word, _joined))
lesser, greater = (define(_pairwise(_extreme(symbol))) for symbol in "<>")
add_up, lowest = define(_reduction(_arithmetic("add"))), define(_reduction(_extreme("<")))
widen = define(_conversion("fpext", types.float64))
to_float32 = define(_conversion("sitofp", types.float32))
to_int32 = define(_conversion("fptosi", types.int32))
to_int8 = define(_conversion("fptosi", types.int8))
as_float32 = define(_conversion("bitcast", types.float32))
as_int32 = define(_conversion("bitcast", types.int32))
