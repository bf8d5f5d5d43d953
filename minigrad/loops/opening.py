"""A twin of a recorded graph, in which each compiled program has been run op by op."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad import ops
from minigrad.graph import Node, history, serials
from minigrad.loops.compiled import Part, call_op
from minigrad.loops.scan import compile_scans
from minigrad.modes import switched
from minigrad.tensors import Notes, Tensor, Value, wrap
from minigrad.tracing.plain_loop import StepRecord, loop_end
from minigrad.tracing.program import Instruction, Rewriter
from minigrad.tracing.scans import stretch

LONG = 200  # from this many steps on, `ends_only` saves more time than it costs


class Opened:
    """The twins have the recorded values and the names, and no hooks."""

    @switched("grad", True)
    @switched("anomaly", False)
    @np.errstate(all="ignore")
    def __init__(self, outputs: Sequence[Tensor], rewriter: Rewriter | None = None) -> None:
        self._twins: dict[Hashable, Tensor] = {}
        self._calls: dict[object, list[Value]] = {}  # the outputs of each program that was run
        self._rewriter = rewriter
        self._recorded = history(outputs)
        self._picks = _changing_picks(self._recorded)
        self._starts: list[int] = []  # for each of those, the serial from which its twins count
        for node in self._recorded:
            self._starts.append(next(serials))
            for i, y in enumerate(self._open(node)):
                self._twins[node, i] = y
                if node.notes and i in node.notes and isinstance(y, Tensor):
                    y.notes.name = node.notes[i].name or y.name
        self.outputs: list[Tensor] = [*map(self.twin, outputs)]
        self.nodes = history(self.outputs)

    def twin(self, x: Value) -> Value:
        return self._twins.get(x.key, x) if isinstance(x, Tensor) else x

    def _open(self, node: Node) -> Sequence[Value]:
        for x, value in zip(node.inputs, node.values):
            is_leaf = isinstance(x, Tensor) and x.node is None
            if is_leaf and (x not in self._twins or self._twins[x]._value is not value):
                self._twins[x] = wrap(value, x.tracked)
                self._twins[x].leaf_notes = Notes(x.name)
        inputs = [*map(self.twin, node.inputs)]

        if node.op is call_op:
            program = node.settings["function"].program
            whole = Part(node, program, [*range(len(program.outputs))])
            call, program, own = node.settings.get("part", whole)
            # A scan with a `batch` is part of a derivative, which nobody wrote.
            if call not in self._calls and not any(e.get("batch") for e in program.instructions):
                with switched("named", []):  # so that ops which need no gradient leave nodes too
                    given = inputs[: len(program.inputs)]
                    self._calls[call] = program(*given, rewriter=self._rewriter)
            if call in self._calls:
                return [self._calls[call][i] for i in own]
        if node in self._picks:  # as an input, the integer may change from step to step
            items = zip(ops.numpy_key(node.settings["key"]), self._picks[node])
            key = tuple(np.array(k) if changes else k for k, changes in items)
            with switched("named", []):
                return [inputs[0][key]]
        settings = self._moved(node.settings) if node.op is loop_end else node.settings
        twin = Node(node.op, inputs, node.values, settings, node.result, node.needs_grad)
        return outputs_of(twin)

    def _moved(self, facts: dict[str, Any]) -> dict[str, Any]:
        """What a plain loop says of itself, said of its twin."""

        def start(since: int) -> int:
            return self._starts[bisect.bisect_left(self._recorded, since, key=serial_of)]

        def moved(record: StepRecord) -> StepRecord:
            parts = record.carried, record.state, record.x, record.new_state, record.y
            twins: list[Any] = [[*map(self.twin, part)] for part in parts]
            twins.append([(name, self.twin(value)) for name, value in record.named])
            return StepRecord(record.time, start(record.since), *twins)

        return facts | {
            "since": start(facts["since"]),
            "given": [*map(self.twin, facts["given"])],
            "records": [*map(moved, facts["records"])],
        }


def _changing_picks(nodes: list[Node]) -> dict[Node, list[bool]]:
    """Those like `p[target]`, with a new p and a new integer each time; and which items change."""
    picks = [node for node in nodes if node.op is ops.index_op and len(node.inputs) == 1]
    uses = Counter(node.inputs[0].key for node in picks)
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in picks:
        if (x := node.inputs[0]).node and uses[x.key] == 1:
            pattern = (int if type(k) is int else k for k in node.settings["key"])
            alike[x.node.op, x.shape, *pattern].append(node)
    found: dict[Node, list[bool]] = {}
    for group in alike.values():
        changes = [len({*items}) > 1 for items in zip(*(node.settings["key"] for node in group))]
        found |= dict.fromkeys(group if len(group) > 2 and any(changes) else (), changes)
    return found


def serial_of(node: Node) -> int:
    return node.serial


def keys_of(node: Node) -> list[Hashable]:
    return [(node, i) for i in range(len(node.result) if type(node.result) is tuple else 1)]


def outputs_of(node: Node) -> tuple[Tensor, ...]:
    made = node.outputs(bool(node.needs_grad) and node.op.differentiable)
    return made if type(made) is tuple else (made,)


def ends_only(instruction: Instruction, operands: list[Value]) -> Value:
    """A rewriter, with which a long scan leaves records of its first and last three steps only."""
    scan, steps = instruction.get("scan"), instruction.get("steps")
    if not scan or steps < LONG or scan.totals:
        return None
    since, order = next(serials), -1 if scan.reverse else 1
    states, xs, constants, lengths = scan.given(operands)
    given, records, ys = states + xs, [], []
    for start, stop in [*itertools.pairwise([0, 3, steps - 3, steps])][::order]:
        if start == 3:
            middle = instruction._replace(settings=(("scan", scan), ("steps", stop - start)))
            left = [ops.clip(each - start, 0, stop - start) for each in lengths]
            results = compile_scans(middle, states + [x[3:-3] for x in xs] + constants + left)
        else:
            results = stretch(scan, states + xs + constants + lengths, start, stop, steps=steps)
            records += [
                replace(r, time=start + r.time) for r in results[0].node.settings["records"]
            ]
        states, made, _ = scan.made(results)
        ys.append(made)
    facts = {"since": since, "given": given, "records": records, "reverse": scan.reverse}
    rows = np.asarray(ops.detach(lengths[0])) if lengths else None
    return loop_end(
        *states, *map(ops.concat, zip(*ys[::order])), steps=steps, lengths=rows, **facts
    )
