"""Carries Python's names across run-time branches and loops.

A slot is a place that holds a value: a name in a frame, or an item of a list or dict. When a
region of run-time code rebinds a slot, a carrier keeps its value in IR variables.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from coopmat.errors import KernelError
from coopmat.ir import Expr
from coopmat.ir.builder import SCALARS
from coopmat.language import captures
from coopmat.language.context import current
from coopmat.language.fragment import Fragment
from coopmat.language.frames import UNSET, Frame, Undefined

Slot = tuple[int, Any]  # a container's id, and a key in it
Values = dict[Slot, Any]

# A kernel may have as many branches as its lists have items. So what is done for every item at
# every branch is left to Python's builtins, and our own code sees only the items that change.
_LEAVES = frozenset({Expr, Fragment, int, float, bool, str, type(None)})

MAYBE_UNASSIGNED = Undefined(
    "it is assigned only inside a run-time branch or loop, which may not have run",
    "Give it a value before that.",
)
ALIASED = Undefined(
    "it shares a fragment or list with a name that is rebound in a run-time branch or loop",
    "Rebinding copies, so the two would part. Use .copy(), or change it in place.",
)


def same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and type(a) in (int, bool, float, str, bytes)
    return a is b or (plain and repr(a) == repr(b))


def _state(item: Any) -> list[Any] | None:
    """What a mutable object holds, if it is not a list, dict or set."""
    return [item.tobytes()] if isinstance(item, np.ndarray) else captures.state(item)


class Snapshot:
    """Every slot that the open frames can reach, as it is now."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._frames: set[int] = set()
        self._fixed: dict[int, tuple[Any, list[Any]]] = {}  # other objects, which must not change
        for frame in frames:
            self._visit(frame)

    def _visit(self, item: Any) -> None:
        if isinstance(item, Frame):
            self._frames.add(id(item.names))
            self._visit(item.names)
            self._visit(item.parent)
        elif isinstance(item, list | dict | set) and id(item) not in self._saved:
            self._saved[id(item)] = item, item.copy()
            self._visit(tuple(item.values() if isinstance(item, dict) else item))
        elif isinstance(item, tuple):
            for part in () if _LEAVES.issuperset(map(type, item)) else item:
                self._visit(part)
        elif isinstance(frame := getattr(item, "defined_in", None), Frame):
            self._visit(frame)
        elif id(item) not in self._fixed and (state := _state(item)) is not None:
            self._fixed[id(item)] = item, state
            # No deeper than its own lists: an object from outside may lead to a whole program.
            self._fixed |= {id(x): (x, list(x)) for x in state if isinstance(x, list)}

    def container(self, slot: Slot) -> Any:
        """A copy of the list or dict that a slot is in."""
        return self._saved[slot[0]][1]

    @functools.cached_property
    def containers(self) -> list[int]:
        """Their ids, in an order that is the same when the same code is traced again."""
        return list(self._saved)

    def fragment(self, slot: Slot) -> Fragment | None:
        """What a slot held, if there is such a slot and that is a fragment."""
        found = self._values.get(slot)
        return found if isinstance(found, Fragment) else None

    def was(self, slot: Slot, default: Any = UNSET) -> Any:
        saved = self.container(slot)
        return saved[slot[1]] if isinstance(saved, list) else saved.get(slot[1], default)

    def holds(self, slot: Slot) -> bool:
        return self.was(slot, self) is not self

    @functools.cached_property
    def _values(self) -> Values:
        return {
            (identity, key): value
            for identity, (_, saved) in self._saved.items()
            if not isinstance(saved, set)
            for key, value in (enumerate(saved) if isinstance(saved, list) else saved.items())
        }

    def seen_by(self, carriers: dict[Slot, Carrier], changes: Values) -> Values:
        """After `changes`, the values of these carriers' slots, and of all that may alias one."""
        if any(isinstance(held, FragmentCarrier | SequenceCarrier) for held in carriers.values()):
            return self._values | changes
        return {slot: self.was(slot) for slot in carriers if self.holds(slot)} | changes

    def changes(self) -> Values:
        """The slots that hold something else by now, or are new."""
        for item, before in self._fixed.values():
            after = _state(item) or []
            if len(after) != len(before) or not all(map(same, after, before)):
                raise KernelError(
                    f"a {type(item).__name__} changes inside a run-time branch or loop",
                    hint="It exists only at compile time. Keep such state in names or in a list.",
                )
        values: Values = {}
        for identity, (container, saved) in self._saved.items():
            is_list = isinstance(container, list)
            resized = len(container) != len(saved) if is_list else set(container) != set(saved)
            if resized and identity not in self._frames:
                raise KernelError(
                    f"a {type(container).__name__} changes size inside a run-time branch or loop",
                    hint="It exists only at compile time. Use cm.unroll(), or build it first.",
                )
            if is_list:
                keys = itertools.compress(itertools.count(), map(operator.is_not, container, saved))
                values |= {(identity, key): container[key] for key in keys}
            elif isinstance(container, dict):
                new = (key for key, value in container.items() if value is not saved.get(key, self))
                values |= {(identity, key): container[key] for key in new}
        return values

    def restore(self) -> None:
        for container, saved in self._saved.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)

    def put(self, values: Values) -> None:
        for (identity, key), value in values.items():
            self._saved[identity][0][key] = value


class Carrier:
    """Holds any of the values that it was made for. This base holds just one, or none."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def accepts(self, value: Any) -> bool:
        return isinstance(self.value, Undefined) or value is UNSET or same(value, self.value)

    def copies(self, value: Any) -> Iterator[tuple[Any, Any]]:
        """The (variable, value) pairs to copy so that it holds `value`."""
        return iter(())

    def load(self) -> Any:
        return self.value


class NumberCarrier(Carrier):
    def __init__(self, name: str, values: Sequence[Any]) -> None:
        b, width = current(), max(getattr(value, "width", 1) for value in values)
        self.values = values
        self.variable = b.variable(name, b.meet(*values), width)

    def accepts(self, value: Any) -> bool:
        if not isinstance(value, SCALARS):
            return value is UNSET
        fits = getattr(value, "width", 1) in (1, self.variable.width)
        return fits and current().meet(*self.values, value) is self.variable.dtype

    def copies(self, value: Any) -> Iterator[tuple[Any, Any]]:
        if value is not UNSET:
            yield self.variable, value

    def load(self) -> Expr:
        return current().read(self.variable)


class FragmentCarrier(Carrier):
    def __init__(self, name: str, example: Fragment) -> None:
        current().assigning = name
        self.value = example.like()

    def accepts(self, value: Any) -> bool:
        return value is UNSET or (isinstance(value, Fragment) and _type(value) == _type(self.value))

    def copies(self, value: Any) -> Iterator[tuple[Any, Any]]:
        if value is not UNSET:
            yield self.value, value


class SequenceCarrier(Carrier):
    def __init__(self, kind: Any, parts: list[Carrier]) -> None:
        self.kind, self.parts = kind, parts

    def accepts(self, value: Any) -> bool:
        if type(value) is not self.kind or len(value) != len(self.parts):
            return value is UNSET
        return all(part.accepts(item) for part, item in zip(self.parts, value))

    def copies(self, value: Any) -> Iterator[tuple[Any, Any]]:
        for part, item in zip(self.parts, () if value is UNSET else value):
            yield from part.copies(item)

    def load(self) -> Any:
        return getattr(self.kind, "_make", self.kind)(part.load() for part in self.parts)


def carrier(name: Any, candidates: Sequence[Any]) -> Carrier:
    """A carrier that accepts all of `candidates`. UNSET among them means that it may be left so."""
    values = [value for value in candidates if value is not UNSET]
    if not values:
        return Carrier(UNSET)
    first, name = values[0], str(name)
    for value in values:
        if isinstance(value, Undefined):
            return Carrier(value)
    if all(
        type(v) is type(first) and isinstance(v, tuple | list) and len(v) == len(first)
        for v in values
    ):
        gaps = [UNSET] * (len(values) < len(candidates))
        parts = [carrier(name, [*column, *gaps]) for column in zip(*values)]
        broken = [part for part in parts if isinstance(getattr(part, "value", None), Undefined)]
        return broken[0] if broken else SequenceCarrier(type(first), parts)
    # What one path alone has computed is not visible after it, so it too needs a variable.
    visible = len(values) == len(candidates) or isinstance(first, int | float | str | None)
    if visible and all(same(value, first) for value in values):
        return Carrier(first)
    if all(isinstance(value, SCALARS) for value in values):
        if len({getattr(value, "width", 1) for value in values} - {1}) < 2:
            return NumberCarrier(name, values)
    elif all(isinstance(value, Fragment) and _type(value) == _type(first) for value in values):
        return FragmentCarrier(name, first)
    other = next((value for value in values if not same(value, first)), "another path's")
    return Carrier(
        Undefined(
            f"a run-time branch or loop leaves it as {first!r} or as {other!r}",
            "Only numbers, and fragments of one type, can be chosen at run time. "
            "For a view, carry its start and slice afresh.",
        )
    )


def store_all(carriers: dict[Slot, Carrier], values: Values) -> None:
    """Puts each slot's value in its carrier, as if all at once."""
    b = current()
    pairs = [
        pair for slot, held in carriers.items() for pair in held.copies(values.get(slot, UNSET))
    ]
    pairs = [(to, value) for to, value in pairs if to is not value]
    overwritten = {id(to) for to, _ in pairs}
    for to, value in [(to, v.copy() if id(v) in overwritten else v) for to, v in pairs]:
        write: Callable[[Any, Any], Any] = Fragment.assign if isinstance(to, Fragment) else b.write
        write(to, value)


def aliases(carriers: dict[Slot, Carrier], values: Values) -> set[Slot]:
    """The slots whose fragment or list is also in an earlier slot, which a carrier will copy."""
    owners: dict[int, Slot] = {}
    for slot in values:
        if isinstance(values[slot], list) and isinstance(carriers.get(slot), SequenceCarrier):
            owners.setdefault(id(values[slot]), slot)
        for _, value in carriers[slot].copies(values[slot]) if slot in carriers else ():
            if isinstance(value, Fragment):
                owners.setdefault(id(value), slot)
    # An item of a list is a slot of its own, and is no alias of the list that holds it.
    copied_lists = {id(values[slot]) for slot in owners.values()}
    return {
        slot
        for slot, value in values.items()
        if slot[0] not in copied_lists
        and any(owners.get(id(part), slot) != slot for part in _leaves(value))
    }


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _type(fragment: Fragment) -> tuple[Any, ...]:
    return fragment.role, fragment.shape, fragment.dtype, fragment.ir.k_order
