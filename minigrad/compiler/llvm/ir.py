"""A small language for writing LLVM functions: Python's operators on values, `with` for loops.

    code = module.function("double_all", "address", "count")
    numbers = code["address"].pointer("float")
    with code.loop(0, code["count"]) as i:
        (numbers + i).store((numbers + i).load() * 2)

Every function takes 64-bit integers, of which some are addresses.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minigrad.compiler.llvm import halves

if TYPE_CHECKING:
    from minigrad.compiler.llvm.target import Target

Operand: TypeAlias = "Val | float"
BITS = {"half": 16, "float": 32, "double": 64, "i1": 1}
BITS |= {f"{sign}{bits}": bits for sign in "iu" for bits in (8, 16, 32, 64)}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def kind_of(dtype: np.dtype[Any]) -> str:
    """LLVM's name for a dtype, but with a "u" if it is unsigned."""
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def _arithmetic(
    floats: str, signed: str, unsigned: str = "", swap: bool = False
) -> Callable[[Val, Operand], Val]:
    def method(self: Val, other: Operand) -> Val:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        name = floats if self.is_float else signed if self.is_signed else unsigned or signed
        kind = "i1" if "cmp" in name else self.kind
        return self.code.emit(kind, self.lanes, f"{name} {a}, {b.name}")

    return method


class Val:
    """A number, or a vector of `lanes` numbers, in the code being written."""

    def __init__(self, code: Function, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.type = type_name(kind, lanes)
        self.is_float = kind in _FLOATS.values()
        self.is_signed = kind[0] == "i" and kind != "i1"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("frem", "srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> Val:
        return self.code.emit(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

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
        if type_name(kind, self.lanes) == self.type:
            return Val(self.code, kind, self.lanes, self.name)
        return self.code.emit(kind, self.lanes, text)

    def cast(self, kind: str) -> Val:
        """As NumPy's astype."""
        if kind == self.kind:
            return self
        if "half" in (kind, self.kind):
            if "float" not in (kind, self.kind):
                return self.cast("float").cast(kind)  # processors convert it from and to that alone
            if not self.code.module.target.has_float16:
                return halves.narrowed(self) if kind == "half" else halves.widened(self)
        if kind == "i1":
            return self.differs(0)
        wider, to_float = BITS[kind] > BITS[self.kind], kind in _FLOATS.values()
        if self.is_float and to_float:
            return self.convert("fpext" if wider else "fptrunc", kind)
        if self.is_float:  # out of range, LLVM's result is not even some number until it is frozen
            how, wide = "fptoui" if kind == "u64" else "fptosi", "i32" if kind == "i32" else "i64"
            return self.code.emit(wide, self.lanes, f"freeze {self.convert(how, wide)}").cast(kind)
        if to_float:
            return self.convert("sitofp" if self.is_signed else "uitofp", kind)
        return self.convert(("sext" if self.is_signed else "zext") if wider else "trunc", kind)

    def any(self) -> Val:
        """Whether any of these booleans is true."""
        if self.lanes == 1:
            return self
        return self.code.external(f"llvm.vector.reduce.or.v{self.lanes}i1", "i1", 1, self)

    def lane(self, number: int) -> Val:
        return self.shuffle(self, [number]) if self.lanes > 1 else self

    @staticmethod
    def joined(numbers: Sequence[Val]) -> Val:
        vector = numbers[0].splat(len(numbers))
        for lane, number in enumerate(numbers[1:], 1):
            text = f"insertelement {vector}, {number}, i32 {lane}"
            vector = vector.code.emit(vector.kind, vector.lanes, text)
        return vector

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
        self.is_bool = item == "i1"  # which takes a byte in memory
        item = "u8" if self.is_bool else item
        self.value, self.item, self.code = value, item, value.code
        self.aligned = f"align {BITS[item] // 8}"

    def __add__(self, count: Operand) -> Pointer:
        count = self.code.integer(count)
        text = f"getelementptr {type_name(self.item, 1)}, {self.value}, {count}"
        moved = self.value if count.name == "0" else self.code.emit("ptr", 1, text)
        return Pointer(moved, "i1" if self.is_bool else self.item)

    def to(self, item: str) -> Pointer:
        return Pointer(self.value, item)

    def __getitem__(self, index: Operand) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Operand, x: Operand | Pointer) -> None:
        (self + index).store(self.code.integer(x))

    def fields(self, kind: Any) -> Any:
        """The named tuple `kind`, filled with the items from here on."""
        return kind(*(self[i] for i in range(len(kind._fields))))

    def address(self) -> Val:
        return self.value.convert("ptrtoint", "i64")

    def load(self, lanes: int = 1, stride: Operand = 1) -> Val:
        if lanes == 1 or stride == 1:
            text = f"load {type_name(self.item, lanes)}, {self.value}, {self.aligned}"
            x = self.code.emit(self.item, lanes, text)
            return x.differs(0) if self.is_bool else x
        if stride == 0:
            return self.load().splat(lanes)
        return Val.joined([self[stride * lane] for lane in range(lanes)])

    def load_some(self, lanes: int, count: Val) -> Val:
        """The first `count` floats, and then zeros. The memory after them is not touched."""
        code = self.code
        wanted = code.vector(range(lanes), "i32") < count.at_most(lanes).cast("i32")
        arguments = self.value, code.constant(4, "i32"), wanted, code.constant(0, "float", lanes)
        return code.external(f"llvm.masked.load.v{lanes}f32.p0", "float", lanes, *arguments)

    def prefetch(self, to_write: bool) -> None:
        """Start bringing this address into the cache. It need not be a valid one."""
        flags = (self.code.constant(n, "i32") for n in (to_write, 3, 1))
        self.code.external("llvm.prefetch.p0", "void", 1, self.value, *flags)

    def store(self, x: Val, stride: Operand = 1) -> None:
        if x.lanes == 1 or stride == 1:
            x = x.cast("u8") if self.is_bool else x
            self.code.lines.append(f"store {x}, {self.value}, {self.aligned}")
        else:
            for lane in range(x.lanes):
                (self + stride * lane).store(x.lane(lane))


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
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.result: Val | None = None
        self._numbers = itertools.count()

    def __getitem__(self, parameter: str) -> Val:
        return Val(self, "i64", 1, f"%{parameter}")

    def __str__(self) -> str:
        parameters = ", ".join(str(self[name]) for name in self.parameters)
        kind = self.result.type if self.result else "void"
        head = f"define {kind} @{self.name}({parameters}) nounwind {{"
        return "\n".join([head, *self.entry, *self.lines, f"ret {self.result or kind}", "}"])

    def emit(self, kind: str, lanes: int, text: str) -> Val:
        result = Val(self, kind, lanes, f"%v{next(self._numbers)}")
        self.lines.append(text if kind == "void" else f"{result.name} = {text}")
        return result

    def constant(self, x: float, kind: str = "i64", lanes: int = 1) -> Val:
        if kind not in _FLOATS.values():
            half = 1 << BITS[kind] - 1
            text = str((int(x) + half) % (2 * half) - half)
        else:  # LLVM wants the bits of a double, even for a float
            with np.errstate(over="ignore"):
                exact = float(np.array(x, f"f{BITS[kind] // 8}"))
            text = "0x" + struct.pack(">d", exact).hex()
        return Val(
            self, kind, lanes, text if lanes == 1 else f"splat ({type_name(kind, 1)} {text})"
        )

    def vector(self, numbers: Sequence[int], kind: str) -> Val:
        return Val(self, kind, len(numbers), f"<{', '.join(f'{kind} {n}' for n in numbers)}>")

    def integer(self, x: Operand | Pointer) -> Val:
        if isinstance(x, Pointer):
            return x.address()
        return x if isinstance(x, Val) else self.constant(x)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written meanwhile runs first, so all the function can use its values."""
        lines, self.lines = self.lines, self.entry
        yield
        self.lines = lines

    def allocate(self, kind: str, lanes: int = 1, count: int = 1) -> Pointer:
        item = type_name("u8" if kind == "i1" else kind, lanes)
        with self.at_entry():
            return Pointer(self.emit("ptr", 1, f"alloca {item}, i32 {count}"), kind)

    def allocate_now(self, count: Val) -> Pointer:
        return Pointer(self.emit("ptr", 1, f"alloca i64, {count}"), "i64")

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

    def __str__(self) -> str:
        return "\n".join([*sorted(self.declarations), *map(str, self.functions)])


def type_name(kind: str, lanes: int) -> str:
    kind = f"i{kind[1:]}" if kind[0] == "u" else kind
    return kind if lanes == 1 else f"<{lanes} x {kind}>"
