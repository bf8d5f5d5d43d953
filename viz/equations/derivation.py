"""Decides which values of a step get a line, and reads the lines off its program.

There is no calculus here. Each such value passes through an op that only says its symbol, and whose
rule says the gradient's. So the engine's derivative of the step comes with its lines marked.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.custom import CustomOp
from minigrad.graph import Kind, Op
from minigrad.loops.loop import is_total, is_weight
from minigrad.random import uniform_op
from minigrad.tensors import Tensor, Value, as_tensor
from minigrad.tracing.axes import resized
from minigrad.tracing.derivatives import vjp
from minigrad.tracing.program import Instruction, Program, ScanSpec, Spec
from minigrad.tracing.rewriting import trace
from minigrad.tracing.rows import find_rows
from minigrad.tracing.tracer import CannotTrace
from minigrad.viz.common import in_order
from minigrad.viz.equations import terms
from minigrad.viz.equations.symbols import Symbol, Symbols
from minigrad.viz.equations.terms import Term, term
from minigrad.viz.equations.translating import constant, translated

Line = tuple[Symbol, Term]

SIGNS = {"negative", "transposed", "spread", "diag"}  # never worth a letter
ARRANGEMENTS = SIGNS | {"vector", "index"}
BRIEF, LONG = 8, 60  # symbols and ops in one expression
SPARE, DATA = "auvpqrsemgjkwzdφψξζηρμν", "cdk"

symbol_op: Op = Op(
    "symbol",
    Kind.ELEMENTWISE,
    lambda x, symbol: x,
    lambda g, y, x, symbol: symbol_op(g, symbol=symbol.after("δ")),
)


class Wish(NamedTuple):
    """For a symbol like the `name`, or failing that, one of the `letters`."""

    name: str | None
    letters: str
    timed: bool = True


class Derivation:
    """The lines of one loop. `operands` are the scan's: tensors, whose names count, and numbers."""

    def __init__(self, scan: ScanSpec, operands: Sequence[Value], gradients: bool) -> None:
        for i in reversed(range(scan.states)):
            if rest := _without_total(scan, i, operands):
                scan, operands = rest, [*operands[:i], *operands[i + 1 :]]
        self.scan, self.letters = scan, dict[Term, Symbol]()
        self._name_step(operands)
        self._drop_batch()
        self.inputs = [*map(_input, self._given, self.step.specs_of(self.step.inputs))]
        self.inputs[: scan.states] = [terms.shifted(x, -1) for x in self.inputs[: scan.states]]
        self._name_shared()
        values, self.forward = _read(self.step, self.inputs)
        self.backward: list[Line] = []
        self._carried: list[Term] = []
        if gradients:
            self._differentiate(operands, values)
        self._letter_the_rest()

    def _name_step(self, operands: Sequence[Value]) -> None:
        """Mark each named value, state and output, and find a symbol for each input."""
        scan, step = self.scan, self.scan.step
        # A state's new value has the symbol of its old one.
        old = {y: x for x, y in zip(step.inputs[: scan.states], step.outputs) if y in step.makers}
        wishes = _wishes(scan, operands)
        self.symbols = Symbols(wish.name for wish in wishes.values())
        named_first = sorted(wishes.keys() - old, key=lambda slot: (not wishes[slot].name, slot))
        found = {slot: self.symbols.new(*wishes[slot]) for slot in named_first}
        for slot in step.slots_read.intersection(found):
            if wishes[slot] == (None, DATA, False):
                self.symbols.key[found[slot].at()] = "given from before the loop"
        found |= {y: found[x] for y, x in old.items()}

        self._given: list[Any] = [found.get(slot, x) for slot, x in zip(step.inputs, operands)]
        marks = {slot: found[slot] for slot in step.makers if slot in found}
        self.outputs: list[Symbol] = self._given[: scan.states]
        for slot in step.outputs[scan.states :]:
            self.outputs.append(marks.get(slot) or self.symbols.new(None, "oyz", True))
        self.step = _marked(step, marks, self.outputs)

    def _drop_batch(self) -> None:
        scan = self.scan._replace(step=self.step, ragged=False, totals=0)
        xs = self.step.slots_read.intersection(scan.given(self.step.inputs)[1])
        xs = {x for x in xs if self.step.specs[x].shape}
        if (rows := find_rows(scan)) and all(rows.axes.get(x) == 0 for x in xs):
            self.step = resized(self.step, rows.axes, rows.batch, 1)

    def _name_shared(self) -> None:
        """Mark the values that are used twice, so that their gradients get lines too."""
        values, lines = _read(self.step, self.inputs)
        slots = {x: slot for slot, x in reversed(values.items())}
        shared = [x for x in _shared([x for _, x in lines], strict=True) if x in slots]
        self.step = _marked(self.step, {slots[x]: self._letter(x) for x in shared}, [])

    def _letter(self, x: Term) -> Symbol:
        leaves = _in_order([x])
        timed = any(y.op == "shifted" or (y.op == "symbol" and y.detail.timed) for y in leaves)
        return self.symbols.new(None, "AUVPQRMGKZ" if len(x.shape) > 1 else SPARE, timed)

    def _differentiate(self, operands: Sequence[Value], values: dict[int, Term]) -> None:
        step, states = self.step, self.scan.states
        flags = [getattr(x, "requires_grad", False) for x in operands[: len(step.inputs)]]
        flags[:states] = [step.specs[slot].kind == "f" for slot in step.inputs[:states]]
        ys = {symbol: i for i, symbol in enumerate(self.outputs) if i >= states}
        given = [
            i for i in (*ys.values(), *range(states)) if step.specs[step.outputs[i]].kind == "f"
        ]
        marked = [y for y, each in step.makers.items() if each.op is symbol_op]
        known = (*step.inputs, *marked)
        program, reached = vjp(step, tuple(flags), tuple(given), known)

        def read(carried: dict[int, Term]) -> tuple[dict[int, Term], list[Line]]:
            seeds = []
            for i in given:
                shape = values[step.outputs[i]].shape
                outside = term("symbol", [], shape, self.outputs[i].after("∂L_t/∂"))
                later = terms.shifted(carried[i], 1) if i in carried else terms.number(0, shape)
                seeds.append(later if i < states else outside)
            found, lines = _read(program, [*(values[slot] for slot in known), *seeds])
            return {i: found[slot] for i, slot in zip(reached, program.outputs)}, lines

        # What a step hands back is written in δs, so a first reading finds it whatever comes in.
        found, self.backward = read(read({})[0])
        self._carried = [g for i, g in found.items() if i < states]
        for i, g in found.items():
            if i >= states + self.scan.sequences:
                weight = self._given[i].after("∂L/∂")._replace(timed=False)
                self.backward.append((weight, term("total", [g], g.shape)))
            elif i >= states:
                self.backward.append((self._given[i].after("δ"), g))

    def _letter_the_rest(self) -> None:
        """Give a line to whatever else is used twice, before its first use."""
        roots = [x for _, x in self.forward + self.backward] + self._carried
        shared = {*_shared(roots, strict=False)}

        def with_letters(lines: Iterable[tuple[Symbol | None, Term]]) -> Iterable[Line]:
            for symbol, root in lines:
                for x in _in_order([root]):
                    if x in shared and x not in self.letters:
                        self.letters[x] = symbol if x is root and symbol else self._letter(x)
                        yield self.letters[x], x
                if symbol and self.letters.get(root) != symbol:
                    yield symbol, root

        self.forward = [*with_letters(self.forward)]
        timed = [line for line in self.backward if line[0].timed]
        totals = self.backward[len(timed) :]
        self.backward = [*with_letters([*timed, *((None, g) for g in self._carried), *totals])]
        self._name_blocks(_in_order(roots))

    def _name_blocks(self, every: list[Term]) -> None:
        """W_fh is the columns of W_f that multiply h, in W_f [h, x]."""
        self.blocks: list[Line] = []
        for product in every:
            if product.op != "dot" or [x.op for x in product.args] != ["symbol", "vector"]:
                continue
            matrix, joined = product.args
            for span, x in terms.spans(joined):
                x = x.detail[0] if x.op == "shifted" else x
                key = f":, {terms.slice_text(span, *joined.shape)}"
                block = term("index", [matrix], product.shape + x.shape, key)
                if x.op == "symbol" and block in every and block not in self.letters:
                    below = matrix.detail.below + re.sub("[^A-Za-z]", "", x.detail.letter)
                    self.letters[block] = self.symbols.new(
                        None, matrix.detail.letter, matrix.detail.timed, below
                    )
                    self.blocks.append((self.letters[block], block))


def _wishes(scan: ScanSpec, operands: Sequence[Value]) -> dict[int, Wish]:
    """For each slot that gets a symbol: draws, named values, and the inputs but for numbers."""
    step, names = scan.step, dict(scan.step.names)
    wishes = {y: Wish(None, "ε") for y, by in step.makers.items() if by.op is uniform_op}
    wishes |= {y: Wish(name, SPARE) for y, name in names.items() if y in step.makers}
    for i, (slot, x) in enumerate(zip(step.inputs, operands)):
        name = names.get(slot, getattr(x, "name", None))
        if i < scan.states:
            first, new = re.sub("_?0$", "", name or ""), step.outputs[i]  # h0 is the first h
            wishes[slot] = Wish(names.get(new, first) if new in step.makers else first, "srqp")
        elif i < scan.states + scan.sequences:
            wishes[slot] = Wish(name, "xuvw")
        elif isinstance(x, Tensor) and (name or x.shape or x.requires_grad):
            wishes[slot] = Wish(name, "wbW"[min(x.ndim, 2)] if is_weight(x) else DATA, timed=False)
    return wishes


def _without_total(scan: ScanSpec, i: int, operands: Sequence[Value]) -> ScanSpec | None:
    """If state i only adds up a loss over steps and rows, the scan that outputs what it summed."""
    step = scan.step
    old, new = step.inputs[i], step.outputs[i]
    if step.specs[old].shape or old in step.outputs or not is_total(step, old, new):
        return None
    constants = scan.given([*zip(step.inputs, operands)])[2]
    scalars, summed = {new}, list[int]()
    scalars.update(slot for slot, x in constants if not (np.ndim(x) or as_tensor(x).tracked))
    for each in reversed(step.instructions):
        if not scalars.isdisjoint(each.outputs):
            floats = [x for x in each.inputs if step.specs[x].kind == "f" and x != old]
            scalars.update(x for x in floats if not step.specs[x].shape and x in step.makers)
            summed += (x for x in floats if x not in scalars)
    if scan.states == 1 or not any(step.specs[x].shape for x in summed):
        return None
    inputs = tuple(x for x in step.inputs if x != old)
    outputs = (*(y for y in step.outputs if y != new), *summed)
    kept = tuple(each for each in step.instructions if each is not step.makers[new])
    names = tuple(pair for pair in step.names if pair[0] not in scalars)
    return scan._replace(
        step=Program(step.specs, inputs, kept, outputs, names), states=scan.states - 1
    )


def _input(given: Value, spec: Spec) -> Term:
    if isinstance(given, Symbol):
        return term("symbol", [], spec.shape, given)
    return constant(as_tensor(given).numpy())


def _marked(step: Program, marks: dict[int, Symbol], outputs: Sequence[Symbol]) -> Program:
    """The step with its symbols said. Each of the first outputs gets its own, of `outputs`."""

    def marking(each: Instruction, operands: list[Value]) -> Value:
        pairs = zip(_run(each, operands), map(marks.get, each.outputs))
        return [symbol_op(y, symbol=symbol) if symbol else y for y, symbol in pairs]

    def marked(*inputs: Value) -> list[Value]:
        values = step.evaluate(inputs, marking)
        results = [values[slot] for slot in step.outputs]
        for i, symbol in enumerate(outputs):
            if marks.get(step.outputs[i]) != symbol:
                results[i] = symbol_op(results[i], symbol=symbol)
        return results + [values[slot] for slot in marks]  # a name is shown even if it is not used

    return trace(marked, step.specs_of(step.inputs))


def _run(each: Instruction, operands: list[Value]) -> Sequence[Value]:
    """A user's op is looked into if it can be. If not, it stays a function of its operands."""
    if isinstance(op := each.op, CustomOp):
        with contextlib.suppress(CannotTrace):
            if all(Spec.of(x).kind != "-" for x in operands):
                return each.run(*operands)
        kind = Kind.ELEMENTWISE if isinstance(op.original, np.ufunc) else None
        each = each._replace(op=Op(op.name, kind, op.forward, *op.rules))
    return each.run(*operands)


def _read(program: Program, inputs: Sequence[Term]) -> tuple[dict[int, Term], list[Line]]:
    """The term of each slot, and a line for each symbol that is said."""
    lines = []

    def reading(each: Instruction, xs: list[Term]) -> list[Term]:
        if each.op is not symbol_op:
            return translated(each, xs, program.specs)
        lines.append((each.get("symbol"), xs[0]))
        return [term("symbol", [], xs[0].shape, each.get("symbol"))]

    return program.evaluate(inputs, reading), lines


def _in_order(roots: Sequence[Term]) -> list[Term]:
    """All the terms in these, each after its parts."""
    return in_order(roots, lambda x: x.args)


def _shared(roots: Sequence[Term], strict: bool) -> list[Term]:
    """The terms that are long, or used twice and either one of the roots or not brief.

    δf ⊙ f ⊙ (1 − f) is brief. If `strict`, only what computes nothing is, such as [h, x].
    """
    every = _in_order(roots)
    uses = Counter([*roots, *(x for user in every for x in user.args)])
    for x in reversed(every):
        if x.op in SIGNS:
            uses[x.args[0]] += uses[x] - 1

    shared = []
    inside: dict[Term, list[Term]] = {}  # what is written where a term is used
    for x in every:
        parts = inside[x] = [x, *(y for arg in x.args for y in inside[arg])]
        symbols = {y for y in parts if len(inside[y]) == 1 and y.op != "number"}
        computes = any(y.op not in ARRANGEMENTS for y in parts if len(inside[y]) > 1)
        is_brief = len(symbols) <= 2 and len(parts) <= BRIEF and not (strict and computes)
        is_reused = uses[x] > 1 and (x in roots or not is_brief)
        if x.args and x.op not in (*SIGNS, "total") and (is_reused or len(parts) > LONG):
            shared.append(x)
            inside[x] = [x]
    return shared
