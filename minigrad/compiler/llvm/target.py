"""The processor that code is written for, and turning that code into something to call."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.compiler.llvm.ir import Module


@dataclass(frozen=True)
class Target:
    """A processor in LLVM's words, such as ("x86_64-unknown-linux-gnu", "haswell", "+avx2")."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512f" in self.features else 32 if "+avx2" in self.features else 16

    @property
    def has_float16(self) -> bool:
        return "+f16c" in self.features or not self.is_x86

    @property
    def has_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    def module(self, purpose: str) -> Module:
        return Module(f"minigrad_{purpose}_{hash(self) % 2**32:x}", self)


@dataclass(frozen=True)
class Vectors:
    """How a target computes in one dtype, with the factors of products `paired` or not."""

    target: Target
    dtype: np.dtype[Any]
    paired: bool = False

    @property
    def kind(self) -> str:
        return "float" if self.dtype.itemsize == 4 else "double"

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def across(self) -> int:
        """Vectors in a row of a product's tile. Six rows fill three quarters of the registers."""
        return self.target.registers // 8

    @property
    def panel(self) -> int:
        return self.lanes * self.across

    def last_panel(self, width: int) -> int:
        """How many vectors wide the last panel of a matrix is."""
        return (width - 1) % self.panel // self.lanes + 1

    def module(self, purpose: str) -> Module:
        return self.target.module(f"{purpose}_{'pairs' if self.paired else self.kind}")


# Held while LLVM is in use, and across a fork, whose child would inherit LLVM's own lock for ever.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

# The functions of Python's that native code calls, to let other threads run and to notice Ctrl-C.
_FROM_PYTHON = """
    PyEval_SaveThread PyEval_RestoreThread PyGILState_Ensure PyGILState_Release PyErr_CheckSignals
"""


@functools.cache
def obstacle() -> str | None:
    """Why no code can be compiled here, if that is so."""
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed"
    try:
        with lock:
            import llvmlite

            if tuple(map(int, llvmlite.__version__.split(".")[:2])) < (0, 45):
                return f"llvmlite is {llvmlite.__version__}, and 0.45 or later is needed"
            llvm().check_jit_execution()
    except (OSError, ImportError) as error:
        return f"this system does not let llvmlite run code ({error})"
    return None


@functools.cache
def llvm() -> Any:
    """llvmlite, which takes a moment to import."""
    import llvmlite.binding

    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    functions = {name: getattr(ctypes.pythonapi, name) for name in _FROM_PYTHON.split()}
    if sys.platform == "win32":
        functions["minigrad_yield"] = ctypes.windll.kernel32.SwitchToThread
    else:
        functions["minigrad_yield"] = ctypes.CDLL(None).sched_yield
    for name, function in functions.items():
        llvmlite.binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return llvmlite.binding


@functools.cache
def host() -> Target:
    with lock:
        features = llvm().get_host_cpu_features().flatten()
        return Target(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)


class Loaded(dict[str, int]):
    """The addresses of a module's functions. Its code is freed along with this object."""

    def __init__(self, module: Module) -> None:
        with lock:
            context = llvm().create_context()
            engine = _compiled(module, context)
            self.update({f.name: engine.get_function_address(f.name) for f in module.functions})
        weakref.finalize(self, _free, engine, context).atexit = False  # a thread may still be in it


def _free(engine: Any, context: Any) -> None:
    with lock:  # left to itself, Python frees the context first, and LLVM crashes
        engine.close()
        context.close()


def load_for_good(module: Module) -> dict[str, int]:
    """Load a module that others call, and return the addresses of its functions."""
    with lock:
        return _load_for_good(module)


@functools.cache
def _load_for_good(module: Module) -> dict[str, int]:
    context = llvm().create_context()
    engine = _compiled(module, context)
    addresses = {f.name: engine.get_function_address(f.name) for f in module.functions}
    llvm().add_symbol(module.name, addresses[module.name])
    engine.detach()  # it is never freed, since a thread may still be in it when Python exits
    context.detach()
    return addresses


def assembly(module: Module) -> str:
    """The module's machine code as text, for any target."""
    parsed, machine = _prepared(module, llvm().create_context())
    return str(machine.emit_assembly(parsed))


def _compiled(module: Module, context: Any) -> Any:
    for library in module.libraries:
        load_for_good(library)
    engine = llvm().create_mcjit_compiler(*_prepared(module, context))
    engine.finalize_object()
    return engine


def _prepared(module: Module, context: Any) -> tuple[Any, Any]:
    target = module.target
    family = llvm().Target.from_triple(target.triple)
    machine = family.create_target_machine(target.cpu, target.features, opt=2, jit=True)
    parsed = llvm().parse_assembly(str(module), context)
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The code is written in vectors already. LLVM's full pipeline would only take time.
    passes = llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options()))
    return parsed, machine
