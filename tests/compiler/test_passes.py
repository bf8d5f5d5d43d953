"""Each pass does what its docstring shows. That results stay right is tested on generated cells."""

from collections import Counter

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.passes.checkpoint import in_stretches
from minigrad.compiler.passes.expand import expand
from minigrad.compiler.passes.hoist import run_hoisted
from minigrad.compiler.passes.products import merge_products
from minigrad.compiler.passes.promote import promoter
from minigrad.compiler.passes.slices import split_slices
from minigrad.compiler.statements import Map, Product
from minigrad.models import LSTM
from minigrad.tracing.derivatives import to_save, vjp
from minigrad.tracing.program import ScanSpec, Spec
from minigrad.tracing.rewriting import rewrite, trace
from minigrad.tracing.rows import by_rows, find_rows
from minigrad.tracing.scans import scan_op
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


def test_a_literal_keeps_the_sign_of_each_zero():
    program = trace(lambda x: [x * np.array([0.0, -0.0])], floats((2,)))
    assert np.signbit(program(ones(2))[0].numpy()).tolist() == [False, True]


def scan_in(program):
    (scan,) = (each.get("scan") for each in program.instructions if each.op is scan_op)
    return scan


def test_promote_leaves_each_op_one_dtype():
    specs = [Spec((3,), np.dtype("f4")), Spec((3,), np.dtype(bool))]
    program = trace(lambda x, mask: [x * 0.5 * mask], specs)
    program = rewrite(program, promoter(program))
    products = [each for each in program.instructions if each.op is mg.multiply]
    assert {spec for each in products for spec in program.specs_of(each.inputs)} == {
        Spec((3,), np.dtype("f4")),
        Spec((), np.dtype("f4")),
    }


def test_checkpoint_cuts_a_scan_into_stretches():
    scan = ScanSpec(trace(lambda h, x: [h * x, h], floats((), ())), 1, 1, checkpoint=True)
    program = trace(lambda *given: scan_op(*given, scan=scan, steps=100), floats((), (100,)))
    assert op_names(rewrite(program, in_stretches)) == {"scan": 10, "index": 10, "concat": 1}


def test_hoist_moves_what_no_step_changes():
    step = trace(lambda h, a, W: [mg.sigmoid(a) * (h @ W.T)], floats((2, 3), (3,), (3, 3)))
    specs = step.specs_of(step.inputs)
    program = trace(lambda *given: run_hoisted(ScanSpec(step, 1, 0), given, steps=2), specs)
    assert op_names(program).keys() == {"sigmoid", "transpose", "scan"}
    assert op_names(scan_in(program).step).keys() == {"matmul", "multiply"}


def test_rows_tells_a_mask_from_a_bias_when_the_batch_equals_the_width():
    specs = floats((4, 4), (4, 4), (4, 4), (4,))
    step = trace(lambda h, mask, W, b: [h * mask @ W + b], specs)
    scan = scan_in(trace(lambda *given: by_rows(ScanSpec(step, 1, 0), given, 2, scan_op), specs))
    assert scan.by_row == (True, False, False)
    assert scan.step.specs[scan.step.outputs[0]].shape == (1, 4)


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
    assert find_rows(ScanSpec(program, 1, 0)) is None


def test_slices_become_one_split():
    program = trace(lambda z: [z[:, :2] * z[..., 2:4], z[:, 4:]], floats((1, 6)))
    assert op_names(split_slices(program)) == {"split": 1, "multiply": 1}


def test_products_are_merged_by_what_they_multiply():
    def step(h, x, *weights):
        return [mg.concat([h, x], 1) @ W for W in weights]

    program = trace(step, floats((1, 3), (1, 2), *[(5, 3)] * 4))
    merged = merge_products(program, program.inputs[2:])
    products = [each for each in merged.instructions if each.op is mg.matmul]
    assert [merged.specs[each.inputs[1]].shape for each in products] == [(3, 12), (2, 12)]
    assert op_names(merged)["add"] == 4


def test_a_derivative_saves_what_is_costly_and_recomputes_the_rest():
    program = trace(lambda h, x: [mg.tanh(mg.sigmoid(h.sum(1) + h) * x)], floats((1, 3), (1, 3)))
    assert vjp(program, (True, False), (0,), program.inputs).inputs == [0]
    saved = to_save(program, [True, False], program.inputs)
    assert [program.makers[slot].op.name for slot in saved] == ["sigmoid"]


def test_expand_leaves_only_small_ops():
    program = trace(lambda x: [mg.softmax(x).mean(-1), mg.softplus(x)], floats((1, 3)))
    assert op_names(expand(program)).keys().isdisjoint({"softmax", "mean", "softplus"})


def test_an_lstm_step_is_one_product_and_one_loop_of_arithmetic(steps_run):
    y, _ = LSTM(3, 5)(np.ones((2, 2, 3)))
    y.sum().backward()
    forward, backward = (code.stages for code in steps_run)

    def kinds(stage):
        return [
            type(w) for w in stage if not isinstance(w, Map) or any(a.op for a in w.assignments)
        ]

    assert (kinds(forward.before), kinds(forward.step)) == ([Product], [Product, Map])
    assert (kinds(backward.step), kinds(backward.after)) == ([Map, Product], [Product, Product])
    written = [each for each in steps_run[0].operands if each.at[0] == "output"]
    assert len(written) == 3 + 6  # it saves h, C and the gates; tanh(C) is computed again
    (arithmetic,) = (w for w in backward.step if isinstance(w, Map) and len(w.assignments) > 9)
    computed = [a for a in arithmetic.stored if a.op and not a.fold]
    assert len(computed) == 5  # the gates' gradients, in place for the product, and C's


def test_padding_is_never_computed():
    """Were a row stepped past its length, it would fail the check."""

    def step(count, _):
        return mg.ops.require(count - 1, count < 1, "a finished row was stepped"), None

    lengths = np.array([3, 1, 2])
    assert mg.scan(step, lengths, steps=3, lengths=lengths)[0].tolist() == [0, 0, 0]
