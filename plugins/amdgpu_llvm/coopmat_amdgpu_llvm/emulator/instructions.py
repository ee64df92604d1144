"""What LLVM's own instructions do. Each function reads one and gives its action."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from coopmat import ir
from coopmat_amdgpu_llvm.emulator import intrinsics
from coopmat_amdgpu_llvm.emulator.text import Type
from coopmat_amdgpu_llvm.emulator.values import (
    Action,
    Array,
    Call,
    Instruction,
    Machine,
    Operand,
    poison,
    signed,
)

# Promises to the optimiser, which change no result that is defined.
FLAGS = frozenset(
    {"nuw", "nsw", "nusw", "exact", "disjoint", "nneg", "samesign", "inbounds", "nnan", "ninf"}
)

Function = Callable[..., Array]


def _as_signed(function: Function) -> Function:
    def apply(a: Array, b: Array) -> Array:
        result = function(signed(a), signed(b))
        return result if result.dtype == bool else result.view(a.dtype)

    return apply


_BINARY: dict[str, Function] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    "fdiv": np.divide,
    "udiv": np.floor_divide,
    "urem": np.mod,
    "sdiv": _as_signed(ir.opcodes.ELEMENTWISE["quot"][1]),
    "srem": _as_signed(np.fmod),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "lshr": np.right_shift,
    "ashr": _as_signed(np.right_shift),
}
_ORDER = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_PREDICATES: dict[str, dict[str, Function]] = {
    "icmp": {"eq": np.equal, "ne": np.not_equal}
    | {f"u{name}": function for name, function in _ORDER.items()}
    | {f"s{name}": _as_signed(function) for name, function in _ORDER.items()},
    "fcmp": {"oeq": np.equal, "une": np.not_equal}
    | {f"o{name}": function for name, function in _ORDER.items()},
}
_ATOMICS: dict[str, Function] = {
    **{name: _BINARY[name] for name in ("add", "fadd", "and", "or", "xor")},
    "xchg": lambda old, new: new,
    "min": _as_signed(np.minimum),
    "max": _as_signed(np.maximum),
    "umin": np.minimum,
    "umax": np.maximum,
    "fmin": np.fmin,
    "fmax": np.fmax,
}


def _binary(it: Instruction, function: Function) -> Action:
    a = it.typed()
    x, y = a.read, it.following(a.type).read
    return lambda m: function(x(m), y(m))


def _compare(it: Instruction, kind: str) -> Action:
    name = it.next()
    return _binary(it, _PREDICATES[kind].get(name) or it.refuse(f"the predicate {name}"))


def _unary(it: Instruction, function: Function) -> Action:
    x = it.typed().read
    return lambda m: function(x(m))


def _cast(it: Instruction, kind: str) -> Action:
    source = it.typed()
    it.need("to")
    to, x = it.type(), source.read
    if kind == "bitcast":
        if to.size != source.type.size or bool in (to.dtype, source.type.dtype):
            it.refuse("a bitcast of i1, or between sizes that differ")
        return lambda m: np.ascontiguousarray(x(m)).view(to.dtype)
    if kind in ("sext", "sitofp"):
        return lambda m: signed(x(m)).astype(to.dtype)
    if to.dtype == bool:
        return lambda m: (x(m) & 1).astype(bool)
    return lambda m: x(m).astype(to.dtype)


def _select(it: Instruction) -> Action:
    condition, a, b = it.typed().read, it.following().read, it.following().read
    return lambda m: np.where(condition(m), a(m), b(m))


def _position(it: Instruction, vector: Operand) -> int:
    at = it.following().number(it)
    return at if at < vector.type.width else it.refuse("an element past the vector's end")


def _extract(it: Instruction) -> Action:
    vector = it.typed()
    at = _position(it, vector)
    return lambda m: vector.read(m)[..., at : at + 1]


def _insert(it: Instruction) -> Action:
    vector, element = it.typed(), it.following()
    chosen = np.arange(vector.type.width) == _position(it, vector)
    return lambda m: np.where(chosen, element.read(m), vector.read(m))


def _shuffle(it: Instruction) -> Action:
    a, b, mask = it.typed(), it.following(), it.following()
    mask.number(it)
    assert mask.constant is not None
    picks = np.minimum(mask.constant[0, 0], 2 * a.type.width)  # poison picks from the third
    nothing = poison(Type(a.type.dtype))
    if picks.max() < a.type.width:
        return lambda m: a.read(m)[..., picks]

    def run(m: Machine) -> Array:
        x, y = np.broadcast_arrays(a.read(m), b.read(m))
        return np.concatenate([x, y, np.broadcast_to(nothing, (*x.shape[:2], 1))], 2)[..., picks]

    return run


def _element_pointer(it: Instruction) -> Action:
    size, base, index = it.type().size, it.following(), it.following()
    bits = np.uint64((1 << (32 if base.type.space == 3 else 64)) - 1)
    return lambda m: base.read(m) + (signed(index.read(m)) * np.int64(size)).view(np.uint64) & bits


def _pointer(it: Instruction, pointer: Operand) -> tuple[str, Callable[[Machine], Array]]:
    """Its space, and what reads it."""
    space = {1: "global", 3: "shared"}.get(pointer.type.space or 0)
    if space is None:
        it.refuse(f"an access to address space {pointer.type.space}")
    return space, lambda m: signed(pointer.read(m))[..., 0]


def _alignment(it: Instruction, kind: Type) -> int:
    if not it.take(","):
        return kind.size
    it.need("align")
    return it.number()


def _load(it: Instruction) -> Action:
    kind, pointer = it.type(), it.following()
    align = _alignment(it, kind)
    if pointer.type.space == 5:  # an `alloca`, whose name holds its contents
        return pointer.read
    space, at = _pointer(it, pointer)
    return lambda m: m.memory.load(space, at(m), kind.dtype, kind.width, m.mask, align)


def _store(it: Instruction) -> Action:
    value, pointer = it.typed(), it.following()
    align = _alignment(it, value.type)
    if pointer.type.space == 5 and (name := pointer.name):
        return lambda m: m.assign(name, value.read(m))
    space, at = _pointer(it, pointer)
    return lambda m: m.memory.store(space, at(m), value.read(m), m.mask, align)


def _allocate(it: Instruction) -> Action:
    contents = poison(it.type())
    it.need(",")
    it.space()
    return lambda m: contents


def _ordering(it: Instruction) -> Action:
    """The engine runs each access to its end, so neither a fence nor an ordering adds anything."""
    it.skip(frozenset({"syncscope", "monotonic", "acquire", "release"}))
    return lambda m: None


def _atomic(it: Instruction, update: Function, count: int) -> Action:
    space, at = _pointer(it, it.typed())
    operands = [it.following() for _ in range(count)]
    _ordering(it)

    def run(m: Machine) -> Array:
        given = [operand.read(m) for operand in operands]
        old = np.zeros_like(given[0])
        for region, offsets, threads in m.memory.parts(space, at(m), old.itemsize, m.mask):
            found = m.engine.atomic(region, offsets, update, given, threads)
            old = np.where(threads[..., None], found, old)
        return old

    return run


def _read_modify_write(it: Instruction) -> Action:
    name = it.next()
    return _atomic(it, _ATOMICS.get(name) or it.refuse(f"atomicrmw {name}"), 1)


def _compare_exchange(it: Instruction) -> Action:
    """Of its pair of results, only the old value is kept."""

    def update(old: Array, expected: Array, new: Array) -> Array:
        return np.where(old == expected, new, old)

    return _atomic(it, update, 2)


def _old_value(it: Instruction) -> Action:
    it.need("{")
    kind = it.type()
    it.need(",", "i1", "}")
    pair = it.value(kind)
    it.need(",", "0")
    return pair.read


def _call(it: Instruction) -> Action:
    result = None if it.take("void") else it.type()
    name = it.next()
    it.need("(")
    arguments = [it.typed() for _ in it.items(")")]
    if it.peek().startswith("#"):
        it.next()
    return intrinsics.decode(Call(it, name, arguments, result))


_CASTS = ("bitcast", "trunc", "zext", "sext", "fpext", "fptrunc", "sitofp", "uitofp")

DECODERS: dict[str, Callable[[Instruction], Action]] = {
    **{name: functools.partial(_binary, function=f) for name, f in _BINARY.items()},
    **{name: functools.partial(_compare, kind=name) for name in _PREDICATES},
    **{name: functools.partial(_cast, kind=name) for name in _CASTS},
    "fneg": functools.partial(_unary, function=np.negative),
    "freeze": functools.partial(_unary, function=np.asarray),
    "select": _select,
    "extractelement": _extract,
    "insertelement": _insert,
    "shufflevector": _shuffle,
    "getelementptr": _element_pointer,
    "alloca": _allocate,
    "load": _load,
    "store": _store,
    "fence": _ordering,
    "atomicrmw": _read_modify_write,
    "cmpxchg": _compare_exchange,
    "extractvalue": _old_value,
    "call": _call,
}
