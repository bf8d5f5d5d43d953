"""What the classifier and the regressor share: reading a whole sequence, then answering once."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.models.ready.encoding import Scale, Vocabulary, measurements, padded
from minigrad.models.ready.model import ReadyModel
from minigrad.models.ready.training import Carried, Outcome, Plan, Task
from minigrad.seeding import generator
from minigrad.tensors import Array, Value

Sequences = Sequence[Any] | Array

EMBEDDING_SIZE = 32
STEPS_AT_ONCE = 16_384  # the size of a batch in prediction, padding included


class SummaryModel(ReadyModel):
    """A sequence is a string, a list of strings, or numbers: (steps,) or (steps, features)."""

    def forward(self, x: Value, lengths: Array | None = None) -> Value:
        """From encoded sequences (steps, batch, ...) to the head's outputs (batch, outputs)."""
        y, _ = self.recurrent(self.embedding(x) if self.embedding else x, lengths=lengths)
        summary = y[-1] if lengths is None else y[lengths - 1, np.arange(len(lengths))]
        if self.recurrent.bidirectional:  # the backward direction has read everything at step 0
            half = y.shape[-1] // 2
            summary = mg.concat([summary[:, :half], y[0, :, half:]], -1)
        return self.head(self.dropout(summary))

    def _study(self, sequences: Sequences) -> dict[str, Any]:
        """The facts from which to encode sequences like these."""
        first = next(iter(sequences))
        if np.iterable(first) and isinstance(next(iter(first), ""), str):
            return {"tokens": Vocabulary(itertools.chain.from_iterable(sequences)).tokens}
        return {"scale": Scale.of(np.concatenate(_numbers(sequences)))}

    def _build_reader(self, facts: dict[str, Any], outputs: int) -> None:
        if "tokens" in facts:
            self.vocabulary = Vocabulary(facts["tokens"])
            self._build_network(EMBEDDING_SIZE, outputs, tokens=len(self.vocabulary))
        else:
            self.scale = Scale(*facts["scale"])
            self._build_network(len(self.scale.mean), outputs)

    def _encode(self, sequences: Sequences) -> list[Array]:
        self.require_fitted()
        check_count(sequences)
        if self.embedding is None:
            return [self.scale.encode(rows, "each step") for rows in _numbers(sequences)]
        encoded = []
        for i, sequence in enumerate(sequences):
            if not isinstance(next(iter(sequence), None), str):
                raise ValueError(f"sequence {i} must be a string or a list of them, and not empty")
            encoded.append(self.vocabulary.encode(sequence))
        return encoded

    def _outputs(self, inputs: Sequences) -> Array:
        """The head's outputs for encoded sequences, read in batches of like length."""
        lengths = np.array([len(sequence) for sequence in inputs])
        waiting = np.argsort(-lengths, kind="stable")
        outputs = np.empty((len(inputs), len(self.head.weight)))
        with self._predicting():
            while len(waiting):
                batch, waiting = np.split(waiting, [STEPS_AT_ONCE // lengths[waiting[0]] + 1])
                outputs[batch] = self._answer(inputs, batch).numpy()
        return outputs

    def _answer(self, inputs: Sequences, chosen: Array) -> Value:
        x, lengths = padded([inputs[i] for i in chosen])
        return self(x, None if lengths.min() == len(x) else lengths)

    def _supervised(
        self,
        inputs: Sequences,
        targets: Array,
        held_out: Array,
        criterion: Callable[[Value, Array], Value],
        blind_loss: float,
        plan: Plan,
    ) -> Task:
        """Learn `targets` from random batches of the `inputs` that are not `held_out`."""
        training = np.setdiff1d(np.arange(len(inputs)), held_out)

        def loss(step: int, rows: slice, carried: Carried) -> Outcome:
            small = len(training) < plan.batch_size
            chosen = generator().choice(training, plan.batch_size, replace=small)[rows]
            return Outcome(criterion(self._answer(inputs, chosen), targets[chosen]), len(chosen))

        def validate() -> float:
            return float(criterion(self._outputs([inputs[i] for i in held_out]), targets[held_out]))

        fingerprint = zlib.crc32(targets.tobytes())
        for sequence in inputs:
            fingerprint = zlib.crc32(sequence.tobytes(), fingerprint)
        steps = max(500, min(25 * len(training) // plan.batch_size, 5000))
        return Task(loss, validate if len(held_out) else None, blind_loss, steps, fingerprint)


def check_count(sequences: Sequences, answers: Sequences | None = None) -> None:
    if isinstance(sequences, str) or len(sequences) == 0 or not np.iterable(next(iter(sequences))):
        raise ValueError("expected a list of one or more sequences; put a single one in a list")
    if hasattr(sequences, "columns"):
        raise TypeError("iterating over a table gives its column names; pass table.to_numpy()")
    if answers is not None and len(answers) != len(sequences):
        raise ValueError(f"{len(sequences)} sequences need as many answers, not {len(answers)}")


def _numbers(sequences: Sequences) -> list[Array]:
    arrays = [measurements(sequence, f"sequence {i}") for i, sequence in enumerate(sequences)]
    for i, rows in enumerate(arrays):
        if rows.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"sequence {i} has {rows.shape[1]} features, but the first has "
                f"{arrays[0].shape[1]}; each is (steps, features), and only steps may differ"
            )
    return arrays
