"""The native function that runs a kernel, for core's `Launcher`.

Its words are `FIELDS` and then the kernel's job. It keeps the class of its errors, and its program.
"""

from __future__ import annotations

import ctypes
import functools
import os

from coopmat.sdk import launcher
from coopmat_cpu_llvm import machine, processors, workers

FIELDS = ("run", "scratch_bytes", "blocks", "chunk", "helpers", "brief")

_SEATS = 1024  # more callers than that take turns

# A caller has a seat too, for its scratch memory: the first that is free. It relies on no GIL.
_TEXT = f"""
@callers = internal global [{_SEATS} x %Seat] zeroinitializer

define internal ptr @start(ptr %kept, ptr %words, ptr %stream) {{
entry:
{launcher.fields_text(FIELDS)}
  %share = alloca %Share, align 64
  %job = getelementptr i64, ptr %words, i64 {len(FIELDS)}
  %is_brief = icmp ne i64 %brief, 0
  br i1 %is_brief, label %begin, label %release
release:
  %released = call ptr @PyEval_SaveThread()
  br label %begin
begin:
  %python = phi ptr [null, %entry], [%released, %release]
  br label %find_seat
find_seat:
  %turn = phi i64 [0, %begin], [%next_turn, %find_seat]
  %next_turn = add i64 %turn, 1
  %number = urem i64 %turn, {_SEATS}
  %seat = getelementptr %Seat, ptr @callers, i64 %number
  %was = atomicrmw xchg ptr %seat, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %seated, label %find_seat
seated:
  %scratch = call ptr @reserve(ptr %seat, i64 %scratch_bytes)
  %no_room = icmp eq ptr %scratch, null
  br i1 %no_room, label %leave, label %work
work:
  %kernel = inttoptr i64 %run to ptr
  %s1 = insertvalue %Share zeroinitializer, ptr %kernel, 1
  %s2 = insertvalue %Share %s1, ptr %job, 2
  %s3 = insertvalue %Share %s2, i64 %scratch_bytes, 3
  %s4 = insertvalue %Share %s3, i64 %blocks, 4
  %s5 = insertvalue %Share %s4, i64 %chunk, 5
  store %Share %s5, ptr %share
  call void @run_all(ptr %share, ptr %scratch, i64 %helpers)
  br label %leave
leave:
  store atomic i64 0, ptr %seat release, align 8
  br i1 %is_brief, label %end, label %acquire
acquire:
  call void @PyEval_RestoreThread(ptr %python)
  br label %end
end:
  br i1 %no_room, label %no_memory, label %ran
ran:
  %message = load ptr, ptr %job
  %failed = icmp ne ptr %message, null
  br i1 %failed, label %raise, label %succeed
succeed:
  %result = call ptr @PyBool_FromLong(i64 1)
  ret ptr %result
raise:
  %error_type = call ptr @PyTuple_GetItem(ptr %kept, i64 1)
  call void @PyErr_SetString(ptr %error_type, ptr %message)
  ret ptr null
no_memory:
  call ptr @PyErr_NoMemory()
  ret ptr null
}}

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyBool_FromLong(i64)
declare void @PyErr_SetString(ptr, ptr)
declare ptr @PyErr_NoMemory()
"""


def text(triple: str) -> str:
    return launcher.TEXT + workers.text(triple) + _TEXT


@functools.cache
def address() -> int:
    library = machine.resident(text(processors.host().triple), "launch", "forget")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(library["forget"]))
    return int(library["launch"])
