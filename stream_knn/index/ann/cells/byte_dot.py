"""Sums of products of bytes, four at a time, by the best instructions that the CPU has.

A run of `add_quads` lies between `begin_run` and `end_run`, and must come to no more than
MAX_RUN either way, its start included. Every CPU then gets the same totals. With AVX2 alone, that
lets each int32 lane be two 16-bit sums that wrap around, which halves the multiplications.
"""

from typing import Any, Final

from llvmlite import ir

from stream_knn.jit.simd import CPU_FEATURES, I32, Build, call, define, shuffle, spread, types

HAS_AVX2, HAS_VNNI = "+avx2" in CPU_FEATURES, "+avx512vnni" in CPU_FEATURES
MAX_RUN: Final = 2**15 - 1


def _sums_are_split() -> bool:
    return HAS_AVX2 and not HAS_VNNI


def _begin_run(_: object, totals: Any, starts: Any) -> Any:
    """The sums to add to."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _sums_are_split():
            return builder.and_(values[1], values[1].type([0xFFFF] * starts.width))
        return builder.add(*values)

    return totals(totals, starts), build


def _end_run(_: object, totals: Any, sums: Any) -> Any:
    """The totals, with the run's starts and products added."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not _sums_are_split():
            return values[1]
        half = values[1].type([16] * sums.width)
        both = builder.add(values[1], builder.shl(values[1], half))
        return builder.add(values[0], builder.ashr(both, half))

    return totals(totals, sums), build


def _add_quads(_: object, sums: Any, quads: Any, factors: Any) -> Any:
    """Add to each sum the product of its quad's signed bytes and the `factors`, each 0 to 127."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        add: Build = _with_vnni if HAS_VNNI else _with_avx2 if HAS_AVX2 else _plainly
        width = 8 if _sums_are_split() else 16
        repeated = spread(builder, values[2], width)
        places = [list(range(start, start + width)) for start in range(0, sums.width, width)]
        parts = [
            add(builder, *(shuffle(builder, each, each, part) for each in values[:2]), repeated)
            for part in places
        ]
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, low, high, both) for low, high in pairs]
        return parts[0]

    return sums(sums, quads, types.int32), build


def _with_vnni(builder: Any, sums: Any, quads: Any, factors: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, factors, quads)


def _with_avx2(builder: Any, sums: Any, quads: Any, factors: Any) -> Any:
    octets, halves = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
    both = builder.bitcast(factors, octets), builder.bitcast(quads, octets)
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, *both)
    return builder.bitcast(builder.add(builder.bitcast(sums, halves), pairs), sums.type)


def _plainly(builder: Any, sums: Any, quads: Any, factors: Any) -> Any:
    """Even bytes, then odd ones, in the form that LLVM turns into 16-bit multiply-adds."""
    halves, wide = ir.VectorType(ir.IntType(16), 32), ir.VectorType(I32, 32)

    def octets(words: Any, shift: int) -> Any:
        on_top = builder.shl(builder.bitcast(words, halves), halves([shift] * 32))
        return builder.sext(builder.ashr(on_top, halves([8] * 32)), wide)

    for shift in (8, 0):
        products = builder.mul(octets(quads, shift), octets(factors, shift))
        even, odd = (shuffle(builder, products, products, list(range(at, 32, 2))) for at in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


begin_run, add_quads, end_run = map(define, (_begin_run, _add_quads, _end_run))
