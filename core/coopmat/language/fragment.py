"""Fragments: matrices that a warp holds, in whatever layout the target's instructions need."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from coopmat import dtypes, ir
from coopmat.capability import MmaSpec
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr, ops
from coopmat.ir.builder import SCALARS
from coopmat.language import scalars
from coopmat.language.cells import by_arity, cell_function, cell_value
from coopmat.language.context import current
from coopmat.language.tensor import Tensor, matrix
from coopmat.layout import Role, Shape

MAX_CELLS = 1 << 20


def _operator(function: Callable[[Any, Any], Any], form: str = "plain") -> Any:
    def method(self: Fragment, other: Any) -> Any:
        if not isinstance(other, (Fragment, *SCALARS)):
            return NotImplemented
        operands = (other, self) if form == "swapped" else (self, other)
        return combine(function, operands, into=self if form == "in place" else None)

    return method


class Fragment:
    """A mutable matrix. `b = a` aliases it; `execute`, `fill` and `+=` change it in place."""

    __array_ufunc__ = None

    def __init__(
        self, role: Role, rows: int, cols: int, dtype: DType, instruction: str | None = None
    ) -> None:
        if rows * cols > MAX_CELLS:
            raise KernelError(f"a fragment has at most {MAX_CELLS:,} cells, not {rows}x{cols}")
        b = current()
        self.ir = ir.Fragment(b.new_id(), b.assigning, role, rows, cols, dtype, instruction)

    @staticmethod
    def empty(role: Role, shape: Shape | MmaSpec, dtype: DType | None = None) -> Fragment:
        """A fragment that holds nothing yet. With an `MmaSpec`, `dtype` defaults to its own."""
        if not isinstance(role, Role):
            raise KernelError(f"the role of a fragment is cm.Role.A, B or ACC, not {role!r}")
        if isinstance(shape, MmaSpec):
            element = dtypes.as_dtype(dtype or shape.dtype(role))
            return Fragment(
                role,
                *shape.shape.of(role),
                element,
                None if shape.is_emulated else shape.instruction,
            )
        if not isinstance(shape, Shape):
            raise KernelError(f"the shape of a fragment is a cm.Shape(m, n, k), not {shape!r}")
        if dtype is None:
            raise KernelError("a fragment made from a Shape needs a dtype")
        return Fragment(role, *shape.of(role), dtypes.as_dtype(dtype))

    @staticmethod
    def full(
        role: Role, shape: Shape | MmaSpec, value: Any, dtype: DType | None = None
    ) -> Fragment:
        """A fragment with `value` in every cell."""
        fragment = Fragment.empty(role, shape, dtype)
        fragment.fill(value)
        return fragment

    @staticmethod
    def load(
        role: Role,
        shape: Shape | MmaSpec,
        view: Tensor,
        dtype: DType | None = None,
        fill: Any = 0,
        *,
        stride: Any = None,
        order: str = "row",
        transport: str | None = None,
        k_order: str = "steps",
    ) -> Fragment:
        """Loads from the corner of `view`, converting to `dtype`. Past its edge lies `fill`.

        Without `dtype`, an operand keeps the view's type, and an accumulator widens to f32, i32
        or f64. With `stride`, `view` is a flat buffer: see `Tensor.as_matrix`.
        With `transport="lanes"` each lane loads its own cells, where the target might have used
        an instruction such as `ldmatrix`. With `k_order="runs"`, which a product's A and B must
        share, a lane holds one run of k: that makes its loads from global memory wide.
        """
        if dtype is None and not isinstance(shape, MmaSpec):
            stored = view.dtype if isinstance(view, Tensor) else dtypes.f32
            dtype = dtypes.accumulator(stored) if role is Role.ACC else stored
        fragment = Fragment.empty(role, shape, dtype)._in_order(k_order)
        return fragment.reload(view, fill, stride=stride, order=order, transport=transport)

    def _in_order(self, k_order: Any) -> Fragment:
        if k_order != "steps":
            if k_order != "runs" or self.role is Role.ACC:
                raise KernelError(f"k_order is 'steps', or for A and B 'runs', not {k_order!r}")
            self.ir = dataclasses.replace(self.ir, k_order=k_order)
        return self

    def reload(
        self,
        view: Tensor,
        fill: Any = 0,
        *,
        stride: Any = None,
        order: str = "row",
        transport: str | None = None,
    ) -> Fragment:
        """As `Fragment.load`, in place."""
        if transport not in (None, "lanes"):
            raise KernelError(f"the transport of a load is None or 'lanes', not {transport!r}")
        source = _matrix_for(self, view, stride, order, "Fragment.load").view()
        current().emit(ops.FragmentLoad, self.ir, source, cell_value(fill, self.dtype), transport)
        return self

    @property
    def role(self) -> Role:
        """Its place in a product."""
        return self.ir.role

    @property
    def dtype(self) -> DType:
        """The type of its cells."""
        return self.ir.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return self.ir.rows, self.ir.cols

    def __repr__(self) -> str:
        return f"a {self.ir.rows}x{self.ir.cols} {self.dtype} fragment in role {self.role.name}"

    def __bool__(self) -> bool:
        raise KernelError(f"{self!r} is neither true nor false")

    def like(self, dtype: DType | None = None, role: Role | None = None) -> Fragment:
        """An empty fragment of the same extent."""
        same_role = role in (None, self.role)
        instruction = self.ir.instruction if same_role and dtype in (None, self.dtype) else None
        made = Fragment(role or self.role, *self.shape, dtype or self.dtype, instruction)
        return made._in_order(self.ir.k_order) if same_role else made

    def fill(self, value: Any) -> None:
        """Puts `value` in every cell."""
        current().emit(ops.FragmentFill, self.ir, cell_value(value, self.dtype))

    def assign(self, source: Fragment) -> Fragment:
        """Copies the cells of `source`, which may have another type and role, into this one."""
        _require_same_extent([self, source])
        if source is not self:
            current().emit(ops.FragmentCast, self.ir, source.ir)
        return self

    def copy(self) -> Fragment:
        """A new fragment with the same cells."""
        return self.like().assign(self)

    def map(
        self,
        function: Callable[..., Any],
        dtype: DType | None = None,
        *,
        out: Fragment | None = None,
    ) -> Fragment:
        """`function(x)`, or `function(x, row, col)`, for each cell: a new fragment, or `out`."""
        cells = cell_function([self.dtype], by_arity(function))
        dtype = dtypes.as_dtype(dtype or _result_type([self], cells.result.dtype))
        result = self.like(dtype) if out is None else out
        _require_same_extent([self, result])
        current().emit(ops.FragmentMap, result.ir, (self.ir,), cells)
        return result

    __add__, __radd__, __iadd__ = (
        _operator(operator.add, f) for f in ("plain", "swapped", "in place")
    )
    __sub__, __rsub__, __isub__ = (
        _operator(operator.sub, f) for f in ("plain", "swapped", "in place")
    )
    __mul__, __rmul__, __imul__ = (
        _operator(operator.mul, f) for f in ("plain", "swapped", "in place")
    )
    __truediv__, __rtruediv__, __itruediv__ = (
        _operator(operator.truediv, form) for form in ("plain", "swapped", "in place")
    )

    def __neg__(self) -> Fragment:
        return combine(operator.neg, [self])

    def __abs__(self) -> Fragment:
        return combine(abs, [self])


def combine(
    function: Callable[..., Any], operands: Sequence[Any], into: Fragment | None = None
) -> Fragment:
    """`function` of fragments and scalars, cell by cell. A single row or column is repeated."""
    fragments = [operand for operand in operands if isinstance(operand, Fragment)]
    shapes = [fragment.shape for fragment in fragments]
    rows, cols = map(max, zip(*shapes)) if into is None else into.shape
    for other in fragments:
        if other.shape[0] not in (1, rows) or other.shape[1] not in (1, cols):
            raise KernelError(
                f"{other!r} and the {rows}x{cols} result differ in extent",
                hint="Only a fragment of one row or one column is repeated to fit.",
            )

    def on_cells(cells: list[Expr], row: Expr, col: Expr) -> Any:
        remaining = iter(cells)
        return function(*(next(remaining) if isinstance(x, Fragment) else x for x in operands))

    cells = cell_function([fragment.dtype for fragment in fragments], on_cells)
    dtype = _result_type(fragments, cells.result.dtype)
    if into is not None and dtype.is_float and not into.dtype.is_float:
        raise KernelError(f"cannot put {dtype} results into {into!r} in place", hint="Use cm.cast.")
    if into is not None:
        result = into
    elif (rows, cols) in shapes:
        result = fragments[shapes.index((rows, cols))].like(dtype)
    else:
        result = Fragment(fragments[0].role, rows, cols, dtype)
    current().emit(ops.FragmentMap, result.ir, tuple(f.ir for f in fragments), cells)
    return result


def cast(value: Any, dtype: DType, role: Role | None = None, saturate: bool = False) -> Any:
    """A fragment or a number in another type, rounded to nearest even.

    With `saturate`, what is out of range becomes the nearest finite value. `role` gives a
    fragment a new role: an accumulator can become the next product's A.
    """
    dtype = dtypes.as_dtype(dtype)
    if not isinstance(value, Fragment):
        return scalars.convert(value, dtype, saturate)
    if saturate:
        value = combine(lambda x: scalars.convert(x, dtype, True), [value], into=value.like(dtype))
    return value.like(dtype, role and Role(role)).assign(value)


def store(
    view: Tensor,
    value: Any,
    epilogue: Callable[..., Any] | None = None,
    *,
    stride: Any = None,
    order: str = "row",
) -> None:
    """Stores a fragment or a vector at the corner of `view`, in the view's type.

    What lies past the view's edge is dropped. `epilogue(x)` or `epilogue(x, row, col)` is applied
    to each cell of a fragment on its way, and is given only positions inside the view.
    With `stride`, `view` is a flat buffer: see `Tensor.as_matrix`.
    """
    if isinstance(value, Tensor):
        raise KernelError(
            f"cm.store stores a fragment or a vector, not {value!r}",
            hint="The view comes first: cm.store(view, fragment). To copy, load a fragment first.",
        )
    if not isinstance(value, Fragment):
        if epilogue is not None:
            raise KernelError("only a fragment can be stored with an epilogue")
        scalars.store_vector(view, value)
        return
    _store(_matrix_for(value, view, stride, order, "cm.store"), value, epilogue, final=False)


def store_product(view: Tensor, acc: Fragment, epilogue: Callable[..., Any] | None) -> None:
    """`store`, with promises that let a target write each part of `acc` as soon as it is summed.

    `acc` is not used again, and the operands of its product cover `view` and do not overlap it.
    """
    _store(view, acc, epilogue, final=True)


def _store(view: Tensor, value: Fragment, epilogue: Callable[..., Any] | None, final: bool) -> None:
    target = view.writable().view()
    cells = epilogue and cell_function([value.dtype], by_arity(epilogue))
    current().emit(ops.FragmentStore, target, value.ir, cells, final)


def _matrix_for(fragment: Fragment, view: Any, stride: Any, order: str, user: str) -> Tensor:
    if stride is None and order != "row":
        raise KernelError(
            "order= goes with the stride= of a flat buffer", hint="For a view, use .T."
        )
    if stride is not None and isinstance(view, Tensor):
        return view.as_matrix(*fragment.shape, stride, order)
    return matrix(view, user)


def _require_same_extent(fragments: Sequence[Fragment]) -> None:
    for other in fragments:
        if other.shape != fragments[0].shape:
            raise KernelError(f"{fragments[0]!r} and {other!r} differ in extent")


def _result_type(fragments: Sequence[Fragment], computed: DType) -> DType:
    """Floats keep the type that they share, although the arithmetic is done in at least f32."""
    own = fragments[0].dtype
    shared = all(fragment.dtype is own for fragment in fragments)
    return own if shared and own.is_float and computed.is_float else computed
