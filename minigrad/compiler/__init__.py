"""Turns a scan's recorded step into native code. docs/architecture.md follows a step through it.

- `passes/` rewrite the step, from ops on tensors down to loops over memory.
- `native/` writes those loops for LLVM.
- `plan`, `kernel` and `directions` put the passes in a row.
- `run` calls the result, with an `adapter`, a `schedule`, and memory from the `workspace`.
- `large` lends the same machinery to large products, losses and updates outside a loop.
"""

import functools

from minigrad.compiler import large
from minigrad.compiler.adapter import Adapted
from minigrad.compiler.passes.rewriting import NoNativeForm
from minigrad.compiler.plan import Plan
from minigrad.compiler.run import Run, start
from minigrad.compiler.schedule import get_num_threads, set_num_threads
from minigrad.loops.plain import Course
from minigrad.loops.program import Program

__all__ = ["NoNativeForm", "get_num_threads", "large", "prepare", "set_num_threads"]

plan_for = functools.lru_cache(maxsize=256)(Plan)


def prepare(step: Program, course: Course, wanted: tuple[bool, ...], checkpoint: bool) -> Run:
    """Get ready to run a step, of whose inputs those that are `wanted` need gradients."""
    plan = plan_for(step, course.states, wanted, course.lengths is not None)
    run = start(plan, course, checkpoint)
    return run if plan.direct else Adapted(run, plan, course, wanted)
