"""Which tracers under `jit` stand for NumPy's arrays, and which of those share their memory.

It matters for `y += 1`, which changes an array under all its names, and gives a new tensor.
"""

from weakref import WeakValueDictionary

from minigrad import ops
from minigrad.graph import Kind, Op
from minigrad.tensors import Tensor, Value
from minigrad.tracing.tracer import Direct, Trace, Tracer


class ArrayArgument(Tensor):
    """A copy of an array that a traced call is given. The function gets a tracer for it."""

    __slots__ = ()


class StartOver(BaseException):
    """The function writes into an array that shares its memory, as no tracer does.

    None of its effects has taken place, so it can be called afresh, on real arrays.
    """


class Arrays:
    """They are the array arguments, the gradients, and what ops make of these alone."""

    def __init__(self) -> None:
        self.slots: set[int] = set()
        self.given: dict[int, Value] = {}  # the caller's own, by slot
        self.changed = False  # whether a computed one has been, in place
        self._bases: dict[int, int] = {}  # for each view, whose memory it shows
        self._views: WeakValueDictionary[int, Tracer] = WeakValueDictionary()
        self._twins: WeakValueDictionary[int, Tracer] = WeakValueDictionary()  # by id

    def note(self, trace: Trace, op: Op, inputs: list[Value], made: Value) -> None:
        """Follow an op. A scan, a derivative and `mg.tensor` give tensors, whatever they get."""
        if op is ops.detach or isinstance(op, Direct) or not all(map(trace.is_array, inputs)):
            return
        for y in made if type(made) is tuple else [made]:
            self.slots.add(slot := trace.slot_of(y))
            if op.kind is Kind.VIEW or (op is ops.index_op and len(inputs) == 1):
                base = trace.slot_of(inputs[0])
                self._bases[slot], self._views[slot] = self._bases.get(base, base), y

    def twin_of(self, x: Tracer) -> Tracer:
        """The tensor that is made from an array. It has the same slot."""
        twin = Tracer(x.link, x.slot, x.spec)
        return self._twins.setdefault(id(twin), twin)

    def is_twin(self, x: Tracer) -> bool:
        return id(x) in self._twins

    def is_shared(self, x: Tracer) -> bool:
        return any(x.slot in (slot, self._bases[slot]) for slot in self._views)
