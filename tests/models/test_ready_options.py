"""A ready model's options, its history, and scikit-learn's tools."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_equal

import minigrad as mg
from minigrad import viz
from minigrad.models import GRUCell, LanguageModel, SequenceClassifier, SequenceRegressor

RNG = np.random.default_rng(0)
SIGNS = RNG.permutation(np.arange(60) % 2)
RAGGED = [RNG.normal(4 * sign - 2, 1, (2 + i % 4, 2)) for i, sign in enumerate(SIGNS)]
SMALL = {"cell": "gru", "hidden_size": 4, "steps": 20, "lr": 0.05, "seed": 0, "progress": False}


def classifier(**options):
    return SequenceClassifier(**SMALL | options)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("epochs", "steps"),
        ("n_epochs", "steps"),
        ("learning_rate", "lr"),
        ("random_state", "seed.*manual_seed"),
        ("batchsize", "batch_size"),
    ],
)
def test_a_wrong_option_names_the_right_one(name, meant):
    for give in (
        lambda: classifier(**{name: 2}),
        lambda: classifier().set_params(**{name: 2}),
        lambda: classifier().fit(RAGGED, SIGNS, **{name: 2}),
        lambda: setattr(classifier(), name, 2),
    ):
        with pytest.raises(TypeError, match=f"no option '{name}'; use {meant}"):
            give()


@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda: classifier(zebra=1), "its options are cell, hidden_size"),
        (lambda: classifier(chrono=9), "no option 'chrono'"),
        (lambda: classifier(batch_first=True), "no option 'batch_first'"),
        (lambda: classifier(dropout="0.1"), "dropout takes"),
        (lambda: classifier(clip=0), "clip must"),
        (lambda: classifier().fit(RAGGED, SIGNS, hidden_size=3), "option of the model"),
        (lambda: setattr(LanguageModel(), "bidirectional", True), "see the answer"),
        (lambda: LanguageModel(num_layers=100_000), "num_layers can be at most 100"),
        (lambda: LanguageModel(hidden_size=10**6), "hidden_size can be at most 16,384"),
        (lambda: LanguageModel(hidden_size=10**4, num_layers=99), "billion weights"),
        (lambda: LanguageModel(embedding_size=10**9), "at most"),
        (lambda: LanguageModel(window=10**9), "at most"),
        (lambda: LanguageModel().fit("ab" * 20, batch_size=10**9), "at most"),
    ],
)
def test_a_bad_option_is_refused_at_once(give, message):
    with pytest.raises((TypeError, ValueError), match=message):
        give()


def test_an_attribute_is_the_option():
    model = SequenceClassifier()
    for name, value in (SMALL | {"bias": False}).items():
        setattr(model, name, value)
    model.note = "mine"
    assert (model.hidden_size, model.note) == (4, "mine") and "note" not in model.get_params()
    expected = classifier(bias=False).fit(RAGGED, SIGNS)
    assert_equal(model.fit(RAGGED, SIGNS).state_dict(), expected.state_dict())


def test_a_new_network_waits_for_a_fit_that_can_begin(tmp_path):
    model = classifier().fit(RAGGED, SIGNS)
    before = model.predict_proba(RAGGED)
    model.hidden_size = 3
    with pytest.raises(ValueError, match="as many answers"):
        model.fit(RAGGED, SIGNS[1:])
    with pytest.raises(ValueError, match="only steps and lr, not hidden_size"):
        model.fit(RAGGED, SIGNS, resume=True)
    model.save(tmp_path / "model")
    assert_equal(SequenceClassifier.load(tmp_path / "model").predict_proba(RAGGED), before)
    expected = classifier(hidden_size=3).fit(RAGGED, SIGNS)
    assert_equal(model.fit(RAGGED, SIGNS).state_dict(), expected.state_dict())


def test_a_later_fit_carries_on_under_new_training_options():
    model = classifier().fit(RAGGED, SIGNS)
    head = model.head
    model.set_params(dropout=0.5, steps=3, cell=GRUCell).fit(RAGGED, SIGNS)
    assert model.head is head and model.recurrent.dropout == model.head_dropout.p == 0.5
    model.steps = 5
    model.fit(RAGGED, SIGNS, resume=True)
    assert [update for update, _ in model.history["training"]] == [*range(1, 26)]


def test_the_history_is_saved_and_drawn(tmp_path):
    assert classifier().history == {}
    model = classifier().fit(RAGGED, SIGNS, path=tmp_path / "model")
    history = SequenceClassifier.load(tmp_path / "model").history
    assert history == model.history
    assert [update for update, _ in history["validation"]] == [*range(2, 21, 2)]
    assert min(loss for _, loss in history["validation"]) == model.validation_loss
    lines = viz.training_curves(history).axes[0].lines
    assert_equal({line.get_label(): line.get_xydata() for line in lines}, history)
    assert [*classifier(validation=0).fit(RAGGED, SIGNS).history] == ["training"]


def test_state_is_not_copied_at_every_update(monkeypatch):
    copies, state_dict = [], mg.optim.AdamW.state_dict
    monkeypatch.setattr(mg.optim.AdamW, "state_dict", lambda o: copies.append(1) or state_dict(o))
    classifier(steps=200).fit(RAGGED, SIGNS)
    assert len(copies) < 50


@pytest.fixture
def selection():
    return pytest.importorskip("sklearn.model_selection")


def test_a_clone_has_the_options_and_no_weights(selection):
    from sklearn.base import clone, is_classifier, is_regressor

    model = classifier(cell="lstm", dtype=np.float64, chrono=5).fit(RAGGED, SIGNS)
    twin = clone(pickle.loads(pickle.dumps(model)))
    assert twin.get_params() == model.get_params()
    assert not hasattr(twin, "classes_") and model.classes_.tolist() == [0, 1]
    assert is_classifier(twin) and is_regressor(SequenceRegressor())


def test_a_grid_search_in_two_processes(selection):
    pd = pytest.importorskip("pandas")
    frames = [pd.DataFrame(rows, columns=["heat", "load"]) for rows in RAGGED]
    grid = {"lr": [1e-9, 0.05], "steps": [20]}
    search = selection.GridSearchCV(classifier(), grid, cv=2, n_jobs=2, scoring="neg_log_loss")
    for sequences in RAGGED, frames:
        assert search.fit(sequences, SIGNS).best_params_["lr"] == 0.05
        assert_equal(search.predict(sequences), SIGNS)


def test_random_labels_score_chance(selection):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(120, 3, 8)), rng.integers(2, size=120)
    model = classifier(hidden_size=16, steps=80, validation=0).fit(x, labels)
    assert model.score(x, labels) > 0.95
    assert selection.cross_val_score(model, x, labels, cv=3).mean() == pytest.approx(0.5, abs=0.12)


def test_a_pipeline_and_r_squared(selection):
    pytest.importorskip("pandas")
    from sklearn.metrics import r2_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = np.random.default_rng(0).normal(size=(60, 3))
    y = np.stack([x.sum(axis=1), x[:, -1], np.ones(60)], axis=1)
    scaler = StandardScaler().set_output(transform="pandas")
    pipeline = make_pipeline(scaler, SequenceRegressor(**SMALL))
    pipeline.set_params(sequenceregressor__steps=80).fit(x, y)
    assert 0.9 < pipeline.score(x, y) == pytest.approx(r2_score(y, pipeline.predict(x)))
