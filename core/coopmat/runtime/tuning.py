"""Finds the fastest of several ways to make a call, among those that give the right result."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coopmat.errors import ArgumentError, CoopmatError, DeviceError, KernelError, UnsupportedError
from coopmat.runtime import cache, devices, streams
from coopmat.runtime.arguments import NUMBERS
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.device import Accelerator, Device
from coopmat.runtime.shortcuts import keys
from coopmat.runtime.shortcuts.keys import DEFAULT_DEVICE, environment
from coopmat.runtime.shortcuts.script import Script
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Writer
from coopmat.runtime.step import Step
from coopmat.runtime.trials import Trial

Results = dict[str, NDArray[Any]]
Check = Callable[[Results], object]

_REFUSALS = (ArgumentError, KernelError, UnsupportedError)
_NOISE = 0.02  # a later candidate must win by more than this
_MOST_CHOICES = 4096


class Key(NamedTuple):
    kinds: Hashable
    sizes: Hashable


class Candidate(NamedTuple):
    steps: Sequence[Step]
    outputs: Mapping[str, Array]


class Tuner:
    """The choices that have been made for one kernel or library call."""

    def __init__(
        self,
        name: str,
        check: Check | None,
        key: Callable[..., Hashable] | None,
        quiet: bool,
        trusts_first: bool = False,
    ) -> None:
        self.name, self.check, self.quiet, self.trusts_first = name, check, quiet, trusts_first
        self._own_key = key
        self._choices: dict[Hashable, Any] = {}
        self._shortcuts: dict[Hashable, Shortcuts] = {}  # for each way to pass the arguments

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shortcuts": {}}  # they hold addresses

    def recall(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], device: Any) -> Any:
        """What `choose` gave for such a call, if that comes often. Else None."""
        shortcuts = self._shortcuts.get((len(args), *kwargs))
        return shortcuts and shortcuts.run(*args, *kwargs.values(), device, None)

    def choose(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        constant: Sequence[bool],
        device: Any,
        tune: Callable[[Key], Any],
    ) -> Any:
        """`constant` says which arguments count by their value even if they are numbers."""
        key, values = self._key(args, kwargs, constant, device), (*args, *kwargs.values())
        if (config := self._choices.get(key)) is None:
            config = tune(key)
        # The user's function may look at anything, and a shortcut's key leaves out a tuple's items.
        if self._own_key or any(isinstance(x, tuple | list) for x in values):
            return config
        if (form := (len(args), *kwargs)) not in self._shortcuts:
            tables = [keys.COMPILE_TIME if by_value else keys.EITHER for by_value in constant]
            self._shortcuts[form] = Shortcuts(tables)
        write = functools.partial(_script, values, device, config)
        self._shortcuts[form].learn((*values, device, None), write)
        return config

    def _key(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], constant: Sequence[bool], device: Any
    ) -> Key:
        kinds: list[Any] = [environment(DEFAULT_DEVICE) if device is None else device]
        sizes: list[Hashable] = []
        for value, by_value in zip((*args, *kwargs.values()), constant):
            if isinstance(value, NUMBERS):
                kinds.append(keys.number(value) if by_value else type(value))
            elif is_array(array := getattr(value, "cells", value)):
                array = Array.of(array)
                kinds.append((array.dtype, array.ndim, array.device))
                sizes.append((array.shape, array.strides))
            else:
                kinds.append(_by_value(value))
        own = self._own_key
        return Key((*kwargs, *kinds), own(*args, **kwargs) if own else tuple(sizes))

    def tune(
        self, key: Key, configs: Sequence[Any], prepare: Callable[[Any], Candidate], device: Device
    ) -> Any:
        """The best config. It is remembered on disk for these kernels, this device and sizes."""
        search = _Search(self, configs, prepare, device)
        stored = ["tuning", device.name, device.description, str(device.workers), repr(key.sizes)]
        stored += [_code_of(self.check), _text(configs), cache.code_digest("coopmat")]
        for index, candidate in search.candidates.items():
            compiled = [step.variant.compiled for step in candidate.steps]
            stored += [f"{index} {each.ir.digest()} {each.stages}" for each in compiled]
        best = configs[cache.cached(stored, lambda: (search.best(), b""))[0]]
        if len(self._choices) >= _MOST_CHOICES:
            self._choices.clear()
        return self._choices.setdefault(key, best)


def _script(values: Sequence[Any], device: Any, config: Any) -> Script:
    arrays = {i: Array.of(x) for i, x in enumerate(values) if is_array(x)}
    writer = Writer((*values, device, None), devices.choose(device, arrays.values()))
    for position in arrays:
        writer.array(position)
    return writer.answer(config)


def await_inputs(device: Device, inputs: Sequence[Array], stream: Any) -> None:
    """Trials copy the arrays, so the work that the caller has queued on them must end first."""
    if isinstance(device, Accelerator):
        if device.capturing(streams.choose(device, inputs, stream)):
            raise DeviceError(
                "tuning cannot run while a graph is being captured",
                hint="Make the same call once before the capture.",
            )
        device.synchronize()


class _Search:
    """Without a `check`, every candidate must agree with the first that runs."""

    def __init__(
        self,
        tuner: Tuner,
        configs: Sequence[Any],
        prepare: Callable[[Any], Candidate],
        device: Device,
    ) -> None:
        self.name, self.check, self.tuner = tuner.name, tuner.check, tuner
        self.configs, self.device = configs, device
        self.refusals: dict[int, CoopmatError] = {}
        self.candidates: dict[int, Candidate] = {}
        for index, config in enumerate(configs):
            try:
                self.candidates[index] = prepare(config)
            except _REFUSALS as error:
                self.refusals[index] = error

    def best(self) -> int:
        times: dict[int, float] = {}
        first: tuple[int, Results] | None = None
        for index in range(len(self.configs)):
            trial = self._first_run(index)
            if trial is None:
                self._show(index, f"refused: {self.refusals[index].cause}")
                continue
            candidate = self.candidates[index]
            results = {name: trial.values(array) for name, array in candidate.outputs.items()}
            first = first or (index, results)
            if self.check and not self.check(results):
                self._reject(index, "fails the check")
            elif not self.check and (name := _differing(first[1], results, candidate)):
                self._reject(index, f"and {self.configs[first[0]]} give different values of {name}")
            else:
                times[index] = trial.best_time()
                self._show(index, f"{times[index] * 1e6:,.1f} µs")
        if not first:
            raise self.refusals[0]
        if not times:
            raise KernelError(f"no config of {self.name} passes the check")
        good_enough = min(times.values()) * (1 + _NOISE)
        best = next(index for index, seconds in times.items() if seconds <= good_enough)
        self._show(best, "chosen")
        return best

    def _first_run(self, index: int) -> Trial | None:
        if index in self.refusals:
            return None
        trial = Trial(*self.candidates[index], self.device)
        try:
            trial.run()
        except _REFUSALS as error:
            self.refusals[index] = error
            return None
        return trial

    def _reject(self, index: int, fault: str) -> None:
        cause = f"{self.name}: {self.configs[index]} {fault}"
        if not (self.check or self.tuner.trusts_first):  # nothing says which of the two is right
            raise KernelError(cause, hint="Mend the kernel, or say what is right with check=.")
        warnings.warn(f"{cause}, so it is not used", stacklevel=2)

    def _show(self, index: int, outcome: str) -> None:
        if not self.tuner.quiet:
            where = f"{self.name} on {self.device.name}, {index + 1}/{len(self.configs)}"
            print(f"tuning {where}: {self.configs[index]}: {outcome}", file=sys.stderr, flush=True)


def _code_of(check: Check | None) -> str:
    """So that a choice which was made without this check is not taken on trust."""
    code = getattr(check, "__code__", None)
    if code is None:
        return _text(check)
    return _text((code.co_code, code.co_consts, code.co_names))


def _text(item: Any) -> str:
    """Without addresses, which differ from one process to the next."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(item))


def _by_value(item: Any) -> Hashable:
    """A constant's key leaves out a tuple's items, which a launch's captures check."""
    if isinstance(item, tuple | list):
        return type(item), *map(_by_value, item)
    return "array" if is_array(item) else keys.constant(item)


def _differing(expected: Results, found: Results, candidate: Candidate) -> str | None:
    """The name of an output that differs by more than another order of summing explains."""
    arrays = [x for step in candidate.steps for x in step.arguments if isinstance(x, Array)]
    # Kernels round intermediate values to their operands' type, but to no less than 16 bits.
    narrowest = min((max(x.dtype.bits, 16) for x in arrays if x.dtype.is_float), default=64)
    tolerance = {16: 2.0**-6, 32: 2.0**-11, 64: 2.0**-40}[narrowest]
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found:
            return name
        dtype = candidate.outputs[name].dtype
        if not dtype.is_float:
            agrees = np.array_equal(expected[name], found[name])
        else:
            x, y = expected[name].astype(np.float64), found[name].astype(np.float64)
            finite = np.abs(x[np.isfinite(x)])
            typical = float(np.median(finite[finite > 0])) if finite.any() else 0
            relative = tolerance if dtype.bits >= 16 else 0.5  # one step of a narrow type
            agrees = np.allclose(y, x, relative, tolerance * typical, equal_nan=True)
        if not agrees:
            return name
    return None
