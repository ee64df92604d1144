"""Reads a kernel's name and arguments from a command line."""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import coopmat as cm
from coopmat import dtypes
from coopmat.errors import Location
from coopmat.runtime.tuned_kernel import TunedKernel

_WORDS: dict[str, Any] = {"True": True, "False": False, "None": None, **dtypes.BY_NAME}
_DIGITS = "[0-9]{1,18}"
FORMS = (
    "f16[64,32] is an array and f16[32,64].T a transposed one; 16x8x16 is a Shape; 3, 0.5, True, "
    "None, f16 and 'text' are themselves. NAME=VALUE gives one by name."
)


def shape(text: str) -> cm.Shape:
    if not re.fullmatch(f"{_DIGITS}x{_DIGITS}x{_DIGITS}", text):
        raise cm.ArgumentError(f"a shape is MxNxK, such as 1024x512x64, not {text!r}")
    return cm.Shape(*map(int, text.split("x")))


def value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if found := re.fullmatch(rf"(\w+)\[((?:{_DIGITS}(?:, ?{_DIGITS})*)?)\](\.T)?", text):
        extents = [int(n) for n in re.findall(_DIGITS, found[2])]
        return tensor(extents, dtypes.as_dtype(found[1]), bool(found[3]))
    if re.fullmatch(r"[0-9]+x[0-9]+x[0-9]+", text):
        return shape(text)
    if found := re.fullmatch(r"'(.*)'|\"(.*)\"", text):
        return text[1:-1]
    try:
        return int(text) if re.fullmatch(r"[-+]?[0-9]+", text) else float(text)
    except ValueError:
        raise cm.ArgumentError(f"cannot read the argument {text!r}", hint=FORMS) from None


def tensor(extents: Sequence[int], dtype: cm.DType, transposed: bool) -> cm.TensorSpec:
    """A row-major array, or the `.T` of one."""
    array = cm.Array.of(cm.TensorSpec(extents, dtype))
    view = array.T if transposed else array
    return cm.TensorSpec(view.shape, dtype, view.strides)


def arguments(texts: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    positional, named = [], {}
    for text in texts:
        name, equals, rest = text.partition("=")
        if not equals or not name.isidentifier():
            positional.append(value(text))
        elif name in named or name in ("target", "warps", "stages"):
            hint = None if name in named else f"Use --{name}."
            raise cm.ArgumentError(f"{name} cannot be given here, or twice", hint=hint)
        else:
            named[name] = value(rest)
    return positional, named


def kernel(address: str) -> tuple[cm.Kernel, Path]:
    """Imports the file of `file.py:name`, and gives that kernel and the file."""
    file, _, name = address.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"_coopmat_emit_{path.stem}", path)
    if not (spec and spec.loader and path.is_file()):
        cause = f"there is no Python file {file!r}" if file else f"{address!r} names no kernel"
        raise cm.ArgumentError(cause, hint="Name a kernel as file.py:name.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it finds its neighbours
    try:
        spec.loader.exec_module(module)
    except cm.CoopmatError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        raise cm.KernelError(
            f"importing {file} raised {type(error).__name__}: {error}",
            Location(str(path), lines[-1] or 0) if lines else None,
        ) from error
    kernels = {
        key: item.kernel if isinstance(item, TunedKernel) else item
        for key, item in vars(module).items()
        if isinstance(item, cm.Kernel | TunedKernel)
    }
    if name not in kernels:
        hint = f"It has {', '.join(kernels)}." if kernels else "Mark one with @cm.kernel."
        raise cm.ArgumentError(f"{file} has no kernel {name!r}", hint=hint)
    return kernels[name], path
