"""Leaving this path after a kernel has been compiled for it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import coopmat as cm
from coopmat.sdk import Program, exclusive

TARGET = "sm_90"  # the same chip and table, but for wgmma


def plain_program(device: cm.Device, compiled: cm.Compiled) -> Callable[[], Program]:
    """What loads the same kernel on `mma.sync`, once, if it is ever needed."""
    return functools.cache(exclusive(lambda: device.load(compiled.for_target(TARGET))))
