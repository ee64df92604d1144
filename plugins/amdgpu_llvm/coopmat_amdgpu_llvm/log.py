"""How a kernel's `print` and `assert` reach the host.

Such a kernel takes one more argument: a buffer of 64-bit words. Word 0 is the number of a failed
assertion, word 1 counts the words that were printed, and records follow: a message's number, then
its values. Messages count from 1, and stay on the host, in a comment of the kernel's source.
"""

from __future__ import annotations

import json
from typing import Any

from numpy.typing import NDArray

import coopmat as cm

HEADER_WORDS = 2
WORDS = 1 << 17

# Text stands for itself, and a list that holds a type's name for a value of that type.
Message = list[str | list[str]]

_MARK = "; messages: "


def comment(messages: list[Message]) -> str:
    return _MARK + json.dumps(messages)


def messages_of(source: str) -> list[Message]:
    found: list[Message] = json.loads(source.partition("\n")[0].removeprefix(_MARK))
    return found


def replay(messages: list[Message], words: NDArray[Any]) -> None:
    """Prints what a launch printed, then raises if one of its assertions failed."""
    failed, count = map(int, words[:HEADER_WORDS])
    at = HEADER_WORDS
    # A record that did not fit was not written, so its number reads as 0.
    while at < min(HEADER_WORDS + count, WORDS) and words[at]:
        parts, at = [], at + 1
        for part in messages[int(words[at - 1]) - 1]:
            if isinstance(part, list):
                number = words[at : at + 1].view(getattr(cm, part[0]).numpy)[0].item()
                part, at = f"{number:.9g}" if isinstance(number, float) else str(number), at + 1
            parts.append(part)
        print("".join(parts))
    if at < HEADER_WORDS + count:
        print(f"(the rest is lost: one launch prints at most {WORDS - HEADER_WORDS:,} items)")
    if failed:
        raise cm.DeviceError(str(messages[failed - 1][0]))
