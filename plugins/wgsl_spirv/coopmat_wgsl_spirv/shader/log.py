"""`print` and `assert`, which neither language has: a shader writes words that the host reads.

Word 0 is the number of a message whose assert failed, and word 1 counts the words that prints have
asked for. Each print then has its message's number and its values. Messages count from 1.
"""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import NDArray

import coopmat as cm
from coopmat_wgsl_spirv.shader.interface import Log

FAILED, USED, RECORDS = 0, 1, 2
ASSERT_BYTES = 16
PRINT_BYTES = 1 << 20


def report(log: Log, words: NDArray[np.uint32]) -> None:
    """Prints what the shader printed, and raises if an assert failed."""
    at = RECORDS
    while at < len(words) and words[at]:
        message, at = log.messages[words[at] - 1], at + 1
        line = message.texts[0]
        for dtype, text in zip(message.dtypes, message.texts[1:]):
            end = at + dtype.itemsize // 4
            number, at = words[at:end].view(dtype.numpy).item(), end
            line += (f"{number:.9g}" if dtype.is_float else str(number)) + text
        print(line)
    if words[USED] > at - RECORDS:
        warnings.warn(f"a kernel printed over {log.bytes:,} bytes; the rest is lost", stacklevel=2)
    if words[FAILED]:
        raise cm.DeviceError(log.messages[words[FAILED] - 1].texts[0])
