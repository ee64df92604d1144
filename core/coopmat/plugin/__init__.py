"""The hook specifications, and the managers that call plugins through them."""

from coopmat.plugin.hookspecs import hookimpl
from coopmat.plugin.manager import Backend, backend, plugins, target, targets

__all__ = ["Backend", "backend", "hookimpl", "plugins", "target", "targets"]
