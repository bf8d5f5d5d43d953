"""Write the larger ops in smaller ones. Their rules have been applied by now.

    y = softmax(x)      →       e = exp(x - max(x));  y = e / sum(e)

An op whose forward is itself written in ops is expanded by calling that forward.
"""

from minigrad import losses, ops
from minigrad.tensors import Value
from minigrad.tracing.program import Instruction, Program
from minigrad.tracing.rewriting import rewrite

WRITTEN_IN_OPS = {
    *(ops.softplus, ops.softmax_op, ops.log_softmax_op, ops.logsumexp_op, ops.mean_op),
    *(ops.identity, ops.detach, losses.surprise),
}


def expand(program: Program) -> Program:
    while any(each.op in WRITTEN_IN_OPS for each in program.instructions):
        program = rewrite(program, _opened)
    return program


def _opened(instruction: Instruction, operands: list[Value]) -> Value:
    op, settings = instruction.op, dict(instruction.settings)
    if op is ops.mean_op:
        total = ops.sum_op(*operands, **settings)
        return total / (operands[0].size // total.size)
    return op.forward(*operands, **settings) if op in WRITTEN_IN_OPS else None
