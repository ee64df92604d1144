"""Registers functions with `torch.library`, and goes round the dispatcher when nothing needs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from coopmat.errors import ArgumentError, UnsupportedError

Function = Callable[..., Any]

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_C = torch._C
_is_compiling = torch.compiler.is_dynamo_compiling
_has_function_mode = _C._is_torch_function_mode_enabled


def may_repeat() -> bool:
    """Whether to try the shortcuts that `unobserved` calls have left. Their guards see the rest."""
    return not (_is_compiling() or _has_function_mode() or profiler._is_profiler_enabled)


def unobserved(*tensors: Any) -> bool:
    """Whether the dispatcher would only pass such a call on, which costs more than a launch."""
    if (
        not may_repeat()
        or torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._get_tracing_state()
        or forward_ad._current_level >= 0
    ):
        return False
    for x in tensors:
        if type(x) not in _PLAIN:
            return False
        if x is not None and (
            (x.requires_grad and torch.is_grad_enabled()) or x.is_meta or x.is_neg()
        ):
            return False
    return True


def define(
    name: str,
    run: Function,
    results: Function,
    backward: Function | None = None,
    setup_context: Function | None = None,
) -> Any:
    """The operator `name`. `results` has its signature, and gives empty tensors like `run`'s."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:  # torch would take the result's tangent to be zero
            raise UnsupportedError(f"{name} has no forward-mode derivative")
        with torch.no_grad():  # autograd has recorded the call by now
            return run(*args, **kwargs)

    schema = torch.library.infer_schema(results, mutates_args=())
    made = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    made.register_fake(results)
    if backward is None:
        backward, setup_context = _refusing(name)
    made.register_autograd(backward, setup_context=setup_context)
    space, _, short = name.partition("::")
    return getattr(getattr(torch.ops, space), short).default


# torch.compile traces a backward pass that may never run. So it is an operator that raises.
@torch.library.custom_op("coopmat::no_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _no_gradient(of_result: Tensor, shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    raise UnsupportedError(
        f"{name} has no backward pass",
        hint="Call it under torch.no_grad(), detach its inputs, or train with torch's own.",
    )


_no_gradient.register_fake(lambda grad, shape, dtype, name: grad.new_empty(shape, dtype=dtype))


def _refusing(name: str) -> tuple[Function, Function]:
    def setup_context(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        grad = next(x for x in grads if x is not None)
        return tuple(
            _no_gradient(grad, *kind, name) if needed else None
            for kind, needed in zip(ctx.kinds, ctx.needs_input_grad)
        )

    return backward, setup_context


def operator(
    name: str,
    *,
    results: Function,
    backward: Function | None = None,
    setup_context: Function | None = None,
) -> Callable[[Function], Function]:
    """Makes the operator "namespace::name" of a function that launches kernels.

    `results` has the operator's signature, with annotations, and returns an empty tensor or a
    tuple of them. The decorated function gets those and then the same arguments. It fills them,
    and writes to nothing else. `backward` and `setup_context` are as for
    `torch.library.register_autograd`; without them, a backward pass raises.
    """
    if not isinstance(name, str) or [x.isidentifier() for x in name.split("::")] != [True, True]:
        raise ArgumentError(f"an operator's name is like 'mine::scale', not {name!r}")

    def decorate(fill: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            made = results(*args, **kwargs)
            fill(*(made if isinstance(made, tuple) else (made,)), *args, **kwargs)
            return made

        try:
            registered = define(name, run, results, backward, setup_context)
        except ValueError as error:
            hint = "Annotate the parameters of results= and what it returns."
            raise ArgumentError(f"{name} has no signature for torch: {error}", hint=hint) from None

        def call(*args: Any, **kwargs: Any) -> Any:
            given = [x for x in (*args, *kwargs.values()) if not isinstance(x, int | float | str)]
            return (run if unobserved(*given) else registered)(*args, **kwargs)

        call.__doc__ = fill.__doc__
        return call

    return decorate


def require_one_device(first: Tensor, *others: Tensor | None) -> None:
    """For the functions that give empty results: a call with values finds this out by itself."""
    for other in others:
        if other is not None and other.device != first.device:
            raise ArgumentError(f"the tensors are on both {first.device} and {other.device}")
