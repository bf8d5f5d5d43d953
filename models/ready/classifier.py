"""A model that gives each sequence a label."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad.models.ready.encoding import Vocabulary
from minigrad.models.ready.options import CellKind
from minigrad.models.ready.reading import items
from minigrad.models.ready.summary import Sequences, SummaryModel
from minigrad.models.ready.training import FitOptions, Task
from minigrad.tensors import Array, Value


class SequenceClassifier(SummaryModel):
    """Labels sequences of any lengths. Other options are the layer's, or those of `fit`.

    >>> model = SequenceClassifier(hidden_size=8)
    >>> model = model.fit([[1, 2, 3], [3, 2], [0, 2], [4, 2, 1]], [*"+-+-"], progress=False)
    >>> model.predict([[1, 2, 3], [3, 2]]).tolist()
    ['+', '-']
    """

    _estimator_type = "classifier"

    def __init__(
        self,
        cell: CellKind = "lstm",
        hidden_size: int = 64,
        num_layers: int = 1,
        bidirectional: bool = True,
        **options: Any,
    ) -> None:
        sizes = {"hidden_size": hidden_size, "num_layers": num_layers}
        super().__init__(options, cell=cell, **sizes, bidirectional=bidirectional)

    def _build(self) -> None:
        self.classes = list(self.facts["classes"])
        self._build_reader(len(self.classes))

    @property
    def classes_(self) -> Array:
        """`classes` as an array, under scikit-learn's name."""
        mixed = len({type(label) for label in self.classes}) > 1
        return np.array(self.classes, object if mixed else None)

    def fit(self, sequences: Sequences, labels: Sequences, **options: Any) -> Self:
        """Train, holding out a random share of each class. Options: as `LanguageModel.fit`."""
        return self._fit(partial(self._task, sequences, _listed_labels(labels)), **options)

    def _task(
        self, sequences: Sequences, labels: Sequences, options: FitOptions, rng: np.random.Generator
    ) -> Task:
        inputs = self._study(sequences, labels, classes=Vocabulary(labels).tokens)
        count, targets = len(self.classes), Vocabulary(self.classes).encode(labels)
        for i in np.flatnonzero(targets == count):
            raise ValueError(f"label {i} is not among the first fit's classes, {self.classes}")
        members = [rng.permutation(np.flatnonzero(targets == label)) for label in range(count)]
        held_out = np.concatenate([rows[: int(options.validation * len(rows))] for rows in members])
        blind_loss = math.log(count + 1)
        return self._supervised(inputs, targets, held_out, mg.cross_entropy, blind_loss, options)

    def predict_proba(self, sequences: Sequences) -> Array:
        """The probability of each of `classes`: (sequences, classes)."""
        return np.asarray(self._decode(self._outputs(self._encode(sequences))))

    def _decode(self, outputs: Value) -> Value:
        return mg.softmax(outputs)

    def predict(self, sequences: Sequences) -> Array:
        """The likeliest label of each sequence."""
        likeliest = self.predict_proba(sequences).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def score(self, sequences: Sequences, labels: Sequences) -> float:
        """The share of the sequences that `predict` labels rightly."""
        self._listed(sequences, labels)
        pairs = zip(self.predict(sequences).tolist(), _listed_labels(labels))
        return float(np.mean([predicted == label for predicted, label in pairs]))


def _listed_labels(labels: Sequences) -> list[Any]:
    if np.ndim(labels) != 1:
        raise ValueError(f"expected one label for each sequence, not shape {np.shape(labels)}")
    return items(labels, "the labels")
