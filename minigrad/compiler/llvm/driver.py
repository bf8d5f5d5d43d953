"""The one native call: it goes down a table, and has the threads do each job in it.

The table starts with how many arrays the call has, whether it is long enough to release the GIL,
and whether its workspace fits on the stack. Then, for each job: its address, its parts, the length
of a part's record or 0 if they share one, how many numbers follow, whether to look for Ctrl-C
afterwards, and the records. A 0 ends it.

Asking Python for an array's address costs a microsecond, and a call has dozens of arrays. So the
call passes the tuple itself, and the addresses are read from the objects, as C extensions do it: a
tuple's items follow its header, and an array's first field is the address of its data.
"""

import ctypes
import functools
from typing import Any

from minigrad.compiler.llvm import thread_pool
from minigrad.compiler.llvm.ir import Function, Module, Pointer, Val, Variable
from minigrad.compiler.llvm.maps import INTERRUPTED
from minigrad.compiler.llvm.target import Target, load_for_good

SLACK = 192  # spare bytes in a workspace: for aligning it, and for reading a last vector
ON_THE_STACK = 1 << 15  # bytes; a workspace up to this size needs no memory from Python


class Job:
    """The function `job(frame, part, parts)`, and a reader of its record."""

    def __init__(self, module: Module, name: str) -> None:
        self.code = code = module.function(name, "frame", "part", "parts")
        frame, self.part, self.parts = code["frame"].pointer("i64"), code["part"], code["parts"]
        self.addresses, self.status = frame[0].pointer("i64"), frame[1].pointer("i64")
        self.rest = frame[2].pointer("i64") + self.part * frame[3]

    def number(self) -> Val:
        number, self.rest = self.rest.load(), self.rest + 1
        return number

    def fields(self, kind: Any) -> Any:
        return kind(*(self.number() for _ in kind._fields))

    def address(self) -> Val:
        """A record holds one as an array's number, and an offset in bytes."""
        return self.addresses[self.number()] + self.number()


def poll(code: Function, status: Pointer) -> None:
    """Let Python handle any signal. If that raises, as Ctrl-C does, the call ends."""
    state = code.external("PyGILState_Ensure", "i32", 1)
    raised = code.external("PyErr_CheckSignals", "i32", 1)
    code.external("PyGILState_Release", "void", 1, state)
    with code.when(raised.differs(0)):
        status[0] = INTERRUPTED


@functools.cache
def driver(target: Target) -> Any:
    """run(arrays, table), which returns its status. The last two arrays are working memory."""
    module = target.module("driver")
    code = module.function(module.name, "arrays", "table")
    table = code["table"].pointer("i64")
    count, is_long = table[0], table[1].differs(0)
    items = (code["arrays"] + tuple.__basicsize__).pointer("i64")
    addresses = code.allocate_now(count)
    with code.loop(0, count) as i:
        address = (items[i] + object.__basicsize__).pointer("i64")[0]
        addresses[i] = (i < count - 2).choose(address, (address + 63) & -64)
    with code.when(table[2].differs(0)):
        addresses[count - 1] = (code.allocate("u8", 1, ON_THE_STACK + SLACK).address() + 63) & -64

    status, thread, at = code.record([0]), Variable(code.constant(0)), Variable(code.constant(3))
    with code.when(is_long):
        thread.set(code.external("PyEval_SaveThread", "i64", 1))
    with code.repeat(lambda: table[at.get()].differs(0) & status[0].equals(0)):
        entry = table + at.get()
        frame = code.record([addresses, status, entry + 5, entry[2]])
        thread_pool.share(code, entry[0].pointer("i64"), frame, entry[1])
        with code.when(entry[4].differs(0) & status[0].equals(0)):
            poll(code, status)
        at.set(at.get() + entry[3] + 5)
    with code.when(is_long):
        code.external("PyEval_RestoreThread", "void", 1, thread.get())
    code.result = status[0]
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)
    return signature(load_for_good(module)[module.name])
