"""What the tests start under mpiexec: `python on_each_rank.py JOB`, in an empty folder."""

import os
import signal
import sys
import time
import warnings

import numpy as np

import minigrad as mg
from minigrad import parallel
from minigrad.models import GRU, LanguageModel, SequenceClassifier, SequenceRegressor

TEXT = "the cat sat on the mat, and then the rat did. " * 5
SMALL = {"cell": "gru", "hidden_size": 4, "dtype": np.float64}
QUICK = {"steps": 4, "progress": False}


def language(batch_size):
    model = LanguageModel(**SMALL, window=3).fit(TEXT, batch_size=batch_size, **QUICK)
    strange = TEXT[:70] + "?" * 110 + TEXT[:20]  # some ranks then have no target that counts
    return model.fit(strange, batch_size=batch_size, **QUICK)


def classifier():
    model = SequenceClassifier(**SMALL, num_layers=2, dropout=0.3, recurrent_dropout=0.3)
    words = TEXT.split()
    return model.fit(words, ["t" in word for word in words], batch_size=7, **QUICK)


def regressor():
    return SequenceRegressor(**SMALL, window=3).fit(np.sin(np.arange(40)), batch_size=5, **QUICK)


def own_loop(batch_size):
    x = np.random.default_rng(0).normal(size=(3, batch_size, 2))
    layer = GRU(2, 4, dtype=np.float64)
    layer.unused = mg.tensor([1.0], requires_grad=True)
    optimizer = mg.optim.SGD(layer.parameters(), lr=0.5, weight_decay=0.1)
    parallel.synchronize(layer)
    for _ in range(3):
        optimizer.zero_grad()
        (layer(x[:, parallel.share(batch_size)])[0] ** 2).mean().backward()
        parallel.average_gradients(layer.parameters())
        optimizer.step()
    return layer


def train_all():
    makers = [lambda: language(7), lambda: language(2), classifier, regressor]
    arrays = {}
    for i, make in enumerate([*makers, lambda: own_loop(7), lambda: own_loop(2)]):
        mg.manual_seed(parallel.rank())  # only rank 0's may matter
        arrays |= {f"{i}.{key}": array for key, array in make().state_dict().items()}
    arrays["threads"] = np.array(mg.get_num_threads())
    mg.save(f"{parallel.rank()}-of-{parallel.size()}", arrays)


@mg.eager()  # how a job ends has nothing to do with compiling, which is most of its time
def fit_to_file(how=None):
    """Rank 1 comes to grief in the sixth update, in the way named."""

    schedule = mg.optim.warmup_cosine

    def fragile(step, *arguments):
        if how and parallel.rank() == 1 and step == 5:
            ENDS[how]()
        return schedule(step, *arguments)

    mg.optim.warmup_cosine = fragile
    mg.manual_seed(0)
    LanguageModel(**SMALL, window=3).fit(TEXT, steps=10, batch_size=5, path="model", progress=False)


ENDS = {
    "error": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def fail_while_the_other_is_busy():
    parallel.job.GRACE = 0.1
    if parallel.rank() == 0:
        time.sleep(600)
    raise RuntimeError("rank 1 fails")


def fail_before_the_ranks_meet():
    if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
        raise RuntimeError("rank 1 fails")
    parallel.rank()


def different_data():
    LanguageModel(**SMALL).fit(TEXT[parallel.rank() :], **QUICK)


if __name__ == "__main__":
    warnings.simplefilter("error", mg.PlainLoopWarning)
    globals()[sys.argv[1]](*sys.argv[2:])
