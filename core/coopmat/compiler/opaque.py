"""Atoms whose layout is hidden: direct loads and stores where the rules allow, else a detour.

The detour passes through a scratch atom that belongs to the warp, under the warp's own barrier:
other warps may be in another branch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopmat.compiler.transfer import load_atoms, store_atoms
from coopmat.ir import Expr, Window, ops
from coopmat.layout import Layout, Opaque, Tiling, cdiv

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def load(b: Lowering, layout: Layout, view: Window, fill: Expr) -> Expr:
    result = b.variable("atom", fill.dtype, layout.elements_per_lane)

    def detour() -> None:
        b.write(result, conceal(b, layout, load_atoms(b, _revealed(layout), view, fill)[0, 0]))

    b.branch(_is_direct(b, layout, view), lambda: b.write(result, _load(b, layout, view)), detour)
    return b.read(result)


def store(b: Lowering, layout: Layout, view: Window, atom: Expr) -> None:
    def detour() -> None:
        store_atoms(b, _revealed(layout), view, {(0, 0): reveal(b, layout, atom)})

    b.branch(_is_direct(b, layout, view), lambda: _store(b, layout, view, atom), detour)


def conceal(b: Lowering, layout: Layout, atom: Expr) -> Expr:
    """From the revealed layout to the hidden one."""
    with _scratch(b, layout) as view:
        store_atoms(b, _revealed(layout), view, {(0, 0): atom})
        b.barrier("warp")
        return _load(b, layout, view)


def reveal(b: Lowering, layout: Layout, atom: Expr) -> Expr:
    with _scratch(b, layout) as view:
        _store(b, layout, view, atom)
        b.barrier("warp")
        return load_atoms(b, _revealed(layout), view, b.expr(0, atom.dtype))[0, 0]


def pitch(opaque: Opaque, length: int) -> int:
    """The least stride that rows of `length` cells may have."""
    step = opaque.stride_align * 8 // opaque.dtype.bits
    return int(cdiv(length, step) * step)


def _rules(layout: Layout) -> Opaque:
    assert layout.opaque
    return layout.opaque


def _revealed(layout: Layout) -> Tiling:
    return Tiling(layout, (1, 1)).revealed()


@contextlib.contextmanager
def _scratch(b: Lowering, layout: Layout) -> Iterator[Window]:
    rules = _rules(layout)
    axis = rules.axes[-1]
    stride = pitch(rules, layout.shape[axis])
    size = stride * layout.shape[1 - axis]
    b.notes[f"an opaque {rules.role.name} fragment can pass through shared memory"] = None
    with b.scratch("opaque", rules.dtype, size * b.warps, packed=rules.dtype.bits == 4) as memory:
        yield Window.of(
            b, memory, layout.shape, (stride, 1) if axis else (1, stride), b.warp_id * size
        )
        b.barrier("warp")


def _is_direct(b: Lowering, layout: Layout, view: Window) -> Expr:
    rules, memory, axis = _rules(layout), view.memory, view.contiguous_axis
    same_cells = memory.dtype is rules.dtype and memory.packed == (rules.dtype.bits == 4)
    if axis is None or axis not in rules.axes or not same_cells or memory.id in b.swizzles:
        return b.expr(False)
    stride, bits = view.strides[1 - axis], rules.dtype.bits
    aligned = min(memory.align * 8, b.facts(view.offset).multiple_of * bits) >= rules.align * 8
    if not aligned or b.facts(stride).multiple_of * bits < rules.stride_align * 8:
        return b.expr(False)
    # A stride is a 32-bit number, and rows must not overlap.
    in_range = (stride >= layout.shape[axis]) & (stride < 1 << 30)
    return in_range & view.holds(layout.shape[0] - 1, layout.shape[1] - 1)


def _place(b: Lowering, view: Window) -> tuple[object, ...]:
    axis = view.contiguous_axis or 0
    return *b.unpacked(view.memory, view.offset), view.strides[1 - axis], axis


def _load(b: Lowering, layout: Layout, view: Window) -> Expr:
    return b.define(
        ops.OpaqueLoad, view.memory.dtype, layout.elements_per_lane, layout, *_place(b, view)
    )


def _store(b: Lowering, layout: Layout, view: Window, atom: Expr) -> None:
    b.emit(ops.OpaqueStore, atom, layout, *_place(b, view))
