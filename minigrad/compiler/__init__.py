"""Turns a program into native code. docs/architecture.md follows one through it.

passes/       rewrite it, from ops on tensors down to `statements` on memory
llvm/         writes those for LLVM
runtime/      calls the result, with its memory and its threads
large         lends all this to the engine
"""

from minigrad.compiler import large
from minigrad.compiler.llvm.target import obstacle
from minigrad.compiler.passes.pipeline import prepare
from minigrad.compiler.runtime.kernel import Fault, Kernel
from minigrad.compiler.runtime.threads import get_num_threads, set_num_threads
from minigrad.modes import Backend

__all__ = ["Fault", "Kernel", "get_num_threads", "obstacle", "prepare", "set_num_threads"]

Backend.run = staticmethod(large.run)
