"""What a case runs on. With a target and no device, it compiles and expects nothing."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import diagnosis
from coopmat_conformance.buffers import PLAIN, Buffer, Place, Values, canary, stored
from coopmat_conformance.case import Unsupported, Wrong

# No other type is optional, whatever a table says: core converts the narrow ones in bits.
_OPTIONAL = (cm.f64, cm.i64, cm.u64)


class Rig:
    def __init__(self, target: cm.Target, device: cm.Device | None, case: str) -> None:
        self.target, self.device, self.lanes = target, device, target.lanes
        self.random = np.random.default_rng(zlib.crc32(case.encode()))
        self.launches = self.comparisons = 0
        self.spoiled = False  # set by a case that makes the device fail on purpose
        self.as_numpy = False  # set by a case whose arrays are NumPy's, and so on the host

    def require(self, *dtypes: cm.DType) -> None:
        for dtype in dtypes:
            if dtype in _OPTIONAL and dtype in self.target.missing_types:
                raise Unsupported(f"{self.target} has no {dtype}")

    def input(self, values: Any, dtype: cm.DType, place: Place = PLAIN) -> Buffer:
        """An array that the kernel must leave alone, with NaN around it."""
        return self._buffer(np.asarray(values), dtype, place, False)

    def output(
        self, shape: tuple[int, ...], dtype: cm.DType, place: Place = PLAIN, holding: Any = None
    ) -> Buffer:
        """An array with canaries around it, and in it unless it is `holding` something."""
        values = np.broadcast_to(canary(dtype) if holding is None else holding, shape)
        return self._buffer(values, dtype, place, True)

    def _buffer(self, values: Values, dtype: cm.DType, place: Place, output: bool) -> Buffer:
        self.require(dtype)
        made = Buffer(values, stored(dtype), place, output, None if self.as_numpy else self.device)
        if self.as_numpy:
            made.array = made.array.numpy()
        return made

    def launch(self, kernel: cm.Kernel, *args: Any, grid: Any = 1, **options: Any) -> None:
        self._run(kernel.compile, kernel.launch, args, options, grid=grid)

    def matmul(self, *args: Any, **options: Any) -> None:
        self._run(cm.matmul.compile, cm.matmul, args, options)

    def attention(self, *args: Any, **options: Any) -> Any:
        return self._run(cm.attention.compile, cm.attention, args, options)

    def _run(
        self,
        compile: Callable[..., cm.Compiled],
        launch: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        **launch_options: Any,
    ) -> Any:
        self.launches += 1
        positional = [_given(x) for x in args]
        named = {name: _given(x) for name, x in options.items()}
        if self.device is None:
            _ = compile(*positional, **named, target=self.target).report  # runs the assembler
            return None
        result = launch(*positional, **named, **launch_options, device=self.device)
        self.device.synchronize()
        for name, item in (*enumerate(args), *options.items()):
            if isinstance(item, Buffer) and (strays := item.strays()):
                where = "outside the view of" if item.output else "to the read-only"
                raise Wrong(
                    f"{len(strays)} cells were written {where} argument {name}, which is "
                    f"{item.shape} with strides {item.strides}: at (line, place) {strays[:8]}\n"
                    "Likely cause: a store ignores the view's edge or its stride"
                )
        return result

    @contextlib.contextmanager
    def stopped_by(self, *errors: type[cm.CoopmatError]) -> Iterator[None]:
        """Expects the launch inside to raise one of `errors`."""
        try:
            yield
        except errors as error:
            self.comparisons += 1
            self.spoiled |= isinstance(error, cm.DeviceError)
        else:
            if self.device:
                raise Wrong(f"the launch raised no {errors[0].__name__}")

    def expect(
        self,
        buffer: Buffer,
        expected: Any,
        bound: Any = 0,
        *,
        what: str = "the result",
        through: Callable[[Values], Values] = np.asarray,
        holders: diagnosis.Holders | None = None,
        suspects: Iterable[diagnosis.Suspect] = (),
        signed_zeros: bool = False,
        inputs: Callable[[tuple[int, ...]], str] | None = None,
    ) -> None:
        """Compares `through(buffer)` with `expected`. NaN equals NaN."""
        if self.device is None:
            return
        got = diagnosis.widened(through(buffer.read()))
        wanted = np.broadcast_to(diagnosis.widened(np.asarray(expected)), got.shape)
        wrong = diagnosis.differs(got, wanted, bound)
        if signed_zeros:
            wrong |= (wanted == 0) & (np.signbit(got) != np.signbit(wanted))
        self.comparisons += 1
        if wrong.any():
            untouched = diagnosis.widened(canary(buffer.dtype))
            cause = diagnosis.likely_cause(got, wanted, wrong, bound, suspects, untouched)
            found = diagnosis.describe(got, wanted, wrong, holders, cause)
            for cell in found.cells:
                cell.inputs = inputs(cell.index) if inputs else ""
            raise Wrong(f"{found.count} of the {got.size} cells of {what} are wrong", found)


def _given(item: Any) -> Any:
    return item.array if isinstance(item, Buffer) else item
