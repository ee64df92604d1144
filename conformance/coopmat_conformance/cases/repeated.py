"""One call made again and again. Core soon takes a shortcut, by a program's `coopmat_bind`.

Every round has arrays and numbers of its own, and all results are read only after the last.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import coopmat as cm
from coopmat_conformance.buffers import PLAIN, Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases import products
from coopmat_conformance.cases.products import HALF, SPLIT
from coopmat_conformance.rig import Rig

_ROUNDS = 6
_MANY_ROUNDS = 70  # by then, core calls a bound function from native code


def cases(target: cm.Target) -> Iterator[Case]:
    for kind, as_numpy in (("device", False), ("numpy", True)):
        for place in (PLAIN, Place("col", "backwards", "offset")):
            yield Case(
                f"repeated/launch/{kind}-{place}", _launches, (as_numpy, place, _ROUNDS), True
            )
        yield Case(f"repeated/matmul/{kind}-whole", _products, (as_numpy, None))
        yield Case(f"repeated/matmul/{kind}-split", _products, (as_numpy, SPLIT), not as_numpy)
    yield Case("repeated/launch/often", _launches, (False, PLAIN, _MANY_ROUNDS), True)


@cm.kernel
def _affine(shift: int, x: cm.Tensor, scale: float, out: cm.Tensor, negate: bool) -> None:
    row = cm.block_id(0)
    for col in range(cm.thread_id(), x.shape[1], cm.warp_size()):
        value = x[row, col] * scale + shift
        out[row, col] = -value if negate else value


def _launches(rig: Rig, as_numpy: bool, place: Place, turns: int) -> None:
    rig.as_numpy, rounds = as_numpy, []
    for turn in range(turns):
        values, shift, scale = rig.random.integers(-99, 99, (3, 21)), 7 * turn - 20, turn + 0.5
        x, out = rig.input(values, cm.f16, place), rig.output(values.shape, cm.f32, place)
        rig.launch(_affine, shift, x, scale, out, turn % 2 == 1, grid=3)
        rounds.append((x, out, (values * scale + shift) * (-1) ** turn))
    for turn, (_, out, expected) in enumerate(rounds, 1):
        rig.expect(out, expected, what=f"the result of launch {turn}")


def _products(rig: Rig, as_numpy: bool, schedule: cm.Schedule | None) -> None:
    rig.as_numpy, rounds = as_numpy, []

    def finish(x: Any, row: Any, col: Any) -> Any:
        return x + bias[col]

    for _ in range(_ROUNDS):
        product, values = products.exact(rig, 5, 19, 75, HALF), rig.random.integers(-99, 99, 19)
        (a, b, c), out = product.inputs(rig), rig.output(product.c.shape, cm.f32)
        bias = rig.input(values, cm.f32).array
        rig.matmul(a, b, c=c, out=out, epilogue=finish, schedule=schedule)
        rounds.append(((a, b, c, bias), out, product.result() + values))
    for turn, (_, out, expected) in enumerate(rounds, 1):
        rig.expect(out, expected, what=f"the result of call {turn}")
