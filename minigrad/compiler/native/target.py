"""The processor that code is written for, and turning that code into something to call."""

from __future__ import annotations

import functools
import importlib.util
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.compiler.native.ir import Module


@dataclass(frozen=True)
class Target:
    """A processor in LLVM's words, such as ("x86_64-unknown-linux-gnu", "haswell", "+avx2")."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@dataclass(frozen=True)
class Vectors:
    """How a target computes in one dtype."""

    target: Target
    dtype: np.dtype[Any]

    @property
    def kind(self) -> str:
        return "float" if self.dtype.itemsize == 4 else "double"

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return 64 // self.dtype.itemsize

    @property
    def panel(self) -> int:
        """The width of a product's tile. Six rows of it fill three quarters of the registers."""
        return self.lanes * self.target.registers // 8

    def last_panel(self, width: int) -> int:
        """How many vectors wide the last panel of a matrix is."""
        return (width - 1) % self.panel // self.lanes + 1

    def module(self, purpose: str) -> Module:
        return Module(f"minigrad_{purpose}_{self.kind}_{hash(self.target) % 2**32:x}", self.target)


@functools.cache
def available() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def llvm() -> Any:
    """llvmlite, which takes a moment to import."""
    import llvmlite.binding

    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    return llvmlite.binding


@functools.cache
def host() -> Target:
    features = llvm().get_host_cpu_features().flatten()
    return Target(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)


def load(module: Module, name: str, signature: Any) -> Any:
    """One of the module's functions, with a ctypes `signature`. Its code is freed along with it."""
    context = llvm().create_context()
    engine = _compiled(module, context)
    function = signature(engine.get_function_address(name))

    def free() -> None:  # left to itself, Python frees the context first, and LLVM crashes
        engine.close()
        context.close()

    weakref.finalize(function, free).atexit = False  # at exit, a thread may still be running it
    return function


@functools.cache
def load_for_good(module: Module) -> dict[str, int]:
    """Load a module that others call, and return the addresses of its functions.

    It is never freed, since a thread may still be in it when Python exits.
    """
    context = llvm().create_context()
    engine = _compiled(module, context)
    addresses = {f.name: engine.get_function_address(f.name) for f in module.functions}
    llvm().add_symbol(module.name, addresses[module.name])
    engine.detach()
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
