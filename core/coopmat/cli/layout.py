"""`coopmat layout`."""

from __future__ import annotations

import dataclasses
import difflib
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

import coopmat as cm
from coopmat.cli.output import JsonFlag, json_text
from coopmat.compiler.lowering import lower
from coopmat.layout import picture

_CHUNK_BYTES = 16


def layout(
    target: Annotated[str, typer.Argument(help="Such as sm_80.")],
    instruction: Annotated[
        str | None, typer.Argument(help="Its name, or part of it. By default, the one for f16.")
    ] = None,
    role: Annotated[cm.Role | None, typer.Option(case_sensitive=False, help="Only this.")] = None,
    swizzles: Annotated[
        bool, typer.Option("--swizzles", help="Draw cm.matmul's shared tiles for its types.")
    ] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a picture.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw which lane and element holds each cell of an instruction's matrices."""
    chosen = cm.target(target)
    spec = _find(chosen, instruction)
    heading = f"{spec.instruction} on {chosen}"
    data: dict[str, Any]
    if swizzles:
        heading = f"cm.matmul's {spec.a} tiles on {chosen}: which chunk lies in which banks"
        grids, data = _swizzles(chosen, spec)
    else:
        grids = spec.pictures(role)
        cells = {x.name: spec.layout(x).cells() for x in cm.Role if role in (None, x)}
        data = {"instruction": spec.instruction, "cells": cells}
    if svg:
        try:
            svg.write_text(picture.svg(grids, heading), encoding="utf-8")
        except OSError as error:
            raise cm.ArgumentError(f"cannot write {svg}: {error.strerror}") from None
    if as_json:
        print(json_text({"target": chosen.name, **data}))
    elif not svg:
        print(heading)
        for grid in grids:
            _print(grid)


def _find(target: cm.Target, name: str | None) -> cm.MmaSpec:
    if name is None:
        has_f16 = any(spec.a is cm.f16 for spec in target.mma)
        return target.find_mma(a=cm.f16 if has_f16 else None)
    if name in target.by_instruction:
        return target.by_instruction[name]
    for spec in target.mma:
        if name in spec.instruction or name == str(spec.shape):
            return spec
    near = difflib.get_close_matches(name, target.by_instruction, n=1)
    hint = "".join(f"Nearest: {x}. " for x in near) + f"`coopmat targets {target}` lists them."
    raise cm.ArgumentError(f"{target} has no instruction with {name!r} in its name", hint=hint)


def _swizzles(target: cm.Target, spec: cm.MmaSpec) -> tuple[list[picture.Grid], dict[str, Any]]:
    a, b = (cm.TensorSpec((4096, 4096), dtype) for dtype in (spec.a, spec.b))
    compiled = cm.matmul.compile(a, b, target=target)
    lowered = lower(compiled.ir, compiled.backend, compiled.stages)
    grids, data = [], []
    for memory in lowered.kernel.shared_layout()[0]:
        if swizzle := lowered.swizzles.get(memory.id):
            title = f"{memory.name}, in 16-byte chunks"
            grids.append(picture.of_swizzle(swizzle, title, _CHUNK_BYTES // memory.dtype.itemsize))
            data.append({"memory": memory.name, **dataclasses.asdict(swizzle)})
    if not grids:
        raise cm.UnsupportedError(f"cm.matmul swizzles no {spec.a} tile on {target}")
    return grids, {"swizzles": data}


def _print(grid: picture.Grid) -> None:
    """In as many parts, side by side in the matrix, as the terminal's width asks for."""
    console, width, cols = Console(), grid.label_length + 1, len(grid.cells[0])
    fit = max((console.width - 4) // width, 1) if console.is_terminal else cols
    fit = cols if fit >= cols else 1 << fit.bit_length() - 1
    print(f"\n{grid.title}")
    for first in range(0, cols, fit):
        numbers = "".join(f"{col:>{width - 1}} " for col in range(first, first + fit))
        console.print(Text(f"    {numbers}", "dim"), soft_wrap=True)
        for number, row in enumerate(grid.cells):
            shown = row[first : first + fit]
            cells = [(f"{label:>{width - 1}} ", f"#000000 on {colour}") for label, colour in shown]
            console.print(Text.assemble((f"{number:>3} ", "dim"), *cells), soft_wrap=True)
