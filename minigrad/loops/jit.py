"""`jit`: a function that is traced once for each signature, and is then one native call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from minigrad import compiler
from minigrad.loops.arguments import is_data, is_value, leaves, mapped, signature
from minigrad.loops.audit import difference
from minigrad.loops.effects import ArrayArgument, EffectsTrace
from minigrad.loops.guards import Guards, python_function, set_attributes, watching_attributes
from minigrad.loops.replay import AGAIN, Call, Plain, Replay, Slot
from minigrad.loops.scan import warn
from minigrad.loops.snapshot import side_effect_of
from minigrad.modes import mode
from minigrad.tensors import Tensor

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 1024
MOST_TRACES = 8  # for one signature, such as one in training and one in evaluation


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
        self.function, self.trusted, self.own = function, trusted, python_function(function)
        self.known: dict[Hashable, list[Plain]] = {}  # by signature
        self.last: Plain | None = None
        self.audited: set[Hashable] = set()  # the outlines of traces that have passed
        self.traces = 0
        self.impure = False

    def wrapper(self) -> Callable[..., Any]:
        function = self.function

        @functools.wraps(function, updated=())
        def call(*arguments: Any, **options: Any) -> Any:
            if mode.trace is not None or mode.eager or mode.anomaly or self.impure:
                return function(*arguments, **options)
            last = self.last
            if last is None or (result := last(arguments, options)) is AGAIN:
                return self._look_up(arguments, options)
            return result

        return call

    def _look_up(self, arguments: Any, options: Any) -> Any:
        if (last := self.last) is not None:
            last.forget()
        key = signature((arguments, options)), mode.grad, mode.precision
        known = next((k for k in self.known.get(key, ()) if k.serves(arguments, options)), None)
        if known is not None and known.audited:
            self.last = known
            return known(arguments, options)
        if obstacle := compiler.obstacle():
            self._give_up(obstacle)
            return self.function(*arguments, **options)
        return self._trace(key, arguments, options, known)

    def _trace(self, key: Hashable, arguments: Any, options: Any, earlier: Any) -> Any:
        """Make one call, which ends as a native one or else as plain Python."""
        shown = mapped(_as_traced, (arguments, options))
        call = Call(arguments, options, [x for x in leaves(shown) if isinstance(x, Tensor)])
        trace, self.traces = EffectsTrace(Guards(self.own), call.data), self.traces + 1
        results = []

        def flat() -> list[Tensor]:
            for x in leaves(shown):
                if not (isinstance(x, Tensor) or is_value(x)) and hasattr(x, "__array__"):
                    trace.abandon(f"it is given a {type(x).__name__}, and not an array of numbers")
            result = self.function(*shown[0], **shown[1])
            results.append(mapped(lambda x: Slot if isinstance(x, Tensor) else x, result))
            return [x for x in leaves(result) if isinstance(x, Tensor)]

        def run() -> Any:
            real = watching_attributes(lambda: trace.call(flat))
            trace.close()
            set_attributes(trace.flags_before)  # switching a mode on is no side effect
            return real

        if self.trusted or not (earlier or self.traces == 2):  # the first call may fill caches
            real, impurity = run(), None
        else:
            real, impurity = side_effect_of((self.function, arguments, options), run)
        set_attributes(trace.writes)
        if trace.obstacle is None and earlier and not impurity:
            impurity = difference(
                earlier.traced, earlier.constants, trace.program(), trace.closed()
            )

        if trace.obstacle is None and (obstacle := impurity or trace.unreturnable()):
            real = trace.run_instead(obstacle)
        if trace.obstacle is not None:
            self._give_up(trace.obstacle, bool(impurity) or trace.for_inner, trace.for_inner)
            self._keep(key, Plain(self.function, call, trace.guards), call)
        else:
            replay = Replay(self.function, call, trace, results[0])
            outline = trace.outline(), *(x for x in leaves(shown) if type(x) is bool)
            self.audited.update([outline] if earlier else [])
            replay.audited = self.trusted or outline in self.audited
            if (result := replay.run(*replay.data_of(call))) is not AGAIN:
                self._keep(key, replay, call)
                return result
            real = trace.run_instead("a check in it fails")
        tensors = iter(real)
        return mapped(lambda x: next(tensors) if x is Slot else x, results[0])

    def _give_up(self, obstacle: str, for_good: bool = True, told: bool = False) -> None:
        self.impure = for_good and not self.trusted
        if not (self.trusted or told):
            name = f"the function {self.own.__name__}" if self.own else "this function"
            warn(f"{name} runs as plain Python, because {obstacle}")

    def _keep(self, key: Hashable, known: Plain, call: Call) -> None:
        """The key may hold the ids of objects, so it goes when any of them does."""
        if key not in self.known and len(self.known) >= MOST_SIGNATURES:
            self.known.pop(next(iter(self.known)), None)
        self.known[key] = [known, *self.known.get(key, ())][:MOST_TRACES]
        self.last = known if known.audited else None

        def drop(_: object) -> None:
            self.known.pop(key, None)
            self.last = None

        for x in leaves(call[:2]):
            if not (is_data(x) or is_value(x)):
                known.objects.append(weakref.ref(x, drop) if type(x).__weakrefoffset__ else x)


def _as_traced(x: Any) -> Any:
    return ArrayArgument(x) if is_data(x) and not isinstance(x, Tensor) else x
