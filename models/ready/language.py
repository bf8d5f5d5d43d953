"""A model of what comes next in a text, or in any list of tokens."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad.loops.jit import trusted
from minigrad.loops.nesting import flatten, unflatten
from minigrad.models.cells import is_built_in
from minigrad.models.layers import Embedding, Linear
from minigrad.models.module import check_sizes
from minigrad.models.ready.encoding import Vocabulary, padded, rounded_up
from minigrad.models.ready.model import ReadyModel
from minigrad.models.ready.options import CellKind
from minigrad.models.ready.reading import check_dates, items
from minigrad.models.ready.sampling import continuation
from minigrad.models.ready.training import Batch, FitOptions, Task
from minigrad.models.recurrent import initial_state_of
from minigrad.tensors import Array, Value

Text = Sequence[Hashable]

SHORTEST_TEXT = 32
MOST_HELD_OUT = 250_000  # more would slow each check down, and tell no more


class LanguageModel(ReadyModel):
    """Learns a string's characters, or a list's tokens, by truncated BPTT over `window` steps.

    Other options are the `Recurrent` layer's, such as `dropout`, or those of `fit`.

    >>> model = LanguageModel(hidden_size=16, window=8).fit("abc" * 50, steps=50, progress=False)
    >>> model.generate("ab", 5, temperature=0)
    'cabca'
    """

    embedding: Any

    def __init__(
        self,
        cell: CellKind = "lstm",
        hidden_size: int = 256,
        num_layers: int = 1,
        embedding_size: int = 32,
        window: int = 64,
        **options: Any,
    ) -> None:
        sizes = {"hidden_size": hidden_size, "num_layers": num_layers}
        super().__init__(options, cell=cell, **sizes, embedding_size=embedding_size, window=window)

    def _check(self, params: dict[str, Any]) -> None:
        super()._check(params)
        if params["bidirectional"]:
            raise ValueError("a language model cannot be bidirectional: it would see the answer")

    def _build(self) -> None:
        self.vocabulary = Vocabulary(self.facts["tokens"])
        if self.facts["characters"] and {*map(type, self.vocabulary.tokens)} != {str}:
            raise ValueError("a model of characters has tokens that are not characters")
        # The nearest tokens matter most in text: a bias of 1 costs about 0.07 nats a character.
        defaults = {"forget_bias": 0.0} if self.settings["cell"] == "lstm" else {}
        size = len(self.vocabulary)
        self._build_network(self.settings["embedding_size"], size, size, **defaults)

    def forward(self, ids: Value, state: Any = None, lengths: Value = None) -> tuple[Value, Any]:
        """From token numbers (steps, batch) to logits (steps, batch, vocabulary), and the state."""
        y, state = self.recurrent(self.embedding(ids), state, lengths)
        return self.head(self.head_dropout(y)), state

    def fit(self, text: Text, **options: Any) -> Self:
        """Train on `text`, holding out its end.

        Options: `FitOptions`, `seed` and `progress`, which default to the model's own, and
        `path` and `resume`.
        """
        text = _listed(text)
        if len(text) < SHORTEST_TEXT:
            unit = "characters" if isinstance(text, str) else "tokens"
            raise ValueError(
                f"the text is {'too short' if len(text) else 'empty'}: it has {len(text)} {unit}, "
                f"and training needs at least {SHORTEST_TEXT}"
            )
        return self._fit(lambda chosen, _: self._task(text, chosen), **options)

    def _task(self, text: Text, options: FitOptions) -> Task:
        if not self.facts:
            self._adopt(tokens=Vocabulary(text).tokens, characters=isinstance(text, str))
        ids, window, size = self._encode(text), self.settings["window"], len(self.vocabulary)
        known = ids != self.vocabulary.unknown
        cut = len(ids) - min(math.ceil(options.validation * len(ids)), MOST_HELD_OUT, len(ids) - 2)
        if not known[:cut].any():
            raise ValueError("no token to train on is in this model's vocabulary; make a new model")
        if strangers := np.count_nonzero(~known):
            message = f"{strangers} tokens are outside the first fit's vocabulary, and not learnt"
            warnings.warn(message, stacklevel=6)
        # The rows of a batch start evenly apart, and each reads round and round the text.
        starts = np.arange(options.batch_size) * cut // options.batch_size

        def batch(step: int, rows: slice, rng: np.random.Generator) -> Batch:
            read = ids[(starts[rows] + step * window + np.arange(window + 1)[:, None]) % cut]
            # A few rows start afresh, as a prompt does, and some of those on an unknown token.
            draws = rng.random(options.batch_size)[rows]
            read[0, draws < 0.02] = self.vocabulary.unknown
            terms = int(np.count_nonzero(read[1:] != self.vocabulary.unknown))
            return (read[:-1], read[1:], draws < 0.1), terms

        # Six passes, but no more than about a minute's work, which grows with the vocabulary.
        steps = max(200, min(6 * cut // (options.batch_size * window), 3000, 3_000_000 // size))
        validate = (lambda: self._mean_loss(ids[cut - 1 :])) if known[cut:].any() else None
        fingerprint = zlib.crc32(ids.tobytes())
        return Task(batch, type(self)._batch_loss, validate, math.log(size + 1), steps, fingerprint)

    def _batch_loss(
        self, ids: Value, targets: Value, restart: Value, *carried: Value
    ) -> tuple[Value, ...]:
        """The loss and the last state. The rows that `restart` begin at the initial state."""
        initial, nestings = zip(*self._initial_states(len(restart)))
        state = [
            mg.where(restart.reshape(-1, *[1] * (part.ndim - 2)), mg.stack(starts), part)
            for part, starts in zip(carried, zip(*initial))
        ]
        logits, last = self(ids, unflatten(state, nestings[0]) if state else None)
        return self._cross_entropy(logits, targets), *flatten(last, nestings[0])[0]

    def _initial_states(self, rows: int) -> list[tuple[list[Value], Any]]:
        return [initial_state_of(cell, rows, self.recurrent.dtype) for cell in self.recurrent.cells]

    def _cross_entropy(self, logits: Value, ids: Value) -> Value:
        return mg.cross_entropy(logits, ids, ignore_index=self.vocabulary.unknown)

    def loss(self, text: Text) -> float:
        """The mean of −log p(token | those before it), in nats. Unknown tokens are not counted."""
        return self._mean_loss(self._encode(text))

    def _mean_loss(self, ids: Array) -> float:
        unknown, window = self.vocabulary.unknown, self.settings["window"]
        count = np.count_nonzero(ids[1:] != unknown)
        if count == 0:
            raise ValueError("the text needs a known token after its first, to have a loss")
        rows = min(len(ids) // 1000 + 1, 32)  # a long text is read as several, side by side
        ids = np.pad(ids, (0, (1 - len(ids)) % rows), constant_values=unknown)
        pairs = np.stack([ids[:-1], ids[1:]]).reshape(2, rows, -1).mT
        window = min(window, rounded_up(steps := pairs.shape[1]))
        inputs, targets = np.pad(
            pairs, [(0, 0), (0, -steps % window), (0, 0)], constant_values=unknown
        )
        total, state = 0.0, None
        with self._predicting():
            for start in range(0, len(inputs), window):
                logits, state = self(inputs[start : start + window], state)
                wanted = targets[start : start + window]
                total += self._cross_entropy(logits, wanted).item() * np.sum(wanted != unknown)
        return float(total / count)

    def probabilities(self, prompt: Text = "") -> dict[Any, float]:
        """Each token's probability of coming next, the likeliest first."""
        ids = self._prompt(prompt)
        x, lengths = padded([ids], len(ids))
        with self._predicting():
            y, _ = self.recurrent(self.embedding(x), None, lengths)
            p = mg.softmax(self.head(y[len(ids) - 1, 0]).numpy().astype(float))
        return {self.vocabulary.tokens[i]: float(p[i]) for i in np.argsort(-p, kind="stable")}

    def generate(
        self,
        prompt: Text = "",
        length: int = 400,
        temperature: float = 1.0,
        top_k: int | None = None,
    ) -> Any:
        """The next `length` tokens, without the prompt: a string, if the model learnt one.

        A low `temperature` favours likely tokens, and 0 takes the likeliest. `top_k` allows only
        that many of the likeliest.
        """
        check_sizes(0, length=length)
        check_sizes(top_k=1 if top_k is None else top_k)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        ids = self._prompt(prompt)
        steps = len(ids) - 1 + length
        given = np.full((rounded_up(steps + 64), 1), -1)  # so that a few programs serve all lengths
        given[: len(ids), 0] = ids
        heat = np.float32(min(max(temperature, 1e-30), 1e30)) if temperature else None
        drawn = self._write(given, np.array([steps]), heat, top_k and int(top_k)).numpy()
        tokens = [self.vocabulary.tokens[i] for i in drawn[len(ids) - 1 : steps, 0].tolist()]
        return "".join(tokens) if self.facts["characters"] else tokens

    def _write(self, *given: Value) -> Value:
        layers = self.embedding, self.recurrent, self.head
        is_pure = (type(self.embedding), type(self.head)) == (Embedding, Linear)
        if is_pure and all(map(is_built_in, self.recurrent.cells)):  # nor have they a training mode
            return _compiled_continuation(*layers, *given)
        with self._predicting():
            return continuation(*layers, *given)

    def _prompt(self, prompt: Text) -> Array:
        ids = self._encode(prompt)
        return ids if len(ids) else np.array([self.vocabulary.unknown], ids.dtype)

    def _encode(self, text: Text) -> Array:
        self.require_fitted()
        if len(text) and isinstance(text, str) and not self.facts["characters"]:
            raise TypeError("this model learnt a list of tokens, so give it a list, not a string")
        return self.vocabulary.encode(_listed(text))


_compiled_continuation = trusted(continuation)


def _listed(text: Text) -> Text:
    check_dates(text, "the text")
    return text if isinstance(text, str) else items(text, "the text")
