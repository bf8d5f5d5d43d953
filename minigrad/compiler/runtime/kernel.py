"""A program as something to call: arrays in, fresh arrays out, and one native call between."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.compiler.llvm import target, thread_pool
from minigrad.compiler.llvm.driver import ON_THE_STACK, SLACK, driver
from minigrad.compiler.llvm.jobs import Entry, Jobs
from minigrad.compiler.llvm.row_loop import BETWEEN_POLLS, Sizes
from minigrad.compiler.llvm.step import StepCode
from minigrad.compiler.passes.lower import Machine
from minigrad.compiler.passes.lower_kernel import lower_kernel
from minigrad.compiler.passes.lower_step import lower_step
from minigrad.compiler.passes.pipeline import finish
from minigrad.compiler.runtime import memory, threads
from minigrad.compiler.statements import Place, View
from minigrad.tensors import Array, Value
from minigrad.tracing.program import Instruction, Program, ScanSpec

WORTH_RELEASING = 1 << 20  # multiply-adds; for fewer, a call keeps the GIL

_as_array: Any = np.asarray
_shape = operator.attrgetter("shape")


class Fault(Exception):
    """A check in compiled code failed, such as that of an index. Running the ops says which."""


class Kernel:
    """The inputs from `stable` on are arrays that never change, and that calls tend to share."""

    def __init__(self, program: Program, stable: int, precision: str | None = None) -> None:
        self.program, self.stable = finish(program), stable
        self.input_shapes = [program.specs[slot].shape for slot in program.inputs]
        self.input_dtypes = [np.dtype(program.specs[slot].dtype) for slot in program.inputs]
        self._for_threads = functools.lru_cache(maxsize=2)(
            functools.partial(Call, self.program, stable, precision)
        )
        self._serial: Call | None = None  # if no number of threads would be any use

    def current(self) -> Call:
        """The form for as many threads as there may be now."""
        call = self._serial or self._for_threads(threads.get_num_threads())
        self._serial = None if call.wants_threads else call
        return call

    def arrays_of(self, values: Sequence[Value], first: int = 0) -> list[Array]:
        """The inputs from `first` on, as native code needs them."""
        try:
            arrays = [*map(_as_array, values, self.input_dtypes[first:], itertools.repeat("C"))]
        except OverflowError as error:  # a Python number
            raise Fault from error
        if [*map(_shape, arrays)] != self.input_shapes[first:]:
            raise RuntimeError(f"code for {self.input_shapes} was given {[*map(_shape, arrays)]}")
        return arrays

    def __call__(self, values: Sequence[Value]) -> tuple[Array, ...]:
        arrays = self.arrays_of(values)
        call = self._serial or self.current()
        return call.run(arrays, call.set_up(arrays, values))


@functools.lru_cache(maxsize=256)
def _step_code(scan: ScanSpec, machine: Machine, host: target.Target) -> StepCode:
    return StepCode(lower_step(scan, machine), host)


def step_code(scan: ScanSpec, machine: Machine) -> StepCode:
    """The same for any sizes, and for either direction."""
    plain = scan._replace(reverse=False, ragged=False, checkpoint=False, derivative=False)
    return _step_code(plain, machine, target.host())


class Call:
    """A kernel's tables, for one number of threads. The setup's is run when the weights change."""

    def __init__(
        self, program: Program, stable: int, precision: str | None, most_threads: int
    ) -> None:
        self.stable, self.target, self.wants_threads = stable, target.host(), False
        self.output_shapes = [program.specs[slot].shape for slot in program.outputs]
        self.output_dtypes = [np.dtype(program.specs[slot].dtype) for slot in program.outputs]
        self.code: list[object] = []  # kept, so that it is not freed
        bfloat16 = precision == "bfloat16" and self.target.has_bfloat16
        machine = Machine(self.target.vector_bytes, bfloat16)

        def threads_for(work: int) -> int:
            self.wants_threads |= work >= 2 * threads.WORTH_THREADS
            return max(1, min(most_threads, work // threads.WORTH_THREADS))

        def plan(instruction: Instruction) -> tuple[StepCode, Sizes]:
            sizes = dict(instruction.settings)
            self.code.append(code := step_code(sizes["scan"], machine))
            return code, threads.share_out(code, **sizes, threads_for=threads_for)

        def locate(view: View) -> tuple[int, int]:
            buffer, offset, _, _ = view.settled()
            offset *= buffer.dtype.itemsize
            if buffer.place is Place.ARGUMENT:
                return buffer.at, offset
            return count + (buffer.place is Place.WORKSPACE), buffer.at + offset

        with target.lock:
            setup, rest, self.tables = lower_kernel(program, stable, machine, plan)
            count = len(program.inputs + program.outputs) + len(self.tables)
            self.setup_bytes, self.workspace_bytes = memory.lay_out(setup + rest)
            jobs = Jobs(setup + rest, self.target, locate, threads_for)
            self.code += [loaded for loaded, _ in jobs.code.values()]
            entries = [[e for each in part for e in jobs.entries(each)] for part in (setup, rest)]
            self.driver = driver(self.target)
        self.threads = max((entry.threads for entry in itertools.chain(*entries)), default=1)
        on_stack = self.workspace_bytes <= ON_THE_STACK
        self.setup, self.table = (_table(part, count + 2, on_stack) for part in entries)
        _keep_freed_memory()

    def set_up(self, arrays: list[Array], originals: Sequence[Value]) -> Array:
        """What depends on the weights alone."""
        if not self.setup_bytes:
            return _NOTHING
        weights = [x for x in originals[self.stable :] if type(x) is np.ndarray and x.ndim]
        key = (id(self), *map(id, weights))
        if (setup := memory.setup_for(key)) is None:
            setup = np.empty(self.setup_bytes + SLACK, np.uint8)
            unused = [_NOTHING] * (len(self.output_shapes) + len(self.tables))
            self._run(self.setup, (*arrays, *unused, setup, _NOTHING))
            memory.keep_setup(key, setup, [*weights, self])
        return setup

    def run(self, arrays: Sequence[Array], setup: Array) -> tuple[Array, ...]:
        """The caller has seen to each array's shape, dtype and strides."""
        outputs = tuple(map(np.empty, self.output_shapes, self.output_dtypes))
        if self.workspace_bytes <= ON_THE_STACK:
            self._run(self.table, (*arrays, *outputs, *self.tables, setup, _NOTHING))
            return outputs
        workspace = memory.take(self.workspace_bytes)
        self._run(self.table, (*arrays, *outputs, *self.tables, setup, workspace))
        memory.give_back(workspace)
        return outputs

    def _run(self, table: ctypes.Array[ctypes.c_int64], arrays: tuple[Array, ...]) -> None:
        if self.threads > 1:
            thread_pool.wake(self.target, self.threads)
        if self.driver(arrays, table):
            raise Fault


_NOTHING = np.empty(0)


def _table(entries: list[Entry], arrays: int, on_stack: bool) -> ctypes.Array[ctypes.c_int64]:
    is_long = sum(entry.work for entry in entries) > WORTH_RELEASING
    numbers, effort = [arrays, is_long, on_stack], 0
    for address, parts, records, work, _ in entries:
        effort += work
        length = len(records[0])
        numbers += [
            address,
            parts,
            length * (len(records) > 1),
            length * len(records),
            effort > BETWEEN_POLLS,
        ]
        numbers += itertools.chain(*records)
        effort *= effort <= BETWEEN_POLLS
    return (ctypes.c_int64 * (len(numbers) + 1))(*numbers, 0)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands freed memory back to the system at once, and each training step then faults it
    all in again, until it has seen a large block freed. From then on it keeps twice that size."""
    np.empty(31 << 20, np.uint8)
