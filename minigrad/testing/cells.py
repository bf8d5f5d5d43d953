"""`check_cell`: what must hold of any cell, and the slips that still give a loss that falls."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from hypothesis import Phase, given
from hypothesis import strategies as st

from minigrad.checking import gradcheck, widen
from minigrad.derivatives import pull_back
from minigrad.loops.nesting import flatten, unflatten
from minigrad.loops.scan import scan
from minigrad.modes import eager
from minigrad.tensors import Array, Tensor, as_tensor, tensor
from minigrad.testing.properties import Function, tolerances, unhurried

Labelled = dict[str, Tensor]


def check_cell(
    cell: Function,
    order: int = 1,
    *,
    reference: Function | None = None,
    mixes_rows: bool = False,
    unused: Collection[str] = (),
    **options: Any,
) -> None:
    """Check `cell(input_size, hidden_size, **options)` over generated sizes, weights and states.

    Its gradients through time pass `gradcheck`, and its compiled loop equals the plain one. No row
    of a batch depends on another, unless it `mixes_rows`. Each weight matters, but those named in
    `unused`. A step equals that of `reference`: a cell class with the same weights, or a function
    `(cell, state, x) -> (state, y)` on arrays.
    """

    def holds(input_size: int, hidden_size: int, batch: int, steps: int, seed: int) -> None:
        example = _Example(cell(input_size, hidden_size, **options), input_size, batch, steps, seed)
        gradcheck(example.run, example.leaves, order)
        example.check_compiled()
        if not mixes_rows:
            example.check_rows()
        if isinstance(reference, type):
            example.check_against_cell(reference(input_size, hidden_size, **options))
        elif reference is not None:
            example.check_against_function(reference)

    # Most slips show at once. In a single step, a fault cannot spread to another part of the state.
    holds(3, 4, batch=2, steps=1, seed=0)
    _check_weights_matter(cell(3, 5, **options), 3, 5, unused)
    sizes = st.integers(1, 3)
    examples = given(sizes, st.integers(2, 4), sizes, sizes, st.integers(0, 2**16))
    # The sizes are small as they are, and shrinking would compile the cell over and over.
    unhurried(examples(holds), phases=[Phase.generate], report_multiple_bugs=False)()


class _Example:
    """A cell with random float64 weights, a state near its initial one, and a sequence."""

    def __init__(self, cell: Any, input_size: int, batch: int, steps: int, seed: int) -> None:
        self.cell, self.batch, self.random = cell, batch, np.random.default_rng(seed)
        for weight in cell.parameters():  # a weight that starts at 0 or 1 would hide mistakes
            widen(weight, ExitStack())
            weight.assign(self.random.uniform(-0.8, 0.8, weight.shape))
        self.xs = tensor(self.random.uniform(-2, 2, (steps, batch, input_size)), True)
        parts, nesting = flatten(cell.initial_state(batch))
        self.shifts = [
            tensor(self.random.uniform(0, 0.5, part.shape), requires_grad=True)
            if part.dtype.kind == "f"
            else tensor(np.zeros(part.shape, part.dtype))
            for part in parts
        ]
        # The step's own names, such as C, say more than a position does.
        after = _labelled("state", cell.step(self.state(), self.xs[0])[0])
        self.names = {path: f"{path} ({part.name})" for path, part in after.items() if part.name}
        shifts = self.labelled((unflatten(self.shifts, nesting), None))
        leaves = {f"the initial {label}": shift for label, shift in shifts.items()}
        leaves |= {"xs": self.xs, **dict(cell.named_parameters())}
        self.leaves = {label: x for label, x in leaves.items() if x.requires_grad}

    def state(self) -> Any:
        """Made anew for each run, because an initial state may be learnt."""
        parts, nesting = flatten(self.cell.initial_state(self.batch))
        return unflatten([part + shift for part, shift in zip(parts, self.shifts)], nesting)

    def labelled(self, result: tuple[Any, Any]) -> Labelled:
        parts = _labelled("state", result[0]) | _labelled("y", result[1])
        return {self.names.get(path, path): part for path, part in parts.items()}

    def run(self) -> Labelled:
        return self.labelled(scan(self.cell.step, self.state(), self.xs))

    def gradients(self, outputs: Labelled) -> Labelled:
        loss = sum((y * y).sum() for y in outputs.values() if y.requires_grad)
        return dict(zip(self.leaves, pull_back(as_tensor(loss), [*self.leaves.values()], None)))

    def check_compiled(self) -> None:
        with eager():
            plain = self.run()
            plain_gradients = self.gradients(plain)
        compiled = self.run()
        message = "the compiled loop differs from the plain one in"
        _compare(compiled, plain.values(), message + " {}")
        _compare(
            self.gradients(compiled), plain_gradients.values(), message + " the gradient of {}"
        )

    def check_rows(self) -> None:
        """Each row must give alone what it gives in the batch."""
        state, x = self.state(), self.xs[0]
        together = self.labelled(self.cell.step(state, x))
        singles, nesting = flatten(self.cell.initial_state(1))
        for row in range(self.batch):
            own = [_row(row, part, single) for part, single in zip(flatten(state)[0], singles)]
            alone = self.labelled(self.cell.step(unflatten(own, nesting), x[row : row + 1]))
            _compare(
                alone,
                [_row(row, together[label], single) for label, single in alone.items()],
                "a row depends on the rest of its batch, in {}. Does a softmax, sum or mean run "
                "over axis 0, and not -1? If that is meant, pass mixes_rows=True",
            )

    def check_against_cell(self, other: Any) -> None:
        for weight in other.parameters():
            widen(weight, ExitStack())
        other.load_state_dict(self.cell.state_dict())
        self._check_step(other.step(self.state(), self.xs[0]))

    def check_against_function(self, step: Function) -> None:
        parts, nesting = flatten(self.state())
        state = unflatten([part.numpy() for part in parts], nesting)
        self._check_step(step(self.cell, state, self.xs.numpy()[0]))

    def _check_step(self, expected: Any) -> None:
        own = self.labelled(self.cell.step(self.state(), self.xs[0]))
        theirs = self.labelled(expected)
        if own.keys() != theirs.keys():
            raise AssertionError(f"the step gives {[*own]}, and the reference {[*theirs]}")
        _compare(own, map(theirs.__getitem__, own), "the step differs from the reference in {}")


def _check_weights_matter(cell: Any, inputs: int, hidden: int, unused: Collection[str]) -> None:
    """Find a weight that never gets a gradient, or a gate's share of one that holds several."""
    starts = {weight: weight.numpy() for weight in cell.parameters()}
    reached = {path: np.zeros(weight.shape, bool) for path, weight in cell.named_parameters()}
    for seed in range(20):  # a ReLU passes no gradient on some draws
        example = _Example(cell, inputs, batch=8, steps=1 + seed, seed=seed)
        if seed % 2:  # and a clip may pass it only near the weight's own start
            for weight, start in starts.items():
                weight.assign(weight.numpy() + start)
        with eager():
            gradients = example.gradients(example.run())
        for path in reached:
            reached[path] |= gradients[path].numpy() != 0
        idle = [path for path in reached if path not in unused and _is_idle(reached[path], hidden)]
        if not idle:
            return
    named = " and ".join(f"part of {path}" if reached[path].any() else path for path in idle)
    raise AssertionError(
        f"{named} never affected the state or y. Does another weight or gate stand in its place? "
        f"If that is meant, pass unused={idle}"
    )


def _is_idle(reached: Array, gate_size: int) -> bool:
    """All of it, or a gate's worth of whole rows or columns. Less than that may be a mask."""
    lines = (np.moveaxis(reached, axis, 0) for axis in range(reached.ndim))
    most = max((sum(not line.any() for line in along) for along in lines), default=0)
    return most >= gate_size or (reached.size > 0 and not reached.any())


def _labelled(path: str, nest: Any) -> Labelled:
    """Each tensor by its path, such as state[1] or state.C."""
    if isinstance(nest, dict):
        items = [(f"[{key!r}]", item) for key, item in nest.items()]
    elif isinstance(nest, tuple):
        fields = getattr(nest, "_fields", None)
        items = [(f".{fields[i]}" if fields else f"[{i}]", item) for i, item in enumerate(nest)]
    else:
        return {} if nest is None else {path: as_tensor(nest)}
    return {key: x for step, item in items for key, x in _labelled(path + step, item).items()}


def _row(row: int, whole: Tensor, single: Tensor) -> Tensor:
    """The batch's axis is the one along which a batch of one row is shorter."""
    axes = zip(whole.shape, single.shape)
    return as_tensor(whole[tuple(np.s_[:] if n == m else np.s_[row : row + 1] for n, m in axes)])


def _compare(actual: Labelled, expected: Iterable[Tensor], message: str) -> None:
    pairs = zip(actual.items(), expected, strict=True)
    if wrong := [(label, y, other) for (label, y), other in pairs if not _is_close(y, other)]:
        label, y, other = wrong[0]
        values = f"{label} is\n{y.numpy()}\nand not\n{other.numpy()}"
        labels = ", ".join(label for label, _, _ in wrong)
        raise AssertionError(f"{message.format(labels)}\n{values}")


def _is_close(y: Tensor, other: Tensor) -> bool:
    alike = (y.shape, y.dtype) == (other.shape, other.dtype)
    return alike and np.allclose(y.numpy(), other.numpy(), *tolerances(y), equal_nan=True)
