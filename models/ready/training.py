"""The one training loop: AdamW with clipping, a warm-up, and a cosine decay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import parallel
from minigrad.files.matching import matched, under
from minigrad.models.module import Module, check_sizes
from minigrad.tensors import Array, Tensor

CHECKS = 10  # how many times a run measures the validation loss, and saves
HOPELESS = 20  # a loss this many times worse than blind guessing means that the run has diverged

Carried = tuple[Array, ...]  # the state that a batch hands to the next: (layers, rows, ...) each


@dataclass(frozen=True)
class Plan:
    """The options of `fit`. `validation` is the share of the data that is held out."""

    steps: int | None = None  # how many updates; by default, a number that suits the data
    batch_size: int = 32
    lr: float = 0.01
    weight_decay: float = 0.1
    clip: float = 1.0
    validation: float = 0.1

    def __post_init__(self) -> None:
        check_sizes(steps=1 if self.steps is None else self.steps, batch_size=self.batch_size)
        if not 0 <= self.validation < 1:
            raise ValueError(f"validation is a share, from 0 to below 1, not {self.validation!r}")
        if not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be a finite number above 0, not {self.lr!r}")


class Outcome(NamedTuple):
    """Of some rows of a batch: their mean loss, how many terms it has, and their next state."""

    loss: Tensor
    terms: int
    carried: Carried = ()


class Task(NamedTuple):
    """What a model is to learn from its data."""

    loss: Callable[[int, slice, Carried], Outcome]  # from the update's number, rows, their state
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


class Moment(NamedTuple):
    """A run between two updates. Arrays are replaced and never changed, so none is copied."""

    step: int
    carried: Carried
    values: list[Array]
    counts: list[int]
    moments: list[list[Array]]


class Run:
    """A model's training, with all that is needed to stop it and carry on."""

    def __init__(self, model: Module, plan: Plan, progress: Progress) -> None:
        self.model, self.plan, self.progress = model, plan, progress
        self.optimizer = mg.optim.AdamW(model.parameters(), plan.lr, (0.9, 0.99))
        self.carried: Carried = ()
        self.best: dict[str, Array] = {}  # the weights with the lowest validation loss so far

    @np.errstate(all="ignore")  # divergence is reported once, by name
    def train(self, task: Task, save: Callable[[], None], show_progress: bool) -> None:
        """Make the remaining updates, and end on the weights that validated best."""
        from tqdm.auto import tqdm

        progress, steps = self.progress, self.plan.steps or task.steps
        whole = good = self._moment()
        par = None
        bar = tqdm(total=steps, initial=progress.step, unit="update", disable=not show_progress)
        self.model.train()
        try:
            while True:
                mine = self._forward(task)
                loss, carried = _whole_batch(mine)
                par = par or max(task.blind_loss, loss)
                if not loss < HOPELESS * par:
                    raise FloatingPointError(f"the loss is {loss:.3g}")
                if loss <= par:
                    good = whole
                if progress.step >= steps:  # the last loss only vouches for the last update
                    break
                self._update(mine, steps)
                self.carried, progress.step = carried, progress.step + 1
                due = progress.step * CHECKS % steps < CHECKS
                if due and task.validate:
                    self._validate(task.validate)
                whole = self._moment()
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
                f"training diverged after {failed_at} updates ({error}). The model keeps its last "
                f"good weights, from update {good.step}; try a learning rate below {self.plan.lr:g}"
            ) from error
        except (KeyboardInterrupt, ConnectionAbortedError):  # Ctrl-C, or another rank's end
            self._return_to(whole)  # it may have come halfway through an update
            save()
            raise
        finally:
            bar.close()
            self.model.eval()
            # Whatever comes next finds the ranks alike, in their shares and their random numbers.
            parallel.share(parallel.size())
            mg.manual_seed(progress.seed + progress.step)
        save()

    def _forward(self, task: Task) -> Outcome:
        """Run this rank's rows of the next batch. A lone process has them all."""
        mg.manual_seed(self.progress.seed + self.progress.step)
        rows = parallel.share(self.plan.batch_size)
        if rows.start == rows.stop:  # there are more ranks than rows
            return Outcome(mg.tensor(0.0), 0)
        return task.loss(self.progress.step, rows, tuple(part[:, rows] for part in self.carried))

    def _update(self, mine: Outcome, steps: int) -> None:
        optimizer, plan = self.optimizer, self.plan
        optimizer.zero_grad()
        if mine.terms:
            mine.loss.backward()
        parallel.average_gradients(optimizer.parameters, mine.terms)
        mg.optim.clip_grad_norm(optimizer.parameters, plan.clip)
        optimizer.lr = plan.lr * mg.optim.warmup_cosine(self.progress.step, steps, steps // 50)
        optimizer.weight_decay = plan.weight_decay
        optimizer.step()

    def _validate(self, validate: Callable[[], float]) -> None:
        loss, best = parallel.broadcast(validate()), self.progress.best_loss
        if loss < (math.inf if best is None else best):
            self.best, self.progress.best_loss = self.model.state_dict(), loss

    def _moment(self) -> Moment:
        optimizer = self.optimizer
        values = [p.value for p in optimizer.parameters]
        counts, moments = [*optimizer.counts], [*optimizer.moments]
        return Moment(self.progress.step, self.carried, values, counts, moments)

    def _return_to(self, moment: Moment) -> None:
        optimizer = self.optimizer
        self.progress.step, self.carried, values, optimizer.counts, optimizer.moments = moment
        for p, value in zip(optimizer.parameters, values):
            p.value = value

    def state_dict(self) -> dict[str, Array]:
        groups = {
            "optimizer": self.optimizer.state_dict(),
            "best": self.best,
            "carried": {str(i): part for i, part in enumerate(self.carried)},
        }
        return {f"{name}.{key}": a for name, group in groups.items() for key, a in group.items()}

    def load_state_dict(self, arrays: Mapping[str, Array]) -> None:
        self.optimizer.load_state_dict(arrays, "optimizer.")
        if self.progress.best_loss is not None:
            self.best = matched(arrays, self.model.state_dict(), "model", "best.")
        carried = under("carried.", arrays)
        self.carried = tuple(carried[str(i)] for i in range(len(carried)))


def _whole_batch(mine: Outcome) -> tuple[float, Carried]:
    """The loss and the next state over all ranks. With these, rank 0 can save at any time."""
    sums, terms, states = zip(*parallel.gather((mine.loss.item() * mine.terms, *mine[1:])))
    carried = tuple(np.concatenate(parts, axis=1) for parts in zip(*filter(None, states)))
    return sum(sums) / max(sum(terms), 1), carried
