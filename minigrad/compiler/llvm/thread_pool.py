"""The threads that share native work.

A job is a native `job(record, part, parts)`. `share` posts a part in each helper's mailbox, does
part 0, and then takes back any part that its helper has not started. So the work gets done, with
the same bits, even if the helpers are asleep, busy with another caller, or lost in a fork.

Waking a thread takes longer than a small job, so a helper watches its mailbox for a millisecond or
so before it goes back to sleep.
"""

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from minigrad.compiler.llvm.ir import Function, Module, Operand, Pointer, Val, Variable
from minigrad.compiler.llvm.target import Target, load_for_good

MOST_THREADS = 64
PATIENCE = 40_000  # looks at an empty mailbox

# Mailbox 0 holds the lock. Each is two cache lines, and the first line is all that is passed.
_MAILBOX = 16
_STATE, _JOB, _RECORD, _PARTS, _FLOAT_MODE = range(5)
_AWAKE = 8
_IDLE, _POSTED, _TAKEN = range(3)
_FLUSH_TO_ZERO = 0x8000


def share(code: Function, job: Pointer, record: Pointer, parts: Operand) -> None:
    """Write a call that runs all the parts of a job."""
    code.call(code.library(_module(code.module.target)), job, record, parts)


def wake(target: Target, threads: int) -> None:
    """Have helpers ready for a job of that many parts."""
    awake = _mailboxes(target)
    for helper in range(1, threads):
        if not awake[helper * _MAILBOX + _AWAKE]:
            awake[helper * _MAILBOX + _AWAKE] = 1
            _alarm(target, helper).put(None)


@functools.cache
def _alarm(target: Target, helper: int) -> queue.SimpleQueue[None]:
    alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
    watch = ctypes.CFUNCTYPE(None, ctypes.c_int64)(load_for_good(_module(target))["watch"])

    def serve() -> None:
        while True:
            alarm.get()
            watch(helper)

    threading.Thread(target=serve, name=f"minigrad-{helper}", daemon=True).start()
    return alarm


@functools.cache
def _mailboxes(target: Target) -> ctypes.Array[ctypes.c_int64]:
    address = ctypes.c_int64()
    locate = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load_for_good(_module(target))["locate"])
    locate(ctypes.byref(address))
    mailboxes = (ctypes.c_int64 * (MOST_THREADS * _MAILBOX)).from_address(address.value)

    def start_afresh() -> None:
        ctypes.memset(mailboxes, 0, ctypes.sizeof(mailboxes))
        _alarm.cache_clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start_afresh)
    return mailboxes


@functools.cache
def _module(target: Target) -> Module:
    module = target.module("share")
    size = MOST_THREADS * _MAILBOX
    module.declarations.add(f"@mail = private global [{size} x i64] zeroinitializer, align 128")
    _emit_share(module.function(module.name, "job", "record", "parts"))
    _emit_watch(module.function("watch", "helper"))
    code = module.function("locate", "answer")
    code["answer"].pointer("i64")[0] = code.symbol("mail")
    return module


def _emit_share(code: Function) -> None:
    job, record, parts = code["job"].pointer("i64"), code["record"], code["parts"]
    lock = code.symbol("mail")
    helped = Variable(code.constant(0))
    with code.when(parts > 1):
        helped.set(_swap(lock, _IDLE, _TAKEN).choose(parts, 0))
    with code.loop(1, helped.get()) as part:
        mailbox = lock + part * _MAILBOX
        mailbox[_JOB], mailbox[_RECORD], mailbox[_PARTS] = job, record, parts
        mailbox[_FLOAT_MODE] = _float_mode(code)
        _publish(mailbox, _POSTED)

    with code.loop(0, parts) as part:
        mine = Variable(code.constant(1))
        with code.when((part > 0) & (part < helped.get())):
            mine.set(_swap(lock + part * _MAILBOX, _POSTED, _IDLE).choose(1, 0))
        with code.when(mine.get() > 0):
            code.call(job, record, part, parts)

    with code.loop(1, helped.get()) as part:
        looks = Variable(code.constant(0))
        with code.repeat(lambda: _peek(lock + part * _MAILBOX).differs(_IDLE)):
            _pause(code, looks)
    with code.when(helped.get() > 0):
        _publish(lock, _IDLE)


def _emit_watch(code: Function) -> None:
    lock = code.symbol("mail")
    mailbox = lock + code["helper"] * _MAILBOX
    looks = Variable(code.constant(0))
    with code.repeat(lambda: looks.get() < PATIENCE):
        _pause(code, looks)
        with code.when(_peek(mailbox).equals(_POSTED)), code.when(_swap(mailbox, _POSTED, _TAKEN)):
            with float_mode(code, mailbox[_FLOAT_MODE]):
                job = mailbox[_JOB].pointer("i64")
                code.call(job, mailbox[_RECORD], code["helper"], mailbox[_PARTS])
            _publish(mailbox, _IDLE)
            looks.set(0)
    _publish(mailbox + _AWAKE, 0)


def _pause(code: Function, looks: Variable) -> None:
    """Wait a moment, and now and then offer the core to whoever else needs it."""
    looks.set(looks.get() + 1)
    if code.module.target.is_x86:
        code.external("llvm.x86.sse2.pause", "void", 1)
    else:
        code.external("llvm.aarch64.isb", "void", 1, code.constant(15, "i32"))
    with code.when((looks.get() & 127).equals(0)):
        code.external("minigrad_yield", "i32", 1)


def _peek(place: Pointer) -> Val:
    return place.code.emit("i64", 1, f"load atomic i64, {place.value} acquire, align 8")


def _publish(place: Pointer, state: int) -> None:
    place.code.emit("void", 1, f"store atomic i64 {state}, {place.value} release, align 8")


def _swap(place: Pointer, old: int, new: int) -> Val:
    """Replace `old` by `new` in one indivisible step, and say whether `old` was there."""
    exchange = f"cmpxchg {place.value}, i64 {old}, i64 {new} acq_rel acquire"
    pair = place.code.emit("pair", 1, exchange)
    return place.code.emit("i1", 1, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _float_mode(code: Function) -> Val:
    if not code.module.target.is_x86:
        return code.constant(0)
    register = code.allocate("i32")
    code.external("llvm.x86.sse.stmxcsr", "void", 1, register.value)
    return register.load().convert("zext", "i64")


@contextmanager
def float_mode(code: Function, mode: Val | None = None, flush: Val | None = None) -> Iterator[None]:
    """Compute in the given x86 mode, or else in one that rounds subnormal results to 0 if `flush`.

    Vanishing gradients get that small, and many x86 processors are then a hundred times slower.
    """

    def switch(mode: Val) -> None:
        if code.module.target.is_x86:
            register = code.allocate("i32")
            register.store(mode.convert("trunc", "i32"))
            code.external("llvm.x86.sse.ldmxcsr", "void", 1, register.value)

    before = _float_mode(code)
    switch(flush.choose(before | _FLUSH_TO_ZERO, before) if flush else mode or before)
    yield
    switch(before)
