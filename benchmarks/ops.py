"""Every op beside PyTorch, on one thread: `python benchmarks/ops.py [part of a name ...]`.

Each figure is minigrad's time divided by PyTorch's, so below 1 is faster. It is the best of several
runs in CPU time. "Backward" is one `backward(gradient)` through the op alone, into `.grad`.
"""

import os
import sys
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import torch
import torch.nn.functional as F

import minigrad as mg

SIZES = {"tiny": 8, "large": 512}  # inputs are float32, n × n
random = np.random.default_rng(0)


def same(function):
    """For an expression that reads alike in both libraries. `m` is the library."""
    return lambda *xs: function(mg, *xs), lambda *xs: function(torch, *xs)


def named(name):
    return getattr(mg, name), getattr(torch, name)


# Inputs: x normal, p positive, v a vector, t from 0 to 1, m a mask, i indices, I a matrix of them.
CASES = {
    **{name: ("xx", *named(name)) for name in ["add", "subtract", "multiply", "matmul"]},
    **{name: ("xx", *named(name)) for name in ["maximum", "minimum"]},
    **{name: ("x", *named(name)) for name in ["negative", "abs", "exp", "sin", "cos"]},
    **{name: ("x", *named(name)) for name in ["sigmoid", "tanh", "relu"]},
    **{name: ("p", *named(name)) for name in ["log", "log1p", "sqrt"]},
    **{name: ("x", *named(name)) for name in ["sum", "mean", "max", "min"]},
    "add a row": ("xv", *named("add")),
    "divide": ("xp", *named("divide")),
    "power": ("px", mg.power, torch.pow),
    "power 2": ("x", *same(lambda m, x: x**2)),
    "power 3": ("x", *same(lambda m, x: x**3)),
    "matmul a vector": ("xv", *named("matmul")),
    "einsum": ("xx", *same(lambda m, a, b: m.einsum("ij,kj->ik", a, b))),
    **{name: ("x", getattr(mg, name), getattr(F, name)) for name in ["softplus", "silu", "elu"]},
    "log_sigmoid": ("x", mg.log_sigmoid, F.logsigmoid),
    "logaddexp": ("xx", *named("logaddexp")),
    "norm": ("x", *named("norm")),
    "tril": ("x", *named("tril")),
    "roll": ("x", *same(lambda m, x: m.roll(x, 1, 1))),
    "pad": ("x", lambda x: mg.pad(x, 1), lambda x: F.pad(x, (1, 1, 1, 1))),
    "clip": ("x", *same(lambda m, x: m.clip(x, -0.5, 0.5))),
    "where": ("mxx", *named("where")),
    "astype": ("x", lambda x: x.astype(np.float64), lambda x: x.double()),
    "sum rows": ("x", *same(lambda m, x: x.sum(1))),
    "mean columns": ("x", *same(lambda m, x: x.mean(0))),
    "max rows": ("x", lambda x: x.max(1), lambda x: x.amax(1)),
    "var": ("x", lambda x: x.var(1), lambda x: x.var(1, correction=0)),
    "cumsum": ("x", *same(lambda m, x: m.cumsum(x, 1))),
    "logsumexp": ("x", *same(lambda m, x: m.logsumexp(x, 1))),
    "softmax": ("x", *same(lambda m, x: m.softmax(x, 1))),
    "log_softmax": ("x", *same(lambda m, x: m.log_softmax(x, 1))),
    "concat": ("xx", *same(lambda m, a, b: m.concat([a, b], 1))),
    "stack": ("xx", *same(lambda m, a, b: m.stack([a, b]))),
    "split": ("x", lambda x: mg.split(x, 4, 1)[1], lambda x: x.chunk(4, 1)[1]),
    "unstack": ("x", lambda x: mg.unstack(x)[1], lambda x: x.unbind()[1]),
    "reshape": ("x", *same(lambda m, x: x.reshape(-1))),
    "transpose": ("x", *same(lambda m, x: x.T)),
    "swapaxes": ("x", *same(lambda m, x: x.swapaxes(0, 1))),
    "expand_dims": ("x", lambda x: mg.expand_dims(x, 0), lambda x: x.unsqueeze(0)),
    "squeeze": ("x", *same(lambda m, x: x.squeeze())),
    "broadcast_to": ("v", *same(lambda m, v: m.broadcast_to(v, v.shape * 2))),
    "flip": ("x", *same(lambda m, x: m.flip(x, (1,)))),
    "index a slice": ("x", *same(lambda m, x: x[:, 2:])),
    "index an integer": ("x", *same(lambda m, x: x[2])),
    "index rows": ("xi", *same(lambda m, x, i: x[i])),
    "index columns": ("xi", *same(lambda m, x, i: x[:, i])),
    "index elements": ("xii", *same(lambda m, x, i, j: x[i, j])),
    "index a mask": ("xm", *same(lambda m, x, mask: x[mask])),
    "take_along_axis": ("xI", mg.take_along_axis, lambda x, i: x.take_along_dim(i, -1)),
    "mse_loss": ("xt", mg.mse_loss, F.mse_loss),
    "cross_entropy": ("xi", mg.cross_entropy, F.cross_entropy),
    "binary_cross_entropy": (
        "xt",
        mg.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
    ),
}


def sample(kind, n):
    if kind in "iI":
        return random.integers(n, size=n if kind == "i" else (n, n))
    x = random.standard_normal(n if kind == "v" else (n, n), np.float32)
    return {"p": np.abs(x) + 0.5, "t": np.abs(x) % 1, "m": x > 0}.get(kind, x)


def ratio(ours, theirs, rounds=7):
    """The two take turns, so that a busy machine slows both."""

    def seconds(function, calls):
        start = time.process_time()
        for _ in range(calls):
            function()
        return (time.process_time() - start) / calls

    ours(), theirs()
    calls = 1 + int(0.004 / (seconds(ours, 1) + seconds(theirs, 1)))
    best = np.min([(seconds(ours, calls), seconds(theirs, calls)) for _ in range(rounds)], axis=0)
    return best[0] / best[1]


def passes(library, function, kinds, arrays):
    """The forward pass and the backward pass, as functions of nothing."""
    inputs = [library.tensor(x, requires_grad=kind in "xpv") for kind, x in zip(kinds, arrays)]
    y = function(*inputs)
    gradient = library.tensor(np.ones(y.shape), dtype=y.dtype)
    options = {"retain_graph": True} if library is torch else {}

    def backward():
        for x in inputs:
            x.grad = None
        y.backward(gradient, **options)

    return lambda: function(*inputs), backward


def main(words):
    torch.set_num_threads(1)

    def wanted(name):
        return not words or any(word in name for word in words)

    def show(name, ratios):
        print(f"{name:26}" + "".join(f"{r:16.2f}" for r in ratios))

    print(" " * 26 + "".join(f"{f'{s} {p}':>16}" for s in SIZES for p in ("forward", "backward")))
    rows = []
    for name in filter(wanted, CASES):
        kinds, ours, theirs = CASES[name]
        rows.append([])
        for n in SIZES.values():
            arrays = [sample(kind, n) for kind in kinds]
            both = passes(mg, ours, kinds, arrays), passes(torch, theirs, kinds, arrays)
            rows[-1] += map(ratio, *both)
        show(name, rows[-1])
    if rows:
        show("geometric mean", np.exp(np.log(rows).mean(axis=0)))


if __name__ == "__main__":
    main(sys.argv[1:])
