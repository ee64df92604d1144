"""Atomic operations under contention. What is checked holds in whatever order threads arrive."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.case import Case
from coopmat_conformance.cases.elementwise import global_id
from coopmat_conformance.rig import Rig

_FOLDS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BLOCKS, _WARPS, _CELLS = 3, 4, 2


def cases(target: cm.Target) -> Iterator[Case]:
    for dtype, space in itertools.product(
        (cm.i32, cm.u32, cm.i64, cm.u64, cm.f32, cm.f64), ("global", "shared")
    ):
        kinds = ["add", "exchange"] if dtype.is_float else [*_FOLDS, "exchange", "compare_exchange"]
        for kind in kinds:
            quick = kind == "add" or (dtype.bits == 32 and space == "global")
            name = f"atomic/{dtype}/{kind.replace('_', '-')}-{space}"
            yield Case(name, _atomic, (dtype, kind, space == "shared"), quick)


@cm.kernel
def _contend(
    cells: cm.Tensor, values: cm.Tensor, seen: cm.Tensor, function: cm.Const, in_shared: cm.Const
) -> None:
    i, me = global_id(), cm.thread_id()
    place = cells[cm.block_id(0) if in_shared else 0]
    if in_shared:
        place = cm.shared(_CELLS, cells.dtype)
        if me < _CELLS:
            place[me] = cells[cm.block_id(0), me]
        cm.barrier()
    expected = [7] if function is cm.atomic_compare_exchange else []
    seen[i] = function(place, me % _CELLS, *expected, values[i])
    if in_shared:
        cm.barrier()
        if me < _CELLS:
            cells[cm.block_id(0), me] = place[me]


def _atomic(rig: Rig, dtype: cm.DType, kind: str, in_shared: bool) -> None:
    groups, threads = _BLOCKS if in_shared else 1, _BLOCKS * _WARPS * rig.lanes
    values = numbers.anything(rig.random, (threads,), dtype)
    start = numbers.anything(rig.random, (groups, _CELLS), dtype)
    if kind in ("and", "or"):  # one bit each, or the cell would soon be all alike
        bits = np.ones_like(values) << rig.random.integers(0, dtype.bits, threads).astype(
            values.dtype
        )
        values = (bits if kind == "or" else ~bits) ^ (
            bits * (rig.random.random(threads) > 16 / threads)
        )
    elif kind == "add":
        values = np.full(threads, 3 if dtype.is_float else dtype.max // 3, dtype.numpy)
        start = np.trunc(start) if dtype.is_float else start
    elif kind == "compare_exchange":
        values, start[:, 0] = values | 8, 7
    cells, seen = rig.output(start.shape, dtype, holding=start), rig.output((threads,), dtype)
    function = getattr(cm, f"atomic_{kind}")
    given = rig.input(values, dtype)
    rig.launch(_contend, cells, given, seen, function, in_shared, grid=_BLOCKS, warps=_WARPS)

    def by_cell(items: Any) -> Any:
        return items.reshape(groups, -1, _CELLS)

    def with_last(old: Any) -> Any:
        return np.sort(np.concatenate([by_cell(old), cells.read()[:, None]], 1), 1)

    history = np.concatenate([start[:, None], by_cell(values)], 1)
    if kind in _FOLDS:
        rig.expect(cells, _FOLDS[kind].reduce(history, 1, dtype.numpy))
    if kind in ("add", "exchange"):  # each value that the cell has held is seen once
        held = np.cumsum(history, 1, dtype.numpy) if kind == "add" else history
        rig.expect(seen, np.sort(held, 1), through=with_last, what="the old values, sorted")
    elif kind == "compare_exchange":

        def outcome(old: Any) -> Any:
            won, last = by_cell(old) == 7, cells.read()[:, None]
            kept = np.where(won, by_cell(values), by_cell(old)) == last
            return np.stack([won.sum(1), kept.all(1), last[:, 0] == start], -1)

        what = "(winners, all saw the last value, it is unchanged)"
        rig.expect(seen, [[1, 1, 0], [0, 1, 1]], through=outcome, what=what)
