"""The native half of `coopmat_bind`: a built-in function that puts a launch's values in place.

A plugin writes the rest in LLVM IR, and has it compiled together with `TEXT`:

    define internal ptr @start(ptr %kept, ptr %words, ptr %stream)

`words` has a launch's fields and then its arguments, in 64 bits each, and may be written. `kept` is
a tuple with the plugin's objects from index 1 on. It returns a new reference, or null to raise.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from coopmat.dtypes import DType, f32, f64, u64
from coopmat.plugin import plugins
from coopmat.runtime import dlpack
from coopmat.runtime.array import Array
from coopmat.runtime.native import Numbers

CLASS_OFFSET = object.__basicsize__ - 8  # an object's header ends with it

_FASTCALL = 0x80
_KINDS = {f32: 1, f64: 2, None: 3}  # of a value, in the low bits of its place; 0 is an integer
_launchers: set[int] = set()


class NumpyArray(ctypes.Structure):
    """The start of an array, as NumPy's C API has it."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


# The first of `kept` is bytes: the number of words, the words, and a place for each value.
# A count below zero says that arrays come as bare addresses, and not as objects.
TEXT = f"""
@PyLong_Type = external global i8

define ptr @launch(ptr %kept, ptr %args, i64 %signed_count) {{
entry:
  %bare = icmp slt i64 %signed_count, 0
  %count = call i64 @llvm.abs.i64(i64 %signed_count, i1 false)
  %bytes = call ptr @PyTuple_GetItem(ptr %kept, i64 0)
  %order = call ptr @PyBytes_AsString(ptr %bytes)
  %length = load i64, ptr %order
  %given = getelementptr i64, ptr %order, i64 1
  %before_places = getelementptr i64, ptr %order, i64 %length
  %words = alloca i64, i64 %length
  %size = mul i64 %length, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %words, ptr %given, i64 %size, i1 false)
  br label %next
next:
  %i = phi i64 [1, %entry], [%following, %stored]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %value, label %ready
value:
  %at.number = getelementptr ptr, ptr %args, i64 %i
  %number = load ptr, ptr %at.number
  %at.place = getelementptr i64, ptr %before_places, i64 %i
  %place = load i64, ptr %at.place
  %index = lshr i64 %place, 2
  %word = getelementptr i64, ptr %words, i64 %index
  %kind = and i64 %place, 3
  switch i64 %kind, label %integer [i64 1, label %single i64 2, label %double i64 3, label %array]
array:
  store ptr %number, ptr %word
  br i1 %bare, label %stored, label %object
object:
  %at.class = getelementptr i8, ptr %number, i64 {CLASS_OFFSET}
  %class = load ptr, ptr %at.class
  %is_int = icmp eq ptr %class, @PyLong_Type
  br i1 %is_int, label %integer, label %numpy
numpy:
  %at.data = getelementptr i8, ptr %number, i64 {NumpyArray.data.offset}
  %data = load ptr, ptr %at.data
  store ptr %data, ptr %word
  br label %stored
integer:
  %whole = call i64 @PyLong_AsUnsignedLongLongMask(ptr %number)
  store i64 %whole, ptr %word
  br label %stored
single:
  %wide = call double @PyFloat_AsDouble(ptr %number)
  %narrow = fptrunc double %wide to float
  store float %narrow, ptr %word
  br label %stored
double:
  %real = call double @PyFloat_AsDouble(ptr %number)
  store double %real, ptr %word
  br label %stored
stored:
  %following = add i64 %i, 1
  br label %next
ready:
  %stream = load ptr, ptr %args
  %result = call ptr @start(ptr %kept, ptr %words, ptr %stream)
  ret ptr %result
}}

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare double @PyFloat_AsDouble(ptr)
"""


class Launcher:
    """Binds one kernel's launches to the compiled `launch` at `address`, which must stay loaded.

    `types` are those of its arguments, with None for an array.
    """

    def __init__(self, address: int, fields: int, types: Sequence[DType | None]) -> None:
        _launchers.add(address)
        self._address, self._length = address, fields + len(types)
        self._places = [i << 2 | _KINDS.get(x, 0) for i, x in enumerate(types, fields)]
        self._pack = Numbers([*[u64] * (1 + fields), *(x or u64 for x in types)], 8).pack_numbers

    def bind(
        self, fields: Sequence[int], arguments: Sequence[Any], varying: Sequence[int], *kept: Any
    ) -> Callable[..., object]:
        """What `coopmat_bind` gives. It also reads NumPy's arrays."""
        values = [x.base if type(x) is Array else x for x in arguments]
        places = struct.pack(f"={len(varying)}q", *(self._places[i] for i in varying))
        order = self._pack((self._length, *fields, *values)) + places
        return builtin(self._address, (order, *kept))


def fields_text(names: Sequence[str]) -> str:
    """The lines that load the first of `%words`, as values of those names."""
    return "\n".join(
        f"  %at.{name} = getelementptr i64, ptr %words, i64 {position}\n"
        f"  %{name} = load i64, ptr %at.{name}"
        for position, name in enumerate(names)
    )


@functools.cache
def compiled(source: str, name: str = "launch") -> int | None:
    """The address of that function, if a plugin compiles for this process."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # nothing else guards what it reads
        return None
    try:
        address: int | None = plugins().hooks.coopmat_host_function(source=source, name=name)
    except Exception as error:  # a broken plugin takes no other down
        cause = f"repeated calls will be slower, as a plugin could not compile them: {error}"
        warnings.warn(cause, RuntimeWarning, stacklevel=2)
        return None
    return address


def capsule_pointer(capsule: object) -> int:
    """The address that a capsule holds, such as that of a library's C function."""
    return int(dlpack.pointer_of(capsule, dlpack.name_of(capsule)))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCFunction_GetFunction", ctypes.pythonapi)
)


@functools.cache
def _definition(address: int) -> _MethodDefinition:
    definition = _MethodDefinition(b"native", address, _FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions outlive this module
    return definition


def builtin(address: int, first: object) -> Callable[..., Any]:
    """Python's function for a native one of `(first, arguments, count)`.

    A call through ctypes would cost 20 times as much.
    """
    made: Callable[..., Any] = _new_function(ctypes.addressof(_definition(address)), first, None)
    return made


def bare_entry(function: Any) -> int | None:
    """The address of its `launch`, if `function` came from `Launcher.bind`."""
    address = _address_of(function) if type(function) is type(len) else None
    return address if address in _launchers else None
