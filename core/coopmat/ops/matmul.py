"""`cm.matmul`: everything between the user's arrays and the kernel."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from coopmat import dtypes, plugin
from coopmat.capability import MatmulProblem, Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.fragment import arity
from coopmat.language.loops import tile_count
from coopmat.language.signature import ALIGNMENT, NARROW_LIMIT
from coopmat.ops import kernels, results
from coopmat.ops.matmul_shapes import kernel_views, result_shape
from coopmat.ops.matmul_types import Types, matmul_types
from coopmat.ops.schedule import matmul_schedule
from coopmat.runtime import devices
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.kernel import Variant, require_writable
from coopmat.sim.engine import Grid

Epilogue = Callable[..., Any]


class _Launch(NamedTuple):
    variant: Variant
    arguments: list[Any]
    captured: list[Array]
    grid: Grid


class _Call:
    """The checked arguments of one call."""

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
            if not isinstance(factor, int | float | numbers.Real):
                raise ArgumentError(f"{name} must be a real number, not {factor!r}")
        if precision not in (None, "f32", "tf32"):
            raise ArgumentError(f"precision is 'f32' (the default) or 'tf32', not {precision!r}")
        self.a, self.b = Array.of(a), Array.of(b)
        # As in BLAS, c is not read when beta is 0, so it may hold NaN.
        self.c = None if c is None or beta == 0 else Array.of(c)
        self.alpha = None if alpha == 1 else alpha
        self.beta = None if beta == 1 or self.c is None else beta
        self.shape = result_shape(self.a.shape, self.b.shape)
        self.out_dtype = None if out_dtype is None else dtypes.as_dtype(out_dtype)
        self.out = None if out is None else results.given_output(out, self.shape, self.out_dtype)
        self.precision, self.epilogue = precision, epilogue
        self.inputs = [self.a, self.b] if self.c is None else [self.a, self.b, self.c]

    def types(self, target: Target) -> Types:
        whole = all(
            factor is None or float(factor).is_integer() for factor in (self.alpha, self.beta)
        )
        c = None if self.c is None else self.c.dtype
        out = self.out_dtype if self.out is None else self.out.dtype
        count = 0 if self.epilogue is None else _epilogue_arity(self.epilogue)
        return matmul_types(
            self.a.dtype, self.b.dtype, c, out, whole, self.precision, count, target
        )

    def launch(self, out: Array, types: Types, target: Target, workers: int | None) -> _Launch:
        layouts = [
            None if x is None else (x.shape, x.strides) for x in (self.a, self.b, out, self.c)
        ]
        views = kernel_views(*layouts, self.epilogue is None)
        a, b, operands = self.a, self.b, types.operands
        if views.swapped:
            a, b, types = b, a, types._replace(operands=(operands[1], operands[0]))
        given: dict[str, Any] = {
            "a": a.viewed(*views.a),
            "b": b.viewed(*views.b),
            "out": out.viewed(*views.out),
        }
        constants: dict[str, Any] = {}
        optional = {
            "c": None if self.c is None or views.c is None else self.c.viewed(*views.c),
            "alpha": _factor("alpha", self.alpha, types.scaled),
            "beta": _factor("beta", self.beta, types.scaled),
        }
        for name, value in optional.items():
            (constants if value is None else given)[name] = value

        *batch, m, n = views.out[0]
        sizes = math.prod(batch), m, n, views.a[0][-1]
        aligned = all(_is_aligned(given[name]) for name in "ab")
        problem = MatmulProblem(
            *sizes, a.dtype, b.dtype, types.operands, types.acc, aligned, workers
        )
        schedule = matmul_schedule(target, problem)
        constants |= {"tile": schedule.tile, "types": types, "epilogue": self.epilogue}
        variant, captured = kernels.matmul.specialise(
            given, constants, target, schedule.warps, schedule.stages
        )
        blocks = min(tile_count(views.out[0], schedule.tile), target.max_grid[0], NARROW_LIMIT - 1)
        return _Launch(variant, list(given.values()), captured, (blocks, 1, 1))


def _is_aligned(array: Array) -> bool:
    strides = [stride for n, stride in zip(array.shape, array.strides) if n != 1]
    starts = [array.address, *(stride * array.bits // 8 for stride in strides if stride != 1)]
    return 1 in strides[-2:] and all(start % ALIGNMENT == 0 for start in starts)


def _epilogue_arity(epilogue: Any) -> int:
    count = arity(epilogue) if callable(epilogue) else None
    if count not in (1, 3, 4):
        raise ArgumentError(
            "an epilogue is a function of (x), of (x, row, col) or of (x, row, col, batch)",
            hint="It reaches arrays such as a bias as any Python function does: by their names.",
        )
    return count


def _factor(name: str, value: Any, dtype: DType) -> Any:
    if value is None:
        return None
    if math.isfinite(value) and not dtype.min <= value <= dtype.max:
        raise ArgumentError(
            f"{name}={value} is out of the range of {dtype}, which it is applied in"
        )
    return dtype.numpy.type(value)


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

        `epilogue` is applied to each sum before it is stored: a function of `(x)`, `(x, row, col)`
        or `(x, row, col, batch)` in the kernel language, which may index arrays that it can see.
        """
        call = _Call(a, b, c, alpha, beta, out, out_dtype, precision, epilogue)
        chosen = devices.choose(
            device, call.inputs if call.out is None else [*call.inputs, call.out]
        )
        types = call.types(chosen.target)
        if call.out is None:
            result, finish = results.new_output(a, call.a, call.shape, types.out)
        else:
            result, finish = call.out, lambda: out
            require_writable("out", result)
        launch = call.launch(result, types, chosen.target, chosen.workers)
        written = result
        if call.out is not None and _is_read(result, call, launch.captured):
            written = results.empty_beside(result, result.shape, result.dtype)
            launch = call.launch(written, types, chosen.target, chosen.workers)
        launch.variant.run(chosen, launch.arguments + launch.captured, launch.grid, stream)
        if written is not result:
            results.copy(written, result, chosen, stream)
        return finish()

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
        types = call.types(chosen)
        result = Array.of(TensorSpec(call.shape, types.out)) if call.out is None else call.out
        compiled = call.launch(result, types, chosen, None).variant.compiled
        _ = compiled.source  # so that what the target cannot do is refused here
        return compiled


def _is_read(out: Array, call: _Call, captured: list[Array]) -> bool:
    """Whether writing `out` could change what the kernel has yet to read."""
    read, c = [call.a, call.b, *captured], call.c
    # A cell of c is read just before the same cell of out is written, so c may be out itself.
    if c is not None and any(
        getattr(c, x) != getattr(out, x) for x in ("address", "shape", "strides", "dtype")
    ):
        read.append(c)
    return any(map(out.overlaps, read))


matmul = Matmul()
