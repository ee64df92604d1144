"""Copies a large operand to the form that a GPU multiplies fastest, where that pays.

A copy handles each cell once, where the product would handle it, slowly, for every tile.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from coopmat.dtypes import DType, bf16, e8m0, f16, f32, i32, tf32, u8
from coopmat.language.loops import tile_count
from coopmat.language.signature import ALIGNMENT
from coopmat.layout import Role, Shape, cdiv
from coopmat.ops import copy_kernels, results
from coopmat.ops.call import Setting
from coopmat.ops.matmul_plan import is_aligned
from coopmat.ops.matmul_shapes import transposed
from coopmat.ops.matmul_types import Types
from coopmat.runtime.arguments import most_blocks
from coopmat.runtime.array import Array
from coopmat.runtime.kernel import Kernel
from coopmat.runtime.step import Step

# All from GPUs' published rates. About here, a copy takes as long as it saves.
_LEAST_SIDE, _LEAST_DEPTH = 512, 128
_LEAST_SIDE_TO_WIDEN = 2048  # unless that opens a faster instruction
_LEAST_WORK = 1 << 30  # multiply-adds that pay for a launch; a quarter of it beside tf32
_FEW_ROWS = 32  # which are bound by memory, whatever multiplies them
_MOST_WIDENED_BYTES = 1 << 30  # weights are often quantised because memory is short

_NAMES = "a", "b"


class Product(NamedTuple):
    """The arguments of `matmul_plan.plan`."""

    arrays: dict[str, Array]
    types: Types
    setting: Setting


def realigned(
    arrays: Mapping[str, Array], types: Types, setting: Setting
) -> tuple[list[Step], list[Product]]:
    """The copies, and the product of them. A second product runs only if the first cannot."""
    a, b = arrays["a"], arrays["b"]
    # As with split K, one kernel does the whole job unless it is for a known device.
    is_gpu = setting.workers and "any_alignment" not in setting.target.features
    if (
        not is_gpu
        or min(a.ndim, b.ndim) < 2
        or a.shape[-1] < _LEAST_DEPTH
        or not arrays["out"].size
    ):
        return [], [Product(dict(arrays), types, setting)]
    copies = _Copies(dict(arrays), types, setting)
    spares = [spare for name in _NAMES if (spare := copies.rebase(name))]
    for name in _NAMES:
        copies.widen(name)
    copies.turn()
    for name in _NAMES:
        copies.align(name)
    return copies.steps, [Product(copies.arrays, copies.types, setting), *spares]


class _Copies:
    def __init__(self, arrays: dict[str, Array], types: Types, setting: Setting) -> None:
        self.arrays, self.types, self.setting = arrays, types, setting
        self.target, self.work = setting.target, arrays["out"].size * arrays["a"].shape[-1]
        self.steps: list[Step] = []

    def rebase(self, name: str) -> Product | None:
        """Brings MX weights into the range of the f16 beside them, by a factor for each line.

        Only the device knows whether they fit, so this returns the product for when they do not.
        """
        cells, scales = self._by_lines(name), self.arrays.get(f"{name}_scales")
        if scales is None or scales.dtype is not e8m0 or f16 not in self.types.operands:
            return None
        least, greatest = copy_kernels.f16_exponents(cells.dtype)
        pays = self._uses(name) > _FEW_ROWS and 4 * self.work >= _LEAST_WORK
        if not (pays and least < greatest and self._has_unit(f16)):
            return None
        scales, scratch = self._by_lines(f"{name}_scales"), self.setting.scratch
        narrow, factors = scratch(scales.shape, f16), scratch((*scales.shape[:-1], 1), f32)
        wanted, lines = scratch((2,), i32), (copy_kernels.THREADS // self.target.lanes, 1)
        arguments = cells, scales, narrow, factors, wanted, self._block(name)
        self._launch(copy_kernels.expect_narrow, 1, wanted)
        self._launch(copy_kernels.rebase, tile_count(factors.shape, lines), *arguments)
        unsplit = self.setting._replace(workers=None, schedule=None)
        spare = Product(self.arrays | {"wanted": wanted.viewed((1,), (1,), 1)}, self.types, unsplit)
        self.arrays |= {"wanted": wanted, "factors": _as_operand(name, factors)}
        self.arrays[f"{name}_scales"] = _as_operand(name, narrow)
        self.types = self.types._replace(operands=(f16, f16))
        return spare

    def widen(self, name: str) -> None:
        """Applies an operand's scales, after which the product is a plain one."""
        cells, (dtype, other) = self._by_lines(name), self.types.operands
        if not self._block(name) or dtype is not other or dtype not in (f16, bf16):
            return
        stored = self.arrays["a"].dtype, self.arrays["b"].dtype
        if any(x.scales and x.native and (x.a, x.b) == stored for x in self.target.mma):
            return
        least = _LEAST_SIDE if self.target.group_rows(dtype, dtype, f32) else _LEAST_SIDE_TO_WIDEN
        if self._uses(name) < least or self.work < _LEAST_WORK or not self._has_unit(dtype):
            return
        if cells.size * dtype.itemsize > _MOST_WIDENED_BYTES:
            return
        room = self._replace(name, dtype)
        scales = self._by_lines(f"{name}_scales")
        arguments = _bytes(cells), scales, room, cells.dtype, self._block(name)
        self._launch(
            copy_kernels.widen, tile_count(room.shape, copy_kernels.WIDENED_TILE), *arguments
        )
        del self.arrays[f"{name}_scales"]
        a, b = (0 if x == name else self._block(x) for x in _NAMES)
        self.types = self.types._replace(scale_blocks=(a, b))

    def turn(self) -> None:
        """Makes both operands contiguous along k, if the fastest instruction takes no others."""
        stored = tuple(tf32 if (x := self.arrays[name].dtype) is f32 else x for name in _NAMES)
        specs = self.target.group_rows(*self.types.operands, self.types.acc)
        rules = specs[0].layout(Role.B).opaque if specs and stored == self.types.operands else None
        if not rules or 1 in rules.axes or any(self.types.scale_blocks) or self.work < _LEAST_WORK:
            return
        across = {x: self._by_lines(x) for x in _NAMES if self._by_lines(x).strides[-1] != 1}
        if any(self._uses(name) < _LEAST_SIDE for name in across):
            return
        for name, source in across.items():
            if abs(source.strides[-2]) < abs(source.strides[-1]):  # `align` copies the others
                room = self._replace(name, source.dtype)
                # Where cells are read one by one, each takes a register.
                whole = is_aligned(source) and source.shape[-2] % ALIGNMENT == 0
                lines = ALIGNMENT // max(source.dtype.itemsize, 1 if whole else 4)
                blocks = tile_count(room.shape, copy_kernels.turned_tile(room.dtype, lines))
                self._launch(copy_kernels.turn, blocks, source, room, lines)

    def align(self, name: str) -> None:
        """Gives rows the alignment that wide and asynchronous loads need."""
        array, side = self.arrays[name], min(self.arrays["a"].shape[-2], self.arrays["b"].shape[-1])
        if side < _LEAST_SIDE or is_aligned(array) or array.packed or not self._uses(name):
            return
        by_columns = abs(array.strides[-2]) < abs(array.strides[-1])
        source = _turned(array) if by_columns else array
        room = self._room(source.shape, array.dtype)
        copy = room.viewed(source.shape, room.strides)
        self.steps.append(results.copying(source, copy, self.target))
        self.arrays[name] = _turned(copy) if by_columns else copy

    def _uses(self, name: str) -> int:
        """How often each cell is multiplied. 0 if cells repeat, as they would not in a copy."""
        array = self.arrays[name]
        repeats = any(n > 1 and not stride for n, stride in zip(array.shape, array.strides))
        return 0 if repeats else self.work // math.prod(array.shape)

    def _block(self, name: str) -> int:
        return self.types.scale_blocks[_NAMES.index(name)]

    def _by_lines(self, name: str) -> Array:
        return _as_operand(name[0], self.arrays[name])

    def _has_unit(self, dtype: DType) -> bool:
        """And keeps subnormals, through which cells are widened."""
        target = self.target
        spec = target.choose_mma(dtype, dtype, f32, Shape(64, 64, 64))
        can_copy = target.max_threads >= copy_kernels.THREADS and not target.flushes_subnormals
        return bool(spec and spec.a is dtype and can_copy)

    def _room(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Rows are padded to the multiple that kernels are specialised on."""
        return self.setting.scratch((*shape[:-1], cdiv(shape[-1], ALIGNMENT) * ALIGNMENT), dtype)

    def _replace(self, name: str, dtype: DType) -> Array:
        """Puts a temporary in an operand's place, and gives it by lines, with its padding."""
        shape = self._by_lines(name).shape
        room = self._room(shape, dtype)
        self.arrays[name] = _as_operand(name, room.viewed(shape, room.strides))
        return room

    def _launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        grid, warps = (
            min(blocks, most_blocks(self.target)),
            copy_kernels.THREADS // self.target.lanes,
        )
        self.steps.append(kernel.step(arguments, {}, self.target, grid, warps))


def _bytes(cells: Array) -> Array:
    if not cells.packed:
        return replace(cells, dtype=u8)
    shape, strides = (*cells.shape[:-1], cdiv(cells.shape[-1], 2)), cells.strides[:-1]
    return replace(
        cells, shape=shape, strides=(*(x // 2 for x in strides), 1), dtype=u8, packed=False
    )


def _as_operand(name: str, array: Array) -> Array:
    """Between [..., line, k] and the order of that operand's axes, either way."""
    return array if name == "a" else _turned(array)


def _turned(array: Array) -> Array:
    return array.viewed(*transposed((array.shape, array.strides)))
