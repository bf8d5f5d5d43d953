"""What the ready models share: a network built to fit the data, training, and a file."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad import files, parallel
from minigrad.models.cells import Cell, GRUCell, LSTMCell, RNNCell
from minigrad.models.layers import Dropout, Embedding, Linear
from minigrad.models.module import Module
from minigrad.models.ready.training import Plan, Progress, Run, Task
from minigrad.models.recurrent import Recurrent
from minigrad.seeding import generator

CellKind = str | Callable[..., Cell]
CELLS: dict[str, Callable[..., Cell]] = {"rnn": RNNCell, "lstm": LSTMCell, "gru": GRUCell}


class ReadyModel(Module):
    """`embedding` (for tokens only), `recurrent` and `head`, which the first `fit` builds.

    `settings` are the constructor's arguments, and `facts` what that fit found in the data.
    The two are enough to build the same network again.
    """

    embedding: Embedding | None = None

    def __init__(self, cell: CellKind, layer: dict[str, Any], **own: Any) -> None:
        if isinstance(cell, str) and cell not in CELLS:
            raise ValueError(f"cell is one of {[*CELLS]} or a Cell class, not {cell!r}")
        if "dtype" in layer:
            layer["dtype"] = np.dtype(layer["dtype"]).name
        self.cell = CELLS[cell] if isinstance(cell, str) else cell
        built_in = {kind: name for name, kind in CELLS.items()}
        self.cell_name = built_in.get(self.cell) or getattr(cell, "__name__", "YourCell")
        self.layer_options = layer
        self.settings = layer | own
        self.facts: dict[str, Any] = {}
        self.run: Run | None = None

    # The network

    def _build(self, **facts: Any) -> None:
        """Set up the encoders from the facts, and call `_build_network`."""
        raise NotImplementedError

    def _build_network(self, inputs: int, outputs: int, tokens: int | None = None) -> None:
        self.recurrent = Recurrent(self.cell, inputs, batch_first=False, **self.layer_options)
        self.dropout = Dropout(self.recurrent.dropout)
        self.head = Linear(self.recurrent.output_size, outputs, dtype=self.recurrent.dtype)
        if tokens is not None:
            self.embedding = Embedding(tokens + 1, inputs, dtype=self.recurrent.dtype)
            self.embedding.weight.value[tokens] = 0  # an unknown token says nothing

    def _adopt(self, **facts: Any) -> None:
        self._build(**facts)
        self.facts = facts

    def require_fitted(self) -> None:
        if not self.facts:
            raise RuntimeError(f"this {type(self).__name__} has no weights yet; call fit or load")

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        self.require_fitted()
        was_training = self.training
        self.eval()
        try:
            with mg.no_grad():
                yield
        finally:
            self.train(was_training)

    # Training

    @property
    def validation_loss(self) -> float | None:
        """The lowest loss on the held-out data, or None if nothing was held out."""
        return self.run.progress.best_loss if self.run else None

    def _fit(
        self,
        make_task: Callable[[Plan, np.random.Generator], Task],
        *,
        resume: bool = False,
        path: files.FilePath | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Self:
        if path is not None and parallel.rank() == 0:
            files.check_writable(path)
        if not resume:
            seed = parallel.broadcast(int(generator().integers(2**62)))
            plan, so_far = Plan(**options), Progress(seed)
        elif self.run is None:
            raise ValueError("there is no run to resume; load a saved model first")
        else:
            plan, so_far = replace(self.run.plan, **options), self.run.progress
            if replace(self.run.plan, steps=plan.steps, lr=plan.lr) != plan:
                raise ValueError(f"a resumed run may change only steps and lr of {self.run.plan}")
            if plan.steps is None or plan.steps < so_far.step:
                raise ValueError(f"steps counts all updates, and {so_far.step} are made already")

        task = make_task(plan, np.random.default_rng(so_far.seed))
        if so_far.fingerprint not in (None, task.fingerprint):
            raise ValueError("this is not the data that the run began with, so it cannot resume")
        so_far.fingerprint = task.fingerprint
        _check_ranks_agree(data=task.fingerprint, options=plan, checkpoint=so_far)
        parallel.synchronize(self)
        if self.run is None or not resume:
            self.run = Run(self, plan, so_far)
        self.run.plan = replace(plan, steps=plan.steps or task.steps)
        first = parallel.rank() == 0
        with files.checkpoints(path if first else None, self.save) as save:
            self.run.train(task, save, progress and first)
        parallel.gather(None)  # no rank goes on until the file is there
        return self

    # Files

    def save(self, path: files.FilePath) -> None:
        """Write all that is needed to use the model and to resume its training."""
        self.require_fitted()
        arrays = {f"model.{key}": array for key, array in self.state_dict().items()}
        about = {"cell": self.cell_name, "settings": self.settings, "facts": self.facts}
        if self.run is not None:
            arrays |= self.run.state_dict()
            about |= {"plan": asdict(self.run.plan), "progress": asdict(self.run.progress)}
        text = json.dumps(about, default=_as_number)
        files.save(path, arrays, {"model": type(self).__name__, "about": text})

    @classmethod
    def load(cls, path: files.FilePath, cell: CellKind | None = None) -> Self:
        """Read what `save` wrote. A file holds no code, so pass a `cell` of your own again."""
        arrays, metadata = files.read(path)
        if metadata.get("model") != cls.__name__:
            held = f"a {metadata['model']}" if "model" in metadata else "plain arrays (see mg.load)"
            raise ValueError(f"{path} holds {held}, not a minigrad {cls.__name__}")
        try:
            about = json.loads(metadata["about"])
            if cell is None and about["cell"] not in CELLS:
                raise ValueError(f"it needs its own cell, as in load(path, cell={about['cell']})")
            model = cls(cell or about["cell"], **about["settings"])
            model._adopt(**{key: _as_tuples(fact) for key, fact in about["facts"].items()})
            model.load_state_dict(arrays, "model.")
            if "plan" in about:
                model.run = Run(model, Plan(**about["plan"]), Progress(**about["progress"]))
                model.run.load_state_dict(arrays)
        except (KeyError, TypeError) as error:
            if cell is not None and isinstance(error, TypeError):
                raise ValueError(f"{path} needs the cell that it was made with: {error}") from error
            raise ValueError(f"{path} is damaged: its description fails with {error!r}") from error
        except ValueError as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from error
        return model.eval()


def _check_ranks_agree(**mine: Any) -> None:
    everyones = parallel.gather(mine)
    for other, theirs in enumerate(everyones[1:], 1):
        for name in theirs:
            if theirs[name] != everyones[0][name]:
                raise ValueError(
                    f"ranks 0 and {other} differ in their {name}. Give every rank the same, and "
                    "seed whatever makes or shuffles the data: fit shares out each batch itself"
                )


def _as_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError(f"a model file cannot hold the option {value!r}; set it inside the cell")
    return value.item()


def _as_tuples(value: Any) -> Any:
    """JSON gives tuples back as lists, which cannot be tokens."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
