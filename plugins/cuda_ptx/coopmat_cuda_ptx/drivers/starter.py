"""A repeated launch as native code, which calls cuda-bindings by its C interface.

Its Python interface takes half as long as the driver itself does. The kept objects are `handle_of`,
and what is told of a launch that has failed or that a graph has captured.
"""

from __future__ import annotations

import functools

from cuda.bindings import cydriver

from coopmat.sdk import launcher

_FUNCTIONS = {
    "get": "cuCtxGetCurrent",
    "push": "cuCtxPushCurrent",
    "pop": "cuCtxPopCurrent",
    "start": "cuLaunchKernel",
    "ask": "cuStreamIsCapturing",
}
FIELDS = (*_FUNCTIONS, "context", "kernel", "x", "y", "z", "threads", "shared_bytes", "count")

_POINTERS = "\n".join(f"  %call.{x} = inttoptr i64 %{x} to ptr" for x in _FUNCTIONS)
_NARROWED = "\n".join(f"  %{x}.32 = trunc i64 %{x} to i32" for x in FIELDS[-6:-1])

_TEXT = f"""
@_Py_NoneStruct = external global i8
@two_numbers = private constant [3 x i8] c"iK\\00"

define internal ptr @start(ptr %kept, ptr %words, ptr %stream) {{
entry:
{launcher.fields_text(FIELDS)}
{_POINTERS}
{_NARROWED}
  %current = alloca i64
  %capture = alloca i32
  store i64 0, ptr %current
  store i32 0, ptr %capture
  %pointers = alloca ptr, i64 %count
  %arguments = getelementptr i64, ptr %words, i64 {len(FIELDS)}
  br label %next
next:
  %i = phi i64 [0, %entry], [%following, %point]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %point, label %pointed
point:
  %argument = getelementptr i64, ptr %arguments, i64 %i
  %pointer = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %argument, ptr %pointer
  %following = add i64 %i, 1
  br label %next
pointed:
  %unnamed = icmp eq ptr %stream, @_Py_NoneStruct
  br i1 %unnamed, label %enter, label %find_handle
find_handle:
  %handle_of = call ptr @PyTuple_GetItem(ptr %kept, i64 1)
  %found = call ptr @PyObject_CallOneArg(ptr %handle_of, ptr %stream)
  %refused = icmp eq ptr %found, null
  br i1 %refused, label %raise, label %read_handle
read_handle:
  %named = call i64 @PyLong_AsUnsignedLongLongMask(ptr %found)
  call void @Py_DecRef(ptr %found)
  br label %enter
enter:
  %handle = phi i64 [0, %pointed], [%named, %read_handle]
  ; The driver waits when its queue is full, perhaps for what another thread has yet to launch.
  %python = call ptr @PyEval_SaveThread()
  call i32 %call.get(ptr %current)
  %theirs = load i64, ptr %current
  %is_ours = icmp eq i64 %theirs, %context
  br i1 %is_ours, label %launch, label %switch
switch:
  %pushed = call i32 %call.push(i64 %context)
  %unpushed = icmp ne i32 %pushed, 0
  br i1 %unpushed, label %leave, label %launch
launch:
  %launched = call i32 %call.start(i64 %kernel, i32 %x.32, i32 %y.32, i32 %z.32, i32 %threads.32,
      i32 1, i32 1, i32 %shared_bytes.32, i64 %handle, ptr %pointers, ptr null)
  %is_default = icmp eq i64 %handle, 0
  br i1 %is_default, label %restore, label %inquire
inquire:
  store i32 1, ptr %capture
  call i32 %call.ask(i64 %handle, ptr %capture)
  br label %restore
restore:
  br i1 %is_ours, label %leave, label %switch_back
switch_back:
  call i32 %call.pop(ptr %current)
  br label %leave
leave:
  %status = phi i32 [%pushed, %switch], [%launched, %restore], [%launched, %switch_back]
  call void @PyEval_RestoreThread(ptr %python)
  %captured = load i32, ptr %capture
  %news = or i32 %status, %captured
  %plain = icmp eq i32 %news, 0
  br i1 %plain, label %succeed, label %tell
succeed:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
tell:
  %listener = call ptr @PyTuple_GetItem(ptr %kept, i64 2)
  %told = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %listener, ptr @two_numbers,
      i32 %status, i64 %handle)
  ret ptr %told
raise:
  ret ptr null
}}

declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
"""


def address() -> int | None:
    """That of the compiled launcher. None if no plugin compiles for this process."""
    return launcher.compiled(launcher.TEXT + _TEXT)


@functools.cache
def functions() -> tuple[int, ...]:
    """The first fields, found as a Cython module that imports them would."""
    return tuple(launcher.capsule_pointer(cydriver.__pyx_capi__[x]) for x in _FUNCTIONS.values())
