"""The disk cache. An entry is a checksum, a line of JSON and some bytes; none holds a pickle."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import platformdirs

Entry = tuple[Any, bytes]

_CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("COOPMAT_CACHE_DIR") or platformdirs.user_cache_dir("coopmat"))


def cached(key: Sequence[str], build: Callable[[], Entry]) -> Entry:
    """The entry for `key`. One that is missing or damaged is built, and stored if it can be."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    path = folder() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        body = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(name, body):
            header, _, payload = body.partition(b"\n")
            return json.loads(header), payload
    facts, payload = build()
    body = json.dumps(facts).encode() + b"\n" + payload
    with contextlib.suppress(OSError):  # a read-only or full folder only costs time
        _write_atomically(path, _checksum(name, body) + body)
    return facts, payload


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@functools.cache
def code_digest(package: str) -> str:
    """A hash of a package's source, so that an edit or an upgrade gets fresh entries."""
    module = sys.modules[package]
    files = [
        file
        for root in getattr(module, "__path__", ())
        for file in sorted(Path(root).rglob("*.py"))
    ]
    if not files and not getattr(module, "__file__", None):
        return os.urandom(16).hex()  # defined at a prompt, so nothing says that it is the same
    digest = hashlib.sha256()
    for file in files or [Path(str(module.__file__))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()
