"""Generates the native function that follows a tree of instructions.

It is Python's `(self, arguments, count)`, where `self` is a tuple that starts with the address of
the first instruction. Objects are words here, as on every 64-bit system they pass alike. A plugin
compiles it; where none can, shortcuts stay in Python.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from coopmat.compiler.llvm.text import Function, Typed
from coopmat.runtime import launcher
from coopmat.runtime.shortcuts import instructions as do

address: int | None = None

_STATE = "at", "otherwise", "made", "spared", "pushed", "result"
_LISTS = "registers", "objects", "arguments"


@functools.cache
def prepare() -> None:
    """For a program's first launch, so that no later one waits for a compiler to load."""
    global address
    address = launcher.compiled(_Player().text(), "play")


def _word(number: int) -> Typed:
    return Typed("i64", str(number))


class _Player:
    """Has a method for each instruction, which is given its fields.

    The list `objects` has the `made` references that the player owns. Giving up drops all but the
    first `spared`.
    """

    def __init__(self) -> None:
        self.f = Function()
        self.f.globals["@PyExc_Exception = external global i64"] = None
        self.f.entry += [f"  %{name} = alloca i64" for name in _STATE]
        self.f.entry += [f"  %{name} = alloca i64, i64 {do.REGISTERS + 1}" for name in _LISTS]

    def text(self) -> str:
        f = self.f
        self.start()
        for kind in do.KINDS:
            f.start(kind.__name__)
            at = self.get("at")
            fields = [self.read(at, _word(8 * do.place(kind, name))) for name in kind._fields]
            self.set("at", self.op("add", at, _word(do.BYTES)))
            getattr(self, f"on_{kind.__name__.lower()}")(*fields)
            self.dispatch()
        self.endings()
        header = "define i64 @play(i64 %self, ptr %values, i64 %count)"
        return "\n".join([*f.globals, f"{header} {f.body()}"])

    def start(self) -> None:
        for name in _STATE:
            self.set(name, _word(0))
        size = self.op("mul", Typed("i64", "%count"), _word(8))
        values = Typed("ptr", "%registers"), Typed("ptr", "%values"), size, Typed("i1", "false")
        self.f.call("void", "llvm.memcpy.p0.p0.i64", *values)
        root = self.python("PyTuple_GetItem", Typed("i64", "%self"), _word(0))
        self.set("at", self.python("PyLong_AsVoidPtr", root))
        self.dispatch()

    def dispatch(self) -> None:
        """Each instruction has a copy, so that the processor learns what follows which."""
        cases = " ".join(f"i64 {i}, label %{kind.__name__}" for i, kind in enumerate(do.KINDS))
        self.f.do(f"switch {self.read(self.get('at'), _word(0))}, label %never [{cases}]")

    def endings(self) -> None:
        f = self.f
        f.start("raised")
        self.leave_if("eq", self.get("otherwise"), _word(0), "finish")
        exception = self.load(Typed("ptr", "@PyExc_Exception"))
        ordinary = f.call("i32", "PyErr_ExceptionMatches", exception)
        self.leave_if("eq", ordinary, Typed("i32", "0"), "finish")
        f.call("void", "PyErr_Clear")
        f.jump("give_up")
        self.drop_to(self.get("spared"))
        self.set("pushed", _word(0))
        self.set("at", self.get("otherwise"))
        self.dispatch()
        f.start("finish")
        self.drop_to(_word(0))
        f.do(f"ret {self.get('result')}")
        f.start("never")
        f.do("unreachable")

    def on_try(self, otherwise: Typed) -> None:
        self.set("otherwise", otherwise)
        self.set("spared", self.get("made"))

    def on_jump(self, target: Typed) -> None:
        self.set("at", target)

    def on_return(self, register: Typed) -> None:
        self.set("result", self.register(register))
        self.f.call("void", "Py_IncRef", self.get("result"))
        self.f.jump("finish", then=self.f.fresh("after"))

    def on_set(self, result: Typed, item: Typed) -> None:
        self.assign(result, item)

    def on_load(self, result: Typed, base: Typed, offset: Typed) -> None:
        self.assign(result, self.read(self.register(base), offset))

    def on_expect(
        self, base: Typed, offset: Typed, mask: Typed, value: Typed, *others: Typed
    ) -> None:
        found = self.op("and", self.read(self.register(base), offset), mask)
        with self.when("ne", found, value):
            scrambled = (self.op("mul", x, _word(do.SCRAMBLE)) for x in (found, value))
            is_lower = self.compare("ult", *scrambled)
            other = self.f.let("i64", f"select {is_lower}, {others[0]}, {others[1]}")
            self.leave_if("eq", other, _word(0), "give_up")
            self.set("at", other)

    def on_match(self, register: Typed, item: Typed, others: Typed) -> None:
        found = self.register(register)
        with self.when("ne", found, item):
            other = self.python("PyDict_GetItemWithError", others, found)
            with self.when("eq", other, _word(0)):
                self.leave_if("ne", self.python("PyErr_Occurred"), _word(0), "raised")
                self.f.jump("give_up", then=self.f.fresh("after"))
            self.set("at", self.python("PyLong_AsVoidPtr", other))

    def on_aligned(self, register: Typed, least: Typed, step: Typed, remainder: Typed) -> None:
        found = self.register(register)
        self.leave_if("ult", found, least, "give_up")
        low_bits = self.op("and", found, self.op("sub", step, _word(1)))
        self.leave_if("ne", low_bits, remainder, "give_up")

    def on_apart(self, first: Typed, second: Typed, low: Typed, high: Typed) -> None:
        gap = self.op("sub", self.register(first), self.register(second))
        with self.when("slt", low, gap):
            self.leave_if("slt", gap, high, "give_up")

    def on_push(self, register: Typed, offset: Typed) -> None:
        self.append("arguments", "pushed", self.op("add", self.register(register), offset))

    def on_pushaddress(self, register: Typed, offset: Typed) -> None:
        number = self.op("add", self.register(register), offset)
        self.append("arguments", "pushed", self.own(self.python("PyLong_FromSize_t", number)))

    def on_call(self, result: Typed, function: Typed) -> None:
        arguments, count = Typed("ptr", "%arguments"), self.get("pushed")
        self.set("pushed", _word(0))
        made = self.python("PyObject_Vectorcall", function, arguments, count, _word(0))
        self.assign(result, self.own(made))

    def on_launch(self, result: Typed, entry: Typed, item: Typed) -> None:
        function, count = self.f.cast("inttoptr", entry, "ptr"), self.get("pushed")
        self.set("pushed", _word(0))
        arguments = f"{item}, ptr %arguments, {self.op('sub', _word(0), count)}"
        self.assign(result, self.own(self.f.let("i64", f"call i64 {function.name}({arguments})")))

    def on_unbox(self, result: Typed, register: Typed) -> None:
        number = self.python("PyLong_AsSize_t", self.register(register))
        self.leave_if("eq", number, _word(-1), "raised")
        self.assign(result, number)

    def on_export(self, result: Typed, register: Typed, exporter: Typed) -> None:
        f, room = self.f, self.cell("registers", self.op("add", result, _word(1)))
        function = f.cast("inttoptr", exporter, "ptr")
        status = f.let("i32", f"call i32 {function.name}({self.register(register)}, {room})")
        self.leave_if("ne", status, Typed("i32", "0"), "raised")
        self.assign(result, f.cast("ptrtoint", room, "i64"))

    def own(self, made: Typed) -> Typed:
        self.leave_if("eq", made, _word(0), "raised")
        self.append("objects", "made", made)
        return made

    def drop_to(self, count: Typed) -> None:
        again = self.f.fresh("drop")
        self.f.jump(again)
        with self.when("ugt", self.get("made"), count):
            last = self.op("sub", self.get("made"), _word(1))
            self.set("made", last)
            self.f.call("void", "Py_DecRef", self.load(self.cell("objects", last)))
            self.f.jump(again, then=self.f.fresh("after"))

    def append(self, items: str, count: str, item: Typed) -> None:
        self.f.do(f"store {item}, {self.cell(items, self.get(count))}")
        self.set(count, self.op("add", self.get(count), _word(1)))

    def register(self, index: Typed) -> Typed:
        return self.load(self.cell("registers", index))

    def assign(self, index: Typed, value: Typed) -> None:
        self.f.do(f"store {value}, {self.cell('registers', index)}")

    def cell(self, items: str, index: Typed) -> Typed:
        return self.f.let("ptr", f"getelementptr i64, ptr %{items}, {index}")

    def get(self, name: str) -> Typed:
        return self.load(Typed("ptr", f"%{name}"))

    def set(self, name: str, value: Typed) -> None:
        self.f.do(f"store {value}, ptr %{name}")

    def read(self, base: Typed, offset: Typed) -> Typed:
        return self.load(self.f.cast("inttoptr", self.op("add", base, offset), "ptr"))

    def load(self, pointer: Typed) -> Typed:
        return self.f.let("i64", f"load i64, {pointer}")

    def op(self, name: str, left: Typed, right: Typed) -> Typed:
        return self.f.let("i64", f"{name} {left}, {right.name}")

    def compare(self, test: str, left: Typed, right: Typed) -> Typed:
        return self.f.let("i1", f"icmp {test} {left}, {right.name}")

    def python(self, function: str, *arguments: Typed) -> Typed:
        return self.f.call("i64", function, *arguments)

    def leave_if(self, test: str, left: Typed, right: Typed, label: str) -> None:
        after = self.f.fresh("after")
        self.f.do(f"br {self.compare(test, left, right)}, label %{label}, label %{after}")
        self.f.start(after)

    @contextlib.contextmanager
    def when(self, test: str, left: Typed, right: Typed) -> Iterator[None]:
        then, after = self.f.fresh("then"), self.f.fresh("after")
        self.f.do(f"br {self.compare(test, left, right)}, label %{then}, label %{after}")
        self.f.start(then)
        yield
        self.f.jump(after)
