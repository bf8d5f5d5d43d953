"""`jit`: a function that is traced once for each signature, and is then one native call."""

from __future__ import annotations

import collections
import functools
import re
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from minigrad.loops.arguments import calling, is_data, is_value, leaves, mapped, signature
from minigrad.loops.arrays import ArrayArgument, StartOver
from minigrad.loops.effects import EffectsTrace
from minigrad.loops.guards import Guards, set_attributes, watching_attributes
from minigrad.loops.replay import AGAIN, Call, Plain, Replay, Slot
from minigrad.loops.scan import can_compile, warn
from minigrad.loops.snapshot import side_effect_of
from minigrad.modes import mode
from minigrad.tensors import Tensor, Watched, as_tensor

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 1024
MOST_TRACES = 8  # for one signature, such as one in training and one in evaluation
MOST_RETRACES = 32  # in a row, of shapes that have been traced already
FEW_SHAPES = 16  # these are traced at once, and any other when it has had enough calls:
WORTH_TRACING = 256  # a trace costs about as much as that many native calls save


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a whole function: its layers, scans, losses, `backward()` and optimizer's step.

    These stay live: the arguments, every tensor's value, the attributes of modules and optimizers,
    and the function's own variables and globals. Whatever else it reads is read when it is traced.

    >>> w = mg.tensor(3.0, requires_grad=True)
    >>> optimizer = mg.optim.SGD([w], lr=0.25)
    >>> @mg.jit
    ... def update(target):
    ...     optimizer.zero_grad()
    ...     mg.mse_loss(w, target).backward()
    ...     optimizer.step()
    >>> for _ in range(3):
    ...     update(np.array(1.0))
    >>> w.item()
    1.25
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, as in @mg.jit, not {type(function).__name__}")
    return Jit(function).wrapper()


def trusted(function: Callable[P, R]) -> Callable[P, R]:
    """`jit` for minigrad's own functions, which need no audit, and fall back without a warning."""
    return Jit(function, trusted=True).wrapper()


class Jit:
    """A function's traces.

    As with a step, a new trace is audited: the next call like it is traced too, and compared, while
    a snapshot looks for side effects. A function that is `trusted` to be pure skips that.
    """

    def __init__(self, function: Callable[..., Any], trusted: bool = False) -> None:
        self.function, self.trusted = function, trusted
        self.known: dict[Hashable, list[Plain]] = {}  # by signature
        self.last: Plain | None = None
        self.audited: set[Hashable] = set()  # the outlines of traces that have passed
        self.first_given: dict[Hashable, list[weakref.ref[Tensor] | None]] = {}  # by outline
        self.misses: list[Hashable] = []  # the shapes of the traces since a call was last served
        self.shapes: set[Hashable] = set()  # the first few
        self.calls: collections.Counter[Hashable] = collections.Counter()  # of the others
        self.is_tensor: list[bool] | None = None  # each part of a result, if tensors do for arrays
        self.traces = 0
        self.impure = False

    def wrapper(self) -> Callable[..., Any]:
        function = self.function

        @functools.wraps(function, updated=())
        def call(*arguments: Any, **options: Any) -> Any:
            if mode.trace is not None or mode.eager or mode.anomaly or self.impure:
                return function(*arguments, **options)
            last = self.last
            if last is None or (result := last.call(arguments, options)) is AGAIN:
                return self._look_up(arguments, options)
            return result

        return call

    def _look_up(self, arguments: Any, options: Any) -> Any:
        if (last := self.last) is not None:
            last.forget()
        key = signature((arguments, options)), mode.grad, mode.precision
        known = next((k for k in self.known.get(key, ()) if k.serves(arguments, options)), None)
        if known is not None and known.audited:
            self.last, self.misses = known, []
            return known.call(arguments, options)
        shapes = tuple(signature(x) for x in leaves((arguments, options)) if is_data(x))
        if not can_compile():
            self.impure = True
        elif self._is_rare(shapes):
            return self._call_on_tensors(arguments, options)
        elif self._is_restless(shapes):
            culprit = key in self.known and self.known[key][0].guards.changed()
            self._give_up(
                f"{self._subject()} runs as plain Python, because "
                f"{culprit or 'a number or an object that it uses'} is new on every call; "
                "pass that as an argument, a number as np.array(number)"
            )
        else:
            return self._trace(key, arguments, options, known)
        return self.function(*arguments, **options)

    def _is_rare(self, shapes: Hashable) -> bool:
        """Whether a trace for these shapes is not yet worth its time."""
        if len(self.shapes) < FEW_SHAPES:
            self.shapes.add(shapes)
        if self.trusted or self.is_tensor is None or shapes in self.shapes:
            return False
        if len(self.calls) > MOST_SIGNATURES:
            self.calls.clear()
        self.calls[shapes] += 1
        return self.calls[shapes] < WORTH_TRACING

    def _call_on_tensors(self, *given: Any) -> Any:
        """Call the function as plain Python, with tensors wherever a trace has them."""
        arguments, options = mapped(lambda x: as_tensor(x) if is_data(x) else x, given)
        flags, result = iter(self.is_tensor or ()), self.function(*arguments, **options)
        return mapped(lambda x: as_tensor(x) if next(flags, False) and x is not None else x, result)

    def _is_restless(self, shapes: Hashable) -> bool:
        if not self.trusted:
            self.misses.append(shapes)
        return len(self.misses) - len({*self.misses}) > MOST_RETRACES

    def _trace(self, key: Hashable, arguments: Any, options: Any, earlier: Any) -> Any:
        """Make one call, which ends as a native one or else as plain Python."""
        data = filter(is_data, leaves((arguments, options)))
        call = Call(
            arguments, options, [x if isinstance(x, Tensor) else ArrayArgument(x) for x in data]
        )
        guards = Guards([] if self.trusted else [self.function, *leaves(call[:2])])
        trace, self.traces = EffectsTrace(guards, call.data), self.traces + 1
        results: list[Any] = []

        def run() -> Any:
            real = watching_attributes(lambda: trace.call(lambda: self._flat(call, trace, results)))
            trace.close()
            pairs = zip(trace.unwritten, trace.writes)  # switching a mode on is no side effect
            set_attributes([old for old, new in pairs if type(new[2]) is bool])
            return real

        try:
            if self.trusted or not (earlier or self.traces == 2):  # the first call may fill caches
                real, impurity = run(), None
            else:
                real, impurity = side_effect_of((self.function, arguments, options), run)
        except StartOver as obstacle:
            if trace.obstacle is not None:
                raise TypeError(f"under jit, {obstacle}; write y = y + 1, not y += 1") from None
            trace.close()
            set_attributes(trace.unwritten)
            self._give_up(f"{self._subject()} runs as plain Python, because {obstacle}")
            return self.function(*arguments, **options)
        set_attributes(trace.writes)
        if trace.obstacle is None and earlier and not impurity:
            impurity = earlier.difference(trace)

        if trace.obstacle is None and (reason := impurity or trace.unreturnable()):
            real = trace.run_instead(reason)
        if trace.obstacle is not None:
            message = f"{self._subject()} runs as plain Python, because {trace.obstacle}"
            self._give_up(None if trace.for_inner else message, bool(impurity) or trace.for_inner)
            self._keep(key, Plain(self.function, call, guards), call)
        else:
            outline = (
                trace.outline(),
                *(signature(x) for x in leaves(call[:2]) if is_value(x) and not is_data(x)),
            )
            replay = Replay(self.function, call, trace, results[0], self._pinned(outline, call))
            is_tensor = [x is Slot for x in leaves(results[0])]
            self.is_tensor = None if trace.arrays.changed else is_tensor
            self.audited.update([outline] if earlier else [])
            replay.audited = self.trusted or outline in self.audited
            if (result := replay.run(*replay.data_of(call))) is not AGAIN:
                self._keep(key, replay, call)
                return result
            if replay.audited:  # it can be called again, and may catch the error itself
                return self.function(*arguments, **options)
            real = trace.run_instead("a check in it fails")
        tensors = iter(real)
        return mapped(lambda x: next(tensors) if x is Slot else x, results[0])

    def _flat(self, call: Call, trace: EffectsTrace, results: list[Any]) -> list[Tensor]:
        """Call the function. Return the tensors of its result, and add the rest to `results`."""
        given, data = call[:2], iter(call.data)
        shown = mapped(lambda x: trace.shown(x, next(data)) if is_data(x) else x, given)
        for x in leaves(given):
            holds_data = isinstance(x, Collection) or hasattr(x, "__array__")
            if holds_data and not (is_data(x) or is_value(x) or isinstance(x, Watched)):
                trace.abandon(f"it is given a {type(x).__name__}, and not a plain array of numbers")
                shown = given
        try:
            changed = functools.partial(
                trace.abandon, "it changes a list or a dict that it is given"
            )
            result = calling(self.function, given, shown, changed)
        except Exception as error:
            trace.abandon("it raises")  # so that what it did before does happen
            if not self.trusted and re.search("'Tensor' object|item assign|read-only", str(error)):
                error.add_note("Under jit, arrays act as tensors; np.array(x) gives an array again")
            raise
        for x in leaves(result):
            if not (is_value(x) or isinstance(x, Tensor | np.ndarray | Watched)):
                trace.abandon(
                    f"it returns a {type(x).__name__}, and not tensors in a tuple or a dict"
                )
        results.append(mapped(lambda x: Slot if isinstance(x, Tensor) else x, result))
        return [x for x in leaves(result) if isinstance(x, Tensor)]

    def _pinned(self, outline: Hashable, call: Call) -> set[Tensor]:
        """The tensors given that have been the same ones in each trace with this outline.

        The function may also have come by them in some other way, and a trace cannot tell.
        """
        if self.trusted:
            return set()
        first = self.first_given.setdefault(outline, [*map(weakref.ref, call.data)])
        first[:] = [old if old and old() is x else None for old, x in zip(first, call.data)]
        return {x for old, x in zip(first, call.data) if old and type(x) is not ArrayArgument}

    def _subject(self) -> str:
        name = getattr(self.function, "__name__", None)
        return f"the function {name}" if name else "this function"

    def _give_up(self, message: str | None, for_good: bool = True) -> None:
        """There is no message if a scan in the function has given its own."""
        if not self.trusted:
            self.impure = for_good
            if message:
                warn(message)

    def _keep(self, key: Hashable, known: Plain, call: Call) -> None:
        """The key may hold the ids of objects, so it goes when any of them does."""
        if len(self.first_given) > MOST_SIGNATURES:
            self.first_given, self.audited = {}, set()
        if key not in self.known and len(self.known) >= MOST_SIGNATURES:
            self.known.pop(next(iter(self.known)), None)
        self.known[key] = [known, *self.known.get(key, ())][:MOST_TRACES]
        self.last = None
        known.forget()

        def drop(_: object) -> None:
            self.known.pop(key, None)
            self.last = None

        for x in leaves(call[:2]):
            if not (is_data(x) or is_value(x)):
                known.objects.append(weakref.ref(x, drop) if type(x).__weakrefoffset__ else x)
