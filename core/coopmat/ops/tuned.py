"""`cm.autotune`, and how it tunes library calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from coopmat.capability import Schedule
from coopmat.errors import ArgumentError
from coopmat.layout import Shape
from coopmat.ops.attention import AttentionCall, attention
from coopmat.ops.call import Call, Operation
from coopmat.ops.matmul import MatmulCall, matmul
from coopmat.runtime import devices, tuning
from coopmat.runtime.kernel import Kernel
from coopmat.runtime.tuned_kernel import TunedKernel
from coopmat.runtime.tuning import Candidate, Check, Tuner

Configs = Sequence[Any] | Mapping[str, Sequence[Any]]

_FLAGS = "causal", "return_lse"  # other numbers are factors, which may differ at every call
_CALLS: dict[Any, Callable[..., Call]] = {matmul: MatmulCall, attention: AttentionCall}


@overload
def autotune(
    subject: Kernel,
    configs: Configs,
    *,
    check: Check | None = None,
    key: Callable[..., Hashable] | None = None,
    quiet: bool = False,
) -> TunedKernel: ...
@overload
def autotune(
    subject: Operation[..., ...],
    configs: Sequence[Schedule] | None = None,
    *,
    check: Check | None = None,
    key: Callable[..., Hashable] | None = None,
    quiet: bool = False,
) -> TunedCall: ...
@overload
def autotune(
    subject: None = None,
    configs: Configs | None = None,
    *,
    check: Check | None = None,
    key: Callable[..., Hashable] | None = None,
    quiet: bool = False,
) -> Callable[[Kernel], TunedKernel]: ...
def autotune(
    subject: Any = None,
    configs: Configs | None = None,
    *,
    check: Check | None = None,
    key: Callable[..., Hashable] | None = None,
    quiet: bool = False,
) -> Any:
    """A kernel, `cm.matmul` or `cm.attention` that picks the fastest of `configs` for each shape.

    For a kernel, a config is a dict of its arguments, `warps` and `stages`; a dict of lists stands
    for every combination. For a library call it is a `cm.Schedule`, and the default is the
    target's own and its neighbours. Without a `subject`, this is a decorator.

    Trials run on copies. Each must agree with the first, or pass `check(results)` if that is
    given, where `results` has a NumPy array for the name of each array that was written. A choice
    is remembered on disk for the arrays' shapes, or for what `key(*arguments)` gives.
    """
    if subject is None:
        return functools.partial(autotune, configs=configs, check=check, key=key, quiet=quiet)
    if isinstance(subject, Kernel):
        return TunedKernel(
            subject, configs, Tuner(subject.kernel_function.__name__, check, key, quiet)
        )
    if not any(subject is known for known in _CALLS):
        raise ArgumentError(
            f"cm.autotune takes a kernel, cm.matmul or cm.attention, not {subject!r}",
            hint="Write @cm.autotune(configs=...) above @cm.kernel.",
        )
    schedules: Any = None if configs is None else list(configs)
    if schedules is not None and {*map(type, schedules)} != {Schedule}:
        raise ArgumentError(f"the configs of a library call are cm.Schedules, not {configs!r}")
    name = subject.__name__
    return TunedCall(subject, schedules, Tuner(name, check, key, quiet, trusts_first=not schedules))


class TunedCall:
    """What `cm.autotune` makes of `cm.matmul` or `cm.attention`."""

    def __init__(self, function: Any, configs: Sequence[Schedule] | None, tuner: Tuner) -> None:
        self._function, self._configs, self._tuner = function, configs, tuner

    def __repr__(self) -> str:
        return f"<tuned {self._tuner.name}>"

    def __call__(self, /, *args: Any, device: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        schedule = self._tuner.recall(args, kwargs, device) or self.choose(
            *args, device=device, stream=stream, **kwargs
        )
        return self._function(*args, schedule=schedule, device=device, stream=stream, **kwargs)

    def choose(
        self, /, *args: Any, device: Any = None, stream: Any = None, **kwargs: Any
    ) -> Schedule:
        """The `Schedule` for such a call. It tunes if need be, and writes nothing."""
        constant = [name in _FLAGS for name in (*[None] * len(args), *kwargs)]
        tune = functools.partial(self._tune, args, kwargs, device, stream)
        chosen: Schedule = self._tuner.choose(args, kwargs, constant, device, tune)
        return chosen

    def _tune(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], asked: Any, stream: Any, key: Any
    ) -> Schedule:
        if "schedule" in kwargs:
            raise ArgumentError(f"{self!r} chooses the schedule", hint="Give it configs= instead.")
        call = _CALLS[self._function](*args, **kwargs)
        device = devices.choose(asked, call.arrays.values())
        tuning.await_inputs(device, list(call.arrays.values()), stream)
        setting = call.setting(device, stream, None)
        # Never the caller's own `out`, which could overlap an input.
        outputs = {name: device.empty(*form) for name, form in call.results(device.target).items()}
        arrays = call.arrays | outputs

        def prepare(schedule: Schedule) -> Candidate:
            return Candidate(call.steps(arrays, setting._replace(schedule=schedule)), outputs)

        configs = self._configs or _with_neighbours(call, arrays, setting)
        best: Schedule = self._tuner.tune(key, configs, prepare, device)
        return best


def _with_neighbours(call: Call, arrays: Any, setting: Any) -> list[Schedule]:
    """The target's schedule, and those that are one change away and really differ."""
    own = call.schedule(arrays, setting)
    (m, n, k), warps, splits = dataclasses.astuple(own.tile), own.warps, own.splits or 1
    many = setting.target.lanes > 1  # where a warp is one lane, a block's warps only take turns
    changes: list[dict[str, Any]] = []
    for tile in ((m // 2, n, k), (m, n // 2, k), (m, n, k // 2), (2 * m, n // 2, k)):
        changes += [{"tile": Shape(*tile), "splits": None}] if all(tile) else []
    changes.append({"tile": Shape(m, n, 2 * k)})
    for tile in ((2 * m, n, k), (m, 2 * n, k)):
        changes.append({"tile": Shape(*tile), "warps": warps * (1 + many), "splits": None})
    changes += [{"splits": 2 * splits}, {"splits": max(splits // 2, 1)}]
    if many:
        changes += [{"warps": 2 * warps}, {"warps": max(warps // 2, 1)}]
    if own.stages:
        changes += [{"stages": own.stages + 1}, {"stages": max(own.stages - 1, 1)}]
    tried = [own, *(dataclasses.replace(own, grid=None, **change) for change in changes)]
    return list(dict.fromkeys(call.schedule(arrays, setting._replace(schedule=x)) for x in tried))
