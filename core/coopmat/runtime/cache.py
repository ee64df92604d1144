"""The disk cache. An entry is a checksum, a line of JSON and some bytes; none holds a pickle."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from coopmat.errors import ArgumentError

Entry = tuple[Any, bytes]

DEFAULT_MEGABYTES = 1000

_CHECKSUM_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}\.coopmat(?P<unfinished>\.[0-9a-f]{16}\.part)?")
_ABANDONED_SECONDS = 3600  # no write takes that long, so its process was killed


def folder() -> Path:
    return Path(os.environ.get("COOPMAT_CACHE_DIR") or platformdirs.user_cache_dir("coopmat"))


def cached(key: Sequence[str], build: Callable[[], Entry]) -> Entry:
    """The entry for `key`. One that is missing or damaged is built, and stored if it can be."""
    path = folder() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.coopmat"
    if (body := _read(path)) is not None:
        with contextlib.suppress(OSError):
            os.utime(path)  # pruning spares what was used last
        header, _, payload = body.partition(b"\n")
        return json.loads(header), payload
    limit = _limit()
    facts, payload = build()
    with contextlib.suppress(OSError):  # a read-only or full folder only costs time
        _store(path, json.dumps(facts).encode() + b"\n" + payload, limit)
    return facts, payload


def _limit() -> int:
    given = os.environ.get("COOPMAT_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not given.isdecimal():
        raise ArgumentError(f"COOPMAT_CACHE_MB is a whole number of megabytes, not {given!r}")
    return int(given) * 10**6


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path) -> bytes | None:
    """The body of a whole entry. None for anything else."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    body = stored[_CHECKSUM_BYTES:]
    return body if stored[:_CHECKSUM_BYTES] == _checksum(path, body) else None


def _store(path: Path, body: bytes, limit: int) -> None:
    content = _checksum(path, body) + body
    if len(content) > limit // 4:
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Listing a large folder takes longer than compiling, and processes share no count. So the
    # checksum is a die, which picks one byte in each hundredth of the limit, on average. That a
    # quarter of the limit is written without one has a chance of e**-25.
    if int.from_bytes(content[:8]) % (limit // 100) < len(content):
        _prune(path.parent, limit * 3 // 4 - len(content))
    unfinished = path.with_name(f"{path.name}.{os.urandom(8).hex()}.part")
    try:
        unfinished.touch(mode=0o600, exist_ok=False)
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _prune(place: Path, room: int) -> None:
    """Removes the entries that were used longest ago. The folder may hold a user's files too."""
    entries = []
    for path in place.iterdir():
        with contextlib.suppress(OSError):  # another process is pruning as well
            if match := _OURS.fullmatch(path.name):
                status = path.lstat()
                if not match["unfinished"]:
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0 and _read(path) is not None:
            path.unlink(missing_ok=True)


@functools.cache
def code_digest(package: str) -> str:
    """A hash of a package's source, so that an edit or an upgrade gets fresh entries."""
    module = sys.modules[package]
    # Every process does this before its first hit, and pathlib would take three times as long.
    files = sorted(
        f"{place}/{name}"
        for root in getattr(module, "__path__", ())
        for place, _, names in os.walk(root)
        for name in names
        if name.endswith(".py")
    )
    if not files and not getattr(module, "__file__", None):
        return os.urandom(16).hex()  # defined at a prompt, so nothing says that it is the same
    digest = hashlib.sha256()
    for name in files or [str(module.__file__)]:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123
            digest.update(file.read())
    return digest.hexdigest()
