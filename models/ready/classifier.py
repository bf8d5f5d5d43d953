"""A model that gives each sequence a label."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad.models.ready.encoding import Vocabulary
from minigrad.models.ready.model import CellKind
from minigrad.models.ready.summary import Sequences, SummaryModel, check_count
from minigrad.models.ready.training import Plan, Task
from minigrad.tensors import Array


class SequenceClassifier(SummaryModel):
    """Labels sequences of any lengths. Other options, such as `dropout`, go to the layer.

    >>> model = SequenceClassifier(hidden_size=8)
    >>> model = model.fit([[1, 2, 3], [3, 2], [0, 2], [4, 2, 1]], [*"+-+-"], progress=False)
    >>> model.predict([[1, 2, 3], [3, 2]]).tolist()
    ['+', '-']
    """

    def __init__(
        self,
        cell: CellKind = "lstm",
        hidden_size: int = 64,
        num_layers: int = 1,
        bidirectional: bool = True,
        **options: Any,
    ) -> None:
        layer = {"hidden_size": hidden_size, "num_layers": num_layers, **options}
        super().__init__(cell, layer | {"bidirectional": bidirectional})

    def _build(self, **facts: Any) -> None:
        self.classes = list(facts["classes"])
        self._build_reader(facts, len(self.classes))

    def fit(self, sequences: Sequences, labels: Sequences, **options: Any) -> Self:
        """Train, holding out a random share of each class. Options: as `LanguageModel.fit`."""
        check_count(sequences, labels)
        if np.ndim(labels) != 1:
            raise ValueError(f"expected one label for each sequence, not shape {np.shape(labels)}")
        return self._fit(lambda plan, rng: self._task(sequences, labels, plan, rng), **options)

    def _task(
        self, sequences: Sequences, labels: Sequences, plan: Plan, rng: np.random.Generator
    ) -> Task:
        if not self.facts:
            self._adopt(classes=Vocabulary(labels).tokens, **self._study(sequences))
        count, targets = len(self.classes), Vocabulary(self.classes).encode(labels)
        for i in np.flatnonzero(targets == count):
            raise ValueError(f"label {i} is not among the first fit's classes, {self.classes}")
        members = [rng.permutation(np.flatnonzero(targets == label)) for label in range(count)]
        held_out = np.concatenate([rows[: int(plan.validation * len(rows))] for rows in members])
        inputs, blind_loss = self._encode(sequences), math.log(count + 1)
        return self._supervised(inputs, targets, held_out, mg.cross_entropy, blind_loss, plan)

    def predict_proba(self, sequences: Sequences) -> Array:
        """The probability of each of `classes`: (sequences, classes)."""
        return np.asarray(mg.softmax(self._outputs(self._encode(sequences))))

    def predict(self, sequences: Sequences) -> Array:
        """The likeliest label of each sequence."""
        likeliest = self.predict_proba(sequences).argmax(axis=1)
        mixed = len({type(label) for label in self.classes}) > 1
        return np.asarray(np.array(self.classes, object if mixed else None)[likeliest])
