"""A user's kernel whose compile-time arguments are chosen by timing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from coopmat.errors import ArgumentError
from coopmat.runtime import devices, tuning
from coopmat.runtime.array import Array
from coopmat.runtime.kernel import Kernel
from coopmat.runtime.tuning import Candidate, Tuner

Config = dict[str, Any]
Grid = int | tuple[int, ...] | Callable[[Config], Any]

MOST_CONFIGS = 1024


class TunedKernel:
    """What `cm.autotune` makes of a kernel."""

    def __init__(self, kernel: Kernel, configs: Any, tuner: Tuner) -> None:
        if isinstance(configs, Mapping):
            if not all(isinstance(values, list | range) for values in configs.values()):
                raise ArgumentError(f"a dict of configs has a list for each name, not {configs!r}")
            names = list(configs)
            configs = (dict(zip(names, row)) for row in itertools.product(*configs.values()))
        listed = list(itertools.islice(configs or (), MOST_CONFIGS + 1))
        if not 0 < len(listed) <= MOST_CONFIGS or not all(isinstance(x, Mapping) for x in listed):
            raise ArgumentError(
                f"tuning {tuner.name} needs 1 to {MOST_CONFIGS} configs, each a dict",
                hint='For example, configs={"tile": [32, 64], "warps": [4, 8]}.',
            )
        self.kernel, self._tuner = kernel, tuner
        self.configs = [dict(config) for config in listed]

    def __repr__(self) -> str:
        return f"<tuned {self.kernel!r}>"

    def launch(
        self, /, *args: Any, grid: Grid = 1, device: Any = None, stream: Any = None, **kwargs: Any
    ) -> None:
        """As a kernel's, without what the configs give. `grid` may be a function of the config."""
        config = self._tuner.recall(args, kwargs, device) or self.choose(
            *args, grid=grid, device=device, stream=stream, **kwargs
        )
        blocks = grid(dict(config)) if callable(grid) else grid
        self.kernel.launch(*args, grid=blocks, device=device, stream=stream, **kwargs, **config)

    def choose(
        self, /, *args: Any, grid: Grid = 1, device: Any = None, stream: Any = None, **kwargs: Any
    ) -> Config:
        """The config for such a launch. It tunes if need be, and writes nothing."""
        constant = self.kernel.compile_time(len(args), kwargs)
        tune = functools.partial(self._tune, args, kwargs, grid, device, stream)
        return dict(self._tuner.choose(args, kwargs, constant, device, tune))

    def _tune(
        self, args: tuple[Any, ...], kwargs: Config, grid: Grid, asked: Any, stream: Any, key: Any
    ) -> Any:
        if twice := [name for config in self.configs for name in config if name in kwargs]:
            raise ArgumentError(f"{twice[0]} is given both by a config and by the launch")
        given = self.kernel.split(args, _without_options(kwargs | self.configs[0]))[0]
        inputs = [x for x in given.values() if type(x) is Array]
        device = devices.choose(asked, inputs)
        tuning.await_inputs(device, inputs, stream)

        def prepare(config: Config) -> Candidate:
            both, blocks = kwargs | config, grid(dict(config)) if callable(grid) else grid
            options = blocks, both.get("warps", 1), both.get("stages")
            step = self.kernel.step(args, _without_options(both), device.target, *options)
            step.variant.check(device, step.arguments)
            return Candidate([step], step.variant.written(step.arguments))

        return self._tuner.tune(key, self.configs, prepare, device)


def _without_options(arguments: Config) -> Config:
    return {name: x for name, x in arguments.items() if name not in ("warps", "stages")}
