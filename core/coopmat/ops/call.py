"""What library calls have in common: making results, keeping `out` apart, repeating, compiling."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, cast

from coopmat import plugin
from coopmat.capability import Schedule, Target
from coopmat.dtypes import DType
from coopmat.ops import copy_kernels, results
from coopmat.ops.matmul_shapes import Sizes
from coopmat.runtime import devices
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.shortcuts import keys
from coopmat.runtime.shortcuts.script import Script
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Writer
from coopmat.runtime.step import Step
from coopmat.runtime.variant import require_writable

P = ParamSpec("P")
Q = ParamSpec("Q")


class Operation(Protocol[P, Q]):
    """A function that has `compile`. An object's `__call__` would take twice as long to enter."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    def compile(self, *args: Q.args, **kwargs: Q.kwargs) -> Compiled: ...


def compiled_by(compile: Callable[Q, Compiled]) -> Callable[[Callable[P, Any]], Operation[P, Q]]:
    def attach(function: Callable[P, Any]) -> Operation[P, Q]:
        vars(function)["compile"] = compile
        compile.__name__, compile.__qualname__ = "compile", f"{function.__name__}.compile"
        return cast("Operation[P, Q]", function)

    return attach


class Setting(NamedTuple):
    """What a call's steps depend on, apart from its arguments."""

    target: Target
    workers: int | None
    scratch: Callable[[Sizes, DType], Array]  # makes a temporary
    schedule: Schedule | None  # None leaves it to the target


class Call(abc.ABC):
    """The checked arguments of one call."""

    values: Sequence[Any]  # as the user gave them, in the order of the function's `Shortcuts`
    places: Mapping[
        str, tuple[int, str | None]
    ]  # of what each array is read from, and its attribute
    arrays: dict[str, Array]  # those that were given: results are like the first
    like: Any  # what that first one was read from
    function_at: int | None = None  # where `values` has a function that the kernels run

    @abc.abstractmethod
    def results(self, target: Target) -> dict[str, tuple[Sizes, DType]]:
        """What it writes, `out` first."""

    @abc.abstractmethod
    def schedule(self, arrays: Mapping[str, Array], setting: Setting) -> Schedule:
        """The one that `steps` follows."""

    @abc.abstractmethod
    def steps(self, arrays: Mapping[str, Array], setting: Setting) -> list[Step]:
        """The launches, with any copies first. `arrays` stands for its own and its results."""

    def may_be_out(self, name: str) -> bool:
        """Whether that input may be the very cells of `out`."""
        return False

    def guard(self, writer: Writer) -> dict[str, Any]:
        """Adds the checks that keys do not cover, and gives stand-ins for the numbers that vary."""
        return {}

    def setting(self, device: Device, stream: Any, schedule: Schedule | None) -> Setting:
        beside = list(self.arrays.values())
        scratch = functools.partial(results.scratch, beside, device=device, stream=stream)
        return Setting(device.target, device.workers, scratch, schedule)

    def run(self, schedule: Schedule | None, asked: Any, stream: Any, shortcuts: Shortcuts) -> Any:
        device = devices.choose(asked, self.arrays.values())
        setting, arrays = self.setting(device, stream, schedule), dict(self.arrays)
        first = next(iter(arrays.values()))
        finishers: dict[str, Callable[[], Any]] = {}
        for name, (shape, dtype) in self.results(device.target).items():
            if name in arrays:
                require_writable(name, arrays[name])
                finishers[name] = functools.partial(self.values.__getitem__, self.places[name][0])
            else:
                arrays[name], finishers[name] = results.new_output(self.like, first, shape, dtype)
        steps, out = self.steps(arrays, setting), arrays["out"]
        overlaps = "out" in self.arrays and self._is_read(out, steps)
        if overlaps:
            apart = setting.scratch(out.shape, out.dtype)
            steps = self.steps(arrays | {"out": apart}, setting)
        for step in steps:
            step.run(device, stream)
        if overlaps:
            results.copy(apart, out, device, stream)
        made = {name: finish() for name, finish in finishers.items()}
        if not overlaps:
            for name, array in self.arrays.items():
                position, part = self.places[name]
                if not part:
                    keys.introduce(self.values[position], array)
            values = *self.values, schedule, asked, stream
            shortcuts.learn(values, lambda: self._script(Writer(values, device), made, setting))
        return made["out"] if len(made) == 1 else tuple(made.values())

    def compile(self, asked: str | Target | None, schedule: Schedule | None) -> Compiled:
        def stand_in(shape: Sizes, dtype: DType) -> Array:
            return Array.of(TensorSpec(shape, dtype))

        target = devices.device().target if asked is None else plugin.target(asked)
        arrays = {name: stand_in(*form) for name, form in self.results(target).items()}
        setting = Setting(target, devices.workers(target), stand_in, schedule)
        steps = self.steps(arrays | self.arrays, setting)
        main = next(step for step in steps if step.roots[0] not in copy_kernels.ALL)
        compiled = main.variant.compiled
        _ = compiled.source  # so that what the target cannot do is refused here
        return compiled

    def _is_read(self, out: Array, steps: Sequence[Step]) -> bool:
        """Whether writing `out` could change what a kernel has yet to read."""
        read = [
            array
            for name, array in self.arrays.items()
            if name != "out" and not (self.may_be_out(name) and array.address == out.address)
        ]
        return any(map(out.overlaps, read + [x for step in steps for x in step.captured]))

    def _script(self, writer: Writer, made: Mapping[str, Any], setting: Setting) -> Script:
        given = {name: writer.view(x, *self.places[name]) for name, x in self.arrays.items()}
        varying = self.guard(writer)
        new = {name: writer.result(made[name]) for name in made if name not in given}
        arrays = given | new
        stood_in = setting._replace(scratch=lambda *form: writer.scratch(setting.scratch(*form)))
        steps = [
            step._replace(given={name: varying.get(name, x) for name, x in step.given.items()})
            for step in self.steps(arrays, stood_in)
        ]
        if (place := self.function_at) is not None:
            for index, step in enumerate(steps):
                roots = {i: place for i, x in enumerate(step.roots) if x is self.values[place]}
                steps[index] = writer.captured(step, roots)
        if "out" in given:
            for name in given.keys() - {"out"}:
                writer.require_apart(given["out"], given[name], or_same=self.may_be_out(name))
            for array in (x for step in steps for x in step.captured):
                writer.require_apart(given["out"], array)
        for step in steps:
            writer.launch(step)
        return writer.finish(*(arrays[name] for name in made))
