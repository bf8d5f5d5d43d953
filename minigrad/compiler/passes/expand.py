"""Write the larger ops in smaller ones. Their rules have been applied by now.

    y = softmax(x)      →       e = exp(x - max(x));  y = e / sum(e)

An op whose forward is itself written in ops is expanded by calling that forward.
"""

from minigrad import losses, ops
from minigrad.compiler.passes.rewriting import rewrite
from minigrad.loops.program import Instruction, Program
from minigrad.tensors import Value

WRITTEN_IN_OPS = {
    *(ops.softplus, ops.softmaxing, ops.log_softmaxing, ops.logsumexping, ops.averaging),
    *(ops.identity, ops.detach, losses.surprise),
}


def expand(program: Program) -> Program:
    while any(each.op in WRITTEN_IN_OPS for each in program.instructions):
        program = rewrite(program, _opened)
    return program


def _opened(instruction: Instruction, operands: list[Value]) -> Value:
    op, settings = instruction.op, dict(instruction.settings)
    if op is ops.averaging:
        total = ops.summing(*operands, **settings)
        return total / (operands[0].size // total.size)
    return op.forward(*operands, **settings) if op in WRITTEN_IN_OPS else None
