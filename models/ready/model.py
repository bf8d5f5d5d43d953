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
from minigrad.models.layers import Dropout, Embedding, Linear
from minigrad.models.ready.encoding import Scale, restored
from minigrad.models.ready.options import (
    CELLS,
    FIT,
    LIVE,
    CellKind,
    Configurable,
    cell_class,
    check_names,
    normalized,
)
from minigrad.models.ready.training import FitOptions, History, Progress, Task, TrainingRun
from minigrad.models.recurrent import Recurrent
from minigrad.random import generator
from minigrad.tensors import Array

MakeTask = Callable[[FitOptions, np.random.Generator], Task]


class ReadyModel(Configurable):
    """`embedding` (for tokens only), `recurrent` and `head`, which the first `fit` builds.

    `settings` are the options as the last fit found them, and `facts` what is known of the data.
    The two are enough to build the same network again.
    """

    embedding: Embedding | None = None

    def __init__(self, options: dict[str, Any], **own: Any) -> None:
        super().__init__(options, **own)
        self.settings = normalized(self.params)
        self.facts: dict[str, Any] = {}
        self.run: TrainingRun | None = None

    # The network

    @property
    def cell_name(self) -> str:
        cell = self.settings["cell"]
        return cell if isinstance(cell, str) else getattr(cell, "__name__", "YourCell")

    def _build(self) -> None:
        """Call `_build_network` with the sizes that follow from the facts."""
        raise NotImplementedError

    def _build_network(
        self, inputs: int, outputs: int, tokens: int | None = None, **defaults: Any
    ) -> None:
        not_the_layers = {*FIT, "cell", "window", "embedding_size"}
        layer = defaults | {k: v for k, v in self.settings.items() if k not in not_the_layers}
        self.recurrent = Recurrent(cell_class(self.settings["cell"]), inputs, **layer)
        dtype = self.recurrent.dtype
        self.head_dropout = Dropout(self.recurrent.dropout)
        self.head = Linear(self.recurrent.output_size, outputs, dtype=dtype)
        self.embedding = None if tokens is None else Embedding(tokens + 1, inputs, dtype=dtype)
        if self.embedding is not None:
            vectors = self.embedding.weight.numpy().copy()
            vectors[-1] = 0  # an unknown token says nothing
            self.embedding.weight.assign(vectors)

    def _adopt(self, **facts: Any) -> None:
        """The first facts build the network. Later ones only widen the bounds of its scales."""
        if not self.facts:
            self.facts = facts
            self._build()
        scales = [key for key in facts if isinstance(self.facts.get(key), Scale)]
        self.facts = self.facts | {key: self.facts[key].widened(facts[key]) for key in scales}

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

    @property
    def history(self) -> History:
        """The (update, loss) pairs of every fit of these weights: "training" and "validation"."""
        curves = self.run.history if self.run else {}
        return {name: [*curve] for name, curve in curves.items() if curve}

    def _fit(
        self,
        make_task: MakeTask,
        *,
        resume: bool = False,
        path: files.FilePath | None = None,
        **options: Any,
    ) -> Self:
        if misplaced := (options.keys() & self.params.keys()) - FIT.keys():
            raise TypeError(f"{min(misplaced)} is an option of the model, and not of its fit")
        check_names("fit", options, [*FIT, "path", "resume"])
        self._check(self.params | options)
        if path is not None and parallel.rank() == 0:
            files.check_writable(path)
        before = dict(vars(self))
        try:
            run, task = self._prepare(make_task, options, resume)
        except BaseException:
            self.__dict__ = before  # a fit that never began leaves the model as it was
            raise
        self.run, first = run, parallel.rank() == 0
        for name in LIVE:
            if self.settings[name] != before["settings"][name]:
                setattr(self.recurrent, name, self.settings[name])
                self.head_dropout.p = self.recurrent.dropout
        with files.checkpoints(path if first else None, self.save) as save:
            run.train(task, save, first and (self.params | options)["progress"])
        parallel.gather(None)  # no rank goes on until the file is there
        return self

    def _prepare(
        self, make_task: MakeTask, given: dict[str, Any], resume: bool
    ) -> tuple[TrainingRun, Task]:
        """Bring the changed options into force, and set up a new run or find the last one."""
        old, self.settings = self.settings, normalized(self.params)
        changes = {key: new for key, new in self.settings.items() if _differ(new, old.get(key))}
        if resume:
            if self.run is None:
                raise ValueError("there is no run to resume; load a saved model first")
            options, progress = self.run.resumed_with(changes | given), self.run.progress
        else:
            if changes.keys() - {*FIT, *LIVE, "window"}:  # the old weights are another network's
                self.facts, self.run = {}, None
            if (seed := (self.settings | given)["seed"]) is not None:
                mg.manual_seed(seed)
            options = FitOptions.among(self.settings | given)
            progress = Progress(parallel.broadcast(int(generator().integers(2**62))))

        task = make_task(options, np.random.default_rng(progress.seed))
        if progress.fingerprint not in (None, task.fingerprint):
            raise ValueError("this is not the data that the run began with, so it cannot resume")
        progress.fingerprint = task.fingerprint
        _check_ranks_agree(data=task.fingerprint, options=options, checkpoint=progress)
        parallel.synchronize(self)
        run = self.run if resume and self.run else TrainingRun(self, options, progress, self.run)
        run.options = replace(options, steps=options.steps or task.steps)
        return run, task

    # Files

    def save(self, path: files.FilePath) -> None:
        """Write all that is needed to use the model and to resume its training."""
        self.require_fitted()
        arrays = {f"model.{key}": array for key, array in self.state_dict().items()}
        settings = {name: value for name, value in self.settings.items() if name != "cell"}
        about = {"cell": self.cell_name, "settings": settings, "facts": self.facts}
        about["frozen"] = [key for key, leaf in self.named_tensors() if not leaf.requires_grad]
        if self.run is not None:
            arrays |= self.run.state_dict()
            about |= {"plan": asdict(self.run.options), "progress": asdict(self.run.progress)}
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
            return cls._restore(json.loads(metadata["about"]), arrays, cell).eval()
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from error
        except (TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
            fault = "needs the cell that it was made with" if cell else "has a damaged description"
            raise ValueError(f"{path} {fault}: {error}") from error
        except ValueError as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from error

    @classmethod
    def _restore(cls, about: Any, arrays: dict[str, Array], cell: CellKind | None) -> Self:
        if cell is None and about["cell"] not in CELLS:
            raise ValueError(f"it needs its own cell, as in load(path, cell={about['cell']})")
        model = cls(cell or about["cell"], **about["settings"])  # type: ignore[arg-type]
        model.facts = {name: restored(name, fact) for name, fact in about["facts"].items()}
        model._build()
        model.load_state_dict(arrays, "model.")
        weights = dict(model.named_parameters())
        for key, array in arrays.items():
            group, _, name = key.partition(".")
            if (name in weights or group == "optimizer") and not np.isfinite(array).all():
                raise ValueError(f"it is damaged, with NaN or infinity in {key}")
        for name in weights.keys() & about.get("frozen", ()):
            weights[name].requires_grad = False
        if "plan" in about:
            options, progress = FitOptions(**about["plan"]), Progress(**about["progress"])
            model._check(model.params | asdict(options))
            model.run = TrainingRun(model, options, progress)
            model.run.load_state_dict(arrays)
        return model


def _differ(a: Any, b: Any) -> bool:
    return a is not b and not np.array_equal(a, b)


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
