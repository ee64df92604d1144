"""Finds plugins by entry point, on first need, and gives each target a manager of its own."""

from __future__ import annotations

import difflib
import functools
import hashlib
import importlib.metadata
import warnings
from collections.abc import Iterator, Sequence

import pluggy
import pydantic

from coopmat import dtypes
from coopmat.capability import Target
from coopmat.errors import ArgumentError, CoopmatError, UnsupportedError
from coopmat.layout import Role
from coopmat.lock import exclusive
from coopmat.plugin import generic
from coopmat.plugin.hookspecs import API_VERSION, BackendHooks, PluginHooks
from coopmat.plugin.missing import what_to_install


class _Broken(Exception):
    """A plugin breaks a rule of the API. The text says which."""


class Backend:
    """One target's table and hooks."""

    def __init__(self, implementation: object) -> None:
        self.implementation = implementation
        self.manager = _manager(BackendHooks)
        _check_hook_names(self.manager, implementation, BackendHooks)
        self.manager.register(implementation, type(implementation).__qualname__)
        self.hooks = self.manager.hook
        self.target: Target = self.hooks.coopmat_table()
        if not isinstance(self.target, Target):
            raise _Broken(f"coopmat_table must give a cm.Target, not {self.target!r}")
        if faults := list(_table_faults(self.target)):
            raise _Broken("; ".join(faults))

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
        self.manager.register(generic, "generic")
        for entry in sorted(importlib.metadata.entry_points(group="coopmat"), key=lambda e: e.name):
            taken = self.manager.has_plugin(entry.name)
            name = f"{entry.name} ({entry.value})" if taken else entry.name
            try:
                self._register(entry.load(), name)
            except Exception as error:
                self.broken[name] = _cause(error)
                if self.manager.has_plugin(name):
                    self.manager.unregister(name=name)

    def _register(self, plugin: object, name: str) -> None:
        version = getattr(plugin, "COOPMAT_API", None)
        if version is None:
            raise _Broken(
                "it does not say which plugin API it is written for; "
                f"give its module the line `COOPMAT_API = {API_VERSION}`"
            )
        if version != API_VERSION:
            behind = "coopmat" if isinstance(version, int) and version > API_VERSION else "it"
            raise _Broken(
                f"it is written for plugin API {version!r}, and this coopmat has {API_VERSION}; "
                f"upgrade {behind}"
            )
        _check_hook_names(self.manager, plugin, PluginHooks)
        self.manager.register(plugin, name)

    @exclusive
    def gather(self, hook: str) -> list[str]:
        """The names that each plugin's `coopmat_targets` or `coopmat_devices` gives."""
        return list(dict.fromkeys(name for _, name in self._listed(hook)))

    def _listed(self, hook: str) -> Iterator[tuple[str, str]]:
        for implementation in getattr(self.hooks, hook).get_hookimpls():
            try:
                names = implementation.function() or ()
                if isinstance(names, str):
                    raise _Broken(f"{hook} must give a list of names, not {names!r}")
                yield from ((implementation.plugin_name, name) for name in names)
            except Exception as error:
                self.broken[implementation.plugin_name] = _cause(error)

    def backend(self, name: str) -> Backend:
        return self._backends.get(name) or self._open(name)

    @exclusive
    def _open(self, name: str) -> Backend:
        if name in self._backends:  # another thread was first
            return self._backends[name]
        plugin, implementation = self._claim(name)
        try:
            backend = Backend(implementation)
            if backend.target.name != name:  # kernels find their back end by the table's name
                raise _Broken(f"its table is named {backend.target.name!r}")
        except Exception as error:
            raise _blame(plugin, name, error) from error
        self._backends[name] = backend
        return backend

    def _claim(self, name: str) -> tuple[str, object]:
        """Asks every plugin, so that the order of installation never decides whose a name is."""
        claims, refusals = {}, []
        for hook in self.hooks.coopmat_backend.get_hookimpls():
            try:
                if (found := hook.function(*[name] * len(hook.argnames))) is not None:
                    claims[hook.plugin_name] = found
            except Exception as error:
                refusals.append((hook.plugin_name, error))
        if len(claims) > 1:
            raise UnsupportedError(
                f"the plugins {' and '.join(claims)} each have a target named {name!r}",
                hint="Rename one of the targets, or uninstall one of the plugins.",
            )
        if claims:
            return claims.popitem()
        for plugin, why in refusals:
            raise _blame(plugin, name, why) from why
        for plugin, listed in self._listed("coopmat_targets"):
            if listed == name:
                raise _blame(plugin, name, _Broken("it lists it, but coopmat_backend gives None"))
        hint = self.advice(name, self.gather("coopmat_targets"))
        raise UnsupportedError(f"no installed plugin has the target {name!r}", hint=hint)

    def advice(self, name: str, known: Sequence[str]) -> str:
        """What to say after a name that nothing answers to."""
        lines = [f"Did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1)]
        if install := what_to_install(name):
            lines = [install]
        lines.append(f"Available: {', '.join(known)}.")
        lines += [f"The plugin {plugin} is broken: {why}" for plugin, why in self.broken.items()]
        return "\n".join(lines)


def _check_hook_names(manager: pluggy.PluginManager, plugin: object, specs: type) -> None:
    """pluggy would pass over a hook without its marker, and core's default would run instead."""
    known = [name for name in vars(specs) if name.startswith("coopmat_")]
    for name in dir(plugin):
        options = manager.parse_hookimpl_opts(plugin, name)
        if options is None:
            if name in known:
                raise _Broken(f"its {name} lacks @hookimpl")
        elif (hook := options.get("specname") or name) not in known and not options["optionalhook"]:
            if hook in vars(PluginHooks) or hook in vars(BackendHooks):
                place = "the back end" if specs is PluginHooks else "the plugin's module"
                raise _Broken(f"{hook} is a hook of {place}")
            nearest = difflib.get_close_matches(hook, known, n=1, cutoff=0)[0]
            raise _Broken(f"there is no hook {hook}; the nearest is {nearest}")


def _table_faults(table: Target) -> Iterator[str]:
    """What the models let through, as it involves more than one of them."""
    if table.max_threads < table.lanes:
        yield f"a block of {table.max_threads} threads holds no warp of {table.lanes}"
    for spec in table.mma:
        summed = dtypes.accumulator(spec.acc)
        if not (summed.holds(spec.a) and summed.holds(spec.b)):
            yield f"{spec.instruction} sums {spec.a} and {spec.b} in {spec.acc}"
        for dtype in {spec.a, spec.b, spec.acc}.intersection(table.missing_types):
            yield f"{spec.instruction} uses {dtype}, which is among the missing types"
        if scales := spec.scales:
            wanted = {Role.A: (spec.m, scales.count), Role.B: (scales.count, spec.n)}
            given = {role: (x.shape, x.lanes) for role, x in scales.layouts.items()}
            if given != {role: (shape, table.lanes) for role, shape in wanted.items()}:
                yield f"the layouts of the scales of {spec.instruction} do not fit it"


def _cause(error: Exception) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(
            " ".join([error.title, *map(str, fault["loc"])])
            + f": {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        )
    return str(error) if isinstance(error, _Broken) else f"{type(error).__name__}: {error}"


def _blame(plugin: str, target: str, error: Exception) -> CoopmatError:
    if isinstance(error, CoopmatError):  # a refusal that the plugin means, in its own words
        return type(error)(f"the plugin {plugin}: {error.cause}", error.location, error.hint)
    return UnsupportedError(f"the plugin {plugin} is broken for {target!r}: {_cause(error)}")


def _manager(specs: type) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("coopmat")
    manager.add_hookspecs(specs)
    return manager


_find_once = exclusive(functools.cache(Plugins))


@functools.cache
def plugins() -> Plugins:
    return _find_once()


def backend(target: str | Target) -> Backend:
    if not isinstance(target, str | Target):
        raise ArgumentError(f"a target is a name or a cm.Target, not {target!r}")
    return plugins().backend(str(target))


def target(name: str | Target) -> Target:
    """The target of that name, such as "sm_80"."""
    return backend(name).target


def targets() -> list[Target]:
    """The targets of all installed plugins. One that is broken is left out, with a warning."""
    found = []
    for name in plugins().gather("coopmat_targets"):
        try:
            found.append(target(name))
        except CoopmatError as error:
            warnings.warn(str(error), stacklevel=2)
    for plugin, why in plugins().broken.items():
        warnings.warn(f"the plugin {plugin} is broken: {why}", stacklevel=2)
    return found
