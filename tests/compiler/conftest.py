import pytest

from minigrad.compiler import large
from minigrad.compiler.runtime import kernel, threads
from minigrad.loops.compiled import compiled


@pytest.fixture
def fresh_kernels():
    """Gives the function that forgets the kernels, though not the code that they share."""

    def clear():
        compiled.cache_clear()
        large._compiled.cache_clear()

    clear()
    yield clear
    clear()


@pytest.fixture
def three_threads(monkeypatch, fresh_kernels):
    """For however little work."""
    monkeypatch.setattr(threads, "_chosen_threads", 3)
    monkeypatch.setattr(threads, "WORTH_THREADS", 1)


@pytest.fixture
def steps_run(monkeypatch, fresh_kernels):
    """The code of each scan that is run, in order."""
    codes, real = [], kernel.step_code
    monkeypatch.setattr(kernel, "step_code", lambda *scan: codes.append(real(*scan)) or codes[-1])
    return codes
