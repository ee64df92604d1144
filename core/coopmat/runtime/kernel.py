"""`@cm.kernel`: compiling and launching, with the cache in memory."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from coopmat import plugin
from coopmat.capability import Target
from coopmat.errors import ArgumentError, KernelError
from coopmat.language import source, tracing
from coopmat.language.captures import token
from coopmat.language.signature import ScalarType, TensorType
from coopmat.runtime import arguments, devices
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.variant import Variant

_OPTIONS = frozenset({"grid", "warps", "stages", "device", "stream", "target"})

_ANNOTATION = re.compile(r"\b(Const|Tensor)\b|^(?:<class ')?(float|int)\b")

# Bounds on the memory cache of one kernel, for programs that change a constant at every call.
_MOST_SIGNATURES = 1024
_MOST_VARIANTS = 32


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
        self._variants: dict[tuple[Any, ...], list[Variant]] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.kernel_function.__name__}>"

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
        given, constants = self._split(args, kwargs)
        chosen = devices.choose(device, given.values())
        blocks = arguments.grid_of(grid, chosen.target)
        variant, captured = self.specialise(given, constants, chosen.target, warps, stages)
        variant.run(chosen, [*given.values(), *captured], blocks, stream)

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
        compiled = self.specialise(*self._split(args, kwargs), chosen, warps, stages)[0].compiled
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
            if (captured := variant.captures.replay(roots)) is not None:
                return variant, list(map(Array.of, captured))

        traced, captured = tracing.trace(
            self.kernel_function, types, constants, target, warps, describe
        )
        variant = Variant(traced, Compiled(traced.kernel, plugin.backend(target), stages))
        if len(self._variants) >= _MOST_SIGNATURES:
            self._variants = {}
        self._variants[key] = [variant, *self._variants.get(key, ())][:_MOST_VARIANTS]
        return variant, list(map(Array.of, captured))

    def _split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The run-time arguments and the compile-time ones, by name."""
        if kwargs or len(args) != len(self._annotations):
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ArgumentError(f"{self.kernel_function.__name__}: {error}") from None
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
                given[name] = (
                    float(value) if annotation == "float" and type(value) is int else value
                )
            elif (
                is_array(value)
                and annotation in ("Tensor", None)
                and not isinstance(value, np.generic)
            ):
                given[name] = Array.of(value)
            elif annotation is None:
                constants[name] = value
            else:
                wanted = "an array" if annotation == "Tensor" else "a number"
                raise ArgumentError(f"{name} must be {wanted}, not a {type(value).__name__}")
        return given, constants


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a kernel of a Python function, by reading its source."""
    return Kernel(function)
