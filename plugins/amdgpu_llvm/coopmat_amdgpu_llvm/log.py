"""A kernel that prints or asserts takes one more argument: core's `kernel_log`, of 64-bit words.

Its messages stay on the host, in a comment that is the first line of the kernel's source.
"""

from __future__ import annotations

import json

import coopmat as cm
from coopmat.sdk import kernel_log

WORDS = kernel_log.BYTES // 8

_MARK = "; messages: "


def comment(messages: list[kernel_log.Message]) -> str:
    return _MARK + json.dumps([(x.texts, [dtype.name for dtype in x.dtypes]) for x in messages])


def messages_of(source: str) -> list[kernel_log.Message]:
    found = json.loads(source.partition("\n")[0].removeprefix(_MARK))
    return [kernel_log.Message(texts, [getattr(cm, x) for x in names]) for texts, names in found]
