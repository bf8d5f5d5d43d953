"""The rows of the table "papers": a model, its data, and its sizes.

Sizes are steps, batch, inputs and hidden. For a model of tokens, inputs is the vocabulary.
"""

import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from equations import Row

import minigrad as mg
from minigrad.models import Linear

# These are run and not imported, because each library needs its own copy.
HERE = Path(__file__).parent
more = SimpleNamespace(**runpy.run_path(str(HERE / "recurrences.py")))
gallery = SimpleNamespace()
for file in HERE.parent.glob("examples/gallery/*.py"):
    vars(gallery).update(runpy.run_path(str(file)))


class Job(NamedTuple):
    """`function(model, *data)` is timed, and with it the gradient of each weight if `backward`."""

    model: Any
    function: Callable
    data: tuple
    backward: bool = True


class Paper(NamedTuple):
    build: Callable
    row: Row
    multiples: tuple[int, int, int, int]  # what drawn sizes are rounded to
    certain: dict  # options under which no draw matters, so that results can be compared

    def trial(self, row, of_job):
        """The trial that a library makes `of_job`. With draws, a twin without them is checked."""

        def build(**options):
            mg.manual_seed(0)
            return of_job(self.build(row, **options))

        def check_twin(_):
            twin = build(**self.certain)
            return twin.check(twin.run())

        return build()._replace(check=check_twin) if self.certain else build()


PAPERS = {}


def paper(*sizes, chunk=1, head=1, **certain):
    def register(build):
        name = build.__name__
        PAPERS[name] = Paper(build, Row(name, *sizes), (chunk, 1, 1, head), certain)

    return register


def features(row):
    return np.random.default_rng(1).standard_normal((row.steps, row.batch, row.inputs), np.float32)


def intervals(row):
    return np.random.default_rng(2).random((row.steps, row.batch, 1), np.float32)


def tokens(count, *shape):
    return np.random.default_rng(3).integers(count, size=shape)


def in_groups(x, size):
    return x.reshape(-1, size, *x.shape[1:])


def of_cell(cell, row, xs=None):
    def loss(cell, xs):
        return (mg.scan(cell.step, cell.initial_state(row.batch), xs)[1] ** 2).mean()

    return Job(cell, loss, (features(row) if xs is None else xs,))


def of_block(block, row):
    return Job(block, lambda block, x: (block(x) ** 2).mean(), (features(row),))


@paper(200, 12, 40, 100)
def mingru(row):
    return of_cell(gallery.MinGRU(row.inputs, row.hidden), row)


@paper(200, 12, 40, 100)
def minlstm(row):
    return of_cell(more.MinLSTM(row.inputs, row.hidden), row)


@paper(100, 6, 36, 16)
def mamba(row):
    """Hidden is the state of each of its 2 × inputs channels."""
    return of_block(gallery.Mamba(row.inputs, row.hidden), row)


@paper(100, 12, 72, 72)
def rwkv(row):
    return of_block(more.RWKV(row.inputs, row.hidden), row)


@paper(200, 10, 40, 90)
def lru(row):
    return of_cell(more.LRU(row.inputs, row.hidden), row)


@paper(100, 6, 40, 80, head=4)
def mlstm(row):
    return of_cell(gallery.MLSTM(row.inputs, row.hidden, heads=4), row)


@paper(80, 12, 10, 40)
def ltc(row):
    return of_cell(more.LTC(row.inputs, row.hidden), row)


@paper(100, 6, 40, 96, head=4)
def gated_deltanet(row):
    return of_cell(gallery.GatedDeltaNet(row.inputs, row.hidden, heads=4), row)


@paper(100, 6, 40, 80, head=4)
def linear_attention(row):
    return of_cell(more.LinearAttention(row.inputs, row.hidden), row)


@paper(30, 12, 50, 72)
def attention(row):
    def loss(decoder, annotations, words):
        return mg.cross_entropy(decoder(annotations, words[:-1])[0], words[1:])

    annotations = features(Row("", row.batch, row.steps, row.hidden, 0))  # the batch comes first
    words = tokens(row.inputs, row.steps + 1, row.batch)
    decoder = gallery.AttentionDecoder(row.inputs, row.hidden, row.hidden)
    return Job(decoder, loss, (annotations, words))


@paper(40, 6, 9, 100)
def turing_machine(row):
    return of_cell(more.NeuralTuringMachine(row.inputs, row.hidden), row)


@paper(100, 12, 14, 60)
def cfc(row):
    return of_cell(more.CfC(row.inputs, row.hidden), row, (features(row), intervals(row)))


@paper(100, 12, 40, 128, head=32)
def slstm_32(row):
    return of_cell(gallery.SLSTM(row.inputs, row.hidden, heads=row.hidden // 32), row)


@paper(25, 12, 40, 256, head=128)
def slstm_128(row):
    return of_cell(gallery.SLSTM(row.inputs, row.hidden, heads=row.hidden // 128), row)


@paper(512, 4, 40, 112, chunk=64, head=4)
def chunkwise(row):
    cell = more.ChunkwiseAttention(row.inputs, row.hidden)
    return of_cell(cell, row, in_groups(features(row), 64))


@paper(100, 20, 50, 17)
def crf(row):
    """Hidden is the number of tags."""
    data = features(row), tokens(row.hidden, row.steps, row.batch)
    return Job(more.CRF(row.inputs, row.hidden), more.CRF.forward, data)


@paper(150, 12, 50, 29)
def ctc(row):
    """Hidden is the number of classes. There is a label for every five steps."""

    def loss(head, x, labels):
        return gallery.ctc_loss(mg.log_softmax(head(x)), labels).mean()

    labels = 1 + tokens(row.hidden - 1, row.batch, row.steps // 5)
    return Job(Linear(row.inputs, row.hidden), loss, (features(row), labels))


@paper(50, 12, 65, 100, p=1.0)
def scheduled_sampling(row, p=0.25):
    def loss(decoder, words):
        return decoder.scheduled_sampling(words, p)

    words = tokens(row.inputs, row.steps + 1, row.batch)
    return Job(more.Decoder(row.inputs, row.hidden), loss, (words,))


@paper(300, 1, 65, 100)
def greedy(row):
    """Tokens have no gradient, so this is forward only."""

    def decode(decoder, first):
        return decoder.greedy(first, row.steps)

    first = tokens(row.inputs, row.batch)
    return Job(more.Decoder(row.inputs, row.hidden), decode, (first,), backward=False)


@paper(100, 12, 30, 72, p=0.0)
def zoneout(row, p=0.15):
    return of_cell(more.ZoneoutLSTM(row.inputs, row.hidden, p), row)


@paper(100, 12, 30, 72, p=0.0)
def dropout(row, p=0.25):
    return of_cell(more.DropoutLSTM(row.inputs, row.hidden, p), row)


@paper(100, 20, 70, 100)
def spiking(row):
    spikes = (features(row) > 1).astype(np.float32)
    return of_cell(gallery.LIF(row.inputs, row.hidden), row, spikes)


@paper(50, 12, 10, 40)
def ode(row):
    return of_cell(more.ODERNN(row.inputs, row.hidden), row, (features(row), intervals(row)))


@paper(180, 10, 30, 60, chunk=15)
def sentences(row):
    return of_cell(more.Hierarchy(row.inputs, row.hidden), row, in_groups(features(row), 15))


@paper(100, 6, 40, 80, head=4)
def test_time_training(row):
    return of_cell(more.TestTimeTraining(row.inputs, row.hidden), row)


@paper(100, 1, 6, 20)
def rtrl(row):
    """The forward pass is itself the gradient."""
    model = more.RTRL(row.inputs, row.hidden)
    return Job(model, more.RTRL.forward, (features(row)[:, 0],), backward=False)
