"""Finds plugins by entry point, on first need, and gives each target a manager of its own."""

from __future__ import annotations

import difflib
import functools
import hashlib
import importlib.metadata
import threading
from collections.abc import Sequence

import pluggy

from coopmat.capability import Target
from coopmat.errors import ArgumentError, UnsupportedError
from coopmat.plugin import generic
from coopmat.plugin.hookspecs import BackendHooks, PluginHooks


class Backend:
    """One target's table and hooks."""

    def __init__(self, implementation: object) -> None:
        self.implementation = implementation
        self.manager = _manager(BackendHooks)
        self.manager.register(implementation)
        self.manager.check_pending()
        self.hooks = self.manager.hook
        self.target: Target = self.hooks.coopmat_table()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells apart two tables of one name, such as those of two hosts that share a cache."""
        return hashlib.sha256(self.target.model_dump_json().encode()).hexdigest()


class Plugins:
    """The installed plugins. One that is broken is set aside, and the others go on."""

    def __init__(self) -> None:
        self.manager = _manager(PluginHooks)
        self.hooks = self.manager.hook
        self.broken: dict[str, str] = {}  # what went wrong, by the plugin's name
        self._backends: dict[str, Backend] = {}
        self._lock = threading.RLock()
        self.manager.register(generic, "generic")
        for entry in sorted(importlib.metadata.entry_points(group="coopmat"), key=lambda e: e.name):
            try:
                self.manager.register(entry.load(), entry.name)
                self.manager.check_pending()
            except Exception as error:
                self.broken[entry.name] = f"{type(error).__name__}: {error}"
                if self.manager.has_plugin(entry.name):
                    self.manager.unregister(name=entry.name)

    def gather(self, hook: str) -> list[str]:
        """The names that each plugin's `coopmat_targets` or `coopmat_devices` gives."""
        names: list[str] = []
        for implementation in getattr(self.hooks, hook).get_hookimpls():
            try:
                names += implementation.function() or ()
            except Exception as error:
                self.broken[implementation.plugin_name] = f"{type(error).__name__}: {error}"
        return names

    def backend(self, name: str) -> Backend:
        with self._lock:
            if name not in self._backends:
                self._backends[name] = self._new_backend(name)
            return self._backends[name]

    def _new_backend(self, name: str) -> Backend:
        implementation = self.hooks.coopmat_backend(name=name)
        if implementation is None:
            hint = self.advice(name, self.gather("coopmat_targets"))
            raise UnsupportedError(f"no installed plugin has the target {name!r}", hint=hint)
        try:
            return Backend(implementation)
        except (pluggy.PluginValidationError, ValueError) as error:
            plugin = type(implementation).__module__
            raise UnsupportedError(
                f"the back end for {name} in {plugin} is broken: {error}"
            ) from error

    def advice(self, name: str, known: Sequence[str]) -> str:
        """What to say after a name that nothing answers to."""
        lines = [f"Did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1)]
        lines.append(f"Available: {', '.join(known)}. Others come with their plugins.")
        lines += [f"The plugin {plugin} is broken: {why}" for plugin, why in self.broken.items()]
        return "\n".join(lines)


def _manager(specs: type) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("coopmat")
    manager.add_hookspecs(specs)
    return manager


@functools.cache
def plugins() -> Plugins:
    return Plugins()


def backend(target: str | Target) -> Backend:
    if not isinstance(target, str | Target):
        raise ArgumentError(f"a target is a name or a cm.Target, not {target!r}")
    return plugins().backend(str(target))


def target(name: str | Target) -> Target:
    """The target of that name, such as "sm_80"."""
    return backend(name).target


def targets() -> list[Target]:
    """The targets of all installed plugins."""
    return [target(name) for name in plugins().gather("coopmat_targets")]
