"""Modules, cells, recurrent layers and ready models."""

from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.layers import Dropout, Embedding, LayerNorm, Linear
from minigrad.models.module import Module, uniform
from minigrad.models.recurrent import GRU, LSTM, RNN, Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Cell",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "Module",
    "RNNCell",
    "Recurrent",
    "uniform",
]
