"""`lax.scan`, with the step rearranged as JAX's best users do by hand.

What does not depend on the state, such as the input's product or a random mask, is computed for
all steps before the loop. What the state does not depend on, such as an output layer, is computed
after it. Work on a state that is a matrix for each row stays inside, where it is in the cache.
"""

import math

import jax
from jax.extend.core import Literal

from . import random


def scan(step, state, xs=None, steps=None, lengths=None):
    if lengths is not None:
        raise NotImplementedError("every row must have all the steps")

    def keyed(state, x, key):
        with random.using(key):
            return step(state, x)

    steps = steps or len(jax.tree.leaves(xs)[0])
    xs = xs, jax.random.split(random.next_key(), steps)
    first = jax.tree.map(lambda x: x[0], xs)
    closed, shapes = jax.make_jaxpr(keyed, return_shape=True)(state, *first)
    jaxpr, start = closed.jaxpr, jax.tree.leaves(state)
    old, new = jaxpr.invars[: len(start)], jaxpr.outvars[: len(start)]
    ys = jaxpr.outvars[len(start) :]
    once, before, inside, after = _phases(jaxpr, old, new)

    fixed = _evaluate(once, dict(zip(jaxpr.constvars, closed.consts)))
    stacked = dict(zip(jaxpr.invars[len(start) :], jax.tree.leaves(xs)))

    def for_all_steps(equations):
        made = _made(equations)

        def one(values):
            known = _evaluate(equations, fixed | dict(zip(stacked, values)))
            return _read(known, made)

        stacked.update(zip(made, jax.vmap(one)([*stacked.values()])))

    def loop(state, values):
        known = _evaluate(inside, fixed | dict(zip([*old, *stacked], [*state, *values])))
        return _read(known, new), _read(known, kept)

    for_all_steps(before)
    wanted = {*ys, *(v for equation in after for v in _inputs(equation))}
    kept = [v for v in [*old, *_made(inside)] if v in wanted]
    last, values = jax.lax.scan(loop, start, [*stacked.values()])
    stacked.update(zip(kept, values))
    for_all_steps(after)
    return jax.tree.unflatten(jax.tree.structure(shapes), [*last, *_read(stacked, ys)])


def _phases(jaxpr, old, new):
    """The step's equations in four lists: once, before the loop, inside it, and after it."""
    matrix = max((v.aval.size for v in old if v.aval.ndim > 2), default=math.inf)
    varying, recurrent = set(jaxpr.invars), set(old)

    def on_a_matrix(equation):
        values = [*equation.outvars, *varying.intersection(_inputs(equation))]
        return any(v.aval.size >= matrix for v in values)

    once, before, rest = [], [], []
    for equation in jaxpr.eqns:
        if varying.isdisjoint(_inputs(equation)):
            once.append(equation)
            continue
        varying.update(equation.outvars)
        if recurrent.isdisjoint(_inputs(equation)) and not on_a_matrix(equation):
            before.append(equation)
        else:
            recurrent.update(equation.outvars)
            rest.append(equation)

    needed, inside, after = set(new), [], []
    for equation in reversed(rest):
        if needed.isdisjoint(equation.outvars) and not on_a_matrix(equation):
            after.insert(0, equation)
        else:
            needed.update(_inputs(equation))
            inside.insert(0, equation)
    return once, before, inside, after


def _inputs(equation):
    return [v for v in equation.invars if not isinstance(v, Literal)]


def _made(equations):
    return [v for equation in equations for v in equation.outvars]


def _read(known, variables):
    return [v.val if isinstance(v, Literal) else known[v] for v in variables]


def _evaluate(equations, known):
    for equation in equations:
        primitive, inputs = equation.primitive, _read(known, equation.invars)
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        known.update(zip(equation.outvars, results if primitive.multiple_results else [results]))
    return known
