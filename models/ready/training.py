"""The one training loop: AdamW with clipping, a warm-up, and a cosine decay."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

import minigrad as mg
from minigrad import parallel
from minigrad.files.matching import matched, under
from minigrad.models.module import Module, check_sizes
from minigrad.tensors import Array, Value

CHECKS = 10  # how many times a run measures the validation loss, and saves
HOPELESS = 20  # a loss this many times worse than blind guessing means that the run has diverged
SNAPSHOT_EVERY = 16  # updates

Carried = tuple[Array, ...]  # the state that a batch hands to the next: (layers, rows, ...) each
Batch = tuple[tuple[Array | None, ...], int]  # and how many targets its loss is the mean of
History = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class FitOptions:
    """`validation` is the share of the data that is held out."""

    steps: int | None = None  # how many updates; by default, a number that suits the data
    batch_size: int = 32
    lr: float = 0.01
    weight_decay: float = 0.1
    clip: float = 1.0
    validation: float = 0.1

    def __post_init__(self) -> None:
        check_sizes(steps=1 if self.steps is None else self.steps, batch_size=self.batch_size)
        for name, valid, expected in (
            ("lr", 0 < self.lr < math.inf, "a finite number above 0"),
            ("weight_decay", 0 <= self.weight_decay < math.inf, "a finite number, 0 or more"),
            ("clip", self.clip > 0, "a number above 0"),
            ("validation", 0 <= self.validation < 1, "a share, from 0 to below 1"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        return cls(**{name: options[name] for name in cls.__dataclass_fields__})


class Task(NamedTuple):
    """What a model is to learn from its data.

    `batch(update, rows, rng)` makes some rows of an update's batch, with NumPy.
    `loss(model, *arrays, *carried)` gives their loss and then the state to carry, with ops alone.
    """

    batch: Callable[[int, slice, np.random.Generator], Batch]
    loss: Callable[..., tuple[Value, ...]]
    validate: Callable[[], float] | None
    blind_loss: float  # the most that a batch costs a model that has learnt nothing
    steps: int  # a number of updates that suits the data
    fingerprint: int  # a checksum of the data


@dataclass
class Progress:
    """How far a run has come. Each update's random numbers follow from `seed` and `step`."""

    seed: int
    fingerprint: int | None = None
    step: int = 0
    best_loss: float | None = None
    earlier: int = 0  # the updates of the model's runs before this one

    def __post_init__(self) -> None:
        check_sizes(0, seed=self.seed, step=self.step, earlier=self.earlier)
        if not isinstance(self.best_loss, float | None):
            raise ValueError(f"best_loss must be a number, not {self.best_loss!r}")


class Snapshot(NamedTuple):
    """A run between two updates, to which it returns after Ctrl-C or divergence."""

    step: int
    carried: Carried
    model: dict[str, Array]
    optimizer: dict[str, Array]
    time: float


class TrainingRun:
    """A model's training, with all that is needed to stop it and carry on."""

    def __init__(
        self, model: Module, options: FitOptions, progress: Progress, last: Self | None = None
    ) -> None:
        self.model, self.options, self.progress = model, options, progress
        self.optimizer = mg.optim.AdamW(model.parameters(), options.lr, (0.9, 0.99))
        self.carried: Carried = ()
        self.best: dict[str, Array] = {}  # the weights with the lowest validation loss so far
        self.history: History = {"training": [], "validation": []}
        if last is not None:
            self.history, progress.earlier = last.history, last.updates

    @property
    def updates(self) -> int:
        """How many the model has had, in all its runs."""
        return self.progress.earlier + self.progress.step

    def resumed_with(self, changes: dict[str, Any]) -> FitOptions:
        """The options with which to carry on."""
        old = asdict(self.options)
        for name in changes.keys() - {"steps", "lr", "seed", "progress"}:
            if name not in old or changes[name] != old[name]:
                raise ValueError(f"a resumed run may change only steps and lr, not {name}")
        options = FitOptions.among(old | changes)
        if options.steps is None or options.steps < self.progress.step:
            raise ValueError(f"steps counts all updates, and {self.progress.step} are made already")
        return options

    @np.errstate(all="ignore")  # divergence is reported once, by name
    def train(self, task: Task, save: Callable[[], None], show_progress: bool) -> None:
        """Make the remaining updates, and end on the weights that validated best."""
        from tqdm.auto import tqdm

        progress, steps = self.progress, self.options.steps or task.steps
        latest = good = self._snapshot()  # where Ctrl-C returns to, and where divergence does
        par = None  # the loss of a model that has learnt nothing
        regular, update = True, self._updater(task)
        bar = tqdm(total=steps, initial=progress.step, unit="update", disable=not show_progress)
        self.model.train()
        try:
            while True:
                share = mg.optim.warmup_cosine(progress.step, steps, steps // 50)
                self.optimizer.lr = self.options.lr * share
                loss, carried = update(progress.step)
                par = par or max(task.blind_loss, loss)
                if not loss < HOPELESS * par:
                    raise FloatingPointError(f"the loss is {loss:.3g}")
                if loss <= par and regular:
                    good = latest
                if progress.step >= steps:  # the last loss only vouches for the weights before it
                    self._return_to(latest)
                    break
                self.carried, progress.step = carried, progress.step + 1
                self.history["training"].append((self.updates, loss))
                due = progress.step * CHECKS % steps < CHECKS
                if due and task.validate:
                    self._validate(task.validate)
                # The clock bounds what Ctrl-C loses. It differs by rank, so `good` ignores it.
                regular = due or progress.step % SNAPSHOT_EVERY == 0
                if regular or time.monotonic() > latest.time + 1:
                    latest = self._snapshot()
                if due:
                    save()
                best = f", validation {progress.best_loss:.3f}" if self.best else ""
                bar.set_postfix_str(f"loss {loss:.3f}{best}", refresh=False)
                bar.update()
            if task.validate and not self.best:
                self._validate(task.validate)
            if self.best:
                self.model.load_state_dict(self.best)
        except FloatingPointError as error:
            failed_at = progress.step
            self._return_to(good)
            save()
            raise FloatingPointError(
                f"training diverged after {failed_at} updates ({error}). The model keeps its good "
                f"weights from update {good.step}; try a learning rate below {self.options.lr:g}"
            ) from error
        except (KeyboardInterrupt, ConnectionAbortedError):  # Ctrl-C, or another rank's end
            self._return_to(latest)  # it may have come halfway through an update
            save()
            raise
        finally:
            bar.close()
            self.model.eval()
            # Whatever comes next finds the ranks alike, in their shares and their random numbers.
            parallel.share(parallel.size())
            mg.manual_seed(progress.seed + progress.step)
        save()

    def _updater(self, task: Task) -> Callable[[int], tuple[float, Carried]]:
        """A function that makes an update, and gives the batch's loss before it and the next state.

        Each run traces afresh, so it sees whatever a cell reads as it is now.
        """
        model, optimizer, options, loss_of = self.model, self.optimizer, self.options, task.loss
        rows, alone = parallel.share(options.batch_size), parallel.size() == 1
        optimizer.weight_decay = options.weight_decay

        @mg.jit
        def descend() -> None:
            mg.optim.clip_grad_norm(optimizer.parameters, options.clip)
            optimizer.step()

        @mg.jit
        def learn(*arrays: Value) -> list[Value]:
            results = loss_of(model, *arrays)
            results[0].backward()
            if alone:
                descend()
            return [x.detach() for x in results]

        def update(step: int) -> tuple[float, Carried]:
            mg.manual_seed(seed := self.progress.seed + step)
            optimizer.zero_grad()
            loss, terms, state = 0.0, 0, []
            if rows.start < rows.stop:  # there may be more ranks than rows
                arrays, terms = task.batch(step, rows, np.random.default_rng(seed))
                carried = (part[:, rows] for part in self.carried)
                loss, *state = (x.numpy() for x in learn(*arrays, *carried))
            if alone:
                return float(loss), tuple(state)
            parallel.average_gradients(optimizer.parameters, terms)
            descend()
            # With the whole batch's loss and state, rank 0 can save at any time.
            sums, counts, states = zip(*parallel.gather((float(loss) * terms, terms, state)))
            whole = (np.concatenate(parts, axis=1) for parts in zip(*filter(None, states)))
            return sum(sums) / max(sum(counts), 1), tuple(whole)

        return update

    def _validate(self, validate: Callable[[], float]) -> None:
        loss, best = parallel.broadcast(validate()), self.progress.best_loss
        self.history["validation"].append((self.updates, loss))
        if loss < (math.inf if best is None else best):
            self.best, self.progress.best_loss = self.model.state_dict(), loss

    def _snapshot(self) -> Snapshot:
        states = self.model.state_dict(), self.optimizer.state_dict()
        return Snapshot(self.progress.step, self.carried, *states, time.monotonic())

    def _return_to(self, snapshot: Snapshot) -> None:
        self.progress.step, self.carried = snapshot.step, snapshot.carried
        self.model.load_state_dict(snapshot.model)
        self.optimizer.load_state_dict(snapshot.optimizer)
        for curve in self.history.values():
            curve[:] = [(update, loss) for update, loss in curve if update <= self.updates]

    def state_dict(self) -> dict[str, Array]:
        groups = {
            "optimizer": self.optimizer.state_dict(),
            "best": self.best,
            "carried": {str(i): part for i, part in enumerate(self.carried)},
            "history": {name: np.array(curve) for name, curve in self.history.items() if curve},
        }
        return {f"{name}.{key}": a for name, group in groups.items() for key, a in group.items()}

    def load_state_dict(self, arrays: Mapping[str, Array]) -> None:
        self.optimizer.load_state_dict(arrays, "optimizer.")
        if self.progress.best_loss is not None:
            self.best = matched(arrays, self.model.state_dict(), "model", "best.")
        carried = under("carried.", arrays)
        self.carried = tuple(carried[str(i)] for i in range(len(carried)))
        for name, curve in under("history.", arrays).items():
            self.history[name] = [(int(update), loss) for update, loss in curve.tolist()]
