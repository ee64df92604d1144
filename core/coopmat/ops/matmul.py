"""`cm.matmul`: everything between the user's arrays and the kernel."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable
from typing import Any

from coopmat import dtypes, plugin
from coopmat.capability import Target
from coopmat.errors import ArgumentError
from coopmat.language.fragment import arity
from coopmat.ops import quant_matmul, results
from coopmat.ops.matmul_plan import Operands, Plan
from coopmat.ops.matmul_shapes import result_shape
from coopmat.ops.matmul_types import Types, matmul_types
from coopmat.ops.quantized import Quantized
from coopmat.runtime import devices
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.variant import require_writable

Epilogue = Callable[..., Any]

_MOST_PLANS = 4096
_plans: dict[Hashable, Plan] = {}


class _Call:
    """The checked arguments of one call."""

    formats: tuple[str | None, str | None] | None = None  # if an operand is quantised
    a_scales: Array | None = None
    b_scales: Array | None = None

    def __init__(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any,
        beta: Any,
        out: Any,
        out_dtype: Any,
        precision: str | None,
        epilogue: Epilogue | None,
    ) -> None:
        for name, factor in (("alpha", alpha), ("beta", beta)):
            if not isinstance(factor, (int, float, numbers.Real)):
                raise ArgumentError(f"{name} must be a real number, not {factor!r}")
        if precision not in (None, "f32", "tf32"):
            raise ArgumentError(f"precision is 'f32' (the default) or 'tf32', not {precision!r}")
        if type(a) is Quantized or type(b) is Quantized:
            left, right = quant_matmul.parts("a", a), quant_matmul.parts("b", b)
            a, b, self.a_scales, self.b_scales = left.cells, right.cells, left.scales, right.scales
            self.formats = left.format, right.format
            alpha = float(alpha) * left.factor * right.factor
        self.a, self.b = Array.of(a), Array.of(b)
        # As in BLAS, c is not read when beta is 0, so it may hold NaN.
        self.c = None if c is None or beta == 0 else Array.of(c)
        self.alpha = None if alpha == 1 else alpha
        self.beta = None if beta == 1 or self.c is None else beta
        self.shape = result_shape(self.a.shape, self.b.shape)
        self.out_dtype = None if out_dtype is None else dtypes.as_dtype(out_dtype)
        self.out = None if out is None else results.given_output(out, self.shape, self.out_dtype)
        self.precision, self.epilogue = precision, epilogue

    def types(self, target: Target) -> Types:
        whole = not (self.alpha or 0) % 1 and not (self.beta or 0) % 1
        c = None if self.c is None else self.c.dtype
        out = self.out_dtype if self.out is None else self.out.dtype
        count = 0 if self.epilogue is None else _epilogue_arity(self.epilogue)
        types = matmul_types(
            self.a.dtype, self.b.dtype, c, out, whole, self.precision, count, target
        )
        return quant_matmul.scaled_types(types, self.formats) if self.formats else types

    def operands(self, out: Array) -> Operands:
        return Operands(
            self.a, self.b, out, self.c, self.a_scales, self.b_scales, self.alpha, self.beta
        )

    def run(self, out: Array, types: Types, device: Device, stream: Any) -> bool:
        """False, with nothing written, if `out` overlaps what the kernel reads."""
        given, c = self.operands(out), None if self.c is None else self.c.kind()
        key = (
            device,
            types,
            self.a.kind(),
            self.b.kind(),
            out.kind(),
            c,
            self.alpha is None,
            self.beta is None,
            self.formats and tuple(None if x is None else x.kind() for x in given[4:6]),
        )
        plan = _plans.get(key)
        if plan is None:
            require_writable("out", out)
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            plan = _plans[key] = Plan(given, types, device.target, device.workers)
        return plan.run(device, given, self.epilogue, stream, shared=out is self.out)


def _epilogue_arity(epilogue: Any) -> int:
    count = arity(epilogue) if callable(epilogue) else None
    if count not in (1, 3, 4):
        raise ArgumentError(
            "an epilogue is a function of (x), of (x, row, col) or of (x, row, col, batch)",
            hint="It reaches arrays such as a bias as any Python function does: by their names.",
        )
    return count


class Matmul:
    def __call__(
        self,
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
        """
        call = _Call(a, b, c, alpha, beta, out, out_dtype, precision, epilogue)
        chosen = devices.choose(device, (call.a, call.b, call.c, call.out))
        types = call.types(chosen.target)
        if call.out is None:
            like = a.data if type(a) is Quantized else a
            result, finish = results.new_output(like, call.a, call.shape, types.out)
            call.run(result, types, chosen, stream)
            return finish()
        if not call.run(call.out, types, chosen, stream):
            beside = call.a, call.b, call.out
            apart = results.scratch(beside, call.shape, call.out.dtype, chosen, stream)
            call.run(apart, types, chosen, stream)
            results.copy(apart, call.out, chosen, stream)
        return out

    def compile(
        self,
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
    ) -> Compiled:
        """The kernel that such a call would launch there. A `TensorSpec` may stand for an array."""
        call = _Call(a, b, c, alpha, beta, out, out_dtype, precision, epilogue)
        chosen = devices.device().target if target is None else plugin.target(target)
        workers = devices.workers(chosen)
        types = call.types(chosen)
        result = Array.of(TensorSpec(call.shape, types.out)) if call.out is None else call.out
        given = call.operands(result)
        compiled = Plan(given, types, chosen, workers).specialise(given, epilogue)[0].compiled
        _ = compiled.source  # so that what the target cannot do is refused here
        return compiled


matmul = Matmul()
