"""What `fit` does with the data, the state and its options. Compiling has no part in that."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad.models import LanguageModel, RNNCell, SequenceClassifier, SequenceRegressor

SMALL = {"cell": "rnn", "hidden_size": 3, "dtype": float, "steps": 3, "seed": 0, "progress": False}
few = settings(max_examples=settings().max_examples // 4)
rngs = st.integers(0, 2**16).map(np.random.default_rng)


@pytest.fixture(scope="module", autouse=True)
def eager():
    with mg.eager():
        yield


def ragged(rng, count=6):
    return [rng.normal([50, -3], [9, 0.1], (rng.integers(1, 5), 2)) for _ in range(count)]


def assert_only_validation_differs(first, second):
    assert first.history["training"] == second.history["training"]
    assert first.history["validation"] != second.history["validation"]


@few
@given(rngs, st.integers(1, 8))
def test_the_end_of_a_series_is_only_validated_on(rng, held_out):
    series = rng.normal(size=(35, 2))
    other = series + 5 * (np.arange(35) >= 35 - held_out)[:, None]
    options = SMALL | {"window": 3, "validation": held_out / 32}
    assert_only_validation_differs(*(SequenceRegressor(**options).fit(x) for x in (series, other)))


@few
@given(st.integers(1, 16), st.integers(1, 4))
def test_the_end_of_a_text_is_only_validated_on(held_out, batch_size):
    texts = (("abc" * 11)[: 32 - held_out] + last * held_out for last in "ab")
    options = SMALL | {"window": 12, "validation": held_out / 32, "batch_size": batch_size}
    assert_only_validation_differs(*(LanguageModel(**options).fit(text) for text in texts))


def test_a_share_of_each_class_is_only_validated_on():
    def losses(words):
        model = SequenceClassifier(**SMALL, batch_size=6, validation=0.25).fit(words, labels)
        return model.history["training"]

    labels, words = [*"xyyx" * 2], ["ab"] * 8
    usual = losses(words)
    unseen = [i for i in range(8) if losses([*words[:i], "ba", *words[i + 1 :]]) == usual]
    assert sorted(labels[i] for i in unseen) == ["x", "y"]


@few
@given(rngs)
def test_the_network_reads_each_sequence_scaled_and_to_its_own_ends(rng):
    sequences = ragged(rng)
    model = SequenceClassifier(**SMALL).fit(sequences, [0, 1, 2] * 2)
    steps = np.concatenate(sequences)
    for sequence, probabilities in zip(sequences, model.predict_proba(sequences)):
        _, last = model.recurrent((sequence - steps.mean(0)) / steps.std(0))
        assert_allclose(probabilities, mg.softmax(model.head(last.ravel())).numpy())


@few
@given(rngs)
def test_a_later_fit_keeps_the_scaling(rng):
    sequences, targets = ragged(rng), rng.normal(size=6)
    model = SequenceRegressor(**SMALL).fit(sequences, targets)
    before = model.predict(sequences)
    model.fit([3 * sequence + 1 for sequence in sequences], 7 * targets, lr=1e-14)
    assert_allclose(model.predict(sequences), before)


@few
@given(rngs, st.floats(0.01, 0.2), st.floats(0.2, 2), st.floats(0.01, 0.2))
def test_a_fit_is_the_loop_of_the_manual(rng, lr, weight_decay, clip):
    x, labels = rng.normal(size=(4, 3, 2)), [0, 1, 1, 0]
    x = (x - x.mean((0, 1))) / x.std((0, 1))
    whole = SMALL | {"batch_size": 4, "validation": 0}
    model, twin = (SequenceClassifier(**whole).fit(x, labels) for _ in range(2))
    model.fit(x, labels, steps=5, lr=lr, weight_decay=weight_decay, clip=clip)

    optimizer = mg.optim.AdamW(twin.parameters(), betas=(0.9, 0.99), weight_decay=weight_decay)
    for step in range(5):
        optimizer.lr = lr * mg.optim.warmup_cosine(step, 5)
        optimizer.zero_grad()
        mg.cross_entropy(twin(x.swapaxes(0, 1)), labels).backward()
        mg.optim.clip_grad_norm(twin.parameters(), clip)
        optimizer.step()
    for key, array in twin.state_dict().items():
        assert_allclose(model.state_dict()[key], array, err_msg=key)


def test_each_update_has_dropout_on_and_starts_where_the_last_ended():
    seen = []

    class Counting(RNNCell):
        def initial_state(self, batch):
            return super().initial_state(batch), np.zeros((batch, 1))

        def step(self, state, x):
            if len(x) == 16:
                seen.append((self.training, state[1].numpy().ravel()))
            h, y = super().step(state[0], x)
            return (h, state[1] + 1), y

    LanguageModel(**SMALL | {"cell": Counting}, window=2, batch_size=16).fit("abc" * 20)
    training, counts = map(np.array, zip(*seen))
    goes_on, restarts = counts[1:] == counts[:-1] + 1, counts[1:] == 0
    assert training.all() and (goes_on | restarts).all()
    assert 0 < restarts.mean() < 0.15


@few
@given(st.text("abc", min_size=2, max_size=20), st.integers(1, 5))
def test_the_loss_of_a_text_does_not_depend_on_the_window(text, window):
    model = LanguageModel(**SMALL, window=window).fit("abc" * 20, steps=1)
    surprises = [-np.log(model.probabilities(text[:t])[text[t]]) for t in range(1, len(text))]
    assert model.loss(text) == pytest.approx(np.mean(surprises))


def test_a_resumed_run_remembers_weights_that_validated_better(tmp_path, monkeypatch):
    def interrupt(step, *arguments, schedule=mg.optim.warmup_cosine):
        if step == 8:
            raise KeyboardInterrupt
        return schedule(step, *arguments)

    text, options = "ab" * 45 + "a" * 10, SMALL | {"steps": 10, "window": 2, "lr": 0.1}
    unbroken = LanguageModel(**options).fit(text)
    assert min(unbroken.history["validation"], key=lambda pair: pair[1])[0] < 8
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mg.optim, "warmup_cosine", interrupt)
        LanguageModel(**options).fit(text, path=tmp_path / "model")
    resumed = LanguageModel.load(tmp_path / "model").fit(text, resume=True)
    assert_equal(resumed.state_dict(), unbroken.state_dict())


@few
@given(rngs, st.integers(0, 5), st.booleans())
def test_a_run_resumes_on_no_other_data(rng, row, in_the_targets):
    sequences, targets = ragged(rng), rng.normal(size=6)
    model = SequenceRegressor(**SMALL).fit(sequences, targets)
    (targets if in_the_targets else sequences)[row] += 0.01
    with pytest.raises(ValueError, match="not the data"):
        model.fit(sequences, targets, resume=True)


def test_a_first_fit_that_cannot_begin_leaves_nothing_behind():
    model = SequenceClassifier(**SMALL, nonlinearity="none")
    with pytest.raises(ValueError, match="nonlinearity"):
        model.fit(["ab", "ba"], [0, 1])
    assert not hasattr(model, "classes_")
