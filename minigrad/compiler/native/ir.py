"""A small language for writing LLVM functions: Python's operators on values, `with` for loops.

    code = module.function("double_all", "address", "count")
    numbers = code["address"].pointer("float")
    with code.loop(0, code["count"]) as i:
        (numbers + i).store((numbers + i).load() * 2)

Every function returns nothing and takes 64-bit integers, of which some are addresses.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from minigrad.compiler.native.target import Target

Operand: TypeAlias = "Val | float"
BITS = {"float": 32, "double": 64, "i1": 1, "i8": 8, "i32": 32, "i64": 64}


def _arithmetic(floats: str, integers: str, swap: bool = False) -> Callable[[Val, Operand], Val]:
    def method(self: Val, other: Operand) -> Val:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        name = floats if self.is_float else integers
        kind = "i1" if "cmp" in name else self.kind
        return self.code.emit(kind, self.lanes, f"{name} {a}, {b.name}")

    return method


class Val:
    """A number, or a vector of `lanes` numbers, in the code being written."""

    def __init__(self, code: Function, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.type = type_name(kind, lanes)
        self.is_float = kind in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _arithmetic("fcmp olt", "icmp slt"), _arithmetic("fcmp ole", "icmp sle")
    __gt__, __ge__ = _arithmetic("fcmp ogt", "icmp sgt"), _arithmetic("fcmp oge", "icmp sge")
    equals, differs = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> Val:
        return self.code.emit(self.kind, self.lanes, f"fneg {self}")

    def like(self, x: Operand) -> Val:
        """x with this value's type."""
        if isinstance(x, Val):
            return x.splat(self.lanes)
        return self.code.constant(x, self.kind, self.lanes)

    def choose(self, yes: Operand, no: Operand) -> Val:
        """`yes if self else no`, lane by lane."""
        typed = [x for x in (yes, no) if isinstance(x, Val)] or [self.code.constant(0)]
        a, b = typed[0].like(yes), typed[0].like(no)
        return self.code.emit(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def at_most(self, limit: Operand) -> Val:
        """NaN passes."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Operand) -> Val:
        return (self < limit).choose(limit, self)

    def intrinsic(self, name: str, *others: Operand) -> Val:
        """One of LLVM's functions on floats, such as sqrt."""
        suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + f"f{BITS[self.kind]}"
        arguments = [self, *map(self.like, others)]
        return self.code.external(f"llvm.{name}.{suffix}", self.kind, self.lanes, *arguments)

    def convert(self, how: str, kind: str) -> Val:
        text = f"{how} {self} to {type_name(kind, self.lanes)}"
        return self if kind == self.kind else self.code.emit(kind, self.lanes, text)

    def splat(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        text = f"insertelement {type_name(self.kind, lanes)} poison, {self}, i32 0"
        vector = self.code.emit(self.kind, lanes, text)
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Val, picks: Sequence[int]) -> Val:
        """The given lanes, counted through this vector and then `other`."""
        if len(picks) == 1:
            return self.code.emit(self.kind, 1, f"extractelement {self}, i32 {picks[0]}")
        mask = self.code.vector(picks, "i32")
        return self.code.emit(self.kind, len(picks), f"shufflevector {self}, {other}, {mask}")

    def pointer(self, item: str) -> Pointer:
        return Pointer(self.code.emit("ptr", 1, f"inttoptr {self} to ptr"), item)


class Pointer:
    """The address of an `item`. Adding n moves it n items on."""

    def __init__(self, value: Val, item: str) -> None:
        self.value, self.item, self.code = value, item, value.code
        self.aligned = f"align {BITS[item] // 8}"

    def __add__(self, count: Operand) -> Pointer:
        count = self.code.integer(count)
        text = f"getelementptr {self.item}, {self.value}, {count}"
        return Pointer(self.code.emit("ptr", count.lanes, text), self.item)

    def __getitem__(self, index: Operand) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Operand, x: Operand | Pointer) -> None:
        (self + index).store(self.code.integer(x))

    def fields(self, kind: Any) -> Any:
        """The named tuple `kind`, filled with the items from here on."""
        return kind(*(self[i] for i in range(len(kind._fields))))

    def address(self) -> Val:
        return self.value.convert("ptrtoint", "i64")

    def load(self, lanes: int = 1, stride: int = 1) -> Val:
        if lanes == 1 or stride == 1:
            text = f"load {type_name(self.item, lanes)}, {self.value}, {self.aligned}"
            return self.code.emit(self.item, lanes, text)
        vector = self.load().splat(lanes)
        for lane in range(1, lanes if stride else 0):
            text = f"insertelement {vector}, {self[lane * stride]}, i32 {lane}"
            vector = self.code.emit(self.item, lanes, text)
        return vector

    def prefetch(self, to_write: bool) -> None:
        """Start bringing this address into the cache. It need not be a valid one."""
        flags = (self.code.constant(n, "i32") for n in (to_write, 3, 1))
        self.code.external("llvm.prefetch.p0", "void", 1, self.value, *flags)

    def store(self, x: Val, stride: int = 1) -> None:
        if x.lanes == 1 or stride == 1:
            self.code.lines.append(f"store {x}, {self.value}, {self.aligned}")
        else:
            for lane in range(x.lanes):
                (self + lane * stride).store(x.shuffle(x, [lane]))


class Variable:
    """A value that changes as a loop runs. LLVM keeps it in a register."""

    def __init__(self, first: Val) -> None:
        self.first, self.slot = first, first.code.allocate(first.kind, first.lanes)
        self.set(first)

    def get(self) -> Val:
        return self.slot.load(self.first.lanes)

    def set(self, x: Operand) -> None:
        self.slot.store(self.first.like(x))


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[str]) -> None:
        self.module, self.name, self.parameters = module, name, parameters
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def __getitem__(self, parameter: str) -> Val:
        return Val(self, "i64", 1, f"%{parameter}")

    def __str__(self) -> str:
        parameters = ", ".join(str(self[name]) for name in self.parameters)
        head = f"define void @{self.name}({parameters}) nounwind {{"
        return "\n".join([head, *self.allocations, *self.lines, "ret void", "}"])

    def emit(self, kind: str, lanes: int, text: str) -> Val:
        result = Val(self, kind, lanes, f"%v{next(self._numbers)}")
        self.lines.append(text if kind == "void" else f"{result.name} = {text}")
        return result

    def constant(self, x: float, kind: str = "i64", lanes: int = 1) -> Val:
        if kind.startswith("i"):
            text = str(int(x))
        else:  # LLVM wants the bits of a double, even for a float
            with np.errstate(over="ignore"):
                exact = float(np.float32(x)) if kind == "float" else x
            text = "0x" + struct.pack(">d", exact).hex()
        return Val(self, kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")

    def vector(self, numbers: Sequence[int], kind: str) -> Val:
        return Val(self, kind, len(numbers), f"<{', '.join(f'{kind} {n}' for n in numbers)}>")

    def integer(self, x: Operand | Pointer) -> Val:
        if isinstance(x, Pointer):
            return x.address()
        return x if isinstance(x, Val) else self.constant(x)

    def allocate(self, kind: str, lanes: int = 1, count: int = 1) -> Pointer:
        name = f"%v{next(self._numbers)}"
        self.allocations.append(f"{name} = alloca {type_name(kind, lanes)}, i32 {count}")
        return Pointer(Val(self, "ptr", 1, name), kind)

    def record(self, fields: Sequence[Operand | Pointer]) -> Pointer:
        """The fields in a row on the stack, to be passed as one argument."""
        record = self.allocate("i64", count=len(fields))
        for i, x in enumerate(fields):
            record[i] = x
        return record

    def symbol(self, name: str, item: str = "i64") -> Pointer:
        return Pointer(Val(self, "ptr", 1, f"@{name}"), item)

    def library(self, module: Module) -> Pointer:
        """The address of a module's main function. That module is loaded before this one."""
        self.module.libraries.add(module)
        self.module.declarations.add(f"declare void @{module.name}()")
        return self.symbol(module.name)

    def call(self, function: Pointer, *arguments: Operand | Pointer) -> None:
        listed = ", ".join(str(self.integer(x)) for x in arguments)
        self.lines.append(f"call void {function.value.name}({listed})")

    def external(self, name: str, kind: str, lanes: int, *arguments: Val) -> Val:
        """Call a function of LLVM's or of the system's."""
        head = f"{type_name(kind, lanes)} @{name}"
        self.module.declarations.add(f"declare {head}({', '.join(x.type for x in arguments)})")
        return self.emit(kind, lanes, f"call {head}({', '.join(map(str, arguments))})")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        label = f"if{next(self._numbers)}"
        self.lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        """A `while` loop."""
        label = f"loop{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        self.lines.append(f"br {condition()}, label %{label}.body, label %{label}.end")
        self.lines.append(f"{label}.body:")
        yield
        self.lines += [f"br label %{label}", f"{label}.end:"]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        """`for i in range(start, stop, step)`"""
        fixed = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if fixed and start < stop <= start + step:  # one turn needs no loop
            yield self.integer(start)
            return
        counter = Variable(self.integer(start))
        with self.repeat(lambda: counter.get() < stop):
            i = counter.get()
            yield i
            counter.set(i + step)


class Module:
    """Functions that are compiled together. The main one has the module's name."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self.functions: list[Function] = []
        self.declarations: set[str] = set()
        self.libraries: set[Module] = set()

    def function(self, name: str, *parameters: str) -> Function:
        self.functions.append(Function(self, name, parameters))
        return self.functions[-1]

    def table(self, name: str, numbers: Sequence[int]) -> None:
        listed = ", ".join(f"i64 {n}" for n in numbers)
        self.declarations.add(f"@{name} = private constant [{len(numbers)} x i64] [{listed}]")

    def __str__(self) -> str:
        return "\n".join([*sorted(self.declarations), *map(str, self.functions)])


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"
