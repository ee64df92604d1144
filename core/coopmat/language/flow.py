"""Run-time branches and loops, written around Python code that is traced once for each path."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any

from coopmat.errors import KernelError
from coopmat.ir import Expr, ops
from coopmat.ir.builder import SCALARS
from coopmat.language import merge
from coopmat.language.context import current
from coopmat.language.frames import RESULT, RETURNED, UNSET, Frame, Undefined
from coopmat.language.loops import RunTimeLoop
from coopmat.language.merge import Carrier, Slot, Snapshot


class Exit(enum.Enum):
    """How a run of statements ended, if not by reaching its end."""

    BREAK = enum.auto()  # of a loop that runs at compile time
    CONTINUE = enum.auto()
    RETURN = enum.auto()  # from a helper
    JUMPED = enum.auto()  # by an op: what follows is never reached


Path = Callable[[], Exit | None]


def branch(frames: list[Frame], condition: Expr, then: Path, otherwise: Path) -> Exit | None:
    """Traces both paths, and leaves each name with the value of the one that was taken."""
    b, before, location = current(), Snapshot(frames), current().location
    own = id(frames[-1].names)
    bodies, exits, outcomes = [], [], []
    for path in (then, otherwise):
        with b.region() as body:
            ended = path()
        b.location = location
        values = before.now()
        before.restore()
        bodies.append(body)
        exits.append(ended)
        if ended is Exit.RETURN:  # its own names are not read again
            values = {s: v for s, v in values.items() if s[0] != own or s[1] in (RETURNED, RESULT)}
        outcomes.append({} if ended is Exit.JUMPED else values)

    carriers: dict[Slot, Carrier] = {}
    for slot in outcomes[0] | outcomes[1]:
        missing = [merge.MAYBE_UNASSIGNED if ended is None else UNSET for ended in exits]
        candidates = [values.get(slot, gap) for values, gap in zip(outcomes, missing)]
        if any(
            v is not UNSET and not merge.same(v, before.values.get(slot, UNSET)) for v in candidates
        ):
            carriers[slot] = merge.carrier(slot[1], candidates)
    aliased = {slot for values in outcomes for slot in merge.aliases(carriers, values)}
    for body, values in zip(bodies, outcomes):
        with b.region() as stores:
            merge.store_all(carriers, values)
        body += stores
    b.emit(ops.If, condition, *map(tuple, bodies))
    before.put({slot: held.load() for slot, held in carriers.items()})
    before.put(dict.fromkeys(aliased, merge.ALIASED))
    if None in exits:
        return None
    return Exit.RETURN if Exit.RETURN in exits else Exit.JUMPED


class OpenLoop:
    """A run-time loop whose body is being traced.

    Which names the body rebinds, and to what types, is found by tracing it. If that shows
    something new, the trace is thrown away and made again.
    """

    def __init__(self, frames: list[Frame], kind: RunTimeLoop, assigned: Iterable[str]) -> None:
        self.kind = kind
        self._before = Snapshot(frames)
        self._own = id(frames[-1].names)
        self._seen: dict[Slot, list[Any]] = {}
        self._carriers: dict[Slot, Carrier] = {}
        self._settled = False
        # A number that the body assigns to is a run-time one from the first trace on, or that
        # trace might fail on its starting value, as in a division by a count of zero.
        for name in assigned:
            value = frames[-1].names.get(name)
            if isinstance(value, SCALARS):
                self._seen[self._own, name] = [Expr(current(), current().expr(value).operand)]

    def trace(self, body: Callable[[Any], Exit | None]) -> None:
        b, before = current(), self._before
        start, location = len(b.ops), b.location
        while not self._settled:
            del b.ops[start:]
            before.restore()
            b.location, self._settled = location, True
            self._carriers = {
                slot: merge.carrier(slot[1], [before.values[slot], *values])
                for slot, values in self._seen.items()
            }
            self._note(dict.fromkeys(merge.aliases(self._carriers, before.values), merge.ALIASED))
            merge.store_all(self._carriers, before.values)
            with self.kind.body() as item:
                before.put({slot: held.load() for slot, held in self._carriers.items()})
                if (self._own, RETURNED) in self._carriers:
                    before.put({(self._own, RETURNED): False, (self._own, RESULT): UNSET})
                if body(item) is None:
                    self.carry()
                b.location = location
        new = before.now().keys() - before.values.keys()
        before.restore()
        before.put(dict.fromkeys(new, merge.MAYBE_UNASSIGNED))
        before.put({slot: held.load() for slot, held in self._carriers.items()})

    def carry(self) -> None:
        """Saves the names, at a point from which the loop goes round again or is left."""
        values = {s: v for s, v in self._before.now().items() if s in self._before.values}
        self._note(values)
        if self._settled:
            self._note(dict.fromkeys(merge.aliases(self._carriers, values), merge.ALIASED))
            merge.store_all(self._carriers, values)

    def jump(self, kind: str, statement: str) -> Exit:
        self.require_jumps(statement)
        self.carry()
        current().emit(ops.Jump, kind)
        return Exit.JUMPED

    def require_jumps(self, statement: str) -> None:
        if not self.kind.allows_jumps:
            hint = "Put the rest of the body under an `if`."
            raise KernelError(f"`{statement}` cannot leave the body of {self.kind.name}", hint=hint)

    def _note(self, values: merge.Values) -> None:
        for slot, value in values.items():
            held = self._carriers.get(slot)
            initial = self._before.values[slot]
            if isinstance(initial, Undefined):
                continue
            if not (held.accepts(value) if held else merge.same(value, initial)):
                self._seen.setdefault(slot, []).append(value)
                self._settled = False
