"""Run-time branches and loops, written around Python code that is traced once for each path."""

from __future__ import annotations

import contextlib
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

_PATIENCE = 8  # traces of one loop's body


def branch(frames: list[Frame], condition: Expr, then: Path, otherwise: Path) -> Exit | None:
    """Traces both paths, and leaves each name with the value of the one that was taken."""
    b, before, location = current(), Snapshot(frames), current().location
    own = id(frames[-1].names)
    bodies, exits, changes = [], [], []
    for path in (then, otherwise):
        with b.region() as body:
            exits.append(path())
        b.location = location
        bodies.append(body)
        changes.append(before.changes())
        before.restore()

    def is_read(slot: Slot, ended: Exit | None) -> bool:
        if ended is Exit.RETURN:  # its own names are not read again
            return slot[0] != own or slot[1] in (RETURNED, RESULT)
        return ended is not Exit.JUMPED

    carriers: dict[Slot, Carrier] = {}
    for slot in changes[0] | changes[1]:
        candidates = [
            changed.get(slot, before.was(slot, merge.MAYBE_UNASSIGNED if ended is None else UNSET))
            if is_read(slot, ended)
            else UNSET
            for changed, ended in zip(changes, exits)
        ]
        if any(v is not UNSET and not merge.same(v, before.was(slot)) for v in candidates):
            carriers[slot] = merge.carrier(slot[1], candidates)
    outcomes = [
        {slot: v for slot, v in before.seen_by(carriers, changed).items() if is_read(slot, ended)}
        for changed, ended in zip(changes, exits)
    ]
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
        self._surprises: dict[Slot, Any] = {}  # what the latest trace has shown to be new
        self._rebound: set[Slot] = set()  # those in which it has put another fragment
        # A number that the body assigns to is a run-time one from the first trace on, or that
        # trace might fail on its starting value, as in a division by a count of zero.
        for name in assigned:
            value = frames[-1].names.get(name)
            if isinstance(value, SCALARS):
                self._seen[self._own, name] = [Expr(current(), current().expr(value).operand)]

    def trace(self, body: Callable[[Any], Exit | None], rebound: set[tuple[int, Any]]) -> None:
        """`rebound` has where the fragments are that this code rebound when it was last traced.

        Without that guess, each of several nested loops would double the traces of the innermost.
        """
        b, before = current(), self._before
        start, location, seen = len(b.ops), b.location, self._seen
        guess = {
            (identity, key): [fragment.like()]
            for position, key in rebound
            for identity in before.containers[position : position + 1]
            if (fragment := before.fragment((identity, key))) is not None
        }
        rebound.clear()
        is_right = False
        if guess:
            self._seen = {slot: list(values) for slot, values in seen.items()} | guess
            with contextlib.suppress(KernelError):  # a real error is raised again below
                self._settle(body, start, location)
                is_right = self._rebound.issuperset(guess)
        if not is_right:
            self._seen = seen
            self._settle(body, start, location)
        rebound.update((before.containers.index(slot[0]), slot[1]) for slot in self._rebound)
        new = [slot for slot in before.changes() if not before.holds(slot)]
        before.restore()
        before.put(dict.fromkeys(new, merge.MAYBE_UNASSIGNED))
        before.put({slot: held.load() for slot, held in self._carriers.items()})

    def _settle(self, body: Callable[[Any], Exit | None], start: int, location: Any) -> None:
        """Traces the body, from the op `start` on, until that shows nothing new."""
        b, before, traces = current(), self._before, 0
        while self._surprises or not traces:
            if (traces := traces + 1) == _PATIENCE:
                self._widen_windows()
            del b.ops[start:]
            before.restore()
            b.location, self._surprises, self._rebound = location, {}, set()
            self._carriers = {
                slot: merge.carrier(slot[1], [before.was(slot), *values])
                for slot, values in self._seen.items()
            }
            self._store({})
            with self.kind.body() as item:
                before.put({slot: held.load() for slot, held in self._carriers.items()})
                if (self._own, RETURNED) in self._carriers:
                    before.put({(self._own, RETURNED): False, (self._own, RESULT): UNSET})
                if body(item) is None:
                    self.carry()
                b.location = location

    def carry(self) -> None:
        """Saves the names, at a point from which the loop goes round again or is left."""
        changes = {s: v for s, v in self._before.changes().items() if self._before.holds(s)}
        self._note(self._before.seen_by(self._carriers, changes))
        self._rebound.update(
            slot
            for slot, held in self._carriers.items()
            if isinstance(held, merge.FragmentCarrier) and changes.get(slot) is not held.value
        )
        if not self._surprises:
            self._store(changes)

    def _store(self, changes: merge.Values) -> None:
        values = self._before.seen_by(self._carriers, changes)
        self._note(dict.fromkeys(merge.aliases(self._carriers, values), merge.ALIASED))
        merge.store_all(self._carriers, values)

    def _widen_windows(self) -> None:
        """A window such as `[0.0] * n` that the body shifts would cost a trace for each item."""
        for slot, newest in self._surprises.items():
            items = self._before.was(slot)
            if _is_window(items) and type(newest) is type(items) and len(newest) == len(items):
                kinds = {x.dtype: x for x in newest if isinstance(x, Expr) and x.width == 1}
                self._seen[slot] += [type(items)([x]) * len(items) for x in kinds.values()]
            elif _is_window(window := self._before.container(slot)) and isinstance(newest, Expr):
                for key in range(len(window)):
                    self._seen.setdefault((slot[0], key), []).append(newest)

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
            initial = self._before.was(slot)
            if isinstance(initial, Undefined):
                continue
            if not (held.accepts(value) if held else merge.same(value, initial)):
                self._seen.setdefault(slot, []).append(value)
                self._surprises[slot] = value


def _is_window(items: Any) -> bool:
    is_numbers = type(items) in (list, tuple) and items and isinstance(items[0], SCALARS)
    return bool(is_numbers) and all(merge.same(item, items[0]) for item in items)
