"""Real launches of mpiexec, on this machine."""

import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad.cli import main
from minigrad.models import LanguageModel

SCRIPT = str(Path(__file__).with_name("on_each_rank.py"))
JOBS = SimpleNamespace(**runpy.run_path(SCRIPT))
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
TRAIN = "train text --hidden 4 --window 3 --batch 5 --steps 4 --seed 0"

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the first fit", "ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(JOBS.TEXT)


def launch(ranks, *arguments):
    if not (MPIEXEC and find_spec("mpi4py")):
        pytest.skip("needs mpiexec and mpi4py")
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            out, errors = job.communicate(timeout=60)
        finally:
            job.terminate()  # mpiexec then ends its ranks
    return job.returncode, out, errors


def assert_close(arrays, expected, tolerance=1e-10):
    assert arrays.keys() == expected.keys()
    for key in expected:
        assert_allclose(arrays[key], expected[key], rtol=0, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_end_with_the_weights_of_one_process(ranks):
    status, _, errors = launch(ranks, SCRIPT, "train_all")
    assert status == 0, errors
    JOBS.train_all()
    alone, results = mg.load("0-of-1"), [mg.load(f"{r}-of-{ranks}") for r in range(ranks)]
    del alone["threads"]
    assert sum(result.pop("threads") for result in results) <= max(ranks, os.cpu_count())
    assert_close(results[0], alone)
    assert_equal(results, [results[0]] * ranks)


@pytest.mark.parametrize("how", JOBS.ENDS)
def test_a_rank_that_fails_ends_the_job_and_the_file_resumes(how):
    assert launch(2, SCRIPT, "fit_to_file", how)[0] != 0
    model = LanguageModel.load("model")
    assert model.run.progress.step in (4, 5)
    model.fit(JOBS.TEXT, resume=True, progress=False)
    JOBS.fit_to_file()
    assert_close(model.state_dict(), LanguageModel.load("model").state_dict())


@pytest.mark.parametrize("job", ["fail_while_the_other_is_busy", "fail_before_the_ranks_meet"])
def test_a_failure_outside_training_ends_the_job_too(job):
    status, _, errors = launch(2, SCRIPT, job)
    assert status != 0 and "rank 1 fails" in errors


def test_ranks_with_different_data_are_refused():
    status, _, errors = launch(2, SCRIPT, "different_data")
    assert status != 0 and "ranks 0 and 1 differ in their data" in errors


def test_the_command_prints_and_saves_once_and_resumes_with_other_ranks():
    status, out, errors = launch(2, "-m", "minigrad", *TRAIN.split())
    assert status == 0 and out.count("validation loss") == 1 and errors.count(" 0/4") == 1
    assert sorted(os.listdir()) == ["text", "text.safetensors"]
    more = ["--resume", "--steps", "6"]
    assert launch(3, "-m", "minigrad", *TRAIN.split(), *more)[0] == 0
    assert (
        main([*TRAIN.split(), "-o", "alone"]) == main([*TRAIN.split(), "-o", "alone", *more]) == 0
    )
    assert_close(mg.load("text.safetensors"), mg.load("alone"), 1e-5)  # float32


def test_a_mistake_that_all_ranks_make_is_reported_once():
    status, _, errors = launch(2, "-m", "minigrad", "train", "absent")
    assert status != 0 and errors.count("minigrad: absent") == 1


def test_without_mpi4py_it_says_what_to_install():
    hidden = "import sys; sys.modules['mpi4py'] = None; import minigrad.__main__"
    status, _, errors = launch(2, "-c", hidden, *TRAIN.split())
    assert status != 0 and "pip install mpi4py" in errors and os.listdir() == ["text"]


def test_a_lone_process_never_imports_mpi4py():
    assert main(TRAIN.split()) == 0 and "mpi4py" not in sys.modules


@pytest.mark.parametrize(
    ("mine", "others", "threads"),
    [(range(8), [range(8)], 4), (range(4), [range(4, 8)], 4), (range(2), [range(2)] * 2, 1)],
)
def test_cores_are_shared_once_whether_bound_or_not(mine, others, threads, monkeypatch):
    chosen = []
    monkeypatch.setitem(sys.modules, "threadpoolctl", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mine), raising=False)
    monkeypatch.setattr(mg.parallel.cores, "get_num_threads", lambda: len(mine))
    monkeypatch.setattr(mg.parallel.cores, "set_num_threads", chosen.append)
    mg.parallel.cores.share_cores(SimpleNamespace(allgather=lambda cores: [cores, *others]))
    assert chosen == [threads]


def without_mpi4py(variables, typed):
    """A session at Python's prompt, with a launcher's variables."""
    environment = os.environ | dict(pair.split("=") for pair in variables.split())
    command = [sys.executable, "-ic", "import sys, minigrad as mg; sys.modules['mpi4py'] = None"]
    return subprocess.run(command, input=typed, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "variables",
    [
        "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1",
        "PMI_SIZE=1 PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=4",
        "PMIX_RANK=3 SLURM_STEP_NUM_TASKS=4 MINIGRAD_PARALLEL=0",
        "PMI_SIZE=4 MINIGRAD_PARALLEL=0",
    ],
)
def test_a_lone_task_or_one_of_a_sweep_needs_no_mpi(variables):
    typed = "print(mg.parallel.rank(), mg.parallel.size(), sys.excepthook is sys.__excepthook__)\n"
    assert without_mpi4py(variables, typed).stdout == "0 1 True\n"


@pytest.mark.parametrize(
    "variables",
    ["PMIX_RANK=0", "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=4", "PMI_SIZE=2 SLURM_STEP_NUM_TASKS=1"],
)
def test_a_rank_needs_mpi_and_its_prompt_outlives_an_error(variables):
    session = without_mpi4py(variables, "typo\nmg.parallel.rank()\nprint('alive')\n")
    assert session.stdout == "alive\n" and "MINIGRAD_PARALLEL=0" in session.stderr
