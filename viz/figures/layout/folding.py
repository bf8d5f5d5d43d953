"""Decides which parts are drawn, and which are absorbed into the ones that use them.

    before   σ ← add ← (matmul ← (hx, Wᵀ), b)        after   gate ← hx, tagged W and b

Nothing is rewired or lost: an absorbed part keeps its inputs, and labels are written from them.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from minigrad.graph import Kind
from minigrad.viz.common import in_order
from minigrad.viz.figures.parts import CUTTING, Part

MOST_WIRES = 3  # a part has four sides, and its result leaves by one
LONGEST_FORMULA = 6
# d / √(mean(d²) + ε) as people write it, where d is x or x − mean(x), and constants are left out.
_NORM = re.compile(
    r"divide\(d,(add\()?(sqrt|power0\.5)\((add\()?(?P<pooled>mean|sum|divide\(sum)"
    r"\((power2(\.0)?\(d|multiply\(d,d)\)+"
)


def fold(parts: Sequence[Part], recurrent: set[Part], detail: str) -> None:
    """Set `kind`, `absorbed` and `wires`. The `recurrent` parts are those that lead to a state."""
    folder = _Folder(parts)
    for part in parts:
        if part.op == "concat" and not any(x.fixed for x in part.inputs):
            part.kind = "join"
        elif detail == "gates" and not part.fixed:
            folder.fold(part, part in recurrent)

    drawn = [part for part in parts if not part.absorbed and not part.fixed]
    for part in drawn:
        part.wires = _wires(part)
    _bundle_shared_inputs([part for part in drawn if part.kind == "gate"])
    for part in drawn:
        while len(part.wires) > MOST_WIRES:
            part.wires = [Part("bundle", wires=part.wires[:3]), *part.wires[3:]]


def is_activation(part: Part) -> bool:
    unary = part.family is Kind.ELEMENTWISE and len(part.inputs) == 1 and part.op != "negative"
    return (unary and not part.settings) or part.op in ("softmax", "log_softmax")


def _reached(part: Part) -> list[Part]:
    return in_order(part.inputs, lambda x: x.inputs if x.absorbed else [])


def _wires(part: Part) -> list[Part]:
    return [x for x in _reached(part) if not x.absorbed and not x.fixed]


def contents(part: Part) -> list[Part]:
    """The parts that one drawn part stands for, itself last."""
    return [*(x for x in _reached(part) if x.absorbed), part]


def tags(part: Part) -> list[Part]:
    """The constants that a drawn part uses."""
    return [x for x in _reached(part) if x.fixed]


def added(gate: Part) -> list[Part]:
    """The wires that are added to a gate's sum as they are, with no weight."""
    terms = [x for inner in contents(gate) if inner.op == "add" for x in inner.inputs]
    return [x for x in terms if not x.absorbed and not x.fixed]


def _bundle_shared_inputs(gates: list[Part]) -> None:
    """Gates that weigh the same several inputs take them from one bundle of wires."""
    sharing = collections.defaultdict(list)
    for gate in gates:
        sharing[frozenset(gate.wires) - {*added(gate)}].append(gate)
    for shared, group in sharing.items():
        if 1 < len(shared) <= MOST_WIRES and len(group) > 1:
            bundle = Part("bundle", wires=[x for x in group[0].wires if x in shared])
            for gate in group:
                gate.wires = [bundle, *added(gate)]


class _Folder:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.users: dict[Part, set[Part]] = collections.defaultdict(set)
        for part in parts:
            for x in part.inputs:
                self.users[x].add(part)
        self.linear: set[Part] = set()  # the gates that have no activation yet

    def fold(self, part: Part, recurrent: bool) -> None:
        wired = part.wired
        plain = [x for x in wired if x.kind == "op" and self._private(x)]
        if part.op == "multiply" and [x.op for x in wired] == ["delay"] and plain:
            self._make(part, "gate", plain)  # one tap of a convolution
        elif part.op == "matmul" and len(wired) == 1:
            self._make(part, "gate", [])
        elif part.op == "add" and all(x in self.linear and self._private(x) for x in wired):
            self._make(part, "gate", wired)
        elif cut := self._cut_from_linear(part):
            self._make(part, "gate", cut)
        elif inside := self._normalisation(part):
            self._make(part, "norm", inside)
        elif is_activation(part) and wired and (inside := self._sum_with_weights(wired[0])):
            self._make(part, "gate", inside)
        elif part.kind == "op" and part.op not in CUTTING:
            if recurrent:  # only such as exp(a − b), since rails run through the other ops
                plain = [x for x in plain if is_activation(part) and x.op == "subtract"]
            wires = {wire for x in wired for wire in (_wires(x) if x in plain else [x])}
            length = sum(len(contents(x)) for x in plain)
            if length < LONGEST_FORMULA and len(wires) <= MOST_WIRES:
                self._make(part, "op", plain)

    def _make(self, part: Part, kind: str, inside: Sequence[Part]) -> None:
        part.kind = kind
        for x in inside:
            x.absorbed = True
        if kind == "gate" and not is_activation(part):
            self.linear.add(part)

    def _private(self, part: Part) -> bool:
        """Whether nobody would miss this part: it has no name, and one user."""
        return not part.name and len(self.users[part]) == 1

    def _cut_from_linear(self, part: Part) -> list[Part]:
        """One product that is cut up for several gates is drawn as a share of each."""
        if part.kind != "piece" and not _is_slice(part):
            return []
        inside = [part.inputs[0], *part.inputs[0].inputs] if part.kind == "piece" else part.inputs
        whole = inside[-1]
        cuts = all(x.op == "split" or _is_slice(x) for x in self.users[whole])
        return inside if whole in self.linear and cuts and not whole.name else []

    def _sum_with_weights(self, part: Part) -> list[Part]:
        """What an activation absorbs: a sum with a product in it, or the norm of one."""
        if part.kind == "norm" and self._private(part):
            (source,) = _wires(part)
            alone = not source.name and self.users[source] <= {*contents(part)}
            return [part, source] if alone and source in self.linear else []
        inside, others, terms = [], [], [part]
        while terms:
            x = terms.pop()
            if self._private(x) and self._is_weighed(x):
                inside.append(x)
            elif self._private(x) and (x.kind, x.op) == ("op", "add"):
                inside.append(x)
                terms += x.inputs
            elif not x.fixed:
                others.append(x)
        weighed = [x for term in filter(self._is_weighed, inside) for x in _reached(term)]
        clear = len(others) < 2 and not any(x in weighed or x.absorbed for x in others)
        return inside if weighed and clear else []

    def _is_weighed(self, part: Part) -> bool:
        """Whether it is a product with a matrix, or with a diagonal one, as a peephole is."""
        if (part.kind, part.op) != ("op", "multiply"):
            return part in self.linear
        return any(x.is_weight for x in part.inputs) and not any(x.absorbed for x in part.inputs)

    def _normalisation(self, part: Part) -> list[Part]:
        """The inside of x / its size or deviation, or of such a norm times or plus a constant."""
        wired = part.wired
        if part.op in ("multiply", "add") and len(wired) == 1:
            return wired if wired[0].kind == "norm" and self._private(wired[0]) else []
        if part.op != "divide" or len(wired) != 2:
            return []
        return self._norm_of(wired[0].inputs[0] if _is_centred(wired[0]) else wired[0], part)

    def _norm_of(self, x: Part, part: Part) -> list[Part]:
        inside = {part}

        def spelt(p: Part, depth: int = 0) -> str:
            if p is x or depth > 8:
                return "x" if p is x else "…"
            inside.add(p)
            sources = ",".join(spelt(source, depth + 1) for source in p.wired)
            return f"{p.op}{p.settings.get('exponent', '')}({sources})"

        text, others = spelt(part), inside - {part}
        centred = _is_centred(part.inputs[0])
        match = _NORM.fullmatch(re.sub(r"subtract\(x,mean\(x\)\)|\bx\b", "d", text))
        if not match or not all(not p.name and self.users[p] <= inside for p in others):
            return []
        title = "unit length" if match["pooled"] == "sum" else "norm" if centred else "RMS norm"
        part.settings = {"label": title}
        return [*others]


def _is_centred(part: Part) -> bool:
    return part.op == "subtract" and part.inputs[1].op == "mean"


def _is_slice(part: Part) -> bool:
    return part.op == "index" and len(part.inputs) == 1
