"""Shows a running kernel's variables: `print` of a fragment, and `breakpoint()`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from coopmat.errors import Location
from coopmat.ir import Memory
from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array, Region, SharedRegion


def text_of(item: Any) -> str:
    return f"{item:.9g}" if isinstance(item, float) else str(item)


class Probes:
    """Collects what `ops.Probe` hands over, until it is shown. Values are as the interpreter's."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._variables: dict[str, Array] = {}
        # Each fragment's cells as `[block, warp, row, column]`, and which of them a warp holds.
        self._fragments: dict[str | int, tuple[Array, Array]] = {}

    def value(self, mask: Array, name: str, value: Array) -> None:
        whole = np.broadcast_to(value, (*self.engine.shape, value.shape[-1]))
        self._variables[name] = whole[..., 0] if whole.shape[-1] == 1 else whole

    def tensor(self, mask: Array, name: str, memory: tuple[Memory, Region], *sizes: Array) -> None:
        """The view that the first running thread has. `sizes` is its offset, shape and strides."""
        (declared, region), first = memory, self._running(mask)[0]
        offset, *rest = (int(self._each(size)[tuple(first)]) for size in sizes)
        shape, strides = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        cells, size = region.data.view(declared.dtype.numpy), declared.dtype.itemsize
        reach = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
        low, high = (offset + sum(pick(x, 0) for x in reach) for pick in (min, max))
        if min(shape, default=1) < 1 or low < 0 or high * size >= region.size:
            self._variables[name] = cells[:0]
            return
        if isinstance(region, SharedRegion):
            shape, strides = [self.engine.shape[0], *shape], [region.pitch // size, *strides]
        view = as_strided(cells[offset:].view(f"u{size}"), shape, [x * size for x in strides])
        self._variables[name] = view.view(cells.dtype)
        self._variables[name].flags.writeable = False

    def cell(self, mask: Array, key: str | int, _: str, rows: int, cols: int, *cell: Array) -> None:
        engine = self.engine
        row, col, value = map(self._each, cell)
        if key not in self._fragments:
            shape = engine.shape[0], engine.warps, rows, cols
            self._fragments[key] = np.zeros(shape, value.dtype), np.zeros(shape, bool)
        blocks, threads = at = tuple(self._running(mask).T)
        place = blocks, threads // engine.lanes, row[at], col[at]
        cells, held = self._fragments[key]
        cells[place], held[place] = value[at], True

    def print(self, mask: Array, *parts: str | int | Array) -> None:
        """Once for each warp; or for each block, if a fragment belongs to the whole block."""
        engine, matrices = self.engine, self._matrices()
        by_block = any(matrix.ndim == 3 for matrix in matrices.values())
        seen = set()
        for block, thread in self._running(mask):
            warp = 0 if by_block else thread // engine.lanes
            if (block, warp) in seen:
                continue
            seen.add((block, warp))
            texts = []
            for part in parts:
                if isinstance(part, int):
                    matrix = matrices[part][block]
                    texts.append(_matrix_text(matrix if matrix.ndim == 2 else matrix[warp]))
                else:
                    shown = (
                        part if isinstance(part, str) else self._each(part)[block, thread].item()
                    )
                    texts.append(text_of(shown))
            who = f"block {engine.block_name(block)}" + ("" if by_block else f", warp {warp}")
            print(f"{who}: {''.join(texts).replace(' ' + chr(10), chr(10))}".rstrip())

    def stop(self, mask: Array) -> None:
        """Calls `breakpoint()` from a frame that has the user's line, and arrays for variables."""
        engine, where = self.engine, self.engine.location or Location("<kernel>", 1)
        names = {str(key): matrix for key, matrix in self._matrices().items()} | self._variables
        self._variables = {}
        helpers = {
            "np": np,
            "active": np.broadcast_to(mask, engine.shape),
            "blocks": np.concatenate(engine.block_id, 1),
        }
        exec(compile("\n" * (where.line - 1) + "breakpoint()", where.file, "exec"), helpers, names)

    def _matrices(self) -> dict[str | int, Array]:
        """Takes the fragments. One that warps share is put together, and has no axis for them."""
        found = {}
        for key, (cells, held) in self._fragments.items():
            shared = (held.any((2, 3)) & ~held.all((2, 3))).any()
            holder = held.argmax(1)[:, None]
            found[key] = np.take_along_axis(cells, holder, 1)[:, 0] if shared else cells
        self._fragments = {}
        return found

    def _each(self, value: Array) -> Array:
        return np.broadcast_to(value[..., 0], self.engine.shape)

    def _running(self, mask: Array) -> Array:
        return np.argwhere(np.broadcast_to(mask, self.engine.shape))


def _matrix_text(matrix: Array) -> str:
    return f"\n{np.array2string(matrix, sys.maxsize, threshold=sys.maxsize)}\n"
