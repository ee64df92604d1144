"""What a target's compiler and assembler make of a case. It needs no device."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from benchmarks import attention
from benchmarks.cases import TYPES, Case
from coopmat.ops.call import Setting
from coopmat.ops.matmul import MatmulCall

_EPILOGUES = {"gelu": cm.gelu, "silu": lambda x: x * cm.sigmoid(x), "tanh": cm.tanh}

CASES = [
    *(Case("square", dtype, 4096, 4096, 4096) for dtype in TYPES),
    Case("square", cm.f16, 1024, 1024, 1024),
    Case("a.T", cm.f16, 4096, 4096, 4096, transposed="a"),
    Case("b.T", cm.f16, 4096, 4096, 4096, transposed="b"),
    Case("b.T", cm.i8, 4096, 4096, 4096, transposed="b"),
    Case("odd", cm.f16, 4095, 4097, 4099),
    Case("thin", cm.f16, 16, 4096, 4096),
    Case("square", cm.e4m3, 4096, 4096, 4096),
    *(Case("mxfp4", cm.bf16, m, 8192, 8192, weights="mxfp4") for m in (1, 16, 4096)),
    Case("mxfp4", cm.f16, 16, 8192, 8192, weights="mxfp4"),
    *(Case(name, cm.bf16, 4096, 4096, 4096) for name in _EPILOGUES),
]


# As a GPU runs them, with the kernels that first copy an operand. Each kernel has a row,
# and the first has the name of the case.
WHOLE_CALLS = [
    *(Case("call", dtype, 4096, 4096, 4096) for dtype in (cm.i8, cm.e4m3)),
    Case("call tf32", cm.f32, 4096, 4096, 4096),
    *(
        Case("call mxfp4", dtype, m, 8192, 8192, weights="mxfp4")
        for dtype, m in ((cm.bf16, 4096), (cm.f16, 4096), (cm.f16, 256))
    ),
]
_WORKERS = 132


def _stand_in(shape: tuple[int, ...], dtype: cm.DType) -> cm.Array:
    return cm.Array.of(cm.TensorSpec(shape, dtype))


def _kernels(case: Case | attention.Case, target: cm.Target) -> list[cm.Compiled]:
    if isinstance(case, attention.Case):
        q, k, v = (cm.TensorSpec(shape, case.dtype) for shape in case.shapes)
        return [cm.attention.compile(q, k, v, causal=case.causal, target=target)]
    b: Any
    a, b = (
        cm.TensorSpec((rows, cols), case.dtype, (1, rows) if name in case.transposed else None)
        for name, rows, cols in (("a", case.m, case.k), ("b", case.k, case.n))
    )
    if case.weights:
        data, scales = (np.zeros((case.n, case.k // per), np.uint8) for per in (2, 32))
        b = cm.Quantized.from_parts(case.weights, data, scales).T
    if case not in WHOLE_CALLS:
        return [cm.matmul.compile(a, b, target=target, epilogue=_EPILOGUES.get(case.kind))]
    call = MatmulCall(a, b, precision="tf32")
    arrays = call.arrays | {"out": _stand_in(*call.results(target)["out"])}
    steps = call.steps(arrays, Setting(target, _WORKERS, _stand_in, None))
    return [step.variant.compiled for step in steps]


def measure(case: Case | attention.Case, target: cm.Target) -> Iterator[dict[str, Any]]:
    start = time.perf_counter()
    kernels = _kernels(case, target)
    for position, compiled in enumerate(kernels):
        name = f"  {compiled.ir.name}" if position else str(case)
        yield _row(name, compiled, start)
        start = time.perf_counter()


def _row(name: str, compiled: cm.Compiled, start: float) -> dict[str, Any]:
    _ = compiled.source
    emitted = time.perf_counter()
    report = compiled.report
    loop = sum(report.main_loop.values())
    matrix = sum(n for name, n in report.main_loop.items() if re.search("mf?ma", name.lower()))
    return {
        "case": name,
        "registers": report.registers,
        "spills": report.spills,
        "shared_bytes": report.shared_bytes,
        "instructions": sum(report.instructions.values()),
        "loop_instructions": loop,
        "matrix_instructions": matrix,
        "per_matrix_instruction": loop / matrix if matrix else None,
        "source_seconds": emitted - start,
        "assembler_seconds": time.perf_counter() - emitted,
        "warnings": report.warnings,
    }
