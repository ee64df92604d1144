"""How `print` and `assert` reach the host from a device that has neither: as words in a buffer.

Word `FAILED` is the number of a failed assertion's message, and word `USED` counts the words that
prints have asked for. Records follow: a message's number, from 1, and then each of its values in
whole words. A record that does not fit is not written. All words are zero at first.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from coopmat import ir
from coopmat.dtypes import DType
from coopmat.errors import DeviceError
from coopmat.layout import cdiv
from coopmat.sim.probes import text_of

FAILED, USED, RECORDS = 0, 1, 2
BYTES = 1 << 20


@dataclass(frozen=True)
class Message:
    """What a print or an assert says: text, and the types of the numbers between."""

    texts: list[str]
    dtypes: list[DType]

    @staticmethod
    def of(parts: Sequence[str | ir.Operand]) -> Message:
        texts, dtypes = [""], []
        for part in parts:
            if isinstance(part, str):
                texts[-1] += part
            else:
                dtypes.append(part.dtype)
                texts.append("")
        return Message(texts, dtypes)


def replay(messages: Sequence[Message], words: NDArray[Any]) -> None:
    """Prints what was printed, then raises if an assertion has failed."""
    at = RECORDS
    while at < len(words) and words[at]:
        message, at = messages[int(words[at]) - 1], at + 1
        line = message.texts[0]
        for dtype, text in zip(message.dtypes, message.texts[1:]):
            first, at = at, at + cdiv(dtype.itemsize, words.itemsize)
            line += text_of(words[first:at].view(dtype.numpy)[0].item()) + text
        print(line)
    if words[USED] > at - RECORDS:
        warnings.warn(f"a kernel printed over {BYTES:,} bytes; the rest is lost", stacklevel=2)
    if words[FAILED]:
        raise DeviceError(messages[int(words[FAILED]) - 1].texts[0])
