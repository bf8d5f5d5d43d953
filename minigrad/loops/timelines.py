"""What happened at each step of a scan: its values, its gradients and the terms of BPTT."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import NoReturn

import numpy as np

from minigrad.derivatives import seed_of
from minigrad.graph import Node, history
from minigrad.loops.compiled import call_op as compiled
from minigrad.loops.sweeps import Gradients, PlainGraph, Route
from minigrad.tensors import Array, Tensor, Value
from minigrad.tracing.plain_loop import StepRecord as Moment
from minigrad.tracing.plain_loop import loop_end as looped

_SCANS = compiled, looped


def timelines(loss: Tensor, gradient: Value = None) -> list[Timeline]:
    """A `Timeline` for each scan behind `loss`, in the order in which they ran.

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
    graph = PlainGraph(loss)
    return [Timeline(node, graph, loss, gradient) for node in graph.recorded if node.op in _SCANS]


class Timeline:
    """One scan, step by step. Along axis 0 of its arrays, steps are in the order of xs."""

    def __init__(self, node: Node, graph: PlainGraph, loss: Tensor, gradient: Value) -> None:
        self.node = node  # the scan, as it stands in the graph
        self.course: Course = node.settings["course"]
        self._graph, self._loss, self._loss_gradient = graph, loss, gradient

    def __repr__(self) -> str:
        return f"<timeline of {self.course.steps} steps: {', '.join(self.values)}>"

    @cached_property
    def states(self) -> list[str]:
        """The name of each state. One that has none is "state", or "state[0]" and so on."""
        last = self._moments[-1]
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
        return self._tabulate(lambda x: _gradient(totals, x))

    def norms(self, name: str) -> Array:
        """The size of `gradients[name]` at each step, (T,)."""
        return norms(self.gradients[name])

    def terms(self, weight: Tensor) -> Array:
        """What the use of `weight` at each step adds to ∂loss/∂weight, (T, *weight.shape).

        The step may read it, or something made from it, such as `weight.T`. If it does neither,
        the weight acts through each step's x, as an embedding does. What passes through another
        scan belongs to that scan's terms.
        """
        self._check_weight(weight)
        totals, steps = self._totals([weight]), self._nodes_by_step()
        xs = [x for moment in self._moments for x in moment.x]
        given = {x.key for x in [*xs, *self._moments[0].state]}
        closed_over = [
            x
            for node in itertools.chain(*steps)
            for x in self._graph.inputs(node).values()
            if (x.node is None or x.node.serial < self._moments[0].since) and x.key not in given
        ]

        route, reached = self._route_outside_scans(weight, closed_over)
        if read := reached.intersection(x.key for x in closed_over):
            seeds = [self._graph.shares(nodes, read, totals) for nodes in steps]
        else:
            route, reached = self._route_outside_scans(weight, xs)
            seeds = [
                {x.key: _gradient(totals, x) for x in moment.x if x.key in reached}
                for moment in self._moments
            ]
        terms = np.zeros((self.course.steps, *weight.shape), weight.dtype)
        for moment, seed in zip(self._moments, seeds):
            if seed:
                terms[moment.time] = _gradient(self._graph.sweep(route, seed), weight)
        return terms

    def jacobian(self, name: str, k: int, t: int) -> Array:
        """∂S_t/∂S_k for each row, (B, n, n), where S_t is the state `name` after t steps.

        It follows every path, through the other states too. Element [b, i, j] is how S_t[b, i]
        moves with S_k[b, j]. A state that is a single vector has no rows, and gives (n, n).
        """
        if name not in self.states:
            raise KeyError(f"no state is named {name!r}; the states are {self.states}")
        if not 0 <= k <= t <= self.course.steps:
            raise ValueError(f"expected 0 <= k <= t <= {self.course.steps}, got k={k} and t={t}")
        part, moments = self.states.index(name), self._moments
        carried = [*(moment.state[part] for moment in moments), self._loop.inputs[part]]
        end, lengths = carried[t], self.course.lengths
        batch = end.shape[:1] if end.ndim > 1 or lengths is not None else ()
        rows, n = math.prod(batch), math.prod(end.shape[len(batch) :])
        if k == t:
            return np.tile(np.eye(n, dtype=end.dtype), (*batch, 1, 1))

        # S_k is the value as its step made it, except in the rows that skipped that step.
        made = moments[k - 1].new_state[part] if k else carried[0]
        ran = True if lengths is None else (moments[k - 1].time < lengths)[:, None]
        nodes = history([end], since=moments[max(k - 1, 0)].since)
        route, _ = self._graph.route([made, carried[k]], nodes)

        def pull(seed: Array) -> Array:
            seeds: Gradients = {end.key: seed.astype(end.dtype).reshape(end.shape)}
            found = self._graph.sweep(route, seeds)
            at_made, at_carried = _gradient(found, made), _gradient(found, carried[k])
            return np.where(ran, at_made.reshape(rows, n), at_carried.reshape(rows, n))

        jacobian = np.zeros((rows, n, n), end.dtype)
        for group in _independent_rows(pull, rows, n):
            for i, unit in enumerate(np.eye(n)):
                jacobian[group, i] = pull(np.outer(group, unit))[group]
        return jacobian.reshape(*batch, n, n)

    @cached_property
    def _loop(self) -> Node:
        return self._graph.plain(self.node)

    @cached_property
    def _moments(self) -> list[Moment]:
        return list(self._loop.settings["moments"])

    @cached_property
    def _tensors(self) -> dict[str, dict[int, Tensor]]:
        """Each state and named value, by name and then by time."""
        found: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
        unnamed = {name: i for i, name in enumerate(self.states) if name == self._unnamed(i)}
        for moment in self._moments:
            states = {name: moment.new_state[i] for name, i in unnamed.items()}
            for name, x in (states | _names(moment)).items():
                found[name][moment.time] = x
        return found

    def _unnamed(self, part: int) -> str:
        return f"state[{part}]" if self.course.states > 1 else "state"

    def _tabulate(self, read: Callable[[Tensor], Array]) -> dict[str, Array]:
        return _Named(
            (name, _stacked({time: read(x) for time, x in steps.items()}, self.course))
            for name, steps in self._tensors.items()
        )

    def _totals(self, sources: Iterable[Tensor]) -> Gradients:
        """∂loss/∂x for the sources, and for each x between them and the loss."""
        seed = seed_of(self._loss, self._loss_gradient)
        route, _ = self._graph.route(sources, self._graph.recorded)
        return self._graph.sweep(route, {self._loss.key: seed})

    def _nodes_by_step(self) -> list[list[Node]]:
        starts = [*(moment.since for moment in self._moments), self._loop.serial]
        nodes = self._graph.replays.get(self.node, self._graph.recorded)
        cuts = [bisect.bisect_left(nodes, start, key=lambda node: node.serial) for start in starts]
        return [self._graph.expanded(nodes[a:b]) for a, b in itertools.pairwise(cuts)]

    def _route_outside_scans(self, x: Tensor, ends: list[Tensor]) -> tuple[Route, set[Hashable]]:
        return self._graph.route([x], [node for node in history(ends) if node.op not in _SCANS])

    def _check_weight(self, weight: Tensor) -> None:
        used = (x for node in self._graph.recorded for x in node.inputs if isinstance(x, Tensor))
        if not isinstance(weight, Tensor):
            raise TypeError(f"terms needs the weight's own tensor, not {type(weight).__name__}")
        if not weight.requires_grad or weight.key not in {x.key for x in used}:
            raise ValueError(
                f"the loss has no gradient for {weight.describe()}; "
                "pass a tensor that requires one, and that the loss was computed from"
            )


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


def _gradient(gradients: Gradients, x: Tensor) -> Array:
    return gradients[x.key] if x.key in gradients else np.zeros(x.shape, x.dtype)


def _names(moment: Moment) -> dict[str, Tensor]:
    """What a step named. A name that it gives to another value too becomes "h (2)", and so on."""
    names: dict[str, Tensor] = {}
    seen: collections.Counter[str] = collections.Counter()
    for name, x in {x.key: (name, x) for name, x in moment.named}.values():
        seen[name] += 1
        names[name if seen[name] == 1 else f"{name} ({seen[name]})"] = x
    return names


def _stacked(steps: dict[int, Array], course: Course) -> Array:
    """One array, by time. NaN fills in where a step left a value out, or made it smaller."""
    shapes = {value.shape for value in steps.values()}
    if len(steps) == course.steps and len(shapes) == 1:
        stacked = np.stack([steps[time] for time in range(course.steps)])
    else:
        stacked = np.full((course.steps, *map(max, zip(*shapes))), np.nan)
        for time, value in steps.items():
            stacked[time, ...][tuple(map(slice, value.shape))] = value
    if course.lengths is not None and stacked.shape[1:2] == course.lengths.shape:
        stacked[np.arange(course.steps)[:, None] >= course.lengths] = 0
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
