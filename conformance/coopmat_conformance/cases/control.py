"""Branches and loops in which lanes part ways. Each function also runs as Python, as its oracle."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

import coopmat as cm
from coopmat_conformance.case import Case
from coopmat_conformance.cases import elementwise
from coopmat_conformance.rig import Rig


def if_elif_else(x: int, y: int) -> int:
    if x < y:
        result = x * 2
    elif x == y:
        result = 1000
    else:
        result = y - x
        if y % 3 == 0:
            result -= 100
    return result


def and_or_not(x: int, y: int) -> int:
    return 1 if (x > 0 and not y > 5) or -3 < y <= x else 2


def counted_loop(x: int, y: int) -> int:
    total = 0
    for i in range(x, y, 3):
        total += i * i
    return total


def backward_loop(x: int, y: int) -> int:
    total = 0
    for i in range(x, y, -2):
        total = (total * 3 + i) % 1009
    return total


def variable_step(x: int, y: int) -> int:
    total = 0
    for i in range(x, 9, y | 1):
        total += i
    return total


def while_loop(x: int, y: int) -> int:
    while y != 0:
        x, y = y, x % y
    return x


def break_and_continue(x: int, y: int) -> int:
    total = 0
    for i in range(20):
        if (i + x) % 3 == 0:
            continue
        if i > y:
            break
        total += i
    return total


def nested_loops(x: int, y: int) -> int:
    total = 0
    for i in range(abs(x) % 5):
        j = 0
        while True:
            j += 1
            if j > i + y % 3:
                break
            if j == 2:
                continue
            total += i * 10 + j
        total += 1000
    return total


def return_from_a_loop(x: int, y: int) -> int:
    for i in range(1, 12):
        if i * y > x:
            return i
    return -1


def carried_values_rotate(x: int, y: int) -> int:
    cells = [x, y, 7]
    for _ in range(x & 7):
        cells[0], cells[1], cells[2] = cells[1], cells[2], cells[0] + 1
    return cells[0] * 10_000 + cells[1] * 100 + cells[2]


_PROGRAMS = (
    *(if_elif_else, and_or_not, counted_loop, backward_loop, variable_step, while_loop),
    *(break_and_continue, nested_loops, return_from_a_loop, carried_values_rotate),
)


def cases(target: cm.Target) -> Iterator[Case]:
    for program in _PROGRAMS:
        yield Case(f"control/{program.__name__.replace('_', '-')}", _program, (program,), True)
    for name, loop in (("up", _far_up), ("down", _far_down), ("by-variable", _far_by_variable)):
        yield Case(f"control/range-at-the-ends/{name}", _at_the_ends, (loop,), True)
    yield Case("control/early-return", _early_return, quick=True)
    yield Case("control/assert-holds", _assertion, (True,), quick=True)
    yield Case("control/assert-fails", _assertion, (False,))


def _program(rig: Rig, program: Callable[[int, int], int]) -> None:
    x, y = rig.random.integers(-12, 20, (2, 201), np.int32)
    expected = np.array(list(map(program, x.tolist(), y.tolist())))
    elementwise.check(rig, program, [x, y], (cm.i32, cm.i32), expected, width=1)


def _first_turns(start: int, stop: int, step: int) -> int:
    """A number that tells the first few indices of a loop apart."""
    total, turns = 0, 0
    for i in range(start, stop, step):
        total, turns = (total * 31 + i % 1009 + 1) % 100_003, turns + 1
        if turns == 5:
            break
    return total


def _far_up(x: int, y: int, _: int) -> int:
    return _first_turns(x, y, 2**30 + 1)


def _far_down(x: int, y: int, _: int) -> int:
    return _first_turns(x, y, -1) + _first_turns(x, y, -(2**30) - 1)


def _far_by_variable(x: int, y: int, step: int) -> int:
    return _first_turns(x, y, step)


def _at_the_ends(rig: Rig, program: Callable[[int, int, int], int]) -> None:
    ends = [-(2**31), 1 - 2**31, -3, -1, 1, 2, 2**30, 2**31 - 3, 2**31 - 1]
    triples = list(itertools.product(ends, repeat=3))
    expected = np.array(list(itertools.starmap(program, triples)))
    operands = list(np.array(triples, np.int32).T)
    elementwise.check(rig, program, operands, (cm.i32, cm.i32), expected, width=1)


@cm.kernel
def _leave(out: cm.Tensor) -> None:
    i = elementwise.global_id()
    for step in range(4):
        if step == i % 5:
            return
        out[i] = out[i] + 1


def _early_return(rig: Rig) -> None:
    out = rig.output((6 * rig.lanes,), cm.i32, holding=0)
    rig.launch(_leave, out, grid=3, warps=2)
    rig.expect(out, np.arange(6 * rig.lanes) % 5)


@cm.kernel
def _insist(out: cm.Tensor, limit: int) -> None:
    assert cm.block_id(0) < limit, 'a "block" is past 100% of the limit\\'
    out[elementwise.global_id()] = 1


def _assertion(rig: Rig, holds: bool) -> None:
    out = rig.output((3 * rig.lanes,), cm.i32)
    if holds:
        rig.launch(_insist, out, 3, grid=3)
        rig.expect(out, 1)
    else:
        with rig.stopped_by(cm.DeviceError, cm.SimulationError):
            rig.launch(_insist, out, 2, grid=3)
