"""Each pass does what its docstring shows. That results stay right is tested on generated cells."""

from collections import Counter

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.memory import Outer, Product
from minigrad.compiler.passes.derive import pullback, to_save
from minigrad.compiler.passes.expand import expand
from minigrad.compiler.passes.fuse import Map
from minigrad.compiler.passes.hoist import hoist
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.rows import Role, one_row
from minigrad.compiler.passes.slices import split_slices
from minigrad.compiler.schedule import Cost, schedule
from minigrad.models import LSTM
from minigrad.tracing.plain_loop import Course
from minigrad.tracing.program import Spec
from minigrad.tracing.rewriting import makers, trace
from minigrad.tracing.tracer import record

FLOAT = np.dtype(float)


def floats(*shapes):
    return [Spec(shape, FLOAT) for shape in shapes]


def op_names(program):
    return Counter(instruction.op.name for instruction in program.instructions)


def ones(*shape):
    return mg.tensor(np.ones(shape))


def test_tracing_drops_repeats_and_dead_code():
    program = trace(lambda x: [[mg.exp(x), mg.tanh(x) * mg.tanh(x)][1]], floats((3,)))
    assert op_names(program) == {"tanh": 1, "multiply": 1}


def test_hoist_moves_lookups_and_fixed_work_but_not_a_transpose():
    a, E, W = ones(3), ones(9, 3), ones(3, 3)
    specs = [*floats((2, 3)), Spec((2,), np.dtype(int))]
    program, _ = record(lambda h, token: [mg.sigmoid(a) * (h @ W.T) + E[token]], specs)
    before, step, _ = hoist(program, states=1)
    assert op_names(before).keys() == {"sigmoid", "index"}
    assert op_names(step).keys() == {"transpose", "matmul", "multiply", "add"}


def test_rows_tells_a_mask_from_a_bias_when_the_batch_equals_the_width():
    mask, b, W = ones(4, 4), ones(4), ones(4, 4)
    program, _ = record(lambda h: [h * mask @ W + b], floats((4, 4)))
    row = one_row(program, 1, False, FLOAT)
    assert row.roles == (Role.STATE, Role.BY_ROW, Role.SHARED, Role.SHARED)
    assert (row.batch, row.step.specs[row.step.outputs[0]].shape) == (4, (1, 4))


@pytest.mark.parametrize(
    "mixing",
    [
        lambda h: h - h.mean(axis=0),
        lambda h: h @ h.T,
        lambda h: h.T,
        lambda h: ones(4, 4) @ h,
        lambda h: h[::-1],
        lambda h: h + h.sum(axis=1),
        lambda h: h.reshape(2, 8).reshape(4, 4),
        lambda h: mg.concat([h, h])[2:6],
    ],
)
def test_rows_that_are_mixed_stay_together(mixing):
    program, _ = record(lambda h: [mixing(h)], floats((4, 4)))
    assert one_row(program, 1, False, FLOAT).batch is None


def test_slices_become_one_split():
    program = trace(lambda z: [z[:, :2] * z[..., 2:4], z[:, 2:]], floats((1, 6)))
    assert op_names(split_slices(program)) == {"split": 1, "multiply": 1, "concat": 1}


def test_products_are_merged_by_what_they_multiply():
    def step(h, x, *weights):
        return [mg.concat([h, x], 1) @ W.T for W in weights]

    program = trace(step, floats((1, 3), (1, 2), *[(3, 5)] * 4))
    merged, matrices = merge_products(
        program, (Role.STATE, Role.SEQUENCE, *[Role.SHARED] * 4), FLOAT
    )
    assert op_names(merged) == {"matmul": 2, "split": 2, "add": 4}
    assert [matrix.shape for matrix in matrices] == [(3, 12), (2, 12)]


def test_derive_saves_what_is_costly_and_recomputes_the_rest():
    program = trace(lambda h, x: [mg.tanh(mg.sigmoid(h.sum(1) + h) * x)], floats((1, 3), (1, 3)))
    backward = pullback(program, [True, False], [0])
    assert backward.reached == [0]
    assert [makers(program)[slot].op.name for slot in to_save(program, 1, backward)] == ["sigmoid"]


def test_expand_leaves_only_small_ops():
    program = trace(lambda x: [mg.softmax(x).mean(-1), mg.softplus(x)], floats((1, 3)))
    assert op_names(expand(program)).keys().isdisjoint({"softmax", "mean", "softplus"})


def test_an_lstm_step_is_one_product_and_one_loop_of_arithmetic():
    y, _ = LSTM(3, 5)(np.ones((2, 2, 3)))
    kernel = y.node.settings["run"].plan.kernel
    forward, backward = kernel.forward.stages, kernel.backward((False, False, True)).loop.stages

    def kinds(stage):
        return [
            type(w) for w in stage if not isinstance(w, Map) or any(a.op for a in w.assignments)
        ]

    assert (kinds(forward.before), kinds(forward.step)) == ([Product], [Product, Map])
    assert (kinds(backward.step), set(kinds(backward.after))) == ([Map, Product], {Outer})
    assert len(kernel.directions.saved) == 6  # h, C and the gates; tanh(C) is computed again
    (arithmetic,) = (w for w in backward.step if isinstance(w, Map) and len(w.assignments) > 9)
    assert len(arithmetic.stored) == 5  # the gates' gradients, in place for the product, and C's


def test_the_schedule_skips_padding():
    course = Course(states=1, sequences=1, steps=3, lengths=np.array([3, 1, 2]))
    _, starts, entries, rows = schedule(course, 3, Cost(1, 1)).tables
    assert rows.tolist() == [0, 2, 1, 0, 2, 1, 0, 2, 0]
    assert (entries[3:] // 3).tolist() == [0, 0, 0, 1, 1, 2]
    assert starts.tolist() == [[3, 0, 3, 6, 8, 9]]
