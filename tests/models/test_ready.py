import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad.loops.replay import Replay
from minigrad.models import LanguageModel, RNNCell, SequenceClassifier, SequenceRegressor

TEXT = "白日依山盡，黃河入海流𠀀。" * 20
SERIES = np.sin(np.arange(80) / 2)
RAGGED = [np.arange(2 + i % 4) * (-1) ** (i % 3) for i in range(30)]
SIGNS = [int(sequence[-1] > 0) for sequence in RAGGED]
NOISY = {"hidden_size": 8, "dropout": 0.2, "recurrent_dropout": 0.2}


def fit(model, *data, **options):
    return model.fit(*data, **{"steps": 60, "batch_size": 8, "progress": False} | options)


def language_model(cell="lstm"):
    return LanguageModel(cell, hidden_size=16, embedding_size=8, window=6)


@pytest.fixture(autouse=True)
def seed():
    mg.manual_seed(0)


@pytest.fixture(scope="module")
def poet():
    mg.manual_seed(0)
    return fit(language_model(), TEXT, lr=0.03)


def test_a_language_model_learns_and_reads_unseen_characters(poet):
    assert poet.validation_loss < 0.3
    assert poet.generate("☃ 白日", 10, temperature=0) == TEXT[2:12]
    assert poet.generate("白日", 10, temperature=9, top_k=1) == TEXT[2:12]
    assert len(poet.generate(length=7)) == 7


def test_the_loss_is_the_mean_surprise(poet):
    text = "白日山依盡，黃海入"
    surprises = [-np.log(poet.probabilities(text[:t])[text[t]]) for t in range(1, len(text))]
    assert poet.loss(text) == pytest.approx(np.mean(surprises), rel=1e-4)


def test_sampling_follows_the_probabilities(poet):
    p = np.array([*poet.probabilities("白").values()]) ** (1 / 3)
    draws = [poet.generate("白", 1, temperature=3) for _ in range(400)]
    assert draws.count("日") / 400 == pytest.approx(p[0] / p.sum(), abs=0.08)


def test_any_tokens_survive_a_file(tmp_path):
    tokens = ["word", np.int64(3), ("C", 4), "3"] * 10
    fit(language_model(), tokens, lr=0.03).save(tmp_path / "model")
    assert LanguageModel.load(tmp_path / "model").generate(tokens[:5], 3, 0) == tokens[1:4]


def test_a_file_from_the_first_release_still_opens_and_resumes():
    model = LanguageModel.load(Path(__file__).with_name("format_1.safetensors"))
    assert model.generate("ab", 7, temperature=0) == "cdabcda"
    assert model.loss("abcd" * 4) == pytest.approx(0.220497, rel=1e-4)
    assert fit(model, "abcd" * 20, resume=True, steps=62).run.progress.step == 62


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: LanguageModel(embedding_size=8, window=6, **NOISY), [TEXT]),
        (lambda: SequenceRegressor(window=4, **NOISY), [SERIES]),
        (lambda: SequenceClassifier(**NOISY), [RAGGED, SIGNS]),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(make, data, tmp_path, monkeypatch):
    unbroken = fit(make(), *data, steps=12)
    updates, commit = itertools.count(1), Replay._commit

    def interrupted(*given):
        commit(*given)
        if next(updates) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(Replay, "_commit", interrupted)
    mg.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        fit(make(), *data, steps=12, path=tmp_path / "model")
    mg.manual_seed(1)
    resumed = type(unbroken).load(tmp_path / "model")
    assert resumed.run.progress.step == 6
    resumed.fit(*data, resume=True, progress=False)
    assert_equal(resumed.state_dict(), unbroken.state_dict())
    assert_equal(resumed.run.state_dict(), unbroken.run.state_dict())
    with pytest.raises(ValueError, match="not the data"):
        resumed.fit(*(part[::-1] for part in data), resume=True)


@pytest.mark.parametrize(("lr", "steps"), [(1e3, 20), (1e30, 20), (1e30, 1)])
def test_a_diverging_run_keeps_its_last_good_weights(lr, steps, tmp_path):
    model = language_model()
    with pytest.raises(FloatingPointError, match="diverged"):
        fit(model, TEXT, lr=lr, steps=steps, path=tmp_path / "model")
    assert model.loss(TEXT) == LanguageModel.load(tmp_path / "model").loss(TEXT) < 3


def test_a_run_ends_on_the_weights_that_validated_best():
    model = fit(language_model(), "ab" * 45 + "a" * 10)
    assert model.validation_loss == model.loss("b" + "a" * 10) < 1.5


def test_files_of_the_wrong_kind_are_named(poet, tmp_path):
    class Mine(RNNCell):
        pass

    path = tmp_path / "model"
    poet.save(path)
    with pytest.raises(ValueError, match="holds a LanguageModel"):
        SequenceClassifier.load(path)
    with pytest.raises(ValueError, match="do not fit"):
        LanguageModel.load(path, cell="gru")
    mg.save(path, poet.state_dict())
    with pytest.raises(ValueError, match="plain arrays"):
        LanguageModel.load(path)
    mine = fit(language_model(Mine), TEXT, steps=1, path=path)
    with pytest.raises(ValueError, match="cell=Mine"):
        LanguageModel.load(path)
    assert LanguageModel.load(path, cell=Mine).loss(TEXT) == mine.loss(TEXT)


def test_a_forecast_follows_a_trend_past_the_training_range(tmp_path):
    series = np.stack([1e9 + np.arange(80.0), 1e-3 * SERIES], axis=1)
    fit(SequenceRegressor(hidden_size=8, window=4), series[:70], steps=200, path=tmp_path / "model")
    model = SequenceRegressor.load(tmp_path / "model")
    forecast = model.forecast(series[:77], 3)
    assert (np.abs(forecast - series[77:]) < [0.5, 3e-4]).all()
    assert_allclose(model.predict([series[:77]]), forecast[:1])


def test_a_regressor_learns_a_number_for_each_sequence():
    totals = np.array([1000 + sequence.sum() for sequence in RAGGED])
    model = fit(SequenceRegressor(hidden_size=8), RAGGED, totals, steps=120, lr=0.03)
    assert np.abs(model.predict(RAGGED) - totals).mean() < 1


def test_a_classifier_reads_strings_in_any_company():
    words = ["".join(letters) for n in (1, 2, 3) for letters in itertools.product("abc", repeat=n)]
    labels = [word[0] for word in words]
    model = fit(SequenceClassifier(hidden_size=8), words, labels)
    assert model.predict(["c", "bca", "a☃"]).tolist() == ["c", "b", "a"]
    assert_allclose(model.predict_proba(["c", "bca"])[0], model.predict_proba(["c"])[0], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (LanguageModel, [""], "empty"),
        (LanguageModel, ["hello"], "5 characters.*at least 32"),
        (SequenceRegressor, [np.where(np.arange(80) % 70 == 6, np.nan, 1)], "NaN.*index 6, 76"),
        (SequenceRegressor, [np.ones(10)], "10 steps.*window=24"),
        (SequenceRegressor, [[[1], [2]], [1, np.inf]], "targets.*index 1"),
        (SequenceClassifier, [[[1, 2], [3, np.nan]], [0, 1]], "sequence 1.*index 1"),
        (SequenceClassifier, [[[1, 2], []], [0, 1]], "sequence 1.*not empty"),
        (SequenceClassifier, [[[1], [2]], [0]], "2 sequences.*not 1"),
        (SequenceClassifier, [[[1], [2]], [0, np.nan]], "labels.*nan"),
        (SequenceClassifier, [[np.ones((2, 3)), np.ones((3, 2))], [0, 1]], "2 features"),
    ],
)
def test_bad_data_is_named(model, data, message):
    with pytest.raises(ValueError, match=message):
        model().fit(*data)


def test_a_second_fit_on_unknown_tokens():
    model = LanguageModel(hidden_size=4, window=4).fit("abc" * 20, steps=1, progress=False)
    with pytest.warns(UserWarning, match="20 tokens"):
        model.fit("cba" * 20 + "x" * 20, steps=2, progress=False)
    assert model.validation_loss is None and model.run.progress.step == 2
    with pytest.raises(ValueError, match="make a new model"):
        model.fit("xyz" * 20)


def test_a_bad_path_is_found_before_training(tmp_path):
    model = LanguageModel()
    with pytest.raises(ValueError, match="cannot write"):
        model.fit("abc" * 20, path=tmp_path / "nowhere" / "model")
    assert model.run is None


def test_loading_with_the_wrong_cell_does_not_blame_the_file(poet, tmp_path):
    poet.save(tmp_path / "model")
    with pytest.raises(ValueError, match="needs the cell that it was made with"):
        LanguageModel.load(tmp_path / "model", cell=lambda size: None)
