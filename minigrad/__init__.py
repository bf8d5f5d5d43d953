"""A small reverse-mode autograd engine on NumPy, made for recurrent networks."""

import os

from minigrad import compiler as compiler
from minigrad import derivatives as derivatives
from minigrad import ops as ops
from minigrad import optim as optim
from minigrad import parallel as parallel
from minigrad import protocols as protocols
from minigrad import random as random
from minigrad.checking import GradcheckError, gradcheck
from minigrad.compiler import get_num_threads, set_num_threads
from minigrad.custom import defop
from minigrad.derivatives import grad, hessian, jacobian, jvp
from minigrad.files import load, save
from minigrad.loops.scan import PlainLoopWarning, scan
from minigrad.loops.timelines import timelines
from minigrad.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from minigrad.modes import detect_anomaly, eager, no_grad
from minigrad.ops import (
    abs,
    add,
    argmax,
    argmin,
    astype,
    broadcast_to,
    clip,
    concat,
    cos,
    cumsum,
    divide,
    exp,
    expand_dims,
    expm1,
    flip,
    log,
    log1p,
    log_softmax,
    logsumexp,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    multiply,
    negative,
    power,
    relu,
    reshape,
    sigmoid,
    silu,
    sin,
    softmax,
    softplus,
    split,
    sqrt,
    squeeze,
    stack,
    std,
    subtract,
    sum,
    swapaxes,
    take_along_axis,
    tanh,
    transpose,
    unstack,
    var,
    where,
)
from minigrad.random import manual_seed
from minigrad.tensors import Tensor, tensor

# Where Git makes no symlinks, as on Windows, a clone has `models` and `viz` only one folder up.
if os.path.isfile(os.path.join(__path__[0], "models")):
    __path__.append(os.path.dirname(__path__[0]))

__version__ = "0.1.0"

__all__ = [
    "GradcheckError",
    "PlainLoopWarning",
    "Tensor",
    "abs",
    "add",
    "argmax",
    "argmin",
    "astype",
    "binary_cross_entropy_with_logits",
    "broadcast_to",
    "clip",
    "concat",
    "cos",
    "cross_entropy",
    "cumsum",
    "defop",
    "detect_anomaly",
    "divide",
    "eager",
    "exp",
    "expand_dims",
    "expm1",
    "flip",
    "get_num_threads",
    "grad",
    "gradcheck",
    "hessian",
    "jacobian",
    "jvp",
    "load",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "manual_seed",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mse_loss",
    "multiply",
    "negative",
    "no_grad",
    "power",
    "relu",
    "reshape",
    "save",
    "scan",
    "set_num_threads",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take_along_axis",
    "tanh",
    "tensor",
    "timelines",
    "transpose",
    "unstack",
    "var",
    "where",
]
