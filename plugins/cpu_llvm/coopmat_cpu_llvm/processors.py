"""What a processor's vector unit is like, and the table of instructions that follows from it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import llvmlite.binding as llvm

import coopmat as cm
from coopmat import Layout, Role, Shape
from coopmat.sdk import steps

# x86 has no dot product of two signed bytes. A has 128 added, and 128 times B's sums taken away.
BIASED = "vpdpbusd+bias"


@dataclass(frozen=True)
class Processor:
    triple: str
    model: str  # LLVM's name, which tunes its scheduling
    features: frozenset[str]
    lacks: frozenset[str] = frozenset()  # what the model would imply, but is switched off

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def has_avx2(self) -> bool:
        return {"avx2", "fma", "f16c"} <= self.features

    @property
    def has_fma(self) -> bool:
        return self.has_avx2 or not self.is_x86

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.has_avx2 else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or not self.is_x86 else 16

    @property
    def vector_unit(self) -> str:
        if not self.is_x86:
            return "NEON" if "neon" in self.features else "LLVM's generic vectors"
        return {64: "AVX-512", 32: "AVX2", 16: "SSE2"}[self.vector_bytes]

    @property
    def feature_string(self) -> str:
        return ",".join(
            [f"+{x}" for x in sorted(self.features)] + [f"-{x}" for x in sorted(self.lacks)]
        )


@functools.cache
def host() -> Processor:
    reported = llvm.get_host_cpu_features()
    present = frozenset(name for name, has in reported.items() if has)
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        present |= {"neon"}  # it is always there, but not every system reports it
    return Processor(triple, llvm.get_host_cpu_name(), present, frozenset(reported) - present)


_AVX2 = "sse2 avx avx2 fma f16c bmi bmi2"
_LEVELS = {
    "sse2": ("x86_64", "x86-64", "sse2"),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx512": ("x86_64", "x86-64-v4", f"{_AVX2} avx512f avx512bw avx512dq avx512vl"),
    "neon": ("aarch64", "generic", "neon"),
}


def named(level: str) -> Processor | None:
    """The host, or a baseline processor with that instruction set."""
    if level not in _LEVELS:
        return None if level else host()
    machine, model, features = _LEVELS[level]
    return Processor(
        f"{machine}-{host().triple.partition('-')[2]}", model, frozenset(features.split())
    )


def rows(processor: Processor) -> Iterator[cm.MmaSpec]:
    """Each adds one row of A, a few deep, times as many columns of B as fill a vector."""
    x86, features, size = processor.is_x86, processor.features, processor.vector_bytes

    def row(
        name: str, a: cm.DType, b: cm.DType, acc: cm.DType, flushes: bool = False
    ) -> cm.MmaSpec:
        shape = Shape(1, size // acc.itemsize, acc.itemsize // a.itemsize)
        bases = {
            Role.A: steps(1, 1, shape.k),
            Role.B: steps(0, 1, shape.k) + steps(1, 1, shape.n),
            Role.ACC: steps(1, 1, shape.n),
        }
        layouts = {role: Layout(lane_bases=(), element_bases=bases[role]) for role in Role}
        numerics = cm.Numerics(flushes_subnormals=flushes)
        return cm.MmaSpec(
            instruction=name, shape=shape, a=a, b=b, acc=acc, layouts=layouts, numerics=numerics
        )

    for dtype, suffix, arm_suffix in ((cm.f32, "ps", "4s"), (cm.f64, "pd", "2d")):
        x86_name = f"vfmadd231{suffix}" if processor.has_fma else f"mul{suffix}+add{suffix}"
        yield row(x86_name if x86 else f"fmla.{arm_suffix}", dtype, dtype, dtype)
    if processor.has_avx512 and "avx512bf16" in features:
        yield row("vdpbf16ps", cm.bf16, cm.bf16, cm.f32, flushes=True)
    if ("avx512vnni" if processor.has_avx512 else "avxvnni") in features:
        yield row("vpdpwssd", cm.i16, cm.i16, cm.i32)
        yield row("vpdpbusd", cm.u8, cm.i8, cm.i32)
        yield row(BIASED, cm.i8, cm.i8, cm.i32).model_copy(update={"native": False})
    elif x86:
        yield row("pmaddwd+paddd", cm.i16, cm.i16, cm.i32)
    elif "dotprod" in features:
        yield row("sdot", cm.i8, cm.i8, cm.i32)
        yield row("udot", cm.u8, cm.u8, cm.i32)
