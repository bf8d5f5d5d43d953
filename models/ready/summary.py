"""What the classifier and the regressor share: reading a whole sequence, then answering once."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.models.ready.encoding import Scale, Vocabulary, padded, rounded_up
from minigrad.models.ready.model import ReadyModel
from minigrad.models.ready.reading import check_dates, column_names, items, numbers
from minigrad.models.ready.training import Batch, FitOptions, Task
from minigrad.tensors import Array, Value

Sequences = Sequence[Any] | Array

EMBEDDING_SIZE = 32
STEPS_AT_ONCE = 16_384  # the size of a batch in prediction, padding included


class SummaryModel(ReadyModel):
    """A sequence is a string, a list of strings, or numbers: (steps,) or (steps, features)."""

    def forward(self, x: Value, lengths: Array | None = None) -> Value:
        """From encoded sequences (steps, batch, ...) to the head's outputs (batch, outputs)."""
        return self._read(x, None, lengths)[0]

    def _read(self, x: Value, state: Any, lengths: Value) -> tuple[Value, Any]:
        y, state = self.recurrent(self.embedding(x) if self.embedding else x, state, lengths)
        summary = y[-1] if lengths is None else y[lengths - 1, np.arange(len(lengths))]
        if self.recurrent.bidirectional:  # the backward direction has read everything at step 0
            half = y.shape[-1] // 2
            summary = mg.concat([summary[:, :half], y[0, :, half:]], -1)
        return self.head(self.head_dropout(summary)), state

    def answer(self, x: Value, state: Any = None, lengths: Value = None) -> tuple[Value, Any]:
        """The prediction and the last state, in ops, for token numbers or unscaled measurements
        of shape (batch, steps, ...).
        """
        x = x if self.embedding else self.facts["scale"].encode(x)
        outputs, state = self._read(x.swapaxes(0, 1), state, lengths)
        return self._decode(outputs), state

    def _decode(self, outputs: Value) -> Value:
        """From the head's outputs to the prediction."""
        raise NotImplementedError

    def _build_reader(self, outputs: int) -> None:
        if "tokens" in self.facts:
            self.vocabulary = Vocabulary(self.facts["tokens"])
            self._build_network(EMBEDDING_SIZE, outputs, tokens=len(self.vocabulary))
        else:
            self._build_network(len(self.facts["scale"].mean), outputs)

    def _listed(self, data: Sequences, answers: Sequences | None = None) -> list[Any]:
        """The sequences in `data`. In one table, as in one 2-D array, each row is a sequence."""
        if len(column_names(data) or ()) > 1:
            data = numbers(data, "the table", self.facts.get("step_names"))
        sequences = items(data, "the sequences")
        if isinstance(data, str) or not sequences or not np.iterable(sequences[0]):
            raise ValueError("expected a list of one or more sequences; put a single one in a list")
        if answers is not None and len(answers) != len(sequences):
            raise ValueError(f"{len(sequences)} sequences need as many answers, not {len(answers)}")
        return sequences

    def _study(self, data: Sequences, answers: Sequences, **facts: Any) -> list[Array]:
        """Adopt these facts and those of the sequences, and then encode them."""
        sequences = self._listed(data, answers)
        first, names = sequences[0], column_names(sequences[0])
        is_text = not names and isinstance(next(iter(first), ""), str)
        if "tokens" in self.facts if self.facts else is_text:
            texts = _texts(sequences)
            self._adopt(tokens=Vocabulary(itertools.chain.from_iterable(texts)).tokens, **facts)
            return [*map(self.vocabulary.encode, texts)]
        arrays = self._measurements(sequences)
        scale = Scale.of(np.concatenate(arrays))
        self._adopt(scale=scale, feature_names=names, step_names=column_names(data), **facts)
        return [*map(self.facts["scale"].encode, arrays)]

    def _encode(self, data: Sequences) -> list[Array]:
        self.require_fitted()
        if "tokens" in self.facts:
            return [*map(self.vocabulary.encode, _texts(self._listed(data)))]
        return [*map(self.facts["scale"].encode, self._measurements(self._listed(data)))]

    def _measurements(self, sequences: list[Any], evenly: bool = False) -> list[Array]:
        """Each as (steps, features), with the features of the first fit, or else of the first."""
        names = self.facts.get("feature_names")
        width = len(self.facts["scale"].mean) if self.facts else None
        arrays = []
        for i, sequence in enumerate(sequences):
            what = f"sequence {i}" if len(sequences) > 1 else "the sequence"
            check_dates(sequence, what, evenly)
            arrays.append(numbers(sequence, what, names, width))
            names, width = names or column_names(sequence), arrays[0].shape[1]
        return arrays

    def _outputs(self, inputs: Sequences) -> Array:
        """The head's outputs for encoded sequences, read in batches of like length."""
        lengths = np.array([len(sequence) for sequence in inputs])
        waiting = np.argsort(-lengths, kind="stable")
        outputs = np.empty((len(inputs), len(self.head.weight)))
        with self._predicting():
            while len(waiting):
                longest = lengths[waiting[0]]
                batch, waiting = np.split(waiting, [STEPS_AT_ONCE // rounded_up(longest) or 1])
                batch = np.resize(batch, rounded_up(len(batch)))  # some rows come twice
                outputs[batch] = self(*padded([inputs[i] for i in batch.tolist()], longest)).numpy()
        return outputs

    def _supervised(
        self,
        inputs: Sequences,
        targets: Array,
        held_out: Array,
        criterion: Callable[[Value, Array], Value],
        blind_loss: float,
        options: FitOptions,
    ) -> Task:
        """Learn `targets` from random batches of the `inputs` that are not `held_out`."""
        training, size = np.setdiff1d(np.arange(len(inputs)), held_out), options.batch_size
        lengths = np.array([*map(len, inputs)])
        alike = None if np.ptp(lengths) else np.asarray(inputs).swapaxes(0, 1)

        def batch(step: int, rows: slice, rng: np.random.Generator) -> Batch:
            chosen = rng.choice(training, size, replace=len(training) < size)
            longest, chosen = lengths[chosen].max(), chosen[rows]
            if alike is not None:
                return (alike[:, chosen], None, targets[chosen]), len(chosen)
            return (*padded([inputs[i] for i in chosen], longest), targets[chosen]), len(chosen)

        def loss(model: SummaryModel, x: Value, lengths: Value, wanted: Value) -> tuple[Value]:
            return (criterion(model(x, lengths), wanted),)

        def validate() -> float:
            return float(criterion(self._outputs([inputs[i] for i in held_out]), targets[held_out]))

        fingerprint = zlib.crc32(targets.tobytes())
        for sequence in inputs:
            fingerprint = zlib.crc32(sequence.tobytes(), fingerprint)
        steps = max(500, min(25 * len(training) // size, 5000))
        check = validate if len(held_out) else None
        return Task(batch, loss, check, blind_loss, steps, fingerprint)

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.facts)

    def __sklearn_tags__(self) -> Any:
        """Only scikit-learn calls this, so it is there to import."""
        from sklearn import utils

        kind = self._estimator_type
        return utils.Tags(
            estimator_type=kind,
            target_tags=utils.TargetTags(kind == "classifier", multi_output=kind == "regressor"),
            classifier_tags=utils.ClassifierTags() if kind == "classifier" else None,
            regressor_tags=utils.RegressorTags() if kind == "regressor" else None,
            input_tags=utils.InputTags(one_d_array=True, three_d_array=True, string=True),
        )


def _texts(sequences: list[Any]) -> list[list[str]]:
    texts = []
    for i, sequence in enumerate(sequences):
        check_dates(sequence, f"sequence {i}")
        texts.append(items(sequence, f"sequence {i}"))
        if not texts[-1] or not isinstance(texts[-1][0], str):
            raise ValueError(f"sequence {i} must be a string or a list of them, and not empty")
    return texts
