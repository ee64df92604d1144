"""`cm.matmul`: everything between the user's arrays and the kernel."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from coopmat import dtypes
from coopmat.capability import Schedule, Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.cells import arity
from coopmat.ops import matmul_plan, quant_matmul, results
from coopmat.ops.call import Call, Setting, compiled_by
from coopmat.ops.matmul_shapes import Sizes, result_shape
from coopmat.ops.matmul_types import Types, matmul_types
from coopmat.ops.quantized import Quantized
from coopmat.ops.realign import realigned
from coopmat.runtime.array import Array
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.shortcuts.keys import COMPILE_TIME, FACTOR, OPTION, RUN_TIME, is_fraction
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Writer
from coopmat.runtime.step import Step

Epilogue = Callable[..., Any]

TABLES = *[RUN_TIME] * 4, COMPILE_TIME, FACTOR, FACTOR, *[OPTION] * 3
_shortcuts = Shortcuts(TABLES)


class MatmulCall(Call):
    def __init__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        alpha: Any = 1,
        beta: Any = 1,
        out: Any = None,
        out_dtype: Any = None,
        precision: str | None = None,
        epilogue: Epilogue | None = None,
    ) -> None:
        for name, factor in (("alpha", alpha), ("beta", beta)):
            if not isinstance(factor, (int, float, numbers.Real)):
                raise ArgumentError(f"{name} must be a real number, not {factor!r}")
        if precision not in (None, "f32", "tf32"):
            raise ArgumentError(f"precision is 'f32' (the default) or 'tf32', not {precision!r}")
        self.values = a, b, c, out, epilogue, alpha, beta, out_dtype, precision
        self._factors = {"alpha": alpha, "beta": beta}
        self.like = a.data if type(a) is Quantized else a
        places: dict[str, tuple[int, str | None]] = {"c": (2, None), "out": (3, None)}
        arrays, formats = {}, []
        for position, (name, operand) in enumerate((("a", a), ("b", b))):
            parts = quant_matmul.parts(name, operand)
            arrays[name], places[name] = parts.cells, (position, parts.format and "cells")
            formats.append(parts.format)
            if parts.scales is not None:
                arrays[f"{name}_scales"] = parts.scales
                places[f"{name}_scales"] = position, "factors"
                alpha = float(alpha) * parts.factor
        if c is not None and beta != 0:  # as in BLAS, c is not read otherwise, so it may hold NaN
            arrays["c"] = Array.of(c)
        self.alpha = None if alpha == 1 else alpha
        self.beta = None if beta == 1 or "c" not in arrays else beta
        self.shape = result_shape(arrays["a"].shape, arrays["b"].shape)
        self.out_dtype = None if out_dtype is None else dtypes.as_dtype(out_dtype)
        if out is not None:
            arrays["out"] = results.given_output(out, self.shape, self.out_dtype)
        self.arrays, self.places, self.formats = arrays, places, (formats[0], formats[1])
        self.precision, self.epilogue = precision, epilogue
        self.function_at = None if epilogue is None else 4
        self.arity = 0 if epilogue is None else _epilogue_arity(epilogue)

    def results(self, target: Target) -> dict[str, tuple[Sizes, DType]]:
        return {"out": (self.shape, self._types(target).out)}

    def schedule(self, arrays: Mapping[str, Array], setting: Setting) -> Schedule:
        products = realigned(arrays, self._types(setting.target), setting)[1]
        return matmul_plan.plan(*products[0]).schedule

    def steps(self, arrays: Mapping[str, Array], setting: Setting) -> list[Step]:
        steps, products = realigned(arrays, self._types(setting.target), setting)
        ending = self.alpha, self.beta, self.epilogue, setting.scratch
        return steps + [
            x for one in products for x in matmul_plan.plan(*one).steps(one.arrays, *ending)
        ]

    def may_be_out(self, name: str) -> bool:
        # A cell of c is read just before the same cell of out is written.
        return name == "c" and self.arrays["c"].kind()[:3] == self.arrays["out"].kind()[:3]

    def guard(self, writer: Writer) -> dict[str, Any]:
        varying = {}
        for name, place in (("alpha", 5), ("beta", 6)):
            given, used = self._factors[name], getattr(self, name)
            if is_fraction(given) and used == given:
                varying[name] = writer.number(place)
            elif is_fraction(given) and name == "alpha":  # it is times a weight's own factor
                writer.require(functools.partial(operator.eq, given), place)
        return varying

    def _types(self, target: Target) -> Types:
        whole = not (self.alpha or 0) % 1 and not (self.beta or 0) % 1
        a, b = self.arrays["a"].dtype, self.arrays["b"].dtype
        c = self.arrays["c"].dtype if "c" in self.arrays else None
        out = self.arrays["out"].dtype if "out" in self.arrays else self.out_dtype
        types = matmul_types(a, b, c, out, whole, self.precision, self.arity, target)
        return quant_matmul.scaled_types(types, self.formats) if any(self.formats) else types


def _epilogue_arity(epilogue: Any) -> int:
    count = arity(epilogue) if callable(epilogue) else None
    if count not in (1, 3, 4):
        raise ArgumentError(
            "an epilogue is a function of (x), of (x, row, col) or of (x, row, col, batch)",
            hint="It reaches arrays such as a bias as any Python function does: by their names.",
        )
    return count


def _compile(
    a: Any,
    b: Any,
    *,
    target: str | Target | None = None,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    epilogue: Epilogue | None = None,
    schedule: Schedule | None = None,
) -> Compiled:
    """The main kernel of such a call there. A `TensorSpec` may stand for an array."""
    call = MatmulCall(a, b, c, alpha, beta, out, out_dtype, precision, epilogue)
    return call.compile(target, schedule)


@compiled_by(_compile)
def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    epilogue: Epilogue | None = None,
    schedule: Schedule | None = None,
    device: str | Device | None = None,
    stream: Any = None,
) -> Any:
    """`alpha * a @ b + beta * c`, with NumPy's rules for batches and vectors.

    Products are summed in f32, or in f64 or i32. The result has the inputs' type (i32 for
    integers, f32 for fp8 and narrower) and is the same kind of array as `a`. `out` may overlap
    any input. `precision="tf32"` allows f32 operands to be rounded to 10 fraction bits.
    Either operand may be a `Quantized` whose blocks run along the axis that is summed over.

    `epilogue` is applied to each sum before it is stored: a function of `(x)`, `(x, row, col)`
    or `(x, row, col, batch)` in the kernel language, which may index arrays that it can see.
    `schedule` replaces the target's own choice of tiles.
    """
    result = _shortcuts.run(
        a, b, c, out, epilogue, alpha, beta, out_dtype, precision, schedule, device, stream
    )
    if result is not None:
        return result
    call = MatmulCall(a, b, c, alpha, beta, out, out_dtype, precision, epilogue)
    return call.run(schedule, device, stream, _shortcuts)
