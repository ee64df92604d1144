"""The table, and the hooks that turn a kernel into a shared library. Core does all the rest."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import coopmat as cm
from coopmat import Role, ir
from coopmat.sdk import Binary, hookimpl, steps
from coopmat_c_plugin.emitter import Emitter

COMPILER = "cc"
# The IR's integers wrap around, and it says itself where a multiplication and an addition fuse.
_FLAGS = ["-shared", "-fPIC", "-O0", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]

# Lane i holds row i of A and of the accumulator, and column i of B. Axis 0 is down, 1 is across.
_ROW_IN_A_LANE = cm.Layout(lane_bases=steps(0, 1, 8), element_bases=steps(1, 1, 8))
_COLUMN_IN_A_LANE = cm.Layout(lane_bases=steps(1, 1, 8), element_bases=steps(0, 1, 8))

ROWS = tuple(
    cm.MmaSpec(
        instruction=f"mma8.{operand}",
        shape=cm.Shape(m=8, n=8, k=8),
        a=operand,
        b=operand,
        acc=acc,
        layouts={Role.A: _ROW_IN_A_LANE, Role.B: _COLUMN_IN_A_LANE, Role.ACC: _ROW_IN_A_LANE},
        numerics=cm.Numerics(),  # one correctly rounded step after another
    )
    for operand, acc in ((cm.f32, cm.f32), (cm.i8, cm.i32))
)


class Backend:
    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return cm.Target(
            name="c",
            description="an imaginary unit with 8-lane warps, in C",
            lanes=8,
            mma=ROWS,
            shared_bytes=48 << 10,
            max_threads=128,
        )

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        return Emitter(kernel).source()

    @hookimpl
    def coopmat_assembler(self) -> str:
        if not shutil.which(COMPILER):
            raise cm.UnsupportedError(f"the target c needs {COMPILER}", hint="Install gcc.")
        return _compiler("--version")

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            _compiler(*_FLAGS, "-o", str(library), "-x", "c", "-", "-lm", source=source)
            return Binary(library.read_bytes(), cm.Report())


def _compiler(*arguments: str, source: str = "") -> str:
    done = subprocess.run([COMPILER, *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise cm.UnsupportedError(f"{COMPILER} failed: {done.stderr[:1000]}")
    return done.stdout
