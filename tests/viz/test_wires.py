"""A reader can follow each wire with a finger, in the direction that time runs."""

import itertools
import math

import numpy as np
import pytest
from drawn import Drawn
from generated import GeneratedCell

import minigrad as mg
from minigrad import viz
from minigrad.models import GRU, LSTM, LSTMCell, RNNCell

X = np.ones((1, 2, 3), np.float32)


def generated(*names):
    moves = tuple((name, 0, 1 + i) for i, name in enumerate(names))
    step, state, xs, _ = GeneratedCell(moves, states=2, steps=1).build()
    return mg.scan(step, state, xs)


MODELS = {
    "lstm": lambda: LSTM(3, 4)(X),
    "gru": lambda: GRU(3, 4, bidirectional=True)(X),
    "tangle": lambda: generated("mix", "extremes", "gates"),
}


def point(text):
    return tuple(map(float, text.split(",")[-2:]))


def line(wire):
    """Its ends and corners, with the tip of the arrow last."""
    points = sorted(wire.attr["pos"].split(), key=lambda text: text.startswith("e,"))
    return [*map(point, points)]


@pytest.fixture(scope="module", params=itertools.product(MODELS, ["gates", "ops"]), ids=" ".join)
def drawn(request):
    name, detail = request.param
    return Drawn(viz.draw(MODELS[name](), detail=detail))


def test_wires_of_different_values_may_cross_but_never_join(drawn):
    for a, b in itertools.permutations(drawn.wires, 2):
        if a[0] != b[0] and a[0] != b[1] and a[1] != b[0]:
            for corner, (start, end) in itertools.product(line(a), itertools.pairwise(line(b))):
                detour = math.dist(start, corner) + math.dist(corner, end) - math.dist(start, end)
                assert detour > 1e-6, (a, b, corner)


def test_an_arrowhead_has_room_after_the_last_bend(drawn):
    for wire in drawn.wires:
        if wire.attr["pos"].startswith("e,"):
            *_, bend, base, tip = dict.fromkeys(line(wire))
            assert math.dist(bend, tip) > math.dist(base, tip), wire


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradients_arrows_run_against_time(reverse):
    cell = LSTMCell(3, 4)
    _, y = mg.scan(cell.step, cell.initial_state(2), np.tile(X, (2, 1, 1)), reverse=reverse)
    drawn = Drawn(viz.draw(y.sum(), gradients=True))
    backward = [edge for edge in drawn.graph.edges() if "backward" in edge.attr["class"]]
    arrows = [line(edge) for edge in backward if edge.attr["pos"].startswith("e,")]
    assert {arrow[-1][0] > arrow[0][0] for arrow in arrows} == {reverse}


@pytest.mark.parametrize("reverse", [False, True])
def test_a_state_has_an_arrowhead_only_after_the_last_step(reverse):
    cell = RNNCell(3, 4)
    output = mg.scan(cell.step, cell.initial_state(2), np.tile(X, (3, 1, 1)), reverse=reverse)
    drawn = Drawn(viz.draw(output))
    rail = sorted((w for w in drawn.wires if w[1].attr["kind"] == "state"), key=line)
    heads = [wire.attr["pos"].startswith("e,") for wire in rail]
    assert heads == [reverse, False, not reverse]


def test_dots_mark_where_a_wire_forks_to_the_four_gates():
    drawn = Drawn(viz.draw(LSTM(3, 4)(X)))
    points = [node for node in drawn.graph.nodes() if node.attr["shape"] == "point"]
    dots = {point(node.attr["pos"]) for node in points if node.attr["style"] != "invis"}
    to_gates = [line(wire) for wire in drawn.wires if wire[1].attr["kind"] == "gate"]
    assert len(dots.intersection(itertools.chain(*to_gates))) == 3


def test_a_reversed_cell_reads_from_right_to_left():
    def gates_from_the_left(reverse):
        cell = LSTMCell(3, 4)
        output = mg.scan(cell.step, cell.initial_state(2), X, reverse=reverse)
        drawn = Drawn(viz.draw(output))
        gates = sorted(drawn.of_kind("gate"), key=lambda gate: point(gate.attr["pos"]))
        return [gate.attr["tooltip"][0] for gate in gates]

    assert gates_from_the_left(True) == gates_from_the_left(False)[::-1] == [*"ocif"]
