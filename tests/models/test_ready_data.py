"""The ready models read data as it was meant, or say why they cannot."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import files
from minigrad.models import LanguageModel, SequenceClassifier, SequenceRegressor

pd = pytest.importorskip("pandas")

T = np.arange(60)
PLANT = pd.DataFrame({"heat": np.round(10 * np.sin(T / 2)), "load": T % 7.0})
FRAMES = [PLANT[i : i + 2 + i % 3] for i in range(12)]
LABELS = [*"aab" * 4]
DAYS = pd.date_range("2020-01-01", periods=60)
MASKED = np.ma.masked_equal(np.where(T == 9, -9999, T), -9999)


def fitted(kind, *data, **options):
    return kind(hidden_size=3, steps=2, seed=0, progress=False, **options).fit(*data)


def classifier(sequences=FRAMES, labels=LABELS):
    return fitted(SequenceClassifier, sequences, labels)


def forecaster(series=PLANT):
    return fitted(SequenceRegressor, series, window=4)


class Table:
    """The least that another library's table has. Like polars', it iterates over its columns."""

    def __init__(self, frame):
        self.columns, self.rows = list(frame.columns), frame.to_numpy()

    def __array__(self, dtype=None, copy=None):
        return self.rows

    def __iter__(self):
        return iter(self.rows.T)


@pytest.mark.parametrize(
    "form",
    [lambda frame: frame, pd.DataFrame.convert_dtypes, lambda frame: frame.astype(object), Table],
)
def test_tables_are_read_as_their_values(form):
    arrays, tables = [frame.to_numpy() for frame in FRAMES], [*map(form, FRAMES)]
    assert_equal(classifier(tables).predict_proba(tables), classifier(arrays).predict_proba(arrays))
    values = PLANT.to_numpy()
    assert_equal(forecaster(form(PLANT)).forecast(form(PLANT)), forecaster(values).forecast(values))


@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_columns_are_read_by_position(dtype):
    index = np.random.default_rng(0).permutation(12)
    words = ["ab", "b", "ba"] * 4
    model = classifier(pd.Series(words, index, dtype), pd.Series(LABELS, index[::-1], dtype))
    assert_equal(model.state_dict(), classifier(words).state_dict())
    assert model.classes == ["a", "b"]


def test_columns_in_another_order_are_refused(tmp_path):
    forecaster().save(tmp_path / "model")
    model, swapped = SequenceRegressor.load(tmp_path / "model"), PLANT[["load", "heat"]]
    pairs = fitted(SequenceRegressor, FRAMES, PLANT[:12])
    for use in (
        lambda: model.forecast(swapped),
        lambda: model.forecast(Table(swapped)),
        lambda: model.forecast(PLANT.rename(columns={"load": "wind"})),
        lambda: model.predict([PLANT, swapped]),
        lambda: model.fit(swapped),
        lambda: classifier().predict([swapped]),
        lambda: classifier([PLANT, swapped], [0, 1]),
        lambda: classifier(PLANT[:12]).predict(swapped),
        lambda: pairs.score(FRAMES, swapped[:12]),
    ):
        with pytest.raises(ValueError, match=r"select \['heat', 'load'\]"):
            use()
    assert_equal(model.forecast(PLANT.to_numpy()), model.forecast(PLANT))


@pytest.mark.parametrize(
    "index",
    [
        DAYS,
        pd.bdate_range("2020-01-01", periods=62).delete([7, 30]),
        pd.date_range("2020-01-01", periods=60, freq="MS", tz="Europe/Paris"),
        DAYS.to_period(),
        DAYS - DAYS[0],
        DAYS.date,
        DAYS.strftime("%Y-%m-%d"),
        DAYS.tz_localize("Europe/Paris").astype(str),
        pd.MultiIndex.from_product([["north"], DAYS]),
    ],
)
def test_dates_must_run_forwards(index):
    dated = PLANT.set_axis(index)
    model = forecaster(dated)
    assert_equal(model.forecast(dated), model.forecast(PLANT))
    for wrong in dated[::-1], dated.sample(frac=1, random_state=0):
        for use in forecaster, model.forecast, lambda x: classifier([x["heat"]], [0]):
            with pytest.raises(ValueError, match="oldest to newest"):
                use(wrong)


@pytest.mark.parametrize("days", [T + 30 * (T > 40), T // 2, np.cumsum(1 + T % 4)])
def test_a_series_needs_even_dates_and_events_do_not(days):
    dated = PLANT.set_axis(pd.to_datetime(days, unit="D"))
    with pytest.raises(ValueError, match="unevenly spaced"):
        forecaster(dated)
    assert classifier([dated], ["a"]).classes == ["a"]


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (PLANT.assign(day=DAYS), "dates in column 'day'"),
        (PLANT.assign(day=DAYS.to_period()), "dates in column 'day'"),
        (PLANT.assign(day=DAYS.date), "column 'day'.*dates"),
        (PLANT.assign(day=DAYS.astype(str)), "column 'day'.*dates"),
        (DAYS.to_numpy(), "datetime64"),
        (T * 1j, "complex"),
        (PLANT.convert_dtypes().mask(PLANT == 6), "<NA> at index 5 of column 'heat'"),
        (pd.Series(T, dtype="Int64").mask(T == 3), "index 3"),
        ([PLANT["heat"], PLANT["load"]], "several series"),
        ([PLANT["heat"][:5]] * 40, "several series"),
        (FRAMES, "several series"),
        ([T, T[1:]], "several series"),
        ([T] * 30, "several series"),
        (pd.Series([T[:3], T[:4]] * 20), "several series"),
        (MASKED, "mask"),
        ([*MASKED], "mask"),
        ([*MASKED[:, None]], "mask"),
    ],
)
def test_a_series_that_would_be_misread(series, message):
    with pytest.raises(ValueError, match=message):
        forecaster(series)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: forecaster(T).forecast(MASKED), "mask"),
        (lambda: forecaster(T).predict([MASKED]), "mask"),
        (lambda: classifier(MASKED.reshape(12, 5)), "mask"),
        (lambda: classifier(labels=MASKED[:12]), "mask"),
        (lambda: fitted(SequenceRegressor, FRAMES, MASKED[:12]), "mask"),
        (lambda: fitted(LanguageModel, MASKED), "mask"),
        (lambda: fitted(LanguageModel, PLANT), "not a DataFrame"),
        (lambda: fitted(LanguageModel, [["a", "b"]] * 40), "tokens.*unhashable"),
        (lambda: classifier({"a": T, "b": T}, [0, 1]), "not a dict"),
        (lambda: classifier([{"heat": T}, {"heat": -T}], [0, 1]), "not a dict"),
        (lambda: classifier(["ab", None], [0, 1]), "sequence 1.*NoneType"),
        (lambda: classifier(["ab", "b"], [0, 1]).predict(FRAMES), "not a DataFrame"),
        (lambda: classifier(pd.DataFrame({"word": LABELS})), "single column"),
        (lambda: classifier(labels=pd.Series([*LABELS[1:], None], dtype="string")), "<NA>"),
        (lambda: classifier(labels=pd.Categorical([*LABELS[1:], None])), "nan"),
    ],
)
def test_other_data_that_would_be_misread(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use()


def test_a_mask_that_hides_nothing_is_harmless():
    assert_equal(forecaster(np.ma.masked_equal(T, -1)).state_dict(), forecaster(T).state_dict())


def errors_around_a_move(column):
    """Of a wave and this column, before and after the column moves: (2, steps, 2)."""
    series = np.stack([10 * np.sin(np.arange(260) / 2), np.resize(column, 260)], axis=1)
    model = SequenceRegressor("gru", 8, window=8, steps=200, seed=0, progress=False)
    model.fit(series[:180])
    series[220:, 1] += 0.1 * column[0] or 500
    predicted = model.predict([series[:end] for end in range(180, 260)])
    return np.abs(predicted - series[180:]).reshape(2, 40, 2)


@pytest.mark.parametrize(
    "column", [[0.1], [0], [1e6], [0.3, 0.3, 0.1 + 0.2], np.float32([0.1, 0.1, 0.10000001])]
)
def test_a_steady_column_that_moves_leaves_the_others_alone(column):
    _, after = errors_around_a_move(column)
    assert after[:, 0].max() < 1
    assert after[8:, 1].max() < 1e-7


@pytest.mark.parametrize("noise", [1e-9, 1e-5])
def test_so_does_a_nearly_steady_one(noise):
    before, after = errors_around_a_move(np.random.default_rng(0).normal(0.1, noise, 260))
    assert after[:, 0].mean() < 1.5 * before[:, 0].mean()


def test_a_later_fit_learns_a_column_that_was_steady():
    model = SequenceRegressor("gru", 8, window=4, steps=150, seed=0, progress=False)
    wave = np.sin(T / 2)
    model.fit(0 * wave, steps=1).fit(wave, lr=0.03)
    assert model.score(wave) > 0.9


def test_an_export_ignores_a_steady_column_too(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = forecaster(PLANT.assign(load=0.5))
    mg.models.export_onnx(model, tmp_path / "model.onnx")
    x = PLANT.to_numpy(np.float32)[None]
    (got,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    assert_allclose(got, model.predict(x), rtol=1e-4)


def places(value, path=()):
    yield path
    for key, part in value.items() if isinstance(value, dict) else ():
        yield from places(part, (*path, key))


@pytest.mark.parametrize(
    ("kind", "data", "use"),
    [
        (LanguageModel, ["abc" * 20], lambda model: model.generate("a", 2)),
        (SequenceRegressor, [PLANT], lambda model: model.forecast(PLANT)),
        (SequenceClassifier, [FRAMES, LABELS], lambda model: model.predict(FRAMES)),
    ],
)
def test_an_edited_description_works_or_gets_one_line(kind, data, use, tmp_path):
    path = tmp_path / "model"
    fitted(kind, *data).save(path)
    arrays, metadata = files.read(path)
    refused = 0
    for place in places({"about": json.loads(metadata["about"])}):
        for junk in ["gone", None, "x", -1, 10**9, [], [[0], [0]]] if place else []:
            holder = whole = {"about": json.loads(metadata["about"])}
            for key in place[:-1]:
                holder = holder[key]
            holder[place[-1]] = junk
            if junk == "gone":
                del holder[place[-1]]
            files.save(path, arrays, metadata | {"about": json.dumps(whole.get("about"))})
            try:
                model = kind.load(path)
            except ValueError as error:
                assert str(path) in str(error) and "\n" not in str(error)
                refused += 1
            else:
                use(model)
    assert refused > 150


@pytest.mark.parametrize("key", ["model.head.bias", "best.embedding.weight", "optimizer.0.mean"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_named(key, junk, tmp_path):
    fitted(LanguageModel, "abc" * 20).save(tmp_path / "model")
    arrays, metadata = files.read(tmp_path / "model")
    files.save(tmp_path / "model", arrays | {key: arrays[key] + junk}, metadata)
    with pytest.raises(ValueError, match=f"NaN or infinity in {key}"):
        LanguageModel.load(tmp_path / "model")


def test_a_model_with_frozen_weights_survives_a_file(tmp_path):
    model = classifier()
    model.head.bias.requires_grad = False
    model.fit(FRAMES, LABELS, path=tmp_path / "model")
    loaded = SequenceClassifier.load(tmp_path / "model").fit(FRAMES, LABELS, resume=True, steps=4)
    assert loaded.head.bias.tolist() == model.head.bias.tolist()
