"""`@cm.kernel`: compiling and launching, with the cache in memory."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from coopmat import plugin
from coopmat.capability import Target
from coopmat.errors import ArgumentError, KernelError
from coopmat.language import source, tracing
from coopmat.language.captures import is_library, token
from coopmat.language.signature import ScalarType, TensorType
from coopmat.runtime import arguments, devices
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.shortcuts import keys
from coopmat.runtime.shortcuts.script import Script
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Writer
from coopmat.runtime.step import Step
from coopmat.runtime.variant import Variant

_OPTIONS = frozenset({"grid", "warps", "stages", "device", "stream", "target"})

_ANNOTATION = re.compile(r"\b(Const|Tensor)\b|^(?:<class ')?(float|int)\b")

_KEYS = {"Const": keys.COMPILE_TIME, None: keys.EITHER}
_KEYS |= dict.fromkeys(("Tensor", "int", "float"), keys.RUN_TIME)

# Bounds on the memory cache of one kernel, for programs that change a constant at every call.
_MOST_SIGNATURES = 1024
_MOST_VARIANTS = 32

_OPTIONS_HINT = (
    "Beside the kernel's own arguments, launch takes grid, warps, stages, device and stream, "
    "and compile takes target, warps and stages."
)


class Kernel:
    """A function that runs on a grid of blocks. Another kernel may also call it as a helper."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise KernelError(f"@cm.kernel takes a plain Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self.kernel_function = function
        source.syntax_tree(function.__code__)  # read now, before its file can be edited
        self._signature = inspect.signature(function, follow_wrapped=False)
        self._annotations = {}
        for name, parameter in self._signature.parameters.items():
            if name in _OPTIONS or parameter.kind in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            ):
                raise KernelError(
                    f"the kernel {function.__name__} cannot have the parameter {parameter}",
                    hint=f"Name each one. A launch takes {', '.join(sorted(_OPTIONS))} itself.",
                )
            # By its text, which is all there is under `from __future__ import annotations`.
            found = _ANNOTATION.search(str(parameter.annotation))
            self._annotations[name] = found and (found[1] or found[2])
        kinds = {parameter.kind for parameter in self._signature.parameters.values()}
        # If so, most calls need no `bind`.
        self._is_plain = kinds <= {inspect.Parameter.POSITIONAL_OR_KEYWORD}
        self._shortcuts: dict[Any, Shortcuts] = {}  # for each way to pass the arguments
        self._variants: dict[tuple[Any, ...], list[Variant]] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.kernel_function.__name__}>"

    def __deepcopy__(self, _: Any) -> Kernel:
        return self  # as for a function: loaded code cannot be copied

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self.kernel_function.__name__
        raise KernelError(f"{name} is a kernel", hint=f"Run it with {name}.launch(..., grid=1).")

    def launch(
        self,
        /,
        *args: Any,
        grid: int | tuple[int, ...] = 1,
        warps: int = 1,
        stages: int | None = None,
        device: str | Device | None = None,
        stream: Any = None,
        **kwargs: Any,
    ) -> None:
        """Runs the kernel on `grid` blocks of `warps` warps, compiling it first if need be.

        `stages` is how many steps' tiles a pipeline holds; by default the target decides.
        """
        if kwargs:
            form: Any = len(args), *kwargs
            values = *args, *kwargs.values(), grid, warps, stages, device, stream
        else:
            form, values = len(args), args + (grid, warps, stages, device, stream)  # noqa: RUF005
        shortcuts = self._shortcuts.get(form)
        if shortcuts is not None and shortcuts.run(*values):
            return
        given, constants = self.split(args, kwargs)
        chosen = devices.choose(device, given.values())
        step = self._step(given, constants, chosen.target, grid, warps, stages)
        step.run(chosen, stream)
        names = self._names(len(args), kwargs)
        if shortcuts is None:
            tables = [_KEYS[self._annotations[name]] for name in names]
            shortcuts = self._shortcuts[form] = Shortcuts([*tables, *[keys.OPTION] * 3])
        for name, value in zip(names, values):
            if type(array := given.get(name)) is Array:
                keys.introduce(value, array)
        if arguments.is_fixed(grid):
            write = functools.partial(_script, step, names, given, constants)
            shortcuts.learn(values, lambda: write(Writer(values, chosen)))

    def step(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Target,
        grid: Any,
        warps: int = 1,
        stages: int | None = None,
    ) -> Step:
        """A launch, to be made later."""
        return self._step(*self.split(args, kwargs), target, grid, warps, stages)

    def _step(
        self,
        given: dict[str, Any],
        constants: dict[str, Any],
        target: Target,
        grid: Any,
        warps: int,
        stages: int | None,
    ) -> Step:
        blocks = arguments.grid_of(grid, target)
        variant, captured = self.specialise(given, constants, target, warps, stages)
        roots = [self.kernel_function, *constants.values()]
        return Step(variant, given, captured, blocks, roots)

    def compile_time(self, positional: int, kwargs: dict[str, Any]) -> list[bool]:
        """For each argument of such a call, whether it is annotated as a constant or an option."""
        names = self._names(positional, kwargs)
        return [self._annotations.get(name, "Const") == "Const" for name in names]

    def _names(self, positional: int, kwargs: dict[str, Any]) -> list[str]:
        """One for each argument, even if there are too many."""
        return [*[*self._annotations, *[""] * positional][:positional], *kwargs]

    def compile(
        self,
        /,
        *args: Any,
        target: str | Target | None = None,
        warps: int = 1,
        stages: int | None = None,
        **kwargs: Any,
    ) -> Compiled:
        """The kernel for arguments like these. A `TensorSpec` may stand for an array."""
        chosen = devices.device().target if target is None else plugin.target(target)
        compiled = self.specialise(*self.split(args, kwargs), chosen, warps, stages)[0].compiled
        _ = compiled.source  # so that what the target cannot do is refused here
        return compiled

    def specialise(
        self,
        given: dict[str, Any],
        constants: dict[str, Any],
        target: Target,
        warps: int,
        stages: int | None,
    ) -> tuple[Variant, list[Array]]:
        """The variant for these arguments, and the arrays that it captures."""
        arguments.check_block(warps, stages, target)
        types: dict[str, TensorType | ScalarType] = {
            name: arguments.tensor_type(x, target)
            if type(x) is Array
            else arguments.scalar_type(name, x)
            for name, x in given.items()
        }
        describe = functools.partial(arguments.describe, target)
        tokens = [token(constant, describe) for constant in constants.values()]
        key = (target.name, warps, stages, *types.items(), *tokens)
        roots = [self.kernel_function, *constants.values()]
        for variant in self._variants.get(key, ()):
            if (seen := variant.captures.replay(roots)) is not None:
                return variant, [Array.of(seen[index]) for index in variant.captures.arrays]

        traced, captured = tracing.trace(
            self.kernel_function, types, constants, target, warps, describe
        )
        variant = Variant(traced, Compiled(traced.kernel, plugin.backend(target), stages))
        if len(self._variants) >= _MOST_SIGNATURES:
            self._variants = {}
        self._variants[key] = [variant, *self._variants.get(key, ())][:_MOST_VARIANTS]
        return variant, list(map(Array.of, captured))

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The run-time arguments and the compile-time ones, by name."""
        rest = list(self._annotations)[len(args) :]
        if (
            len(args) + len(rest) == len(self._annotations)
            and kwargs.keys() == set(rest)
            and self._is_plain
        ):
            args = (*args, *map(kwargs.get, rest))
        else:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                hint = _OPTIONS_HINT if kwargs.keys() - self._annotations.keys() else None
                raise ArgumentError(
                    f"{self.kernel_function.__name__}: {error}", hint=hint
                ) from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        given: dict[str, Any] = {}
        constants: dict[str, Any] = {}
        for (name, annotation), value in zip(self._annotations.items(), args):
            if annotation == "Const" or value is None:
                constants[name] = value
            elif isinstance(value, arguments.NUMBERS) and annotation != "Tensor":
                if annotation == "int" and isinstance(value, float | np.floating):
                    raise ArgumentError(f"{name} must be an integer, not {value!r}")
                if type(value) is np.bool_:  # packing it as an integer warns, or fails
                    value = bool(value)
                given[name] = (
                    float(value) if annotation == "float" and type(value) is int else value
                )
            elif is_array(value) and annotation in ("Tensor", None):
                given[name] = Array.of(value)
            elif annotation is None:
                constants[name] = value
            else:
                wanted = "an array" if annotation == "Tensor" else "a number"
                raise ArgumentError(f"{name} must be {wanted}, not a {type(value).__name__}")
        return given, constants


def _script(
    step: Step, passed: list[str], given: dict[str, Any], constants: Iterable[str], writer: Writer
) -> Script:
    """`passed` names the writer's values. The other parameters have their defaults."""
    places = {name: place for place, name in enumerate(passed)}
    stand_ins = given | {
        name: (writer.array if type(x) is Array else writer.number)(places[name])
        for name, x in given.items()
        if name in places
    }
    roots = dict(enumerate(map(places.get, constants), 1))
    if not is_library(step.roots[0].__module__):
        roots[0] = None
    writer.launch(writer.captured(step._replace(given=stand_ins), roots))
    return writer.finish()


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a kernel of a Python function, by reading its source."""
    return Kernel(function)
