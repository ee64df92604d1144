"""What a target's compiler and assembler make of a case. It needs no device."""

from __future__ import annotations

import re
import time
from typing import Any

import numpy as np

import coopmat as cm
from benchmarks import attention
from benchmarks.cases import TYPES, Case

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
]


def _compiled(case: Case | attention.Case, target: cm.Target) -> cm.Compiled:
    if isinstance(case, attention.Case):
        q, k, v = (cm.TensorSpec(shape, case.dtype) for shape in case.shapes)
        return cm.attention.compile(q, k, v, causal=case.causal, target=target)
    a, b = (
        cm.TensorSpec((rows, cols), case.dtype, (1, rows) if name in case.transposed else None)
        for name, rows, cols in (("a", case.m, case.k), ("b", case.k, case.n))
    )
    if case.weights:
        data, scales = (np.zeros((case.n, case.k // per), np.uint8) for per in (2, 32))
        w = cm.Quantized.from_parts(case.weights, data, scales)
        return cm.matmul.compile(a, w.T, target=target)
    return cm.matmul.compile(a, b, target=target)


def measure(case: Case | attention.Case, target: cm.Target) -> dict[str, Any]:
    start = time.perf_counter()
    compiled = _compiled(case, target)
    emitted = time.perf_counter()
    report = compiled.report
    loop = sum(report.main_loop.values())
    matrix = sum(n for name, n in report.main_loop.items() if re.search("mf?ma", name.lower()))
    return {
        "case": str(case),
        "registers": report.registers,
        "spills": report.spills,
        "shared_bytes": report.shared_bytes,
        "loop_instructions": loop,
        "matrix_instructions": matrix,
        "per_matrix_instruction": loop / matrix if matrix else None,
        "source_seconds": emitted - start,
        "assembler_seconds": time.perf_counter() - emitted,
        "warnings": report.warnings,
    }
