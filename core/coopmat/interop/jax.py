"""JAX's arrays. DLPack shares one once it is ready, but does not say that it is immutable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from coopmat.errors import ArgumentError
from coopmat.interop.library import Library
from coopmat.runtime.array import Array, of_dlpack


class Jax(Library):
    name = "JAX"
    immutable = True

    def adopt(self, beside: Any, result: Array) -> Any:
        if jax.dtypes.canonicalize_dtype(result.dtype.numpy) != result.dtype.numpy:
            raise ArgumentError(
                f"JAX would narrow a result of {result.dtype}", hint="Set jax_enable_x64."
            )
        if result.dtype.bits < 8:  # JAX packs these
            return jax.device_put(result.numpy(), beside.device)
        return jax.dlpack.from_dlpack(result, device=beside.device)


_JAX = Jax()


def reader(kind: type) -> Callable[[Any], Array]:
    return _refuse_tracer if issubclass(kind, jax.core.Tracer) else _read


def _refuse_tracer(item: Any) -> Array:
    raise ArgumentError(
        "a JAX array that is being traced has no values yet",
        hint="Call coopmat outside jit, grad and vmap, or through jax.pure_callback.",
    )


def _read(item: Any) -> Array:
    array = of_dlpack(item)
    array.library, array.writable = _JAX, False
    return array
