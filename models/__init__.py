"""Modules, cells, recurrent layers and ready models."""

from minigrad.models.bptt import detach, online_bptt, truncated_bptt
from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.export import export_onnx
from minigrad.models.layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm
from minigrad.models.module import Module, orthogonal, uniform
from minigrad.models.ready.classifier import SequenceClassifier
from minigrad.models.ready.language import LanguageModel
from minigrad.models.ready.regressor import SequenceRegressor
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
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "RNNCell",
    "Recurrent",
    "SequenceClassifier",
    "SequenceRegressor",
    "detach",
    "export_onnx",
    "online_bptt",
    "orthogonal",
    "truncated_bptt",
    "uniform",
]
