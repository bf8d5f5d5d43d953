"""Cut a checkpointed scan into stretches, of which only the first states are kept.

    h, ys = scan(h, xs)     →       h, a = scan(h, xs[:100]);  h, b = scan(h, xs[100:])
                                    ys = concat([a, b])

The derivative of each stretch runs it again, so what its rules read is in memory for one at a time.
"""

import math

from minigrad import ops
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction
from minigrad.tracing.scans import stretch

MOST_STRETCHES = 48


def in_stretches(instruction: Instruction, operands: list[Value]) -> Value:
    sizes = dict(instruction.settings)
    scan = sizes.pop("scan", None)
    if not (scan and scan.checkpoint):
        return None
    steps, order = sizes["steps"], -1 if scan.reverse else 1
    size = -(-steps // min(math.isqrt(steps), MOST_STRETCHES))
    states, parts = operands[: scan.states], []
    for start in range(0, steps, size)[::order]:
        inputs = states + operands[scan.states :]
        states, ys, _ = scan.made(stretch(scan, inputs, start, min(start + size, steps), **sizes))
        parts.append(ys)
    return [*states, *map(ops.concat, zip(*parts[::order]))]
