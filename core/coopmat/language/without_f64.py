"""The steps of `pow`, `sin` and `cos` that need more digits than f32 has, for targets without f64.

Numbers are cut into parts of 12 bits, whose products are exact with or without a fused `fma`.
"""

import math

from coopmat.dtypes import f32, i32, u32
from coopmat.ir import Expr

# ln 2 in parts. The leading one is short, so that its multiples are exact.
LN2_HEAD = 0.693145751953125
LN2_TAIL = 1.4286068203094172e-06
_TWO_OVER_PI = (0xA2F, 0x983, 0x6E4, 0xE44, 0x152, 0x9FC, 0x275, 0x7D1, 0xF53)  # 12 bits each


def _head(x: Expr) -> Expr:
    return (x.bitcast(u32) & 0xFFFF_F000).bitcast(f32)


def logarithm_times(n: Expr, m: Expr, y: Expr) -> tuple[Expr, Expr]:
    """`y * ln(m * 2 ** n)` as a sum of two, for `m` between the roots of 1/2 and 2."""
    s = (m - 1) / (m + 1)
    s_head, divisor = _head(s), _head(m + 1)
    s_tail = ((m - 1 - s_head * divisor) - s_head * (m - (divisor - 1))) / (m + 1)
    square = s_head * s_head + s_tail * (s + s_head)
    series = 2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9 + square * (2 / 11))))
    small = (n * LN2_TAIL + 2 * s_tail) + series * (square * s_head + square * s_tail)
    head = _head(n * LN2_HEAD + 2 * s_head + small)
    tail = ((n * LN2_HEAD - head) + 2 * s_head) + small
    return _head(y) * head, (y - _head(y)) * head + y * tail


def quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """What is left of `x` after the nearest whole number of quarter turns, and that number mod 4.

    The quarter turns are summed in fixed point, where whole turns wrap around and drop out.
    """
    b = x.builder
    high = low = b.expr(0, i32)  # in units of 2**-29 and 2**-56
    for place, digits in enumerate(_TWO_OVER_PI, 1):
        for part in (_head(x), x - _head(x)):
            turns = part * (digits * 2.0 ** (-12 * place - 2))
            scaled = (turns - b.apply("rint", turns)) * 2.0**31
            whole = b.apply("rint", scaled)
            high, low = (
                high + whole.to(i32),
                low + b.apply("rint", (scaled - whole) * 2.0**27).to(i32),
            )
    carry = low + (1 << 26) >> 27
    high, low = high + carry, low - (carry << 27)
    count = high + (1 << 28) >> 29
    rest = ((high - (count << 29)).to(f32) + low.to(f32) * 2.0**-27) * (math.pi * 2.0**-30)
    return b.select(abs(x) < math.pi / 4, x, rest), b.select(abs(x) < math.pi / 4, 0, count)
