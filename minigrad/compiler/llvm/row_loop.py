"""The loop over a scan's steps. It is compiled once, and calls any step's stages.

    each thread, on its own rows:
        start;  enter
        for each chunk of steps:
            before
            for each step in the chunk: step
            after;  flush
        leave

Rows are sorted by length, so those that have ended drop off the end, and padding costs nothing.
With lengths [3, 1, 2] and one thread, the positions of a chunk are

    row          0  2  1      0  2      0
    time         0  0  0      1  1      2
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.compiler.llvm import thread_pool
from minigrad.compiler.llvm.driver import Job, poll
from minigrad.compiler.llvm.ir import Module, Val, Variable
from minigrad.compiler.llvm.step import LINE, Context, StepCode
from minigrad.compiler.llvm.target import Target
from minigrad.compiler.passes.lower_step import Stages
from minigrad.compiler.statements import Place, round_up

BETWEEN_POLLS = 1 << 30  # multiply-adds; a few hundredths of a second
STEP_OVERHEAD = 1 << 10  # what a step costs, however little it does


class Sizes(NamedTuple):
    """Numbers in Python, and values in native code. Only one of `parts` and `team` exceeds 1."""

    steps: Any
    batch: Any
    reverse: Any
    derivative: Any
    work: Any  # of one position
    parts: Any  # threads that each take some rows
    team: Any
    chunk: Any  # the most positions that one has
    # Where these start in a thread's scratch, and where that ends, in bytes:
    step_frames: Any
    chunk_frames: Any
    tables: Any
    scratch: Any


def scratch_of(code: StepCode, steps: int, batch: int, rows: int, chunk: int) -> list[int]:
    """The last four `Sizes`, for threads of up to that many rows."""
    step_frames = code.frames[Place.LOCAL]
    chunk_frames = step_frames + rows * code.frames[Place.STEP]
    tables = chunk_frames + chunk * code.frames[Place.CHUNK] + LINE  # products read whole vectors
    return [
        step_frames,
        chunk_frames,
        tables,
        tables + round_up(8 * (3 * chunk + batch + steps + 3), LINE),
    ]


@functools.cache
def row_loop_job(target: Target) -> Module:
    """Its record is the `Sizes`, the stages' addresses, whether there are lengths, the number of
    operands, the scratch, the lengths, and each operand with its strides for time, row and thread.
    """
    module = target.module("row_loop")
    _RowLoop(Job(module, module.name)).emit()
    return module


class _RowLoop:
    def __init__(self, job: Job) -> None:
        self.job, self.code = job, job.code
        self.sizes = sizes = job.fields(Sizes)
        self.stages = job.fields(Stages)
        self.ragged, self.operands = job.number().differs(0), job.number()
        self.scratch = job.address() + job.part * sizes.scratch
        self.lengths = job.address().pointer("i64")
        self.times = (self.scratch + sizes.tables).pointer("i64")
        self.rows, self.starts = self.times + sizes.chunk, self.times + 2 * sizes.chunk
        self.order = self.starts + (sizes.chunk + 1)
        self.longer = self.order + sizes.batch  # how many rows go on after each time

        # Rows of unequal length are dealt out in turn, and others in runs.
        first, stop = (sizes.batch * (job.part + i) // sizes.parts for i in (0, 1))
        self.first = self.ragged.choose(job.part, first)
        self.stride = self.ragged.choose(sizes.parts, 1)
        self.most = self.ragged.choose(sizes.batch, stop - first)

    def emit(self) -> None:
        code, sizes, stages = self.code, self.sizes, self.stages
        self._make_context()
        self._sort_rows()
        mine, steps = self._own(sizes.batch), self._length(self.order[self.first])
        backwards = sizes.reverse.differs(0)
        with thread_pool.float_mode(code, flush=sizes.derivative.differs(0)):
            self._call(stages.start, 0, 1)
            self._at_an_end(stages.enter, mine, backwards)
            done, effort = Variable(code.constant(0)), Variable(code.constant(0))
            with code.repeat(lambda: (done.get() < steps) & self.job.status[0].equals(0)):
                count, positions = self._list_chunk(done.get(), steps, mine, backwards)
                self._call(stages.before, 0, positions)
                with code.loop(0, count) as i:
                    self._call(stages.step, self.starts[i], self.starts[i + 1])
                self._call(stages.after, 0, positions)
                self._call(stages.flush, 0, 1)
                done.set(done.get() + count)
                effort.set(effort.get() + positions * sizes.work + count * STEP_OVERHEAD)
                with code.when(effort.get() > BETWEEN_POLLS):
                    effort.set(0)
                    poll(code, self.job.status)
            self._at_an_end(stages.leave, mine, backwards.equals(False))

    def _make_context(self) -> None:
        code, sizes, job, scratch = self.code, self.sizes, self.job, self.scratch
        frames = scratch, scratch + sizes.step_frames, scratch + sizes.chunk_frames
        fields = Context(job.status, *frames, self.times, self.rows, 0, sizes.reverse, sizes.team)
        self.context = code.allocate_now(3 * self.operands + len(fields))
        for number, field in enumerate(fields):
            self.context[number] = field
        with code.loop(0, self.operands) as i:
            own, entry = job.rest + 5 * i, self.context + (3 * i + len(fields))
            entry[0] = job.addresses[own[0]] + own[1] + job.part * own[4]
            entry[1], entry[2] = own[2], own[3]

    def _length(self, row: Val) -> Val:
        length = Variable(self.sizes.steps)
        with self.code.when(self.ragged):
            length.set(self.lengths[row])
        return length.get()

    def _sort_rows(self) -> None:
        """By counting. Afterwards `longer[t]` is where the rows of length t start in `order`."""
        code, sizes, longer = self.code, self.sizes, self.longer
        with code.loop(0, sizes.steps + 2) as t:
            longer[t] = 0
        with code.loop(0, sizes.batch) as row:
            length = self._length(row)
            longer[length] = longer[length] + 1
        with code.loop(0, sizes.steps + 1) as back:
            longer[sizes.steps - back] = longer[sizes.steps - back] + longer[sizes.steps - back + 1]
        with code.loop(0, sizes.batch) as back:
            length = self._length(row := sizes.batch - 1 - back)
            longer[length] = longer[length] - 1
            self.order[longer[length]] = row

    def _own(self, count: Val) -> Val:
        """How many of the first `count` rows in order are this thread's."""
        dealt: Val = (count - self.first + self.stride - 1).at_least(0) // self.stride
        return dealt.at_most(self.most)

    def _list(self, start: Val, count: Val, time_of: Callable[[Val], Val]) -> None:
        with self.code.loop(0, count) as i:
            row = self.order[self.first + i * self.stride]
            self.rows[start + i], self.times[start + i] = row, time_of(row)
        self.context[Context._fields.index("positions")] = start + count

    def _list_chunk(self, done: Val, steps: Val, mine: Val, backwards: Val) -> tuple[Val, Val]:
        """Fill the tables with as many steps as fit. Return how many, and their positions."""
        count, positions = Variable(self.code.constant(0)), Variable(self.code.constant(0))
        self.starts[0] = 0

        def has_room() -> Val:
            fits: Val = positions.get() + mine <= self.sizes.chunk
            return (done + count.get() < steps) & fits

        with self.code.repeat(has_room):
            time = backwards.choose(steps - 1 - done - count.get(), done + count.get())
            live = self._own(self.longer[time])
            self._list(positions.get(), live, lambda row: time)
            positions.set(positions.get() + live)
            count.set(count.get() + 1)
            self.starts[count.get()] = positions.get()
        return count.get(), positions.get()

    def _at_an_end(self, stage: Val, mine: Val, is_late: Val) -> None:
        """Run a stage for all the rows, each at its latest time or at its earliest."""
        self._list(
            self.code.constant(0), mine, lambda row: is_late.choose(self._length(row) - 1, 0)
        )
        self._call(stage, 0, mine)

    def _call(self, stage: Any, start: Any, stop: Any) -> None:
        self.code.call(stage.pointer("i64"), self.context, start, stop)
