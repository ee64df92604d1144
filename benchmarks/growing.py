"""Kernels that grow with `n`, each in a way of its own, to see how compile time follows."""

from typing import Any

import coopmat as cm

_TILE = cm.Shape(16, 16, 16)


@cm.kernel
def arithmetic(x: cm.Tensor, n: cm.Const) -> None:
    value, index = x[0, 0], cm.thread_id()
    for i in cm.unroll(n):
        value = value * value + i
        index = (index ^ i) * 3 + index // 4
    x[0, index] = value


@cm.kernel
def loads(x: cm.Tensor, n: cm.Const) -> None:
    values = [x[i, cm.thread_id()] for i in cm.unroll(n)]
    for i, value in enumerate(values):
        x[i + 1, cm.thread_id()] = value


@cm.kernel
def fragments(x: cm.Tensor, n: cm.Const) -> None:
    sums = [cm.Fragment.full(cm.Role.ACC, _TILE, 0, cm.f32) for _ in cm.unroll(n // 8)]
    for k in range(0, x.shape[1], _TILE.k):
        b = cm.Fragment.load(cm.Role.B, _TILE, x[k:, :])
        for i, acc in enumerate(sums):
            cm.execute(cm.Fragment.load(cm.Role.A, _TILE, x[16 * i :, k:]), b, acc)
    for i, acc in enumerate(sums):
        cm.store(x[16 * i :, :], acc)


@cm.kernel
def one_fragment(x: cm.Tensor, n: cm.Const) -> None:
    acc = cm.Fragment.load(cm.Role.ACC, cm.Shape(2 * n, 16, 16), x)
    cm.store(x, acc - cm.row_max(acc))


@cm.kernel
def branches(x: cm.Tensor, n: cm.Const) -> None:
    total = 0.0
    for i in cm.unroll(n):
        if x[i, 0] > total:
            total += 1
    x[0, 0] = total


@cm.kernel
def branches_on_a_list(x: cm.Tensor, n: cm.Const) -> None:
    values = [x[i, 0] for i in cm.unroll(n)]
    for i in cm.unroll(n):
        if values[i] < 0:
            values[i] = x[i, 1]
    x[0, 0] = sum(values)


@cm.kernel
def loops(x: cm.Tensor, n: cm.Const) -> None:
    total = 0.0
    for i in cm.unroll(n):
        for k in range(x.shape[1]):
            total += x[i, k]
    x[0, 0] = total


@cm.kernel
def carried(x: cm.Tensor, n: cm.Const) -> None:
    window = [0.0] * n
    for k in range(x.shape[1]):
        window = [*window[1:], cm.f32(x[0, k])]
    x[0, 0] = window[0]


def _clamped(value: Any, limit: Any) -> Any:
    if value > limit:
        return limit
    return value


@cm.kernel
def helpers(x: cm.Tensor, n: cm.Const) -> None:
    value = cm.f32(x[0, 0])
    for i in cm.unroll(n):
        value = _clamped(value * 2, i + 0.5)
    x[0, 0] = value


@cm.kernel
def shared_buffers(x: cm.Tensor, n: cm.Const) -> None:
    value = x[0, 0]
    for _ in cm.unroll(n // 2):
        buffer = cm.shared((32,), cm.f16)
        buffer[cm.lane_id()] = value
        cm.barrier()
        value = buffer[31 - cm.lane_id()]
    x[0, 0] = value


KERNELS = [
    *(arithmetic, loads, fragments, one_fragment, branches, branches_on_a_list),
    *(loops, carried, helpers, shared_buffers),
]
