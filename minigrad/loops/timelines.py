"""What happened at each step of a loop: its values, its gradients and the terms of BPTT."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NoReturn

import numpy as np

from minigrad.derivatives import seed_of
from minigrad.graph import history
from minigrad.loops.finding import loops_in
from minigrad.loops.loop import Irregular, Loop
from minigrad.loops.opening import Opened
from minigrad.loops.sweeps import Gradients, gradient_of, route_from, shares, sweep
from minigrad.tensors import Array, Shape, Tensor, Value
from minigrad.tracing.plain_loop import StepRecord


def timelines(loss: Tensor, gradient: Value = None) -> list[Timeline]:
    """A `Timeline` for each loop behind `loss`, in the order in which they ran.

    Values and Jacobians can be had from any output. Gradients and terms need a scalar, or else
    `gradient`, as `backward` does.

    >>> w = mg.tensor(0.5, requires_grad=True)
    >>> final, _ = mg.scan(lambda S, x: ((w * S + x).named("S"), None), 0.0, np.ones(3))
    >>> (line,) = mg.timelines(final)
    >>> line.values["S"], line.gradients["S"], line.terms(w)
    (array([1.  , 1.5 , 1.75]), array([0.25, 0.5 , 1.  ]), array([0. , 0.5, 1.5]))
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"timelines needs a tensor, such as the loss, not {type(loss).__name__}")
    if loss.node is None:
        raise ValueError(
            "nothing was recorded for this tensor; compute it from one made with "
            "requires_grad=True, outside mg.no_grad(), and without .detach() or .numpy()"
        )
    graph = Opened([loss])
    try:
        loops = loops_in(graph)
    except Irregular:
        loops = []
    return [Timeline(loop, loops, graph, gradient) for loop in loops]


class Timeline:
    """One loop, step by step. Along axis 0 of its arrays, steps are in the order of xs."""

    def __init__(self, loop: Loop, loops: list[Loop], graph: Opened, gradient: Value) -> None:
        self.steps, self.reverse, self.lengths = loop.steps, loop.reverse, loop.lengths
        self._loop, self._records, self._loops = loop, loop.records, loops
        self._graph, self._loss_gradient = graph, gradient

    def __repr__(self) -> str:
        return f"<timeline of {self.steps} steps: {', '.join(self.values)}>"

    @cached_property
    def states(self) -> list[str]:
        """The name of each state. One that has none is "state", or "state[0]" and so on."""
        last = self._records[-1]
        given = {x.key: name for name, x in _names(last).items()}
        return [given.get(x.key, self._unnamed(i)) for i, x in enumerate(last.new_state)]

    @cached_property
    def values(self) -> dict[str, Array]:
        """Every state and named value, (T, ...). Past a row's length they are 0."""
        return self._tabulate(lambda x: x._value)

    @cached_property
    def gradients(self) -> dict[str, Array]:
        """The total ∂loss/∂value, (T, ...), with all that flows back through later steps."""
        totals = self._totals(x for steps in self._tensors.values() for x in steps.values())
        return self._tabulate(lambda x: gradient_of(x, totals))

    def norms(self, name: str) -> Array:
        """The size of `gradients[name]` at each step, (T,)."""
        return norms(self.gradients[name])

    def terms(self, weight: Tensor) -> Array:
        """What the use of `weight` at each step adds to ∂loss/∂weight, (T, *weight.shape).

        The step may read it, or something made from it, such as `weight.T`. If it does neither,
        the weight acts through each step's x, as an embedding does. What passes through another
        scan belongs to that scan's terms.
        """
        weight = self._checked(weight)
        return terms_of(weight, self._loop, self._loops, self._totals([weight]))

    def jacobian(self, name: str, k: int, t: int) -> Array:
        """∂S_t/∂S_k for each row, (B, n, n), where S_t is the state `name` after t steps.

        It follows every path, through the other states too. Element [b, i, j] is how S_t[b, i]
        moves with S_k[b, j]. A single vector, flat or as a column, has no rows, and gives (n, n).
        """
        if name not in self.states:
            raise KeyError(f"no state is named {name!r}; the states are {self.states}")
        if not 0 <= k <= t <= self.steps:
            raise ValueError(f"expected 0 <= k <= t <= {self.steps}, got k={k} and t={t}")
        part = self.states.index(name)
        if k == 0 and self._records[0].carried[part] is None:
            raise ValueError(
                f"this loop's first {name} is not on record by itself; start from k=1, or give "
                "each state its own first tensor, made with requires_grad=True"
            )
        state, batch = self._loop.final[part], self._batch(part)
        rows, n = math.prod(batch), math.prod(state.shape[len(batch) :])
        if k == t:
            return np.tile(np.eye(n, dtype=state.dtype), (*batch, 1, 1))
        pull, jacobian = self._pullback(part, k, t), np.zeros((rows, n, n), state.dtype)
        for group in _independent_rows(pull, rows, n):
            for i, unit in enumerate(np.eye(n)):
                jacobian[group, i] = pull(np.outer(group, unit))[group]
        return jacobian.reshape(*batch, n, n)

    def _batch(self, part: int) -> Shape:
        """A state's axis of rows. A vector has none, nor has a column whose items mix."""
        shape = self._loop.final[part].shape
        if self.lengths is None and shape[1:] == (1,):
            last_step = self._pullback(part, self.steps - 1, self.steps)
            return shape[:1] if len(_independent_rows(last_step, *shape)) == 1 else ()
        return shape[:1] if len(shape) > 1 or self.lengths is not None else ()

    def _pullback(self, part: int, k: int, t: int) -> Callable[[Array], Array]:
        """From a gradient at S_t to that at S_k, both as (rows, n)."""
        records, lengths = self._records, self.lengths
        carried = [*(record.carried[part] for record in records), self._loop.final[part]]
        # S_k is the value as its step made it, except in the rows that skipped that step.
        made, end = records[k - 1].new_state[part] if k else carried[0], carried[t]
        ran = True if lengths is None else (records[k - 1].time < lengths)[:, None]
        nodes = history([end], since=records[max(k - 1, 0)].since)
        route, _ = route_from([made, carried[k]], nodes)

        def pull(seed: Array) -> Array:
            found = sweep(route, [(end, seed.astype(end.dtype).reshape(end.shape))])
            at_made, at_carried = gradient_of(made, found), gradient_of(carried[k], found)
            return np.where(ran, at_made.reshape(seed.shape), at_carried.reshape(seed.shape))

        return pull

    @cached_property
    def _tensors(self) -> dict[str, dict[int, Tensor]]:
        """Each state and named value, by name and then by time."""
        found: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
        unnamed = {name: i for i, name in enumerate(self.states) if name == self._unnamed(i)}
        for record in self._records:
            states = {name: record.new_state[i] for name, i in unnamed.items()}
            for name, x in (states | _names(record)).items():
                found[name][record.time] = x
        return found

    def _unnamed(self, part: int) -> str:
        return f"state[{part}]" if len(self._loop.final) > 1 else "state"

    def _tabulate(self, read: Callable[[Tensor], Array]) -> dict[str, Array]:
        return _Named(
            (name, _stacked({time: read(x) for time, x in steps.items()}, self._loop))
            for name, steps in self._tensors.items()
        )

    def _totals(self, sources: Iterable[Tensor]) -> Gradients:
        """∂loss/∂x for the sources, and for each x between them and the loss."""
        (loss,) = self._graph.outputs
        route, _ = route_from(sources, self._graph.nodes)
        return sweep(route, [(loss, seed_of(loss, self._loss_gradient))])

    def _checked(self, weight: Tensor) -> Tensor:
        """The twin of a weight."""
        used = (x for node in self._graph.nodes for x in node.inputs if isinstance(x, Tensor))
        if not isinstance(weight, Tensor):
            raise TypeError(f"terms needs the weight's own tensor, not {type(weight).__name__}")
        twin: Tensor = self._graph.twin(weight)
        if not weight.requires_grad or twin.key not in {x.key for x in used}:
            raise ValueError(
                f"the loss has no gradient for {weight.describe()}; "
                "pass a tensor that requires one, and that the loss was computed from"
            )
        return twin


def terms_of(weight: Tensor, loop: Loop, loops: list[Loop], totals: Gradients) -> Array:
    """Each step's share of a weight's gradient, given the gradients of all that it leads to."""
    inside = {node for each in loops for node in each.nodes}
    own, records = set(loop.nodes), loop.records
    xs = [x for record in records for x in record.x if isinstance(x, Tensor)]
    given = {x.key for x in [*xs, *records[0].state] if isinstance(x, Tensor)}
    closed_over = [
        x
        for nodes in loop.nodes_by_step
        for node in nodes
        for x in node.inputs
        if isinstance(x, Tensor) and x.node not in own and x.key not in given
    ]

    route, reached = route_from([weight], (n for n in history(closed_over) if n not in inside))
    if read := reached.intersection(x.key for x in closed_over):
        seeds = [shares(nodes, read, totals) for nodes in loop.nodes_by_step]
    else:
        others = inside - own
        route, reached = route_from([weight], (n for n in history(xs) if n not in others))
        read = reached.intersection(x.key for x in xs)
        seeds = [
            [(x, gradient_of(x, totals)) for x in record.x if getattr(x, "key", None) in read]
            for record in records
        ]
    terms = np.zeros((loop.steps, *weight.shape), weight.dtype)
    for record, seed in zip(records, seeds):
        if seed:
            terms[record.time] = gradient_of(weight, sweep(route, seed))
    return terms


class _Named(dict[str, Array]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"nothing in this step is named {name!r}; it has {list(self)}. "
            "Name a value inside the step, with .named(...)"
        )


def norms(steps: Array) -> Array:
    """The Euclidean norm of each of `steps`. Nothing is squared, so 1e-275 does not become 0."""
    flat = steps.reshape(len(steps), math.prod(steps.shape[1:]))
    return np.asarray(np.hypot.reduce(flat, axis=1, dtype=np.float64, initial=0))


def _names(record: StepRecord) -> dict[str, Tensor]:
    """What a step named. A name that it gives to another value too becomes "h (2)", and so on."""
    names: dict[str, Tensor] = {}
    seen: collections.Counter[str] = collections.Counter()
    for name, x in {x.key: (name, x) for name, x in record.named}.values():
        seen[name] += 1
        names[name if seen[name] == 1 else f"{name} ({seen[name]})"] = x
    return names


def _stacked(steps: dict[int, Array], loop: Loop) -> Array:
    """One array, by time. NaN fills in where a step left a value out, or made it smaller."""
    shapes = {value.shape for value in steps.values()}
    if len(steps) == loop.steps and len(shapes) == 1:
        stacked = np.stack([steps[time] for time in range(loop.steps)])
    else:
        stacked = np.full((loop.steps, *map(max, zip(*shapes))), np.nan)
        for time, value in steps.items():
            stacked[time, ...][tuple(map(slice, value.shape))] = value
    if loop.lengths is not None and stacked.shape[1:2] == loop.lengths.shape:
        stacked[np.arange(loop.steps)[:, None] >= loop.lengths] = 0
    return stacked


def _independent_rows(pull: Callable[[Array], Array], rows: int, n: int) -> Array:
    """Masks of the rows that can share a sweep: all of them, unless one's gradient reaches another.

    Any two rows differ in some bit of their numbers, so two probes for each bit find out.
    """
    noise = np.random.default_rng(0).normal(size=(rows, n))
    for bit in range((rows - 1).bit_length()):
        for value in (0, 1):
            probed = (np.arange(rows) >> bit) % 2 == value
            if pull(noise * probed[:, None])[~probed].any():
                return np.eye(rows, dtype=bool)
    return np.ones((1, rows), bool)
