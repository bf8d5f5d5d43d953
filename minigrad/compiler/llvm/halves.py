"""float16 to float32 and back, for x86 processors that have no instruction for it.

Left to itself, LLVM would call a C compiler's support library, which the process need not have.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minigrad.compiler.llvm.ir import Val


def widened(x: Val) -> Val:
    bits = x.convert("bitcast", "u16").cast("u32")
    size = (bits & 0x7FFF) << 13
    finite = (size.convert("bitcast", "float") * 2.0**112).convert("bitcast", "u32")  # 127 − 15
    size = (size < 0x7C00 << 13).choose(finite, size | 0x7F800000)
    return (size | ((bits >> 15) << 31)).convert("bitcast", "float")


def narrowed(x: Val) -> Val:
    """Adding 2¹³ times its own power of two rounds a number to float16's last place."""
    size = x.intrinsic("fabs").at_most(2.0**16)
    exponent = size.at_least(2.0**-14).convert("bitcast", "u32") >> 23
    large = (exponent + 13) << 23
    places = (size + large.convert("bitcast", "float")).convert("bitcast", "u32") - large
    bits = x.differs(x).choose(0x7E00, ((exponent - 113) << 10) + places)
    sign = (x.convert("bitcast", "u32") >> 31) << 15
    return (bits | sign).cast("u16").convert("bitcast", "half")
