"""A Python built-in function, generated, that runs a kernel. ctypes would cost 20 times as much.

    launch(order, owner, stream, *values)

`order` is bytes: the words of `FIELDS`, the kernel's job, and for each value its `place`.
`owner` only keeps the kernel loaded, and `stream` is not used.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

import coopmat as cm
from coopmat.sdk import cached
from coopmat_cpu_llvm import machine, processors, workers

FIELDS = ("run", "scratch_bytes", "blocks", "chunk", "helpers", "words")

_FASTCALL = 0x80

# A caller has a seat too, for its scratch memory. The GIL guards the list of those not in use.
_TEXT = """
@PyLong_Type = external global i8
@spare = internal global ptr null

define ptr @launch(ptr %error_type, ptr %args, i64 %count) {{
entry:
  %bytes = load ptr, ptr %args
  %order = call ptr @PyBytes_AsString(ptr %bytes)
{fields}
  %given = getelementptr i64, ptr %order, i64 {field_count}
  %places = getelementptr i64, ptr %given, i64 %words
  %job = alloca i64, i64 %words, align 64
  %job_bytes = mul i64 %words, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %job, ptr %given, i64 %job_bytes, i1 false)
  br label %next_value
next_value:
  %i = phi i64 [3, %entry], [%following, %stored]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %value, label %find_seat
value:
  %at.number = getelementptr ptr, ptr %args, i64 %i
  %number = load ptr, ptr %at.number
  %nth = sub i64 %i, 3
  %at.place = getelementptr i64, ptr %places, i64 %nth
  %place = load i64, ptr %at.place, align 1
  %index = lshr i64 %place, 2
  %word = getelementptr i64, ptr %job, i64 %index
  %kind = and i64 %place, 3
  switch i64 %kind, label %integer [i64 1, label %single i64 2, label %double i64 3, label %array]
array:
  %at.class = getelementptr i8, ptr %number, i64 {class_offset}
  %class = load ptr, ptr %at.class
  %is_int = icmp eq ptr %class, @PyLong_Type
  br i1 %is_int, label %integer, label %numpy
numpy:
  %at.data = getelementptr i8, ptr %number, i64 {data_offset}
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
  br label %next_value
find_seat:
  %used = load ptr, ptr @spare
  %none = icmp eq ptr %used, null
  br i1 %none, label %make_seat, label %take_seat
make_seat:
  %made = call ptr @calloc(i64 1, i64 64)
  %unmade = icmp eq ptr %made, null
  br i1 %unmade, label %no_memory, label %seated
take_seat:
  %rest = load ptr, ptr %used
  store ptr %rest, ptr @spare
  br label %seated
seated:
  %seat = phi ptr [%made, %make_seat], [%used, %take_seat]
  %scratch = call ptr @reserve(ptr %seat, i64 %scratch_bytes)
  %no_room = icmp eq ptr %scratch, null
  br i1 %no_room, label %leave, label %work
work:
  %share = alloca %Share, align 64
  %kernel = inttoptr i64 %run to ptr
  %s1 = insertvalue %Share zeroinitializer, ptr %kernel, 1
  %s2 = insertvalue %Share %s1, ptr %job, 2
  %s3 = insertvalue %Share %s2, i64 %scratch_bytes, 3
  %s4 = insertvalue %Share %s3, i64 %blocks, 4
  %s5 = insertvalue %Share %s4, i64 %chunk, 5
  store %Share %s5, ptr %share
  %python = call ptr @PyEval_SaveThread()
  call void @run_all(ptr %share, ptr %scratch, i64 %helpers)
  call void @PyEval_RestoreThread(ptr %python)
  br label %leave
leave:
  %others = load ptr, ptr @spare
  store ptr %others, ptr %seat
  store ptr %seat, ptr @spare
  br i1 %no_room, label %no_memory, label %ran
ran:
  %message = load ptr, ptr %job
  %failed = icmp ne ptr %message, null
  br i1 %failed, label %raise, label %succeed
succeed:
  %result = call ptr @PyBool_FromLong(i64 1)
  ret ptr %result
raise:
  call void @PyErr_SetString(ptr %error_type, ptr %message)
  ret ptr null
no_memory:
  call ptr @PyErr_NoMemory()
  ret ptr null
}}

declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @calloc(i64, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyBool_FromLong(i64)
declare void @PyErr_SetString(ptr, ptr)
declare ptr @PyErr_NoMemory()
"""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def place(word: int, dtype: cm.DType | None) -> int:
    """Says which word of the job a value goes to, and as what. None is for an array."""
    return word << 2 | {cm.f32: 1, cm.f64: 2, None: 3}.get(dtype, 0)


def text(triple: str) -> str:
    fields = "\n".join(
        f"  %at.{name} = getelementptr i64, ptr %order, i64 {position}\n"
        f"  %{name} = load i64, ptr %at.{name}, align 1"
        for position, name in enumerate(FIELDS)
    )
    # An object's header ends with its class. In a NumPy array, the address of the data is next.
    offsets = {"class_offset": object.__basicsize__ - 8, "data_offset": object.__basicsize__}
    launcher = _TEXT.format(fields=fields, field_count=len(FIELDS), **offsets)
    return f'target triple = "{triple}"\n{workers.text(triple)}{launcher}'


@functools.cache
def function() -> Callable[..., object]:
    host = processors.host()
    source = text(host.triple)
    key = ["launcher", source, machine.identity(host)]
    code = cached(key, lambda: (None, machine.assemble(source, host).code))[1]
    library = machine.link(code, "launch", "forget")
    definition = _MethodDefinition(b"launch", library["launch"], _FASTCALL)
    # Helpers go on polling in this code while the interpreter shuts down, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, definition)))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(library["forget"]))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    made: Callable[..., object] = signature(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), cm.DeviceError, None
    )
    return made
