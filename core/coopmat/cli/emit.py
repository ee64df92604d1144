"""`coopmat emit`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import coopmat as cm
from coopmat import dtypes
from coopmat.cli import specs
from coopmat.cli.output import JsonFlag, json_text


class Form(enum.StrEnum):
    SOURCE = "source"
    IR = "ir"
    LOWERED = "lowered"
    REPORT = "report"
    BINARY = "binary"


class Transposed(enum.StrEnum):
    A = "a"
    B = "b"
    BOTH = "ab"


def emit(
    kernel: Annotated[
        str | None, typer.Argument(help="A kernel as file.py:name. By default, cm.matmul.")
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help=specs.FORMS)] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="By default, the default device's.")
    ] = None,
    form: Annotated[Form, typer.Option("--form", "-f", help="What to print.")] = Form.SOURCE,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to this file.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help="cm.matmul: MxNxK. By default 4096x4096x4096.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="cm.matmul: the inputs' type. By default f16.")
    ] = None,
    b_dtype: Annotated[str | None, typer.Option(help="cm.matmul: b's, if it differs.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="cm.matmul: the result's type.")] = None,
    transposed: Annotated[
        Transposed | None, typer.Option(help="cm.matmul: the inputs that are column-major.")
    ] = None,
    warps: Annotated[
        int | None, typer.Option(help="Your kernel: warps in a block. By default 1.")
    ] = None,
    stages: Annotated[int | None, typer.Option(help="Your kernel: a pipeline's stages.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print what cm.matmul, or your kernel, compiles to. It needs no device."""
    if form is Form.BINARY and (output is None or as_json):
        raise cm.ArgumentError("a binary is not text", hint="Use --output FILE, without --json.")
    source_file = None
    if kernel is None:
        _refuse("your own kernel", warps=warps, stages=stages)
        extents = specs.shape(shape or "4096x4096x4096")
        compiled = _matmul(target, extents, dtype or "f16", b_dtype, out_dtype, transposed or "")
    else:
        types = {"dtype": dtype, "b_dtype": b_dtype, "out_dtype": out_dtype}
        _refuse("cm.matmul", shape=shape, transposed=transposed, **types)
        positional, named = specs.arguments(arguments or [])
        with contextlib.redirect_stdout(sys.stderr):  # what the file prints is not our output
            found, source_file = specs.kernel(kernel)
            block = 1 if warps is None else warps
            compiled = found.compile(
                *positional, target=target, warps=block, stages=stages, **named
            )

    if output is None:
        print(_text(compiled, form, as_json), end="")
        return
    is_binary = form is Form.BINARY
    files = {output: compiled.binary if is_binary else _text(compiled, form, as_json).encode()}
    if (is_binary or (form is Form.SOURCE and not as_json)) and (found_too := _describe(compiled)):
        files[Path(f"{output}.json")] = f"{json_text(found_too)}\n".encode()
    _write(files, source_file)


def _refuse(owner: str, **options: object) -> None:
    for name, given in options.items():
        if given is not None:
            raise cm.ArgumentError(f"--{name.replace('_', '-')} is only for {owner}")


def _matmul(
    target: str | None, shape: cm.Shape, a: str, b: str | None, out: str | None, transposed: str
) -> cm.Compiled:
    types = dtypes.as_dtype(a), dtypes.as_dtype(b or a)
    operands = []
    for role, dtype in zip((cm.Role.A, cm.Role.B), types):
        flipped = role in transposed
        stored = shape.of(role)[:: -1 if flipped else 1]
        operands.append(specs.tensor(stored, cm.f32 if dtype is cm.tf32 else dtype, flipped))
    precision = "tf32" if cm.tf32 in types else None
    return cm.matmul.compile(*operands, target=target, out_dtype=out, precision=precision)


def _describe(compiled: cm.Compiled) -> dict[str, Any] | None:
    found: dict[str, Any] | None = compiled.backend.hooks.coopmat_describe(compiled=compiled)
    return found


def _text(compiled: cm.Compiled, form: Form, as_json: bool) -> str:
    if form is Form.REPORT:
        report = compiled.report
        text = json_text(dataclasses.asdict(report)) if as_json else str(report)
    elif form is not Form.SOURCE:
        kernel = compiled.ir if form is Form.IR else compiled.lowered
        text = json_text(json.loads(kernel.to_json())) if as_json else str(kernel)
    elif as_json:
        names = {"name": compiled.ir.name, "target": compiled.target.name}
        facts = {"threads": compiled.ir.threads, "shared_bytes": compiled.shared_bytes}
        rest = {"notes": compiled.notes, "description": _describe(compiled)}
        text = json_text({**names, **facts, **rest, "source": compiled.source})
    else:
        text = compiled.source
    return text.removesuffix("\n") + "\n"


def _write(files: dict[Path, bytes], source_file: Path | None) -> None:
    for path, content in files.items():
        try:
            if source_file and path.exists() and path.samefile(source_file):
                raise cm.ArgumentError(f"{path} is the kernel's own file", hint="Name another.")
            path.write_bytes(content)
        except OSError as error:
            raise cm.ArgumentError(f"cannot write {path}: {error.strerror}") from None
        print(f"wrote {path}", file=sys.stderr)
