"""Write the larger ops in smaller ones. Their rules have been applied by now.

y = softmax(x)      →       e = exp(x - max(x));  y = e / sum(e)
"""

from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import rewrite
from minigrad.tracing.tracer import watch_op


def expand(program: Program) -> Program:
    while any(each.op.in_ops or each.op is watch_op for each in program.instructions):
        program = rewrite(program, opened)
    return program


def opened(instruction: Instruction, operands: list[Value]) -> Value:
    op = instruction.op
    if op is watch_op:
        return operands[0]
    return op.in_ops(*operands, **dict(instruction.settings)) if op.in_ops else None
