"""What happened at each step of a scan: its values, its gradients and the terms of BPTT.

A compiled scan is first replayed as the plain loop, from the arrays that it was given. From there
on there is one graph of plain ops, and each question is a sweep back along a part of it. A sweep
uses the walk's rules, but keeps every gradient, runs no hook, and pays no heed to `requires_grad`.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NoReturn

import numpy as np

from minigrad import ops
from minigrad.derivatives import _seed
from minigrad.graph import Node, history
from minigrad.loops.compiled import compiled
from minigrad.loops.plain import Course, Moment, PlainLoop, looped
from minigrad.modes import switched
from minigrad.tensors import Array, Tensor, Value
from minigrad.walk import apply_rules

Gradients = dict[Hashable, Array]  # by `Tensor.key`
Route = list[tuple[Node, list[int]]]  # nodes, oldest first, and which of their inputs matter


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
    graph = _Graph(loss, gradient)
    return [Timeline(graph, node) for node in graph.recorded if node.op in (compiled, looped)]


class Timeline:
    """One scan, step by step. Along axis 0 of its arrays, steps are in the order of xs."""

    def __init__(self, graph: _Graph, node: Node) -> None:
        self.node = node  # the scan, as it stands in the graph
        self.course: Course = node.settings["course"]
        self._graph = graph

    def __repr__(self) -> str:
        return f"<timeline of {self.course.steps} steps: {', '.join(self.values)}>"

    @cached_property
    def states(self) -> list[str]:
        """The name of each state. One that has none is "state", or "state[0]" and so on."""
        last = self._moments[-1]
        given = {x.key: name for name, x in self._graph.names(last, self._steps[-1])}
        return [given.get(x.key, self._unnamed(i)) for i, x in enumerate(last.new_state)]

    @cached_property
    def values(self) -> dict[str, Array]:
        """Every state and named value, (T, ...). Past a row's length they are 0."""
        return self._tabulate(lambda x: x.value)

    @cached_property
    def gradients(self) -> dict[str, Array]:
        """The total ∂loss/∂value, (T, ...), with all that flows back through later steps."""
        return self._tabulate(self._total)

    def norms(self, name: str) -> Array:
        """The size of `gradients[name]` at each step, (T,)."""
        return norms(self.gradients[name])

    def terms(self, weight: Tensor) -> Array:
        """What the use of `weight` at each step adds to ∂loss/∂weight, (T, *weight.shape).

        The step may read it, or something made from it, such as `weight.T`. If it does neither,
        the weight acts through each step's x, as an embedding does. What passes through another
        scan belongs to that scan's terms.
        """
        if not (isinstance(weight, Tensor) and weight.key in self._graph.parameters):
            came = weight.describe() if isinstance(weight, Tensor) else type(weight).__name__
            raise ValueError(
                f"terms needs a tensor that requires gradients and is behind the loss, not {came}; "
                "pass the weight itself"
            )
        graph, since = self._graph, self._moments[0].since
        entering = [x for moment in self._moments for x in moment.x]
        own = {x.key for x in [*entering, *self._moments[0].state]}
        closed_over = [
            x
            for step in self._steps
            for node in step
            for x in graph.inputs(node).values()
            if (x.node is None or x.node.serial < since) and x.key not in own
        ]

        route, reached = graph.route_between(weight, closed_over)
        if any(x.key in reached for x in closed_over):
            seeds = [graph.shares(step, reached - own) for step in self._steps]
        else:
            route, reached = graph.route_between(weight, entering)
            seeds = [
                {x.key: self._total(x) for x in moment.x if x.key in reached}
                for moment in self._moments
            ]
        terms = np.zeros((self.course.steps, *weight.shape), weight.dtype)
        for moment, seed in zip(self._moments, seeds):
            if seed:
                terms[moment.time] = graph.sweep(route, seed).get(weight.key, 0)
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
        route, _ = self._graph.route([made, carried[k]], self._graph.expanded(nodes))

        def pull(seed: Array) -> Array:
            seeds: Gradients = {end.key: seed.astype(end.dtype).reshape(end.shape)}
            found, zeros = self._graph.sweep(route, seeds), np.zeros_like(end.value)
            at_made, at_carried = (found.get(x.key, zeros) for x in (made, carried[k]))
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
    def _steps(self) -> list[list[Node]]:
        """The nodes of each moment."""
        nodes = self._graph.replays.get(self.node, self._graph.recorded)
        starts = [*(moment.since for moment in self._moments), self._loop.serial]
        cuts = [bisect.bisect_left(nodes, start, key=lambda node: node.serial) for start in starts]
        return [self._graph.expanded(nodes[a:b]) for a, b in itertools.pairwise(cuts)]

    def _unnamed(self, part: int) -> str:
        return f"state[{part}]" if self.course.states > 1 else "state"

    def _total(self, x: Tensor) -> Array:
        found = self._graph.totals.get(x.key)
        return np.zeros(x.shape, x.dtype) if found is None else found

    def _tabulate(self, read: Callable[[Tensor], Array]) -> dict[str, Array]:
        found: dict[str, dict[int, Array]] = collections.defaultdict(dict)
        unnamed = [i for i, name in enumerate(self.states) if name == self._unnamed(i)]
        for moment, step in zip(self._moments, self._steps):
            named = [(self.states[i], moment.new_state[i]) for i in unnamed]
            for name, x in self._graph.names(moment, step) + named:
                found[name][moment.time] = read(x)
        return _Named((name, _stacked(steps, self.course)) for name, steps in found.items())


class _Named(dict[str, Array]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"nothing in this step is named {name!r}; it has {list(self)}. "
            "Name a value inside the step, with .named(...)"
        )


class _Graph:
    """All that is behind a loss, with the plain loop standing in for each compiled scan."""

    def __init__(self, loss: Tensor, gradient: Value) -> None:
        self.loss, self.gradient = loss, gradient
        self.recorded = history([loss])
        self.replays: dict[Node, list[Node]] = {}
        self._named: dict[int, list[tuple[str, Tensor]]] = {}  # by `Moment.since`

    def plain(self, node: Node) -> Node:
        """The node itself, or for a compiled scan, the last node of its replay."""
        if node.op is not compiled:
            return node
        if node not in self.replays:
            self.replays[node] = self._replay(node)
        return self.replays[node][-1]

    def _replay(self, node: Node) -> list[Node]:
        step, course = node.settings["step"], node.settings["course"]
        inputs = [
            Node(ops.identity, [x], [value], {}, value).outputs(value.dtype.kind == "f")
            if isinstance(x, Tensor)
            else x
            for x, value in zip(node.inputs, node.values)
        ]
        arguments = len(step.arguments)
        loop = PlainLoop(inputs[: course.states], inputs[course.states : arguments], course)

        def replayed(*given: Tensor) -> list[Tensor]:
            slots = step.evaluate([*map(ops.identity, given), *inputs[arguments:]])
            self._named[loop.moment.since] = [(name, slots[slot]) for slot, name in step.names]
            return [slots[slot] for slot in step.outputs]

        with switched("grad", True), switched("anomaly", False), np.errstate(all="ignore"):
            results = loop.run(replayed)
        return history(results, since=node.serial + 1)

    def names(self, moment: Moment, nodes: Sequence[Node]) -> list[tuple[str, Tensor]]:
        """What a step named. A name that it gives again becomes "h (2)", and so on."""
        if moment.since not in self._named:
            used = [x for node in nodes for x in node.inputs if isinstance(x, Tensor)]
            found = {x.key: x for x in [*used, *moment.new_state, *moment.y]}
            for x in moment.state:
                found.pop(x.key, None)
            self._named[moment.since] = [
                (x.name, x)
                for x in found.values()
                if x.name and (x.node.serial > moment.since if x.node else not x.requires_grad)
            ]
        seen: collections.Counter[str] = collections.Counter()
        unique = []
        for name, x in self._named[moment.since]:
            seen[name] += 1
            unique.append((name if seen[name] == 1 else f"{name} ({seen[name]})", x))
        return unique

    def expanded(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, with the steps of each compiled scan put in front of it."""
        result = []
        for node in nodes:
            if self.plain(node) is not node:
                result += self.replays[node][:-1]
            result.append(node)
        return result

    def inputs(self, node: Node) -> dict[int, Tensor]:
        """The inputs that a gradient can reach, by position."""
        given = enumerate(self.plain(node).inputs)
        return {i: x for i, x in given if isinstance(x, Tensor) and x.dtype.kind == "f"}

    @cached_property
    def parameters(self) -> set[Hashable]:
        """The keys of all that requires a gradient."""
        used = (x for node in self.recorded for x in node.inputs if isinstance(x, Tensor))
        return {x.key for x in used if x.requires_grad}

    @cached_property
    def totals(self) -> Gradients:
        """∂loss/∂x for each x that comes after a step's state, input or named value."""
        nodes = self.expanded(self.recorded)
        sources = []
        for node in self.recorded:
            if node.op in (compiled, looped):
                line = Timeline(self, node)
                for moment, step in zip(line._moments, line._steps):
                    sources += [x for _, x in self.names(moment, step)]
                    sources += [*moment.x, *moment.new_state, *moment.y]
        # A weight's term needs the gradient of whatever is made from it inside a step.
        sources += [x for node in nodes for x in self.inputs(node).values() if x.node]
        route, _ = self.route(sources, nodes)
        return self.sweep(route, {self.loss.key: _seed(self.loss, self.gradient)})

    def route(self, sources: Iterable[Tensor], nodes: list[Node]) -> tuple[Route, set[Hashable]]:
        """The way from `sources` through `nodes`, and the key of each value along it."""
        route, reached = [], {x.key for x in sources}
        for node in nodes:
            if wanted := [i for i, x in self.inputs(node).items() if x.key in reached]:
                route.append((node, wanted))
                reached.update(_keys(node))
        return route, reached

    def route_between(self, weight: Tensor, ends: list[Tensor]) -> tuple[Route, set[Hashable]]:
        """The way from a weight to `ends` that goes through no scan."""
        return self.route([weight], [n for n in history(ends) if n.op not in (compiled, looped)])

    def sweep(self, route: Route, seeds: Gradients) -> Gradients:
        """The gradient of each value on the route."""
        gradients = dict(seeds)
        for node, wanted in reversed(route):
            self._pass_back(node, wanted, gradients, into=gradients)
        return gradients

    def shares(self, nodes: list[Node], keys: set[Hashable]) -> Gradients:
        """What these nodes alone add to the total gradients of `keys`."""
        shares: Gradients = {}
        for node in nodes:
            if wanted := [i for i, x in self.inputs(node).items() if x.key in keys]:
                self._pass_back(node, wanted, self.totals, into=shares)
        return shares

    def _pass_back(self, node: Node, wanted: list[int], known: Gradients, into: Gradients) -> None:
        if arrived := {i: known[key] for i, key in enumerate(_keys(node)) if key in known}:
            node = self.plain(node)
            with switched("anomaly", False), np.errstate(all="ignore"):
                for i, g in apply_rules(node, arrived, wanted, create_graph=False):
                    key = node.inputs[i].key
                    into[key] = into[key] + g if key in into else g


def norms(steps: Array) -> Array:
    """The Euclidean norm of each of `steps`. Nothing is squared, so 1e-275 does not become 0."""
    flat = steps.reshape(len(steps), math.prod(steps.shape[1:]))
    return np.asarray(np.hypot.reduce(flat, axis=1, dtype=np.float64, initial=0))


def _keys(node: Node) -> list[Hashable]:
    return [(node, i) for i in range(len(node.result) if type(node.result) is tuple else 1)]


def _stacked(steps: dict[int, Array], course: Course) -> Array:
    """One array, by time. NaN fills in where a step left a value out, or made it smaller."""
    shapes = {value.shape for value in steps.values()}
    if len(steps) == course.steps and len(shapes) == 1:
        stacked = np.stack([steps[time] for time in range(course.steps)])
    else:
        stacked = np.full((course.steps, *map(max, zip(*shapes))), np.nan)
        for time, value in steps.items():
            stacked[time, *map(slice, value.shape)] = value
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
