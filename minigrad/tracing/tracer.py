"""Calls a function on tracers and writes down its ops, without computing them.

A trace can be abandoned at any moment, such as when the function reads a value. The ops so far are
then run on real tensors, each tracer turns into its real twin, and the function carries on unaware.
So a function that cannot be compiled has not been called one time too many.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import derivatives, ops
from minigrad.custom import CustomOp
from minigrad.graph import Kind, Op, Rule, operand
from minigrad.modes import mode, switched
from minigrad.random import reserve_op
from minigrad.tensors import NUMBERS, Shape, Tensor, Value, as_tensor
from minigrad.tracing import blame, custom
from minigrad.tracing.program import Instruction, Program, Rewriter, Spec

_ONLY_OF_ARRAYS = {name for name in {*dir(np.ndarray)} - {*dir(Tensor)} if name[0] != "_"}


class CannotTrace(Exception):
    """A function did something that only real values allow. The message says what."""


class Direct(Op):
    """An op that only stands in programs, where `infer` gives the specs of its results.

    Outside a trace its forward gets the inputs as they are, tensors included, and makes no node.
    """

    def __init__(self, name: str, forward: Rule, infer: Rule, joint: Rule | None = None) -> None:
        super().__init__(name, None, forward, joint=joint)
        self.infer = infer

    def __call__(self, *inputs: Value, **settings: Any) -> Value:
        if mode.trace is not None:
            return mode.trace.record(self, inputs, settings)
        return self.forward(*inputs, **settings)


def _pull_back(y: Tensor, seed: Value, *xs: Tensor, create_graph: bool, units: bool) -> Value:
    if units:
        return (derivatives.pull_back_units(y, xs[0], create_graph),)
    return tuple(derivatives.pull_back(y, xs, seed, create_graph))


def _watch(x: Value) -> Value:
    return ops.identity(derivatives.watch(as_tensor(x)))


def _gradient_specs(y: Spec, seed: Spec, *xs: Spec, create_graph: bool, units: bool) -> Value:
    rows = (int(np.prod(y.shape)),) if units else ()
    return tuple(Spec(rows + x.shape, x.dtype) for x in xs)


# A derivative is only noted at first. `differentiate` writes it out, once the trace is whole.
gradients_op = Direct("gradients", _pull_back, _gradient_specs, joint=lambda *_, **__: None)
watch_op = Direct("watch", _watch, lambda x: x, lambda g, y, x: [g])


class Link:
    """Held by each tracer of a trace, so it lives exactly as long as one of them does."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace


def _in_place(op: Any) -> Any:
    return lambda x, other: x.link.trace.overwrite(x, op(x, other))


class Tracer(Tensor):
    """A tensor that has a shape and a dtype, and gets the rest only if it is asked for it."""

    __slots__ = ("link", "slot", "spec")

    def __init__(self, link: Link, slot: int, spec: Spec) -> None:
        self.link = link
        self.slot = slot
        self.spec = spec

    @property
    def shape(self) -> Shape:
        return self.spec[0]

    @property
    def dtype(self) -> Any:
        return self.spec[1]

    def named(self, name: str) -> Tensor:
        if self.link.trace is not mode.trace:
            return super().named(name)
        self.link.trace.names[self.slot] = name
        return self

    # Under `jit` it may stand for an array, such as an argument or a `.grad`, and those can change.
    __iadd__, __isub__, __imul__ = map(_in_place, (ops.add, ops.subtract, ops.multiply))
    __itruediv__, __ipow__, __imod__ = map(_in_place, (ops.divide, ops.power, ops.remainder))
    __iand__, __ior__, __ixor__ = map(_in_place, (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor))
    __ifloordiv__, __imatmul__ = map(_in_place, (ops.floor_divide, ops.matmul))

    def astype(self, dtype: Any) -> Tensor:
        y = super().astype(dtype)
        return ops.identity(y) if y is self and self.link.trace.is_array(self) else y  # a copy

    def __setitem__(self, key: Any, value: Value) -> None:  # type: ignore[override]
        self.link.trace.before_writing(self)
        array: Any = self.numpy().copy() if self.link.trace.may_be_array(self) else super()
        array.__setitem__(key, value)
        self.link.trace.overwrite(self, array)

    def __getattr__(self, name: str) -> Any:  # Python calls this for a slot that is still empty
        trace = self.link.trace
        if name in ("fill", "partition", "put", "sort"):
            trace.before_writing(self, as_numpy=True)
        if name in _ONLY_OF_ARRAYS and trace.may_be_array(self):
            return getattr(self.numpy(), name)
        if name not in Tensor.__slots__:
            return object.__getattribute__(self, name)
        if name == "tracked" and (known := trace.is_tracked(self.slot)) is not None:
            return known
        what = "the value" if name == "_value" else "the graph"
        twin = trace.abandon(blame.reading(what=what))[self.slot]
        for each in Tensor.__slots__[1:]:
            setattr(self, each, getattr(twin, each))
        return getattr(self, name)


class Trace:
    """One call of a function. `real_arguments` is asked for tensors only if it is abandoned.

    Without it, CannotTrace is raised instead. `rewriter` may then run some ops in a faster way.
    A trace inside another is abandoned with it, unless it is `alone`.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        real_arguments: Callable[[], Sequence[Tensor]] | None = None,
        rewriter: Rewriter | None = None,
        alone: bool = False,
    ) -> None:
        self.specs = list(specs)
        self.arguments = tuple(range(len(specs)))
        self.constants: dict[int, Value] = {}  # by slot
        self.instructions: list[tuple[Any, ...]] = []
        self.outputs: tuple[int, ...] = ()
        self.names: dict[int, str] = {}
        self.obstacle: str | None = None  # why it was abandoned
        self.for_inner = False  # whether that was for a trace inside it, such as a step's
        self.closed_over: dict[int, int] = {}  # from a tensor's id to its slot
        self.outer: Any = None if alone else mode.trace
        self.precisions: set[str | None] = getattr(self.outer, "precisions", set())
        self._real_arguments, self._rewriter = real_arguments, rewriter
        self._real: dict[int, Value] = {}
        self._grad = mode.grad  # whether any op so far could have made a node
        self._link: Any = None

    def call(self, function: Callable[..., Sequence[Value]]) -> Sequence[Value] | None:
        """Trace `function`. If the trace has to be abandoned, return the real results."""
        link = self._link = Link(self)
        outer: Any = mode.trace
        try:
            mode.trace = self
            results = function(*[Tracer(link, slot, self.specs[slot]) for slot in self.arguments])
            if self.obstacle is not None:
                return results
            self.outputs = tuple(map(self.slot_of, results))
        finally:  # it calls nothing, so Ctrl-C cannot come between
            mode.trace = outer if outer is not None and outer.obstacle is None else None
            self._link = None
        tracers = weakref.ref(link)
        del link, results
        if self._real_arguments and _outlives(tracers):
            return self.run_instead("a tensor escapes from it")
        return None

    def program(self) -> Program:
        inputs = (*self.arguments, *self.constants)
        parts = self.specs, inputs, self.instructions, self.outputs, self.names.items()
        return _interned(*map(tuple, parts))

    @property
    def precision(self) -> str | None:
        """A program has one, so it is only lowered if that was asked for every product."""
        return next(iter(self.precisions)) if len(self.precisions) == 1 else None

    def record(self, op: Op, inputs: Sequence[Value], settings: dict[str, Any]) -> Value:
        """Write down one op, and return tracers for its results."""
        link, specs = self._link, self.specs
        slots = []
        for x in inputs:
            if type(x) is Tracer and x.link is link:
                slots.append(x.slot)
            else:
                slots.append(self.slot_of(x))
                if self.obstacle is not None:
                    return op(*inputs, **settings)
        fixed = tuple(settings.items()) if settings else ()
        try:
            if type(op) is CustomOp:
                return custom.opened(op, inputs, settings)
            results = _infer(op, fixed, *[specs[slot] for slot in slots])
        except CannotTrace as error:
            if type(op) is CustomOp and not mode.grad and Tracer not in map(type, inputs):
                values = [x.numpy() if isinstance(x, Tensor) else x for x in inputs]
                return Tensor(op(*values, **settings))  # of weights alone, so it is a constant
            self.abandon(f"{op.name} {error}")
            return op(*inputs, **settings)
        except Exception:  # the inputs are at fault, and running the op says how
            if self._real_arguments is None:
                raise
            self.abandon(f"{op.name} fails on inputs of these shapes")
            return op(*inputs, **settings)

        if op.kind is Kind.CONTRACTION:
            self.precisions.add(mode.precision)
        first = len(specs)
        outputs: tuple[int, ...]
        made: Value
        if type(results) is Spec:
            specs.append(results)
            outputs, made = (first,), Tracer(link, first, results)
        else:
            specs += results
            outputs = tuple(range(first, len(specs)))
            made = tuple([Tracer(link, slot, specs[slot]) for slot in outputs])
        self.instructions.append((op, tuple(slots), outputs, fixed))
        if mode.grad:
            self._grad = True
        elif self._grad and op.differentiable:  # no_grad inside the function
            return ops.detach(made) if type(results) is Spec else tuple(map(ops.detach, made))
        return made

    def slot_of(self, x: Value) -> int:
        """The slot of a tracer. Anything else was closed over, and becomes a constant."""
        if type(x) in NUMBERS:
            spec = Spec((), type(x))
        else:
            x = x if isinstance(x, Tensor) else operand(x)
            if type(x) is Tracer and x.link is self._link:
                return x.slot
            if id(x) in self.closed_over:
                return self.closed_over[id(x)]
            self.closed_over[id(x)], spec = len(self.specs), Spec(x.shape, x.dtype)
        self.constants[len(self.specs)] = x
        self.specs.append(spec)
        return len(self.specs) - 1

    def abandon(self, obstacle: str) -> dict[int, Value]:
        """Stop tracing, run the ops so far, and return the real tensor of every slot."""
        if self.obstacle is None:
            if self._real_arguments is None:
                raise CannotTrace(obstacle)
            self.obstacle = obstacle + blame.place() if self._link else obstacle
            if self.outer:
                self.outer.abandon(obstacle)
                self.outer.for_inner = True
            mode.trace = None
            inputs = [*self._real_arguments(), *self.constants.values()]
            with switched("grad", self._grad):
                self._real = self.program().evaluate(inputs, self._rewriter)
            self._real_arguments = None
        return self._real

    def run_instead(self, obstacle: str) -> list[Value]:
        """Abandon a trace that has ended, and return its real results."""
        real = self.abandon(obstacle)
        return [real[slot] for slot in self.outputs]

    def is_tracked(self, slot: int) -> bool | None:
        """Whether a slot requires a gradient, if that is known. In a step it changes with time."""
        return None

    def is_array(self, x: Value) -> bool:
        """Whether x would be no tensor if the function were not being traced."""
        return False

    def as_tensor(self, x: Tracer) -> Any:
        return NotImplemented

    def may_be_array(self, x: Tracer) -> bool:
        return False

    def before_writing(self, x: Tracer, as_numpy: bool = False) -> None:
        """The function is about to change x in place, perhaps in a way that only NumPy knows."""

    def overwrite(self, x: Tracer, new: Value) -> Value:
        """The result of `x += ...`. A tensor never changes, so that only rebinds the name."""
        return new

    # What the engine's methods do under a trace. NotImplemented lets them run as usual.

    def intercept(self, method: str, *arguments: Any) -> Any:
        if hasattr(self, method):
            return getattr(self, method)(*arguments)
        if method in ("attribute", "get_grad", "set_requires_grad"):
            return self.outer.intercept(method, *arguments) if self.outer else NotImplemented
        self.abandon(f"it uses {blame.entry()}")
        return NotImplemented

    def read(self, x: Tensor, how: str | None = None) -> Any:
        if type(x) is Tracer:
            self.abandon(blame.reading(how))
        elif self.outer:
            self.outer.read(x, how)
            if self.outer.obstacle is not None:
                self.abandon(blame.reading(how))
        return NotImplemented

    def watch(self, x: Tensor) -> Any:
        return watch_op(x)

    def pull_back(
        self, y: Tensor, xs: Sequence[Tensor], seed: Value, create_graph: bool, units: bool = False
    ) -> Any:
        if not all(map(self.is_source, xs)):
            self.abandon("it asks for the gradient of a computed tensor; use mg.grad(f, x)")
            return NotImplemented
        seed = 0 if units else derivatives.seed_of(y, seed, as_it_is=True)
        with switched("grad", create_graph or mode.grad):
            found = gradients_op(y, seed, *xs, create_graph=create_graph, units=units)
            return found if create_graph else [*map(ops.detach, found)]

    def pull_back_units(self, y: Tensor, x: Tensor, create_graph: bool) -> Any:
        found = self.pull_back(y, [x], None, create_graph, units=True)
        return found if found is NotImplemented else found[0]

    def is_source(self, x: Tensor) -> bool:
        """Whether the gradient of x can be had from the program, however that is rewritten."""
        if type(x) is not Tracer or x.link is not self._link:
            return False
        return any(each[0] is watch_op and x.slot in each[2] for each in self.instructions)


def _outlives(link: weakref.ref[Link]) -> bool:
    if link() is not None:
        gc.collect(1)  # it may only be in a dead cycle, such as a recursive inner function makes
    return link() is not None


def record(
    function: Callable[..., Sequence[Value]], specs: Sequence[Spec]
) -> tuple[Program, list[Value]]:
    """The program of a pure function, and the constants that it closed over."""
    trace = Trace(specs, alone=True)
    trace.call(function)
    return trace.program(), [*trace.constants.values()]


@functools.lru_cache(maxsize=512)
def _interned(specs: Any, inputs: Any, instructions: Any, outputs: Any, names: Any) -> Program:
    """Equal traces give the same object, which later caches then find at a glance."""
    return Program(specs, inputs, tuple(map(Instruction._make, instructions)), outputs, names)


@functools.lru_cache(maxsize=8192)
def _infer(op: Op, settings: Any, *specs: Spec) -> Any:
    """The spec of an op's result, or a tuple of them: learnt by running it on zeros."""
    if isinstance(op, Direct):
        return op.infer(*specs, **dict(settings))
    if op is reserve_op:
        return Spec((), np.dtype(np.int64))
    if op is ops.index_op and any(spec.kind == "b" for spec in specs[1:]):
        raise CannotTrace("is given a mask, on which a shape depends; use mg.where or integers")
    results = _on_zeros(op, specs, dict(settings))
    for spec in (*specs, *([results] if type(results) is Spec else results)):
        if spec.kind == "f" and spec.dtype.itemsize > 8:
            raise CannotTrace(f"uses {spec.dtype}, which has no native form")
    return results


def _on_zeros(op: Op, specs: Sequence[Spec], settings: dict[str, Any]) -> Any:
    shape = None
    if op.kind is Kind.ELEMENTWISE:  # one element tells the dtype, however large the rest
        shape = np.broadcast_shapes(*(spec.shape for spec in specs))
        specs = [Spec((), spec.dtype) for spec in specs]
    elif op.kind is Kind.CONTRACTION and (depth := specs[0].shape[-1:]):
        a, b = specs
        inner = max(len(b.shape) - 2, 0)
        if b.shape[inner : inner + 1] == depth:
            stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            shape = (*stack, *a.shape[-2:-1], *b.shape[inner + 1 :])
            specs = [Spec((1,), spec.dtype) for spec in specs]
    elif op.kind is Kind.REDUCTION and "keepdims" not in settings and len(specs) == 1:
        shape = specs[0].shape  # as of a softmax or a cumsum
        specs = [Spec(tuple(min(n, 1) for n in shape), specs[0].dtype)]
    with np.errstate(all="ignore"):
        result = op.forward(*(spec.zeros() for spec in specs), **settings)
    if type(result) is tuple:
        return tuple(Spec.of(np.asarray(y)) for y in result)
    return Spec(np.shape(result) if shape is None else shape, np.asarray(result).dtype)
