"""From LLVM IR to an object file, in a process of its own.

LLVM ends its process when it meets what it cannot compile, so that must not be the user's.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import coopmat as cm
from coopmat_amdgpu_llvm.chips import Chip


class _Worker:
    def __init__(self) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    def compile(self, *request: str) -> bytes:
        assert self.process.stdin and self.process.stdout
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return bytes(pickle.load(self.process.stdout))

    def end(self) -> str:
        """Stops it, and gives what it has complained of."""
        self.process.kill()
        with self.errors, contextlib.suppress(BrokenPipeError), self.process:
            self.errors.seek(0)
            said = self.errors.read().decode(errors="replace")
        return said


# By the process that started them, since a child of `fork` must not talk to its parent's.
_idle: dict[int, list[_Worker]] = {}


@atexit.register
def _end_all() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        worker.end()


def _take(idle: list[_Worker]) -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := idle.pop()).process.poll() is not None:
            worker.end()
        return worker
    return _Worker()


def object_file(source: str, chip: Chip) -> bytes:
    idle = _idle.setdefault(os.getpid(), [])
    worker = _take(idle)
    try:
        code = worker.compile(source, chip.processor, chip.features)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        complaints = [line for line in worker.end().splitlines() if "error" in line.lower()]
        raise cm.UnsupportedError(
            f"LLVM could not compile the kernel for {chip.name}: "
            + (complaints[-1][:300] if complaints else "it crashed"),
            hint="This is our bug or LLVM's. Report it with the kernel's .source.",
        ) from None
    except BaseException:  # its answer to this request must not be taken for the next one's
        worker.end()
        raise
    idle.append(worker)
    return code
